//! Export of a Unomi segment to a file.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::files::fixtures::{DirectoryFixture, DirectoryKind, test_each_directory_kind};
use crate::support::api::{MockResponse, RecordedRequest};
use crate::support::environment::TestEnvironment;
use crate::support::unomi::Unomi;
use crate::support::{WAIT_TIMEOUT, wait_until};

const DESTINATION: &str = "file:out?fileName=all.csv";
const OUTPUT_PATH: &str = "out/all.csv";

fn build_config(unomi: &Unomi, segment: &str, destination: &str, extra_settings: &str) -> String {
    let target = format!("target {{ type = file, destination = {destination:?}, hasHeader = false }}");
    format!(
        "name = export\nunomi {{\n{}}}\nsegment = {segment}\n{target}\n{extra_settings}",
        unomi.build_connection_settings()
    )
}

/// Creates `profile_count` profiles with the ages 0, 1, 2 and so on, and an export of them. Also returns their ids.
fn create_numbered_export(unomi: &Unomi, profile_count: usize, extra_settings: &str) -> (TestEnvironment, Vec<String>) {
    let segment = unomi.create_segment();
    let ids = (0..profile_count)
        .map(|number| unomi.create_profile(json!({ "email": format!("u{number}@"), "age": number })))
        .collect();
    unomi.refresh_index();
    (
        TestEnvironment::new(&build_config(
            unomi,
            &segment,
            DESTINATION,
            &format!("mapping = [age]\n{extra_settings}"),
        )),
        ids,
    )
}

/// Returns the numbers in the output file, sorted and including duplicates.
fn read_exported_numbers(environment: &TestEnvironment) -> Vec<usize> {
    let mut numbers: Vec<usize> =
        environment.read_file(OUTPUT_PATH).lines().map(|line| line.parse().unwrap()).collect();
    numbers.sort();
    numbers
}

fn is_scroll_continuation(request: &RecordedRequest) -> bool {
    request.get_body_text().contains("scrollIdentifier")
}

test_each_directory_kind!(segment_export_replaces_file_with_valid_csv);

fn segment_export_replaces_file_with_valid_csv(fixture: &DirectoryFixture) {
    let unomi = Unomi::from_env();
    let segment = unomi.create_segment();
    unomi.create_profile(
        json!({ "email": "ann@", "firstName": "Ann \"A\", B\nÇ", "rcList": ["a,1", "b\"2"], "rcAny": 0.1 }),
    );
    unomi.create_profile(json!({ "email": "bob@", "rcList": [], "rcAny": { "k": true } }));
    unomi.create_profile(json!({ "firstName": "Not in the segment" }));
    unomi.refresh_index();
    let file = fixture.write_file("all.csv", "old\n");
    let extra_settings = "mapping { 1 = firstName, 0 = email, 2 = rcList, 3 = rcAny }\nmultiValueDelimiter = \"[]\"";
    TestEnvironment::new(&build_config(&unomi, &segment, &fixture.build_uri("fileName=all.csv"), extra_settings))
        .run_once()
        .assert_exit_code(0);

    let text = fs::read_to_string(file).unwrap().replace(&unomi.domain, "");
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(text.as_bytes());
    let rows: BTreeSet<[String; 4]> = reader.deserialize().map(Result::unwrap).collect();
    let expected = [["ann@", "Ann \"A\", B\nÇ", "[a,1|b\"2]", "0.1"], ["bob@", "", "[]", "{\"k\":true}"]];
    assert_eq!(Vec::from_iter(rows), expected);
}

#[test]
fn each_period_exports_current_segment_even_when_empty() {
    let unomi = Unomi::from_env();
    let (environment, ids) = create_numbered_export(&unomi, 2, "period = 100 ms");
    let agent = environment.start_agent();
    for (expected_numbers, id) in [vec![0, 1], vec![1]].into_iter().zip(ids) {
        wait_until("the file is current", || read_exported_numbers(&environment) == expected_numbers);
        unomi.send_request(&format!("DELETE /cxs/profiles/{id}"), Value::Null).assert_status(204);
        unomi.refresh_index();
    }
    wait_until("the file is empty", || read_exported_numbers(&environment).is_empty());
    agent.stop_process();
    assert!(environment.resolve_path(OUTPUT_PATH).exists());
}

#[test]
fn export_without_period_runs_once_and_delay_applies_only_to_agent() {
    let unomi = Unomi::from_env();
    let (environment, _) = create_numbered_export(&unomi, 1, "delay = 1 hour");
    environment
        .run_command(&["check"])
        .assert_exit_code(0)
        .assert_output_contains(", once at each start, ")
        .assert_output_contains("has 1 profile")
        .assert_output_contains("replace all.csv");
    assert_eq!(environment.run_command(&["preview"]).assert_exit_code(0).stdout, "0\n");
    environment.start_agent().stop_process();
    assert!(!environment.resolve_path(OUTPUT_PATH).exists());
    environment.run_once().assert_exit_code(0).assert_output_contains("1 row sent");
    assert_eq!(read_exported_numbers(&environment), [0]);

    fs::remove_file(environment.resolve_path(OUTPUT_PATH)).unwrap();
    environment.write_config(&environment.read_file("conf/application.conf").replace("1 hour", "10 ms"));
    let _agent = environment.start_agent();
    wait_until("the agent exports", || read_exported_numbers(&environment) == [0]);
}

