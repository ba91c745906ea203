//! Tests the bundled SQL listeners: the demo, and the commented examples in `conf/`.

use crate::scripts::{add_scripts, run_shell};
use crate::support::api::MockApi;
use crate::support::database::{Database, Engine};
use crate::support::environment::TestEnvironment;
use crate::support::wait_until;

#[test]
fn demo_delivers_existing_and_inserted_rows() {
    let environment = TestEnvironment::new("");
    let _stop_guard = add_scripts(&environment);
    run_shell(&environment, "./start.sh --demo")
        .assert_exit_code(0)
        .assert_output_contains(r#""order":"3","item":"notebook","total":"7.50""#);
    environment.run_command(&["demo-orders", "demo/shop.db"]).assert_exit_code(0);
    wait_until("the new order arrives", || environment.read_file("run/receiver.out").contains(r#""order":"4""#));
}

#[test]
fn commented_examples_deliver_rows_with_valid_connection() {
    let default_config = include_str!("../../../conf/application.conf");
    for (name, engine, table, date_column) in
        [("orders", Engine::Postgres, "orders", "created"), ("renewals", Engine::MariaDb, "subscriptions", "renews_on")]
    {
        let (db, api) = (Database::new(engine), MockApi::new());
        db.execute_sql(&format!("CREATE TABLE {table} (customer_id int, plan text, {date_column} date)"));
        db.execute_sql(&format!("INSERT INTO {table} VALUES (7, 'team', CURRENT_DATE)"));
        let lines = default_config.lines().skip_while(|line| *line != format!("#   name = {name}"));
        let listener: Vec<&str> = lines.take_while(|line| *line != "# }").map(|line| &line[2..]).collect();
        let config = format!("{}\n{}{}", listener.join("\n"), db.build_connection_block(), api.build_target_block(""));
        TestEnvironment::new(&config).with_env("DB_PASSWORD", "replaced").run_once().assert_exit_code(0);
        assert_eq!(api.get_event_values("/sessionId"), ["7"]);
    }
}
