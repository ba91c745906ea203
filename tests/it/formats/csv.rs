//! CSV and other delimited text.

use std::process::Command;

use rowcast::codecs::Record;
use rowcast::codecs::{CsvDialect, CsvParser, CsvSplitter};
use serde_json::{Value, json};

use super::write::{compress_gzip, encode_utf16};
use super::{assert_file_rejected, assert_parsed_rows, extract_event_data, run_preview};
use crate::support::api::MockApi;
use crate::support::environment::{CommandOutput, TestEnvironment};
use crate::support::rows;

const SAMPLE_CSV: &str = "user,city,zip\nayşe,İzmir,00501\nbob,New York,1.50\n";
const NAME_MAPPING: &str = "event-mapper.params { type = name, values { user = user, city = city, zip = zip } }";

fn build_expected_rows() -> Value {
    json!([{"user": "ayşe", "city": "İzmir", "zip": "00501"}, {"user": "bob", "city": "New York", "zip": "1.50"}])
}

#[test]
fn common_csv_dialects_produce_identical_events() {
    let text_with_bom = format!("\u{feff}{SAMPLE_CSV}");
    let texts = [
        text_with_bom.clone(),
        SAMPLE_CSV.replace('\n', "\r\n"),
        SAMPLE_CSV.replace('\n', "\r"),
        SAMPLE_CSV.replace('\n', "\r\r\n"),
        SAMPLE_CSV.replace(',', ";"),
        SAMPLE_CSV.replace(',', "\t"),
        SAMPLE_CSV.replace(',', "|"),
        SAMPLE_CSV.replace(',', ", "),
        SAMPLE_CSV.replace('\n', ",,\n"),
        SAMPLE_CSV.replace('\n', "\n\n,,\n  \n"),
        SAMPLE_CSV.trim_end().to_owned(),
        SAMPLE_CSV.replace("New York", " \"New York\" "),
        format!("sep=:\n{}", SAMPLE_CSV.replace(',', ":")),
        format!("Sign-ups; May, 2026\nMade by \"ERP\",,\n\n{SAMPLE_CSV}"),
        format!("\"An unclosed title\n{SAMPLE_CSV}"),
    ];
    for settings in ["", NAME_MAPPING] {
        texts.iter().for_each(|text| assert_parsed_rows(settings, "a.csv", text, &build_expected_rows()));
    }
    assert_parsed_rows(NAME_MAPPING, "a.csv", SAMPLE_CSV.replace("user,city", " USER , City"), &build_expected_rows());
    assert_parsed_rows("", "A.CSV", SAMPLE_CSV, &build_expected_rows());
    assert_parsed_rows(
        "",
        "a.txt",
        encode_utf16(&text_with_bom.replace(',', "\t"), u16::to_le_bytes),
        &build_expected_rows(),
    );
    assert_parsed_rows("", "a.csv", encode_utf16(&text_with_bom, u16::to_be_bytes), &build_expected_rows());
    assert_parsed_rows("", "a.tsv.GZ", compress_gzip(SAMPLE_CSV.replace(',', "\t")), &build_expected_rows());
    assert_parsed_rows(
        "",
        "joined.csv.gz",
        [compress_gzip(&SAMPLE_CSV[..20]), compress_gzip(&SAMPLE_CSV[20..])].concat(),
        &build_expected_rows(),
    );
    assert_parsed_rows("format = csv", "a.dat", SAMPLE_CSV, &build_expected_rows());
}

