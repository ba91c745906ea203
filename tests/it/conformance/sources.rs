//! The source fixtures of the conformance suite.

use serde_json::json;

use super::fixture::{Row, SourceFixture};
use crate::files::fixtures::{DirectoryFixture, DirectoryKind};
use crate::support::database::{Database, Engine};
use crate::support::unomi::Unomi;

/// A directory that receives one CSV file for each write.
pub struct DirectorySource {
    directory: DirectoryFixture,
    file_count: usize,
}

impl DirectorySource {
    pub fn new(kind: DirectoryKind) -> Self {
        Self { directory: DirectoryFixture::new(kind), file_count: 0 }
    }
}

impl SourceFixture for DirectorySource {
    fn build_settings(&self) -> String {
        format!("source = {:?}, settle = 0, interval = 100 ms", self.directory.build_uri("move=done"))
    }

    fn write_rows(&mut self, rows: &[Row]) {
        self.file_count += 1;
        let lines: String = rows.iter().map(|row| format!("{},{}\n", row.id, row.note)).collect();
        self.directory.write_file(&format!("{:03}.csv", self.file_count), format!("id,note\n{lines}"));
    }
}

/// A table whose slider is a revision number that every write increments.
pub struct TableSource {
    database: Database,
    table: String,
    revision: usize,
}

impl TableSource {
    pub fn new(engine: Engine) -> Self {
        let database = Database::new(engine);
        // The SQL Server mock has a single database for all tests, so the table name must be unique.
        let table = format!("rows_{}", database.name);
        let text_type = if engine == Engine::SqlServer { "nvarchar" } else { "varchar" };
        database.execute_sql(&format!("CREATE TABLE {table} (id int PRIMARY KEY, note {text_type}(40), revision int)"));
        Self { database, table, revision: 0 }
    }
}

impl SourceFixture for TableSource {
    fn build_settings(&self) -> String {
        format!(
            "{}query = \"SELECT * FROM {}\", interval = 100 ms
            sliderType = numericColumn, sliderColumn = revision, start = beginning",
            self.database.build_connection_block(),
            self.table
        )
    }

    fn write_rows(&mut self, rows: &[Row]) {
        let ids: Vec<String> = rows.iter().map(|row| row.id.to_string()).collect();
        self.database.execute_sql(&format!("DELETE FROM {} WHERE id IN ({})", self.table, ids.join(",")));
        let literal_prefix = if self.database.engine == Engine::SqlServer { "N" } else { "" };
        self.database.insert_rows(&self.table, 0..rows.len(), |index| {
            format!("{}, {literal_prefix}'{}', {}", rows[index].id, rows[index].note, self.revision + index + 1)
        });
        self.revision += rows.len();
    }
}

/// A Unomi segment with one profile for each row.
pub struct SegmentSource {
    unomi: Unomi,
    segment: String,
}

impl SegmentSource {
    pub fn new() -> Self {
        let unomi = Unomi::start_mock();
        unomi.register_property_type("id", "integer", false);
        unomi.register_property_type("note", "string", false);
        Self { segment: unomi.create_segment(), unomi }
    }
}

impl SourceFixture for SegmentSource {
    fn build_settings(&self) -> String {
        let connection = self.unomi.build_connection_settings();
        format!("unomi {{\n{connection}}}\nsegment = {}, mapping = [id, note], period = 200 ms", self.segment)
    }

    fn write_rows(&mut self, rows: &[Row]) {
        for row in rows {
            let profile_id = format!("p{}", row.id);
            self.unomi.save_profile(&profile_id, json!({ "email": "member@", "id": row.id, "note": row.note }));
        }
        self.unomi.refresh_index();
    }

    fn is_snapshot(&self) -> bool {
        true
    }
}
