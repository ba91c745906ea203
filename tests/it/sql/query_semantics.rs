//! Tests that paging preserves query semantics: the union of the pages equals the result, or the query is rejected.

use crate::support::api::MockApi;
use crate::support::database::{Database, Engine};
use crate::support::environment::TestEnvironment;
use crate::test_engines;

test_engines!(union_of_pages_equals_database_result:
    postgres Engine::Postgres, mariadb Engine::MariaDb, mysql Engine::MySql, sqlite Engine::Sqlite);
test_engines!(rejection_message_suggests_valid_query:
    postgres Engine::Postgres, mariadb Engine::MariaDb, mysql Engine::MySql, sqlite Engine::Sqlite);
test_engines!(start_value_is_applied_like_placeholder_value:
    postgres Engine::Postgres, mariadb Engine::MariaDb, mysql Engine::MySql, sqlite Engine::Sqlite);

/// The tests compare the first column, `v`. The slider column of each query is the name of its first placeholder.
const SAFE_QUERIES: &[&str] = &[
    "SELECT * FROM t WHERE ({id} < id AND customer > 1)",
    "SELECT * FROM t WHERE (customer = 1 AND id > {id}) OR (id >= {id} AND customer = 2)",
    "SELECT * FROM t WHERE {id} IS NULL OR id > COALESCE({id}, 0)",
    "SELECT * FROM t WHERE id BETWEEN {id} AND 30 AND CASE WHEN customer > 1 AND v > 1 THEN 1 END = 1",
    "SELECT v, created AS seen FROM t WHERE created > '{seen}'",
    "SELECT * FROM t WHERE date(created) >= date({created})",
    "SELECT length(replace('a{id}', '{id}', '')) + v AS v, '{id}' AS template, id FROM t WHERE id > {id}",
    "SELECT v, COALESCE(updated, created) AS changed FROM t WHERE updated > {changed} OR created > {changed}",
    "SELECT DISTINCT customer AS v, created FROM t WHERE created > {created}",
    "SELECT sum(v) AS v, created FROM t WHERE created > {created} GROUP BY created HAVING count(*) > 1",
    "SELECT sum(v) AS v, date(created) AS day FROM t WHERE created > {day} GROUP BY 2",
    "SELECT sum(v) AS v, max(id) AS last_id FROM t GROUP BY customer HAVING max(id) > {last_id}",
    "SELECT customer AS v, max(id) AS id FROM t WHERE id > {id} GROUP BY customer",
    "SELECT sum(amount) AS v, t.created FROM t JOIN u ON t_id = t.id WHERE t.created > {created} GROUP BY t.id",
    "SELECT sum(v) OVER w AS v, created FROM t WHERE created > {created} WINDOW w AS (PARTITION BY created)",
    "SELECT rank() OVER (PARTITION BY customer ORDER BY id DESC) AS v, id FROM t WHERE id > {id}",
    "SELECT * FROM (SELECT sum(v) OVER (ORDER BY id) AS v, id FROM t) x WHERE id > {id}",
    "SELECT * FROM (SELECT * FROM t ORDER BY id LIMIT 20) x WHERE id > {id}",
    "WITH a(v, position) AS (SELECT v, id FROM t WHERE id > {position}), b AS (SELECT * FROM a) SELECT * FROM b",
    "WITH t AS (SELECT v, id AS number FROM u JOIN (SELECT 5 AS v) five ON 1 = 1 WHERE id > {number}) SELECT * FROM t",
    "SELECT v, id FROM t WHERE id > {id} UNION ALL SELECT amount, t_id FROM u WHERE t_id > {id}",
    "SELECT v, id FROM t WHERE id > {id} EXCEPT SELECT v, id FROM t WHERE customer = 2 AND id > {id}",
    "SELECT v + COALESCE(amount, 0) AS v, t.id FROM t LEFT JOIN u ON u.t_id = t.id WHERE t.id > {id}",
    "SELECT amount AS v, u.id FROM t LEFT JOIN u ON u.t_id = t.id AND u.id > {id} WHERE u.id IS NOT NULL",
    "SELECT * FROM t JOIN u ON u.t_id = t.id WHERE u.id > {u_id}",
    "SELECT v, id FROM t JOIN u USING (id) WHERE u.id > {id}",
    "SELECT COALESCE(total, 0) AS v, t.id FROM t
     LEFT JOIN (SELECT t_id, sum(amount) AS total FROM u WHERE t_id > {id} GROUP BY t_id) s ON s.t_id = t.id",
    "SELECT * FROM t WHERE id IN (SELECT t_id FROM u WHERE t_id > {id})",
    "SELECT (SELECT max(amount) FROM u WHERE t_id = t.id AND t_id > {id} LIMIT 1) AS v, id FROM t WHERE id < 20",
];

