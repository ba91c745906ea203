//! The single thread on which all SQL listeners fetch and decode rows, in parallel with delivery.

use std::sync::LazyLock;

use futures_util::future::join;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use crate::contracts::SourceSender;
use crate::diagnostics::Result;
use crate::runtime::threads;

/// Fits one page of batches and their checkpoints, so that the next page is fetched while this one is sent.
const CHANNEL_CAPACITY: usize = 16;

static RUNTIME: LazyLock<Handle> = LazyLock::new(|| threads::spawn_runtime_thread("sql"));

/// Runs `future` on the worker thread, and propagates its panic. Dropping the returned future aborts the task.
pub async fn run_task<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
    let mut tasks = JoinSet::new();
    tasks.spawn_on(future, &RUNTIME);
    let result = tasks.join_next().await.expect("the set has one task");
    result.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// Runs `produce_rows` on the worker thread. Every item that it sends is forwarded to `output`, even if it fails.
pub async fn run_producer<F>(output: &SourceSender, produce_rows: impl FnOnce(SourceSender) -> F) -> Result<()>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (buffered_output, mut items) = SourceSender::with_capacity(CHANNEL_CAPACITY);
    let output = output.clone();
    let forward_items = async move {
        while let Some(item) = items.recv().await {
            output.send_item(item).await?;
        }
        Ok(())
    };
    // In a single task, rows are forwarded only when the producer awaits, after it has sent its next query. If woken
    // earlier, the delivery thread can preempt this one, which leaves the database idle.
    let (producer_result, forwarding_result) = run_task(join(produce_rows(buffered_output), forward_items)).await;
    forwarding_result.and(producer_result)
}
