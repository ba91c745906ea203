//! Soak tests for a table under continuous pgbench writes, with periodic server restarts.

use std::process::{Command, Stdio};

use super::{assert_delivery_guarantee, run_kill_loop, start_flaky_api};
use crate::shared_state::cluster::StateDatabase;
use crate::support::environment::{ChildProcess, TestEnvironment};
use crate::support::rows::MAPPER;

/// Each client is one session and commits its rows in order. Across clients, ids and timestamps commit out of order.
const WRITER_SCRIPT: &str = "\\set pause random(0, 30)
BEGIN;
INSERT INTO signups (\"user\") SELECT pg_backend_pid() FROM generate_series(1, 3);
\\sleep :pause ms
COMMIT;
";

fn run_soak_test(slider_type: &str, column: &str) {
    let (database, api) = (StateDatabase::with_dedicated_server(), start_flaky_api());
    database.execute_sql(
        "CREATE TABLE signups (id serial PRIMARY KEY, \"user\" text, created timestamp DEFAULT now());
         CREATE INDEX ON signups (created)",
    );
    let environment = TestEnvironment::new(&format!(
        "name = signups, interval = 100 ms, connection.url = \"{}\"
         query = \"SELECT * FROM signups WHERE {column} > {{{column}}}\"
         sliderType = {slider_type}, sliderColumn = {column}, start = beginning
         {MAPPER}event-mapper.params {{ type = name, values {{ id = id }} }}\n{}",
        database.url,
        api.build_target_block("")
    ));
    let script = environment.write_file("writer.sql", WRITER_SCRIPT);
    let start_writer = || {
        let mut pgbench = Command::new("pgbench");
        pgbench.args(["-n", "-c", "8", "-R", "250", "-T", "3600", "-f"]).arg(&script).arg(database.url.as_str());
        ChildProcess(pgbench.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    };
    let mut writer = start_writer();
    let restart_database_periodically = |run_index| {
        if run_index % 8 == 5 {
            database.control_server("stop");
            database.control_server("start");
            writer = start_writer();
        }
    };
    let kill_times = run_kill_loop(&environment, 800, || api.get_event_count(), restart_database_periodically);
    writer.kill_process();
    database.execute_sql("LOCK TABLE signups; SELECT 1");
    environment.run_once().assert_exit_code(0);
    let ids = database.execute_sql("SELECT id FROM signups").lines().map(|id| id.parse().unwrap()).collect();
    assert_delivery_guarantee(&api, &environment, &kill_times, ids);
}

#[test]
fn numeric_slider_loses_no_rows_despite_kills() {
    run_soak_test("numericColumn", "id");
}

#[test]
fn date_slider_loses_no_rows_despite_kills() {
    run_soak_test("dateColumn", "created");
}
