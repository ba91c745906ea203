//! The order of a row's versions, and dead letters that a newer version supersedes.

use std::time::Duration;

use crate::support::api::{MockApi, MockResponse, RecordedRequest};
use crate::support::database::{Database, Engine};
use crate::support::environment::TestEnvironment;
use crate::support::orion::Orion;
use crate::support::rows::MAPPER;
use crate::support::wait_until;

/// A table with the primary key `id`, whose rows are identified in the tests by `plan`.
pub struct UserTable(Database);

impl UserTable {
    pub fn new() -> Self {
        let database = Database::new(Engine::Sqlite);
        database.execute_sql("CREATE TABLE users (id INTEGER PRIMARY KEY, user TEXT, plan TEXT, revision INTEGER)");
        Self(database)
    }

    pub fn upsert_row(&self, id: usize, user: &str, plan: &str) {
        let revision = "(SELECT coalesce(max(revision), 0) + 1 FROM users)";
        self.0.execute_sql(&format!("REPLACE INTO users VALUES ({id}, '{user}', '{plan}', {revision})"));
    }

    pub fn build_config(&self, settings: &str) -> String {
        format!(
            "name = rows, interval = 50 ms, {}\nquery = \"SELECT * FROM users\", start = beginning
            sliderType = numericColumn, sliderColumn = revision\n{settings}",
            self.0.build_connection_block()
        )
    }
}

fn build_http_target(api: &MockApi, path: &str, settings: &str) -> String {
    format!("target {{ type = http, url = \"{}{path}\"\n{settings} }}\n", api.get_base_url())
}

/// Responds with `status` to each request that contains one of `markers`.
pub fn fail_markers(
    markers: &'static [&str],
    status: u16,
) -> impl FnMut(&RecordedRequest) -> MockResponse + Send + use<> {
    move |request| {
        MockResponse::from_status(if markers.iter().any(|marker| request.get_body_text().contains(marker)) {
            status
        } else {
            200
        })
    }
}

pub fn count_requests(api: &MockApi, marker: &str) -> usize {
    api.get_requests().iter().filter(|request| request.get_body_text().contains(marker)).count()
}

/// Returns the markers, such as `#old`, in the accepted requests, in order of arrival.
pub fn list_accepted_markers(api: &MockApi) -> Vec<String> {
    let accepted: String =
        api.get_requests().iter().filter(|request| request.status == 200).map(RecordedRequest::get_body_text).collect();
    regex::Regex::new(r"#\w+").unwrap().find_iter(&accepted).map(|marker| marker.as_str().to_owned()).collect()
}

/// `#old` is retried. `#new` is its next version in another session, and `#follower` is next in that session.
pub fn assert_versions_stay_in_order(api: &MockApi, settings: &str, has_sessions: bool) {
    api.set_handler(fail_markers(&["#old"], 503));
    let table = UserTable::new();
    table.upsert_row(1, "a", "#old");
    let environment = TestEnvironment::new(&table.build_config(settings));
    let agent = environment.start_agent();
    wait_until("the first version is sent", || count_requests(api, "#old") > 0);
    table.upsert_row(1, "b", "#new");
    if has_sessions {
        table.upsert_row(2, "b", "#follower");
    }
    table.upsert_row(3, "c", "#unrelated");
    api.wait_for_events(1);
    api.set_handler(|_| MockResponse::new_ok());
    let expected = &["#unrelated", "#old", "#new", "#follower"][..3 + usize::from(has_sessions)];
    api.wait_for_events(expected.len());
    agent.stop_process();
    assert_eq!(list_accepted_markers(api), expected, "{settings}");
}

#[test]
fn version_waits_for_earlier_version_and_blocks_its_session() {
    for target_settings in ["", "batch.size = 10"] {
        let [http_api, events_api] = [MockApi::new(), MockApi::new()];
        assert_versions_stay_in_order(&http_api, &build_http_target(&http_api, "/users", target_settings), false);
        assert_versions_stay_in_order(&events_api, &(events_api.build_target_block(target_settings) + MAPPER), true);
    }
}

