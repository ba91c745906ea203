//! Workbook formats: xlsx, xlsm, xlsb, xls and ods.

use serde_json::{Value, json};

use super::write::{self, Cell, build_text_table};
use super::{assert_file_rejected, assert_parsed_rows, extract_event_data, run_preview};
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::{rows, wait_until};

fn read_libreoffice_fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/it/formats/libreoffice/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

const EXPECTED_VALUES: &[(&str, &str)] = &[
    ("text", "Çağla & <Søren>"),
    ("two lines", "one\ntwo"),
    ("inner spaces", "a   b"),
    ("text with zeros", "007"),
    ("long text id", "12345678901234567890"),
    ("zip code", "00501"),
    ("zero code", "000"),
    ("long id", "123456789012345"),
    ("large", "100000000000000000000"),
    ("small", "0.00000015"),
    ("sum", "0.3"),
    ("third", "0.333333333333333"),
    ("grouped", "1234567.891"),
    ("money", "-12.5"),
    ("cents", "0.05"),
    ("percent", "0.075"),
    ("date", "2026-05-01"),
    ("timestamp", "2026-05-01T10:30:15"),
    ("midnight", "2026-05-01T00:00:00"),
    ("hidden time", "2026-05-01T08:00:00"),
    ("fraction", "2026-05-01T10:30:15.25"),
    ("time", "09:05:00"),
    ("duration", "36:00:00"),
    ("truth", "true"),
    ("joined", "ab"),
    ("empty formula", ""),
    ("empty", ""),
    ("commented", "42"),
];

#[test]
fn all_workbook_formats_yield_stored_values_and_dead_letter_error_cells() {
    for name in ["values.xlsx", "values.xlsm", "values.ods", "values.xls", "values-1904.xlsx", "values-1904.xls"] {
        let output = run_preview("", name, read_libreoffice_fixture(name))
            .assert_exit_code(3)
            .assert_output_contains(
                "sheet Values row 32 would be dead-lettered: the column \"value\" cannot be read: \
                   the cell contains the error #N/A",
            )
            .assert_output_contains("row 33 would be dead-lettered");
        let expected: Value =
            EXPECTED_VALUES.iter().map(|(user, value)| json!({"user": user, "value": value})).collect();
        assert_eq!(extract_event_data(&output), expected, "{name}");
    }
}

#[test]
fn error_cell_in_excluded_column_is_ignored() {
    let output =
        run_preview("event-mapper.params.exclude = [value]", "a.xlsx", read_libreoffice_fixture("values.xlsx"));
    assert_eq!(output.assert_exit_code(0).parse_json_lines().len(), EXPECTED_VALUES.len() + 2);
}

#[test]
fn workbook_format_is_detected_from_content() {
    let table = build_text_table(&[&["user"], &["u"]]);
    assert_parsed_rows("", "a.xls", write::encode_xlsx(&[("Rows", &table)]), &json!([{"user": "u"}]));
    assert_parsed_rows("", "A.XLSX", write::encode_xls(&table), &json!([{"user": "u"}]));
    assert_file_rejected("", "a.xls", "<html><table>", &["not a workbook", "format = csv"]);
}

#[test]
fn offset_table_is_detected_and_total_row_is_not_sent() {
    let table =
        build_text_table(&[&["Report"], &[], &["", "USER ", "n"], &["", "u", "1"], &["", " "], &["", "Total", "1"]]);
    let content = write::encode_xlsx(&[("Rows", &table)]);
    let output = run_preview("", "a.xlsx", &content)
        .assert_exit_code(3)
        .assert_output_contains("row 6 would be dead-lettered: the row looks like a total");
    assert_eq!(extract_event_data(&output), json!([{"USER": "u", "n": "1"}]));
    assert_parsed_rows("skipFooter = 1\nskipLines = 2", "a.xlsx", &content, &extract_event_data(&output));
}

#[test]
fn sheet_with_mapped_columns_is_never_silently_skipped() {
    let (may_table, june_table) =
        (build_text_table(&[&["user", "n"], &["a", "1"]]), build_text_table(&[&["June"], &["n", "user"], &["2", "b"]]));
    let content = write::encode_xlsx(&[
        ("Notes", &build_text_table(&[&["Read me"]])),
        ("May", &may_table),
        ("Empty", &[]),
        ("June", &june_table),
    ]);
    let (may_row, june_row) = (json!({"user": "a", "n": "1"}), json!({"user": "b", "n": "2"}));
    assert_file_rejected("", "a.xlsx", &content, &["several sheets", "\"May\", \"June\"", "`sheet`"]);
    assert_parsed_rows("sheet = all", "a.xlsx", &content, &json!([may_row, june_row]));
    assert_parsed_rows("sheet = [May, 3]", "a.xlsx", &content, &json!([may_row, june_row]));
    assert_parsed_rows("sheet = june", "a.xlsx", &content, &json!([june_row]));
    assert_parsed_rows("sheet = 1", "a.xlsx", &content, &json!([may_row]));
    assert_file_rejected("sheet = July", "a.xlsx", &content, &["no sheet \"July\"", "\"Notes\", \"May\""]);
    assert_file_rejected("sheet = Notes", "a.xlsx", &content, &["sheet \"Notes\"", "no column \"user\""]);
    let duplicate_header_workbook =
        write::encode_xlsx(&[("May", &may_table), ("June", &build_text_table(&[&["user", "user"], &["b", "c"]]))]);
    assert_file_rejected("", "a.xlsx", duplicate_header_workbook, &["sheet \"June\"", "ambiguous"]);
}

