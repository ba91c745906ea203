//! Soak tests that combine kills with reloads, replays and 2xx responses that report a failure.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{create_fault_injector, create_rng, get_kill_count};
use crate::support::api::{MockApi, MockResponse, RecordedRequest};
use crate::support::environment::TestEnvironment;
use crate::support::rows::{build_rows_listener, build_user_csv, parse_event_ids};

const ROWS_PER_FILE: usize = 600;
const VERSIONS_PER_KEY: usize = 3;

/// Runs one agent per round. Each round writes an input file, triggers reloads and replays in random order, and kills
/// the agent and all replay commands. `build_config` returns a different configuration for each number.
fn run_rounds(
    environment: &TestEnvironment,
    api: &MockApi,
    build_config: impl Fn(usize) -> String,
    build_file: impl Fn(usize) -> String,
) {
    let (mut random, mut config_number) = (create_rng(), 0);
    for round in 0..get_kill_count() {
        environment.write_file(&format!("in/{round:04}.csv"), build_file(round));
        let (mut agent, mut replays) = (environment.start_agent(), Vec::new());
        for _ in 0..random.usize(2..6) {
            let expected_count = api.get_event_count() + random.usize(1..ROWS_PER_FILE / 2);
            let deadline = Instant::now() + Duration::from_millis(400);
            if random.bool() {
                config_number += 1;
                environment.write_config(&build_config(config_number));
                agent.send_signal(Signal::HUP);
            } else {
                replays.push(environment.spawn_command(&["dead-letters", "replay"]));
            }
            while api.get_event_count() < expected_count && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        assert!(agent.is_alive(), "the agent exited unexpectedly: {}", environment.read_file("stderr.txt"));
        agent.kill_process();
    }
    let dead_letters = environment.list_dead_letters();
    let locations: HashSet<&Value> = dead_letters.iter().map(|dead_letter| &dead_letter["place"]).collect();
    assert_eq!(locations.len(), dead_letters.len(), "a row has two dead letters");
    assert!(config_number > 0 && environment.read_log().contains("restarted rows"), "no reload restarted the listener");
}

fn drain_backlog(environment: &TestEnvironment) {
    environment.run_once().assert_exit_code(0);
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
    assert_eq!(environment.list_dead_letters(), Vec::<Value>::new());
}

/// Returns a 2xx response that reports a failure, with a probability of 2.5%.
fn generate_2xx_failure(random: &mut Rng) -> Option<MockResponse> {
    match random.u16(..2000) {
        0 => Some(
            MockResponse::new_ok()
                .with_header("Content-Type", "text/html")
                .with_body("<!DOCTYPE html><html>Sign in</html>"),
        ),
        1..20 => Some(MockResponse::new_ok().with_body(json!({"ok": false}))),
        20..40 => Some(MockResponse::new_ok().with_body(json!({"errors": ["invalid"]}))),
        40..50 => Some(MockResponse::from_status(207).with_body(json!([{"status": 422}]))),
        _ => None,
    }
}

#[test]
fn replica_converges_to_last_row_versions() {
    let replica = Arc::new(Mutex::new(HashMap::<String, String>::new()));
    let store_row = {
        let replica = replica.clone();
        move |request: &RecordedRequest| {
            let version = request.parse_events()[0]["version"].as_str().unwrap().to_owned();
            replica.lock().unwrap().insert(request.path.clone(), version);
            MockResponse::new_ok()
        }
    };
    let (mut inject_fault, mut random, store_until_drain) =
        (create_fault_injector(), create_rng().fork(), store_row.clone());
    let api = MockApi::with_handler(move |request| {
        inject_fault(request)
            .or_else(|| generate_2xx_failure(&mut random))
            .unwrap_or_else(|| store_until_drain(request))
    });
    let build_config = |number: usize| {
        format!(
            "name = rows, interval = 100 ms, inputPath = in, archivePath = archive
             target {{ type = http, method = PUT, url = \"{}/{{key}}\", headers.X-Config = \"{number}\" }}",
            api.get_base_url()
        )
    };
    let build_file = |round: usize| {
        let format_row = |row: usize| format!("{},{}\n", row / VERSIONS_PER_KEY, row % VERSIONS_PER_KEY);
        let rows: String = (round * ROWS_PER_FILE..(round + 1) * ROWS_PER_FILE).map(format_row).collect();
        format!("key,version\n{rows}")
    };
    let environment = TestEnvironment::new(&build_config(0));
    run_rounds(&environment, &api, build_config, build_file);
    api.set_handler(store_row);
    drain_backlog(&environment);
    let replica = replica.lock().unwrap();
    assert_eq!(replica.len(), get_kill_count() * ROWS_PER_FILE / VERSIONS_PER_KEY);
    let stale_rows: Vec<_> = replica.iter().filter(|(_, version)| *version != "2").collect();
    assert!(stale_rows.is_empty(), "{} rows are stale, such as {:?}", stale_rows.len(), stale_rows[0]);
    println!("{} rounds, {} keys, each at its last version", get_kill_count(), replica.len());
}

#[test]
fn every_row_of_partly_failed_batches_is_stored() {
    let stored_ids = Arc::new(Mutex::new(HashSet::new()));
    let create_handler = |failure_percent: u8| {
        let (stored_ids, mut random) = (stored_ids.clone(), create_rng().fork());
        move |request: &RecordedRequest| {
            let store_item = |id| {
                if random.u8(..100) < failure_percent {
                    return json!({"status": random.choice([400, 429])});
                }
                stored_ids.lock().unwrap().insert(id);
                json!({"status": 201})
            };
            MockResponse::new_ok()
                .with_body(json!({"items": parse_event_ids(request).into_iter().map(store_item).collect::<Vec<_>>()}))
        }
    };
    let (mut inject_fault, mut handle_batch) = (create_fault_injector(), create_handler(4));
    let api = MockApi::with_handler(move |request| inject_fault(request).unwrap_or_else(|| handle_batch(request)));
    let build_config = |number: usize| {
        build_rows_listener(&api.build_target_block(&format!(
            "batch.size = 10, appSecret = secret, appId = app{number}
             response.items {{ list = \"body.items\", failed = \"item.status >= 300\", retry = \"item.status == 429\" }}"
        )))
    };
    let environment = TestEnvironment::new(&build_config(0));
    run_rounds(&environment, &api, build_config, |round| {
        build_user_csv(round * ROWS_PER_FILE..(round + 1) * ROWS_PER_FILE, 300)
    });
    api.set_handler(create_handler(0));
    drain_backlog(&environment);
    assert_eq!(*stored_ids.lock().unwrap(), (0..get_kill_count() * ROWS_PER_FILE).collect());
    println!("{} rounds, {} rows, 0 lost", get_kill_count(), get_kill_count() * ROWS_PER_FILE);
}
