//! Measures rows per second on loopback, compared with the peer tools and with only reading the input.

use std::path::Path;
use std::process::Command;

use crate::data;
use crate::receiver::ReceiverConfig;
use crate::runner::{
    BenchmarkCase, CompletionMode, compare_cases, report_lower_bound, report_rate_ratio, report_upper_bound,
};
use crate::setup::{ListenerSetup, create_peer_case};

pub const BATCHED_ROW_COUNT: usize = 2_000_000;
const UNBATCHED_ROW_COUNT: usize = 300_000;

fn compare_batched_delivery(setup: ListenerSetup, source: &str, target_ratio: f64) {
    let script_case = create_peer_case("script_peer.py", CompletionMode::ExitAfterDelivery, &["500", "4", source]);
    report_rate_ratio(
        &compare_cases(
            BATCHED_ROW_COUNT,
            ReceiverConfig::default(),
            [setup.with_batching().into_case("rowcast")].into_iter().chain(script_case),
        ),
        target_ratio,
    );
}

fn compare_unbatched_delivery(setup: ListenerSetup, source: &str) {
    let bridge_case = create_peer_case("mq_bridge_peer.py", CompletionMode::KillAfterDelivery, &[source]);
    let measurements = compare_cases(
        UNBATCHED_ROW_COUNT,
        ReceiverConfig::default(),
        [setup.into_case("rowcast")].into_iter().chain(bridge_case),
    );
    report_rate_ratio(&measurements, 1.2);
    if let [subject, baseline] = measurements[..] {
        report_upper_bound("ratio of CPU", subject.cpu_seconds / baseline.cpu_seconds, 1.0);
    }
}

pub fn measure_csv_batched() {
    let file = data::create_csv(BATCHED_ROW_COUNT);
    compare_batched_delivery(ListenerSetup::from_files(&file), &file.to_string_lossy(), 3.0);
}

pub fn measure_postgres_batched() {
    let url = data::create_postgres_table(BATCHED_ROW_COUNT);
    compare_batched_delivery(ListenerSetup::from_table(&url), &url, 2.0);
}

pub fn measure_csv_unbatched() {
    let file = data::create_csv(UNBATCHED_ROW_COUNT);
    compare_unbatched_delivery(ListenerSetup::from_files(&file), &file.to_string_lossy());
}

pub fn measure_postgres_unbatched() {
    let url = data::create_postgres_table(UNBATCHED_ROW_COUNT);
    compare_unbatched_delivery(ListenerSetup::from_table(&url), &url);
}

fn compare_with_reader(
    row_count: usize,
    setup: ListenerSetup,
    label: &str,
    build_command: impl Fn() -> Command + 'static,
) {
    let reader_case = BenchmarkCase::new(label, CompletionMode::ExitOnly, move |_, _| build_command());
    report_rate_ratio(
        &compare_cases(row_count, ReceiverConfig::default(), [setup.with_batching().into_case("rowcast"), reader_case]),
        0.7,
    );
}

pub fn measure_mariadb() {
    let build_dump_command = || data::build_mariadb_command("SELECT * FROM bench.bench WHERE id > 0 ORDER BY id");
    compare_with_reader(
        BATCHED_ROW_COUNT / 2,
        ListenerSetup::from_table(&data::create_mariadb_table(BATCHED_ROW_COUNT / 2)),
        "mariadb --batch --quick",
        build_dump_command,
    );
}

pub fn measure_sqlite() {
    let file = data::create_sqlite_table(BATCHED_ROW_COUNT);
    compare_with_reader(
        BATCHED_ROW_COUNT,
        ListenerSetup::from_table(&format!("sqlite:{}", file.display())),
        "sqlite3",
        move || {
            let mut command = Command::new("sqlite3");
            command.arg(&file).arg("SELECT * FROM bench WHERE id > 0 ORDER BY id");
            command
        },
    );
}

fn compare_with_parser(row_count: usize, file: &Path, settings: &str, label: &str) {
    let path = file.to_owned();
    compare_with_reader(row_count, ListenerSetup::from_files(file).with_settings(settings), label, move || {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg("--read").arg(&path);
        command
    });
}

pub fn measure_workbook() {
    compare_with_parser(UNBATCHED_ROW_COUNT, &data::create_workbook(UNBATCHED_ROW_COUNT), "", "a calamine cell loop");
}

pub fn measure_json_lines() {
    compare_with_parser(
        BATCHED_ROW_COUNT / 2,
        &data::create_json_lines(BATCHED_ROW_COUNT / 2),
        "",
        "a serde_json loop into Value",
    );
}

pub fn measure_wrapped_json() {
    for settings in ["recordPath = \"/data\"", ""] {
        let label = format!("a serde_json loop; {settings}");
        compare_with_parser(BATCHED_ROW_COUNT / 2, &data::create_wrapped_json(BATCHED_ROW_COUNT / 2), settings, &label);
    }
}

pub fn measure_xml() {
    for settings in ["recordPath = \"/rows/row\"", ""] {
        compare_with_parser(
            BATCHED_ROW_COUNT / 2,
            &data::create_xml(BATCHED_ROW_COUNT / 2),
            settings,
            &format!("a quick-xml loop; {settings}"),
        );
    }
}

pub fn measure_zip() {
    compare_with_parser(BATCHED_ROW_COUNT, &data::create_zip(BATCHED_ROW_COUNT), "", "a zip and csv loop");
}

pub fn measure_steps() {
    let baseline_setup = ListenerSetup::from_files(&data::create_csv(BATCHED_ROW_COUNT)).with_batching();
    let steps = "steps = [{ compute { adult = \"int(age) >= 18\" } }, { filter = \"status != 'deleted'\" }]";
    let cases = [
        baseline_setup.clone().with_settings(steps).into_case("one compute and one filter"),
        baseline_setup.into_case("no steps"),
    ];
    report_rate_ratio(&compare_cases(BATCHED_ROW_COUNT, ReceiverConfig::default(), cases), 0.5);
}

pub fn measure_lookup() {
    let (row_count, concurrency, round_trip_ms) = (10_000, 64, 20);
    let step = format!(
        "steps = [{{ lookup {{ url = \"URL/{{id}}\", concurrency = {concurrency}, fields {{ a = \"/a\" }} }} }}]"
    );
    let setup = ListenerSetup::from_files(&data::create_csv(row_count)).with_batching().with_settings(&step);
    let rate = compare_cases(
        row_count,
        ReceiverConfig::with_delay_ms(round_trip_ms),
        [setup.into_case("64 concurrent lookups, 20 ms RTT")],
    )[0]
    .rate;
    report_lower_bound("rate / (concurrency / round trip)", rate / (concurrency * 1000 / round_trip_ms) as f64, 0.9);
}
