//! The rows of one query, fetched eagerly so that no statement stays open while the target is slow.
//! A page is spooled to disk beyond `MAX_MEMORY_BYTES`, as when very many rows share one slider value.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::deduplication::{self, Entry, SEEN, SHARED_KEY};
use super::dialect::RowSink;
use super::identity::IdentityHasher;
use super::result_metadata::{self, ResultMetadata};
use super::row_key::RowKey;
use super::seen_set::SeenSet;
use super::slider_value::{self, MIN_BOUND, SliderValue, Span};
use super::spool::{Extent, Partitions, Spool};
use super::value::{self, RawValue, ValueFormat};
use super::value_type::SliderValueType;
use crate::diagnostics::{Error, Result, text};
use crate::row::{Batch, Numbering, Origin, Schema, ValueKind};

/// The size at which a page starts to write further segments to a temporary file.
pub const MAX_MEMORY_BYTES: usize = 2560 * 1024;

/// The source of a row's slider value.
#[derive(Clone, Copy)]
pub enum SliderValueSource {
    Column(usize, SliderValueType),
    /// A number such as Unix seconds, in an additional column after the query's columns.
    Appended,
    Constant(SliderValue),
}

/// The schema, value formats and identity with which result cells are converted to rows.
pub struct Layout {
    schema: Arc<Schema>,
    origin: Arc<Origin>,
    value_formats: Vec<ValueFormat>,
    identity_hasher: IdentityHasher,
    value_source: SliderValueSource,
    row_key: RowKey,
}

impl Layout {
    /// `name` is the origin of the rows in messages. `slider_index` is `None` for a query without a slider column.
    pub fn new(
        name: &str,
        result_metadata: &ResultMetadata,
        identity_hasher: IdentityHasher,
        value_source: SliderValueSource,
        slider_index: Option<usize>,
    ) -> Self {
        let numbering = match (identity_hasher.get_key_columns(), slider_index) {
            (_, None) => Numbering::Unkeyed,
            (key, Some(slider_index)) => Numbering::Keyed(if key.is_empty() { vec![slider_index] } else { key }),
        };
        let origin = Arc::new(Origin { name: name.to_owned(), numbering });
        let value_formats = result_metadata.columns.iter().map(|column| column.value_format).collect();
        Self {
            schema: result_metadata.schema.clone(),
            origin,
            value_formats,
            identity_hasher,
            value_source,
            row_key: RowKey::default(),
        }
    }

    /// Enables row versions, which the default empty key omits.
    pub fn with_row_key(self, row_key: RowKey) -> Self {
        Self { row_key, ..self }
    }

    fn create_batch(&self) -> Batch {
        Batch::new(self.schema.clone(), self.origin.clone())
    }
}

enum Segment {
    InMemory(Batch, Vec<Entry>),
    Spooled { entries: Extent, cells: Extent },
}

/// A `RowSink` that stores rows with their identities, in ascending order of slider value.
pub struct Page<'a> {
    layout: &'a Layout,
    span: Span,
    batch: Batch,
    entries: Vec<Entry>,
    segments: Vec<Segment>,
    spool: Spool<'a>,
    buffer: Vec<u8>,
    column_index: usize,
    current_value: SliderValue,
    invalid_value: Option<String>,
    /// The index of the first row whose slider value is `last_value`.
    last_value_index: usize,
    /// False while all slider values are distinct, so that no two rows can be equal.
    has_ties: bool,
    pub last_value: SliderValue,
    pub row_count: usize,
    pub byte_count: usize,
    pub first_row_at: Option<Instant>,
}

