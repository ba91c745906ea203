//! Parses a `split-csv` step, and replaces each row with its child rows.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use encoding_rs::Encoding;
use tokio::sync::mpsc::Sender;
use xxhash_rust::xxh3::xxh3_128;

use super::children::{ChannelClosed, ChildBatchWriter};
use super::content::{CsvContent, CsvDirectory};
use super::dialect;
use crate::codecs::{CsvDialect, CsvParser, Record, parse_encoding, parse_separator};
use crate::config::{Section, Setting};
use crate::contracts::{ColumnAccess, Item, Layout, Stage, StepAction, layout};
use crate::diagnostics::{Error, Report, Result, text};
use crate::row::{Batch, ExclusionReason, Row, RowId, RowMetadata, Value, ValueKind, fold_name};
use crate::steps::blocking_stage::run_blocking_stage;

/// The low bits of a child's id are a line counter, so that the children of one parent are stored as one id range.
const COUNTER_BITS: u32 = 36;

/// The validated settings of a `split-csv` step.
pub struct Split {
    key: String,
    columns: Vec<ChildColumn>,
    /// If set, the column `key` contains the name of a file in this directory.
    directory: Option<PathBuf>,
    encoding: &'static Encoding,
    dialect: CsvDialect,
    /// Used for a CSV that has fewer irregular records with it than with `dialect`.
    alternative_dialect: Option<CsvDialect>,
    skip_line_count: u64,
    should_trim: bool,
}

struct ChildColumn {
    name: String,
    index: usize,
    is_id: bool,
}

/// A parent's CSV after the validation pass.
struct ScannedCsv<'a> {
    content: CsvContent<'a>,
    dialect: &'a CsvDialect,
    first_id: RowId,
}

/// The reason for which a split ended early.
enum SplitError {
    Closed,
    Failed(Error),
}

impl From<ChannelClosed> for SplitError {
    fn from(_: ChannelClosed) -> Self {
        Self::Closed
    }
}

impl From<Error> for SplitError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Split {
    /// Returns `None` after reporting a missing `key`.
    pub fn parse(block: &Section) -> Option<Self> {
        let (parser, parser_alias) = (block.get("parser"), block.get("csvParser"));
        if parser.is_set() && parser_alias.is_set() {
            parser_alias.report_error("cannot be used with `parser`", "keep one of the two");
        }
        let parser = if parser.is_set() { parser } else { parser_alias };
        let should_trim = block.get("trim").parse_boolean().unwrap_or(true);
        let dialect = CsvDialect {
            separator: parse_separator(&block.get("columnSeparator")).unwrap_or(b','),
            parser: CsvParser::parse(&parser),
            allows_quote_padding: should_trim,
            ..CsvDialect::default()
        };
        Some(Self {
            columns: parse_columns(&block.get("columns").require_value("columns = [{ name = sku, index = 0 }]")),
            directory: block.get("folder").parse_path(),
            encoding: parse_encoding(&block.get("encoding")),
            skip_line_count: block.get("skipLines").parse_integer(0..=1_000_000_000).unwrap_or(0) as u64,
            alternative_dialect: dialect::create_alternative(&dialect, &parser),
            dialect,
            should_trim,
            key: block.get("key").require_value("key = attachment").get_text()?,
        })
    }

    fn open_directory(&self) -> Result<Option<CsvDirectory>> {
        self.directory.as_ref().map(|path| CsvDirectory::open_directory(path, self.encoding)).transpose()
    }

    /// Sends the child rows to `output`, tagged with `split_number`, and returns the parents without children, each
    /// with an `ExclusionReason`. Blocks the calling thread.
    fn split_batch(
        &self,
        layout: &Layout,
        parents: Batch,
        split_number: usize,
        output: &Sender<Item>,
    ) -> Result<Option<Batch>> {
        let mut writer = ChildBatchWriter::new(layout.schema.clone(), parents.origin.clone(), split_number, output);
        match self.split_parents(layout, parents, &mut writer) {
            Ok(excluded_parents) => Ok(Some(excluded_parents).filter(|batch| !batch.is_empty())),
            Err(SplitError::Closed) => Ok(None),
            Err(SplitError::Failed(error)) => Err(error),
        }
    }

