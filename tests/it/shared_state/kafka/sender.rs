//! Tests the sender, which consumes the topic and delivers to the target.

use std::collections::HashMap;
use std::time::Duration;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rustix::process::Signal;

use super::broker::KafkaFixture;
use crate::delivery::versions;
use crate::shared_state::agent_requests::{
    build_agent_target, get_agent_requests, start_delayed_api, wait_for_agent_request, wait_for_all_rows,
};
use crate::shared_state::cluster::{SharedDirectories, StateDatabase};
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::http::{AdminClient, build_admin_block};
use crate::support::rows::{
    MAPPER, assert_ids_delivered_once, assert_sessions_in_order, build_rows_listener, build_user_csv,
    create_rows_environment, parse_event_ids,
};
use crate::support::{WAIT_TIMEOUT, wait_until};

fn populate_topic(kafka: &KafkaFixture, api: &MockApi, row_count: usize, user_count: usize) {
    create_rows_environment(
        &(api.build_target_block("") + &kafka.build_buffer_block("role = read")),
        row_count,
        user_count,
    )
    .run_once()
    .assert_exit_code(0);
}

fn create_sender(kafka: &KafkaFixture, target: String) -> TestEnvironment {
    TestEnvironment::new(&build_rows_listener(&(target + &kafka.build_buffer_block("role = send"))))
}

#[test]
fn committed_offset_stops_at_retried_row_and_shutdown_causes_no_duplicates() {
    let api = MockApi::with_handler(|request| {
        if parse_event_ids(request) == [10] { MockResponse::from_status(503) } else { MockResponse::new_ok() }
    });
    let kafka = KafkaFixture::new(1);
    populate_topic(&kafka, &api, 100, 100);
    let first_sender = create_sender(&kafka, api.build_target_block(""));
    let agent = first_sender.start_agent();
    api.wait_for_events(99);
    wait_until("`status` reports the backlog", || {
        first_sender.run_command(&["status"]).get_combined_output().contains("90 messages in Kafka")
    });
    agent.stop_process();
    assert_eq!(kafka.sum_committed_offsets("rows"), 10);

    api.set_handler(|_| MockResponse::new_ok());
    create_sender(&kafka, api.build_target_block("")).run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..100);
    assert_eq!(kafka.sum_committed_offsets("rows"), 100);
    let attempts: Vec<_> = api.get_requests().into_iter().filter(|request| parse_event_ids(request) == [10]).collect();
    assert!(
        attempts
            .iter()
            .all(|request| request.get_header("idempotency-key") == attempts[0].get_header("idempotency-key"))
    );
}

#[test]
fn rejected_row_is_dead_lettered_with_source_location_and_replayed_from_any_node() {
    let api = MockApi::with_handler(|request| {
        if parse_event_ids(request) == [3] {
            MockResponse::from_status(400).with_body("no")
        } else {
            MockResponse::new_ok()
        }
    });
    let (kafka, database, directories) = (KafkaFixture::new(2), StateDatabase::new(), SharedDirectories::new(1));
    let config = api.build_target_block("") + &directories.build_listeners_config() + &kafka.build_buffer_block("");
    let [node_a, workstation] = ["a", "workstation"].map(|name| database.create_node(name, &config));
    directories.write_input_file(0, "rows.csv", build_user_csv(0..10, 2));
    let agent = node_a.start_agent();
    wait_until("all 10 offsets are committed", || kafka.sum_committed_offsets("l0") == 10);
    workstation
        .run_command(&["dead-letters", "list", "l0"])
        .assert_output_contains("l0@kafka.a: rows.csv line 5")
        .assert_output_contains("no");
    agent.stop_process();
    workstation
        .run_command(&["status"])
        .assert_output_contains("l0@kafka.a: stopped")
        .assert_output_contains("dead letters  1 row");
    let node_b = database.create_node("b", &(config + &build_admin_block("")));
    let _other_agent = node_b.start_agent();
    wait_until("`status` reports the stopped sender's dead letters", || node_b.run_command(&["status"]).exit_code == 3);
    assert_eq!(
        AdminClient::from_environment(&node_b).send_request("GET /api/listeners/l0@kafka.a/dead-letters").parse_json()
            ["total"],
        1
    );
    assert!(!workstation.run_command(&["offsets", "show"]).get_combined_output().contains("not in the configuration"));

    api.set_handler(|_| MockResponse::new_ok());
    workstation.run_command(&["dead-letters", "replay", "l0"]).assert_exit_code(0).assert_output_contains("1 row sent");
    assert_ids_delivered_once(&api, 0..10);
    let attempts: Vec<_> = api.get_requests().into_iter().filter(|request| parse_event_ids(request) == [3]).collect();
    assert_ne!(attempts[0].get_header("idempotency-key"), attempts[1].get_header("idempotency-key"));
    assert!(workstation.list_dead_letters().is_empty());
}

