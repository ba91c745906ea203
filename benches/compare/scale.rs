//! Measures scaling to several hosts: the overhead of shared state, and the speedup from additional senders.

use crate::data;
use crate::postgres_server::PostgresServer;
use crate::receiver::ReceiverConfig;
use crate::runner::{BenchmarkCase, CompletionMode, compare_cases, report_rate_ratio};
use crate::setup::ListenerSetup;
use crate::throughput::BATCHED_ROW_COUNT;

/// Uses a dedicated server, because sled syncs its commits and the server with the source tables has `fsync` off.
pub fn measure_shared_state() {
    let (_server, url) = PostgresServer::start_server();
    for sql in ["ALTER SYSTEM SET fsync = on", "SELECT pg_reload_conf()"] {
        data::run_psql(&url, sql);
    }
    let local_setup = ListenerSetup::from_files(&data::create_csv(BATCHED_ROW_COUNT)).with_batching();
    let shared_setup = local_setup.clone().with_settings(&format!("state.url = \"{url}\""));
    let shared_case =
        BenchmarkCase::new("state in PostgreSQL", CompletionMode::ExitAfterDelivery, move |directory, receiver_url| {
            data::run_psql(&url, "SET client_min_messages = error; DROP SCHEMA IF EXISTS rowcast CASCADE");
            shared_setup.prepare_command(directory, receiver_url)
        });
    report_rate_ratio(
        &compare_cases(
            BATCHED_ROW_COUNT,
            ReceiverConfig::default(),
            [shared_case, local_setup.into_case("state in sled")],
        ),
        0.8,
    );
}

#[cfg(feature = "kafka")]
#[path = "../../tests/it/shared_state/kafka/broker.rs"]
#[allow(dead_code, reason = "the integration tests use the other items")]
mod broker;

#[cfg(feature = "kafka")]
pub mod kafka {
    use std::process::{Child, Stdio};
    use std::time::{Duration, Instant};

    use super::broker::KafkaFixture;
    use crate::data;
    use crate::receiver::{Receiver, ReceiverConfig};
    use crate::runner::{get_run_count, report_lower_bound, reset_run_directory, stop_process};
    use crate::setup::{BATCH_SETTINGS, ListenerSetup};

    /// The count is high because the mock cluster retains only 5 MB per partition.
    const PARTITION_COUNT: i32 = 64;
    const RUN_TIMEOUT: Duration = Duration::from_secs(120);

    /// Produces `row_count` rows to a topic, consumes them, and returns both rates. Excludes the group join time.
    fn measure_topic_rates(
        row_count: usize,
        sender_count: usize,
        target_settings: &str,
        receiver_config: ReceiverConfig,
    ) -> [f64; 2] {
        let (kafka, directory) = (KafkaFixture::new(PARTITION_COUNT), reset_run_directory());
        let receiver = Receiver::start_server(ReceiverConfig { should_record_arrivals: true, ..receiver_config });
        let setup = ListenerSetup::from_files(&data::create_csv(row_count)).with_target_settings(target_settings);
        let mut reader = setup
            .clone()
            .with_settings(&kafka.build_buffer_block("role = read"))
            .prepare_command(&directory.join("reader"), &receiver.url);
        let start_time = Instant::now();
        assert!(reader.stdout(Stdio::null()).status().unwrap().success());
        let produce_duration = start_time.elapsed();

        let sender = setup.with_settings(&kafka.build_buffer_block("role = send")).with_arguments(&["run"]);
        let start_sender = |index: usize| {
            sender.prepare_command(&directory.join(index.to_string()), &receiver.url).stdout(Stdio::null()).spawn()
        };
        let senders: Vec<Child> = (0..sender_count).map(|index| start_sender(index).unwrap()).collect();
        while receiver.lock_statistics().event_count < row_count && start_time.elapsed() < RUN_TIMEOUT {
            std::thread::sleep(Duration::from_millis(20));
        }
        senders.into_iter().for_each(stop_process);
        let statistics = receiver.lock_statistics();
        assert_eq!(statistics.event_count, row_count);
        [produce_duration, statistics.arrival_times[row_count - 1] - statistics.arrival_times[0]]
            .map(|duration| row_count as f64 / duration.as_secs_f64())
    }

    fn measure_median_rates(
        row_count: usize,
        sender_count: usize,
        target_settings: &str,
        receiver_config: ReceiverConfig,
    ) -> [f64; 2] {
        let mut rates: Vec<_> = (0..get_run_count())
            .map(|_| measure_topic_rates(row_count, sender_count, target_settings, receiver_config))
            .collect();
        [0, 1].map(|phase_index| {
            rates.sort_by(|a, b| a[phase_index].total_cmp(&b[phase_index]));
            rates[rates.len() / 2][phase_index]
        })
    }

    fn print_rate(label: &str, rate: f64) -> f64 {
        println!("  {label:<44} {:>10} rows/s", rowcast::diagnostics::format_number(rate as u64));
        rate
    }

    pub fn measure_consumer_scaling() {
        for (concurrency, rows_per_sender) in [("64", 25_000), ("auto", 100_000)] {
            let [one_sender_rate, four_sender_rate] = [1, 4].map(|sender_count| {
                let target_settings = format!("concurrency = {concurrency}");
                let [_, rate] = measure_median_rates(
                    sender_count * rows_per_sender,
                    sender_count,
                    &target_settings,
                    ReceiverConfig::with_delay_ms(20),
                );
                print_rate(&format!("senders = {sender_count}, {target_settings}, 20 ms RTT"), rate)
            });
            report_lower_bound("ratio", four_sender_rate / one_sender_rate, 3.5);
        }
    }

    pub fn measure_throughput() {
        let [produce_rate, consume_rate] =
            measure_median_rates(1_000_000, 1, BATCH_SETTINGS, ReceiverConfig::default());
        print_rate("one reader into Kafka", produce_rate);
        print_rate("one sender out of Kafka, in batches", consume_rate);
    }
}
