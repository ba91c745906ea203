//! Tests concurrent writers. A naive `> last value` poller runs as a control, to show that the workload loses rows.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::{ALL_ROWS_QUERY, DATE_SLIDER, ID_SLIDER, MAPPER, SqlFixture, create_table, insert_rows_at};
use crate::support::database::{Database, Engine};
use crate::support::environment::CommandOutput;
use crate::support::wait_until;
use crate::test_mysql_variants;

test_mysql_variants!(sixteen_writers_with_long_transactions_lose_no_rows);

/// Calls `run_writers` while the naive poller runs, and returns the number of rows that the poller read.
fn run_with_naive_poller(
    db: &Database,
    (table, column, initial_value): (&str, &str, &str),
    run_writers: impl FnOnce(),
) -> usize {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let poller = scope.spawn(|| {
            let (mut session, mut last_value, mut row_count) = (db.open_session(), initial_value.to_owned(), 0);
            loop {
                let is_final = is_done.load(Ordering::Relaxed);
                let mut values = session
                    .query_column(&format!("SELECT {column} FROM {table} WHERE {column} > '{last_value}' ORDER BY 1"));
                row_count += values.len();
                last_value = values.pop().unwrap_or(last_value);
                if is_final {
                    return row_count;
                }
                std::thread::sleep(Duration::from_millis(200));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run_writers));
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
        poller.join().unwrap()
    })
}

fn assert_naive_poller_lost_rows(db: &Database, row_count: usize, naive_row_count: usize) {
    println!("{:?}: all {row_count} rows arrived; the naive poller lost {}", db.engine, row_count - naive_row_count);
    assert!(naive_row_count < row_count, "the workload had no late commit");
}

fn count_occurrences(rows: impl Iterator<Item = String>) -> BTreeMap<String, usize> {
    rows.fold(BTreeMap::new(), |mut counts, row| {
        *counts.entry(row).or_default() += 1;
        counts
    })
}

#[test]
fn delivered_pgbench_history_matches_psql_output() {
    let db = Database::new(Engine::Postgres);
    let run_tool = |name: &str, args: &[&str]| {
        CommandOutput::from_command(Command::new(name).args(args).arg(db.url.as_str())).assert_exit_code(0).stdout
    };
    run_tool("pgbench", &["--initialize", "--quiet"]);
    let mapper = MAPPER.replace("params { type = name, values { id = n, note = note } }", "").replace("= n ", "= aid ");
    let slider = "query = \"SELECT * FROM pgbench_history WHERE mtime > {mtime} ORDER BY mtime\"
                  sliderType = dateColumn, sliderColumn = mtime, start = beginning, lookback = 200 ms";
    let fixture = SqlFixture::new(&db, &[slider, &mapper]);
    let slow_script = fixture.environment.write_file(
        "slow.sql",
        "\\set pause random(300, 1500)\nBEGIN;\n\\sleep :pause ms\n\
         INSERT INTO pgbench_history VALUES (1, 1, 1, 0, CURRENT_TIMESTAMP, 'slow');\n\\sleep 300 ms\nEND;\n",
    );
    let _agent = fixture.environment.start_agent();
    let naive_row_count = run_with_naive_poller(&db, ("pgbench_history", "mtime", "-infinity"), || {
        let slow_script = format!("--file={}@1", slow_script.display());
        run_tool(
            "pgbench",
            &[
                "--no-vacuum",
                "--client=16",
                "--time=5",
                "--builtin=simple-update@80",
                "--builtin=tpcb-like@20",
                &slow_script,
            ],
        );
    });

    let query = "SELECT tid, bid, aid, delta, to_json(mtime) #>> '{}', filler FROM pgbench_history";
    let expected = run_tool("psql", &["-XAt", "-c", query]);
    let row_count = expected.lines().count();
    fixture.wait_for_low_watermark(row_count);
    let fields = ["tid", "bid", "aid", "delta", "mtime", "filler"];
    let format_line = |event: serde_json::Value| {
        fields.map(|field| event["data"][format!("pgbench_history_{field}")].as_str().unwrap_or_default()).join("|")
    };
    assert!(
        count_occurrences(fixture.api.get_accepted_events().into_iter().map(format_line))
            == count_occurrences(expected.lines().map(String::from))
    );
    assert_naive_poller_lost_rows(&db, row_count, naive_row_count);
}

