//! `rowcast init`: the generated configuration delivers rows, contains no secrets, and preserves existing files.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::support::api::MockApi;
use crate::support::database::{Database, Engine};
use crate::support::environment::{ChildProcess, CommandOutput, TestEnvironment};
use crate::support::wait_until;
use crate::test_all_databases;

const CONFIG_PATH: &str = "conf/application.conf";
const SAMPLE_CSV: &str = "Order No,E-mail,total\n1,ann@example.org,9.50\n2,bob@example.org,3\n";

test_all_databases!(table_with_serial_column_generates_working_listener);

/// Creates an environment with a sample file and no configuration.
fn create_unconfigured_environment() -> TestEnvironment {
    let environment = TestEnvironment::new("");
    fs::remove_dir_all(environment.resolve_path("conf")).unwrap();
    environment.write_file("Orders 2026-05.csv", SAMPLE_CSV);
    environment
}

fn run_init(environment: &TestEnvironment, args: &[&str]) -> CommandOutput {
    CommandOutput::from_command(environment.build_command(&["-c", CONFIG_PATH, "init"]).args(args))
}

fn init_from_sample(environment: &TestEnvironment, args: &[&str]) -> CommandOutput {
    run_init(environment, &[&["--file", "Orders 2026-05.csv"], args].concat())
}

fn init_from_table(environment: &TestEnvironment, database: &Database, table: &str, args: &[&str]) -> CommandOutput {
    run_init(environment, &[&["--url", database.url.as_str(), "--table", table], args].concat())
}

#[track_caller]
fn assert_config_contains(environment: &TestEnvironment, lines: &[&str]) {
    let config = environment.read_file(CONFIG_PATH);
    for expected_line in lines {
        assert!(config.lines().any(|line| line.trim() == *expected_line), "expected {expected_line:?} in:\n{config}");
    }
}

#[test]
fn sample_file_generates_working_listener() {
    let (environment, api) = (create_unconfigured_environment(), MockApi::new());
    init_from_sample(&environment, &["--target", &api.get_url()])
        .assert_exit_code(0)
        .assert_output_contains("\"sessionId\":\"ann@example.org\"")
        .assert_output_contains("inbox/orders");
    assert_eq!((api.get_event_count(), environment.read_file("Orders 2026-05.csv").as_str()), (0, SAMPLE_CSV));
    environment.run_command(&["check"]).assert_exit_code(0);
    fs::copy(environment.resolve_path("Orders 2026-05.csv"), environment.resolve_path("inbox/orders/next.csv"))
        .unwrap();
    environment.run_once().assert_exit_code(0);
    let data = json!({"Order No": "1", "E-mail": "ann@example.org", "total": "9.50"});
    let event =
        json!({"sessionId": "ann@example.org", "scenarioNames": ["orders"], "eventName": "orders", "data": data});
    assert!(
        api.get_event_count() == 2 && api.get_accepted_events().contains(&event),
        "{:?}",
        api.get_accepted_events()
    );
    assert_eq!(fs::read_dir(environment.resolve_path("archive/orders")).unwrap().count(), 1);
}

#[test]
fn special_column_names_are_quoted_and_password_column_is_excluded() {
    let environment = create_unconfigured_environment();
    let header = "user,a.b,${HOME},\"say \"\"hi\"\"\",null,007,include,# }\\,x,x,Şehir,password_hash";
    environment.write_file("odd.csv", format!("{header}\n0,1,2,3,4,5,6,7,8,9,10,11\n"));
    let output = run_init(&environment, &["--file", "odd.csv", "--event", "${HOME}", "--scenarios", "true, b c"])
        .assert_exit_code(0);
    let event: serde_json::Value = output.stdout.lines().find_map(|line| line.parse().ok()).expect(&output.stdout);
    let data = json!({"user": "0", "a.b": "1", "${HOME}": "2", "say \"hi\"": "3", "null": "4", "007": "5",
                      "include": "6", "# }\\": "7", "x_8": "8", "x_9": "9", "Şehir": "10"});
    assert_eq!(
        event,
        json!({"sessionId": "0", "scenarioNames": ["true", "b c"], "eventName": "${HOME}", "data": data})
    );
}

