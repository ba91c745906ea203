//! Emits the rows of the queued file versions, with a checkpoint after each batch.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;

use super::content::convert_read_error;
use super::registry::{DIGEST_PREFIX, Record, Stage, Verification};
use super::source_state::FileSourceState;
use super::version::{Content, open_version};
use crate::codecs::{Input, Position, open_reader};
use crate::contracts::{Checkpoint, Context, Item, OpenRun, SourceSender};
use crate::diagnostics::{Error, Progress, Result, RowCounts, text};
use crate::row::Batch;
use crate::runtime::lock_mutex;
use crate::state::WriteBatch;

/// A file modified more recently than this is not moved, since a script that appends line by line closes the file after
/// each line.
const MIN_ARCHIVE_AGE: Duration = Duration::from_secs(1);

fn send_checkpoint(output: &SourceSender, checkpoint: Checkpoint) -> Result<()> {
    output.send_item_blocking(Item::Checkpoint(checkpoint))
}

/// Returns an `Input` for the first `length` bytes of `file`, at the start position and with id 0.
pub fn build_input(file: File, path: &str, length: u64, temp_directory: &Path) -> Input {
    Input {
        file,
        length,
        name: path.to_owned(),
        id: 0,
        start_position: Position::default(),
        temp_directory: temp_directory.to_owned(),
    }
}

/// Reads queued versions until `FileRegistry::dequeued_count` reaches `dequeue_limit`. After an error, the failed
/// version is requeued at the front.
pub fn read_queued_files(source: &Arc<FileSourceState>, output: &SourceSender, dequeue_limit: u64) -> Result<()> {
    let Some(_worker_guard) = source.enter_worker() else { return source.ensure_running() };
    loop {
        let mut registry = source.lock_registry();
        let Some(&id) = registry.read_queue.front().filter(|_| registry.dequeued_count < dequeue_limit) else {
            return Ok(());
        };
        registry.read_queue.pop_front();
        registry.dequeued_count += 1;
        registry.last_read_at = Some(Instant::now());
        source.publish_backlog(&registry);
        let Some(record) = registry.records.get_mut(&id) else { continue };
        (record.activity.is_queued, record.activity.is_being_read) = (false, true);
        drop(registry);
        let outcome = read_version(source, output, id);
        let registry = &mut *source.lock_registry();
        let Some(record) = registry.records.get_mut(&id) else {
            outcome?;
            continue;
        };
        record.activity.is_being_read = false;
        if outcome.is_err() {
            if !std::mem::replace(&mut record.activity.is_queued, true) {
                registry.read_queue.push_front(id);
                registry.dequeued_count -= 1;
            }
            return outcome;
        }
    }
}

fn read_version(source: &Arc<FileSourceState>, output: &SourceSender, id: u64) -> Result<()> {
    let (started_at, mut initial_row_count) = (Instant::now(), None);
    // The loop repeats if the file or its claim changes, and resumes after the last batch.
    while let Some(mut record) = source.get_record(id).filter(|record| record.stage == Stage::Reading) {
        source.ensure_running()?;
        if let Some(duplicate_path) = find_duplicate(source, &record)? {
            record.stage = Stage::Delivered;
            let on_commit = move |source: &FileSourceState, record: &Record, counts| {
                source
                    .context
                    .monitor
                    .log_info(format_args!("{}: skipped, as it is a duplicate of {duplicate_path}", record.path));
                source.context.monitor.record_file_outcome(&record.path, counts, None);
            };
            return finish_version(source, output, record, WriteBatch::default(), on_commit);
        }
        let content = match open_version(source, &record) {
            Ok(Some(content)) => content,
            Err(error) if error.is_transient => return Err(error),
            // A scan opens the file too, and reports the error.
            Ok(None) | Err(_) if handle_unavailable_version(source, output, &record)? => return Ok(()),
            Ok(None) | Err(_) => continue,
        };
        let start_row_count = *initial_row_count.get_or_insert(record.get_row_count());
        let (run, mut writes) = (begin_run(source, output, &record, start_row_count)?, WriteBatch::default());
        let outcome = emit_rows(source, output, &mut record, &content, &mut writes);
        source.context.monitor.lock_status().progress = None;
        let file_error = match outcome {
            _ if !content.is_intact() => continue,
            Err(error) if error.is_transient => return Err(error.with_location(&record.path)),
            outcome => outcome.err(),
        };
        run.into_iter().for_each(|run| run.end_run(record.get_row_count(), file_error.clone(), &mut writes));
        record.stage = file_error.map_or(Stage::Delivered, Stage::Rejected);
        let on_commit = move |source: &FileSourceState, record: &Record, counts| {
            report_outcome(source, record, counts, start_row_count, started_at.elapsed())
        };
        return finish_version(source, output, record, writes, on_commit);
    }
    Ok(())
}

