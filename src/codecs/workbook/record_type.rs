//! The record types of [MS-XLS] and [MS-XLSB] that rowcast reads itself.

pub const XLS_FORMULA_CELL: u16 = 0x06;
pub const XLS_END: u16 = 0x0a;
pub const XLS_CONTINUE: u16 = 0x3c;
pub const XLS_SHEET: u16 = 0x85;
pub const XLS_COMPACT_NUMBER_CELLS: u16 = 0xbd;
pub const XLS_CELL_STYLE: u16 = 0xe0;
pub const XLS_SHARED_STRINGS: u16 = 0xfc;
pub const XLS_SHARED_STRING_CELL: u16 = 0xfd;
pub const XLS_NUMBER_CELL: u16 = 0x203;
pub const XLS_ARRAY_FORMULA: u16 = 0x221;
pub const XLS_COMPACT_NUMBER_CELL: u16 = 0x27e;
pub const XLS_NUMBER_FORMAT: u16 = 0x41e;
pub const XLS_SHARED_FORMULA: u16 = 0x4bc;
pub const XLS_BEGIN: u16 = 0x809;

pub const XLSB_ROW: u32 = 0;
pub const XLSB_FIRST_CELL: u32 = 1;
pub const XLSB_LAST_CELL: u32 = 11;
pub const XLSB_FIRST_SHORT_CELL: u32 = 12;
pub const XLSB_LAST_SHORT_CELL: u32 = 18;
pub const XLSB_NUMBER_FORMAT: u32 = 44;
pub const XLSB_STYLE: u32 = 47;
pub const XLSB_SHEET: u32 = 156;
pub const XLSB_MERGED_RANGE: u32 = 176;
pub const XLSB_EXTERNAL_SHEETS: u32 = 359;
pub const XLSB_SHEET_REFERENCES: u32 = 362;
pub const XLSB_BEGIN_CELL_STYLES: u32 = 617;
pub const XLSB_END_CELL_STYLES: u32 = 618;
