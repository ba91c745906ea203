//! The `split-csv` step.

use std::collections::HashSet;
use std::fmt::Write;

use serde_json::json;

use super::*;

fn build_split_step(settings: &str) -> String {
    let columns = "columns = [{ name = id, index = 0, idColumn = true }, { name = note, index = 1 }]";
    format!("{{ split-csv {{\n key = csv\n {columns}\n {settings}\n}} }}\n")
}

fn build_parent_rows(contents: &[&str]) -> String {
    contents.iter().map(|csv| format!("{}\n", json!({"user": "a", "csv": csv}))).collect()
}

#[test]
fn connector_example_sends_each_line_with_parent_action() {
    let api = MockApi::new();
    let environment = TestEnvironment::new(include_str!("../../../conf/examples/csv-connector.conf"))
        .with_env("EVENTS_URL", &api.get_url());
    environment.write_file(
        "csv-connector/inbox/records.jsonl",
        include_str!("../../../conf/examples/csv-connector/records.jsonl"),
    );
    environment.run_once().assert_exit_code(0);
    let mut events = api.get_accepted_events();
    events.sort_by_key(|event| event["sessionId"].to_string());
    let build_event = |(record, action, sku, name, price)| {
        let data =
            json!({"record": record, "action": action, "columnName1": sku, "columnName2": name, "columnName3": price});
        json!({"sessionId": sku, "scenarioNames": ["catalog"], "eventName": action, "data": data})
    };
    let lines = [
        ("r1", "add", "A1", "Kettle, steel", "24.90"),
        ("r1", "add", "A2", "Teapot", "18.00"),
        ("r2", "delete", "B7", "Mug \"XL\"", "6.50"),
    ];
    assert_eq!(events, lines.map(build_event));
}

#[test]
fn malformed_line_is_dead_lettered_and_empty_parent_is_counted_as_filtered() {
    let api = MockApi::new();
    let contents = ["id,note\n1,\"two\nlines\"\n\n2\n3,\"x\"y\n4, spaced ,more\n", "id,note\n", ""];
    let environment =
        create_environment(&api, &build_split_step("skipLines = 1"), "a.jsonl", build_parent_rows(&contents));
    environment.run_once().assert_exit_code(3);
    let expected_data = [
        json!({"user": "a", "id": "1", "note": "two\nlines"}),
        json!({"user": "a", "id": "2"}),
        json!({"user": "a", "id": "4", "note": "spaced"}),
    ];
    assert_eq!(list_event_data(&api), expected_data);
    assert_dead_letters(&environment, &[("a.jsonl line 1, csv line 6", "quote")]);
    assert!(environment.read_log().contains("3 rows sent, 1 dead-lettered, 2 filtered out"));
}

#[test]
fn identical_children_have_distinct_idempotency_keys_stable_across_restart() {
    let api = MockApi::with_handler(|_| MockResponse::from_status(502));
    let environment = TestEnvironment::new(&rows::build_rows_listener(&format!(
        "{}steps = [{}]",
        api.build_target_block(""),
        build_split_step("")
    )));
    environment.write_file("in/a.jsonl", build_parent_rows(&["1,x\n1,x\n", "1,x\n1,x\n"]));
    let agent = environment.start_agent();
    environment.wait_for_log("returned 502");
    agent.kill_process();
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    let keys: HashSet<String> =
        api.get_requests().iter().map(|request| request.get_header("idempotency-key").to_owned()).collect();
    assert_eq!((api.get_event_count(), keys.len()), (4, 4));
}