/// Returns false if the record has changed since `snapshot`, in which case its content may be available on retry.
fn handle_unavailable_version(source: &FileSourceState, output: &SourceSender, snapshot: &Record) -> Result<bool> {
    let (mutation_guard, mut registry) = (source.lock_mutations(), source.lock_registry());
    let (monitor, path, row_count_text) =
        (&source.context.monitor, &snapshot.path, text::format_count(snapshot.get_row_count(), "row"));
    let is_current = registry.is_current(snapshot);
    let Some(record) = registry.records.get_mut(&snapshot.id) else { return Ok(true) };
    if (&record.path, record.metadata, record.claim, record.missing_since)
        != (path, snapshot.metadata, snapshot.claim, snapshot.missing_since)
    {
        return Ok(false);
    }
    // Reset before the locks are released, so that the record is idle for the next scan.
    record.activity.is_being_read = false;
    if is_current && record.missing_since.is_some() {
        monitor.log_warning(format_args!(
            "{path} was removed after {row_count_text}; restore it to send the remaining rows"
        ));
    } else if is_current {
        record.verification = Verification::Required;
        drop(registry);
        source.request_scan();
    } else {
        registry.remove_record(snapshot.id);
        drop((registry, mutation_guard));
        let message = format!(
            "{path} was replaced after {row_count_text}, and rowcast has no copy, so its other rows were not sent"
        );
        let error = Error::new(message, "send the earlier version again, and keep space free on the disk of stateDir");
        if source.uses_claims() {
            monitor.log_error(&error);
            monitor.record_file_outcome(path, RowCounts::default(), Some(error));
        } else {
            monitor
                .log_warning(format_args!("{path} was replaced after {row_count_text}, so it is read from its start"));
        }
        // The deletion is part of a checkpoint, since an earlier uncommitted checkpoint would otherwise restore the
        // record.
        let mut writes = WriteBatch::default();
        source.delete_keys(snapshot, &mut writes);
        send_checkpoint(output, Checkpoint::new(writes))?;
        source.claims.release_storage(snapshot.claim.storage);
    }
    Ok(true)
}

fn begin_run(
    source: &FileSourceState,
    output: &SourceSender,
    record: &Record,
    initial_row_count: u64,
) -> Result<Option<Box<dyn OpenRun>>> {
    let Context { run_observer: Some(observer), state, .. } = &source.context else { return Ok(None) };
    // The observer attributes dead letters by file name, so an earlier run with this name must have been committed.
    if source.lock_registry().uncommitted_paths.contains(&record.path) {
        source.runtime.block_on(output.commit_checkpoint(Checkpoint::default()))?;
    }
    source.runtime.block_on(observer.begin_run(state, record.id, &record.path, initial_row_count)).map(Some)
}

