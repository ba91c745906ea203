//! The systemd unit and protocol, and the packages.

use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::scripts::{StopGuard, run_shell};
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::{ChildProcess, TestEnvironment};
use crate::support::{WAIT_TIMEOUT, rows, wait_until};

/// Returns the next notification on `socket` that contains `text`.
#[track_caller]
fn wait_for_notification(socket: &UnixDatagram, text: &str) -> String {
    let (mut buffer, deadline) = ([0; 4096], Instant::now() + WAIT_TIMEOUT);
    socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    loop {
        let length = socket.recv(&mut buffer).unwrap();
        let message = String::from_utf8_lossy(&buffer[..length]);
        if message.contains(text) {
            return message.into_owned();
        }
        assert!(Instant::now() < deadline, "timed out waiting for a notification containing {text}");
    }
}

#[test]
fn systemd_is_notified_of_startup_errors_reload_and_shutdown() {
    let api = MockApi::with_handler(|_| MockResponse::from_status(401));
    let environment = rows::create_rows_environment(&(api.build_target_block("") + "stopTimeout = 5 minutes"), 1, 1);
    let socket = UnixDatagram::bind(environment.resolve_path("notify")).unwrap();
    // Like systemd, the parent sets `WATCHDOG_PID` to the agent's pid.
    let mut command = Command::new("sh");
    command.args(["-c", "WATCHDOG_PID=$$ exec \"$0\" run 2>/dev/null", env!("CARGO_BIN_EXE_rowcast")]);
    command
        .current_dir(environment.get_root())
        .env_remove("ROWCAST_CONFIG")
        .env("NOTIFY_SOCKET", environment.resolve_path("notify"));
    command.env("WATCHDOG_USEC", Duration::from_secs(1).as_micros().to_string());
    let agent = ChildProcess(command.spawn().unwrap());

    wait_for_notification(&socket, "READY=1");
    let status = wait_for_notification(&socket, "1 failing; rows: ");
    assert!(status.contains("401") && status.contains("WATCHDOG=1"), "watchdog pings must continue in an outage");
    agent.send_signal(Signal::HUP);
    assert!(wait_for_notification(&socket, "RELOADING=1").contains("MONOTONIC_USEC="));
    wait_for_notification(&socket, "READY=1");
    agent.send_signal(Signal::TERM);
    assert!(wait_for_notification(&socket, "STOPPING=1").contains("EXTEND_TIMEOUT_USEC=630000000"));
    assert_eq!(agent.wait_for_exit(), 0);
}

#[test]
fn systemd_unit_is_valid_and_hides_no_directories() {
    let unit = include_str!("../../packaging/rowcast.service");
    let environment = TestEnvironment::new("");
    environment.write_file("rowcast.service", unit.replace("/usr/bin/rowcast", env!("CARGO_BIN_EXE_rowcast")));
    let verify_output =
        run_shell(&environment, "systemd-analyze verify --man=no ./rowcast.service").assert_exit_code(0);
    assert!(
        !verify_output.get_combined_output().contains("rowcast.service"),
        "{}",
        verify_output.get_combined_output()
    );
    // The threshold is an exposure of 3.0 out of 10.
    run_shell(&environment, "systemd-analyze security --offline=yes --threshold=30 ./rowcast.service")
        .assert_exit_code(0);
    for key in ["PrivateTmp", "ProtectHome", "ProtectSystem", "PrivateUsers", "DynamicUser"] {
        assert!(!unit.contains(&format!("\n{key}=")), "{key} would hide a directory or its owner");
    }
}

