//! Measures throughput to a high-latency API, where concurrency limits the rate, and the commit-to-API latency.

use std::time::{Duration, Instant};

use sqlx::Connection;

use crate::data;
use crate::receiver::{Receiver, ReceiverConfig};
use crate::runner::{self, compare_cases, report_lower_bound, report_upper_bound};
use crate::setup::{ListenerSetup, build_mapper, build_numbered_params};

const ROUND_TRIP_MS: u64 = 50;
const ROUND_TRIPS_PER_SECOND: usize = 1000 / ROUND_TRIP_MS as usize;

pub fn measure_adaptive_concurrency() {
    for capacity in [20, 200] {
        let max_rate = capacity * ROUND_TRIPS_PER_SECOND;
        let receiver_config =
            ReceiverConfig { capacity: Some(capacity), ..ReceiverConfig::with_delay_ms(ROUND_TRIP_MS) };
        let setup = ListenerSetup::from_files(&data::create_csv(10 * max_rate));
        let measurement = compare_cases(
            10 * max_rate,
            receiver_config,
            [setup.into_case(&format!("default settings, capacity {capacity}"))],
        )[0];
        report_lower_bound("rate / max rate", measurement.rate / max_rate as f64, 0.9);
        report_upper_bound("% rejected", measurement.rejection_ratio * 100.0, 2.0);
    }
}

pub fn measure_shared_sessions() {
    let max_rate = 200 * ROUND_TRIPS_PER_SECOND;
    let file = data::create_custom_csv("shared", &data::COLUMNS, 5 * max_rate, |id| {
        let mut row = data::generate_row(id);
        if fastrand::u8(..10) == 0 {
            row[3] = format!("shared{}@example.com", fastrand::u8(..50));
        }
        row
    });
    let setup = ListenerSetup::from_files(&file)
        .with_mapper(build_mapper("email", &build_numbered_params()))
        .with_target_settings("concurrency = 200");
    let rate = compare_cases(
        5 * max_rate,
        ReceiverConfig::with_delay_ms(ROUND_TRIP_MS),
        [setup.into_case("concurrency 200, 10% of rows in 50 sessions")],
    )[0]
    .rate;
    report_lower_bound("rate / (concurrency / round trip)", rate / max_rate as f64, 0.9);
}

pub fn measure_latency() {
    const ROW_COUNT: usize = 1000;
    let url = data::create_postgres_database("latency", |_| {});
    data::run_psql(
        &url,
        "SET client_min_messages = error; DROP TABLE IF EXISTS bench; CREATE TABLE bench (id serial PRIMARY KEY); INSERT INTO bench VALUES (0)",
    );
    let receiver = Receiver::start_server(ReceiverConfig { should_record_arrivals: true, ..ReceiverConfig::default() });
    let setup = ListenerSetup::from_table(&url)
        .with_mapper(build_mapper("id", ""))
        .with_settings("interval = 100 ms")
        .with_arguments(&["run"]);
    let agent = setup.prepare_command(&runner::reset_run_directory(), &receiver.url).spawn().unwrap();
    let wait_for_events = |event_count| {
        while receiver.lock_statistics().event_count < event_count {
            std::thread::sleep(Duration::from_millis(10));
        }
    };
    wait_for_events(1);
    let commit_times = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let mut connection = sqlx::PgConnection::connect(&url).await.unwrap();
        let mut commit_times = Vec::new();
        for _ in 0..ROW_COUNT {
            sqlx::raw_sql("INSERT INTO bench DEFAULT VALUES").execute(&mut connection).await.unwrap();
            commit_times.push(Instant::now());
            std::thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
        }
        commit_times
    });
    wait_for_events(1 + ROW_COUNT);
    runner::stop_process(agent);
    let arrival_times = receiver.lock_statistics().arrival_times.split_off(1);
    let mut latencies: Vec<Duration> = commit_times
        .into_iter()
        .zip(arrival_times)
        .map(|(commit_time, arrival_time)| arrival_time - commit_time)
        .collect();
    latencies.sort();
    report_upper_bound(
        "p99 in ms, with interval = 100 ms",
        latencies[ROW_COUNT * 99 / 100].as_secs_f64() * 1000.0,
        120.0,
    );
}
