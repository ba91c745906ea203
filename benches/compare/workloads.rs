//! Compares other inputs and commands with the baseline batched run, to identify the slowest workloads.

use std::fs;

use crate::data;
use crate::receiver::ReceiverConfig;
use crate::runner::{BenchmarkCase, CompletionMode, compare_cases, report_upper_bound};
use crate::setup::{ListenerSetup, build_mapper, build_numbered_params};
use crate::tls::CertificateAuthority;

const ROW_COUNT: usize = 500_000;

fn create_column_count_case(column_count: usize, row_count: usize) -> BenchmarkCase {
    let header: Vec<String> = (0..column_count).map(|column| format!("column{column}")).collect();
    let build_row = |id: usize| (0..column_count).map(|column| (id * (column + 1)).to_string()).collect();
    let file = data::create_custom_csv(&format!("columns-{column_count}"), &header, row_count, build_row);
    ListenerSetup::from_files(&file)
        .with_mapper(build_mapper("column0", ""))
        .with_batching()
        .into_case(&format!("{column_count} columns"))
        .with_row_count(row_count)
}

fn create_name_value_case(label: &str, file_name: &str, row_count: usize, name: &str) -> BenchmarkCase {
    let build_row = |id| [vec![format!("{id}"), name.to_owned()], data::generate_row(id).split_off(2)].concat();
    ListenerSetup::from_files(&data::create_custom_csv(file_name, &data::COLUMNS, row_count, build_row))
        .with_batching()
        .into_case(label)
        .with_row_count(row_count)
}

pub fn measure_row_shapes() {
    let baseline_setup = ListenerSetup::from_files(&data::create_csv(ROW_COUNT));
    let single_session_setup = baseline_setup.clone().with_mapper(
        build_mapper("id", &build_numbered_params())
            .replace("{ type = name, value = id }", "{ type = static, value = one }"),
    );
    let cases = [
        baseline_setup.with_batching().into_case("8 columns"),
        ListenerSetup::from_files(&data::create_csv(100)).with_batching().into_case("100 rows").with_row_count(100),
        create_column_count_case(3, ROW_COUNT),
        create_column_count_case(300, ROW_COUNT / 20),
        create_name_value_case(
            "a 4 KB cell with quotes and line breaks",
            "long",
            ROW_COUNT / 20,
            &"a \"long\" note,\n".repeat(270),
        ),
        create_name_value_case("text that is not ASCII", "accents", ROW_COUNT, "Çağrı Ødegård Σοφία 山田太郎 Иван"),
        single_session_setup.with_batching().into_case("one session"),
    ];
    compare_cases(ROW_COUNT, ReceiverConfig::default(), cases);
}

pub fn measure_small_files() {
    let create_case = |file_count: usize| {
        let directory = data::get_or_create_input(&format!("small-{file_count}"), |directory| {
            fs::create_dir(directory).unwrap();
            for id in 0..file_count {
                let text = format!("{}\n{}\n", data::COLUMNS.join(","), data::generate_row(id).join(","));
                fs::write(directory.join(format!("{id}.csv")), text).unwrap();
            }
        });
        ListenerSetup::from_files(&directory)
            .into_case(&format!("{file_count} files of one row"))
            .with_row_count(file_count)
    };
    let measurements = compare_cases(0, ReceiverConfig::default(), [create_case(10_000), create_case(100_000)]);
    report_upper_bound(
        "duration ratio for 10x the file count",
        10.0 * measurements[0].rate / measurements[1].rate,
        12.0,
    );
}

pub fn measure_commands() {
    const DEAD_LETTER_COUNT: usize = 50_000;
    let file = data::create_csv(ROW_COUNT);
    let (setup, path) = (ListenerSetup::from_files(&file).with_batching(), file.to_string_lossy());
    let mut daemon_case = setup.clone().with_arguments(&["run"]).into_case("run");
    daemon_case.completion_mode = CompletionMode::KillAfterDelivery;
    let build_invalid_row = |id| [data::generate_row(id), vec![String::new()]].concat();
    let invalid_file = data::create_custom_csv(
        "blank",
        &[&data::COLUMNS[..], &["blank"]].concat(),
        DEAD_LETTER_COUNT,
        build_invalid_row,
    );
    let dead_letter_setup = ListenerSetup::from_files(&invalid_file)
        .with_batching()
        .with_mapper(build_mapper("blank", &build_numbered_params()));
    let replay_case =
        BenchmarkCase::new("dead-letters replay", CompletionMode::ExitAfterDelivery, move |directory, url| {
            assert_eq!(dead_letter_setup.prepare_command(directory, url).status().unwrap().code(), Some(3));
            dead_letter_setup
                .clone()
                .with_mapper(build_mapper("id", &build_numbered_params()))
                .with_arguments(&["dead-letters", "replay"])
                .prepare_command(directory, url)
        });
    let cases = [
        setup.clone().into_case("run --once"),
        daemon_case,
        setup.clone().with_arguments(&["send", "bench", &path]).into_case("send"),
        setup.with_arguments(&["preview", "-n", &ROW_COUNT.to_string()]).into_exit_only_case("preview"),
        replay_case.with_row_count(DEAD_LETTER_COUNT),
    ];
    compare_cases(ROW_COUNT, ReceiverConfig::default(), cases);
}

