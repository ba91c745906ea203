//! Parses the settings of a `file` target, and the options of its `destination` URI.

use encoding_rs::{Encoding, UTF_8};

use super::layout::Layout;
use super::mapper::LineMapper;
use crate::clients::directory::{Destination, Location, Marker, Template, Uri, camel, join_path, split_path};
use crate::codecs::parse_separator;
use crate::config::{Section, Setting};
use crate::diagnostics::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Csv,
    Tsv,
    JsonLines,
}

/// The formats, by `format` value or file extension.
const FORMATS: [(&str, Format); 5] = [
    ("csv", Format::Csv),
    ("txt", Format::Csv),
    ("tsv", Format::Tsv),
    ("jsonl", Format::JsonLines),
    ("ndjson", Format::JsonLines),
];
const CSV_KEYS: [&str; 3] = ["columnSeparator", "hasHeader", "escapeFormulas"];

/// The value of `fileExist`: the action to take if the output file exists.
#[derive(Clone, Debug)]
pub enum FileExistsPolicy {
    Append,
    Override,
    Fail,
    /// Archives the existing file. Without a destination, a timestamp is added to its name.
    Move(Option<Destination>),
}

/// The parsed settings of a `file` target.
#[derive(Clone)]
pub struct Settings {
    pub location: Location,
    pub name: Template,
    pub name_pattern: String,
    /// Maps a file name to the name of its temporary file.
    pub temporary_name: Template,
    exists_policy: Option<FileExistsPolicy>,
    /// True if each run produces all rows, and restarts from the beginning after an interruption.
    pub is_export: bool,
    pub marker: Option<Marker>,
    pub should_create_directory: bool,
    pub mapper: LineMapper,
}

impl Settings {
    /// Reports errors through `target`, and uses defaults for the invalid settings.
    pub fn parse(target: &Section) -> Self {
        let destination = target.get("destination").require_value("destination = \"file:out?fileName=report.csv\"");
        let mut settings = Self {
            location: Location::Local(target.get_base_directory().to_owned()),
            name: Template::default(),
            name_pattern: String::new(),
            temporary_name: Template::default(),
            exists_policy: None,
            is_export: false,
            marker: None,
            should_create_directory: true,
            mapper: LineMapper { columns: parse_columns(&target.get("columns")), ..LineMapper::default() },
        };
        let uri_result = destination
            .get_text()
            .inspect(|uri| target.track_url_files(uri))
            .map(|text| settings.read_uri(Uri::parse(&text, target.get_base_directory())?));
        let is_uri_valid = uri_result.is_some_and(|uri_result| {
            uri_result.map_err(|error| destination.report_error(error.message, error.fix)).is_ok()
        });
        let extension =
            settings.name.get_literal_affixes().1.rsplit_once('.').map(|(_, extension)| extension.to_lowercase());
        let inferred_format =
            FORMATS.iter().find(|(name, _)| Some(*name) == extension.as_deref()).map(|(_, format)| *format);
        let format = target.get("format").parse_choice(&FORMATS).or(inferred_format).unwrap_or_else(|| {
            if is_uri_valid && !target.has_key("format") {
                let fix = "end it with .csv, .tsv or .jsonl, or add `format = csv` or `format = jsonl`";
                destination.report_error("fileName's extension names no format that can be written", fix);
            }
            Format::Csv
        });
        settings.read_format(target, format);
        settings
    }

    fn read_format(&mut self, target: &Section, format: Format) {
        let mapper = &mut self.mapper;
        mapper.is_json = format == Format::JsonLines;
        if mapper.is_json {
            for setting in CSV_KEYS.map(|key| target.get(key)).iter().filter(|setting| setting.is_set()) {
                setting.report_error("is for CSV, and this file is JSON Lines", "remove it");
            }
            if mapper.layout.charset != UTF_8 {
                target.get("destination").report_error("JSON Lines is always UTF-8", "remove `charset`");
            }
        }
        let default_separator = if format == Format::Tsv { b'\t' } else { b',' };
        mapper.layout.separator = parse_separator(&target.get("columnSeparator")).unwrap_or(default_separator);
        mapper.has_header = target.get("hasHeader").parse_boolean().unwrap_or(true) && !mapper.is_json;
        mapper.should_escape_formulas = target.get("escapeFormulas").parse_boolean().unwrap_or(true);
        mapper.layout.line_end = parse_line_end(&target.get("lineSeparator")).unwrap_or(b"\n");
    }

