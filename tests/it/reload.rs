//! Configuration reload on SIGHUP.

use std::time::Duration;

use rustix::process::Signal;

use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::{ChildProcess, TestEnvironment};
use crate::support::http::{AdminClient, HttpResponse, build_admin_block};
use crate::support::tls::CertificateAuthority;
use crate::support::{rows, wait_until};

/// Sends SIGHUP to `agent`, and returns the log line that reports the result of the reload.
pub fn reload_config(environment: &TestEnvironment, agent: &ChildProcess) -> String {
    let list_reload_log_lines = || {
        environment.read_log().lines().filter(|line| line.contains(" reloaded")).map(String::from).collect::<Vec<_>>()
    };
    let initial_count = list_reload_log_lines().len();
    agent.send_signal(Signal::HUP);
    wait_until("the reload ends", || list_reload_log_lines().len() > initial_count);
    list_reload_log_lines().swap_remove(initial_count)
}

fn build_listener(name: &str, extra_settings: &str) -> String {
    format!(
        "listeners += {{ name = {name}, inputPath = {name}, archivePath = done/{name}\n{}{extra_settings} }}\n",
        rows::MAPPER
    )
}

#[test]
fn reload_restarts_only_changed_listeners() {
    let api = MockApi::new();
    let environment = TestEnvironment::new(
        &(api.build_target_block("")
            + &build_listener("same", "")
            + &build_listener("edited", "")
            + &build_listener("old", "")),
    );
    ["same", "edited", "old", "new"].iter().for_each(|name| _ = environment.write_file(&format!("{name}/.keep"), ""));
    let agent = environment.start_agent();
    let edited_listener = build_listener("edited", "offsetFlush = 5");
    environment.write_config(
        &(build_listener("new", "")
            + &edited_listener
            + "# moved\n"
            + &build_listener("same", "")
            + &api.build_target_block("")),
    );
    assert!(reload_config(&environment, &agent).ends_with(": added new; restarted edited; removed old"));
    for (id, name) in ["same", "edited", "new", "old"].iter().enumerate().rev() {
        environment.write_file(&format!("{name}/rows.csv"), rows::build_user_csv(id..id + 1, 1));
    }
    api.wait_for_events(3);
    assert!(reload_config(&environment, &agent).ends_with("no listener changed"));
    agent.stop_process();
    rows::assert_ids_delivered_once(&api, 0..3);
}

#[test]
fn reloads_within_file_neither_lose_nor_duplicate_rows() {
    let api = MockApi::with_handler(|_| MockResponse::new_ok().with_delay(Duration::from_millis(200)));
    let environment = rows::create_rows_environment(&api.build_target_block(""), 2000, 10);
    let agent = environment.start_agent();
    for round in 1..=3 {
        api.wait_for_events(api.get_event_count() + 5);
        environment.write_config(&rows::build_rows_listener(&format!(
            "offsetFlush = {round}\n{}",
            api.build_target_block("")
        )));
        assert!(reload_config(&environment, &agent).ends_with("restarted rows"));
    }
    assert!(api.get_event_count() < 2000);
    api.set_handler(|_| MockResponse::new_ok());
    wait_until("the file is archived", || !environment.resolve_path("in/rows.csv").exists());
    agent.stop_process();
    rows::assert_ids_delivered_once(&api, 0..2000);
    rows::assert_sessions_in_order(&api);
}

#[test]
fn invalid_config_keeps_previous_config_running() {
    let api = MockApi::new();
    let environment = rows::create_rows_environment(&api.build_target_block(""), 1, 1);
    let agent = environment.start_agent();
    environment.write_config(&rows::build_rows_listener(&api.build_target_block("")).replace("interval", "intervall"));
    assert!(reload_config(&environment, &agent).contains("not reloaded, because of 1 error"));
    assert!(environment.read_log().contains("application.conf:2: intervall: unknown key"));
    environment.write_file("in/later.csv", rows::build_user_csv(1..2, 1));
    api.wait_for_events(2);
    agent.stop_process();
}

