//! Implements `Broker` for Kafka.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rdkafka::ClientConfig;
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use tokio_util::sync::CancellationToken;

use super::client::{create_blocking_consumer, fetch_partition_ids};
use super::partition_source::PartitionSource;
use super::producer::Producer;
use super::run_markers::RunMarkerTarget;
use super::{assignment, backlog};
use crate::buffer::stream::{Broker, ReaderIdentity, Stream};
use crate::config::Section;
use crate::contracts::{Context, Source, Target};
use crate::diagnostics::{Report, Result, text};
use crate::pipeline::SenderSettings;
use crate::runtime::run_blocking;
use crate::state::ListenerState;

/// The stateless `Broker` implementation. Connection settings come from each `Stream`.
pub struct Kafka;

/// Reports a configuration error for each entry of `properties` that librdkafka rejects.
pub fn create_broker(kafka: &Section, properties: &BTreeMap<String, String>) -> Option<&'static dyn Broker> {
    for (name, value) in properties {
        if let Err(KafkaError::ClientConfig(_, reason, ..)) =
            ClientConfig::new().set(name, value).create_native_config()
        {
            kafka.get("properties").report_error(reason, "use the names and values of librdkafka's CONFIGURATION.md");
        }
    }
    Some(&Kafka)
}

fn count_partitions(stream: &Stream) -> Result<usize> {
    let client = create_blocking_consumer(stream, &[])?;
    fetch_partition_ids(&client, &stream.topic).map(|partition_ids| partition_ids.len()).map_err(|error| {
        std::iter::from_fn(|| client.poll(Duration::from_millis(50))).take(100).for_each(drop);
        client.context().convert_error(stream, &error)
    })
}

#[async_trait]
impl Broker for Kafka {
    async fn check_stream(&self, stream: &Arc<Stream>, report: &mut Report) -> Result<()> {
        let owned_stream = stream.clone();
        let partition_count = run_blocking(move || count_partitions(&owned_stream)).await?;
        let partition_count = text::format_count(partition_count as u64, "partition");
        let group = &stream.group;
        report.add_success(format!("{} has {partition_count}", stream.get_description()));
        report.add_note(match stream.has_output_committer {
            true => "a file target has one sender: without `state`, run the sender for this listener on only one agent",
            false => "the maximum number of agents that send concurrently equals the partition count",
        });
        report.add_note("rows remain in the topic only for its retention period, which is untested");
        report.add_note(format!(
            "no message was written or read, so the permissions for the topic and the group {group} are untested"
        ));
        Ok(())
    }

    async fn has_backlog(&self, stream: Stream) -> Result<bool> {
        run_blocking(move || backlog::has_backlog(&stream)).await
    }

    fn create_producer(
        &self,
        stream: &Arc<Stream>,
        reader_identity: ReaderIdentity,
        state: &ListenerState,
    ) -> Arc<dyn Target> {
        let producer = Arc::new(Producer::new(stream.clone(), reader_identity));
        if stream.has_output_committer {
            Arc::new(RunMarkerTarget { producer, state: state.clone() })
        } else {
            producer
        }
    }

    async fn open_source(&self, stream: &Arc<Stream>, context: Context) -> Result<Box<dyn Source>> {
        Ok(Box::new(PartitionSource::open_source(stream, context).await?))
    }

    async fn run_sender(
        &self,
        stream: &Arc<Stream>,
        sender: &SenderSettings,
        context: &Context,
        shutdown: &CancellationToken,
    ) -> Result<()> {
        assignment::run_sender(stream, sender, context, shutdown).await
    }
}
