//! The directories and hosts that a posted configuration may access, and redaction of its passwords.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::process::Signal;

use super::*;
use crate::files::fixtures::{DirectoryFixture, DirectoryKind};
use crate::files::list_file_names;
use crate::support::api::MockApi;

#[test]
fn uri_outside_allowlist_is_rejected_even_in_inactive_config() {
    let unomi = Unomi::start_mock();
    let (environment, _agent, client) = start_router(&unomi, "hosts = [\"127.0.0.1:2\"]");
    environment.write_file("private/a.csv", "");
    environment.write_file("files/in/.keep", "");
    symlink(environment.resolve_path("private"), environment.resolve_path("files/link")).unwrap();
    let escaping_move_uri = format!("file:files/in?move={}", environment.resolve_path("private").display());
    let sources = [
        ("file:private", "not in a listed directory"),
        ("file:files-too", "not in a listed directory"),
        ("file:files/../private", "not in a listed directory"),
        ("file:files/%2e%2e/private", "not in a listed directory"),
        ("file:files/link", "is a link"),
        ("file:files/link/deeper", "is a link"),
        ("file:private?within=private", "cannot be posted"),
        ("file:files/in?move=../../private", "option move: the path is outside"),
        (&escaping_move_uri, "option move: the path is outside"),
        ("file:files/in?consumer.move=RAW(../link/${file:name})", "is a link"),
        ("file:files/in?move=${date:now:'../..'}/x", "the path is outside"),
        ("file:files/in?moveFailed=../..", "option moveFailed: the path is outside"),
        ("file:files?doneFileName=../a", "the path is outside"),
        ("sftp://127.0.0.1:3/in", "not listed"),
        ("ftp://127.0.0.1/in", "not listed"),
        ("ftp://127.0.0.1:2@127.0.0.2:2/in", "not listed"),
        ("sftp://127.0.0.1:2?privateKeyFile=private/a.csv", "not a listed key file"),
        ("sftp://127.0.0.1:2?knownHostsFile=private/a.csv", "not a listed key file"),
        ("ftps://127.0.0.1:2?caFile=private/a.csv", "not a listed key file"),
    ];
    let destinations = [
        ("file:conf?fileName=application.conf", "not in a listed directory"),
        ("file:files?fileName=../conf/application.conf", "option fileName: the path is outside"),
        ("file:files?fileName=link/a.csv", "is a link"),
        ("file:files?fileName=a.csv&tempPrefix=../", "the path is outside"),
        ("file:files?fileName=a.csv&fileExist=Move&moveExisting=../private", "the path is outside"),
    ];
    for is_active in [true, false] {
        for (uri, expected_message) in sources {
            // Remote URIs are posted only as inactive, so that no host is contacted even if the validation is broken.
            let is_active = is_active && uri.starts_with("file:");
            assert_response_contains(
                client.post_config(IMPORTS_PATH, &with_field(build_import("a", Some(uri)), "active", is_active)),
                400,
                expected_message,
            );
        }
        for (uri, expected_message) in destinations {
            assert_response_contains(
                client.post_config(EXPORTS_PATH, &with_field(build_export("a", "s", Some(uri)), "active", is_active)),
                400,
                expected_message,
            );
        }
    }
    assert_eq!((client.get_config(IMPORTS_PATH, ""), client.get_config(EXPORTS_PATH, "")), (json!([]), json!([])));

    client.save_config(IMPORTS_PATH, &build_import("a", Some("file:files/in?move=../done")));
    environment.write_file("files/in/1.csv", unomi.qualify_emails("ann@,1\n"));
    wait_until("a move inside the listed folder works", || environment.resolve_path("files/done/1.csv").exists());
}

#[test]
fn symlink_created_after_save_is_not_followed() {
    let unomi = Unomi::start_mock();
    let (environment, _agent, client) = start_router(&unomi, "");
    environment.write_file("private/in/secret.csv", unomi.qualify_emails("secret@,1\n"));
    client.save_config(IMPORTS_PATH, &build_import("read", Some("file:files/a/in?delay=50&autoCreate=false")));
    client.save_config(IMPORTS_PATH, &build_import("move", Some("file:files/in?delay=50&move=../b")));
    fs::create_dir_all(environment.resolve_path("files")).unwrap();
    ["files/a", "files/b"]
        .iter()
        .for_each(|link| symlink(environment.resolve_path("private"), environment.resolve_path(link)).unwrap());
    environment.write_file("files/in/1.csv", unomi.qualify_emails("ann@,1\n"));
    environment.wait_for_log("import:move: cannot create");
    environment.wait_for_log("import:read: cannot list");
    assert_eq!(list_file_names(environment.resolve_path("private")), ["in"]);
    assert_eq!(unomi.list_profile_properties(), json!([{ "email": "ann@", "age": 1 }]));
}

