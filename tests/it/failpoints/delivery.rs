//! Crashes at the commits of SQL listeners and of targets that have state.

use std::collections::HashSet;
use std::ops::Range;

use super::sweep::{
    Failpoint, LOCAL_COMMIT_FAILPOINTS, REJECTED_ID, assert_delivered_across_crash, reject_one_row, resume_run,
    sweep_failpoints,
};
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::orion::Orion;
use crate::support::rows::{MAPPER, build_user_csv, create_rows_environment, get_accepted_ids};

pub const ID_SLIDER: &str = "start = beginning, sliderType = numericColumn, sliderColumn = id";
const MAX_DUPLICATE_COUNT: usize = 1000;

/// Inserts rows that share one session and one timestamp.
pub fn insert_rows(environment: &TestEnvironment, ids: Range<usize>) {
    let values: Vec<String> = ids.map(|id| format!("({id}, 'u0', '2026-05-01 10:00:00')")).collect();
    let statements = format!(
        "PRAGMA synchronous = OFF; CREATE TABLE IF NOT EXISTS t (id INTEGER PRIMARY KEY, user TEXT, created DATETIME);
         INSERT INTO t VALUES {}",
        values.join(",")
    );
    rusqlite::Connection::open(environment.resolve_path("shop.db")).unwrap().execute_batch(&statements).unwrap();
}

/// Configures the listener `rows` on a SQLite table that has the rows `0..4`.
pub fn create_sql_environment(api: &MockApi, settings: &str) -> TestEnvironment {
    let environment = TestEnvironment::new(&format!(
        "name = rows, connection.url = \"sqlite:shop.db\", query = \"SELECT * FROM t\"\n{}{MAPPER}\
         event-mapper.params.values {{ id = id }}\n{settings}\n",
        api.build_target_block("")
    ));
    insert_rows(&environment, 0..4);
    environment
}

fn poll_table(slider: &str, failpoint: &Failpoint) -> Option<()> {
    let api = MockApi::with_handler(reject_one_row);
    let environment = create_sql_environment(&api, slider);
    failpoint.crash_run(&environment)?;
    insert_rows(&environment, 4..6);
    resume_run(&environment);
    assert_delivered_across_crash(&api, (0..6).filter(|id| *id != REJECTED_ID));
    assert_eq!(environment.list_dead_letters().len(), 1);
    Some(())
}

#[test]
fn numeric_slider_delivers_or_dead_letters_every_row() {
    sweep_failpoints(&["local_store.before_sync", "local_store.after_commit"], |failpoint| {
        poll_table(ID_SLIDER, failpoint)
    });
}

#[test]
fn date_slider_delivers_or_dead_letters_every_row() {
    sweep_failpoints(&LOCAL_COMMIT_FAILPOINTS, |failpoint| {
        poll_table("start = beginning, sliderType = dateColumn, sliderColumn = created", failpoint)
    });
}

#[test]
fn each_crash_resends_at_most_the_documented_row_count() {
    let (api, row_count) = (MockApi::new(), 3 * MAX_DUPLICATE_COUNT);
    let environment = create_rows_environment(&api.build_target_block(""), row_count, 50);
    let mut previous_duplicate_count = 0;
    for occurrence in 1.. {
        let has_crashed = Failpoint::new("local_store.before_commit", occurrence).crash_run(&environment).is_some();
        let ids = get_accepted_ids(&api);
        let unique_count = HashSet::<&usize>::from_iter(&ids).len();
        let duplicate_count = ids.len() - unique_count;
        assert!(duplicate_count - previous_duplicate_count <= MAX_DUPLICATE_COUNT, "{duplicate_count} duplicates");
        previous_duplicate_count = duplicate_count;
        if !has_crashed {
            assert!(unique_count == row_count && duplicate_count > 0, "{unique_count} rows in {} events", ids.len());
            break;
        }
    }
}

fn create_file_environment(settings: &str) -> TestEnvironment {
    let environment = TestEnvironment::new(&format!("name = rows, inputPath = in, archivePath = archive\n{settings}"));
    environment.write_file("in/a.csv", build_user_csv(0..2, 2));
    environment
}

#[test]
fn repeated_delete_request_is_not_dead_lettered() {
    sweep_failpoints(&["local_store.before_commit"], |failpoint| {
        let mut deleted_paths = HashSet::new();
        let api = MockApi::with_handler(move |request| {
            MockResponse::from_status(if deleted_paths.insert(request.path.clone()) { 204 } else { 404 })
        });
        let target = format!("target {{ type = http, method = DELETE, url = \"{}/{{id}}\" }}", api.get_base_url());
        let environment = create_file_environment(&target);
        failpoint.crash_run(&environment)?;
        environment.run_once().assert_exit_code(0);
        assert_eq!(api.get_requests().iter().filter(|request| request.status == 204).count(), 2);
        assert!(environment.list_dead_letters().is_empty());
        Some(())
    });
}

#[test]
fn resent_row_keeps_its_orion_entity_number() {
    sweep_failpoints(&["local_store.before_commit"], |failpoint| {
        let orion = Orion::start_mock();
        let environment = create_file_environment(&(orion.build_target_block("") + "\nentity-mapper {}"));
        // Orion reserves the attribute name `id`.
        environment.write_file("in/a.csv", "user,count\nu0,1\nu1,1\n");
        failpoint.crash_run(&environment)?;
        environment.run_once().assert_exit_code(0);
        let entities = orion.get_entities("/");
        assert_eq!(Vec::from_iter(entities.values().map(|entity| &entity["user"]["value"])), ["u0", "u1"]);
        Some(())
    });
}
