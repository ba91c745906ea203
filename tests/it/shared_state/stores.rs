//! Tests the local and shared stores against one model, and the fencing of the shared store.

use std::collections::BTreeMap;

use rowcast::cli::ConfigOutline;
use rowcast::state::{Entry, KeyRange, Store, WriteBatch};

use super::cluster::StateDatabase;
use crate::support::environment::TestEnvironment;
use crate::support::{WAIT_TIMEOUT, wait_until};

/// Retries, because a child process forked by another test can briefly hold the lock of a store that was just dropped.
pub fn open_store(node: &TestEnvironment) -> Store {
    let (settings, mut store) =
        (ConfigOutline::from_file(&node.resolve_path("conf/application.conf")).unwrap().store, None);
    wait_until("the store opens", || {
        store = rowcast::stores::registry::open_store(&settings).ok().flatten();
        store.is_some()
    });
    store.unwrap()
}

/// Drops `store`, and waits until its file lock is released.
pub fn close_store(store: Store) {
    let file = std::fs::File::open(store.get_directory().join("sled/db"));
    drop(store);
    if let Ok(file) = file {
        wait_until("sled releases its file lock", || file.try_lock().is_ok());
        file.unlock().unwrap();
    }
}

pub fn build_put_batch(key: &str, value: &str) -> WriteBatch {
    let mut writes = WriteBatch::default();
    writes.put_value(key, value);
    writes
}

pub async fn read_entries(store: &Store, listener_name: &str) -> Vec<Entry> {
    let mut entries = Vec::new();
    let collect_entry = |key: &[u8], value: &[u8]| {
        entries.push((key.to_vec(), value.to_vec()));
        Ok(())
    };
    store.get_listener_state(listener_name).visit_entries(KeyRange::new_unbounded(), collect_entry).await.unwrap();
    entries
}

/// Uses a small key space so that keys recur. Keys contain boundary bytes, and some exceed the index entry size limit.
fn generate_key(random: &mut fastrand::Rng) -> Vec<u8> {
    let mut prefix_random = fastrand::Rng::with_seed(1);
    let prefix_length = [0, 0, 0, 997, 4000][random.usize(..5)];
    let suffix: Vec<u8> = (0..random.usize(..4)).map(|_| [0, b'a', b'B', 0x80, 0xff][random.usize(..5)]).collect();
    [b"k".to_vec(), (0..prefix_length).map(|_| prefix_random.u8(..)).collect(), suffix].concat()
}

async fn assert_ordered_map_semantics(store: &Store) {
    let names = ["a", "a b", "İ'\"; --"];
    let mut models = names.map(|_| BTreeMap::new());
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..300 {
        let listener_index = random.usize(..names.len());
        let (state, model, mut writes) =
            (store.get_listener_state(names[listener_index]), &mut models[listener_index], WriteBatch::default());
        for _ in 0..random.usize(..12) {
            let (start, end) = (generate_key(&mut random), generate_key(&mut random));
            match random.u8(..30) {
                0 => {
                    model.retain(|key: &Vec<u8>, _| *key < start || *key >= end);
                    writes.delete_range(KeyRange { start, end });
                }
                1..6 => {
                    model.remove(&start);
                    writes.delete_key(start);
                }
                _ => {
                    let value = vec![random.u8(..); [0, 3, 20_000][random.usize(..3)]];
                    model.insert(start.clone(), value.clone());
                    writes.put_value(start, value);
                }
            }
        }
        state.commit_writes(writes).await.unwrap();
        let (start, end, limit) = (generate_key(&mut random), generate_key(&mut random), random.usize(1..20));
        let entries_in_range = model.clone().into_iter().filter(|(key, _)| start <= *key && *key < end);
        let expected: Vec<Entry> = entries_in_range.take(limit).collect();
        assert!(state.scan_range(KeyRange { start, end }, limit).await.unwrap() == expected);
    }
    store.backend.rename_listener("a", "z").await.unwrap();
    assert_eq!(store.backend.list_listeners().await.unwrap(), ["a b", "z", names[2]]);
    for (name, model) in ["z", names[1], names[2]].into_iter().zip(models) {
        assert!(!model.is_empty() && read_entries(store, name).await == Vec::from_iter(model), "{name} differs");
    }
}

#[tokio::test]
async fn local_store_has_ordered_map_semantics() {
    let node = TestEnvironment::new("");
    assert_ordered_map_semantics(&open_store(&node)).await;
}

#[tokio::test]
async fn shared_store_has_ordered_map_semantics() {
    let node = StateDatabase::new().create_node("a", "");
    assert_ordered_map_semantics(&open_store(&node)).await;
}

#[tokio::test]
async fn commit_fails_with_stale_or_missing_lease() {
    let database = StateDatabase::new();
    let nodes = ["a", "b"].map(|name| database.create_node(name, ""));
    let (store_a, store_b) = (open_store(&nodes[0]), open_store(&nodes[1]));
    let acquire_lease = async |store: &Store| store.cluster.as_ref().unwrap().claim_listener("rows").await;

    let first_lease = acquire_lease(&store_a).await.unwrap();
    let stale_state = store_a.get_listener_state("rows");
    stale_state.commit_writes(build_put_batch("k", "first")).await.unwrap();
    assert!(acquire_lease(&store_b).await.err().unwrap().message.contains("another command"));
    assert!(store_b.get_listener_state("rows").commit_writes(build_put_batch("k", "no lease")).await.is_err());
    assert!(store_b.backend.rename_listener("rows", "stolen").await.is_err());

    // The server terminates the session, and the client continues to use its stale lease.
    let terminate_query =
        format!("SELECT pg_terminate_backend(backend, 60000) FROM {}.locks WHERE kind = 'run'", database.schema);
    database.execute_sql(&terminate_query);
    let second_lease = acquire_lease(&store_b).await.unwrap();
    assert!(!stale_state.get_lease().is_valid());
    assert!(
        stale_state.commit_writes(build_put_batch("k", "stale")).await.unwrap_err().message.contains("no longer holds")
    );
    assert_eq!(read_entries(&store_b, "rows").await, [(b"k".to_vec(), b"first".to_vec())]);

    // A new lease in the same process does not make the stale lease valid again.
    drop((first_lease, second_lease));
    let deadline = std::time::Instant::now() + WAIT_TIMEOUT;
    let _third_lease = loop {
        match acquire_lease(&store_a).await {
            Ok(lease) => break lease,
            Err(error) => assert!(std::time::Instant::now() < deadline, "{}", error.message),
        }
    };
    assert!(stale_state.commit_writes(build_put_batch("k", "stale")).await.is_err());
    store_a.get_listener_state("rows").commit_writes(build_put_batch("k", "third")).await.unwrap();
}

#[tokio::test]
async fn timed_out_commit_cannot_overwrite_later_commit() {
    let database = StateDatabase::new();
    let (node, proxy) = database.create_proxied_node("a", "");
    let store = open_store(&node);
    let _lease = store.cluster.as_ref().unwrap().claim_listener("rows").await.unwrap();
    let state = store.get_listener_state("rows");
    state.commit_writes(build_put_batch("k", "1")).await.unwrap();
    proxy.set_paused(true);
    assert!(
        tokio::time::timeout(std::time::Duration::from_millis(300), state.commit_writes(build_put_batch("k", "2")))
            .await
            .is_err()
    );
    // Simulates a third commit that reached the database through another connection.
    database.execute_sql(&format!("UPDATE {}.leases SET saves = 3", database.schema));
    proxy.set_paused(false);
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    assert_eq!(state.get("k").await.unwrap().unwrap(), b"1");
}
