//! Tests failover when agents start, stop, are suspended or lose their connection to the store.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::agent_requests::{
    build_agent_target, get_agent_requests, start_delayed_api, wait_for_agent_request, wait_for_all_rows,
};
use super::cluster::{SharedDirectories, StateDatabase, get_cluster_status, wait_for_listener_counts};
use crate::support::api::{MockApi, MockResponse, ResponseGate};
use crate::support::http::{AdminClient, build_admin_block};
use crate::support::rows::{assert_ids_delivered_once, build_user_csv, get_accepted_ids};
use crate::support::wait_until;

#[test]
fn rebalance_distributes_listeners_evenly_without_duplicates() {
    let (database, directories, api) = (StateDatabase::new(), SharedDirectories::new(6), start_delayed_api());
    (0..6).for_each(|listener_index| {
        _ = directories.write_input_file(
            listener_index,
            "rows.csv",
            build_user_csv(listener_index * 500..(listener_index + 1) * 500, 5),
        )
    });
    let [node_a, node_b, node_c, workstation] = ["a", "b", "c", "workstation"].map(|name| {
        database.create_node(
            name,
            &(build_agent_target(&api, name) + &directories.build_listeners_config() + &build_admin_block("")),
        )
    });
    let first_agent = node_a.start_agent();
    wait_for_listener_counts(&workstation, &[("a", 6)]);
    let _other_agents = (node_b.start_agent(), node_c.start_agent());
    wait_for_listener_counts(&workstation, &[("a", 2), ("b", 2), ("c", 2)]);
    node_b
        .run_command(&["status"])
        .assert_exit_code(0)
        .assert_output_contains("running as 3 agents")
        .assert_output_contains("agent         c");
    let response = AdminClient::from_environment(&node_b).send_request("GET /api/listeners").parse_json();
    let count_listeners =
        |name| response["listeners"].as_array().unwrap().iter().filter(|listener| listener["agent"] == name).count();
    assert_eq!(["a", "b", "c"].map(count_listeners), [2; 3]);
    first_agent.stop_process();
    wait_for_listener_counts(&workstation, &[("b", 3), ("c", 3)]);
    api.set_handler(|_| MockResponse::new_ok());
    api.wait_for_events(3000);
    assert_ids_delivered_once(&api, 0..3000);
    assert!(!workstation.resolve_path("state").exists());
}

#[test]
fn listener_of_killed_agent_resumes_within_five_seconds() {
    let (database, directories, api) = (StateDatabase::new(), SharedDirectories::new(1), start_delayed_api());
    let file = directories.write_input_file(0, "rows.csv", build_user_csv(0..1000, 5));
    let [node_a, node_b] = ["a", "b"].map(|name| {
        database.create_node(name, &(build_agent_target(&api, name) + &directories.build_listeners_config()))
    });
    let first_agent = node_a.start_agent();
    api.wait_for_events(50);
    let _second_agent = node_b.start_agent();
    wait_for_listener_counts(&node_b, &[("a", 1), ("b", 0)]);
    first_agent.kill_process();
    let kill_time = Instant::now();
    let failover_delay = wait_for_agent_request(&api, "b") - kill_time;
    println!("resumed after {failover_delay:?}");
    assert!(failover_delay < Duration::from_secs(5), "{failover_delay:?}");
    wait_for_all_rows(&api, 1000);
    assert!(api.get_event_count() < 1050, "expected delivery to resume from the last commit, not from the first row");
    wait_until("the file is archived", || !file.exists());
}

#[test]
fn suspended_agent_is_replaced_within_thirty_seconds_and_sends_nothing_after_resume() {
    let (database, directories, api) = (StateDatabase::new(), SharedDirectories::new(1), start_delayed_api());
    directories.write_input_file(0, "rows.csv", build_user_csv(0..1000, 5));
    let [node_a, node_b] = ["a", "b"].map(|name| {
        database.create_node(name, &(build_agent_target(&api, name) + &directories.build_listeners_config()))
    });
    let first_agent = node_a.start_agent();
    api.wait_for_events(50);
    let _second_agent = node_b.start_agent();
    // Suspends the agent during a request, so that the response is already buffered when it resumes.
    let (gate, (request_sender, request_receiver)) = (ResponseGate::default(), std::sync::mpsc::channel());
    let gated_response = MockResponse::new_ok().with_gate(&gate);
    api.set_handler(move |_| {
        _ = request_sender.send(());
        gated_response.clone()
    });
    wait_until("a request is in flight", || request_receiver.try_recv().is_ok());
    first_agent.send_signal(Signal::STOP);
    gate.release_responses();
    let suspend_time = Instant::now();
    api.set_handler(|_| MockResponse::new_ok().with_delay(Duration::from_millis(20)));
    wait_until("status reports agent a", || {
        node_b.run_command(&["status"]).get_combined_output().contains("a has stopped sending heartbeats")
    });
    let failover_delay = wait_for_agent_request(&api, "b") - suspend_time;
    println!("resumed after {failover_delay:?}");
    assert!(failover_delay < Duration::from_secs(30), "{failover_delay:?}");

    let initial_request_count = get_agent_requests(&api, "a").len();
    first_agent.send_signal(Signal::CONT);
    wait_for_listener_counts(&node_a, &[("a", 0), ("b", 1)]);
    wait_for_all_rows(&api, 1000);
    assert_eq!(get_agent_requests(&api, "a").len(), initial_request_count);
}

