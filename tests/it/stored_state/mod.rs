//! State written in every released format opens without lost or duplicated rows, and with the same idempotency keys.
//! The router and Kafka tests have their own `stored_state` modules.

mod migration;
mod postgres;
mod targets;

use std::collections::BTreeMap;

use crate::support::api::{MockApi, MockResponse, RecordedRequest};
use crate::support::environment::TestEnvironment;
use crate::support::fixture;
use crate::support::rows::{MAPPER, assert_ids_delivered_once, build_user_csv, parse_event_ids};
use crate::support::wait_until;

/// One entry for each row identity strategy: the table name, its key constraint, and its listener's settings.
const TABLES: [(&str, &str, &str); 5] = [
    ("by_key", ", PRIMARY KEY (id)", "sliderType = numericColumn, sliderColumn = id"),
    ("integer_key", ", PRIMARY KEY (id)", "sliderType = dateColumn, sliderColumn = created"),
    ("text_key", ", PRIMARY KEY (user)", "sliderType = dateColumn, sliderColumn = created"),
    ("no_key", "", "sliderType = dateColumn, sliderColumn = created"),
    ("edited", ", PRIMARY KEY (id)", "sliderType = dateColumn, sliderColumn = created, edits = true"),
];
const LISTENER_COUNT: usize = TABLES.len() + 1;
/// Row offsets: a row's id is `100 * listener_index + offset`. `FIRST_ROWS` are sent before `RETRIED_ROW` exists.
const FIRST_ROWS: std::ops::Range<usize> = 0..5;
const SECOND_ROWS: std::ops::Range<usize> = 5..10;
const REJECTED_ROW: usize = 2;
const RETRIED_ROW: usize = 7;
const NEW_ROW: usize = 10;

fn list_ids_for_row(row: usize) -> impl Iterator<Item = usize> {
    (0..LISTENER_COUNT).map(move |listener_index| 100 * listener_index + row)
}

pub fn configure_listeners(environment: &TestEnvironment, api: &MockApi, state_block: &str) {
    let build_table_listener = |(name, _, settings): (&str, &str, &str)| {
        format!(
            "listeners += {{ name = {name}, interval = 50 ms, connection {{ url = \"sqlite:shop.db\" }}\n\
             query = \"SELECT * FROM {name}\", start = beginning, {settings}\n{MAPPER}\
             event-mapper.params.values {{ id = id }} }}\n"
        )
    };
    let file_listener = format!("listeners += {{ name = files, inputPath = in, archivePath = archive\n{MAPPER} }}\n");
    environment.write_config(
        &(api.build_target_block("") + state_block + &TABLES.map(build_table_listener).concat() + &file_listener),
    );
}

fn run_sql(environment: &TestEnvironment, statements: &str) {
    rusqlite::Connection::open(environment.resolve_path("shop.db")).unwrap().execute_batch(statements).unwrap();
}

fn add_rows(environment: &TestEnvironment, rows: std::ops::Range<usize>) {
    for (listener_index, (table, ..)) in TABLES.iter().enumerate() {
        let format_row =
            |row| format!("({0}, 'u{0}', '2026-05-01 10:00:00.{1:03}')", 100 * listener_index + row, row * row);
        let values: Vec<String> = rows.clone().map(format_row).collect();
        run_sql(environment, &format!("INSERT INTO {table} VALUES {}", values.join(", ")));
    }
    let base_id = 100 * TABLES.len();
    environment
        .write_file(&format!("in/{}.csv", rows.start), build_user_csv(base_id + rows.start..base_id + rows.end, 1000));
}

/// Returns the idempotency key of each listener's `RETRIED_ROW`, by row id.
fn collect_retried_keys(api: &MockApi) -> BTreeMap<usize, String> {
    let get_id_and_key =
        |request: &RecordedRequest| (parse_event_ids(request)[0], request.get_header("idempotency-key").to_owned());
    api.get_requests().iter().map(get_id_and_key).filter(|(id, _)| id % 100 == RETRIED_ROW).collect()
}

/// Gives each listener a position, a dead letter, and an unacknowledged row followed by delivered rows.
fn create_state(environment: &TestEnvironment, state_block: &str) {
    let api = MockApi::with_handler(|request| match parse_event_ids(request)[0] % 100 {
        // The body is long enough for the dead letter to be stored in several chunks.
        REJECTED_ROW => MockResponse::from_status(422).with_body("no ".repeat(600)),
        RETRIED_ROW => MockResponse::from_status(503),
        _ => MockResponse::new_ok(),
    });
    configure_listeners(environment, &api, state_block);
    for (table, key_constraint, _) in TABLES {
        run_sql(
            environment,
            &format!("CREATE TABLE {table} (id INTEGER, user TEXT, created DATETIME{key_constraint})"),
        );
    }
    add_rows(environment, FIRST_ROWS);
    environment.run_once().assert_exit_code(3);
    add_rows(environment, SECOND_ROWS);
    let agent = environment.start_agent();
    api.wait_for_events((SECOND_ROWS.end - 2) * LISTENER_COUNT);
    wait_until("each listener has attempted its retried row", || collect_retried_keys(&api).len() == LISTENER_COUNT);
    agent.stop_process();
    environment.write_file("keys.json", serde_json::to_vec(&collect_retried_keys(&api)).unwrap());
}

#[track_caller]
pub fn assert_resumes(environment: &TestEnvironment, state_block: &str) {
    let api = MockApi::new();
    configure_listeners(environment, &api, state_block);
    add_rows(environment, NEW_ROW..NEW_ROW + 1);
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, [RETRIED_ROW, NEW_ROW].into_iter().flat_map(list_ids_for_row));
    assert_eq!(collect_retried_keys(&api), serde_json::from_str(&environment.read_file("keys.json")).unwrap());
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
    assert_ids_delivered_once(&api, [RETRIED_ROW, NEW_ROW, REJECTED_ROW].into_iter().flat_map(list_ids_for_row));
}

#[test]
fn sql_and_file_listeners_resume_from_every_format() {
    let members = ["state", "shop.db", "in", "keys.json"];
    fixture::test_every_format(
        "",
        &members,
        |environment| create_state(environment, ""),
        |environment| assert_resumes(environment, ""),
    );
}
