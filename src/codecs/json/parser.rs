//! Parses the items of a JSON file into records.

use super::items::{ItemReader, Selection};
use super::object::{self, ObjectParser};
use crate::codecs::document::{ColumnSet, ParsedRecord, RecordParser, RowBuffer, Sample};
use crate::codecs::position::Boundary;
use crate::codecs::text::TextFile;
use crate::contracts::TransformChain;
use crate::diagnostics::{Error, Result};

/// Reading cannot resume in the middle of a wrapper, because its open containers are not stored.
pub fn has_boundaries(selection: &Selection) -> bool {
    !matches!(selection, Selection::Pointer(segments) if !segments.is_empty())
}

/// Fails unless the selected items are objects that have the mapped columns, or there are none.
pub fn sample_items(
    text: &TextFile,
    selection: Selection,
    object_parser: &ObjectParser,
    chain: &TransformChain,
) -> Result<Sample> {
    let items = ItemReader::new(text, selection, Boundary::default())?;
    let sample = Sample::from_parser(JsonParser { items, object_parser: object_parser.clone() }, chain)?;
    if let (0, Some((line, reason))) = (sample.record_count, &sample.first_error) {
        return Err(Error::new(
            format!("the file contains no object; the item at line {line} cannot be read: {reason}"),
            "supply an array of objects as `json`, or one object per line as `jsonl`",
        ));
    }
    sample.check_columns(chain).map_err(|mut error| {
        error.fix += "; each object is a row, and a nested field is named as in \"address.city\"";
        error
    })?;
    Ok(sample)
}

/// Yields one record for each selected item.
pub struct JsonParser {
    pub(super) items: ItemReader,
    pub(super) object_parser: ObjectParser,
}

impl RecordParser for JsonParser {
    const DUPLICATE_REASON: &str = object::DUPLICATE_KEY_REASON;

    #[inline]
    fn parse_record(&mut self, columns: &mut ColumnSet, buffer: &mut RowBuffer) -> Result<Option<ParsedRecord>> {
        if !self.items.read_next_item()? {
            return Ok(None);
        }
        self.object_parser.parse_item(&self.items, columns, buffer).map(Some)
    }

    #[inline]
    fn get_boundary(&self) -> Boundary {
        if has_boundaries(self.items.get_selection()) { self.items.get_boundary() } else { Boundary::default() }
    }

    #[inline]
    fn get_line(&self) -> Option<u64> {
        matches!(self.items.get_selection(), Selection::Lines).then(|| self.items.get_line())
    }
}
