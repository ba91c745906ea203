//! Parses a listener's schedule, and signals when a poll is due.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::alarm::{Alarm, AlarmEvent};
use super::cron::CronSchedule;
use crate::config::Section;
use crate::contracts::DEFAULT_POLL_INTERVAL;
use crate::diagnostics::{Result, text};
use crate::state::{ListenerState, WriteBatch};

const STATE_KEY: &str = "schedule";

/// The configured times at which a listener polls its source.
#[derive(Clone, Debug)]
pub enum Schedule {
    /// One poll each time the listener starts.
    Once,
    Interval(Duration),
    Cron(Arc<CronSchedule>),
}

#[derive(Serialize, Deserialize)]
struct ScheduleCheckpoint {
    expression: String,
    /// No occurrence up to this time needs a catch-up run.
    #[serde(rename = "through")]
    completed_until: DateTime<Utc>,
}

impl Schedule {
    /// `source_interval` comes from the source's settings, and applies if neither `interval` nor `schedule` is set.
    pub fn parse(section: &Section, source_interval: Option<Duration>) -> Self {
        let interval = section.get("interval");
        let schedule = section.get("schedule");
        let zone = section.get("timezone");
        if schedule.is_set() && interval.is_set() {
            interval.report_error("cannot be used with `schedule`", "keep one of them");
        }

        match CronSchedule::parse(&schedule, &zone) {
            Some(cron_schedule) => Self::Cron(Arc::new(cron_schedule)),
            None => {
                Self::Interval(interval.parse_nonzero_duration().or(source_interval).unwrap_or(DEFAULT_POLL_INTERVAL))
            }
        }
    }

    /// Whether the source may request a poll before one is due.
    pub fn can_poll_early(&self) -> bool {
        matches!(self, Self::Interval(_))
    }

    /// Returns text such as `every 5 s` or `at "0 9 * * *" in Europe/Istanbul`.
    pub fn get_description(&self) -> String {
        match self {
            Self::Once => "once at each start".to_owned(),
            Self::Interval(interval) => format!("every {}", text::format_duration(*interval)),
            Self::Cron(cron_schedule) => cron_schedule.get_description(),
        }
    }

    /// For a cron schedule, reads the checkpoint from `state`, so that a missed run is due immediately.
    pub async fn start_timer(&self, state: &ListenerState) -> Result<PollTimer> {
        let cron_schedule = match self {
            Self::Once => return Ok(PollTimer(TimerState::Once { is_due: true })),
            Self::Interval(interval) => {
                return Ok(PollTimer(TimerState::Interval { interval: *interval, next_poll_at: Instant::now() }));
            }
            Self::Cron(cron_schedule) => cron_schedule.clone(),
        };
        let now = Utc::now();
        let completed_until = match state
            .get_json::<ScheduleCheckpoint>(STATE_KEY)
            .await?
            .filter(|stored_checkpoint| stored_checkpoint.expression == cron_schedule.get_expression())
        {
            Some(checkpoint) => checkpoint.completed_until.min(now),
            // A new expression has no missed runs. The checkpoint allows later ones to be detected.
            None => state.commit_writes(build_checkpoint(&cron_schedule, now)).await.map(|()| now)?,
        };
        let next_run = cron_schedule.find_next_run(completed_until);
        match next_run.map(|next_run| (next_run <= now, cron_schedule.format_time(next_run))) {
            Some((true, time)) => {
                tracing::info!("{}: catching up on the run missed at {time}", state.get_listener_name())
            }
            Some((false, time)) => tracing::info!("{}: the next run is at {time}", state.get_listener_name()),
            None => tracing::warn!("{}: `schedule` has no further run", state.get_listener_name()),
        }
        Ok(PollTimer(TimerState::Cron {
            cron_schedule,
            alarm: next_run.map(Alarm::from_deadline),
            run_started_at: None,
        }))
    }
}

fn build_checkpoint(cron_schedule: &CronSchedule, completed_until: DateTime<Utc>) -> WriteBatch {
    let mut writes = WriteBatch::default();
    writes.put_json(
        STATE_KEY,
        &ScheduleCheckpoint { expression: cron_schedule.get_expression().to_owned(), completed_until },
    );
    writes
}

/// Tracks when the next poll of a running listener is due.
pub struct PollTimer(TimerState);

enum TimerState {
    Once { is_due: bool },
    Interval { interval: Duration, next_poll_at: Instant },
    Cron { cron_schedule: Arc<CronSchedule>, alarm: Option<Alarm>, run_started_at: Option<DateTime<Utc>> },
}

impl PollTimer {
    /// Waits until a poll is due. Cancel-safe.
    pub async fn wait_until_due(&mut self) {
        match &mut self.0 {
            TimerState::Once { is_due: false } => std::future::pending().await,
            TimerState::Once { is_due } => *is_due = false,
            TimerState::Interval { interval, next_poll_at } => {
                tokio::time::sleep_until(*next_poll_at).await;
                *next_poll_at = Instant::now() + *interval;
            }
            TimerState::Cron { cron_schedule, alarm, run_started_at } => loop {
                let Some(next_alarm) = alarm else { return std::future::pending().await };
                let event = next_alarm.wait_for_event(cron_schedule.get_clock_step_tolerance()).await;
                let (AlarmEvent::Due(now) | AlarmEvent::ClockSetBack(now)) = event;
                *alarm = cron_schedule.find_next_run(now).map(Alarm::from_deadline);
                if let AlarmEvent::Due(_) = event {
                    *run_started_at = Some(now);
                    break;
                }
                let time = cron_schedule.format_time(now);
                let expression = cron_schedule.get_expression();
                tracing::warn!(
                    "the system clock was set back to {time}; the schedule \"{expression}\" continues from there"
                );
            },
        }
    }

    /// Returns the writes to commit after the rows of the last poll are delivered. `None` unless a cron run was due.
    pub fn take_checkpoint(&mut self) -> Option<WriteBatch> {
        match &mut self.0 {
            TimerState::Once { .. } | TimerState::Interval { .. } => None,
            TimerState::Cron { cron_schedule, run_started_at, .. } => {
                Some(build_checkpoint(cron_schedule, run_started_at.take()?))
            }
        }
    }
}
