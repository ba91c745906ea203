//! Saving, activating and deleting imports, and their history.

use std::time::Duration;

use super::*;

const INBOX_URI: Option<&str> = Some("file:files/in?delay=50");

#[test]
fn config_is_saved_with_unomi_defaults_and_persists_across_crash_until_deleted() {
    let unomi = Unomi::start_mock();
    let (environment, agent, client) = start_router(&unomi, "");
    let saved_config = client.save_config(IMPORTS_PATH, &json!({ "name": "a draft", "propertiesToOverwrite": null }));
    let id = saved_config["itemId"].as_str().unwrap();
    let expected = json!({
        "itemId": id, "itemType": "importConfig", "scope": null, "version": 1, "name": "a draft", "description": null,
        "configType": null, "properties": {}, "columnSeparator": ",", "lineSeparator": "\n", "multiValueSeparator": ";",
        "multiValueDelimiter": "", "active": false, "mergingProperty": null, "overwriteExistingProfiles": false,
        "propertiesToOverwrite": [], "hasHeader": false, "hasDeleteColumn": false, "status": null, "executions": [],
    });
    assert_eq!((&saved_config, id.len()), (&expected, 36));

    agent.kill_process();
    let (_agent, client) = RouterClient::start_agent(&environment);
    assert_eq!(client.get_config(IMPORTS_PATH, ""), json!([expected]));
    assert_eq!(client.get_config(EXPORTS_PATH, ""), json!([]));
    client.send_resource_request("GET", EXPORTS_PATH, id).assert_status(204);
    assert_eq!(
        client.save_config(IMPORTS_PATH, &client.get_config(IMPORTS_PATH, id)),
        with_field(expected, "version", 2)
    );
    for _ in 0..2 {
        client.send_resource_request("DELETE", IMPORTS_PATH, id).assert_status(204);
        client.send_resource_request("GET", IMPORTS_PATH, id).assert_status(204);
    }
}

#[test]
fn invalid_config_is_rejected_with_cause() {
    let unomi = Unomi::start_mock();
    let (_environment, _agent, client) = start_router(&unomi, "");
    for (field, value, expected_message) in [
        ("hasheader", json!(true), "did you mean `hasHeader`"),
        ("active", json!("sure"), "active is not true or false"),
        ("configType", json!("Recurrent"), "configType is not valid"),
        ("itemId", json!("a\nb"), "itemId cannot be used"),
        ("itemId", json!("a@kafka.b"), "itemId cannot be used"),
        ("itemId", json!("x".repeat(81)), "itemId cannot be used"),
        ("description", json!("x".repeat(70_000)), "larger than 64 KiB"),
        ("mergingProperty", json!("phone"), "mergingProperty: the property \\\"phone\\\" is not mapped"),
        ("columnSeparator", json!("ab"), "columnSeparator"),
        ("properties", json!({ "mapping": { "email": 0 } }), "properties.source is missing"),
        ("properties", json!({ "source": "file:files?mvoe=x" }), "did you mean `move`"),
        ("properties", json!({ "source": "http://127.0.0.1/" }), "does not begin with file:"),
    ] {
        assert_response_contains(
            client.post_config(IMPORTS_PATH, &with_field(build_import("a", INBOX_URI), field, value)),
            400,
            expected_message,
        );
    }
    let deeply_nested_json = format!("{{\"properties\":{}{}}}", "[".repeat(20_000), "]".repeat(20_000));
    assert_response_contains(
        client.send_request(&format!("POST {IMPORTS_PATH}"), &[JSON_HEADER], &deeply_nested_json),
        400,
        "depth",
    );
    assert_response_contains(
        client.send_request(&format!("POST {IMPORTS_PATH}"), &[JSON_HEADER], "{\n\"a\": 1, // why\n}"),
        400,
        "line 2",
    );
    assert_eq!(client.get_config(IMPORTS_PATH, ""), json!([]));
}

