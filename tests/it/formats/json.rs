//! JSON and JSON Lines.

use serde_json::json;

use super::reader_harness::ReaderHarness;
use super::write::compress_gzip;
use super::{assert_file_rejected, assert_parsed_rows, extract_event_data, preview_all_columns, run_preview};

#[test]
fn array_object_and_json_lines_produce_identical_events() {
    let (object, expected) = (r#"{"user": "u", "a": 1}"#, json!([{"user": "u", "a": "1"}]));
    assert_parsed_rows("", "a.json", object, &expected);
    assert_parsed_rows("", "a.JSON", format!("\u{feff}[\r\n{object},\r\n{{}}\r\n]\r\n"), &expected);
    assert_parsed_rows("", "a.jsonl", format!("\n{object}\r\n\n"), &expected);
    assert_parsed_rows("", "a.ndjson.gz", compress_gzip(object), &expected);
    assert_parsed_rows("format = jsonl", "a.log", object, &expected);
}

#[test]
fn values_are_preserved_exactly() {
    let text = r#"{"user": 12345678901234567890123, "a": 0.10, "b": -1E+400, "c": null, "d": false,
                   "e": "\u00e9\n\ud83d\ude42", "f": {"x y": [1.0, "\\", " "]}, "g": ""}"#;
    let expected = json!([{
        "user": "12345678901234567890123", "a": "0.10", "b": "-1E+400", "d": "false",
        "e": "é\n🙂", "f": r#"{"x y":[1.0,"\\"," "]}"#, "g": "",
    }]);
    assert_parsed_rows("", "a.json", text, &expected);
}

#[test]
fn nested_field_is_selected_by_path() {
    let settings =
        r#"event-mapper.params { type = name, values { a = "home.City", b = "items[1].sku", c = "/m/a~1b" } }"#;
    let text = r#"{"user": "u", "home": {"city": "Oslo"}, "items": [{}, {"sku": 7}], "m": {"a/b": true}}
                  {"user": "v", "home": null, "items": []}
                  {"user": "w", "home.city": "Flat"}"#;
    assert_parsed_rows(settings, "a.jsonl", text, &json!([{"a": "Oslo", "b": "7", "c": "true"}, {}, {"a": "Flat"}]));
}

#[test]
fn key_first_seen_after_first_batch_is_sent() {
    let text = "{\"user\": \"u\"}\n".repeat(1500) + r#"{"late": 1, "USER": "v"}"#;
    for settings in ["", "event-mapper.params { type = name, values { user = user, late = late } }"] {
        let actual = extract_event_data(&run_preview(settings, "a.jsonl", &text).assert_exit_code(0));
        assert_eq!([&actual[1499], &actual[1500]], [&json!({"user": "u"}), &json!({"user": "v", "late": "1"})]);
    }
}