#[test]
fn explicit_settings_parse_nonstandard_files() {
    let body = SAMPLE_CSV.split_once('\n').unwrap().1;
    let columns = "columns = [user, city, zip]\nhasHeader =";
    for (settings, text) in [
        ("columnSeparator = \"^\"", SAMPLE_CSV.replace(',', "^")),
        ("columnSeparator = \"\\t\"", SAMPLE_CSV.replace(',', "\t")),
        ("lineSeparator = \"~~\"", SAMPLE_CSV.replace('\n', "~~")),
        ("lineSeparator = \"\\r\\n\"", SAMPLE_CSV.into()),
        ("skipLines = 2", format!("user,\"asked by\n\n{SAMPLE_CSV}")),
        ("skipFooter = 2", format!("{SAMPLE_CSV}2 rows\n\nMade today,by,an,export\n\n")),
        (&format!("{columns} false"), body.into()),
        (&format!("{columns} true"), format!("Kullanıcı,Şehir,Kod\n{body}")),
    ] {
        assert_parsed_rows(settings, "a.csv", text, &build_expected_rows());
    }
    assert_parsed_rows(
        "encoding = ISO-8859-9",
        "a.csv",
        encoding_rs::WINDOWS_1254.encode(SAMPLE_CSV).0,
        &build_expected_rows(),
    );
    assert_parsed_rows(
        "encoding = windows-1252",
        "marked.csv",
        format!("\u{feff}{SAMPLE_CSV}"),
        &build_expected_rows(),
    );
    assert_parsed_rows("trim = false", "a.csv", "user,a\nu, b \n", &json!([{"user": "u", "a": " b "}]));
    assert_file_rejected("lineSeparator = \"~~\"", "a.csv", SAMPLE_CSV, &["ordinary line ends", "lineSeparator"]);
}

#[test]
fn index_mapping_requires_explicit_header_and_unambiguous_separator() {
    let index_mapping = "event-mapper.sessionId { type = index, value = 0 }\nhasHeader =";
    let first_row = json!({"column0": "a", "column1": "1,5"});
    assert_parsed_rows(
        &format!("{index_mapping} false"),
        "a.csv",
        "a;1,5\nb;2\n",
        &json!([first_row, {"column0": "b", "column1": "2"}]),
    );
    assert_parsed_rows(&format!("{index_mapping} true"), "a.csv", "Title\nx;y\nb;2\n", &json!([{"x": "b", "y": "2"}]));
    assert_file_rejected(&format!("{index_mapping} false"), "a.csv", "1,5;2\n2,5;3\n", &["columnSeparator"]);
    run_preview("event-mapper.sessionId { type = index, value = 0 }", "a.csv", SAMPLE_CSV)
        .assert_exit_code(2)
        .assert_output_contains("hasHeader");
}

#[test]
fn quoted_and_missing_cells_are_parsed() {
    let text =
        "user,a,b\r\nu1,\"two\r\nlines\",\"say \"\"hi\"\"\"\r\nu2, \"x, y\", 5\" pipe\r\nu3\r\nu4,C:\\dir\\,,,\r\n";
    let expected = json!([
        {"user": "u1", "a": "two\nlines", "b": "say \"hi\""},
        {"user": "u2", "a": "x, y", "b": "5\" pipe"},
        {"user": "u3", "a": "", "b": ""},
        {"user": "u4", "a": "C:\\dir\\", "b": ""},
    ]);
    assert_parsed_rows("", "a.csv", text, &expected);
    assert_parsed_rows("parser = opencsv", "a.csv", "user,a\nu,\"a\\\"b\"\n", &json!([{"user": "u", "a": "a\"b"}]));
}

