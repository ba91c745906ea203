//! Implements `TargetConfig` and `Target` for a file.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use async_trait::async_trait;

use super::output_directory::OutputDirectory;
use super::pending::{PENDING_KEY, PendingOutput};
use super::publish;
use super::settings::{FileExistsPolicy, Settings};
use crate::clients::directory::{check_write_access, open_directory};
use crate::config::Section;
use crate::contracts::{
    Concurrency, Context, Mapper, OutputCommitter, PublishMode, Request, RequestLimits, RetryCause, RowValidator,
    SendOutcome, Target, TargetConfig,
};
use crate::diagnostics::{Error, Report, Result};
use crate::runtime::{lock_mutex, run_blocking};
use crate::state::WriteBatch;

struct FileTargetConfig {
    settings: Arc<Settings>,
    limits: RequestLimits,
}

/// Parses a `file` target block. Errors are reported through `target`.
pub fn parse(target: &Section) -> Arc<dyn TargetConfig> {
    Arc::new(FileTargetConfig::new(Settings::parse(target)))
}

impl FileTargetConfig {
    fn new(settings: Settings) -> Self {
        let limits =
            RequestLimits { concurrency: Concurrency::Fixed(1), max_batch_rows: 10_000, ..RequestLimits::default() };
        Self { settings: Arc::new(settings), limits }
    }
}

#[async_trait]
impl TargetConfig for FileTargetConfig {
    fn get_description(&self) -> String {
        self.settings.format_location(&self.settings.name_pattern)
    }

    fn get_request_limits(&self) -> &RequestLimits {
        &self.limits
    }

    fn create_mapper(&self, _: &Section) -> Box<dyn Mapper> {
        Box::new(self.settings.mapper.clone())
    }

    fn create_export_config(&self) -> Option<Arc<dyn TargetConfig>> {
        let mut settings = Settings::clone(&self.settings);
        settings.is_export = true;
        Some(Arc::new(Self::new(settings)))
    }

    fn has_atomic_runs(&self) -> bool {
        !self.settings.is_append_mode()
    }

    fn has_output_committer(&self) -> bool {
        true
    }

    fn get_local_path(&self) -> Option<PathBuf> {
        Some(self.settings.location.get_local_path()?.join(self.settings.name.render_path("")))
    }

    async fn open_target(&self, context: &Context) -> Result<Arc<dyn Target>> {
        let output_directory = Arc::new(OutputDirectory::new(self.settings.clone(), context.clone()));
        let pending = output_directory.run_exclusive(PendingOutput::load_or_create).await?;
        let shared_state = Mutex::new(OutputState { pending, is_committed: true });
        Ok(Arc::new(FileTarget(Arc::new(FileOutput { output_directory, shared_state }))))
    }

    async fn check_target(&self, report: &mut Report) -> Result<()> {
        let (settings, name) = (self.settings.clone(), self.settings.name.render_path(""));
        let location = settings.location.clone();
        location.get_security_warning().into_iter().for_each(|warning| report.add_warning(warning));
        let (directory, file_name) = (open_directory(&location), name.clone());
        let lookup = run_blocking(move || {
            Ok((directory.list_entries("", &|_| false)?.is_some(), directory.get_metadata(&file_name)?.is_some()))
        });
        let (has_directory, has_file) = lookup.await?;
        if !has_directory && !settings.should_create_directory {
            return Err(Error::new(format!("{location} does not exist"), "create it, or remove `autoCreate=false`"));
        }
        match location.get_local_path() {
            Some(path) => {
                check_write_access(path).map(|()| report.add_success(format!("{location} can be written")))?
            }
            None => {
                report.add_success(format!("logged in to {location}"));
                report.add_note("writing and renaming files on the server was not tried");
            }
        }
        match settings.get_exists_policy() {
            FileExistsPolicy::Append => report.add_note(format!("rows would now be appended to {name}")),
            FileExistsPolicy::Fail if has_file => {
                report.add_warning(publish::build_file_exists_error(&settings.format_location(&name)))
            }
            FileExistsPolicy::Fail => report.add_note(format!("a run's rows would now be written to {name}")),
            FileExistsPolicy::Override => report.add_note(format!("a run's rows would now replace {name}")),
            FileExistsPolicy::Move(_) => {
                report.add_note(format!("a run's rows would now replace {name}, after it is archived"))
            }
        }
        Ok(())
    }

    fn build_row_validator(&self) -> RowValidator {
        Box::new(|route, _| {
            match route.is_empty() || serde_json::from_slice::<Vec<std::borrow::Cow<str>>>(route).is_ok() {
                true => Ok(()),
                false => Err("its route is not a JSON list of column names".into()),
            }
        })
    }

    fn format_preview(&self, _: &[u8], body: &[u8]) -> Vec<u8> {
        self.settings.get_layout().decode_text(body).into_bytes()
    }
}

struct FileTarget(Arc<FileOutput>);

struct FileOutput {
    output_directory: Arc<OutputDirectory>,
    shared_state: Mutex<OutputState>,
}

struct OutputState {
    pending: PendingOutput,
    is_committed: bool,
}

impl FileOutput {
    fn lock_state(&self) -> MutexGuard<'_, OutputState> {
        lock_mutex(&self.shared_state)
    }
}

impl Drop for FileOutput {
    fn drop(&mut self) {
        self.output_directory.close_directory();
    }
}

#[async_trait]
impl Target for FileTarget {
    async fn send_request(&self, request: Request) -> SendOutcome {
        let mut pending = self.0.lock_state().pending.clone();
        // If this attempt fails or is cancelled, any segment may be longer than its recorded `end`.
        self.0.lock_state().pending.appendable_paths.clear();
        match self
            .0
            .output_directory
            .run_exclusive(move |output_directory| {
                Ok(pending.append_rows(output_directory, &request)?.map(|()| pending))
            })
            .await
        {
            // No `await` occurs between this update and the acknowledgement, so every commit contains both or neither.
            Ok(Ok(pending)) => {
                *self.0.lock_state() = OutputState { pending, is_committed: false };
                SendOutcome::Delivered
            }
            Ok(Err(reason)) => SendOutcome::Rejected { response: reason, is_too_large: false },
            Err(error) if error.is_transient => {
                SendOutcome::Retry { cause: RetryCause::Unavailable, error, retry_after: None }
            }
            Err(error) => SendOutcome::Hold(error),
        }
    }

    fn get_output_committer(&self) -> Option<Arc<dyn OutputCommitter>> {
        Some(self.0.clone())
    }
}

#[async_trait]
impl OutputCommitter for FileOutput {
    fn get_publish_mode(&self) -> PublishMode {
        let settings = &self.output_directory.settings;
        if settings.is_append_mode() && !settings.is_export { PublishMode::Rows } else { PublishMode::Run }
    }

    fn has_unpublished_rows(&self) -> bool {
        !self.lock_state().pending.files.is_empty()
    }

    fn get_progress_writes(&self) -> WriteBatch {
        let (mut state, mut writes) = (self.lock_state(), WriteBatch::default());
        if !std::mem::replace(&mut state.is_committed, true) {
            writes.put_json(PENDING_KEY, &state.pending);
        }
        writes
    }

    async fn publish_output(&self, publish_mode: PublishMode) -> Result<()> {
        let appendable_paths = std::mem::take(&mut self.lock_state().pending.appendable_paths);
        let pending = self
            .output_directory
            .run_exclusive(move |output_directory| {
                publish::publish_files(output_directory, publish_mode, appendable_paths)
            })
            .await?;
        *self.lock_state() = OutputState { pending, is_committed: true };
        Ok(())
    }
}
