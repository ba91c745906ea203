//! Tests that the union of all pages equals the query result, for any time format, equal values and page size.

use std::process::Command;

use chrono::{DateTime, FixedOffset, TimeDelta, Utc};
use fastrand::Rng;

use super::{
    ALL_ROWS_QUERY, DATE_SLIDER, LAST_SCHEDULE_SLIDER, SHORT_LOOKBACK, SqlFixture, create_table, insert_rows_at,
};
use crate::support::database::{Database, Engine};
use crate::support::environment::CommandOutput;
use crate::support::rows::get_accepted_ids;
use crate::test_all_databases;

test_all_databases!(union_of_pages_equals_query_result, start_at_beginning_includes_minimum_values);

const TIME_FORMAT_COUNT: usize = 14;

/// Returns a SQLite literal for `time`, which has millisecond precision. If the format at `format_index` cannot
/// represent `time`, uses a more precise format.
fn format_literal(time: DateTime<Utc>, format_index: usize, random: &mut Rng) -> String {
    let millis = time.timestamp_millis();
    let offset = FixedOffset::east_opt(random.choice([-12 * 3600, -5 * 3600, 19_800, 14 * 3600]).unwrap()).unwrap();
    let (format_utc, format_local) = (
        |format| format!("'{}'", time.format(format)),
        |format| format!("'{}'", time.with_timezone(&offset).format(format)),
    );
    match format_index {
        0 if millis % 86_400_000 == 0 => format_utc("%F"),
        1 if millis % 60_000 == 0 => format_utc("%FT%RZ"),
        0 | 2 => format_utc("%F %T%.f"),
        1 | 3 => format_utc("%FT%T%.3fZ"),
        4 => format_utc("%FT%T%.9f000"),
        5 => format_local("%F %T%.f%:z"),
        6 => format_local("%FT%T%.6f%z"),
        7 => format_local("%F %T%.f %z ZONE m=+1.5"),
        8 => (millis as f64 / 1000.0).to_string(),
        9 => millis.to_string(),
        10 => (millis * 1000).to_string(),
        11 => (millis * 1_000_000).to_string(),
        12 => format!("julianday({})", format_utc("%F %T%.3f")),
        _ => format_utc("%Ft%T%.fz"),
    }
}

fn union_of_pages_equals_query_result(db: &Database) {
    let column_types: &[&str] = match db.engine {
        Engine::Sqlite => &["TIMESTAMP", "", "TEXT", "INTEGER"],
        Engine::Postgres => &["timestamp", "timestamptz", "timestamp(3)"],
        Engine::SqlServer => &["datetime2", "datetimeoffset", "datetime2(3)"],
        Engine::MariaDb | Engine::MySql => &["datetime(6)", "timestamp(3) NULL", "datetime(3)"],
    };
    let seed_count = if db.engine == Engine::Sqlite { 2 * TIME_FORMAT_COUNT } else { 6 };
    for seed in 0..seed_count {
        let mut random = Rng::with_seed(seed as u64);
        db.execute_sql("DROP TABLE IF EXISTS t");
        let column_type = random.choice(column_types).unwrap();
        let mut format_indexes = vec![seed % TIME_FORMAT_COUNT];
        format_indexes.extend((0..seed / TIME_FORMAT_COUNT * 4).map(|_| random.usize(..TIME_FORMAT_COUNT - 1)));
        // A TEXT column would round a Julian day to 15 digits.
        format_indexes
            .iter_mut()
            .filter(|format_index| *column_type == "TEXT" && **format_index == 12)
            .for_each(|format_index| *format_index = 9);
        create_table(db, column_type);

        let midnight: DateTime<Utc> = "2020-05-01T00:00:00Z".parse().unwrap();
        let mut create_time = || {
            let step = random.choice([1, 250, 1000, 60_000, 5 * 3_600_000, 86_400_000]).unwrap();
            midnight + TimeDelta::milliseconds(step * random.i64(-3..4))
        };
        let times: Vec<DateTime<Utc>> = (0..80).map(|_| create_time()).collect();
        let format_row = |time: &DateTime<Utc>| {
            let format_index = if db.engine == Engine::Sqlite { *random.choice(&format_indexes).unwrap() } else { 2 };
            format_literal(*time, format_index, &mut random)
        };
        let literals: Vec<String> = times.iter().map(format_row).collect();
        db.insert_rows("t (n, created)", 0..times.len(), |n| format!("{n}, {}", literals[n]));

        let start = random.bool().then_some(times[0]);
        let condition = if random.bool() { "WHERE created > {created}" } else { "" };
        let settings = format!(
            "query = \"SELECT * FROM t {condition} LIMIT {}\", start = \"{}\", lookback = 0",
            random.choice([2, 3, 7, 500]).unwrap(),
            start.map_or("beginning".into(), |start| start.to_rfc3339())
        );
        let fixture = SqlFixture::new(db, &[DATE_SLIDER, &settings]);
        fixture.run_once();
        fixture.run_once();
        let mut actual = get_accepted_ids(&fixture.api);
        actual.sort();
        let expected: Vec<usize> = (0..times.len()).filter(|n| Some(times[*n]) > start).collect();
        assert_eq!(actual, expected, "seed {seed}, type {column_type}, format indexes {format_indexes:?}, {settings}");
    }
}

