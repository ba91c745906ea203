//! Streams the content of an XML file. No DTD is processed, so only the predefined entities are resolved.

use std::io::{self, BufRead, Read};

use encoding_rs::Encoding;
use quick_xml::events::{BytesRef, BytesStart, Event};
use quick_xml::{XmlVersion, escape};

use crate::codecs::limits;
use crate::codecs::text::{Stream, TextFile};
use crate::codecs::window::Window;
use crate::diagnostics::{Error, Result, text};

/// Receives a document's content. Names have no namespace prefix.
pub trait ContentHandler {
    /// Called for each start tag, before the element's attributes.
    fn start_element(&mut self, name: &str) -> Result<()>;

    /// Called after `start_element`. An `Err` in `value` is the reason why the attribute cannot be read.
    fn add_attribute(&mut self, name: &str, value: Result<&str, String>) -> Result<()>;

    /// Called if the current element has `xsi:nil="true"`.
    fn set_nil(&mut self) {}

    /// Called for each text, CDATA or entity fragment. An `Err` is the reason why an entity cannot be resolved.
    fn add_text(&mut self, text: Result<&str, String>);

    /// Returns true to suspend reading.
    fn end_element(&mut self) -> bool;

    /// True while a record's text is collected. `MAX_RECORD_BYTES` then applies to the record, not to each event.
    fn is_in_record(&self) -> bool {
        false
    }
}

/// Fails at `max_offset`, because the parser would buffer a text or a tag of any size.
struct LimitedInput {
    window: Window<Stream>,
    max_offset: u64,
}

impl BufRead for LimitedInput {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.window.get_bytes().is_empty() {
            if self.window.get_offset() > self.max_offset {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            self.window.fill_buffer().map_err(io::Error::other)?;
        }
        Ok(self.window.get_bytes())
    }

    #[inline]
    fn consume(&mut self, length: usize) {
        self.window.consume_bytes(length);
    }
}

impl Read for LimitedInput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

/// A resumable XML parser that enforces the limits on record size and nesting depth.
pub struct XmlStream {
    reader: quick_xml::Reader<LimitedInput>,
    buffer: Vec<u8>,
    depth: usize,
    text: TextFile,
}

impl XmlStream {
    /// Starts at the beginning of `text`.
    pub fn new(text: &TextFile) -> Result<Self> {
        let mut reader =
            quick_xml::Reader::from_reader(LimitedInput { window: text.open_window(0)?, max_offset: u64::MAX });
        reader.config_mut().expand_empty_elements = true;
        Ok(Self { reader, buffer: Vec::new(), depth: 0, text: text.clone() })
    }

    /// Passes content to `handler` until it suspends reading. Returns false at the end of the file.
    #[inline]
    pub fn read_content(&mut self, handler: &mut impl ContentHandler) -> Result<bool> {
        loop {
            if !handler.is_in_record() {
                let input = self.reader.get_mut();
                input.max_offset = input.window.get_offset() + limits::MAX_RECORD_BYTES as u64;
            }
            self.buffer.clear();
            match self.reader.read_event_into(&mut self.buffer) {
                Ok(Event::Start(_)) if self.depth == limits::MAX_NESTING_DEPTH => {
                    return Err(limits::create_nesting_error(format_args!("the element at line {}", self.get_line())));
                }
                Ok(Event::Start(element)) => {
                    self.depth += 1;
                    handler.start_element(element.local_name().into_inner())?;
                    if let Err(cause) = read_attributes(&element, handler)? {
                        return Err(self.create_syntax_error(cause));
                    }
                }
                Ok(Event::End(_)) => {
                    self.depth -= 1;
                    if handler.end_element() {
                        return Ok(true);
                    }
                }
                Ok(Event::Text(text)) if self.depth > 0 => handler.add_text(Ok(&text.xml10_content())),
                Ok(Event::CData(text)) if self.depth > 0 => handler.add_text(Ok(&text.xml10_content())),
                Ok(Event::GeneralRef(name)) if self.depth > 0 => handler.add_text(resolve_entity(&name, &mut [0; 4])),
                Ok(Event::Text(text)) if text.trim_start_matches('\u{feff}').trim().is_empty() => {}
                Ok(Event::Text(_) | Event::CData(_) | Event::GeneralRef(_)) => {
                    return Err(self.create_syntax_error("there is text outside the root element"));
                }
                Ok(Event::Eof) if self.depth == 0 => return Ok(false),
                Ok(Event::Eof) => {
                    return Err(self.create_syntax_error("an element is not closed, so the file may be truncated"));
                }
                Ok(_) => {}
                Err(error) => return Err(self.convert_error(&error)),
            }
        }
    }

