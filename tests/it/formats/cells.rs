//! Merged cells, long integers and locale formats in each kind of workbook.

use rust_xlsxwriter::{Format, Workbook};
use serde_json::{Value, json};

use super::write::{self, Cell, build_text_table};
use super::{assert_parsed_rows, extract_event_data, run_preview};

#[test]
fn merged_cell_value_fills_every_spanned_row_and_column() {
    let table = build_text_table(&[
        &["Orders"],
        &["user", "a", "b"],
        &["r1", "x", "1"],
        &["r2", "", "2"],
        &["r3", "y"],
        &["r4", "", "4"],
    ]);
    // First row, last row, first column, last column. The last range also covers an otherwise empty row.
    let ranges: [[u16; 4]; 4] = [[0, 0, 0, 2], [2, 3, 1, 1], [4, 4, 1, 2], [5, 6, 0, 0]];

    let mut workbook = Workbook::new();
    let sheet = workbook.add_worksheet();
    for [top, bottom, left, right] in ranges {
        sheet.merge_range(top.into(), left, bottom.into(), right, "", &Format::new()).unwrap();
    }
    for (row, cells) in (0..).zip(&table) {
        sheet.write_row(row, 0, cells.iter().map(Cell::to_text)).unwrap();
    }
    let mut ods_rows = write::encode_ods_rows(&table);
    for [top, bottom, left, right] in ranges {
        let text = table[usize::from(top)][usize::from(left)].to_text();
        let (height, width) = (bottom - top + 1, right - left + 1);
        let spans = format!("table:number-rows-spanned='{height}' table:number-columns-spanned='{width}'");
        ods_rows = ods_rows.replace(&format!("><text:p>{text}<"), &format!("{spans}><text:p>{text}<"));
    }
    let expected = json!([
        {"user": "r1", "a": "x", "b": "1"},
        {"user": "r2", "a": "x", "b": "2"},
        {"user": "r3", "a": "y", "b": "y"},
        {"user": "r4", "a": "", "b": "4"},
    ]);
    assert_parsed_rows("", "a.xlsx", workbook.save_to_buffer().unwrap(), &expected);
    assert_parsed_rows("", "a.ods", write::create_zip(&write::build_ods_parts(&ods_rows)), &expected);
    assert_parsed_rows("", "a.xls", write::create_merged_xls(&table, &ranges), &expected);
    assert_parsed_rows("", "a.xlsb", write::create_merged_xlsb(&table, &ranges), &expected);
}

fn create_number_table(numbers: &[f64]) -> Vec<Vec<Cell>> {
    [build_text_table(&[&["user"]]), numbers.iter().map(|&number| vec![Cell::Number(number)]).collect()].concat()
}

#[test]
fn long_integer_preserves_all_stored_digits() {
    let ids = ["1234567890123457", "912345678901234567", "-912345678901234568", "900000000000000001"];
    let table = create_number_table(&[70.0, 71.0, 72.0, 73.0]);
    let insert_ids = |xml: String, [prefix, suffix]: [&str; 2]| {
        (70..).zip(ids).fold(xml, |xml, (number, id)| {
            xml.replace(&format!("{prefix}{number}{suffix}"), &format!("{prefix}{id}{suffix}"))
        })
    };
    let expected: Value = ids.iter().map(|id| json!({"user": id})).collect();
    let edit_sheet = |xml: &mut Vec<u8>| *xml = insert_ids(String::from_utf8_lossy(xml).into(), ["<v>", "</v>"]).into();
    assert_parsed_rows(
        "",
        "a.xlsx",
        write::edit_first_sheet(&write::encode_xlsx(&[("Rows", &table)]), edit_sheet),
        &expected,
    );
    assert_parsed_rows(
        "",
        "a.ods",
        write::create_zip(&write::build_ods_parts(&insert_ids(write::encode_ods_rows(&table), ["'", "'"]))),
        &expected,
    );
}

#[test]
fn id_rounded_in_storage_is_dead_lettered() {
    let table = create_number_table(&[1_234_567_890_123_457.0, 9.123_456_789_012_34e17, 2.5e18]);
    for (name, content) in [("a.xls", write::encode_xls(&table)), ("a.xlsb", write::encode_xlsb(&table))] {
        let output = run_preview("", name, content)
            .assert_exit_code(3)
            .assert_output_contains("row 3 would be")
            .assert_output_contains("lost its last digits");
        assert_eq!(extract_event_data(&output), json!([{"user": "1234567890123457"}, {"user": "2500000000000000000"}]));
    }
}

#[test]
fn locale_formats_identify_dates_and_times() {
    let (build_built_in_format, build_custom_format) =
        (|id| Format::new().set_num_format_index(id), |code| Format::new().set_num_format(code));
    let cases = [
        (46_143.0, build_built_in_format(81), "2026-05-01"),
        (46_143.0, build_built_in_format(71), "2026-05-01"),
        (46_143.0, build_built_in_format(77), "2026-05-01T00:00:00"),
        (0.375, build_built_in_format(75), "09:00:00"),
        (1.5, build_built_in_format(79), "36:00:00"),
        (46_143.0, build_built_in_format(31), "2026-05-01"),
        (46_143.0, build_built_in_format(59), "46143"),
        (46_143.0, build_custom_format("ว/ด/ปปปป"), "2026-05-01"),
        (46_143.0, build_custom_format("ДД.ММ.ГГГГ"), "2026-05-01"),
        (46_143.0, build_custom_format("[$-107041E]d mmmm yyyy;@"), "2026-05-01"),
        (46_143.0, build_custom_format("#,##0.00 บาท"), "46143"),
        (46_143.0, build_custom_format("0.00 USD"), "46143"),
    ];
    let mut workbook = Workbook::new();
    let sheet = workbook.add_worksheet().write_row(0, 0, ["user", "value"]).unwrap();
    for (row, (number, format, _)) in (1..).zip(&cases) {
        sheet.write(row, 0, "u").unwrap().write_with_format(row, 1, *number, format).unwrap();
    }
    // The writer defines each unknown built-in format as General.
    let content = write::edit_part(&workbook.save_to_buffer().unwrap(), "xl/styles.xml", |xml| {
        let pattern = regex::bytes::Regex::new(r#"<numFmt numFmtId="\d\d" [^>]*>"#).unwrap();
        *xml = pattern.replace_all(xml, b"").into_owned();
    });
    assert_parsed_rows(
        "",
        "a.xlsx",
        content,
        &cases.iter().map(|(.., text)| json!({"user": "u", "value": text})).collect(),
    );
}
