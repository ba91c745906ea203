//! Named points next to each durable write, at which a crash test kills the process.
//!
//! With the Cargo feature `failpoints`, `ROWCAST_FAILPOINT=NAME:N` kills the process when it reaches `NAME` for the Nth
//! time. Without the feature, a failpoint compiles to nothing.

/// Declares a failpoint. Each name is unique, and has a crash test in `tests/it/failpoints`.
macro_rules! check_failpoint {
    ($name:literal) => {
        #[cfg(feature = "failpoints")]
        $crate::runtime::failpoint::kill_process_if_selected($name);
    };
}
pub(crate) use check_failpoint;

/// Uses SIGKILL, so that no destructor runs and no buffer is flushed. Panics if `ROWCAST_FAILPOINT` is invalid.
#[cfg(feature = "failpoints")]
pub(crate) fn kill_process_if_selected(name: &str) {
    use std::sync::atomic::{AtomicU64, Ordering};

    use rustix::process::{Signal, getpid, kill_process};

    static HIT_COUNT: AtomicU64 = AtomicU64::new(0);

    let Ok(selection) = std::env::var("ROWCAST_FAILPOINT") else { return };
    let (selected_name, occurrence): (_, u64) = selection
        .split_once(':')
        .and_then(|(selected_name, occurrence)| Some((selected_name, occurrence.parse().ok()?)))
        .expect("ROWCAST_FAILPOINT must have the form NAME:OCCURRENCE");
    if name == selected_name && HIT_COUNT.fetch_add(1, Ordering::Relaxed) + 1 == occurrence {
        eprintln!("failpoint {selection} fired");
        kill_process(getpid(), Signal::KILL).expect("a process can signal itself");
    }
}
