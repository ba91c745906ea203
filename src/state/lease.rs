//! The permission to act for a listener. Expiry is checked against the local clock, so a process that was suspended or
//! partitioned detects it before its next request, without depending on a timer.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::diagnostics::{Error, Result};

/// Uses two clocks: the monotonic clock stops while a machine is suspended, and the system clock can be set back.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(Instant, SystemTime);

impl Deadline {
    /// Returns the deadline that is `duration` from now on both clocks.
    pub fn from_duration(duration: Duration) -> Self {
        Self(Instant::now() + duration, SystemTime::now() + duration)
    }

    /// True if either clock has reached the deadline.
    fn has_passed(&self) -> bool {
        Instant::now() >= self.0 || SystemTime::now() >= self.1
    }
}

/// The default lease never expires. It represents a process with exclusive access to its store.
#[derive(Clone, Default)]
pub struct Lease(Option<Arc<LeaseState>>);

struct LeaseState {
    deadline: watch::Receiver<Deadline>,
    termination: CancellationToken,
}

impl Lease {
    /// The lease is valid whenever `deadline` is in the future, until `termination` is cancelled.
    pub fn new(deadline: watch::Receiver<Deadline>, termination: CancellationToken) -> Self {
        Self(Some(Arc::new(LeaseState { deadline, termination })))
    }

    /// Returns the lease of a listener that this process does not hold. It is never valid.
    pub fn new_expired() -> Self {
        let termination = CancellationToken::new();
        termination.cancel();
        Self::new(watch::channel(Deadline::from_duration(Duration::ZERO)).1, termination)
    }

    /// True when the store is shared with other agents.
    pub fn is_shared(&self) -> bool {
        self.0.is_some()
    }

    /// False after the deadline or the termination. A renewal makes a lease valid again unless it was terminated.
    pub fn is_valid(&self) -> bool {
        self.0.as_ref().is_none_or(|state| !state.deadline.borrow().has_passed() && !state.termination.is_cancelled())
    }

    /// Call immediately before any operation that the store cannot fence, such as moving a file.
    pub fn check_validity(&self) -> Result<()> {
        if self.is_valid() { Ok(()) } else { Err(create_lease_lost_error()) }
    }

    /// Resolves when the lease is permanently lost. It never resolves for the default lease.
    pub async fn wait_for_termination(&self) {
        match &self.0 {
            Some(state) => state.termination.cancelled().await,
            None => std::future::pending().await,
        }
    }

    /// Polls `operation` only while the lease is valid. After the termination, it stays pending until it is dropped.
    pub async fn guard_future<T>(&self, operation: impl Future<Output = T>) -> T {
        let Some(state) = &self.0 else { return operation.await };
        let mut operation = pin!(operation);
        loop {
            let poll_while_valid = std::future::poll_fn(|context| match self.is_valid() {
                true => operation.as_mut().poll(context).map(Some),
                false => Poll::Ready(None),
            });
            if let Some(output) = poll_while_valid.await {
                return output;
            }
            let is_renewed = state.deadline.clone().wait_for(|deadline| !deadline.has_passed()).await.is_ok();
            if !is_renewed || state.termination.is_cancelled() {
                return std::future::pending().await;
            }
        }
    }
}

/// Returns the transient error of an operation whose lease has expired or was fenced.
pub fn create_lease_lost_error() -> Error {
    Error::new_transient(
        "this process no longer holds the listener, so it has stopped sending",
        "no data is lost: the next lease holder continues from the last commit",
    )
}

/// Returns the transient error of a command that requests `listener` while another command has locked it.
pub fn create_listener_locked_error(listener: &str) -> Error {
    let message = format!("the listener \"{listener}\" is locked by another command");
    Error::new_transient(message, "wait for that command to finish")
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn guarded_future_is_not_polled_after_deadline_and_resumes_after_renewal() {
        let (deadline_sender, deadline) = watch::channel(Deadline::from_duration(Duration::from_secs(600)));
        let (lease, poll_count) = (Lease::new(deadline, CancellationToken::new()), Cell::new(0));
        let mut operation = pin!(lease.guard_future(std::future::poll_fn(|_| {
            poll_count.set(poll_count.get() + 1);
            Poll::<()>::Pending
        })));
        let mut poll_after_renewal = |seconds| {
            deadline_sender.send_replace(Deadline::from_duration(Duration::from_secs(seconds)));
            operation.as_mut().now_or_never();
            poll_count.get()
        };
        assert_eq!(
            [poll_after_renewal(600), poll_after_renewal(0), poll_after_renewal(0), poll_after_renewal(600)],
            [1, 1, 1, 2]
        );
    }

    #[test]
    fn deadline_includes_system_suspend_time() {
        assert!(Deadline(Instant::now() + Duration::from_secs(600), SystemTime::now()).has_passed());
    }
}
