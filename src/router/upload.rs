//! Receives uploaded files, which the file source then reads like any other file.
//!
//! Invariant: a file is moved from the staging directory to its configuration's directory only when it is complete and
//! durable.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::multipart::{Field, MultipartError};
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request};
use axum::http::StatusCode;
use chrono::Utc;
use futures_util::StreamExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tempfile::NamedTempFile;

use super::api_errors::convert_to_bad_request;
use super::request_body::discard_body;
use super::settings::RouterSettings;
use crate::admin::ApiError;
use crate::diagnostics::{Error, Result, text};
use crate::runtime::run_blocking;
use crate::state::ensure_free_space;

/// The subdirectory for uploads that cannot be read.
pub const ERROR_DIRECTORY: &str = ".error";
/// Cannot collide with a configuration's directory, whose name never contains a dot.
const STAGING_DIRECTORY: &str = ".drafts";
const ESCAPED_CHARACTERS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
/// Exceeds the duration of any request, so an older staged file is the result of a crash.
const MAX_STAGED_FILE_AGE: Duration = Duration::from_secs(3600);
/// The allowance for the other parts of a request, and for their headers.
const MAX_ENVELOPE_BYTES: u64 = 16 << 10;
const MAX_BUFFERED_BYTES: usize = 1 << 20;
const MULTIPART_FIX: &str = "send multipart/form-data with one part `importConfigId` and one part `file`";

/// A complete, synced upload in the staging directory. Dropping it deletes the file.
pub struct StagedUpload(NamedTempFile);

/// Returns the subdirectory of `uploadPath` for the import `id`.
pub fn get_upload_directory(settings: &RouterSettings, id: &str) -> PathBuf {
    settings.upload_path.join(utf8_percent_encode(id, ESCAPED_CHARACTERS).to_string())
}

fn build_size_limit_error(settings: &RouterSettings) -> ApiError {
    let message = format!("the upload is larger than {}", text::format_count(settings.max_upload_bytes, "byte"));
    ApiError::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        message,
        "split the file, or ask the operator to raise `router.maxUpload`",
    )
}

/// Returns an HTTP 400 error whose fix describes the required parts.
pub fn build_malformed_error(cause: impl std::fmt::Display) -> ApiError {
    convert_to_bad_request(Error::new(format!("the upload cannot be read: {cause}"), MULTIPART_FIX))
}

/// Returns the configuration id and the file, whose parts may be in either order. The client's file name is ignored.
pub async fn receive_upload(
    mut request: Request,
    settings: &RouterSettings,
) -> Result<(String, StagedUpload), ApiError> {
    let max_body_bytes = settings.max_upload_bytes.saturating_add(MAX_ENVELOPE_BYTES);
    if request.body().size_hint().lower() > max_body_bytes {
        discard_body(request).await;
        return Err(build_size_limit_error(settings));
    }
    DefaultBodyLimit::max(usize::try_from(max_body_bytes).unwrap_or(usize::MAX)).apply(&mut request);
    let reader = MultipartReader { settings, buffered_bytes: Arc::default() };
    let parts = Multipart::from_request(request.map(|body| reader.limit_buffering(body)), &()).await;
    let mut parts = parts.map_err(|error| build_malformed_error(error.body_text()))?;
    let (mut id, mut staged_upload) = (None, None);
    while let Some(mut part) = parts.next_field().await.map_err(|error| reader.convert_error(&error))? {
        match part.name() {
            Some("importConfigId") if id.is_none() => {
                let mut text = Vec::new();
                while let Some(chunk) = reader.read_chunk(&mut part).await? {
                    text.extend(chunk.iter().take((MAX_ENVELOPE_BYTES as usize).saturating_sub(text.len())));
                }
                id = Some(String::from_utf8_lossy(&text).trim().to_owned());
            }
            Some("file") if staged_upload.is_none() => {
                staged_upload = Some(StagedUpload::from_part(part, &reader).await?)
            }
            Some(name @ ("importConfigId" | "file")) => {
                return Err(build_malformed_error(format_args!("it has two parts `{name}`")));
            }
            _ => while reader.read_chunk(&mut part).await?.is_some() {},
        }
    }
    id.zip(staged_upload).ok_or_else(|| build_malformed_error("a part is missing"))
}

/// Limits the memory of the multipart parser, which buffers all input while it searches for a boundary or for the end
/// of a part's headers.
struct MultipartReader<'a> {
    settings: &'a RouterSettings,
    /// The number of bytes that the parser has consumed since it last returned a chunk.
    buffered_bytes: Arc<AtomicUsize>,
}

