//! `check` and `preview`, which read no state and change nothing.

use std::sync::Arc;

use super::activity::Activity;
use super::bound_type::resolve_bound_type;
use super::pager::{PageCursor, Pager};
use super::poll_diagnostics::{self, TIME_ZONE_OFFSET_RANGE, format_millis};
use super::result_metadata::ResultMetadata;
use super::settings::{Mode, Settings};
use super::slider_value::{MAX_BOUND, MIN_BOUND, Span};
use super::value_type::SliderValueType;
use super::{full_query, start};
use crate::contracts::{SourceSender, TransformChain};
use crate::diagnostics::{Error, Report, Result, text};

/// Validates the query and adds the delivery guarantee and any warnings to `report`. Fails if the source cannot run.
pub async fn check_source(settings: Arc<Settings>, chain: &TransformChain, report: &mut Report) -> Result<()> {
    if let Some(query) = settings.database.dialect.get_warnings_query() {
        for row in settings.database.query_rows(query).await? {
            report.add_warning(Error::new(&row[0], &row[1]));
        }
    }
    let guarantee = match settings.mode {
        Mode::Column(_) => return check_slider(&Pager::new(settings, chain, None).await?, report).await,
        Mode::LastSchedule if settings.query.has_bound_dependent_values() => {
            "a weaker guarantee: the query computes values from the rows after {lastSchedule}, so that is the start of \
             the previous run, and a row that commits late can be missed; select the rows themselves to prevent that"
        }
        Mode::LastSchedule => {
            "guarantee: {lastSchedule} stays `lookback` behind the clock, and before every open transaction that this \
             server lists; a row that is read twice is sent once"
        }
        Mode::Snapshot => "guarantee: every run sends the whole result",
    };
    resolve_bound_type(&settings, chain).await?;
    let result_metadata = ResultMetadata::query_database(&settings, chain).await?;
    report_columns(&settings, &result_metadata, report);
    report.add_note(guarantee);
    if matches!(settings.mode, Mode::LastSchedule)
        && let Some(error) = settings.database.trace_slider(&result_metadata.sql, None).await?.visibility_error
    {
        report.add_warning(create_unobservable_warning(&error.message, &error.fix));
    }
    report.add_note("the query was prepared but not run; `rowcast preview` runs it");
    Ok(())
}

fn create_unobservable_warning(reason: &str, fix: &str) -> Error {
    Error::new(format!("rowcast cannot wait for a longer transaction, because {reason}"), fix)
}

fn report_columns(settings: &Settings, result_metadata: &ResultMetadata, report: &mut Report) {
    let database_address = settings.database.dialect.get_database_address();
    let columns = text::format_count(result_metadata.columns.len() as u64, "column");
    report.add_success(format!("{database_address} is reachable, and the query's {columns} match the mapping"));
}

async fn check_slider(pager: &Pager, report: &mut Report) -> Result<()> {
    let low_watermark = start::resolve_configured_start(pager).await?;
    pager
        .fetch_span(Span::from_lower_bound(low_watermark.unwrap_or(MIN_BOUND)), Some(1), &std::env::temp_dir())
        .await?;
    report_columns(&pager.settings, &pager.result_metadata, report);
    check_guarantee(pager, report).await?;
    report.add_note(match (&pager.identity_columns.key[..], pager.identity_columns.should_emit_edits) {
        ([], _) => "the result has no known key, so rows are identified by their mapped content, and an edit to a \
        recent row is a new event; `keyColumns` can specify a key"
            .to_owned(),
        (key, true) => format!("rows are identified by {}, and each edit is a new event", key.join(", ")),
        (key, false) => format!("rows are identified by {}, and an edit is not a new event", key.join(", ")),
    });
    check_catalog(pager, report).await?;
    check_newest_row(pager, report).await?;
    if low_watermark.is_none() {
        report.add_note("there is no `start`, so the first run sends only newer rows; `start = beginning` sends all");
    }
    Ok(())
}

