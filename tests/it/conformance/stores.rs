//! The store fixtures of the conformance suite.

use super::fixture::StoreFixture;
use crate::shared_state::cluster::StateDatabase;
use crate::support::environment::TestEnvironment;

/// The default store, in the state directory.
pub struct LocalStore;

impl StoreFixture for LocalStore {
    fn build_settings(&self) -> String {
        String::new()
    }

    fn has_state(&self, environment: &TestEnvironment) -> bool {
        environment.resolve_path("state").exists()
    }
}

impl StoreFixture for StateDatabase {
    fn build_settings(&self) -> String {
        self.build_state_block("a")
    }

    fn has_state(&self, _: &TestEnvironment) -> bool {
        self.execute_sql(&format!("SELECT count(*) FROM pg_namespace WHERE nspname = '{}'", self.schema)) == "1"
    }
}
