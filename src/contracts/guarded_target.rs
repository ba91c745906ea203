//! Restricts a target's requests to the validity of the listener's lease.

use std::sync::Arc;

use async_trait::async_trait;

use super::output_committer::OutputCommitter;
use super::send_outcome::SendOutcome;
use super::target::{Request, Target};
use crate::state::Lease;

/// Wraps `target` so that every request runs under `Lease::guard_future`. The default lease needs no wrapper.
pub fn guard_target(lease: &Lease, target: Arc<dyn Target>) -> Arc<dyn Target> {
    if lease.is_shared() { Arc::new(GuardedTarget(lease.clone(), target)) } else { target }
}

struct GuardedTarget(Lease, Arc<dyn Target>);

#[async_trait]
impl Target for GuardedTarget {
    async fn send_request(&self, request: Request) -> SendOutcome {
        self.0.guard_future(self.1.send_request(request)).await
    }

    fn get_output_committer(&self) -> Option<Arc<dyn OutputCommitter>> {
        self.1.get_output_committer()
    }
}
