//! Router configurations in a state store shared through PostgreSQL.

use super::*;
use crate::shared_state::cluster::{StateDatabase, get_listener_counts};

#[test]
fn config_is_visible_to_all_agents_and_fails_over() {
    let (unomi, database, shared_disk) = (Unomi::start_mock(), StateDatabase::new(), TestEnvironment::new(""));
    let settings = build_config(&unomi, &format!("uploadPath = {:?}", shared_disk.resolve_path("uploads")));
    let environments = ["a", "b"].map(|agent| database.create_node(agent, &settings));
    let [(first_agent, client_a), (_second_agent, client_b)] = environments.each_ref().map(RouterClient::start_agent);
    // The agent that reads an upload must use the latest mapping, regardless of which agent saved it.
    for (index, (save_client, upload_client)) in
        [(&client_a, &client_b), (&client_b, &client_a), (&client_a, &client_a), (&client_b, &client_b)]
            .into_iter()
            .enumerate()
    {
        let mut posted_config = build_import("x", None);
        posted_config["properties"]["mapping"] = json!({ "email": index % 2, "age": 1 - index % 2 });
        assert_eq!(save_client.save_config(IMPORTS_PATH, &posted_config)["version"], index + 1);
        upload_client
            .upload_file("x", &unomi.qualify_emails(&[format!("u{index}@,1\n"), format!("1,u{index}@\n")][index % 2]))
            .assert_status(200);
        assert_eq!(
            extract_row_counts(&save_client.wait_for_executions(index + 1, IMPORTS_PATH, "x")["executions"][index]),
            [1, 1, 0]
        );
    }
    assert_eq!(client_a.get_config(IMPORTS_PATH, ""), client_b.get_config(IMPORTS_PATH, ""));

    client_a.save_config(IMPORTS_PATH, &build_import("y", None));
    client_a.upload_file("y", &unomi.qualify_emails("y@,1\n")).assert_status(200);
    first_agent.stop_process();
    client_b.wait_for_executions(1, IMPORTS_PATH, "y");
    wait_until("agent b runs both listeners", || get_listener_counts(&environments[1]).get("b") == Some(&2));
    assert_eq!(unomi.list_profiles().len(), 5);

    let (_first_agent, client_a) = RouterClient::start_agent(&environments[0]);
    ["x", "y"].iter().for_each(|id| _ = client_a.send_resource_request("DELETE", IMPORTS_PATH, id).assert_status(204));
    wait_until("agent b has stopped both listeners", || client_b.list_listener_names().is_empty());
}

#[test]
fn pause_of_deleted_config_does_not_apply_to_recreated_config() {
    let (unomi, database) = (Unomi::start_mock(), StateDatabase::new());
    let environment = database.create_node("a", &build_config(&unomi, "uploadPath = uploads"));
    let (_agent, client) = RouterClient::start_agent(&environment);
    client.save_config(IMPORTS_PATH, &build_import("x", Some("file:files?delay=50")));
    client.0.send_request("POST /api/listeners/import:x/pause").assert_status(200);
    client.send_resource_request("DELETE", IMPORTS_PATH, "x").assert_status(204);
    client.save_config(IMPORTS_PATH, &build_import("x", Some("file:files?delay=50")));
    environment.write_file("files/1.csv", unomi.qualify_emails("ann@,1\n"));
    assert_eq!(extract_row_counts(&client.wait_for_executions(1, IMPORTS_PATH, "x")["executions"][0]), [1, 1, 0]);
}

#[test]
fn state_move_transfers_configs_and_history() {
    let (unomi, database) = (Unomi::start_mock(), StateDatabase::new());
    let local_config = build_config(&unomi, "uploadPath = uploads");
    let environment = TestEnvironment::new(&local_config);
    let run_import = |index: usize| {
        let (agent, client) = RouterClient::start_agent(&environment);
        if index == 0 {
            client.save_config(IMPORTS_PATH, &build_import("a", Some("file:files?delay=50")));
        }
        environment.write_file(&format!("files/{index}.csv"), unomi.qualify_emails(&"ann@,1\n".repeat(index + 1)));
        let stored_config = client.wait_for_executions(index + 1, IMPORTS_PATH, "a");
        (0..=index).for_each(|execution_index| {
            assert_eq!(extract_row_counts(&stored_config["executions"][execution_index])[1], execution_index as u64 + 1)
        });
        agent.stop_process();
    };
    run_import(0);
    environment.write_config(&(local_config.clone() + &database.build_state_block("a")));
    environment
        .run_command(&["state", "move", "postgres"])
        .assert_exit_code(0)
        .assert_output_contains("of 1 listener to");
    run_import(1);
    environment.run_command(&["state", "move", "local"]).assert_exit_code(0);
    environment.write_config(&local_config);
    run_import(2);
}