#[test]
fn sender_rebalance_preserves_session_order() {
    let (kafka, api) = (KafkaFixture::new(4), start_delayed_api());
    populate_topic(&kafka, &api, 3000, 40);
    let [node_a, node_b] = ["a", "b"].map(|name| create_sender(&kafka, build_agent_target(&api, name)));
    let first_agent = node_a.start_agent();
    api.wait_for_events(50);
    let _second_agent = node_b.start_agent();
    wait_for_agent_request(&api, "b");
    node_a.wait_for_log("has 2 partitions");
    first_agent.stop_process();
    node_b.wait_for_log("has 4 partitions");
    wait_for_all_rows(&api, 3000);
    // The mock cluster rejects the last commit before a rebalance, whereas a real broker accepts it.
    assert!(
        api.get_event_count() <= if kafka.is_real() { 3000 } else { 3100 },
        "{} rows arrived",
        api.get_event_count()
    );
}

#[test]
fn suspended_sender_is_replaced_and_sends_no_stale_rows_after_resume() {
    let (kafka, api) = (KafkaFixture::new(1), start_delayed_api());
    populate_topic(&kafka, &api, 1000, 5);
    let [node_a, node_b] = ["a", "b"].map(|name| create_sender(&kafka, build_agent_target(&api, name)));
    let first_agent = node_a.start_agent();
    api.wait_for_events(20);
    api.set_handler(|_| MockResponse::new_ok().with_delay(Duration::from_secs(2)));
    api.wait_for_events(api.get_event_count() + 1);
    first_agent.send_signal(Signal::STOP);
    api.set_handler(|_| MockResponse::new_ok());
    let _second_agent = node_b.start_agent();
    wait_until("sender b commits all 1000 offsets", || kafka.sum_committed_offsets("rows") == 1000);
    let initial_request_count = get_agent_requests(&api, "a").len();
    first_agent.send_signal(Signal::CONT);
    wait_until("sender a rejoins the consumer group", || node_a.read_log().matches(" partition of ").count() > 1);
    assert_eq!(
        (get_agent_requests(&api, "a").len(), kafka.sum_committed_offsets("rows")),
        (initial_request_count, 1000)
    );
    assert_sessions_in_order(&api);
    let mut idempotency_keys = HashMap::new();
    for request in api.get_requests() {
        let key = request.get_header("idempotency-key").to_owned();
        assert_eq!(
            *idempotency_keys.entry(parse_event_ids(&request)).or_insert(key.clone()),
            key,
            "a duplicate has another idempotency key"
        );
    }
}

#[test]
fn long_target_outage_leaves_backlog_in_kafka() {
    let (kafka, api) = (KafkaFixture::new(4), MockApi::with_handler(|_| MockResponse::from_status(503)));
    populate_topic(&kafka, &api, 70_000, 500);
    let node = create_sender(&kafka, api.build_target_block("batch.size = 200"));
    let _agent = node.start_agent();
    wait_until("the sender has retried for 7 s, which pauses the consumer", || {
        api.get_requests().first().is_some_and(|request| request.received_at.elapsed() > Duration::from_secs(7))
    });
    assert!(node.get_listener_status()["backlog"].as_u64().unwrap() < 55_000);
    api.set_handler(|_| MockResponse::new_ok());
    api.wait_for_events(70_000);
    assert_ids_delivered_once(&api, 0..70_000);
    assert_sessions_in_order(&api);
}

