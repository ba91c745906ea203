//! Parses the settings that control how a file is decoded.

use encoding_rs::Encoding;

use super::csv_dialect::{CsvParser, parse_line_end, parse_separator};
use super::document::parse_field_path;
use super::limits;
use super::window::LineEnd;
use crate::config::{Section, Setting, Value};
use crate::contracts::TransformChain;

/// A file format that rowcast can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Csv,
    Tsv,
    Json,
    JsonLines,
    /// xlsx, xlsb, xls or ods, as detected from the content.
    Workbook,
    Xml,
    Zip,
}

/// The file extensions, which are also the values of the `format` setting.
pub const FORMATS: &[(&str, Format)] = &[
    ("csv", Format::Csv),
    ("tsv", Format::Tsv),
    ("txt", Format::Csv),
    ("json", Format::Json),
    ("jsonl", Format::JsonLines),
    ("ndjson", Format::JsonLines),
    ("xlsx", Format::Workbook),
    ("xlsm", Format::Workbook),
    ("xlsb", Format::Workbook),
    ("xls", Format::Workbook),
    ("ods", Format::Workbook),
    ("xml", Format::Xml),
    ("zip", Format::Zip),
];

/// A listener's settings for every format.
#[derive(Clone, Debug)]
pub struct Options {
    pub(super) format: Option<Format>,
    /// Applies to files without a byte-order mark.
    pub encoding: &'static Encoding,
    pub has_header: bool,
    /// Column names that override those in the header.
    pub columns: Option<Vec<String>>,
    /// If `None`, the separator is detected in each file.
    pub separator: Option<u8>,
    pub line_end: LineEnd,
    pub parser: CsvParser,
    pub skip_lines: u64,
    pub skip_footer: usize,
    /// Whether `hasHeader` and `skipLines` are set explicitly, which disables the header ambiguity checks.
    pub(super) is_has_header_set: bool,
    pub(super) is_skip_lines_set: bool,
    /// A row that starts with this prefix is filtered out.
    pub(super) comment_prefix: Option<String>,
    pub should_trim: bool,
    pub(super) sheet_selection: SheetSelection,
    /// The folded segments of `recordPath`. An empty path selects the top-level values of a JSON file.
    pub(super) record_path: Option<Vec<String>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            format: None,
            encoding: encoding_rs::UTF_8,
            has_header: true,
            columns: None,
            separator: None,
            line_end: LineEnd::Any,
            parser: CsvParser::Rfc4180,
            skip_lines: 0,
            skip_footer: 0,
            is_has_header_set: false,
            is_skip_lines_set: false,
            comment_prefix: None,
            should_trim: true,
            sheet_selection: SheetSelection::default(),
            record_path: None,
        }
    }
}

impl Options {
    /// Parses the format settings of `listener`, and reports those that conflict with each other or with `chain`.
    pub fn parse(listener: &Section, chain: &TransformChain) -> Self {
        let default = Self::default();
        let options = Self {
            format: listener.get("format").parse_choice(FORMATS),
            encoding: parse_encoding(&listener.get("encoding")),
            has_header: listener.get("hasHeader").parse_boolean().unwrap_or(default.has_header),
            columns: listener.get("columns").get_text_list(),
            separator: parse_separator(&listener.get("columnSeparator")),
            line_end: parse_line_end(&listener.get("lineSeparator")),
            parser: CsvParser::parse(&listener.get("parser")),
            skip_lines: listener.get("skipLines").parse_integer(0..=1_000_000_000).unwrap_or(0) as u64,
            skip_footer: listener.get("skipFooter").parse_integer(0..=limits::MAX_FOOTER_ROWS).unwrap_or(0),
            is_has_header_set: listener.has_key("hasHeader"),
            is_skip_lines_set: listener.has_key("skipLines"),
            comment_prefix: listener.get("commentPrefix").get_text().filter(|prefix| !prefix.is_empty()),
            should_trim: listener.get("trim").parse_boolean().unwrap_or(default.should_trim),
            sheet_selection: SheetSelection::parse(&listener.get("sheet")),
            record_path: parse_record_path(&listener.get("recordPath")),
        };
        options.report_conflicts(listener, chain);
        options
    }