fn get_dialect_queries(engine: Engine) -> &'static [&'static str] {
    match engine {
        Engine::Postgres => &[
            "SELECT (('{\"id\": ' || v || '}')::jsonb #>> '{id}')::int AS v, id FROM t WHERE id > '{id}'::int",
            "SELECT * FROM t WHERE id > {id} AND ('{\"t_id\": 1}'::jsonb #>> '{t_id}')::int > 0 AND 'id' = ANY('{id}')",
            "SELECT * FROM t WHERE id > {id} AND '{\"a\": 1}'::jsonb ? 'a' AND (ARRAY[1, 2])[1:customer] <> '{}'",
            "SELECT * FROM t WHERE created > '{created}'::timestamp(0) AND created >= TIMESTAMP '{created}'",
            "SELECT sum(v) AS v, date_trunc('day', created) AS day FROM t WHERE created >= {day} GROUP BY day",
            "SELECT DISTINCT ON (created) * FROM t WHERE created > {created} ORDER BY created, v",
            "SELECT DISTINCT ON (customer) * FROM t WHERE id > {id} ORDER BY customer, id DESC",
            "SELECT v + amount AS v, t.id FROM t,
             LATERAL (SELECT amount FROM u WHERE t_id = t.id ORDER BY id LIMIT 1) x WHERE t.id > {id}",
            "WITH a AS (SELECT * FROM ONLY t) (SELECT * FROM a WHERE id > {id}) UNION (SELECT * FROM a WHERE id > {id})",
            "SELECT *, COLLATION FOR ('a'::text) AS c FROM t WHERE v BETWEEN SYMMETRIC 900 AND 1 AND id > {id}",
            "SELECT sum(v) OVER w AS v, id FROM t WHERE id > {id}
             WINDOW w AS (PARTITION BY id ROWS UNBOUNDED PRECEDING EXCLUDE TIES)",
            "SELECT * FROM t WHERE updated IS DISTINCT FROM created AND id > {id}",
            "WITH RECURSIVE r(k) AS (SELECT 1 UNION SELECT k + 1 FROM r WHERE k < 3) SEARCH DEPTH FIRST BY k SET o
             SELECT t.* FROM t JOIN r ON k = customer WHERE id > {id}",
        ],
        Engine::Sqlite => &[
            "SELECT v, max(created, COALESCE(updated, created)) AS changed FROM t WHERE changed > {changed}",
            "SELECT * FROM t WHERE julianday(created) > julianday({created})",
            "SELECT sum(v) AS v, strftime('%Y-%m-%d %H:00:00', created) AS hour FROM t WHERE created > {hour} GROUP BY hour",
            "SELECT * FROM t NOT INDEXED WHERE updated NOT NULL AND v IS NOT 5 AND t.id > {id} AND v GLOB '*'",
        ],
        _ => &[
            "SELECT * FROM t WHERE created > CAST('{created}' AS DATETIME) && v DIV 2 > 0",
            "SELECT x.*, CHAR(65 USING utf8mb4) AS c FROM t x USE INDEX FOR ORDER BY (PRIMARY)
             WHERE ('a' SOUNDS LIKE 'a' AND x.id > {id}) AND v MOD 2 = 0",
            "SELECT sum(v) AS v, max(id) AS last_id FROM t GROUP BY customer HAVING last_id > {last_id}",
            "SELECT amount AS v, t.id FROM (t, u) WHERE u.id = t.id AND t.id > {id}",
        ],
    }
}

