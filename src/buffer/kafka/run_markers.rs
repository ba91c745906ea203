//! Writes run end markers to the topic, for a target that publishes each run atomically. The reader acts as an
//! `OutputCommitter` that publishes by writing one more message after the run's rows.

use std::sync::Arc;

use async_trait::async_trait;

use super::headers::RunMarker;
use super::producer::Producer;
use crate::contracts::{OutputCommitter, PublishMode, RUN_END_KEY, Request, SendOutcome, Target};
use crate::diagnostics::Result;
use crate::state::{ListenerState, WriteBatch};

/// Key in the reader's state. It exists from before a marker's first write until the marker is acknowledged.
const RUN_ID_KEY: &str = "target/bufferRun";

/// Wraps `producer`, and writes a `RunMarker` at the end of each run.
#[derive(Clone)]
pub struct RunMarkerTarget {
    pub producer: Arc<Producer>,
    pub state: ListenerState,
}

#[async_trait]
impl Target for RunMarkerTarget {
    async fn send_request(&self, request: Request) -> SendOutcome {
        self.producer.send_request(request).await
    }

    fn get_output_committer(&self) -> Option<Arc<dyn OutputCommitter>> {
        Some(Arc::new(self.clone()))
    }
}

#[async_trait]
impl OutputCommitter for RunMarkerTarget {
    fn get_publish_mode(&self) -> PublishMode {
        PublishMode::Run
    }

    /// After a crash, the topic may contain rows that no commit records.
    fn has_unpublished_rows(&self) -> bool {
        true
    }

    fn get_progress_writes(&self) -> WriteBatch {
        WriteBatch::default()
    }

    async fn publish_output(&self, _: PublishMode) -> Result<()> {
        let Some(end) = self.state.get_json(RUN_END_KEY).await? else { return Ok(()) };
        let run_id = self.state.get_json(RUN_ID_KEY).await?.unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)));
        let (mut prepare_writes, mut cleanup_writes) = (WriteBatch::default(), WriteBatch::default());
        prepare_writes.put_json(RUN_ID_KEY, &run_id);
        self.state.commit_writes(prepare_writes).await?;
        self.state.get_lease().guard_future(self.producer.write_run_marker(&RunMarker { run_id, end })).await?;
        [RUN_ID_KEY, RUN_END_KEY].into_iter().for_each(|key| cleanup_writes.delete_key(key));
        self.state.commit_writes(cleanup_writes).await
    }
}
