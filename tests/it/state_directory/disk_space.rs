//! Behavior of the local state store on a full disk, and reclamation of its disk space.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rowcast::cli::ConfigOutline;
use rowcast::state::{KeyRange, Store, WriteBatch};
use rustix::process::Signal;

use super::*;
use crate::support::fixture::list_files;
use crate::support::rows::{MAPPER, assert_ids_delivered_once, build_rows_listener, get_accepted_ids};
use crate::support::tmpfs::Tmpfs;
use crate::support::wait_until;

/// No payload is a number, so every row is dead-lettered without a request.
const FAILING_STEP: &str = "steps = [{ filter = \"int(payload) > 0\" }]\n";

fn open_store(environment: &TestEnvironment) -> Store {
    let settings = ConfigOutline::from_file(&environment.resolve_path("conf/application.conf")).unwrap().store;
    let mut store = None;
    // A child process forked by another test can briefly inherit the lock.
    wait_until("the store is unlocked", || {
        store = rowcast::stores::registry::open_store(&settings).unwrap();
        store.is_some()
    });
    store.unwrap()
}

fn build_key(index: u32) -> Vec<u8> {
    [&b"key/"[..], &index.to_be_bytes()].concat()
}

fn build_batch(indexes: Range<u32>) -> WriteBatch {
    let mut writes = WriteBatch::default();
    indexes.for_each(|index| writes.put_value(build_key(index), vec![7; 1500]));
    writes
}

async fn count_entries(store: &Store) -> u32 {
    store.get_listener_state("rows").scan_range(KeyRange::new_unbounded(), usize::MAX).await.unwrap().len() as u32
}

fn measure_disk_bytes(directory: &Path) -> u64 {
    list_files(directory).iter().flat_map(|path| path.metadata()).map(|metadata| metadata.blocks() * 512).sum()
}

/// The source is a table, so that the agent writes only its state to `disk`.
fn create_table_environment(api: &MockApi, disk: &Tmpfs) -> TestEnvironment {
    let environment = TestEnvironment::new(&format!(
        "name = rows\ninterval = 50 ms\nconnection.url = \"sqlite:shop.db\"\nquery = \"SELECT * FROM orders\"\n\
         sliderType = numericColumn\nsliderColumn = id\nstart = beginning\nstopTimeout = 1 second\n{MAPPER}\
         event-mapper.params.values {{ id = id }}\n{}{}",
        api.build_target_block(""),
        disk.build_state_setting(),
    ));
    let statements = "PRAGMA journal_mode = WAL; CREATE TABLE orders (id INTEGER PRIMARY KEY, user TEXT)";
    rusqlite::Connection::open(environment.resolve_path("shop.db")).unwrap().execute_batch(statements).unwrap();
    environment
}

fn insert_rows(environment: &TestEnvironment, row_ids: Range<usize>) {
    let statement = "WITH RECURSIVE series(id) AS (SELECT ?1 UNION ALL SELECT id + 1 FROM series WHERE id + 1 < ?2)
        INSERT INTO orders SELECT id, 'u' || id FROM series";
    let connection = rusqlite::Connection::open(environment.resolve_path("shop.db")).unwrap();
    connection.execute(statement, [row_ids.start as i64, row_ids.end as i64]).unwrap();
}

#[test]
fn delivery_holds_on_full_disk_and_resumes_automatically() {
    let (api, disk) = (start_api_rejecting_even_ids(), Tmpfs::mount_file_system(64));
    let environment = create_table_environment(&api, &disk);
    let agent = environment.start_agent();
    for row_ids in [0..2000, 2000..4000] {
        disk.fill_space();
        insert_rows(&environment, row_ids.clone());
        wait_until("status reports the full disk", || {
            environment.get_listener_status()["problems"].to_string().contains("No space")
        });
        disk.release_space();
        wait_until("every dead letter is stored", || environment.list_dead_letters().len() == row_ids.end / 2);
        api.wait_for_events(row_ids.end / 2);
    }
    agent.stop_process();
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..4000);
}

#[test]
fn shutdown_with_failed_final_commit_exits_with_1_and_loses_no_rows() {
    let (api, disk) = (start_api_rejecting_even_ids(), Tmpfs::mount_file_system(64));
    let environment = create_table_environment(&api, &disk);
    let agent = environment.start_agent();
    disk.fill_space();
    insert_rows(&environment, 0..2000);
    environment.wait_for_log("No space left");
    agent.send_signal(Signal::TERM);
    assert_eq!(agent.wait_for_exit(), 1);
    assert!(environment.read_log().contains("the last commit did not finish"));
    // The state opens while the disk is still full.
    environment.run_command(&["offsets", "show"]).assert_exit_code(0);

    disk.release_space();
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    environment.run_command(&["dead-letters", "replay"]).assert_exit_code(0);
    assert_eq!(BTreeSet::from_iter(get_accepted_ids(&api)), (0..2000).collect());
}

