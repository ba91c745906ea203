//! Splits JSON text into items: lines, or the values at a JSON pointer. Only the current item is buffered.

use serde::de::IgnoredAny;

use super::syntax;
use crate::codecs::limits;
use crate::codecs::position::Boundary;
use crate::codecs::text::{Stream, TextFile};
use crate::codecs::window::{LineEnd, Window};
use crate::diagnostics::{Error, Result};
use crate::row::fold_name;

/// Selects the values that are the items.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selection {
    Lines,
    /// The object, or the elements of the array, at these folded path segments in each top-level value.
    Pointer(Vec<String>),
}

impl Selection {
    /// Selects each top-level object, or the elements of a top-level array.
    pub const TOP_LEVEL: Self = Self::Pointer(Vec::new());
}

/// An open object or array.
struct Container {
    is_array: bool,
    member_count: usize,
    /// The key of the current member, if this is an object.
    key: String,
    /// True if this container is on the pointer's path or is its target.
    is_selected: bool,
}

impl Container {
    fn is_at_segment(&self, segment: &str) -> bool {
        if self.is_array { segment.parse() == Ok(self.member_count - 1) } else { fold_name(&self.key) == segment }
    }
}

/// A streaming cursor over the selected items of a JSON file.
pub struct ItemReader {
    window: Window<Stream>,
    selection: Selection,
    /// The length of the current item, which is at the start of `window`.
    item_length: usize,
    /// `item_length` plus the length of the item's line terminator.
    terminated_length: usize,
    /// The number of line terminators before `window`.
    line_count: u64,
    containers: Vec<Container>,
    /// The first byte of the first top-level value.
    root_token: Option<u8>,
    /// The number of top-level values started.
    root_count: u64,
    /// The number of values that the pointer has matched.
    match_count: u64,
}

impl ItemReader {
    /// `start_boundary` must be the start of the text, or the end of a line or of a top-level item.
    pub fn new(text: &TextFile, selection: Selection, start_boundary: Boundary) -> Result<Self> {
        let mut items = Self {
            window: text.open_window(0)?,
            selection,
            item_length: 0,
            terminated_length: 0,
            line_count: 0,
            containers: Vec::new(),
            root_token: None,
            root_count: 0,
            match_count: 0,
        };
        if start_boundary.offset > 0 {
            if items.selection != Selection::Lines && items.seek_next_value()? == Some(b'[') {
                items.containers.push(Container {
                    is_array: true,
                    member_count: 1,
                    key: String::new(),
                    is_selected: true,
                });
            }
            items.window = text.open_window(start_boundary.offset)?;
            items.line_count = start_boundary.line_count;
            items.root_count = 0;
        }
        Ok(items)
    }

    /// Returns the selection passed to `new`.
    pub fn get_selection(&self) -> &Selection {
        &self.selection
    }

    /// Returns the number of top-level values started since the start boundary.
    pub fn get_root_count(&self) -> u64 {
        self.root_count
    }

    /// Returns the number of containers that enclose the current value.
    pub fn get_depth(&self) -> usize {
        self.containers.len()
    }

    /// True if the innermost open container is an array.
    #[inline]
    pub fn is_in_array(&self) -> bool {
        self.containers.last().is_some_and(|container| container.is_array)
    }

    /// Returns the JSON pointer of the current value. All enclosing containers must be objects.
    pub fn build_pointer(&self) -> String {
        let escape_key = |container: &Container| format!("/{}", container.key.replace('~', "~0").replace('/', "~1"));
        self.containers.iter().map(escape_key).collect()
    }

    /// Returns the bytes of the current item, without its line terminator.
    #[inline]
    pub fn get_item(&self) -> &[u8] {
        &self.window.get_bytes()[..self.item_length]
    }

    /// Returns the one-based line on which the current item starts.
    pub fn get_line(&self) -> u64 {
        self.line_count + 1
    }

    /// Returns the boundary after the current item.
    #[inline]
    pub fn get_boundary(&self) -> Boundary {
        let offset = self.window.get_offset() + self.terminated_length as u64;
        Boundary {
            offset,
            line_count: self.line_count + self.count_line_breaks(self.terminated_length),
            ..Boundary::default()
        }
    }