    fn read_uri(&mut self, mut uri: Uri) -> Result<()> {
        let build_missing_error =
            || Error::new("the URI names no file", "add ?fileName=report-${date:now:yyyyMMdd}.csv");
        (self.name, self.name_pattern) =
            uri.take_parsed_option("fileName", parse_file_name)?.ok_or_else(build_missing_error)?;
        let prefixed_name =
            uri.take_parsed_option("tempPrefix", |prefix| parse_temporary_name(&format!("{prefix}${{file:name}}")))?;
        let temporary_name = uri.take_parsed_option("tempFileName", parse_temporary_name)?.or(prefixed_name);
        self.temporary_name = temporary_name.map_or_else(|| parse_temporary_name(".${file:name}"), Ok)?;
        let archive = uri.take_parsed_option("moveExisting", parse_archive)?;
        let choices = [
            ("Append", Some(FileExistsPolicy::Append)),
            ("Override", Some(FileExistsPolicy::Override)),
            ("TryRename", Some(FileExistsPolicy::Override)),
            ("Fail", Some(FileExistsPolicy::Fail)),
            ("Move", Some(FileExistsPolicy::Move(archive.clone()))),
            ("Ignore", None),
        ];
        let build_ignore_error =
            || Error::new("fileExist=Ignore would drop rows", "use Fail, with which they wait, or Move");
        self.exists_policy =
            uri.take_choice("fileExist", &choices)?.map(|policy| policy.ok_or_else(build_ignore_error)).transpose()?;
        if archive.is_some() && !matches!(self.exists_policy, Some(FileExistsPolicy::Move(_))) {
            return Err(Error::new("moveExisting has no effect", "add fileExist=Move"));
        }
        self.marker = uri.take_parsed_option("doneFileName", Marker::parse)?;
        self.should_create_directory = uri.take_bool("autoCreate")?.unwrap_or(true);
        self.mapper.layout.charset = uri.take_parsed_option("charset", parse_charset)?.unwrap_or(UTF_8);
        uri.discard_ignored_options(camel::TARGET_OPTIONS)?;
        self.location = uri.into_location()?;
        Ok(())
    }

    /// Returns `fileExist`, which defaults to `Override` for an export and otherwise to `Append`.
    pub fn get_exists_policy(&self) -> &FileExistsPolicy {
        self.exists_policy.as_ref().unwrap_or(if self.is_export {
            &FileExistsPolicy::Override
        } else {
            &FileExistsPolicy::Append
        })
    }

    /// Whether the effective `fileExist` policy is `Append`.
    pub fn is_append_mode(&self) -> bool {
        matches!(self.get_exists_policy(), FileExistsPolicy::Append)
    }

    /// Returns the layout with which `mapper` encodes rows.
    pub fn get_layout(&self) -> &Layout {
        &self.mapper.layout
    }

    /// Returns `path` prefixed with the destination's location, without secrets.
    pub fn format_location(&self, path: &str) -> String {
        join_path(&self.location.to_string(), path)
    }
}

fn parse_columns(setting: &Setting) -> Option<Vec<(String, String)>> {
    let columns: Vec<_> = match setting.is_object() {
        true => setting
            .get_entries()?
            .iter()
            .filter_map(|(name, column)| Some((name.to_string(), column.get_text()?)))
            .collect(),
        false => setting.get_text_list()?.into_iter().map(|name| (name.clone(), name)).collect(),
    };
    if columns.is_empty() {
        setting
            .report_error("is empty", "list columns, as in `columns = [id, email]`, or remove it to write all columns");
    }
    Some(columns)
}

fn parse_line_end(setting: &Setting) -> Option<&'static [u8]> {
    let text = setting.get_text()?;
    match text.to_lowercase().as_str() {
        "\n" | "\\n" | "lf" => return Some(b"\n"),
        "\r\n" | "\\r\\n" | "crlf" => return Some(b"\r\n"),
        "\r" | "\\r" | "cr" => return Some(b"\r"),
        _ => setting.report_error(format!("{text:?} is not valid"), r#"use "\n", "\r\n" or "\r""#),
    }
    None
}

fn parse_file_name(text: &str) -> Result<(Template, String)> {
    let template = Template::parse(text)?;
    if template.has_file_placeholder() {
        return Err(Error::new("can contain a date, but no ${file:...}", "remove it; all rows go to one file"));
    }
    validate_relative_path(&template.render_path("")).map(|()| (template, text.to_owned()))
}

fn parse_archive(text: &str) -> Result<Destination> {
    Destination::parse(text)
        .and_then(|archive| validate_relative_path(&archive.resolve_path("a.csv")).map(|()| archive))
}

/// Fails unless `path` names a file inside the URI's directory, the only directory that the listener may write to.
fn validate_relative_path(path: &str) -> Result<()> {
    match path.starts_with('/')
        || path.split('/').any(|component| component == "..")
        || matches!(split_path(path).1, "" | ".")
    {
        true => Err(Error::new("is not a file inside the directory", "put the directory in the URI's path")),
        false => Ok(()),
    }
}

fn parse_temporary_name(text: &str) -> Result<Template> {
    let template = Template::parse(text)?;
    match template.render_path("a.tmp") == template.render_path("b.tmp")
        || template.has_date_placeholder()
        || text.contains('/')
    {
        true => Err(Error::new("must contain the name, and no date or directory", "write it like ${file:name}.part")),
        false => Ok(template),
    }
}

fn parse_charset(label: &str) -> Result<&'static Encoding> {
    let encoding =
        Encoding::for_label(label.as_bytes()).filter(|charset| *charset == UTF_8 || charset.is_single_byte());
    let fix = "use UTF-8, or a single-byte encoding such as windows-1252";
    encoding.ok_or_else(|| Error::new(format!("\"{label}\" cannot be written"), fix))
}
