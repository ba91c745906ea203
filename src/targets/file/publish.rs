//! Publishes pending rows by renaming a temporary file to the output file's name.
//!
//! Invariant: a `RenameIntent` is committed before each rename. After a crash, a missing temporary file therefore
//! proves that the rename occurred, even if a consumer has since removed the output file.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Cursor, Read, Seek, SeekFrom};

use chrono::Utc;

use super::layout::ColumnMapping;
use super::output_directory::OutputDirectory;
use super::pending::{MAX_SCHEMA_COUNT, PendingFile, PendingOutput, RenameIntent, Segment};
use super::settings::FileExistsPolicy;
use crate::clients::directory::{Destination, FileMetadata, generate_candidate_paths, get_backup_path, split_path};
use crate::contracts::{PublishMode, RUN_END_KEY, RunEnd};
use crate::diagnostics::{Error, Result, text};
use crate::state::WriteBatch;

/// An output file to which rows are appended.
struct ExistingFile {
    content: File,
    metadata: FileMetadata,
    mapping: ColumnMapping,
}

struct Publisher<'a> {
    output_directory: &'a OutputDirectory,
    pending: PendingOutput,
}

/// Publishes the committed pending output, and returns the output that remains pending.
pub fn publish_files(
    output_directory: &OutputDirectory,
    publish_mode: PublishMode,
    appendable_paths: HashSet<String>,
) -> Result<PendingOutput> {
    let mut publisher = Publisher {
        output_directory,
        pending: PendingOutput { appendable_paths, ..PendingOutput::load_or_create(output_directory)? },
    };
    publisher.resolve_rename_intent()?;
    let run_end = output_directory.load_value::<RunEnd>(RUN_END_KEY)?;
    if run_end == Some(RunEnd::Abandoned) {
        publisher.pending.files.clear();
    }
    if publish_mode == PublishMode::Run && run_end.is_none() && !publisher.pending.files.is_empty() {
        return Ok(publisher.pending);
    }
    if publish_mode == PublishMode::Run && run_end == Some(RunEnd::Snapshot) && publisher.pending.files.is_empty() {
        let name = output_directory.settings.name.render_path("");
        let header = output_directory.settings.mapper.get_configured_header();
        publisher.pending.files.push(PendingFile { name, header, ..PendingFile::default() });
    }
    let exists_policy = if publish_mode == PublishMode::Rows {
        &FileExistsPolicy::Append
    } else {
        output_directory.settings.get_exists_policy()
    };
    while let Some(pending_file) = publisher.pending.files.first().cloned() {
        // The file lock serializes publication across rowcast processes.
        let _lock = output_directory
            .settings
            .location
            .get_local_path()
            .and_then(|path| File::open(path).ok())
            .filter(|file| file.lock().is_ok());
        let publish_result = publisher.publish_file(&pending_file, exists_policy);
        publish_result.and(publisher.resolve_rename_intent())?;
    }
    if publisher.pending.segment_count > 0 || run_end.is_some() {
        publisher.delete_temporary_files()?;
    }
    output_directory.directory.release_connection();
    Ok(publisher.pending)
}