#[tokio::test]
async fn commits_fail_before_disk_is_full_and_deletion_frees_space() {
    let disk = Tmpfs::mount_file_system(32);
    let environment = TestEnvironment::new(&disk.build_state_setting());
    let (store, mut entry_count) = (open_store(&environment), 0);
    rowcast::state::ensure_free_space(store.get_directory(), 16 << 20).unwrap();
    assert!(
        rowcast::state::ensure_free_space(store.get_directory(), 26 << 20).unwrap_err().message.contains("too full")
    );
    while store.get_listener_state("rows").commit_writes(build_batch(entry_count..entry_count + 100)).await.is_ok() {
        entry_count += 100;
    }
    assert!(disk.get_available_bytes() >= 3 << 20);
    assert_eq!(count_entries(&store).await, entry_count);

    for end_index in (100..=entry_count).step_by(100) {
        let mut deletion = WriteBatch::default();
        deletion.delete_range(KeyRange { end: build_key(end_index), ..KeyRange::new_unbounded() });
        store.get_listener_state("rows").commit_writes(deletion).await.unwrap();
    }
    wait_until("the space is returned", || disk.get_available_bytes() >= 27 << 20);
    store.get_listener_state("rows").commit_writes(build_batch(0..100)).await.unwrap();
}

#[tokio::test]
async fn disk_filling_during_commit_loses_no_committed_entries() {
    let disk = Tmpfs::mount_file_system(32);
    let environment = TestEnvironment::new(&disk.build_state_setting());
    let (mut store, mut entry_count) = (open_store(&environment), 0);
    for _ in 0..4 {
        let commit_until_failure = async {
            while store
                .get_listener_state("rows")
                .commit_writes(build_batch(entry_count..entry_count + 20))
                .await
                .is_ok()
            {
                entry_count += 20;
            }
        };
        // The store's thread is writing the first commit while the disk fills.
        tokio::join!(commit_until_failure, async { disk.fill_space() });
        disk.fill_space();
        drop(store);
        store = open_store(&environment);
        assert_eq!(count_entries(&store).await, entry_count);
        disk.release_space();
    }
    assert!(entry_count >= 100);
}

#[test]
fn incomplete_snapshot_is_discarded() {
    for contents in [&b""[..], &[0x5a; 100]] {
        let api = MockApi::new();
        let environment = TestEnvironment::new(&build_rows_listener(&api.build_target_block("")));
        write_large_rows(&environment, 0..3);
        environment.run_once().assert_exit_code(0);
        environment.write_file("state/sled/snap.00000000FFFFFFFF.generating", contents);
        write_large_rows(&environment, 3..6);
        environment.run_once().assert_exit_code(0);
        assert_ids_delivered_once(&api, 0..6);
    }
}

#[test]
fn dropping_dead_letters_frees_disk_space() {
    for is_agent_running in [false, true] {
        let api = MockApi::new();
        let environment = TestEnvironment::new(&build_rows_listener(&(api.build_target_block("") + FAILING_STEP)));
        write_large_rows(&environment, 0..4000);
        environment.run_once().assert_exit_code(3);
        let full_bytes = measure_disk_bytes(&environment.resolve_path("state"));
        let agent = is_agent_running.then(|| environment.start_agent());
        environment.run_command(&["dead-letters", "drop"]).assert_exit_code(0).assert_output_contains("4,000");
        wait_until("the state shrinks", || measure_disk_bytes(&environment.resolve_path("state")) < full_bytes / 2);
        agent.into_iter().for_each(|agent| agent.stop_process());
        assert!(fs::metadata(environment.resolve_path("state/sled/db")).unwrap().len() <= 1 << 20);
        environment.run_once().assert_exit_code(0);
        assert!(environment.list_dead_letters().is_empty());
    }
}

#[test]
fn dead_letters_can_be_dropped_on_full_disk() {
    let disk = Tmpfs::mount_file_system(64);
    let environment = TestEnvironment::new(&build_rows_listener(
        &(MockApi::new().build_target_block("") + FAILING_STEP + &disk.build_state_setting()),
    ));
    write_large_rows(&environment, 0..2000);
    environment.run_once().assert_exit_code(3);
    disk.fill_space();
    environment.run_command(&["dead-letters", "drop"]).assert_exit_code(0).assert_output_contains("2,000");
    assert!(disk.get_available_bytes() >= 2 << 20);
}
