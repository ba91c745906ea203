//! Tests the reader, which produces source rows to the topic.

use std::time::Duration;

use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use super::broker::KafkaFixture;
use crate::support::api::MockApi;
use crate::support::environment::TestEnvironment;
use crate::support::rows::{
    MAPPER, assert_ids_delivered_once, assert_sessions_in_order, build_rows_listener, build_user_csv,
    create_rows_environment,
};
use crate::support::wait_until;

#[test]
fn reader_and_sender_roles_run_on_separate_agents() {
    let (kafka, api) = (KafkaFixture::new(4), MockApi::new());
    let reader =
        create_rows_environment(&(api.build_target_block("") + &kafka.build_buffer_block("role = read")), 3000, 40);
    reader.run_command(&["check"]).assert_exit_code(0).assert_output_contains("has 4 partitions");
    assert_eq!(
        reader.run_command(&["preview", "-n", "1"]).assert_exit_code(0).parse_json_lines()[0]["sessionId"],
        "u0"
    );
    reader.run_once().assert_exit_code(0);
    assert!(api.get_requests().is_empty() && !reader.resolve_path("in/rows.csv").exists());
    let message_counts = kafka.get_high_watermarks();
    assert_eq!(message_counts.iter().sum::<i64>(), 3000);
    assert!(
        message_counts.iter().all(|row_count| *row_count > 0 && row_count % 75 == 0),
        "expected each session in exactly one partition; the message counts are {message_counts:?}"
    );

    // The sender requires no input directory, so none is created.
    let sender = TestEnvironment::new(&build_rows_listener(
        &(api.build_target_block("") + &kafka.build_buffer_block("role = send")),
    ));
    sender.run_command(&["check"]).assert_exit_code(0);
    sender.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..3000);
    assert_sessions_in_order(&api);
    assert_eq!(kafka.sum_committed_offsets("rows"), 3000);
}

#[test]
fn position_advances_only_after_broker_acknowledgement() {
    let (kafka, api) = (KafkaFixture::with_mock_cluster(2), MockApi::new());
    let node =
        create_rows_environment(&(api.build_target_block("") + &kafka.build_buffer_block("role = read")), 500, 7);
    let inject_produce_errors = |error| kafka.get_mock_cluster().request_errors(RDKafkaApiKey::Produce, &[error; 2000]);
    inject_produce_errors(RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED);
    let agent = node.start_agent();
    node.wait_for_log("grant this user read and write access to the topic");
    assert_eq!(node.get_listener_status()["delivered"], 0);
    agent.stop_process();
    assert!(node.resolve_path("in/rows.csv").exists() && node.list_dead_letters().is_empty());

    kafka.get_mock_cluster().clear_request_errors(RDKafkaApiKey::Produce);
    kafka
        .get_mock_cluster()
        .request_errors(RDKafkaApiKey::Produce, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS; 3]);
    node.write_config(&build_rows_listener(&(api.build_target_block("") + &kafka.build_buffer_block(""))));
    node.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..500);
    assert_sessions_in_order(&api);
}

#[test]
fn acknowledgement_timeout_causes_no_loss_or_duplicates() {
    let (kafka, api) = (KafkaFixture::with_mock_cluster(1), MockApi::new());
    let reader =
        create_rows_environment(&(api.build_target_block("") + &kafka.build_buffer_block("role = read")), 10, 3);
    let agent = reader.start_agent();
    wait_until("the producer is connected", || reader.resolve_path("archive/rows.csv").exists());
    // The broker appends immediately, and acknowledges after the producer's timeout of 10 seconds.
    kafka.get_mock_cluster().broker_round_trip_time(1, Duration::from_secs(12)).unwrap();
    reader.write_file("in/later.csv", build_user_csv(10..20, 3));
    wait_until("the attempt times out", || reader.get_listener_status()["retries"].as_u64() > Some(0));
    kafka.get_mock_cluster().broker_round_trip_time(1, Duration::ZERO).unwrap();
    wait_until("the rows are acknowledged", || reader.resolve_path("archive/later.csv").exists());
    agent.stop_process();
    assert_eq!(kafka.get_high_watermarks(), [20]);
}

