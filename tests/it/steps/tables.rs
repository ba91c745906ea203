//! Steps applied to the rows of a SQL source.

use serde_json::json;

use super::*;
use crate::support::database::{Database, Engine};

#[test]
fn table_rows_pass_through_steps_and_running_agent_replays_with_edited_steps() {
    let (api, database) = (MockApi::new(), Database::new(Engine::Sqlite));
    database.execute_sql("CREATE TABLE orders (number INTEGER PRIMARY KEY, csv BLOB)");
    database.execute_sql("INSERT INTO orders VALUES (1, NULL), (2, CAST('7,3' || char(10) || '8,few' AS BLOB))");
    let build_table_config = |qty: &str| {
        format!(
            r#"name = orders, interval = 100 ms, {}
            query = "SELECT * FROM orders", sliderType = numericColumn, sliderColumn = number, start = beginning
            target {{ type = http, url = "{}", body {{ id = "{{id}}", order = "{{order}}", qty = "{{qty}}" }} }}
            steps = [
              {{ filter = "has(row.csv)" }}
              {{ rename {{ order = number }} }}
              {{ compute {{ csv = "string(base64.decode(csv))" }} }}
              {{ split-csv {{ key = csv, columns = [{{ name = id, index = 0, idColumn = true }}, {{ name = qty, index = 1 }}] }} }}
              {{ compute {{ qty = "{qty}" }} }}
            ]"#,
            database.build_connection_block(),
            api.get_url()
        )
    };
    let environment = TestEnvironment::new(&build_table_config("qty * 2"));
    let agent = environment.start_agent();
    environment.wait_for_log("1 row sent, 1 dead-lettered, 1 filtered out");
    assert_dead_letters(&environment, &[("orders number = 2, csv line 2 (id = 8)", "not a number")]);
    environment.write_config(&build_table_config("qty"));
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
    agent.stop_process();
    assert_eq!(
        api.get_accepted_events(),
        [json!({"id": "7", "order": 2, "qty": 6}), json!({"id": "8", "order": 2, "qty": "few"})]
    );
}
