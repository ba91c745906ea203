//! Profiles the columns of a table from its first rows. Comparing a record with the profile distinguishes data from
//! notes, and the header from titles. The profile never changes a value.

use super::feature::*;
use super::labels;
use super::record::{Record, trim_whitespace};

const PLACEHOLDERS: &[&str] = &["n/a", "#n/a", "na", "nan", "nil", "none", "null", "\\n", "tbd", "unknown"];

/// The features of a cell, or of a column.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    features: u8,
    /// For a column, the maximum over its cells.
    pub word_count: u8,
}

impl Shape {
    /// Sets exactly one of `EMPTY` and the type bits, and any other features of `cell`.
    pub fn from_cell(cell: &str) -> Self {
        let text = trim_whitespace(cell);
        let (mut has_digit, mut has_letter, mut has_date_separator, mut is_timestamp) = (false, false, false, true);
        let (mut previous_symbol, mut word_count, mut features) = (' ', 0_u8, 0);
        // The first 200 characters are sufficient to classify a long text.
        for symbol in text.chars().take(200) {
            has_digit |= symbol.is_numeric();
            has_letter |= symbol.is_alphabetic();
            has_date_separator |= matches!(symbol, '-' | '/' | ':') && previous_symbol.is_numeric();
            is_timestamp &= !symbol.is_alphabetic() || matches!(symbol, 'T' | 'Z') && previous_symbol.is_numeric();
            word_count += u8::from(previous_symbol.is_whitespace() && !symbol.is_whitespace());
            features |= if previous_symbol == ':' && symbol == ' ' { COLON } else { 0 };
            previous_symbol = symbol;
        }
        features |= match () {
            _ if !has_digit && (!has_letter || PLACEHOLDERS.iter().any(|word| word.eq_ignore_ascii_case(text))) => {
                EMPTY
            }
            _ if has_date_separator && is_timestamp => DATE,
            _ if !has_letter => NUMBER,
            _ if word_count == 1 && (has_digit || text.contains('@')) => CODE,
            _ => TEXT,
        };
        let mut symbols = text.chars();
        let has_symbol = symbols.next().is_some_and(|first_symbol| first_symbol.is_ascii_punctuation())
            && !symbols.next().is_some_and(char::is_numeric);
        features |= if has_symbol { SYMBOL } else { 0 } | if previous_symbol == ':' { COLON } else { 0 };
        features |= if cell.starts_with(' ') && !text.is_empty() { LEADING_SPACE } else { 0 };
        Self { features, word_count }
    }

    /// Whether at least one bit of the mask `features` is set.
    pub fn has_any(self, features: u8) -> bool {
        self.features & features != 0
    }

    /// Returns the bits in `TYPES`, or 0 for an empty cell or column.
    pub fn get_types(self) -> u8 {
        self.features & TYPES
    }

    /// Whether the column has values, and none of them is free text.
    pub fn is_typed(self) -> bool {
        self.has_any(TYPES) && !self.has_any(TEXT)
    }

    /// Whether `cell` has the type of this typed column, which is evidence of a data row.
    pub fn confirms_cell(self, cell: Self) -> bool {
        self.is_typed() && self.has_any(cell.get_types())
    }

    /// Whether `cell` has a type that no value in this column has. A text column also accepts `CODE`.
    pub fn contradicts_cell(self, cell: Self) -> bool {
        let types = self.get_types() | if self.has_any(TEXT) { CODE } else { 0 };
        types != 0 && cell.has_any(TYPES & !types)
    }
}

/// Parses a number with a decimal point or comma, ignoring grouping and currency symbols. Returns 0 on failure.
pub fn parse_number(cell: &str) -> f64 {
    let decimal_index = cell.rfind(['.', ',']).filter(|&index| {
        let is_group = cell[index + 1..].bytes().take_while(u8::is_ascii_digit).count() == 3;
        !is_group || cell[..index].ends_with('0') && cell[..index].len() == 1
    });
    let convert_symbol = |(index, symbol): (usize, char)| match symbol {
        '0'..='9' | '-' => Some(symbol),
        _ => (Some(index) == decimal_index).then_some('.'),
    };
    cell.char_indices().filter_map(convert_symbol).collect::<String>().parse().unwrap_or(0.0)
}

