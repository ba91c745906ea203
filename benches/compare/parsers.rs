//! Baselines that only run each format's parser. Like every benchmark case, each runs in a separate process.

use std::fs::File;
use std::hint::black_box;
use std::io::{BufRead, BufReader};

use calamine::Reader;
use quick_xml::events::Event;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Parses an object and drops it, so that a `Vec<DiscardedRow>` allocates no memory.
struct DiscardedRow;

impl<'de> Deserialize<'de> for DiscardedRow {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        black_box(Value::deserialize(deserializer)?);
        Ok(Self)
    }
}

#[derive(Deserialize)]
struct Wrapper {
    data: Vec<DiscardedRow>,
}

pub fn parse_file(path: &str) {
    let mut file = BufReader::with_capacity(64 * 1024, File::open(path).unwrap());
    match path.rsplit('.').next().unwrap() {
        "xlsx" => {
            let mut workbook: calamine::Xlsx<_> = calamine::open_workbook(path).unwrap();
            let sheet = workbook.sheet_names()[0].clone();
            let mut cells = workbook.worksheet_cells_reader(&sheet).unwrap();
            while black_box(cells.next_cell().unwrap()).is_some() {}
        }
        "jsonl" => {
            let mut line = String::new();
            while file.read_line(&mut line).unwrap() > 0 {
                black_box(serde_json::from_str::<Value>(&line).unwrap());
                line.clear();
            }
        }
        "json" => _ = black_box(serde_json::from_reader::<_, Wrapper>(file).unwrap().data),
        "xml" => {
            let (mut reader, mut buffer) = (quick_xml::Reader::from_reader(file), Vec::new());
            loop {
                match black_box(reader.read_event_into(&mut buffer).unwrap()) {
                    Event::Eof => break,
                    Event::Text(text) => _ = black_box(text.xml10_content()),
                    _ => {}
                }
                buffer.clear();
            }
        }
        "zip" => {
            let (mut archive, mut record) = (zip::ZipArchive::new(file).unwrap(), csv::StringRecord::new());
            let mut reader = csv::Reader::from_reader(archive.by_index(0).unwrap());
            while reader.read_record(black_box(&mut record)).unwrap() {}
        }
        extension => panic!("no baseline parser exists for the extension {extension}"),
    }
}
