//! Listener state in PostgreSQL. The fixture contains a dump of the schema.

use std::process::{Command, Stdio};

use super::*;
use crate::shared_state::cluster::{StateDatabase, run_command};
use crate::support::environment::ChildProcess;

const FIXTURE_SUFFIX: &str = "-postgres";
const SCHEMA_PLACEHOLDER: &str = "fixture_schema";

fn dump_schema(database: &StateDatabase) -> String {
    let arguments = [database.url.as_str(), "--no-owner", "--no-privileges", "--schema", &database.schema];
    let dump = run_command(Command::new("pg_dump").args(arguments)).replace(&database.schema, SCHEMA_PLACEHOLDER);
    // Lines with these prefixes depend on the version of pg_dump.
    let is_portable =
        |line: &&str| !["--", "SET ", "\\restrict", "\\unrestrict"].iter().any(|prefix| line.starts_with(prefix));
    dump.lines().filter(is_portable).flat_map(|line| [line, "\n"]).collect()
}

fn restore_schema(environment: &TestEnvironment) -> StateDatabase {
    let database = StateDatabase::new();
    let script = environment
        .write_file("restore.sql", environment.read_file("store.sql").replace(SCHEMA_PLACEHOLDER, &database.schema));
    run_command(Command::new("psql").args([database.url.as_str(), "-Xq", "-v", "ON_ERROR_STOP=1", "-f"]).arg(script));
    database
}

fn get_format(database: &StateDatabase) -> String {
    database.execute_sql(&format!("SELECT format FROM {}.store", database.schema))
}

/// Runs `statement` in a transaction that stays open until the result is dropped.
fn begin_transaction(database: &StateDatabase, statement: &str) -> ChildProcess {
    use std::io::{BufRead, BufReader, Write};
    let mut psql = Command::new("psql");
    psql.args([database.url.as_str(), "-XAtq", "-v", "ON_ERROR_STOP=1"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut session = ChildProcess(psql.spawn().unwrap());
    writeln!(session.0.stdin.as_ref().unwrap(), "SET search_path = {}; BEGIN; {statement};", database.schema).unwrap();
    assert!(BufReader::new(session.0.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap() > 0);
    session
}

#[test]
fn listeners_resume_from_every_format() {
    let create_and_dump = |environment: &TestEnvironment| {
        let database = StateDatabase::new();
        create_state(environment, &database.build_state_block("a"));
        environment.write_file("store.sql", dump_schema(&database));
    };
    fixture::test_every_format(
        FIXTURE_SUFFIX,
        &["state", "store.sql", "shop.db", "in", "keys.json"],
        create_and_dump,
        |environment| {
            let database = restore_schema(environment);
            assert_resumes(environment, &database.build_state_block("a"));
            assert_eq!(get_format(&database), rowcast::state::FORMAT_VERSION.to_string());
        },
    );
}

#[test]
fn migration_waits_until_older_agents_have_stopped() {
    let environment = fixture::extract_fixture(1, FIXTURE_SUFFIX);
    let database = restore_schema(&environment);
    let older_agent =
        begin_transaction(&database, "SELECT pg_advisory_lock_shared('store'::regclass::oid::integer, 0)");
    let environments = ["b", "c"].map(|name| database.create_node(name, ""));
    let _agents = environments.each_ref().map(TestEnvironment::start_agent);
    environments.iter().for_each(|agent_environment| agent_environment.wait_for_log("while an older rowcast uses it"));
    assert_eq!(get_format(&database), "1");
    drop(older_agent);
    wait_until("both agents have joined", || {
        environments.iter().all(|agent_environment| agent_environment.resolve_path("state/shared").exists())
    });
    assert_eq!(get_format(&database), "2");
}

#[test]
fn kill_during_migration_loses_no_state() {
    let environment = fixture::extract_fixture(1, FIXTURE_SUFFIX);
    let database = restore_schema(&environment);
    let row_lock = begin_transaction(&database, "SELECT format FROM store FOR UPDATE");
    let agent_environment = database.create_node("b", "");
    let agent = agent_environment.start_agent();
    let waiter_count_query = format!(
        "SELECT count(*) FROM pg_locks WHERE locktype = 'tuple' AND relation = '{}.store'::regclass",
        database.schema
    );
    wait_until("the migration waits for the row lock", || database.execute_sql(&waiter_count_query) != "0");
    agent.kill_process();
    assert_eq!(get_format(&database), "1");
    drop(row_lock);
    assert_resumes(&environment, &database.build_state_block("a"));
}
