//! Parses the settings of a file listener, except the format options.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::selection::{self, Selection};
use super::sort_order::SortOrder;
use crate::clients::directory::{Destination, Location, Marker, Uri, camel, canonicalize_path, split_path};
use crate::codecs::Options;
use crate::config::{Section, Setting};
use crate::contracts::{DEFAULT_POLL_INTERVAL, TransformChain};
use crate::diagnostics::{Error, Result};

const DEFAULT_SETTLE_DELAY: Duration = Duration::from_secs(60);
/// The `readLock` values, each with whether it forces the `settle` delay. Camel's other locks coordinate consumers,
/// which rowcast does with leases.
const READ_LOCKS: [(&str, bool); 8] = [
    ("none", false),
    ("changed", true),
    ("markerFile", false),
    ("fileLock", false),
    ("rename", false),
    ("idempotent", false),
    ("idempotent-changed", true),
    ("idempotent-rename", false),
];

/// The action applied to a file after its rows are delivered.
#[derive(Clone, Debug)]
pub enum CompletionAction {
    Move(Destination),
    Delete,
    Retain,
}

/// The validated settings of a file source, from its `source` URI or from `inputPath` and `archivePath`.
#[derive(Clone)]
pub struct Settings {
    pub listener_name: String,
    pub location: Location,
    /// The name of the file passed to `rowcast send` or `rowcast preview --file`.
    pub single_file: Option<String>,
    pub selection: Selection,
    pub order: SortOrder,
    pub max_files_per_poll: Option<u64>,
    pub format: Options,
    pub completion_action: CompletionAction,
    /// The destination of rejected files. If `None`, they are not moved.
    pub error_destination: Option<Destination>,
    pub should_keep_markers: bool,
    pub should_create_directory: bool,
    pub settle_delay: Duration,
    /// True if `settle_delay` applies even when open writers can be detected.
    pub should_always_delay: bool,
    pub should_watch: bool,
    /// True if `schedule` is set. The next poll may be a day later, so each poll waits for the files that it listed.
    pub is_scheduled: bool,
    pub should_skip_duplicates: bool,
    pub retention: Option<Duration>,
    pub interval: Option<Duration>,
    /// The interval between scans while polls are blocked.
    pub scan_interval: Duration,
    /// The delay between startup and the first poll.
    pub initial_delay: Duration,
}

impl Settings {
    /// Reports errors through `listener`. Returns `None` if the location is missing or invalid.
    pub fn parse(listener: &Section, chain: &TransformChain) -> Option<Self> {
        let parse_pattern = |key| parse_setting(&listener.get(key), selection::parse_name_pattern);
        let mut settings = Self {
            listener_name: listener.get("name").get_text().unwrap_or_default().trim().to_owned(),
            location: Location::Local(PathBuf::new()),
            single_file: None,
            selection: Selection {
                include: parse_pattern("include"),
                exclude: parse_pattern("exclude"),
                is_recursive: listener.get("recursive").parse_boolean().unwrap_or(false),
                marker: parse_setting(&listener.get("doneFileName"), Marker::parse),
                ..Selection::default()
            },
            order: SortOrder::default(),
            max_files_per_poll: None,
            format: Options::parse(listener, chain),
            completion_action: CompletionAction::Retain,
            error_destination: None,
            should_keep_markers: false,
            should_create_directory: true,
            settle_delay: listener.get("settle").parse_duration().unwrap_or(DEFAULT_SETTLE_DELAY),
            should_always_delay: false,
            should_watch: listener.get("watch").parse_boolean().unwrap_or(true),
            is_scheduled: listener.has_key("schedule"),
            should_skip_duplicates: listener.get("duplicateFiles").parse_choice(&[("send", false), ("skip", true)])
                == Some(true),
            retention: listener.get("archiveRetention").parse_nonzero_duration(),
            interval: None,
            scan_interval: listener.get("interval").parse_nonzero_duration().unwrap_or(DEFAULT_POLL_INTERVAL),
            initial_delay: Duration::ZERO,
        };
        let source = listener.get("source");
        if !source.is_set() {
            settings.read_paths(listener)?;
            return Some(settings);
        }
        for (key, option) in [("inputPath", "file:DIR"), ("archivePath", "move"), ("errorPath", "moveFailed")] {
            if listener.get(key).is_set() {
                listener.get(key).report_error("cannot be used with `source`", format!("use `{option}` in the URI"));
            }
        }
        source.get_text().inspect(|uri| listener.track_url_files(uri));
        parse_setting(&source, |text| settings.read_uri(Uri::parse(text, listener.get_base_directory())?))?;
        if !listener.has_key("interval") {
            settings.scan_interval = settings.interval.unwrap_or(DEFAULT_POLL_INTERVAL);
        }
        if settings.retention.is_some() && settings.get_archive().is_none() {
            listener.get("archiveRetention").report_error("no file is archived", "add `move=DIR` to the URI");
        }
        Some(settings)
    }