#[test]
fn only_active_import_runs_and_new_id_can_reuse_directory() {
    let unomi = Unomi::from_env();
    let (environment, agent, client) = start_router(&unomi, "");
    let file = environment.write_file("files/in/any-name.dat", unomi.qualify_emails("ann@,30\n"));
    client.save_config(IMPORTS_PATH, &with_field(build_import("a", INBOX_URI), "active", false));
    assert!(client.list_listener_names().is_empty());
    client.save_config(IMPORTS_PATH, &build_import("a", INBOX_URI));
    assert_eq!(client.list_listener_names(), ["import:a"]);
    client.wait_for_executions(1, IMPORTS_PATH, "a");
    wait_until("the file is moved", || !file.exists());

    agent.send_signal(rustix::process::Signal::HUP);
    environment.wait_for_log("no listener changed");
    let inactive_config =
        client.save_config(IMPORTS_PATH, &with_field(client.get_config(IMPORTS_PATH, "a"), "active", false));
    assert_eq!(
        (client.list_listener_names().len(), extract_row_counts(&inactive_config["executions"][0])),
        (0, [1, 1, 0])
    );
    environment.write_file("files/in/2.csv", unomi.qualify_emails("bob@,40\n"));
    client.save_config(IMPORTS_PATH, &build_import("b", INBOX_URI));
    client.wait_for_executions(1, IMPORTS_PATH, "b");
    assert_eq!(
        unomi.list_profile_properties(),
        json!([{ "email": "ann@", "age": 30 }, { "email": "bob@", "age": 40 }])
    );

    client.send_resource_request("DELETE", IMPORTS_PATH, "b").assert_status(204);
    client.send_resource_request("DELETE", IMPORTS_PATH, "a").assert_status(204);
    assert_eq!(environment.run_command(&["offsets", "show"]).assert_exit_code(0).stdout, "");
    assert_eq!(client.save_config(IMPORTS_PATH, &build_import("a", INBOX_URI))["executions"], json!([]));
}

#[test]
fn history_lists_failed_lines_and_retains_last_five_executions() {
    let unomi = Unomi::from_env();
    let (environment, _agent, client) = start_router(&unomi, "");
    client.save_config(
        IMPORTS_PATH,
        &with_field(with_field(build_import("a", INBOX_URI), "hasHeader", true), "columnSeparator", ";"),
    );
    let lines = "mail;age\nann@;30\nbob@;\"4;0\"\n;50\ncy@;1;2\ndee@;60\neve@;70\nann@\nfay@;\n";
    let file = environment.write_file("files/in/same.csv", unomi.qualify_emails(lines));
    let stored_config = client.wait_for_executions(1, IMPORTS_PATH, "a");
    assert_eq!(
        (extract_row_counts(&stored_config["executions"][0]), &stored_config["status"]),
        ([8, 4, 4], &json!("WITH_ERRORS"))
    );
    let errors = stored_config["executions"][0]["errors"].as_array().unwrap();
    let error_summaries: Value =
        errors.iter().map(|entry| json!([entry["lineNb"], entry["errorCode"], entry["lineContent"]])).collect();
    let [bob, cy, ann] = ["bob@;\"4;0\"", "cy@;1;2", "ann@"].map(|line| unomi.qualify_emails(line));
    let column_error_code = "MAPPING_COLUMN_MATCH";
    assert_eq!(
        error_summaries,
        json!([
            [3, "DATA_TYPE", bob],
            [4, "EMPTY_LINE", ";50"],
            [5, column_error_code, cy],
            [8, column_error_code, ann]
        ])
    );
    assert_eq!(unomi.list_profile_properties()[0], json!({ "email": "ann@", "age": 30 }));
    assert!(errors[0]["message"].as_str().unwrap().contains("not an integer"));

    wait_until("the file is moved", || !file.exists());
    environment.write_file("files/in/same.csv", unomi.qualify_emails("mail;age\nann@;old\n"));
    let stored_config = client.wait_for_executions(2, IMPORTS_PATH, "a");
    assert_eq!(
        (extract_row_counts(&stored_config["executions"][1]), &stored_config["status"]),
        ([1, 0, 1], &json!("ERRORS"))
    );
    environment
        .run_command(&["dead-letters", "drop", "import:a"])
        .assert_exit_code(0)
        .assert_output_contains("dropped 5 rows");
    assert_eq!(client.get_config(IMPORTS_PATH, "a"), stored_config);

    environment.write_file("files/in/narrow.csv", "mail\nx\n");
    assert_eq!(
        client.wait_for_executions(3, IMPORTS_PATH, "a")["executions"][2]["errors"][0]["errorCode"],
        "FILE_REFUSED"
    );
    wait_until("the file is moved to .error", || environment.resolve_path("files/in/.error/narrow.csv").exists());
    for row_count in 2..=5 {
        environment.write_file(
            &format!("files/in/{row_count}.csv"),
            unomi.qualify_emails(&format!("mail;age\n{}", "ann@;1\n".repeat(row_count))),
        );
    }
    let list_line_totals = || {
        client.get_config(IMPORTS_PATH, "a")["executions"]
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| extract_row_counts(entry)[0])
            .collect()
    };
    wait_until("the oldest executions are evicted", || Vec::eq(&list_line_totals(), &[1, 2, 3, 4, 5]));
    assert_eq!(client.get_config(IMPORTS_PATH, "a")["status"], "SUCCESS");
}

