//! Reconciles the file registry with a listing: updates the paths of renamed files, and records the missing files.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use chrono::{TimeDelta, Utc};

use super::listing::{ListedFile, Listing, MarkerState};
use super::registry::{FileRegistry, Record, Stage, Verification};
use super::settings::CompletionAction;
use super::source_state::FileSourceState;
use crate::clients::directory::FileMetadata;
use crate::diagnostics::Result;
use crate::state::WriteBatch;

/// The record of a missing file is retained this long, since an unmounted share is listed as an empty directory.
const MISSING_FILE_RETENTION: TimeDelta = TimeDelta::days(7);
/// A listing can miss a file that is renamed concurrently. The next listing detects it within this delay.
const MISSING_FILE_DELAY: Duration = Duration::from_secs(1);

/// Retains in `listing.files` only the files that `FileClaimer` must process. The caller must hold the mutation lock.
pub fn reconcile_listing(source: &FileSourceState, listing: &mut Listing) -> Result<()> {
    let unlisted_paths = if listing.is_incomplete { add_unlisted_files(source, listing)? } else { HashSet::new() };
    let mut registry = source.lock_registry();
    let mut metadata_by_path: HashMap<&str, FileMetadata> =
        listing.files.iter().map(|file| (file.path.as_str(), file.metadata)).collect();
    apply_renames(&mut registry, &listing.files, &metadata_by_path);
    // `move` can rename a delivered file to an unsupported extension.
    let retained_files: Vec<ListedFile> =
        listing.unsupported_files.extract_if(.., |file| is_retained(&registry, file)).collect();
    for path in retained_files.iter().map(|file| &file.path).chain(&unlisted_paths) {
        metadata_by_path.extend(registry.get_current_record(path).map(|record| (path.as_str(), record.metadata)));
    }
    let (writes, expired_records) = track_missing_files(source, &mut registry, &metadata_by_path);
    select_files(source, &mut registry, &mut listing.files);
    registry.has_listing = true;
    drop(registry);
    source.commit_writes(writes)?;
    expired_records.into_iter().for_each(|record| source.claims.release_storage(record.claim.storage));
    Ok(())
}

fn is_retained(registry: &FileRegistry, file: &ListedFile) -> bool {
    registry.get_current_record(&file.path).is_some_and(|record| record.stage == Stage::Retained)
}

/// Queries the metadata of the unfinished files that an incomplete listing omits. Returns the paths that are assumed to
/// be unchanged.
fn add_unlisted_files(source: &FileSourceState, listing: &mut Listing) -> Result<HashSet<String>> {
    let listed_paths: HashSet<&str> = listing.files.iter().map(|file| file.path.as_str()).collect();
    let registry = source.lock_registry();
    let records = registry
        .current_ids
        .values()
        .map(|id| &registry.records[id])
        .filter(|record| !listed_paths.contains(record.path.as_str()));
    let unlisted_files: Vec<_> = records
        .map(|record| (record.path.clone(), source.is_finished(record), record.missing_since.is_some()))
        .collect();
    drop(registry);
    let mut assumed_paths = HashSet::new();
    for (path, is_finished, is_missing) in unlisted_files {
        match (!is_finished).then(|| source.directory.get_metadata(&path)) {
            Some(Ok(metadata)) => listing.files.extend(metadata.map(|metadata| ListedFile::new(path, metadata))),
            Some(Err(error)) if error.is_transient => return Err(error),
            _ if is_missing => {}
            _ => _ = assumed_paths.insert(path),
        }
    }
    Ok(assumed_paths)
}

/// Returns the attributes that a rename preserves: `file_id`, or the size and mtime for a remote file, which has no
/// inode.
fn get_identity(metadata: &FileMetadata) -> (u64, u64, i64) {
    if metadata.file_id == 0 { (0, metadata.size, metadata.modified_at) } else { (metadata.file_id, 0, 0) }
}

