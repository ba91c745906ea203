//! Tests sliders with equal values, future dates, updates and identical rows.

use chrono::{Datelike, TimeDelta, Timelike, Utc};

use super::{ALL_ROWS_QUERY, DATE_SLIDER, ID_SLIDER, SHORT_LOOKBACK, SqlFixture, create_table, insert_rows_at};
use crate::support::api::MockResponse;
use crate::support::database::{Database, Engine};
use crate::support::wait_until;
use crate::test_all_databases;

test_all_databases!(
    restart_within_50_000_equal_timestamps_causes_no_loss_or_duplicates,
    restart_within_backlog_causes_no_loss_or_duplicates,
    new_row_with_current_max_slider_value_is_delivered,
    future_dated_rows_are_delivered_once_without_advancing_start,
    microsecond_timestamps_cause_no_loss_or_duplicates,
    update_emits_no_event_with_creation_time_slider,
    last_update_with_equal_timestamp_is_delivered,
    identical_rows_each_emit_one_event,
    join_emits_one_event_per_child_row,
    slider_behind_database_clock_is_reported_and_loses_no_rows,
    rows_later_than_lookback_are_reported,
    rows_below_outlier_id_are_reported,
);

fn assert_restart_delivers_rows_once(fixture: &SqlFixture, row_count: usize) {
    fixture.fail_after_events(row_count / 2);
    let agent = fixture.environment.start_agent();
    fixture.environment.wait_for_log("returned 503");
    agent.stop_process();
    assert!((1..row_count).contains(&fixture.api.get_event_count()));
    fixture.api.set_handler(|_| MockResponse::new_ok());
    fixture.run_once();
    fixture.assert_rows_sent(0..row_count);
}

fn restart_within_50_000_equal_timestamps_causes_no_loss_or_duplicates(db: &Database) {
    create_table(db, "$STAMP");
    insert_rows_at(db, 0..50_000, "'2020-05-01 10:00:00'");
    assert_restart_delivers_rows_once(&SqlFixture::new(db, &[ALL_ROWS_QUERY, DATE_SLIDER]), 50_000);
}

fn restart_within_backlog_causes_no_loss_or_duplicates(db: &Database) {
    create_table(db, "$STAMP");
    db.insert_rows("t (n, created)", 0..6000, |n| format!("{n}, '2020-05-01 10:{:02}:{:02}'", n % 59, n % 7));
    assert_restart_delivers_rows_once(&SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER]), 6000);
    assert_restart_delivers_rows_once(
        &SqlFixture::new(db, &[ALL_ROWS_QUERY, DATE_SLIDER, "query = \"SELECT n, note, created FROM t\""]),
        6000,
    );
    assert_restart_delivers_rows_once(&SqlFixture::new(db, &["query = \"SELECT * FROM t\", sliderType = none"]), 6000);
}

fn new_row_with_current_max_slider_value_is_delivered(db: &Database) {
    create_table(db, "date");
    insert_rows_at(db, 0..2, "CURRENT_DATE");
    let fixture =
        SqlFixture::new(db, &["query = \"SELECT * FROM t WHERE created > {created}\"", DATE_SLIDER, SHORT_LOOKBACK]);
    fixture.run_once();
    let _agent = fixture.environment.start_agent();
    for n in 2..4 {
        insert_rows_at(db, n..n + 1, "CURRENT_DATE");
        fixture.wait_for_low_watermark(n - 1);
    }
    fixture.assert_rows_sent(2..4);
}

fn future_dated_rows_are_delivered_once_without_advancing_start(db: &Database) {
    for (column_type, now_expression) in [("$STAMP", "$NOW"), ("date", "CURRENT_DATE")] {
        db.execute_sql("DROP TABLE IF EXISTS t");
        create_table(db, column_type);
        insert_rows_at(db, 0..1, "'2020-01-01'");
        insert_rows_at(db, 1..3, "'2099-01-01'");
        let fixture = SqlFixture::new(db, &["query = \"SELECT * FROM t\"", DATE_SLIDER, SHORT_LOOKBACK]);
        let _agent = fixture.environment.start_agent();
        fixture.wait_for_low_watermark(2);
        for n in 3..5 {
            insert_rows_at(db, n..n + 1, now_expression);
            fixture.wait_for_low_watermark(n);
        }
        fixture.assert_rows_sent(1..5);
    }
}

