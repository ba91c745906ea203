//! A mock API that only counts events. It shares CPUs with the measured process, so it does minimal work.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const SUCCESS_RESPONSE: &[u8] =
    b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 7\r\n\r\n{\"a\":1}";
const RATE_LIMIT_RESPONSE: &[u8] = b"HTTP/1.1 429 Too Many Requests\r\ncontent-length: 0\r\n\r\n";

pub type RequestHandler = fn(&[u8]) -> (usize, &'static [u8]);

#[derive(Clone, Copy, Default)]
pub struct ReceiverConfig {
    pub delay: Duration,
    /// The maximum number of in-flight requests. Further requests receive status 429.
    pub capacity: Option<usize>,
    pub should_record_arrivals: bool,
    /// Emulates another API: returns the event count of a request and the complete HTTP response.
    pub handler: Option<RequestHandler>,
}

impl ReceiverConfig {
    pub fn with_delay_ms(delay_ms: u64) -> Self {
        Self { delay: Duration::from_millis(delay_ms), ..Self::default() }
    }
}

#[derive(Default)]
pub struct ReceiverStatistics {
    pub event_count: usize,
    pub request_count: usize,
    pub rejected_count: usize,
    pub last_event_time: Option<Instant>,
    /// The arrival time of each event, if `should_record_arrivals` is set.
    pub arrival_times: Vec<Instant>,
    in_flight_count: usize,
}

pub struct Receiver {
    pub url: String,
    statistics: Arc<Mutex<ReceiverStatistics>>,
    _shutdown_sender: tokio::sync::oneshot::Sender<()>,
}

impl Receiver {
    pub fn start_server(config: ReceiverConfig) -> Self {
        let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::listen(&socket, 1024).unwrap();
        socket.set_nonblocking(true).unwrap();
        let url = format!("http://{}/event", socket.local_addr().unwrap());
        let statistics = Arc::<Mutex<ReceiverStatistics>>::default();
        let (_shutdown_sender, shutdown_receiver) = tokio::sync::oneshot::channel();
        let shared_statistics = statistics.clone();
        let accept_loop = async move {
            let socket = TcpListener::from_std(socket).unwrap();
            while let Ok((stream, _)) = socket.accept().await {
                tokio::spawn(serve_connection(stream, config, shared_statistics.clone()));
            }
        };
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.spawn(accept_loop);
            _ = runtime.block_on(shutdown_receiver);
        });
        Self { url, statistics, _shutdown_sender }
    }

    pub fn lock_statistics(&self) -> MutexGuard<'_, ReceiverStatistics> {
        self.statistics.lock().unwrap()
    }
}

/// Returns the lengths of a request's head and body, or `None` if `bytes` does not contain the complete head.
fn parse_request_lengths(bytes: &[u8]) -> Option<(usize, usize)> {
    let mut headers = [httparse::EMPTY_HEADER; 24];
    let mut request = httparse::Request::new(&mut headers);
    let httparse::Status::Complete(head_length) = request.parse(bytes).unwrap() else { return None };
    let length_header = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    Some((head_length, length_header.map_or(0, |header| str::from_utf8(header.value).unwrap().parse().unwrap())))
}

async fn serve_connection(
    mut stream: TcpStream,
    config: ReceiverConfig,
    statistics: Arc<Mutex<ReceiverStatistics>>,
) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let event_finder = memchr::memmem::Finder::new(b"\"sessionId\"");
    let mut buffer = Vec::with_capacity(8192);
    while stream.read_buf(&mut buffer).await? > 0 {
        let Some((head_length, body_length)) = parse_request_lengths(&buffer) else { continue };
        buffer.reserve((head_length + body_length).saturating_sub(buffer.len()));
        if buffer.len() < head_length + body_length {
            continue;
        }
        let (event_count, response) = match config.handler {
            Some(handler) => handler(&buffer),
            None => (event_finder.find_iter(&buffer[head_length..]).count(), SUCCESS_RESPONSE),
        };
        buffer.clear();
        let is_admitted = {
            let mut statistics = statistics.lock().unwrap();
            let is_admitted = config.capacity.is_none_or(|capacity| statistics.in_flight_count < capacity);
            statistics.request_count += 1;
            *(if is_admitted { &mut statistics.in_flight_count } else { &mut statistics.rejected_count }) += 1;
            is_admitted
        };
        if !config.delay.is_zero() {
            // The timer rounds up to the next millisecond.
            tokio::time::sleep(config.delay - Duration::from_micros(500)).await;
        }
        if is_admitted {
            let (mut statistics, now) = (statistics.lock().unwrap(), Instant::now());
            statistics.in_flight_count -= 1;
            statistics.event_count += event_count;
            statistics.last_event_time = Some(now);
            if config.should_record_arrivals {
                statistics.arrival_times.extend(std::iter::repeat_n(now, event_count));
            }
        }
        stream.write_all(if is_admitted { response } else { RATE_LIMIT_RESPONSE }).await?;
    }
    Ok(())
}
