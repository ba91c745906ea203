//! The `orion` target: entities appended to a FIWARE context broker through NGSIv2's `POST /v2/op/update`.

mod api_url;
mod context_broker;
mod keystone;
mod mapper;
mod numbering;

pub use context_broker::parse;
