//! A mock HTTP API on loopback that records requests and responds through a replaceable handler.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Method, Response, Uri};
use axum::serve::ListenerExt;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::wait_until;

#[derive(Clone, Debug)]
pub struct RecordedRequest {
    pub method: String,
    /// The path, including the query string.
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub received_at: Instant,
    /// The response status. It is 0 while the handler runs.
    pub status: u16,
}

impl RecordedRequest {
    pub fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn get_body_text(&self) -> &str {
        std::str::from_utf8(&self.body).unwrap()
    }

    /// Parses the body as one JSON event, a JSON array of events, or JSON Lines.
    pub fn parse_events(&self) -> Vec<Value> {
        let documents = serde_json::Deserializer::from_slice(&self.body).into_iter::<Value>();
        documents
            .flat_map(|document| match document.unwrap() {
                Value::Array(events) => events,
                event => vec![event],
            })
            .collect()
    }
}

/// Withholds responses until the test releases them, which keeps their requests in flight.
#[derive(Default)]
pub struct ResponseGate(CancellationToken);

impl ResponseGate {
    pub fn release_responses(&self) {
        self.0.cancel();
    }
}

#[derive(Clone, Debug)]
pub struct MockResponse {
    status_code: u16,
    headers: Vec<(String, String)>,
    body_bytes: Vec<u8>,
    delay: Duration,
    gate: Option<CancellationToken>,
    should_disconnect: bool,
}

impl MockResponse {
    pub fn new_ok() -> Self {
        Self::from_status(200)
    }

    pub fn from_status(status_code: u16) -> Self {
        Self {
            status_code,
            headers: Vec::new(),
            body_bytes: Vec::new(),
            delay: Duration::ZERO,
            gate: None,
            should_disconnect: false,
        }
    }

    pub fn with_body(self, body: impl ToString) -> Self {
        self.with_body_bytes(body.to_string().into_bytes())
    }

    pub fn with_body_bytes(self, body_bytes: Vec<u8>) -> Self {
        Self { body_bytes, ..self }
    }

    pub fn with_header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.push((name.to_owned(), value.to_string()));
        self
    }

    /// Sends the response after `delay`. The request is still recorded immediately.
    pub fn with_delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Sends the response once `gate` releases it. The request is still recorded immediately.
    pub fn with_gate(self, gate: &ResponseGate) -> Self {
        Self { gate: Some(gate.0.clone()), ..self }
    }

    /// Closes the connection partway through the response body.
    pub fn with_disconnect(self) -> Self {
        Self { should_disconnect: true, ..self }
    }
}

type RequestHandler = Box<dyn FnMut(&RecordedRequest) -> MockResponse + Send>;

struct ServerState {
    handler: RequestHandler,
    requests: Vec<RecordedRequest>,
    event_count: usize,
}

pub struct MockApi {
    pub port: u16,
    state: Arc<Mutex<ServerState>>,
    _shutdown_sender: tokio::sync::oneshot::Sender<()>,
}

impl MockApi {
    /// Starts a server that returns status 200 for every request.
    pub fn new() -> Self {
        Self::with_handler(|_| MockResponse::new_ok())
    }

    pub fn with_handler(handler: impl FnMut(&RecordedRequest) -> MockResponse + Send + 'static) -> Self {
        Self::with_port(0, handler)
    }

    pub fn with_port(port: u16, handler: impl FnMut(&RecordedRequest) -> MockResponse + Send + 'static) -> Self {
        let socket = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
        socket.set_nonblocking(true).unwrap();
        let port = socket.local_addr().unwrap().port();
        let state =
            Arc::new(Mutex::new(ServerState { handler: Box::new(handler), requests: Vec::new(), event_count: 0 }));
        let handler_state = state.clone();
        let fallback_handler =
            move |method, uri, headers, body| handle_request(handler_state.clone(), method, uri, headers, body);
        let app = axum::Router::new().fallback(fallback_handler).layer(axum::extract::DefaultBodyLimit::disable());
        let (_shutdown_sender, shutdown_receiver) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let socket = tokio::net::TcpListener::from_std(socket).unwrap().tap_io(|tcp| _ = tcp.set_nodelay(true));
                tokio::select! {
                    _ = axum::serve(socket, app) => {}
                    _ = shutdown_receiver => {}
                }
            });
        });
        Self { port, state, _shutdown_sender }
    }

    /// Replaces the handler for subsequent requests.
    pub fn set_handler(&self, handler: impl FnMut(&RecordedRequest) -> MockResponse + Send + 'static) {
        self.state.lock().unwrap().handler = Box::new(handler);
    }

    pub fn get_base_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn get_url(&self) -> String {
        format!("{}/event", self.get_base_url())
    }

    /// Returns a `target` block for this API that includes `settings`.
    pub fn build_target_block(&self, settings: &str) -> String {
        format!("target {{\n url = \"{}\"\n {settings}\n}}\n", self.get_url())
    }

    pub fn get_requests(&self) -> Vec<RecordedRequest> {
        self.state.lock().unwrap().requests.clone()
    }

    /// Returns the events of all requests that received a 2xx status, in arrival order.
    pub fn get_accepted_events(&self) -> Vec<Value> {
        self.get_requests()
            .iter()
            .filter(|request| request.status / 100 == 2)
            .flat_map(RecordedRequest::parse_events)
            .collect()
    }

    /// Returns the string at the JSON pointer `pointer`, such as `/data/id`, in each accepted event.
    pub fn get_event_values(&self, pointer: &str) -> Vec<String> {
        let get_text = |event: &Value| event.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
        self.get_accepted_events().iter().map(get_text).collect()
    }

    /// Returns the number of accepted events.
    pub fn get_event_count(&self) -> usize {
        self.state.lock().unwrap().event_count
    }

    #[track_caller]
    pub fn wait_for_events(&self, event_count: usize) {
        wait_until(&format!("{event_count} events arrive"), || self.get_event_count() >= event_count);
    }
}

async fn handle_request(
    state: Arc<Mutex<ServerState>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response<Body> {
    // `rowcast check` probes the target with OPTIONS, which contains no rows.
    if method == Method::OPTIONS {
        return Response::new(Body::empty());
    }
    let mock_response = {
        let path = uri.path_and_query().map_or(String::new(), ToString::to_string);
        let mut request =
            RecordedRequest { method: method.to_string(), path, headers, body, received_at: Instant::now(), status: 0 };
        let mut state = state.lock().unwrap();
        let mock_response = (state.handler)(&request);
        request.status = mock_response.status_code;
        if mock_response.status_code / 100 == 2 {
            state.event_count += count_events(&request.body);
        }
        state.requests.push(request);
        mock_response
    };
    if !mock_response.delay.is_zero() {
        tokio::time::sleep(mock_response.delay).await;
    }
    if let Some(gate) = &mock_response.gate {
        gate.cancelled().await;
    }
    let mut response = Response::builder().status(mock_response.status_code);
    for (name, value) in mock_response.headers {
        response = response.header(name, value);
    }
    let failing_stream = futures_util::stream::iter([Ok("{"), Err(std::io::Error::other("injected disconnect"))]);
    response
        .body(if mock_response.should_disconnect {
            Body::from_stream(failing_stream)
        } else {
            mock_response.body_bytes.into()
        })
        .unwrap()
}

fn count_events(body: &[u8]) -> usize {
    match serde_json::from_slice::<Vec<serde::de::IgnoredAny>>(body) {
        Ok(events) => events.len(),
        Err(_) => body.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()).count(),
    }
}