/// Returns early if `content` is overwritten. `writes` receives the changes that no emitted checkpoint includes, for
/// the final checkpoint.
fn emit_rows(
    source: &FileSourceState,
    output: &SourceSender,
    record: &mut Record,
    content: &Content,
    writes: &mut WriteBatch,
) -> Result<()> {
    let file = content
        .file
        .try_clone()
        .map_err(|error| Error { is_transient: true, ..convert_read_error(&record.path, &error) })?;
    let default_input = build_input(file, &record.path, record.metadata.size, &source.context.temp_directory);
    let input = Input { id: record.id, start_position: record.position.clone(), ..default_input };
    let mut reader = open_reader(input, &source.settings.format, &source.context.chain)?;
    let mut next_batch = reader.read_batch()?;
    if record.get_row_count() == 0 && source.uses_claims() {
        verify_header(source, record, reader.get_header(), next_batch.is_some(), writes)?;
    }
    while let Some(mut batch) = next_batch {
        if !content.is_intact() {
            return Ok(());
        }
        if let Some(skip_count) = record.skip_count.filter(|skip_count| *skip_count > record.position.row_count) {
            batch = skip_rows(&batch, skip_count - record.position.row_count);
        }
        let progress = Progress { label: record.path.clone(), fraction: Some(reader.get_progress()) };
        source.context.monitor.lock_status().progress = Some(progress);
        if !batch.is_empty() {
            output.send_item_blocking(Item::Rows(batch))?;
        }
        record.position = reader.get_position();
        source.update_record(record.id, |current_record| current_record.position = record.position.clone());
        source.lock_registry().last_read_at = Some(Instant::now());
        let mut checkpoint = build_checkpoint(source, record);
        checkpoint.writes.append_writes(std::mem::take(writes));
        send_checkpoint(output, checkpoint)?;
        next_batch = reader.read_batch()?;
    }
    record.position = reader.get_position();
    Ok(())
}

fn verify_header(
    source: &FileSourceState,
    record: &Record,
    header: &[String],
    has_rows: bool,
    writes: &mut WriteBatch,
) -> Result<()> {
    let is_matched_by_name = source.settings.format.columns.is_none()
        && !source.context.chain.select_file_steps(&record.path).get_required_columns().names.is_empty();
    if header.is_empty() || is_matched_by_name {
        return Ok(());
    }
    let mut known_headers = lock_mutex(&source.known_headers);
    known_headers.verify_header(header, has_rows)?;
    known_headers.add_header(header, writes);
    Ok(())
}

fn skip_rows(batch: &Batch, row_count: u64) -> Batch {
    let mut remaining_batch = Batch::new(batch.schema.clone(), batch.origin.clone());
    for row in batch.iter_rows().skip(usize::try_from(row_count).unwrap_or(usize::MAX)) {
        remaining_batch.push_row_values(row);
        remaining_batch.end_row(row.get_id(), row.get_number());
        if let Some(exclusion_reason) = row.get_exclusion_reason() {
            remaining_batch.exclude_row(remaining_batch.len() - 1, exclusion_reason.clone());
        }
    }
    remaining_batch
}

/// Returns the checkpoint that stores `record`, with a description of its position. `rowcast send` omits the
/// description, since it does not change the listener's position.
pub fn build_checkpoint(source: &FileSourceState, record: &Record) -> Checkpoint {
    let (path, row_count, mut writes) = (&record.path, record.get_row_count(), WriteBatch::default());
    let position = source.settings.single_file.is_none().then(|| match record.stage {
        Stage::Reading => format!("{path}, after row {}", text::format_number(row_count)),
        Stage::Rejected(_) => format!("{path}, refused"),
        Stage::Delivered | Stage::Retained => format!("{path}, at its end ({})", text::format_count(row_count, "row")),
    });
    writes.put_json(source.get_record_key(record.id), record);
    Checkpoint { position, ..Checkpoint::new(writes) }
}