#[test]
fn number_format_affects_only_dates_times_and_zero_padding() {
    let cases = [
        (1.25, "h:mm", "30:00:00"),
        (-0.25, "[h]:mm", "-06:00:00"),
        (46_143.25, "h:mm", "2026-05-01T06:00:00"),
        (46_143.999_999_999, "m/d/yy h:mm", "2026-05-02T00:00:00"),
        (46_143.0, "[$-F800]dddd\\, mmmm dd", "2026-05-01"),
        (5_011_234.0, "00000-0000", "005011234"),
        (5.0, "0.00 \"kms\"", "5"),
        (12.0, "_-* #,##0.00_-;[Red]-000", "12"),
    ];
    let mut workbook = rust_xlsxwriter::Workbook::new();
    let sheet = workbook.add_worksheet().write(0, 0, "user").unwrap();
    for (row, (number, code, _)) in (1..).zip(cases) {
        sheet.write_with_format(row, 0, number, &rust_xlsxwriter::Format::new().set_num_format(code)).unwrap();
    }
    let expected = cases.iter().map(|(.., text)| json!({"user": text})).collect();
    assert_parsed_rows("", "a.xlsx", workbook.save_to_buffer().unwrap(), &expected);
}

#[test]
fn formula_without_cached_result_dead_letters_row() {
    let mut workbook = rust_xlsxwriter::Workbook::new();
    let sheet = workbook.add_worksheet().set_formula_result_default("");
    sheet.write_row(0, 0, ["user", "sum"]).unwrap().write_column(1, 0, ["a", "b"]).unwrap();
    sheet.write_formula(1, 1, "=1+1").unwrap();
    let remove_cell_type = |xml: &mut Vec<u8>| *xml = String::from_utf8_lossy(xml).replace(" t=\"str\"", "").into();
    let output =
        run_preview("", "a.xlsx", write::edit_first_sheet(&workbook.save_to_buffer().unwrap(), remove_cell_type))
            .assert_exit_code(3)
            .assert_output_contains("saved without a result");
    assert_eq!(extract_event_data(&output), json!([{"user": "b", "sum": ""}]));
}

#[test]
fn encrypted_or_corrupt_workbook_is_rejected_with_cause() {
    for extension in ["xlsx", "xls", "ods"] {
        let name = format!("a.{extension}");
        assert_file_rejected(
            "",
            &name,
            read_libreoffice_fixture(&format!("locked.{extension}")),
            &["encrypted with a password"],
        );
        let full_content = read_libreoffice_fixture(&format!("values.{extension}"));
        assert_file_rejected("", &name, &full_content[..full_content.len() / 2], &["corrupt or truncated"]);
    }
}

#[test]
fn one_listener_reads_every_format_and_archives_empty_files() {
    let api = MockApi::new();
    let environment = TestEnvironment::new(&rows::build_rows_listener(&api.build_target_block("")));
    let build_table = |id: &str| build_text_table(&[&["id", "user"], &[id, "u"]]);
    let files = [
        ("a.csv", "id,user\n0,u\n".into()),
        ("a.jsonl.gz", write::compress_gzip(r#"{"id": 1, "user": "u"}"#)),
        ("a.xlsx", write::encode_xlsx(&[("Notes", &build_text_table(&[&["Read me"]])), ("Rows", &build_table("2"))])),
        ("a.xlsb", write::encode_xlsb(&build_table("3"))),
        ("a.xls", write::encode_xls(&build_table("4"))),
        ("a.ods", write::encode_ods(&build_table("5"))),
        ("empty.csv", Vec::new()),
        ("empty.csv.gz", write::compress_gzip("")),
        ("empty.json", "[]".into()),
        ("empty.jsonl", "\n".into()),
        ("empty.xlsx", write::encode_xlsx(&[("Rows", &[])])),
        ("header.csv", "id,user".into()),
        ("header.xlsx", write::encode_xlsx(&[("Rows", &build_table("")[..1])])),
    ];
    files.iter().for_each(|(name, content)| _ = environment.write_file(&format!("in/{name}"), content));
    environment.run_once().assert_exit_code(0);
    rows::assert_ids_delivered_once(&api, 0..6);
    files.iter().for_each(|(name, _)| assert!(environment.resolve_path(&format!("archive/{name}")).exists(), "{name}"));
    assert!(environment.read_log().contains("a.xlsx: skipped, mapped columns are missing: sheet \"Notes\""));
}

#[test]
fn shutdown_in_second_sheet_neither_loses_nor_duplicates_rows() {
    let build_sheet = |ids: std::ops::Range<u32>| {
        let rows = ids.map(|id| vec![Cell::Number(id.into()), Cell::Text("u".into())]);
        [build_text_table(&[&["id", "user"]]), rows.collect()].concat()
    };
    let api = MockApi::with_handler(|request| {
        if rows::parse_event_ids(request).contains(&2700) {
            MockResponse::from_status(503)
        } else {
            MockResponse::new_ok()
        }
    });
    let environment = TestEnvironment::new(&rows::build_rows_listener(&format!(
        "sheet = all\n{}",
        api.build_target_block("batch { size = 100 }")
    )));
    environment
        .write_file("in/a.xlsx", write::encode_xlsx(&[("A", &build_sheet(0..1500)), ("B", &build_sheet(1500..4000))]));
    let agent = environment.start_agent();
    wait_until("a batch of the second sheet gets a 503", || {
        api.get_requests().iter().any(|request| request.status == 503)
    });
    agent.stop_process();
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    assert!(environment.read_log().contains("resumed from row 2,500"));
    rows::assert_ids_delivered_once(&api, 0..4000);
}
