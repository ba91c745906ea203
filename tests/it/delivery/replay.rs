//! Dead letter replay: concurrency with live delivery, interruption and the summary.

use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::json;

use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::http::{AdminClient, HttpResponse, build_admin_block};
use crate::support::rows::{self, assert_ids_delivered_once, list_dead_letter_ids, parse_event_ids};
use crate::support::wait_until;

/// Returns an environment with `row_count` dead letters, and a configuration that can deliver them.
fn create_dead_letters(settings: &str, row_count: usize, user_count: usize) -> (TestEnvironment, String) {
    let config = rows::build_rows_listener(settings);
    let environment = TestEnvironment::new(&config.replace("value = user", "value = blank"));
    environment.write_file(
        "in/a.csv",
        rows::build_user_csv(0..row_count, user_count).replace('\n', ",\n").replacen(",\n", ",blank\n", 1),
    );
    environment.run_once().assert_exit_code(3);
    environment.write_config(&config);
    (environment, config)
}

#[test]
fn failing_replay_blocks_no_live_row_in_same_session() {
    for (status, target_settings) in [(503, ""), (500, "concurrency = 1"), (401, "batch.size = 10")] {
        let api = MockApi::with_handler(move |request| {
            MockResponse::from_status(if parse_event_ids(request)[0] < 200 { status } else { 200 })
        });
        let (environment, _) = create_dead_letters(&api.build_target_block(target_settings), 200, 100);
        let agent = environment.start_agent();
        wait_until("the agent has polled", || environment.get_listener_status()["lastPoll"].is_string());
        let replay = environment.spawn_command(&["dead-letters", "replay"]);
        environment.wait_for_log("rows (replay): ");
        environment.write_file("in/live.csv", rows::build_user_csv(200..300, 100));
        api.wait_for_events(100);
        assert_eq!(environment.get_listener_status()["problems"], json!([]));
        replay.send_signal(Signal::INT);
        assert_eq!(replay.wait_for_exit(), 1);
        environment.wait_for_log("replay through a command: 0 rows sent, 200 remaining");
        agent.stop_process();
        assert_ids_delivered_once(&api, 200..300);
        assert_eq!(list_dead_letter_ids(&environment), Vec::from_iter(0..200));
    }
}

#[test]
fn replay_shares_rate_limit_with_running_listener() {
    let api = MockApi::new();
    // One request in 1,000 s: any second request exceeds the limit.
    let (environment, _) = create_dead_letters(&api.build_target_block("rateLimit = 0.001"), 1, 1);
    environment.write_file("in/live.csv", rows::build_user_csv(1..2, 1));
    let agent = environment.start_agent();
    wait_until("the live file is archived", || environment.resolve_path("archive/live.csv").exists());
    let replay = environment.spawn_command(&["dead-letters", "replay"]);
    wait_until("the replay has read its row", || {
        environment.get_listener_status()["backlog"] == 1 || api.get_event_count() > 1
    });
    agent.stop_process();
    assert_eq!((replay.wait_for_exit(), rows::get_accepted_ids(&api)), (1, vec![1]));
}

#[test]
fn interrupted_replay_leaves_one_dead_letter_per_undelivered_row() {
    for signal in [Signal::TERM, Signal::KILL] {
        let api = MockApi::with_handler(|request| match parse_event_ids(request)[0] {
            0 => MockResponse::from_status(503),
            id => MockResponse::from_status(if id % 2 == 0 { 422 } else { 200 }),
        });
        let (environment, _) = create_dead_letters(&api.build_target_block(""), 120, 120);
        let replay = environment.spawn_command(&["dead-letters", "replay"]);
        wait_until("all rows except row 0 have an outcome", || {
            let dead_letters = if api.get_event_count() == 60 { environment.list_dead_letters() } else { Vec::new() };
            dead_letters.len() == 60
                && dead_letters.iter().filter(|dead_letter| dead_letter["answer"].is_string()).count() == 59
        });
        replay.send_signal(signal);
        assert_ne!(replay.wait_for_exit(), 0);
        assert_eq!(list_dead_letter_ids(&environment), Vec::from_iter((0..120).step_by(2)));
    }
}

#[test]
fn killed_replay_of_split_row_resumes_without_duplicate_children() {
    let api =
        MockApi::with_handler(|request| MockResponse::from_status([200, 422, 503, 200][parse_event_ids(request)[0]]));
    let steps = "steps = [{ split-csv { key = file, folder = files, columns = [
        { name = id, index = 0 }, { name = user, index = 1 }
    ] } }]\n";
    let environment =
        TestEnvironment::new(&rows::build_rows_listener(&(api.build_target_block("") + steps + "offsetFlush = 1")));
    environment.write_file("files/.keep", "");
    environment.write_file("in/a.csv", "file,note\nlate.csv,parent\n");
    environment.run_once().assert_exit_code(3);
    environment.write_file("files/late.csv", "0,a\n1,b\n2,c\n3,d\n");
    let replay = environment.spawn_command(&["dead-letters", "replay"]);
    // The outcomes of children 0 and 3, and one commit, precede the second attempt of child 2.
    wait_until("child 2 is retried", || {
        api.get_requests().iter().filter(|request| parse_event_ids(request) == [2]).count() > 5
    });
    wait_until("child 1 is a dead letter", || environment.list_dead_letters().len() == 2);
    replay.kill_process();
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0).assert_output_contains("2 rows sent");
    assert_ids_delivered_once(&api, 0..4);
    assert!(environment.list_dead_letters().is_empty());
}

#[test]
fn summary_accounts_for_every_dead_letter() {
    let api = MockApi::with_handler(|request| {
        MockResponse::from_status([200, 503, 200, 422][parse_event_ids(request)[0].min(3)])
    });
    let (environment, config) = create_dead_letters(&(api.build_target_block("") + &build_admin_block("")), 50, 50);
    environment.write_config(&(config + "steps = [{ filter = \"id != '2'\" }]"));
    let agent = environment.start_agent();
    let admin = AdminClient::from_environment(&environment);
    let replay = admin.start_request("POST /api/listeners/rows/dead-letters/replay", &[]);
    admin.wait_for_field("parked", 47);
    admin.send_request("POST /api/listeners/rows/dead-letters/replay").assert_status(409);
    environment.write_config(&rows::build_rows_listener(&(api.build_target_block("") + &build_admin_block(""))));
    crate::reload::reload_config(&environment, &agent);
    let response = HttpResponse::from_stream(replay).assert_status(502).parse_json();
    let counts = ["delivered", "parked", "filtered", "superseded", "remaining"].map(|field| response[field].clone());
    assert_eq!(counts, [1, 47, 1, 0, 1]);
    let expected = "1 row sent, 47 dead-lettered again, 1 filtered out and deleted, 1 remaining";
    assert!(response["what"].as_str().unwrap().contains(expected), "{response}");
    assert_eq!(BTreeSet::from_iter(list_dead_letter_ids(&environment)), (3..50).chain([1]).collect());
}

#[test]
fn replay_ends_hold_at_dead_letter_limit() {
    let api = MockApi::with_handler(|_| MockResponse::from_status(422));
    let environment = rows::create_rows_environment(
        &format!("deadLetters.maxRows = 2\n{}", api.build_target_block("concurrency = 1")),
        5,
        5,
    );
    let _agent = environment.start_agent();
    wait_until("the limit is reached", || environment.get_listener_status()["deadLetters"] == 2);
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0).assert_output_contains("2 rows sent");
    environment.wait_for_log("the dead letters are below their limit again");
    api.wait_for_events(5);
    assert_ids_delivered_once(&api, 0..5);
}
