//! Observes the table of a numeric slider in each poll, to detect reused ids.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64;

use super::fingerprint::{Decision, Fingerprint, Observation, TableState};
use super::hold::Hold;
use crate::diagnostics::{Error, Result};
use crate::sources::sql::catalog::ValueGenerator;
use crate::sources::sql::database::Database;
use crate::sources::sql::dialect::ColumnOrigin;
use crate::sources::sql::pager::Pager;
use crate::sources::sql::settings::BEGINNING_KEYWORD;
use crate::sources::sql::slider::Position;
use crate::sources::sql::slider_value::{self, MIN_BOUND, SliderValue};
use crate::sources::sql::timing::{Millis, Throttle, get_monotonic_time};
use crate::sources::sql::value::ValueFormat;
use crate::state::{ListenerState, WriteBatch};

const FINGERPRINT_KEY: &str = "source/fingerprint";
const MAX_SAMPLED_COLUMNS: usize = 16;
/// Only a longer observation, as of an unindexed view, is throttled.
const SLOW_OBSERVATION_THRESHOLD: Millis = 500;
const OBSERVATION_THROTTLE: Throttle = Throttle { duration_factor: 10, max_interval: 60_000 };
const MAX_OBSERVATION_ATTEMPTS: usize = 20;
const STATE_QUERY_RETRY_INTERVAL: Millis = 600_000;

/// The fingerprint of a slider's table, and the schedule of its observations.
#[derive(Default)]
pub struct IdMonitor {
    fingerprint: Fingerprint,
    is_modified: bool,
    next_observation_at: Millis,
    /// The index of the first catalog query that the user has the privileges for.
    state_query_index: usize,
    /// When the earlier queries are tried again, since a failure may have been temporary.
    state_query_retry_at: Millis,
}

impl IdMonitor {
    /// `max_read_id` is the highest id that was read, if any. It is used if no fingerprint is stored.
    pub async fn load_fingerprint(state: &ListenerState, max_read_id: Option<SliderValue>) -> Result<Self> {
        let stored_fingerprint = state.get_json(FINGERPRINT_KEY).await?;
        let fingerprint = stored_fingerprint.or(max_read_id.map(Fingerprint::from_max_id)).unwrap_or_default();
        Ok(Self { fingerprint, ..Self::default() })
    }

    /// The slider's table column, if the slider is numeric and the catalog lists it.
    pub fn get_origin(pager: &Pager) -> Option<&ColumnOrigin> {
        pager.get_origin().filter(|_| !pager.value_type.is_time() && pager.find_catalog_column().is_some())
    }

    /// True if the fingerprint has changed since the last `write_fingerprint`.
    pub fn is_modified(&self) -> bool {
        self.is_modified
    }

    /// Adds the fingerprint to `writes` if it is modified.
    pub fn write_fingerprint(&mut self, writes: &mut WriteBatch) {
        if std::mem::take(&mut self.is_modified) {
            writes.put_json(FINGERPRINT_KEY, &self.fingerprint);
        }
    }

    /// Returns the value to rewind `position` to if ids below it were reused, or a `Hold` if that value is uncertain.
    pub async fn find_rewind_target(
        &mut self,
        pager: &Pager,
        position: &Position,
    ) -> Result<Result<Option<SliderValue>, Hold>> {
        let started_at = get_monotonic_time();
        let Some(origin) = Self::get_origin(pager).filter(|_| started_at >= self.next_observation_at) else {
            return Ok(Ok(None));
        };
        let observation = self.observe_table(pager, origin).await?;
        let duration = get_monotonic_time() - started_at;
        if duration > SLOW_OBSERVATION_THRESHOLD {
            self.next_observation_at = get_monotonic_time() + OBSERVATION_THROTTLE.compute_interval(duration);
        }
        let is_commit_ordered = pager.get_generator() == Some(ValueGenerator::CommitOrder);
        let (fingerprint, target) = match self.fingerprint.detect_reuse(&observation, position.high_watermark) {
            Decision::Continue => (self.fingerprint.add_observation(observation, position, is_commit_ordered), None),
            Decision::Rewind { last_old_id } => {
                let target = last_old_id.map_or(MIN_BOUND, |id| pager.value_type.get_next_value(id));
                let position = Position::from_low_watermark(target.min(position.low_watermark));
                (Fingerprint::default().add_observation(observation, &position, false), Some(target))
            }
            Decision::Hold { last_old_id } => return Ok(Err(create_hold(pager, origin, position, last_old_id))),
        };
        self.is_modified |= fingerprint != self.fingerprint;
        self.fingerprint = fingerprint;
        Ok(Ok(target))
    }

    /// Repeats until the storage id is equal before and after the rows are read, so that both describe one table.
    async fn observe_table(&mut self, pager: &Pager, origin: &ColumnOrigin) -> Result<Observation> {
        let mut storage_id = self.fingerprint.get_storage_id().to_owned();
        for _ in 0..MAX_OBSERVATION_ATTEMPTS {
            let rows = self.read_samples(pager, origin).await?;
            let mut state = self.read_table_state(&pager.settings.database, origin).await?;
            // The table's counter may belong to another column.
            state.counter.take_if(|_| pager.get_generator().is_none());
            if state.storage_id == storage_id {
                return Ok(Observation { state, ..rows });
            }
            storage_id = state.storage_id;
        }
        Err(Error::new_transient(
            format!(
                "the storage or the schema of {} changed during each of {MAX_OBSERVATION_ATTEMPTS} attempts to check \
                 it for reused ids",
                origin.unqualified_table
            ),
            "pause the statements that truncate, rewrite or create tables; rowcast retries automatically",
        ))
    }

