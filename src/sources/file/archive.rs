//! Archives or deletes a file version after its last row is committed.
//!
//! Invariant: the record and the claim are deleted only after the move is durable. A restart therefore completes an
//! interrupted move, and a failure retries only the move.

use std::collections::HashSet;
use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;

use super::content::Hasher;
use super::registry::{Claim, Record, Stage, Verification, delete_claim_keys};
use super::settings::CompletionAction;
use super::source_state::FileSourceState;
use super::version::open_version;
use super::{read, retention};
use crate::clients::directory::{
    Destination, ERROR_FILE_SUFFIX, FileMetadata, RemoveOutcome, WriterStatus, generate_candidate_paths, join_path,
    split_path,
};
use crate::diagnostics::{Component, Error, Result, text};
use crate::runtime::{self, run_blocking};
use crate::state::WriteBatch;

/// The time for which due files accumulate, so that they share one sync and one commit.
const BATCH_DELAY: Duration = Duration::from_millis(25);
/// A batch blocks scans, so the limit for a remote directory is lower.
const MAX_LOCAL_BATCH_SIZE: usize = 1024;
const MAX_REMOTE_BATCH_SIZE: usize = 32;
const RETRY_DELAY: Duration = Duration::from_secs(2);

/// Archives files when they are due, and occupies no thread while idle. Never returns.
pub async fn run_archiver(source: Arc<FileSourceState>) {
    loop {
        let next_due_time = {
            let registry = source.lock_registry();
            registry.archive_queue.first().filter(|_| registry.has_listing).map(|(time, _)| *time)
        };
        let notification = source.archiving_scheduled.notified();
        match next_due_time {
            Some(time) => _ = tokio::time::timeout_at(time.into(), notification).await,
            None => notification.await,
        }
        tokio::time::sleep(BATCH_DELAY).await;
        let outcome = archive_due_files(&source, Some(Instant::now())).await;
        match outcome {
            // A single run retries at its end, and reports the error then.
            Err(_) if source.context.is_single_run => {}
            Err(error) => source.context.monitor.report_error(Component::Archive, error),
            Ok(()) if source.lock_registry().archive_failed_ids.is_empty() => {
                source.context.monitor.clear_error(Component::Archive)
            }
            Ok(()) => {}
        }
    }
}

/// Processes each file that is due by `deadline`, or all queued files if it is `None`. Returns the first error.
pub async fn archive_due_files(source: &Arc<FileSourceState>, deadline: Option<Instant>) -> Result<()> {
    let source = source.clone();
    run_blocking(move || {
        let _archiver_guard = runtime::lock_mutex(&source.archiver_lock);
        let (mut due_entries, mut registry) = (Vec::new(), source.lock_registry());
        while registry.has_listing
            && registry.archive_queue.first().is_some_and(|(time, _)| deadline.is_none_or(|deadline| *time <= deadline))
        {
            due_entries.extend(registry.archive_queue.pop_first());
        }
        drop(registry);
        let batch_size = if source.is_local() { MAX_LOCAL_BATCH_SIZE } else { MAX_REMOTE_BATCH_SIZE };
        let mut outcome: Result<()> = Ok(());
        for entries in due_entries.chunks(batch_size) {
            let batch = ArchiveBatch {
                source: &source,
                writes: WriteBatch::default(),
                claims: Vec::new(),
                created_directories: HashSet::new(),
            };
            outcome = batch.archive_entries(entries, outcome.err());
        }
        if !due_entries.is_empty() {
            source.directory.release_connection();
        }
        outcome
    })
    .await
}

/// Files that share one directory sync and one commit.
struct ArchiveBatch<'a> {
    source: &'a FileSourceState,
    writes: WriteBatch,
    /// Released after `writes` are committed.
    claims: Vec<Claim>,
    created_directories: HashSet<String>,
}

enum ArchiveOutcome {
    Removed,
    Moved(String),
    Retained,
    /// The file does not match its record. A scan determines whether it was appended to, renamed or replaced.
    Changed,
}

