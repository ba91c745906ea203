//! Reads the zip container of xlsx, xlsb and ods workbooks.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::sync::LazyLock;

use quick_xml::events::{BytesStart, Event};
use regex::bytes::Regex;
use zip::ZipArchive;

use super::errors::{convert_error, create_encryption_error};
use super::memory_budget::MemoryBudget;
use crate::codecs::limits;
use crate::diagnostics::Result;

/// Matches the end of a formula that no value follows. A false positive costs only an additional scan.
static UNCALCULATED_FORMULA_PATTERN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u)f>\s*(</(\w+:)?c>|<(\w+:)?v\s*(/>|></))").expect("the pattern is valid"));

/// A validated zip container. Part names are case-insensitive.
pub struct Package {
    zip: ZipArchive<BufReader<File>>,
    /// Keyed by normalized path.
    parts: HashMap<String, Part>,
    /// True if a formula may lack its cached result.
    pub may_have_uncalculated_formulas: bool,
    pub has_merged_cells: bool,
}

struct Part {
    index: usize,
    inflated_size: u64,
}

/// The main part of an xlsx or xlsb package.
pub struct WorkbookPart {
    pub path: String,
}

impl WorkbookPart {
    fn split_path(&self) -> (&str, &str) {
        self.path.split_at(self.path.rfind('/').map_or(0, |slash_index| slash_index + 1))
    }

    /// Resolves `target`, which is absolute or relative to this part's directory.
    pub fn get_sibling_path(&self, target: &str) -> String {
        target.strip_prefix('/').map_or_else(|| format!("{}{target}", self.split_path().0), String::from)
    }

    /// Returns the path of the `.rels` part that lists this part's relationships.
    pub fn get_relationships_path(&self) -> String {
        self.get_sibling_path(&format!("_rels/{}.rels", self.split_path().1))
    }
}

fn normalize_path(path: &str) -> String {
    path.to_ascii_lowercase().replace('\\', "/")
}

/// Reserves the memory that an XML part costs, from its bytes alone, as they are inflated.
#[derive(Default)]
struct XmlMemoryEstimator {
    is_shared_strings: bool,
    /// The bytes since the last chunk with a tag. The parser buffers each token entirely, so the maximum is reserved.
    token_size: u64,
    max_token_size: u64,
}

impl XmlMemoryEstimator {
    /// Reserves memory for `chunk` in `budget`, and returns the number of merged ranges in it.
    fn measure_chunk(&mut self, chunk: &[u8], budget: &mut MemoryBudget) -> Result<u64> {
        let count_byte = |byte| memchr::memchr_iter(byte, chunk).count() as u64;
        let (size, tag_count) = (chunk.len() as u64, count_byte(b'<'));
        self.token_size = if tag_count == 0 { self.token_size + size } else { 0 };
        budget.reserve_bytes(3 * self.token_size.saturating_sub(self.max_token_size), "longest XML text")?;
        self.max_token_size = self.max_token_size.max(self.token_size);
        // The parser keeps a stack of open elements. Real nesting is far less deep than this allowance.
        let unclosed_count = tag_count.saturating_sub(2 * count_byte(b'/') + 64);
        budget.reserve_bytes(16 * unclosed_count, "nested XML elements")?;
        if self.is_shared_strings {
            // `<si/>` costs 24 bytes, and `<si><t>text</t></si>` a heap block as well.
            budget.reserve_bytes(size + 20 * tag_count, "shared strings")?;
        }
        let range_count = memchr::memmem::find_iter(chunk, b"mergeCell").count() as u64;
        budget.reserve_bytes(32 * range_count, "merged cells").map(|()| range_count)
    }
}