#[test]
fn sample_requiring_setting_suggests_set_option() {
    let environment = create_unconfigured_environment();
    environment.write_file("old.csv", b"user,city\nann,Malm\xF6\n");
    run_init(&environment, &["--file", "old.csv"])
        .assert_exit_code(1)
        .assert_output_contains("`encoding`")
        .assert_output_contains("--set");
    run_init(&environment, &["--file", "old.csv", "--set", "encodng = latin1"])
        .assert_exit_code(2)
        .assert_output_contains("encoding");
    run_init(&environment, &["--file", "old.csv", "--set", "encoding = latin1", "--session", "usr"])
        .assert_exit_code(2)
        .assert_output_contains("user, city");
    run_init(&environment, &["--file", "none.csv"]).assert_exit_code(2).assert_output_contains("none.csv");
    run_init(&environment, &[]).assert_exit_code(2).assert_output_contains("--file SAMPLE");
    assert!(!environment.resolve_path("conf").exists());
    run_init(&environment, &["--file", "old.csv", "--set", "encoding = latin1"])
        .assert_exit_code(0)
        .assert_output_contains("Malmö");
}

#[test]
fn existing_config_changes_only_with_add_or_force_and_is_backed_up() {
    let environment = create_unconfigured_environment();
    init_from_sample(&environment, &[]).assert_exit_code(0);
    let initial_config = environment.read_file(CONFIG_PATH);
    init_from_sample(&environment, &[])
        .assert_exit_code(2)
        .assert_output_contains("--add")
        .assert_output_contains("--force");
    init_from_sample(&environment, &["--add"])
        .assert_exit_code(2)
        .assert_output_contains("another listener is also named \"orders\"");
    assert_eq!(environment.read_file(CONFIG_PATH), initial_config);

    init_from_sample(&environment, &["--add", "--name", "second"]).assert_exit_code(0);
    let extended_config = environment.read_file(CONFIG_PATH);
    assert!(extended_config.starts_with(&initial_config));
    environment.run_command(&["check", "--offline"]).assert_exit_code(0).assert_output_contains("with 2 listeners");
    for _ in 0..2 {
        init_from_sample(&environment, &["--force"]).assert_exit_code(0);
    }
    assert_eq!(
        ["", ".old1", ".old2"].map(|suffix| environment.read_file(&format!("{CONFIG_PATH}{suffix}"))),
        [initial_config.clone(), extended_config, initial_config]
    );
}

#[test]
fn secrets_are_written_to_private_file_without_overwriting_existing_entries() {
    let (api, secret) = (MockApi::new(), " 'a#b$c\"d ");
    let init_with_app_id = |environment: &TestEnvironment, extra_args: &[&str]| {
        init_from_sample(environment, &[&["--target", &api.get_url(), "--app-id", "shop"], extra_args].concat())
    };
    let environment = create_unconfigured_environment();
    init_with_app_id(&environment, &[]).assert_exit_code(2).assert_output_contains("APP_SECRET");
    let environment = environment.with_env("APP_SECRET", secret);
    init_with_app_id(&environment, &["--event", ""]).assert_exit_code(2).assert_output_contains("Nothing was written");
    assert_eq!(environment.read_file("conf/secrets.env"), "");
    environment.write_file("regular-file", "");
    init_with_app_id(&environment, &["--input", "regular-file/inbox"])
        .assert_exit_code(1)
        .assert_output_contains("--input");
    assert_eq!(environment.read_file("conf/secrets.env"), "");
    assert!(!init_with_app_id(&environment, &[]).assert_exit_code(0).get_combined_output().contains("a#b"));
    let environment = environment.with_env("APP_SECRET", "the second");
    init_with_app_id(&environment, &["--add", "--name", "second"])
        .assert_exit_code(0)
        .assert_output_contains("Added APP_SECRET_2");
    assert!(
        !environment.read_file(CONFIG_PATH).contains("a#b")
            && !environment.read_file(CONFIG_PATH).contains("the second")
    );
    assert_eq!(environment.resolve_path("conf/secrets.env").metadata().unwrap().mode() & 0o777, 0o600);

    environment.write_file("inbox/orders/a.csv", SAMPLE_CSV);
    environment.write_file("inbox/second/a.csv", SAMPLE_CSV);
    CommandOutput::from_command(environment.build_command(&["run", "--once"]).env_remove("APP_SECRET"))
        .assert_exit_code(0);
    for secret in [secret, "the second"] {
        let expected =
            format!("Basic {}", base64::Engine::encode(&base64::prelude::BASE64_STANDARD, format!("shop:{secret}")));
        assert_eq!(
            api.get_requests().iter().filter(|request| request.get_header("authorization") == expected).count(),
            2
        );
    }
}

