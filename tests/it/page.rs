//! The status page, in real Chromium.

use std::path::Path;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::support::api::{MockApi, MockResponse};
use crate::support::browser::{Browser, CROSS_SITE_DOMAIN};
use crate::support::environment::TestEnvironment;
use crate::support::http::{AdminClient, build_admin_block};
use crate::support::{rows, wait_until};

const ENTER_KEY: &str = "\u{e007}";
const MARKUP: &str = "<img src=x onerror=window.ran=1><b>bold</b>";

fn open_authenticated_browser(admin: &AdminClient) -> Browser {
    let browser = Browser::start_session();
    browser.emulate_screen(1180, "light");
    browser.open_url(&admin.get_url());
    browser.type_text(".sign-in input", &format!("{}{ENTER_KEY}", admin.token));
    browser.wait_for_text(".health", "listener");
    browser
}

#[test]
fn page_requires_token_then_displays_and_controls_listener() {
    let api = MockApi::new();
    let environment = rows::create_rows_environment(
        &format!("{}{}name = \"a/b ?#\"", api.build_target_block(""), build_admin_block("")),
        1200,
        50,
    );
    let agent = environment.start_agent();
    let admin = AdminClient::from_environment(&environment);
    let browser = Browser::start_session();
    browser.open_url(&admin.get_url());
    browser.type_text(".sign-in input", &format!("not the töken{ENTER_KEY}"));
    browser.wait_for_text(".sign-in", "The token is invalid");
    assert_eq!((browser.get_visible_text("main"), browser.take_console_errors().len()), (String::new(), 1));

    browser.type_text(".sign-in input", &format!("{}{ENTER_KEY}", admin.token));
    browser.wait_for_text(".health", "Everything is running");
    browser.wait_for_text(".files", "1,200 sent");
    browser.wait_for_text(".stage:last-child", &api.get_url());
    let height_script = "document.querySelector('.plot .line').getBBox().height";
    wait_until("the plot shows the throughput peak", || {
        browser.evaluate_expression(height_script).as_f64() > Some(50.0)
    });

    browser.click_element(".pause");
    browser.wait_for_text(".state", "Paused");
    assert_eq!(environment.get_listener_status()["state"], "paused");
    environment.write_file("in/more.csv", rows::build_user_csv(1200..1234, 5));
    browser.open_url(&admin.get_url());
    browser.wait_for_text(".pause", "Resume");
    browser.click_element(".pause");
    browser.wait_for_text(".totals .sent", "1,234");
    browser.click_element(".poll");
    browser.wait_for_text(".outcome", "Poll requested");
    assert_eq!(browser.take_console_errors(), [""; 0]);
    let origins_script =
        "[...new Set(performance.getEntriesByType('resource').map(e => new URL(e.name).origin + '/'))]";
    assert_eq!(browser.evaluate_expression(origins_script), json!([admin.get_url()]));

    agent.stop_process();
    browser.wait_for_text(".health", "The agent does not respond");
    browser.click_element(".sign-out");
    browser.wait_for_text(".sign-in", "Enter the admin token");
    assert_eq!(browser.evaluate_expression("sessionStorage.length"), 0);
}

#[test]
fn dead_letters_render_as_text_and_are_replayed_or_dropped() {
    let api = MockApi::with_handler(|request| {
        if rows::parse_event_ids(request)[0] < 6 {
            MockResponse::new_ok()
        } else {
            MockResponse::from_status(422).with_body(MARKUP)
        }
    });
    let environment =
        TestEnvironment::new(&rows::build_rows_listener(&(api.build_target_block("") + &build_admin_block(""))));
    let lines: String = (0..12).map(|id| format!("{id},u,{MARKUP}\n")).collect();
    environment.write_file("in/<img src=x>.csv", format!("id,user,<b>note</b>\n{lines}"));
    let _agent = environment.start_agent();
    let admin = AdminClient::from_environment(&environment);
    admin.wait_for_field("deadLetters", 6);
    let browser = open_authenticated_browser(&admin);
    browser.wait_for_text(".dead-letters summary", MARKUP);
    browser.wait_for_text(".files", "<img src=x>.csv");
    browser.click_element(".dead-letters .next");
    wait_until("the second page is displayed", || {
        browser.evaluate_expression("document.querySelectorAll('.dead-letters li').length") == 2
    });
    browser.click_element(".dead-letters summary");
    browser.wait_for_text(".row", &format!("10\nuser\nu\n<b>note</b>\n{MARKUP}"));
    assert_eq!(
        browser.evaluate_expression("[window.ran, document.querySelector('main img, .lists b')]"),
        json!([null, null])
    );

    api.set_handler(|request| {
        if rows::parse_event_ids(request) == [11] { MockResponse::from_status(422) } else { MockResponse::new_ok() }
    });
    browser.click_element(".replay");
    browser.wait_for_text(".outcome", "Replayed: 5 sent, 1 dead-lettered again.");
    rows::assert_ids_delivered_once(&api, 0..11);
    browser.wait_for_text(".dead-letters h3", "Dead letters 1");
    browser.click_element(".drop");
    browser.post_command("/alert/dismiss", json!({}));
    assert_eq!(environment.list_dead_letters().len(), 1);
    browser.click_element(".drop");
    browser.post_command("/alert/accept", json!({}));
    browser.wait_for_text(".outcome", "Dropped 1 row.");
    wait_until("the dead letter list is empty", || browser.get_visible_text(".dead-letters").is_empty());
    assert_eq!((environment.list_dead_letters().len(), browser.take_console_errors()), (0, vec![]));
}

