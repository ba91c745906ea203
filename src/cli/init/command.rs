//! Runs `rowcast init`: inspects the source, and builds the listener's mapping and target.

use std::path::Path;

use super::arguments::Args;
use super::destination::{Destination, WriteMode};
use super::hocon::{HoconBuilder, format_key, format_value};
use super::prompt::Prompter;
use super::secrets::Secrets;
use super::source_profile::{LOCAL_TARGET_URL, SourceProfile, build_usage_error, find_column_index};
use super::{heuristics, sample, table};
use crate::cli::exit_status::{CommandError, CommandResult, ExitStatus, report_error};
use crate::cli::output::print_line;
use crate::cli::preview;
use crate::config::get_default_file;

/// Writes `config_file`, then prints a preview of the first event and the commands to run next.
pub async fn run_command(config_file: &Path, args: Args) -> CommandResult {
    let prompter = Prompter::new(args.yes);
    let destination = Destination::choose_mode(config_file, &args, &prompter)?;
    let mut secrets = Secrets::from_config_file(config_file)?;
    let profile = match should_use_table(&args, &prompter)? {
        true => table::inspect_table(&args, &destination, &prompter, &mut secrets).await?,
        false => sample::inspect_sample(&args, &destination, &prompter).await?,
    };
    let mut listener = profile.settings.clone();
    args.set.iter().for_each(|setting| listener.add_line(setting));
    listener.add_block("event-mapper", build_mapper_block(&profile, &args, &prompter)?);
    // An added listener uses the top-level `target` of the existing configuration, unless `--target` is given.
    let target_url = (destination.mode != WriteMode::Add || args.target.is_some())
        .then(|| prompter.prompt_text("The API's URL", args.target.as_deref(), LOCAL_TARGET_URL))
        .transpose()?;
    let is_local = target_url.as_deref() == Some(LOCAL_TARGET_URL);
    let target = target_url.map(|url| build_target_block(&url, &args, &prompter, &mut secrets)).transpose()?;

    let mut document = HoconBuilder::default();
    if destination.mode != WriteMode::Add {
        document
            .add_comment("`rowcast check` tests this file without sending, and `rowcast preview` shows its events.");
        document
            .add_comment("`rowcast init --add` adds a listener. docs/reference/configuration.md has every setting.");
        document.add_line("");
    }
    match target {
        Some(target) if destination.mode == WriteMode::Add => listener.add_block("target", target),
        Some(target) => {
            document.add_comment("The API that receives the events.");
            document.add_block("target", target);
        }
        None => {}
    }
    document.add_line("");
    let mut named_listener = HoconBuilder::default();
    named_listener.add_comment("The position is stored under this name; after a rename, run `rowcast offsets move`.");
    named_listener.add_setting("name", &profile.name);
    named_listener.append_lines(listener);
    document.add_block("listeners +=", named_listener);

    let config = destination.write_config(&document.to_string(), &secrets, &profile.directories)?;
    print_line("An event will look like this:");
    // The file is already written, so a preview error is reported but does not fail the command.
    _ = preview::run_command(config_file, preview::Args::for_first_row(&profile.name, profile.sample_file.clone()))
        .await
        .map_err(report_error);
    print_next_steps(&config.agent.file, &profile, is_local);
    Ok(ExitStatus::Success)
}

fn should_use_table(args: &Args, prompter: &Prompter) -> Result<bool, CommandError> {
    match (args.table.has_any_option(), args.file.is_some()) {
        (true, true) => Err(build_usage_error("the options are for both a file and a table", "run init once for each")),
        (false, false) => {
            match prompter.prompt_selection("Source type", &["A SQL table", "Files in a directory"], 0)? {
                Some(choice) => Ok(choice == 0),
                None => Err(build_usage_error(
                    "no source is specified",
                    "give --file SAMPLE, or --url URL and --table TABLE",
                )),
            }
        }
        (is_table, _) => Ok(is_table),
    }
}

