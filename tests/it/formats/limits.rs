//! Files at and above the documented limits, read under memory and CPU time limits.

use std::process::Command;

use serde_json::json;

use super::write::{self, Cell, build_text_table, compress_gzip};
use super::{assert_parsed_rows, create_environment, extract_event_data};
use crate::support::api::MockApi;
use crate::support::environment::{CommandOutput, TestEnvironment};
use crate::support::rows;

const MIB: usize = 1 << 20;

fn run_with_resource_limits(environment: &TestEnvironment, args: &[&str]) -> CommandOutput {
    let base_command = environment.build_command(args);
    let mut command = Command::new("prlimit");
    command.args([&format!("--data={}", 200 * MIB), "--cpu=30"]).arg(base_command.get_program()).args(args);
    base_command.get_envs().for_each(|(variable_name, _)| _ = command.env_remove(variable_name));
    CommandOutput::from_command(command.current_dir(environment.get_root()))
}

/// Asserts that the file `name` is rejected with `expected_message`, and that the next file is delivered.
#[track_caller]
fn assert_exceeds_limit(name: &str, content: impl AsRef<[u8]>, expected_message: &str) {
    let api = MockApi::new();
    let environment = TestEnvironment::new(&rows::build_rows_listener(&api.build_target_block("")));
    environment.write_file(&format!("in/{name}"), content);
    environment.write_file("in/z.csv", rows::build_user_csv(0..1, 1));
    run_with_resource_limits(&environment, &["run", "--once"]).assert_exit_code(3);
    assert!(
        environment.read_log().contains(&format!("{name} is refused"))
            && environment.read_log().contains(expected_message),
        "{name}"
    );
    rows::assert_ids_delivered_once(&api, 0..1);
}

#[test]
fn record_size_is_limited_to_16_mib() {
    let value = "x".repeat(16 * MIB - 20);
    let output = super::run_preview("", "a.csv", format!("user,a\nu,\"{value}\"\n")).assert_exit_code(0);
    assert!(extract_event_data(&output)[0]["a"] == value);
    let value = "x".repeat(17 * MIB);
    assert_exceeds_limit("a.csv", format!("user\n{value}\n"), "line 2 is longer than the limit of 16 MiB");
    for name in ["a.json", "a.jsonl"] {
        assert_exceeds_limit(name, format!("{{\"user\": \"{value}\"}}"), "line 1 is longer than the limit of 16 MiB");
    }
    let wide_table = [vec![Cell::Text("user".into())], vec![Cell::Text("x".repeat(32_000)); 600]];
    assert_exceeds_limit(
        "a.xlsx",
        write::encode_xlsx(&[("Rows", &wide_table)]),
        "row 2 is longer than the limit of 16 MiB",
    );
}

#[test]
fn unclosed_quote_in_large_file_affects_one_row() {
    let environment = create_environment("");
    environment
        .write_file("a.csv", format!("user,a\nu,\"open\n{}", format!("v,{}\n", "x".repeat(1000)).repeat(20_000)));
    let output = run_with_resource_limits(&environment, &["preview", "--file", "a.csv", "-n", "3"])
        .assert_exit_code(3)
        .assert_output_contains("line 2 would be dead-lettered");
    assert_eq!(output.parse_json_lines().len(), 2);
}

#[test]
fn column_count_is_limited_to_16384() {
    let build_header =
        |width| (1..width).fold("user".to_owned(), |build_header, column| format!("{build_header},c{column}"));
    let last_column_mapping = "event-mapper.params { type = name, values { a = c16383 } }";
    assert_parsed_rows(
        last_column_mapping,
        "a.csv",
        format!("{}\nu{}x\n", build_header(16_384), ",".repeat(16_383)),
        &json!([{"a": "x"}]),
    );
    assert_exceeds_limit("a.csv", build_header(16_385), "limit of 16,384 columns");
    assert_exceeds_limit("quoted.csv", format!("user,a\n\"u\"{}\n", ",".repeat(4 * MIB)), "limit of 16,384 columns");
}

#[test]
fn json_is_limited_to_128_levels_and_4096_keys() {
    let build_nested_list = |depth| "[".repeat(depth) + &"]".repeat(depth);
    let build_object = |depth| format!("{{\"user\": \"u\", \"a\": {}}}", build_nested_list(depth));
    assert_parsed_rows("", "a.json", build_object(127), &json!([{"user": "u", "a": build_nested_list(127)}]));
    assert_exceeds_limit("a.json", build_object(128), "limit of 128 levels");
    assert_exceeds_limit("a.jsonl", build_object(1_000_000), "limit of 128 levels");
    let keys: String = (0..100_000).map(|key| format!(", \"k{key}\": 1")).collect();
    assert_exceeds_limit("a.json", format!("{{\"user\": \"u\"{keys}}}"), "limit of 4096 different keys");
}

