//! Tests of query parsing, validation and rewriting, without a database.

use sqlparser::dialect::{Dialect, MsSqlDialect, MySqlDialect, PostgreSqlDialect, SQLiteDialect};

use super::placeholders::LAST_SCHEDULE;
use super::scope::OutputColumn;
use super::slider_metadata::SliderMetadata;
use super::statement::Query;
use crate::diagnostics::Result;
use crate::sources::sql::catalog::Table;

const POSTGRES: &dyn Dialect = &PostgreSqlDialect {};
const SQL_SERVER: &dyn Dialect = &MsSqlDialect {};

fn parse_query(text: &str) -> Query {
    Query::parse(text, POSTGRES, &["id"]).unwrap()
}

/// The statement for a page above 7, with `id` as the slider.
fn build_page(text: &str, dialect: &dyn Dialect) -> Result<String> {
    let query = Query::parse(text, dialect, &["id"])?;
    query.check_pageable(dialect)?;
    let column = OutputColumn { name: "id".into(), ..OutputColumn::default() };
    let paged_query =
        query.prepare_paging(&SliderMetadata { column, table_name: None, table: &Table::default() }, dialect)?;
    Ok(paged_query.build_statement("q", Some("7"), "SELECT").split_whitespace().collect::<Vec<_>>().join(" "))
}

#[test]
fn only_placeholders_are_filled() {
    assert_eq!(
        build_page("SELECT id, 'ü {id}', '{id}' /* {id} */ FROM t\nWHERE id > {id} OR id > '{ID}'::int;", POSTGRES)
            .unwrap(),
        "WITH q AS (SELECT id, 'ü {id}', '{id}' /* {id} */ FROM t WHERE id > 7 OR id > 7 ) SELECT"
    );
    for text in ["SELECT {other}", "SELECT * FROM t WHERE id > '{other}'"] {
        assert!(Query::parse(text, POSTGRES, &["id"]).unwrap_err().message.contains("{other}"));
    }
}

#[test]
fn only_outer_order_and_limit_are_removed() {
    for (dialect, text, expected_body, expected_limit) in [
        (POSTGRES, "SELECT * FROM t LIMIT (5)", "SELECT * FROM t", Some(5)),
        (POSTGRES, "((SELECT * FROM t ORDER BY id DESC LIMIT 5 OFFSET 0));", "SELECT * FROM t", Some(5)),
        (POSTGRES, "SELECT * FROM t FETCH FIRST 5 ROWS WITH TIES", "SELECT * FROM t", Some(5)),
        (POSTGRES, "(SELECT 1 LIMIT 1) UNION (SELECT 2)", "(SELECT 1 LIMIT 1) UNION (SELECT 2)", None),
        (
            POSTGRES,
            "SELECT DISTINCT ON (a) * FROM t ORDER BY a LIMIT 5",
            "SELECT DISTINCT ON (a) * FROM t ORDER BY a",
            Some(5),
        ),
        (&MySqlDialect {}, "SELECT t.limit FROM t LIMIT 0, 9", "SELECT t.limit FROM t", Some(9)),
        (SQL_SERVER, "SELECT DISTINCT TOP (9) WITH TIES a FROM t ORDER BY a", "SELECT DISTINCT a FROM t", Some(9)),
        (SQL_SERVER, "SELECT TOP 100 PERCENT a FROM t ORDER BY a", "SELECT a FROM t", None),
        (
            SQL_SERVER,
            "SELECT TOP 1 a FROM t UNION SELECT a FROM u",
            "SELECT TOP 1 a FROM t UNION SELECT a FROM u",
            None,
        ),
    ] {
        assert_eq!(build_page(text, dialect).unwrap(), format!("WITH q AS ({expected_body} ) SELECT"));
        assert_eq!(Query::parse(text, dialect, &[]).unwrap().limit, expected_limit, "{text}");
    }
    assert_eq!(
        build_page("WITH a AS (SELECT TOP 3 * FROM t) SELECT * FROM a ORDER BY id OPTION (MAXDOP 1)", SQL_SERVER)
            .unwrap(),
        "WITH a AS (SELECT TOP 3 * FROM t), q AS (SELECT * FROM a ) SELECT OPTION (MAXDOP 1)"
    );
}

