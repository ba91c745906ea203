//! The errors for a workbook that cannot be decoded.

use std::fmt::Display;

use crate::codecs::window;
use crate::diagnostics::{Error, text};

/// `cause` is truncated, since it can quote the file.
pub fn create_corruption_error(cause: impl Display) -> Error {
    let cause = cause.to_string();
    Error::new(
        format!("the workbook is corrupt or truncated: {}", text::truncate_text(&cause, 200)),
        "supply a complete copy, or open the workbook and save it again",
    )
}

/// Returns the error for a password-protected workbook.
pub fn create_encryption_error() -> Error {
    Error::new("the workbook is encrypted with a password", "save a copy without the password")
}

/// An OS error is transient. Any other error indicates a corrupt workbook.
pub fn convert_error(error: impl std::error::Error + 'static) -> Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    match causes.filter_map(|cause| cause.downcast_ref::<std::io::Error>()?.raw_os_error()).next() {
        // A corrupt offset makes a seek fail with EINVAL.
        Some(code) if code != libc::EINVAL => window::convert_read_error(std::io::Error::from_raw_os_error(code)),
        _ => create_corruption_error(error),
    }
}
