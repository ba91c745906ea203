//! Export from a SQL table to a file.

use std::process::Command;

use super::*;
use crate::support::environment::CommandOutput;

fn create_full_query_environment() -> TestEnvironment {
    let environment = TestEnvironment::new(
        "name = rows\nconnection.url = \"jdbc:sqlite:shop.db\"
        query = \"SELECT * FROM users ORDER BY id\", sliderType = none
        target { type = file, destination = \"file:out?fileName=r.csv&fileExist=Override\", columns = [id, user] }",
    );
    execute_sql(&environment, "CREATE TABLE users (id INTEGER PRIMARY KEY, user TEXT)");
    environment
}

fn execute_sql(environment: &TestEnvironment, sql: &str) {
    CommandOutput::from_command(
        Command::new("sqlite3").args(["-cmd", ".timeout 60000"]).arg(environment.resolve_path("shop.db")).arg(sql),
    )
    .assert_exit_code(0);
}

fn insert_rows(environment: &TestEnvironment, ids: std::ops::Range<usize>) {
    let series = format!("generate_series({}, {})", ids.start, ids.end - 1);
    execute_sql(environment, &format!("INSERT INTO users SELECT value, 'u0' FROM {series}"));
}

#[test]
fn full_query_result_replaces_file_even_when_empty() {
    let environment = create_full_query_environment();
    insert_rows(&environment, 0..2);
    for min_id in 0..3 {
        execute_sql(&environment, &format!("DELETE FROM users WHERE id < {min_id}"));
        environment.run_once().assert_exit_code(0);
        assert_eq!(environment.read_file("out/r.csv"), build_user_csv(min_id..2, 1));
    }
}

#[test]
fn interrupted_full_query_restarts_from_first_row() {
    let environment = create_full_query_environment();
    insert_rows(&environment, 0..200_000);
    let agent = environment.start_agent();
    let has_rows =
        |name: &String| environment.resolve_path("out").join(name).metadata().is_ok_and(|file| file.len() > 0);
    wait_until("rows are written", || list_file_names(environment.resolve_path("out")).iter().any(has_rows));
    agent.stop_process();
    execute_sql(&environment, "DELETE FROM users WHERE id NOT BETWEEN 5 AND 9");
    environment.run_once().assert_exit_code(0);
    assert!(environment.read_file("out/r.csv") == build_user_csv(5..10, 1));
    assert_eq!(list_file_names(environment.resolve_path("out")), ["r.csv"]);
}