impl RowSink for Page<'_> {
    #[inline]
    fn push_cell(&mut self, raw_value: RawValue) {
        match self.layout.value_source {
            SliderValueSource::Column(column, value_type) if column == self.column_index => {
                self.parse_slider_value(raw_value, |text| value_type.parse_value(text))
            }
            SliderValueSource::Appended if self.column_index == self.layout.value_formats.len() => {
                self.parse_slider_value(raw_value, slider_value::parse_number)
            }
            _ => {}
        }
        if let Some(value_format) = self.layout.value_formats.get(self.column_index) {
            value::push_value(&mut self.batch, *value_format, raw_value);
        }
        self.column_index += 1;
    }

    fn end_row(&mut self) -> Result<()> {
        let column_count = self.layout.value_formats.len()
            + usize::from(matches!(self.layout.value_source, SliderValueSource::Appended));
        if std::mem::take(&mut self.column_index) != column_count {
            return Err(result_metadata::create_columns_changed_error());
        }
        self.batch.end_row(0, self.row_count as u64 + 1);
        let row = self.batch.get_row(self.batch.len() - 1);
        if let Some(value) = self.invalid_value.take() {
            return Err(create_invalid_value_error(&value).with_location(row.format_location()));
        }
        if self.current_value < self.last_value || !self.span.contains(self.current_value) {
            let message = format!("{}: the database returned this slider value out of order", row.format_location());
            return Err(Error::new(message, "store every value of the slider with one type and in one format"));
        }
        let entry = self.layout.identity_hasher.compute_entry(self.current_value, row, &mut self.buffer);
        self.batch.set_last_id(entry.compute_row_id(0));
        self.entries.push(entry);
        self.has_ties |= self.current_value == self.last_value;
        if self.current_value > self.last_value {
            (self.last_value_index, self.last_value) = (self.row_count, self.current_value);
        }
        self.first_row_at.get_or_insert_with(Instant::now);
        self.row_count += 1;
        if self.batch.is_full() { self.finish_segment() } else { Ok(()) }
    }
}

impl<'a> Page<'a> {
    /// Rows must arrive in ascending order of slider value and within `span`; otherwise `end_row` fails.
    pub fn new(layout: &'a Layout, span: Span, temp_directory: &'a Path) -> Self {
        Self {
            layout,
            span,
            batch: layout.create_batch(),
            entries: Vec::new(),
            segments: Vec::new(),
            spool: Spool::new(temp_directory),
            buffer: Vec::new(),
            column_index: 0,
            current_value: if let SliderValueSource::Constant(slider_value) = layout.value_source {
                slider_value
            } else {
                MIN_BOUND
            },
            invalid_value: None,
            last_value_index: 0,
            has_ties: false,
            last_value: MIN_BOUND,
            row_count: 0,
            byte_count: 0,
            first_row_at: None,
        }
    }

    #[inline]
    fn parse_slider_value(&mut self, raw_value: RawValue, parse_text: impl Fn(&str) -> Option<SliderValue>) {
        let bytes = match raw_value {
            RawValue::Null | RawValue::Invalid(_) => &[],
            RawValue::Number(text) => text.as_bytes(),
            RawValue::Text(bytes) | RawValue::Binary(bytes) => bytes,
        };
        match str::from_utf8(bytes).ok().and_then(parse_text) {
            Some(slider_value) => self.current_value = slider_value,
            None => self.invalid_value = Some(String::from_utf8_lossy(bytes).into_owned()),
        }
    }

