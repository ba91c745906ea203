//! The classes of a table's rows, and the context in which a row is classified.

use crate::codecs::position::TableSection;
use crate::codecs::record::Record;

/// The role of a record in its table. Only `Data` is delivered without a replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowClass {
    Data,
    Note,
    Total,
    /// A line of dashes or other symbols.
    Divider,
    Header,
    /// The header's names in another order.
    ReorderedHeader,
    UnderReorderedHeader,
    /// The header or a row of a second table.
    OtherTable,
    /// An extra or missing separator has moved its values to other columns.
    Shifted,
}

/// The location of a row relative to its neighbors.
#[derive(Clone, Copy)]
pub struct RowContext<'a> {
    pub is_first: bool,
    pub is_after_blank_line: bool,
    /// `None` if there is no next row, or if it is a footer.
    pub next_record: Option<&'a Record>,
    pub section: TableSection,
}
