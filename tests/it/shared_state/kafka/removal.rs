//! Tests that a listener's buffer cannot be removed while its topic contains undelivered rows.

use rustix::process::Signal;

use super::broker::KafkaFixture;
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::rows::{assert_ids_delivered_once, build_rows_listener, build_user_csv, create_rows_environment};
use crate::support::wait_until;

const BACKLOG_MESSAGE: &str = "still holds rows that were not sent";

#[test]
fn start_without_buffer_fails_until_backlog_is_delivered() {
    let (kafka, api) = (KafkaFixture::new(2), MockApi::new());
    let reader =
        create_rows_environment(&(api.build_target_block("") + &kafka.build_buffer_block("role = read")), 10, 5);
    reader.run_once().assert_exit_code(0);
    reader.write_file("in/later.csv", build_user_csv(10..20, 5));
    for buffer in [kafka.build_buffer_block("role = read, topic = another"), "buffer = off".into(), String::new()] {
        reader.write_config(&build_rows_listener(&(api.build_target_block("") + &buffer)));
        reader
            .run_once()
            .assert_exit_code(1)
            .assert_output_contains(BACKLOG_MESSAGE)
            .assert_output_contains("`buffer = abandon`");
    }
    assert!(api.get_requests().is_empty());

    TestEnvironment::new(&build_rows_listener(
        &(api.build_target_block("") + &kafka.build_buffer_block("role = send")),
    ))
    .run_once()
    .assert_exit_code(0);
    kafka.write_message(&[("rowcast", b"another listener")], "{}");
    reader.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..20);
}

#[test]
fn reload_without_buffer_fails_until_backlog_is_delivered() {
    let (kafka, api) = (KafkaFixture::new(1), MockApi::with_handler(|_| MockResponse::from_status(503)));
    let node = create_rows_environment(&(api.build_target_block("") + &kafka.build_buffer_block("")), 5, 5);
    let agent = node.start_agent();
    wait_until("the rows are in the topic", || node.resolve_path("archive/rows.csv").exists());
    node.write_config(&build_rows_listener(&api.build_target_block("")));
    agent.send_signal(Signal::HUP);
    node.wait_for_log(BACKLOG_MESSAGE);
    api.set_handler(|_| MockResponse::new_ok());
    wait_until("the running sender drains the topic", || kafka.sum_committed_offsets("rows") == 5);
    agent.send_signal(Signal::HUP);
    node.wait_for_log("removed rows@kafka");
    node.write_file("in/later.csv", build_user_csv(5..10, 5));
    api.wait_for_events(10);
    assert_ids_delivered_once(&api, 0..10);
    assert_eq!(kafka.get_high_watermarks(), [5]);
}

#[test]
fn unreachable_buffer_removal_requires_abandon_setting() {
    let (kafka, api) = (KafkaFixture::with_mock_cluster(1), MockApi::new());
    let node = create_rows_environment(&(api.build_target_block("") + &kafka.build_buffer_block("role = read")), 5, 5);
    node.run_once().assert_exit_code(0);
    kafka.get_mock_cluster().broker_down(1).unwrap();
    node.write_file("in/later.csv", build_user_csv(5..10, 5));
    node.write_config(&build_rows_listener(&api.build_target_block("")));
    node.run_once()
        .assert_exit_code(1)
        .assert_output_contains("may still hold rows")
        .assert_output_contains("`buffer = abandon`");
    for buffer in ["buffer = abandon", ""] {
        node.write_config(&build_rows_listener(&(api.build_target_block("") + buffer)));
        node.run_once().assert_exit_code(0);
    }
    assert_ids_delivered_once(&api, 5..10);
}

#[test]
fn broker_change_requires_cluster_with_buffered_rows() {
    let (kafka, other_cluster, api) =
        (KafkaFixture::with_mock_cluster(1), KafkaFixture::with_mock_cluster(1), MockApi::new());
    other_cluster.get_mock_cluster().create_topic(&kafka.topic, 1, 1).unwrap();
    let node = create_rows_environment(&(api.build_target_block("") + &kafka.build_buffer_block("role = read")), 5, 5);
    node.run_once().assert_exit_code(0);
    let configure_brokers = |brokers: &str| {
        node.write_config(&build_rows_listener(
            &(api.build_target_block("") + &kafka.build_buffer_block(&format!("role = read, brokers = \"{brokers}\""))),
        ));
    };
    configure_brokers(&other_cluster.brokers);
    node.run_once().assert_exit_code(1).assert_output_contains(BACKLOG_MESSAGE);
    configure_brokers(&format!("{0},{0}", kafka.brokers));
    node.run_once().assert_exit_code(0);
}