#[test]
fn validation_error_suggests_corrected_query() {
    for (dialect, text, expected_query) in [
        (POSTGRES, "SELECT * FROM t LIMIT 5 OFFSET (5)", "SELECT * FROM t"),
        (POSTGRES, "SELECT * FROM t WHERE id > {id} - 10 -- overlap", "SELECT * FROM t WHERE id > {id}"),
        (POSTGRES, "SELECT * FROM t WHERE a AND (id > {id} OR b) AND c", "SELECT * FROM t WHERE a AND c"),
        (POSTGRES, "SELECT id, {id} AS since FROM t WHERE id > {id}", "SELECT id FROM t WHERE id > {id}"),
        (POSTGRES, "SELECT t.id FROM t LEFT JOIN u ON u.id > {id}", "SELECT t.id FROM t LEFT JOIN u ON 1 = 1"),
        (POSTGRES, "SELECT *, f('password=x') FROM t WHERE id > $1", "SELECT *, f('...') FROM t WHERE id > {id}"),
        (
            &SQLiteDialect {},
            "SELECT * FROM t WHERE id > @last AND a = ?",
            "SELECT * FROM t WHERE id > {id} AND a = VALUE",
        ),
        (SQL_SERVER, "SELECT TOP 10 PERCENT * FROM t ORDER BY id", "SELECT * FROM t"),
        (SQL_SERVER, "SELECT * FROM t WHERE id > @id", "SELECT * FROM t WHERE id > {id}"),
        (
            SQL_SERVER,
            "SELECT * FROM (SELECT TOP 5 * FROM t WHERE id > {id} ORDER BY id) x",
            "SELECT * FROM (SELECT * FROM t WHERE id > {id}) x",
        ),
    ] {
        let fix = build_page(text, dialect).unwrap_err().fix;
        assert!(fix.starts_with(&format!("write `{expected_query}`")), "{fix}");
    }
}

#[test]
fn t_sql_syntax_preserves_lower_bound() {
    for text in [
        "SELECT [o].[id] FROM [dbo].[orders] AS [o] WITH (INDEX(ix), FORCESEEK) WHERE [o].[id] > {id} OPTION (RECOMPILE)",
        "SELECT id = o.number, $IDENTITY FROM shop..orders o INNER LOOP JOIN c ON c.a = o.a WHERE o.number > {id}",
        "SELECT * FROM orders FOR SYSTEM_TIME ALL AS o WHERE o.id > {id} AND o.limit - 1 > 0",
        "SELECT o.id, n.x FROM o CROSS APPLY (SELECT TOP 1 x FROM i WHERE i.o = o.id ORDER BY x) n WHERE o.id > {id}",
        "WITH XMLNAMESPACES ('urn:a' AS a) SELECT id, doc.value('(/a:b)[1]', 'int') FROM t WHERE id > CONVERT(int, {id})",
        "SELECT * FROM (SELECT TOP 100 PERCENT * FROM t WHERE id > {id} ORDER BY id) x",
    ] {
        assert!(build_page(text, SQL_SERVER).unwrap().contains("> 7"), "{text}");
    }
}

#[test]
fn limit_over_last_schedule_is_rejected() {
    let check_query = |text| Query::parse(text, POSTGRES, &[LAST_SCHEDULE]).unwrap().check_unlimited(POSTGRES);
    assert!(check_query("SELECT * FROM t WHERE a > {lastSchedule} FETCH FIRST ROW ONLY").is_err());
    assert!(
        check_query("WITH n AS (SELECT * FROM t WHERE a > {lastSchedule}) SELECT * FROM (SELECT * FROM n LIMIT 3) x")
            .is_err()
    );
    assert!(check_query("SELECT * FROM t WHERE EXISTS (SELECT 1 FROM u WHERE a > '{lastSchedule}' LIMIT 1)").is_ok());
}

#[test]
fn main_table_is_found() {
    let query = Query::parse("SELECT TOP (9) a FROM dbo.t ORDER BY a", SQL_SERVER, &[]).unwrap();
    assert_eq!((query.table.as_deref(), query.is_single_table), (Some("t"), true));
    assert!(!parse_query("WITH a AS (SELECT * FROM t) SELECT * FROM a").is_single_table);
}

#[test]
fn volatile_function_is_detected_only_in_select_list() {
    assert_eq!(parse_query("SELECT extract(day FROM a), now() FROM t").volatile_function.as_deref(), Some("now"));
    assert_eq!(parse_query("SELECT a FROM t WHERE b < now()").volatile_function, None);
}

#[test]
fn malformed_query_does_not_panic() {
    let words: Vec<&str> =
        "SELECT * FROM t WHERE id > {id} '{id}' ( ) ( ) , AND OR ON JOIN USING TOP 5 LIMIT WITH AS UNION \
        DISTINCT CASE END BETWEEN GROUP BY ORDER OPTION LOOP ? : [ ] { } ."
            .split(' ')
            .collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted_count = 0;
    for _ in 0..5000 {
        let mut text: Vec<&str> = "SELECT id FROM ( SELECT * FROM t WHERE ( id > {id} ) AND a ) x".split(' ').collect();
        for _ in 0..random.usize(1..5) {
            let index = random.usize(..text.len());
            text.splice(index..index + random.usize(..2), [words[random.usize(..words.len())]]);
        }
        text.truncate(random.usize(1..40));
        accepted_count += usize::from(build_page(&text.join(" "), [POSTGRES, SQL_SERVER][random.usize(..2)]).is_ok());
    }
    assert!((1..5000).contains(&accepted_count));
}
