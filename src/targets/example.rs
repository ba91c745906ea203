//! The `spool` target: writes each row to its own JSON file.
//!
//! Invariant: a row is acknowledged only when its file is durable.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;

use crate::config::Section;
use crate::contracts::{
    Context, EncodedRow, Encoder, Mapper, Request, RequestLimits, RequiredColumns, RetryCause, SendOutcome, Target,
    TargetConfig,
};
use crate::diagnostics::{Error, Report, Result};
use crate::mapping::{BodyTemplate, BoundBody};
use crate::row::{Row, Schema};
use crate::runtime::threads::run_blocking;

/// Errors are reported on the settings, and invalid values are replaced by defaults.
pub fn parse(target: &Section) -> Arc<dyn TargetConfig> {
    let directory = target.get("path").require_value("path = spool").parse_path().unwrap_or_default();
    let max_batch_rows = 1;
    Arc::new(Spool { directory, limits: RequestLimits::parse(target, max_batch_rows) })
}

#[derive(Clone)]
struct Spool {
    directory: PathBuf,
    limits: RequestLimits,
}

impl Spool {
    /// Every attempt with a row has the same idempotency key, so a resend replaces its file.
    fn write_file(&self, request: &Request) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
        file.write_all(&request.bodies[0])?;
        file.as_file().sync_all()?;
        file.persist(self.directory.join(format!("{:032x}.json", request.idempotency_key)))?;
        File::open(&self.directory)?.sync_all()
    }

    fn convert_error(&self, cause: io::Error) -> Error {
        Error::new(format!("{}: {cause}", self.directory.display()), "set `path` to a writable directory")
    }
}

#[async_trait]
impl TargetConfig for Spool {
    fn get_description(&self) -> String {
        format!("spool {}", self.directory.display())
    }

    fn get_request_limits(&self) -> &RequestLimits {
        &self.limits
    }

    fn create_mapper(&self, _listener: &Section) -> Box<dyn Mapper> {
        Box::new(JsonMapper)
    }

    async fn open_target(&self, _context: &Context) -> Result<Arc<dyn Target>> {
        Ok(Arc::new(self.clone()))
    }

    async fn check_target(&self, report: &mut Report) -> Result<()> {
        fs::read_dir(&self.directory).map_err(|cause| self.convert_error(cause))?;
        report.add_note("the directory exists; write permission is untested");
        Ok(())
    }
}

#[async_trait]
impl Target for Spool {
    async fn send_request(&self, request: Request) -> SendOutcome {
        let spool = self.clone();
        match run_blocking(move || spool.write_file(&request).map_err(|cause| spool.convert_error(cause))).await {
            Ok(()) => SendOutcome::Delivered,
            // The last `sync_all` can fail after the rename, so the file may exist.
            Err(error) => SendOutcome::Retry { cause: RetryCause::Unknown, error, retry_after: None },
        }
    }
}

struct JsonMapper;

impl Mapper for JsonMapper {
    fn get_required_columns(&self) -> RequiredColumns {
        RequiredColumns { sends_all_columns: true, ..RequiredColumns::default() }
    }

    fn bind_schema(&self, schema: &Schema) -> Result<Box<dyn Encoder>> {
        let should_omit_nulls = false;
        Ok(Box::new(JsonEncoder(BodyTemplate::from_all_columns(schema, should_omit_nulls)?)))
    }
}

struct JsonEncoder(BoundBody);

impl Encoder for JsonEncoder {
    fn get_column_indexes(&self) -> Vec<usize> {
        self.0.get_column_indexes().collect()
    }

    fn encode_row(&self, row: Row, output: &mut Vec<u8>) -> Result<EncodedRow, String> {
        self.0.write_body(row, output)?;
        Ok(EncodedRow::default())
    }
}