#[test]
fn authentication_error_appears_in_all_outputs_without_secret() {
    let secret = "the-wrong-app-secret";
    let encoded_credentials = BASE64_STANDARD.encode(format!("shop:{secret}"));
    // The mock echoes the credentials in its error response, as some real APIs do.
    let api = MockApi::with_handler(move |request| {
        MockResponse::from_status(401).with_body(format!("{secret} in {}", request.get_header("authorization")))
    });
    let settings = api.build_target_block("appId = shop, appSecret = ${APP_SECRET}") + &build_admin_block("");
    let environment = rows::create_rows_environment(&settings, 3, 1).with_env("APP_SECRET", secret);
    let agent = environment.start_agent();
    let admin = AdminClient::from_environment(&environment);
    let browser = open_authenticated_browser(&admin);
    browser.wait_for_text(".health", "rows needs attention");
    browser.wait_for_text(".health", "401 Unauthorized");
    browser.wait_for_text(".failing", &api.get_url());
    browser.wait_for_text(".notice", "began");
    environment.wait_for_log("returned 401");

    let status = environment
        .run_command(&["status"])
        .assert_exit_code(1)
        .assert_output_contains("rows: holding")
        .get_combined_output();
    let mut outputs = vec![
        browser.get_visible_text(".notice"),
        status,
        environment.read_log(),
        admin.send_request("GET /api/listeners").body,
    ];
    outputs.push(environment.run_command(&["status", "--json"]).assert_exit_code(1).get_combined_output());
    let unauthenticated_outputs = [
        admin.send_unauthenticated_request("GET /healthz", &[]).assert_status(503).body,
        admin.send_unauthenticated_request("GET /metrics", &[]).assert_status(200).body,
    ];
    agent.stop_process();
    outputs.push(environment.run_command(&["status"]).get_combined_output());
    for output in &outputs {
        assert!(output.contains("401 Unauthorized") && output.contains("appSecret"), "{output}");
    }
    outputs.extend([
        browser.evaluate_expression("document.body.outerHTML").to_string(),
        environment.read_file("stderr.txt"),
        unauthenticated_outputs.concat(),
    ]);
    for output in outputs {
        assert!(
            [secret, &encoded_credentials, &admin.token].iter().all(|credential| !output.contains(credential)),
            "{output}"
        );
    }
}

#[test]
fn other_origin_cannot_read_frame_or_control_page() {
    let api = MockApi::new();
    let environment = rows::create_rows_environment(&(api.build_target_block("") + &build_admin_block("")), 1, 1);
    let _agent = environment.start_agent();
    let admin = AdminClient::from_environment(&environment);
    let browser = open_authenticated_browser(&admin);

    browser.open_url(&format!("http://{CROSS_SITE_DOMAIN}:{}/metrics", admin.port));
    browser.wait_for_text("body", "is not allowed");

    let frame = format!("<iframe src='{}'></iframe>", admin.get_url());
    let other_site = MockApi::with_handler(move |_| {
        MockResponse::new_ok().with_header("content-type", "text/html").with_body(&frame)
    });
    browser.open_url(&other_site.get_base_url());
    // Cross-origin requests are blocked even with a valid token.
    let pause_options = json!({ "method": "POST", "headers": { "Authorization": format!("Bearer {}", admin.token) } });
    for (path, options) in [("metrics", json!({})), ("api/listeners/rows/pause", pause_options)] {
        let fetch_script = format!("fetch('{}{path}', {options}).then(() => 'read', () => 'blocked')", admin.get_url());
        assert_eq!(browser.evaluate_expression(&fetch_script), "blocked");
    }
    assert_ne!(admin.get_first_listener()["state"], "paused");
    browser.post_command("/frame", json!({ "id": 0 }));
    assert_eq!(browser.evaluate_expression("document.querySelector('.sign-in')"), json!(null));
}

