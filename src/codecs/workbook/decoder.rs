//! A common interface to xlsx, xlsb, xls and ods workbooks. The format is detected from the content, because exports
//! often have the wrong extension.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::os::unix::fs::FileExt;

use calamine::{Data, DataRef, Ods, Range, Reader, SheetType, Style, Xls, XlsError, XlsOptions, Xlsb, Xlsx};

use super::errors::{convert_error, create_encryption_error};
use super::integers::{LargeNumberReader, MIN_INEXACT_INTEGER};
use super::memory_budget::MemoryBudget;
use super::merged::MergedCells;
use super::number_format::{NumberFormat, NumberFormatMap};
use super::package::Package;
use super::sheet::{Sheet, SheetMetadata};
use super::value::Cell;
use super::{biff, memory, ods};
use crate::codecs::limits;
use crate::codecs::window::convert_read_error;
use crate::diagnostics::{Error, Result};

type FileReader = BufReader<File>;

/// An open workbook. xlsx and xlsb sheets are streamed; xls and ods sheets are loaded into memory.
pub struct Workbook {
    /// In tab order.
    pub sheet_names: Vec<String>,
    /// False for a chart, which has no cells.
    has_cells: Vec<bool>,
    metadata: Vec<SheetMetadata>,
    is_1904: bool,
    cells: CellSource,
}

enum CellSource {
    Xlsx(Box<Xlsx<FileReader>>, Package),
    Xlsb(Box<Xlsb<FileReader>>),
    InMemory(Vec<Range<Data>>),
}

/// All clones share one file offset, so they must be used sequentially.
fn clone_rewound_file(file: &File) -> Result<File> {
    let mut copy = file.try_clone().map_err(convert_read_error)?;
    copy.rewind().map_err(convert_read_error)?;
    Ok(copy)
}

impl Workbook {
    /// Fails if `file` is not a workbook, is encrypted or corrupt, or exceeds the memory limit for its `length`.
    pub fn from_file(file: File, length: u64) -> Result<Self> {
        let mut magic = [0; 4];
        file.read_at(&mut magic, 0).map_err(convert_read_error)?;
        let budget = &mut MemoryBudget::new(length);
        let mut workbook = match &magic {
            [b'P', b'K', ..] => Self::open_package(&file, length, budget),
            b"\xd0\xcf\x11\xe0" => Self::open_xls(&file, length, budget),
            _ => Err(Error::new(
                "the file is not a workbook despite its extension; some programs export text or HTML under it",
                "if it is separated text, name it .csv or set `format = csv`; otherwise open it and save it as xlsx",
            )),
        }?;
        workbook.metadata.resize_with(workbook.sheet_names.len(), SheetMetadata::default);
        workbook.metadata.iter_mut().for_each(|sheet| sheet.merged_ranges.sort_unstable_by_key(|range| range.start));
        Ok(workbook)
    }

    /// Disables the filling of merged cells, as `ParsingRules::Original` requires.
    pub fn ignore_merged_cells(&mut self) {
        self.metadata.iter_mut().for_each(|sheet| sheet.merged_ranges.clear());
    }

    fn new<R: Reader<FileReader>>(workbook: &R, is_1904: bool) -> Result<Self> {
        let sheet_names = workbook.sheet_names();
        if sheet_names.len() > limits::MAX_SHEETS {
            return Err(Error::new(
                format!("the workbook has {} sheets, and the limit is {}", sheet_names.len(), limits::MAX_SHEETS),
                "copy the sheets to read into a new workbook",
            ));
        }
        let has_cells = workbook.sheets_metadata().iter().map(|sheet| sheet.typ == SheetType::WorkSheet).collect();
        Ok(Self { sheet_names, has_cells, metadata: Vec::new(), is_1904, cells: CellSource::InMemory(Vec::new()) })
    }

    fn iter_worksheet_names(&self) -> impl Iterator<Item = Option<&str>> {
        self.sheet_names.iter().zip(&self.has_cells).map(|(name, has_cells)| has_cells.then_some(name.as_str()))
    }

