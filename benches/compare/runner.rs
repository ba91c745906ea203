//! Runs benchmark cases in interleaved rounds, and reports the medians of each case.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::data;
use crate::receiver::{Receiver, ReceiverConfig};

const RUN_TIMEOUT: Duration = Duration::from_secs(600);

/// The condition that ends a run.
#[derive(Clone, Copy, PartialEq)]
pub enum CompletionMode {
    /// The process exits, and the receiver's event count must equal the row count.
    ExitAfterDelivery,
    /// The process is killed when the receiver's event count reaches the row count.
    KillAfterDelivery,
    /// The process exits, and the receiver's event count is not checked.
    ExitOnly,
}

/// Prepares a run from an empty directory and the receiver's URL, and returns the command to measure.
type CommandFactory = Box<dyn Fn(&Path, &str) -> Command>;

pub struct BenchmarkCase {
    pub label: String,
    pub completion_mode: CompletionMode,
    /// Overrides the `row_count` argument of `compare_cases`.
    pub row_count: Option<usize>,
    prepare_command: CommandFactory,
}

impl BenchmarkCase {
    pub fn new(
        label: &str,
        completion_mode: CompletionMode,
        prepare_command: impl Fn(&Path, &str) -> Command + 'static,
    ) -> Self {
        Self { label: label.to_owned(), completion_mode, row_count: None, prepare_command: Box::new(prepare_command) }
    }

    pub fn with_row_count(self, row_count: usize) -> Self {
        Self { row_count: Some(row_count), ..self }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Measurement {
    /// Rows per second, including the startup time.
    pub rate: f64,
    /// CPU seconds per million rows.
    pub cpu_seconds: f64,
    pub peak_mb: f64,
    /// The fraction of requests that received status 429.
    pub rejection_ratio: f64,
}

pub fn reset_run_directory() -> PathBuf {
    let directory = data::get_work_directory().join("run");
    _ = fs::remove_dir_all(&directory);
    fs::create_dir_all(&directory).unwrap();
    directory
}

pub fn stop_process(mut child: Child) {
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    child.wait().unwrap();
}

fn run_case(case: &BenchmarkCase, row_count: usize, receiver_config: ReceiverConfig) -> Measurement {
    let (directory, receiver) = (reset_run_directory(), Receiver::start_server(receiver_config));
    let case_command = (case.prepare_command)(&directory, &receiver.url);
    let mut command = Command::new("/usr/bin/time");
    command.args(["-q", "-f", "%U %S %M", "-o", "usage"]).arg(case_command.get_program()).args(case_command.get_args());
    command.current_dir(&directory).stdout(Stdio::null()).stderr(fs::File::create(directory.join("stderr")).unwrap());
    for proxy in ["http_proxy", "https_proxy", "all_proxy"] {
        command.env_remove(proxy).env_remove(proxy.to_uppercase());
    }
    let start_time = Instant::now();
    let mut child = command.spawn().unwrap();
    if case.completion_mode == CompletionMode::KillAfterDelivery {
        while receiver.lock_statistics().event_count < row_count
            && start_time.elapsed() < RUN_TIMEOUT
            && child.try_wait().unwrap().is_none()
        {
            std::thread::sleep(Duration::from_millis(10));
        }
        let child_pid_text = fs::read_to_string(format!("/proc/{0}/task/{0}/children", child.id())).unwrap_or_default();
        child_pid_text.trim().parse().ok().and_then(Pid::from_raw).inspect(|pid| _ = kill_process(*pid, Signal::KILL));
    }
    let status = child.wait().unwrap();
    let statistics = receiver.lock_statistics();
    let (is_successful, end_time) = match case.completion_mode {
        CompletionMode::ExitAfterDelivery => (status.success() && statistics.event_count == row_count, Instant::now()),
        CompletionMode::KillAfterDelivery => {
            (statistics.event_count >= row_count, statistics.last_event_time.unwrap_or(start_time))
        }
        CompletionMode::ExitOnly => (status.success(), Instant::now()),
    };
    let read_file = |name| fs::read_to_string(directory.join(name)).unwrap_or_default();
    assert!(
        is_successful,
        "{}: {status}, {} of {row_count} rows\n{}",
        case.label,
        statistics.event_count,
        read_file("stderr")
    );
    let usage: Vec<f64> = read_file("usage").split_whitespace().map(|number| number.parse().unwrap()).collect();
    Measurement {
        rate: row_count as f64 / (end_time - start_time).as_secs_f64(),
        cpu_seconds: (usage[0] + usage[1]) * 1e6 / row_count as f64,
        peak_mb: usage[2] / 1024.0,
        rejection_ratio: statistics.rejected_count as f64 / statistics.request_count.max(1) as f64,
    }
}

/// Returns the number of runs per median: `ROWCAST_BENCH_RUNS`, or 5 by default.
pub fn get_run_count() -> usize {
    std::env::var("ROWCAST_BENCH_RUNS").map_or(5, |run_count| run_count.parse().unwrap())
}

/// Prints one line per case, and returns the median measurements in the order of `cases`.
pub fn compare_cases(
    row_count: usize,
    receiver_config: ReceiverConfig,
    cases: impl IntoIterator<Item = BenchmarkCase>,
) -> Vec<Measurement> {
    let cases: Vec<BenchmarkCase> = cases.into_iter().collect();
    let run_round = |_| {
        cases
            .iter()
            .map(|round_case| run_case(round_case, round_case.row_count.unwrap_or(row_count), receiver_config))
            .collect()
    };
    let rounds: Vec<Vec<Measurement>> = (0..get_run_count()).map(run_round).collect();
    let summarize_case = |(index, case): (usize, &BenchmarkCase)| {
        let compute_median = |get_metric: fn(&Measurement) -> f64| {
            let mut values: Vec<f64> = rounds.iter().map(|round| get_metric(&round[index])).collect();
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        };
        let (rate, cpu_seconds) = (compute_median(|run| run.rate), compute_median(|run| run.cpu_seconds));
        let (peak_mb, rejection_ratio) = (compute_median(|run| run.peak_mb), compute_median(|run| run.rejection_ratio));
        let (label, rate_text) = (&case.label, rowcast::diagnostics::format_number(rate as u64));
        println!("  {label:<44} {rate_text:>10} rows/s {cpu_seconds:>8.2} CPU s/M {peak_mb:>6.1} MB");
        Measurement { rate, cpu_seconds, peak_mb, rejection_ratio }
    };
    cases.iter().enumerate().map(summarize_case).collect()
}

pub fn report_lower_bound(metric_name: &str, value: f64, target: f64) {
    println!(
        "  => {metric_name}: {value:.2}, target at least {target}: {}",
        if value >= target { "met" } else { "MISSED" }
    );
}

pub fn report_upper_bound(metric_name: &str, value: f64, target: f64) {
    println!(
        "  => {metric_name}: {value:.2}, target at most {target}: {}",
        if value <= target { "met" } else { "MISSED" }
    );
}

/// Compares the ratio of the first two rates with `target`. Prints nothing if only one case ran.
pub fn report_rate_ratio(measurements: &[Measurement], target: f64) {
    if let [subject, baseline, ..] = measurements {
        report_lower_bound("ratio", subject.rate / baseline.rate, target);
    }
}