/// Pairs of a query and a substring of its expected error message.
const UNSAFE_QUERIES: &[(&str, &str)] = &[
    ("SELECT * FROM t WHERE id > {id} - 10", "inside an expression"),
    ("SELECT * FROM t WHERE id > abs('{id}') + 1", "inside an expression"),
    ("SELECT * FROM t WHERE id > {id} AND id < {id} + 1000", "not a lower bound"),
    ("SELECT v, id - {id} AS age, id FROM t", "not a lower bound"),
    ("SELECT * FROM t WHERE created > {created} OR updated > {created}", "`sliderColumn = last_change`"),
    ("SELECT * FROM t WHERE v > 1 AND (id > {id} OR customer = 1)", "operand of OR"),
    ("SELECT v, id AS customer FROM t WHERE t.customer > {customer}", "compared with t.customer"),
    ("SELECT * FROM t WHERE date(created) > {created}", "compared with date(created)"),
    ("SELECT sum(v) AS v, max(id) AS id FROM t WHERE id > {id} GROUP BY customer", "without GROUP BY id"),
    ("SELECT customer AS v, min(id) AS id FROM t WHERE id > {id} GROUP BY customer", "without GROUP BY id"),
    ("SELECT count(*) AS v, max(id) AS id FROM t WHERE id > {id}", "without GROUP BY id"),
    ("SELECT sum(v) OVER (ORDER BY id) AS v, id FROM t WHERE id > {id}", "window function"),
    ("SELECT count(*) OVER () AS v, id FROM (SELECT * FROM t WHERE id > {id}) x", "window function"),
    (
        "WITH a AS (SELECT * FROM t WHERE id > {id}), b AS (SELECT * FROM a ORDER BY id LIMIT 10) SELECT * FROM b",
        "limit",
    ),
    ("WITH a AS (SELECT * FROM t WHERE id > {id}) SELECT (SELECT count(*) FROM a) AS v, id FROM a", "compared with id"),
    (
        "WITH RECURSIVE r AS (SELECT v, id FROM t WHERE id > {id} UNION SELECT v, id + 50 FROM r WHERE id < 9)
         SELECT * FROM r",
        "compared with id",
    ),
    ("SELECT v, id FROM t WHERE id > {id} UNION SELECT amount, t_id FROM u WHERE id > {id}", "compared with id"),
    ("SELECT COALESCE(amount, 0) AS v, t.id FROM t LEFT JOIN u ON t_id = t.id AND u.id > {id}", "compared with u.id"),
    ("SELECT * FROM t WHERE EXISTS (SELECT 1 FROM u WHERE t_id = t.id AND id > {id})", "compared with id"),
    ("SELECT * FROM t JOIN u ON u.t_id = t.id WHERE t.id > {u_id}", "compared with t.id"),
    ("SELECT * FROM t WHERE id > :sql_last_value", "bind parameter :sql_last_value"),
    ("SELECT * FROM t WHERE id > ':sql_last_value'", "bind parameter ':sql_last_value'"),
    ("SELECT * FROM t WHERE id > ?", "bind parameter ?"),
    ("SELECT * FROM t WHERE id > $1", "bind parameter $1"),
];

fn get_unsafe_dialect_queries(engine: Engine) -> &'static [(&'static str, &'static str)] {
    match engine {
        Engine::Postgres => &[
            ("SELECT DISTINCT ON (customer) * FROM t WHERE id > {id} ORDER BY customer, id", "DISTINCT ON"),
            ("SELECT * FROM t WHERE created > {created} - interval '5 minutes'", "`lookback`"),
            (
                "SELECT length(COLLATION FOR ('a'::text)) + sum(v) OVER (ORDER BY id) AS v, id FROM t WHERE id > {id}",
                "window function",
            ),
        ],
        Engine::Sqlite => &[
            ("SELECT count(*) AS v, id FROM t WHERE id > {id}", "without GROUP BY id"),
            ("SELECT * FROM t WHERE created > datetime({created}, '-5 minutes')", "`lookback`"),
            ("SELECT * FROM t WHERE id > @last", "bind parameter @last"),
        ],
        _ => &[
            ("SELECT * FROM t WHERE created > DATE_SUB('{created}', INTERVAL 5 MINUTE)", "`lookback`"),
            ("SELECT * FROM t WHERE id > {id} MOD 5", "placeholder {id}"),
            ("SELECT * FROM t WHERE id > @last", "bind parameter @last"),
        ],
    }
}

/// `t` has 40 rows, with two rows per `created` value and 7 customers. `u` has 60 rows, which reference ids 1 to 25.
fn create_tables(db: &Database) {
    db.execute_sql("CREATE TABLE t (v int, id int PRIMARY KEY, customer int, created $STAMP, updated $STAMP)");
    db.execute_sql("CREATE TABLE u (id int PRIMARY KEY, t_id int, amount int)");
    db.insert_rows("t", 1..41, |id| {
        let updated_literal =
            if id % 3 == 0 { format!("'2020-06-{:02} 10:00:00'", 30 - id / 2) } else { "NULL".into() };
        let created_literal = format!("'2020-05-{:02} {:02}:30:00'", 1 + id / 6, 10 + id / 2 % 3);
        format!("{}, {id}, {}, {created_literal}, {updated_literal}", id * 37 % 101, id % 7)
    });
    db.insert_rows("u", 1..61, |id| format!("{id}, {}, {}", 1 + id * 11 % 25, id * 13 % 47));
}

fn get_slider_name(query: &str) -> &str {
    let names = query.split('{').skip(1).filter_map(|suffix| Some(suffix.split_once('}')?.0));
    { names }
        .find(|name| name.chars().all(|character| character.is_ascii_lowercase() || character == '_'))
        .unwrap_or("id")
}

