//! Decides, without I/O, whether a table's ids are being reused, by comparing two observations of it.
//!
//! No single signal is sufficient: VACUUM FULL changes a table's storage as TRUNCATE does, an UPDATE changes its rows
//! as a refill does, and a DELETE lowers its highest id as a restore does. So the catalog is combined with samples.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::sources::sql::slider::Position;
use crate::sources::sql::slider_value::{MAX_BOUND, MIN_BOUND, ONE, SliderValue};

/// This many rows are sampled at each end of the table, and exponentially fewer in between.
const SAMPLES_PER_END: usize = 3;
/// Without catalog evidence, at least this many sampled rows must have been replaced.
const MIN_REPLACED_SAMPLES: usize = 3;

/// A row of `Dialect::build_table_state_queries`. An empty string is an unknown value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TableState {
    pub storage_id: String,
    pub table_id: String,
    pub counter_id: String,
    pub counter: Option<SliderValue>,
    pub update_count: Option<u64>,
}

/// The hash of each sampled column of a row, with 0 for NULL.
pub type Hashes = Vec<u32>;

/// The catalog state, id range and sampled rows of a table at one time.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    pub state: TableState,
    pub min_id: Option<SliderValue>,
    pub max_id: Option<SliderValue>,
    /// The lowest id above the previous observation's `max_id`.
    pub first_added_id: Option<SliderValue>,
    pub columns: Vec<String>,
    pub rows: BTreeMap<SliderValue, Hashes>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Sample {
    id: SliderValue,
    hashes: Hashes,
    is_deleted: bool,
}

/// The stored summary of the previous observations.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fingerprint {
    state: TableState,
    #[serde(rename = "lowest")]
    min_id: Option<SliderValue>,
    #[serde(rename = "highest")]
    pub max_id: Option<SliderValue>,
    /// A row that appears below this id would be skipped.
    #[serde(rename = "skippedBelow")]
    skip_bound: Option<SliderValue>,
    /// True once edits were seen to replace whole rows, so that content alone is no evidence.
    has_whole_row_edits: bool,
    columns: Vec<String>,
    /// In ascending order of `id`.
    samples: Vec<Sample>,
}

/// The action to take on the position after an observation.
#[derive(Debug, PartialEq)]
pub enum Decision {
    Continue,
    /// Every row above `last_old_id` is new, or every row if that is `None`.
    Rewind {
        last_old_id: Option<SliderValue>,
    },
    /// Some of the rows above `last_old_id` may be new.
    Hold {
        last_old_id: Option<SliderValue>,
    },
}

/// A sample, compared with the row that now has its id. A value is unique if no other sample has it.
struct Comparison {
    id: SliderValue,
    was_deleted: bool,
    is_changed: bool,
    unchanged_unique_count: usize,
    changed_unique_count: usize,
}

impl Comparison {
    /// An edit normally keeps some unique value, such as a name or a creation time.
    fn is_replaced(&self) -> bool {
        self.is_changed && self.unchanged_unique_count == 0
    }

    /// Equal values prove nothing if all rows have them.
    fn is_proven_unchanged(&self) -> bool {
        !self.is_changed && self.unchanged_unique_count > 0
    }
}

impl Fingerprint {
    /// For a position without a stored fingerprint: records only that the table had the id `max_id`.
    pub fn from_max_id(max_id: SliderValue) -> Self {
        Self { state: TableState { counter: Some(max_id), ..TableState::default() }, ..Self::default() }
    }

    /// Returns the id that changes when the table is rewritten. It is empty if unknown.
    pub fn get_storage_id(&self) -> &str {
        &self.state.storage_id
    }

