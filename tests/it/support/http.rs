//! A minimal HTTP client for loopback that gives tests full control of the request headers.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use super::WAIT_TIMEOUT;
use super::environment::TestEnvironment;

#[derive(Debug)]
pub struct HttpResponse {
    pub status: u16,
    headers: Vec<(String, String)>,
    pub body: String,
}

impl HttpResponse {
    pub fn from_stream(stream: TcpStream) -> Self {
        let mut reader = BufReader::new(stream);
        let head: Vec<String> =
            reader.by_ref().lines().map(Result::unwrap).take_while(|head_line| !head_line.is_empty()).collect();
        let fields = head[1..].iter().filter_map(|line| line.split_once(':'));
        let mut response = Self {
            status: head[0].split(' ').nth(1).unwrap().parse().unwrap(),
            headers: fields.map(|(name, value)| (name.to_lowercase(), value.trim().to_owned())).collect(),
            body: String::new(),
        };
        reader
            .take(response.get_header("content-length").parse().unwrap_or(0))
            .read_to_string(&mut response.body)
            .unwrap();
        response
    }

    pub fn get_header(&self, name: &str) -> &str {
        self.headers.iter().find(|(header_name, _)| header_name == name).map_or("", |(_, value)| value)
    }

    #[track_caller]
    pub fn assert_status(self, expected_status: u16) -> Self {
        assert_eq!(self.status, expected_status, "{}", self.body);
        self
    }

    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

pub fn open_connection(port: u16) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    stream
}

/// Sends `request_line`, such as `GET /path`. Adds `Host` and `Content-Length` unless `headers` contains them.
pub fn send_request(port: u16, request_line: &str, headers: &[(&str, &str)], body: &str) -> TcpStream {
    let (host, length) = (format!("127.0.0.1:{port}"), body.len().to_string());
    let default_headers = [("Host", host.as_str()), ("Content-Length", length.as_str())];
    let default_headers =
        default_headers.iter().filter(|(name, _)| headers.iter().all(|(header_name, _)| header_name != name));
    let head: String = default_headers.chain(headers).map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let mut stream = open_connection(port);
    stream.write_all(format!("{request_line} HTTP/1.1\r\n{head}\r\n{body}").as_bytes()).unwrap();
    stream
}

/// Returns an `admin` block that listens on an ephemeral port and includes `settings`.
pub fn build_admin_block(settings: &str) -> String {
    format!("admin {{\n listen = \"127.0.0.1:0\"\n {settings}\n}}\n")
}

/// A client for a running agent's admin server. Like a user, it reads the port from the log and the token from disk.
pub struct AdminClient {
    pub port: u16,
    pub token: String,
}

impl AdminClient {
    pub fn from_environment(environment: &TestEnvironment) -> Self {
        let log = environment.read_log();
        let (_, suffix) = log
            .rsplit_once("the status page is at http://127.0.0.1:")
            .expect("the log must contain the status page URL");
        let port = suffix.split('/').next().unwrap().parse().unwrap();
        Self { port, token: environment.read_file("state/admin-token").trim().to_owned() }
    }

    pub fn get_url(&self) -> String {
        format!("http://127.0.0.1:{}/", self.port)
    }

    /// Sends a request without the bearer token.
    pub fn send_unauthenticated_request(&self, request_line: &str, headers: &[(&str, &str)]) -> HttpResponse {
        HttpResponse::from_stream(send_request(self.port, request_line, headers, ""))
    }

    pub fn start_request(&self, request_line: &str, headers: &[(&str, &str)]) -> TcpStream {
        let bearer = format!("Bearer {}", self.token);
        send_request(self.port, request_line, &[headers, &[("Authorization", &bearer)]].concat(), "")
    }

    pub fn send_request(&self, request_line: &str) -> HttpResponse {
        HttpResponse::from_stream(self.start_request(request_line, &[]))
    }

    /// Returns the first entry of `GET /api/listeners`.
    pub fn get_first_listener(&self) -> Value {
        self.send_request("GET /api/listeners").assert_status(200).parse_json()["listeners"][0].clone()
    }

    #[track_caller]
    pub fn wait_for_field(&self, field: &str, value: impl Into<Value>) {
        let value = value.into();
        super::wait_until(&format!("{field} is {value}"), || self.get_first_listener()[field] == value);
    }
}
