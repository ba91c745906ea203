//! `stateDir` on a full disk, and after files in it were deleted, truncated or replaced.

mod disk_space;
mod integrity;

use std::fmt::Write;
use std::ops::Range;

use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::rows::parse_event_ids;

/// Each row has its own session and a payload of about 1 KB.
fn write_large_rows(environment: &TestEnvironment, row_ids: Range<usize>) {
    let mut text = "id,user,payload\n".to_owned();
    row_ids.clone().for_each(|id| writeln!(text, "{id},u{id},{}", "x".repeat(1000)).unwrap());
    environment.write_file(&format!("in/{:06}.csv", row_ids.start), text);
}

fn start_api_rejecting_even_ids() -> MockApi {
    let rejection = MockResponse::from_status(422).with_body("no ".repeat(600));
    MockApi::with_handler(move |request| {
        if parse_event_ids(request)[0].is_multiple_of(2) { rejection.clone() } else { MockResponse::new_ok() }
    })
}