#[test]
fn dead_lettered_child_is_replayed_alone_and_dead_lettered_parent_is_split_once() {
    let api = MockApi::new();
    let build_steps = |note| format!("{}{{ compute {{ note = \"{note}\" }} }}", build_split_step("folder = files"));
    let environment =
        create_environment(&api, &build_steps("note * 2"), "a.jsonl", build_parent_rows(&["here.csv", "late.csv"]));
    environment.write_file("files/here.csv", "1,10\n2,ten\n3,30\n");
    environment.run_once().assert_exit_code(3);
    assert_dead_letters(
        &environment,
        &[("a.jsonl line 1, here.csv line 2 (id = 2)", "not a number"), ("a.jsonl line 2", "late.csv")],
    );

    environment.write_file("files/late.csv", "4,40\n5,50\n");
    environment.write_config(&build_config(&api, &build_steps("note + '!'")));
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
    rows::assert_ids_delivered_once(&api, 1..6);
    assert_eq!(
        list_event_data(&api).iter().map(|data| &data["note"]).collect::<Vec<_>>(),
        ["20", "ten!", "60", "40!", "50!"]
    );
    assert_dead_letters(&environment, &[]);
}

#[test]
fn child_can_be_split_again_and_replay_resumes_after_its_split() {
    let api = MockApi::new();
    let outer_step = "{ split-csv { key = outer, columns = [{ name = csv, index = 0 }] } }\n";
    let build_steps = |condition| format!("{outer_step}{{ filter = \"{condition}\" }}\n{}", build_split_step(""));
    let content = json!({"user": "a", "outer": "\"1,x\n2,y\"\n3\n"}).to_string();
    let environment = create_environment(&api, &build_steps("csv != '3' || int(user) > 0"), "a.jsonl", content);
    environment.run_once().assert_exit_code(3);
    environment.write_config(&build_config(&api, &build_steps("true")));
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
    rows::assert_ids_delivered_once(&api, 1..4);
}

#[test]
fn referenced_file_is_decoded_and_confined_to_directory() {
    let api = MockApi::new();
    let steps = build_split_step("folder = files\nencoding = windows-1254\nparser = opencsv\ncolumnSeparator = \";\"");
    let environment = TestEnvironment::new(&build_config(&api, &steps));
    environment.write_file("files/sub/a.csv", b"1;\"\xDDzmir \\\"il\\\"\"\n");
    let outside_path = environment.write_file("outside.csv", "9;secret\n");
    std::os::unix::fs::symlink(&outside_path, environment.resolve_path("files/link.csv")).unwrap();
    environment.write_file(
        "in/a.jsonl",
        build_parent_rows(&["sub/a.csv", "../outside.csv", outside_path.to_str().unwrap(), "link.csv", "sub"]),
    );
    environment.run_once().assert_exit_code(3);
    assert_eq!(api.get_event_values("/data/note"), ["İzmir \"il\""]);
    let expected_reasons =
        [("a.jsonl line 2", "outside"), ("a.jsonl line 3", "outside"), ("a.jsonl line 4", "outside")];
    assert_dead_letters(&environment, &[&expected_reasons[..], &[("a.jsonl line 5", "not a file")]].concat());
}

#[test]
fn missing_directory_stops_listener_without_dead_letters() {
    let api = MockApi::new();
    let environment =
        create_environment(&api, &build_split_step("folder = files"), "a.jsonl", build_parent_rows(&["a.csv"]));
    environment.run_command(&["check"]).assert_exit_code(1).assert_output_contains("split-csv's `folder`");
    environment.run_once().assert_exit_code(1);
    assert_dead_letters(&environment, &[]);
    environment.write_file("files/a.csv", "1,x\n");
    environment.run_once().assert_exit_code(0);
    rows::assert_ids_delivered_once(&api, 1..2);
}

#[test]
fn file_changed_while_stopped_is_read_from_start() {
    let api = MockApi::with_handler(|request| {
        MockResponse::from_status(if rows::parse_event_ids(request) == [2] { 502 } else { 200 })
    });
    let environment = TestEnvironment::new(&rows::build_rows_listener(&format!(
        "{}steps = [{}]",
        api.build_target_block(""),
        build_split_step("folder = files")
    )));
    environment.write_file("files/a.csv", "1\n2\n");
    environment.write_file("in/a.jsonl", build_parent_rows(&["a.csv"]));
    let agent = environment.start_agent();
    environment.wait_for_log("returned 502");
    agent.stop_process();
    environment.write_file("files/a.csv", "3\n4\n");
    environment.run_once().assert_exit_code(0);
    rows::assert_ids_delivered_once(&api, [1, 3, 4]);
}