fn start_at_beginning_includes_minimum_values(db: &Database) {
    create_table(db, "$STAMP");
    let (setup, min_value) = match db.engine {
        Engine::Postgres => ("", "-infinity"),
        Engine::SqlServer => ("", "0001-01-01"),
        Engine::Sqlite => ("", "0000-00-00 00:00:00"),
        Engine::MariaDb | Engine::MySql => ("SET sql_mode = '';", "0000-00-00"),
    };
    db.execute_sql(&format!(
        "{setup} INSERT INTO t (n, created) VALUES (0, '{min_value}'), (1, '0001-01-01'), (2, '2020-01-01'), (3, NULL)"
    ));
    for settings in [
        DATE_SLIDER,
        &format!("{DATE_SLIDER}query = \"SELECT * FROM t WHERE created > {{created}}\""),
        LAST_SCHEDULE_SLIDER,
    ] {
        let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, settings]);
        fixture.run_once();
        fixture.run_once();
        fixture.assert_rows_sent(0..3);
    }
}

fn format_current_time(offset_hours: i32) -> String {
    format!("'{}'", Utc::now().with_timezone(&FixedOffset::east_opt(offset_hours * 3600).unwrap()).to_rfc3339())
}

#[test]
fn new_sqlite_time_format_is_delivered_while_running() {
    let db = Database::new(Engine::Sqlite);
    create_table(&db, "$STAMP");
    insert_rows_at(&db, 9..10, &format_current_time(3));
    let slider = format!("{DATE_SLIDER}query = \"SELECT * FROM t WHERE created > {{created}}\"");
    let zoned_slider = format!("{slider}, sliderTimezone = America/Lima");
    let fixtures = [slider.as_str(), &zoned_slider, LAST_SCHEDULE_SLIDER]
        .map(|settings| SqlFixture::new(&db, &[settings, SHORT_LOOKBACK]));
    let _agents = fixtures.each_ref().map(|fixture| fixture.environment.start_agent());
    fixtures.iter().for_each(SqlFixture::wait_for_poll);
    for n in 0..4 {
        let literals =
            [format_current_time(0), format_current_time(-8), format_current_time(9), "unixepoch('subsec')".into()];
        insert_rows_at(&db, n..n + 1, &literals[n]);
        fixtures.iter().for_each(|fixture| fixture.api.wait_for_events(n + 1));
    }
    for fixture in &fixtures {
        fixture.wait_for_poll();
        fixture.assert_rows_sent(0..4);
    }
}

/// The archive contains a table and the state that release 0.1.0 wrote after sending rows 0 to 5. That release ignored
/// UTC offsets, so its position is the local time 12:00, and rows 6 and 7 reach it only if their offsets are ignored.
#[test]
fn legacy_position_without_utc_offsets_causes_no_loss_or_duplicates() {
    let fixture = SqlFixture::new(
        &Database::new(Engine::Sqlite),
        &[ALL_ROWS_QUERY, DATE_SLIDER, "connection.url = \"sqlite:shop.db\""],
    );
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/sql/ignored-offsets.tar.gz");
    CommandOutput::from_command(
        Command::new("tar").args(["--no-same-owner", "-xzf", archive, "-C"]).arg(fixture.environment.get_root()),
    )
    .assert_exit_code(0);
    let rows = "(6, '2026-05-01T12:00:00+03:00'), (7, '2026-05-01T12:30:00+03:00'), (8, '2026-05-01T13:00:00-05:00')";
    let database = rusqlite::Connection::open(fixture.environment.resolve_path("shop.db")).unwrap();
    database.execute_batch(&format!("INSERT INTO t (n, created) VALUES {rows}")).unwrap();
    fixture.run_once();
    fixture.run_once();
    fixture.assert_rows_sent(6..9);
}

#[test]
fn unknown_sqlite_time_format_holds_until_corrected() {
    let db = Database::new(Engine::Sqlite);
    create_table(&db, "$STAMP");
    insert_rows_at(&db, 0..1, "$NOW");
    let fixtures =
        [DATE_SLIDER, LAST_SCHEDULE_SLIDER].map(|settings| SqlFixture::new(&db, &[ALL_ROWS_QUERY, settings]));
    fixtures.iter().for_each(|fixture| drop(fixture.run_once()));
    insert_rows_at(&db, 1..2, "'01/05/2026'");
    fixtures.iter().for_each(|fixture| {
        drop(fixture.environment.run_once().assert_exit_code(1).assert_output_contains("\"01/05/2026\""))
    });
    db.execute_sql("UPDATE t SET created = $NOW WHERE n = 1");
    for fixture in fixtures {
        fixture.run_once();
        fixture.assert_rows_sent(0..2);
    }
}
