//! Benchmarks the rowcast executable with offset commits and ordering enabled. `scripts/bench.sh` starts the servers
//! and runs it. Each argument selects the jobs whose names contain it.

mod data;
mod footprint;
mod latency;
mod mock_targets;
mod parsers;
#[path = "../../tests/it/support/postgres_server.rs"]
mod postgres_server;
mod receiver;
mod runner;
mod scale;
mod setup;
mod throughput;
#[path = "../../tests/it/support/tls.rs"]
mod tls;
mod workloads;

const JOBS: &[(&str, fn())] = &[
    ("csv-batched", throughput::measure_csv_batched),
    ("postgres-batched", throughput::measure_postgres_batched),
    ("csv-single", throughput::measure_csv_unbatched),
    ("postgres-single", throughput::measure_postgres_unbatched),
    ("mariadb", throughput::measure_mariadb),
    ("sqlite", throughput::measure_sqlite),
    ("xlsx", throughput::measure_workbook),
    ("jsonl", throughput::measure_json_lines),
    ("wrapped-json", throughput::measure_wrapped_json),
    ("xml", throughput::measure_xml),
    ("zip", throughput::measure_zip),
    ("steps", throughput::measure_steps),
    ("lookup", throughput::measure_lookup),
    ("capacity", latency::measure_adaptive_concurrency),
    ("sessions", latency::measure_shared_sessions),
    ("latency", latency::measure_latency),
    ("backfill", footprint::measure_backfill),
    ("idle", footprint::measure_idle_usage),
    ("shapes", workloads::measure_row_shapes),
    ("small-files", workloads::measure_small_files),
    ("commands", workloads::measure_commands),
    ("queries", workloads::measure_queries),
    ("transports", workloads::measure_transports),
    ("orion", mock_targets::measure_orion),
    ("unomi", mock_targets::measure_unomi),
    ("shared-state", scale::measure_shared_state),
    #[cfg(feature = "kafka")]
    ("kafka-consumers", scale::kafka::measure_consumer_scaling),
    #[cfg(feature = "kafka")]
    ("kafka-throughput", scale::kafka::measure_throughput),
];

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if let [flag, path] = &arguments[..]
        && flag == "--read"
    {
        return parsers::parse_file(path);
    }
    let is_selected = |name: &str| arguments.is_empty() || arguments.iter().any(|pattern| name.contains(pattern));
    let selected_jobs: Vec<_> = JOBS.iter().filter(|(name, _)| is_selected(name)).collect();
    let names: Vec<&str> = JOBS.iter().map(|(name, _)| *name).collect();
    assert!(!selected_jobs.is_empty(), "no job name matches {arguments:?}; the job names are {}", names.join(", "));
    for (name, run_job) in selected_jobs {
        println!("{name}");
        run_job();
    }
}