    async fn read_table_state(&mut self, database: &Database, origin: &ColumnOrigin) -> Result<TableState> {
        let queries = database.dialect.build_table_state_queries(origin);
        if get_monotonic_time() >= self.state_query_retry_at {
            (self.state_query_index, self.state_query_retry_at) =
                (0, get_monotonic_time() + STATE_QUERY_RETRY_INTERVAL);
        }
        while let Some(query) = queries.get(self.state_query_index) {
            match database.query_row(query).await {
                Ok([storage_id, table_id, counter_id, counter, update_count]) => {
                    let counter = slider_value::parse_number(&counter);
                    let update_count = update_count.parse().ok();
                    return Ok(TableState { storage_id, table_id, counter_id, counter, update_count });
                }
                Err(error) if error.is_transient => return Err(error),
                Err(_) => self.state_query_index += 1,
            }
        }
        Ok(TableState::default())
    }

    /// Reads the table instead of the query, whose filter would make rows appear and disappear.
    async fn read_samples(&self, pager: &Pager, origin: &ColumnOrigin) -> Result<Observation> {
        let (database, value_type) = (&pager.settings.database, pager.value_type);
        let dialect = &database.dialect;
        let (table, id) = dialect.quote_origin(origin);
        let next_id = self.fingerprint.max_id.map_or(MIN_BOUND, |max_id| value_type.get_next_value(max_id));
        let added_condition =
            dialect.build_span_condition(value_type, &id, slider_value::Span::from_lower_bound(next_id));
        let select_bound = |function: &str, condition: &str| {
            let subquery = format!("(SELECT {function}({id}) FROM {table} {condition})");
            dialect.build_numeric_expression(value_type, &subquery).unwrap_or(subquery)
        };
        let bounds = [
            select_bound("MIN", ""),
            select_bound("MAX", ""),
            select_bound("MIN", &format!("WHERE {added_condition}")),
        ];
        let bounds = format!("SELECT {}", bounds.join(", "));
        let [min_id, max_id, first_added_id] =
            database.query_row(&bounds).await?.map(|text| slider_value::parse_number(&text));

        let columns = pager
            .result_metadata
            .columns
            .iter()
            .filter(|column| !matches!(column.value_format, ValueFormat::Binary | ValueFormat::Hex));
        let mut origins: Vec<&ColumnOrigin> = columns.filter_map(|column| column.origin.as_ref()).collect();
        origins.retain(|other| other.table == origin.table && other.column != origin.column);
        origins.retain(|other| pager.table.find_column(&other.column).is_some());
        origins.truncate(MAX_SAMPLED_COLUMNS);
        let mut rows = BTreeMap::new();
        if let Some((min_id, max_id)) = min_id.zip(max_id) {
            let ids = self.fingerprint.list_sample_ids(min_id, max_id);
            let literals: Vec<String> = ids.iter().map(|id| dialect.format_literal(value_type, *id)).collect();
            let names: Vec<String> =
                [origin].iter().chain(&origins).map(|origin| dialect.quote_origin(origin).1).collect();
            let clauses = format!("FROM {table} WHERE {id} IN ({})", literals.join(", "));
            let sql = dialect.build_select(&names.join(", "), &clauses, Some(2 * ids.len()));
            let result = database.query_rows(&sql).await?;
            // A value that several rows share identifies none of them.
            let is_unique = |row: &&Vec<String>| result.iter().filter(|other| other[0] == row[0]).count() == 1;
            let hash_value = |text: &String| if text.is_empty() { 0 } else { xxh3_64(text.as_bytes()) as u32 };
            let hash_row = |row: &Vec<String>| {
                Some((slider_value::parse_number(&row[0])?, row[1..].iter().map(hash_value).collect()))
            };
            rows.extend(result.iter().filter(is_unique).filter_map(hash_row));
        }
        let columns = origins.iter().map(|origin| origin.column.clone()).collect();
        Ok(Observation { state: TableState::default(), min_id, max_id, first_added_id, columns, rows })
    }
}

fn create_hold(pager: &Pager, origin: &ColumnOrigin, position: &Position, last_old_id: Option<SliderValue>) -> Hold {
    let high_watermark = pager.value_type.format_value(position.high_watermark);
    let resent_rows = if last_old_id.is_some() { "the rows after the last one known to be old" } else { "every row" };
    Hold {
        cause: format!(
            "{} appears to have been truncated, recreated or restored, so rows up to the position ({}) may be new \
             and would be skipped",
            origin.unqualified_table,
            pager.format_position(position.high_watermark)
        ),
        resume_value: last_old_id.map_or(BEGINNING_KEYWORD.into(), |id| pager.value_type.format_value(id)),
        advice: format!("to send {resent_rows}, or specify the last value to skip ({high_watermark} if no row is new)"),
    }
}
