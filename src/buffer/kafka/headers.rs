//! The headers of rowcast's Kafka messages.
//!
//! Invariant: header names and values are a stored format, since a topic can hold messages of an earlier version.

use std::ffi::CStr;
use std::ptr;

use rdkafka::bindings::{rd_kafka_header_get, rd_kafka_message_headers};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr;
use serde::{Deserialize, Serialize};

use crate::contracts::RunEnd;

const NO_ERROR: RDKafkaRespErr = RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;

/// Returns the value of the first header called `name`, or `None` if it is missing or null.
#[allow(unsafe_code)]
pub fn get_header<'a>(message: &'a BorrowedMessage, name: &CStr) -> Option<&'a [u8]> {
    let (mut headers, mut value, mut length) = (ptr::null_mut(), ptr::null(), 0);
    // SAFETY: the message is alive for `'a`. It owns the header list, and with it `length` bytes at a non-null `value`.
    unsafe {
        let is_found = rd_kafka_message_headers(message.ptr(), &mut headers) == NO_ERROR
            && rd_kafka_header_get(headers, 0, name.as_ptr(), &mut value, &mut length) == NO_ERROR
            && !value.is_null();
        is_found.then(|| std::slice::from_raw_parts(value.cast(), length))
    }
}

pub const STREAM_HEADER: &CStr = c"rowcast";
pub const ID_HEADER: &CStr = c"rowcast-id";
pub const LOCATION_HEADER: &CStr = c"rowcast-place";
pub const ROUTE_HEADER: &CStr = c"rowcast-route";
pub const SECRET_HEADER: &CStr = c"rowcast-secret";
pub const VERSION_HEADER: &CStr = c"rowcast-version";
pub const RUN_END_HEADER: &CStr = c"rowcast-ends";
/// The partition for rows that need a total order, such as those of a target with an `OutputCommitter`.
pub const SINGLE_PARTITION: i32 = 0;

/// The value of a message's `rowcast-ends` header, as JSON.
#[derive(Serialize, Deserialize)]
pub struct RunMarker {
    /// Identical when a marker is written again, so that the duplicate does not count as an empty run.
    #[serde(rename = "run")]
    pub run_id: String,
    pub end: RunEnd,
}
