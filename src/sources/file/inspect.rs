//! Implements `rowcast check` and `rowcast preview` for the file source.
//!
//! Invariant: neither command uses the state store or modifies the directory.

use std::sync::Arc;

use super::listing::{self, ListedFile};
use super::settings::{CompletionAction, Settings};
use super::{claimer, read};
use crate::clients::directory::{Directory, WriterStatus, check_write_access, open_directory};
use crate::codecs::{self, Reader};
use crate::contracts::{Item, SourceSender, TransformChain};
use crate::diagnostics::{Error, Report, Result, text};

/// The number of files that `rowcast check` opens. It skips remote files larger than `MAX_DOWNLOAD_BYTES`.
const MAX_CHECKED_FILE_COUNT: usize = 5;
const MAX_DOWNLOAD_BYTES: u64 = 64 << 20;

/// Returns `None` if `file` no longer exists.
fn open_reader(
    settings: &Settings,
    directory: &dyn Directory,
    file: &ListedFile,
    chain: &Arc<TransformChain>,
) -> Result<Option<Box<dyn Reader>>> {
    let temp_directory = std::env::temp_dir();
    let Some(content) = directory.fetch_file(&file.path, &temp_directory)? else { return Ok(None) };
    let input = read::build_input(content, &file.path, file.metadata.size, &temp_directory);
    codecs::open_reader(input, &settings.format, chain).map(Some).map_err(|error| error.with_location(&file.path))
}

/// Sends the rows of the listed files to `output` until it closes. Skips files that are open for writing, unless
/// `single_file` is set.
pub fn preview_rows(
    settings: &Settings,
    directory: &dyn Directory,
    chain: &Arc<TransformChain>,
    output: &SourceSender,
) -> Result<()> {
    let listing = listing::list_files(settings, directory)?.ok_or_else(|| listing::build_not_found_error(settings))?;
    for file in listing.files.iter().take_while(|_| !output.is_closed()) {
        if settings.single_file.is_none() && directory.get_writer_status(&file.path) == WriterStatus::Open {
            continue;
        }
        let Some(mut reader) = open_reader(settings, directory, file, chain)? else { continue };
        while let Some(batch) = reader.read_batch().map_err(|error| error.with_location(&file.path))? {
            output.send_item_blocking(Item::Rows(batch))?;
        }
    }
    Ok(())
}

/// Checks the listing, the columns of the first files, the connection security and the write permissions.
pub fn check_source(settings: &Settings, chain: &Arc<TransformChain>) -> Report {
    let mut report = Report::default();
    if let Err(error) = check_files(settings, chain, &mut report) {
        report.add_failure(error);
    }
    settings.location.get_security_warning().into_iter().for_each(|warning| report.add_warning(warning));
    let mut modified_directories: Vec<&str> = settings
        .get_archive()
        .into_iter()
        .chain(&settings.error_destination)
        .map(|destination| destination.get_base_directory())
        .collect();
    if !matches!(settings.completion_action, CompletionAction::Retain) {
        modified_directories.insert(0, "");
    }
    match settings.location.get_local_path() {
        Some(root) => {
            match modified_directories.iter().try_for_each(|directory| check_write_access(&root.join(directory))) {
                Err(error) => report.add_failure(error),
                Ok(()) if modified_directories.is_empty() => {}
                Ok(()) => report.add_success("files can be moved out of the directory"),
            }
        }
        None if modified_directories.is_empty() => {}
        None => report.add_note("moving and deleting files on the server was not tried"),
    }
    report
}

fn check_files(settings: &Settings, chain: &Arc<TransformChain>, report: &mut Report) -> Result<()> {
    let directory = open_directory(&settings.location);
    let Some(listing) = listing::list_files(settings, directory.as_ref())? else {
        if !settings.should_create_directory {
            return Err(listing::build_not_found_error(settings));
        }
        report.add_warning(Error::new(
            listing::build_not_found_error(settings).message,
            "check the path; rowcast creates it when it starts",
        ));
        return Ok(());
    };
    report.add_success(format!(
        "{} contains {} to read",
        settings.location,
        text::format_count(listing.files.len() as u64, "file")
    ));
    for (path, diagnostic) in listing.get_diagnostics() {
        match listing.errors.iter().find(|(error_path, _)| *error_path == path) {
            Some((_, error)) => report.add_warning(error.clone()),
            None => report.add_note(diagnostic),
        }
    }
    let is_within_size_limit =
        |file: &&ListedFile| settings.location.get_local_path().is_some() || file.metadata.size <= MAX_DOWNLOAD_BYTES;
    let (mut checked_count, mut has_permission_denied, mut has_unknown_writers) =
        (0, false, settings.location.get_local_path().is_none());
    for file in listing.files.iter().filter(is_within_size_limit).take(MAX_CHECKED_FILE_COUNT) {
        let writer_status = directory.get_writer_status(&file.path);
        has_permission_denied |= matches!(writer_status, WriterStatus::PermissionDenied(_));
        has_unknown_writers |= writer_status == WriterStatus::Unknown;
        if writer_status == WriterStatus::Open {
            report.add_note(format!("{} is still being written", file.path));
            continue;
        }
        checked_count += 1;
        match open_reader(settings, directory.as_ref(), file, chain) {
            Ok(_) => report.add_success(format!("{} has the columns that the mapping needs", file.path)),
            Err(error) => report.add_failure(error),
        }
    }
    if checked_count == 0 {
        report.add_note("the mapping was not tried on a file; `rowcast preview --file PATH` does that");
    }
    match &settings.selection.marker {
        Some(marker) => {
            report.add_note(format!("a file is read once its marker exists: {} for a.csv", marker.get_path("a.csv")))
        }
        None if has_permission_denied => {
            report.add_warning(claimer::build_missing_capability_warning(settings.settle_delay))
        }
        None if has_unknown_writers || settings.should_always_delay => {
            report.add_note(format!(
                "a file is read once it has stayed unchanged for {}",
                text::format_duration(settings.settle_delay)
            ));
        }
        None => {}
    }
    Ok(())
}
