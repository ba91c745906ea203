//! Reads a zip archive. Each member of a known format is extracted to a temporary file and decoded, in name order.
//!
//! Every member is validated before the first row is returned. Its extracted file is retained until it is read, unless
//! that would exceed `MAX_RETAINED_MEMBERS` or the space that remains free. Any other member is extracted again.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::PathBuf;
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use xxhash_rust::xxh3::xxh3_64_with_seed;
use zip::ZipArchive;
use zip::result::ZipError;
use zip::unstable::read::ZipIterable;

use super::input::{Input, Reader};
use super::limits;
use super::options::{Format, Options};
use super::position::{MemberPosition, Position};
use super::window::convert_read_error;
use crate::contracts::TransformChain;
use crate::diagnostics::{Error, Result, text};
use crate::row::Batch;
use crate::state::ensure_free_space;

const COPY_BUFFER_BYTES: usize = 128 * 1024;

/// Each retained member occupies a file descriptor.
const MAX_RETAINED_MEMBERS: usize = 32;

/// Opens the reader of an extracted member.
type OpenReader = fn(Input, &Options, &Arc<TransformChain>) -> Result<Box<dyn Reader>>;

/// An anonymous temporary file, at offset 0.
struct ExtractedMember {
    file: File,
    length: u64,
}

struct ZipReader {
    archive: ZipArchive<BufReader<File>>,
    /// Each member's name and its index in `archive`.
    members: Vec<(String, usize)>,
    name: String,
    id: u64,
    length: u64,
    temp_directory: PathBuf,
    options: Options,
    chain: Arc<TransformChain>,
    open_reader: OpenReader,
    inflated_bytes: u64,
    /// Keyed by the index in `members`.
    retained_members: HashMap<usize, ExtractedMember>,
    member: MemberPosition,
    reader: Option<Box<dyn Reader>>,
}

/// Resumes at the member in `input.start_position`. On the first read, validates every member before returning.
pub fn open_reader(
    input: Input,
    options: &Options,
    chain: &Arc<TransformChain>,
    open_reader: OpenReader,
) -> Result<Box<dyn Reader>> {
    let Input { file, length, name, id, start_position, temp_directory } = input;
    let entry_count = ZipIterable::try_new(BufReader::new(&file), Default::default()).map_err(convert_error)?.len();
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(convert_error)?;
    // `ZipArchive` indexes members by name, and keeps only the last of those that share one.
    if archive.len() < entry_count {
        return Err(Error::new("the zip archive has several members with the same name", "give each a unique name"));
    }
    limits::check_declared_inflation(length, &archive)?;
    let options = Options { format: options.format.filter(|&format| format != Format::Zip), ..options.clone() };
    let members = list_members(&mut archive, &name, &options)?;
    let (member, chain) = (start_position.member, chain.clone());
    let mut zip = ZipReader {
        archive,
        members,
        name,
        id,
        length,
        temp_directory,
        options,
        chain,
        open_reader,
        inflated_bytes: 0,
        retained_members: HashMap::new(),
        member,
        reader: None,
    };
    if start_position.row_count == 0 {
        // A corrupt member, or one without the mapped columns, rejects the archive before any row is sent.
        (1..zip.members.len()).try_for_each(|index| zip.validate_member(index))?;
    }
    let position = Position {
        row_count: start_position.row_count - member.preceding_row_count,
        member: MemberPosition::default(),
        ..start_position
    };
    zip.reader = zip.open_member(member.index, position)?;
    // A member that is extracted again is counted again.
    zip.inflated_bytes = 0;
    Ok(Box::new(zip))
}

fn list_members(
    archive: &mut ZipArchive<BufReader<File>>,
    name: &str,
    options: &Options,
) -> Result<Vec<(String, usize)>> {
    let (mut members, mut unknown_names) = (Vec::new(), Vec::new());
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index).map_err(convert_error)?;
        let member_name = member.name().map_err(convert_error)?.replace('\\', "/");
        let is_metadata = |segment: &str| {
            segment == "__MACOSX"
                || segment.starts_with("~$")
                || (segment.starts_with('.') && !matches!(segment, "." | ".."))
        };
        if !member.is_file() || member_name.split('/').any(is_metadata) {
            continue;
        }
        match options.detect_format(&member_name) {
            None => unknown_names.push(member_name),
            Some(Format::Zip) => {
                return Err(
                    Error::new("it is an archive inside the archive", "extract it first").with_location(member_name)
                );
            }
            Some(_) if member.encrypted() => {
                return Err(
                    Error::new("it is encrypted", "supply the archive without a password").with_location(member_name)
                );
            }
            Some(_) => members.push((member_name, index)),
        }
    }
    let unknown_name_list = unknown_names.join(", ");
    let message =
        format!("members of an unknown format are not read: {}", text::truncate_text(&unknown_name_list, 500));
    if members.is_empty() && !unknown_names.is_empty() {
        return Err(Error::new(message, "set `format`, or give them the extension of their format"));
    } else if !unknown_names.is_empty() {
        tracing::warn!("{}", text::escape_control_characters(&format!("{name}: {message}")));
    }
    members.sort();
    Ok(members)
}

