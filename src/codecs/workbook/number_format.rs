//! Classifies number formats: whether a number is a date or a time, and to how many digits it is zero-padded.

use rustc_hash::FxHashMap;

/// The properties of a cell's format that affect its text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NumberFormat {
    /// A format that does not affect the text.
    #[default]
    General,
    /// A number with an unquoted unit, such as `0.00 USD`, whose letters calamine misinterprets as a date format.
    Number,
    /// Zero-padded to at least this many integer digits.
    Padded(u8),
    Date,
    Time,
    Timestamp,
    /// A formula that was saved without its result.
    Uncalculated,
}

impl NumberFormat {
    /// Classifies a format code such as `00000` or `dd/mm/yyyy hh:mm`.
    pub fn from_code(code: &str) -> Self {
        let symbols = extract_symbols(code).replace("general", "");
        let is_number = symbols.contains('#') || symbols.chars().find(|symbol| symbol.is_alphanumeric()) == Some('0');
        let symbols = if is_number { symbols } else { translate_date_symbols(symbols) };
        let integer_part = symbols.split('.').next().unwrap_or_default();
        let (has_date, has_time) = (symbols.contains(['y', 'd', 'b']), symbols.contains(['h', 's']));
        match integer_part.matches('0').count() {
            _ if !is_number && has_time => {
                if has_date {
                    Self::Timestamp
                } else {
                    Self::Time
                }
            }
            _ if !is_number && (has_date || symbols.contains('m')) => Self::Date,
            zero_count @ 2.. if !symbols.contains(['%', 'e', '/']) => Self::Padded(zero_count.min(64) as u8),
            _ if is_number && symbols.contains(|symbol: char| symbol.is_ascii_alphabetic()) => Self::Number,
            _ => Self::General,
        }
    }

    /// Classifies a format that a workbook references only by `id`: ECMA-376, part 1, 18.8.30. 32 and 33 are East
    /// Asian, and 71 to 81 are Thai.
    pub fn from_builtin_id(id: u16) -> Self {
        match id {
            71..=74 | 81 => Self::Date,
            18..=21 | 32 | 33 | 45..=47 | 75 | 76 | 78..=80 => Self::Time,
            22 | 77 => Self::Timestamp,
            _ => Self::General,
        }
    }

    /// True if the cell's number is a serial date or time.
    pub fn is_temporal(self) -> bool {
        matches!(self, Self::Date | Self::Time | Self::Timestamp)
    }
}

/// Translates a code whose letters are all Thai or Russian date symbols. Any other letter makes it a unit or a name.
fn translate_date_symbols(symbols: String) -> String {
    let translate = |symbol: char| match symbol {
        'ว' | 'д' | 'Д' => Some('d'),
        'ด' | 'น' | 'м' | 'М' => Some('m'),
        'ป' | 'г' | 'Г' => Some('y'),
        'ช' | 'ч' | 'Ч' => Some('h'),
        'ท' | 'с' | 'С' => Some('s'),
        _ => Some(symbol).filter(char::is_ascii),
    };
    symbols.chars().map(translate).collect::<Option<String>>().unwrap_or(symbols)
}

/// Returns the first section of `code` in lowercase, without its literal text, colors and conditions.
fn extract_symbols(code: &str) -> String {
    let (mut symbols, mut characters) = (String::new(), code.chars());
    while let Some(symbol) = characters.next() {
        match symbol {
            ';' => break,
            '"' => _ = characters.find(|&character| character == '"'),
            '[' => _ = characters.find(|&character| character == ']'),
            '\\' | '_' | '*' => _ = characters.next(),
            _ => symbols.push(symbol.to_ascii_lowercase()),
        }
    }
    symbols
}

/// The number formats of a sheet's cells, run-length encoded per column.
#[derive(Default)]
pub struct NumberFormatMap(FxHashMap<u32, Vec<(u32, NumberFormat)>>);

impl NumberFormatMap {
    /// Applies from `row` until the row of the next call for `column`. Rows must be set in ascending order.
    pub fn set_format(&mut self, row: u32, column: u32, number_format: NumberFormat) {
        let last_format = self
            .0
            .get(&column)
            .and_then(|runs| runs.last())
            .map_or(NumberFormat::General, |(_, number_format)| *number_format);
        if number_format != last_format {
            self.0.entry(column).or_default().push((row, number_format));
        }
    }

    /// Returns `General` if no format was set in `column` at or before `row`.
    #[inline]
    pub fn get(&self, row: u32, column: u32) -> NumberFormat {
        let run = self
            .0
            .get(&column)
            .and_then(|runs| runs[..runs.partition_point(|(first_row, _)| *first_row <= row)].last());
        run.map_or(NumberFormat::General, |(_, number_format)| *number_format)
    }
}
