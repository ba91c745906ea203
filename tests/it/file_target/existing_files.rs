//! Handling of an output file that already exists.

use std::os::unix::fs::PermissionsExt;

use super::*;

test_each_directory_kind!(
    rows_are_appended_in_order_with_one_header,
    override_replaces_file_only_when_run_has_rows,
    move_relocates_existing_file_and_fail_waits_for_removal,
);

fn rows_are_appended_in_order_with_one_header(fixture: &DirectoryFixture) {
    let environment = create_environment(&fixture.build_uri("fileName=r.csv&doneFileName=${file:name}.done"), "");
    deliver_input(&environment, build_user_csv(0..12_000, 7));
    let _agent = environment.start_agent();
    environment.write_file("in/b.csv", build_user_csv(12_000..12_003, 7));
    environment.wait_for_log("wrote 3 rows to ");
    assert!(read_text(fixture.resolve_path("r.csv")) == build_user_csv(0..12_003, 7));
    wait_until("no temporary file remains", || list_file_names(fixture.resolve_path("")) == ["r.csv", "r.csv.done"]);
}

fn override_replaces_file_only_when_run_has_rows(fixture: &DirectoryFixture) {
    let environment = create_environment(&fixture.build_uri("fileName=r.csv&fileExist=Override&tempPrefix=part-"), "");
    let existing_path = fixture.write_file("r.csv", "old\n");
    fs::set_permissions(&existing_path, fs::Permissions::from_mode(0o646)).unwrap();
    environment.write_file("in/0.csv", build_user_csv(0..2, 1));
    deliver_input(&environment, build_user_csv(2..4, 1));
    assert_eq!(read_text(&existing_path), build_user_csv(0..4, 1));
    deliver_input(&environment, build_user_csv(4..5, 1));
    environment.run_once().assert_exit_code(0);
    assert_eq!(
        (read_text(&existing_path), list_file_names(fixture.resolve_path(""))),
        (build_user_csv(4..5, 1), vec!["r.csv".to_owned()])
    );
    if matches!(fixture.kind, DirectoryKind::Local | DirectoryKind::Sftp) {
        assert_eq!(existing_path.metadata().unwrap().permissions().mode() & 0o777, 0o646);
    }
}

fn move_relocates_existing_file_and_fail_waits_for_removal(fixture: &DirectoryFixture) {
    let environment = create_environment(&fixture.build_uri("fileName=r.csv&fileExist=Move&moveExisting=old"), "");
    (0..3).for_each(|id| deliver_input(&environment, build_user_csv(id..id + 1, 1)));
    let moved_contents: Vec<_> = list_file_names(fixture.resolve_path("old"))
        .iter()
        .map(|name| read_text(fixture.resolve_path("old").join(name)))
        .collect();
    assert_eq!(moved_contents, [build_user_csv(1..2, 1), build_user_csv(0..1, 1)]);

    environment.write_config(&build_config(&fixture.build_uri("fileName=r.csv&fileExist=Fail"), ""));
    environment.write_file("in/a.csv", build_user_csv(3..4, 1));
    environment.run_once().assert_exit_code(1).assert_output_contains("r.csv exists, and fileExist is Fail");
    environment.write_file("in/b.csv", build_user_csv(4..5, 1));
    let _agent = environment.start_agent();
    wait_until("the status reports an output error", || {
        environment.get_listener_status()["problems"][0]["part"] == "output"
    });
    for id in 2..5 {
        wait_until("the output of the next run is published", || {
            read_text(fixture.resolve_path("r.csv")) == build_user_csv(id..id + 1, 1)
        });
        fs::remove_file(fixture.resolve_path("r.csv")).unwrap();
    }
}

