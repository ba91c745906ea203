//! Runs the query of a listener without a slider column.

use std::path::Path;

use crate::contracts::TransformChain;
use crate::diagnostics::Result;
use crate::sources::sql::bound_type::get_bound_type;
use crate::sources::sql::identity::{IdentityColumns, IdentityHasher};
use crate::sources::sql::page::{Layout, Page, SliderValueSource};
use crate::sources::sql::query::LowerBound;
use crate::sources::sql::result_metadata::ResultMetadata;
use crate::sources::sql::row_key::RowKey;
use crate::sources::sql::settings::{Mode, Settings};
use crate::sources::sql::slider_value::{MIN_BOUND, SliderValue, Span};

/// The described query of one run.
pub struct Reader<'a> {
    settings: &'a Settings,
    pub result_metadata: ResultMetadata,
    layout: Layout,
    temp_directory: &'a Path,
}

impl<'a> Reader<'a> {
    /// `run_number` is the slider value of every row, and so part of its id.
    pub async fn new(
        settings: &'a Settings,
        chain: &TransformChain,
        run_number: u64,
        temp_directory: &'a Path,
    ) -> Result<Self> {
        let result_metadata = ResultMetadata::query_database(settings, chain).await?;
        // Rows are compared between runs, so an unmapped column, such as `updated_at`, is part of their identity too.
        let is_stable = |index: &usize| {
            settings.query.volatile_function.is_none() || result_metadata.columns[*index].origin.is_some()
        };
        let columns = match settings.mode {
            Mode::LastSchedule => (0..result_metadata.columns.len()).filter(is_stable).collect(),
            _ => result_metadata.mapped_columns.clone(),
        };
        let identity_hasher =
            IdentityHasher::new(&IdentityColumns::from_content(&result_metadata.schema, &columns), &result_metadata);
        let layout = Layout::new(
            settings.get_table_label(),
            &result_metadata,
            identity_hasher,
            SliderValueSource::Constant(run_number.into()),
            None,
        );
        let layout = layout.with_row_key(RowKey::read_from_catalog(settings, &result_metadata).await?);
        Ok(Self { settings, result_metadata, layout, temp_directory })
    }

    /// The whole result, with `bound` as the value of any `{lastSchedule}`.
    pub async fn fetch_result(&self, bound: Option<SliderValue>) -> Result<Page<'_>> {
        let (database, value_type) = (&self.settings.database, get_bound_type(self.settings));
        let bound = bound.unwrap_or(MIN_BOUND);
        let get_value = |is_quoted| {
            database.dialect.format_placeholder(value_type, bound.max(value_type.get_limits().0), is_quoted)
        };
        let build_condition = |LowerBound { column, is_inclusive, is_computed }| match bound {
            // No literal is below -infinity or a zero date.
            MIN_BOUND => Some(format!("{column} IS NOT NULL")),
            _ if is_computed => None,
            _ => database.dialect.build_lower_bound(value_type, &column, bound + SliderValue::from(!is_inclusive)),
        };
        let sql = self.settings.query.replace_lower_bounds(&get_value, &build_condition);
        let mut page = Page::new(&self.layout, Span::ALL, self.temp_directory);
        database.fetch_rows(&sql, &mut page).await?;
        page.finish_segment()?;
        if page.row_count > 0 {
            self.result_metadata.verify_unchanged(self.settings).await?;
        }
        Ok(page)
    }
}
