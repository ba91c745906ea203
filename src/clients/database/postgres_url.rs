//! A PostgreSQL URL, with the parameters of libpq and pgJDBC. Sources and the state store both connect through it.

use std::path::{Path, PathBuf};

use sqlx::postgres::{PgConnectOptions, PgConnection, PgSslMode};
use sqlx::{AssertSqlSafe, ConnectOptions, Executor};

use super::address::Address;
use super::login::Login;
use super::parameters::Parameters;
use super::postgres_quoting::quote_text;
use super::tls::Tls;
use crate::diagnostics::{Error, Result};

const DEFAULT_PORT: u16 = 5432;

/// These tune a driver's buffers, caches, logs, timeouts, type mappings and writes, or apply only to several hosts.
const IGNORED_PARAMETERS: &str = "
    adaptiveFetch adaptiveFetchMaximum adaptiveFetchMinimum allowEncodingChanges assumeMinServerVersion autosave
    binaryTransfer binaryTransferDisable binaryTransferEnable cancelSignalTimeout charSet cleanupSavepoints
    connectTimeout databaseMetadataCacheFields databaseMetadataCacheFieldsMiB defaultRowFetchSize disableColumnSanitiser
    escapeSyntaxCallMode flushCacheOnDdl groupStartupParameters gssResponseTimeout hideUnprivilegedObjects
    hostRecheckSeconds keepalives keepalives_count keepalives_idle keepalives_interval loadBalanceHosts loggerFile
    loggerLevel loginTimeout logLevel logServerErrorDetail logUnclosedConnections maxResultBuffer maxSendBufferSize
    preferQueryMode preparedStatementCacheQueries preparedStatementCacheSizeMiB prepareThreshold protocolVersion
    queryTimeout quoteReturningIdentifiers readOnly readOnlyMode receiveBufferSize reWriteBatchedInserts
    reWriteBatchedInsertsSize sendBufferSize socketTimeout sslcompression sslResponseTimeout statement-cache-capacity
    stringtype tcpKeepAlive tcpNoDelay tcp_user_timeout unknownLength";

/// The validated connection options and run-time parameters of a URL.
pub struct PostgresUrl {
    pub address: Address,
    /// Without the root certificates, which are read for each connection.
    pub options: PgConnectOptions,
    /// Run-time parameters. They are applied with SQL, because poolers reject them in the startup message.
    settings: Vec<(String, String)>,
    /// The encoding of the text in a `SQL_ASCII` database.
    pub client_encoding: Option<String>,
    /// A condition that the server must satisfy.
    server_condition: Option<&'static str>,
}

impl PostgresUrl {
    /// Fails on an invalid or unsupported parameter. Relative paths are resolved against `base_directory`.
    pub fn parse(login: &Login, base_directory: &Path, default_application_name: &str) -> Result<Self> {
        if !login.expose_native_url().to_lowercase().starts_with("postgres") {
            return Err(Error::new("not a PostgreSQL URL", "write it as \"postgres://db/rowcast\""));
        }
        let (mut address, mut parameters) = Address::parse(login, DEFAULT_PORT, base_directory)?;
        apply_environment(&mut address);
        if address.tls == Tls::VerifyIssuer && address.ca_path.is_none() {
            // libpq never accepts a system CA without checking the host name.
            address.tls = Tls::VerifyHost;
        }
        reject_unsupported_security(&mut parameters)?;
        let fallback_name = parameters.take_text(&["fallback_application_name"]);
        let application_name = parameters.take_text(&["application_name"]).or(fallback_name);
        let (mut settings, startup_options) = split_options(&parameters.take_text(&["options"]).unwrap_or_default());
        for (setting, names) in [("search_path", &["search_path", "currentSchema"][..]), ("timezone", &["timezone"])] {
            settings.extend(parameters.take_text(names).map(|value| (setting.to_owned(), value)));
        }
        let encoding_option = settings.extract_if(.., |(name, _)| name == "client_encoding").last();
        let client_encoding = parameters.take_text(&["client_encoding"]).or(encoding_option.map(|(_, value)| value));
        if settings.iter().any(|(name, _)| name == "datestyle") {
            // This resets the output format, and keeps the requested order of day and month for input.
            settings.push(("datestyle".into(), "ISO".into()));
        }
        let server_condition = parameters.take_parsed(
            &["target_session_attrs", "targetServerType"],
            "any, primary, standby, read-write or read-only",
            parse_server_condition,
        )?;
        parameters.reject_remaining(IGNORED_PARAMETERS)?;
        let application_name = application_name.as_deref().unwrap_or(default_application_name);
        Ok(Self {
            options: build_options(&address, &startup_options)?.application_name(application_name),
            address,
            settings,
            client_encoding: client_encoding.filter(|encoding| encoding != "auto"),
            server_condition: server_condition.flatten(),
        })
    }

    /// True if the URL sets the session's time zone, as a parameter or in `options`.
    pub fn has_time_zone(&self) -> bool {
        self.settings.iter().any(|(name, _)| name == "timezone")
    }

    /// Statements that apply the URL's settings and return no rows. With `is_local` they last for one transaction.
    pub fn format_settings(&self, is_local: bool) -> String {
        // Unlike SET, set_config takes a list such as search_path as one string.
        let format_setting = |(name, value): &(String, String)| {
            format!("SELECT WHERE set_config({}, {}, {is_local}) IS NULL; ", quote_text(name), quote_text(value))
        };
        self.settings.iter().map(format_setting).collect()
    }