    #[inline]
    fn count_line_breaks(&self, length: usize) -> u64 {
        match self.selection {
            Selection::Lines => u64::from(length > self.item_length),
            _ => memchr::memchr_iter(b'\n', &self.window.get_bytes()[..length]).count() as u64,
        }
    }

    #[inline]
    fn consume_bytes(&mut self, length: usize) {
        self.line_count += self.count_line_breaks(length);
        self.window.consume_bytes(length);
        (self.item_length, self.terminated_length) = (0, 0);
    }

    /// Advances to the next item, or returns false at the end of the file.
    #[inline]
    pub fn read_next_item(&mut self) -> Result<bool> {
        if self.selection == Selection::Lines {
            return self.read_next_line();
        }
        while let Some(token) = self.seek_next_value()? {
            let Selection::Pointer(segments) = &self.selection else { unreachable!("lines are handled above") };
            let (depth, parent) = (self.containers.len(), self.containers.last());
            if depth > segments.len() && parent.is_some_and(|parent| parent.is_selected) {
                return self.frame_value().map(|()| true);
            }
            let is_selected =
                parent.is_none_or(|parent| parent.is_selected && parent.is_at_segment(&segments[depth - 1]));
            let is_match = is_selected && depth == segments.len();
            self.match_count += u64::from(is_match);
            match token {
                b'{' if is_match => return self.frame_value().map(|()| true),
                // An array's objects are skipped whole, which is faster than entering them.
                b'{' if !is_selected && self.is_in_array() => self.frame_value()?,
                b'{' | b'[' => self.enter_container(token, is_selected)?,
                token if is_match && token != b'n' => return Err(self.create_missing_list_error()),
                _ => self.frame_value()?,
            }
        }
        if self.match_count < self.root_count { Err(self.create_missing_list_error()) } else { Ok(false) }
    }

    fn create_missing_list_error(&self) -> Error {
        Error::new(
            format!("the JSON value that reaches line {} has no list or object at `recordPath`", self.get_line()),
            "correct `recordPath`, a JSON pointer such as \"/data/items\", or remove it to detect the list",
        )
    }

    fn read_next_line(&mut self) -> Result<bool> {
        self.consume_bytes(self.terminated_length);
        loop {
            let line = self
                .window
                .find_line(0, &LineEnd::Any)?
                .ok_or_else(|| limits::create_record_size_error(self.line_count + 1))?;
            (self.item_length, self.terminated_length) = (line.end, line.next_start);
            if line.next_start == 0 || !self.get_item().trim_ascii_start().is_empty() {
                return Ok(line.next_start > 0);
            }
            self.consume_bytes(line.next_start);
        }
    }

    /// Advances to the next value in document order and returns its first byte. The caller must then call
    /// `frame_value` or `enter_container`.
    #[inline]
    pub fn seek_next_value(&mut self) -> Result<Option<u8>> {
        self.consume_bytes(self.terminated_length);
        loop {
            let token = self.peek_token()?;
            let Some(container) = self.containers.last_mut() else { return self.start_root(token) };
            let (is_array, closing_bracket) = (container.is_array, if container.is_array { b']' } else { b'}' });
            if token == Some(closing_bracket) {
                self.consume_bytes(1);
                self.containers.pop();
                continue;
            }
            container.member_count += 1;
            if container.member_count > 1 {
                self.expect_token(b',', if is_array { "expected `,` or `]`" } else { "expected `,` or `}`" })?;
                self.consume_bytes(1);
            }
            if !is_array {
                self.read_key()?;
            }
            return self.peek_token()?.map(Some).ok_or_else(|| self.create_syntax_error(0, TRUNCATED_INPUT_CAUSE));
        }
    }

    fn start_root(&mut self, token: Option<u8>) -> Result<Option<u8>> {
        match (self.root_token, token) {
            (_, None) => return Ok(None),
            (None, Some(b'{' | b'[')) | (Some(b'{'), Some(b'{')) => self.root_token = token,
            (Some(b'['), _) => return Err(self.create_syntax_error(0, "unexpected content after the array")),
            _ => return Err(self.create_syntax_error(0, "expected an object")),
        }
        self.root_count += 1;
        Ok(token)
    }