#[test]
fn opencsv_and_rfc4180_parsers_apply_different_quoting_rules() {
    let split_line = |parser, line: &str| {
        let (dialect, mut record) =
            (CsvDialect { parser, allows_quote_padding: false, ..CsvDialect::default() }, Record::default());
        assert!(CsvSplitter::new(line.as_bytes(), dialect).parse_record(&mut record).unwrap());
        if record.parse_error.is_some() { "fault".into() } else { record.iter_cells().collect::<Vec<_>>().join("|") }
    };
    for (line, opencsv, rfc4180) in [
        (r#""a""b",c"#, r#"a"b|c"#, r#"a"b|c"#),
        (r#"a""b,c"#, r#"a"b|c"#, r#"a"b|c"#),
        (r#""a\"b",c"#, r#"a"b|c"#, "fault"),
        (r"C:\dir\f,x", "C:dirf|x", r"C:\dir\f|x"),
        (r"a\\b,x", r"a\b|x", r"a\\b|x"),
        (r"a\,b,x", "a,b|x", r"a\|b|x"),
        (r#""C:\dir\",x"#, "fault", r"C:\dir\|x"),
        ("a, b ,c", "a| b |c", "a| b |c"),
        (r#"a, "b,c",d"#, "a|b,c|d", r#"a| "b|c"|d"#),
        (r#"a,"b" ,c"#, r#"a|b" |c"#, "fault"),
        (r#"x,5" pipe,y"#, "fault", r#"x|5" pipe|y"#),
        (r#"ab"cd"ef,x"#, r#"abcd"ef|x"#, r#"ab"cd"ef|x"#),
    ] {
        assert_eq!(
            [split_line(CsvParser::OpenCsv, line), split_line(CsvParser::Rfc4180, line)],
            [opencsv, rfc4180],
            "{line}"
        );
    }
}

#[test]
fn malformed_row_is_dead_lettered_with_line_number_and_valid_rows_are_delivered() {
    let api = MockApi::new();
    let environment = TestEnvironment::new(&rows::build_rows_listener(&api.build_target_block("")));
    environment.write_file("in/cut.csv", "id,user,note\n0,u,\"a\nb\"\n1,u");
    environment.write_file("in/joined.csv", "id,user\n1,u\n\u{feff}id,user\n2,u\n");
    environment.write_file("in/quote.csv", "id,user\n9,\"u\n3,u\n4,\"u\"\n9,\"u\"x\n5,u\n");
    environment.write_file("in/total.csv", "id,user\n6,u\nTotal,1\n");
    environment.write_file("in/wide.csv", "id,user\n9,Doe, Jo\n7,u\n");
    environment.run_once().assert_exit_code(3);
    rows::assert_ids_delivered_once(&api, 0..8);
    assert_eq!(environment.list_dead_letters().len(), 6);
    let list_output = environment.run_command(&["dead-letters", "list"]);
    list_output
        .assert_output_contains("cut.csv line 4: the row has 2 values for 3 columns and no line end")
        .assert_output_contains("joined.csv line 3: the row repeats the header")
        .assert_output_contains("quote.csv line 2: a quote opens a cell and is never closed")
        .assert_output_contains("quote.csv line 5: a quoted cell continues after its closing quote")
        .assert_output_contains("total.csv line 3: the row looks like a total")
        .assert_output_contains("wide.csv line 2: the row has 3 values for 2 columns");
}

#[test]
fn trailer_line_is_dead_lettered_and_short_last_row_is_sent() {
    for line in ["(2 rows)", "2 rows selected.", "(1 record affected)", "-----,,", "```"] {
        let output = run_preview("", "a.csv", format!("{SAMPLE_CSV}\n{line}\n"))
            .assert_exit_code(3)
            .assert_output_contains("line 5")
            .assert_output_contains("`skipFooter = 1`");
        assert_eq!(extract_event_data(&output), build_expected_rows());
    }
    for user in ["7", "rows", "7 Rowan Road", "Total Energies"] {
        assert_parsed_rows("", "a.csv", format!("user,a\n{user}\n"), &json!([{"user": user, "a": ""}]));
    }
}

#[test]
fn missing_or_duplicate_mapped_column_rejects_file() {
    assert_file_rejected(NAME_MAPPING, "a.csv", "user,town,zip\nu,x,1\n", &["no column \"city\"", "user, town, zip"]);
    assert_file_rejected("", "a.csv", "user,a,User\nu,x,v\n", &["\"user\" is ambiguous"]);
}

#[test]
fn invalid_encoding_is_never_sent() {
    assert_file_rejected("", "a.csv", b"user\nbob\nRen\xe9\n", &["line 3 is not valid UTF-8", "`encoding`"]);
    assert_file_rejected("", "a.csv", encode_utf16("user\nbob\n", u16::to_le_bytes), &["encoding = UTF-16LE"]);
    assert_file_rejected("encoding = Shift_JIS", "a.csv", b"user\n\x81 \n", &["line 2 is not valid Shift_JIS"]);

    let long_content = format!("user,a\n{}", format!("u,{}\n", "x".repeat(100_000)).repeat(20));
    let output = run_preview("", "a.csv", [long_content.as_bytes(), b"Ren\xe9,1\nlast,2\n"].concat());
    assert_eq!(
        extract_event_data(
            &output
                .assert_exit_code(3)
                .assert_output_contains("line 22 would be dead-lettered: the row is not valid UTF-8")
        )[20]["user"],
        "last"
    );
}

#[test]
fn corrupt_gzip_file_is_rejected_before_any_row() {
    let mut content = compress_gzip(rows::build_user_csv(0..200_000, 10));
    assert_file_rejected("", "a.csv.gz", &content[..content.len() - 100], &["corrupt or truncated"]);
    let checksum_offset = content.len() - 8;
    content[checksum_offset] ^= 1;
    assert_file_rejected("", "a.csv.gz", content, &["corrupt or truncated"]);
}

/// The SQLite shell is the reference parser. The file is in Debian's `ieee-data` package.
#[test]
fn ieee_registry_fields_match_sqlite_import() {
    const REGISTRY_PATH: &str = "/usr/share/ieee-data/oui.csv";
    let import = format!(".import --csv {REGISTRY_PATH} oui");
    let sqlite_output =
        CommandOutput::from_command(Command::new("sqlite3").args(["-json", ":memory:", &import, "SELECT * FROM oui"]))
            .assert_exit_code(0);
    let expected: Vec<Value> = serde_json::from_str(&sqlite_output.stdout).unwrap();
    let settings = "trim = false\nevent-mapper.sessionId.value = Assignment";
    let actual = extract_event_data(
        &run_preview(settings, "oui.csv", std::fs::read(REGISTRY_PATH).unwrap()).assert_exit_code(0),
    );
    assert_eq!(actual.as_array().unwrap().len(), expected.len());
    expected.iter().enumerate().for_each(|(row, expected)| assert_eq!(&actual[row], expected));
    let text = actual.to_string();
    assert!(expected.len() > 30_000 && text.contains("\\n") && !text.is_ascii());
}

#[test]
fn title_containing_mapped_name_is_not_selected_as_header() {
    assert_parsed_rows("", "a.csv", format!("User,admin\n{SAMPLE_CSV}"), &build_expected_rows());
}

#[test]
fn header_detected_only_by_width_must_be_unambiguous() {
    let index_mapping = "event-mapper.sessionId { type = index, value = 0 }\nhasHeader = true";
    let (short_header, with_title) = ("user,city\nu1,Oslo,1\nu2,Rome,2\n", "Report,May\nuser,a,b\nu1,1,\nu2,2,\n");
    for text in [short_header, with_title] {
        assert_file_rejected(
            index_mapping,
            "a.csv",
            text,
            &["line 1", "line 2", "may be the header", "`skipLines = 1`"],
        );
    }
    let rows = json!([{"user": "u1", "a": "1", "b": ""}, {"user": "u2", "a": "2", "b": ""}]);
    assert_parsed_rows(&format!("{index_mapping}\nskipLines = 1"), "a.csv", with_title, &rows);
    assert_parsed_rows(index_mapping, "a.csv", format!("Report,May\n{SAMPLE_CSV}"), &build_expected_rows());
}

#[test]
fn dashed_line_below_header_is_not_sent() {
    for text in ["user,a\n----,-\n-,-\n1,2\n", " user | a\n------+---\n -    | -\n 1    | 2\n"] {
        let output = run_preview("", "a.txt", text)
            .assert_exit_code(3)
            .assert_output_contains("line 2 would be dead-lettered: the row is a line of dashes");
        assert_eq!(extract_event_data(&output), json!([{"user": "-", "a": "-"}, {"user": "1", "a": "2"}]));
    }
}

#[test]
fn header_above_wider_text_rows_is_not_skipped_as_title() {
    let output = super::preview_all_columns("a.csv", "Name,City\nAnn,Oslo,x\nBob,Rome,y\n");
    assert_eq!(output.assert_exit_code(1).assert_output_contains("either may be the header").stdout, "");
}
