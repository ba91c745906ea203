//! Runs each step of a `TransformChain` as a task between two channels.

use std::sync::Arc;

use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::task::JoinSet;

use crate::contracts::{EncoderCache, Item, Stage, StepBinder, TransformChain, is_fully_excluded, layout};
use crate::diagnostics::{Monitor, Result, convert_join_error};

/// The running step tasks. Dropping it aborts them, and their rows are read again at the next start.
pub struct Stages(JoinSet<Result<()>>);

impl Stages {
    /// Also returns the output of the last step, which is `items` itself if there are no steps.
    /// Without a `monitor` to report errors to, a step fails at an error that it would otherwise retry.
    pub fn spawn_tasks(
        chain: &Arc<TransformChain>,
        mut items: Receiver<Item>,
        monitor: Option<&Arc<Monitor>>,
    ) -> (Self, Receiver<Item>) {
        let mut tasks = JoinSet::new();
        let split_count = chain.steps.iter().filter(|step| step.action.is_split()).count();
        for step in &chain.steps {
            let (output, next_input) = mpsc::channel(1);
            let binder = StepBinder::new(step.clone(), split_count);
            let input = std::mem::replace(&mut items, next_input);
            tasks.spawn(step.action.clone().run_stage(Stage { binder, input, output, monitor: monitor.cloned() }));
        }
        if !chain.steps.is_empty() {
            let (output, next_input) = mpsc::channel(1);
            tasks.spawn(mark_unmappable_rows(chain.clone(), std::mem::replace(&mut items, next_input), output));
        }
        (Self(tasks), items)
    }

    /// Aborts the tasks, and returns the error of any task that has already failed.
    pub async fn stop_tasks(mut self) -> Result<()> {
        self.0.abort_all();
        while let Some(result) = self.0.join_next().await {
            match result {
                Err(error) if error.is_cancelled() => {}
                result => result.map_err(convert_join_error)??,
            }
        }
        Ok(())
    }
}

/// A replayed row can lack a column that the current mapping requires, which is detectable only after the last step.
async fn mark_unmappable_rows(
    chain: Arc<TransformChain>,
    mut items: Receiver<Item>,
    output: Sender<Item>,
) -> Result<()> {
    let mut encoder_cache = EncoderCache::default();
    while let Some(mut item) = items.recv().await {
        if let Item::Rows(batch) = &mut item
            && !is_fully_excluded(batch)
            && let Err(error) = encoder_cache.get_encoder(chain.mapper.as_ref(), batch)
        {
            layout::mark_rows_failed(batch, &error.to_string());
        }
        if output.send(item).await.is_err() {
            break;
        }
    }
    Ok(())
}