async fn check_guarantee(pager: &Pager, report: &mut Report) -> Result<()> {
    let (name, lookback) = (pager.get_slider_name(), pager.settings.lookback);
    let exact_guarantee = format!(
        "guarantee: no row is lost, however late it commits, if its {name} is assigned no more than {} (`lookback`) \
         before its transaction begins",
        format_millis(lookback.observable_delay)
    );
    let activity = match pager.get_lineage().await?.visibility_error {
        Some(Error { message: reason, fix, .. }) => Activity::Unobservable { reason, fix },
        None => pager.probe_activity().await?.1,
    };
    let report_unobservable = |report: &mut Report, reason: &str, fix: &str| {
        report.add_note(format!(
            "guarantee: no row is lost if it commits within {} (`lookback`) of getting its {name}",
            format_millis(lookback.unobservable_delay)
        ));
        report.add_warning(create_unobservable_warning(reason, fix));
    };
    match activity {
        Activity::Observed { .. } => report.add_note(exact_guarantee),
        Activity::Unknown { reason } => {
            report.add_note(exact_guarantee);
            report.add_warning(Error::new(
                format!("the low watermark cannot advance, because {reason}"),
                "make that program pause between reads",
            ));
        }
        Activity::Unobservable { reason, fix } => report_unobservable(report, &reason, &fix),
        Activity::Replica { lag } => {
            report_unobservable(report, "this server is a replica", "connect to the primary");
            if let Err(reason) = lag {
                report.add_note(format!("the low watermark cannot advance, because {reason}"));
            }
        }
    }
    Ok(())
}

async fn check_catalog(pager: &Pager, report: &mut Report) -> Result<()> {
    let (database, name) = (&pager.settings.database, pager.get_slider_name());
    let Some((origin, column)) = pager.get_origin().zip(pager.find_catalog_column()) else {
        report.add_note(format!("{name} is not a table column, so the index check was skipped"));
        return Ok(());
    };
    let (table, quoted_column) = database.dialect.quote_origin(origin);
    if !pager.table.is_indexed(&column.name) {
        let index_name: String =
            format!("{}_{}", origin.unqualified_table, origin.column).replace(|c: char| !c.is_alphanumeric(), "_");
        report.add_warning(Error::new(
            format!(
                "no index of {} begins with {name}, so unless it is a view, each poll reads all of it",
                origin.unqualified_table
            ),
            format!("CREATE INDEX {index_name}_idx ON {table} ({quoted_column})"),
        ));
    }
    if column.is_nullable {
        let [count] =
            database.query_row(&format!("SELECT COUNT(*) FROM {table} WHERE {quoted_column} IS NULL")).await?;
        if let Ok(null_count @ 1..) = count.parse() {
            report.add_warning(Error::new(
                format!(
                    "{name} is NULL in {} of {}, and such a row is never sent",
                    text::format_count(null_count, "row"),
                    origin.unqualified_table
                ),
                "replace the NULL values, or set `sliderColumn` to a NOT NULL column",
            ));
        }
    }
    Ok(())
}

async fn check_newest_row(pager: &Pager, report: &mut Report) -> Result<()> {
    let is_timestamp = pager.value_type.is_time() && pager.value_type != SliderValueType::Date;
    let clock = pager.read_clock().await?;
    let Some(max_value) =
        pager.query_max_value(if is_timestamp { clock.now + TIME_ZONE_OFFSET_RANGE.end } else { MAX_BOUND }).await?
    else {
        report.add_note("the query has no rows yet");
        return Ok(());
    };
    let clock_offset = max_value - clock.now;
    match is_timestamp && TIME_ZONE_OFFSET_RANGE.contains(&clock_offset.abs()) {
        true if clock_offset > 0 => {
            report.add_warning(poll_diagnostics::create_clock_offset_warning("the newest row is", clock_offset))
        }
        true => {
            let Error { message, fix, .. } =
                poll_diagnostics::create_clock_offset_warning("the newest row is", clock_offset);
            report.add_note(format!("{message}, which is expected if the table has had no recent writes; {fix}"));
        }
        false => report.add_success(format!("the newest row has {}", pager.format_position(max_value))),
    }
    Ok(())
}

/// Sends the rows from `start` onward to `output`. Without a `start`, it begins with the oldest rows.
pub async fn preview_rows(settings: Arc<Settings>, chain: &TransformChain, output: &SourceSender) -> Result<()> {
    if !matches!(settings.mode, Mode::Column(_)) {
        return full_query::preview_rows(&settings, chain, output).await;
    }
    let pager = Pager::new(settings, chain, None).await?;
    let from = start::resolve_configured_start(&pager).await?.unwrap_or(MIN_BOUND);
    let temp_directory = std::env::temp_dir();
    let mut cursor = PageCursor::new(&pager, Span::from_lower_bound(from), &temp_directory);
    while let Some(page) = cursor.fetch_next_page().await? {
        for chunk in page.into_all_chunks() {
            output.send_rows(chunk?.batch).await?;
        }
    }
    Ok(())
}
