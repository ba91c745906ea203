//! Runs a CPU-bound step without blocking the runtime.

use tokio::sync::mpsc::Sender;

use crate::contracts::{Item, Layout, Stage};
use crate::diagnostics::Result;
use crate::row::Batch;
use crate::runtime::run_blocking;

/// Runs `stage` with a CPU-bound `process_batch`, which returns the rows that it has not sent to its channel itself.
/// A batch of `max_inline_bytes` or more is processed on a blocking thread.
pub async fn run_blocking_stage(
    Stage { mut binder, mut input, output, .. }: Stage,
    max_inline_bytes: usize,
    process_batch: impl Fn(&Layout, Batch, &Sender<Item>) -> Result<Option<Batch>> + Clone + Send + 'static,
) -> Result<()> {
    while let Some(mut item) = input.recv().await {
        let layout = if let Item::Rows(batch) = &mut item { binder.bind_batch(batch) } else { None };
        let item = match (item, layout) {
            (Item::Rows(batch), Some(layout)) if batch.get_byte_count() < max_inline_bytes => {
                process_batch(&layout, batch, &output)?.map(Item::Rows)
            }
            (Item::Rows(batch), Some(layout)) => {
                let (process_batch, output) = (process_batch.clone(), output.clone());
                run_blocking(move || process_batch(&layout, batch, &output)).await?.map(Item::Rows)
            }
            (item, _) => Some(item),
        };
        let is_sent = match item {
            Some(item) => output.send(item).await.is_ok(),
            None => !output.is_closed(),
        };
        if !is_sent {
            break;
        }
    }
    Ok(())
}