    fn read_uri(&mut self, mut uri: Uri) -> Result<()> {
        let is_local = uri.get_location().get_local_path().is_some();
        let selection = &mut self.selection;
        selection.name = uri.take_template("fileName")?;
        selection.include =
            uri.take_parsed_option("include", selection::parse_name_pattern)?.or(selection.include.take());
        selection.exclude =
            uri.take_parsed_option("exclude", selection::parse_name_pattern)?.or(selection.exclude.take());
        selection.marker = uri.take_parsed_option("doneFileName", Marker::parse)?.or(selection.marker.take());
        selection.is_recursive = uri.take_bool("recursive")?.unwrap_or(selection.is_recursive);
        selection.read_path_filters(&mut uri)?;
        if selection.name.as_ref().is_some_and(|name| name.render_path("").contains('/')) {
            return Err(Error::new("fileName contains a directory", "put the directory in the URI's path"));
        }
        self.should_keep_markers = uri.take_bool("noop")?.unwrap_or(false);
        let (move_destination, should_delete) =
            (uri.take_parsed_option("move", Destination::parse)?, uri.take_bool("delete")?.unwrap_or(false));
        self.completion_action = match (move_destination, should_delete, self.should_keep_markers) {
            (Some(destination), false, false) => CompletionAction::Move(destination),
            (None, true, false) => CompletionAction::Delete,
            (None, false, false) if is_local => {
                CompletionAction::Move(Destination::SiblingDirectory(".camel".to_owned()))
            }
            (None, false, _) => CompletionAction::Retain,
            _ => return Err(Error::new("move, delete and noop are mutually exclusive", "keep one of them")),
        };
        self.error_destination = uri
            .take_parsed_option("moveFailed", Destination::parse)?
            .or(self.get_archive().and_then(Destination::get_error_destination));
        self.interval = uri.take_duration("delay")?.map(|delay| delay.max(Duration::from_millis(10)));
        self.initial_delay = uri.take_duration("initialDelay")?.unwrap_or_default();
        self.order = uri.take_parsed_option("sortBy", SortOrder::parse)?.unwrap_or_default();
        // In Camel, 0 and negative values mean no limit.
        let parse_limit =
            |text: &str| text.parse::<i64>().map_err(|_| Error::new("is not an integer", "use one such as 100"));
        let limit = uri.take_parsed_option("maxMessagesPerPoll", parse_limit)?.filter(|limit| *limit > 0);
        let is_greedy = uri.take_bool("greedy")?.unwrap_or(false);
        self.max_files_per_poll = limit.filter(|_| !is_greedy).map(i64::unsigned_abs);
        self.should_always_delay = uri.take_choice("readLock", &READ_LOCKS)?.unwrap_or(false);
        self.settle_delay = self.settle_delay.max(uri.take_duration("readLockMinAge")?.unwrap_or_default());
        if uri.take_bool("idempotent")? == Some(false) && matches!(self.completion_action, CompletionAction::Retain) {
            return Err(Error::new("idempotent=false would send every file again at each poll", "remove it"));
        }
        let must_exist =
            [uri.take_bool("startingDirectoryMustExist")?, uri.take_bool("directoryMustExist")?].contains(&Some(true));
        self.should_create_directory = uri.take_bool("autoCreate")?.unwrap_or(is_local && !must_exist);
        uri.discard_ignored_options(camel::SOURCE_OPTIONS)?;
        let parse_encoding = |label: &str| {
            let build_error =
                || Error::new(format!("\"{label}\" is not known"), "use one such as UTF-8 or windows-1252");
            encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(build_error)
        };
        self.format.encoding = uri.take_parsed_option("charset", parse_encoding)?.unwrap_or(self.format.encoding);
        self.location = uri.into_location()?;
        Ok(())
    }