#[test]
fn versions_stay_in_order_through_steps() {
    let api = MockApi::new();
    let steps = "steps = [
        { compute { id = \"revision\" } }
        { split-csv { key = plan, columns = [{ name = line, index = 0 }] } }
    ]\n";
    assert_versions_stay_in_order(&api, &(build_http_target(&api, "/users", "") + steps), false);
}

fn create_file_environment(target: &str, rows: &str) -> TestEnvironment {
    let environment = TestEnvironment::new(&format!("name = rows, inputPath = in, archivePath = archive\n{target}"));
    environment.write_file("in/a.csv", format!("id,user,plan\n{rows}"));
    environment
}

#[test]
fn put_and_patch_to_same_url_stay_in_order_without_row_key() {
    for (path, settings) in [
        ("/users?id={id}", "method = PUT"),
        ("/users/{id}", "method = PATCH, orderingKey = user"),
        ("/users/{id}?v={user}", "method = PUT"),
        ("/users?id={id}&v={user}", "method = PUT, orderingKey = id"),
        ("/users?id={id}", "method = PUT, orderingKey = user"),
        ("/users?id={id}", "method = PUT, headers.X-Version = \"{user}\""),
        ("/users/{id}?v={user}", "method = PUT, orderingKey = user"),
    ] {
        let api = MockApi::with_handler(fail_markers(&["#old"], 503));
        let environment =
            create_file_environment(&build_http_target(&api, path, settings), "1,a,#old\n1,b,#new\n2,c,#other\n");
        let run = environment.spawn_command(&["run", "--once"]);
        wait_until("the first version is retried", || count_requests(&api, "#old") > 1 && api.get_event_count() > 0);
        api.set_handler(|_| MockResponse::new_ok());
        assert_eq!(run.wait_for_exit(), 0);
        assert_eq!(list_accepted_markers(&api), ["#other", "#old", "#new"], "{path} {settings}");
    }
}

#[test]
fn replay_skips_superseded_version_but_sends_other_rows_of_its_session() {
    let (api, table) = (MockApi::with_handler(fail_markers(&["#old", "#current"], 422)), UserTable::new());
    let environment = TestEnvironment::new(&table.build_config(&(api.build_target_block("") + MAPPER)));
    table.upsert_row(1, "a", "#old");
    table.upsert_row(2, "a", "#current");
    environment.run_once().assert_exit_code(3);
    table.upsert_row(1, "a", "#new");
    environment.run_once().assert_exit_code(0);
    api.set_handler(|_| MockResponse::new_ok());
    let output = environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
    output
        .assert_output_contains("1 row sent, 1 superseded")
        .assert_output_contains("deleted the dead letter of users id = 1");
    assert_eq!(list_accepted_markers(&api), ["#new", "#current"]);
    assert!(environment.list_dead_letters().is_empty());
}

#[test]
fn rejected_version_supersedes_nothing_and_replayed_version_supersedes_older_versions() {
    let (api, table) = (MockApi::with_handler(|_| MockResponse::from_status(422)), UserTable::new());
    let environment = TestEnvironment::new(&table.build_config(&build_http_target(&api, "/users", "")));
    for plan in ["#first", "#second", "#third"] {
        table.upsert_row(1, "a", plan);
        environment.run_once().assert_exit_code(3);
    }
    api.set_handler(fail_markers(&["#first", "#third"], 422));
    environment
        .run_command(&["dead-letters", "replay"])
        .assert_exit_code(3)
        .assert_output_contains("1 row sent, 2 dead-lettered again");
    api.set_handler(|_| MockResponse::new_ok());
    environment
        .run_command(&["dead-letters", "replay"])
        .assert_exit_code(0)
        .assert_output_contains("1 row sent, 1 superseded");
    assert_eq!(list_accepted_markers(&api), ["#second", "#third"]);
}

#[test]
fn version_in_flight_during_kill_supersedes_dead_letter() {
    let (api, table) = (MockApi::with_handler(|_| MockResponse::from_status(422)), UserTable::new());
    let environment = TestEnvironment::new(&table.build_config(&build_http_target(&api, "/users", "")));
    table.upsert_row(1, "a", "#old");
    environment.run_once().assert_exit_code(3);
    api.set_handler(|_| MockResponse::new_ok().with_delay(Duration::from_secs(60)));
    table.upsert_row(1, "a", "#new");
    let agent = environment.start_agent();
    api.wait_for_events(1);
    agent.kill_process();
    environment
        .run_command(&["dead-letters", "replay"])
        .assert_exit_code(0)
        .assert_output_contains("0 rows sent, 1 superseded");
}

#[test]
fn live_version_supersedes_replayed_row_during_retry() {
    let (api, table) = (MockApi::with_handler(|_| MockResponse::from_status(422)), UserTable::new());
    let environment = TestEnvironment::new(&table.build_config(&build_http_target(&api, "/users", "")));
    table.upsert_row(1, "a", "#old");
    environment.run_once().assert_exit_code(3);
    api.set_handler(fail_markers(&["#old"], 503));
    let _agent = environment.start_agent();
    wait_until("the agent has polled", || environment.get_listener_status()["lastPoll"].is_string());
    let replay = environment.spawn_command(&["dead-letters", "replay"]);
    wait_until("the replay sends its row", || count_requests(&api, "#old") > 1);
    table.upsert_row(1, "a", "#new");
    assert_eq!(replay.wait_for_exit(), 0);
    api.wait_for_events(1);
    environment.wait_for_log("replay through a command: 0 rows sent, 1 superseded");
    assert!(api.get_requests().last().unwrap().get_body_text().contains("#new"));
}

#[test]
fn only_later_write_to_same_url_supersedes_file_row() {
    for (method, expected) in [("PUT", "1 row sent, 1 superseded"), ("POST", "2 rows sent")] {
        let api = MockApi::new();
        let target = build_http_target(&api, "/users/{id}", &format!("method = {method}, required = [user]"));
        // `#newest` fails in the mapping while the earlier `#older` is still queued.
        let environment = create_file_environment(&target, "1,,#stale\n1,a,#fresh\n2,a,#older\n2,,#newest\n");
        environment.run_once().assert_exit_code(3);
        let target = build_http_target(&api, "/v2/users/{id}", &format!("method = {method}"));
        environment.write_config(&format!("name = rows, inputPath = in, archivePath = archive\n{target}"));
        environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0).assert_output_contains(expected);
        assert_eq!(
            (count_requests(&api, "#newest"), count_requests(&api, "#stale")),
            (1, usize::from(method == "POST"))
        );
    }
}

