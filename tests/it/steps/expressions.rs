//! The `compute` and `filter` steps, and validation of the `steps` list.

use serde_json::json;

use super::*;
use crate::support::wait_until;

const ORDERS: &str = "Orders of May\n\nid,user,price,qty\n1,a,9.99,3\n2,b,1.50,2\n3,c,free,1\n";
const STEPS: &str = r#"{ compute { total = "price * qty", big = "total > 10", file = "fileName()" } }
    { filter = "big" }"#;

#[test]
fn rows_are_computed_filtered_dead_lettered_and_counted() {
    let api = MockApi::new();
    let environment = create_environment(&api, STEPS, "orders.csv", ORDERS);
    let agent = environment.start_agent();
    wait_until("every row has an outcome", || {
        let status = environment.get_listener_status();
        ["delivered", "filtered", "parked", "deadLetters"].iter().all(|field| status[field] == 1)
    });
    assert_eq!(environment.get_listener_status()["steps"], json!(["compute total, big, file", "filter big"]));
    environment.run_command(&["status"]).assert_output_contains("filtered out  1 row since the start");
    agent.stop_process();
    let expected_data = json!({"id": "1", "user": "a", "price": "9.99", "qty": "3", "total": "29.97", "big": "true", "file": "orders.csv"});
    assert_eq!(list_event_data(&api), [expected_data]);
    assert_dead_letters(
        &environment,
        &[("orders.csv line 6", "compute total failed: price = \"free\" is not a number")],
    );
}

#[test]
fn preview_and_check_display_steps() {
    let api = MockApi::new();
    let environment = create_environment(&api, STEPS, "orders.csv", ORDERS);
    let preview =
        environment.run_command(&["preview"]).assert_exit_code(3).assert_output_contains("1 row would be filtered out");
    assert_eq!(
        preview.assert_output_contains("orders.csv line 6 would be dead-lettered").parse_json_lines()[0]["data"]["total"],
        "29.97"
    );
    environment
        .run_command(&["check"])
        .assert_exit_code(0)
        .assert_output_contains("step 1   compute total, big, file")
        .assert_output_contains("step 2   filter big");
    assert!(api.get_requests().is_empty());
}

#[test]
fn mapping_can_use_computed_column_and_step_inputs_are_required() {
    let api = MockApi::new();
    let environment = create_environment(
        &api,
        r#"{ compute { user = "email.lowerAscii()" } }"#,
        "a.csv",
        "Export\nid,Email\n1,A@B\n",
    );
    environment.write_file("in/b.csv", "id,user\n2,x\n");
    environment.run_once().assert_exit_code(3);
    assert_eq!(api.get_event_values("/sessionId"), ["a@b"]);
    assert!(environment.resolve_path("archive/failed/b.csv").exists());
    assert!(environment.read_log().contains("there is no column \"email\""));
}

#[test]
fn replay_applies_current_steps_to_source_row() {
    let api = MockApi::with_handler(|_| MockResponse::from_status(422));
    let build_steps =
        |extra_assignment| format!("{{ compute {{ qty = \"qty * 2\" }} }}\n{{ compute {{ {extra_assignment} }} }}");
    let environment =
        create_environment(&api, &build_steps("old = \"int(note)\""), "a.csv", "id,user,qty,note\n1,a,5,1\n2,b,7,x\n");
    environment.run_once().assert_exit_code(3);
    assert_dead_letters(&environment, &[("a.csv line 2", "refused"), ("a.csv line 3", "compute old failed")]);

    api.set_handler(|_| MockResponse::new_ok());
    environment.write_config(&build_config(&api, &build_steps("new = \"absent\"")));
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(3);
    assert_dead_letters(
        &environment,
        &[("a.csv line 2", "no column \"absent\""), ("a.csv line 3", "no column \"absent\"")],
    );

    environment.write_config(&build_config(&api, &build_steps("note = \"null\"")));
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
    assert_eq!(
        list_event_data(&api),
        [json!({"id": "1", "user": "a", "qty": "10"}), json!({"id": "2", "user": "b", "qty": "14"})]
    );
    assert_dead_letters(&environment, &[]);
}

#[test]
fn offline_check_reports_all_step_errors() {
    let steps = r#"{ filter = "qty >" }
        { filter = "size(user)" }
        { compute { a = "upper(user)" } }
        { fliter = "true" }
        { filter = "true", rename { a = b } }
        { when = "qty > 1", rename { a = b } }
        { lookup { url = "http://{host}/", fields { a = "a.b" }, default { b = 1 } } }
        { split-csv { key = k, columns = [{ name = a, index = 0, idColumn = true }, { name = A, index = 1, idColumn = true }] } }"#;
    let output = TestEnvironment::new(&build_config(&MockApi::new(), steps))
        .run_command(&["check", "--offline"])
        .assert_exit_code(2);
    let expected = [
        "steps[0].filter: is not a CEL expression",
        "steps[1].filter: does not evaluate to true or false",
        "steps[2].compute.a: there is no function upper()",
        "did you mean `filter`?",
        "steps[4]: contains several steps",
        "steps[5].when: cannot use a column",
        "steps[6].lookup.url: has a placeholder outside the path",
        "a JSON pointer",
        "steps[6].lookup.default.b: is not one of",
        "only one column can be the id",
        "another column has this name",
    ];
    expected.into_iter().fold(output, |output, text| output.assert_output_contains(text));
}

#[test]
fn row_number_is_per_file_and_preserved_in_replay() {
    let api = MockApi::new();
    let build_steps = |expression: &str| format!("{{ compute {{ n = \"rowNumber()\", qty = \"{expression}\" }} }}");
    let environment =
        create_environment(&api, &build_steps("int(qty)"), "a.csv", "Title\nid,user,qty\n1,a,5\n\n2,b,x\n3,c,6\n");
    environment.write_file("in/b.csv", "id,user,qty\n4,d,7\n");
    environment.run_once().assert_exit_code(3);
    environment.write_config(&build_config(&api, &build_steps("qty")));
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
    assert_eq!(
        list_event_data(&api).iter().map(|row| row["n"].as_str().unwrap()).collect::<Vec<_>>(),
        ["1", "2", "3", "1"]
    );
}
