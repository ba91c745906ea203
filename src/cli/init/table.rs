//! Reads a table's metadata from the database catalog, and infers its slider and key columns.

use std::path::Path;

use super::arguments::{Args, TableArgs};
use super::destination::Destination;
use super::heuristics;
use super::hocon::{HoconBuilder, format_value};
use super::prompt::Prompter;
use super::secrets::Secrets;
use super::source_profile::{SourceProfile, build_usage_error, find_column_index};
use crate::cli::exit_status::CommandError;
use crate::clients::database::Login;
use crate::diagnostics::{Error, ErrorCode, Secret};
use crate::sources::sql::{Database, ResultColumn, Table, ValueGenerator};

/// Connects to the database, and builds the listener's source settings. Adds any password to `secrets`.
pub async fn inspect_table(
    init_args: &Args,
    destination: &Destination,
    prompter: &Prompter,
    secrets: &mut Secrets,
) -> Result<SourceProfile, CommandError> {
    let args = &init_args.table;
    let (login, connection) = build_login(args, &destination.base_directory, prompter, secrets)?;
    let database = Database::open_shared(&login, &destination.base_directory)
        .map_err(|error| CommandError::Usage(error.with_location("--url")))?;
    let convert_connection_error = |error: Error| match error.code == Some(ErrorCode::LoginFailed) || error.is_transient
    {
        true => Error::new(error.message, "check that the database is running, and --url, --user and DB_PASSWORD"),
        false => error,
    };
    database.query_rows("SELECT 1").await.map_err(convert_connection_error)?;

    let table_name = prompter.prompt_required_text("The table", args.table.as_deref(), "--table")?;
    let (query, result_columns) = describe_table(&database, &table_name).await?;
    let origin = result_columns.iter().find_map(|column| column.origin.as_ref());
    let table = database.read_table(origin.map_or(&table_name, |origin| &origin.table)).await?;
    let build_column = |column: &ResultColumn| {
        let catalog_column = table.find_column(&column.name);
        let hint = catalog_column.map(|catalog_column| catalog_column.type_name.clone()).unwrap_or_default();
        heuristics::Column {
            name: column.name.clone(),
            hint,
            is_nullable: catalog_column.is_none_or(|catalog_column| catalog_column.is_nullable),
        }
    };
    let columns: Vec<heuristics::Column> = result_columns.iter().map(build_column).collect();
    let unqualified_name = table_name.rsplit('.').next().unwrap_or_default().trim_matches(['"', '`', '[', ']']);
    let name = prompter.prompt_text("The listener's name", init_args.name.as_deref(), unqualified_name)?;

    let mut settings = HoconBuilder::default();
    settings.add_line("interval = 5 seconds");
    settings.add_block("connection", connection);
    settings.add_comment(
        "Any SELECT is supported, including joins and conditions. rowcast adds the bound, the order and the paging.",
    );
    settings.add_setting("query", &query);
    let slider = &result_columns[choose_slider(args, &result_columns, &columns, &table, prompter)?];
    write_slider_settings(&mut settings, slider, &table);
    write_start_setting(&mut settings, args, prompter)?;
    let key = write_key_setting(&mut settings, args, &columns, &table)?;
    let key = <[String; 1]>::try_from(key).ok().map(|[column]| column);
    Ok(SourceProfile { name, settings, columns, key_column: key, sample_file: None, directories: Vec::new() })
}

