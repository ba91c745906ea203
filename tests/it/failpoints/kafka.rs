//! Crashes of the reader and of the sender of a Kafka buffer.

use std::collections::BTreeSet;

use super::sweep::{
    REJECTED_ID, assert_delivered_across_crash, reject_one_row, resume_run, sweep_failpoints_concurrently,
};
use crate::shared_state::kafka::broker::KafkaFixture;
use crate::support::api::MockApi;
use crate::support::environment::TestEnvironment;
use crate::support::rows::{MAPPER, build_user_csv};

/// Returns a reader whose input has the rows `0..4`, and a sender.
fn create_agents(kafka: &KafkaFixture, settings: &str) -> [TestEnvironment; 2] {
    let agents = ["role = read", "role = send"].map(|role| {
        let buffer_block = kafka.build_buffer_block(role);
        TestEnvironment::new(&format!("name = rows, inputPath = in, archivePath = archive\n{buffer_block}{settings}"))
    });
    agents[0].write_file("in/a.csv", build_user_csv(0..4, 2));
    agents
}

#[test]
fn reader_loses_no_row() {
    sweep_failpoints_concurrently(&["kafka.after_produce"], |failpoint| {
        let (kafka, api) = (KafkaFixture::new(2), MockApi::new());
        let [reader, sender] = create_agents(&kafka, &(api.build_target_block("") + MAPPER));
        failpoint.crash_run(&reader)?;
        reader.run_once().assert_exit_code(0);
        sender.run_once().assert_exit_code(0);
        assert_delivered_across_crash(&api, 0..4);
        Some(())
    });
}

/// The last message is the end marker of the run. A reader's crash may duplicate rows in an output file.
#[test]
fn reader_completes_run_of_file_target() {
    sweep_failpoints_concurrently(&["kafka.after_produce"], |failpoint| {
        let kafka = KafkaFixture::new(1);
        let target = "target { type = file, destination = \"file:out?fileName=r.csv&fileExist=Override\" }";
        let [reader, sender] = create_agents(&kafka, target);
        failpoint.crash_run(&reader)?;
        reader.run_once().assert_exit_code(0);
        sender.run_once().assert_exit_code(0);
        let (actual_content, expected_content) = (sender.read_file("out/r.csv"), build_user_csv(0..4, 2));
        assert_eq!(BTreeSet::from_iter(actual_content.lines()), BTreeSet::from_iter(expected_content.lines()));
        Some(())
    });
}

#[test]
fn sender_delivers_or_dead_letters_every_row() {
    sweep_failpoints_concurrently(&["kafka.before_offset_commit", "kafka.after_offset_commit"], |failpoint| {
        let (kafka, api) = (KafkaFixture::new(2), MockApi::with_handler(reject_one_row));
        let [reader, sender] = create_agents(&kafka, &(api.build_target_block("") + MAPPER));
        reader.run_once().assert_exit_code(0);
        failpoint.crash_run(&sender)?;
        resume_run(&sender);
        assert_delivered_across_crash(&api, (0..4).filter(|id| *id != REJECTED_ID));
        // Dead letters are committed before offsets, so a resent row is dead-lettered again.
        let rejection_count = api.get_requests().iter().filter(|request| request.status == 422).count();
        assert!((1..=rejection_count).contains(&sender.list_dead_letters().len()));
        assert_eq!(kafka.sum_committed_offsets("rows"), 4);
        Some(())
    });
}
