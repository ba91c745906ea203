//! Detection of the header, the separator, and record boundaries with irregular quotes or line endings.

use rowcast::codecs::Position;
use rowcast::row::{fold_case, fold_name};
use serde_json::{Value, json};

use super::reader_harness::ReaderHarness;
use super::{create_environment, extract_event_data};
use crate::support::environment::{CommandOutput, TestEnvironment};

const TABLE: &str = "id,name,amount\nr1,Acme,5\nr2,Bolt,6\n";

fn create_expected_rows() -> Value {
    json!([{"id": "r1", "name": "Acme", "amount": "5"}, {"id": "r2", "name": "Bolt", "amount": "6"}])
}

/// Creates an environment whose listener sends all columns and maps none by name.
fn create_unmapped_environment(settings: &str) -> TestEnvironment {
    create_environment(&format!("event-mapper.sessionId {{ type = static, value = s }}\n{settings}"))
}

fn preview_file(environment: &TestEnvironment, name: &str, content: &str) -> CommandOutput {
    environment.write_file(name, content);
    environment.run_command(&["preview", "--file", name])
}

#[track_caller]
fn assert_rows(environment: &TestEnvironment, name: &str, content: &str, expected: &Value) {
    let output = preview_file(environment, name, content);
    assert_eq!((output.exit_code, &extract_event_data(&output)), (0, expected), "{content}\n{}", output.stderr);
}

#[test]
fn full_width_titles_are_skipped() {
    let environment = create_unmapped_environment("");
    for title in
        ["Open orders,,Page 1\n", "Orders,2026-05-01,ERP\n", "Orders,May,ERP\n\n", "Customer,,Sales\n", "# a, b, c\n"]
    {
        assert_rows(
            &environment,
            "a.csv",
            &format!("{title}id,name,amount\n1,Acme,5\n"),
            &json!([{"id": "1", "name": "Acme", "amount": "5"}]),
        );
    }
    for preamble in ["Report,Orders\nPeriod,2026-05\n\n", "Report,Orders\nOwner,Ann\nRows,2\n\n"] {
        let expected = json!([{"id": "r1", "amount": "5"}, {"id": "r2", "amount": "6"}]);
        assert_rows(&environment, "a.csv", &format!("{preamble}id,amount\nr1,5\nr2,6\n"), &expected);
    }
}

#[test]
fn ambiguous_header_rejects_file_until_configured() {
    let environment = create_unmapped_environment("");
    for content in [&format!("Orders,May,ERP\n{TABLE}"), "Open orders,,Page 1\nname,city,country\nAnn,Oslo,Norway\n"] {
        preview_file(&environment, "a.csv", content)
            .assert_exit_code(1)
            .assert_output_contains("either line 1 or line 2")
            .assert_output_contains("`skipLines = 1`");
    }
    assert_rows(
        &create_unmapped_environment("skipLines = 1"),
        "a.csv",
        &format!("Orders,May,ERP\n{TABLE}"),
        &create_expected_rows(),
    );
    preview_file(&environment, "a.csv", "name\nDoe, Jo\nRoe, Al\n")
        .assert_exit_code(1)
        .assert_output_contains("may be the header");
    preview_file(&environment, "a.csv", "tags\na|b\nc|d\n")
        .assert_exit_code(1)
        .assert_output_contains("may be the header");
    preview_file(&environment, "a.csv", "Orders,Page 1\nid,name\nr1,Acme\n")
        .assert_exit_code(1)
        .assert_output_contains("may be the header");
    preview_file(&environment, "a.csv", "r1,Acme,5\nr2,Bolt,6\n")
        .assert_exit_code(1)
        .assert_output_contains("`hasHeader = false`");
    assert_rows(
        &create_unmapped_environment("hasHeader = true"),
        "a.csv",
        "size,36\nred,6\n",
        &json!([{"size": "red", "36": "6"}]),
    );
}

