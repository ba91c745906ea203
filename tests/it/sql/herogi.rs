//! Tests the SQL examples in Herogi's listener documentation. Adds the `creation_date` column that its table omits.

use serde_json::{Value, json};

use crate::support::api::MockApi;
use crate::support::database::Database;
use crate::support::environment::TestEnvironment;
use crate::test_all_databases;

test_all_databases!(mapped_empty_and_absent_params_produce_documented_events, missing_slider_column_is_reported);

fn create_environment(db: &Database, api: &MockApi, query: &str, params: &str) -> TestEnvironment {
    let mapper = crate::support::rows::build_herogi_mapper(params);
    TestEnvironment::new(&format!(
        r#"name = "listener"
           interval = 5 seconds
           {}
           connection {{ driver = com.mysql.jdbc.Driver }}
           query = "{query}"
           sliderType = "dateColumn"
           sliderColumn = "creation_date"
           start = "2009-12-12T00:00:00"
           {mapper}
           {}"#,
        db.build_connection_block(),
        api.build_target_block("concurrency = 1")
    ))
}

fn mapped_empty_and_absent_params_produce_documented_events(db: &Database) {
    db.execute_sql("CREATE TABLE users (username varchar(20), fullname varchar(20), age int, creation_date $STAMP)");
    db.execute_sql(
        "INSERT INTO users VALUES ('old', 'Too Old', 99, '2009-12-11 00:00:00'),
         ('funkyeng', 'Chris', 29, '2020-01-01 10:00:00'), ('td', 'Tyler Durden', 34, '2020-01-02 10:00:00')",
    );
    let users =
        [("funkyeng", "Chris", "29", "2020-01-01T10:00:00"), ("td", "Tyler Durden", "34", "2020-01-02T10:00:00")];
    let build_event = |session: &str, data: Value| json!({"sessionId": session, "scenarioNames": ["scenario1", "scenario2"], "eventName": "registerEvent", "data": data});
    let mapped_events = users.map(|(user, name, age, _)| build_event(user, json!({"p1": name, "p2": age})));
    let all_column_events = users.map(|(user, name, age, creation_date)| {
        build_event(
            user,
            json!({"users_username": user, "users_fullname": name, "users_age": age, "users_creation_date": creation_date}),
        )
    });
    for (params, expected_events) in [
        (
            "params {\n type = \"name\"\n values = {\n p1 = \"users_fullname\"\n p2 = \"users_age\"\n }\n }",
            mapped_events,
        ),
        ("params {\n type = \"name\"\n values = {\n\n }\n }", users.map(|(user, ..)| build_event(user, json!({})))),
        ("", all_column_events),
    ] {
        for query in
            ["SELECT * FROM users WHERE creation_date > {creation_date} ORDER BY creation_date", "SELECT * FROM users"]
        {
            let api = MockApi::new();
            let environment = create_environment(db, &api, query, params);
            assert_eq!(environment.run_command(&["preview"]).assert_exit_code(0).parse_json_lines(), expected_events);
            environment.run_once().assert_exit_code(0);
            assert_eq!(api.get_accepted_events(), expected_events);
        }
    }
}

fn missing_slider_column_is_reported(db: &Database) {
    db.execute_sql("CREATE TABLE users (username varchar(20), fullname varchar(20), age int)");
    let environment = create_environment(db, &MockApi::new(), "SELECT * FROM users", "");
    environment
        .run_once()
        .assert_exit_code(1)
        .assert_output_contains("no column \"creation_date\"; the columns found are username, fullname, age");
}
