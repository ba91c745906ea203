//! Evaluates a cron expression in a time zone.
//!
//! DST transitions are handled as in cron. An expression with fixed hours runs once for a repeated local time, and
//! immediately after the transition for a skipped one. With `*` as the hour, the interval stays constant in UTC.

use chrono::{DateTime, Local, MappedLocalTime, NaiveDateTime, TimeDelta, TimeZone, Timelike, Utc};
use chrono_tz::Tz;
use croner::Cron;
use croner::parser::CronParser;

use crate::config::Setting;

/// An upper bound for a backward change of a zone's UTC offset in recent decades.
const MAX_OFFSET_CHANGE: TimeDelta = TimeDelta::hours(3);

/// A parsed cron expression and its time zone.
#[derive(Debug)]
pub struct CronSchedule {
    expression_text: String,
    cron: Cron,
    has_fixed_hours: bool,
    /// `None` selects the system time zone.
    zone: Option<Tz>,
}

impl CronSchedule {
    /// Returns `None` if `schedule` is absent or invalid. Reports an expression that has no future occurrence.
    pub fn parse(schedule: &Setting, timezone: &Setting) -> Option<Self> {
        let zone = timezone.parse_time_zone();
        let expected = "a cron expression in quotes: minute, hour, day, month and weekday, as in \"0 9 * * MON-FRI\"";
        let cron_schedule = schedule.parse(expected, |expression| Self::new(expression, zone))?;
        if cron_schedule.find_next_run(Utc::now()).is_none() {
            schedule.report_error("matches no future date", "check the day and the month");
        }
        Some(cron_schedule)
    }

    fn new(expression: &str, zone: Option<Tz>) -> Option<Self> {
        let fields: Vec<&str> = expression.split_whitespace().collect();
        let [hour, day, weekday] = match fields[..] {
            ["@hourly"] => ["*"; 3],
            [_] => ["0", "*", "*"],
            [_, hour, day, _, weekday] | [_, _, hour, day, _, weekday] => [hour, day, weekday],
            _ => return None,
        };
        // As in a crontab, a match of either day field suffices, unless one of them starts with a wildcard.
        let should_match_both_days = [day, weekday].iter().any(|field| field.starts_with(['*', '?']));
        let cron = CronParser::builder()
            .dom_and_dow(should_match_both_days)
            .sloppy_ranges(true)
            .build()
            .parse(expression)
            .ok()?;
        Some(Self { expression_text: fields.join(" "), cron, has_fixed_hours: !hour.starts_with('*'), zone })
    }

    /// Returns the expression with normalized whitespace, as it is stored in the checkpoint.
    pub fn get_expression(&self) -> &str {
        &self.expression_text
    }

    /// How far the clock can be set back before runs are rescheduled. As in cron, a small correction does not repeat
    /// a run at a fixed hour.
    pub fn get_clock_step_tolerance(&self) -> TimeDelta {
        if self.has_fixed_hours { MAX_OFFSET_CHANGE } else { TimeDelta::seconds(2) }
    }

    /// Returns text such as `at "0 9 * * *" in Europe/Istanbul`.
    pub fn get_description(&self) -> String {
        format!("at \"{}\" in {}", self.expression_text, self.zone.map_or("local time", Tz::name))
    }

    /// Formats `time` in this schedule's time zone.
    pub fn format_time(&self, time: DateTime<Utc>) -> String {
        let time = match self.zone {
            Some(zone) => time.with_timezone(&zone).fixed_offset(),
            None => time.with_timezone(&Local).fixed_offset(),
        };
        time.format("%a %Y-%m-%d %H:%M:%S%:z").to_string()
    }

    /// Returns the first run strictly after `time`, or `None` if there is none.
    pub fn find_next_run(&self, time: DateTime<Utc>) -> Option<DateTime<Utc>> {
        let time = time.with_nanosecond(0)?;
        match &self.zone {
            Some(zone) => self.find_next_run_in_zone(zone, time),
            None => self.find_next_run_in_zone(&Local, time),
        }
    }

    /// croner matches only naive local times here. `resolve_local_time` converts them to instants.
    fn find_next_run_in_zone(&self, zone: &impl TimeZone, start_time: DateTime<Utc>) -> Option<DateTime<Utc>> {
        let to_local_time = |time: DateTime<Utc>| time.with_timezone(zone).naive_local();
        // Before a backward transition, start earlier, because past local times will recur.
        let mut local_time =
            to_local_time(start_time).min(to_local_time(start_time + MAX_OFFSET_CHANGE) - MAX_OFFSET_CHANGE);
        let mut earliest_run = None;
        loop {
            local_time = self.cron.find_next_occurrence(&local_time.and_utc(), false).ok()?.naive_utc();
            let instants = self.resolve_local_time(zone, local_time);
            earliest_run = instants.iter().copied().filter(|instant| *instant > start_time).chain(earliest_run).min();
            if instants.first().is_some_and(|first_instant| *first_instant > start_time) {
                return earliest_run;
            }
        }
    }