#[test]
fn atypical_first_row_remains_header() {
    let environment = create_unmapped_environment("");
    for content in [
        ",name,city\nann,Ann,Oslo\nbob,Bob,Rome\ncy,Cy,Bern\n",
        "name,2025,2026\nAcme,n/a,7\nBolt,5,6\nCore,1,2\n",
        "name,amount\nAcme,pending\nBolt,6\nCore,7\n",
        "name,city\nAnn,Oslo\n\nBob,Rome\nCy,Bern\n",
        "login,role\nadmin,owner\nuser1,editor\nuser2,viewer\n",
    ] {
        assert_eq!(
            preview_file(&environment, "a.csv", content).assert_exit_code(0).parse_json_lines().len(),
            3,
            "{content}"
        );
    }
}

#[test]
fn unnamed_last_column_is_read() {
    let content = "id,n,\nr1,5,x\nr2,6,y\n";
    let expected = json!([{"id": "r1", "n": "5", "column2": "x"}, {"id": "r2", "n": "6", "column2": "y"}]);
    assert_rows(&create_unmapped_environment(""), "a.csv", content, &expected);
    assert_rows(&create_environment("event-mapper.sessionId.value = id"), "a.csv", content, &expected);
}

#[test]
fn column_names_match_after_unicode_normalization() {
    let mapped_environment = create_environment("event-mapper.sessionId.value = \"qt\u{e9} sold\"");
    for name in ["qte\u{301} sold", "qt\u{e9}\u{a0}sold", "\u{200b}qt\u{ad}\u{e9} sold\u{feff}", "qt\u{e9} sold\0"] {
        assert_rows(
            &mapped_environment,
            "a.csv",
            &format!("\nid,{name}\nr1,5\n"),
            &json!([{"id": "r1", "qt\u{e9} sold": "5"}]),
        );
    }
    assert_eq!(fold_name("Unit\r\n  Price"), "unit price");
    assert_ne!(fold_name("z\u{307}"), fold_name("z"));
    // SQL row ids hash this form.
    assert_eq!(fold_case(" E\u{301}\u{a0}\u{200b}X "), "e\u{301}\u{a0}\u{200b}x");
}

#[test]
fn uncommon_separator_is_detected_or_reported() {
    let (unmapped_environment, mapped_environment) =
        (create_unmapped_environment(""), create_environment("event-mapper.sessionId.value = id"));
    for separator in ["^", "~", "\x01", "\x1f"] {
        assert_rows(&unmapped_environment, "a.csv", &TABLE.replace(',', separator), &create_expected_rows());
    }
    for separator in [":", " ", "^"] {
        assert_rows(&mapped_environment, "a.csv", &TABLE.replace(',', separator), &create_expected_rows());
    }
    for separator in [":", " ", "¦", "，"] {
        preview_file(&unmapped_environment, "a.csv", &TABLE.replace(',', separator))
            .assert_exit_code(1)
            .assert_output_contains(separator)
            .assert_output_contains("columnSeparator");
    }
    for (name, value) in [("full name", "Ann Lee"), ("e-mail", "a-b@x.org"), ("time", "10:30"), ("path", "a~b")] {
        let content = format!("{name}\n{value}\n{value}\n");
        assert_rows(&unmapped_environment, "a.csv", &content, &json!([{name: value}, {name: value}]));
    }
}

#[test]
fn consistently_occurring_separator_may_be_literal_punctuation() {
    let environment = create_unmapped_environment("");
    let expected = json!([{"id": "r1", "address (street, city)": "Dock 1, Oslo"}]);
    assert_rows(&environment, "a.csv", "id;address (street, city)\nr1;Dock 1, Oslo\n", &expected);
    preview_file(&environment, "a.csv", "id;x,y,z\nr1;a,b,c\n")
        .assert_exit_code(1)
        .assert_output_contains("can be split at")
        .assert_output_contains("columnSeparator");
}

