//! Crashes while a store is created, committed to, migrated, compacted and moved.

use super::delivery::{ID_SLIDER, create_sql_environment, insert_rows};
use super::sweep::{
    Failpoint, REJECTED_ID, assert_delivered_across_crash, reject_one_row, resume_run, sweep_failpoints,
    sweep_failpoints_concurrently,
};
use crate::files::list_file_names;
use crate::shared_state::cluster::StateDatabase;
use crate::stored_state::{assert_resumes, configure_listeners};
use crate::support::api::MockApi;
use crate::support::environment::TestEnvironment;
use crate::support::fixture;
use crate::support::rows::{assert_ids_delivered_once, create_rows_environment};

fn deliver_file(state_block: &str, failpoint: &Failpoint) -> Option<()> {
    let api = MockApi::with_handler(reject_one_row);
    let environment = create_rows_environment(&(api.build_target_block("") + state_block), 4, 2);
    failpoint.crash_run(&environment)?;
    resume_run(&environment);
    assert_delivered_across_crash(&api, (0..4).filter(|id| *id != REJECTED_ID));
    assert_eq!(environment.list_dead_letters().len(), 1);
    assert_eq!(list_file_names(environment.resolve_path("in")), [""; 0]);
    assert_eq!(list_file_names(environment.resolve_path("archive")), ["rows.csv"]);
    Some(())
}

#[test]
fn partially_created_local_store_is_usable() {
    let names =
        ["local_store.before_version_rename", "local_store.after_version_rename", "local_store.before_first_snapshot"];
    sweep_failpoints(&names, |failpoint| deliver_file("", failpoint));
}

#[test]
fn partially_created_postgres_store_is_usable() {
    let names = [
        "postgres_store.during_table_creation",
        "shared_marker.before_rename",
        "postgres_store.after_lease_acquisition",
    ];
    sweep_failpoints(&names, |failpoint| deliver_file(&StateDatabase::new().build_state_block("a"), failpoint));
}

#[test]
fn postgres_store_delivers_or_dead_letters_every_row() {
    sweep_failpoints_concurrently(&["postgres_store.before_commit", "postgres_store.after_commit"], |failpoint| {
        deliver_file(&StateDatabase::new().build_state_block("a"), failpoint)
    });
}

#[test]
fn local_migration_and_compaction_lose_no_state() {
    let names = [
        "local_store.before_format_update",
        "local_store.after_format_update",
        "compaction.during_copy",
        "compaction.after_copy",
        "compaction.between_renames",
        "compaction.after_renames",
    ];
    sweep_failpoints(&names, |failpoint| {
        let (environment, api) = (fixture::extract_fixture(1, ""), MockApi::new());
        configure_listeners(&environment, &api, "");
        failpoint.crash_command(&environment, &["offsets", "show"])?;
        assert_resumes(&environment, "");
        assert!(environment.read_file("state/version").starts_with("format 2\n"));
        assert!(list_file_names(environment.resolve_path("state")).iter().all(|name| !name.starts_with("sled.")));
        Some(())
    });
}

#[test]
fn postgres_migration_loses_no_state() {
    sweep_failpoints(&["postgres_store.after_format_update"], |failpoint| {
        let (environment, api, database) = (fixture::extract_fixture(1, ""), MockApi::new(), StateDatabase::new());
        configure_listeners(&environment, &api, &database.build_state_block("a"));
        environment.run_command(&["state", "move", "postgres"]).assert_exit_code(0);
        database.execute_sql(&format!("UPDATE {}.store SET format = 1", database.schema));
        failpoint.crash_command(&environment, &["offsets", "show"])?;
        assert_resumes(&environment, &database.build_state_block("a"));
        Some(())
    });
}

/// Asserts that the position and the dead letter of a first `run --once` are intact.
#[track_caller]
fn assert_state_moved(environment: &TestEnvironment, api: &MockApi) {
    insert_rows(environment, 4..5);
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(api, (0..5).filter(|id| *id != REJECTED_ID));
    assert_eq!(environment.list_dead_letters().len(), 1);
}

#[test]
fn repeated_move_to_postgres_completes() {
    let names = [
        "state_move.before_postgres_commit",
        "shared_marker.before_rename",
        "shared_marker.after_rename",
        "state_move.after_archive_rename",
    ];
    sweep_failpoints(&names, |failpoint| {
        let (api, args) = (MockApi::with_handler(reject_one_row), ["state", "move", "postgres"]);
        let environment = create_sql_environment(&api, ID_SLIDER);
        environment.run_once().assert_exit_code(3);
        let local_config = environment.read_file("conf/application.conf");
        environment.write_config(&(local_config + &StateDatabase::new().build_state_block("a")));
        failpoint.crash_command(&environment, &args)?;
        // The marker completes the move.
        if !environment.resolve_path("state/shared").exists() {
            environment.run_command(&args).assert_exit_code(0);
        }
        assert_state_moved(&environment, &api);
        Some(())
    });
}

#[test]
fn repeated_move_to_local_completes() {
    let names = [
        "local_store.after_commit",
        "state_move.after_destination_update",
        "state_move.after_staging_rename",
        "state_move.after_marker_removal",
    ];
    sweep_failpoints(&names, |failpoint| {
        let (api, args) = (MockApi::with_handler(reject_one_row), ["state", "move", "local"]);
        let state_block = StateDatabase::new().build_state_block("a");
        let environment = create_sql_environment(&api, &format!("{ID_SLIDER}\n{state_block}"));
        environment.run_once().assert_exit_code(3);
        failpoint.crash_command(&environment, &args)?;
        // The removal of the marker completes the move.
        if environment.resolve_path("state/shared").exists() {
            environment.run_command(&args).assert_exit_code(0);
        }
        environment.write_config(&environment.read_file("conf/application.conf").replace(&state_block, ""));
        assert_state_moved(&environment, &api);
        Some(())
    });
}
