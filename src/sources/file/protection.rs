//! Makes claims durable when delivery is slow: replaces hard links with copies, syncs the copies, and replicates them
//! to a shared store. A file that is delivered promptly incurs none of this cost.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::claim::StoredClaim;
use super::content;
use super::registry::{Record, Storage};
use super::replica::{self, MAX_REPLICA_BYTES};
use super::source_state::FileSourceState;
use super::version::open_version;
use crate::diagnostics::{Error, Result, text};
use crate::runtime::run_blocking;
use crate::state::WriteBatch;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Delivery is considered stalled once the reader has emitted no row for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
/// An undelivered file is protected after this long, even while delivery makes progress.
const MAX_UNPROTECTED_TIME: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_secs(5);
const MAX_COMMIT_BYTES: usize = 4 << 20;
const NOTE_SUBJECT: &str = "claims";

/// Processes the claims that are due every `CHECK_INTERVAL`, and reports failures as a warning. Never returns.
pub async fn protect_claims(source: Arc<FileSourceState>) {
    loop {
        while source.lock_registry().unprotected_claims.is_empty() {
            source.claim_added.notified().await;
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
        let ids = find_due_ids(&source);
        if ids.is_empty() {
            source.context.monitor.remove_note(NOTE_SUBJECT);
            continue;
        }
        let worker_source = source.clone();
        match run_blocking(move || protect_records(&worker_source, &ids)).await {
            Ok(()) => source.context.monitor.remove_note(NOTE_SUBJECT),
            Err(error) => {
                let context = "an undelivered file cannot be copied, so its rows are lost if it is overwritten";
                source.context.monitor.set_note(NOTE_SUBJECT, error.with_location(context));
                tokio::time::sleep(RETRY_DELAY).await;
                if source.lock_registry().unprotected_claims.is_empty() {
                    source.context.monitor.remove_note(NOTE_SUBJECT);
                }
            }
        }
    }
}

fn find_due_ids(source: &FileSourceState) -> Vec<u64> {
    let registry = &mut *source.lock_registry();
    registry.unprotected_claims.retain(|id, _| registry.records.get(id).is_some_and(Record::has_undelivered_rows));
    let is_stalled = registry.last_read_at.is_none_or(|time| time.elapsed() >= STALL_TIMEOUT);
    let is_due = |id: &u64, added_at: &Instant| {
        let record = &registry.records[id];
        // Appended rows of a file that is already being delivered are read sooner than the whole file could be copied.
        let lacks_storage = record.claim.storage == Storage::None && record.get_row_count() == 0;
        lacks_storage || added_at.elapsed() >= if is_stalled { STALL_TIMEOUT } else { MAX_UNPROTECTED_TIME }
    };
    registry.unprotected_claims.iter().filter(|(id, added_at)| is_due(id, added_at)).map(|(id, _)| *id).collect()
}

fn protect_records(source: &FileSourceState, ids: &[u64]) -> Result<()> {
    let Some(_worker_guard) = source.enter_worker() else { return Ok(()) };
    let (mut outcome, mut protected_versions, mut file_names) = (Ok(()), Vec::new(), HashSet::new());
    for &id in ids.iter().take_while(|_| !source.is_stopping()) {
        let Some(record) = source.get_record(id).filter(Record::has_undelivered_rows) else { continue };
        match if record.claim.storage.is_copy() { Ok(()) } else { replace_with_copy(source, &record) } {
            Ok(()) => {
                file_names.extend(record.claim.storage.get_file_name().filter(|_| record.claim.storage.is_copy()));
                protected_versions.push((id, record.metadata.size));
            }
            Err(error) => outcome = Err(error),
        }
    }
    source.claims.sync_files(file_names)?;
    if source.context.state.get_lease().is_shared() {
        replicate_records(source, protected_versions.iter().map(|(id, _)| *id))?;
    }
    let registry = &mut *source.lock_registry();
    for (id, size) in protected_versions {
        if registry.records.get(&id).is_none_or(|record| record.metadata.size == size) {
            registry.unprotected_claims.remove(&id);
        }
    }
    outcome
}

fn replace_with_copy(source: &FileSourceState, snapshot: &Record) -> Result<()> {
    source.claims.ensure_budget(snapshot.metadata.size)?;
    let Some(content) = open_version(source, snapshot)? else { return Ok(()) };
    let name =
        source.claims.create_file(&mut source.build_stoppable_reader(&content.file), snapshot.metadata.size, 1)?;
    let install_copy = || {
        source.claims.sync_files([name])?;
        let _mutation_guard = source.lock_mutations();
        let Some(mut record) = source.get_record(snapshot.id).filter(Record::has_undelivered_rows) else {
            return Ok(Storage::Copy(name));
        };
        if record.metadata.size > snapshot.metadata.size {
            let Some(extended_content) = open_version(source, &record)? else { return Ok(Storage::Copy(name)) };
            source.claims.extend_copy(name, &extended_content.file, snapshot.metadata.size..record.metadata.size)?;
        }
        if !content.is_intact() {
            return Ok(Storage::Copy(name));
        }
        let (previous_storage, mut writes) =
            (std::mem::replace(&mut record.claim.storage, Storage::Copy(name)), WriteBatch::default());
        StoredClaim::write_record(&record, &mut writes);
        source.commit_writes(writes)?;
        source.update_record(record.id, |current_record| current_record.claim = record.claim);
        Ok(previous_storage)
    };
    let unused_storage: Result<Storage> = install_copy();
    source.claims.release_storage(*unused_storage.as_ref().unwrap_or(&Storage::Copy(name)));
    unused_storage.map(drop)
}

/// Each commit is made under the mutation lock, so no chunk is written after the archiver has deleted its claim.
fn replicate_records(source: &FileSourceState, ids: impl Iterator<Item = u64>) -> Result<()> {
    let mut total_bytes: u64 = source.lock_registry().records.values().map(|record| record.claim.replica_size).sum();
    let (mut ids, mut outcome) = (ids.peekable(), Ok(()));
    while ids.peek().is_some() && !source.is_stopping() {
        let _mutation_guard = source.lock_mutations();
        let (mut writes, mut updated_claims, mut commit_bytes) = (WriteBatch::default(), Vec::new(), 0);
        while let Some(&id) = ids.peek().filter(|_| commit_bytes < MAX_COMMIT_BYTES) {
            let is_incomplete = |record: &Record| record.claim.replica_size < record.metadata.size;
            let record = source.get_record(id).filter(Record::has_undelivered_rows).filter(is_incomplete);
            let Some(mut record) = record.filter(|record| record.claim.storage.is_copy()) else {
                ids.next();
                continue;
            };
            let initial_size = record.claim.replica_size;
            if total_bytes + record.metadata.size - initial_size > MAX_REPLICA_BYTES {
                let limit = text::format_count(MAX_REPLICA_BYTES, "byte");
                let message = format!("{} would exceed the shared store's limit of {limit}", record.path);
                outcome = Err(Error::new(message, "keep the file unchanged until it is delivered"));
                ids.next();
                continue;
            }
            let convert_error = |error| content::convert_read_error("a claim in stateDir", &error);
            let content =
                source.claims.open_content(record.claim.storage, record.metadata.size).map_err(convert_error)?;
            while is_incomplete(&record) && ((record.claim.replica_size - initial_size) as usize) < MAX_COMMIT_BYTES {
                replica::write_next_chunk(&mut record, &content, &mut writes).map_err(convert_error)?;
            }
            total_bytes += record.claim.replica_size - initial_size;
            commit_bytes += (record.claim.replica_size - initial_size) as usize + size_of::<StoredClaim>();
            StoredClaim::write_record(&record, &mut writes);
            updated_claims.push((id, record.claim));
            ids.next_if(|_| !is_incomplete(&record));
        }
        source.commit_writes(writes)?;
        updated_claims.into_iter().for_each(|(id, claim)| source.update_record(id, |record| record.claim = claim));
    }
    outcome
}
