//! Recurrent and `oneshot` exports.

use std::fs;

use super::*;
use crate::files::fixtures::{DirectoryFixture, DirectoryKind};
use crate::files::list_file_names;
use crate::support::api::MockResponse;

fn build_oneshot_path() -> String {
    format!("{EXPORTS_PATH}/oneshot")
}

#[test]
fn oneshot_export_returns_segment_as_csv_and_records_execution() {
    let unomi = Unomi::from_env();
    let segment = unomi.create_segment();
    unomi.refresh_index();
    let (environment, _agent, client) = start_router(&unomi, "");
    let posted_config = with_field(build_export("a", &segment, None), "columnSeparator", ";");
    assert_eq!(client.post_config(&build_oneshot_path(), &posted_config).assert_status(200).body, "");

    unomi.create_profile(json!({ "email": "ann@", "firstName": "Ann; \"A\"", "age": 30 }));
    unomi.refresh_index();
    let response =
        client.post_config(&build_oneshot_path(), &client.save_config(EXPORTS_PATH, &posted_config)).assert_status(200);
    assert_eq!(response.body, "30;\"Ann; \"\"A\"\"\"\n");
    assert!(response.get_header("content-type").starts_with("text/csv"));
    assert!(response.get_header("content-disposition").starts_with("attachment; filename=Profiles_export_"));
    let stored_config = client.get_config(EXPORTS_PATH, "a");
    assert_eq!(
        (&stored_config["executions"][0]["extractedProfiles"], &stored_config["status"]),
        (&json!(1), &json!("SUCCESS"))
    );
    assert!(
        client.list_listener_names().is_empty() && list_file_names(environment.resolve_path("state/tmp")).is_empty()
    );
}

#[test]
fn failed_oneshot_export_returns_no_partial_segment() {
    let unomi = Unomi::start_mock();
    let segment = unomi.create_segment();
    unomi.create_profile(json!({ "email": "ann@", "age": 30 }));
    unomi.refresh_index();
    let (_environment, _agent, client) = start_router(&unomi, "");
    assert_response_contains(
        client.post_config(&build_oneshot_path(), &build_export("a", "no-such-segment", None)),
        502,
        "no-such-segment",
    );
    assert_response_contains(client.post_config(&build_oneshot_path(), &json!({})), 400, "missing");
    unomi
        .lock_server()
        .set_interceptor(|request| (request.path == "/cxs/profiles/search").then(|| MockResponse::from_status(503)));
    assert_response_contains(client.post_config(&build_oneshot_path(), &build_export("a", &segment, None)), 502, "503");
}

#[test]
fn recurrent_export_replaces_file_every_period() {
    let unomi = Unomi::from_env();
    let segment = unomi.create_segment();
    let profile_id = unomi.create_profile(json!({ "email": "ann@", "firstName": "Ann", "age": 30 }));
    unomi.refresh_index();
    let (environment, _agent, client) = start_router(&unomi, "");
    let mut posted_config = build_export("a", &segment, Some("file:files/out?fileName=segment.dat"));
    posted_config["properties"]["period"] = json!("soon");
    assert_response_contains(client.post_config(EXPORTS_PATH, &posted_config), 400, "properties.period is not a time");
    posted_config["properties"]["period"] = json!("1s");
    posted_config["properties"]["delay"] = json!(10);
    client.save_config(EXPORTS_PATH, &posted_config);
    wait_until("the file is written", || environment.read_file("files/out/segment.dat") == "30,Ann\n");
    unomi.save_profile(&profile_id, json!({ "age": 31 }));
    unomi.refresh_index();
    wait_until("the file is replaced", || environment.read_file("files/out/segment.dat") == "31,Ann\n");
    let stored_config = client.wait_for_executions(2, EXPORTS_PATH, "a");
    assert!(
        stored_config["executions"].as_array().unwrap().iter().all(|execution| execution["extractedProfiles"] == 1)
    );
}

#[test]
fn export_writes_to_allowed_host_and_rejects_symlink_created_later() {
    let (unomi, fixture) = (Unomi::start_mock(), DirectoryFixture::new(DirectoryKind::Sftp));
    let segment = unomi.create_segment();
    unomi.create_profile(json!({ "email": "ann@", "firstName": "Ann", "age": 30 }));
    unomi.refresh_index();
    let (environment, agent, client) = start_router(&unomi, &build_allowlist_settings(&fixture));
    let mut local_config = build_export("local", &segment, Some("file:files/out?fileName=kept.csv"));
    local_config["properties"]["delay"] = json!("1h");
    client.save_config(EXPORTS_PATH, &local_config);
    client.save_config(
        EXPORTS_PATH,
        &build_export("remote", &segment, Some(&fixture.build_uri("fileName=a.csv&binary=true&fileExist=Append"))),
    );
    wait_until("the file exists", || {
        fs::read_to_string(fixture.resolve_path("a.csv")).is_ok_and(|text| text == "30,Ann\n")
    });
    client.send_resource_request("DELETE", EXPORTS_PATH, "remote").assert_status(204);
    agent.stop_process();

    let private_file = environment.write_file("private/kept.csv", "as it was");
    environment.write_file("files/.keep", "");
    _ = fs::remove_dir(environment.resolve_path("files/out"));
    std::os::unix::fs::symlink(private_file.parent().unwrap(), environment.resolve_path("files/out")).unwrap();
    environment.run_once().assert_exit_code(1).assert_output_contains("is a link");
    assert_eq!(
        (
            environment.read_file("private/kept.csv").as_str(),
            list_file_names(environment.resolve_path("private")).len()
        ),
        ("as it was", 1)
    );
}