    /// The ids whose rows the next observation needs.
    pub fn list_sample_ids(&self, min_id: SliderValue, max_id: SliderValue) -> Vec<SliderValue> {
        let end_ids =
            (0..SAMPLES_PER_END as SliderValue).flat_map(|index| [min_id + index * ONE, max_id - index * ONE]);
        let middle_ids = (1..32).map(|exponent| max_id - (ONE << (2 * exponent)));
        let mut ids: Vec<SliderValue> =
            end_ids.chain(middle_ids).chain(self.samples.iter().map(|sample| sample.id)).collect();
        ids.retain(|id| (min_id..=max_id).contains(id));
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    fn compare_samples(&self, observation: &Observation, high_watermark: SliderValue) -> Vec<Comparison> {
        let find_column = |name| observation.columns.iter().position(|column| column == name);
        let columns: Vec<Option<usize>> = self.columns.iter().map(find_column).collect();
        let compare_sample = |sample: &Sample| {
            let row = observation.rows.get(&sample.id)?;
            let (id, was_deleted) = (sample.id, sample.is_deleted);
            let mut comparison =
                Comparison { id, was_deleted, is_changed: false, unchanged_unique_count: 0, changed_unique_count: 0 };
            for (index, &hash) in sample.hashes.iter().enumerate() {
                let Some(column) = columns[index] else { continue };
                let is_unique =
                    hash != 0 && self.samples.iter().filter(|other| other.hashes[index] == hash).count() == 1;
                let is_changed = row[column] != hash;
                comparison.is_changed |= is_changed;
                comparison.changed_unique_count += usize::from(is_unique && is_changed);
                comparison.unchanged_unique_count += usize::from(is_unique && !is_changed);
            }
            Some(comparison)
        };
        self.samples.iter().filter(|sample| sample.id <= high_watermark).filter_map(compare_sample).collect()
    }

    fn has_counter_decreased(&self, observation: &Observation, high_watermark: SliderValue) -> bool {
        let counters = observation.state.counter.zip(self.state.counter);
        counters.is_some_and(|(counter, previous)| counter < previous.min(high_watermark))
            && observation.max_id < Some(high_watermark)
    }

    /// True if the newest rows were replaced in a way that edits rarely explain.
    fn is_content_replaced(&self, observation: &Observation, comparisons: &[Comparison]) -> bool {
        let is_certain = |row: &&Comparison| row.is_replaced() && row.changed_unique_count > 1;
        let is_truncate_invisible = observation.state.counter_id.is_empty();
        comparisons.iter().rev().take_while(is_certain).count() >= MIN_REPLACED_SAMPLES
            || (is_truncate_invisible
                && comparisons.len() >= MIN_REPLACED_SAMPLES
                && comparisons.iter().all(Comparison::is_replaced))
    }

    /// Compares `observation` with this fingerprint. `high_watermark` is the highest id that was read.
    pub fn detect_reuse(&self, observation: &Observation, high_watermark: SliderValue) -> Decision {
        if observation.min_id.is_none_or(|min_id| min_id > high_watermark) {
            return Decision::Continue;
        }
        let (previous, current) = (&self.state, &observation.state);
        let is_different =
            |previous: &str, current: &str| !previous.is_empty() && !current.is_empty() && previous != current;
        let is_same_table = !current.table_id.is_empty() && previous.table_id == current.table_id;
        let has_new_counter = is_different(&previous.counter_id, &current.counter_id);
        let has_counted_updates =
            current.update_count.zip(previous.update_count).is_some_and(|(current, previous)| current > previous);
        let is_rewritten = is_different(&previous.storage_id, &current.storage_id)
            && !(is_same_table && !has_new_counter && has_counted_updates);
        let is_truncated = is_rewritten && is_same_table && has_new_counter;
        let has_counter_decreased = self.has_counter_decreased(observation, high_watermark);
        let has_new_max_id = observation.max_id != self.max_id;
        let is_skipped = |id: Option<SliderValue>| id.zip(self.skip_bound).is_some_and(|(id, limit)| id < limit);

        let rows = self.compare_samples(observation, high_watermark);
        let is_all_changed = !rows.is_empty() && rows.iter().all(|row| row.is_changed);
        let is_all_replaced = rows.iter().all(Comparison::is_replaced);
        let is_max_id_deleted = observation.max_id < self.max_id;
        // Without a sample to compare, as for a slider with ties, only a lower `max_id` shows that rows were deleted.
        let has_lower_rows =
            is_skipped(observation.min_id) && observation.min_id < self.min_id && (is_all_changed || is_max_id_deleted);
        let has_shrunk = current.counter_id.is_empty() && current.counter.is_none() && is_max_id_deleted;
        let has_refilled_id = rows.iter().any(|row| row.was_deleted);
        let is_refilled = has_refilled_id || has_shrunk || (is_rewritten && has_new_max_id);
        if (is_all_changed && (is_truncated || has_counter_decreased))
            || (is_all_replaced && (has_lower_rows || (is_all_changed && is_refilled)))
        {
            return Decision::Rewind { last_old_id: None };
        }

        let (refilled_rows, retained_rows): (Vec<&Comparison>, Vec<&Comparison>) =
            rows.iter().filter(|row| !row.was_deleted || Some(row.id) > self.max_id).partition(|row| row.was_deleted);
        let create_hold = || {
            let last_old_id = rows.iter().rfind(|row| row.is_proven_unchanged()).map(|row| row.id);
            // A later changed row shows that equal values do distinguish old rows from new ones.
            let last_equal_id = rows.iter().take_while(|row| !row.is_changed).last().map(|row| row.id);
            let is_equality_evidence = !is_truncated && rows.last().is_some_and(|row| row.is_changed);
            Decision::Hold { last_old_id: last_old_id.or(last_equal_id.filter(|_| is_equality_evidence)) }
        };
        let newest_row = retained_rows.last();
        let is_max_id_unchanged =
            newest_row.is_some_and(|row| Some(row.id) == observation.max_id && row.is_proven_unchanged());
        if (has_counter_decreased && !is_max_id_unchanged && self.max_id != observation.max_id)
            || (is_truncated && newest_row.is_some_and(|row| !row.is_proven_unchanged()))
            || (is_rewritten && newest_row.is_some_and(|row| row.is_replaced() || is_all_changed))
            || (has_new_max_id && !self.has_whole_row_edits && self.is_content_replaced(observation, &rows))
        {
            return create_hold();
        }

        if refilled_rows.is_empty() && !is_skipped(observation.first_added_id) {
            return Decision::Continue;
        }
        // Ids above the previous highest one are in use again: by the deleted rows themselves, or by new rows.
        match refilled_rows.iter().take_while(|row| row.is_proven_unchanged()).count() {
            0 | 1 => Decision::Rewind { last_old_id: self.max_id },
            restored_count if restored_count == refilled_rows.len() => Decision::Continue,
            _ => create_hold(),
        }
    }

    /// The fingerprint after `observation`. `is_commit_ordered` is true if a lower id cannot commit after a higher one.
    pub fn add_observation(&self, observation: Observation, position: &Position, is_commit_ordered: bool) -> Self {
        let skip_bound = if position.is_explicit {
            // The user may have set a position that the ids have yet to reach.
            position.low_watermark.min(observation.max_id.map_or(MIN_BOUND, |max_id| max_id + 1))
        } else if is_commit_ordered || self.has_counter_decreased(&observation, position.high_watermark) {
            position.high_watermark + 1
        } else {
            position.low_watermark
        };
        let has_whole_row_edits = self.has_whole_row_edits
            || self.is_content_replaced(&observation, &self.compare_samples(&observation, MAX_BOUND));
        let Observation { state, min_id, max_id, columns, rows, .. } = observation;
        let is_deleted = |sample: &&Sample| columns == self.columns && !rows.contains_key(&sample.id);
        let deleted_samples =
            self.samples.iter().filter(is_deleted).map(|sample| Sample { is_deleted: true, ..sample.clone() });
        let mut samples = reduce_samples(deleted_samples.collect());
        let present_samples = rows.into_iter().map(|(id, hashes)| Sample { id, hashes, is_deleted: false });
        samples.append(&mut reduce_samples(present_samples.collect()));
        samples.sort_by_key(|sample| sample.id);
        let skip_bound = self.skip_bound.max(Some(skip_bound));
        Self { state, min_id, max_id, skip_bound, has_whole_row_edits, columns, samples }
    }
}

/// Keeps both ends of `samples`, and one sample for each power of 4 of the distance from the last one.
fn reduce_samples(samples: Vec<Sample>) -> Vec<Sample> {
    let Some(max_id) = samples.last().map(|sample| sample.id) else { return samples };
    let middle_range = SAMPLES_PER_END..samples.len().saturating_sub(SAMPLES_PER_END);
    let mut previous_bucket = None;
    let is_retained = |(index, sample): &(usize, Sample)| {
        let bucket = ((max_id - sample.id) / ONE).checked_ilog(4);
        !middle_range.contains(index) || std::mem::replace(&mut previous_bucket, bucket) != bucket
    };
    samples.into_iter().enumerate().filter(is_retained).map(|(_, sample)| sample).collect()
}
