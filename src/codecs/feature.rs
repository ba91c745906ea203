//! The type of a cell's text, and other features of it, as bits. A column has the union of its cells' bits.

/// Blank, or a placeholder such as `-` or `n/a`.
pub const EMPTY: u8 = 1;
/// Contains a digit and no letter, and is not a date.
pub const NUMBER: u8 = 2;
/// A date or a time.
pub const DATE: u8 = 4;
/// One word with a digit or an `@`: an id or an email address.
pub const CODE: u8 = 8;
/// Contains a letter and has no other type.
pub const TEXT: u8 = 16;
/// The mask of all type bits.
pub const TYPES: u8 = NUMBER | DATE | CODE | TEXT;
/// Starts with a symbol, as in `# note` or `* estimated`.
pub const SYMBOL: u8 = 32;
/// Has a colon after a label, as in `Source: ERP`.
pub const COLON: u8 = 64;
/// Starts with a space, as after a comma in prose.
pub const LEADING_SPACE: u8 = 128;