    fn split_parents(
        &self,
        layout: &Layout,
        mut parents: Batch,
        writer: &mut ChildBatchWriter,
    ) -> Result<Batch, SplitError> {
        let directory = self.open_directory()?;
        let key = layout.iter_input_reads().next().expect("the key is read first");
        for index in 0..parents.len() {
            let parent = parents.get_row(index);
            if parent.get_exclusion_reason().is_some() {
                continue;
            }
            let exclusion = match self.scan_csv(parent, key, directory.as_ref()) {
                Ok(Some(csv)) => {
                    let label = if directory.is_some() { parent.get(key).text } else { &self.key };
                    self.write_child_rows(layout, parent, label, &csv, writer)?;
                    continue;
                }
                Ok(None) => ExclusionReason::Filtered,
                Err(error) if error.is_transient => return Err(error.with_location(parent.format_location()).into()),
                Err(error) => ExclusionReason::Failed { reason: format!("split-csv {} failed: {error}", self.key) },
            };
            parents.exclude_row(index, exclusion);
        }
        writer.flush_batch()?;
        Ok(layout::select_rows(
            &parents,
            (0..parents.len()).filter(|&index| parents.get_row(index).get_exclusion_reason().is_some()),
        ))
    }

    /// Reads the whole CSV before any child is created, so that a parent is either fully split or dead-lettered.
    /// Returns the CSV with its first child's id, or `None` if it has no lines.
    ///
    /// That id is a hash of the parent's id and of every line, so a restart skips a delivered child only if the CSV is
    /// unchanged.
    fn scan_csv<'a>(
        &'a self,
        parent: Row<'a>,
        key: usize,
        directory: Option<&CsvDirectory>,
    ) -> Result<Option<ScannedCsv<'a>>> {
        let text = parent.read_value(key).map_err(|reason| Error::new(reason, ""))?.text;
        let content = directory.map_or(Ok(CsvContent::Text(text)), |directory| directory.open_file(text))?;
        let column_count = self.columns.iter().map(|column| column.index + 1).max().unwrap_or(0);
        let read_lines = |dialect: &CsvDialect| -> Result<_> {
            let (mut digest, mut is_unsplit, mut is_irregular, mut first_width) = (None, column_count > 1, false, None);
            self.visit_lines::<Error>(&content, dialect, |line| {
                is_unsplit &= line.get_width() <= 1 && line.get_raw_text().contains([',', ';', '\t', '|']);
                is_irregular |= line.get_width() < column_count
                    || line.get_width() != *first_width.get_or_insert(line.get_width())
                    || line.get_raw_text().contains('\\');
                let parts = [digest.unwrap_or(parent.get_id()), xxh3_128(line.get_raw_text().as_bytes())];
                digest = Some(xxh3_128(parts.map(u128::to_le_bytes).as_flattened()));
                Ok(())
            })?;
            Ok((digest, is_unsplit, is_irregular))
        };
        let mut dialect = &self.dialect;
        let (mut digest, mut is_unsplit, is_irregular) = read_lines(dialect)?;
        if let Some(alternative) = self.alternative_dialect.as_ref().filter(|_| is_irregular)
            && dialect::is_better_dialect(&content, dialect, alternative, column_count)?
        {
            dialect = alternative;
            (digest, is_unsplit, _) = read_lines(dialect)?;
        }
        if is_unsplit && digest.is_some() {
            let message = format!("no line can be split at {:?}", char::from(self.dialect.separator));
            return Err(Error::new(message, "set the step's `columnSeparator`, and run `rowcast dead-letters replay`"));
        }
        Ok(digest.map(|digest| ScannedCsv { content, dialect, first_id: digest << COUNTER_BITS }))
    }

    fn visit_lines<E: From<Error>>(
        &self,
        content: &CsvContent,
        dialect: &CsvDialect,
        mut visit: impl FnMut(&Record) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut splitter, mut line) = (content.create_splitter(dialect.clone())?, Record::default());
        splitter.skip_lines(self.skip_line_count)?;
        while splitter.parse_record(&mut line)? {
            if !line.is_blank() {
                visit(&line)?;
            }
        }
        Ok(())
    }

    fn write_child_rows(
        &self,
        layout: &Layout,
        parent: Row,
        label: &str,
        csv: &ScannedCsv,
        writer: &mut ChildBatchWriter,
    ) -> Result<(), SplitError> {
        let location_prefix = format!("{}, {label} line", parent.format_location());
        let cleared_column_count = usize::from(self.directory.is_none());
        let (mut ids, mut last_valid_width) = (csv.first_id.., None);
        self.visit_lines::<SplitError>(&csv.content, csv.dialect, |line| {
            let parse_error = match &line.parse_error {
                Some(parse_error) => Some(parse_error.as_str()),
                None if line.is_possible_fragment && last_valid_width != Some(line.get_width()) => {
                    Some(AMBIGUOUS_RECORD_MESSAGE)
                }
                None => None,
            };
            last_valid_width = parse_error.map_or(Some(line.get_width()), |_| last_valid_width);
            let get_value =
                |column: &ChildColumn| self.get_column_value(line, column).filter(|_| line.parse_error.is_none());
            let get_computed_value = |write_index: usize| {
                write_index.checked_sub(cleared_column_count).and_then(|column| get_value(&self.columns[column]))
            };
            layout.push_row_values(
                parent,
                |write_index| get_computed_value(write_index).unwrap_or(Value::NULL),
                &mut writer.batch,
            );
            let metadata = RowMetadata { file_row_number: parent.get_file_row_number(), ..parent.get_metadata() };
            writer.batch.set_metadata(writer.batch.len(), metadata);
            let location = match self
                .columns
                .iter()
                .find(|column| column.is_id)
                .and_then(|id| Some((id, get_value(id)?)))
            {
                Some((id, value)) => {
                    format!("{location_prefix} {} ({} = {})", line.number, id.name, text::truncate_text(value.text, 80))
                }
                None => format!("{location_prefix} {}", line.number),
            };
            let exclusion = parse_error.map(str::to_owned).map(|reason| match line.parse_error {
                Some(_) => ExclusionReason::Malformed { reason, raw_text: line.get_raw_text().into_owned() },
                None => ExclusionReason::Failed { reason },
            });
            Ok(writer.end_row(ids.next().expect("the id range is unbounded"), location, exclusion)?)
        })
    }

    fn get_column_value<'a>(&self, line: &'a Record, column: &ChildColumn) -> Option<Value<'a>> {
        let text = line.get_cell(column.index)?;
        Some(Value { kind: ValueKind::Text, text: if self.should_trim { text.trim() } else { text } })
    }
}

