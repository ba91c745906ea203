//! Fixtures for several nodes that share one state database, optionally through a fault-injecting proxy.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use url::Url;

use crate::support::environment::TestEnvironment;
use crate::support::postgres_server::PostgresServer;
use crate::support::rows::MAPPER;
use crate::support::tcp_proxy::TcpProxy;
use crate::support::wait_until;

/// A PostgreSQL schema that is unique to one test.
pub struct StateDatabase {
    pub url: Url,
    pub schema: String,
    dedicated_server: Option<PostgresServer>,
}

#[track_caller]
pub fn run_command(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

impl StateDatabase {
    pub fn new() -> Self {
        let url =
            std::env::var("ROWCAST_TEST_POSTGRES").expect("ROWCAST_TEST_POSTGRES is not set: use scripts/test.sh");
        Self { url: url.parse().unwrap(), schema: format!("state_{:x}", fastrand::u64(..)), dedicated_server: None }
    }

    /// Uses a dedicated server, which the test may stop.
    pub fn with_dedicated_server() -> Self {
        let (server, url) = PostgresServer::start_server();
        Self { url: url.parse().unwrap(), schema: "rowcast".into(), dedicated_server: Some(server) }
    }

    pub fn control_server(&self, action: &str) {
        self.dedicated_server.as_ref().unwrap().run_script(action);
    }

    #[track_caller]
    pub fn execute_sql(&self, statement: &str) -> String {
        run_command(Command::new("psql").args([self.url.as_str(), "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", statement]))
    }

    pub fn build_state_block(&self, agent: &str) -> String {
        self.build_state_block_for_url(&self.url, agent)
    }

    pub fn build_state_block_for_url(&self, url: &Url, agent: &str) -> String {
        format!("state {{ url = \"{url}\", schema = {}, agentName = {agent} }}\n", self.schema)
    }

    pub fn create_node(&self, agent: &str, settings: &str) -> TestEnvironment {
        TestEnvironment::new(&(self.build_state_block(agent) + settings))
    }

    /// Creates a node that connects to the database through a dedicated `TcpProxy`.
    pub fn create_proxied_node(&self, agent: &str, settings: &str) -> (TestEnvironment, TcpProxy) {
        let proxy = TcpProxy::from_upstream(&self.url);
        (TestEnvironment::new(&(self.build_state_block_for_url(&proxy.url, agent) + settings)), proxy)
    }
}

/// Storage that all nodes share: an input and an archive directory for each listener `l0`, `l1` and so on.
pub struct SharedDirectories {
    storage: TestEnvironment,
    listener_count: usize,
}

impl SharedDirectories {
    pub fn new(listener_count: usize) -> Self {
        let storage = TestEnvironment::new("");
        (0..listener_count)
            .for_each(|index| std::fs::create_dir_all(storage.resolve_path(&format!("l{index}/in"))).unwrap());
        Self { storage, listener_count }
    }

    pub fn build_listeners_config(&self) -> String {
        let build_listener = |index| {
            let (input, archive) = (
                self.storage.resolve_path(&format!("l{index}/in")),
                self.storage.resolve_path(&format!("l{index}/archive")),
            );
            format!(
                "{{\nname = l{index}\ninterval = 100 ms\ninputPath = {input:?}\narchivePath = {archive:?}\n{MAPPER}}}\n"
            )
        };
        format!("listeners = [\n{}]\n", (0..self.listener_count).map(build_listener).collect::<String>())
    }

    pub fn write_input_file(&self, listener_index: usize, name: &str, content: String) -> PathBuf {
        self.storage.write_file(&format!("l{listener_index}/in/{name}"), content)
    }
}

pub fn get_cluster_status(node: &TestEnvironment) -> Value {
    node.run_command(&["status", "--json"]).parse_json_lines().pop().unwrap_or_default()
}

/// Returns the listener count of each agent, as reported by `status` on `node`.
pub fn get_listener_counts(node: &TestEnvironment) -> BTreeMap<String, usize> {
    let parse_entry =
        |agent: &Value| (agent["name"].as_str().unwrap().into(), agent["listeners"].as_array().unwrap().len());
    get_cluster_status(node)["agents"].as_array().into_iter().flatten().map(parse_entry).collect()
}

#[track_caller]
pub fn wait_for_listener_counts(node: &TestEnvironment, expected: &[(&str, usize)]) {
    let expected: BTreeMap<String, usize> =
        expected.iter().map(|(name, listener_count)| (name.to_string(), *listener_count)).collect();
    wait_until(&format!("the listener counts are {expected:?}"), || get_listener_counts(node) == expected);
}
