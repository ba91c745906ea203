//! Writes the generated configuration after validating it.
//!
//! Invariant: existing content is either kept in the file or copied to a backup.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, chown};
use std::path::{Path, PathBuf};

use super::arguments::Args;
use super::prompt::Prompter;
use super::secrets::Secrets;
use super::source_profile::{LOCAL_TARGET_URL, build_usage_error};
use crate::cli::config::Config;
use crate::cli::exit_status::CommandError;
use crate::cli::output::print_line;
use crate::config::get_base_directory;
use crate::diagnostics::Error;

const SET_GROUP_ID: u32 = 0o2000;

/// How the generated text is combined with an existing configuration file.
#[derive(Clone, Copy, PartialEq)]
pub enum WriteMode {
    Create,
    Add,
    Replace,
}

/// The configuration file to write, and its existing content.
pub struct Destination {
    file: PathBuf,
    /// The directory against which the file's relative paths are resolved.
    pub base_directory: PathBuf,
    pub mode: WriteMode,
    existing_text: String,
}

fn build_io_error_mapper(path: &Path) -> impl Fn(io::Error) -> CommandError {
    move |error| {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => "run init with sudo, or name another file with -c",
            _ => "check the path, or name another file with -c",
        };
        Error::new(error, fix).with_location(path.display()).into()
    }
}

/// Whether `text` has no setting other than the local target, like the packaged default file.
fn is_default_config(text: &str) -> bool {
    let settings: String =
        text.lines().filter(|line| !line.trim_start().starts_with('#')).flat_map(str::split_whitespace).collect();
    settings.is_empty() || settings == format!("target{{url=\"{LOCAL_TARGET_URL}\"}}")
}

impl Destination {
    /// Called before the other prompts, so that an unwritable or conflicting `file` fails early.
    pub fn choose_mode(file: &Path, args: &Args, prompter: &Prompter) -> Result<Self, CommandError> {
        let existing_text = match File::options().read(true).append(true).open(file).and_then(io::read_to_string) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            read_result => Some(read_result.map_err(build_io_error_mapper(file))?),
        };
        let choices = ["Add a listener to it", "Replace it, and keep a copy"];
        let mode = match &existing_text {
            None => WriteMode::Create,
            Some(_) if args.add => WriteMode::Add,
            Some(text) if args.force || is_default_config(text) => WriteMode::Replace,
            Some(_) => match prompter.prompt_selection(&format!("{} already exists", file.display()), &choices, 0)? {
                Some(choice) => [WriteMode::Add, WriteMode::Replace][choice],
                None => {
                    let fix = "give --add to add a listener to it, --force to replace it, or -c FILE to write another";
                    return Err(build_usage_error(format!("{} already exists", file.display()), fix));
                }
            },
        };
        Ok(Self {
            file: file.to_owned(),
            base_directory: get_base_directory(file),
            mode,
            existing_text: existing_text.unwrap_or_default(),
        })
    }

    /// Validates `text`, then writes it and `secrets`, and creates `directories`. Returns the loaded configuration.
    pub fn write_config(&self, text: &str, secrets: &Secrets, directories: &[PathBuf]) -> Result<Config, CommandError> {
        let file = std::path::absolute(&self.file).map_err(build_io_error_mapper(&self.file))?;
        let directory = file.parent().unwrap_or(&file);
        fs::create_dir_all(directory).map_err(build_io_error_mapper(directory))?;
        let full_text = if self.mode == WriteMode::Add {
            format!("{}\n{text}", self.existing_text.trim_end())
        } else {
            text.to_owned()
        };
        let mut temp_file = tempfile::Builder::new()
            .prefix(".init")
            .suffix(".conf")
            .tempfile_in(directory)
            .map_err(build_io_error_mapper(directory))?;
        temp_file.write_all(full_text.as_bytes()).map_err(build_io_error_mapper(directory))?;

        let original_length = append_secrets(secrets, directory).map_err(build_io_error_mapper(&secrets.file))?;
        crate::runtime::check_failpoint!("init.after_secrets");
        let config = self.install_config(temp_file.path(), &full_text, directories).inspect_err(|_| {
            if let Some(original_length) = original_length {
                _ = File::options().write(true).open(&secrets.file).and_then(|file| file.set_len(original_length));
            }
        })?;
        for (name, _) in &secrets.new_variables {
            print_line(format_args!("Added {name} to {}", secrets.file.display()));
        }
        Ok(config)
    }

    /// Validates `temp_file`, whose content is `text`, then creates `directories` and writes `text` to the destination.
    fn install_config(&self, temp_file: &Path, text: &str, directories: &[PathBuf]) -> Result<Config, CommandError> {
        let mut config = Config::from_file(temp_file).map_err(|mut errors| {
            for config_error in errors.iter_mut().filter(|config_error| *config_error.location.file == *temp_file) {
                config_error.location.file = self.file.as_path().into();
            }
            print_line("Nothing was written, because the configuration would be invalid:");
            errors
        })?;
        config.agent.file.clone_from(&self.file);

        for directory in directories {
            create_directory(directory, &config.agent.store.directory).map_err(|error| {
                Error::new(error, "specify other directories with --input and --archive")
                    .with_location(directory.display())
            })?;
        }
        if self.mode == WriteMode::Replace && !self.existing_text.trim().is_empty() {
            print_line(format_args!(
                "Kept the earlier file as {}",
                self.create_backup().map_err(build_io_error_mapper(&self.file))?.display()
            ));
        }
        self.overwrite_file(text).map_err(build_io_error_mapper(&self.file))?;
        print_line(format_args!("Wrote {}", self.file.display()));
        Ok(config)
    }

    /// Writes in place, which preserves the file's owner, mode and links.
    fn overwrite_file(&self, text: &str) -> io::Result<()> {
        // When adding, `text` starts with the existing content, which has no backup and must survive a failed write.
        let mut file =
            File::options().write(true).create(true).truncate(self.mode != WriteMode::Add).open(&self.file)?;
        crate::runtime::check_failpoint!("init.before_config_write");
        file.write_all(text.as_bytes())
    }

    fn create_backup(&self) -> io::Result<PathBuf> {
        let mut names = (1..).map(|number| self.file.with_added_extension(format!("old{number}")));
        let backup_path = names.find(|name| name.symlink_metadata().is_err()).expect("the range is unbounded");
        fs::copy(&self.file, &backup_path).map(|_| backup_path)
    }
}

/// Returns the original length of the secrets file, or `None` if nothing was appended.
fn append_secrets(secrets: &Secrets, directory: &Path) -> io::Result<Option<u64>> {
    if secrets.new_variables.is_empty() {
        return Ok(None);
    }
    // The packaged directory has the setgid bit, so new files get the service's group, which needs read access.
    let mode = if directory.metadata()?.mode() & SET_GROUP_ID == 0 { 0o600 } else { 0o640 };
    let mut file = File::options().read(true).append(true).create(true).mode(mode).open(&secrets.file)?;
    let existing_text = io::read_to_string(&file)?;
    let separator = if existing_text.is_empty() || existing_text.ends_with('\n') { "" } else { "\n" };
    write!(file, "{separator}{}", secrets.format_new_variables())?;
    Ok(Some(existing_text.len() as u64))
}

/// Under `sudo`, assigns a new `directory` to the service's user, which is the owner of the state directory.
fn create_directory(directory: &Path, state: &Path) -> io::Result<()> {
    if directory.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(directory)?;
    match state.metadata() {
        Ok(state) if rustix::process::geteuid().is_root() => chown(directory, Some(state.uid()), Some(state.gid())),
        _ => Ok(()),
    }
}
