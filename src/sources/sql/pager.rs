//! Reads any span of a query's result in slider order. The user's query becomes a table in a `WITH` clause, and the
//! pager adds its own bound, order and limit.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::activity::Activity;
use super::catalog::{Table, TableColumn, ValueGenerator};
use super::dialect::{ColumnOrigin, Dialect, Lineage};
use super::identity::{IdentityColumns, IdentityHasher};
use super::lineage::LineageCache;
use super::page::{self, Layout, Page, SliderValueSource};
use super::page_size::PageSize;
use super::query::PagedQuery;
use super::result_metadata::ResultMetadata;
use super::row_key::RowKey;
use super::settings::{Mode, Settings};
use super::slider::{ClockReading, Lookback};
use super::slider_value::{self, MIN_BOUND, SliderValue, Span};
use super::time_format_cache::TimeFormatCache;
use super::timing::{Millis, get_monotonic_time};
use super::value_type::SliderValueType;
use crate::contracts::TransformChain;
use crate::diagnostics::{Error, Result};

const CTE_NAME: &str = "rowcast_rows";

/// A query that is validated for paging, with the metadata of its slider column.
pub struct Pager {
    pub settings: Arc<Settings>,
    pub result_metadata: ResultMetadata,
    /// The index of the slider among the result columns.
    pub slider_index: usize,
    pub value_type: SliderValueType,
    /// The table that the slider comes from.
    pub table: Table,
    pub identity_columns: IdentityColumns,
    query: PagedQuery,
    /// Used only if `value_type` is untyped.
    pub time_format_cache: TimeFormatCache,
    layout: Layout,
    lineage: LineageCache,
}

impl Pager {
    /// Describes the query, and fails if it cannot be paged. `stored_columns` are those of the stored identities.
    pub async fn new(
        settings: Arc<Settings>,
        chain: &TransformChain,
        stored_columns: Option<&IdentityColumns>,
    ) -> Result<Self> {
        let Mode::Column(slider) = &settings.mode else { unreachable!("a pager requires a slider column") };
        let result_metadata = ResultMetadata::query_database(&settings, chain).await?;
        let slider_index = result_metadata.find_column(&slider.name, "sliderColumn")?;
        let column = &result_metadata.columns[slider_index];
        let Some(&value_type) = column.value_types.iter().find(|value_type| value_type.is_time() == slider.is_time)
        else {
            let expected_type = if slider.is_time { "a date or a timestamp" } else { "an exact number" };
            let fix = match (column.value_types, slider.is_time) {
                ([], _) => "use an integer, decimal, date or timestamp column, or cast this column in `query`",
                (_, true) => "set `sliderType = numericColumn`",
                (_, false) => "set `sliderType = dateColumn`",
            };
            return Err(Error::new(format!("sliderColumn: \"{}\" is not {expected_type}", column.name), fix));
        };
        let value_type = value_type.with_zone(settings.zone);
        let table = match &column.origin {
            Some(origin) => settings.database.read_table(&origin.table).await?,
            None => Table::default(),
        };
        let query = settings.query.prepare_paging(
            &result_metadata.describe_slider(slider_index, &table),
            &*settings.database.dialect.create_parser_dialect(),
        )?;
        let identity_columns = IdentityColumns::select_columns(&settings, &result_metadata, slider_index, &table)?;
        let identity_columns = stored_columns.into_iter().fold(identity_columns, |identity_columns, stored_columns| {
            identity_columns.prefer_stored_columns(stored_columns, &result_metadata.schema)
        });
        let value_source = settings
            .database
            .dialect
            .build_numeric_expression(value_type, "")
            .map_or(SliderValueSource::Column(slider_index, value_type), |_| SliderValueSource::Appended);
        let identity_hasher = IdentityHasher::new(&identity_columns, &result_metadata);
        let row_key = RowKey::from_slider(
            &result_metadata,
            identity_hasher.get_key_columns(),
            slider_index,
            identity_columns.should_emit_edits,
        );
        let layout = Layout::new(
            settings.get_table_label(),
            &result_metadata,
            identity_hasher,
            value_source,
            Some(slider_index),
        )
        .with_row_key(row_key);

        let pager = Self {
            settings,
            result_metadata,
            slider_index,
            value_type,
            table,
            identity_columns,
            query,
            time_format_cache: TimeFormatCache::default(),
            layout,
            lineage: LineageCache::default(),
        };
        pager.get_lineage().await?;
        pager.refresh_time_formats().await?;
        Ok(pager)
    }

