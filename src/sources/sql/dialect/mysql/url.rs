//! A MySQL or MariaDB URL, with the parameters of Connector/J, MariaDB Connector/J and the native clients.

use std::path::Path;

use sqlparser::dialect::MySqlDialect;
use sqlparser::tokenizer::{Token, Tokenizer};
use sqlx::ConnectOptions;
use sqlx::mysql::{MySqlConnectOptions, MySqlConnection, MySqlSslMode};

use crate::clients::database::{Address, Login, Parameters, Tls};
use crate::diagnostics::{Error, Result};

const DEFAULT_PORT: u16 = 3306;

/// These tune a driver's buffers, caches, logs, timeouts, pool, wire encoding, Java type mappings and writes.
const IGNORED_PARAMETERS: &str = "
    allowLoadLocalInfile allowLoadLocalInfileInPath allowLocalInfile allowMultiQueries allowNanAndInf
    allowUrlInLocalInfile alwaysSendSetIsolation autoClosePStmtStreams autocommit autoDeserialize autoReconnect
    autoReconnectForPools autoSlowLog blankTableNameMeta blobSendChunkSize cacheCallableStmts cacheDefaultTimeZone
    cachePrepStmts cacheResultSetMetadata cacheServerConfiguration callableStmtCacheSize characterEncoding
    characterSetResults charset clobberStreamingResults compensateOnDuplicateKeyUpdateCounts connectionAttributes
    connectTimeout continueBatchOnError createDatabaseIfNotExist databaseTerm defaultFetchSize detectCustomCollations
    disableMariaDbDriver disablePipeline dontCheckOnDuplicateKeyUpdateInSQL dontTrackOpenResources
    dumpQueriesOnException elideSetAutoCommits emptyStringsConvertToZero emulateLocators emulateUnsupportedPstmts
    enableEscapeProcessing enablePacketDebug enableQueryTimeouts explainSlowQueries failOverReadOnly gatherPerfMetrics
    generateSimpleParameterMetadata getProceduresReturnsFunctions holdResultsOpenOverStatementClose ignoreNonTxTables
    includeInnodbStatusInDeadlockExceptions includeThreadDumpInDeadlockExceptions includeThreadNamesAsStatementComment
    initialTimeout interactiveClient jdbcCompliantTruncation largeRowSizeThreshold locatorFetchBufferSize logger
    logSlowQueries logXaCommands maintainTimeStats maxAllowedPacket maxIdleTime maxPoolSize maxQuerySizeToLog
    maxReconnects metadataCacheSize minPoolSize netTimeoutForStreamingResults noAccessToProcedureBodies
    noDatetimeStringSync nullCatalogMeansCurrent nullDatabaseMeansCurrent nullNamePatternMatchesAll paranoid pedantic
    permitMysqlScheme pinGlobalTxToPhysicalConnection pool poolName poolValidMinDelay prepStmtCacheSize
    prepStmtCacheSqlLimit preserveInstants processEscapeCodesForPrepStmts profileSQL queryTimeoutKillsConnection
    readOnlyPropagatesToServer reconnectAtTxEnd registerJmxPool retriesAllDown rewriteBatchedStatements
    rollbackOnPooledClose sendFractionalSeconds sendFractionalSecondsForTime slowQueryThresholdMillis
    slowQueryThresholdNanos socketTimeout statement-cache-capacity strictUpdates tcpAbortiveClose tcpKeepAlive
    tcpKeepCount tcpKeepIdle tcpKeepInterval tcpNoDelay tcpRcvBuf tcpSndBuf tcpTrafficClass traceProtocol
    trackSessionState transactionReplay transformedBitIsBoolean treatUtilDateAsTimestamp useAffectedRows
    useBatchMultiSend useBulkStmts useBulkStmtsForInserts useColumnNamesInFindColumn useCompression useConfigs
    useCursorFetch useFastDateParsing useGmtMillisForDatetimes useHostsInPrivileges useInformationSchema
    useJDBCCompliantTimezoneShift useLegacyDatetimeCode useLocalSessionState useLocalTransactionState useMysqlMetadata
    useNanosForElapsedTime useOldAliasMetadataBehavior useOnlyServerErrorMessages usePipelineAuth useReadAheadInput
    useResetConnection useServerPrepStmts useSSPSCompatibleTimezoneShift useStreamLengthsInPrepStmts useTimezone
    useUnbufferedInput useUnicode useUsageAdvisor yearIsDateType zeroDateTimeBehavior";

/// The validated connection options and session settings of a URL.
pub struct MySqlUrl {
    pub address: Address,
    /// Without the root certificates, which are read for each connection.
    options: MySqlConnectOptions,
    /// `SET` statements that apply the URL's settings.
    pub setup_statements: Vec<String>,
    pub tinyint1_is_boolean: bool,
}

