//! The transformations between a listener's source and its target, and the source columns that they require.

use std::sync::Arc;

use super::field::Field;
use super::layout::ColumnAccess;
use super::mapper::Mapper;
use super::required_columns::RequiredColumns;
use super::step::Step;
use crate::diagnostics::Result;
use crate::row::{Schema, fold_name};

/// The steps of a listener in execution order, followed by its mapper.
#[derive(Clone)]
pub struct TransformChain {
    pub steps: Vec<Arc<Step>>,
    pub mapper: Arc<dyn Mapper>,
    /// True once the steps are selected for one file. Until then, a step with a `when` may or may not run.
    is_file_specific: bool,
}

impl TransformChain {
    /// `steps` are in execution order.
    pub fn new(steps: Vec<Step>, mapper: Box<dyn Mapper>) -> Self {
        Self { steps: steps.into_iter().map(Arc::new).collect(), ..Self::from_mapper(mapper) }
    }

    /// Creates a chain without steps.
    pub fn from_mapper(mapper: Box<dyn Mapper>) -> Self {
        Self { steps: Vec::new(), mapper: mapper.into(), is_file_specific: false }
    }

    /// Returns the chain for the file `name`, since a step's `when` can make the schema depend on the file.
    pub fn select_file_steps(self: &Arc<Self>, name: &str) -> Arc<Self> {
        let steps = self.steps.iter().filter(|step| step.is_applicable(name) != Ok(false)).cloned().collect();
        Arc::new(Self { steps, mapper: self.mapper.clone(), is_file_specific: true })
    }

    fn can_skip_step(&self, step: &Step) -> bool {
        step.is_conditional() && !self.is_file_specific
    }

    /// True if no step writes a column that `fields` name, so that the source row has their final values.
    pub fn preserves_fields(&self, fields: &[Field]) -> bool {
        let mut accesses = self.steps.iter().flat_map(|step| &step.column_accesses);
        accesses.all(|access| match access {
            ColumnAccess::Read { .. } => true,
            ColumnAccess::Write(column) | ColumnAccess::Rename { new_name: column, .. } => {
                fields.iter().all(|field| match field {
                    Field::Static(_) => true,
                    Field::Name(name) => fold_name(name) != fold_name(column),
                    Field::Index(_) => false,
                })
            }
        })
    }

    /// Returns the source columns that the steps and the mapper reference. They are used to detect a file's header.
    pub fn get_required_columns(&self) -> RequiredColumns {
        let mut required_columns = self.mapper.get_required_columns();
        for (step, access) in
            self.steps.iter().flat_map(|step| step.column_accesses.iter().map(move |access| (step, access))).rev()
        {
            let (input_name, output_name) = match access {
                ColumnAccess::Read { name, is_optional } => ((!is_optional).then_some(name), None),
                ColumnAccess::Write(name) => (None, Some(name)),
                ColumnAccess::Rename { old_name, new_name } => (Some(old_name), Some(new_name)),
            };
            let (ColumnAccess::Read { name, .. }
            | ColumnAccess::Write(name)
            | ColumnAccess::Rename { old_name: name, .. }) = access;
            required_columns.optional_names.push(name.clone());
            required_columns
                .names
                .retain(|name| output_name.is_none_or(|output_name| fold_name(output_name) != fold_name(name)));
            required_columns.names.extend(input_name.filter(|_| !self.can_skip_step(step)).cloned());
            // Added columns follow the source columns, so an index may refer to an added column.
            if matches!(access, ColumnAccess::Write(_)) {
                required_columns.indexes.iter_mut().for_each(|index| *index = index.saturating_sub(1));
            }
        }
        required_columns
    }

    /// Validates a source's `schema` before any row is sent, and returns the indexes of the columns that are used.
    pub fn validate_schema(&self, schema: &Schema) -> Result<Vec<usize>> {
        // A step never moves a column, so an index below the source's column count refers to a source column.
        let (mut output_schema, mut used_columns) = (None::<Arc<Schema>>, Vec::new());
        for step in &self.steps {
            match step.build_layout(output_schema.as_deref().unwrap_or(schema)) {
                Ok(layout) => {
                    used_columns.extend(layout.iter_input_reads());
                    output_schema = Some(layout.schema);
                }
                Err(_) if self.can_skip_step(step) => {}
                Err(error) => return Err(error),
            }
        }
        let mut columns = self.mapper.bind_schema(output_schema.as_deref().unwrap_or(schema))?.get_column_indexes();
        for column in used_columns {
            if !columns.contains(&column) {
                columns.push(column);
            }
        }
        columns.retain(|&column| column < schema.columns.len());
        Ok(columns)
    }
}