    /// Returns the instants at which a matching `local_time` triggers a run, earliest first.
    fn resolve_local_time(&self, zone: &impl TimeZone, local_time: NaiveDateTime) -> Vec<DateTime<Utc>> {
        match zone.from_local_datetime(&local_time).map(|time| time.to_utc()) {
            MappedLocalTime::Single(time) => vec![time],
            MappedLocalTime::Ambiguous(a, b) if self.has_fixed_hours => vec![a.min(b)],
            MappedLocalTime::Ambiguous(a, b) => vec![a.min(b), a.max(b)],
            MappedLocalTime::None if self.has_fixed_hours => {
                let minute = local_time - TimeDelta::seconds(local_time.second().into());
                let resolve_with_offset =
                    |minutes| zone.from_local_datetime(&(minute + TimeDelta::minutes(minutes))).earliest();
                (1..=24 * 60).find_map(resolve_with_offset).iter().map(DateTime::to_utc).collect()
            }
            MappedLocalTime::None => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Formats the next `run_count` runs in UTC.
    fn format_next_runs(expression: &str, zone: Tz, start_time: &str, run_count: usize) -> String {
        let cron_schedule = CronSchedule::new(expression, Some(zone)).unwrap();
        let times = std::iter::successors(start_time.parse().ok(), |time| cron_schedule.find_next_run(*time))
            .skip(1)
            .take(run_count);
        times.map(|time| time.format("%m-%d %H:%M").to_string()).collect::<Vec<_>>().join(", ")
    }

    // Berlin's DST transitions are at 01:00 UTC on 28 March and 31 October 2027.
    const BERLIN: Tz = Tz::Europe__Berlin;

    #[test]
    fn fixed_hour_keeps_local_time_across_dst_transitions() {
        assert_eq!(format_next_runs("0 9 * * *", BERLIN, "2027-03-27T00:00:00.5Z", 2), "03-27 08:00, 03-28 07:00");
        assert_eq!(format_next_runs("0 9 * * *", BERLIN, "2027-10-30T00:00:00Z", 2), "10-30 07:00, 10-31 08:00");
    }

    #[test]
    fn skipped_time_runs_after_transition_and_repeated_time_runs_once() {
        assert_eq!(format_next_runs("15,30 2 * * *", BERLIN, "2027-03-27T12:00:00Z", 2), "03-28 01:00, 03-29 00:15");
        assert_eq!(format_next_runs("30 2 * * *", BERLIN, "2027-10-30T12:00:00Z", 2), "10-31 00:30, 11-01 01:30");
        assert_eq!(format_next_runs("30 2 * * *", BERLIN, "2027-10-31T01:10:00Z", 1), "11-01 01:30");
    }

    #[test]
    fn wildcard_hour_keeps_constant_interval_across_dst_transitions() {
        for zone in [BERLIN, Tz::America__Santiago, Tz::Australia__Lord_Howe] {
            let cron_schedule = CronSchedule::new("*/15 * * * *", Some(zone)).unwrap();
            let mut time: DateTime<Utc> = "2027-01-01T00:00:00Z".parse().unwrap();
            for _ in 0..365 * 96 {
                assert_eq!(cron_schedule.find_next_run(time), Some(time + TimeDelta::minutes(15)), "{zone}");
                time += TimeDelta::minutes(15);
            }
        }
    }

    #[test]
    fn day_fields_follow_crontab_semantics() {
        // 1 January 2027 is a Friday.
        let format_next_days =
            |expression| format_next_runs(expression, Tz::UTC, "2027-01-01T12:00:00Z", 3).replace(" 00:00", "");
        assert_eq!(format_next_days("0 0 13 * FRI"), "01-08, 01-13, 01-15");
        assert_eq!(format_next_days("0 0 */2 * FRI"), "01-15, 01-29, 02-05");
        assert_eq!(format_next_days("0 0 * * 1-2"), "01-04, 01-05, 01-11");
        assert_eq!(format_next_days("0 0 0 ? * 7"), "01-03, 01-10, 01-17");
        assert_eq!(format_next_days("@monthly"), "02-01, 03-01, 04-01");
    }
}