impl MySqlUrl {
    /// Fails on an invalid or unsupported parameter. Relative paths are resolved against `base_directory`.
    pub fn parse(login: &Login, base_directory: &Path) -> Result<Self> {
        let (address, mut parameters) = Address::parse(login, DEFAULT_PORT, base_directory)?;
        reject_unsupported_security(&mut parameters, address.tls)?;
        let isolation_fix = "remove it; rowcast reads each page from one snapshot of committed rows";
        parameters.restrict_values(&["transactionIsolation"], &["REPEATABLE-READ", "READ-COMMITTED"], isolation_fix)?;
        let collation =
            parameters.take_parsed(&["connectionCollation", "collation"], "a collation's name", |name| {
                let is_name = name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
                is_name.then(|| format!("SET collation_connection = '{name}'"))
            })?;
        let variables = parameters.take_parsed(&["sessionVariables"], "name=value,name=value", parse_variables)?;
        let url = Self {
            options: build_options(&address).timezone(take_time_zone(&mut parameters)?),
            address,
            setup_statements: collation.into_iter().chain(variables.into_iter().flatten()).collect(),
            tinyint1_is_boolean: parameters.take_flag(&["tinyInt1isBit"])?.unwrap_or(false),
        };
        parameters.reject_remaining(IGNORED_PARAMETERS)?;
        Ok(url)
    }

    /// Logs in, without running `setup_statements`.
    pub async fn open_connection(&self) -> sqlx::Result<MySqlConnection> {
        self.options.clone().ssl_ca_from_pem(self.address.load_root_certificates()?).connect().await
    }
}

fn reject_unsupported_security(parameters: &mut Parameters, tls: Tls) -> Result<()> {
    let names = ["tlsVersions", "enabledTLSProtocols", "enabledSslProtocolSuites", "tls-version"];
    parameters.take_parsed(&names, "a list with TLSv1.2, since rowcast accepts TLS 1.2 and 1.3", |versions| {
        versions.to_lowercase().contains("tlsv1.2").then_some(())
    })?;
    if parameters.take_flag(&["allowPublicKeyRetrieval"])? == Some(false) && tls < Tls::Required {
        return Err(Error::new(
            "has allowPublicKeyRetrieval=false, but without TLS a login may have to retrieve the server's key",
            "set sslmode=verify-full, or remove the parameter",
        ));
    }
    Ok(())
}

/// The session's time zone, or `None` for the server's default.
fn take_time_zone(parameters: &mut Parameters) -> Result<Option<String>> {
    // Unless it is forced, connectionTimeZone affects only the JDBC driver's conversion to Java objects.
    let driver_zone = parameters.take_text(&["connectionTimeZone", "serverTimezone"]);
    let is_forced = parameters.take_flag(&["forceConnectionTimeZoneToSession"])? == Some(true);
    let forced_zone = is_forced.then(|| driver_zone.unwrap_or_else(|| "local".into()));
    let Some(zone) = parameters.take_text(&["timezone"]).or(forced_zone) else { return Ok(None) };
    let zone = match zone.to_lowercase().as_str() {
        "server" | "disable" | "disabled" => return Ok(None),
        "local" | "auto" => iana_time_zone::get_timezone()
            .map_err(|error| Error::new(format!("requires the local time zone: {error}"), "set `timezone`"))?,
        _ => zone,
    };
    // A server accepts a zone name only if its time zone tables are loaded.
    Ok(Some(if ["UTC", "Etc/UTC"].contains(&zone.as_str()) { "+00:00".into() } else { zone }))
}

/// One statement for each assignment. Commas and semicolons separate them, outside quotes and parentheses.
fn parse_variables(assignments: &str) -> Option<Vec<String>> {
    let tokens = Tokenizer::new(&MySqlDialect {}, assignments).with_unescape(false).tokenize().ok()?;
    let mut depth = 0;
    let is_separator = |token: &Token| {
        depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
        depth == 0 && matches!(token, Token::Comma | Token::SemiColon)
    };
    let assignments = tokens.split(is_separator).map(|tokens| tokens.iter().map(Token::to_string).collect::<String>());
    let format_statement = |assignment: String| {
        let scope = if assignment.trim_start().starts_with('@') { "" } else { "SESSION " };
        assignment.contains('=').then(|| format!("SET {scope}{assignment}"))
    };
    assignments.filter(|assignment| !assignment.trim().is_empty()).map(format_statement).collect()
}

fn build_options(address: &Address) -> MySqlConnectOptions {
    // sqlx's defaults would give || a different meaning than it has in the database's own client.
    let mut options = MySqlConnectOptions::new()
        .pipes_as_concat(false)
        .no_engine_substitution(false)
        .statement_cache_capacity(0)
        .disable_statement_logging()
        .port(address.port)
        .ssl_mode(match address.tls {
            Tls::Off => MySqlSslMode::Disabled,
            Tls::Preferred => MySqlSslMode::Preferred,
            Tls::Required => MySqlSslMode::Required,
            Tls::VerifyIssuer => MySqlSslMode::VerifyCa,
            Tls::VerifyHost => MySqlSslMode::VerifyIdentity,
        });
    options = match address.host_ip {
        _ if address.host.starts_with('/') => options.socket(&address.host),
        Some(ip) => options.host(&ip.to_string()).tls_sni_servername(&address.host),
        None => options.host(&address.host),
    };
    if !address.database.is_empty() {
        options = options.database(&address.database);
    }
    if let Some(user) = &address.user {
        options = options.username(user);
    }
    if let Some(password) = address.password.as_ref().filter(|password| !password.expose_secret().is_empty()) {
        options = options.password(password.expose_secret());
    }
    if let Some((certificate, key)) = &address.client_identity {
        options = options.ssl_client_cert(certificate).ssl_client_key(key);
    }
    options
}