fn build_mapper_block(profile: &SourceProfile, args: &Args, prompter: &Prompter) -> Result<HoconBuilder, CommandError> {
    let columns = &profile.columns;
    let session_index = match &args.session {
        Some(name) => find_column_index(columns, name, "--session")?,
        None => {
            let default_index = heuristics::infer_session_column(columns, profile.key_column.as_deref(), &profile.name);
            let labels: Vec<String> = columns.iter().map(heuristics::Column::format_label).collect();
            prompter
                .prompt_selection("Which column contains the session id?", &labels, default_index)?
                .unwrap_or(default_index)
        }
    };
    let event_name = prompter.prompt_text("The events' name", args.event.as_deref(), &profile.name)?;
    let scenarios = prompter.prompt_text("Scenarios, comma-separated", args.scenarios.as_deref(), &profile.name)?;
    let scenarios: Vec<String> = scenarios.split(',').map(|name| format_value(name.trim())).collect();

    // Columns with duplicate names can only be mapped by index.
    let is_ambiguous = |name: &str| find_column_index(columns, name, "").is_err();
    let format_field = |index: usize| match &columns[index].name {
        name if is_ambiguous(name) => format!("{{ type = index, value = {index} }}"),
        name => format!("{{ type = name, value = {} }}", format_value(name)),
    };
    let mut values = HoconBuilder::default();
    for (index, heuristics::Column { name, .. }) in columns.iter().enumerate() {
        let entry = match is_ambiguous(name) {
            true => format!("{} {}", format_key(&format!("{name}_{index}")), format_field(index)),
            false => format!("{} = {}", format_key(name), format_value(name)),
        };
        if heuristics::is_secret(name) {
            values.add_comment("Omitted, because the column name suggests a secret.");
            values.add_disabled_line(&entry);
        } else {
            values.add_line(&entry);
        }
    }
    let mut params = HoconBuilder::default();
    params.add_setting("type", "name");
    params.add_block("values", values);

    let mut mapper = HoconBuilder::default();
    mapper.add_comment("A session's events are sent in order. A row without a session id is dead-lettered.");
    mapper.add_line(&format!("sessionId {}", format_field(session_index)));
    mapper.add_line(&format!("scenarios {{ type = static, values = [{}] }}", scenarios.join(", ")));
    mapper.add_line(&format!("name {{ type = static, value = {} }}", format_value(&event_name)));
    mapper.add_comment("The event's data, as key = column.");
    mapper.add_block("params", params);
    Ok(mapper)
}

fn build_target_block(
    url: &str,
    args: &Args,
    prompter: &Prompter,
    secrets: &mut Secrets,
) -> Result<HoconBuilder, CommandError> {
    let mut target = HoconBuilder::default();
    if url == LOCAL_TARGET_URL {
        target.add_comment("This is the address of `rowcast receive`, which prints the events that it receives.");
    }
    match url.contains(['@', '?']) {
        true => secrets.add_secret_setting(&mut target, "url", "API_URL", url)?,
        false => target.add_setting("url", url),
    }
    let app_id = match url == LOCAL_TARGET_URL {
        true => args.app_id.clone().unwrap_or_default(),
        false => prompter.prompt_text("The app id, if the API needs one", args.app_id.as_deref(), "")?,
    };
    if !app_id.is_empty() {
        let secret = secrets.resolve_secret("APP_SECRET", "The app secret", prompter)?;
        let build_missing_secret_error =
            || build_usage_error("the app id has no secret", "set the variable APP_SECRET for this command");
        target.add_setting("appId", &app_id);
        secrets.add_secret_setting(
            &mut target,
            "appSecret",
            "APP_SECRET",
            secret.ok_or_else(build_missing_secret_error)?.expose_secret(),
        )?;
    }
    Ok(target)
}

fn print_next_steps(config_file: &Path, profile: &SourceProfile, is_local: bool) {
    let is_default = config_file == get_default_file();
    let config_option = if is_default { String::new() } else { format!(" -c {}", config_file.display()) };
    let (sudo_prefix, start_command) = match is_default && config_file.is_absolute() {
        true => ("sudo ", "sudo systemctl enable --now rowcast   (reload, if it is running)".to_owned()),
        false if Path::new("start.sh").exists() => ("", format!("./start.sh{config_option}")),
        false => ("", format!("rowcast run{config_option}")),
    };
    print_line("Next:");
    if is_local {
        print_line("  rowcast receive   (in another terminal, or set the target's `url`)");
    }
    print_line(format_args!("  {sudo_prefix}rowcast check{config_option}"));
    print_line(format_args!("  {start_command}"));
    if let Some(directory) = profile.directories.first() {
        print_line(format_args!("Then put files in {}", directory.display()));
    }
}