fn microsecond_timestamps_cause_no_loss_or_duplicates(db: &Database) {
    create_table(db, "$STAMP");
    let fixture = SqlFixture::new(
        db,
        &[ALL_ROWS_QUERY, DATE_SLIDER, "lookback = 0, query = \"SELECT * FROM t WHERE created > {created} LIMIT 4\""],
    );
    // SQLite compares these as text, in which every space sorts before any T.
    let format_row =
        |n: usize| format!("{n}, '2020-05-0{}{}10:00:00.{:06}'", 1 + n / 25, [" ", "T", "T"][n % 3], n % 25);
    for rows in [0..20, 20..21, 21..40, 40..41] {
        db.insert_rows("t (n, created)", rows, format_row);
        fixture.run_once();
    }
    fixture.run_once();
    fixture.assert_rows_sent(0..41);
}

fn update_emits_no_event_with_creation_time_slider(db: &Database) {
    create_table(db, "$STAMP");
    insert_rows_at(db, 0..3, "$NOW");
    let build_alias_settings =
        |name| format!("query = \"SELECT id, n, note, created AS {name} FROM t\"\n{DATE_SLIDER}sliderColumn = {name}");
    for slider in [ID_SLIDER, DATE_SLIDER, &build_alias_settings("credited_at"), &build_alias_settings("exchange_time")]
    {
        let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, slider]);
        fixture.run_once();
        db.execute_sql(&format!("UPDATE t SET note = 'edit {}'", slider.len()));
        fixture.run_once();
        fixture.assert_rows_sent(0..3);
    }
}

fn last_update_with_equal_timestamp_is_delivered(db: &Database) {
    db.execute_sql("CREATE TABLE t (n int PRIMARY KEY, note varchar(9), unmapped int, updated_at $STAMP)");
    db.execute_sql("INSERT INTO t VALUES (1, 'a', 0, '2020-05-01 10:00:00')");
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, "sliderType = dateColumn, sliderColumn = updated_at"]);
    fixture.run_once();
    for assignment in ["note = 'b'", "unmapped = 1", "note = 'a'", "updated_at = '2020-05-01 10:00:01'"] {
        db.execute_sql(&format!("UPDATE t SET {assignment}"));
        fixture.run_once();
    }
    assert_eq!(fixture.api.get_event_values("/data/note"), ["a", "b", "a", "a"]);
}

fn identical_rows_each_emit_one_event(db: &Database) {
    db.execute_sql("CREATE TABLE t (n int, note varchar(9), created $STAMP)");
    let fixtures = ["", "keyColumns = [note]"].map(|key| SqlFixture::new(db, &[ALL_ROWS_QUERY, DATE_SLIDER, key]));
    for n in [7, 7, 8, 7] {
        db.insert_rows("t", 0..2, |_| format!("{n}, 'same', '2020-05-01 10:00:00'"));
        fixtures.iter().for_each(|fixture| drop(fixture.run_once()));
    }
    for fixture in fixtures {
        assert_eq!(fixture.api.get_event_values("/data/id"), ["7", "7", "7", "7", "8", "8", "7", "7"]);
    }
}

fn join_emits_one_event_per_child_row(db: &Database) {
    db.execute_sql("CREATE TABLE parent (id int PRIMARY KEY, note varchar(9))");
    db.execute_sql("CREATE TABLE child (id int PRIMARY KEY, parent int, n int)");
    db.execute_sql("INSERT INTO parent VALUES (1, 'p')");
    let query = "query = \"SELECT * FROM parent p JOIN child c ON c.parent = p.id WHERE p.id > {parent_id}\"";
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, query, "sliderType = numericColumn, sliderColumn = parent_id"]);
    for rows in [0..3, 3..4] {
        db.execute_sql("DELETE FROM child");
        db.insert_rows("child", rows, |n| format!("{n}, 1, {n}"));
        fixture.run_once();
    }
    fixture.assert_rows_sent(0..4);
}

fn format_time_with_offset(offset_hours: i64) -> String {
    (Utc::now() + TimeDelta::hours(offset_hours)).format("'%Y-%m-%d %H:%M:%S%.6f'").to_string()
}

