//! Compatibility with the state that the `file` and `orion` targets store.

use super::*;
use crate::support::orion::Orion;

const FILE_LISTENERS: &str = r#"
listeners += { name = appended, inputPath = in/appended, archivePath = archive
  target { type = file, destination = "file:out/appended?fileName=r.csv" } }
listeners += { name = pending, inputPath = in/pending, archivePath = archive
  target { type = file, destination = "file:out/pending?fileName=r.csv&fileExist=Fail" } }
"#;

#[test]
fn file_targets_resume_from_every_format() {
    let create_state = |environment: &TestEnvironment| {
        environment.write_config(FILE_LISTENERS);
        environment.write_file("in/appended/a.csv", build_user_csv(FIRST_ROWS, 3));
        environment.write_file("in/pending/b.csv", build_user_csv(FIRST_ROWS, 3));
        // These rows stay in a hidden file, whose length is in the state.
        environment.write_file("out/pending/r.csv", "not collected yet");
        environment.run_once().assert_exit_code(1);
        assert_eq!(fixture::list_files(&environment.resolve_path("out/pending")).len(), 2);
    };
    fixture::test_every_format("-file-target", &["state", "in", "out"], create_state, |environment| {
        environment.write_config(FILE_LISTENERS);
        environment.write_file("in/appended/c.csv", build_user_csv(SECOND_ROWS, 3));
        std::fs::remove_file(environment.resolve_path("out/pending/r.csv")).unwrap();
        environment.run_once().assert_exit_code(0);
        assert_eq!(environment.read_file("out/appended/r.csv"), build_user_csv(0..SECOND_ROWS.end, 3));
        assert_eq!(environment.read_file("out/pending/r.csv"), build_user_csv(FIRST_ROWS, 3));
        assert_eq!(fixture::list_files(&environment.resolve_path("out")).len(), 2);
    });
}

fn configure_orion(environment: &TestEnvironment, orion: &Orion) {
    let target = orion.build_target_block("batch.size = 1");
    environment
        .write_config(&format!("name = rows\ninputPath = in\narchivePath = archive\n{target}\nentity-mapper {{}}\n"));
}

fn has_row(request: &RecordedRequest, row_id: usize) -> bool {
    request.get_body_text().contains(&format!("\"u{row_id}\""))
}

fn write_orion_rows(environment: &TestEnvironment, row_ids: std::ops::Range<usize>) {
    let rows: String = row_ids.clone().map(|row_id| format!("u{row_id},1\n")).collect();
    environment.write_file(&format!("in/{}.csv", row_ids.start), format!("user,count\n{rows}"));
}

#[test]
fn orion_entity_numbers_resume_from_every_format() {
    let create_state = |environment: &TestEnvironment| {
        let orion = Orion::start_mock();
        orion.set_interceptor(|request| has_row(request, RETRIED_ROW).then(|| MockResponse::from_status(503)));
        configure_orion(environment, &orion);
        write_orion_rows(environment, FIRST_ROWS);
        environment.run_once().assert_exit_code(0);
        write_orion_rows(environment, SECOND_ROWS);
        let agent = environment.start_agent();
        let find_retried_request = || orion.get_requests().into_iter().find(|request| has_row(request, RETRIED_ROW));
        wait_until("every row was sent", || {
            orion.get_entity_count() == SECOND_ROWS.end - 1 && find_retried_request().is_some()
        });
        agent.stop_process();
        environment.write_file(
            "entity-id",
            find_retried_request().unwrap().parse_events()[0]["entities"][0]["id"].as_str().unwrap(),
        );
    };
    fixture::test_every_format("-orion", &["state", "in", "entity-id"], create_state, |environment| {
        let orion = Orion::start_mock();
        configure_orion(environment, &orion);
        write_orion_rows(environment, NEW_ROW..NEW_ROW + 1);
        environment.run_once().assert_exit_code(0);
        let entities = orion.get_entities("/");
        assert_eq!((entities.len(), orion.get_write_count()), (2, 2));
        assert_eq!(entities[&environment.read_file("entity-id")]["user"]["value"], format!("u{RETRIED_ROW}"));
        assert_eq!(entities[&format!("ID{NEW_ROW}")]["user"]["value"], format!("u{NEW_ROW}"));
    });
}
