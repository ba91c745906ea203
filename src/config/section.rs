//! Typed access to the settings in a configuration tree.
//!
//! Errors are collected instead of returned, so that one run lists all of them: an accessor returns `None`, the caller
//! continues with a placeholder, and the whole configuration is rejected afterwards.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use chrono_tz::{TZ_VARIANTS, Tz};

use super::node::{ConfigError, Node, Value};
use super::units;
use crate::diagnostics::{Secret, secret, text};

/// Collects the errors and the tracked files of one pass over a configuration.
pub struct ParseContext {
    base_directory: PathBuf,
    errors: RefCell<Vec<ConfigError>>,
    /// Secrets, certificates and keys, whose content can change while the configuration does not.
    tracked_files: RefCell<Vec<PathBuf>>,
}

impl ParseContext {
    /// Relative paths are resolved against `base_directory`.
    pub fn new(base_directory: PathBuf) -> Self {
        Self { base_directory, errors: RefCell::default(), tracked_files: RefCell::default() }
    }

    /// Returns `node` as the top-level section, whose errors this context collects.
    pub fn get_root_section<'a>(&'a self, node: &'a Node) -> Section<'a> {
        Section::new(Setting { context: self, name: String::new(), value_node: Some(node), parent: node })
    }

    /// Returns the errors in the order in which they were reported.
    pub fn into_errors(self) -> Vec<ConfigError> {
        self.errors.into_inner()
    }
}

/// An object with a fixed set of keys. Dropping it reports each key that was not requested as unknown.
pub struct Section<'a> {
    setting: Setting<'a>,
    requested_keys: RefCell<Option<Vec<&'static str>>>,
}

impl<'a> Section<'a> {
    fn new(setting: Setting<'a>) -> Self {
        Self { setting, requested_keys: RefCell::new(Some(Vec::new())) }
    }

    fn get_fields(&self) -> &'a [(String, Node)] {
        match self.setting.value_node.map(|node| &node.value) {
            Some(Value::Object(fields)) => fields,
            _ => &[],
        }
    }

    /// Returns the setting `key`, which may be absent, and registers `key` as known.
    pub fn get(&self, key: &'static str) -> Setting<'a> {
        if let Some(requested_keys) = self.requested_keys.borrow_mut().as_mut() {
            requested_keys.push(key);
        }
        self.setting.create_child(key, self.get_fields().iter().find(|(name, _)| name == key).map(|(_, node)| node))
    }

    /// Whether `key` has a non-null value. Does not register `key` as known.
    pub fn has_key(&self, key: &str) -> bool {
        self.get_fields().iter().any(|(name, node)| name == key && !matches!(node.value, Value::Null))
    }

    /// Disables the unknown key check, as when an earlier error leaves the set of valid keys undetermined.
    pub fn ignore_unknown_keys(&self) {
        self.requested_keys.replace(None);
    }

    /// Reports an error at this section's line, prefixed with its key path.
    pub fn report_error(&self, message: impl std::fmt::Display, fix: impl std::fmt::Display) {
        self.setting.report_error(message, fix);
    }

    /// Hashes the value at the dot-separated `path`. The result does not depend on source locations.
    pub fn compute_fingerprint(&self, path: &str) -> u64 {
        let find_child = |node: &'a Node, key| match &node.value {
            Value::Object(fields) => fields.iter().find(|(name, _)| name == key).map(|(_, node)| node),
            _ => None,
        };
        let mut hasher = DefaultHasher::new();
        self.setting.value_node.and_then(|node| path.split('.').try_fold(node, find_child)).hash(&mut hasher);
        hasher.finish()
    }

    /// Makes a change to the content of `path` count as a change to the settings that are being read.
    fn track_file(&self, path: &Path) {
        self.setting.context.tracked_files.borrow_mut().push(path.to_owned());
    }

    /// Tracks the certificate, key and known hosts files that the parameters of a database URL or a directory URI name.
    /// Each new connection reads them, but only a restart closes the connections that used the old content.
    pub fn track_url_files(&self, url: &str) {
        const FILE_PARAMETER_WORDS: [&str; 5] = ["cert", "key", "ssl", "cafile", "hostsfile"];
        for (name, value) in url.split(['?', '&', ';']).filter_map(|parameter| parameter.split_once('=')) {
            let value = percent_encoding::percent_decode_str(value.trim()).decode_utf8_lossy();
            let path = self.get_base_directory().join(&*value);
            if FILE_PARAMETER_WORDS.iter().any(|word| name.to_lowercase().contains(word)) && path.is_file() {
                self.track_file(&path);
            }
        }
    }

    /// A fingerprint of the content of the files that were tracked since the last call.
    pub fn take_files_fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.setting.context.tracked_files.take().iter().for_each(|path| std::fs::read(path).ok().hash(&mut hasher));
        hasher.finish()
    }

    /// Returns the directory against which relative paths are resolved.
    pub fn get_base_directory(&self) -> &'a Path {
        &self.setting.context.base_directory
    }

    /// Returns `None` if the section is absent.
    pub fn get_node(&self) -> Option<&'a Node> {
        self.setting.value_node
    }
}

