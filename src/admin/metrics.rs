//! Serves `/metrics` in the Prometheus text format. Listener names are the only user-supplied text in the output.

use std::fmt;
use std::sync::Arc;

use axum::extract;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use chrono::{DateTime, Utc};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use super::server_state::ServerState;
use super::throughput::ListenerSample;
use crate::diagnostics::{LATENCY_BOUNDS, State};

/// A metric with one value per listener: its name, its help text and its getter.
type MetricFamily<T> = (&'static str, &'static str, fn(&ListenerSample) -> T);

/// The encoder appends `_total` to each name.
const COUNTERS: [MetricFamily<u64>; 5] = [
    ("rows_delivered", "Rows that the target accepted.", |sample| sample.status.counts.delivered_count),
    ("rows_parked", "Rows that became dead letters.", |sample| sample.status.counts.dead_letter_count),
    ("rows_filtered", "Rows that a filter excluded.", |sample| sample.status.counts.filtered_count),
    ("retries", "Requests that failed and were retried.", |sample| sample.status.retry_count),
    ("files_refused", "Files that could not be read.", |sample| sample.status.rejected_file_count),
];
const GAUGES: [MetricFamily<u64>; 7] = [
    ("dead_letters", "Dead letters currently stored.", |sample| sample.status.dead_letter_count),
    ("backlog_rows", "Rows that have been read and not yet delivered.", |sample| sample.status.backlog_row_count),
    ("backlog_unread_rows", "Estimated number of table rows not yet read.", |sample| sample.status.pending_row_count),
    ("backlog_files", "Files not yet read.", |sample| sample.status.pending_file_count),
    ("concurrency", "Current limit on in-flight requests.", |sample| sample.status.concurrency as u64),
    ("overdue", "1 when expectEvery has passed without a row.", |sample| sample.status.is_overdue.into()),
    ("stuck", "1 when the listener fails /healthz.", |sample| sample.is_stuck.into()),
];
/// A listener whose value is `None` is omitted.
const AGE_GAUGES: [MetricFamily<Option<f64>>; 2] = [
    ("last_success_age_seconds", "Time since the target last accepted a row.", |sample| {
        sample.status.last_success_time.map(get_age_seconds)
    }),
    ("problem_age_seconds", "Age of the oldest active error, or 0.", |sample| {
        Some(sample.status.active_errors.iter().map(|error| error.start_time).min().map_or(0.0, get_age_seconds))
    }),
];
/// Always exported. Any other state is exported only while a listener is in it.
const STATES: [State; 5] = [State::Idle, State::Sending, State::Retrying, State::Holding, State::Paused];

/// Handles `GET /metrics`, which requires no token.
pub async fn serve_metrics(extract::State(server_state): extract::State<Arc<ServerState>>) -> impl IntoResponse {
    let samples = server_state.sampler.collect_samples(&server_state.supervisor).await;
    let mut registry = Registry::with_prefix("rowcast");
    let build_info = Info::new([("version", env!("CARGO_PKG_VERSION"))]);
    registry.register("build", "The version of rowcast, as a label", build_info);
    let start_time = ConstGauge::new(server_state.sampler.started_at.timestamp());
    registry.register("start_time_seconds", "When the agent started, as Unix time", start_time);
    registry.register_collector(Box::new(ListenerCollector(samples)));
    let mut body = String::new();
    prometheus_text::encode(&mut body, &registry).expect("writing to a `String` cannot fail");
    ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], body)
}

fn get_age_seconds(time: DateTime<Utc>) -> f64 {
    (Utc::now() - time).num_milliseconds().max(0) as f64 / 1000.0
}

#[derive(Debug)]
struct ListenerCollector(Vec<ListenerSample>);

impl Collector for ListenerCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let samples = || self.0.iter().map(|sample| (sample, [("listener", sample.status.name.as_str())]));
        for (name, help, get_value) in COUNTERS {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (sample, labels) in samples() {
                ConstCounter::new(get_value(sample)).encode(family.encode_family(&labels)?)?;
            }
        }
        for (name, help, get_value) in GAUGES {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (sample, labels) in samples() {
                family.encode_family(&labels)?.encode_gauge(&get_value(sample))?;
            }
        }
        for (name, help, get_value) in AGE_GAUGES {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (seconds, labels) in samples().filter_map(|(sample, labels)| Some((get_value(sample)?, labels))) {
                family.encode_family(&labels)?.encode_gauge(&seconds)?;
            }
        }

        let help = "1 for the state that the listener is in.";
        let mut family = encoder.encode_descriptor("state", help, None, MetricType::Gauge)?;
        for (ListenerSample { status, .. }, [listener_label]) in samples() {
            for state in STATES.into_iter().chain(Some(status.state).filter(|state| !STATES.contains(state))) {
                let labels = [listener_label, ("state", state.as_str())];
                family.encode_family(&labels)?.encode_gauge(&u64::from(state == status.state))?;
            }
        }

        let help = "Response time of the target.";
        let mut family = encoder.encode_descriptor("request_duration_seconds", help, None, MetricType::Histogram)?;
        for (ListenerSample { status, .. }, labels) in samples() {
            // The last count has no bound, so the encoder derives the `+Inf` bucket from `request_count`.
            let buckets: Vec<(f64, u64)> = LATENCY_BOUNDS.into_iter().zip(status.latency_buckets).collect();
            let request_count = status.latency_buckets.iter().sum();
            let mut histogram = family.encode_family(&labels)?;
            histogram.encode_histogram::<NoLabelSet>(status.latency_seconds, request_count, &buckets, None)?;
        }
        Ok(())
    }
}