#[test]
fn compression_ratio_is_limited_to_250() {
    let gzip_bomb =
        [compress_gzip("id,user\n"), compress_gzip(format!("1,u{}\n", " ".repeat(MIB))).repeat(1024)].concat();
    assert!(gzip_bomb.len() < 2 * MIB);
    assert_exceeds_limit("a.csv.gz", gzip_bomb, "inflates past the limit of 250 times");
    let sheet = vec![("xl/worksheets/sheet1.xml", vec![b' '; 70 * MIB])];
    assert_exceeds_limit("a.xlsx", write::create_zip(&sheet), "inflates past the limit of 250 times");
}

#[test]
fn sparse_sheet_is_streamed_or_rejected() {
    let mut workbook = rust_xlsxwriter::Workbook::new();
    let sheet = workbook.add_worksheet().write_row(0, 0, ["user", "a"]).unwrap();
    sheet.write(1_048_575, 0, "u").unwrap().write(1_048_575, 16_383, "stray").unwrap();
    let environment = create_environment("event-mapper.params { type = name, values { user = user } }");
    environment.write_file("a.xlsx", workbook.save_to_buffer().unwrap());
    assert_eq!(
        extract_event_data(
            &run_with_resource_limits(&environment, &["preview", "--file", "a.xlsx"]).assert_exit_code(0)
        ),
        json!([{"user": "u"}])
    );

    let mut sparse_table = build_text_table(&[&["user"]]);
    sparse_table.resize(65_535, Vec::new());
    sparse_table.push(vec![Cell::Boolean(true); 256]);
    assert_exceeds_limit("a.xls", write::encode_xls(&sparse_table), "cells would exceed the memory limit of 128 MiB");
    let repeated_rows = write::encode_ods_rows(&build_text_table(&[&["user"]]))
        .replace("<table:table-row", "<table:table-row table:number-rows-repeated='1000000'")
        .replace("<table:table-cell", "<table:table-cell table:number-columns-repeated='16000'");
    assert_exceeds_limit(
        "a.ods",
        write::create_zip(&write::build_ods_parts(&repeated_rows)),
        "cells would exceed the memory limit of 128 MiB",
    );
}

#[test]
fn xlsx_parts_with_excessive_memory_amplification_are_rejected() {
    let workbook = write::encode_xlsx(&[("Rows", &build_text_table(&[&["user"], &["u"]]))]);
    let insert_before = |workbook: &[u8], part, tag: &str, text: String| {
        write::edit_part(workbook, part, |xml| *xml = String::from_utf8_lossy(xml).replace(tag, &(text + tag)).into())
    };
    let empty_strings = insert_before(&workbook, "xl/sharedStrings.xml", "</sst>", "<si/>".repeat(6_000_000));
    assert_exceeds_limit("a.xlsx", empty_strings, "shared strings would exceed the memory limit of 128 MiB");
    let long_format = format!("<numFmts><numFmt numFmtId='164' formatCode='{}'/></numFmts>", "0".repeat(60_000));
    let styled_workbook = insert_before(&workbook, "xl/styles.xml", "<fonts", long_format);
    let styled_workbook =
        insert_before(&styled_workbook, "xl/styles.xml", "</cellXfs>", "<xf numFmtId='164'/>".repeat(10_000));
    assert_exceeds_limit("a.xlsx", styled_workbook, "styles and names would exceed the memory limit");
    let sheets = insert_before(&workbook, "xl/workbook.xml", "</sheets>", "<sheet name='a' r:id='rId1'/>".repeat(4096));
    assert_exceeds_limit("a.xlsx", sheets, "4097 sheets, and the limit is 4096");
}

#[test]
fn xls_ods_and_xlsb_with_excessive_memory_amplification_are_rejected() {
    let table = build_text_table(&[&["user"], &["u"]]);
    assert_exceeds_limit(
        "a.xls",
        write::create_shared_string_xls(16_000, 20_000),
        "cells would exceed the memory limit",
    );
    let output = super::run_preview("", "a.xls", write::create_shared_string_xls(16_000, 3)).assert_exit_code(0);
    assert_eq!(extract_event_data(&output)[2]["user"], "x".repeat(16_000));

    let empty_row = "<table:table-row><table:table-cell table:number-columns-repeated='16000'/><table:table-cell/></table:table-row>";
    let padded_rows = write::encode_ods_rows(&table) + &empty_row.repeat(1000);
    assert_exceeds_limit(
        "a.ods",
        write::create_zip(&write::build_ods_parts(&padded_rows)),
        "cells would exceed the memory limit",
    );

    let mut parts = write::build_xlsb_parts(&table);
    parts.push(("xl/sharedStrings.bin", b"\x9f\x01\xff\xff\xff\x7f".into()));
    assert_exceeds_limit("a.xlsb", write::create_zip(&parts), "sharedStrings.bin exceeds the limit of 16 MiB");
}