    fn load_all_sheets<R: Reader<FileReader, Error: std::error::Error + 'static>>(
        mut workbook: R,
        metadata: Vec<SheetMetadata>,
        is_1904: bool,
    ) -> Result<Self> {
        let base_workbook = Self::new(&workbook, is_1904)?;
        let read_range = |name: Option<&str>| name.map_or(Ok(Range::empty()), |name| workbook.worksheet_range(name));
        let ranges =
            base_workbook.iter_worksheet_names().map(read_range).collect::<Result<_, _>>().map_err(convert_error)?;
        Ok(Self { metadata, cells: CellSource::InMemory(ranges), ..base_workbook })
    }

    fn open_xls(file: &File, length: u64, budget: &mut MemoryBudget) -> Result<Self> {
        if length > budget.get_remaining_bytes() / 2 {
            return Err(budget.create_error("records"));
        }
        let mut compound_file =
            cfb::CompoundFile::open(BufReader::new(clone_rewound_file(file)?)).map_err(convert_error)?;
        if compound_file.is_stream("EncryptedPackage") {
            return Err(create_encryption_error());
        }
        let mut stream = Vec::new();
        let workbook_stream = compound_file.open_stream("Workbook").or_else(|_| compound_file.open_stream("Book"));
        workbook_stream
            .and_then(|workbook_stream| workbook_stream.take(length).read_to_end(&mut stream))
            .map_err(convert_error)?;
        memory::reserve_xls_stream(&stream, budget)?;
        let number_formats = biff::read_xls_number_formats(&stream);
        drop(stream);
        let mut options = XlsOptions::default();
        options.max_cells = (budget.get_remaining_bytes() / memory::CELL_BYTES) as usize;
        match Xls::new_with_options(BufReader::new(clone_rewound_file(file)?), options) {
            Ok(workbook) => {
                let get_metadata = |(index, number_formats)| {
                    let merged_ranges = workbook.merge_cells_by_sheet_id(index).unwrap_or_default();
                    SheetMetadata { number_formats, merged_ranges, ..SheetMetadata::default() }
                };
                let metadata =
                    number_formats.into_iter().enumerate().take(limits::MAX_SHEETS).map(get_metadata).collect();
                let is_1904 = workbook.has_1904_epoch();
                Self::load_all_sheets(workbook, metadata, is_1904)
            }
            Err(XlsError::Password) => Err(create_encryption_error()),
            Err(XlsError::CellLimitExceeded { .. }) => Err(budget.create_error("cells")),
            Err(error) => Err(convert_error(error)),
        }
    }

    fn open_package(file: &File, length: u64, budget: &mut MemoryBudget) -> Result<Self> {
        let mut package = Package::from_file(clone_rewound_file(file)?, length, budget)?;
        let open_file_reader = || clone_rewound_file(file).map(BufReader::new);
        if package.has_part("encrypted-package") {
            Err(create_encryption_error())
        } else if package.has_part("content.xml") {
            let mut is_encrypted = false;
            package.visit_xml_events("META-INF/manifest.xml", |event| {
                is_encrypted |=
                    matches!(event, quick_xml::events::Event::Start(element) if element.local_name().as_ref() == "encryption-data");
                Ok(())
            })?;
            if is_encrypted {
                return Err(create_encryption_error());
            }
            let metadata = ods::scan_metadata(&mut package, budget)?;
            Self::load_all_sheets(Ods::new(open_file_reader()?).map_err(convert_error)?, metadata, false)
        } else if package.has_part("xl/workbook.bin") {
            memory::reserve_xml_metadata(&mut package, budget)?;
            memory::reserve_xlsb_metadata(&mut package, budget)?;
            let workbook = Xlsb::new(open_file_reader()?).map_err(convert_error)?;
            let base_workbook = Self::new(&workbook, workbook.has_1904_epoch())?;
            let metadata = biff::read_xlsb_metadata(&mut package, base_workbook.iter_worksheet_names(), budget)?;
            Ok(Self { metadata, cells: CellSource::Xlsb(Box::new(workbook)), ..base_workbook })
        } else {
            memory::reserve_xml_metadata(&mut package, budget)?;
            let mut workbook = Xlsx::new(open_file_reader()?).map_err(convert_error)?;
            let base_workbook = Self::new(&workbook, workbook.has_1904_epoch())?;
            let read_metadata = |name: Option<&str>| {
                let mut metadata = SheetMetadata::default();
                if let Some(name) = name.filter(|_| package.may_have_uncalculated_formulas) {
                    metadata.number_formats = find_uncalculated_formulas(&mut workbook, name)?;
                }
                if let Some(name) = name.filter(|_| package.has_merged_cells) {
                    metadata.merged_ranges = workbook.merge_cells_by_sheet_name(name).map_err(convert_error)?;
                }
                Ok(metadata)
            };
            let metadata = base_workbook.iter_worksheet_names().map(read_metadata).collect::<Result<_>>()?;
            Ok(Self { metadata, cells: CellSource::Xlsx(Box::new(workbook), package), ..base_workbook })
        }
    }

    /// Opens the sheet at `index`, and skips its first `skip_count` rows.
    pub fn open_sheet(&mut self, index: usize, skip_count: u64) -> Result<Sheet<'_>> {
        let (name, metadata) = (&self.sheet_names[index], &self.metadata[index]);
        let get_cell_format = move |row, column| metadata.number_formats.get(row, column);
        let mut sheet = match &mut self.cells {
            _ if !self.has_cells[index] => Sheet::new(0, || Ok(None)),
            CellSource::Xlsx(workbook, package) => {
                let mut reader = workbook.worksheet_cells_reader(name).map_err(convert_error)?;
                let styles: Vec<NumberFormat> = reader.styles().iter().map(get_number_format).collect();
                let mut large_numbers = LargeNumberReader::new(package, index);
                Sheet::new(reader.dimensions().end.0, move || {
                    let Some((cell, style)) = reader.next_cell_with_style_id().map_err(convert_error)? else {
                        return Ok(None);
                    };
                    let ((row, column), value) = (cell.get_position(), cell.get_value().clone());
                    let style_format = styles.get(style).copied().unwrap_or_default();
                    let number_format =
                        if matches!(value, DataRef::Empty) { get_cell_format(row, column) } else { style_format };
                    let number = match value {
                        DataRef::Float(number) => number,
                        DataRef::DateTime(serial) => serial.as_f64(),
                        _ => 0.0,
                    };
                    let is_large = number.abs() >= MIN_INEXACT_INTEGER;
                    let digits = if is_large { large_numbers.read_digits(number)? } else { None };
                    Ok(Some(Cell { row, column, value, number_format, digits }))
                })
            }
            CellSource::Xlsb(workbook) => {
                let mut reader = workbook.worksheet_cells_reader(name).map_err(convert_error)?;
                Sheet::new(reader.dimensions().end.0, move || {
                    let Some(cell) = reader.next_cell().map_err(convert_error)? else { return Ok(None) };
                    let ((row, column), value) = (cell.get_position(), cell.get_value().clone());
                    Ok(Some(Cell { row, column, value, number_format: get_cell_format(row, column), digits: None }))
                })
            }
            CellSource::InMemory(ranges) => {
                let range = &ranges[index];
                let ((first_row, first_column), mut cells) = (range.start().unwrap_or_default(), range.cells());
                Sheet::new(range.end().unwrap_or_default().0, move || {
                    Ok(cells.next().map(|(row_offset, column_offset, value)| {
                        let (row, column) = (first_row + row_offset as u32, first_column + column_offset as u32);
                        let digits = metadata.digits.get(&(row, column)).cloned();
                        Cell {
                            row,
                            column,
                            value: to_data_ref(value),
                            number_format: get_cell_format(row, column),
                            digits,
                        }
                    }))
                })
            }
        };
        (sheet.is_1904, sheet.merged_cells) = (self.is_1904, MergedCells::new(&metadata.merged_ranges));
        sheet.first_row = skip_count;
        Ok(sheet)
    }
}

