//! Builds the reader and sender pipelines of a buffered listener.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::adapters::{ReaderTarget, SenderSource, SenderTarget};
use super::removal;
use super::role::PipelineRole;
use super::settings::BufferMode;
use super::stream::{Role, Stream};
use crate::config::Section;
use crate::contracts::{Context, TargetConfig, TransformChain};
use crate::diagnostics::Result;
use crate::pipeline::{BufferRole, ListenerConfig, ListenerOutline, Schedule, SenderSettings};
use crate::state::{ListenerState, Store, build_sender_namespace};

#[async_trait]
impl BufferRole for PipelineRole {
    fn is_sender(&self) -> bool {
        matches!(self, Self::Sender(_))
    }

    fn is_send_only(&self) -> bool {
        matches!(self, Self::Reader { stream, .. } if stream.settings.role == Role::Send)
    }

    fn has_output_committer(&self) -> bool {
        matches!(self, Self::Reader { stream, .. } | Self::Sender(stream) if stream.has_output_committer)
    }

    fn get_sender_namespace(&self, listener: &str, agent_name: Option<&str>) -> Option<String> {
        let Self::Reader { stream, .. } = self else { return None };
        let agent_name = agent_name.filter(|_| !stream.has_output_committer);
        (stream.settings.role != Role::Read).then(|| build_sender_namespace(listener, agent_name))
    }

    fn build_sender(&self, listener: &ListenerConfig, namespace: &str) -> ListenerConfig {
        let (stream, target): (_, Arc<dyn TargetConfig>) = match self {
            Self::Reader { stream, target } => (Some(stream), Arc::new(SenderTarget(target.clone())) as _),
            Self::Sender(stream) => (Some(stream), listener.target.clone()),
            Self::Unbuffered | Self::BufferAbandoned => (None, Arc::new(SenderTarget(listener.target.clone())) as _),
        };
        let mapper = super::packet::UnpackingMapper::new(listener.chain.mapper.as_ref(), target.clone());
        ListenerConfig {
            outline: ListenerOutline { name: namespace.to_owned(), ..ListenerOutline::default() },
            schedule: Schedule::Interval(Duration::from_secs(1)),
            source: Arc::new(SenderSource { namespace: namespace.to_owned(), stream: stream.cloned() }),
            chain: Arc::new(TransformChain::from_mapper(Box::new(mapper))),
            target,
            buffer_role: Arc::new(stream.cloned().map_or(Self::Unbuffered, Self::Sender)),
            ..listener.clone()
        }
    }

    async fn verify_no_undelivered_rows(&self, state: &ListenerState) -> Result<()> {
        removal::verify_no_undelivered_rows(self, state).await
    }

    async fn record_buffer(&self, state: &ListenerState) -> Result<()> {
        removal::record_buffer(self, state).await
    }

    fn create_consumer<'a>(
        &'a self,
        sender: &'a SenderSettings,
        context: &'a Context,
        shutdown: &'a CancellationToken,
    ) -> Option<BoxFuture<'a, Result<()>>> {
        match self {
            Self::Sender(stream) if !stream.has_output_committer => {
                Some(stream.settings.broker.run_sender(stream, sender, context, shutdown))
            }
            _ => None,
        }
    }
}

/// A listener's buffer mode, and its `bufferName` if that overrides the listener name in messages.
pub struct ListenerBufferConfig(BufferMode, Option<String>);

impl ListenerBufferConfig {
    /// The listener's own `buffer` setting overrides `default_mode`.
    pub fn parse(listener: &Section, default_mode: &BufferMode) -> Self {
        let listener_setting = listener.get("buffer");
        let mode = if listener_setting.is_set() { BufferMode::parse(&listener_setting) } else { default_mode.clone() };
        Self(mode, listener.get("bufferName").get_text())
    }

    /// Converts `listener` to the buffer's reader pipeline, if a buffer is configured.
    pub fn apply_to_listener(self, listener: ListenerConfig) -> ListenerConfig {
        let Self(mode, name) = self;
        let settings = match mode {
            BufferMode::Off => return listener,
            BufferMode::Abandon => {
                return ListenerConfig {
                    buffer_role: Arc::new(PipelineRole::BufferAbandoned),
                    fingerprint: !listener.fingerprint,
                    ..listener
                };
            }
            BufferMode::Kafka(settings) => settings,
        };
        let stream = Arc::new(Stream::new(
            &settings,
            name.unwrap_or_else(|| listener.get_name().to_owned()),
            listener.target.has_output_committer(),
        ));
        let mut chain = TransformChain::clone(&listener.chain);
        chain.mapper = Arc::new(super::packet::PackingMapper {
            mapper: chain.mapper,
            max_message_bytes: settings.max_message_bytes,
        });
        ListenerConfig {
            chain: Arc::new(chain),
            fingerprint: listener.fingerprint ^ settings.fingerprint,
            target: Arc::new(ReaderTarget::new(stream.clone(), listener.target.clone())),
            buffer_role: Arc::new(PipelineRole::Reader { stream, target: listener.target }),
            ..listener
        }
    }
}

/// Returns the reader, sender and unbuffered pipelines that this agent runs, according to each buffer's `role`.
pub fn build_pipelines(listeners: &[Arc<ListenerConfig>], store: &Store) -> Vec<Arc<ListenerConfig>> {
    let agent_name = store.cluster.as_ref().map(|cluster| cluster.get_agent_name());
    let mut pipelines = Vec::new();
    for listener in listeners {
        if !listener.buffer_role.is_send_only() {
            pipelines.push(listener.clone());
        }
        let namespace = listener.buffer_role.get_sender_namespace(listener.get_name(), agent_name);
        pipelines.extend(namespace.map(|namespace| build_namespace_pipeline(listener, &namespace)));
    }
    pipelines
}

/// Returns the pipeline for a `namespace` that belongs to `listener`. A sender's dead letters can be replayed even if
/// the listener no longer has a buffer.
pub fn build_namespace_pipeline(listener: &Arc<ListenerConfig>, namespace: &str) -> Arc<ListenerConfig> {
    if namespace == listener.get_name() {
        return listener.clone();
    }
    Arc::new(listener.buffer_role.build_sender(listener, namespace))
}