    /// Logs in, and changes no session state.
    pub async fn open_connection(&self) -> sqlx::Result<PgConnection> {
        let options = self.options.clone().ssl_root_cert_from_pem(self.address.load_root_certificates()?);
        let mut connection = options.connect().await?;
        if let Some(condition) = self.server_condition
            && connection.fetch_optional(AssertSqlSafe(format!("SELECT WHERE {condition}"))).await?.is_none()
        {
            let message = "the server's role does not match target_session_attrs or targetServerType";
            return Err(std::io::Error::other(message).into());
        }
        Ok(connection)
    }
}

/// sqlx reads these variables too. They are resolved here so that every connection uses the same values.
fn apply_environment(address: &mut Address) {
    let get_path = |name| std::env::var_os(name).map(PathBuf::from);
    address.host_ip = address.host_ip.or_else(|| std::env::var("PGHOSTADDR").ok()?.parse().ok());
    address.ca_path = address.ca_path.take().or(get_path("PGSSLROOTCERT").filter(|path| path != "system"));
    address.client_identity = address.client_identity.take().or(get_path("PGSSLCERT").zip(get_path("PGSSLKEY")));
}

fn reject_unsupported_security(parameters: &mut Parameters) -> Result<()> {
    let authentication_fix = "remove it, and authenticate the server with sslmode=verify-full";
    parameters.restrict_values(&["channel_binding"], &["disable", "prefer"], authentication_fix)?;
    parameters.restrict_values(&["require_auth"], &[""], authentication_fix)?;
    parameters.restrict_values(&["gssencmode"], &["disable", "allow", "prefer"], "encrypt with sslmode instead")?;
    parameters.restrict_values(&["sslnegotiation"], &["postgres"], "remove it")?;
    parameters.restrict_values(&["sslsni"], &["1"], "remove it; rowcast always sends the host name")?;
    parameters.restrict_values(&["sslcertmode"], &["allow"], "remove it")?;
    let versions_fix = "remove it; rowcast uses TLS 1.2 or 1.3";
    parameters.restrict_values(&["ssl_min_protocol_version"], &["TLSv1", "TLSv1.1", "TLSv1.2"], versions_fix)?;
    parameters.restrict_values(&["ssl_max_protocol_version"], &["TLSv1.3"], versions_fix)
}

/// The inner `None` is for a value that any single host satisfies.
fn parse_server_condition(value: &str) -> Option<Option<&'static str>> {
    Some(match value.to_lowercase().as_str() {
        "any" | "prefer-standby" | "preferprimary" | "prefersecondary" | "preferslave" => None,
        "primary" | "master" => Some("NOT pg_is_in_recovery()"),
        "standby" | "secondary" | "slave" => Some("pg_is_in_recovery()"),
        "read-write" => Some("current_setting('transaction_read_only') = 'off'"),
        "read-only" => Some("current_setting('transaction_read_only') = 'on'"),
        _ => return None,
    })
}

/// Splits `options` into its `-c name=value` and `--name=value` settings, and the remaining arguments, such as a
/// proxy's routing key. Whitespace separates arguments unless a backslash precedes it.
fn split_options(options: &str) -> (Vec<(String, String)>, String) {
    let (mut arguments, mut characters) = (vec![String::new()], options.chars());
    while let Some(character) = characters.next() {
        let argument = arguments.last_mut().expect("the list starts with one argument");
        match character {
            '\\' => argument.extend(characters.next()),
            _ if !character.is_whitespace() => argument.push(character),
            _ if argument.is_empty() || argument == "-c" => {}
            _ => arguments.push(String::new()),
        }
    }
    let (mut settings, mut remaining_arguments) = (Vec::new(), Vec::new());
    for argument in arguments.iter().filter(|argument| !argument.is_empty()) {
        match argument.strip_prefix("-c").or(argument.strip_prefix("--")).and_then(|setting| setting.split_once('=')) {
            Some((name, value)) => settings.push((name.to_lowercase().replace('-', "_"), value.to_owned())),
            None => remaining_arguments.push(argument.replace('\\', "\\\\").replace(' ', "\\ ")),
        }
    }
    (settings, remaining_arguments.join(" "))
}

fn build_options(address: &Address, startup_options: &str) -> Result<PgConnectOptions> {
    // Only sqlx's own URL parser looks in ~/.pgpass for the right host.
    let mut url = url::Url::parse("postgres://").expect("a valid URL");
    let parts = [
        ("host", Some(address.host.as_str())),
        ("port", Some(&address.port.to_string())),
        ("dbname", Some(address.database.as_str()).filter(|name| !name.is_empty())),
        ("user", address.user.as_deref()),
        ("password", address.password.as_ref().map(|password| password.expose_secret())),
        ("options", Some(startup_options).filter(|options| !options.is_empty())),
    ];
    url.query_pairs_mut().extend_pairs(parts.into_iter().filter_map(|(name, value)| Some((name, value?))));
    let mut options = PgConnectOptions::from_url(&url).map_err(|error| Error::new(error, "correct the URL"))?;
    if let Some(ip) = address.host_ip {
        options = options.hostaddr(ip);
    }
    if let Some((certificate, key)) = &address.client_identity {
        options = options.ssl_client_cert(certificate).ssl_client_key(key);
    }
    // PgBouncer rejects extra_float_digits in the startup message by default.
    Ok(options.extra_float_digits(None).disable_statement_logging().ssl_mode(match address.tls {
        Tls::Off => PgSslMode::Disable,
        Tls::Preferred => PgSslMode::Prefer,
        Tls::Required => PgSslMode::Require,
        Tls::VerifyIssuer => PgSslMode::VerifyCa,
        Tls::VerifyHost => PgSslMode::VerifyFull,
    }))
}