impl Drop for Section<'_> {
    fn drop(&mut self) {
        let Some(mut requested_keys) = self.requested_keys.take() else { return };
        requested_keys.sort_unstable();
        requested_keys.dedup();
        for (key, node) in self.get_fields().iter().filter(|(key, _)| !requested_keys.contains(&key.as_str())) {
            let fix = match text::find_closest_match(key, requested_keys.iter().copied()) {
                Some(suggestion) => format!("did you mean `{suggestion}`?"),
                None => format!("remove it; the keys known here are {}", requested_keys.join(", ")),
            };
            let unknown_setting = Setting { value_node: Some(node), ..self.setting.create_child(key, None) };
            unknown_setting.report_error("unknown key", fix);
        }
    }
}

/// The value of one key, which may be absent. Every accessor returns `None` for an absent or invalid value.
#[derive(Clone)]
pub struct Setting<'a> {
    context: &'a ParseContext,
    name: String,
    value_node: Option<&'a Node>,
    parent: &'a Node,
}

impl<'a> Setting<'a> {
    fn create_child(&self, key: &str, node: Option<&'a Node>) -> Self {
        let name = if self.name.is_empty() { key.to_owned() } else { format!("{}.{key}", self.name) };
        let node = node.filter(|node| !matches!(node.value, Value::Null));
        Self { context: self.context, name, value_node: node, parent: self.value_node.unwrap_or(self.parent) }
    }

    /// Whether the key is present and not null.
    pub fn is_set(&self) -> bool {
        self.value_node.is_some()
    }

