//! A test topic on librdkafka's mock cluster, or on the brokers in `ROWCAST_TEST_KAFKA`.

use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

pub struct KafkaFixture {
    pub brokers: String,
    /// Also the prefix of each consumer group id.
    pub topic: String,
    partition_count: i32,
    mock_cluster: Option<MockCluster<'static, DefaultProducerContext>>,
}

fn generate_topic_name() -> String {
    format!("rowcast-test-{:x}", fastrand::u64(..))
}

impl KafkaFixture {
    pub fn new(partition_count: i32) -> Self {
        let Ok(brokers) = std::env::var("ROWCAST_TEST_KAFKA") else { return Self::with_mock_cluster(partition_count) };
        let kafka = Self { brokers, topic: generate_topic_name(), partition_count, mock_cluster: None };
        let admin: AdminClient<_> = kafka.build_client_config().create().unwrap();
        let topic = NewTopic::new(&kafka.topic, partition_count, TopicReplication::Fixed(-1));
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let options = AdminOptions::new().operation_timeout(Some(REQUEST_TIMEOUT));
        runtime.block_on(admin.create_topics([&topic], &options)).unwrap().remove(0).unwrap();
        kafka
    }

    /// Always uses the mock cluster, for tests that inject broker faults.
    pub fn with_mock_cluster(partition_count: i32) -> Self {
        let (mock, topic) = (MockCluster::new(1).unwrap(), generate_topic_name());
        mock.create_topic(&topic, partition_count, 1).unwrap();
        Self { brokers: mock.bootstrap_servers(), topic, partition_count, mock_cluster: Some(mock) }
    }

    pub fn get_mock_cluster(&self) -> &MockCluster<'static, DefaultProducerContext> {
        self.mock_cluster.as_ref().unwrap()
    }

    pub fn is_real(&self) -> bool {
        self.mock_cluster.is_none()
    }

    pub fn build_client_config(&self) -> ClientConfig {
        ClientConfig::new().set("bootstrap.servers", &self.brokers).clone()
    }

    /// Uses a short `sessionTimeout`, because a rebalance on the mock cluster takes almost that long. Real brokers
    /// require at least 6 seconds.
    pub fn build_buffer_block(&self, settings: &str) -> String {
        let (Self { brokers, topic, .. }, session_timeout_seconds) = (self, if self.is_real() { 6 } else { 4 });
        format!(
            "buffer.kafka {{ brokers = \"{brokers}\", topic = {topic}, groupId = {topic}, sessionTimeout = {session_timeout_seconds} s
             {settings} }}\n"
        )
    }

    fn create_group_consumer(&self, listener: &str) -> BaseConsumer {
        self.build_client_config().set("group.id", format!("{}.{listener}", self.topic)).create().unwrap()
    }

    /// Returns the number of messages written to each partition.
    pub fn get_high_watermarks(&self) -> Vec<i64> {
        let client = self.create_group_consumer("");
        (0..self.partition_count)
            .map(|partition| client.fetch_watermarks(&self.topic, partition, REQUEST_TIMEOUT).unwrap().1)
            .collect()
    }

    /// Returns the sum of the offsets that the consumer group of `listener` has committed.
    pub fn sum_committed_offsets(&self, listener: &str) -> i64 {
        let mut partition_list = TopicPartitionList::new();
        partition_list.add_partition_range(&self.topic, 0, self.partition_count - 1);
        let offsets = self.create_group_consumer(listener).committed_offsets(partition_list, REQUEST_TIMEOUT).unwrap();
        offsets.elements().iter().map(|element| element.offset().to_raw().unwrap().max(0)).sum()
    }

    /// Writes a message to partition 0, as an external producer would.
    pub fn write_message(&self, headers: &[(&str, &[u8])], body: &str) {
        let headers = headers.iter().fold(OwnedHeaders::new(), |owned_headers, &(key, value)| {
            owned_headers.insert(Header { key, value: Some(value) })
        });
        let producer: BaseProducer = self.build_client_config().create().unwrap();
        producer.send(BaseRecord::<(), _>::to(&self.topic).partition(0).headers(headers).payload(body)).unwrap();
        producer.flush(REQUEST_TIMEOUT).unwrap();
    }

    /// Writes a copy of the headers of the last message in partition 0.
    pub fn duplicate_last_message(&self) {
        let (consumer, mut partition_list) = (self.create_group_consumer(""), TopicPartitionList::new());
        partition_list.add_partition_offset(&self.topic, 0, Offset::Offset(self.get_high_watermarks()[0] - 1)).unwrap();
        consumer.assign(&partition_list).unwrap();
        let message = consumer.iter().next().unwrap().unwrap().detach();
        let producer: BaseProducer = self.build_client_config().create().unwrap();
        let record = BaseRecord::<(), ()>::to(&self.topic).partition(0);
        producer.send(record.headers(message.headers().unwrap().clone())).unwrap();
        producer.flush(REQUEST_TIMEOUT).unwrap();
    }

    /// Commits `offset` in partition 0 for the group of `listener`, as Kafka's admin tools would.
    pub fn set_offset(&self, listener: &str, offset: i64) {
        let mut partition_list = TopicPartitionList::new();
        partition_list.add_partition_offset(&self.topic, 0, Offset::Offset(offset)).unwrap();
        self.create_group_consumer(listener).commit(&partition_list, CommitMode::Sync).unwrap();
    }
}