#[async_trait]
impl StepAction for Split {
    fn get_description(&self) -> String {
        let names = self.columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ");
        match &self.directory {
            Some(directory) => {
                format!("split-csv the file that {} names in {} into {names}", self.key, directory.display())
            }
            None => format!("split-csv {} into {names}", self.key),
        }
    }

    fn list_column_accesses(&self) -> Vec<ColumnAccess> {
        let cleared_column = self.directory.is_none().then_some(&self.key);
        let writes = cleared_column
            .into_iter()
            .chain(self.columns.iter().map(|column| &column.name))
            .cloned()
            .map(ColumnAccess::Write);
        [ColumnAccess::Read { name: self.key.clone(), is_optional: false }].into_iter().chain(writes).collect()
    }

    async fn check_dependencies(&self, report: &mut Report) -> Result<()> {
        if let Some((path, _)) = self.directory.as_ref().zip(self.open_directory()?) {
            report.add_success(format!("split-csv's directory {} exists", path.display()));
        }
        Ok(())
    }

    fn is_split(&self) -> bool {
        true
    }

    async fn run_stage(self: Arc<Self>, stage: Stage) -> Result<()> {
        let split_number = stage.binder.get_split_number();
        // `split_batch` blocks on `output`, so it never runs inline.
        run_blocking_stage(stage, 0, move |layout, batch, output| self.split_batch(layout, batch, split_number, output))
            .await
    }
}

const AMBIGUOUS_RECORD_MESSAGE: &str = "this line may be the continuation of the malformed quoted cell above it";

fn parse_columns(setting: &Setting) -> Vec<ChildColumn> {
    let (items, mut columns) = (setting.get_list(), Vec::<ChildColumn>::new());
    if items.as_ref().is_some_and(Vec::is_empty) {
        setting.report_error("is empty", "list the columns, as in `columns = [{ name = sku, index = 0 }]`");
    }
    for block in items.unwrap_or_default().iter().filter_map(Setting::get_optional_section) {
        let (name, id) = (block.get("name").require_value("name = sku"), block.get("idColumn"));
        let index = block.get("index").require_value("index = 0").parse_integer(0..=16_383);
        let is_id = id.parse_boolean().unwrap_or(false);
        if is_id && columns.iter().any(|column| column.is_id) {
            id.report_error("only one column can be the id", "remove it from all but one");
        }
        let Some((text, index)) = name.get_text().zip(index) else { continue };
        if columns.iter().any(|column| fold_name(&column.name) == fold_name(&text)) {
            name.report_error("another column has this name", "use a unique name for each column");
        }
        columns.push(ChildColumn { name: text, index, is_id });
    }
    columns
}
