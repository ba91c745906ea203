//! Crashes of the commands that change the state or the configuration.

use std::collections::BTreeSet;

use super::delivery::{ID_SLIDER, create_sql_environment, insert_rows};
use super::sweep::{Failpoint, LOCAL_COMMIT_FAILPOINTS, sweep_failpoints};
use crate::shared_state::cluster::StateDatabase;
use crate::support::api::MockApi;
use crate::support::environment::TestEnvironment;
use crate::support::rows::{
    assert_ids_delivered_once, assert_sessions_in_order, build_rows_listener, build_user_csv, get_accepted_ids,
};

const CONFIG_PATH: &str = "conf/application.conf";
/// More than `dead-letters drop` deletes in its first commit.
const DEAD_LETTER_COUNT: usize = 20;

/// Dead-letters every row for its empty `sessionId`, and then corrects the mapping.
fn create_dead_letters(api: &MockApi) -> TestEnvironment {
    let config = build_rows_listener(&api.build_target_block(""));
    let environment = TestEnvironment::new(&config.replace("value = user", "value = blank"));
    let csv = build_user_csv(0..DEAD_LETTER_COUNT, 2).replace('\n', ",\n").replacen(",\n", ",blank\n", 1);
    environment.write_file("in/a.csv", csv);
    environment.run_once().assert_exit_code(3);
    environment.write_config(&config);
    environment
}

#[test]
fn replay_loses_no_dead_letter() {
    sweep_failpoints(&LOCAL_COMMIT_FAILPOINTS, |failpoint| {
        let api = MockApi::new();
        let environment = create_dead_letters(&api);
        failpoint.crash_command(&environment, &["dead-letters", "replay"])?;
        environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
        assert_eq!(BTreeSet::from_iter(get_accepted_ids(&api)), BTreeSet::from_iter(0..DEAD_LETTER_COUNT));
        assert_sessions_in_order(&api);
        assert!(environment.list_dead_letters().is_empty());
        Some(())
    });
}

#[test]
fn drop_keeps_count_equal_to_remaining_dead_letters() {
    sweep_failpoints(&["local_store.before_commit"], |failpoint| {
        let environment = create_dead_letters(&MockApi::new());
        failpoint.crash_command(&environment, &["dead-letters", "drop"])?;
        let expected_message = format!("dropped {} rows", environment.list_dead_letters().len());
        environment
            .run_command(&["dead-letters", "drop"])
            .assert_exit_code(0)
            .assert_output_contains(&expected_message);
        assert!(environment.list_dead_letters().is_empty());
        Some(())
    });
}

#[test]
fn offsets_set_is_atomic() {
    sweep_failpoints(&LOCAL_COMMIT_FAILPOINTS, |failpoint| {
        let api = MockApi::new();
        let environment = create_sql_environment(&api, ID_SLIDER);
        environment.run_once().assert_exit_code(0);
        failpoint.crash_command(&environment, &["offsets", "set", "rows", "1"])?;
        let is_set = environment.run_command(&["offsets", "show"]).assert_exit_code(0).stdout.contains("id = 1");
        environment.run_once().assert_exit_code(0);
        assert_eq!(get_accepted_ids(&api), if is_set { &[0, 1, 2, 3, 2, 3][..] } else { &[0, 1, 2, 3] });
        Some(())
    });
}

fn move_offset(state_block: &str, failpoint: &Failpoint) -> Option<()> {
    let api = MockApi::new();
    let environment = create_sql_environment(&api, &format!("{ID_SLIDER}\n{state_block}"));
    environment.run_once().assert_exit_code(0);
    environment.write_config(&(environment.read_file(CONFIG_PATH) + "name = renamed"));
    failpoint.crash_command(&environment, &["offsets", "move", "rows", "renamed"])?;
    insert_rows(&environment, 4..5);
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..5);
    Some(())
}

#[test]
fn offsets_move_is_complete_after_its_commit() {
    sweep_failpoints(&["local_store.after_commit"], |failpoint| move_offset("", failpoint));
    sweep_failpoints(&["postgres_store.after_listener_rename"], |failpoint| {
        move_offset(&StateDatabase::new().build_state_block("a"), failpoint)
    });
}

#[test]
fn init_preserves_existing_listeners_and_can_be_repeated() {
    sweep_failpoints(&["init.after_secrets", "init.before_config_write"], |failpoint| {
        let api = MockApi::new();
        let (existing_config, url) = (build_rows_listener(&api.build_target_block("")), api.get_url());
        let existing_config = format!("listeners += {{\n{existing_config}}}\n");
        let environment = TestEnvironment::new(&existing_config).with_env("APP_SECRET", "the-app-secret");
        environment.write_file("users.csv", build_user_csv(0..2, 2));
        let args = ["-c", CONFIG_PATH, "init", "--add", "--file", "users.csv", "--target", &url, "--app-id", "shop"];
        failpoint.crash_command(&environment, &args)?;
        assert_eq!(environment.read_file(CONFIG_PATH), existing_config);
        environment.run_command(&args).assert_exit_code(0);
        environment.run_command(&["check", "--offline"]).assert_exit_code(0).assert_output_contains("with 2 listeners");
        assert_eq!(environment.read_file("conf/secrets.env"), "APP_SECRET='the-app-secret'\n");
        Some(())
    });
}