impl ArchiveBatch<'_> {
    fn archive_entries(mut self, entries: &[(Instant, u64)], mut batch_error: Option<Error>) -> Result<()> {
        let source = self.source;
        let _mutation_guard = source.lock_mutations();
        for &(time, id) in entries {
            let Some(record) = source.get_record(id).filter(|record| record.activity.archive_at == Some(time)) else {
                continue;
            };
            // A transient error (connection or disk space) would also occur for the remaining files, so they are
            // skipped.
            let outcome =
                batch_error.clone().filter(|error| error.is_transient).map_or_else(|| self.archive_record(record), Err);
            source.update_record(id, |record| record.activity.archive_at = None);
            let mut registry = source.lock_registry();
            match outcome {
                Ok(()) => _ = registry.archive_failed_ids.remove(&id),
                Err(error) => {
                    registry.archive_failed_ids.insert(id);
                    registry.schedule_archiving(id, RETRY_DELAY);
                    batch_error = batch_error.filter(|_| !error.is_transient).or(Some(error));
                }
            }
        }
        let commit_result = source.directory.sync_entries().and_then(|()| source.commit_writes(self.writes));
        // The rows are delivered, so the content is not needed even if the commit failed.
        self.claims.iter().for_each(|claim| source.claims.release_storage(claim.storage));
        batch_error.map_or(commit_result, Err)
    }

    fn archive_record(&mut self, mut record: Record) -> Result<()> {
        let (source, settings) = (self.source, &self.source.settings);
        source.context.state.get_lease().check_validity()?;
        let is_current = source.lock_registry().is_current(&record);
        if is_current && !source.uses_claims() {
            return Ok(());
        }
        let destination = match (&record.stage, &settings.completion_action) {
            (Stage::Rejected(_), _) => settings.error_destination.as_ref().map(Some),
            (Stage::Retained, _) | (_, CompletionAction::Retain) => None,
            (_, CompletionAction::Move(destination)) => Some(Some(destination)),
            (_, CompletionAction::Delete) => Some(None),
        };
        let mut outcome = match destination {
            None if is_current => ArchiveOutcome::Retained,
            None => ArchiveOutcome::Removed,
            Some(_) if !is_current => ArchiveOutcome::Changed,
            Some(_) if record.verification != Verification::Complete => {
                source.update_record(record.id, |record| record.verification = Verification::Required);
                ArchiveOutcome::Changed
            }
            Some(Some(destination)) => self.move_file(&record, destination)?,
            Some(None) => self.delete_file(&record)?,
        };
        let (is_from_claim, mut needs_tombstone) = (matches!(outcome, ArchiveOutcome::Changed), false);
        if is_from_claim {
            if matches!(destination, Some(None)) && record.is_recovered {
                self.finish_deletion(&record)?;
            }
            if is_current && record.missing_since.is_none() {
                source.request_scan();
                return Ok(());
            }
            let is_new_copy;
            (outcome, is_new_copy) = match destination.flatten() {
                Some(destination) => self.archive_claim(&record, destination)?,
                None => (ArchiveOutcome::Removed, !record.is_recovered),
            };
            needs_tombstone = is_current && is_new_copy && record.stage == Stage::Delivered;
        }
        // The marker of a superseded version now belongs to its successor.
        if is_current {
            self.release_marker(&record.path)?;
        }
        delete_claim_keys(&record, &mut self.writes);
        self.claims.push(std::mem::take(&mut record.claim));
        if needs_tombstone || matches!(outcome, ArchiveOutcome::Retained) {
            if record.stage == Stage::Delivered {
                record.stage = Stage::Retained;
            }
            self.writes.put_json(source.get_record_key(record.id), &record);
            source.lock_registry().insert_record(record.clone());
        } else {
            source.lock_registry().remove_record(record.id);
            self.writes.delete_key(source.get_record_key(record.id));
        }
        if let ArchiveOutcome::Moved(destination_path) = outcome {
            match record.stage {
                Stage::Rejected(_) => source
                    .context
                    .monitor
                    .log_info(format_args!("moved {} to {destination_path}, with an error file", record.path)),
                _ if settings.retention.is_some() => {
                    // A copy from a claim has a new modification time.
                    let metadata = if is_from_claim {
                        source.directory.get_metadata(&destination_path).ok().flatten()
                    } else {
                        None
                    };
                    retention::record_archived_file(
                        &mut self.writes,
                        record.id,
                        metadata.unwrap_or(record.metadata),
                        &destination_path,
                    );
                }
                _ => {}
            }
            self.register_moved_file(record, destination_path);
        }
        Ok(())
    }

    /// Creates the directory of the record's archive path, and returns that path.
    fn prepare_path(&mut self, record: &Record, destination: &Destination) -> Result<String> {
        let path = destination.resolve_path(&record.path);
        let parent = split_path(&path).0;
        if !self.created_directories.contains(parent) {
            self.source.directory.create_directory(parent)?;
            self.created_directories.insert(parent.to_owned());
        }
        Ok(path)
    }

    /// Writes the error file of a rejected file. This precedes the move, since a crash after the move would lose the
    /// destination path. Returns false if `destination_path` exists.
    fn write_error_file(&self, record: &Record, destination_path: &str) -> Result<bool> {
        let Stage::Rejected(error) = &record.stage else { return Ok(true) };
        if self.source.directory.get_metadata(destination_path)?.is_some() {
            return Ok(false);
        }
        self.source
            .directory
            .upload_file(
                &format!("{destination_path}{ERROR_FILE_SUFFIX}"),
                &mut format_error_file(record, error).as_bytes(),
            )
            .map(|()| true)
    }

    fn move_file(&mut self, record: &Record, destination: &Destination) -> Result<ArchiveOutcome> {
        let directory = &self.source.directory;
        if directory.get_metadata(&record.path)? != Some(record.metadata) {
            return Ok(ArchiveOutcome::Changed);
        }
        let archive_path = self.prepare_path(record, destination)?;
        for destination_path in generate_candidate_paths(&archive_path, record.id) {
            // An interrupted move across mounts may have completed the copy.
            let is_copied = record.is_recovered
                && destination_path != record.path
                && self.has_content(record, &destination_path, true);
            if !is_copied && !self.write_error_file(record, &destination_path)? {
                continue;
            }
            self.source.context.state.get_lease().check_validity()?;
            match directory.remove_unchanged_file(
                &record.path,
                &record.metadata,
                (!is_copied).then_some(destination_path.as_str()),
            )? {
                // On a server, an upload can append between the comparison and the move.
                RemoveOutcome::Removed
                    if !self.source.is_local() && self.restore_changed_file(record, &destination_path)? =>
                {
                    return Ok(ArchiveOutcome::Changed);
                }
                RemoveOutcome::Removed => return Ok(ArchiveOutcome::Moved(destination_path)),
                RemoveOutcome::Changed => return Ok(ArchiveOutcome::Changed),
                RemoveOutcome::DestinationExists => {}
            }
        }
        Err(build_name_collision_error(&archive_path))
    }

    /// Renames the file first, so that no writer can open it between the last comparison and the deletion.
    fn delete_file(&self, record: &Record) -> Result<ArchiveOutcome> {
        let (directory, temporary_path) = (&self.source.directory, get_temporary_path(&record.path, record.id));
        let remove_outcome =
            match directory.remove_unchanged_file(&record.path, &record.metadata, Some(&temporary_path)) {
                Ok(RemoveOutcome::Removed) if self.restore_changed_file(record, &temporary_path)? => {
                    RemoveOutcome::Changed
                }
                Ok(RemoveOutcome::Removed) => {
                    directory.delete_file(&temporary_path).map(|()| RemoveOutcome::Removed)?
                }
                Ok(RemoveOutcome::DestinationExists) => {
                    self.finish_deletion(record).map(|()| RemoveOutcome::Changed)?
                }
                // An account may have permission to delete, but not to rename.
                Err(error) if !error.is_transient => {
                    directory.remove_unchanged_file(&record.path, &record.metadata, None)?
                }
                remove_outcome => remove_outcome?,
            };
        Ok(if remove_outcome == RemoveOutcome::Removed { ArchiveOutcome::Removed } else { ArchiveOutcome::Changed })
    }

    /// Completes a deletion that was interrupted after its rename.
    fn finish_deletion(&self, record: &Record) -> Result<()> {
        let temporary_path = get_temporary_path(&record.path, record.id);
        if self.restore_changed_file(record, &temporary_path)? {
            Ok(())
        } else {
            self.source.directory.delete_file(&temporary_path)
        }
    }

    /// Moves the file at `moved_path` back into the input directory if it was written to, and returns whether it was.
    fn restore_changed_file(&self, record: &Record, moved_path: &str) -> Result<bool> {
        let directory = &self.source.directory;
        let has_writer = directory.get_writer_status(moved_path) == WriterStatus::Open;
        let is_same_file = |metadata: FileMetadata| {
            (metadata.size, metadata.file_id) == (record.metadata.size, record.metadata.file_id)
        };
        if !has_writer && directory.get_metadata(moved_path)?.is_none_or(is_same_file) {
            return Ok(false);
        }
        for path in generate_candidate_paths(&record.path, record.id) {
            if directory.rename_file(moved_path, &path, false)? {
                return Ok(true);
            }
        }
        Err(build_name_collision_error(&record.path))
    }

    /// Archives, from its claim, a version that is no longer in the input directory. Also returns whether a file was
    /// written.
    fn archive_claim(&mut self, record: &Record, destination: &Destination) -> Result<(ArchiveOutcome, bool)> {
        let directory = &self.source.directory;
        let Some(content) = open_version(self.source, record)? else {
            return Ok((ArchiveOutcome::Removed, !record.is_recovered));
        };
        let archive_path = self.prepare_path(record, destination)?;
        for destination_path in generate_candidate_paths(&archive_path, record.id)
            .filter(|destination_path| *destination_path != record.path)
        {
            if directory.get_metadata(&destination_path)?.is_some() {
                if record.is_recovered && self.has_content(record, &destination_path, false) {
                    return Ok((ArchiveOutcome::Moved(destination_path), false));
                }
                continue;
            }
            let temporary_path = get_temporary_path(&destination_path, record.id);
            self.write_error_file(record, &destination_path)?;
            directory.create_file(&temporary_path, &record.path, &mut (&content.file).take(record.metadata.size))?;
            self.source.context.state.get_lease().check_validity()?;
            if directory.get_size(&temporary_path)? == Some(record.metadata.size)
                && directory.rename_file(&temporary_path, &destination_path, false)?
            {
                return Ok((ArchiveOutcome::Moved(destination_path), true));
            }
            directory.delete_file(&temporary_path)?;
            return Err(Error::new_transient(
                format!("the copy of {} to {destination_path} was interrupted", record.path),
                "check the disk and the network",
            ));
        }
        Err(build_name_collision_error(&archive_path))
    }

    fn has_content(&self, record: &Record, path: &str, should_compare_mtime: bool) -> bool {
        let (source, size) = (self.source, record.metadata.size);
        let has_same_metadata = matches!(source.directory.get_metadata(path), Ok(Some(metadata))
            if metadata.size == size && (!should_compare_mtime || metadata.modified_at == record.metadata.modified_at));
        let has_same_bytes =
            |file| Hasher::new(&file, &|| false).hash_prefix(size).is_ok_and(|digest| digest == record.digest);
        has_same_metadata && source.fetch_file(path, size).ok().flatten().is_some_and(has_same_bytes)
    }

    /// Deletes the file's marker, once no other file needs it.
    fn release_marker(&self, path: &str) -> Result<()> {
        let settings = &self.source.settings;
        let Some(marker) = settings.selection.marker.as_ref().filter(|_| !settings.should_keep_markers) else {
            return Ok(());
        };
        let marker = marker.get_path(path);
        let is_needed = self.source.lock_registry().paths_by_marker.get_mut(&marker).is_some_and(|files| {
            files.remove(path);
            !files.is_empty()
        });
        if is_needed { Ok(()) } else { self.source.directory.delete_file(&marker) }
    }

    /// Records the moved file as delivered if the listener would select it again, as with
    /// `move=${file:name.noext}-old.csv`.
    fn register_moved_file(&mut self, record: Record, destination_path: String) {
        let (source, settings) = (self.source, &self.source.settings);
        let relative_path = settings
            .location
            .get_local_path()
            .and_then(|root| std::path::Path::new(&destination_path).strip_prefix(root).ok()?.to_str());
        let path = relative_path.unwrap_or(&destination_path);
        if settings.is_path_selected(path) {
            // The move has changed the file's metadata.
            let metadata = source
                .directory
                .get_metadata(path)
                .ok()
                .flatten()
                .filter(|current_metadata| current_metadata.size == record.metadata.size);
            let mut registry = source.lock_registry();
            let moved_record = Record::new(
                registry.generate_id(),
                path.to_owned(),
                metadata.unwrap_or(record.metadata),
                record.digest,
            );
            let moved_record = Record { stage: Stage::Retained, position: record.position, ..moved_record };
            self.writes.put_json(source.get_record_key(moved_record.id), &moved_record);
            registry.insert_record(moved_record);
        }
    }
}

/// Returns a deterministic sibling of `path` that no listener reads, so that recovery can find it after a crash.
fn get_temporary_path(path: &str, id: u64) -> String {
    join_path(split_path(path).0, &format!(".rowcast-{id:016x}.tmp"))
}

fn build_name_collision_error(path: &str) -> Error {
    Error::new(format!("{path} and all its alternative names exist"), "remove old files from that directory")
}

fn format_error_file(record: &Record, error: &Error) -> String {
    let (path, timestamp) = (text::escape_control_characters(&record.path), Utc::now().format("%Y-%m-%d %H:%M:%S UTC"));
    let retry_instructions = match record.get_row_count() {
        0 => "No row was sent. To retry, move the file back to the input directory.",
        _ => "Those rows were sent, and will be sent again if the whole file is moved back to the input directory.",
    };
    let row_suffix = read::format_row_count_suffix(record);
    format!(
        "rowcast refused {path}{row_suffix} at {timestamp}.\n\nCause: {}\nFix: {}\n\n{retry_instructions}\n",
        error.message, error.fix
    )
}
