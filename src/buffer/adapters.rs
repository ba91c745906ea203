//! Adapters that replace the target of a reader pipeline, and the source and target of a sender pipeline.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::OnceCell;

use super::packet::Packet;
use super::stream::{ReaderIdentity, Role, Stream};
use crate::config::Section;
use crate::contracts::{
    Checkpoint, Concurrency, Context, Mapper, OutputCommitter, PositionChange, Request, RequestLimits, RowValidator,
    SendOutcome, Source, SourceConfig, SourceSender, Target, TargetConfig, TransformChain,
};
use crate::diagnostics::{Error, Report, Result};
use crate::state::{ListenerRegistration, WriteBatch, load_or_create_secret};

/// Key in the reader's state that stores the stream name of its messages, as JSON.
pub const STREAM_NAME_KEY: &str = "target/bufferName";

/// The reader's target: maps rows for the real `target`, but writes them to `stream`.
pub struct ReaderTarget {
    stream: Arc<Stream>,
    target: Arc<dyn TargetConfig>,
    limits: RequestLimits,
}

impl ReaderTarget {
    /// Uses fixed request limits, because those of `target` apply only to the senders.
    pub fn new(stream: Arc<Stream>, target: Arc<dyn TargetConfig>) -> Self {
        Self {
            stream,
            target,
            limits: RequestLimits {
                concurrency: Concurrency::Fixed(4),
                max_batch_rows: 2000,
                ..RequestLimits::default()
            },
        }
    }
}

#[async_trait]
impl TargetConfig for ReaderTarget {
    fn get_description(&self) -> String {
        self.stream.get_description()
    }

    fn get_request_limits(&self) -> &RequestLimits {
        &self.limits
    }

    fn create_mapper(&self, listener: &Section) -> Box<dyn Mapper> {
        self.target.create_mapper(listener)
    }

    fn has_atomic_runs(&self) -> bool {
        self.target.has_atomic_runs()
    }

    async fn open_target(&self, context: &Context) -> Result<Arc<dyn Target>> {
        match context.state.get_json::<String>(STREAM_NAME_KEY).await? {
            Some(stored_name) if stored_name == self.stream.name => {}
            Some(stored_name) => {
                return Err(Error::new(
                    format!(
                        "this listener's Kafka messages have the name \"{stored_name}\", so no sender would read them"
                    ),
                    format!("add `bufferName = {stored_name:?}` to the listener"),
                ));
            }
            None => {
                let mut writes = WriteBatch::default();
                writes.put_json(STREAM_NAME_KEY, &self.stream.name);
                context.state.commit_writes(writes).await?;
            }
        }
        let seed = ListenerRegistration::load_registration(&context.state)
            .await?
            .map_or(0, |registration| registration.idempotency_seed);
        let secret = match self.target.get_secret_key() {
            Some(key) => load_or_create_secret(&context.state, key).await?,
            None => Vec::new(),
        };
        Ok(self.stream.settings.broker.create_producer(&self.stream, ReaderIdentity { seed, secret }, &context.state))
    }

    async fn check_target(&self, report: &mut Report) -> Result<()> {
        if let Err(error) = self.stream.settings.broker.check_stream(&self.stream, report).await {
            report.add_failure(error);
        }
        if self.stream.settings.role == Role::Read { Ok(()) } else { self.target.check_target(report).await }
    }

    fn format_preview(&self, _: &[u8], packet_bytes: &[u8]) -> Vec<u8> {
        let Packet { route, body, .. } = Packet::from_bytes(packet_bytes);
        self.target.format_preview(route, body)
    }
}

/// The sender's target: wraps the real target, and unpacks each packet for it.
pub struct SenderTarget(pub Arc<dyn TargetConfig>);

#[async_trait]
impl TargetConfig for SenderTarget {
    fn get_description(&self) -> String {
        self.0.get_description()
    }

    fn get_request_limits(&self) -> &RequestLimits {
        self.0.get_request_limits()
    }

    fn create_mapper(&self, listener: &Section) -> Box<dyn Mapper> {
        Box::new(super::packet::UnpackingMapper::new(self.0.create_mapper(listener).as_ref(), self.0.clone()))
    }

    fn get_secret_key(&self) -> Option<&'static str> {
        self.0.get_secret_key()
    }

    fn build_row_validator(&self) -> RowValidator {
        self.0.build_row_validator()
    }

    /// The secret arrives in the message headers, so a target that has one is opened at the first request.
    async fn open_target(&self, context: &Context) -> Result<Arc<dyn Target>> {
        let opened_target =
            if self.get_secret_key().is_some() { None } else { Some(self.0.open_target(context).await?) };
        Ok(Arc::new(LazyTarget {
            config: self.0.clone(),
            context: context.clone(),
            target: OnceCell::new_with(opened_target),
        }))
    }

    async fn check_target(&self, report: &mut Report) -> Result<()> {
        self.0.check_target(report).await
    }
}

struct LazyTarget {
    config: Arc<dyn TargetConfig>,
    context: Context,
    target: OnceCell<Arc<dyn Target>>,
}

#[async_trait]
impl Target for LazyTarget {
    async fn send_request(&self, request: Request) -> SendOutcome {
        match self.target.get_or_try_init(|| self.config.open_target(&self.context)).await {
            Ok(target) => target.send_request(super::packet::replace_idempotency_key(request)).await,
            Err(error) => SendOutcome::Hold(error),
        }
    }

    fn get_output_committer(&self) -> Option<Arc<dyn OutputCommitter>> {
        self.target.get()?.get_output_committer()
    }
}

/// The source of a sender. Only a single-sender pipeline opens it; other senders read through their consumer group.
pub struct SenderSource {
    pub namespace: String,
    /// `None` when the listener no longer has a buffer.
    pub stream: Option<Arc<Stream>>,
}

fn create_sender_only_error() -> Error {
    Error::new("a buffer can be read only by its sender", "specify the listener's own name, or use Kafka's tools")
}

#[async_trait]
impl SourceConfig for SenderSource {
    fn get_description(&self) -> String {
        self.stream.as_ref().map_or("Kafka".to_owned(), |stream| stream.get_description())
    }

    /// Unique for each sender, because every agent may run a sender on the same topic.
    fn get_identity(&self) -> String {
        self.namespace.clone()
    }

    async fn open_source(&self, context: Context) -> Result<Box<dyn Source>> {
        let stream = self.stream.as_ref().ok_or_else(create_sender_only_error)?;
        stream.settings.broker.open_source(stream, context).await
    }

    async fn check_source(&self, _: &Arc<TransformChain>, _: &mut Report) -> Result<()> {
        Err(create_sender_only_error())
    }

    async fn preview_rows(&self, _: &Arc<TransformChain>, _: &SourceSender) -> Result<()> {
        Err(create_sender_only_error())
    }

    async fn prepare_position_change(&self, _: Context, _: PositionChange) -> Result<(Checkpoint, String)> {
        Err(create_sender_only_error())
    }
}
