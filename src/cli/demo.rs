//! `rowcast demo-orders`: inserts sample orders for `./start.sh --demo`, so that the demo needs no SQLite client.

use std::path::PathBuf;

use super::exit_status::{CommandResult, ExitStatus};
use super::output::print_line;
use crate::diagnostics::{Error, text};

const CREATE_TABLE_SQL: &str = "CREATE TABLE IF NOT EXISTS orders (
    id INTEGER PRIMARY KEY AUTOINCREMENT, customer TEXT NOT NULL, item TEXT NOT NULL, total TEXT NOT NULL)";
const SAMPLE_ORDERS: [[&str; 3]; 3] =
    [["u1001", "teapot", "24.90"], ["u1002", "desk lamp", "59.00"], ["u1003", "notebook", "7.50"]];

#[derive(clap::Args)]
pub struct Args {
    database: PathBuf,
    #[arg(default_value_t = 1)]
    count: u16,
}

/// Creates the database and its `orders` table if they do not exist.
pub async fn run_command(args: Args) -> CommandResult {
    insert_orders(&args).map_err(|error| {
        Error::new(format!("cannot write to {}: {error}", args.database.display()), "run ./start.sh --demo first")
    })?;
    print_line(format_args!("added {} to {}", text::format_count(args.count.into(), "order"), args.database.display()));
    Ok(ExitStatus::Success)
}

fn insert_orders(args: &Args) -> rusqlite::Result<()> {
    let database = rusqlite::Connection::open(&args.database)?;
    database.execute_batch(CREATE_TABLE_SQL)?;
    for order in SAMPLE_ORDERS.into_iter().cycle().take(args.count.into()) {
        database.execute("INSERT INTO orders (customer, item, total) VALUES (?, ?, ?)", order)?;
    }
    Ok(())
}
