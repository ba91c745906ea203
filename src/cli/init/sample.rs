//! Determines the columns of a sample file by reading it with the file source.

use std::path::{Path, PathBuf};

use super::arguments::Args;
use super::destination::Destination;
use super::heuristics;
use super::hocon::{HoconBuilder, format_value};
use super::prompt::Prompter;
use super::source_profile::{SourceProfile, build_usage_error};
use crate::cli::config::Config;
use crate::cli::exit_status::CommandError;
use crate::config::ConfigError;
use crate::contracts::{Item, SourceSender};
use crate::diagnostics::{Error, text};
use crate::row::{self, Batch};

/// Separate from the service's own directories, which the users who supply files cannot access.
const SYSTEM_DATA_DIRECTORY: &str = "/srv/rowcast";

/// A listener that references no column, and therefore accepts any file.
const PROBE_CONFIG: &str = r#"name = sample, inputPath = in, archivePath = done, hasHeader = true
target { url = "http://127.0.0.1/" }
event-mapper {
  sessionId { type = static, value = any }, name { type = static, value = any }, scenarios { type = static, values = [] }
  params { values = [] }
}
"#;

/// Reads the first batch of the sample file, and prompts for the listener name and its directories.
pub async fn inspect_sample(
    args: &Args,
    destination: &Destination,
    prompter: &Prompter,
) -> Result<SourceProfile, CommandError> {
    let sample_file = match &args.file {
        Some(path) => path.clone(),
        None => prompter.prompt_required_text("The path of a sample file", None, "--file")?.into(),
    };
    let batch = read_first_batch(&sample_file, &args.set).await?;
    let build_column = |(index, column): (usize, &row::Column)| heuristics::Column {
        name: column.name.clone(),
        hint: if heuristics::is_secret(&column.name) {
            String::new()
        } else {
            text::truncate_text(batch.get_row(0).get(index).text, 40).into()
        },
        is_nullable: batch
            .iter_rows()
            .any(|row| row.get_exclusion_reason().is_none() && row.get(index).text.is_empty()),
    };
    let columns = batch.schema.columns.iter().enumerate().map(build_column).collect();

    let name =
        prompter.prompt_text("The listener's name", args.name.as_deref(), &derive_listener_name(&sample_file))?;
    let (mut settings, mut directories) = (HoconBuilder::default(), Vec::new());
    let mut prompt_directory = |key, prompt: &str, option_value: &Option<PathBuf>, parent_name: &str| {
        let root = Path::new(if destination.base_directory.starts_with("/etc") { SYSTEM_DATA_DIRECTORY } else { "" });
        let default_path = root.join(parent_name).join(name.replace(['/', '.'], "_")).display().to_string();
        let mut path = prompter.prompt_text(
            prompt,
            option_value.as_ref().map(|path| path.to_string_lossy()).as_deref(),
            &default_path,
        )?;
        // User input is relative to the working directory, but configured paths are relative to the base directory.
        if option_value.is_some() || path != default_path {
            path = std::path::absolute(&path).map_or(path, |path| path.display().to_string());
        }
        directories.push(destination.base_directory.join(&path));
        Ok::<_, CommandError>(format!("{key} = {}", format_value(&path)))
    };
    settings
        .add_comment("A file is read once it is complete, and moved to the archive once all its rows are delivered.");
    settings.add_line(&prompt_directory("inputPath", "The directory to watch", &args.input, "inbox")?);
    settings.add_line(&prompt_directory("archivePath", "The directory for delivered files", &args.archive, "archive")?);
    Ok(SourceProfile { name, settings, columns, key_column: None, sample_file: Some(sample_file), directories })
}

/// Returns `signups` for `Signups 2026-05-01.csv.gz`.
fn derive_listener_name(sample_file: &Path) -> String {
    let file_name = sample_file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let words = file_name.split('.').next().unwrap_or_default().split(|character: char| !character.is_alphabetic());
    let name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
    if name.is_empty() { "files".to_owned() } else { name }
}

async fn read_first_batch(sample_file: &Path, settings: &[String]) -> Result<Batch, CommandError> {
    let convert_io_error = |error| Error::new(format!("cannot write a temporary file: {error}"), "check TMPDIR");
    let temp_directory = tempfile::tempdir().map_err(convert_io_error)?;
    let config_file = temp_directory.path().join("--set");
    std::fs::write(&config_file, format!("{PROBE_CONFIG}{}\n", settings.join("\n"))).map_err(convert_io_error)?;
    let convert_config_errors =
        |errors: Vec<ConfigError>| build_usage_error(format!("--set: {}", errors[0].message), &errors[0].fix);
    let config = Config::from_file(&config_file).map_err(convert_config_errors)?;
    let listener = &config.agent.listeners[0];
    let source = listener.source.create_file_source(sample_file).map_err(CommandError::Usage)?;

    let (output, mut items) = SourceSender::create_channel();
    let read_sample = async move { source.preview_rows(&listener.chain, &output).await };
    // Completing this future drops `items`, which stops `read_sample`.
    let receive_first_batch = async move {
        while let Some(item) = items.recv().await {
            match item {
                Item::Rows(batch) if !batch.is_empty() => return Some(batch),
                _ => {}
            }
        }
        None
    };
    match tokio::join!(read_sample, receive_first_batch) {
        (_, Some(batch)) => Ok(batch),
        (Ok(()), None) => Err(build_usage_error(
            format!("{} has no rows", sample_file.display()),
            "use a sample with a header and a row",
        )),
        (Err(read_error), None) => Err(Error::new(
            read_error.message,
            format!("{} (init takes a setting as --set 'KEY = VALUE')", read_error.fix),
        )
        .into()),
    }
}
