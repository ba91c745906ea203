//! Splits a JDBC string, an ADO.NET string or a URL into parameters. No error includes a value that may be secret.

use url::Url;

use crate::clients::database::Parameters;
use crate::diagnostics::{Error, Result};

/// These only tune the timeouts, buffers, pools and prepared statements of Microsoft's drivers and jTDS. Those with a
/// value are ignored only with that value, which matches rowcast's behaviour.
const IGNORED_PARAMETERS: &str = "
    loginTimeout socketTimeout queryTimeout cancelQueryTimeout lockTimeout connectTimeout connectionTimeout timeout
    commandTimeout dialTimeout connectRetryCount connectRetryInterval keepAlive socketKeepAlive tcpNoDelay
    transparentNetworkIPResolution ipAddressPreference workstationID wsid progName driver provider
    packetSize responseBuffering maxResultBuffer selectMethod delayLoadingLobs useCursors useLOBs batchSize
    bufferMaxMemory bufferMinPackets lobBuffer lastUpdateCount xopenStates useFmtOnly useBulkCopyForBatchInsert
    sendStringParametersAsUnicode sendTimeAsDatetime sendTemporalDataTypesAsStringForBulkCopy datetimeParameterType
    calcBigDecimalPrecision disableStatementPooling statementPoolingCacheSize serverPreparedStatementDiscardThreshold
    enablePrepareOnFirstPreparedStatementCall prepareMethod prepareSQL maxStatements cacheMetaData
    pooling minPoolSize maxPoolSize poolBlockingPeriod connectionLifetime loadBalanceTimeout enlist
    multipleActiveResultSets persistSecurityInfo
    columnEncryptionSetting=disabled authenticationScheme=nativeAuthentication fips=false serverNameAsACE=false
    replication=false quotedIdentifier=on concatNullYieldsNull=on";

/// A value may be enclosed in one of the `quotes` pairs, inside which the closing quote is doubled.
pub fn parse_properties(mut text: &str, quotes: &[(char, char)]) -> Result<Parameters> {
    let create_syntax_error = || {
        let fix = "correct it, and put a value with a semicolon in braces; or set the password in `password`";
        Error::new("is not a semicolon-separated list of key=value pairs", fix)
    };
    let mut pairs = Vec::new();
    loop {
        text = text.trim_start_matches(|character: char| character == ';' || character.is_whitespace());
        if text.is_empty() {
            return Ok(Parameters::from_pairs(pairs));
        }
        let (key, remainder) =
            text.split_once('=').filter(|(key, _)| !key.contains(';')).ok_or_else(create_syntax_error)?;
        let remainder = remainder.trim_start();
        let (value, remainder) = match quotes.iter().find(|(opening_quote, _)| remainder.starts_with(*opening_quote)) {
            Some(&(_, closing_quote)) => {
                let is_terminated =
                    |(_, remainder): &(_, &str)| remainder.trim_start().chars().next().is_none_or(|next| next == ';');
                parse_quoted_value(&remainder[1..], closing_quote)
                    .filter(is_terminated)
                    .ok_or_else(create_syntax_error)?
            }
            None => {
                let (value, remainder) = remainder.split_once(';').unwrap_or((remainder, ""));
                (value.trim_end().to_owned(), remainder)
            }
        };
        pairs.push((key.trim().to_owned(), value));
        text = remainder;
    }
}

/// Reads the query parameters of `url`. Fails on a semicolon in any value but the password.
pub fn parse_url_parameters(url: &Url) -> Result<Parameters> {
    let pairs: Vec<(String, String)> = url.query_pairs().into_owned().collect();
    match pairs.iter().find(|(key, value)| value.contains(';') && !key.eq_ignore_ascii_case("password")) {
        Some((key, _)) => Err(Error::new(format!("has a semicolon after `{key}`"), "separate parameters with &")),
        None => Ok(Parameters::from_pairs(pairs)),
    }
}

/// Fails if a parameter remains that could change the server, the login, the security or the rows.
pub fn reject_unsupported_parameters(parameters: &Parameters) -> Result<()> {
    let fix = "remove it; for TLS use encrypt, trustServerCertificate, hostNameInCertificate, \
               and sslrootcert with a PEM file";
    parameters.reject_remaining(IGNORED_PARAMETERS).map_err(|error| Error::new(error.message, fix))
}

/// Returns the value and the text after `closing_quote`, or `None` if the value is unterminated.
fn parse_quoted_value(mut text: &str, closing_quote: char) -> Option<(String, &str)> {
    let mut value = String::new();
    loop {
        let (part, remainder) = text.split_once(closing_quote)?;
        value += part;
        let Some(remainder) = remainder.strip_prefix(closing_quote) else { return Some((value, remainder)) };
        value.push(closing_quote);
        text = remainder;
    }
}
