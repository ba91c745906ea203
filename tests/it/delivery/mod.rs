//! Delivery, from reading a row to committing its acknowledgement.

mod dead_letters;
mod replay;
mod request_limits;
mod responses;
mod restarts;
mod state;
mod transport;
pub mod versions;
