//! Implements `SourceConfig` for a directory of files.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::overlap::FileScope;
use super::pause::FilePreserver;
use super::poll::Poller;
use super::settings::Settings;
use super::source_state::FileSourceState;
use super::{inspect, reposition};
use crate::clients::directory::{InterruptOnDrop, open_directory};
use crate::config::Section;
use crate::contracts::{
    Checkpoint, Context, InputPreserver, PositionChange, Source, SourceConfig, SourceSender, SourceType, TransformChain,
};
use crate::diagnostics::{Report, Result};
use crate::runtime::run_blocking;

struct FileSourceConfig {
    settings: Arc<Settings>,
    scope: Arc<FileScope>,
}

impl FileSourceConfig {
    fn new(settings: Settings) -> Self {
        let settings = Arc::new(settings);
        Self { scope: Arc::new(FileScope::new(settings.clone())), settings }
    }
}

/// Reads the files of a local, FTP or SFTP directory.
pub const SOURCE_TYPE: SourceType =
    SourceType { description: "a directory", keys: &["inputPath", "archivePath", "source"], parse: parse_config };

/// Parses the file settings of `listener`. Returns `None` after reporting a missing or invalid location.
fn parse_config(listener: &Section, chain: &TransformChain) -> Option<Arc<dyn SourceConfig>> {
    Some(Arc::new(FileSourceConfig::new(Settings::parse(listener, chain)?)))
}

/// Returns the files that `source` selects, or `None` if it is not a file source.
pub fn get_file_scope(source: &dyn SourceConfig) -> Option<&Arc<FileScope>> {
    (source as &dyn Any).downcast_ref::<FileSourceConfig>().map(|config| &config.scope)
}

#[async_trait]
impl SourceConfig for FileSourceConfig {
    fn get_description(&self) -> String {
        match &self.settings.single_file {
            Some(name) => format!("{}/{name}", self.settings.location),
            None => format!("files in {}", self.settings.location),
        }
    }

    fn get_identity(&self) -> String {
        format!("files in {} {}", self.settings.location, self.settings.selection.get_identity())
    }

    fn get_poll_interval(&self) -> Option<Duration> {
        self.settings.interval
    }

    fn is_input_file(&self, file: &Path) -> bool {
        let relative_path =
            self.settings.location.get_local_path().and_then(|root| file.strip_prefix(root).ok()?.to_str());
        relative_path.is_some_and(|path| self.settings.should_read_path(path))
    }

    async fn open_source(&self, context: Context) -> Result<Box<dyn Source>> {
        Ok(Box::new(Poller::new(FileSourceState::open_source(self.settings.clone(), context).await?)))
    }

    async fn open_input_preserver(&self, context: Context) -> Result<Option<Box<dyn InputPreserver>>> {
        Ok(Some(Box::new(FilePreserver::new(FileSourceState::open_source(self.settings.clone(), context).await?))))
    }

    async fn check_source(&self, chain: &Arc<TransformChain>, report: &mut Report) -> Result<()> {
        let (settings, chain) = (self.settings.clone(), chain.clone());
        report.findings.extend(run_blocking(move || Ok(inspect::check_source(&settings, &chain))).await?.findings);
        Ok(())
    }

    async fn preview_rows(&self, chain: &Arc<TransformChain>, output: &SourceSender) -> Result<()> {
        let (settings, chain, output) = (self.settings.clone(), chain.clone(), output.clone());
        let directory = open_directory(&settings.location);
        let _interrupt_guard = InterruptOnDrop(directory.clone());
        run_blocking(move || inspect::preview_rows(&settings, directory.as_ref(), &chain, &output)).await
    }

    async fn prepare_position_change(&self, context: Context, change: PositionChange) -> Result<(Checkpoint, String)> {
        let source = FileSourceState::open_source(self.settings.clone(), context).await?;
        run_blocking(move || reposition::change_position(&source, change)).await
    }

    fn create_file_source(&self, path: &Path) -> Result<Arc<dyn SourceConfig>> {
        Ok(Arc::new(Self::new(self.settings.with_single_file(path)?)))
    }
}