#[test]
fn file_name_cannot_move_file_outside_allowed_directory() {
    let unomi = Unomi::start_mock();
    let (environment, _agent, client) = start_router(&unomi, "");
    client.save_config(IMPORTS_PATH, &build_import("a", Some("file:files?delay=50&move=${file:ext}/moved.csv")));
    environment.write_file("files/a...", unomi.qualify_emails("ann@,1\n"));
    environment.wait_for_log("the path is outside");
    assert!(!environment.resolve_path("moved.csv").exists() && environment.resolve_path("files/a...").exists());
}

#[test]
fn removing_directory_from_allowlist_stops_listener_and_reports_cause() {
    let unomi = Unomi::start_mock();
    let (environment, agent, client) = start_router(&unomi, "");
    client.save_config(IMPORTS_PATH, &build_import("a", Some("file:files")));
    environment.write_config(&build_config(&unomi, "folders = [other]"));
    agent.send_signal(Signal::HUP);
    environment.wait_for_log("removed import:a");
    let stored_config = client.get_config(IMPORTS_PATH, "a");
    assert_eq!(stored_config["status"], "ERRORS");
    assert!(stored_config["systemMetadata"]["problem"].as_str().unwrap().contains("router.folders"));
    environment.run_command(&["check"]).assert_exit_code(1).assert_output_contains("router: FAILED: import:a: source:");
}

#[test]
fn posted_text_is_never_interpreted_as_hocon() {
    let unomi = Unomi::start_mock();
    let environment = TestEnvironment::new(&build_config(&unomi, "")).with_env("HIDDEN", "age");
    let (_agent, client) = RouterClient::start_agent(&environment);
    let mut posted_config = build_import("${HIDDEN}\" } include \"x", None);
    let other_api = MockApi::new();
    posted_config["properties"]["target"] = json!({ "url": other_api.get_url() });
    posted_config["properties"]["mapping"]["firstName"] =
        json!({ "type": "static", "value": "${router.password} ${HIDDEN}" });
    let saved_config = client.save_config(IMPORTS_PATH, &posted_config);
    client.upload_file(saved_config["itemId"].as_str().unwrap(), &unomi.qualify_emails("ann@,1\n")).assert_status(200);
    wait_until("the profile is written", || unomi.lock_server().write_count == 1);
    assert_eq!(unomi.list_profile_properties()[0]["firstName"], "${router.password} ${HIDDEN}");
    assert!(other_api.get_requests().is_empty());
    assert_response_contains(
        client.post_config(IMPORTS_PATH, &build_import("b", Some("file:files?fileName=${HIDDEN}"))),
        400,
        "not a known placeholder",
    );
}

#[test]
fn password_is_redacted_in_responses_and_preserved_on_resave() {
    let (unomi, fixture) = (Unomi::start_mock(), DirectoryFixture::new(DirectoryKind::Sftp));
    let (environment, agent, client) = start_router(&unomi, &build_allowlist_settings(&fixture));
    let uri = fixture.build_uri("delay=50&move=done&doneFileName=ready");
    let build_draft = |uri: &str| with_field(build_import("a", Some(uri)), "active", false);
    let saved_config = client.save_config(IMPORTS_PATH, &build_draft(&uri));
    let redacted_uri = saved_config["properties"]["source"].as_str().unwrap();
    assert_eq!(redacted_uri, uri.replace(&format!("RAW({})", fixture.read_server_setting("password")), "xxxxxx"));

    let other_port_uri = redacted_uri.replace(&format!(":{}/", fixture.get_port()), ":2/");
    assert_response_contains(
        client.post_config(IMPORTS_PATH, &build_draft(&other_port_uri)),
        400,
        "the password is masked",
    );
    let unescaped_response = client
        .post_config(IMPORTS_PATH, &build_draft("sftp://u@127.0.0.1:2?password=head&tail=end"))
        .assert_status(400);
    assert!(
        !unescaped_response.body.contains("head") && !unescaped_response.body.contains("tail"),
        "{}",
        unescaped_response.body
    );

    agent.stop_process();
    let (_agent, client) = RouterClient::start_agent(&environment);
    client.save_config(IMPORTS_PATH, &with_field(client.get_config(IMPORTS_PATH, "a"), "active", true));
    fixture.write_file("1.csv", unomi.qualify_emails("ann@,1\n"));
    fixture.write_file("ready", "");
    assert_eq!(extract_row_counts(&client.wait_for_executions(1, IMPORTS_PATH, "a")["executions"][0]), [1, 1, 0]);
    let outputs = [
        client.send_resource_request("GET", IMPORTS_PATH, "").body,
        client.0.send_request("GET /api/listeners").body,
        environment.read_log(),
    ];
    assert!(outputs.iter().all(|text| !text.contains(&fixture.read_server_setting("password"))));
}
