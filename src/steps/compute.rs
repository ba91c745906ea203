//! `compute`, `filter` and `rename`: the steps that depend only on the row.

use std::sync::Arc;

use async_trait::async_trait;

use super::blocking_stage::run_blocking_stage;
use super::column_entries::parse_column_entries;
use crate::config::Setting;
use crate::contracts::{ColumnAccess, ColumnSource, ColumnView, Layout, Stage, StepAction};
use crate::diagnostics::{Result, text};
use crate::mapping::Expression;
use crate::row::{Batch, ExclusionReason, Schema, Value};

/// A step that performs no I/O and preserves the row count.
pub enum RowTransform {
    /// In configuration order, so that each expression can use the preceding columns.
    Compute(Vec<(String, Expression)>),
    Filter(Expression),
    /// Pairs of (new name, old name).
    Rename(Vec<(String, String)>),
}

impl RowTransform {
    /// Parses a block that maps column names to expressions.
    pub fn parse_compute(setting: &Setting) -> Option<Self> {
        parse_column_entries(setting, "compute { total = \"price * qty\" }", Expression::parse_value).map(Self::Compute)
    }

    /// Parses a boolean expression that selects the rows to keep.
    pub fn parse_filter(setting: &Setting) -> Option<Self> {
        Expression::parse_condition(setting).map(Self::Filter)
    }

    /// Parses a block that maps new column names to old ones.
    pub fn parse_rename(setting: &Setting) -> Option<Self> {
        parse_column_entries(setting, "rename { new_name = old_name }", |old_setting| old_setting.get_text())
            .map(Self::Rename)
    }

    /// Rows that are filtered out or fail remain in the batch, with an `ExclusionReason`.
    fn transform_batch(&self, layout: &Layout, mut batch: Batch) -> Batch {
        match self {
            Self::Compute(columns) => compute_columns(columns, layout, batch),
            Self::Rename(_) => layout.build_output_batch(batch, |_, _| Value::NULL),
            Self::Filter(condition) => {
                let mut columns = layout.reads.iter().map(|column_source| resolve_column(*column_source, &batch, &[]));
                let exclusions: Vec<_> =
                    condition.with_evaluator(&batch.origin.name, Some(&batch), &mut columns, |evaluator| {
                        let evaluate_row = |row| match evaluator.evaluate_condition(row) {
                            Ok(should_keep) => (!should_keep).then_some((row, ExclusionReason::Filtered)),
                            Err(cause) => Some((
                                row,
                                ExclusionReason::Failed {
                                    reason: format!("{} failed: {cause}", self.get_description()),
                                },
                            )),
                        };
                        (0..batch.len())
                            .filter(|&row| batch.get_row(row).get_exclusion_reason().is_none())
                            .filter_map(evaluate_row)
                            .collect()
                    });
                exclusions.into_iter().for_each(|(row, exclusion)| batch.exclude_row(row, exclusion));
                batch
            }
        }
    }
}

#[async_trait]
impl StepAction for RowTransform {
    fn get_description(&self) -> String {
        match self {
            Self::Compute(columns) => {
                format!("compute {}", columns.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", "))
            }
            Self::Filter(condition) => format!("filter {}", text::truncate_text(&condition.source, 100)),
            Self::Rename(names) => {
                let pairs: Vec<String> =
                    names.iter().map(|(new_name, old_name)| format!("{old_name} to {new_name}")).collect();
                format!("rename {}", pairs.join(", "))
            }
        }
    }

    fn list_column_accesses(&self) -> Vec<ColumnAccess> {
        match self {
            Self::Compute(columns) => columns
                .iter()
                .flat_map(|(name, value)| value.iter_column_accesses().chain([ColumnAccess::Write(name.clone())]))
                .collect(),
            Self::Filter(condition) => condition.iter_column_accesses().collect(),
            Self::Rename(names) => {
                names.iter().cloned().map(|(new_name, old_name)| ColumnAccess::Rename { old_name, new_name }).collect()
            }
        }
    }

    async fn run_stage(self: Arc<Self>, stage: Stage) -> Result<()> {
        /// Processing a smaller batch inline is faster than dispatching it to another thread.
        const MAX_INLINE_BYTES: usize = 4096;
        run_blocking_stage(stage, MAX_INLINE_BYTES, move |layout, batch, _| {
            Ok(Some(self.transform_batch(layout, batch)))
        })
        .await
    }
}

fn resolve_column<'a>(
    column_source: Option<ColumnSource>,
    input: &'a Batch,
    computed_columns: &'a [Batch],
) -> Option<ColumnView<'a>> {
    Some(match column_source? {
        ColumnSource::Input(column) => ColumnView { batch: input, column },
        ColumnSource::Computed(write_index) => ColumnView { batch: &computed_columns[write_index], column: 0 },
    })
}

/// Evaluates one column at a time, so that the rows are copied once regardless of the number of `columns`.
fn compute_columns(columns: &[(String, Expression)], layout: &Layout, mut batch: Batch) -> Batch {
    let single_column_schema = Arc::new(Schema::from_names([""]));
    let (mut computed_columns, mut reads) = (Vec::new(), layout.reads.iter());
    for (name, expression) in columns {
        let (mut values, mut failures) = (Batch::new(single_column_schema.clone(), batch.origin.clone()), Vec::new());
        let mut inputs = reads.by_ref().map(|column_source| resolve_column(*column_source, &batch, &computed_columns));
        expression.with_evaluator(&batch.origin.name, Some(&batch), &mut inputs, |evaluator| {
            for (index, row) in batch.iter_rows().enumerate() {
                if row.get_exclusion_reason().is_none()
                    && let Err(cause) = evaluator.write_result(index, &mut values)
                {
                    failures
                        .push((index, ExclusionReason::Failed { reason: format!("compute {name} failed: {cause}") }));
                }
                values.end_row(0, 0);
            }
        });
        failures.into_iter().for_each(|(row, exclusion)| batch.exclude_row(row, exclusion));
        computed_columns.push(values);
    }
    layout.build_output_batch(batch, |row, write_index| computed_columns[write_index].get_row(row).get(0))
}