    fn report_conflicts(&self, listener: &Section, chain: &TransformChain) {
        let required_columns = chain.get_required_columns();
        let is_positional =
            self.columns.is_some() || (required_columns.names.is_empty() && !required_columns.indexes.is_empty());
        let is_tabular = !matches!(self.format, Some(Format::Json | Format::JsonLines | Format::Xml));
        if is_positional && is_tabular && !listener.has_key("hasHeader") {
            listener.get("hasHeader").report_error(
                "must be set when columns are selected by position: a wrong default loses a row or sends a header",
                "add `hasHeader = true` if the first row names the columns, or else `hasHeader = false`",
            );
        }
        if self.columns.as_ref().is_some_and(Vec::is_empty) {
            listener
                .get("columns")
                .report_error("is empty", "name the columns in order, as in `columns = [id, email]`");
        }
        if matches!(&self.line_end, LineEnd::Exactly(terminator) if self.separator.is_some_and(|byte| **terminator == [byte]))
        {
            listener.get("lineSeparator").report_error("is the same as `columnSeparator`", "change one of the two");
        }
    }

    pub(super) fn detect_format(&self, name: &str) -> Option<Format> {
        let name = name.to_ascii_lowercase();
        // `format` applies to the members of an archive.
        self.format.filter(|_| !name.ends_with(".zip")).or_else(|| {
            let gzip_stem = name.strip_suffix(".gz");
            let (_, extension) = gzip_stem.unwrap_or(&name).rsplit_once('.')?;
            let (_, format) = FORMATS.iter().find(|(format_extension, _)| *format_extension == extension)?;
            Some(*format).filter(|&format| gzip_stem.is_none() || !matches!(format, Format::Workbook | Format::Zip))
        })
    }

    /// Whether `format` or the extension of `name` selects a supported format.
    pub fn can_read_file(&self, name: &str) -> bool {
        self.detect_format(name).is_some()
    }
}

/// The value of the `sheet` setting.
#[derive(Clone, Debug, Default)]
pub enum SheetSelection {
    /// The only sheet that has the mapped columns and at least one row.
    #[default]
    Automatic,
    All,
    Explicit(Vec<SheetReference>),
}

/// A sheet name or a zero-based sheet index.
#[derive(Clone, Debug)]
pub struct SheetReference {
    pub(super) text: String,
    /// True if written as a number, in which case an index takes precedence over a name.
    pub(super) is_numeric: bool,
}

impl SheetSelection {
    /// Returns `Automatic` if `setting` is absent. `all` inside a list is a sheet name.
    pub fn parse(setting: &Setting) -> Self {
        let parse_reference = |item: &Setting| {
            let is_numeric = matches!(item.get_node()?.value, Value::Number(_));
            Some(SheetReference { text: item.get_text()?, is_numeric })
        };
        let Some(items) = setting.get_list() else { return Self::Automatic };
        if items.is_empty() {
            setting.report_error("names no sheet", "give a name, a zero-based index, or `all`");
        }
        let references: Vec<SheetReference> = items.iter().filter_map(parse_reference).collect();
        let is_list = matches!(setting.get_node().map(|node| &node.value), Some(Value::List(_)));
        match &references[..] {
            [reference] if !is_list && reference.text.eq_ignore_ascii_case("all") => Self::All,
            _ => Self::Explicit(references),
        }
    }
}

/// Parses the `encoding` setting. The default is UTF-8.
pub fn parse_encoding(setting: &Setting) -> &'static Encoding {
    let find_encoding = |label: &str| Encoding::for_label_no_replacement(label.as_bytes());
    let expected = "an encoding such as UTF-8, UTF-16LE, windows-1252 or ISO-8859-9";
    setting.parse(expected, find_encoding).unwrap_or(encoding_rs::UTF_8)
}

fn parse_record_path(setting: &Setting) -> Option<Vec<String>> {
    setting.parse("a path from the top of the file, such as \"/data/items\"", |path| match path.trim_end_matches('/') {
        "" => Some(Vec::new()),
        path => parse_field_path(path).filter(|_| path.starts_with('/') && !path.contains("//")),
    })
}
