//! Orion batches: size limits, rejections and crash recovery.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{ID_MAPPER, build_config, create_environment};
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::orion::{MAX_BODY_BYTES, Orion};
use crate::support::rows::build_user_csv;
use crate::support::wait_until;

#[test]
fn batches_use_one_service_path_and_respect_size_limit() {
    let orion = Orion::start_mock();
    let rows: String = (0..1500).map(|id| format!("{id},z{},{}\n", id % 2, "x".repeat(3000))).collect();
    let mapper = format!("{ID_MAPPER}, servicePath {{ type = name, value = zone }}");
    let environment = create_environment(&orion, "concurrency = 1", &mapper, &format!("id,zone,note\n{rows}"));
    // Block the first request, so that the backlog exceeds the capacity of one request.
    let (gate_sender, gate_receiver) = std::sync::mpsc::channel::<()>();
    orion.set_interceptor(move |_| gate_receiver.recv().ok().and(None));
    let agent = environment.start_agent();
    wait_until("the backlog reaches 1,000 rows", || {
        environment.get_listener_status()["backlog"].as_u64() >= Some(1000)
    });
    drop(gate_sender);
    wait_until("all rows are delivered", || orion.get_entity_count() == 1500);
    agent.stop_process();
    assert_eq!(["/z0", "/z1"].map(|path| orion.get_entities(path).len()), [750, 750]);
    let requests = orion.get_requests();
    assert!(requests.iter().all(|request| request.status == 204) && requests.len() < 60, "{} requests", requests.len());
    assert!(requests.iter().any(|request| request.body.len() > MAX_BODY_BYTES - 4000));
}

#[test]
fn rejected_or_partially_applied_batch_dead_letters_only_failing_rows() {
    let orion = Orion::start_mock();
    orion.mark_entity_unprocessable("41");
    let deeply_nested_row = format!("deep,{}{}\n", "[".repeat(60), "]".repeat(60));
    let oversized_row = format!("large,\"[\"\"{}\"\"]\"\n", "x".repeat(MAX_BODY_BYTES));
    let rows: String = (0..300).map(|index| format!("{},[{index}]\n", index % 100)).collect();
    let mapper = format!("{ID_MAPPER}, attributes.n = StructuredValue");
    let environment =
        create_environment(&orion, "", &mapper, &format!("id,n\n{rows}{deeply_nested_row}{oversized_row}"));
    environment.run_once().assert_exit_code(3);
    let entities = orion.get_entities("/");
    assert_eq!(entities.len(), 99);
    assert!(entities.iter().all(|(id, entity)| entity["n"]["value"][0] == id.parse::<u64>().unwrap() + 200));
    let mut statuses: Vec<_> = environment
        .list_dead_letters()
        .iter()
        .map(|dead_letter| dead_letter["answer"].as_str().unwrap()[..3].to_owned())
        .collect();
    statuses.sort();
    assert_eq!(statuses, ["400", "413", "422", "422", "422"]);
}

#[test]
fn default_ids_create_one_entity_per_row_across_crashes() {
    let orion = Orion::start_mock();
    orion.set_delay(Duration::from_millis(100));
    let mapper = "attributes { row { column = id } }";
    let environment =
        create_environment(&orion, "batch.size = 20, concurrency = 4", mapper, &build_user_csv(0..2000, 7));
    for entity_count in [100, 500, 900] {
        let agent = environment.start_agent();
        wait_until("the entity count reaches the threshold", || orion.get_entity_count() >= entity_count);
        agent.kill_process();
    }
    orion.set_delay(Duration::ZERO);
    environment.run_once().assert_exit_code(0);
    let entities = orion.get_entities("/");
    let rows: BTreeSet<_> = entities.values().map(|entity| entity["row"]["value"].as_str()).collect();
    assert_eq!((entities.len(), rows.len()), (2000, 2000));
    assert!(entities.contains_key("ID1999") && orion.get_write_count() > 2000, "{} writes", orion.get_write_count());
}

#[test]
fn wrong_url_or_proxy_error_holds_delivery() {
    let cases = [
        (MockResponse::new_ok().with_body("<html>"), "Orion's address"),
        (
            MockResponse::from_status(400).with_body(r#"{"error":"BadRequest","description":"service not found"}"#),
            "Orion's address",
        ),
        (
            MockResponse::from_status(400).with_body(r#"{"name":"MISSING_HEADERS","message":"x-auth-token"}"#),
            "set both",
        ),
    ];
    for (response, expected_fix) in cases {
        let api = MockApi::with_handler(move |_| response.clone());
        let environment = TestEnvironment::new(&build_config(
            &format!("target {{ type = orion, url = \"{}/v2/\" }}", api.get_base_url()),
            ID_MAPPER,
        ));
        environment.write_file("in/rows.csv", build_user_csv(0..1, 1));
        let agent = environment.start_agent();
        environment.wait_for_log(expected_fix);
        agent.stop_process();
        assert!(environment.list_dead_letters().is_empty() && api.get_requests()[0].path == "/v2/op/update");
        environment.run_command(&["check"]).assert_exit_code(1).assert_output_contains(expected_fix);
    }
}

#[test]
fn service_path_denied_by_proxy_is_logged_and_rows_are_held() {
    let orion = Orion::start_mock();
    orion.set_interceptor(|request| {
        let is_allowed = request.get_header("authorization") == "Bearer sesame"
            && request.get_header("fiware-servicepath") == "/north";
        (!is_allowed).then(|| MockResponse::from_status(403).with_body(r#"{"name":"ACCESS_DENIED","message":""}"#))
    });
    let mapper = format!("{ID_MAPPER}, servicePath {{ type = name, value = zone }}");
    let environment = create_environment(&orion, "auth.bearer = sesame", &mapper, "id,zone\na,north\nb,south\n");
    let agent = environment.start_agent();
    environment.wait_for_log("(path /south) returned 403");
    orion.set_interceptor(|_| None);
    wait_until("both rows are delivered", || orion.get_entity_count() == 2);
    agent.stop_process();
    assert!(environment.list_dead_letters().is_empty());
}
