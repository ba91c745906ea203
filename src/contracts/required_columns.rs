//! Tells a source which columns the steps and the mapping read, so that it can locate a header and select columns.

/// The columns that a mapping reads.
#[derive(Clone, Debug, Default)]
pub struct RequiredColumns {
    pub names: Vec<String>,
    /// Columns that are used if they exist, or that are excluded or overwritten.
    pub optional_names: Vec<String>,
    pub indexes: Vec<usize>,
    /// True if all other columns are also sent.
    pub sends_all_columns: bool,
    /// True if one of those other columns is omitted from the body when it is NULL.
    pub omits_nulls: bool,
    /// True if an empty value erases data at the target, so a field missing from a short record must not read as empty.
    pub requires_complete_records: bool,
}
