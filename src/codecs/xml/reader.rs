//! Opens an XML file as a stream of records.

use std::sync::Arc;

use super::field::MappedField;
use super::record::XmlParser;
use super::{events, locate};
use crate::codecs::document::{DocumentReader, Sample};
use crate::codecs::input::{Input, Reader};
use crate::codecs::options::Options;
use crate::codecs::text::TextFile;
use crate::contracts::TransformChain;
use crate::diagnostics::Result;
use crate::row::{Numbering, Origin};

/// The length of the file prefix that is searched for the XML declaration.
const DECLARATION_BYTES: usize = 256;

/// Locates the records and samples their columns. Resuming parses the file again from its start.
pub fn open_reader(input: Input, options: &Options, chain: &Arc<TransformChain>) -> Result<Box<dyn Reader>> {
    let Input { file, length, name, id, start_position, .. } = input;
    let mut text = TextFile::new(file, length, options.encoding)?;
    if let Some(encoding) = events::get_declared_encoding(text.open_window(0)?.peek_bytes(DECLARATION_BYTES)?) {
        text.set_declared_encoding(encoding);
    }
    if start_position.row_count == 0 {
        text.validate_content(&mut text.open_window(0)?)?;
    }
    let fields: Vec<MappedField> =
        chain.get_required_columns().names.iter().map(|name| MappedField::new(name)).collect();
    let record_path = locate::locate_records(&text, options.record_path.as_deref().unwrap_or_default(), &fields)?;
    let create_parser = || XmlParser::new(&text, &record_path, &fields, options.should_trim);
    let sample = Sample::from_parser(create_parser()?, chain)?;
    sample.check_columns(chain).map_err(|mut error| {
        error.fix += "; a nested element is named as in \"address.city\", and `recordPath` states where the rows are";
        error.with_location(format_args!("the records at /{}", record_path.join("/")))
    })?;
    let (parser, origin) = (create_parser()?, Origin { name, numbering: Numbering::Counted("record".into()) });
    Ok(Box::new(DocumentReader::new(parser, text, sample, chain.clone(), origin, id, start_position)))
}