fn is_time_slider(name: &str) -> bool {
    ["created", "seen", "changed", "day", "hour", "last_change"].contains(&name)
}

/// Appends `LIMIT 5` to `query`, so that the result spans several pages.
fn build_listener(db: &Database, name: &str, query: &str, slider: &str, start: &str) -> String {
    let slider_type = if is_time_slider(slider) { "dateColumn" } else { "numericColumn" };
    format!(
        "listeners += {{
            name = {name}, interval = 1 second, query = {:?}, start = \"{start}\"
            sliderType = {slider_type}, sliderColumn = {slider}
            event-mapper {{
                sessionId {{ type = name, value = v }}, scenarios {{ type = static, values = [a] }}
                name {{ type = static, value = {name} }}, params {{ type = name, values {{ v = v }} }}
            }}
            {}
        }}\n",
        format!("{query} LIMIT 5"),
        db.build_connection_block()
    )
}

/// Runs a listener for each query and slider, and compares its events with what the database returns for `start`.
fn assert_rows_match(db: &Database, queries: &[(String, String)], start: Option<&str>) {
    let api = MockApi::new();
    let listeners = queries.iter().enumerate().map(|(index, (query, slider))| {
        build_listener(db, &format!("q{index}"), query, slider, start.unwrap_or("beginning"))
    });
    TestEnvironment::new(&(api.build_target_block(super::BATCH_SETTINGS) + &listeners.collect::<String>()))
        .run_once()
        .assert_exit_code(0);
    let events = api.get_accepted_events();
    for (index, (query, slider)) in queries.iter().enumerate() {
        let value = start.unwrap_or(if is_time_slider(slider) { "2000-01-01 00:00:00" } else { "0" });
        let literal = if is_time_slider(slider) { format!("'{value}'") } else { value.to_owned() };
        // In these queries, a placeholder follows a comparison or a parenthesis, or precedes a comparison.
        let pattern =
            format!(r"(?<before>(?:[^>]>|>=|BETWEEN|TIMESTAMP|WHERE) |[^Y]\()(?:'\{{{slider}\}}'|\{{{slider}\}})");
        let substituted_query =
            regex::Regex::new(&pattern).unwrap().replace_all(query, format!("${{before}}{literal}"));
        let mut expected_values = db.query_column(&substituted_query);
        let listener_events = events.iter().filter(|event| event["eventName"] == format!("q{index}"));
        let mut actual_values: Vec<String> =
            listener_events.map(|event| event["data"]["v"].as_str().unwrap().to_owned()).collect();
        expected_values.sort();
        actual_values.sort();
        assert!(!expected_values.is_empty(), "{query}");
        assert_eq!(actual_values, expected_values, "{query}");
    }
}

fn add_sliders<'a>(queries: impl IntoIterator<Item = &'a &'a str>) -> Vec<(String, String)> {
    queries.into_iter().map(|query| (query.to_string(), get_slider_name(query).to_owned())).collect()
}

fn union_of_pages_equals_database_result(db: &Database) {
    create_tables(db);
    assert_rows_match(db, &add_sliders(SAFE_QUERIES.iter().chain(get_dialect_queries(db.engine))), None);
}

fn start_value_is_applied_like_placeholder_value(db: &Database) {
    create_tables(db);
    let queries = ["id > {id}", "id >= {id}", "{id} <= id", "id BETWEEN {id} AND 30", "id >= COALESCE({id}, 0)"]
        .map(|condition| (format!("SELECT * FROM t WHERE {condition}"), "id".to_owned()));
    assert_rows_match(db, &queries, Some("12"));
}

fn rejection_message_suggests_valid_query(db: &Database) {
    create_tables(db);
    let api = MockApi::new();
    let mut suggestions = Vec::new();
    for (query, expected_message) in UNSAFE_QUERIES.iter().chain(get_unsafe_dialect_queries(db.engine)) {
        let slider = get_slider_name(query);
        let environment = TestEnvironment::new(
            &(api.build_target_block("") + &build_listener(db, "refused", query, slider, "beginning")),
        );
        let output = environment.run_once().get_combined_output();
        assert!(output.contains(expected_message), "{query}\n{output}");
        let suggestion =
            output.split_once("write `").and_then(|(_, suffix)| suffix.split_once(" LIMIT 5`")).expect(&output).0;
        let slider = if suggestion.contains("last_change") { "last_change" } else { slider };
        suggestions.push((suggestion.to_owned(), slider.to_owned()));
    }
    assert_eq!(api.get_event_count(), 0);
    assert_rows_match(db, &suggestions, None);
}