    /// Returns the cached lineage, or traces it again. Fails if the slider comes from a cached sequence.
    pub async fn get_lineage(&self) -> Result<Lineage> {
        let sql = self.build_select(&self.format_slider_alias(), MIN_BOUND, "1 = 1", None);
        self.lineage.get_lineage(&self.settings.database, &sql, self.get_origin(), self.value_type).await
    }

    /// Returns the slider's name in the result, which may be an alias.
    pub fn get_slider_name(&self) -> &str {
        &self.result_metadata.columns[self.slider_index].name
    }

    /// Returns the slider's table column, or `None` if it is an expression or the database does not report it.
    pub fn get_origin(&self) -> Option<&ColumnOrigin> {
        self.result_metadata.columns[self.slider_index].origin.as_ref()
    }

    /// Returns the slider's column definition, or `None` if the catalog does not list it.
    pub fn find_catalog_column(&self) -> Option<&TableColumn> {
        self.table.find_column(&self.get_origin()?.column)
    }

    /// Returns how the database generates slider values, or `None` if it is not known to generate them.
    pub fn get_generator(&self) -> Option<ValueGenerator> {
        self.find_catalog_column()?.generator
    }

    /// Formats `slider_value` for display, as in `id = 7`.
    pub fn format_position(&self, slider_value: SliderValue) -> String {
        if slider_value == MIN_BOUND {
            "the beginning".into()
        } else {
            format!("{} = {}", self.get_slider_name(), self.value_type.format_value(slider_value))
        }
    }

    /// Returns the configured `lookback`, extended if the slider's transactions are unobservable.
    pub async fn get_lookback(&self) -> Result<Lookback> {
        Ok(self.get_lineage().await?.adjust_lookback(self.settings.lookback))
    }

    /// Reads the database's clock in the slider's type and time zone.
    pub async fn read_clock(&self) -> Result<ClockReading> {
        self.settings.get_clock().read_clock(self.value_type).await
    }

    /// Returns the probe's start time, and the statements and transactions that could still commit a row.
    pub async fn probe_activity(&self) -> Result<(Millis, Activity)> {
        self.refresh_time_formats().await?;
        let (started_at, activity) = self.read_activity().await?;
        // A row that was committed since the scan may have a time format that no read covers yet.
        Ok((
            if self.value_type.is_untyped() {
                started_at.min(self.time_format_cache.get_scan().started_at)
            } else {
                started_at
            },
            activity,
        ))
    }

    /// Scans an untyped slider for its time formats if the last scan has expired. Fails on a value that is not a time.
    pub async fn refresh_time_formats(&self) -> Result<()> {
        let Some(aggregate) =
            self.get_dialect().build_time_formats_aggregate(self.value_type, &self.format_slider_alias())
        else {
            return Ok(());
        };
        let sql = self.build_statement(MIN_BOUND, &format!("SELECT {aggregate} FROM {CTE_NAME}"));
        self.time_format_cache.refresh_scan(self.get_slider_name(), self.settings.database.query_row(&sql)).await
    }

    async fn read_activity(&self) -> Result<(Millis, Activity)> {
        if self.get_generator() == Some(ValueGenerator::CommitOrder) {
            return Ok((get_monotonic_time(), Activity::Observed { statements: Vec::new(), transactions: Vec::new() }));
        }
        self.settings.database.read_activity().await
    }

    fn get_dialect(&self) -> &dyn Dialect {
        self.settings.database.dialect.as_ref()
    }

    fn format_slider_alias(&self) -> String {
        format!("c{}", self.slider_index)
    }

    fn format_column_aliases(&self) -> String {
        (0..self.result_metadata.columns.len()).map(|index| format!("c{index}")).collect::<Vec<_>>().join(", ")
    }

