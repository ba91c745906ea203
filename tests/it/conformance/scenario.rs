//! One listener on a source, a target and a store, and the rows that its target is expected to store.

use std::collections::BTreeMap;

use super::fixture::{Fault, Row, SourceFixture, StoreFixture, TargetFixture};
use crate::support::environment::TestEnvironment;
use crate::support::wait_until;

pub struct Scenario {
    pub environment: TestEnvironment,
    pub source: Box<dyn SourceFixture>,
    pub target: Box<dyn TargetFixture>,
    pub store: Box<dyn StoreFixture>,
    /// The last `note` written to the source for each `id`.
    expected_notes: BTreeMap<usize, String>,
}

impl Scenario {
    pub fn new(source: Box<dyn SourceFixture>, target: Box<dyn TargetFixture>, store: Box<dyn StoreFixture>) -> Self {
        let scenario =
            Self { environment: TestEnvironment::new(""), source, target, store, expected_notes: BTreeMap::new() };
        scenario.write_config();
        scenario
    }

    fn write_config(&self) {
        let settings = [self.source.build_settings(), self.target.build_settings(), self.store.build_settings()];
        self.environment.write_config(&format!("name = rows\n{}\n", settings.join("\n")));
    }

    pub fn set_fault(&mut self, fault: Option<Fault>) {
        self.target.set_fault(fault);
        self.write_config();
    }

    pub fn write_rows(&mut self, rows: &[Row]) {
        self.source.write_rows(rows);
        self.expected_notes.extend(rows.iter().map(|row| (row.id, row.note.clone())));
    }

    /// Returns the last `note` that the target stored for each `id`.
    pub fn get_stored_notes(&self) -> BTreeMap<usize, String> {
        self.target.list_rows().into_iter().map(|row| (row.id, row.note)).collect()
    }

    #[track_caller]
    pub fn wait_for_all_rows(&self) {
        wait_until("the target has the last version of every row", || self.get_stored_notes() == self.expected_notes);
    }

    #[track_caller]
    pub fn wait_for_failed_write(&self) {
        wait_until("the status reports a failed write", || {
            let status = self.environment.get_listener_status();
            status["retries"].as_u64() > Some(0) || status["problems"][0].is_object()
        });
    }

    /// Asserts that the target has the last version of every row and no other row, and that there is no dead letter.
    #[track_caller]
    pub fn assert_all_rows_stored(&self) {
        assert_eq!(self.get_stored_notes(), self.expected_notes);
        let dead_letters = self.environment.list_dead_letters();
        assert!(dead_letters.is_empty(), "{dead_letters:?}");
    }

    /// Also asserts one write for each row, unless the source is a snapshot, which resends its rows in every run.
    #[track_caller]
    pub fn assert_all_rows_stored_once(&self) {
        self.assert_all_rows_stored();
        if !self.source.is_snapshot() {
            assert_eq!(self.target.get_write_count(), self.expected_notes.len(), "expected one write for each row");
        }
    }
}
