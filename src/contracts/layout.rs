//! Resolves a step's column accesses against an input schema, and derives the output schema.

use std::sync::Arc;

use crate::diagnostics::{Error, Result};
use crate::row::{Batch, Column, ExclusionReason, Lineage, Row, Schema, Value};

/// One use of a column by a step. Each access observes the effects of the preceding ones.
#[derive(Clone, Debug)]
pub enum ColumnAccess {
    Read {
        name: String,
        is_optional: bool,
    },
    /// Adds the column, or replaces the values of an existing column with this name.
    Write(String),
    Rename {
        old_name: String,
        new_name: String,
    },
}

/// The origin of a column's values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ColumnSource {
    /// The column with this index in the step's input.
    Input(usize),
    /// The step's `Write` with this index.
    Computed(usize),
}

/// One column of a batch.
#[derive(Clone, Copy)]
pub struct ColumnView<'a> {
    pub batch: &'a Batch,
    pub column: usize,
}

impl<'a> ColumnView<'a> {
    /// Returns the column's value at index `row`.
    #[inline]
    pub fn get(self, row: usize) -> Value<'a> {
        self.batch.get_row(row).get(self.column)
    }
}

/// A step's column accesses, resolved for one input schema.
pub struct Layout {
    /// The output schema.
    pub schema: Arc<Schema>,
    /// One entry for each `Read`; `None` for a missing optional column.
    pub reads: Vec<Option<ColumnSource>>,
    /// One entry for each column of `schema`.
    column_sources: Vec<ColumnSource>,
}

impl Layout {
    /// Fails if a required column is missing or ambiguous, or if a new name is already in use.
    pub fn new(accesses: &[ColumnAccess], input: &Schema) -> Result<Self> {
        let (mut schema, mut reads, mut write_count) = (input.clone(), Vec::new(), 0);
        let mut column_sources: Vec<ColumnSource> = (0..input.columns.len()).map(ColumnSource::Input).collect();
        for access in accesses {
            match access {
                ColumnAccess::Read { name, is_optional: true } if schema.find_matching_columns(name).is_empty() => {
                    reads.push(None)
                }
                ColumnAccess::Read { name, .. } => reads.push(Some(column_sources[find_column(&schema, name)?])),
                ColumnAccess::Write(name) => {
                    if schema.find_matching_columns(name).is_empty() {
                        schema.columns.push(Column::from_name(name));
                        column_sources.push(ColumnSource::Computed(write_count));
                    } else {
                        column_sources[schema.find_column(name)?] = ColumnSource::Computed(write_count);
                    }
                    write_count += 1;
                }
                ColumnAccess::Rename { old_name, new_name } => {
                    let column = schema.find_column(old_name)?;
                    if schema.find_matching_columns(new_name).iter().any(|&other_column| other_column != column) {
                        let message =
                            format!("cannot rename \"{old_name}\" to \"{new_name}\", which is a column already");
                        return Err(Error::new(message, "choose another name, or rename that column first"));
                    }
                    schema.columns[column] = Column::from_name(new_name);
                }
            }
        }
        Ok(Self { schema: Arc::new(schema), reads, column_sources })
    }

    /// Returns the indexes of the input columns that the step reads.
    pub fn iter_input_reads(&self) -> impl Iterator<Item = usize> {
        self.reads.iter().filter_map(|column_source| {
            if let Some(ColumnSource::Input(column)) = column_source { Some(*column) } else { None }
        })
    }

    /// Appends the values of the output row for `input` to `output`, without ending the row.
    #[inline]
    pub fn push_row_values<'a>(
        &self,
        input: Row<'a>,
        get_computed_value: impl Fn(usize) -> Value<'a>,
        output: &mut Batch,
    ) {
        for chunk in self
            .column_sources
            .chunk_by(|a, b| matches!((a, b), (ColumnSource::Input(a), ColumnSource::Input(b)) if a + 1 == *b))
        {
            match chunk[0] {
                ColumnSource::Input(first_column) => {
                    output.push_column_range(input, first_column..first_column + chunk.len())
                }
                ColumnSource::Computed(write_index) => {
                    let Value { kind, text } = get_computed_value(write_index);
                    output.push(kind, text);
                }
            }
        }
    }

    /// Returns the rows of `input` with the values from `get_computed_value(row, write_index)`. The lineage retains the
    /// original rows, so that a replay does not apply the step to its own output.
    pub fn build_output_batch<'a>(
        &self,
        mut input: Batch,
        get_computed_value: impl Fn(usize, usize) -> Value<'a>,
    ) -> Batch {
        let mut output = input.allocate_next_batch(self.schema.clone());
        for (index, row) in input.iter_rows().enumerate() {
            match row.get_exclusion_reason() {
                Some(exclusion) => output.exclude_row(index, exclusion.clone()),
                None => self.push_row_values(row, |write_index| get_computed_value(index, write_index), &mut output),
            }
            output.end_row(row.get_id(), row.get_number());
        }
        let Lineage { split_number, original_batch, metadata } = std::mem::take(&mut input.lineage);
        output.lineage =
            Lineage { split_number, original_batch: original_batch.or_else(|| Some(Box::new(input))), metadata };
        output
    }
}

fn find_column(schema: &Schema, name: &str) -> Result<usize> {
    schema.find_column(name).map_err(|error| match name {
        "fileName" => Error { fix: "for the name of the row's file, write fileName()".into(), ..error },
        _ => error,
    })
}

/// Copies the rows with the indexes `rows`, including their exclusion reasons and lineage.
pub fn select_rows(batch: &Batch, rows: impl Iterator<Item = usize> + Clone) -> Batch {
    let copy_rows = |batch: &Batch| {
        let mut output = Batch::new(batch.schema.clone(), batch.origin.clone());
        for row in rows.clone().map(|index| batch.get_row(index)) {
            output.push_row_values(row);
            if let Some(exclusion) = row.get_exclusion_reason() {
                output.exclude_row(output.len(), exclusion.clone());
            }
            output.set_metadata(output.len(), row.get_metadata());
            output.end_row(row.get_id(), row.get_number());
        }
        output
    };
    let mut output = copy_rows(batch);
    output.lineage.split_number = batch.lineage.split_number;
    output.lineage.original_batch = batch.lineage.original_batch.as_deref().map(copy_rows).map(Box::new);
    output
}

/// Marks each row that is not yet excluded as failed with `reason`.
pub fn mark_rows_failed(batch: &mut Batch, reason: &str) {
    (0..batch.len()).for_each(|row| batch.exclude_row(row, ExclusionReason::Failed { reason: reason.to_owned() }));
}