#[test]
fn reader_and_sender_hold_during_broker_outage_and_resume_afterwards() {
    let (kafka, api) = (KafkaFixture::with_mock_cluster(2), MockApi::new());
    let node = create_rows_environment(&(api.build_target_block("") + &kafka.build_buffer_block("")), 100, 7);
    let _agent = node.start_agent();
    wait_until("the first rows are committed", || kafka.sum_committed_offsets("rows") == 100);
    kafka.get_mock_cluster().broker_down(1).unwrap();
    let file = node.write_file("in/late.csv", build_user_csv(100..200, 7));
    node.wait_for_log("rows@kafka: cannot use the Kafka topic");
    node.run_command(&["status"]).assert_exit_code(1).assert_output_contains("rows@kafka: retrying");
    assert!(file.exists());
    kafka.get_mock_cluster().broker_up(1).unwrap();
    api.wait_for_events(200);
    wait_until("`status` exits with code 0", || node.run_command(&["status"]).exit_code == 0);
    assert_ids_delivered_once(&api, 0..200);
}

#[test]
fn listeners_share_topic_and_can_disable_buffer_individually() {
    let (kafka, apis) = (KafkaFixture::new(1), [(); 3].map(|()| MockApi::new()));
    let build_listener = |index: usize, settings| {
        format!(
            "{{ name = l{index}, inputPath = in{index}, archivePath = out{index}\n{MAPPER}{}{settings} }}\n",
            apis[index].build_target_block("")
        )
    };
    let listeners = build_listener(0, "") + &build_listener(1, "") + &build_listener(2, "buffer = off");
    let node = TestEnvironment::new(&format!("{}listeners = [{listeners}]", kafka.build_buffer_block("")));
    (0..3).for_each(|index| {
        _ = node.write_file(&format!("in{index}/rows.csv"), build_user_csv(index * 10..index * 10 + 10, 3))
    });
    node.run_once().assert_exit_code(0);
    (0..3).for_each(|index| assert_ids_delivered_once(&apis[index], index * 10..index * 10 + 10));
    assert_eq!(
        (kafka.get_high_watermarks()[0], kafka.sum_committed_offsets("l0"), kafka.sum_committed_offsets("l1")),
        (20, 20, 20)
    );
}

#[test]
fn oversized_row_is_dead_lettered_and_rename_preserves_buffered_rows() {
    let (kafka, api) = (KafkaFixture::new(1), MockApi::new());
    let config = build_rows_listener(
        &(api.build_target_block("") + &kafka.build_buffer_block("role = read, maxMessageSize = 10 KB")),
    );
    let node = TestEnvironment::new(&config);
    node.write_file("in/rows.csv", format!("id,user\n0,{}\n1,u\n", "x".repeat(20_000)));
    node.run_once().assert_exit_code(3);
    node.run_command(&["dead-letters", "list"])
        .assert_output_contains("rows.csv line 2")
        .assert_output_contains("exceeds `maxMessageSize`");

    let renamed_config = config.replace("name = rows", "name = renamed");
    node.write_config(&renamed_config);
    node.run_command(&["offsets", "move", "rows", "renamed"]).assert_exit_code(0);
    node.run_once().assert_exit_code(1).assert_output_contains("add `bufferName = \"rows\"`");
    node.write_config(&(renamed_config.replace("role = read", "role = both") + "bufferName = rows"));
    node.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, [1]);
}

#[test]
fn invalid_buffer_settings_are_reported() {
    let check_config =
        |block: &str| TestEnvironment::new(block).run_command(&["check", "--offline"]).assert_exit_code(2);
    let check_settings =
        |settings: &str| check_config(&format!("buffer.kafka {{ brokers = \"127.0.0.1:1\", {settings} }}"));
    check_config("buffer.kafka {}").assert_output_contains("buffer.kafka.brokers: missing");
    check_config("name = \"rows@kafka\"").assert_output_contains("has the form of a Kafka sender's");
    check_settings("topic = \"a b\"").assert_output_contains("buffer.kafka.topic");
    check_settings("role = write").assert_output_contains("one of both, read, send");
    check_settings("sasl.user = u").assert_output_contains("sasl.password: missing");
    check_settings("properties { acks = 1 }").assert_output_contains("is reserved by rowcast");
    check_settings("properties { linger.msec = 1 }").assert_output_contains("linger.msec");
}