fn table_with_serial_column_generates_working_listener(database: &Database) {
    database.execute_sql("CREATE TABLE orders (id $SERIAL, customer_id int NOT NULL, ships_on date, created $STAMP)");
    database.execute_sql("INSERT INTO orders (customer_id) VALUES (7)");
    let (environment, api) = (create_unconfigured_environment(), MockApi::new());
    init_from_table(&environment, database, "orders", &["--target", &api.get_url(), "--start", "beginning"])
        .assert_exit_code(0);
    assert_config_contains(&environment, &["sliderType = numericColumn", "sliderColumn = id", "# keyColumns = [id]"]);
    assert!(
        database
            .url
            .password()
            .is_none_or(|password| !environment.read_file(CONFIG_PATH).contains(&format!(":{password}@")))
    );
    environment.run_command(&["check"]).assert_exit_code(0);
    environment.run_once().assert_exit_code(0);
    let data = json!({"id": "1", "customer_id": "7"});
    assert_eq!(
        api.get_accepted_events(),
        [json!({"sessionId": "7", "scenarioNames": ["orders"], "eventName": "orders", "data": data})]
    );
}

#[test]
fn slider_is_proposed_only_for_monotonic_columns() {
    let database = Database::new(Engine::Postgres);
    database.execute_sql(
        "CREATE TABLE \"Order\" (id uuid PRIMARY KEY, updated_at timestamptz, created_at timestamptz);
         CREATE TABLE cached (id int GENERATED ALWAYS AS IDENTITY (CACHE 9) PRIMARY KEY, modified timestamp);
         CREATE TABLE unindexed (id serial, created date); CREATE INDEX ON unindexed (created);
         CREATE TABLE people (passport int PRIMARY KEY, born date, name text)",
    );
    for (table, slider) in [("Order", "created_at"), ("public.cached", "modified"), ("unindexed", "created")] {
        let environment = create_unconfigured_environment();
        init_from_table(&environment, &database, table, &[]).assert_exit_code(0);
        assert_config_contains(
            &environment,
            &["sliderType = dateColumn", &format!("sliderColumn = {slider}"), "# start = beginning"],
        );
    }
    let environment = create_unconfigured_environment();
    init_from_table(&environment, &database, "people", &[])
        .assert_exit_code(2)
        .assert_output_contains("--slider")
        .assert_output_contains("passport  (integer), born  (date)");
    init_from_table(&environment, &database, "people", &["--slider", "name"])
        .assert_exit_code(2)
        .assert_output_contains("neither a number nor a time");
    init_from_table(&environment, &database, "peeple", &[])
        .assert_exit_code(1)
        .assert_output_contains("peeple")
        .assert_output_contains("--table");
    assert!(!environment.resolve_path("conf").exists());
    init_from_table(&environment, &database, "people", &["--slider", "Passport", "--key", "name,born"])
        .assert_exit_code(0);
    assert_config_contains(&environment, &["sliderColumn = passport", "keyColumns = [name, born]"]);
}

