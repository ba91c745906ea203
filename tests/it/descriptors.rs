//! The file descriptor budget.

use std::process::{Command, Stdio};
use std::time::Duration;

use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::{ChildProcess, TestEnvironment};
use crate::support::http::{self, AdminClient, build_admin_block};
use crate::support::rows::{MAPPER, assert_ids_delivered_once, build_user_csv};

/// `limits` is `SOFT:HARD`.
fn start_with_limits(environment: &TestEnvironment, limits: &str) -> ChildProcess {
    let mut command = Command::new("prlimit");
    command.arg(format!("--nofile={limits}")).arg(&environment.binary).arg("run").current_dir(environment.get_root());
    let agent = ChildProcess(command.env("no_proxy", "*").stderr(Stdio::null()).spawn().unwrap());
    environment.wait_for_log(" started, with ");
    agent
}

fn build_listener(name: &str, api: &MockApi, steps: &str) -> String {
    let target = api.build_target_block("concurrency = 256");
    format!(
        "listeners += {{ name = {name}, interval = 50 ms, inputPath = {name}, archivePath = {name}-archive\n\
         {MAPPER}{target}{steps}\n}}\n"
    )
}

fn start_slow_api(delay_milliseconds: u64) -> MockApi {
    MockApi::with_handler(move |_| {
        MockResponse::new_ok().with_body("{\"tier\": 1}").with_delay(Duration::from_millis(delay_milliseconds))
    })
}

#[track_caller]
fn assert_no_error_logged(environment: &TestEnvironment) {
    let log = environment.read_log();
    assert!(!log.contains("Too many open files") && !log.contains("ERROR"), "{log}");
}

#[test]
fn soft_limit_is_raised_to_hard_limit() {
    let environment = TestEnvironment::new("");
    let agent = start_with_limits(&environment, "64:512");
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", agent.0.id())).unwrap();
    let line = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    assert_eq!(line.split_whitespace().take(2).collect::<Vec<_>>(), ["512", "512"]);
}

#[test]
fn five_targets_deliver_under_hard_limit_of_1024() {
    let apis = [(); 5].map(|()| start_slow_api(200));
    let build_indexed_listener = |(index, api)| build_listener(&format!("l{index}"), api, "");
    let environment = TestEnvironment::new(&apis.iter().enumerate().map(build_indexed_listener).collect::<String>());
    (0..apis.len())
        .for_each(|index| _ = environment.write_file(&format!("l{index}/a.csv"), build_user_csv(0..600, 600)));
    let agent = start_with_limits(&environment, "1024:1024");
    apis.iter().for_each(|api| api.wait_for_events(600));
    agent.stop_process();
    assert_no_error_logged(&environment);
    apis.iter().for_each(|api| assert_ids_delivered_once(api, 0..600));
}

#[test]
fn idle_connections_lookups_and_admin_clients_share_descriptor_budget() {
    let (apis, lookup_api) = ([(); 6].map(|()| start_slow_api(20)), start_slow_api(20));
    let lookup =
        format!("url = \"{}/{{id}}\", concurrency = 256, fields {{ tier = \"/tier\" }}", lookup_api.get_base_url());
    let steps = format!("steps = [{{ lookup {{ {lookup} }} }}]");
    let build_indexed_listener = |(index, api)| build_listener(&format!("l{index}"), api, &steps);
    let environment = TestEnvironment::new(
        &(build_admin_block("") + &apis.iter().enumerate().map(build_indexed_listener).collect::<String>()),
    );
    (0..apis.len()).for_each(|index| std::fs::create_dir(environment.resolve_path(&format!("l{index}"))).unwrap());
    let agent = start_with_limits(&environment, "128:128");
    let admin_port = AdminClient::from_environment(&environment).port;
    let _admin_clients: Vec<_> = (0..120).map(|_| http::open_connection(admin_port)).collect();
    // The listeners deliver sequentially, so that each connection pool is idle while the next is in use.
    for (index, api) in apis.iter().enumerate() {
        environment.write_file(&format!("l{index}/a.csv"), build_user_csv(0..200, 200));
        api.wait_for_events(200);
    }
    agent.stop_process();
    assert_no_error_logged(&environment);
}

#[test]
fn unresponsive_target_does_not_block_other_targets() {
    let (unresponsive_api, api) = (start_slow_api(600_000), MockApi::new());
    let config = build_listener("hanging", &unresponsive_api, "target.timeout = 10 minutes");
    let environment = TestEnvironment::new(&(config + &build_listener("healthy", &api, "")));
    environment.write_file("hanging/a.csv", build_user_csv(0..300, 300));
    let _agent = start_with_limits(&environment, "128:128");
    // The unresponsive target exhausts the shared descriptor budget, which is a quarter of 96.
    unresponsive_api.wait_for_events(25);
    environment.write_file("healthy/a.csv", build_user_csv(0..100, 100));
    api.wait_for_events(100);
    assert!(unresponsive_api.get_event_count() <= 36);
}