    /// Returns `None` if the key is absent or null.
    pub fn get_node(&self) -> Option<&'a Node> {
        self.value_node
    }

    /// Whether the value is a block. Reports no error.
    pub fn is_object(&self) -> bool {
        matches!(self.value_node.map(|node| &node.value), Some(Value::Object(_)))
    }

    /// Reports an error at this setting's line, prefixed with its key path. Secrets are redacted.
    pub fn report_error(&self, message: impl std::fmt::Display, fix: impl std::fmt::Display) {
        let message = if self.name.is_empty() { message.to_string() } else { format!("{}: {message}", self.name) };
        self.context.errors.borrow_mut().push(ConfigError {
            location: self.value_node.unwrap_or(self.parent).location.clone(),
            message: secret::redact_secrets(message),
            fix: secret::redact_secrets(fix.to_string()),
        });
    }

    /// Reports an error if the value is absent. `example` is the line that the fix suggests.
    pub fn require_value(self, example: &str) -> Self {
        if !self.is_set() {
            self.report_error("missing", format!("add `{example}`"));
        }
        self
    }

    fn get_value(&self) -> Option<&'a Value> {
        match &self.value_node?.value {
            Value::Unset(name) => {
                let fix = match name.contains('.') {
                    true => "define it, or correct its spelling".to_owned(),
                    false => format!(
                        "set the environment variable {name}, or put {name}=... in a secrets.env that this user can read, \
                         beside the configuration; in a template, a column is written in quotes as \"{{{name}}}\""
                    ),
                };
                self.report_error(format!("${{{name}}} is not set"), fix);
                None
            }
            value => Some(value),
        }
    }

    /// Returns a string, number or boolean as text. Reports an error for a list or a block.
    pub fn get_text(&self) -> Option<String> {
        match self.get_value()? {
            Value::Text(text) | Value::Number(text) => Some(text.clone()),
            Value::Boolean(value) => Some(value.to_string()),
            _ => {
                self.report_error("expected one value, not a list or a block", "write it as `key = \"value\"`");
                None
            }
        }
    }

    /// Converts the trimmed text with `parse`. The error message contains the text, so do not use this for secrets.
    pub fn parse<T>(&self, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let text = self.get_text()?;
        let value = parse(text.trim());
        if value.is_none() {
            self.report_error(
                format!("\"{}\" is not valid", text::truncate_text(&text, 80)),
                format!("use {expected}"),
            );
        }
        value
    }

    /// Accepts `true`, `yes`, `on`, `false`, `no` and `off`, case-insensitively.
    pub fn parse_boolean(&self) -> Option<bool> {
        self.parse("true or false", |text| match text.to_lowercase().as_str() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            _ => None,
        })
    }

    /// Reports an error if the value is outside `range`.
    pub fn parse_integer(&self, range: RangeInclusive<usize>) -> Option<usize> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.parse(&expected, |text| text.parse().ok().filter(|number| range.contains(number)))
    }

    /// Accepts zero. A number without a unit is in milliseconds, and must be a multiple of 1,000.
    pub fn parse_duration(&self) -> Option<Duration> {
        self.parse("a time such as `500 ms`, `5 seconds`, `2 hours` or `1 day`", |text| {
            // HOCON reads a unitless number as milliseconds, which is clearly intended only for multiples of 1,000.
            if text.parse::<f64>().is_ok_and(|amount| amount > 0.0 && amount % 1000.0 != 0.0) {
                self.report_error(format!("{text} has no unit"), format!("write `{text} seconds` or `{text} ms`"));
            }
            units::parse_duration(text)
        })
    }

    /// Like `parse_duration`, but reports an error for zero.
    pub fn parse_nonzero_duration(&self) -> Option<Duration> {
        let duration = self.parse_duration()?;
        if duration.is_zero() {
            self.report_error("cannot be zero", "use a time such as `5 seconds`");
        }
        Some(duration)
    }

    /// Accepts decimal units (`KB`) and binary units (`KiB`), and returns bytes.
    pub fn parse_byte_size(&self) -> Option<u64> {
        self.parse("a size such as `512 KB` or `256 MB`", units::parse_byte_size)
    }

    /// Returns the value of the entry in `options` whose name matches, case-insensitively.
    pub fn parse_choice<T: Clone>(&self, options: &[(&str, T)]) -> Option<T> {
        let names: Vec<&str> = options.iter().map(|(name, _)| *name).collect();
        self.parse(&format!("one of {}", names.join(", ")), |text| {
            options.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, value)| value.clone())
        })
    }

    /// Accepts an IANA time zone name, case-insensitively.
    pub fn parse_time_zone(&self) -> Option<Tz> {
        let name = self.get_text()?;
        let zone = TZ_VARIANTS.into_iter().find(|zone| zone.name().eq_ignore_ascii_case(name.trim()));
        if zone.is_none() {
            let suggestion = text::find_closest_match(&name, TZ_VARIANTS.map(Tz::name)).unwrap_or("Europe/Istanbul");
            self.report_error(format!("\"{name}\" is not a time zone"), format!("use a name such as \"{suggestion}\""));
        }
        zone
    }

    /// Resolves a relative path against the base directory. The path need not exist.
    pub fn parse_path(&self) -> Option<PathBuf> {
        self.parse("a path", |text| (!text.is_empty()).then(|| self.context.base_directory.join(text)))
    }

    /// Parses the path of a certificate or key file, and tracks the file so that a reload applies content changes.
    pub fn track_path(&self) -> Option<PathBuf> {
        self.parse_path().inspect(|path| self.context.tracked_files.borrow_mut().push(path.clone()))
    }

    /// Accepts text, `{ file = PATH }`, or `{ credential = NAME }` for a systemd credential.
    pub fn read_secret(&self) -> Option<Secret> {
        self.read_secret_text().map(Secret::new)
    }

    /// Like `read_secret`, but a URL without credentials is not redacted.
    pub fn read_database_url(&self) -> Option<Secret> {
        self.read_secret_text().map(Secret::from_database_url)
    }

    fn read_secret_text(&self) -> Option<String> {
        if !self.is_object() {
            return self.get_text();
        }
        let section = self.get_section();
        let path = match (section.get("file").parse_path(), section.get("credential").get_text()) {
            (Some(path), None) => path,
            (None, Some(name)) => match std::env::var_os("CREDENTIALS_DIRECTORY") {
                Some(directory) => Path::new(&directory).join(name),
                None => Path::new("/etc/credstore").join(name),
            },
            _ => {
                self.report_error("needs exactly one secret source", "write { file = PATH } or { credential = NAME }");
                return None;
            }
        };
        match std::fs::read_to_string(&path) {
            Ok(text) => {
                section.track_file(&path);
                Some(text.trim_end_matches(['\r', '\n']).to_owned())
            }
            Err(error) => {
                self.report_error(format!("cannot read {}: {error}", path.display()), "make it readable by this user");
                None
            }
        }
    }

    /// Returns the items of a list. A single value counts as a list of one item.
    pub fn get_list(&self) -> Option<Vec<Setting<'a>>> {
        let Value::List(items) = self.get_value()? else { return Some(vec![self.clone()]) };
        let build_item =
            |(index, node)| Self { name: format!("{}[{index}]", self.name), value_node: Some(node), ..self.clone() };
        Some(items.iter().enumerate().map(build_item).collect())
    }

    /// Returns the items of a list as text. Invalid items are reported and omitted.
    pub fn get_text_list(&self) -> Option<Vec<String>> {
        Some(self.get_list()?.iter().filter_map(Setting::get_text).collect())
    }

    /// Returns the fields of a block with user-defined keys, in source order.
    pub fn get_entries(&self) -> Option<Vec<(&'a str, Setting<'a>)>> {
        let Value::Object(fields) = self.get_value()? else {
            self.report_error("expected a block", "write it as `key { name = value }`");
            return None;
        };
        Some(fields.iter().map(|(key, node)| (key.as_str(), self.create_child(key, Some(node)))).collect())
    }

    /// Returns a block with a fixed set of keys. An absent or invalid block is treated as empty.
    pub fn get_section(&self) -> Section<'a> {
        self.get_entries();
        Section::new(self.clone())
    }

    /// Like `get_section`, but returns `None` for an absent or invalid block, so its required keys are not reported.
    pub fn get_optional_section(&self) -> Option<Section<'a>> {
        self.get_entries().map(|_| Section::new(self.clone()))
    }
}