impl Package {
    /// Inflates every part once and discards the output: the sizes that a zip declares can be false, and calamine
    /// stops before a sheet's checksum, so corrupt cells would be sent.
    pub fn from_file(file: File, length: u64, budget: &mut MemoryBudget) -> Result<Self> {
        const OVERLAP_BYTES: usize = 64;
        let mut zip = ZipArchive::new(BufReader::new(file)).map_err(convert_error)?;
        limits::check_declared_inflation(length, &zip)?;
        let (mut inflated_bytes, mut buffer, mut parts) = (0, vec![0; 64 * 1024], HashMap::new());
        let (mut may_have_uncalculated_formulas, mut has_merged_cells) = (false, false);
        for index in 0..zip.len() {
            if zip.by_index_raw(index).map_err(convert_error)?.encrypted() {
                return Err(create_encryption_error());
            }
            let mut part = zip.by_index(index).map_err(convert_error)?;
            let (path, start) = (normalize_path(&String::from_utf8_lossy(part.name_raw())), inflated_bytes);
            let is_xml = path.ends_with(".xml") || path.ends_with(".rels");
            let mut estimator = XmlMemoryEstimator {
                is_shared_strings: path.ends_with("sharedstrings.xml"),
                ..XmlMemoryEstimator::default()
            };
            let may_be_sheet = !estimator.is_shared_strings && path != "content.xml";
            while let byte_count @ 1.. = part.read(&mut buffer[OVERLAP_BYTES..]).map_err(convert_error)? {
                inflated_bytes += byte_count as u64;
                limits::check_inflation(length, inflated_bytes)?;
                let chunk = &buffer[..OVERLAP_BYTES + byte_count];
                has_merged_cells |= is_xml && estimator.measure_chunk(&chunk[OVERLAP_BYTES..], budget)? > 0;
                may_have_uncalculated_formulas |= may_be_sheet && UNCALCULATED_FORMULA_PATTERN.is_match(chunk);
                buffer.copy_within(byte_count..OVERLAP_BYTES + byte_count, 0);
            }
            parts.insert(path, Part { index, inflated_size: inflated_bytes - start });
        }
        Ok(Self { zip, parts, may_have_uncalculated_formulas, has_merged_cells })
    }

    /// Ignores case, and treats `\` in `name` as `/`.
    pub fn has_part(&self, name: &str) -> bool {
        self.parts.contains_key(&normalize_path(name))
    }

    /// Returns the inflated size in bytes, or 0 if the part does not exist.
    pub fn get_part_size(&self, name: &str) -> u64 {
        self.parts.get(&normalize_path(name)).map_or(0, |part| part.inflated_size)
    }

    /// Yields the normalized paths that start with `prefix`, which must be lowercase.
    pub fn list_parts(&self, prefix: &str) -> impl Iterator<Item = String> {
        self.parts.keys().filter(move |path| path.starts_with(prefix)).cloned()
    }

    /// Returns an empty reader if the part does not exist.
    pub fn open_part(&mut self, name: &str) -> Result<Box<dyn BufRead + '_>> {
        Ok(match self.parts.get(&normalize_path(name)) {
            Some(part) => Box::new(BufReader::new(self.zip.by_index(part.index).map_err(convert_error)?)),
            None => Box::new(std::io::empty()),
        })
    }

    /// The returned reader reports `<a/>` as a start event and an end event.
    pub fn open_xml(&mut self, name: &str) -> Result<quick_xml::Reader<Box<dyn BufRead + '_>>> {
        let mut reader = quick_xml::Reader::from_reader(self.open_part(name)?);
        reader.config_mut().expand_empty_elements = true;
        reader.config_mut().check_end_names = false;
        Ok(reader)
    }

    /// Calls `callback` for each event of the XML part `name`.
    pub fn visit_xml_events(&mut self, name: &str, mut callback: impl FnMut(Event) -> Result<()>) -> Result<()> {
        let (mut reader, mut buffer) = (self.open_xml(name)?, Vec::new());
        loop {
            buffer.clear();
            match reader.read_event_into(&mut buffer).map_err(convert_error)? {
                Event::Eof => return Ok(()),
                event => callback(event)?,
            }
        }
    }

    /// Returns the target of the last relationship in `part` that `is_match` accepts, or an empty path.
    fn find_relationship(&mut self, part: &str, is_match: impl Fn(&BytesStart) -> bool) -> Result<String> {
        let mut target = String::new();
        self.visit_xml_events(part, |event| {
            if let Event::Start(element) = event
                && is_match(&element)
            {
                target = get_attribute(&element, "Target").unwrap_or_default().into_owned();
            }
            Ok(())
        })?;
        Ok(target)
    }

    /// Follows the package's `officeDocument` relationship. The path is empty if there is none.
    pub fn find_workbook_part(&mut self) -> Result<WorkbookPart> {
        let is_document = |element: &BytesStart| {
            get_attribute(element, "Type")
                .is_some_and(|relationship_type| relationship_type.ends_with("/officeDocument"))
        };
        let target = self.find_relationship("_rels/.rels", is_document)?;
        Ok(WorkbookPart { path: target.trim_start_matches('/').to_owned() })
    }

    /// Returns the path of the part that the relationship `id` of `workbook` targets.
    pub fn resolve_relationship(&mut self, workbook: &WorkbookPart, id: &str) -> Result<String> {
        let has_id = |element: &BytesStart| get_attribute(element, "Id").as_deref() == Some(id);
        Ok(workbook.get_sibling_path(&self.find_relationship(&workbook.get_relationships_path(), has_id)?))
    }
}

/// Returns the raw value of the attribute `name`, without resolving entities.
pub fn get_attribute<'a>(element: &'a BytesStart, name: &str) -> Option<std::borrow::Cow<'a, str>> {
    Some(element.try_get_attribute(name).ok()??.value)
}
