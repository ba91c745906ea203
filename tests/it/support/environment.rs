//! A temporary working directory with a configuration file, in which tests run the rowcast executable.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::wait_until;

pub struct TestEnvironment {
    directory: tempfile::TempDir,
    variables: Vec<(String, String)>,
    pub binary: PathBuf,
}

#[derive(Debug)]
pub struct CommandOutput {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    pub fn from_command(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let decode_text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            exit_code: output.status.code().unwrap_or(-1),
            stdout: decode_text(&output.stdout),
            stderr: decode_text(&output.stderr),
        }
    }

    #[track_caller]
    pub fn assert_exit_code(self, expected_code: i32) -> Self {
        assert_eq!(self.exit_code, expected_code, "{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that stdout or stderr contains `expected_text`.
    #[track_caller]
    pub fn assert_output_contains(self, expected_text: &str) -> Self {
        assert!(
            self.get_combined_output().contains(expected_text),
            "expected {expected_text:?} in:\n{}",
            self.get_combined_output()
        );
        self
    }

    pub fn get_combined_output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    pub fn parse_json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl TestEnvironment {
    pub fn new(config: &str) -> Self {
        let directory = tempfile::Builder::new().prefix("rowcast-").tempdir().unwrap();
        let environment = Self { directory, variables: Vec::new(), binary: env!("CARGO_BIN_EXE_rowcast").into() };
        environment.write_config(config);
        environment
    }

    pub fn with_env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Shifts the agent's wall clock with libfaketime by the value in the file `clock-offset`, initially `offset`.
    pub fn with_fake_clock(self, offset: &str) -> Self {
        let library = fs::read_dir("/usr/lib")
            .unwrap()
            .map(|entry| entry.unwrap().path().join("faketime/libfaketimeMT.so.1"))
            .find(|path| path.exists())
            .expect("libfaketime is not installed: use scripts/test.sh");
        let offset_file = self.write_file("clock-offset", offset);
        self.with_env("LD_PRELOAD", library.to_str().unwrap())
            .with_env("FAKETIME_TIMESTAMP_FILE", offset_file.to_str().unwrap())
            .with_env("FAKETIME_NO_CACHE", "1")
            .with_env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
            .with_env("NO_FAKE_STAT", "1")
    }

    /// Like `with_fake_clock`, but also shifts the monotonic clock, so that a write to `clock-offset` expires timeouts.
    pub fn with_fake_monotonic_clock(self) -> Self {
        self.with_fake_clock("+0").with_env("FAKETIME_DONT_FAKE_MONOTONIC", "0")
    }

    pub fn write_config(&self, config: &str) {
        self.write_file("conf/application.conf", config);
    }

    pub fn get_root(&self) -> &Path {
        self.directory.path()
    }

    pub fn resolve_path(&self, relative_path: &str) -> PathBuf {
        self.get_root().join(relative_path)
    }

    /// Writes the file atomically, and creates its parent directories.
    pub fn write_file(&self, relative_path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let (path, temp_path) = (self.resolve_path(relative_path), self.resolve_path(".draft"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&temp_path, content).unwrap();
        fs::rename(temp_path, &path).unwrap();
        path
    }

    /// Returns the text of the file, or an empty string if it cannot be read.
    pub fn read_file(&self, relative_path: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.resolve_path(relative_path)).unwrap_or_default()).into_owned()
    }

    pub fn read_log(&self) -> String {
        self.read_file("logs/application.log")
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the log contains {text:?}"), || self.read_log().contains(text));
    }

    pub fn build_command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(args).current_dir(self.get_root()).stdin(Stdio::null());
        for variable_name in ["ROWCAST_CONFIG", "http_proxy", "https_proxy", "all_proxy"] {
            command.env_remove(variable_name).env_remove(variable_name.to_uppercase());
        }
        command.envs(self.variables.iter().cloned());
        command
    }

    pub fn run_command(&self, args: &[&str]) -> CommandOutput {
        CommandOutput::from_command(&mut self.build_command(args))
    }

    pub fn run_once(&self) -> CommandOutput {
        self.run_command(&["run", "--once"])
    }

    /// Returns the first listener's entry in `status --json`.
    /// The value is null if the agent has started but its listeners have not.
    pub fn get_listener_status(&self) -> Value {
        self.run_command(&["status", "--json"]).parse_json_lines()[0]["listeners"][0].clone()
    }

    pub fn list_dead_letters(&self) -> Vec<Value> {
        self.run_command(&["dead-letters", "list", "--json"]).assert_exit_code(0).parse_json_lines()
    }

    /// Starts the agent, and waits for its startup log message.
    #[track_caller]
    pub fn start_agent(&self) -> ChildProcess {
        let count_starts = || self.read_log().matches(" started, with ").count();
        let initial_start_count = count_starts();
        let mut process = self.spawn_command(&["run"]);
        wait_until("the agent has started", || {
            assert!(process.is_alive(), "the agent exited: {}", self.read_file("stderr.txt"));
            count_starts() > initial_start_count
        });
        process
    }

    /// Runs rowcast with `args` in the background, and appends its stderr to `stderr.txt`.
    pub fn spawn_command(&self, args: &[&str]) -> ChildProcess {
        let stderr = fs::File::options().create(true).append(true).open(self.resolve_path("stderr.txt")).unwrap();
        ChildProcess(self.build_command(args).stdout(Stdio::null()).stderr(stderr).spawn().unwrap())
    }
}

impl Drop for TestEnvironment {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.read_log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("--- last 40 log lines\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}

/// Waits until the running agent has completed a poll that started after this call.
#[track_caller]
pub fn wait_for_poll(environment: &TestEnvironment) {
    for _ in 0..2 {
        let previous_poll_time = environment.get_listener_status()["lastPoll"].take();
        wait_until("a poll ends", || environment.get_listener_status()["lastPoll"] != previous_poll_time);
    }
}

/// A child process, which is killed on drop.
pub struct ChildProcess(pub Child);

impl ChildProcess {
    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn is_alive(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }

    /// Returns the exit code, or -1 if a signal terminated the process.
    #[track_caller]
    pub fn wait_for_exit(mut self) -> i32 {
        wait_until("the process exits", || !self.is_alive());
        self.0.wait().unwrap().code().unwrap_or(-1)
    }

    /// Sends SIGTERM, and asserts that the exit code is 0.
    #[track_caller]
    pub fn stop_process(self) {
        self.send_signal(Signal::TERM);
        assert_eq!(self.wait_for_exit(), 0);
    }

    /// Sends SIGKILL, by dropping `self`.
    pub fn kill_process(self) {}

    pub fn get_peak_memory_kb(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse().ok()).unwrap()
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
