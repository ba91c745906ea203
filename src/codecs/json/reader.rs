//! Opens a JSON or JSON Lines file as a stream of records.

use std::sync::Arc;

use super::items::{ItemReader, Selection};
use super::locate;
use super::object::ObjectParser;
use super::parser::{JsonParser, has_boundaries, sample_items};
use crate::codecs::document::DocumentReader;
use crate::codecs::input::{Input, Reader};
use crate::codecs::options::Options;
use crate::codecs::position::Boundary;
use crate::codecs::text::TextFile;
use crate::contracts::TransformChain;
use crate::diagnostics::Result;
use crate::row::{Numbering, Origin};

/// Samples the columns and resumes at `input.start_position`. Fails if the rows cannot be located.
pub fn open_reader(
    input: Input,
    options: &Options,
    is_json_lines: bool,
    chain: &Arc<TransformChain>,
) -> Result<Box<dyn Reader>> {
    let Input { file, length, name, id, mut start_position, .. } = input;
    let text = TextFile::new(file, length, options.encoding)?;
    if start_position.row_count == 0 {
        text.validate_content(&mut text.open_window(0)?)?;
    }
    let object_parser = ObjectParser::new(&chain.get_required_columns(), text.decoding, options.should_trim);
    let configured_selection =
        if is_json_lines { Some(Selection::Lines) } else { options.record_path.clone().map(Selection::Pointer) };
    let (selection, sample) = match configured_selection {
        Some(selection) => (selection.clone(), sample_items(&text, selection, &object_parser, chain)?),
        None => locate::locate_rows(&text, &name, &object_parser, chain)?,
    };
    if !has_boundaries(&selection) {
        start_position.boundary = Boundary::default();
    }
    let parser = JsonParser { items: ItemReader::new(&text, selection, start_position.boundary)?, object_parser };
    let origin = Origin { name, numbering: Numbering::Counted(if is_json_lines { "line" } else { "item" }.into()) };
    Ok(Box::new(DocumentReader::new(parser, text, sample, chain.clone(), origin, id, start_position)))
}
