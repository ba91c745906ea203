//! Configuration errors, and configuration files that must load unmodified.

use serde_json::json;

use crate::support::api::MockApi;
use crate::support::environment::{CommandOutput, TestEnvironment};
use crate::support::rows;

const TARGET: &str = "target { url = \"http://127.0.0.1:9/event\" }\n";

fn run_offline_check(environment: &TestEnvironment) -> CommandOutput {
    environment.run_command(&["check", "--offline"])
}

#[test]
fn all_config_errors_are_reported_with_file_line_and_fix() {
    let environment = TestEnvironment::new(
        "log { levle = info }
        target {
          url = \"http://127.0.0.1:9/event\"
          appId = ${NO_SUCH_ID}
          appSecret = ${NO_SUCH_SECRET}
        }
        listeners += { include \"more/one.conf\" }",
    );
    environment.write_file("conf/more/one.conf", rows::build_rows_listener("").replace("100 ms", "soon"));
    for command in [&["check"][..], &["run"], &["preview"]] {
        environment
            .run_command(command)
            .assert_exit_code(2)
            .assert_output_contains("conf/application.conf:1: log.levle: unknown key. Fix: did you mean `level`?")
            .assert_output_contains(
                "conf/application.conf:4: target.appId: ${NO_SUCH_ID} is not set. Fix: set the environment variable",
            )
            .assert_output_contains("conf/application.conf:5: target.appSecret: ${NO_SUCH_SECRET} is not set")
            .assert_output_contains(
                "conf/more/one.conf:2: listeners[0].interval: \"soon\" is not valid. Fix: use a time such as",
            )
            .assert_output_contains("4 errors");
    }
    assert!(!environment.resolve_path("state").exists());
}

#[test]
fn lint_errors_are_reported_together_without_values() {
    let environment = TestEnvironment::new(
        "connection {
          url = jdbc:mysql://db/shop
          user = reader password = hunter2-one
          password = hunter2-two#3
        }
        }
        name = lost",
    );
    let output = run_offline_check(&environment)
        .assert_exit_code(2)
        .assert_output_contains(":2: a URL outside quotes is truncated")
        .assert_output_contains(":3: this value is followed by another setting")
        .assert_output_contains(":4: this value is truncated")
        .assert_output_contains(":6: this `}` has no opening bracket");
    assert!(!output.get_combined_output().contains("hunter2"), "{}", output.get_combined_output());
}

#[test]
fn unreadable_config_file_reports_cause() {
    let environment = TestEnvironment::new("");
    environment
        .run_command(&["check", "-c", "none.conf"])
        .assert_exit_code(2)
        .assert_output_contains("none.conf:1: cannot read")
        .assert_output_contains("rowcast init");
    environment.write_file("conf/application.conf", b"name = \xddzmir");
    run_offline_check(&environment).assert_exit_code(2).assert_output_contains("save it as UTF-8");
    environment.write_config(&"# padding\n".repeat(500_000));
    run_offline_check(&environment).assert_exit_code(2).assert_output_contains("larger than 4 MiB");
    environment.write_config("");
    environment.write_file("conf/secrets.env", "A=1\nhunter2\n");
    assert!(
        !run_offline_check(&environment)
            .assert_exit_code(2)
            .assert_output_contains("secrets.env:2: this line sets no variable")
            .get_combined_output()
            .contains("hunter2")
    );
}

#[test]
fn secrets_resolve_from_environment_secrets_env_file_or_credential() {
    for secret in ["${FROM_ENV}", "${FROM_FILE}", "{ file = secret.txt }", "{ credential = secret.txt }"] {
        let api = MockApi::new();
        let environment =
            rows::create_rows_environment(&api.build_target_block(&format!("appId = id\nappSecret = {secret}")), 1, 1);
        let directory = environment.get_root().display().to_string();
        let environment = environment.with_env("FROM_ENV", "pa$$ #word").with_env("CREDENTIALS_DIRECTORY", &directory);
        environment.write_file("conf/secrets.env", "FROM_FILE=pa$$ #word\n");
        environment.write_file("secret.txt", "pa$$ #word\n");
        environment.run_once().assert_exit_code(0);
        assert_eq!(api.get_requests()[0].get_header("authorization"), "Basic aWQ6cGEkJCAjd29yZA==", "{secret}");
    }
}

#[test]
fn herogi_config_loads_as_main_file_and_as_include() {
    let herogi_config = "
      # One listener at the top level, with unquoted paths and durations.
      name = \"listener\"
      interval = 5 seconds
      inputPath = data/in box/
      archivePath = data/done/
      event-mapper {
        sessionId {
          type = name
          value = \"username\"
        }
        scenarios {
          type = static
          values = [\"scenario1\", \"scenario2\"]
        }
        name {
          type = static
          value = \"registerEvent\"
        }
        params {
          type = \"name\"
          values = {
            z = \"fullname\"
            a = \"age\"
          }
        }
      }\n";
    for main_config in [herogi_config, "listeners += { include \"herogi.conf\" }\n"] {
        let api = MockApi::new();
        let environment = TestEnvironment::new(&format!("{main_config}{}", api.build_target_block("")));
        environment.write_file("conf/herogi.conf", herogi_config.replace('\n', "\r\n"));
        environment.write_file("data/in box/users.csv", "username,fullname,age\ntd,Tyler Durden,34\n");
        environment.run_once().assert_exit_code(0);
        let event = json!({ "sessionId": "td", "scenarioNames": ["scenario1", "scenario2"],
            "eventName": "registerEvent", "data": { "z": "Tyler Durden", "a": "34" } });
        assert_eq!(api.get_requests()[0].get_body_text(), event.to_string());
    }
}

#[test]
fn invalid_schedule_error_includes_fix() {
    for (settings, expected_message) in [
        ("schedule = \"0 25 * * *\"", "use a cron expression"),
        ("schedule = \"0 9 * *\"", "use a cron expression"),
        ("schedule = \"0 0 30 2 *\"", "matches no future date"),
        ("schedule = 0 9 * * *", "double quotes"),
        ("schedule = \"@daily\", timezone = Europe/Istambul", "such as \"Europe/Istanbul\""),
        ("schedule = \"@daily\", interval = 1 s", "keep one of them"),
        ("timezone = UTC", "`sliderTimezone`"),
    ] {
        let environment =
            TestEnvironment::new(&rows::build_rows_listener(TARGET).replace("interval = 100 ms", settings));
        run_offline_check(&environment)
            .assert_exit_code(2)
            .assert_output_contains("application.conf:2: ")
            .assert_output_contains(expected_message)
            .assert_output_contains("1 error in");
    }
}

#[test]
fn static_value_with_column_placeholder_is_rejected() {
    let api = MockApi::new();
    let preview_value = |value: &str| {
        let params = format!("event-mapper.params {{ type = static, values.a = \"{value}\" }}");
        rows::create_rows_environment(&(api.build_target_block("") + &params), 1, 1).run_command(&["preview"])
    };
    preview_value("${user}").assert_exit_code(1).assert_output_contains("type = name, value = \"user\"");
    preview_value("${other}").assert_exit_code(0).assert_output_contains("${other}");
}