#[test]
fn failed_or_truncated_scroll_restarts_export() {
    let unomi = Unomi::start_mock();
    let (environment, _) = create_numbered_export(&unomi, 2100, "");
    let mut faults =
        vec![MockResponse::from_status(204), MockResponse::new_ok().with_body(json!({ "list": [], "totalSize": 0 }))];
    unomi.lock_server().set_interceptor(move |request| is_scroll_continuation(request).then(|| faults.pop())?);
    environment
        .run_once()
        .assert_exit_code(0)
        .assert_output_contains("returned only 1,000 of the segment's 2,100 profiles")
        .assert_output_contains("2,100 rows sent");
    assert_eq!(read_exported_numbers(&environment), Vec::from_iter(0..2100));
}

#[test]
fn restarted_export_is_appended_once() {
    let unomi = Unomi::start_mock();
    let (environment, _) = create_numbered_export(&unomi, 1100, "");
    environment.write_config(
        &environment
            .read_file("conf/application.conf")
            .replace(DESTINATION, &format!("{DESTINATION}&fileExist=Append")),
    );
    environment.write_file(OUTPUT_PATH, "1100\n");
    let mut faults = vec![MockResponse::from_status(204)];
    unomi.lock_server().set_interceptor(move |request| is_scroll_continuation(request).then(|| faults.pop())?);
    environment.run_once().assert_exit_code(0);
    assert_eq!(read_exported_numbers(&environment), Vec::from_iter(0..=1100));
}

#[test]
fn killed_or_stopped_export_preserves_old_file_and_discards_partial_rows() {
    let unomi = Unomi::start_mock();
    let (environment, ids) = create_numbered_export(&unomi, 2100, "period = 1 hour");
    environment.write_file(OUTPUT_PATH, "7\n");
    let stall_count = Arc::new(AtomicUsize::new(0));
    let shared_stall_count = stall_count.clone();
    unomi.lock_server().set_interceptor(move |request| {
        let record_stall = |_: &_| _ = shared_stall_count.fetch_add(1, Ordering::SeqCst);
        is_scroll_continuation(request)
            .then(|| MockResponse::from_status(204).with_delay(WAIT_TIMEOUT))
            .inspect(record_stall)
    });
    for round in 1..=2 {
        let agent = environment.start_agent();
        wait_until("a page is written", || {
            stall_count.load(Ordering::SeqCst) == round && environment.get_listener_status()["delivered"] == 1000
        });
        if round == 1 {
            agent.stop_process()
        } else {
            agent.kill_process()
        }
        assert_eq!(read_exported_numbers(&environment), [7]);
    }
    unomi.lock_server().set_interceptor(|_| None);
    ids[50..].iter().for_each(|id| _ = unomi.send_request(&format!("DELETE /cxs/profiles/{id}"), Value::Null));
    unomi.refresh_index();
    environment.run_once().assert_exit_code(0);
    assert_eq!(read_exported_numbers(&environment), Vec::from_iter(0..50));
    assert_eq!(environment.resolve_path("out").read_dir().unwrap().count(), 1);
}

#[test]
fn unknown_segment_or_ignored_condition_leaves_file_unchanged() {
    let unomi = Unomi::start_mock();
    let (environment, _) = create_numbered_export(&unomi, 1, "");
    environment.write_file(OUTPUT_PATH, "7\n");
    unomi.create_profile(json!({ "age": 99 }));
    unomi.refresh_index();
    unomi.lock_server().should_ignore_conditions = true;
    environment.run_once().assert_exit_code(1).assert_output_contains("returned a profile that is not in the segment");

    environment.write_config(&build_config(&unomi, "contcats", DESTINATION, "mapping = [age]"));
    environment.run_once().assert_exit_code(1).assert_output_contains("has no segment \"contcats\"");
    environment.run_command(&["check"]).assert_exit_code(1).assert_output_contains("has no segment \"contcats\"");
    assert_eq!(read_exported_numbers(&environment), [7]);
}

#[test]
fn export_configuration_errors_are_reported() {
    let unomi = Unomi::from_env();
    let segment = unomi.create_segment();
    let extra_settings = "mapping { 0 = email, 2 = city }\nperiod = 1m\ninterval = 1m";
    let environment = TestEnvironment::new(&build_config(&unomi, &segment, DESTINATION, extra_settings));
    environment
        .run_command(&["check"])
        .assert_exit_code(2)
        .assert_output_contains("mapping: has no column 1")
        .assert_output_contains("period: cannot be used with `interval`");
    environment.write_config(&build_config(&unomi, &segment, DESTINATION, "mapping = [firstname]"));
    environment.run_command(&["check"]).assert_exit_code(0).assert_output_contains("no profile property \"firstname\"");
}

#[test]
fn unomi_example_imports_file_and_exports_segment() {
    let unomi = Unomi::from_env();
    let segment = format!("segment = {}", unomi.create_segment());
    let example = include_str!("../../../conf/examples/unomi.conf").replace("segment = contacts", &segment);
    let environment = TestEnvironment::new(&example.replace("1 minute", "100 ms"))
        .with_env("UNOMI_URL", &format!("http://127.0.0.1:{}", unomi.port))
        .with_env("UNOMI_PASSWORD", &unomi.password);
    let sample = include_str!("../../../conf/examples/unomi/contacts.csv");
    environment.write_file("unomi/inbox/contacts.csv", unomi.qualify_emails(&sample.replace("@example.com", "@")));
    let _agent = environment.start_agent();
    wait_until("both contacts are exported", || {
        let files = environment.resolve_path("unomi/out").read_dir().into_iter().flatten().flatten();
        let mut published_files =
            files.filter(|file| file.file_name().to_string_lossy().starts_with("profiles-export-"));
        published_files.any(|file| {
            let text = fs::read_to_string(file.path()).unwrap();
            BTreeSet::from_iter(text.lines()) == BTreeSet::from(["Ada,Lovelace", "Grace,Hopper"])
        })
    });
}