fn get_number_format(style: &Style) -> NumberFormat {
    match &style.number_format {
        // calamine returns this code for each built-in format that depends on the locale.
        Some(format) if format.format_code == "General" => {
            NumberFormat::from_builtin_id(format.format_id.and_then(|id| id.try_into().ok()).unwrap_or(0))
        }
        Some(format) => NumberFormat::from_code(&format.format_code),
        None => NumberFormat::General,
    }
}

/// Libraries write formulas without evaluating them, and calamine reports such cells as empty.
fn find_uncalculated_formulas(workbook: &mut Xlsx<FileReader>, sheet_name: &str) -> Result<NumberFormatMap> {
    let mut reader = workbook.worksheet_cells_reader(sheet_name).map_err(convert_error)?;
    let mut number_formats = NumberFormatMap::default();
    while let Some(cell) = reader.next_cell_with_formula_metadata().map_err(convert_error)? {
        if cell.value == DataRef::Empty {
            number_formats.set_format(
                cell.pos.0,
                cell.pos.1,
                if cell.formula.is_some() { NumberFormat::Uncalculated } else { NumberFormat::General },
            );
        }
    }
    Ok(number_formats)
}

fn to_data_ref(value: &Data) -> DataRef<'_> {
    match value {
        Data::Int(integer) => DataRef::Int(*integer),
        Data::Float(float) => DataRef::Float(*float),
        Data::String(text) => DataRef::SharedString(text),
        Data::Bool(boolean) => DataRef::Bool(*boolean),
        Data::DateTime(serial) => DataRef::DateTime(*serial),
        Data::DateTimeIso(text) => DataRef::DateTimeIso(text.clone()),
        Data::DurationIso(text) => DataRef::DurationIso(text.clone()),
        Data::Error(error) => DataRef::Error(error.clone()),
        Data::Empty => DataRef::Empty,
    }
}
