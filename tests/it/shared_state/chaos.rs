//! Runs three agents under a pgbench load, and injects kills, suspensions, network faults and store restarts.
//!
//! Each round injects each fault once. `ROWCAST_CHAOS_ROUNDS` sets the round count (every second round has longer
//! faults), and `ROWCAST_CHAOS_SEED` sets the random seed.

use std::collections::{BTreeMap, HashSet};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::cluster::StateDatabase;
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::{ChildProcess, TestEnvironment};
use crate::support::rows::{MAPPER, assert_sessions_in_order, get_accepted_ids};
use crate::support::tcp_proxy::TcpProxy;
use crate::support::{read_setting, wait_until};

const LISTENER_COUNT: usize = 3;

/// Each pgbench client is one session and commits its rows in order. Across clients, ids commit out of order.
const WRITER_SCRIPT: &str = r#"\set pause random(0, 30)
\set table :client_id % 3
BEGIN;
INSERT INTO t:table ("user") SELECT :client_id FROM generate_series(1, 2);
\sleep :pause ms
COMMIT;
"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    /// A graceful shutdown, followed by a restart when the fault is cleared.
    Shutdown,
    Suspend,
    Disconnect,
    NetworkPartition,
    StoreRestart,
}

struct Node {
    process: Option<ChildProcess>,
    environment: TestEnvironment,
    proxy: TcpProxy,
    /// The time at which the active fault is cleared, or `None` if the node is healthy.
    fault_deadline: Option<Instant>,
}

impl Node {
    fn inject_fault(&mut self, fault: Fault, store: &StateDatabase) {
        match fault {
            Fault::Kill => self.process.take().unwrap().kill_process(),
            Fault::Shutdown => self.process.take().unwrap().stop_process(),
            Fault::Suspend => self.process.as_ref().unwrap().send_signal(Signal::STOP),
            Fault::Disconnect => self.proxy.close_connections(),
            Fault::NetworkPartition => self.proxy.set_paused(true),
            Fault::StoreRestart => ["stop", "start"].into_iter().for_each(|action| store.control_server(action)),
        }
    }

    fn clear_fault(&mut self) {
        self.proxy.set_paused(false);
        let process = self.process.get_or_insert_with(|| self.environment.start_agent());
        assert!(process.is_alive(), "an agent exited unexpectedly: {}", self.environment.read_file("stderr.txt"));
        process.send_signal(Signal::CONT);
    }
}

/// Creates the tables, which share one id sequence, and returns a configuration with one listener per table.
fn create_listeners(source: &StateDatabase) -> String {
    source.execute_sql("CREATE SEQUENCE ids");
    let build_listener = |index| {
        source.execute_sql(&format!(
            "CREATE TABLE t{index} (id bigint PRIMARY KEY DEFAULT nextval('ids'), \"user\" text)"
        ));
        format!(
            "{{ name = l{index}, interval = 100 ms, connection.url = \"{}\"
             query = \"SELECT * FROM t{index} WHERE id > {{id}}\"
             sliderType = numericColumn, sliderColumn = id, start = beginning
             {MAPPER}event-mapper.params {{ type = name, values {{ id = id }} }} }}\n",
            source.url
        )
    };
    format!("listeners = [{}]\n", (0..LISTENER_COUNT).map(build_listener).collect::<String>())
}

fn start_writer(source: &StateDatabase, environment: &TestEnvironment) -> ChildProcess {
    let mut pgbench = Command::new("pgbench");
    pgbench
        .args(["-n", "-c", "18", "-R", "120", "-T", "7200", "-f"])
        .arg(environment.write_file("writer.sql", WRITER_SCRIPT));
    ChildProcess(pgbench.arg(source.url.as_str()).stdout(Stdio::null()).spawn().unwrap())
}

fn run_chaos_test(buffer_config: &str) {
    let (round_count, seed) = (read_setting("ROWCAST_CHAOS_ROUNDS", 1), read_setting("ROWCAST_CHAOS_SEED", 1));
    let (source, store) = (StateDatabase::with_dedicated_server(), StateDatabase::with_dedicated_server());
    let api = MockApi::with_handler(|_| MockResponse::new_ok().with_delay(Duration::from_millis(3)));
    let config = create_listeners(&source) + &api.build_target_block("") + buffer_config;
    let mut nodes = ["a", "b", "c"].map(|name| {
        let (environment, proxy) = store.create_proxied_node(name, &config);
        Node { process: Some(environment.start_agent()), environment, proxy, fault_deadline: None }
    });
    let mut writer = start_writer(&source, &nodes[0].environment);

    let (mut random, mut fault_counts) = (fastrand::Rng::with_seed(seed as u64), BTreeMap::new());
    for round in 0..round_count {
        use Fault::*;
        let mut faults = [Kill, Shutdown, Suspend, Disconnect, NetworkPartition, StoreRestart];
        random.shuffle(&mut faults);
        for fault in faults {
            // Each fault is injected during delivery, and may overlap the previous fault.
            let expected_count = api.get_event_count() + random.usize(50..400);
            wait_until("delivery progresses", || {
                for node in &mut nodes {
                    if node.fault_deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
                        node.clear_fault();
                    }
                }
                api.get_event_count() >= expected_count
                    && nodes.iter().filter(|node| node.fault_deadline.is_some()).count() < 2
            });
            let mut healthy_nodes: Vec<_> = nodes.iter_mut().filter(|node| node.fault_deadline.is_none()).collect();
            let target_node = healthy_nodes.swap_remove(random.usize(..healthy_nodes.len()));
            target_node.inject_fault(fault, &store);
            // In every second round, the fault outlasts the store's timeout for an unresponsive agent.
            let fault_duration_ms = random.u64(if round % 2 == 0 { 500..5000 } else { 12_000..22_000 });
            target_node.fault_deadline = Some(Instant::now() + Duration::from_millis(fault_duration_ms));
            *fault_counts.entry(fault).or_insert(0) += 1;
        }
    }
    nodes.iter_mut().for_each(Node::clear_fault);
    assert!(writer.is_alive());
    writer.kill_process();

    let tables: Vec<String> = (0..LISTENER_COUNT).map(|index| format!("t{index}")).collect();
    let id_query = format!("LOCK {}; SELECT id FROM {}", tables.join(", "), tables.join(" UNION ALL SELECT id FROM "));
    let inserted_ids: HashSet<usize> = source.execute_sql(&id_query).lines().map(|id| id.parse().unwrap()).collect();
    // After a long run, draining the backlog can exceed the timeout of a single `wait_until` call.
    let mut delivered_count = api.get_event_count();
    while delivered_count < inserted_ids.len() || inserted_ids != HashSet::from_iter(get_accepted_ids(&api)) {
        wait_until("the missing rows arrive", || api.get_event_count() > delivered_count);
        std::thread::sleep(Duration::from_millis(200));
        delivered_count = api.get_event_count();
    }
    assert_sessions_in_order(&api);
    assert!(nodes[0].environment.list_dead_letters().is_empty());
    println!(
        "seed {seed}, {fault_counts:?}: {} rows, 0 lost, {} duplicates",
        inserted_ids.len(),
        api.get_event_count() - inserted_ids.len()
    );
}

#[test]
fn faults_lose_no_rows_and_preserve_session_order() {
    run_chaos_test("");
}

#[cfg(feature = "kafka")]
#[test]
fn kafka_rebalances_lose_no_rows_and_preserve_session_order() {
    let kafka = super::kafka::broker::KafkaFixture::new(6);
    run_chaos_test(&kafka.build_buffer_block(""));
    assert!(kafka.get_high_watermarks().iter().sum::<i64>() > 0);
}