#[test]
fn reload_applies_corrected_secret() {
    for (setting, file, prefix) in [("${KEY}", "conf/secrets.env", "KEY="), ("{ file = key }", "key", "")] {
        let api = MockApi::with_handler(|request| {
            MockResponse::from_status(if request.get_header("authorization") == "Basic aWQ6cmlnaHQ=" {
                200
            } else {
                401
            })
        });
        let target = api.build_target_block(&format!("appId = id, appSecret = {setting}"));
        let environment = TestEnvironment::new(&(target + &build_listener("in", "")));
        environment.write_file("in/rows.csv", rows::build_user_csv(0..3, 1));
        environment.write_file(file, format!("{prefix}wrong"));
        let agent = environment.start_agent();
        environment.wait_for_log("returned 401");
        environment.write_file(file, format!("{prefix}right"));
        assert!(reload_config(&environment, &agent).ends_with("restarted in"), "{setting}");
        api.wait_for_events(3);
    }
}

#[test]
fn reload_applies_log_level_and_reports_settings_requiring_restart() {
    let environment = TestEnvironment::new("");
    let agent = environment.start_agent();
    environment.write_config("stateDir = other, log { level = warn, maxFiles = 3 }");
    agent.send_signal(Signal::HUP);
    environment.wait_for_log("`log.maxFiles` has changed, but a reload cannot apply it");
    agent.stop_process();
    assert!(environment.read_log().contains("`stateDir` has changed") && !environment.read_log().contains("`log.dir`"));
    assert!(!environment.read_log().contains("INFO  stopped") && !environment.resolve_path("other").exists());
}

#[test]
fn reload_cancels_replay_of_changed_listener_without_orphaned_task() {
    for is_paused in [false, true] {
        let (old_api, new_api) = (MockApi::with_handler(|_| MockResponse::from_status(422)), MockApi::new());
        let build_config =
            |api: &MockApi, listeners: &str| api.build_target_block("") + listeners + &build_listener("other", "");
        let admin_config = build_admin_block("");
        let environment =
            TestEnvironment::new(&(build_config(&old_api, &build_listener("replayed", "")) + &admin_config));
        environment.write_file("other/.keep", "");
        environment.write_file("replayed/a.csv", rows::build_user_csv(0..1, 1));
        environment.run_once().assert_exit_code(3);
        old_api.set_handler(|_| MockResponse::from_status(503));
        let agent = environment.start_agent();
        let admin = AdminClient::from_environment(&environment);
        if is_paused {
            admin.send_request("POST /api/listeners/replayed/pause").assert_status(200);
        }
        let replay = admin.start_request("POST /api/listeners/replayed/dead-letters/replay", &[]);
        wait_until("the replay sends its row", || old_api.get_requests().len() > 1);

        environment.write_config(&(build_config(&new_api, &build_listener("replayed", "")) + &admin_config));
        assert!(reload_config(&environment, &agent).ends_with("restarted replayed, other"));
        let old_request_count = old_api.get_requests().len();
        assert_eq!(HttpResponse::from_stream(replay).assert_status(502).parse_json()["remaining"], 1);
        environment.write_config(&(build_config(&new_api, "") + &admin_config));
        assert!(reload_config(&environment, &agent).ends_with("removed replayed"));
        environment.write_file("replayed/b.csv", rows::build_user_csv(1..2, 1));
        environment.write_file("other/b.csv", rows::build_user_csv(2..3, 1));
        new_api.wait_for_events(1);
        agent.stop_process();
        assert_eq!((rows::get_accepted_ids(&new_api), old_api.get_requests().len()), (vec![2], old_request_count));
        assert_eq!(environment.list_dead_letters().len(), 1);
    }
}

#[cfg(feature = "kafka")]
#[test]
fn reload_restarts_kafka_buffered_listeners_when_ca_file_changes() {
    let buffer = format!(
        "buffer.kafka {{ brokers = \"127.0.0.1:{}\", tls.caFile = ca.pem }}\n",
        crate::support::find_free_port()
    );
    let environment =
        TestEnvironment::new(&(MockApi::new().build_target_block("") + &buffer + &build_listener("in", "")));
    environment.write_file("ca.pem", CertificateAuthority::new().to_pem());
    let agent = environment.start_agent();
    assert!(reload_config(&environment, &agent).ends_with("no listener changed"));
    environment.write_file("ca.pem", CertificateAuthority::new().to_pem());
    assert!(reload_config(&environment, &agent).ends_with("restarted in, in@kafka"));
}