    /// Moves the current batch into a segment. Must be called after the query ends, to include the last partial batch.
    pub fn finish_segment(&mut self) -> Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let is_within_limit = self.byte_count < MAX_MEMORY_BYTES;
        self.byte_count += self.batch.get_byte_count() + size_of_val(&self.entries[..]);
        let segment = if is_within_limit {
            let empty_entries = Vec::with_capacity(self.entries.len());
            Segment::InMemory(self.batch.take_rows(), std::mem::replace(&mut self.entries, empty_entries))
        } else {
            self.spool_segment()?
        };
        self.segments.push(segment);
        Ok(())
    }

    fn spool_segment(&mut self) -> Result<Segment> {
        let cells: Vec<(ValueKind, &str)> =
            self.batch.iter_rows().flat_map(|row| row.iter_values()).map(|value| (value.kind, value.text)).collect();
        let entries = self.spool.append_value(&self.entries)?;
        let cells = self.spool.append_value(&cells)?;
        self.batch.truncate_rows(0);
        self.entries.clear();
        Ok(Segment::Spooled { entries, cells })
    }

    /// Excludes the rows with `last_value`, since the query's limit may have truncated that group.
    pub fn drop_last_value_rows(&mut self) {
        self.row_count = self.last_value_index;
    }

    /// Visits each row's entry and index. It yields, because all SQL listeners share this thread.
    async fn for_each_entry(&self, mut visit: impl FnMut(Entry, u32) -> Result<()>) -> Result<()> {
        let (mut indexes, mut buffer) = (0..self.row_count as u32, Vec::new());
        for segment in &self.segments {
            let spooled_entries: Vec<Entry>;
            let entries = match segment {
                Segment::InMemory(_, entries) => entries,
                Segment::Spooled { entries, .. } => {
                    tokio::task::yield_now().await;
                    spooled_entries = self.spool.read_value(*entries, &mut buffer)?;
                    &spooled_entries
                }
            };
            entries.iter().zip(&mut indexes).try_for_each(|(entry, index)| visit(*entry, index))?;
        }
        Ok(())
    }

    /// Partitions the entries of `seen_set` that are in `span`, followed by this page's entries.
    async fn partition_entries(&self, seen_set: Option<&SeenSet>, span: Span) -> Result<Partitions<'a>> {
        let mut partitions = Partitions::new(
            self.row_count + seen_set.map_or(0, |seen_set| seen_set.estimate_count(span)),
            self.spool.directory,
        );
        if let Some(seen_set) = seen_set {
            seen_set.for_each_entry(span, |entry| partitions.add_item((entry, SEEN))).await?;
        }
        self.for_each_entry(|entry, index| partitions.add_item((entry, index))).await?;
        Ok(partitions)
    }

    /// Returns each row's status: `SEEN` or its occurrence index. The page must contain all rows of `span`.
    pub async fn deduplicate_rows(&self, seen_set: Option<&SeenSet>, span: Span) -> Result<Vec<u32>> {
        let mut row_statuses = vec![0; self.row_count];
        if self.row_count > 0 && (self.has_ties || seen_set.is_some_and(|seen_set| seen_set.estimate_count(span) > 0)) {
            self.partition_entries(seen_set, span)
                .await?
                .for_each_partition(|items| deduplication::deduplicate_rows(items, &mut row_statuses))
                .await?;
        }
        Ok(row_statuses)
    }

    /// Returns `select_count` copies of each distinct entry, given its counts here, in `seen_set` and in `other`.
    pub async fn select_entries(
        &self,
        seen_set: Option<&SeenSet>,
        other: Option<&Self>,
        select_count: fn(OccurrenceCounts) -> usize,
    ) -> Result<Vec<Entry>> {
        const OTHER: u32 = SEEN - 1;
        let mut partitions = self.partition_entries(seen_set, Span::ALL).await?;
        let mut selected_entries = Vec::new();
        if let Some(other) = other {
            other.for_each_entry(|entry, _| partitions.add_item((entry, OTHER))).await?;
        }
        let select_from_partition = |items: &mut [deduplication::Item]| {
            items.sort_unstable();
            for equal_items in items.chunk_by(|a, b| a.0 == b.0) {
                let [page_count, unseen_count] =
                    [OTHER, SEEN].map(|limit| equal_items.partition_point(|(_, index)| *index < limit));
                let occurrences = OccurrenceCounts {
                    page_count,
                    other_count: unseen_count - page_count,
                    seen_count: equal_items.len() - unseen_count,
                };
                selected_entries
                    .extend(std::iter::repeat_n(equal_items[0].0, select_count(occurrences).min(page_count)));
            }
        };
        partitions.for_each_partition(select_from_partition).await?;
        Ok(selected_entries)
    }

    /// Returns one chunk for each segment, without the rows whose status is `SEEN`.
    pub fn into_chunks(mut self, row_statuses: Vec<u32>) -> impl Iterator<Item = Result<PageChunk>> {
        let mut segments = std::mem::take(&mut self.segments).into_iter();
        let mut processed_count = 0;
        std::iter::from_fn(move || {
            let segment_result =
                self.load_segment(segments.next().filter(|_| processed_count < row_statuses.len())?, processed_count);
            Some(segment_result.map(|(batch, entries)| {
                let chunk_statuses =
                    &row_statuses[processed_count..row_statuses.len().min(processed_count + entries.len())];
                processed_count += chunk_statuses.len();
                let mut chunk = self.build_chunk(batch, entries, chunk_statuses, processed_count == row_statuses.len());
                let new_rows = chunk_statuses.iter().filter(|row_status| **row_status != SEEN).zip(&chunk.entries);
                let shared_values =
                    new_rows.map(|(row_status, entry)| (row_status & SHARED_KEY != 0).then_some(entry.slider_value));
                self.layout.row_key.set_versions(&mut chunk.batch, shared_values);
                chunk
            }))
        })
    }

    /// Returns one chunk for each segment, without deduplication.
    pub fn into_all_chunks(self) -> impl Iterator<Item = Result<PageChunk>> {
        let row_statuses = vec![0; self.row_count];
        self.into_chunks(row_statuses)
    }

    fn load_segment(&self, segment: Segment, row_offset: usize) -> Result<(Batch, Vec<Entry>)> {
        let (entries, cells) = match segment {
            Segment::InMemory(batch, entries) => return Ok((batch, entries)),
            Segment::Spooled { entries, cells } => (entries, cells),
        };
        let mut buffer = Vec::new();
        let entries: Vec<Entry> = self.spool.read_value(entries, &mut buffer)?;
        let cells: Vec<(ValueKind, &str)> = self.spool.read_value(cells, &mut buffer)?;
        let mut batch = self.layout.create_batch();
        for (entry, row) in entries.iter().zip(cells.chunks(self.layout.value_formats.len())) {
            row.iter().for_each(|(kind, text)| batch.push(*kind, text));
            batch.end_row(entry.compute_row_id(0), (row_offset + batch.len() + 1) as u64);
        }
        Ok((batch, entries))
    }

    fn build_chunk(&self, mut batch: Batch, mut entries: Vec<Entry>, row_statuses: &[u32], is_last: bool) -> PageChunk {
        batch.truncate_rows(row_statuses.len());
        entries.truncate(row_statuses.len());
        let slider_values = entries.iter().map(|entry| entry.slider_value).collect();
        if row_statuses.iter().all(|row_status| *row_status == 0) {
            return PageChunk { batch, entries, slider_values, is_last };
        }
        let mut chunk = PageChunk { batch: self.layout.create_batch(), entries: Vec::new(), slider_values, is_last };
        for ((row, entry), occurrence_index) in
            batch.iter_rows().zip(entries).zip(row_statuses).filter(|(_, row_status)| **row_status != SEEN)
        {
            chunk.batch.push_row_values(row);
            chunk.batch.end_row(entry.compute_row_id(occurrence_index & !SHARED_KEY), row.get_number());
            chunk.entries.push(entry);
        }
        chunk
    }
}

/// The new rows of one segment of a page.
pub struct PageChunk {
    pub batch: Batch,
    /// One for each row of the batch.
    pub entries: Vec<Entry>,
    /// The slider values of all the segment's rows, including duplicates, in ascending order. Never empty.
    pub slider_values: Vec<SliderValue>,
    pub is_last: bool,
}

/// How often one entry occurs in a page, in the seen set and in a second page.
pub struct OccurrenceCounts {
    pub page_count: usize,
    pub seen_count: usize,
    pub other_count: usize,
}

/// Returns the error for a slider `value` that cannot be parsed as the column's type.
pub fn create_invalid_value_error(value: &str) -> Error {
    Error::new(
        format!("the slider value \"{}\" does not match `sliderType`", text::truncate_text(value, 60)),
        "use numericColumn for numbers and dateColumn for times such as 2026-01-31 09:00:00, or correct the row",
    )
}