#[test]
fn import_interrupted_by_crashes_is_one_execution_with_exact_counts() {
    let unomi = Unomi::start_mock();
    unomi.lock_server().delay = Duration::from_millis(2);
    let (environment, mut agent, mut client) = start_router(&unomi, "");
    let build_line =
        |index: usize| if index % 10 == 9 { format!(",{index}\n") } else { format!("u{index}@,{index}\n") };
    environment.write_file("files/in/big.csv", unomi.qualify_emails(&(0..2500).map(build_line).collect::<String>()));
    client.save_config(IMPORTS_PATH, &build_import("a", INBOX_URI));
    for write_limit in [300, 1300] {
        let mut write_count = unomi.lock_server().write_count;
        unomi.lock_server().set_interceptor(move |request| {
            write_count += usize::from(request.path == "/cxs/profiles");
            (write_count > write_limit).then(|| crate::support::api::MockResponse::from_status(503))
        });
        wait_until("the write count reaches the limit", || unomi.lock_server().write_count >= write_limit);
        assert_eq!(client.get_config(IMPORTS_PATH, "a")["status"], "RUNNING");
        wait_until("the 503 is reported", || {
            client.get_config(IMPORTS_PATH, "a")["systemMetadata"].to_string().contains("503")
        });
        agent.kill_process();
        (agent, client) = RouterClient::start_agent(&environment);
    }
    unomi.lock_server().set_interceptor(|_| None);
    let stored_config = client.wait_for_executions(1, IMPORTS_PATH, "a");
    let [execution] = &stored_config["executions"].as_array().unwrap()[..] else { panic!("{stored_config}") };
    assert_eq!((extract_row_counts(execution), unomi.list_profiles().len()), ([2500, 2250, 250], 2250));
    let lines: Vec<u64> =
        execution["errors"].as_array().unwrap().iter().map(|entry| entry["lineNb"].as_u64().unwrap()).collect();
    assert_eq!(lines, (1..=200).map(|index| index * 10).collect::<Vec<_>>());
    client.save_config(IMPORTS_PATH, &stored_config);
}

#[test]
fn commands_resolve_posted_listener_while_agent_is_stopped() {
    let unomi = Unomi::from_env();
    let (environment, agent, client) = start_router(&unomi, "");
    client.save_config(IMPORTS_PATH, &build_import("a", INBOX_URI));
    agent.stop_process();
    environment.write_file("files/in/1.csv", unomi.qualify_emails("ann@,30\n30,bob@\n"));
    assert_eq!(environment.get_listener_status()["name"], "import:a");
    environment
        .run_command(&["check"])
        .assert_exit_code(0)
        .assert_output_contains("router: Unomi at")
        .assert_output_contains("import:a: files in");
    environment.run_command(&["preview", "import:a"]).assert_exit_code(0).assert_output_contains("ann@");
    environment.run_once().assert_exit_code(3);

    let (agent, client) = RouterClient::start_agent(&environment);
    let mut remapped_config = client.get_config(IMPORTS_PATH, "a");
    assert_eq!(extract_row_counts(&remapped_config["executions"][0]), [2, 1, 1]);
    remapped_config["properties"]["mapping"] = json!({ "email": 1, "age": 0 });
    client.save_config(IMPORTS_PATH, &remapped_config);
    agent.stop_process();
    environment
        .run_command(&["dead-letters", "replay"])
        .assert_exit_code(0)
        .assert_output_contains("import:a: 1 row sent");
    let file = environment.write_file("by-hand.csv", unomi.qualify_emails("50,cy@\n"));
    environment.run_command(&["send", "import:a", file.to_str().unwrap()]).assert_exit_code(0);
    assert_eq!(unomi.list_profiles().len(), 3);
}

#[test]
fn import_overlapping_another_import_is_rejected() {
    let unomi = Unomi::start_mock();
    let (_environment, _agent, client) = start_router(&unomi, "");
    for _ in 0..2 {
        client.save_config(IMPORTS_PATH, &build_import("first", INBOX_URI));
    }
    let second_config = build_import("second", Some("file:files?recursive=true"));
    assert_response_contains(
        client.post_config(IMPORTS_PATH, &second_config),
        400,
        r#"\"import:first\" and \"import:second\""#,
    );
    client.save_config(IMPORTS_PATH, &with_field(second_config, "active", false));
    assert_eq!(client.list_listener_names(), ["import:first"]);
}