#[test]
fn man_page_and_completions_include_commands() {
    let environment = TestEnvironment::new("");
    let man_page =
        run_shell(&environment, r#""$ROWCAST_BIN" man | MANWIDTH=120 man --warnings -l -"#).assert_exit_code(0);
    assert_eq!(man_page.stderr, "");
    man_page
        .assert_output_contains("rowcast dead-letters replay")
        .assert_output_contains("--once")
        .assert_output_contains("/var/lib/rowcast")
        .assert_output_contains("EXIT STATUS");
    let completion_script = r#"set +eu; . <("$ROWCAST_BIN" completions bash); COMP_WORDS=(rowcast pre) COMP_CWORD=1
        _rowcast rowcast pre rowcast; echo "${COMPREPLY[*]}""#;
    assert_eq!(run_shell(&environment, completion_script).assert_exit_code(0).stdout, "preview\n");
}

#[test]
fn tarball_delivers_rows_and_reextraction_preserves_config_and_state() {
    let api = MockApi::with_handler(|request| {
        MockResponse::from_status(if rows::parse_event_ids(request) == [0] { 400 } else { 200 })
    });
    let environment = TestEnvironment::new("");
    run_shell(&environment, r#"tar -xf "$("$SOURCE/scripts/build-tarball.sh" dist)""#).assert_exit_code(0);
    assert!(environment.read_file("rowcast/LICENSE-MIT").contains("The rowcast authors"));
    assert!(environment.read_file("rowcast/LICENSE-APACHE").contains("Version 2.0"));
    let _stop_guard = StopGuard(&environment, "rowcast");
    let run_in_installation =
        |command_line: &str| run_shell(&environment, &format!("unset ROWCAST_BIN; cd rowcast; {command_line}"));
    run_in_installation("./start.sh && ./stop.sh").assert_exit_code(0).assert_output_contains("is running");

    environment.write_file("rowcast/conf/application.conf", rows::build_rows_listener(&api.build_target_block("")));
    environment.write_file("rowcast/in/first.csv", rows::build_user_csv(0..3, 3));
    run_in_installation("./start.sh").assert_exit_code(0);
    wait_until("the file is archived", || !environment.resolve_path("rowcast/in/first.csv").exists());
    run_in_installation("./stop.sh && tar -xf ../dist/*.tar.gz -C .. && ./start.sh").assert_exit_code(0);
    environment.write_file("rowcast/in/second.csv", rows::build_user_csv(3..4, 3));
    api.wait_for_events(3);
    rows::assert_ids_delivered_once(&api, 1..4);
    run_in_installation("bin/rowcast dead-letters list").assert_exit_code(0).assert_output_contains("first.csv");
}

#[test]
fn deb_package_installs_delivers_upgrades_and_preserves_state_on_purge() {
    let api = MockApi::new();
    let environment = TestEnvironment::new("");
    let setup_script = r#"DPKG_DEB_COMPRESSOR_TYPE=none "$SOURCE/scripts/build-deb.sh" dist
        mkdir -p root/etc root/var/{log,lib/dpkg} && touch root/etc/{passwd,group} root/var/lib/dpkg/status"#;
    run_shell(&environment, setup_script).assert_exit_code(0);
    run_shell(&environment, "dpkg-deb --field dist/*.deb Depends")
        .assert_exit_code(0)
        .assert_output_contains("libc6 (>= ");
    // Runs the real dpkg and the package's maintainer scripts, with the directory `root` as the file system root.
    let run_dpkg = |action: &str| {
        let dpkg_command = "dpkg --root=\"$PWD/root\" --log=dpkg.log --force-script-chrootless --force-depends";
        run_shell(&environment, &format!("PATH=$PATH:/usr/sbin:/sbin fakeroot {dpkg_command} {action}"))
            .assert_exit_code(0)
    };
    run_dpkg("--install dist/*.deb").assert_output_contains("rowcast init");
    assert!(environment.read_file("root/etc/passwd").starts_with("rowcast:"));
    assert!(environment.read_file("root/usr/share/doc/rowcast/copyright").contains("License: Expat or Apache-2.0"));
    assert!(environment.read_file("root/lib/systemd/system/rowcast.service").contains("Type=notify"));
    let modes =
        run_shell(&environment, "cd root; stat -c %a etc/rowcast/{application.conf,secrets.env} var/lib/rowcast");
    assert_eq!(modes.stdout, "640\n640\n700\n");

    let run_rowcast = |command_line: &str| {
        run_shell(&environment, &format!("root/usr/bin/rowcast -c root/etc/rowcast/application.conf {command_line}"))
    };
    run_rowcast("check --offline").assert_exit_code(0);
    let directory_settings = "stateDir = ../../var/lib/rowcast\nlog.dir = ../../var/log/rowcast\n";
    let config = rows::build_rows_listener(&(api.build_target_block("") + directory_settings));
    environment.write_file("root/etc/rowcast/application.conf", &config);
    environment.write_file("root/etc/rowcast/in/rows.csv", rows::build_user_csv(0..3, 1));
    run_rowcast("run --once").assert_exit_code(0);
    rows::assert_ids_delivered_once(&api, 0..3);

    run_dpkg("--install dist/*.deb");
    assert_eq!(environment.read_file("root/etc/rowcast/application.conf"), config);
    assert!(!run_rowcast("status").assert_output_contains("last success").get_combined_output().contains("never"));
    environment.write_file("root/etc/rowcast/application.conf.old1", "# what `init` replaced");
    run_dpkg("--purge rowcast").assert_output_contains("kept /var/lib/rowcast");
    assert!(!environment.resolve_path("root/etc/rowcast/application.conf.old1").exists());
    assert!(
        environment.resolve_path("root/var/lib/rowcast/version").exists()
            && !environment.resolve_path("root/usr/bin/rowcast").exists()
    );
}

/// As root, `check` switches to the service user. As an unprivileged user, the test removes its own read permission.
#[test]
fn check_reports_directory_unreadable_by_service_user() {
    let api = MockApi::new();
    let environment = rows::create_rows_environment(&api.build_target_block(""), 1, 1);
    run_shell(&environment, "mkdir state archive && chmod -R a+rwX . && chmod 0 in").assert_exit_code(0);
    let is_root = rustix::process::geteuid().is_root();
    if is_root {
        environment.run_command(&["check"]).assert_exit_code(0);
        run_shell(&environment, "chown nobody: state").assert_exit_code(0);
    }
    environment.run_command(&["check"]).assert_exit_code(1).assert_output_contains("/in: Permission denied");
    run_shell(&environment, "chmod 777 in").assert_exit_code(0);
    let check_output = environment.run_command(&["check"]).assert_exit_code(0);
    if is_root {
        check_output.assert_output_contains("as the service's user, nobody");
        run_shell(&environment, "install -m 600 /dev/null conf/secrets.env").assert_exit_code(0);
        environment
            .run_command(&["check"])
            .assert_exit_code(1)
            .assert_output_contains("nobody, cannot read conf/secrets.env");
    }
}

#[test]
fn directory_is_watched_after_becoming_readable() {
    let api = MockApi::new();
    let environment = rows::create_rows_environment(&api.build_target_block(""), 1, 1);
    run_shell(&environment, r#"cp "$ROWCAST_BIN" . && chmod -R a+rwX . && chmod 0 in"#).assert_exit_code(0);
    let mut command = Command::new(environment.resolve_path("rowcast"));
    command.arg("run").current_dir(environment.get_root()).env_remove("ROWCAST_CONFIG").stderr(Stdio::null());
    if rustix::process::geteuid().is_root() {
        command.uid(65534).gid(65534);
    }
    let agent = ChildProcess(command.spawn().unwrap());
    environment.wait_for_log("/in: Permission denied");
    run_shell(&environment, "chmod 777 in").assert_exit_code(0);
    let watch_check_command = format!("grep -qs ^inotify /proc/{}/fdinfo/*", agent.0.id());
    wait_until("the directory is watched", || run_shell(&environment, &watch_check_command).exit_code == 0);
    assert!(!environment.read_log().contains("cannot be watched"), "{}", environment.read_log());
}