    fn convert_error(&self, error: &quick_xml::Error) -> Error {
        match error {
            quick_xml::Error::Io(cause) => match cause.get_ref().and_then(|cause| cause.downcast_ref::<Error>()) {
                Some(error) => error.clone(),
                None => limits::create_record_size_error(self.get_line()),
            },
            quick_xml::Error::Encoding(_) => self.text.decoding.create_invalid_line_error(self.get_line()),
            _ => self.create_syntax_error(error),
        }
    }

    fn create_syntax_error(&self, cause: impl ToString) -> Error {
        Error::new(
            format!("line {} is not valid XML: {}", self.get_line(), text::truncate_text(&cause.to_string(), 200)),
            "correct the file; in text, write & as &amp; and < as &lt;",
        )
    }

    /// Counts lines by reading the file again, so that only the error path incurs the cost.
    #[cold]
    fn get_line(&self) -> u64 {
        let (offset, mut line) = (self.reader.get_ref().window.get_offset(), 1);
        let Ok(mut window) = self.text.open_window(0) else { return line };
        while window.get_offset() < offset && window.fill_buffer() == Ok(true) {
            let length = window.get_bytes().len().min((offset - window.get_offset()) as usize);
            line += memchr::memchr_iter(b'\n', &window.get_bytes()[..length]).count() as u64;
            window.consume_bytes(length);
        }
        line
    }
}

/// The inner error is a syntax error in `element`.
#[inline]
fn read_attributes(element: &BytesStart, handler: &mut impl ContentHandler) -> Result<Result<(), String>> {
    if element.attributes_raw().is_empty() {
        return Ok(Ok(()));
    }
    // The check for repeated names takes quadratic time, and a repeated name is handled like a repeated element.
    for attribute in element.attributes().with_checks(false) {
        let attribute = match attribute {
            Ok(attribute) => attribute,
            Err(error) => return Ok(Err(error.to_string())),
        };
        let (name, prefix) = attribute.key.decompose();
        match (prefix.map(|prefix| prefix.into_inner()), name.into_inner()) {
            (Some(_), "nil") if matches!(&*attribute.value, "true" | "1") => handler.set_nil(),
            (Some(_), "nil") | (None, "xmlns") | (Some("xmlns" | "xsi"), _) => {}
            (_, name) => {
                let value = attribute.normalized_value(XmlVersion::Implicit1_0);
                handler.add_attribute(name, value.as_deref().map_err(|error| error.to_string()))?;
            }
        }
    }
    Ok(Ok(()))
}

fn resolve_entity<'a>(name: &BytesRef, buffer: &'a mut [u8; 4]) -> Result<&'a str, String> {
    match name.resolve_char_ref() {
        Ok(Some(character)) => Ok(character.encode_utf8(buffer)),
        _ => escape::resolve_xml_entity(name).ok_or_else(|| {
            format!(
                "&{}; is not one of XML's predefined entities, and no DTD is processed",
                text::truncate_text(name, 40)
            )
        }),
    }
}

/// Returns the encoding in the XML declaration at the start of `bytes`, or `None` if it is absent or unknown.
pub fn get_declared_encoding(bytes: &[u8]) -> Option<&'static Encoding> {
    let mut reader = quick_xml::Reader::from_reader(bytes.trim_ascii_start());
    let Ok(Event::Decl(declaration)) = reader.read_event() else { return None };
    // A declaration that parses as ASCII is not in UTF-16, even if it declares UTF-16.
    Encoding::for_label_no_replacement(declaration.encoding()?.ok()?.as_bytes()).map(Encoding::output_encoding)
}
