//! Parses database URLs, for the SQL source and the PostgreSQL store.

mod address;
mod login;
mod parameters;
mod postgres_quoting;
mod postgres_url;
mod tls;

pub use address::{Address, is_local_host};
pub use login::Login;
pub use parameters::{Parameters, create_invalid_parameter_error, percent_decode};
pub use postgres_quoting::quote_text;
pub use postgres_url::PostgresUrl;
pub use tls::{Tls, is_tls_error, require_readable_file};