/// Updates the path of each renamed version. `FileClaimer` then verifies the content, and supersedes a false match.
fn apply_renames(registry: &mut FileRegistry, files: &[ListedFile], metadata_by_path: &HashMap<&str, FileMetadata>) {
    let is_at_path = |record: &Record| {
        let is_same_file = |metadata: &FileMetadata| get_identity(metadata) == get_identity(&record.metadata);
        registry.is_current(record) && metadata_by_path.get(record.path.as_str()).is_some_and(is_same_file)
    };
    // A rejected file is retried after a rename, since its name determines its format.
    let displaced_records = registry
        .records
        .values()
        .filter(|candidate| !matches!(candidate.stage, Stage::Rejected(_)) && !is_at_path(candidate));
    let mut displaced_records: Vec<&Record> = displaced_records.collect();
    // Versions that overwrote each other share an inode. The newest matches the content, so it is inserted last.
    displaced_records.sort_unstable_by_key(|record| record.id);
    let mut displaced_records: HashMap<_, _> =
        displaced_records.into_iter().map(|record| (get_identity(&record.metadata), record)).collect();
    if displaced_records.is_empty() {
        return;
    }
    let mut renames = Vec::new();
    for file in files {
        let identity = get_identity(&file.metadata);
        // After a restart, an overwritten version is current again if its successor was renamed.
        let is_overwritten = |id| {
            file.metadata.file_id != 0
                && displaced_records.get(&identity).is_some_and(|newest_record| newest_record.id > id)
        };
        let is_known = registry
            .get_current_record(&file.path)
            .is_some_and(|record| get_identity(&record.metadata) == identity && !is_overwritten(record.id));
        // A file system without birth times reuses inode numbers.
        let is_plausible = |candidate: &&Record| {
            file.metadata.size > candidate.metadata.size || file.metadata.has_same_size_and_mtime(&candidate.metadata)
        };
        if !is_known && let Some(record) = displaced_records.get(&identity).copied().filter(is_plausible) {
            displaced_records.remove(&identity);
            renames.push((record.id, &file.path));
        }
    }
    for (id, _) in &renames {
        let record = &registry.records[id];
        if registry.is_current(record) {
            registry.current_ids.remove(&record.path);
        }
    }
    for (id, path) in renames {
        let mut record = registry.records[&id].clone();
        record.path.clone_from(path);
        if record.metadata.file_id == 0 {
            record.verification = Verification::Required;
        }
        registry.insert_record(record);
    }
}

/// Returns the writes to commit, and the records that they delete.
fn track_missing_files(
    source: &FileSourceState,
    registry: &mut FileRegistry,
    metadata_by_path: &HashMap<&str, FileMetadata>,
) -> (WriteBatch, Vec<Record>) {
    let (now, mut writes, mut expired_records) = (Utc::now(), WriteBatch::default(), Vec::new());
    let is_affected = |(path, id): (&String, &u64)| {
        (!metadata_by_path.contains_key(path.as_str()) || registry.records[id].missing_since.is_some()).then_some(*id)
    };
    let mut ids: Vec<u64> = registry.current_ids.iter().filter_map(is_affected).collect();
    ids.sort_unstable();
    for id in ids {
        let Some(record) = registry.records.get_mut(&id) else { continue };
        let metadata = metadata_by_path.get(record.path.as_str());
        // If delivered files are moved or deleted, a `Retained` record only prevents duplicates when the same file
        // reappears.
        let is_tombstone =
            record.stage == Stage::Retained && !matches!(source.settings.completion_action, CompletionAction::Retain);
        let is_obsolete = match (metadata, record.missing_since) {
            (Some(metadata), _) => is_tombstone && get_identity(metadata) != get_identity(&record.metadata),
            (None, Some(missing_since)) if now - missing_since < MISSING_FILE_RETENTION || !record.is_idle() => {
                continue;
            }
            (None, missing_since) => missing_since.is_some(),
        };
        if is_obsolete {
            source.delete_keys(record, &mut writes);
            expired_records.extend(registry.remove_record(id));
            continue;
        }
        record.missing_since = metadata.is_none().then_some(now);
        if metadata.is_some() && is_tombstone {
            record.stage = Stage::Delivered;
        } else if !record.is_idle() {
            continue;
        } else if source.is_finished(record) {
            writes.put_json(source.get_record_key(id), record);
        } else if record.stage == Stage::Reading {
            registry.resume_record(id);
        } else if metadata.is_none() {
            registry.schedule_archiving(id, MISSING_FILE_DELAY);
        }
    }
    (writes, expired_records)
}

fn select_files(source: &FileSourceState, registry: &mut FileRegistry, files: &mut Vec<ListedFile>) {
    let mut paths_by_marker: HashMap<String, HashSet<String>> = HashMap::new();
    files.retain(|file| {
        let record = registry.current_ids.get(&file.path).and_then(|id| registry.records.get_mut(id));
        let mut unchanged_record =
            record.filter(|record| record.metadata == file.metadata && !record.needs_verification());
        unchanged_record.iter_mut().for_each(|record| record.is_awaiting_scan = false);
        // The settings may have been corrected since the file was rejected.
        if let Some(record) = &mut unchanged_record
            && matches!(record.stage, Stage::Rejected(_))
            && source.settings.error_destination.is_none()
            && record.is_idle()
            && std::mem::take(&mut record.is_recovered)
        {
            record.stage = Stage::Reading;
        }
        let is_finished =
            unchanged_record.as_ref().is_some_and(|record| record.is_idle() && source.is_finished(record));
        if let Some(marker) = &source.settings.selection.marker
            && !is_finished
            && file.marker != MarkerState::Missing
        {
            paths_by_marker.entry(marker.get_path(&file.path)).or_default().insert(file.path.clone());
        }
        !is_finished && unchanged_record.is_none_or(|record| record.is_idle())
    });
    registry.paths_by_marker = paths_by_marker;
}