/// Returns the path under which identical content was delivered, if `duplicateFiles = skip`.
fn find_duplicate(source: &FileSourceState, record: &Record) -> Result<Option<String>> {
    if !source.settings.should_skip_duplicates || record.position.row_count > 0 || record.skip_count.is_some() {
        return Ok(None);
    }
    if let Some(name) = source.lock_registry().uncommitted_digests.get(&record.digest) {
        return Ok(Some(name.clone()));
    }
    let name = source.runtime.block_on(source.context.state.get(format!("{DIGEST_PREFIX}{}", record.digest.0)))?;
    Ok(name.map(|name| String::from_utf8_lossy(&name).into_owned()))
}

/// Emits the version's final checkpoint. After its commit, `on_commit` runs and the version is queued for archiving.
fn finish_version(
    source: &Arc<FileSourceState>,
    output: &SourceSender,
    record: Record,
    writes: WriteBatch,
    on_commit: impl FnOnce(&FileSourceState, &Record, RowCounts) + Send + 'static,
) -> Result<()> {
    let mut checkpoint = build_checkpoint(source, &record);
    checkpoint.writes.append_writes(writes);
    if source.settings.single_file.is_some() && record.stage == Stage::Delivered {
        checkpoint.writes.delete_key(source.get_record_key(record.id));
    }
    let mut registry = source.lock_registry();
    if source.settings.should_skip_duplicates && record.stage == Stage::Delivered {
        checkpoint.writes.put_value(format!("{DIGEST_PREFIX}{}", record.digest.0), record.path.clone());
        registry.uncommitted_digests.insert(record.digest.clone(), record.path.clone());
    }
    if source.context.run_observer.is_some() {
        registry.uncommitted_paths.insert(record.path.clone());
    }
    if let Some(current_record) = registry.records.get_mut(&record.id) {
        current_record.position = record.position.clone();
        current_record.activity.uncommitted_count += 1;
        current_record.activity.is_being_read = false;
        // Otherwise rows were appended meanwhile, and the version is queued again.
        if current_record.digest == record.digest {
            current_record.stage = record.stage.clone();
            current_record.is_recovered &= !matches!(record.stage, Stage::Rejected(_));
        }
    }
    drop(registry);
    let source = source.clone();
    let commit_callback = move |counts| {
        on_commit(&source, &record, counts);
        let mut registry = source.lock_registry();
        registry.uncommitted_digests.remove(&record.digest);
        registry.uncommitted_paths.remove(&record.path);
        let Some(current_record) = registry.records.get_mut(&record.id) else { return };
        current_record.activity.uncommitted_count -= 1;
        if !current_record.has_undelivered_rows() && source.uses_claims() {
            let age = Utc::now()
                .timestamp_nanos_opt()
                .unwrap_or_default()
                .saturating_sub(current_record.metadata.modified_at);
            registry.schedule_archiving(
                record.id,
                MIN_ARCHIVE_AGE.saturating_sub(Duration::from_nanos(age.unsigned_abs())),
            );
            source.archiving_scheduled.notify_one();
        }
    };
    send_checkpoint(output, checkpoint.with_commit_callback(commit_callback))
}

fn report_outcome(
    source: &FileSourceState,
    record: &Record,
    counts: RowCounts,
    initial_row_count: u64,
    elapsed_time: Duration,
) {
    let (monitor, path) = (&source.context.monitor, &record.path);
    if let Stage::Rejected(error) = &record.stage {
        monitor.log_error(format_args!("{path} is refused{}: {error}", format_row_count_suffix(record)));
        return monitor.record_file_outcome(path, counts, Some(error.clone().with_location(path)));
    }
    let resume_suffix = if initial_row_count > 0 {
        format!(", resumed from row {}", text::format_number(initial_row_count))
    } else {
        String::new()
    };
    monitor.log_info(format_args!("{path}: {}{resume_suffix}", counts.format_summary(elapsed_time)));
    monitor.record_file_outcome(path, counts, None);
}

/// Returns a suffix such as ` after its first 12 rows`, or an empty string if no row was read.
pub fn format_row_count_suffix(record: &Record) -> String {
    match record.get_row_count() {
        0 => String::new(),
        row_count => format!(" after its first {}", text::format_count(row_count, "row")),
    }
}
