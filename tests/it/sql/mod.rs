//! Tests SQL listeners against real database servers.

mod decoding;
mod examples;
mod herogi;
mod last_schedule;
mod lineage;
mod load;
mod mysql;
mod outages;
mod paging;
mod pgbouncer;
mod positions;
mod queries;
mod query_semantics;
mod replicas;
mod rewind;
mod schema_changes;
mod sliders;
mod sql_server;
mod tls;
mod transactions;
mod url_parameters;
mod values;

use std::ops::Range;

use crate::support::api::{MockApi, MockResponse};
use crate::support::database::{Database, Engine};
use crate::support::environment::{CommandOutput, TestEnvironment, wait_for_poll};
use crate::support::{tds, wait_until};

const ID_SLIDER: &str = "sliderType = numericColumn, sliderColumn = id\n";
const DATE_SLIDER: &str = "sliderType = dateColumn, sliderColumn = created\n";
const LAST_SCHEDULE_SLIDER: &str =
    "sliderType = lastSchedule, query = \"SELECT * FROM t WHERE created > {lastSchedule}\"";
const ALL_ROWS_QUERY: &str = "query = \"SELECT * FROM t\", start = beginning\n";
/// Advances the low watermark almost immediately, so that a defect that loses late rows does so within a test.
const SHORT_LOOKBACK: &str = "lookback = 100 ms\n";
const BATCH_SETTINGS: &str = "batch { size = 500 }";

/// Maps the columns `n` and `note`, which the test tables have.
const MAPPER: &str = "event-mapper {
    sessionId { type = name, value = n }
    scenarios { type = static, values = [welcome] }
    name { type = static, value = signup }
    params { type = name, values { id = n, note = note } }
}
";

/// Creates the table `t`, whose indexed slider column `created` has the type `column_type`.
fn create_table(db: &Database, column_type: &str) {
    db.execute_sql(&format!("CREATE TABLE t (id $SERIAL, n int, note varchar(200), created {column_type})"));
    db.execute_sql("CREATE INDEX t_created ON t (created)");
}

/// Inserts one row for each `n` in `rows`, with `created` set to the SQL expression `created_expression`.
fn insert_rows_at(db: &Database, rows: Range<usize>, created_expression: &str) {
    db.insert_rows("t (n, created)", rows, |n| format!("{n}, {created_expression}"));
}

/// A listener named `rows`, and the mock API that is its target.
struct SqlFixture {
    api: MockApi,
    environment: TestEnvironment,
}

impl SqlFixture {
    fn new(db: &Database, settings: &[&str]) -> Self {
        let fixture = Self { api: MockApi::new(), environment: TestEnvironment::new("") };
        fixture.write_config(db, settings);
        fixture
    }

    /// Each entry of `settings` overrides the default setting with the same key.
    fn write_config(&self, db: &Database, settings: &[&str]) {
        let mapper = if settings.concat().contains("event-mapper") { "" } else { MAPPER };
        let (target, connection) = (self.api.build_target_block(BATCH_SETTINGS), db.build_connection_block());
        let settings = settings.join("\n");
        let settings = if db.engine == Engine::SqlServer { tds::translate_sql(&settings) } else { settings };
        self.environment
            .write_config(&format!("name = rows\ninterval = 50 ms\n{target}{connection}{mapper}{settings}"));
    }

    #[track_caller]
    fn run_once(&self) -> CommandOutput {
        self.environment.run_once().assert_exit_code(0)
    }

    #[track_caller]
    fn run_command(&self, command: &str) -> CommandOutput {
        self.environment.run_command(&command.split(' ').collect::<Vec<_>>())
    }

    /// Waits until the running agent has completed a poll that started after this call.
    #[track_caller]
    fn wait_for_poll(&self) {
        wait_for_poll(&self.environment);
    }

    /// Waits until `event_count` events have arrived and the low watermark has reached the highest slider value.
    #[track_caller]
    fn wait_for_low_watermark(&self, event_count: usize) {
        self.api.wait_for_events(event_count);
        self.wait_for_poll();
        wait_until("the low watermark reaches the highest slider value", || {
            let status = self.environment.get_listener_status();
            status["backlog"] == 0
                && status["position"].as_str().is_some_and(|position| !position.contains("late rows"))
        });
    }

    /// Accepts up to `event_count` events, and then returns status 503 until the API's handler is replaced.
    fn fail_after_events(&self, event_count: usize) {
        let mut received_count = 0;
        self.api.set_handler(move |request| {
            received_count += request.parse_events().len();
            if received_count <= event_count { MockResponse::new_ok() } else { MockResponse::from_status(503) }
        });
    }

    #[track_caller]
    fn assert_rows_sent(&self, expected_ids: impl IntoIterator<Item = usize>) {
        crate::support::rows::assert_ids_delivered_once(&self.api, expected_ids);
    }
}
