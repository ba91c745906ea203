//! Builds the benchmark cases for rowcast and for the peer tools that it is compared with.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::data::COLUMNS;
use crate::runner::{BenchmarkCase, CompletionMode};

pub const BATCH_SETTINGS: &str = "batch { size = 500 }";

/// The configuration of one listener. The placeholder `URL` in any setting is replaced with the receiver's URL.
#[derive(Clone)]
pub struct ListenerSetup {
    source: String,
    /// A file, or a directory of files, to link into the input directory.
    input: Option<PathBuf>,
    pub mapper: String,
    pub target: String,
    extra_settings: String,
    command_arguments: Vec<String>,
}

pub fn build_mapper(session_column: &str, params: &str) -> String {
    format!(
        "event-mapper {{ sessionId {{ type = name, value = {session_column} }}\n\
         scenarios {{ type = static, values = [s1, s2] }}, name {{ type = static, value = registerEvent }}\n{params} }}"
    )
}

/// Maps the columns to `p1`, `p2` and so on, as the peer tools do.
pub fn build_numbered_params() -> String {
    let values: Vec<String> = (1..).zip(COLUMNS).map(|(number, name)| format!("p{number} = {name}")).collect();
    format!("params {{ type = name, values {{ {} }} }}", values.join(", "))
}

impl ListenerSetup {
    pub fn new(source: String) -> Self {
        Self {
            source,
            input: None,
            mapper: build_mapper("id", &build_numbered_params()),
            target: "url = \"URL\", appId = user, appSecret = pass".to_owned(),
            extra_settings: String::new(),
            command_arguments: vec!["run".to_owned(), "--once".to_owned()],
        }
    }

    pub fn from_files(input: &Path) -> Self {
        Self { input: Some(input.to_owned()), ..Self::new("inputPath = in, archivePath = archive".to_owned()) }
    }

    pub fn from_table(url: &str) -> Self {
        Self::from_query(url, "SELECT * FROM bench WHERE id > {id} ORDER BY id", "numericColumn", "id")
    }

    pub fn from_query(url: &str, query: &str, slider_type: &str, column: &str) -> Self {
        Self::new(format!(
            "connection {{ url = \"{url}\" }}\nquery = \"{query}\"\n\
             sliderType = {slider_type}, sliderColumn = {column}, start = beginning"
        ))
    }

    pub fn with_target_settings(self, settings: &str) -> Self {
        Self { target: format!("{}\n{settings}", self.target), ..self }
    }

    pub fn with_batching(self) -> Self {
        self.with_target_settings(BATCH_SETTINGS)
    }

    pub fn with_mapper(self, mapper: String) -> Self {
        Self { mapper, ..self }
    }

    pub fn with_settings(self, settings: &str) -> Self {
        Self { extra_settings: format!("{}\n{settings}", self.extra_settings), ..self }
    }

    pub fn with_arguments(self, arguments: &[&str]) -> Self {
        Self { command_arguments: arguments.iter().map(|argument| (*argument).to_owned()).collect(), ..self }
    }

    /// Returns all listener settings except `name` and `target`.
    pub fn build_listener_config(&self) -> String {
        format!("{}\n{}\n{}\n", self.source, self.mapper, self.extra_settings)
    }

    /// Writes the configuration and the inputs to `directory`, and returns the command to run there.
    pub fn prepare_command(&self, directory: &Path, url: &str) -> Command {
        let config = format!("name = bench\n{}target {{ {} }}\n", self.build_listener_config(), self.target);
        fs::create_dir_all(directory.join("in")).unwrap();
        let inputs: Vec<PathBuf> = match &self.input {
            Some(input_directory) if input_directory.is_dir() => {
                input_directory.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
            }
            file => file.iter().cloned().collect(),
        };
        for input in inputs {
            fs::hard_link(&input, directory.join("in").join(input.file_name().unwrap())).unwrap();
        }
        let mut command = build_rowcast_command(directory, &config.replace("URL", url));
        command.args(&self.command_arguments);
        command
    }

    pub fn into_case(self, label: &str) -> BenchmarkCase {
        BenchmarkCase::new(label, CompletionMode::ExitAfterDelivery, move |directory, url| {
            self.prepare_command(directory, url)
        })
    }

    /// Creates a case whose event count is not checked, for a command that delivers only some rows or none.
    pub fn into_exit_only_case(self, label: &str) -> BenchmarkCase {
        let mut case = self.into_case(label);
        case.completion_mode = CompletionMode::ExitOnly;
        case
    }
}

pub fn build_rowcast_command(directory: &Path, config: &str) -> Command {
    fs::write(directory.join("application.conf"), config).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_rowcast"));
    command.args(["-c", "application.conf"]).current_dir(directory).stderr(std::process::Stdio::null());
    command
}

/// Creates a case that runs the script `driver` with the receiver's URL, followed by `arguments`.
pub fn create_peer_case(driver: &str, completion_mode: CompletionMode, arguments: &[&str]) -> Option<BenchmarkCase> {
    let (Some(peers_directory), Some(python)) = (std::env::var_os("ROWCAST_PEERS"), std::env::var_os("ROWCAST_PYTHON"))
    else {
        println!("  skipping {driver}: set ROWCAST_PEERS to its directory");
        return None;
    };
    let script = Path::new(&peers_directory).join(driver);
    let arguments: Vec<String> = arguments.iter().map(|argument| (*argument).to_owned()).collect();
    Some(BenchmarkCase::new(driver, completion_mode, move |_, url| {
        let mut command = Command::new(&python);
        command.arg(&script).arg(url).args(&arguments);
        command
    }))
}