#[test]
fn file_open_for_writing_is_read_after_close() {
    let api = MockApi::new();
    let environment =
        create_environment(&api, &build_split_step("folder = files"), "a.jsonl", build_parent_rows(&["a.csv"]));
    let mut writer =
        std::fs::File::options().append(true).open(environment.write_file("files/a.csv", "1,x\n2,ha")).unwrap();
    let agent = environment.start_agent();
    environment.wait_for_log("is still being written");
    std::io::Write::write_all(&mut writer, b"lf\n").unwrap();
    drop(writer);
    api.wait_for_events(2);
    agent.stop_process();
    assert_eq!(api.get_event_values("/data/note"), ["x", "half"]);
}

#[test]
fn large_file_is_streamed() {
    const LINE_COUNT: usize = 60_000;
    let api = MockApi::new();
    let environment = TestEnvironment::new(&build_config(
        &api,
        &format!("{}{{ filter = \"id % 1000 == 999\" }}", build_split_step("folder = files")),
    ));
    std::fs::create_dir(environment.resolve_path("in")).unwrap();
    let note = "x".repeat(1000);
    let content = (0..LINE_COUNT).fold(String::new(), |mut text, id| {
        writeln!(text, "{id},{note}").unwrap();
        text
    });
    environment.write_file("files/big.csv", content);
    let agent = environment.start_agent();
    let baseline_kb = agent.get_peak_memory_kb();
    environment.write_file("in/a.jsonl", build_parent_rows(&["big.csv"]));
    api.wait_for_events(LINE_COUNT / 1000);
    let growth_kb = agent.get_peak_memory_kb() - baseline_kb;
    assert!(growth_kb < 35_000, "a 60 MB file increased peak memory by {growth_kb} kB");
}

#[test]
fn wrong_separator_dead_letters_parent() {
    let api = MockApi::new();
    let environment =
        create_environment(&api, &build_split_step(""), "a.jsonl", build_parent_rows(&["1;x\n2;y\n", "3\n"]));
    environment.run_once().assert_exit_code(3);
    assert_eq!(list_event_data(&api), [json!({"user": "a", "id": "3"})]);
    assert_dead_letters(&environment, &[("a.jsonl line 1", "no line can be split at ','")]);
}

#[test]
fn default_parser_uses_backslash_escapes_only_when_required_for_consistent_columns() {
    let api = MockApi::new();
    let contents = ["id,note\n1,\"a\\\"b\"\n", "id,note\n2,a\\,b\n", "id,note\n3,C:\\dir\\\n"];
    create_environment(&api, &build_split_step("skipLines = 1"), "a.jsonl", build_parent_rows(&contents))
        .run_once()
        .assert_exit_code(0);
    assert_eq!(
        list_event_data(&api).iter().map(|data| &data["note"]).collect::<Vec<_>>(),
        ["a\"b", "a,b", "C:\\dir\\"]
    );
}

#[test]
fn rfc_4180_mode_keeps_bare_line_feed_in_field() {
    let api = MockApi::new();
    let contents = ["1,two\nlines\r\n2,b\r\n", "3,c\n4,d\n", "5,e\n6,f\r\n7\r\n"];
    create_environment(&api, &build_split_step("csvParser = RFC4180"), "a.jsonl", build_parent_rows(&contents))
        .run_once()
        .assert_exit_code(0);
    rows::assert_ids_delivered_once(&api, 1..8);
    assert_eq!(list_event_data(&api)[0]["note"], "two\nlines");
}