#[test]
fn reload_restarts_only_listener_whose_url_references_replaced_file() {
    let address = format!("127.0.0.1:{}", crate::support::find_free_port());
    let listeners = format!(
        r#"listeners += {{
            name = table, query = "SELECT 1", sliderType = none
            connection.url = "postgres://reader@{address}/shop?sslmode=verify-full&sslrootcert=table.pem"
        }}
        listeners += {{ name = source, source = "ftps://reader@{address}/in?caFile=source.pem&noop=true" }}
        listeners += {{
            name = target, inputPath = in, archivePath = archive
            target {{ type = file, destination = "ftps://writer@{address}/out?fileName=out.csv&caFile=target.pem" }}
        }}
        target {{ type = http, url = "http://{address}/" }}"#
    );
    let (environment, names) = (TestEnvironment::new(&listeners), ["table", "source", "target"]);
    let replace_ca_file =
        |name: &str| _ = environment.write_file(&format!("{name}.pem"), CertificateAuthority::new().to_pem());
    names.into_iter().for_each(replace_ca_file);
    let agent = environment.start_agent();
    for name in names {
        replace_ca_file(name);
        assert!(reload_config(&environment, &agent).ends_with(&format!(": restarted {name}")));
    }
}

#[test]
fn added_and_restarted_listeners_share_rate_limit() {
    let api = MockApi::new();
    // One request in 1,000 s: any second request exceeds the limit.
    let target = api.build_target_block("rateLimit = 0.001");
    let environment = TestEnvironment::new(&(build_listener("a", "") + &target));
    environment.write_file("a/rows.csv", rows::build_user_csv(0..1, 1));
    environment.write_file("b/rows.csv", rows::build_user_csv(1..2, 1));
    let agent = environment.start_agent();
    api.wait_for_events(1);
    let changed_listener = build_listener("b", "offsetFlush = 5");
    for listeners in [build_listener("a", "") + &build_listener("b", ""), changed_listener] {
        environment.write_config(&(listeners + &target));
        reload_config(&environment, &agent);
        wait_until("listener b has read its row", || {
            let status = environment.run_command(&["status", "--json"]).parse_json_lines().remove(0);
            status["listeners"].as_array().unwrap().last().unwrap()["backlog"] == 1 || api.get_event_count() > 1
        });
    }
    agent.stop_process();
    assert_eq!(api.get_event_count(), 1);
}

#[test]
fn reload_applies_replaced_ca_file_client_certificate_and_key() {
    let (api, server_authority, client_authority) =
        (MockApi::new(), CertificateAuthority::new(), CertificateAuthority::new());
    let port = server_authority.start_tls_proxy(api.port, "127.0.0.1", b"http/1.1", Some(&client_authority));
    let files = "caFile = ca.pem, clientCertificate = client.pem, clientKey = client.key";
    let environment =
        rows::create_rows_environment(&format!("target {{ url = \"https://127.0.0.1:{port}/\", {files} }}"), 1, 1);
    let write_client_files = |authority: &CertificateAuthority| {
        let (certificate, key) = authority.issue_certificate("client");
        environment.write_file("client.pem", certificate.pem());
        environment.write_file("client.key", key.serialize_pem());
    };
    environment.write_file("ca.pem", CertificateAuthority::new().to_pem());
    write_client_files(&CertificateAuthority::new());
    let agent = environment.start_agent();
    assert!(reload_config(&environment, &agent).ends_with("no listener changed"));
    environment.write_file("ca.pem", server_authority.to_pem());
    assert!(reload_config(&environment, &agent).ends_with("restarted rows"));
    assert_eq!(api.get_event_count(), 0);
    write_client_files(&client_authority);
    assert!(reload_config(&environment, &agent).ends_with("restarted rows"));
    api.wait_for_events(1);
}
