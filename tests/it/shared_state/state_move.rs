//! Tests `rowcast state move`, and the checks that prevent starting with empty state after the store changes.

use rowcast::state::{Entry, WriteBatch};

use super::cluster::{StateDatabase, wait_for_listener_counts};
use super::stores::{build_put_batch, close_store, open_store, read_entries};
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::rows::{assert_ids_delivered_once, build_rows_listener, create_rows_environment, parse_event_ids};

async fn dump_state(node: &TestEnvironment) -> Vec<(String, Vec<Entry>)> {
    let (store, mut listener_states) = (open_store(node), Vec::new());
    for name in store.backend.list_listeners().await.unwrap() {
        listener_states.push((name.clone(), read_entries(&store, &name).await));
    }
    close_store(store);
    listener_states
}

#[tokio::test]
async fn state_move_round_trip_preserves_every_key() {
    let api = MockApi::with_handler(|request| {
        if parse_event_ids(request) == [3] { MockResponse::from_status(400) } else { MockResponse::new_ok() }
    });
    let (database, local_config) = (StateDatabase::new(), build_rows_listener(&api.build_target_block("")));
    let shared_config = local_config.clone() + &database.build_state_block("a");
    let node = create_rows_environment(&api.build_target_block(""), 10, 2);
    node.run_once().assert_exit_code(3);
    let mut unknown_entries = WriteBatch::default();
    (0..1000_u32).for_each(|index| {
        unknown_entries.put_value([&b"of a later version/"[..], &index.to_be_bytes()].concat(), index.to_le_bytes())
    });
    open_store(&node).get_listener_state("no listener's").commit_writes(unknown_entries).await.unwrap();
    let expected_state = dump_state(&node).await;

    node.run_command(&["state", "move", "postgres"]).assert_exit_code(2).assert_output_contains("names no database");
    node.write_config(&shared_config);
    node.run_once().assert_exit_code(1).assert_output_contains("rowcast state move postgres");
    node.run_command(&["offsets", "show"]).assert_exit_code(1).assert_output_contains("rowcast state move postgres");
    node.run_command(&["state", "move", "postgres"]).assert_exit_code(0).assert_output_contains("of 2 listeners");
    assert!(dump_state(&node).await == expected_state);

    node.write_config(&local_config);
    node.run_once().assert_exit_code(1).assert_output_contains("rowcast state move local");
    node.write_config(&shared_config);
    node.run_command(&["state", "move", "local"]).assert_exit_code(0).assert_output_contains("of 2 listeners");
    let other_node = database.create_node("b", &local_config);
    other_node.run_once().assert_exit_code(1).assert_output_contains("was moved to the `stateDir` of a");
    other_node
        .run_command(&["state", "move", "local"])
        .assert_exit_code(1)
        .assert_output_contains("already moved to a");
    node.write_config(&local_config);
    assert!(dump_state(&node).await == expected_state);

    api.set_handler(|_| MockResponse::new_ok());
    node.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
    node.write_config(&shared_config);
    node.run_command(&["state", "move", "postgres"]).assert_exit_code(0);
    assert!(other_node.list_dead_letters().is_empty());
    assert_ids_delivered_once(&api, 0..10);
}

#[tokio::test]
async fn state_move_rejects_conflicting_state_and_running_agents() {
    let (database, api) = (StateDatabase::new(), MockApi::new());
    let (node_a, node_b) = (
        create_rows_environment(&(api.build_target_block("") + &database.build_state_block("a")), 1, 1),
        create_rows_environment(&api.build_target_block(""), 1, 1),
    );
    node_b.run_once().assert_exit_code(0);
    let store = open_store(&node_b);
    store.get_listener_state("another").commit_writes(build_put_batch("k", "v")).await.unwrap();
    close_store(store);
    node_b.write_config(&build_rows_listener(&(api.build_target_block("") + &database.build_state_block("b"))));
    let agent = node_a.start_agent();
    wait_for_listener_counts(&node_a, &[("a", 1)]);
    api.wait_for_events(2);
    node_b.run_command(&["state", "move", "postgres"]).assert_exit_code(1).assert_output_contains("stop every agent");
    agent.stop_process();
    let expected_state = dump_state(&node_a).await;
    node_b
        .run_command(&["state", "move", "postgres"])
        .assert_exit_code(1)
        .assert_output_contains("already has a different \"rows\"");
    assert!(dump_state(&node_a).await == expected_state);
}

#[test]
fn agent_rejects_newer_format_and_dropped_state_schema() {
    let (database, api) = (StateDatabase::new(), MockApi::new());
    let node = create_rows_environment(&(api.build_target_block("") + &database.build_state_block("a")), 1, 1);
    node.run_once().assert_exit_code(0);
    database.execute_sql(&format!("UPDATE {}.store SET format = 99", database.schema));
    node.run_once().assert_exit_code(1).assert_output_contains("use the newer rowcast");
    database.execute_sql(&format!("DROP SCHEMA {} CASCADE", database.schema));
    node.run_once().assert_exit_code(1).assert_output_contains("is not the state that this agent used");
    std::fs::remove_file(node.resolve_path("state/shared")).unwrap();
    node.run_once().assert_exit_code(0);
}

#[test]
fn unreadable_marker_prevents_start_with_empty_local_state() {
    let api = MockApi::new();
    let node = create_rows_environment(&api.build_target_block(""), 1, 1);
    node.write_file("state/shared", b"\xff\n");
    node.run_once().assert_exit_code(1).assert_output_contains("it identifies the shared store");
    assert!(api.get_requests().is_empty());
}

#[test]
fn state_move_prints_destination_url_without_credentials() {
    let (database, api) = (StateDatabase::new(), MockApi::new());
    let node = create_rows_environment(&api.build_target_block(""), 1, 1);
    node.run_once().assert_exit_code(0);
    let url = &database.url;
    let address = format!("postgres://{}:{}{}", url.host_str().unwrap(), url.port().unwrap(), url.path());
    let credentials = format!("user = \"{}\", password = \"{}\"", url.username(), url.password().unwrap_or_default());
    let state_block = format!("state {{ url = \"{address}\", schema = {}, {credentials} }}\n", database.schema);
    node.write_config(&(build_rows_listener(&api.build_target_block("")) + &state_block));
    node.run_command(&["state", "move", "postgres"])
        .assert_exit_code(0)
        .assert_output_contains(&format!("to {address}"));
}
