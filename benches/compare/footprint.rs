//! Measures memory and state size during a long backfill, and the memory and CPU usage of idle listeners.

use std::fs;
use std::process::Command;
use std::time::Duration;

use crate::data;
use crate::receiver::{Receiver, ReceiverConfig};
use crate::runner::{self, compare_cases, report_upper_bound};
use crate::setup::{ListenerSetup, build_rowcast_command};

pub fn measure_backfill() {
    for row_count in [1_000_000, 10_000_000] {
        let url = data::create_postgres_table(row_count);
        data::run_psql(&url, "CREATE INDEX IF NOT EXISTS bench_created_at ON bench (created_at)");
        let create_timestamp_setup = |query| ListenerSetup::from_query(&url, query, "dateColumn", "created_at");
        for (source, setup) in [
            ("CSV", ListenerSetup::from_files(&data::create_csv(row_count))),
            ("PostgreSQL", ListenerSetup::from_table(&url)),
            ("PostgreSQL by timestamp", create_timestamp_setup("SELECT * FROM bench")),
            ("PostgreSQL with no key", create_timestamp_setup("SELECT * FROM bench CROSS JOIN (SELECT 1) one")),
        ] {
            let label = format!("{source}, {} million rows", row_count / 1_000_000);
            report_upper_bound(
                "peak MB",
                compare_cases(row_count, ReceiverConfig::default(), [setup.with_batching().into_case(&label)])[0]
                    .peak_mb,
                30.0,
            );
            let disk_usage =
                data::run_command(Command::new("du").arg("-sk").arg(data::get_work_directory().join("run/state")));
            report_upper_bound(
                "state MB",
                disk_usage.split('\t').next().unwrap().parse::<f64>().unwrap() / 1024.0,
                20.0,
            );
        }
    }
}

pub fn measure_idle_usage() {
    let url = data::create_postgres_database("idle", |url| {
        let columns = data::COLUMNS[1..].join(" text, ");
        data::run_psql(url, &format!("CREATE TABLE bench (id serial PRIMARY KEY, {columns} text)"));
    });
    let create_directory_setup =
        |listener_index: usize| ListenerSetup::new(format!("inputPath = in/{listener_index}, archivePath = archive"));
    let source_types: [(&str, &dyn Fn(usize) -> ListenerSetup); 2] =
        [("directory", &create_directory_setup), ("table", &|_| ListenerSetup::from_table(&url))];
    for (source_type, create_setup) in source_types {
        for (listener_count, max_rss_mb) in [(1, 12.0), (200, 40.0)] {
            let (directory, receiver) =
                (runner::reset_run_directory(), Receiver::start_server(ReceiverConfig::default()));
            let build_listener = |listener_index| {
                fs::create_dir_all(directory.join(format!("in/{listener_index}"))).unwrap();
                format!("{{ name = l{listener_index}\n{} }}\n", create_setup(listener_index).build_listener_config())
            };
            let listeners: String = (0..listener_count).map(build_listener).collect();
            let config = format!("target {{ url = \"{}\" }}\nlisteners = [{listeners}]", receiver.url);
            let agent = build_rowcast_command(&directory, &config).arg("run").spawn().unwrap();
            let read_proc_file = |file| fs::read_to_string(format!("/proc/{}/{file}", agent.id())).unwrap();
            let parse_field = |text: &str, index| text.split_whitespace().nth(index).unwrap().parse::<f64>().unwrap();
            let read_cpu_ticks = || parse_field(&read_proc_file("stat"), 13) + parse_field(&read_proc_file("stat"), 14);
            std::thread::sleep(Duration::from_secs(3));
            let initial_ticks = read_cpu_ticks();
            std::thread::sleep(Duration::from_secs(10));
            let (cpu_percent, resident_mb) =
                ((read_cpu_ticks() - initial_ticks) / 10.0, parse_field(&read_proc_file("statm"), 1) / 256.0);
            let shared_mb = parse_field(&read_proc_file("statm"), 2) / 256.0;
            let log = fs::read_to_string(directory.join("logs/application.log")).unwrap();
            runner::stop_process(agent);
            assert!(!log.contains("Fix:"), "the listeners were not idle but failing:\n{log}");
            println!(
                "  {}",
                rowcast::diagnostics::format_count(listener_count as u64, &format!("{source_type} listener"))
            );
            report_upper_bound("total RSS MB", resident_mb, max_rss_mb);
            println!("     anonymous RSS: {:.1} MB", resident_mb - shared_mb);
            report_upper_bound("% of a core", cpu_percent, 1.0);
        }
    }
}
