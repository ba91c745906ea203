//! Compares the default settings with sequential requests, against Orion and Unomi mocks with 5 ms of latency.

use std::sync::LazyLock;

use crate::data;
use crate::receiver::{ReceiverConfig, RequestHandler};
use crate::runner::{compare_cases, report_rate_ratio};
use crate::setup::ListenerSetup;

const SEQUENTIAL_ROW_COUNT: usize = 300;

/// Each new profile requires three requests: a search, a load and a save.
fn handle_unomi_request(request: &[u8]) -> (usize, &'static [u8]) {
    const PROPERTY_TYPES: &str = r#"[{"metadata":{"id":"email"},"type":"email"},{"metadata":{"id":"age"},"type":"integer"},
                            {"metadata":{"id":"firstName"},"type":"string"}]"#;
    static RESPONSES: LazyLock<[String; 3]> = LazyLock::new(|| {
        [PROPERTY_TYPES, r#"{"list":[],"totalSize":0}"#, r#"{"itemId":"a","properties":{}}"#]
            .map(|body| format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len()))
    });
    let [types_response, search_response, profile_response] = &*RESPONSES;
    match request {
        _ if request.starts_with(b"GET /event/cxs/profiles/properties/") => (0, types_response.as_bytes()),
        _ if request.starts_with(b"POST /event/cxs/profiles/search") => (0, search_response.as_bytes()),
        _ if request.starts_with(b"POST") => (1, profile_response.as_bytes()),
        _ => (0, b"HTTP/1.1 204 No Content\r\n\r\n"),
    }
}

fn handle_orion_request(request: &[u8]) -> (usize, &'static [u8]) {
    (memchr::memmem::find_iter(request, b"\"email\"").count(), b"HTTP/1.1 204 No Content\r\n\r\n")
}

fn compare_with_sequential_requests(
    row_count: usize,
    target: &str,
    mapper: &str,
    sequential_settings: &str,
    handler: RequestHandler,
) {
    let create_setup = |row_count| {
        let mut setup = ListenerSetup::from_files(&data::create_csv(row_count)).with_mapper(mapper.to_owned());
        setup.target = format!("url = \"URL\", {target}");
        setup
    };
    let sequential_case = create_setup(SEQUENTIAL_ROW_COUNT)
        .with_target_settings(sequential_settings)
        .into_case("sequential requests")
        .with_row_count(SEQUENTIAL_ROW_COUNT);
    let receiver_config = ReceiverConfig { handler: Some(handler), ..ReceiverConfig::with_delay_ms(5) };
    report_rate_ratio(
        &compare_cases(
            row_count,
            receiver_config,
            [create_setup(row_count).into_case("default settings"), sequential_case],
        ),
        20.0,
    );
}

pub fn measure_orion() {
    let mapper = "entity-mapper.id { type = name, value = id }";
    compare_with_sequential_requests(
        300_000,
        "type = orion",
        mapper,
        "concurrency = 1, batch.size = 1",
        handle_orion_request,
    );
}

pub fn measure_unomi() {
    let mapper = "profile-mapper { mapping { email = email, firstName = name, age = age }, mergingProperty = email }";
    compare_with_sequential_requests(
        40_000,
        "type = unomi, user = karaf, password = karaf",
        mapper,
        "concurrency = 1",
        handle_unomi_request,
    );
}
