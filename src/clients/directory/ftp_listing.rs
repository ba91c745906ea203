//! Parses the lines of FTP listings: MLSD and MLST (RFC 3659), and LIST in Unix or Windows format.

use chrono::NaiveDateTime;
use suppaftp::list::ListParser;

use super::contract::{Entry, EntryKind, FileMetadata};
use crate::diagnostics::{Error, text};

/// Returns `None` for a line that names no file, directory or link. A file's `modified_at` is 0 unless the line has an
/// exact time.
pub type LineParser = fn(&str) -> Option<Entry>;

/// Parses an MLSD or MLST line. The library's parser is not used, since it rejects the link types of ProFTPD and
/// Pure-FTPd, and reads a missing size as 0.
pub fn parse_mlsd_line(line: &str) -> Option<Entry> {
    let Some((facts, name)) = line.split_once("; ") else { return build_unparsed_entry(line) };
    let get_fact = |key: &str| {
        facts
            .split(';')
            .filter_map(|fact| fact.split_once('='))
            .find(|(fact_key, _)| fact_key.eq_ignore_ascii_case(key))
            .map(|pair| pair.1)
    };
    let kind = match get_fact("type").map(str::to_ascii_lowercase).as_deref() {
        Some("file") => match get_fact("size").and_then(|size| size.parse().ok()) {
            Some(size) => EntryKind::File(FileMetadata {
                size,
                modified_at: get_fact("modify").map_or(0, parse_time),
                ..FileMetadata::default()
            }),
            None => EntryKind::File(FileMetadata::default()),
        },
        Some("dir") => EntryKind::Directory,
        Some(entry_type) if entry_type.contains("link") => EntryKind::Link,
        Some(_) => return None,
        None => return build_unparsed_entry(line),
    };
    Some(Entry { name: name.to_owned(), kind })
}

fn parse_time(text: &str) -> i64 {
    let time = NaiveDateTime::parse_from_str(text, "%Y%m%d%H%M%S%.f").ok();
    time.and_then(|time| time.and_utc().timestamp_nanos_opt()).unwrap_or(0)
}

/// Parses a LIST line. A line in an unknown format yields an `Omitted` entry.
pub fn parse_list_line(line: &str) -> Option<Entry> {
    if line
        .strip_prefix("total ")
        .is_some_and(|remainder| remainder.starts_with(|character: char| character.is_ascii_digit()))
    {
        return None;
    }
    let Ok(file) = ListParser::parse_posix(line).or_else(|_| ListParser::parse_dos(line)) else {
        return build_unparsed_entry(line);
    };
    let kind = match &file {
        file if file.is_directory() => EntryKind::Directory,
        file if file.is_symlink() => EntryKind::Link,
        file if file.is_file() => EntryKind::File(FileMetadata { size: file.size() as u64, ..FileMetadata::default() }),
        _ => return None,
    };
    Some(Entry { name: file.name().to_owned(), kind })
}

fn build_unparsed_entry(line: &str) -> Option<Entry> {
    let line = text::truncate_text(line, 200);
    let message = format!("the listing line \"{line}\" cannot be parsed, so the file that it names is not read");
    let error = Error::new(message, "enable MLSD or Unix-format listings on the FTP server");
    Some(Entry { name: line.into_owned(), kind: EntryKind::Omitted(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mlsd_lines_yield_exact_names_types_and_times() {
        let parse_line = |line| parse_mlsd_line(line).map(|entry| (entry.name, entry.kind));
        let metadata = FileMetadata { size: 7, modified_at: 1_500_000_000, ..FileMetadata::default() };
        assert_eq!(
            parse_line("Type=File;Size=7;Modify=19700101000001.5;  a; b.csv"),
            Some((" a; b.csv".to_owned(), EntryKind::File(metadata)))
        );
        assert_eq!(parse_line("type=OS.unix=slink:/x;size=2; l"), Some(("l".to_owned(), EntryKind::Link)));
        assert_eq!(parse_line("type=cdir; /in"), None);
        assert!(matches!(parse_line("a.csv"), Some((_, EntryKind::Omitted(_)))));
    }

    #[test]
    fn list_lines_are_skipped_only_when_they_name_no_file() {
        assert!(parse_list_line("total 12").is_none());
        assert!(parse_list_line("prw-r--r-- 1 ftp ftp 0 Jan  1  2020 pipe.csv").is_none());
        for line in ["sales.csv;1 12 1-JAN-2020 10:00", "totals.csv 12"] {
            assert!(matches!(parse_list_line(line).unwrap().kind, EntryKind::Omitted(_)), "{line}");
        }
    }
}
