//! Two listeners whose file selections overlap.

use std::os::unix::fs::symlink;

use rustix::process::Signal;

use super::*;
use crate::support::rows::{MAPPER, assert_ids_delivered_once};

fn build_config(api: &MockApi, listeners: &[(&str, &str)]) -> String {
    let build_listener = |(name, settings): &(&str, &str)| {
        let settings = settings.replace("inputPath", "archivePath = done, inputPath");
        format!("listeners += {{ name = {name}, interval = 100 ms, {settings}\n{MAPPER} }}\n")
    };
    api.build_target_block("") + &listeners.iter().map(build_listener).collect::<String>()
}

#[test]
fn overlapping_listeners_are_rejected_as_configuration_error() {
    let (environment, api) = (TestEnvironment::new(""), MockApi::new());
    symlink("in", environment.resolve_path("alias")).unwrap();
    let cases = [
        ("inputPath = in", "inputPath = in", 2),
        ("inputPath = in", "inputPath = alias", 2),
        ("inputPath = in", r#"source = "file:other/../in?noop=true""#, 2),
        ("inputPath = in/eu", "inputPath = in, recursive = true", 2),
        ("inputPath = in", r#"inputPath = in, include = "orders_[0-9]{8}[.]csv""#, 2),
        (r#"inputPath = in, include = "orders.*""#, r#"inputPath = in, include = ".*[.]csv""#, 2),
        (r#"source = "file:in?fileName=a.csv""#, r#"source = "file:in?antInclude=*.csv""#, 2),
        (r#"source = "sftp://u@127.0.0.1/in?move=done""#, r#"source = "sftp://u@localhost:22/./in/""#, 2),
        ("inputPath = in/eu", "inputPath = in", 0),
        (r#"inputPath = in, include = "orders.*""#, r#"inputPath = in, include = "returns.*""#, 0),
        (r#"inputPath = in, include = "orders.*""#, r#"inputPath = in, exclude = "orders.*""#, 0),
        (r#"source = "file:in?noop=true""#, r#"source = "file:in?noop=true""#, 0),
        (r#"source = "file:in?recursive=true&move=sent""#, r#"source = "file:in/sent""#, 0),
        (r#"source = "sftp://u@127.0.0.1/in?move=done""#, r#"source = "sftp://v@127.0.0.1/in?move=done""#, 0),
    ];
    for (crm_settings, billing_settings, exit_code) in cases {
        environment.write_config(&build_config(&api, &[("crm", crm_settings), ("billing", billing_settings)]));
        let output = environment.run_command(&["check", "--offline"]);
        assert_eq!(
            output.exit_code,
            exit_code,
            "{crm_settings} and {billing_settings}: {}",
            output.get_combined_output()
        );
        assert_eq!(output.get_combined_output().contains("the listeners \"crm\" and \"billing\""), exit_code == 2);
    }
}

#[test]
fn file_matching_two_listeners_is_rejected_by_both_after_reload() {
    let (environment, api) = (TestEnvironment::new(""), MockApi::new());
    let orders = ("orders", r#"inputPath = in, include = "orders.*""#);
    let europe = ("europe", r#"inputPath = in, include = ".*_eu[.]csv""#);
    environment.write_config(&build_config(&api, &[orders]));
    let agent = environment.start_agent();
    environment.write_config(&build_config(&api, &[orders, europe]));
    agent.send_signal(Signal::HUP);
    environment.wait_for_log("reloaded");
    environment.write_file("in/orders_eu.csv", build_user_csv(2..3, 1));
    environment.write_file("in/orders_us.csv", build_user_csv(0..1, 1));
    environment.write_file("in/returns_eu.csv", build_user_csv(1..2, 1));
    wait_until("the other files are archived", || list_file_names(environment.resolve_path("done")).len() == 2);
    environment
        .run_command(&["status"])
        .assert_exit_code(3)
        .assert_output_contains("orders_eu.csv is refused, because the listeners \"orders\" and \"europe\"");
    agent.stop_process();
    environment.run_once().assert_exit_code(3);
    assert_ids_delivered_once(&api, 0..2);
    assert_eq!(list_file_names(environment.resolve_path("in")), ["orders_eu.csv"]);
}