/// A row that is presumed to be data.
pub struct SampleRow {
    pub number: u64,
    field_count: usize,
    filled_count: usize,
    extent: usize,
    /// Each cell's shape and numeric value, which is 0 if it is not a number.
    cells: Vec<(Shape, f64)>,
}

impl SampleRow {
    /// Retains only the shapes and numbers of `record`, not its text.
    pub fn new(record: &Record) -> Self {
        let convert_cell = |cell| {
            let shape = Shape::from_cell(cell);
            (shape, if shape.has_any(NUMBER) { parse_number(cell) } else { 0.0 })
        };
        let field_count = record.get_width();
        let filled_count = record.count_filled_cells();
        let extent = record.get_extent();
        Self {
            number: record.number,
            field_count,
            filled_count,
            extent,
            cells: record.iter_cells().map(convert_cell).collect(),
        }
    }
}

/// Column statistics aggregated over sampled rows.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub row_count: usize,
    pub columns: Vec<Shape>,
    /// The sum of each column's numbers.
    pub sums: Vec<f64>,
    /// The first column that has values.
    pub key_index: usize,
    pub min_field_count: usize,
    pub min_filled_count: usize,
    pub min_extent: usize,
}

impl Profile {
    /// Without rows, every count is 0.
    pub fn from_rows<'a>(rows: impl Iterator<Item = &'a SampleRow> + Clone) -> Self {
        let find_min = |get_count: fn(&SampleRow) -> usize| rows.clone().map(get_count).min().unwrap_or(0);
        let width = rows.clone().map(|row| row.cells.len()).max().unwrap_or(0);
        let (mut columns, mut sums) = (vec![Shape::default(); width], vec![0.0; width]);
        for row in rows.clone() {
            for (index, (column, sum)) in columns.iter_mut().zip(&mut sums).enumerate() {
                let (cell, value) =
                    row.cells.get(index).copied().unwrap_or((Shape { features: EMPTY, word_count: 0 }, 0.0));
                column.features |= cell.features;
                column.word_count = column.word_count.max(cell.word_count);
                *sum += value;
            }
        }
        Self {
            row_count: rows.clone().count(),
            key_index: columns.iter().position(|column| column.has_any(TYPES)).unwrap_or(0),
            min_field_count: find_min(|row| row.field_count),
            min_filled_count: find_min(|row| row.filled_count),
            min_extent: find_min(|row| row.extent),
            columns,
            sums,
        }
    }

    /// Returns a shape without features if `index` is out of range.
    pub fn get_column(&self, index: usize) -> Shape {
        self.columns.get(index).copied().unwrap_or_default()
    }

    /// Whether a cell of `record` has the type of its typed column.
    pub fn confirms_record(&self, record: &Record) -> bool {
        record.iter_cells().zip(&self.columns).any(|(cell, column)| column.confirms_cell(Shape::from_cell(cell)))
    }

    /// Returns the indexes of the cells of `record` whose type contradicts their column.
    pub fn find_mismatches(&self, record: &Record) -> impl Iterator<Item = usize> {
        let cells = record.iter_cells().zip(&self.columns).enumerate();
        cells.filter(|(_, (cell, column))| column.contradicts_cell(Shape::from_cell(cell))).map(|(index, _)| index)
    }
}

/// Whether `record`, in a table with several columns, can be presumed to be data and included in a profile.
pub fn is_representative(record: &Record) -> bool {
    let label = record.find_first_filled_cell().map_or("", |(_, label)| label);
    record.count_filled_cells() > 1
        && !labels::is_comment(label)
        && !labels::is_divider(record)
        && labels::find_total_label(label).is_none()
}
