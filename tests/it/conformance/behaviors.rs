//! The guarantees that hold for every source, target and store. Each function is one test in each combination.

use std::ops::Range;

use super::fixture::{FAULT_MARKER, Fault, Row};
use super::scenario::Scenario;
use crate::support::wait_until;

fn build_rows(ids: Range<usize>) -> Vec<Row> {
    ids.map(|id| Row::new(id, &format!("note-{id}"))).collect()
}

/// Like `build_rows`, but the row `marked_id` contains `FAULT_MARKER`.
fn build_rows_with_marker(ids: Range<usize>, marked_id: usize) -> Vec<Row> {
    let mut rows = build_rows(ids.clone());
    rows[marked_id - ids.start].note += FAULT_MARKER;
    rows
}

pub fn every_row_is_delivered(mut scenario: Scenario) {
    scenario.write_rows(&build_rows_with_marker(0..100, 7));
    scenario.environment.run_once().assert_exit_code(0).assert_output_contains("100 rows sent");
    scenario.assert_all_rows_stored();
    assert_eq!(scenario.target.get_write_count(), 100);
}

pub fn restart_sends_only_new_rows(mut scenario: Scenario) {
    scenario.write_rows(&build_rows(0..10));
    let agent = scenario.environment.start_agent();
    scenario.wait_for_all_rows();
    scenario.write_rows(&build_rows(10..20));
    scenario.wait_for_all_rows();
    agent.stop_process();

    scenario.write_rows(&build_rows(20..23));
    // The summary also detects a duplicate that the target deduplicates.
    let expected_summary = if scenario.source.is_snapshot() { " 23 rows sent" } else { " 3 rows sent" };
    scenario.environment.run_once().assert_exit_code(0).assert_output_contains(expected_summary);
    scenario.environment.run_once().assert_exit_code(0);
    scenario.assert_all_rows_stored_once();
}

/// The agent is killed while it retries one row, so a position that had passed that row would lose it.
pub fn kill_loses_no_rows(mut scenario: Scenario) {
    scenario.write_rows(&build_rows(0..10));
    let agent = scenario.environment.start_agent();
    scenario.wait_for_all_rows();
    scenario.set_fault(Some(Fault::TransientError));
    scenario.write_rows(&build_rows_with_marker(10..50, 20));
    scenario.wait_for_failed_write();
    agent.kill_process();
    assert!(!scenario.get_stored_notes().contains_key(&20));

    scenario.set_fault(None);
    scenario.environment.run_once().assert_exit_code(0);
    scenario.assert_all_rows_stored();
}

/// The outage spans a graceful restart, and ends while the agent runs.
pub fn target_outage_loses_no_rows(mut scenario: Scenario) {
    scenario.write_rows(&build_rows(0..10));
    let agent = scenario.environment.start_agent();
    scenario.wait_for_all_rows();
    scenario.set_fault(Some(Fault::Outage));
    scenario.write_rows(&build_rows(10..20));
    scenario.wait_for_failed_write();
    agent.stop_process();

    scenario.write_rows(&build_rows(20..30));
    let agent = scenario.environment.start_agent();
    scenario.wait_for_failed_write();
    assert_eq!(scenario.get_stored_notes().len(), 10);
    scenario.set_fault(None);
    scenario.wait_for_all_rows();
    agent.stop_process();
    scenario.assert_all_rows_stored_once();
}

pub fn rejected_row_is_dead_lettered_and_replayed(mut scenario: Scenario) {
    let rows = build_rows_with_marker(0..10, 4);
    scenario.set_fault(Some(Fault::Rejection));
    scenario.write_rows(&rows);
    scenario.environment.run_once().assert_exit_code(3);
    assert_eq!(Vec::from_iter(scenario.get_stored_notes().into_keys()), [0, 1, 2, 3, 5, 6, 7, 8, 9]);
    let dead_letters = scenario.environment.list_dead_letters();
    assert_eq!(dead_letters.len(), 1);
    assert!(dead_letters[0]["row"].to_string().contains(&rows[4].note), "{dead_letters:?}");

    scenario.set_fault(None);
    scenario.environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
    scenario.assert_all_rows_stored();
    assert_eq!(scenario.target.get_write_count(), 10);
}

/// The first round has no stored state, and the second has a position that the commands must not advance.
pub fn check_and_preview_change_nothing(mut scenario: Scenario) {
    for (ids, has_state) in [(0..2, false), (2..4, true)] {
        let (rows, initial_write_count) = (build_rows(ids), scenario.target.get_write_count());
        scenario.write_rows(&rows);
        scenario.environment.run_command(&["check"]).assert_exit_code(0);
        scenario.environment.run_command(&["preview"]).assert_exit_code(0).assert_output_contains(&rows[0].note);
        assert_eq!(scenario.target.get_write_count(), initial_write_count);
        assert_eq!(scenario.store.has_state(&scenario.environment), has_state);
        scenario.environment.run_once().assert_exit_code(0);
        scenario.assert_all_rows_stored_once();
    }
}

/// Neither the retry nor the replay of an old version overwrites a newer version.
pub fn versions_of_key_end_at_last_version(mut scenario: Scenario) {
    scenario.write_rows(&[Row::new(0, "first")]);
    let agent = scenario.environment.start_agent();
    scenario.wait_for_all_rows();
    scenario.set_fault(Some(Fault::TransientError));
    scenario.write_rows(&[Row::new(0, &format!("retried-{FAULT_MARKER}"))]);
    scenario.wait_for_failed_write();
    scenario.write_rows(&[Row::new(0, "after-retry")]);
    // A snapshot source does not start a run until the previous one is delivered.
    if !scenario.source.is_snapshot() {
        wait_until("the new version is queued, or the listener has stopped reading", || {
            assert_eq!(scenario.get_stored_notes()[&0], "first", "the new version overtook the retried version");
            let status = scenario.environment.get_listener_status();
            status["backlog"] == 2 || status["state"] == "holding"
        });
    }
    scenario.set_fault(None);
    scenario.wait_for_all_rows();
    agent.stop_process();
    scenario.assert_all_rows_stored();

    scenario.set_fault(Some(Fault::Rejection));
    scenario.write_rows(&[Row::new(0, &format!("rejected-{FAULT_MARKER}"))]);
    scenario.environment.run_once().assert_exit_code(3);
    scenario.set_fault(None);
    scenario.write_rows(&[Row::new(0, "last")]);
    scenario.environment.run_once().assert_exit_code(0);
    let replay_output = scenario.environment.run_command(&["dead-letters", "replay"]);
    replay_output.assert_exit_code(0).assert_output_contains("1 superseded");
    scenario.assert_all_rows_stored();
}