/// Creates two listeners: `signups`, with a large backlog and dead letters, and `refunds`, whose secret is rejected.
fn create_shop_environment(api: &MockApi) -> TestEnvironment {
    let build_listener = |name: &str, extra_settings: String| {
        format!(
            "{{\nname = {name}\ninputPath = inbox/{name}\narchivePath = archive/{name}\n{}{extra_settings}}}\n",
            rows::MAPPER
        )
    };
    let build_target = |path: &str, extra_settings: &str| {
        format!("target {{ url = \"{}/{path}\"\n{extra_settings} }}\n", api.get_base_url())
    };
    let listeners = [
        build_listener("signups", build_target("events", "concurrency = 8")),
        build_listener("refunds", build_target("accounting", "appId = shop, appSecret = expired-secret")),
    ];
    let environment = TestEnvironment::new(&format!("{}listeners = [{}]", build_admin_block(""), listeners.concat()));
    for (day, ids) in [0..240, 240..420, 420..730].into_iter().enumerate() {
        environment.write_file(&format!("inbox/signups/signups-day-{}.csv", day + 1), rows::build_user_csv(ids, 200));
    }
    environment.write_file("inbox/signups/signups-history.csv", rows::build_user_csv(1000..90_000, 2000));
    environment.write_file("inbox/refunds/refunds.csv", rows::build_user_csv(0..86, 20));
    environment
}

/// If `ROWCAST_SCREENSHOTS` names a directory, waits for the plot to fill and saves a screenshot of each layout there.
#[test]
fn page_fits_desktop_and_mobile_widths_in_light_and_dark_schemes() {
    let api = MockApi::with_handler(|request| match (request.path.as_str(), rows::parse_event_ids(request)[0]) {
        ("/accounting", _) => MockResponse::from_status(401).with_body("the secret has expired"),
        (_, 17 | 305 | 311) => MockResponse::from_status(422).with_body("unknown country code"),
        (_, id) => {
            MockResponse::new_ok().with_delay(Duration::from_millis((22.0 + 9.0 * (id as f64 / 900.0).sin()) as u64))
        }
    });
    let environment = create_shop_environment(&api);
    let _agent = environment.start_agent();
    let browser = open_authenticated_browser(&AdminClient::from_environment(&environment));
    browser.wait_for_text(".dead-letters h3", "Dead letters 3");
    browser.wait_for_text(".health", "refunds needs attention");
    let screenshot_directory = std::env::var_os("ROWCAST_SCREENSHOTS");
    if screenshot_directory.is_some() {
        wait_until("the plot is full", || {
            browser.get_visible_text(".agent").contains("up 6") && api.get_event_count() > 5000
        });
    }
    for (width, scheme) in [(1180, "light"), (1180, "dark"), (360, "light"), (360, "dark")] {
        browser.emulate_screen(width, scheme);
        let overflow_script =
            "[...document.querySelectorAll('body *')].filter(e => e.getBoundingClientRect().right > WIDTH)";
        assert_eq!(
            browser.evaluate_expression(
                &format!("{overflow_script}.map(e => e.className)").replace("WIDTH", &width.to_string())
            ),
            json!([])
        );
        let red_channel =
            browser.evaluate_expression("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]");
        assert_eq!(red_channel.as_u64() > Some(128), scheme == "light");
        if let Some(screenshot_directory) = &screenshot_directory {
            std::fs::write(
                Path::new(screenshot_directory).join(format!("{scheme}-{width}.png")),
                browser.capture_screenshot(),
            )
            .unwrap();
        }
    }
    assert_eq!(browser.take_console_errors(), [""; 0]);
}

#[test]
fn page_displays_filtered_row_count_and_steps_with_single_line_labels() {
    let api = MockApi::new();
    let build_step = |index| format!("{{ compute {{ a_column_with_a_long_name_{index} = \"id * 2\" }} }}\n");
    let mut steps = r#"{ compute { twice = "id * 2" } }, { filter = "twice < 6" }, "#.to_owned();
    steps.extend((0..6).map(build_step));
    let environment = rows::create_rows_environment(
        &format!("{}{}steps = [{steps}]", api.build_target_block(""), build_admin_block("")),
        20,
        5,
    );
    let _agent = environment.start_agent();
    let browser = open_authenticated_browser(&AdminClient::from_environment(&environment));
    browser.wait_for_text(".stage:nth-child(2)", "compute twice");
    browser.wait_for_text(".stage:nth-child(3)", "filter twice < 6");
    browser.wait_for_text(".statistics .filtered", "17");
    browser.wait_for_text(".pipeline", "a_column_with_a_long_name_5");
    let max_height_script =
        "Math.max(...[...document.querySelectorAll('[data-role=step] .description')].map(e => e.offsetHeight))";
    assert!(
        browser.evaluate_expression(max_height_script).as_u64().unwrap() < 30,
        "a step's text takes more than one line"
    );
}