pub fn measure_queries() {
    let url = data::create_postgres_table(ROW_COUNT);
    data::run_psql(
        &url,
        "CREATE INDEX IF NOT EXISTS by_time ON bench (created_at);
         CREATE TABLE IF NOT EXISTS keyless AS SELECT * FROM bench;
         CREATE INDEX IF NOT EXISTS keyless_by_time ON keyless (created_at);
         CREATE TABLE IF NOT EXISTS cities AS SELECT city AS place, count(*) AS people FROM bench GROUP BY city;
         ANALYZE",
    );
    let create_timestamp_setup = |table: &str| {
        let query = format!("SELECT * FROM {table} WHERE created_at > {{created_at}}");
        ListenerSetup::from_query(&url, &query, "dateColumn", "created_at").with_batching()
    };
    let join_query = "SELECT * FROM bench JOIN cities ON place = city WHERE id > {id}";
    let cases = [
        ListenerSetup::from_table(&url).with_batching().into_case("an integer slider"),
        create_timestamp_setup("bench").into_case("a date slider"),
        create_timestamp_setup("keyless").into_case("a date slider and no key"),
        ListenerSetup::from_query(&url, join_query, "numericColumn", "id").with_batching().into_case("a join"),
    ];
    compare_cases(ROW_COUNT, ReceiverConfig::default(), cases);
}

/// TLS terminates in a proxy in front of the receiver. The proxy shares CPUs with the measured process.
fn create_tls_case(setup: ListenerSetup, label: &str) -> BenchmarkCase {
    BenchmarkCase::new(label, CompletionMode::ExitAfterDelivery, move |directory, url| {
        let (authority, plaintext_port) = (CertificateAuthority::new(), url::Url::parse(url).unwrap().port().unwrap());
        let port = authority.start_tls_proxy(plaintext_port, "127.0.0.1", b"http/1.1", None);
        fs::write(directory.join("ca.pem"), authority.to_pem()).unwrap();
        setup
            .clone()
            .with_target_settings("caFile = ca.pem")
            .prepare_command(directory, &format!("https://127.0.0.1:{port}/event"))
    })
}

pub fn measure_transports() {
    const UNBATCHED_ROW_COUNT: usize = ROW_COUNT / 5;
    let (file, server_directory) =
        (data::create_csv(ROW_COUNT), std::path::PathBuf::from(data::get_server_setting("SFTP")));
    let read_setting = |name| fs::read_to_string(server_directory.join(name)).unwrap().trim().to_owned();
    fs::copy(&file, server_directory.join("files/bench.csv")).unwrap();
    let sftp_setup = ListenerSetup::new(format!(
        "source = \"sftp://rowcast@127.0.0.1:{}/?password=RAW({})&knownHostsFile={}&noop=true\", settle = 0",
        read_setting("sshd.port"),
        read_setting("password"),
        server_directory.join("known_hosts").display()
    ));
    let cases = [
        ListenerSetup::from_files(&file).with_batching().into_case("batches"),
        create_tls_case(ListenerSetup::from_files(&file).with_batching(), "batches over TLS"),
        sftp_setup.with_batching().into_case("batches from SFTP"),
        ListenerSetup::from_files(&data::create_csv(UNBATCHED_ROW_COUNT))
            .into_case("one row per request")
            .with_row_count(UNBATCHED_ROW_COUNT),
        create_tls_case(
            ListenerSetup::from_files(&data::create_csv(UNBATCHED_ROW_COUNT)),
            "one row per request over TLS",
        )
        .with_row_count(UNBATCHED_ROW_COUNT),
    ];
    compare_cases(ROW_COUNT, ReceiverConfig::default(), cases);
}
