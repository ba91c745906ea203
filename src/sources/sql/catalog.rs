//! A table's columns and indexes, as read from the database's catalog.

/// How the database generates a column's values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueGenerator {
    /// From a sequence or a counter, when the row is written.
    Sequence,
    /// With values that increase in commit order.
    CommitOrder,
    /// With a new value on each update.
    OnUpdate,
}

/// The catalog's definition of one column.
#[derive(Clone, Debug)]
pub struct TableColumn {
    pub name: String,
    /// In the database's own notation.
    pub type_name: String,
    pub is_nullable: bool,
    /// `None` if the application supplies the values.
    pub generator: Option<ValueGenerator>,
    /// The sequence that generates the values, if each session caches a range of it.
    pub cached_sequence: Option<String>,
}

/// An index that covers all rows of its table.
#[derive(Clone, Debug)]
pub struct Index {
    is_primary: bool,
    pub is_unique: bool,
    /// The key columns, in order. An expression has an empty name.
    pub columns: Vec<String>,
}

/// A table's definition. It has no columns if the catalog does not list the table.
#[derive(Clone, Debug, Default)]
pub struct Table {
    pub columns: Vec<TableColumn>,
    /// The primary key comes first.
    pub indexes: Vec<Index>,
}

impl Table {
    /// Parses the results of `Dialect::build_columns_query` and `Dialect::build_indexes_query`.
    pub fn from_catalog_rows(column_rows: Vec<Vec<String>>, mut index_rows: Vec<Vec<String>>) -> Self {
        let parse_column = |row: Vec<String>| {
            let [name, type_name, nullable_flag, generator, sequence] = row.try_into().ok()?;
            let generator = match generator.as_str() {
                "sequence" => Some(ValueGenerator::Sequence),
                "commit" => Some(ValueGenerator::CommitOrder),
                "update" => Some(ValueGenerator::OnUpdate),
                _ => None,
            };
            let cached_sequence = Some(sequence).filter(|name| !name.is_empty());
            Some(TableColumn { name, type_name, is_nullable: nullable_flag == "1", generator, cached_sequence })
        };
        let parse_index = |rows: &[Vec<String>]| Index {
            is_primary: rows[0][1] == "1",
            is_unique: rows[0][2] == "1",
            columns: rows.iter().map(|row| row[3].clone()).collect(),
        };
        index_rows.retain(|row| row.len() == 4);
        let mut indexes: Vec<Index> = index_rows.chunk_by(|a, b| a[0] == b[0]).map(parse_index).collect();
        indexes.sort_by_key(|index| !index.is_primary);
        Self { columns: column_rows.into_iter().filter_map(parse_column).collect(), indexes }
    }

    /// Returns the column with exactly this `name`, including letter case.
    pub fn find_column(&self, name: &str) -> Option<&TableColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// Returns the unique indexes without nullable columns, the primary key first.
    pub fn list_unique_keys(&self) -> impl Iterator<Item = &Index> {
        let is_not_null = |name: &String| self.find_column(name).is_some_and(|column| !column.is_nullable);
        self.indexes.iter().filter(move |index| index.is_unique && index.columns.iter().all(is_not_null))
    }

    /// Returns the primary key's columns other than `column`, or none if ordering by them after `column` would prevent
    /// the use of its index.
    pub fn list_tie_breakers(&self, column: &str) -> Vec<&String> {
        let key = self.indexes.first().filter(|index| index.is_primary).map_or(&[][..], |index| &index.columns);
        let other_columns: Vec<&String> = key.iter().filter(|name| *name != column).collect();
        let supports_order = |index: &Index| {
            index.columns[0] == column && index.columns[1..].iter().zip(&other_columns).all(|(a, b)| a == *b)
        };
        if self.indexes.iter().any(supports_order) || !self.is_indexed(column) { other_columns } else { Vec::new() }
    }

    /// True if `column` is the first key column of some index.
    pub fn is_indexed(&self, column: &str) -> bool {
        self.indexes.iter().any(|index| index.columns[0] == column)
    }
}