fn slider_behind_database_clock_is_reported_and_loses_no_rows(db: &Database) {
    create_table(db, "$STAMP");
    insert_rows_at(db, 0..1, &format_time_with_offset(-3));
    let fixture = SqlFixture::new(db, &["query = \"SELECT * FROM t\"", DATE_SLIDER]);
    fixture
        .run_command("check")
        .assert_exit_code(0)
        .assert_output_contains("3 h behind the database's clock")
        .assert_output_contains("`sliderTimezone`");
    let agent = fixture.environment.start_agent();
    fixture.wait_for_poll();
    insert_rows_at(db, 1..2, &format_time_with_offset(-3));
    fixture.environment.wait_for_log("behind the database's clock. Fix: if the application writes another zone's time");
    fixture.api.wait_for_events(1);
    agent.stop_process();
    fixture.assert_rows_sent([1]);

    insert_rows_at(db, 2..3, &format_time_with_offset(9));
    fixture.run_command("check").assert_exit_code(0).assert_output_contains("ahead of the database's clock");
    fixture.write_config(db, &[ALL_ROWS_QUERY, DATE_SLIDER, "sliderTimezone = Asia/Tokyo"]);
    fixture.run_command("check").assert_exit_code(0).assert_output_contains("the newest row has created = ");
}

fn rows_later_than_lookback_are_reported(db: &Database) {
    create_table(db, "$STAMP");
    insert_rows_at(db, 0..1, "$NOW");
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, DATE_SLIDER, SHORT_LOOKBACK]);
    let _agent = fixture.environment.start_agent();
    fixture.wait_for_low_watermark(1);
    // A row inserted before the first count is included in the baseline count, so this inserts rows repeatedly.
    let mut row_count = 1;
    wait_until("the log reports a late row", || {
        insert_rows_at(db, row_count..row_count + 1, &format_time_with_offset(-3));
        row_count += 1;
        fixture.environment.read_log().contains("appeared below created = ")
    });
    let log = fixture.environment.read_log();
    assert!(log.contains("raise `lookback`"));
    let command = log.split("`rowcast ").nth(1).unwrap().split('`').next().unwrap();
    fixture.run_command(command).assert_exit_code(0);
    fixture.api.wait_for_events(row_count + 1);
}

fn rows_below_outlier_id_are_reported(db: &Database) {
    create_table(db, "$STAMP");
    db.execute_sql("INSERT INTO t (id, n) VALUES (1, 0), (999999999, 1)");
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER, SHORT_LOOKBACK]);
    let _agent = fixture.environment.start_agent();
    fixture.wait_for_low_watermark(2);
    wait_until("the log reports a late row", || {
        db.execute_sql("INSERT INTO t (id, n) SELECT count(*), 2 FROM t");
        fixture.environment.read_log().contains("appeared below id = 999999999")
    });
}

#[test]
fn end_of_daylight_saving_time_causes_no_loss_or_duplicates() {
    // Defines a time zone whose daylight saving time ends in 4 seconds.
    let transition_time = Utc::now() + TimeDelta::seconds(4);
    let local_time = transition_time + TimeDelta::hours(1);
    let (day, time) =
        (local_time.ordinal0(), format!("{}:{:02}:{:02}", local_time.hour(), local_time.minute(), local_time.second()));
    let zone = format!("WIN0SUM,{}/0,{day}/{time}", (day + 265) % 365);
    let db = Database::new(Engine::Postgres);
    db.execute_sql(&format!("ALTER DATABASE {} SET timezone = '{zone}'", db.name));
    create_table(&db, "$STAMP");
    let fixture = SqlFixture::new(&db, &[ALL_ROWS_QUERY, DATE_SLIDER, SHORT_LOOKBACK]);
    let _agent = fixture.environment.start_agent();
    let (mut session, mut row_count) = (db.open_session(), 0);
    wait_until("daylight saving time has ended", || {
        session.execute_sql(&format!("INSERT INTO t (n, created) VALUES ({row_count}, now() AT TIME ZONE '{zone}')"));
        row_count += 1;
        Utc::now() > transition_time + TimeDelta::seconds(1)
    });
    fixture.api.wait_for_events(row_count);
    fixture.wait_for_poll();
    fixture.assert_rows_sent(0..row_count);
}