    /// Builds a statement that runs `select` on the query, as a table that has at least the rows at or above `from`.
    fn build_statement(&self, from: SliderValue, select: &str) -> String {
        let (lower_bound, _) = self.value_type.get_sql_bounds(Span::from_lower_bound(from));
        let lower_bound =
            lower_bound.and_then(|from| self.time_format_cache.get_scan().time_formats.get_text_bound(from));
        let literal = lower_bound.map(|from| {
            self.get_dialect().format_placeholder(self.value_type, self.value_type.get_previous_value(from), false)
        });
        self.query.build_statement(&format!("{CTE_NAME}({})", self.format_column_aliases()), literal.as_deref(), select)
    }

    /// `clauses` follows WHERE, and must exclude the rows below `from`.
    fn build_select(&self, columns: &str, from: SliderValue, clauses: &str, limit: Option<usize>) -> String {
        self.build_statement(
            from,
            &self.get_dialect().build_select(columns, &format!("FROM {CTE_NAME} WHERE {clauses}"), limit),
        )
    }

    fn build_span_condition(&self, span: Span) -> String {
        let ranges = self.build_ranges(span);
        let exact_condition = self.build_exact_condition(span);
        if ranges.is_empty() { exact_condition } else { format!("({}) AND {exact_condition}", ranges.join(" OR ")) }
    }

    fn build_exact_condition(&self, span: Span) -> String {
        self.get_dialect().build_span_condition(self.value_type, &self.format_slider_alias(), span)
    }

    /// For an untyped slider, whose index is not in time order: returns the index ranges that together cover `span`.
    fn build_ranges(&self, span: Span) -> Vec<String> {
        if !self.value_type.is_untyped() {
            return Vec::new();
        }
        self.time_format_cache.get_scan().time_formats.build_ranges(&self.format_slider_alias(), span)
    }

    /// Counts the query's rows in `span` on the server. An empty span runs no query.
    pub async fn count_rows(&self, span: Span) -> Result<u64> {
        if span.from >= span.to {
            return Ok(0);
        }
        let [count] = self
            .settings
            .database
            .query_row(&self.build_select("COUNT(*)", span.from, &self.build_span_condition(span), None))
            .await?;
        Ok(count.parse().unwrap_or(0))
    }

    /// Returns the minimum of the last `row_count` values below `to`. The slider must be numeric.
    pub async fn query_min_of_last_rows(&self, row_count: usize, to: SliderValue) -> Result<Option<SliderValue>> {
        let column = self.format_slider_alias();
        let clauses = format!(
            "FROM {CTE_NAME} WHERE {} ORDER BY {column} DESC",
            self.build_span_condition(Span::from_upper_bound(to))
        );
        let subquery = self.get_dialect().build_select(&column, &clauses, Some(row_count));
        let sql = self.build_statement(MIN_BOUND, &format!("SELECT MIN({column}) FROM ({subquery}) newest"));
        let [min_value] = self.settings.database.query_row(&sql).await?;
        Ok(self.value_type.parse_value(&min_value))
    }

    /// Returns the slider value of the first row that `clauses` and `offset` select.
    async fn query_first_value(&self, from: SliderValue, clauses: &str, offset: &str) -> Result<Option<SliderValue>> {
        let numeric_expression =
            self.get_dialect().build_numeric_expression(self.value_type, &self.format_slider_alias());
        let sql = self.build_select(
            numeric_expression.as_ref().unwrap_or(&self.format_slider_alias()),
            from,
            clauses,
            Some(1),
        ) + offset;
        let parse_value = |text: &String| {
            let slider_value = if numeric_expression.is_some() {
                slider_value::parse_number(text)
            } else {
                self.value_type.parse_value(text)
            };
            slider_value.ok_or_else(|| page::create_invalid_value_error(text))
        };
        self.settings.database.query_rows(&sql).await?.first().map(|row| parse_value(&row[0])).transpose()
    }

    /// Returns the highest slider value below `to`, or `None` if there is no such row.
    pub async fn query_max_value(&self, to: SliderValue) -> Result<Option<SliderValue>> {
        let (column, mut span) = (self.format_slider_alias(), Span::from_upper_bound(to));
        // The end of each index range narrows the span that has to be sorted.
        for range in self.build_ranges(span) {
            let clauses = format!(
                "{range} AND {} ORDER BY {column} DESC",
                self.build_exact_condition(Span::from_upper_bound(to))
            );
            span.from = span.from.max(self.query_first_value(MIN_BOUND, &clauses, "").await?.unwrap_or(MIN_BOUND));
        }
        let order = self.get_dialect().build_sort_expression(self.value_type, &column);
        self.query_first_value(span.from, &format!("{} ORDER BY {order} DESC", self.build_span_condition(span)), "")
            .await
    }