#[test]
fn cells_match_existing_header_or_are_written_to_numbered_file() {
    let environment = create_environment("file:out?fileName=r.csv", "");
    environment.write_file("out/r.csv", "\u{feff}Note,USER,id\r\nby hand,x,9");
    environment.write_file("in/1.csv", "id,user\n0,\"a,b\"\n");
    environment.write_file("in/2.csv", "id,user,plan\n1,c,gold\n");
    environment.write_file("in/3.csv", "user,id\nd,2\n");
    environment.run_once().assert_exit_code(0);
    deliver_input(&environment, "plan,id\nfree,3\n");
    assert_eq!(environment.read_file("out/r.csv"), "\u{feff}Note,USER,id\r\nby hand,x,9\n,\"a,b\",0\n,d,2\n");
    assert_eq!(environment.read_file("out/r.2.csv"), "id,user,plan\n1,c,gold\n3,,free\n");
    assert!(environment.read_log().contains("r.2.csv, since r.csv has other columns"));
}

#[test]
fn multiple_listeners_append_to_same_file() {
    let build_listener = |index| format!("{{ name = l{index}, inputPath = in/{index}, archivePath = done }}\n");
    let target = "target { type = file, destination = \"file:out?fileName=r.csv\" }";
    let environment =
        TestEnvironment::new(&format!("{target}\nlisteners = [{}]", (0..8).map(build_listener).collect::<String>()));
    (0..8).for_each(|index| {
        _ = environment.write_file(&format!("in/{index}/a.csv"), build_user_csv(index * 500..(index + 1) * 500, 1))
    });
    environment.run_once().assert_exit_code(0);
    let content = environment.read_file("out/r.csv");
    let mut ids: Vec<usize> = content.lines().skip(1).map(|line| line.replace(",u0", "").parse().unwrap()).collect();
    ids.sort_unstable();
    assert!(ids.into_iter().eq(0..4000));
}

#[test]
fn symlink_at_output_path_is_not_followed() {
    let environment = create_environment("file:out?fileName=r.csv", "");
    fs::create_dir(environment.resolve_path("out")).unwrap();
    std::os::unix::fs::symlink(environment.write_file("other.csv", "id,user\n"), environment.resolve_path("out/r.csv"))
        .unwrap();
    environment.write_file("in/a.csv", build_user_csv(0..1, 1));
    let _agent = environment.start_agent();
    environment.wait_for_log("is not a regular file");
    fs::remove_file(environment.resolve_path("out/r.csv")).unwrap();
    environment.wait_for_log("the file can be written again");
    assert_eq!(
        [environment.read_file("out/r.csv"), environment.read_file("other.csv")],
        [build_user_csv(0..1, 1), build_user_csv(0..0, 1)]
    );
}

#[test]
fn deleted_temp_file_with_unpublished_rows_is_reported() {
    let environment = create_environment("file:out?fileName=r.csv&fileExist=Fail", "");
    environment.write_file("out/r.csv", "old");
    environment.write_file("in/a.csv", build_user_csv(0..1, 1));
    environment.run_once().assert_exit_code(1);
    let temp_path = format!("out/{}", list_file_names(environment.resolve_path("out"))[0]);
    fs::remove_dir_all(environment.resolve_path("out")).unwrap();
    environment.run_once().assert_exit_code(1).assert_output_contains("contained unpublished rows");
    environment.write_file(&temp_path, "");
    environment.run_once().assert_exit_code(0).assert_output_contains("continuing without the rows");
    assert_eq!(list_file_names(environment.resolve_path("out")), ["r.csv"]);
}

#[test]
fn listener_that_reads_its_output_is_rejected() {
    let cyclic_config = build_config("file:in?fileName=r-${date:now:yyyy}.csv", "");
    TestEnvironment::new(&cyclic_config)
        .run_command(&["check", "--offline"])
        .assert_exit_code(2)
        .assert_output_contains("its own output");
    for valid_config in [format!("{cyclic_config}exclude = \"r-.*\""), build_config("file:in/out?fileName=r.csv", "")] {
        TestEnvironment::new(&valid_config).run_command(&["check", "--offline"]).assert_exit_code(0);
    }
}