#[test]
fn malformed_item_is_dead_lettered_and_valid_items_are_delivered() {
    let text =
        "{\"user\": \"a\"}\n{\"user\": \n[1]\n{\"user\": \"b\", \"user\": \"c\"}\n{\"user\": \"d\"}\n{\"user\": \"e";
    let output = run_preview("", "a.jsonl", text)
        .assert_exit_code(3)
        .assert_output_contains("line 2 would be dead-lettered: it is not valid JSON")
        .assert_output_contains("line 3 would be dead-lettered: it is not a JSON object")
        .assert_output_contains(
            "line 4 would be dead-lettered: the column \"user\" cannot be read: its key appears twice",
        )
        .assert_output_contains("line 6 would be dead-lettered");
    assert_eq!(extract_event_data(&output), json!([{"user": "a"}, {"user": "d"}]));
    let output = run_preview("", "a.json", r#"[7, {"user": "a"}]"#)
        .assert_exit_code(3)
        .assert_output_contains("item 1 would be dead-lettered");
    assert_eq!(extract_event_data(&output), json!([{"user": "a"}]));
}

#[test]
fn file_without_json_rows_is_rejected_with_cause() {
    assert_file_rejected("", "a.json", "[\n{\"user\": \"a\"},\n{\"user\": 'b'}]", &["line 3 is not valid JSON"]);
    assert_file_rejected("", "a.json", "[{\"user\": \"a\"},", &["may be truncated"]);
    assert_file_rejected("", "a.json", r#"{"rows": [{"id": "a"}]}"#, &["the list \"/rows\"", "no column \"user\""]);
    assert_file_rejected(
        "",
        "a.json",
        r#"[{"a": [{"user": "a"}]}, {"a": 1}]"#,
        &["no column \"user\"", "each object is a row"],
    );
    assert_file_rejected("", "a.jsonl", r#"[{"user": "a"}]"#, &["contains no object", "`json`"]);
}

#[test]
fn wrapper_rows_come_from_only_list_with_mapped_columns() {
    let (list, expected) = (r#"[{"user": "a"}, {"user": "b"}]"#, json!([{"user": "a"}, {"user": "b"}]));
    let wrapper_json = format!(r#"{{"links": [{{"rel": "next"}}], "n": 2, "Data": {{"a/b": {list}}}, "tags": [1]}}"#);
    assert_parsed_rows("", "a.json", &wrapper_json, &expected);
    assert_parsed_rows("recordPath = \"/data/a~1b\"", "a.json", &wrapper_json, &expected);
    assert_parsed_rows(
        "recordPath = \"/pages/1\"",
        "a.json",
        format!(r#"{{"pages": [[{{"user": "x"}}], {list}]}}"#),
        &expected,
    );
    assert_parsed_rows("", "a.json", "{\"rows\": [{\"user\": \"a\"}]}\n{\"rows\": [{\"user\": \"b\"}]}", &expected);
    assert_parsed_rows("recordPath = \"/row\"", "a.json", r#"{"row": {"user": "a"}}"#, &json!([{"user": "a"}]));
    assert_parsed_rows("", "a.json", r#"{"data": [], "meta": {"page": 1}}"#, &json!([]));
}

#[test]
fn wrapper_with_several_matching_lists_or_missing_record_path_is_rejected() {
    let text = r#"{"active": [{"user": "a"}], "deleted": [{"user": "b"}]}"#;
    assert_file_rejected("", "a.json", text, &["\"/active\", \"/deleted\"", "recordPath"]);
    assert_parsed_rows("recordPath = \"/deleted\"", "a.json", text, &json!([{"user": "b"}]));
    assert_file_rejected("recordPath = \"/activ\"", "a.json", text, &["no list or object at `recordPath`"]);
    assert_file_rejected("", "a.json", r#"{"rows": [{"user": "a"}], "more": [{"#, &["may be truncated"]);
    assert_file_rejected("", "a.json", r#"{"usr": "a", "tags": []}"#, &["no column \"user\""]);
}

#[test]
fn object_with_mapped_columns_is_one_row_despite_nested_list() {
    let expected = json!([{"user": "a", "items": r#"[{"user":"b"}]"#}]);
    assert_parsed_rows("", "a.json", r#"{"user": "a", "items": [{"user": "b"}]}"#, &expected);
    let read_rows = |text: &str| preview_all_columns("a.json", text).assert_exit_code(0).parse_json_lines();
    assert_eq!(read_rows(r#"{"id": 1, "items": [{"n": 2}]}"#), [json!({"id": 1, "items": [{"n": 2}]})]);
    assert_eq!(read_rows(r#"{"data": {"items": [{"n": 2}, {"n": 3}]}}"#), [json!({"n": 2}), json!({"n": 3})]);
    preview_all_columns("a.json", r#"{"data": [{"n": 2}], "meta": {"page": 1}}"#)
        .assert_exit_code(1)
        .assert_output_contains("\"/data\", \"\"");
}

#[test]
fn column_oriented_table_is_rejected() {
    for text in [r#"{"user": {"0": "a", "1": "b"}, "n": {"0": 1, "1": 2}}"#, r#"{"user": ["a", "b"], "n": [1, 2]}"#] {
        assert_file_rejected("", "a.json", text, &["laid out by column", "records"]);
        preview_all_columns("a.json", text).assert_exit_code(1).assert_output_contains("laid out by column");
    }
}

#[test]
fn wrapper_larger_than_record_limit_is_streamed() {
    let padding = format!("\"{}\",", "x".repeat(1 << 20)).repeat(17);
    let text = format!(r#"{{"log": [{padding} 0], "rows": [{{"user": "a"}}]}}"#);
    assert_parsed_rows("", "a.json", text, &json!([{"user": "a"}]));
}

#[test]
fn sparse_row_batches_contain_only_used_columns() {
    let text: String = (0..4000).map(|id| format!("{{\"user\": {id}, \"key{id}\": {id}}}\n")).collect();
    let outcome = ReaderHarness::new("").read_file("a.jsonl", text.as_bytes(), &Default::default());
    assert_eq!((outcome.rows.len(), &outcome.error), (4000, &None));
    for (id, row) in outcome.rows.iter().enumerate() {
        assert_eq!(row.cells, [("user".to_owned(), id.to_string()), (format!("key{id}"), id.to_string())]);
    }
    assert!(outcome.cell_count < 100 * 4000, "{} cells", outcome.cell_count);
    let events =
        extract_event_data(&run_preview("event-mapper.params.exclude = [key1]", "a.jsonl", &text).assert_exit_code(0));
    assert_eq!([&events[1], &events[3999]], [&json!({"user": "1"}), &json!({"user": "3999", "key3999": "3999"})]);
}
