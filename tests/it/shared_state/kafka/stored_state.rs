//! Tests compatibility with the state, topic messages and consumer group offsets that earlier releases wrote.

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{Header, Headers, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};

use super::broker::KafkaFixture;
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::rows::{MAPPER, assert_ids_delivered_once, build_user_csv, parse_event_ids};
use crate::support::{WAIT_TIMEOUT, fixture, wait_until};

const TOPIC: &str = "fixture";
const LISTENERS: [&str; 2] = ["events", "lines"];
const REJECTED_ID: usize = 2;
const RETRIED_ID: usize = 7;

#[derive(Serialize, Deserialize)]
struct StoredMessage {
    key: Option<Vec<u8>>,
    payload: Option<Vec<u8>>,
    headers: Vec<(String, Option<Vec<u8>>)>,
}

#[derive(Serialize, Deserialize)]
struct TopicDump {
    messages: Vec<StoredMessage>,
    /// The committed offset and its metadata, for each listener's group.
    commits: [(i64, String); 2],
}

fn start_kafka() -> KafkaFixture {
    let mut kafka = KafkaFixture::with_mock_cluster(1);
    kafka.get_mock_cluster().create_topic(TOPIC, 1, 1).unwrap();
    kafka.topic = TOPIC.into();
    kafka
}

/// Returns a consumer in the group of `listener`, and a partition list with partition 0 at `offset`.
fn create_consumer(kafka: &KafkaFixture, listener: &str, offset: i64) -> (BaseConsumer, TopicPartitionList) {
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition_offset(TOPIC, 0, Offset::Offset(offset)).unwrap();
    let mut config = kafka.build_client_config();
    (
        config.set("group.id", format!("{TOPIC}.{listener}")).set("enable.auto.commit", "false").create().unwrap(),
        partitions,
    )
}

fn dump_topic(kafka: &KafkaFixture) -> TopicDump {
    let (consumer, partitions) = create_consumer(kafka, "dump", 0);
    consumer.assign(&partitions).unwrap();
    let messages = consumer.iter().take(kafka.get_high_watermarks()[0] as usize).map(Result::unwrap).map(|message| {
        let headers = message.headers().unwrap().iter();
        StoredMessage {
            key: message.key().map(Vec::from),
            payload: message.payload().map(Vec::from),
            headers: headers.map(|header| (header.key.to_owned(), header.value.map(Vec::from))).collect(),
        }
    });
    let read_commit = |listener| {
        let offsets =
            create_consumer(kafka, listener, 0).0.committed_offsets(partitions.clone(), WAIT_TIMEOUT).unwrap();
        let committed_partition = offsets.find_partition(TOPIC, 0).unwrap();
        (committed_partition.offset().to_raw().unwrap(), committed_partition.metadata().to_owned())
    };
    TopicDump { messages: messages.collect(), commits: LISTENERS.map(read_commit) }
}

fn restore_topic(kafka: &KafkaFixture, dump: &TopicDump) {
    let producer: BaseProducer = kafka.build_client_config().create().unwrap();
    for message in &dump.messages {
        let add_header = |headers: OwnedHeaders, (key, value): &(String, Option<Vec<u8>>)| {
            headers.insert(Header { key, value: value.as_deref() })
        };
        let record = BaseRecord::to(TOPIC).headers(message.headers.iter().fold(OwnedHeaders::new(), add_header));
        let record = BaseRecord { key: message.key.as_deref(), payload: message.payload.as_deref(), ..record };
        producer.send(record).unwrap();
    }
    producer.flush(WAIT_TIMEOUT).unwrap();
    for (listener, (offset, metadata)) in LISTENERS.iter().zip(&dump.commits) {
        let (consumer, partitions) = create_consumer(kafka, listener, *offset);
        partitions.find_partition(TOPIC, 0).unwrap().set_metadata(metadata);
        consumer.commit(&partitions, CommitMode::Sync).unwrap();
    }
}

/// The sender of `events` stores its position in Kafka. The sender of `lines`, a file target, uses the state store.
fn configure_listeners(environment: &TestEnvironment, kafka: &KafkaFixture, api: &MockApi) {
    environment.write_config(&format!(
        "{}listeners += {{ name = events, inputPath = in/events, archivePath = archive\n{MAPPER}{} }}\n\
         listeners += {{ name = lines, inputPath = in/lines, archivePath = archive\n\
         target {{ type = file, destination = \"file:out?fileName=r.csv\" }} }}\n",
        kafka.build_buffer_block(""),
        api.build_target_block(""),
    ));
}

fn write_rows(environment: &TestEnvironment, row_ids: std::ops::Range<usize>) {
    for listener in LISTENERS {
        environment.write_file(&format!("in/{listener}/{}.csv", row_ids.start), build_user_csv(row_ids.clone(), 1000));
    }
}

fn find_retried_key(api: &MockApi) -> Option<String> {
    api.get_requests()
        .iter()
        .find(|request| parse_event_ids(request) == [RETRIED_ID])
        .map(|request| request.get_header("idempotency-key").to_owned())
}

fn create_state(environment: &TestEnvironment) {
    let api = MockApi::with_handler(|request| match parse_event_ids(request)[0] {
        REJECTED_ID => MockResponse::from_status(422),
        RETRIED_ID => MockResponse::from_status(503),
        _ => MockResponse::new_ok(),
    });
    let kafka = start_kafka();
    configure_listeners(environment, &kafka, &api);
    write_rows(environment, 0..10);
    let agent = environment.start_agent();
    wait_until("every row was sent", || {
        api.get_event_count() == 8
            && find_retried_key(&api).is_some()
            && environment.read_file("out/r.csv") == build_user_csv(0..10, 1000)
    });
    agent.stop_process();
    environment.write_file("idempotency-key", find_retried_key(&api).unwrap());
    environment.write_file("topic.json", serde_json::to_vec(&dump_topic(&kafka)).unwrap());
}

#[test]
fn readers_and_senders_resume_from_every_format() {
    let members = ["state", "in", "out", "idempotency-key", "topic.json"];
    fixture::test_every_format("-kafka", &members, create_state, |environment| {
        let (api, kafka) = (MockApi::new(), start_kafka());
        restore_topic(&kafka, &serde_json::from_str(&environment.read_file("topic.json")).unwrap());
        configure_listeners(environment, &kafka, &api);
        write_rows(environment, 10..11);
        environment.run_once().assert_exit_code(0);
        assert_ids_delivered_once(&api, [RETRIED_ID, 10]);
        assert_eq!(find_retried_key(&api).unwrap(), environment.read_file("idempotency-key"));
        assert_eq!(environment.read_file("out/r.csv"), build_user_csv(0..11, 1000));
        environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
        assert_ids_delivered_once(&api, [RETRIED_ID, 10, REJECTED_ID]);
    });
}