fn sixteen_writers_with_long_transactions_lose_no_rows(db: &Database) {
    create_table(db, "$STAMP");
    let fixture = SqlFixture::new(db, &[ALL_ROWS_QUERY, ID_SLIDER, "lookback = 200 ms"]);
    let _agent = fixture.environment.start_agent();
    let run_writer = |writer_index: usize| {
        let (mut session, mut random) = (db.open_session(), fastrand::Rng::with_seed(writer_index as u64));
        for n in (0..300).map(|iteration| iteration * 16 + writer_index) {
            let delay_ms = if random.usize(..100) == 0 { random.usize(300..1200) } else { random.usize(..10) };
            session.execute_sql(&format!("BEGIN; INSERT INTO t (n) VALUES ({n})"));
            std::thread::sleep(Duration::from_millis(delay_ms as u64));
            session.execute_sql("COMMIT");
        }
    };
    let naive_row_count = run_with_naive_poller(db, ("t", "id", "0"), || {
        std::thread::scope(|scope| {
            (0..16).for_each(|writer_index| drop(scope.spawn(move || run_writer(writer_index))))
        });
    });
    fixture.wait_for_low_watermark(4800);
    fixture.assert_rows_sent(0..4800);
    assert_naive_poller_lost_rows(db, 4800, naive_row_count);
}

#[test]
fn idle_poll_reads_bounded_row_count_and_logs_nothing() {
    let db = Database::new(Engine::Postgres);
    create_table(&db, "$STAMP");
    db.execute_sql(
        "INSERT INTO t (n, created) SELECT n, '2020-01-01'::date + n * interval '1 s' FROM generate_series(1, 50000) n",
    );
    db.execute_sql("ANALYZE t");
    // PostgreSQL flushes a session's statistics when the session ends.
    let count_rows_read = || {
        let other_sessions_query =
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()";
        wait_until("the other sessions end", || db.query_column(other_sessions_query).is_empty());
        let statistics_query =
            "SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes) FROM pg_stat_user_tables";
        db.query_column(statistics_query)[0].parse::<usize>().unwrap()
    };
    for slider in [ID_SLIDER, DATE_SLIDER] {
        let fixture = SqlFixture::new(&db, &["query = \"SELECT * FROM t\"", slider]);
        fixture.run_once();
        let (initial_count, log) = (count_rows_read(), fixture.environment.read_log());
        fixture.run_once();
        let read_count = count_rows_read() - initial_count;
        assert!((1..20).contains(&read_count), "{read_count} rows were read");
        assert!(!fixture.environment.read_log()[log.len()..].contains(" sent"));
    }
}

#[test]
fn late_and_updated_rows_are_detected_in_large_key_set_without_duplicates() {
    let db = Database::new(Engine::Postgres);
    create_table(&db, "$STAMP");
    db.execute_sql(
        "INSERT INTO t (n, created)
         SELECT n, '2020-01-01'::date + n / 3 * interval '1 s' FROM generate_series(1, 30000) n WHERE n <> 12345",
    );
    let fixture = SqlFixture::new(&db, &[ALL_ROWS_QUERY, DATE_SLIDER, "lookback = 1 hour"]);
    fixture.run_once();
    db.execute_sql("INSERT INTO t (n, created) VALUES (12345, '2020-01-01 01:00:00'); DELETE FROM t WHERE n % 100 = 0");
    db.execute_sql("UPDATE t SET n = 0, created = created + interval '1 microsecond' WHERE n = 4321");
    fixture.run_once();
    fixture.run_once();
    fixture.assert_rows_sent(0..30_001);
}

#[test]
fn equal_slider_values_exceeding_memory_limit_are_deduplicated_on_disk() {
    let db = Database::new(Engine::Postgres);
    db.execute_sql("CREATE TABLE t (n int, note text, created date)");
    db.execute_sql("INSERT INTO t SELECT n / 2, NULL, '2020-05-01' FROM generate_series(0, 89999) n");
    let fixture = SqlFixture::new(&db, &[ALL_ROWS_QUERY, DATE_SLIDER, "start = null"]);
    fixture.run_once();
    insert_rows_at(&db, 44_999..45_001, "'2020-05-01'");
    fixture.run_once();
    fixture.run_once();
    fixture.assert_rows_sent(44_999..45_001);
}