/// Runs `init` in a pseudo-terminal and types each input once its prompt appears. Returns the terminal output.
fn run_interactive_init(environment: &TestEnvironment, prompt_inputs: &[(&str, &str)]) -> String {
    let mut command = Command::new("script");
    command
        .args(["--quiet", "--return", "--command", "\"$BIN\" init", "/dev/null"])
        .current_dir(environment.get_root());
    command
        .env("BIN", env!("CARGO_BIN_EXE_rowcast"))
        .env("ROWCAST_CONFIG", environment.resolve_path(CONFIG_PATH))
        .env("TERM", "xterm");
    let mut terminal = ChildProcess(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let (mut stdin, mut stdout) = (terminal.0.stdin.take().unwrap(), terminal.0.stdout.take().unwrap());
    let terminal_output = Arc::new(Mutex::new(String::new()));
    let shared_output = terminal_output.clone();
    let reader = std::thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = stdout.read(&mut buffer) {
            *shared_output.lock().unwrap() += &String::from_utf8_lossy(&buffer[..length]);
        }
    });
    for (prompt, input) in prompt_inputs {
        wait_until(&format!("init prompts {prompt:?}"), || {
            terminal_output.lock().unwrap().contains(prompt) && is_echo_disabled(&terminal)
        });
        write!(stdin, "{input}\r").unwrap();
    }
    assert_eq!(terminal.wait_for_exit(), 0, "{}", terminal_output.lock().unwrap());
    reader.join().unwrap();
    terminal_output.lock().unwrap().clone()
}

/// A prompt disables echo only after it is printed, and discards the input received before that.
fn is_echo_disabled(terminal: &ChildProcess) -> bool {
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", terminal.0.id())).unwrap();
    let settings = CommandOutput::from_command(Command::new("stty").args([
        "-a",
        "-F",
        &format!("/proc/{}/fd/0", children.trim()),
    ]));
    settings.stdout.contains("-echo ")
}

#[test]
fn packaged_config_delivers_postgres_table_after_interactive_init() {
    let (database, api) = (Database::new(Engine::Postgres), MockApi::new());
    database.execute_sql(
        "CREATE TABLE orders (id $SERIAL, customer text NOT NULL); INSERT INTO orders (customer) VALUES ('ann')",
    );
    database
        .execute_sql(&format!("CREATE USER {0} PASSWORD 'only #reads'; GRANT SELECT ON orders TO {0}", database.name));
    // The files as the package installs them. The configuration in the working tree may have been edited.
    let packaged_config = "## rowcast starts with this file as it is.\ntarget {\n  url = \"http://127.0.0.1:8080/event\"\n  # appId = x\n}\n";
    let environment = TestEnvironment::new(packaged_config);
    for file in [environment.resolve_path(CONFIG_PATH), environment.write_file("conf/secrets.env", "")] {
        fs::set_permissions(file, fs::Permissions::from_mode(0o640)).unwrap();
    }
    let url =
        format!("postgres://{}:{}/{}", database.url.host_str().unwrap(), database.url.port().unwrap(), database.name);
    let terminal_output = run_interactive_init(
        &environment,
        &[
            ("Source type", ""),
            ("The database's URL", &url),
            ("The user", &database.name),
            ("The password", "only #reads"),
            ("The table", "orders"),
            ("The listener's name", ""),
            ("Which column increases", ""),
            ("Which rows are to be sent?", "j"),
            ("Which column contains the session id", ""),
            ("The events' name", "orderPlaced"),
            ("Scenarios", ""),
            ("The API's URL", &api.get_url()),
            ("The app id", ""),
        ],
    );
    assert!(
        terminal_output.contains("rowcast check")
            && !terminal_output.contains("#reads")
            && !environment.read_file(CONFIG_PATH).contains("#reads")
    );
    assert_eq!(
        [CONFIG_PATH, "conf/secrets.env"].map(|file| environment.resolve_path(file).metadata().unwrap().mode() & 0o777),
        [0o640; 2]
    );

    environment.run_command(&["check"]).assert_exit_code(0).assert_output_contains("no row is lost");
    let agent = environment.start_agent();
    api.wait_for_events(1);
    assert_eq!(
        (api.get_event_values("/sessionId"), api.get_event_values("/eventName")),
        (vec!["ann".into()], vec!["orderPlaced".into()])
    );
    agent.stop_process();
    database.execute_sql(&format!("DROP OWNED BY {0}; DROP USER {0}", database.name));
}