fn build_login(
    args: &TableArgs,
    base_directory: &Path,
    prompter: &Prompter,
    secrets: &mut Secrets,
) -> Result<(Login, HoconBuilder), CommandError> {
    let mut url = prompter.prompt_required_text(
        "The database's URL, such as postgres://host/shop",
        args.url.as_deref(),
        "--url",
    )?;
    let mut connection = HoconBuilder::default();
    if let Some(path) = url.trim_start_matches("jdbc:").strip_prefix("sqlite:") {
        // User input is relative to the working directory, but configured paths are relative to the base directory.
        let path =
            std::env::current_dir().unwrap_or_default().join(path.trim_start_matches("file:").trim_start_matches("//"));
        url = format!("jdbc:sqlite:{}", path.strip_prefix(base_directory).unwrap_or(&path).display());
        connection.add_setting("url", &url);
        return Ok((Login { url: Secret::new(url), ..Login::default() }, connection));
    }
    let normalized_url = url.to_lowercase().replace(' ', "");
    let has_password = ["password=", "pwd="].iter().any(|key| normalized_url.contains(key))
        || normalized_url
            .split_once("//")
            .and_then(|(_, remainder)| remainder.rsplit_once('@'))
            .is_some_and(|(user, _)| user.contains(':'));
    let has_user = ["@", "user=", "userid=", "username=", "uid="].iter().any(|marker| normalized_url.contains(marker));
    match has_password {
        true => secrets.add_secret_setting(&mut connection, "url", "DB_URL", &url)?,
        false => connection.add_setting("url", &url),
    }
    let user =
        if has_user { args.user.clone() } else { Some(prompter.prompt_text("The user", args.user.as_deref(), "")?) };
    let user = user.filter(|user| !user.is_empty()).inspect(|user| connection.add_setting("user", user));
    let password = if has_password { None } else { secrets.resolve_secret("DB_PASSWORD", "The password", prompter)? };
    if let Some(password) = &password {
        secrets.add_secret_setting(&mut connection, "password", "DB_PASSWORD", password.expose_secret())?;
    }
    Ok((Login { url: Secret::new(url), user, password }, connection))
}

/// Returns the query and its columns. A shell strips the quotes from `"Order"`, so a quoted `table` is tried too.
async fn describe_table(database: &Database, table: &str) -> Result<(String, Vec<ResultColumn>), CommandError> {
    let opening_quote = database.dialect.create_parser_dialect().identifier_quote_style(table).unwrap_or('"');
    let closing_quote = if opening_quote == '[' { ']' } else { opening_quote };
    let quote_identifier = |part: &str| {
        format!(
            "{opening_quote}{}{closing_quote}",
            part.replace(closing_quote, &format!("{closing_quote}{closing_quote}"))
        )
    };
    let quoted_name = table.split('.').map(quote_identifier).collect::<Vec<_>>().join(".");
    let is_identifier = table.contains([opening_quote, '"'])
        || table.chars().all(|character| character.is_alphanumeric() || "_.".contains(character));
    let mut first_error = None;
    for name in is_identifier.then_some(table).into_iter().chain([quoted_name.as_str()]) {
        let query = format!("SELECT * FROM {name}");
        match database.describe_query(&query).await {
            Ok(columns) => return Ok((query, columns)),
            Err(error) => _ = first_error.get_or_insert(error.message),
        }
    }
    Err(Error::new(first_error.unwrap_or_default(), "correct --table, or grant the user SELECT on it").into())
}

fn is_changed_by_updates(name: &str, table: &Table) -> bool {
    table.find_column(name).is_some_and(|column| column.generator == Some(ValueGenerator::OnUpdate))
        || heuristics::is_update_time(name)
}

/// Lower is better. Returns `None` without evidence that new rows get higher values, since a wrong slider loses rows.
fn rank_slider_column(column: &ResultColumn, table: &Table) -> Option<(bool, bool, u8)> {
    let catalog_column = table.find_column(&column.name);
    let is_time = column.value_types.first()?.is_time();
    let priority = match catalog_column.and_then(|catalog_column| catalog_column.generator) {
        _ if catalog_column.is_some_and(|catalog_column| catalog_column.cached_sequence.is_some()) => return None,
        Some(ValueGenerator::Sequence | ValueGenerator::CommitOrder) => 0,
        _ if is_time && heuristics::is_creation_time(&column.name) => 1,
        Some(ValueGenerator::OnUpdate) => 2,
        _ if is_time && heuristics::is_update_time(&column.name) => 2,
        _ => return None,
    };
    // An update time emits an event per update, so it ranks last even if it is the only indexed candidate.
    Some((priority == 2, !table.is_indexed(&column.name), priority))
}

