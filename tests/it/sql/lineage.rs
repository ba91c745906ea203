//! Tests that the delivery guarantee is derived from the base tables of the slider column, through any views.

use super::transactions::assert_late_commit_is_delivered;
use super::{ALL_ROWS_QUERY, ID_SLIDER, SHORT_LOOKBACK, SqlFixture, create_table, insert_rows_at};
use crate::support::database::{Database, Engine, decode_password};
use crate::support::dedicated_server::DedicatedServer;
use crate::support::environment::CommandOutput;
use crate::support::wait_until;

const FULL_GUARANTEE: &str = "however late it commits";
const LIMITED_GUARANTEE: &str = "commits within 60 min";

fn check_query(database: &Database, query: &str, settings: &str) -> CommandOutput {
    let query = format!("query = \"SELECT id, 1 AS n, 1 AS note FROM {query}\"");
    SqlFixture::new(database, &[ALL_ROWS_QUERY, ID_SLIDER, &query, settings]).run_command("check")
}

#[test]
fn cached_sequence_is_detected_through_views_partitions_and_inheritance() {
    let database = Database::new(Engine::Postgres);
    database.execute_sql(
        "CREATE SEQUENCE cached_ids CACHE 20;
         CREATE TABLE cached (id bigint DEFAULT nextval('cached_ids'), other serial);
         CREATE TABLE plain (id serial, cached_id bigint);
         CREATE VIEW renamed AS SELECT id AS \"Key\" FROM cached;
         CREATE VIEW nested WITH (security_barrier) AS SELECT \"Key\" AS id FROM renamed WHERE \"Key\" > 0;
         CREATE VIEW computed AS SELECT id::numeric + 0 AS id FROM cached;
         CREATE VIEW combined AS SELECT id FROM plain UNION SELECT id FROM cached;
         CREATE VIEW staged AS WITH stage AS MATERIALIZED (SELECT id FROM cached) SELECT id FROM stage;
         CREATE TABLE parent (id bigint); CREATE TABLE child (id bigint DEFAULT nextval('cached_ids')) INHERITS (parent);
         CREATE TABLE partitioned (id bigint DEFAULT nextval('cached_ids')) PARTITION BY RANGE (id);
         CREATE TABLE attached (id bigint); ALTER TABLE partitioned ATTACH PARTITION attached DEFAULT;
         CREATE VIEW joined AS SELECT plain.id FROM plain JOIN cached ON cached.id = cached_id;
         CREATE VIEW sibling AS SELECT other AS id, id AS unused FROM cached",
    );
    for relation in ["nested", "computed", "combined", "staged", "parent", "attached", "(TABLE parent OFFSET 0) q"] {
        check_query(&database, relation, "")
            .assert_exit_code(1)
            .assert_output_contains("ALTER SEQUENCE cached_ids CACHE 1");
    }
    for relation in ["joined", "sibling"] {
        check_query(&database, relation, "").assert_exit_code(0).assert_output_contains(FULL_GUARANTEE);
    }
    let fixture = SqlFixture::new(
        &database,
        &[ALL_ROWS_QUERY, ID_SLIDER, "query = \"SELECT id, 1 AS n, 1 AS note FROM nested\""],
    );
    fixture.environment.run_once().assert_exit_code(1).assert_output_contains("ALTER SEQUENCE cached_ids CACHE 1");
}

/// Creates `t`, and the foreign table `remote` that reads it.
fn create_foreign_table(database: &Database) {
    create_table(database, "$STAMP");
    database.execute_sql(&format!(
        "CREATE EXTENSION postgres_fdw;
         CREATE SERVER other FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '{}', port '{}', dbname '{}');
         CREATE USER MAPPING FOR CURRENT_USER SERVER other OPTIONS (password '{}');
         CREATE FOREIGN TABLE remote (id bigint) SERVER other OPTIONS (table_name 't')",
        database.url.host_str().unwrap(),
        database.url.port().unwrap(),
        database.name,
        decode_password(&database.url)
    ));
}

#[test]
fn postgres_full_guarantee_requires_slider_from_local_tables() {
    let database = Database::new(Engine::Postgres);
    create_foreign_table(&database);
    database.execute_sql(
        "CREATE VIEW inner_view AS SELECT id FROM remote; CREATE VIEW nested AS SELECT id FROM inner_view;
         CREATE VIEW combined AS SELECT id FROM t UNION ALL SELECT id FROM remote;
         CREATE VIEW pushed_down AS SELECT max(id) AS id FROM remote;
         CREATE TABLE partitioned (id bigint) PARTITION BY RANGE (id);
         CREATE FOREIGN TABLE shard PARTITION OF partitioned DEFAULT SERVER other OPTIONS (table_name 't');
         CREATE MATERIALIZED VIEW snapshot AS SELECT id FROM t; CREATE VIEW over_snapshot AS TABLE snapshot;
         CREATE FUNCTION list_ids() RETURNS TABLE (id bigint) LANGUAGE plpgsql AS 'BEGIN RETURN QUERY TABLE remote; END';
         CREATE VIEW enriched AS SELECT t.id FROM t JOIN remote ON remote.id = t.n",
    );
    for (relation, expected_reason) in [
        ("nested", "remote is on another server"),
        ("combined", "remote is on another server"),
        ("pushed_down", "on another server"),
        ("partitioned", "shard is on another server"),
        ("over_snapshot", "materialized view snapshot"),
        ("list_ids()", "comes from a function"),
    ] {
        check_query(&database, relation, "")
            .assert_exit_code(0)
            .assert_output_contains(LIMITED_GUARANTEE)
            .assert_output_contains(expected_reason);
    }
    check_query(&database, "enriched", "").assert_exit_code(0).assert_output_contains(FULL_GUARANTEE);
}

