//! Implements `Reader` for workbooks, which are decoded on a separate thread.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use super::decoder::Workbook;
use super::errors::create_corruption_error;
use super::sheet_selection::select_sheets;
use crate::codecs::header::{self, Header, SAMPLE_ROWS};
use crate::codecs::input::{Input, Reader};
use crate::codecs::options::Options;
use crate::codecs::position::{ParsingRules, Position};
use crate::codecs::table::Table;
use crate::contracts::TransformChain;
use crate::diagnostics::{Error, Result, text};
use crate::row::{Batch, Numbering, Origin, Row};

enum Message {
    /// Every sheet that will be read has a header that the transform chain accepts.
    Accepted,
    Rows {
        batch: Batch,
        progress: f64,
    },
    End,
}

/// Starts the reader thread, and blocks until it has validated the headers of all selected sheets.
pub fn open_reader(input: Input, options: &Options, chain: &Arc<TransformChain>) -> Result<Box<dyn Reader>> {
    let (sender, receiver) = sync_channel(1);
    let mut reader =
        WorkbookReader { receiver, position: input.start_position.clone(), progress: 0.0, is_at_end: false };
    let (options, chain, span) = (options.clone(), chain.clone(), tracing::Span::current());
    let run_reader = move || {
        _ = sender.send(span.in_scope(|| read_workbook(input, &options, &chain, &sender)).map(|()| Message::End))
    };
    std::thread::Builder::new().name("workbook".into()).spawn(run_reader).map_err(|error| {
        Error::new_transient(format!("cannot start the workbook thread: {error}"), "raise the limit on tasks or memory")
    })?;
    reader.read_batch()?;
    Ok(Box::new(reader))
}

/// Sends the rows of all selected sheets to `sender`. Returns `Ok` early if the receiver has been dropped.
fn read_workbook(
    input: Input,
    options: &Options,
    chain: &TransformChain,
    sender: &SyncSender<Result<Message>>,
) -> Result<()> {
    let Input { file, length, name, id, start_position, .. } = input;
    if length == 0 {
        return Ok(());
    }
    let mut workbook = Workbook::from_file(file, length)?;
    if start_position.rules == ParsingRules::Original {
        workbook.ignore_merged_cells();
    }
    let (sheet_indexes, skip_message) = select_sheets(&mut workbook, options, chain, start_position.rules)?;
    if let Some(skip_message) = skip_message.filter(|_| start_position.row_count == 0) {
        tracing::info!("{}", text::escape_control_characters(&format!("{name}: {skip_message}")));
    }
    _ = sender.send(Ok(Message::Accepted));
    let mut row_count = 0;
    for (completed_count, &index) in sheet_indexes.iter().enumerate() {
        let sheet_name = workbook.sheet_names[index].clone();
        let add_sheet_location = |error: Error| error.with_location(format_args!("sheet \"{sheet_name}\""));
        let mut sheet = workbook.open_sheet(index, options.skip_lines).map_err(add_sheet_location)?;
        let mut sample = header::read_sample(&mut sheet, SAMPLE_ROWS).map_err(add_sheet_location)?;
        let header = Header::from_sample(&sample, options, chain, start_position.rules).map_err(add_sheet_location)?;
        sample.drain(..header.row_count);
        let origin = Origin { name: name.clone(), numbering: Numbering::Counted(format!("sheet {sheet_name} row")) };
        let height = sheet.height as f64;
        let mut table = Table::new(sheet, sample, header, origin, id, options, chain);
        table.row_count = row_count;
        // The row ids of the next sheet depend on this sheet's row count.
        table.always_skips_footer =
            start_position.rules == ParsingRules::Original && completed_count + 1 < sheet_indexes.len();
        table.skip_rows(start_position.row_count);
        while let Some(batch) = table.read_batch().map_err(add_sheet_location)? {
            let last_row_number = batch.iter_rows().last().as_ref().map_or(0, Row::get_number) as f64;
            let progress = (completed_count as f64 + (last_row_number / height).min(1.0)) / sheet_indexes.len() as f64;
            if sender.send(Ok(Message::Rows { batch, progress })).is_err() {
                return Ok(());
            }
        }
        row_count = table.row_count;
    }
    Ok(())
}

struct WorkbookReader {
    receiver: Receiver<Result<Message>>,
    position: Position,
    progress: f64,
    is_at_end: bool,
}

impl Reader for WorkbookReader {
    fn read_batch(&mut self) -> Result<Option<Batch>> {
        if self.is_at_end {
            return Ok(None);
        }
        match self.receiver.recv().map_err(|_| create_corruption_error("the reader thread panicked"))?? {
            Message::Accepted => Ok(None),
            Message::Rows { batch, progress } => {
                (self.position.row_count, self.progress) = (self.position.row_count + batch.len() as u64, progress);
                Ok(Some(batch))
            }
            Message::End => {
                (self.is_at_end, self.progress) = (true, 1.0);
                Ok(None)
            }
        }
    }

    fn get_position(&self) -> Position {
        self.position.clone()
    }

    fn get_progress(&self) -> f64 {
        self.progress
    }
}