fn choose_slider(
    args: &TableArgs,
    result_columns: &[ResultColumn],
    columns: &[heuristics::Column],
    table: &Table,
    prompter: &Prompter,
) -> Result<usize, CommandError> {
    let mut candidate_indexes: Vec<usize> =
        (0..result_columns.len()).filter(|&index| !result_columns[index].value_types.is_empty()).collect();
    candidate_indexes
        .sort_by_key(|&index| rank_slider_column(&result_columns[index], table).unwrap_or((true, true, u8::MAX)));
    let labels: Vec<String> = candidate_indexes.iter().map(|&index| columns[index].format_label()).collect();
    let Some(&best_index) = candidate_indexes.first() else {
        return Err(build_usage_error(
            "the table has no number or time by which to find new rows",
            "add a column such as created_at",
        ));
    };
    let build_slider_error = |message: String| {
        build_usage_error(message, format!("set --slider to a column that always increases: {}", labels.join(", ")))
    };
    if let Some(name) = &args.slider {
        let index = find_column_index(columns, name, "--slider")?;
        return if candidate_indexes.contains(&index) {
            Ok(index)
        } else {
            Err(build_slider_error(format!("{name} is neither a number nor a time")))
        };
    }
    match prompter.prompt_selection("Which column increases with each new row?", &labels, 0)? {
        Some(choice) => Ok(candidate_indexes[choice]),
        None if rank_slider_column(&result_columns[best_index], table).is_some() => Ok(best_index),
        None => {
            Err(build_slider_error("the catalog does not show which column increases with each new row".to_owned()))
        }
    }
}

fn write_slider_settings(settings: &mut HoconBuilder, slider: &ResultColumn, table: &Table) {
    let name = &slider.name;
    settings.add_comment(&match is_changed_by_updates(name, table) {
        true => format!("New rows are detected by {name}. An update changes it too, so each update is an event."),
        false => format!("New rows are detected by {name}, including late commits. An update produces no event."),
    });
    settings.add_setting("sliderType", if slider.value_types[0].is_time() { "dateColumn" } else { "numericColumn" });
    settings.add_setting("sliderColumn", name);
}

fn write_start_setting(settings: &mut HoconBuilder, args: &TableArgs, prompter: &Prompter) -> Result<(), CommandError> {
    let choices = ["Only rows that are added after the first start", "Existing rows too"];
    let start = match &args.start {
        Some(start) => Some(start.as_str()),
        None => {
            (prompter.prompt_selection("Which rows are to be sent?", &choices, 0)? == Some(1)).then_some("beginning")
        }
    };
    settings.add_comment("Without `start`, only rows newer than the first run are sent.");
    match start {
        Some(start) => settings.add_setting("start", start),
        None => settings.add_disabled_line("start = beginning"),
    }
    Ok(())
}

/// Returns the names of the key columns.
fn write_key_setting(
    settings: &mut HoconBuilder,
    args: &TableArgs,
    columns: &[heuristics::Column],
    table: &Table,
) -> Result<Vec<String>, CommandError> {
    let format_setting = |key: &[String]| {
        format!("keyColumns = [{}]", key.iter().map(|name| format_value(name)).collect::<Vec<_>>().join(", "))
    };
    if !args.key.is_empty() {
        let resolve_column_name = |name: &String| Ok(columns[find_column_index(columns, name, "--key")?].name.clone());
        let key = args.key.iter().map(resolve_column_name).collect::<Result<Vec<_>, CommandError>>()?;
        settings.add_line(&format_setting(&key));
        return Ok(key);
    }
    let key = table.list_unique_keys().next().map(|index| index.columns.clone()).unwrap_or_default();
    if key.is_empty() {
        settings.add_comment(
            "The catalog shows no key, so rows are identified by their content. `keyColumns` can name one.",
        );
    } else {
        settings.add_comment("Rows are identified by the table's key. Set it explicitly if the query becomes a join.");
        settings.add_disabled_line(&format_setting(&key));
    }
    Ok(key)
}