    fn read_paths(&mut self, listener: &Section) -> Option<()> {
        let parse_directory =
            |setting: Setting| setting.parse_path().map(|path| std::path::absolute(&path).unwrap_or(path));
        let input_path = parse_directory(listener.get("inputPath").require_value("inputPath = /srv/inbox"));
        let archive_path = parse_directory(listener.get("archivePath").require_value("archivePath = /srv/archive"));
        let error_path = parse_directory(listener.get("errorPath"));
        let (input_path, archive_path) = (input_path?, archive_path?);
        let error_path = error_path.unwrap_or_else(|| archive_path.join("failed"));
        for (key, path) in [("archivePath", &archive_path), ("errorPath", &error_path)] {
            if canonicalize_path(path) == canonicalize_path(&input_path) {
                listener
                    .get(key)
                    .report_error("is the same directory as inputPath", "use a subdirectory or another path");
            }
        }
        self.location = Location::Local(input_path);
        self.completion_action =
            CompletionAction::Move(Destination::Directory(archive_path.to_string_lossy().into_owned()));
        self.error_destination = Some(Destination::Directory(error_path.to_string_lossy().into_owned()));
        Some(())
    }

    /// Returns the destination of delivered files, or `None` if they are deleted or retained.
    pub fn get_archive(&self) -> Option<&Destination> {
        match &self.completion_action {
            CompletionAction::Move(destination) => Some(destination),
            CompletionAction::Delete | CompletionAction::Retain => None,
        }
    }

    /// Whether a listing descends into `subdirectory`, given that it lists the parent.
    pub fn should_traverse(&self, subdirectory: &str) -> bool {
        let is_destination =
            |destination: &Destination| destination.matches_directory(subdirectory, self.location.get_local_path());
        self.selection.is_recursive
            && !selection::is_hidden(split_path(subdirectory).1)
            && !self.get_archive().into_iter().chain(&self.error_destination).any(is_destination)
    }

    /// Whether a listing reaches the relative `path` and the filters accept it, regardless of its format.
    pub fn is_path_selected(&self, path: &str) -> bool {
        let mut ancestors = std::iter::successors(Some(split_path(path).0), |directory| Some(split_path(directory).0))
            .take_while(|ancestor| !ancestor.is_empty());
        !path.starts_with('/')
            && ancestors.all(|directory| self.should_traverse(directory))
            && self.selection.matches_path(path)
    }

    /// Whether the relative `path` is selected and has a supported format.
    pub fn should_read_path(&self, path: &str) -> bool {
        self.is_path_selected(path) && self.format.can_read_file(path)
    }

    /// Whether a file of unknown format is a conventional completion marker, or has a name that `move` gives.
    pub fn is_auxiliary_file(&self, path: &str) -> bool {
        selection::is_conventional_marker(split_path(path).1)
            || self
                .get_archive()
                .into_iter()
                .chain(&self.error_destination)
                .any(|destination| destination.matches_suffix(path))
    }

    /// Returns settings with the same format options that read only the file at `path`, and do not move it.
    pub fn with_single_file(&self, path: &Path) -> Result<Self> {
        let build_error = |reason: &dyn std::fmt::Display, fix| Error::new(reason, fix).with_location(path.display());
        let canonical_path = path.canonicalize().map_err(|error| build_error(&error, "check the path"))?;
        let (Some(directory), Some(name), true) =
            (canonical_path.parent(), canonical_path.file_name(), canonical_path.is_file())
        else {
            return Err(build_error(
                &"this is not a regular file",
                "name one file; save a pipe's content to a file first",
            ));
        };
        let name = name.to_str().ok_or_else(|| build_error(&"the name is not UTF-8", "rename the file"))?;
        Ok(Self {
            location: Location::Local(directory.to_owned()),
            single_file: Some(name.to_owned()),
            selection: Selection::default(),
            completion_action: CompletionAction::Retain,
            error_destination: None,
            settle_delay: Duration::ZERO,
            should_skip_duplicates: false,
            retention: None,
            ..self.clone()
        })
    }
}

fn parse_setting<T>(setting: &Setting, parse: impl FnOnce(&str) -> Result<T>) -> Option<T> {
    parse(&setting.get_text()?).map_err(|error| setting.report_error(error.message, error.fix)).ok()
}
