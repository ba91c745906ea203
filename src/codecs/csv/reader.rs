//! Implements `Reader` for CSV files.

use std::sync::Arc;

use super::layout::RecordLayout;
use super::sniff;
use super::split::CsvSplitter;
use crate::codecs::csv_dialect::CsvDialect;
use crate::codecs::expected_columns::ExpectedColumns;
use crate::codecs::header::{self, Header, SAMPLE_ROWS};
use crate::codecs::input::{Input, Reader};
use crate::codecs::limits;
use crate::codecs::options::Options;
use crate::codecs::position::{Boundary, ParsingRules, Position};
use crate::codecs::record::Record;
use crate::codecs::table::Table;
use crate::codecs::text::{Stream, TextFile};
use crate::codecs::window::LineEnd;
use crate::contracts::TransformChain;
use crate::diagnostics::Result;
use crate::row::{Batch, Numbering, Origin};

/// Locates the header and resumes at `input.start_position`. `default_separator` is the one that the format implies.
pub fn open_reader(
    input: Input,
    options: &Options,
    default_separator: u8,
    chain: &Arc<TransformChain>,
) -> Result<Box<dyn Reader>> {
    let Input { file, length, name, id, start_position, .. } = input;
    let text = TextFile::new(file, length, options.encoding)?;
    let is_resumed = start_position.row_count > 0;
    let mut window = text.open_window(0)?;
    if !is_resumed {
        text.validate_content(&mut window)?;
    }
    let (line_end, parser) = (options.line_end.clone(), options.parser);
    let mut dialect =
        CsvDialect { separator: default_separator, line_end, parser, allows_quote_padding: options.should_trim };
    let mut splitter = CsvSplitter::from_window(window, dialect.clone(), text.decoding, Boundary::default());
    let declared_separator = splitter.read_declared_separator()?;
    splitter.skip_lines(options.skip_lines.saturating_sub(u64::from(declared_separator.is_some())))?;
    let (mut window, start) = splitter.into_parts();
    dialect.separator =
        match is_resumed.then_some(start_position.separator).or(options.separator).or(declared_separator) {
            Some(separator) => separator,
            None => sniff::detect_separator(
                &mut window,
                &dialect,
                &ExpectedColumns::new(&chain.get_required_columns(), options),
                options.has_header,
            )?,
        };
    sniff::check_line_end(&mut window, &dialect.line_end)?;

    let first_lines = window.peek_bytes(limits::MIB)?;
    let is_crlf = dialect.line_end == LineEnd::Any
        && LineEnd::Any.find_terminator(first_lines).is_some_and(|(_, size)| size == 2);

    let mut splitter = CsvSplitter::from_window(window, dialect.clone(), text.decoding, start);
    let mut sample = header::read_sample(
        &mut splitter,
        if is_resumed { start_position.sampled_row_count as usize } else { SAMPLE_ROWS },
    )?;
    let position = Position { separator: dialect.separator, sampled_row_count: sample.len() as u32, ..start_position };
    if sample.is_empty() {
        return Ok(Box::new(CsvReader { text, table: None, position, header_cells: Vec::new() }));
    }
    let header = Header::from_sample(&sample, options, chain, position.rules)?;
    let field_count = if header.row_count > 0 { header.width } else { header.is_unnamed.len() };
    let layout = (position.rules == ParsingRules::Current).then_some(RecordLayout { field_count, is_crlf });
    let open_splitter = |boundary: Boundary| -> Result<_> {
        let mut splitter =
            CsvSplitter::from_window(text.open_window(boundary.offset)?, dialect.clone(), text.decoding, boundary);
        splitter.layout = layout;
        Ok(splitter)
    };
    sample.drain(..header.row_count);
    // `layout` can change how these records are split, and a file that has grown has more rows to profile.
    let is_irregular = |record: &Record| record.get_width() < field_count || record.get_last_line() > record.number;
    splitter.layout = layout;
    if is_resumed || sample.iter().any(is_irregular) {
        splitter = open_splitter(if header.row_count > 0 { header.end } else { start })?;
        sample = header::read_sample(&mut splitter, SAMPLE_ROWS - header.row_count)?;
    }
    let origin = Origin { name, numbering: Numbering::Counted("line".into()) };
    let header_cells = header.cells.clone();
    let mut table = Table::new(splitter, sample, header, origin, id, options, chain);
    if is_resumed {
        table.resume_reading(open_splitter(position.boundary)?, position.row_count, position.boundary);
    }
    Ok(Box::new(CsvReader { text, table: Some(table), position, header_cells }))
}

struct CsvReader {
    text: TextFile,
    /// `None` if the file is empty.
    table: Option<Table<CsvSplitter<Stream>>>,
    /// The start position, with the separator and the sample size that were selected for the file.
    position: Position,
    header_cells: Vec<String>,
}

impl Reader for CsvReader {
    fn read_batch(&mut self) -> Result<Option<Batch>> {
        self.table.as_mut().map_or(Ok(None), Table::read_batch)
    }

    fn get_position(&self) -> Position {
        let active_table = self.table.as_ref().filter(|table| table.row_count > 0);
        active_table
            .map(|table| Position { row_count: table.row_count, boundary: table.boundary, ..self.position })
            .unwrap_or_default()
    }

    fn get_header(&self) -> &[String] {
        &self.header_cells
    }

    fn get_progress(&self) -> f64 {
        self.text.get_progress()
    }
}
