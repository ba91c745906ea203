//! Tests that each target type receives the same data with and without the Kafka buffer.

use std::ops::Range;
use std::time::Duration;

use serde_json::json;

use super::broker::KafkaFixture;
use crate::shared_state::cluster::{SharedDirectories, StateDatabase};
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::orion::Orion;
use crate::support::rows::{MAPPER, build_user_csv};
use crate::support::unomi::Unomi;
use crate::support::wait_until;

fn build_listener_config(kafka: &KafkaFixture, role: &str, settings: &str) -> String {
    format!(
        "name = rows, inputPath = in, archivePath = archive\n{settings}\n{}",
        kafka.build_buffer_block(&format!("role = {role}"))
    )
}

fn deliver_csv(kafka: &KafkaFixture, settings: &str, csv_text: &str) {
    let environment = TestEnvironment::new(&build_listener_config(kafka, "both", settings));
    environment.write_file("in/rows.csv", csv_text);
    environment.run_once().assert_exit_code(0);
    assert_eq!(kafka.sum_committed_offsets("rows") as usize, csv_text.lines().count() - 1);
}

#[test]
fn http_row_preserves_url_and_headers() {
    let api = MockApi::new();
    let settings = r#"type = http, method = put, headers.X-Tenant = "{tenant}", body.age = "{age:number}""#;
    let target = format!("target {{ url = \"{}/users/{{id}}\", {settings} }}", api.get_base_url());
    deliver_csv(&KafkaFixture::new(2), &target, "id,tenant,age\né/1,x,34\n");
    let [request] = &api.get_requests()[..] else { panic!("{:?}", api.get_requests()) };
    assert_eq!(
        [&*request.path, request.get_header("x-tenant"), request.get_body_text()],
        ["/users/%C3%A9%2F1", "x", r#"{"age":34}"#]
    );
}

#[test]
fn orion_entity_preserves_service_path_and_last_value() {
    let orion = Orion::from_env();
    let mapper = "entity-mapper { id { type = name, value = id }, servicePath { type = name, value = zone } }";
    deliver_csv(
        &KafkaFixture::new(2),
        &(orion.build_target_block("") + "\n" + mapper),
        "id,zone,state\ns1,north,old\ns2,south,x\ns1,north,new\n",
    );
    assert_eq!(orion.get_entities("/north")["s1"]["state"]["value"], "new");
    assert_eq!(Vec::from_iter(orion.get_entities("/south").into_keys()), ["s2"]);
}

#[test]
fn successive_senders_create_one_unomi_profile_per_email() {
    let (kafka, unomi) = (KafkaFixture::new(2), Unomi::start_mock());
    // The search index never refreshes, so a new profile can be found only by its id.
    unomi.lock_server().index.delay = Duration::MAX;
    let mapper = "profile-mapper { mapping { email = email, firstName = name }, mergingProperty = email
                  overwriteExistingProfiles = true }, hasHeader = true";
    let create_node =
        |role| TestEnvironment::new(&build_listener_config(&kafka, role, &(unomi.build_target_block("") + mapper)));
    let reader = create_node("read");
    for name in ["old", "new"] {
        reader.write_file("in/rows.csv", unomi.qualify_emails(&format!("email,name\nann@,{name}\n")));
        reader.run_once().assert_exit_code(0);
        let sender = create_node("send");
        sender.run_command(&["check"]).assert_exit_code(0).assert_output_contains("every mapped property has a type");
        sender.run_once().assert_exit_code(0);
    }
    assert_eq!(unomi.list_profile_properties(), json!([{ "email": "ann@", "firstName": "new" }]));
}