#[test]
fn local_transaction_is_awaited_when_lineage_is_unknown() {
    let database = Database::new(Engine::Postgres);
    create_table(&database, "$STAMP");
    database.execute_sql(
        "CREATE FUNCTION list_rows() RETURNS SETOF t LANGUAGE plpgsql AS 'BEGIN RETURN QUERY TABLE t; END'",
    );
    let mut writer = database.open_session();
    writer.execute_sql("BEGIN; INSERT INTO t (n) VALUES (0)");
    assert_late_commit_is_delivered(&database, &format!("{ID_SLIDER}query = \"SELECT * FROM list_rows()\""), || {
        writer.execute_sql("COMMIT")
    });
}

#[test]
fn last_schedule_delivers_late_row_from_foreign_table() {
    let database = Database::new(Engine::Postgres);
    create_foreign_table(&database);
    database.execute_sql("ALTER FOREIGN TABLE remote ADD n int, ADD note text, ADD created timestamp");
    database.execute_sql("CREATE VIEW v AS TABLE remote");
    let query = "sliderType = lastSchedule, query = \"SELECT * FROM v WHERE created > {lastSchedule}\"";
    let fixture = SqlFixture::new(&database, &[query, "start = beginning"]);
    fixture.run_command("check").assert_exit_code(0).assert_output_contains("remote is on another server");
    fixture.run_once();
    insert_rows_at(&database, 0..1, "now() - interval '30 minutes'");
    fixture.run_once();
    fixture.assert_rows_sent(0..1);
}

#[test]
fn running_listener_detects_view_redefined_over_cached_sequence() {
    let database = Database::new(Engine::Postgres);
    create_table(&database, "$STAMP");
    insert_rows_at(&database, 0..1, "NULL");
    database.execute_sql(
        "CREATE TABLE cached (LIKE t); ALTER TABLE cached ALTER id ADD GENERATED ALWAYS AS IDENTITY (CACHE 20)",
    );
    database.execute_sql("CREATE VIEW v AS TABLE t");
    let fixture =
        SqlFixture::new(&database, &[ALL_ROWS_QUERY, ID_SLIDER, SHORT_LOOKBACK, "query = \"SELECT * FROM v\""]);
    let _agent = fixture.environment.start_agent();
    fixture.api.wait_for_events(1);
    database.execute_sql("CREATE OR REPLACE VIEW v AS TABLE t UNION ALL TABLE cached");
    wait_until("the log reports the cached sequence", || {
        insert_rows_at(&database, 1..2, "NULL");
        fixture.environment.read_log().contains("cached_id_seq CACHE 1")
    });
}

#[test]
fn mariadb_full_guarantee_requires_slider_from_local_engines() {
    let (_server, url) = DedicatedServer::start_server("mariadb.sh", &[]);
    let database = Database::from_server(Engine::MariaDb, url);
    create_table(&database, "$STAMP");
    database.execute_sql(
        "CREATE VIEW local_view AS SELECT id FROM t; CREATE USER reader IDENTIFIED BY 'only reads';
         GRANT PROCESS ON *.* TO reader; GRANT SELECT ON local_view TO reader",
    );
    let reader_login = "connection { user = reader, password = \"only reads\" }";
    check_query(&database, "local_view", reader_login).assert_exit_code(0).assert_output_contains(FULL_GUARANTEE);

    database.execute_sql(&format!(
        "INSTALL SONAME 'ha_federatedx'; CREATE TABLE remote (id bigint) ENGINE = FEDERATED CONNECTION = '{}/t';
         CREATE VIEW inner_view AS SELECT id FROM remote;
         CREATE VIEW nested AS SELECT id FROM t UNION ALL SELECT id FROM inner_view",
        database.url
    ));
    for relation in ["remote", "inner_view", "nested"] {
        check_query(&database, relation, "")
            .assert_exit_code(0)
            .assert_output_contains(LIMITED_GUARANTEE)
            .assert_output_contains("remote uses the FEDERATED engine");
    }
    for relation in ["t", "local_view"] {
        check_query(&database, relation, "").assert_exit_code(0).assert_output_contains(FULL_GUARANTEE);
    }
    check_query(&database, "local_view", reader_login)
        .assert_exit_code(0)
        .assert_output_contains(LIMITED_GUARANTEE)
        .assert_output_contains("SHOW VIEW");
}
