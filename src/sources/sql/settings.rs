//! The configuration of a SQL listener.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use chrono_tz::Tz;

use super::database::{Database, DatabaseClock};
use super::query::{LAST_SCHEDULE, Query};
use super::slider::Lookback;
use super::slider_value::{self, MIN_BOUND, SliderValue};
use super::timing::Millis;
use super::value_type::SliderValueType;
use crate::clients::database::Login;
use crate::config::Section;
use crate::diagnostics::{Error, Result};

const DEFAULT_LOOKBACK: Lookback = Lookback { observable_delay: 60_000, unobservable_delay: 3_600_000 };
/// The value of `start` or `offsets set` that selects every row.
pub const BEGINNING_KEYWORD: &str = "beginning";

#[derive(Clone, Copy, PartialEq)]
enum SliderType {
    Date,
    Numeric,
    LastSchedule,
    None,
}

const SLIDER_TYPES: [(&str, SliderType); 4] = [
    ("dateColumn", SliderType::Date),
    ("numericColumn", SliderType::Numeric),
    (LAST_SCHEDULE, SliderType::LastSchedule),
    ("none", SliderType::None),
];

/// The `sliderColumn` setting, and whether `sliderType` declares a time.
pub struct SliderColumn {
    pub name: String,
    pub is_time: bool,
}

/// How a listener selects the rows of each poll.
pub enum Mode {
    Column(SliderColumn),
    /// The query receives a time up to which every row has been delivered.
    LastSchedule,
    /// The whole result, on every run.
    Snapshot,
}

/// The validated settings of a SQL listener, with its connection pool.
pub struct Settings {
    pub database: Arc<Database>,
    pub query: Query,
    pub mode: Mode,
    pub start: Option<String>,
    pub key_columns: Vec<String>,
    pub lookback: Lookback,
    pub should_emit_edits: Option<bool>,
    pub zone: Option<Tz>,
    /// Set once the query has been described: see `bound_type`.
    pub has_instant_bound: AtomicBool,
}

impl Settings {
    /// Returns `None` if a required setting is missing or invalid. Errors are reported to `listener`.
    pub fn parse(listener: &Section) -> Option<Self> {
        let database = parse_connection(listener);
        let text = listener.get("query").require_value("query = \"SELECT * FROM orders\"").get_text();
        let slider_type =
            listener.get("sliderType").require_value("sliderType = dateColumn").parse_choice(&SLIDER_TYPES);
        let mode = parse_mode(listener, slider_type);
        let start = listener.get("start");
        let start = match &mode {
            Some(Mode::Column(SliderColumn { is_time, .. })) => {
                start.parse(describe_expected_value(*is_time), create_start_validator(*is_time))
            }
            Some(Mode::LastSchedule) => start.parse(describe_expected_value(true), create_start_validator(true)),
            _ => None,
        };
        let key_columns = listener.get("keyColumns").get_text_list().unwrap_or_default();
        let to_millis = |time: Duration| time.as_millis() as Millis;
        let lookback = listener
            .get("lookback")
            .parse_duration()
            .map(to_millis)
            .map(|time| Lookback { observable_delay: time, unobservable_delay: time });
        let should_emit_edits = listener.get("edits").parse_boolean();
        let zone = listener.get("sliderTimezone").parse_time_zone();
        let (database, mode) = (database?, mode?);
        let mut names: Vec<&str> = if let Mode::Column(column) = &mode { vec![&column.name] } else { Vec::new() };
        names.extend((slider_type == Some(SliderType::LastSchedule)).then_some(LAST_SCHEDULE));
        let parser_dialect = database.dialect.create_parser_dialect();
        let query = Query::parse(&text?, parser_dialect.as_ref(), &names)
            .and_then(|query| check_query(&query, &mode, parser_dialect.as_ref()).map(|()| query));
        let query = query.inspect_err(|error| listener.get("query").report_error(&error.message, &error.fix)).ok()?;
        Some(Self {
            database,
            query,
            mode,
            start,
            key_columns,
            lookback: lookback.unwrap_or(DEFAULT_LOOKBACK),
            should_emit_edits,
            zone,
            has_instant_bound: AtomicBool::default(),
        })
    }

    /// True when `{lastSchedule}` is an instant, although the dialect's default is a local time.
    pub fn has_instant_bound(&self) -> bool {
        self.has_instant_bound.load(Ordering::Relaxed)
    }