#[test]
fn file_target_receives_rows_once_in_order_after_sender_kill() {
    let (kafka, database, directories, storage) =
        (KafkaFixture::new(3), StateDatabase::new(), SharedDirectories::new(1), TestEnvironment::new(""));
    let target =
        format!("target {{ type = file, destination = \"file:{}?fileName=r.csv\" }}\n", storage.get_root().display());
    let config = target + &directories.build_listeners_config().replace(MAPPER, "") + &kafka.build_buffer_block("");
    let [node_a, node_b] = ["a", "b"].map(|name| database.create_node(name, &config));
    directories.write_input_file(0, "first.csv", build_user_csv(0..5000, 9));
    node_a.write_config(&(database.build_state_block("a") + &config + &kafka.build_buffer_block("role = read")));
    node_a.run_once().assert_exit_code(0);
    node_a.write_config(&(database.build_state_block("a") + &config + &kafka.build_buffer_block("role = send")));
    let first_agent = node_a.start_agent();
    wait_until("the sender creates an output file", || storage.get_root().read_dir().unwrap().count() > 1);
    first_agent.kill_process();
    let _second_agent = node_b.start_agent();
    directories.write_input_file(0, "second.csv", build_user_csv(5000..5100, 9));
    wait_until("the output file is complete", || storage.read_file("r.csv").len() >= build_user_csv(0..5100, 9).len());
    assert!(storage.read_file("r.csv") == build_user_csv(0..5100, 9));
    wait_until("the committed offset reaches the high watermark", || {
        kafka.sum_committed_offsets("l0") == kafka.get_high_watermarks()[0]
    });
}

#[test]
fn file_target_position_skips_no_rows_after_topic_change() {
    let (old_kafka, new_kafka, environment) = (KafkaFixture::new(1), KafkaFixture::new(1), TestEnvironment::new(""));
    let target = "hasHeader = true, target { type = file, destination = \"file:out?fileName=r.csv\" }";
    for (kafka, rows) in [(&old_kafka, 0..5), (&new_kafka, 5..50), (&old_kafka, 50..150), (&old_kafka, 150..160)] {
        environment.write_config(&build_listener_config(kafka, "both", target));
        environment.write_file("in/rows.csv", build_user_csv(rows.clone(), 9));
        environment.run_once().assert_exit_code(0);
        assert_eq!(environment.read_file("out/r.csv"), build_user_csv(0..rows.end, 9));
    }
}

#[test]
fn unomi_export_replaces_file_only_when_complete() {
    let (kafka, unomi) = (KafkaFixture::new(2), Unomi::start_mock());
    let config = format!(
        "name = export, unomi {{\n{}}}, segment = {}, mapping = [age]
         target {{ type = file, destination = \"file:out?fileName=all.csv\", hasHeader = false }}\n",
        unomi.build_connection_settings(),
        unomi.create_segment()
    );
    let [reader, sender] =
        ["role = read", "role = send"].map(|role| TestEnvironment::new(&(kafka.build_buffer_block(role) + &config)));
    let run_export = |ages: Range<usize>| {
        ages.for_each(|age| _ = unomi.create_profile(json!({ "email": format!("u{age}@"), "age": age })));
        unomi.refresh_index();
        reader.run_once()
    };
    let count_output_lines = || {
        sender.run_once().assert_exit_code(0);
        sender.read_file("out/all.csv").lines().count()
    };
    run_export(0..2).assert_exit_code(0);
    run_export(2..3).assert_exit_code(0);
    assert_eq!(count_output_lines(), 3);
    unomi.lock_server().set_interceptor(|request| {
        request.get_body_text().contains("scrollIdentifier").then(|| MockResponse::from_status(401))
    });
    run_export(3..1200).assert_exit_code(1);
    assert!(kafka.get_high_watermarks()[0] > 100);
    assert_eq!(count_output_lines(), 3);
    unomi.lock_server().set_interceptor(|_| None);
    reader.run_once().assert_exit_code(0);
    assert_eq!(count_output_lines(), 1200);

    // A reader that crashes immediately after writing the end-of-run marker writes the marker again.
    kafka.duplicate_last_message();
    assert_eq!(count_output_lines(), 1200);
}
