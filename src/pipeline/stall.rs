//! Detects that a single run or a replay is failing without progress, so that its command does not wait indefinitely.

use std::time::{Duration, Instant};

use crate::diagnostics::Error;

/// How long a run may have no progress before an active error cancels it.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Returns the first error from `find_error` after `get_progress_count` has been constant for `STALL_TIMEOUT`.
pub async fn wait_for_stall(get_progress_count: impl Fn() -> u64, find_error: impl Fn() -> Option<Error>) -> Error {
    let mut progress_count = get_progress_count();
    let mut last_progress_time = Instant::now();
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        if std::mem::replace(&mut progress_count, get_progress_count()) != progress_count {
            last_progress_time = Instant::now();
        } else if last_progress_time.elapsed() >= STALL_TIMEOUT
            && let Some(error) = find_error()
        {
            return error;
        }
    }
}
