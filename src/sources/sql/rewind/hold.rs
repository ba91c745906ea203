//! The stored hold of a listener whose source went backwards.

use serde::{Deserialize, Serialize};

use crate::contracts::{Checkpoint, Context, SourceSender};
use crate::diagnostics::{Error, Result};
use crate::sources::sql::slider_value::SliderValue;
use crate::state::{ListenerState, WriteBatch};

const HOLD_KEY: &str = "source/hold";

/// The reason why a listener is on hold. It is stored, because the condition may not be detectable later.
/// `offsets set` and `offsets reset` delete it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hold {
    pub(super) cause: String,
    /// The value for `offsets set`, and the text that follows the command.
    pub(super) resume_value: String,
    pub(super) advice: String,
}

impl Hold {
    /// Returns `None` if the listener is not on hold.
    pub async fn load_from_state(state: &ListenerState) -> Result<Option<Self>> {
        state.get_json(HOLD_KEY).await
    }

    /// Returns the rewind target of `decision`. Fails if `current_hold` or `decision` is a hold; a new hold is stored,
    /// and becomes `current_hold`.
    pub async fn apply_decision(
        current_hold: &mut Option<Self>,
        decision: Result<Option<SliderValue>, Self>,
        context: &Context,
        output: &SourceSender,
    ) -> Result<Option<SliderValue>> {
        let hold = match (current_hold.take(), decision) {
            (None, Ok(target)) => return Ok(target),
            (Some(hold), _) => hold,
            (None, Err(hold)) => {
                let mut writes = WriteBatch::default();
                writes.put_json(HOLD_KEY, &hold);
                output.send_checkpoint(Checkpoint::new(writes)).await?;
                hold
            }
        };
        let Self { cause, resume_value, advice } = current_hold.insert(hold);
        let listener = context.state.get_listener_name();
        Err(Error::new(cause, format!("run `rowcast offsets set {listener} {resume_value}` {advice}")))
    }
}
