//! Zip archives of files.

use serde_json::json;

use super::reader_harness::ReaderHarness;
use super::write::{self, build_text_table, compress_gzip};
use super::{assert_file_rejected, assert_parsed_rows};
use crate::support::api::MockApi;
use crate::support::rows;
use crate::support::tmpfs::Tmpfs;

fn build_archive(members: &[(&'static str, &[u8])]) -> Vec<u8> {
    write::create_zip(&members.iter().map(|(name, content)| (*name, content.to_vec())).collect())
}

#[test]
fn members_of_known_formats_are_read_in_name_order() {
    let archive = build_archive(&[
        ("d/e.xlsx", &write::encode_xlsx(&[("Rows", &build_text_table(&[&["user"], &["4"]]))])),
        ("b.json.gz", &compress_gzip(r#"[{"user": "2"}]"#)),
        ("__MACOSX/._a.csv", b"\0\x05"),
        ("manual.pdf", b"%PDF"),
        ("c.XML", b"<r user='3'/>"),
        ("a.csv", b"user\n1\n"),
    ]);
    assert_parsed_rows("", "a.ZIP", archive, &json!([{"user": "1"}, {"user": "2"}, {"user": "3"}, {"user": "4"}]));
    assert_parsed_rows("format = csv", "a.zip", build_archive(&[("a.dat", b"user\n1\n")]), &json!([{"user": "1"}]));
}

#[test]
fn unreadable_member_rejects_archive_before_any_row() {
    let with_member = |name, content| build_archive(&[("a.csv", b"user\n1\n"), (name, content)]);
    assert_file_rejected("", "a.zip", with_member("b.csv", b"id\n2\n"), &["b.csv", "no column \"user\""]);
    assert_file_rejected("", "a.zip", with_member("b.zip", b""), &["b.zip", "archive inside the archive"]);
    assert_file_rejected("", "a.zip", &with_member("b.csv", b"user\n2\n")[..60], &["zip archive cannot be read"]);
    assert_file_rejected("", "a.zip", build_archive(&[("a.pdf", b"%PDF")]), &["unknown format", "a.pdf"]);
    let gzip_bomb = compress_gzip(vec![b'\n'; 1 << 20]).repeat(65);
    assert_file_rejected("", "a.zip", build_archive(&[("a.csv.gz", &gzip_bomb)]), &["inflates past the limit"]);
}

#[test]
fn reading_resumes_at_any_position_with_distinct_row_ids() {
    let (first_csv, second_csv) = (rows::build_user_csv(0..1500, 7), rows::build_user_csv(1500..2700, 7));
    let archive = build_archive(&[("a.csv", first_csv.as_bytes()), ("b.csv", b""), ("c.csv", second_csv.as_bytes())]);
    let harness = ReaderHarness::new("");
    let full_outcome = harness.read_file("a.zip", &archive, &Default::default());
    let ids: std::collections::HashSet<u128> = full_outcome.rows.iter().map(|row| row.id).collect();
    assert_eq!((ids.len(), full_outcome.rows[1500].location.as_str()), (2700, "a.zip/c.csv line 2"));
    full_outcome
        .positions
        .iter()
        .for_each(|position| harness.assert_resumes("a.zip", &archive, &full_outcome, position, 0));
}

#[test]
fn archive_is_delivered_and_moved_as_one_file() {
    let api = MockApi::new();
    let environment =
        crate::support::environment::TestEnvironment::new(&rows::build_rows_listener(&api.build_target_block("")));
    let (first_csv, second_csv) = (rows::build_user_csv(0..3, 2), rows::build_user_csv(3..5, 2));
    environment
        .write_file("in/day.zip", build_archive(&[("a.csv", first_csv.as_bytes()), ("b.csv", second_csv.as_bytes())]));
    environment.run_once().assert_exit_code(0).assert_output_contains("day.zip: 5 rows sent");
    rows::assert_ids_delivered_once(&api, 0..5);
    assert!(!environment.resolve_path("in/day.zip").exists());
}

#[test]
fn duplicate_member_names_reject_archive() {
    // The writer rejects a repeated name, so the second member is renamed afterwards.
    let mut archive = build_archive(&[("a.csv", b"user\n1\n"), ("b.csv", b"user\n2\n")]);
    while let Some(offset) = archive.windows(5).position(|bytes| bytes == b"b.csv") {
        archive[offset] = b'a';
    }
    assert_file_rejected("", "a.zip", archive, &["members with the same name"]);
}

#[test]
fn extraction_requires_space_for_one_member_and_the_state_margin() {
    let disk = Tmpfs::mount_file_system(8);
    let mut harness = ReaderHarness::new("");
    harness.temp_directory = disk.root.clone();
    let build_csv = |megabytes: usize| format!("user,padding\n1,{}\n", "x".repeat(megabytes << 20));

    let archive = build_archive(&[("a.csv", build_csv(7).as_bytes())]);
    let error = harness.read_file("a.zip", &archive, &Default::default()).error.expect("2 MiB must remain free");
    assert!(error.is_transient && error.message.contains("is too full"), "{error}");

    let csv = build_csv(3);
    let archive = build_archive(&["a.csv", "b.csv", "c.csv"].map(|name| (name, csv.as_bytes())));
    let outcome = harness.read_file("a.zip", &archive, &Default::default());
    assert_eq!((outcome.error, outcome.rows.len()), (None, 3));
}
