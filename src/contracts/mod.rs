//! The traits that sources, steps and targets implement, and the values that they exchange with the engine.
//!
//! Invariant: no contract names a particular source, step, target or store.

mod context;
pub mod field;
pub mod foreign_syntax;
mod guarded_target;
pub mod layout;
mod mapper;
mod output_committer;
mod rate_limit;
mod request_limits;
mod required_columns;
mod resource;
mod run_observer;
mod send_outcome;
mod source;
mod source_sender;
mod step;
mod target;
mod transform_chain;

pub use context::Context;
pub use field::{BoundField, Field, FieldType};
pub use guarded_target::guard_target;
pub use layout::{ColumnAccess, ColumnSource, ColumnView, Layout};
pub use mapper::{EncodedRow, Encoder, EncoderCache, Mapper, compute_ordering_key};
pub use output_committer::{OutputCommitter, PublishMode, RUN_END_KEY};
pub use request_limits::{Concurrency, RequestLimits, get_max_uncommitted_rows};
pub use required_columns::RequiredColumns;
pub use resource::{KeyFields, Resource, WriteScope};
pub use run_observer::{OpenRun, RunObserver};
pub use send_outcome::{ItemOutcome, RETRY_FIX, RetryCause, SendOutcome};
pub use source::{DEFAULT_POLL_INTERVAL, InputPreserver, PositionChange, Source, SourceConfig, SourceType};
pub use source_sender::{Checkpoint, Item, RunEnd, SourceSender, create_shutdown_error};
pub use step::{FileCondition, Stage, Step, StepAction, StepBinder, is_fully_excluded};
pub use target::{Request, RowValidator, Target, TargetConfig};
pub use transform_chain::TransformChain;
