//! Unomi reports most failures with status 204, which must never be treated as success.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::json;

use super::{NAME_MAPPER, OVERWRITE_SETTING, build_config, create_import_environment};
use crate::support::api::MockResponse;
use crate::support::unomi::Unomi;

#[test]
fn requests_failing_with_204_are_retried() {
    let unomi = Unomi::start_mock();
    for email in ["ann@", "bob@"] {
        unomi.create_profile(json!({ "email": email }));
    }
    unomi.refresh_index();
    let mut seen_requests = HashSet::new();
    unomi.lock_server().set_interceptor(move |request| {
        let is_new = seen_requests.insert((request.method.clone(), request.path.clone(), request.body.clone()));
        is_new.then(|| MockResponse::from_status(204))
    });
    let csv = "email,name,delete\nann@,Ann,\nbob@,,true\ncy@,Cy,\n";
    create_import_environment(&unomi, &[NAME_MAPPER, OVERWRITE_SETTING, "hasDeleteColumn = true"], csv)
        .run_once()
        .assert_exit_code(0);
    unomi.lock_server().set_interceptor(|_| None);
    let expected = json!([{ "email": "ann@", "firstName": "Ann" }, { "email": "cy@", "firstName": "Cy" }]);
    assert_eq!(unomi.list_profile_properties(), expected);
}

#[test]
fn save_with_lost_response_creates_no_duplicate_profile() {
    let unomi = Unomi::start_mock();
    unomi.lock_server().index.delay = Duration::MAX;
    let environment = create_import_environment(&unomi, &[NAME_MAPPER], "email,name\nann@,Ann\n");
    unomi.lock_server().lost_response_count = 1;
    environment.run_once().assert_exit_code(0);
    assert_eq!(unomi.lock_server().lost_response_count, 0);
    assert_eq!(unomi.list_profile_properties(), json!([{ "email": "ann@", "firstName": "Ann" }]));
}

#[test]
fn wrong_settings_hold_delivery_and_report_fix() {
    let unomi = Unomi::start_mock();
    unomi.lock_server().tenant = Some("shop".into());
    let environment = create_import_environment(&unomi, &[NAME_MAPPER], "email,name\nann@,Ann\n");
    let output = environment
        .run_command(&["check"])
        .assert_exit_code(1)
        .assert_output_contains("401")
        .assert_output_contains("also needs `tenant`");
    assert!(!output.get_combined_output().contains(&unomi.password));

    let valid_target = unomi.build_target_block("tenant = shop");
    let port = unomi.port.to_string();
    environment.write_config(&build_config(&valid_target.replace(&port, &format!("{port}/app")), "", &[NAME_MAPPER]));
    environment
        .run_once()
        .assert_exit_code(1)
        .assert_output_contains("404")
        .assert_output_contains("set `url` to Unomi's address");

    environment.write_config(&build_config(&valid_target.replace(&port, &format!("{port}/cxs/")), "", &[NAME_MAPPER]));
    unomi.lock_server().set_interceptor(|request| {
        (request.path == "/cxs/profiles").then(|| MockResponse::new_ok().with_body("<html>Log in</html>"))
    });
    let agent = environment.start_agent();
    environment.wait_for_log("returned a body that is not a Unomi response");
    agent.stop_process();
    unomi.lock_server().set_interceptor(|_| None);
    environment.run_once().assert_exit_code(0);
    unomi.lock_server().tenant = None;
    assert_eq!(unomi.list_profile_properties(), json!([{ "email": "ann@", "firstName": "Ann" }]));
}

#[test]
fn unknown_tenant_is_error_on_every_multi_tenant_server() {
    let unomi = Unomi::start_mock();
    let environment = create_import_environment(&unomi, &[NAME_MAPPER], "email,name\nann@,Ann\n");
    let configure_tenant = |tenant: &str| {
        environment.write_config(&build_config(
            &unomi.build_target_block(&format!("tenant = {tenant}")),
            "hasHeader = true",
            &[NAME_MAPPER],
        ));
    };
    configure_tenant("shpo");
    // Unomi 4 rejects every request.
    unomi.lock_server().set_interceptor(|_| Some(MockResponse::from_status(400)));
    environment.run_once().assert_exit_code(1).assert_output_contains("has no tenant \"shpo\"");
    // The 3.1 development builds serve every request from the system tenant.
    unomi.lock_server().set_interceptor(|request| match request.path.as_str() {
        "/cxs/tenants" => Some(MockResponse::new_ok().with_body(json!([{ "itemId": "shop" }]))),
        "/cxs/tenants/shop" => Some(MockResponse::new_ok().with_body(json!({ "itemId": "shop" }))),
        _ => None,
    });
    environment.run_command(&["check"]).assert_exit_code(1).assert_output_contains("has no tenant \"shpo\"");
    environment.run_once().assert_exit_code(1).assert_output_contains("has no tenant \"shpo\"");
    assert_eq!(unomi.lock_server().write_count, 0);
    configure_tenant("shop");
    environment.run_once().assert_exit_code(0);
    assert_eq!(unomi.lock_server().write_count, 1);
}