/// Dead-letters the row `1,a,#old`, and then delivers `newer_row`.
fn create_outdated_dead_letter(api: &MockApi, target: &str, newer_row: &str) -> TestEnvironment {
    api.set_handler(fail_markers(&["#old"], 422));
    let environment = create_file_environment(target, &format!("1,a,#old\n{newer_row},#new\n"));
    environment.run_once().assert_exit_code(3);
    api.set_handler(|_| MockResponse::new_ok());
    environment
}

#[test]
fn replay_does_not_overwrite_newer_row_with_other_query_or_header_values() {
    let (sent, superseded, retained) =
        ("1 row sent", "0 rows sent, 1 superseded", "0 rows sent, 1 dead-lettered again");
    for (path, settings, newer_row, expected_summary) in [
        ("/users/{id}?v={user}", "", "1,b", retained),
        ("/users/{id}?v={user}", "", "1,a", superseded),
        ("/users/{id}?v={user}", "", "2,a", sent),
        ("/users/{id}", "headers.X-Version = \"{user}\"", "1,b", retained),
        ("/users/{id}?v={user}", "orderingKey = user", "1,b", retained),
        ("/users?id={id}&v={user}", "orderingKey = id", "1,b", retained),
        ("/users?id={id}", "orderingKey = user", "1,b", retained),
        ("/users/{id}", "orderingKey = [user, id]", "1,b", superseded),
        ("/users/{id}", "headers.X-Tenant = \"{user}\", orderingKey = [user, id]", "1,b", sent),
        ("/users/{id}", "headers.X-Tenant = \"{user}\", orderingKey = [user, id]", "1,a", superseded),
    ] {
        let api = MockApi::new();
        let target = build_http_target(&api, path, &format!("method = PUT\n{settings}"));
        let environment = create_outdated_dead_letter(&api, &target, newer_row);
        let output = environment.run_command(&["dead-letters", "replay"]).get_combined_output();
        assert!(output.contains(expected_summary), "{target} {newer_row}: {output}");
        assert_eq!(count_requests(&api, "#old"), 1 + usize::from(expected_summary == sent), "{target}");
        let reasons: Vec<_> = environment.list_dead_letters().iter().map(|entry| entry["reason"].to_string()).collect();
        assert_eq!(reasons.len(), usize::from(expected_summary == retained), "{target}");
        assert!(reasons.iter().all(|reason| reason.contains("`rowcast send`") && reason.contains("`orderingKey`")));
    }
}