#[test]
fn offset_beyond_end_of_recreated_topic_skips_no_rows() {
    let (kafka, api) = (KafkaFixture::new(1), MockApi::new());
    populate_topic(&kafka, &api, 20, 2);
    kafka.set_offset("rows", 500);
    let node = create_sender(&kafka, api.build_target_block(""));
    let _agent = node.start_agent();
    node.wait_for_log("decreased from 500 to 0");
    api.wait_for_events(20);
    assert_ids_delivered_once(&api, 0..20);
}

#[test]
fn retention_loss_is_reported_and_unexpected_messages_are_dead_lettered_or_skipped() {
    let (kafka, api) = (KafkaFixture::with_mock_cluster(1), MockApi::new());
    kafka.set_offset("rows", 0);
    let producer: BaseProducer = kafka.build_client_config().create().unwrap();
    let produce_message = |listener: &str, body: &str| {
        let headers = OwnedHeaders::new().insert(Header { key: "rowcast", value: Some(listener) });
        producer.send(BaseRecord::<(), _>::to(&kafka.topic).payload(body).headers(headers)).unwrap();
        producer.flush(WAIT_TIMEOUT).unwrap();
    };
    // The mock cluster retains 5 MB per partition.
    (0..8).for_each(|_| produce_message("another", &"x".repeat(900_000)));
    produce_message("rows", "no id");
    populate_topic(&kafka, &api, 5, 2);
    let node = create_sender(&kafka, api.build_target_block(""));
    node.run_once().assert_exit_code(3).assert_output_contains("Kafka deleted 3 messages unread");
    assert_eq!(node.list_dead_letters()[0]["raw"], "no id");
    assert_ids_delivered_once(&api, 0..5);
}

#[test]
fn row_versions_stay_ordered_across_sessions() {
    let (kafka, api) = (KafkaFixture::new(8), MockApi::new());
    versions::assert_versions_stay_in_order(
        &api,
        &(api.build_target_block("") + MAPPER + &kafka.build_buffer_block("")),
        true,
    );
    assert_eq!(kafka.get_high_watermarks().iter().filter(|count| **count > 0).count(), 1);
}

#[test]
fn sender_retains_dead_letter_if_newer_row_has_same_path_and_other_query() {
    let (kafka, api) = (KafkaFixture::new(1), MockApi::with_handler(versions::fail_markers(&["#old", "#same"], 422)));
    let environment = TestEnvironment::new(&format!(
        "name = rows, inputPath = in, archivePath = archive
        target {{ type = http, method = PUT, url = \"{}/users/{{id}}?v={{version}}\" }}\n{}",
        api.get_base_url(),
        kafka.build_buffer_block("")
    ));
    environment.write_file("in/a.csv", "id,version,plan\n1,1,#old\n1,2,#new\n2,1,#same\n2,1,#newer\n");
    let _agent = environment.start_agent();
    api.wait_for_events(2);
    wait_until("both rows are dead letters", || environment.list_dead_letters().len() == 2);
    api.set_handler(|_| MockResponse::new_ok());
    environment
        .run_command(&["dead-letters", "replay"])
        .assert_exit_code(3)
        .assert_output_contains("0 rows sent, 1 dead-lettered again, 1 superseded");
}

#[test]
fn sender_replays_concurrently_with_delivery_and_skips_superseded_version() {
    let (kafka, table) = (KafkaFixture::new(2), versions::UserTable::new());
    let api = MockApi::with_handler(versions::fail_markers(&["#old", "#current"], 422));
    let target = format!("target {{ type = http, url = \"{}\" }}\n", api.get_url());
    let environment = TestEnvironment::new(&table.build_config(&(target + &kafka.build_buffer_block(""))));
    table.upsert_row(1, "a", "#old");
    table.upsert_row(2, "a", "#current");
    let _agent = environment.start_agent();
    wait_until("both rows are dead letters", || environment.list_dead_letters().len() == 2);
    table.upsert_row(1, "a", "#new");
    api.wait_for_events(1);
    api.set_handler(|_| MockResponse::new_ok());
    environment
        .run_command(&["dead-letters", "replay"])
        .assert_exit_code(0)
        .assert_output_contains("1 row sent, 1 superseded");
    assert_eq!(versions::list_accepted_markers(&api), ["#new", "#current"]);
    assert_eq!(environment.read_log().matches("has 2 partitions").count(), 1, "the replay restarted the sender");
}
