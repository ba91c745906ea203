//! Waits for a wall-clock time, which a monotonic timer would miss after a suspend or a clock adjustment.
//!
//! tokio-cron-scheduler fixes a cron job's UTC offset when the job is added. Each run is therefore a separate one-shot
//! job, which only wakes the listener.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use tokio::sync::{Notify, OnceCell};
use tokio_cron_scheduler::{Job, JobScheduler, JobSchedulerError};

/// The scheduler can lose a wakeup when many jobs fire together. The run is then delayed by this period, not skipped.
const WAKEUP_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// The wall clock is read at least this often, to detect that it was set.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// One instance per process, because a scheduler's tasks never terminate.
static SCHEDULER: OnceCell<JobScheduler> = OnceCell::const_new();

/// A one-shot timer on the wall clock.
pub struct Alarm {
    deadline: DateTime<Utc>,
    created_at: DateTime<Utc>,
    notifier: Arc<Notify>,
}

/// The reason why `Alarm::wait_for_event` returned.
pub enum AlarmEvent {
    /// Contains the current time, which is never before the deadline.
    Due(DateTime<Utc>),
    /// Contains the current time, which is before the creation of the alarm.
    ClockSetBack(DateTime<Utc>),
}

impl Alarm {
    /// Spawns a task, so it must be called within a Tokio runtime.
    pub fn from_deadline(deadline: DateTime<Utc>) -> Self {
        let notifier = Arc::new(Notify::new());
        tokio::spawn(add_job(deadline, notifier.clone()));
        Self { deadline, created_at: Utc::now(), notifier }
    }

    /// Waits until the alarm is due, or the clock is more than `tolerance` before the alarm's creation. Safe to cancel.
    pub async fn wait_for_event(&self, tolerance: TimeDelta) -> AlarmEvent {
        loop {
            let now = Utc::now();
            if now < self.created_at - tolerance {
                return AlarmEvent::ClockSetBack(now);
            }
            let Ok(remaining_time) = (self.deadline - now).to_std() else { return AlarmEvent::Due(now) };
            _ = tokio::time::timeout(
                (remaining_time + WAKEUP_GRACE_PERIOD).min(CLOCK_CHECK_INTERVAL),
                self.notifier.notified(),
            )
            .await;
        }
    }
}

async fn add_job(deadline: DateTime<Utc>, notifier: Arc<Notify>) -> Result<(), JobSchedulerError> {
    let start_scheduler = || async {
        let scheduler = JobScheduler::new().await?;
        scheduler.start().await.map(|()| scheduler)
    };
    let scheduler = SCHEDULER.get_or_try_init(start_scheduler).await?;
    // The job adds this delay to the current time, truncated to seconds.
    let delay_seconds = (deadline.timestamp() - Utc::now().timestamp()).max(0).unsigned_abs();
    scheduler
        .add(Job::new_one_shot(Duration::from_secs(delay_seconds), move |_, _| notifier.notify_one())?)
        .await
        .map(|_| ())
}