impl ZipReader {
    fn validate_member(&mut self, index: usize) -> Result<()> {
        let (member, second_handle) = self.extract_member(index)?;
        // A workbook's thread outlives its reader, so it must not share a file offset with the retained handle.
        self.decode_member(index, ExtractedMember { file: second_handle, ..member }, Position::default())?;
        if self.retained_members.len() < MAX_RETAINED_MEMBERS {
            self.retained_members.insert(index, member);
        }
        Ok(())
    }

    /// Returns `None` past the last member.
    fn open_member(&mut self, index: usize, start_position: Position) -> Result<Option<Box<dyn Reader>>> {
        let member = match self.retained_members.remove(&index) {
            Some(member) => member,
            None if index < self.members.len() => self.extract_member(index)?.0,
            None => return Ok(None),
        };
        self.decode_member(index, member, start_position).map(Some)
    }

    fn decode_member(
        &self,
        index: usize,
        member: ExtractedMember,
        start_position: Position,
    ) -> Result<Box<dyn Reader>> {
        let member_name = &self.members[index].0;
        let input = Input {
            file: member.file,
            length: member.length,
            name: format!("{}/{member_name}", self.name),
            id: xxh3_64_with_seed(&(index as u64).to_le_bytes(), self.id),
            start_position,
            temp_directory: self.temp_directory.clone(),
        };
        (self.open_reader)(input, &self.options, &self.chain).map_err(|error| error.with_location(member_name))
    }

    /// Also returns a second handle to the file, with an independent offset.
    fn extract_member(&mut self, index: usize) -> Result<(ExtractedMember, File)> {
        self.write_member(index).map_err(|error| error.with_location(&self.members[index].0))
    }

    /// Reads the member to its end, which verifies its checksum.
    fn write_member(&mut self, index: usize) -> Result<(ExtractedMember, File)> {
        let (member_name, archive_index) = &self.members[index];
        let convert_write_error = |error: io::Error| {
            let message = format!("cannot extract it to {}: {error}", self.temp_directory.display());
            Error::new_transient(message, "free space on that file system")
        };
        let mut member: Box<dyn Read + '_> = Box::new(self.archive.by_index(*archive_index).map_err(convert_error)?);
        // Inflating it here puts both layers of compression under the archive's limit.
        if member_name.to_ascii_lowercase().ends_with(".gz") {
            member = Box::new(MultiGzDecoder::new(member));
        }
        let named_file = tempfile::NamedTempFile::new_in(&self.temp_directory).map_err(convert_write_error)?;
        let second_handle = named_file.reopen().map_err(convert_write_error)?;
        let mut file = named_file.into_file();
        let (mut buffer, mut length) = (vec![0; COPY_BUFFER_BYTES], 0);
        while let byte_count @ 1.. = member.read(&mut buffer).map_err(convert_read_error)? {
            length += byte_count as u64;
            limits::check_inflation(self.length, self.inflated_bytes + length)?;
            let retained_bytes: u64 = self.retained_members.values().map(|member| member.length).sum();
            if ensure_free_space(&self.temp_directory, byte_count as u64 + retained_bytes).is_err() {
                self.retained_members.clear();
                ensure_free_space(&self.temp_directory, byte_count as u64)?;
            }
            file.write_all(&buffer[..byte_count]).map_err(convert_write_error)?;
        }
        self.inflated_bytes += length;
        file.rewind().map_err(convert_write_error)?;
        Ok((ExtractedMember { file, length }, second_handle))
    }
}

impl Reader for ZipReader {
    fn read_batch(&mut self) -> Result<Option<Batch>> {
        while let Some(reader) = &mut self.reader {
            let member_name = &self.members[self.member.index].0;
            if let Some(batch) = reader.read_batch().map_err(|error| error.with_location(member_name))? {
                return Ok(Some(batch));
            }
            let preceding_row_count = self.member.preceding_row_count + reader.get_position().row_count;
            (self.member, self.reader) = (MemberPosition { index: self.member.index + 1, preceding_row_count }, None);
            self.reader = self.open_member(self.member.index, Position::default())?;
        }
        Ok(None)
    }

    fn get_position(&self) -> Position {
        let position = self.reader.as_ref().map(|reader| reader.get_position()).unwrap_or_default();
        Position { row_count: self.member.preceding_row_count + position.row_count, member: self.member, ..position }
    }

    fn get_progress(&self) -> f64 {
        let Some(reader) = &self.reader else { return 1.0 };
        (self.member.index as f64 + reader.get_progress()) / self.members.len() as f64
    }
}

fn convert_error(error: ZipError) -> Error {
    match error {
        ZipError::Io(error) => convert_read_error(error),
        error => Error::new(
            format!("the zip archive cannot be read: {error}"),
            "supply a complete archive that uses deflate compression",
        ),
    }
}
