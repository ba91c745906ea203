//! Progress indicators for reading a file. They are drawn only on a terminal.

use std::path::Path;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::diagnostics::{Monitor, text};

const BAR_RESOLUTION: u64 = 1000;
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

fn apply_style(bar: ProgressBar, template: &str, file: &Path) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is a constant");
    let name = text::escape_control_characters(&file.file_name().unwrap_or_default().to_string_lossy()).into_owned();
    bar.with_style(style).with_prefix(name).with_finish(ProgressFinish::AndClear)
}

/// Creates a bar that is labelled with the name of `file`, and is cleared when it finishes.
pub fn create_bar(file: &Path) -> ProgressBar {
    apply_style(ProgressBar::new(BAR_RESOLUTION), "{bar:30} {percent:>3}% {prefix} {wide_msg}", file)
}

/// Creates an indicator for an operation of unknown duration, such as finding the first rows of a workbook.
pub fn create_spinner(file: &Path) -> ProgressBar {
    let spinner = apply_style(ProgressBar::new_spinner(), "{spinner} reading {prefix}, {elapsed}", file);
    spinner.tick();
    spinner.enable_steady_tick(REDRAW_INTERVAL);
    spinner
}

/// Updates `bar` with the delivered fraction of the file, which lags the fraction that was read. Never returns.
pub async fn track_progress(bar: &ProgressBar, monitor: &Monitor) {
    loop {
        let (read_fraction, acknowledged_count, backlog_count, rate) = {
            let status = monitor.lock_status();
            let read_fraction = status.progress.as_ref().and_then(|progress| progress.fraction);
            (read_fraction.unwrap_or(1.0), status.counts.get_total(), status.backlog_row_count, status.rows_per_second)
        };
        let delivered_fraction =
            read_fraction * acknowledged_count as f64 / (acknowledged_count + backlog_count).max(1) as f64;
        bar.set_position(bar.position().max((delivered_fraction * BAR_RESOLUTION as f64) as u64));
        bar.set_message(format!(
            "{}, {} a second",
            text::format_count(acknowledged_count, "row"),
            text::format_number(rate as u64)
        ));
        tokio::time::sleep(REDRAW_INTERVAL).await;
    }
}