    /// Returns the database's clock, in the time zone of the slider.
    pub fn get_clock(&self) -> DatabaseClock<'_> {
        DatabaseClock { database: &self.database, zone: self.zone }
    }

    /// Returns the name of the query's table, or a generic label. It is part of the stored source identity.
    pub fn get_table_label(&self) -> &str {
        self.query.table.as_deref().unwrap_or("a query")
    }

    /// Parses a value of `start` or `offsets set`. A time without an offset is the database's wall time.
    pub async fn parse_slider_value(&self, text: &str, value_type: SliderValueType) -> Result<SliderValue> {
        let create_error = || {
            Error::new(
                format!("\"{text}\" is not valid"),
                format!("use {}", describe_expected_value(value_type.is_time())),
            )
        };
        if text.eq_ignore_ascii_case(BEGINNING_KEYWORD) {
            return Ok(MIN_BOUND);
        }
        if !value_type.is_time() {
            return slider_value::parse_number(text).ok_or_else(create_error);
        }
        Ok(match (value_type, slider_value::parse_timestamp(text).ok_or_else(create_error)?) {
            (SliderValueType::Instant, (wall_time, Some(offset))) => wall_time - offset,
            (SliderValueType::Instant, (wall_time, None)) => self.get_clock().convert_to_instant(wall_time).await?,
            (_, (wall_time, Some(offset))) => self.get_clock().convert_to_wall_time(wall_time - offset).await?,
            (_, (wall_time, None)) => wall_time,
        })
    }
}

fn describe_expected_value(is_time: bool) -> &'static str {
    if is_time { "a time such as \"2026-01-31T09:00:00\", or beginning" } else { "a number, or beginning" }
}

fn create_start_validator(is_time: bool) -> impl Fn(&str) -> Option<String> {
    move |text| {
        let is_valid = if is_time {
            slider_value::parse_timestamp(text).is_some()
        } else {
            slider_value::parse_number(text).is_some()
        };
        (is_valid || text.eq_ignore_ascii_case(BEGINNING_KEYWORD)).then(|| text.to_owned())
    }
}

fn parse_connection(listener: &Section) -> Option<Arc<Database>> {
    let connection =
        listener.get("connection").require_value("connection { url = \"jdbc:postgresql://host/database\" }");
    let connection = connection.get_optional_section()?;
    // `driver` is accepted and ignored, since the URL determines the dialect.
    connection.get("driver").get_text();
    let user = connection.get("user").get_text();
    let password = connection.get("password").read_secret();
    let url = connection.get("url").require_value("url = \"jdbc:postgresql://host/database\"");
    let login = Login { url: url.read_database_url()?, user, password };
    listener.track_url_files(login.url.expose_secret());
    Database::open_shared(&login, listener.get_base_directory())
        .inspect_err(|error| url.report_error(&error.message, &error.fix))
        .ok()
}

fn parse_mode(listener: &Section, slider_type: Option<SliderType>) -> Option<Mode> {
    let column = listener.get("sliderColumn");
    let reject_keys = |keys: &[&'static str], reason: &str| {
        for setting in keys.iter().map(|key| listener.get(key)).filter(|setting| setting.is_set()) {
            setting.report_error(format!("does not apply {reason}"), "remove it, or use dateColumn or numericColumn");
        }
    };
    match slider_type? {
        SliderType::None => {
            let keys = ["sliderColumn", "start", "keyColumns", "lookback", "edits", "sliderTimezone"];
            reject_keys(&keys, "with `sliderType = none`");
            Some(Mode::Snapshot)
        }
        SliderType::LastSchedule if !column.is_set() => {
            reject_keys(&["keyColumns", "edits"], "without a `sliderColumn`");
            Some(Mode::LastSchedule)
        }
        slider_type => {
            let name = column.require_value("sliderColumn = created").get_text()?.trim().to_owned();
            Some(Mode::Column(SliderColumn { name, is_time: slider_type != SliderType::Numeric }))
        }
    }
}

fn check_query(query: &Query, mode: &Mode, parser_dialect: &dyn sqlparser::dialect::Dialect) -> Result<()> {
    match mode {
        Mode::Column(_) => query.check_pageable(parser_dialect),
        Mode::LastSchedule if !query.has_placeholder() => Err(Error::new(
            "has no {lastSchedule}, so every run would send every row",
            "add a `sliderColumn`, or a condition such as `created > {lastSchedule}`; or use `sliderType = none`",
        )),
        Mode::LastSchedule => query.check_unlimited(parser_dialect),
        Mode::Snapshot => Ok(()),
    }
}
