//! `rowcast receive`: an events API that accepts every request, for testing and benchmarking a configuration.

use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use serde_json::value::RawValue;
use tokio::net::TcpListener;

use super::exit_status::{CommandResult, ExitStatus};
use super::output::{print_diagnostic, print_raw_line};
use super::signals;
use crate::diagnostics::{Error, text};

const MAX_BODY_BYTES: usize = 64 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; port 0 selects a free port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: String,
    /// Count the events instead of printing them; GET on any path returns the counts as JSON
    #[arg(short, long)]
    quiet: bool,
}

#[derive(Default)]
struct ReceiverState {
    is_quiet: bool,
    request_count: AtomicU64,
    event_count: AtomicU64,
}

/// Serves until SIGTERM or SIGINT, then prints the event and request counts.
pub async fn run_command(args: Args) -> CommandResult {
    let stop = signals::create_stop_token()?;
    let (socket, address) = bind_socket(&args.listen).await?;
    print_diagnostic(format_args!("receiving at http://{address}/event"));
    let receiver = Arc::new(ReceiverState { is_quiet: args.quiet, ..ReceiverState::default() });
    let app =
        axum::routing::any(handle_request).layer(DefaultBodyLimit::max(MAX_BODY_BYTES)).with_state(receiver.clone());
    tokio::select! {
        _ = axum::serve(socket.tap_io(|tcp| _ = tcp.set_nodelay(true)), app) => {}
        () = show_progress(&receiver), if args.quiet => {}
        () = stop.cancelled() => {}
    }
    let event_count = receiver.event_count.load(Relaxed);
    let request_count = receiver.request_count.load(Relaxed);
    print_diagnostic(format_args!(
        "received {} in {}",
        text::format_count(event_count, "event"),
        text::format_count(request_count, "request")
    ));
    Ok(ExitStatus::Success)
}

async fn bind_socket(listen_address: &str) -> Result<(TcpListener, SocketAddr), Error> {
    let bind_result =
        TcpListener::bind(listen_address).await.and_then(|socket| socket.local_addr().map(|address| (socket, address)));
    bind_result.map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => Error::new(
            format!("{listen_address} is in use by another program"),
            "choose another port with --listen 127.0.0.1:PORT, and put it in the target's `url`",
        ),
        _ => Error::new(format!("cannot listen on {listen_address}: {error}"), "use an address such as 127.0.0.1:8080"),
    })
}

async fn handle_request(State(receiver): State<Arc<ReceiverState>>, method: Method, body: Bytes) -> Response {
    match method {
        Method::GET => {
            let event_count = receiver.event_count.load(Relaxed);
            let request_count = receiver.request_count.load(Relaxed);
            return axum::Json(serde_json::json!({ "events": event_count, "requests": request_count })).into_response();
        }
        Method::HEAD | Method::OPTIONS => {}
        _ => {
            receiver.request_count.fetch_add(1, Relaxed);
            visit_events(&body, |event| {
                receiver.event_count.fetch_add(1, Relaxed);
                if !receiver.is_quiet {
                    print_event(event);
                }
            });
        }
    }
    StatusCode::OK.into_response()
}

/// Splits `body`, which is a JSON document, a JSON array or JSON Lines. Any other content counts as one event.
fn visit_events(body: &[u8], mut visitor: impl FnMut(&[u8])) {
    let documents: Result<Vec<&RawValue>, _> = match body.trim_ascii() {
        [b'[', ..] => serde_json::from_slice(body),
        body if memchr::memchr(b'\n', body).is_none() => return visitor(body),
        body => serde_json::Deserializer::from_slice(body).into_iter().collect(),
    };
    match documents {
        Ok(documents) => documents.iter().for_each(|document| visitor(document.get().as_bytes())),
        Err(_) => visitor(body),
    }
}

/// Prints `event` on one line. On a terminal, control characters are escaped to prevent escape sequence injection.
fn print_event(event: &[u8]) {
    let line = String::from_utf8_lossy(event).replace(['\r', '\n'], " ");
    print_raw_line(
        if io::stdout().is_terminal() { text::escape_control_characters(&line) } else { line.as_str().into() }
            .as_bytes(),
    );
}

async fn show_progress(receiver: &ReceiverState) {
    let mut interval = tokio::time::interval(Duration::from_secs(1));
    let mut previous_count = 0;
    loop {
        interval.tick().await;
        let event_count = receiver.event_count.load(Relaxed);
        if event_count > previous_count {
            print_diagnostic(format_args!(
                "{}, {} in the last second",
                text::format_count(event_count, "event"),
                text::format_number(event_count - previous_count)
            ));
        }
        previous_count = event_count;
    }
}
