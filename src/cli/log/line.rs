//! Formats each event as one line: `2027-01-04 09:00:00.123+03:00 INFO  orders: 12 rows sent in 40 ms`.

use std::fmt::{Debug, Write};
use std::sync::RwLock;

use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::diagnostics::{secret, text};

/// Bounds the size of a line, regardless of the content of an input file or a server response.
const MAX_MESSAGE_LENGTH: usize = 8000;

static LEVEL: RwLock<Level> = RwLock::new(Level::INFO);

/// Applies immediately to all threads.
pub fn set_level(level: Level) {
    *LEVEL.write().unwrap_or_else(|poisoned| poisoned.into_inner()) = level;
}

/// Installs a global subscriber that passes each formatted line, including its newline, to `write_line`.
pub fn install_subscriber(write_line: impl Fn(&str) + Send + Sync + 'static) {
    _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(LineLayer(write_line)));
}

/// Returns the level and the message of a formatted `line`, or `None` if it has another format.
pub fn split_line(line: &str) -> Option<(&str, &str)> {
    let mut parts = line.splitn(4, ' ').skip(2);
    Some((parts.next()?, parts.next()?.trim_start()))
}

struct LineLayer<W>(W);

impl<S: Subscriber, W: Fn(&str) + 'static> Layer<S> for LineLayer<W> {
    /// Disables library events, because their statements, URLs and headers contain row data and secrets. Library
    /// errors are still reported, through return values.
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if is_from_this_crate(metadata) { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        is_from_this_crate(metadata) && LEVEL.read().is_ok_and(|level| *metadata.level() <= *level)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        // Redact first, because a truncated or escaped secret would no longer match.
        let message = secret::redact_secrets(message);
        let time = chrono::Local::now().format("%Y-%m-%d %H:%M:%S%.3f%:z");
        let level = event.metadata().level().as_str();
        self.0(&format!(
            "{time} {level:<5} {}\n",
            text::escape_control_characters(&text::truncate_text(&message, MAX_MESSAGE_LENGTH))
        ));
    }
}

fn is_from_this_crate(metadata: &Metadata<'_>) -> bool {
    metadata.target().split("::").next() == Some(env!("CARGO_CRATE_NAME"))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::diagnostics::Secret;

    #[test]
    fn events_are_single_truncated_redacted_lines_and_library_events_are_dropped() {
        Secret::new("line\nsecret");
        let (sender, lines) = mpsc::channel();
        let layer = LineLayer(move |line: &str| sender.send(line.to_owned()).unwrap());
        tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
            tracing::error!(target: "sqlx::query", "SELECT 1");
            tracing::debug!("below the level");
            tracing::warn!("got line\nsecret\n\u{1b}[2J");
            tracing::info!("{}", "x".repeat(100_000));
        });
        let lines: Vec<String> = lines.try_iter().collect();
        assert_eq!(split_line(&lines[0]), Some(("WARN", "got ***\\n\\u{1b}[2J\n")));
        assert!(lines.len() == 2 && lines[1].len() < MAX_MESSAGE_LENGTH + 50);
    }
}