    fn read_key(&mut self) -> Result<()> {
        self.expect_token(b'"', "expected a key in double quotes")?;
        self.frame_value()?;
        let raw = String::from_utf8_lossy(self.get_item());
        let key = syntax::decode_string(&raw).unwrap_or_default().into_owned();
        self.containers.last_mut().expect("only an open object has keys").key = key;
        self.consume_bytes(self.terminated_length);
        self.expect_token(b':', "expected `:`")?;
        self.consume_bytes(1);
        Ok(())
    }

    #[inline]
    fn expect_token(&mut self, expected: u8, message: &str) -> Result<()> {
        match self.peek_token()? {
            Some(token) if token == expected => Ok(()),
            token => Err(self.create_syntax_error(0, if token.is_some() { message } else { TRUNCATED_INPUT_CAUSE })),
        }
    }

    /// Opens the object or array that starts with `token`.
    pub fn enter_container(&mut self, token: u8, is_selected: bool) -> Result<()> {
        if self.containers.len() == limits::MAX_NESTING_DEPTH {
            return Err(limits::create_nesting_error(format_args!("the object at line {}", self.get_line())));
        }
        self.containers.push(Container { is_array: token == b'[', member_count: 0, key: String::new(), is_selected });
        self.consume_bytes(1);
        Ok(())
    }

    /// Skips whitespace and returns the next byte, which remains at the start of `window`.
    fn peek_token(&mut self) -> Result<Option<u8>> {
        loop {
            let bytes = self.window.get_bytes();
            self.consume_bytes(bytes.len() - bytes.trim_ascii_start().len());
            if !self.window.get_bytes().is_empty() || !self.window.fill_buffer()? {
                return Ok(self.window.get_bytes().first().copied());
            }
        }
    }

    /// Makes the value at the start of `window` the current item. Fails if it is invalid or too long.
    pub fn frame_value(&mut self) -> Result<()> {
        loop {
            let (bytes, is_at_end) = (self.window.get_bytes(), self.window.is_at_end());
            let mut values = serde_json::Deserializer::from_slice(bytes).into_iter::<IgnoredAny>();
            let (outcome, length) = (values.next(), values.byte_offset());
            // A number truncated at the end of `window` can parse as either complete or invalid.
            match outcome {
                Some(Ok(_)) if length <= limits::MAX_RECORD_BYTES && (length < bytes.len() || is_at_end) => {
                    (self.item_length, self.terminated_length) = (length, length);
                    return Ok(());
                }
                Some(Err(error)) if !error.is_eof() && (is_at_end || get_error_offset(&error, bytes) < bytes.len()) => {
                    return Err(self.create_syntax_error(error.line() as u64 - 1, &syntax::get_error_cause(&error)));
                }
                _ if bytes.len() > limits::MAX_RECORD_BYTES => {
                    return Err(limits::create_record_size_error(self.get_line()));
                }
                _ if is_at_end => {
                    return Err(self.create_syntax_error(self.count_line_breaks(bytes.len()), TRUNCATED_INPUT_CAUSE));
                }
                _ => _ = self.window.fill_buffer()?,
            }
        }
    }

    fn create_syntax_error(&self, line_offset: u64, cause: &str) -> Error {
        Error::new(
            format!("line {} is not valid JSON: {cause}", self.get_line() + line_offset),
            "correct the file: it must be an array of objects or one object, without comments, NaN or trailing commas",
        )
    }
}

const TRUNCATED_INPUT_CAUSE: &str = "unexpected end of input, so the file may be truncated";

/// Converts the line and column of `error` to an offset in `bytes`.
fn get_error_offset(error: &serde_json::Error, bytes: &[u8]) -> usize {
    let preceding_lines = bytes.split_inclusive(|&byte| byte == b'\n').take(error.line() - 1);
    preceding_lines.map(<[u8]>::len).sum::<usize>() + error.column()
}