#[test]
fn literal_quotes_do_not_merge_rows() {
    let environment = create_unmapped_environment("");
    let titles = ["\"Best of", "Live", "Single 7\"", "\"Weird Al\" Yankovic", "\"Open", "Last"];
    let lines: String = (1..).zip(titles).map(|(id, title)| format!("r{id}\t{title}\t5\n")).collect();
    let expected: Value =
        (1..).zip(titles).map(|(id, title)| json!({"id": format!("r{id}"), "title": title, "n": "5"})).collect();
    let content = format!("id\ttitle\tn\n{lines}");
    assert_rows(&environment, "a.tsv", &content, &expected);
    let comma_content = content.replace('\t', ",");
    preview_file(&environment, "a.csv", &comma_content)
        .assert_exit_code(3)
        .assert_output_contains("line 2 would be")
        .assert_output_contains("`parser = unquoted`");
    assert_rows(&create_unmapped_environment("parser = unquoted"), "a.csv", &comma_content, &expected);
    assert_rows(
        &environment,
        "a.tsv",
        "id\ta\tn\nr1\t\"x\ty\nz\"\t5\n",
        &json!([{"id": "r1", "a": "x\ty\nz", "n": "5"}]),
    );
    let address = json!([{"id": "1", "a": "Dock 1, B\nOslo, Norway", "n": "5"}]);
    assert_rows(&environment, "a.csv", "id,a,n\n1,\"Dock 1, B\nOslo, Norway\",5\n", &address);
}

#[test]
fn bare_line_feed_in_crlf_file_is_part_of_value() {
    let expected = json!([
        {"id": "r1", "a": "x\ny", "b": "z"},
        {"id": "r2", "a": "x", "b": "y\nz"},
        {"id": "r3", "a": "x", "b": "y"},
        {"id": "r4", "a": "x", "b": "y"},
    ]);
    assert_rows(
        &create_unmapped_environment(""),
        "a.csv",
        "id,a,b\r\nr1,x\ny,z\r\nr2,x,y\nz\r\nr3,x,y\nr4,x,y\r\n",
        &expected,
    );
}

#[test]
fn string_literal_formula_yields_its_text() {
    let expected = json!([{"a": "007", "b": "008", "c": "1,5", "d": "", "e": "=A1&\"x\""}]);
    assert_rows(
        &create_unmapped_environment(""),
        "a.csv",
        "a,b,c,d,e\n=\"007\",\"=\"\"008\"\"\",=\"1,5\",=\"\",=A1&\"x\"\n",
        &expected,
    );
}

/// The positions are serialized as in state format 1, before and after the first row.
#[test]
fn file_started_in_state_format_1_keeps_row_ids() {
    let harness = ReaderHarness::new("event-mapper.sessionId { type = static, value = s }");
    let content = b"Orders\t\tPage 1\nid\ttitle\tn\n1\t\"a\t5\n2\tb\"\t6\n3\tc\t7\n";
    let list_rows = |position: Value| {
        let position: Position = serde_json::from_value(position).unwrap();
        let outcome = harness.read_file("a.tsv", content, &position);
        assert_eq!(outcome.positions[0].rules, position.rules);
        outcome.rows.into_iter().map(|row| format!("{} {}", row.id, row.location)).collect::<Vec<_>>()
    };
    let expected = ["0 a.tsv line 2", "1 a.tsv line 3", "2 a.tsv line 5"];
    assert_eq!(list_rows(json!({"rows": 0})), expected);
    let boundary = json!({"offset": 26, "lines": 2});
    assert_eq!(list_rows(json!({"rows": 1, "boundary": boundary, "separator": 9, "sampled": 4})), expected[1..]);
    let default_position = serde_json::to_value(Position::default()).unwrap();
    assert_eq!(list_rows(default_position), ["0 a.tsv line 3", "1 a.tsv line 4", "2 a.tsv line 5"]);
}

#[test]
fn data_row_below_narrower_header_is_not_selected_as_header() {
    let environment = create_unmapped_environment("hasHeader = true");
    for content in [
        "Tags\nred;blue\ngreen;pink\nred;pink\n",
        "Price\n1,5\n2,6\n",
        "Address\n12 Main St,Oslo\n4 Elm Rd,Rome\n",
        "Name,City\nAnn,Oslo,new\nBob,Rome,new\n",
    ] {
        preview_file(&environment, "a.csv", content)
            .assert_exit_code(1)
            .assert_output_contains("line 1 has fewer values")
            .assert_output_contains("`columnSeparator`");
    }
    assert_rows(&environment, "a.csv", "Customers\nName,City\nAnn,Oslo\n", &json!([{"Name": "Ann", "City": "Oslo"}]));
    let expected = json!([{"Price": "1,5"}, {"Price": "2,6"}]);
    assert_rows(&create_unmapped_environment("columnSeparator = \";\""), "a.csv", "Price\n1,5\n2,6\n", &expected);
}
