//! Recognizes the words and symbols that identify a row as a total, a comment or a divider line.

use super::record::{Record, trim_whitespace};

/// Lowercase. A total in another language is still detected by its sums.
const TOTAL_WORDS: &[&str] = &[
    "total",
    "totals",
    "totale",
    "totaal",
    "totalt",
    "totaux",
    "totales",
    "sum",
    "summe",
    "summa",
    "suma",
    "gesamt",
    "gesamtsumme",
    "gesamtergebnis",
    "toplam",
    "razem",
    "celkem",
    "yhteensä",
    "összesen",
    "итого",
    "всего",
    "合計",
    "合计",
    "総計",
    "总计",
    "합계",
    "รวม",
];
const SUBTOTAL_WORDS: &[&str] = &["subtotal", "subtotals", "subtotale", "subtotaal", "zwischensumme", "小計", "小计"];
/// Words that modify a total word: `Grand total`, `Sub-total`, `Total général`.
const QUALIFIERS: &[&str] = &["grand", "sub", "sous", "genel", "ara", "general", "général", "geral"];

/// How closely a cell matches a total label, in increasing order of confidence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TotalLabel {
    /// `Total Oslo`, and also `Total Energies`.
    Partial,
    /// `Total`, `TOTALS:` or `Total (3 rows)`, which can also be a value.
    Exact,
    /// `Subtotal` or `Grand total`.
    Qualified,
}

fn split_words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|symbol: char| !symbol.is_alphanumeric()).filter(|word| !word.is_empty())
}

fn is_listed(word: &str, list: &[&str]) -> bool {
    if word.is_ascii() {
        return list.iter().any(|entry| entry.eq_ignore_ascii_case(word));
    }
    list.iter().any(|entry| entry.len() == word.len() && entry.chars().eq(word.chars().flat_map(char::to_lowercase)))
}

/// Examines the first six words of `cell` before any `:` or `(`. Returns `None` if none is a total word.
pub fn find_total_label(cell: &str) -> Option<TotalLabel> {
    let (mut is_total, mut is_qualified, mut has_other_word) = (false, false, false);
    for word in split_words(cell.split([':', '(']).next().unwrap_or_default()).take(6) {
        match () {
            _ if is_listed(word, TOTAL_WORDS) => is_total = true,
            _ if is_listed(word, SUBTOTAL_WORDS) => (is_total, is_qualified) = (true, true),
            _ if is_listed(word, QUALIFIERS) => is_qualified = true,
            _ => has_other_word = true,
        }
    }
    is_total.then_some(match (has_other_word, is_qualified) {
        (true, _) => TotalLabel::Partial,
        (false, true) => TotalLabel::Qualified,
        (false, false) => TotalLabel::Exact,
    })
}

/// Matches a database client's row count, such as `(3 rows)` or `3 rows selected.`.
pub fn is_row_count(cell: &str) -> bool {
    let mut words =
        split_words(cell).enumerate().skip_while(|(_, word)| word.bytes().all(|byte| byte.is_ascii_digit()));
    words.next().is_some_and(|(index, word)| index > 0 && is_listed(word, &["row", "rows", "record", "records"]))
}

/// Matches `# two words` and `// two words`, but not values such as `#42` and `#5 Oak Avenue`.
pub fn is_comment(cell: &str) -> bool {
    let has_hash = cell.strip_prefix('#').is_some_and(|suffix| !suffix.starts_with(char::is_numeric));
    (has_hash || cell.starts_with("//")) && trim_whitespace(cell).contains(' ')
}

/// Matches sentence capitalization, as in `End of report`, but not a name such as `Cy van Young`.
pub fn is_sentence(cell: &str) -> bool {
    cell.starts_with(char::is_uppercase)
        && cell.rsplit(' ').next().is_some_and(|word| word.starts_with(char::is_lowercase))
}

/// Matches a record of only ASCII symbols with one of them repeated, such as `-----`, `----+---` or a code fence.
pub fn is_divider(record: &Record) -> bool {
    let is_run = |pair: &[u8]| pair[0] == pair[1] && pair[0] != b' ';
    record.iter_cells().all(|cell| cell.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_alphanumeric()))
        && record.iter_cells().any(|cell| cell.as_bytes().windows(2).any(is_run))
}

/// A Bloom filter over the first three bytes of a set of words. It excludes nearly every cell in a few instructions.
pub struct PrefixFilter([u64; 64]);

impl PrefixFilter {
    /// Inserts each of `words` unchanged, in lowercase, in uppercase and capitalized.
    pub fn new<'a>(words: impl Iterator<Item = &'a str>) -> Self {
        let mut filter = Self([0; 64]);
        for word in words {
            let lowercase_word = word.to_lowercase();
            let (first_character, suffix) = lowercase_word.split_at(lowercase_word.ceil_char_boundary(1));
            for spelling in [word, &lowercase_word, &word.to_uppercase(), &(first_character.to_uppercase() + suffix)] {
                let bit = Self::hash_prefix(spelling);
                filter.0[bit / 64] |= 1 << (bit % 64);
            }
        }
        filter
    }

    /// Builds a filter of all words with which a total label can start.
    pub fn from_total_words() -> Self {
        Self::new([TOTAL_WORDS, SUBTOTAL_WORDS, QUALIFIERS].into_iter().flatten().copied())
    }

    #[inline]
    fn hash_prefix(text: &str) -> usize {
        let prefix = text.bytes().take(3).fold(0_u32, |prefix, byte| prefix << 8 | u32::from(byte | 0x20));
        (prefix.wrapping_mul(0x9e37_79b1) >> 20) as usize
    }

    /// Can return a false positive, but never a false negative for an inserted spelling.
    #[inline]
    pub fn may_contain(&self, text: &str) -> bool {
        let bit = Self::hash_prefix(text);
        self.0[bit / 64] & 1 << (bit % 64) != 0
    }
}
