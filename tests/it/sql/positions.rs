//! Tests the start position, the effect of configuration changes on the stored position, and the `offsets` command.

use super::{ALL_ROWS_QUERY, DATE_SLIDER, ID_SLIDER, SqlFixture, create_table, insert_rows_at};
use crate::support::database::Database;
use crate::test_all_databases;

test_all_databases!(
    default_start_is_position_at_first_run,
    start_is_exclusive_unless_query_bound_is_inclusive,
    changed_query_or_start_preserves_position,
    changed_slider_or_database_is_rejected_until_reset,
    renamed_listener_is_rejected_until_offsets_move,
    offsets_command_reports_resent_and_skipped_row_counts,
);

const DEFAULT_START_QUERY: &str = "query = \"SELECT * FROM t\"";

fn default_start_is_position_at_first_run(db: &Database) {
    create_table(db, "$STAMP");
    let empty_table_fixture = SqlFixture::new(db, &[DEFAULT_START_QUERY, ID_SLIDER]);
    empty_table_fixture.run_once();
    insert_rows_at(db, 0..2, "$NOW");
    let fixtures = [ID_SLIDER, DATE_SLIDER].map(|slider| SqlFixture::new(db, &[DEFAULT_START_QUERY, slider]));
    fixtures.iter().for_each(|fixture| drop(fixture.run_once()));
    insert_rows_at(db, 2..4, "$NOW");
    for fixture in fixtures {
        fixture.run_once();
        fixture.assert_rows_sent(2..4);
        fixture
            .run_command("offsets reset")
            .assert_exit_code(0)
            .assert_output_contains("resends 2 rows and skips 0 rows");
        fixture.run_once();
        assert_eq!(fixture.api.get_event_count(), 4);
    }
    empty_table_fixture.run_once();
    empty_table_fixture.assert_rows_sent(0..4);
}

fn start_is_exclusive_unless_query_bound_is_inclusive(db: &Database) {
    create_table(db, "$STAMP");
    db.insert_rows("t (n, created)", 1..5, |n| format!("{n}, '2020-05-01 1{n}:00:00'"));
    for (slider, condition, start, first_id) in [
        (ID_SLIDER, "id > {id}", "2", 3),
        (ID_SLIDER, "id >= {id}", "2", 2),
        (DATE_SLIDER, "created > {created}", "2020-05-01 12:00", 3),
        (DATE_SLIDER, "created >= {created}", "2020-05-01T15:00:00+03:00", 2),
    ] {
        let fixture = SqlFixture::new(
            db,
            &[slider, &format!("query = \"SELECT * FROM t WHERE {condition}\", start = \"{start}\"")],
        );
        fixture.run_once();
        fixture.assert_rows_sent(first_id..5);
    }
}

fn deliver_three_rows(db: &Database) -> SqlFixture {
    create_table(db, "$STAMP");
    insert_rows_at(db, 0..3, "$NOW");
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER]);
    fixture.run_once();
    fixture
}

fn changed_query_or_start_preserves_position(db: &Database) {
    let fixture = deliver_three_rows(db);
    insert_rows_at(db, 3..5, "$NOW");
    fixture.write_config(db, &[ID_SLIDER, "query = \"SELECT n, note, id FROM t WHERE id > {id}\", start = 4"]);
    fixture.run_once();
    fixture.assert_rows_sent(0..5);
    assert!(fixture.environment.read_log().contains("`start` no longer applies"));
}

fn changed_slider_or_database_is_rejected_until_reset(db: &Database) {
    let fixture = deliver_three_rows(db);
    let other_database = Database::new(db.engine);
    create_table(&other_database, "$STAMP");
    db.execute_sql("CREATE TABLE u (id $SERIAL, n int, note varchar(9))");
    for (db, changed_setting) in [(&other_database, ""), (db, "query = \"SELECT * FROM u\""), (db, DATE_SLIDER)] {
        fixture.write_config(db, &[ALL_ROWS_QUERY, ID_SLIDER, changed_setting]);
        fixture
            .environment
            .run_once()
            .assert_exit_code(1)
            .assert_output_contains("the stored position is for t.id")
            .assert_output_contains("`rowcast offsets reset rows`");
    }
    fixture.run_command("offsets reset").assert_exit_code(0).assert_output_contains("3 rows will be sent");
    fixture.run_once();
    assert_eq!(fixture.api.get_event_count(), 6);
}

fn renamed_listener_is_rejected_until_offsets_move(db: &Database) {
    let fixture = deliver_three_rows(db);
    insert_rows_at(db, 3..4, "$NOW");
    fixture.write_config(db, &[ALL_ROWS_QUERY, ID_SLIDER, "name = renamed"]);
    fixture.environment.run_once().assert_exit_code(1).assert_output_contains("rowcast offsets move rows renamed");
    fixture.run_command("offsets move rows renamed").assert_exit_code(0);
    fixture.run_once();
    fixture.assert_rows_sent(0..4);
}

fn offsets_command_reports_resent_and_skipped_row_counts(db: &Database) {
    let fixture = deliver_three_rows(db);
    fixture.run_command("offsets show").assert_exit_code(0).assert_output_contains("rows: id = 3");
    fixture
        .run_command("offsets set rows soon")
        .assert_exit_code(1)
        .assert_output_contains("use a number, or beginning");
    insert_rows_at(db, 3..8, "$NOW");
    fixture
        .run_command("offsets set rows 6")
        .assert_exit_code(0)
        .assert_output_contains("resends 0 rows and skips 3 rows");
    let _agent = fixture.environment.start_agent();
    fixture.api.wait_for_events(5);
    fixture.assert_rows_sent([0, 1, 2, 6, 7]);
    fixture
        .run_command("offsets set rows 4")
        .assert_exit_code(0)
        .assert_output_contains("resends 4 rows and skips 0 rows");
    fixture.api.wait_for_events(9);
}