#[test]
fn agent_with_half_open_connection_stops_before_failover() {
    let (database, directories, api) = (StateDatabase::new(), SharedDirectories::new(1), start_delayed_api());
    directories.write_input_file(0, "rows.csv", build_user_csv(0..1000, 5));
    let (node_a, proxy) =
        database.create_proxied_node("a", &(build_agent_target(&api, "a") + &directories.build_listeners_config()));
    let node_b = database.create_node("b", &(build_agent_target(&api, "b") + &directories.build_listeners_config()));
    let _first_agent = node_a.start_agent();
    api.wait_for_events(20);
    let _second_agent = node_b.start_agent();
    proxy.close_upstream_connections();
    let failover_time = wait_for_agent_request(&api, "b");
    wait_for_all_rows(&api, 1000);
    assert!(get_agent_requests(&api, "a").iter().all(|request| request.received_at < failover_time));
    proxy.set_paused(false);
    wait_for_listener_counts(&node_b, &[("a", 0), ("b", 1)]);
}

#[test]
fn file_is_not_archived_after_lease_expiry() {
    let (database, directories, api) = (StateDatabase::new(), SharedDirectories::new(1), MockApi::new());
    let (node_a, proxy) =
        database.create_proxied_node("a", &(api.build_target_block("") + &directories.build_listeners_config()));
    let _agent = node_a.start_agent();
    let first_file = directories.write_input_file(0, "first.csv", build_user_csv(0..1, 1));
    wait_until("the first file is archived", || !first_file.exists());
    // While the archive path is not a directory, the move of a delivered file fails and is retried.
    let archive = first_file.parent().unwrap().with_file_name("archive");
    std::fs::remove_dir_all(&archive).unwrap();
    std::fs::write(&archive, "").unwrap();
    let file = directories.write_input_file(0, "second.csv", build_user_csv(1..2, 1));
    wait_until("the move fails", || node_a.get_listener_status()["problems"][0]["part"] == "archive");
    proxy.set_paused(true);
    node_a.wait_for_log("no longer holds the listener");
    std::fs::remove_file(&archive).unwrap();
    std::thread::sleep(Duration::from_secs(3));
    assert!(file.exists());
    proxy.set_paused(false);
    wait_until("the file is archived", || !file.exists());
    assert_ids_delivered_once(&api, 0..2);
}

#[test]
fn agents_hold_during_store_outage_and_resume_afterwards() {
    let (database, directories, api) =
        (StateDatabase::with_dedicated_server(), SharedDirectories::new(2), MockApi::new());
    let [node_a, node_b] = ["a", "b"]
        .map(|name| database.create_node(name, &(api.build_target_block("") + &directories.build_listeners_config())));
    let _first_agent = node_a.start_agent();
    let first_file = directories.write_input_file(0, "early.csv", build_user_csv(0..10, 1));
    wait_until("the first file is archived", || !first_file.exists());
    database.control_server("stop");
    let _second_agent = node_b.start_agent();
    for node in [&node_a, &node_b] {
        node.wait_for_log("delivery is on hold and no data is lost");
        node.run_command(&["status"])
            .assert_exit_code(1)
            .assert_output_contains("l1: retrying")
            .assert_output_contains("cannot use the state in postgres://");
    }
    directories.write_input_file(1, "late.csv", build_user_csv(10..20, 1));
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(api.get_event_count(), 10);
    database.control_server("start");
    api.wait_for_events(20);
    wait_for_listener_counts(&node_a, &[("a", 1), ("b", 1)]);
    assert_ids_delivered_once(&api, 0..20);
    assert_eq!(get_cluster_status(&node_b)["healthy"], true);
}

#[test]
fn file_versions_overwritten_during_outage_survive_failover() {
    let (database, directories, api) =
        (StateDatabase::new(), SharedDirectories::new(1), MockApi::with_handler(|_| MockResponse::from_status(503)));
    let [node_a, node_b] = ["a", "b"].map(|name| {
        database.create_node(name, &(build_agent_target(&api, name) + &directories.build_listeners_config()))
    });
    let query =
        format!("SELECT count(*) FROM {}.entries WHERE position('source/replica/' IN key) = 1", database.schema);
    let first_agent = node_a.start_agent();
    for (index, ids) in [0..2, 2..5].into_iter().enumerate() {
        directories.write_input_file(0, "daily.csv", build_user_csv(ids, 1));
        wait_until("the version is replicated", || {
            !api.get_requests().is_empty() && database.execute_sql(&query) == (index + 1).to_string()
        });
    }
    first_agent.kill_process();
    directories.write_input_file(0, "daily.csv", build_user_csv(5..6, 1));
    api.set_handler(|_| MockResponse::new_ok());
    let _second_agent = node_b.start_agent();
    api.wait_for_events(6);
    wait_until("the replicas are deleted", || database.execute_sql(&query) == "0");
    assert_eq!(get_accepted_ids(&api), [0, 1, 2, 3, 4, 5]);
}