#[test]
fn key_of_earlier_configuration_does_not_delete_dead_letter() {
    let api = MockApi::new();
    let target = build_http_target(&api, "/users/{id}?tenant={user}", "method = PUT");
    let environment = create_outdated_dead_letter(&api, &target, "1,b");
    environment.write_config(&format!(
        "name = rows, inputPath = in, archivePath = archive, orderingKey = [user, id]\n{target}"
    ));
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(3);
    assert_eq!(environment.list_dead_letters().len(), 1);
}

#[test]
fn patch_and_delete_with_body_supersede_no_file_row() {
    let template = "body { field = \"{user}\", value = \"{plan}\" }";
    for (settings, newer_file, expected_summary, expected_dead_letter_count, expected_request_count) in [
        // The value of `user` may name the field that `plan` is assigned to.
        ("method = PATCH".to_owned(), "id,user,plan\n1,b,#new\n", "0 rows sent, 1 dead-lettered again", 1, 1),
        ("method = PATCH".to_owned(), "id,user,phone\n1,b,#new\n", "0 rows sent, 1 dead-lettered again", 1, 1),
        (format!("method = PATCH, {template}"), "id,user,plan\n1,b,#new\n", "0 rows sent, 1 dead-lettered again", 1, 1),
        (format!("method = DELETE, {template}"), "id,user,plan\n1,b,#new\n", "1 row sent", 0, 2),
    ] {
        let api = MockApi::with_handler(fail_markers(&["#old"], 422));
        let environment = create_file_environment(&build_http_target(&api, "/users/{id}", &settings), "1,a,#old\n");
        environment.run_once().assert_exit_code(3);
        environment.write_file("in/b.csv", newer_file);
        environment.run_once().assert_exit_code(0);
        api.set_handler(|_| MockResponse::new_ok());
        let output = environment.run_command(&["dead-letters", "replay"]);
        output
            .assert_exit_code(if expected_dead_letter_count == 0 { 0 } else { 3 })
            .assert_output_contains(expected_summary);
        assert_eq!(environment.list_dead_letters().len(), expected_dead_letter_count, "{settings}");
        assert_eq!(count_requests(&api, "#old"), expected_request_count, "{settings}");
    }
}

