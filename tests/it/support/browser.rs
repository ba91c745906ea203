//! A WebDriver client that controls a real Chromium.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::http::{self, HttpResponse};
use super::wait_until;

/// The only domain that the browser can resolve. It resolves to loopback, which simulates DNS rebinding.
pub const CROSS_SITE_DOMAIN: &str = "other-site.test";

pub struct Browser {
    port: u16,
    session_path: String,
}

fn read_env_variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run scripts/test.sh"))
}

impl Browser {
    pub fn start_session() -> Self {
        let resolver =
            format!("--host-resolver-rules=MAP {CROSS_SITE_DOMAIN} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--hide-scrollbars",
            &resolver,
        ];
        if rustix::process::geteuid().is_root() {
            flags.push("--no-sandbox");
        }
        let capabilities = json!({ "capabilities": { "alwaysMatch": {
            "goog:chromeOptions": { "binary": read_env_variable("ROWCAST_TEST_CHROMIUM"), "args": flags },
            "goog:loggingPrefs": { "browser": "SEVERE" },
        }}});
        let port = read_env_variable("ROWCAST_TEST_WEBDRIVER_PORT").parse().unwrap();
        let response =
            HttpResponse::from_stream(http::send_request(port, "POST /session", &[], &capabilities.to_string()))
                .assert_status(200)
                .parse_json();
        Self { port, session_path: format!("/session/{}", response["value"]["sessionId"].as_str().unwrap()) }
    }

    #[track_caller]
    pub fn post_command(&self, path: &str, body: Value) -> Value {
        let request_line = format!("POST {}{path}", self.session_path);
        HttpResponse::from_stream(http::send_request(self.port, &request_line, &[], &body.to_string()))
            .assert_status(200)
            .parse_json()["value"]
            .take()
    }

    fn run_devtools_command(&self, command: &str, params: Value) -> Value {
        self.post_command("/goog/cdp/execute", json!({ "cmd": command, "params": params }))
    }

    pub fn open_url(&self, url: &str) {
        self.post_command("/url", json!({ "url": url }));
    }

    /// Evaluates the JavaScript `expression`, and awaits the result if it is a promise.
    #[track_caller]
    pub fn evaluate_expression(&self, expression: &str) -> Value {
        self.post_command("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// Returns the text of the visible elements that match `selector`.
    pub fn get_visible_text(&self, selector: &str) -> String {
        let visible_elements =
            format!("[...document.querySelectorAll({})].filter(e => e.checkVisibility())", json!(selector));
        self.evaluate_expression(&format!("{visible_elements}.map(e => e.innerText).join('\\n')"))
            .as_str()
            .unwrap()
            .to_owned()
    }

    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, text: &str) {
        wait_until(&format!("{selector} shows {text:?}"), || self.get_visible_text(selector).contains(text));
    }

    #[track_caller]
    fn find_element(&self, selector: &str) -> String {
        let element = self.post_command("/element", json!({ "using": "css selector", "value": selector }));
        format!("/element/{}", element.as_object().unwrap().values().next().unwrap().as_str().unwrap())
    }

    #[track_caller]
    pub fn click_element(&self, selector: &str) {
        self.post_command(&format!("{}/click", self.find_element(selector)), json!({}));
    }

    #[track_caller]
    pub fn type_text(&self, selector: &str, text: &str) {
        self.post_command(&format!("{}/value", self.find_element(selector)), json!({ "text": text }));
    }

    /// Returns the console errors logged since the previous call.
    pub fn take_console_errors(&self) -> Vec<String> {
        let entries = self.post_command("/se/log", json!({ "type": "browser" }));
        entries.as_array().unwrap().iter().map(|entry| entry["message"].as_str().unwrap().to_owned()).collect()
    }

    /// `scheme` is `light` or `dark`. A `width` below 600 enables mobile emulation.
    pub fn emulate_screen(&self, width: u32, scheme: &str) {
        let screen = json!({ "width": width, "height": 800, "deviceScaleFactor": 1.5, "mobile": width < 600 });
        self.run_devtools_command("Emulation.setDeviceMetricsOverride", screen);
        let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
        self.run_devtools_command("Emulation.setEmulatedMedia", json!({ "features": features }));
    }

    /// Returns a PNG image of the full page.
    pub fn capture_screenshot(&self) -> Vec<u8> {
        let clip =
            self.evaluate_expression("{ x: 0, y: 0, scale: 1, width: innerWidth, height: document.body.scrollHeight }");
        let screenshot =
            self.run_devtools_command("Page.captureScreenshot", json!({ "captureBeyondViewport": true, "clip": clip }));
        BASE64_STANDARD.decode(screenshot["data"].as_str().unwrap()).unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        HttpResponse::from_stream(http::send_request(self.port, &format!("DELETE {}", self.session_path), &[], ""));
    }
}