impl MultipartReader<'_> {
    fn limit_buffering(&self, body: Body) -> Body {
        let buffered_bytes = self.buffered_bytes.clone();
        Body::from_stream(body.into_data_stream().map(move |chunk| {
            let chunk = chunk.map_err(io::Error::other)?;
            let is_within_limit = buffered_bytes.fetch_add(chunk.len(), Ordering::Relaxed) < MAX_BUFFERED_BYTES;
            is_within_limit.then_some(chunk).ok_or(io::Error::from(io::ErrorKind::InvalidData))
        }))
    }

    async fn read_chunk(&self, part: &mut Field<'_>) -> Result<Option<Bytes>, ApiError> {
        let chunk = part.chunk().await.map_err(|error| self.convert_error(&error))?;
        self.buffered_bytes.store(0, Ordering::Relaxed);
        Ok(chunk)
    }

    fn convert_error(&self, error: &MultipartError) -> ApiError {
        match error.status() {
            StatusCode::PAYLOAD_TOO_LARGE => build_size_limit_error(self.settings),
            _ if self.buffered_bytes.load(Ordering::Relaxed) >= MAX_BUFFERED_BYTES => {
                build_malformed_error("the declared boundary is missing")
            }
            _ => build_malformed_error(error.body_text()),
        }
    }
}

impl StagedUpload {
    async fn from_part(mut part: Field<'_>, reader: &MultipartReader<'_>) -> Result<Self, ApiError> {
        let settings = reader.settings;
        let staging_directory = settings.upload_path.join(STAGING_DIRECTORY);
        let mut file = run_in_directory(staging_directory.clone(), |staging_directory| {
            create_private_directory(staging_directory)?;
            let is_expired = |entry: &fs::DirEntry| {
                entry
                    .metadata()
                    .and_then(|metadata| metadata.modified())
                    .is_ok_and(|modified_at| modified_at.elapsed().is_ok_and(|age| age > MAX_STAGED_FILE_AGE))
            };
            fs::read_dir(staging_directory)?
                .flatten()
                .filter(is_expired)
                .for_each(|entry| _ = fs::remove_file(entry.path()));
            NamedTempFile::new_in(staging_directory)
        })
        .await?;
        let mut size = 0;
        while let Some(chunk) = reader.read_chunk(&mut part).await? {
            size += chunk.len() as u64;
            if size > settings.max_upload_bytes {
                return Err(build_size_limit_error(settings));
            }
            let (directory, byte_count) = (staging_directory.clone(), chunk.len() as u64);
            run_blocking(move || ensure_free_space(&directory, byte_count)).await?;
            file = run_in_directory(staging_directory.clone(), move |_| file.write_all(&chunk).map(|()| file)).await?;
        }
        Ok(Self(run_in_directory(staging_directory, move |_| file.as_file().sync_all().map(|()| file)).await?))
    }

    /// Moves the file durably into `directory`, and returns its generated name.
    pub async fn persist_file(self, directory: PathBuf) -> Result<String> {
        run_in_directory(directory, move |directory| {
            let name = format!("{}-{:04x}.csv", Utc::now().format("%Y%m%d-%H%M%S%.6f"), fastrand::u16(..));
            create_private_directory(directory)?;
            crate::runtime::check_failpoint!("router.before_upload_rename");
            // The file is closed before the rename, or the file source would detect an open writer.
            self.0.into_temp_path().persist_noclobber(directory.join(&name))?;
            crate::runtime::check_failpoint!("router.after_upload_rename");
            // Syncs the ancestors too, since `directory` and `uploadPath` may have just been created.
            directory.ancestors().take(2).try_for_each(|directory| File::open(directory)?.sync_all())?;
            _ = directory.ancestors().nth(2).map(|ancestor| File::open(ancestor)?.sync_all());
            Ok(name)
        })
        .await
    }
}

/// Renames a deleted configuration's non-empty upload directory, so that a new configuration with the same `id` does
/// not read it.
pub async fn archive_remaining_uploads(settings: &RouterSettings, id: &str) -> Result<()> {
    run_in_directory(get_upload_directory(settings, id), |directory| {
        if fs::remove_dir(directory).is_err() && directory.exists() {
            let archive_path = directory.with_extension(Utc::now().format("%y%m%d%H%M%S").to_string());
            fs::rename(directory, &archive_path)?;
            crate::runtime::check_failpoint!("router.after_upload_archiving");
            tracing::warn!("uploads that were not imported in full are kept in {}", archive_path.display());
        }
        Ok(())
    })
    .await
}

fn create_private_directory(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

async fn run_in_directory<T: Send + 'static>(
    directory: PathBuf,
    operation: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let fix = "ask the operator to check `router.uploadPath`, its owner and its free space";
    run_blocking(move || {
        operation(&directory)
            .map_err(|error| Error::new(format!("cannot write in {}: {error}", directory.display()), fix))
    })
    .await
}