#[test]
fn rows_of_one_version_do_not_supersede_each_other() {
    let split = "steps = [{ split-csv { key = plan, columns = [{ name = line, index = 0 }] } }]";
    for (query, settings) in
        [("users", split), ("users, (SELECT '#first' line UNION ALL SELECT '#second')", "keyColumns = [id]")]
    {
        let (api, table) = (MockApi::with_handler(fail_markers(&["#first"], 422)), UserTable::new());
        let target = build_http_target(&api, "/lines", "concurrency = 1, body { line = \"{line}\" }");
        let config = table.build_config(&(target + settings)).replace("FROM users", &format!("FROM {query}"));
        let environment = TestEnvironment::new(&config);
        table.upsert_row(1, "a", "#first\n#second");
        environment.run_once().assert_exit_code(3);
        api.set_handler(|_| MockResponse::new_ok());
        environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0).assert_output_contains("1 row sent");
        assert_eq!(list_accepted_markers(&api), ["#second", "#first"]);
    }
}

#[test]
fn later_run_of_full_query_supersedes_dead_letter() {
    let (api, table) = (MockApi::with_handler(fail_markers(&["#old"], 422)), UserTable::new());
    let target = build_http_target(&api, "/users", "");
    let connection = table.0.build_connection_block();
    let environment = TestEnvironment::new(&format!(
        "name = rows, {connection}\nquery = \"SELECT * FROM users\", sliderType = none\n{target}"
    ));
    table.upsert_row(1, "a", "#old");
    environment.run_once().assert_exit_code(3);
    table.upsert_row(1, "a", "#new");
    environment.run_once().assert_exit_code(0);
    environment
        .run_command(&["dead-letters", "replay"])
        .assert_exit_code(0)
        .assert_output_contains("0 rows sent, 1 superseded");
}

#[test]
fn later_orion_update_supersedes_row_that_failed_in_step() {
    let orion = Orion::start_mock();
    let settings = "entity-mapper.id { type = name, value = id }\nsteps = [{ compute { plan = \"plan * 2\" } }]\n";
    let environment =
        create_file_environment(&(orion.build_target_block("") + "\n" + settings), "e1,a,none\ne1,a,2\ne2,a,none\n");
    environment.run_once().assert_exit_code(3);
    environment
        .run_command(&["dead-letters", "replay"])
        .assert_exit_code(3)
        .assert_output_contains("0 rows sent, 1 dead-lettered again, 1 superseded");
}

#[test]
fn orion_update_of_other_columns_does_not_supersede_dead_letter() {
    let orion = Orion::start_mock();
    let settings = "\nentity-mapper.id { type = name, value = id }\n";
    let environment = create_file_environment(&(orion.build_target_block("") + settings), "e1,a,older\n");
    orion.set_interceptor(|request| request.get_body_text().contains("older").then(|| MockResponse::from_status(422)));
    environment.run_once().assert_exit_code(3);
    environment.write_file("in/b.csv", "id,user,phone\ne1,a,newer\n");
    environment.run_once().assert_exit_code(0);
    let output = environment.run_command(&["dead-letters", "replay"]).assert_exit_code(3);
    output.assert_output_contains("0 rows sent, 1 dead-lettered again");
    assert!(environment.list_dead_letters()[0]["reason"].to_string().contains("neither replayed nor deleted"));
}

#[test]
fn rejected_orion_update_does_not_supersede_older_update_in_same_replay() {
    let orion = Orion::start_mock();
    let settings = "\nentity-mapper.id { type = name, value = id }\n";
    let environment = create_file_environment(&(orion.build_target_block("") + settings), "e1,a,older\ne1,a,newer\n");
    orion.set_interceptor(|_| Some(MockResponse::from_status(422)));
    environment.run_once().assert_exit_code(3);
    orion.set_interceptor(|request| request.get_body_text().contains("newer").then(|| MockResponse::from_status(422)));
    environment
        .run_command(&["dead-letters", "replay"])
        .assert_exit_code(3)
        .assert_output_contains("1 row sent, 1 dead-lettered again");
    assert_eq!(orion.get_entities("/")["e1"]["plan"]["value"], "older");
}
