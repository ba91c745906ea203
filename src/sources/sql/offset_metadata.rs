//! The stored description of what a position refers to, and the messages for a configuration that no longer matches it.

use serde::{Deserialize, Serialize};

use super::identity::IdentityColumns;
use super::pager::Pager;
use super::settings::BEGINNING_KEYWORD;
use super::slider::Position;
use super::slider_value::{MIN_BOUND, SliderValue, Span};
use super::value_type::SliderValueType;
use crate::diagnostics::{Error, Result};
use crate::row::fold_name;
use crate::state::{KeyRange, WriteBatch};

/// The state key of `OffsetMetadata`. Its presence shows that the listener has a slider position.
pub const OFFSET_METADATA_KEY: &str = "source/anchor";
/// The state key of `Position`.
pub const POSITION_KEY: &str = "source/position";

/// The database, column and settings that a stored position refers to.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OffsetMetadata {
    database: String,
    table: Option<String>,
    column: String,
    #[serde(rename = "scale")]
    value_type: SliderValueType,
    /// The `start` setting when the position was created.
    pub start: Option<String>,
    /// Without a `start`: the span and count of the newest rows that existed before the first run.
    #[serde(rename = "existing")]
    pub preexisting_rows: Option<(Span, u64)>,
    #[serde(rename = "basis")]
    pub identity_columns: IdentityColumns,
    /// False in format 1, whose untyped times are read without their offsets.
    #[serde(default)]
    #[serde(rename = "appliesOffsets")]
    pub has_applied_utc_offsets: bool,
}

impl OffsetMetadata {
    /// Describes the slider that `pager` reads, with no preexisting rows.
    pub fn from_pager(pager: &Pager) -> Self {
        Self {
            database: pager.settings.database.dialect.get_database_address().to_owned(),
            table: pager.get_origin().map(|origin| origin.unqualified_table.clone()),
            column: pager.get_origin().map_or(pager.get_slider_name(), |origin| &origin.column).to_owned(),
            value_type: pager.value_type.with_zone(None),
            start: pager.settings.start.clone(),
            preexisting_rows: None,
            identity_columns: pager.identity_columns.clone(),
            has_applied_utc_offsets: true,
        }
    }

    fn describe_slider(&self) -> String {
        let table = self.table.as_ref().map_or(String::new(), |table| format!("{table}."));
        format!("{table}{} in {}", self.column, self.database)
    }

    /// True if `pager` reads the same column of the same database, with a comparable type.
    pub fn is_compatible(&self, pager: &Pager) -> bool {
        let current = Self::from_pager(pager);
        let get_category = |value_type: SliderValueType| (value_type.is_time(), value_type == SliderValueType::Instant);
        (&self.database, fold_name(&self.column), get_category(self.value_type))
            == (&current.database, fold_name(&current.column), get_category(current.value_type))
            && self
                .table
                .as_ref()
                .zip(current.table)
                .is_none_or(|(previous, current)| fold_name(previous) == fold_name(&current))
    }

    /// Fails if `position` was stored for another slider or another database.
    pub fn verify_compatibility(&self, pager: &Pager, position: &Position, listener: &str) -> Result<()> {
        if self.is_compatible(pager) {
            return Ok(());
        }
        let previous = self.describe_slider();
        let current = Self::from_pager(pager).describe_slider();
        let current = if current == previous {
            "that column's type has changed".into()
        } else {
            format!("the listener now reads {current}")
        };
        let offset_argument = format_offset_argument(self.value_type, position.low_watermark);
        Err(Error::new(
            format!("the stored position is for {previous}, but {current}"),
            format!(
                "undo the change, or run `rowcast offsets reset {listener}` to discard the position; \
                if the rows are the same, `rowcast offsets set {listener} {offset_argument}` skips none"
            ),
        ))
    }
}

/// Returns the argument of `offsets set` that resends the rows at or above `low_watermark`.
pub fn format_offset_argument(value_type: SliderValueType, low_watermark: SliderValue) -> String {
    if low_watermark == MIN_BOUND {
        BEGINNING_KEYWORD.into()
    } else {
        value_type.format_value(value_type.get_previous_value(low_watermark))
    }
}

/// Returns the error for a position that was stored for `stored_source`, which the listener no longer reads.
pub fn create_position_mismatch_error(stored_source: &str, listener: &str) -> Error {
    let fix = format!("undo the change, or run `rowcast offsets reset {listener}` to discard the position");
    Error::new(format!("the stored position is for {stored_source}"), fix)
}

/// Returns the log message for a `start` that was changed after the position was stored.
pub fn format_ignored_start_message(listener: &str) -> String {
    format!(
        "`start` no longer applies, since there is a stored position; `rowcast offsets reset {listener}` applies it"
    )
}

/// Returns the writes that delete the source's stored state, in any mode.
pub fn build_reset_writes() -> WriteBatch {
    let mut writes = WriteBatch::default();
    writes.delete_range(KeyRange::from_prefix("source/"));
    writes
}