impl Publisher<'_> {
    fn publish_file(&mut self, pending_file: &PendingFile, exists_policy: &FileExistsPolicy) -> Result<()> {
        let (output_directory, directory) = (self.output_directory, &self.output_directory.directory);
        let (destination_path, existing_file) = match exists_policy {
            FileExistsPolicy::Append => self.find_append_target(pending_file)?,
            _ => (get_numbered_path(&pending_file.name, pending_file.schema_index), None),
        };
        if matches!(exists_policy, FileExistsPolicy::Fail) && directory.get_metadata(&destination_path)?.is_some() {
            return Err(build_file_exists_error(&output_directory.settings.format_location(&destination_path)));
        }
        let metadata = existing_file.as_ref().map(|existing_file| existing_file.metadata);
        let source_path = match &pending_file.segments[..] {
            [segment] if existing_file.is_none() && self.has_recorded_size(segment)? => segment.path.clone(),
            _ => self.assemble_file(pending_file, &destination_path, existing_file)?,
        };
        if destination_path.contains('/') {
            directory.create_directory(split_path(&destination_path).0)?;
        }
        if let FileExistsPolicy::Move(archive) = exists_policy {
            self.archive_existing_file(&destination_path, archive.as_ref())?;
        }
        let rename_intent = RenameIntent {
            directory: output_directory.settings.location.to_string(),
            source_path: source_path.clone(),
            destination_path: destination_path.clone(),
        };
        self.pending.rename_intent = Some(rename_intent);
        self.pending.commit_state(output_directory, WriteBatch::default())?;

        let is_unchanged = metadata.is_none() || directory.get_metadata(&destination_path)? == metadata;
        output_directory.ensure_active()?;
        if is_unchanged
            && directory.rename_file(
                &source_path,
                &destination_path,
                metadata.is_some() || matches!(exists_policy, FileExistsPolicy::Override),
            )?
        {
            return Ok(());
        }
        Err(Error::new_transient(
            format!(
                "{} changed while rows were being added, or is not a regular file",
                output_directory.settings.format_location(&destination_path)
            ),
            "if it persists, choose a name that no link, directory or other writer uses",
        ))
    }

    fn has_recorded_size(&self, segment: &Segment) -> Result<bool> {
        Ok(self.pending.appendable_paths.contains(&segment.path)
            && self.output_directory.directory.get_size(&segment.path)? == Some(segment.end))
    }

    /// Determines whether the rename in `rename_intent` occurred, and commits the result.
    fn resolve_rename_intent(&mut self) -> Result<()> {
        let (output_directory, directory) = (self.output_directory, &self.output_directory.directory);
        let Some(RenameIntent { directory: location, source_path, destination_path }) =
            self.pending.rename_intent.take()
        else {
            return Ok(());
        };
        if location != output_directory.settings.location.to_string() || directory.get_metadata(&source_path)?.is_some()
        {
            self.restore_backup(&destination_path)?;
            return self.pending.commit_state(output_directory, WriteBatch::default());
        }
        // A crash after both renames leaves the backup, whose rows a later recovery must not publish again.
        // Without the destination, the backup belongs to another listener's interrupted replacement.
        let backup_path = get_backup_path(&destination_path);
        if directory.get_metadata(&backup_path)?.is_some() && directory.get_metadata(&destination_path)?.is_some() {
            _ = directory.delete_file(&backup_path);
        }
        if let Some(marker) = &output_directory.settings.marker {
            directory.upload_file(&marker.get_path(&destination_path), &mut io::empty())?;
        }
        directory.sync_entries()?;
        let (pending_file, mut writes) = (self.pending.files.remove(0), WriteBatch::default());
        if self.pending.files.is_empty() {
            writes.delete_key(RUN_END_KEY);
        }
        self.pending.commit_state(output_directory, writes)?;
        let row_count_text = text::format_count(pending_file.row_count, "row");
        let file = output_directory.settings.format_location(&destination_path);
        match destination_path == pending_file.name {
            true => output_directory.context.monitor.log_info(format_args!("wrote {row_count_text} to {file}")),
            false => output_directory.context.monitor.log_warning(format_args!(
                "wrote {row_count_text} to {file}, since {} has other columns. Fix: list the `columns` that every row has",
                pending_file.name
            )),
        }
        Ok(())
    }

    /// Restores `path` if a non-atomic replacement, by any listener, was interrupted between its two renames.
    fn restore_backup(&self, path: &str) -> Result<()> {
        let (directory, backup_path) = (&self.output_directory.directory, get_backup_path(path));
        if directory.get_metadata(&backup_path)?.is_some() {
            directory.rename_file(&backup_path, path, false)?;
        }
        Ok(())
    }

    /// Returns the first numbered path that does not exist, or whose header contains the columns of `pending_file`.
    fn find_append_target(&self, pending_file: &PendingFile) -> Result<(String, Option<ExistingFile>)> {
        let output_directory = self.output_directory;
        for name in (0..MAX_SCHEMA_COUNT).map(|schema_index| get_numbered_path(&pending_file.name, schema_index)) {
            self.restore_backup(&name)?;
            let Some(metadata) = output_directory.directory.get_metadata(&name)? else { return Ok((name, None)) };
            let Some(mut content) =
                output_directory.directory.fetch_file(&name, &output_directory.context.temp_directory)?
            else {
                return Ok((name, None));
            };
            let mapping = match pending_file.header.is_empty() || metadata.size == 0 {
                true => Some(ColumnMapping::Identity),
                false => {
                    let header = output_directory
                        .settings
                        .get_layout()
                        .read_header(&mut content)
                        .map_err(|error| convert_read_error(&name, &error))?;
                    ColumnMapping::from_headers(&pending_file.header, &header)
                }
            };
            if let Some(mapping) = mapping {
                return Ok((name, Some(ExistingFile { content, metadata, mapping })));
            }
        }
        let message = format!(
            "{MAX_SCHEMA_COUNT} files like {} have other columns",
            output_directory.settings.format_location(&pending_file.name)
        );
        Err(Error::new(message, "move them to another directory, and set `columns`"))
    }

    /// Writes the complete new content to a temporary file, and returns its path.
    fn assemble_file(
        &self,
        pending_file: &PendingFile,
        destination_path: &str,
        existing_file: Option<ExistingFile>,
    ) -> Result<String> {
        let (output_directory, layout) = (self.output_directory, self.output_directory.settings.get_layout());
        let (mut content, mut size): (Box<dyn Read>, u64) = (Box::new(io::empty()), 0);
        let (mut prefix_bytes, mut mapping) = (layout.encode_header(&pending_file.header), ColumnMapping::Identity);
        if let Some(mut existing_file) = existing_file.filter(|existing_file| existing_file.metadata.size > 0) {
            prefix_bytes = layout
                .get_missing_line_end(&mut existing_file.content)
                .map_err(|error| convert_read_error(destination_path, &error))?;
            content = Box::new(existing_file.content.take(existing_file.metadata.size));
            size = existing_file.metadata.size;
            mapping = existing_file.mapping;
        }
        size += prefix_bytes.len() as u64;
        content = Box::new(content.chain(Cursor::new(prefix_bytes)));
        if let Some(rows) = self.concatenate_segments(&pending_file.segments, &mapping)? {
            size += rows.limit();
            content = Box::new(content.chain(rows));
        }
        let temporary_path = self.pending.get_temporary_path(output_directory, "whole");
        output_directory.create_file(&temporary_path, destination_path, &mut content, size).map(|()| temporary_path)
    }

    /// Opens one segment at a time, since each batch is a separate segment on a server that does not permit appending.
    fn concatenate_segments(&self, segments: &[Segment], mapping: &ColumnMapping) -> Result<Option<io::Take<File>>> {
        let read_segment = |segment: &Segment| {
            let rows = self.fetch_segment(segment)?.map(|file| self.read_segment_rows(file, segment, mapping));
            rows.transpose().map_err(|error| convert_read_error(&segment.path, &error))
        };
        if let [segment] = segments {
            return read_segment(segment);
        }
        let convert_error = |error| convert_read_error("the pending rows", &error);
        let mut all_rows =
            tempfile::tempfile_in(&self.output_directory.context.temp_directory).map_err(convert_error)?;
        let mut size = 0;
        for segment in segments {
            if let Some(mut rows) = read_segment(segment)? {
                size += io::copy(&mut rows, &mut all_rows).map_err(convert_error)?;
            }
        }
        all_rows.rewind().map_err(convert_error)?;
        Ok(Some(all_rows.take(size)))
    }

    /// Returns `None` if the user has discarded the segment by replacing it with an empty file.
    fn fetch_segment(&self, segment: &Segment) -> Result<Option<File>> {
        let output_directory = self.output_directory;
        let location = self.output_directory.settings.format_location(&segment.path);
        let file = output_directory.directory.fetch_file(&segment.path, &output_directory.context.temp_directory)?;
        match file.as_ref().and_then(|file| file.metadata().ok()).map(|metadata| metadata.len()) {
            Some(size) if size >= segment.end => Ok(file),
            Some(0) => {
                output_directory
                    .context
                    .monitor
                    .log_warning(format_args!("continuing without the rows of {location}, which is empty"));
                Ok(None)
            }
            _ => Err(Error::new(
                format!("{location} contained unpublished rows, and is missing or truncated"),
                "restore it, or copy it from the previous destination; to discard those rows, create it empty",
            )),
        }
    }

    fn read_segment_rows(
        &self,
        mut file: File,
        segment: &Segment,
        mapping: &ColumnMapping,
    ) -> io::Result<io::Take<File>> {
        file.seek(SeekFrom::Start(segment.start))?;
        let rows = file.take(segment.end - segment.start);
        let ColumnMapping::Reordered(order) = mapping else { return Ok(rows) };
        let mut reordered_file = BufWriter::new(tempfile::tempfile_in(&self.output_directory.context.temp_directory)?);
        self.output_directory.settings.get_layout().reorder_columns(rows, order, &mut reordered_file)?;
        let mut reordered_file = reordered_file.into_inner()?;
        let size = reordered_file.stream_position()?;
        reordered_file.rewind().map(|()| reordered_file.take(size))
    }

    fn archive_existing_file(&self, name: &str, archive: Option<&Destination>) -> Result<()> {
        let directory = &self.output_directory.directory;
        if directory.get_metadata(name)?.is_none() {
            return Ok(());
        }
        let archive_path = archive.map_or_else(|| name.to_owned(), |archive| archive.resolve_path(name));
        directory.create_directory(split_path(&archive_path).0)?;
        let now = Utc::now().timestamp_nanos_opt().unwrap_or_default().unsigned_abs();
        for destination_path in
            generate_candidate_paths(&archive_path, now).filter(|destination_path| destination_path != name)
        {
            self.output_directory.ensure_active()?;
            if directory.rename_file(name, &destination_path, false)? {
                break;
            }
        }
        Ok(())
    }

    /// Deletes the segment files, including any that were created but not recorded before a crash.
    fn delete_temporary_files(&mut self) -> Result<()> {
        let (output_directory, segment_count) = (self.output_directory, self.pending.segment_count);
        output_directory.ensure_active()?;
        for (number, path) in (0..).map(|number| (number, self.pending.get_temporary_path(output_directory, number))) {
            match output_directory.directory.get_metadata(&path)? {
                Some(_) => output_directory.directory.delete_file(&path)?,
                None if number >= segment_count => break,
                None => {}
            }
        }
        output_directory.directory.delete_file(&self.pending.get_temporary_path(output_directory, "whole"))?;
        self.pending.segment_count = 0;
        self.pending.appendable_paths.clear();
        let mut writes = WriteBatch::default();
        writes.delete_key(RUN_END_KEY);
        self.pending.commit_state(output_directory, writes)
    }
}

/// Returns `report.csv` for `schema_index` 0, `report.2.csv` for 1, and so on.
fn get_numbered_path(path: &str, schema_index: usize) -> String {
    let name = split_path(path).1;
    let (stem, extension) = path.split_at(path.len() - name.rfind('.').map_or(0, |dot_index| name.len() - dot_index));
    if schema_index == 0 { path.to_owned() } else { format!("{stem}.{}{extension}", schema_index + 1) }
}

/// Returns the error for an existing output `file` under `fileExist=Fail`.
pub fn build_file_exists_error(file: &str) -> Error {
    Error::new(format!("{file} exists, and fileExist is Fail"), "move or delete it; new rows wait until then")
}

fn convert_read_error(path: &str, error: &io::Error) -> Error {
    Error::new(format!("cannot read {path} or its copy: {error}"), "check the disks of the destination and stateDir")
}
