//! The options of `rowcast init`.

use std::path::PathBuf;

#[derive(clap::Args)]
#[command(
    after_help = "On a terminal, init prompts for values that the options omit. It reads passwords from the variables \
                  DB_PASSWORD and APP_SECRET, and stores them in secrets.env beside the configuration."
)]
pub struct Args {
    /// A sample of the input files; it is not modified
    #[arg(long, value_name = "SAMPLE", help_heading = "From a file", conflicts_with_all = ["url", "table"])]
    pub file: Option<PathBuf>,
    /// The directory to watch [default: inbox/NAME, or /srv/rowcast/inbox/NAME for a configuration under /etc]
    #[arg(long, value_name = "DIR", help_heading = "From a file", conflicts_with_all = ["url", "table"])]
    pub input: Option<PathBuf>,
    /// The directory for delivered files [default: archive/NAME, under the same root as the default of --input]
    #[arg(long, value_name = "DIR", help_heading = "From a file", conflicts_with_all = ["url", "table"])]
    pub archive: Option<PathBuf>,
    #[command(flatten, next_help_heading = "From a table")]
    pub table: TableArgs,
    /// The listener name [default: the file or table name]
    #[arg(long, help_heading = "Events")]
    pub name: Option<String>,
    /// The column that contains the session id [default: inferred from the column names]
    #[arg(long, value_name = "COLUMN", help_heading = "Events")]
    pub session: Option<String>,
    /// The event name [default: the listener name]
    #[arg(long, value_name = "NAME", help_heading = "Events")]
    pub event: Option<String>,
    /// The events' scenarios, comma-separated [default: the listener name]
    #[arg(long, value_name = "NAMES", help_heading = "Events")]
    pub scenarios: Option<String>,
    /// The URL of the events API [default: the address of `rowcast receive`, or with --add the configured target]
    #[arg(long, value_name = "URL", help_heading = "Events")]
    pub target: Option<String>,
    /// The app id for HTTP Basic authentication
    #[arg(long, value_name = "ID", env = "APP_ID", hide_env_values = true, help_heading = "Events")]
    pub app_id: Option<String>,
    /// An additional listener setting, such as 'encoding = windows-1252'; may be repeated
    #[arg(long, value_name = "SETTING", help_heading = "Options")]
    pub set: Vec<String>,
    /// Add the listener to the existing configuration
    #[arg(long, help_heading = "Options", conflicts_with = "force")]
    pub add: bool,
    /// Replace the existing configuration, and keep a backup
    #[arg(long, help_heading = "Options")]
    pub force: bool,
    /// Accept all defaults without prompting
    #[arg(short, long, help_heading = "Options")]
    pub yes: bool,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct TableArgs {
    /// The database URL, such as postgres://host/shop or jdbc:mysql://host/shop
    #[arg(long)]
    pub url: Option<String>,
    /// The database user; the password is read from DB_PASSWORD
    #[arg(long)]
    pub user: Option<String>,
    /// The table or view name, as written in SQL
    #[arg(long)]
    pub table: Option<String>,
    /// The column whose value increases with each new row [default: inferred from the catalog]
    #[arg(long, value_name = "COLUMN")]
    pub slider: Option<String>,
    /// The columns that identify a row, comma-separated [default: the table's key]
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    pub key: Vec<String>,
    /// `beginning`, or the slider value to start from [default: only rows newer than the first run]
    #[arg(long, value_name = "VALUE")]
    pub start: Option<String>,
}

impl TableArgs {
    /// Whether the command line selects a table as the source.
    pub fn has_any_option(&self) -> bool {
        [&self.url, &self.user, &self.table, &self.slider, &self.start].into_iter().any(Option::is_some)
            || !self.key.is_empty()
    }
}