    /// Orders rows with equal slider values by the primary key, which usually is their insertion order.
    fn build_tie_breakers(&self) -> String {
        let Some(origin) = self.get_origin() else { return String::new() };
        let find_result_column = |name: &String| self.result_metadata.find_origin_index(&origin.table, name);
        self.table
            .list_tie_breakers(&origin.column)
            .into_iter()
            .map_while(find_result_column)
            .map(|index| format!(", c{index}"))
            .collect()
    }

    /// Fetches the rows of `span` in slider order, at most `limit` if it is set.
    pub async fn fetch_span<'a>(
        &'a self,
        span: Span,
        limit: Option<usize>,
        temp_directory: &'a Path,
    ) -> Result<Page<'a>> {
        let column = self.format_slider_alias();
        let columns =
            [Some(self.format_column_aliases()), self.get_dialect().build_numeric_expression(self.value_type, &column)];
        let columns = columns.into_iter().flatten().collect::<Vec<_>>().join(", ");
        let order = self.get_dialect().build_sort_expression(self.value_type, &column);
        let clauses = format!("{} ORDER BY {order}{}", self.build_span_condition(span), self.build_tie_breakers());
        let mut page = Page::new(&self.layout, span, temp_directory);
        self.settings.database.fetch_rows(&self.build_select(&columns, span.from, &clauses, limit), &mut page).await?;
        page.finish_segment()?;
        Ok(page)
    }

    /// Returns the first rows of `span`, and the exclusive bound below which they are complete. Rows with equal slider
    /// values are never split between pages.
    pub async fn fetch_page<'a>(
        &'a self,
        span: Span,
        page_size: &mut PageSize,
        temp_directory: &'a Path,
    ) -> Result<(Page<'a>, SliderValue)> {
        let started_at = Instant::now();
        let row_limit = page_size.get_row_limit(self.settings.query.limit);
        let (index_ranges, mut to) = (self.build_ranges(span), span.to);
        // The page ends at the lowest value at which an index range reaches `row_limit`.
        for index_range in &index_ranges {
            let clauses = format!(
                "{index_range} AND {} ORDER BY {}",
                self.build_exact_condition(Span::from_lower_bound(span.from)),
                self.format_slider_alias()
            );
            let last_value = self.query_first_value(span.from, &clauses, &format!(" OFFSET {row_limit}")).await?;
            to = last_value.map_or(to, |last_value| to.min(self.value_type.get_next_value(last_value)));
        }
        let mut page =
            self.fetch_span(Span { to, ..span }, index_ranges.is_empty().then_some(row_limit), temp_directory).await?;
        if page.row_count >= row_limit {
            page_size.adapt_to_page(&page, started_at);
        }
        if page.row_count < row_limit || !index_ranges.is_empty() {
            return Ok((page, to));
        }
        let last_value = page.last_value;
        page.drop_last_value_rows();
        if page.row_count > 0 {
            return Ok((page, last_value));
        }
        drop(page);
        let to = self.value_type.get_next_value(last_value).min(span.to);
        Ok((self.fetch_span(Span { to, ..span }, None, temp_directory).await?, to))
    }
}

/// Reads all pages of a span, in ascending order.
pub struct PageCursor<'a> {
    pager: &'a Pager,
    remaining_span: Span,
    page_size: PageSize,
    temp_directory: &'a Path,
}

impl<'a> PageCursor<'a> {
    /// Runs no query. A large page is spooled to `temp_directory`.
    pub fn new(pager: &'a Pager, span: Span, temp_directory: &'a Path) -> Self {
        Self { pager, remaining_span: span, page_size: PageSize::default(), temp_directory }
    }

    /// Returns `None` after the last page.
    pub async fn fetch_next_page(&mut self) -> Result<Option<Page<'a>>> {
        if self.remaining_span.from >= self.remaining_span.to {
            return Ok(None);
        }
        let (page, end_bound) =
            self.pager.fetch_page(self.remaining_span, &mut self.page_size, self.temp_directory).await?;
        self.remaining_span.from = end_bound;
        Ok(Some(page))
    }
}
