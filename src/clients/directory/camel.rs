//! Compatibility with Apache Camel's URIs: its duration syntax, and the options that are accepted and ignored.
//!
//! An ignored option tunes Camel's internals or selects rowcast's fixed behaviour. A value that would change which rows
//! are sent, or reduce connection security, is rejected.

use std::time::Duration;

use crate::config::units;

/// An option's name and its accepted values. An empty list accepts any value.
pub type IgnoredOption = (&'static str, &'static [&'static str]);

const ANY_VALUE: &[&str] = &[];
const BOOLEAN_VALUES: &[&str] = &["true", "false"];

/// The ignored options of both source and target URIs.
pub const COMMON_OPTIONS: &[IgnoredOption] = &[
    ("bufferSize", ANY_VALUE),
    ("connectTimeout", ANY_VALUE),
    ("copyAndDeleteOnRenameFail", BOOLEAN_VALUES),
    ("execPbsz", &["0"]),
    ("execProt", &["P"]),
    ("fastExistsCheck", BOOLEAN_VALUES),
    ("implicit", &["false"]),
    ("isImplicit", &["false"]),
    ("maximumReconnectAttempts", ANY_VALUE),
    ("preferredAuthentications", ANY_VALUE),
    ("reconnectDelay", ANY_VALUE),
    ("securityProtocol", &["TLS", "TLSv1.2"]),
    ("sendNoop", BOOLEAN_VALUES),
    ("separator", &["UNIX", "Auto"]),
    ("serverAliveCountMax", ANY_VALUE),
    ("serverAliveInterval", ANY_VALUE),
    ("soTimeout", ANY_VALUE),
    ("stepwise", BOOLEAN_VALUES),
    ("synchronous", BOOLEAN_VALUES),
    ("throwExceptionOnConnectFailed", BOOLEAN_VALUES),
    ("transferLoggingLevel", ANY_VALUE),
    ("useUserKnownHostsFile", BOOLEAN_VALUES),
];

/// The ignored options of source URIs (Camel consumers).
pub const SOURCE_OPTIONS: &[IgnoredOption] = &[
    ("backoffErrorThreshold", ANY_VALUE),
    ("backoffIdleThreshold", ANY_VALUE),
    ("backoffMultiplier", ANY_VALUE),
    ("bridgeErrorHandler", BOOLEAN_VALUES),
    ("eagerMaxMessagesPerPoll", BOOLEAN_VALUES),
    ("flatten", &["false"]),
    ("ignoreFileNotFoundOrPermissionError", BOOLEAN_VALUES),
    ("localWorkDirectory", ANY_VALUE),
    // Claims provide the isolation that `preMove` provides in Camel.
    ("preMove", ANY_VALUE),
    ("preSort", BOOLEAN_VALUES),
    ("readLockCheckInterval", ANY_VALUE),
    ("readLockDeleteOrphanLockFiles", BOOLEAN_VALUES),
    ("readLockLoggingLevel", ANY_VALUE),
    ("readLockMarkerFile", BOOLEAN_VALUES),
    ("readLockMinLength", &["0", "1"]),
    ("readLockTimeout", ANY_VALUE),
    ("runLoggingLevel", ANY_VALUE),
    ("sendEmptyMessageWhenIdle", BOOLEAN_VALUES),
    ("shuffle", &["false"]),
    ("streamDownload", BOOLEAN_VALUES),
    ("timeUnit", &["MILLISECONDS"]),
    ("useFixedDelay", BOOLEAN_VALUES),
    ("useList", &["true"]),
];

/// The ignored options of target URIs (Camel producers).
pub const TARGET_OPTIONS: &[IgnoredOption] = &[
    ("allowNullBody", BOOLEAN_VALUES),
    ("eagerDeleteTargetFile", BOOLEAN_VALUES),
    ("flatten", &["false"]),
    ("forceWrites", BOOLEAN_VALUES),
    ("jailStartingDirectory", BOOLEAN_VALUES),
    ("keepLastModified", &["false"]),
];

/// Parses milliseconds, or a duration such as `20s` or `5m30s`. Returns `None` if `text` is invalid.
pub fn parse_duration(mut text: &str) -> Option<Duration> {
    let mut total = Duration::ZERO;
    while !text.is_empty() {
        let unit_start = text.find(char::is_alphabetic).unwrap_or(text.len());
        let end = text[unit_start..]
            .find(|character: char| character.is_ascii_digit())
            .map_or(text.len(), |index| unit_start + index);
        total += units::parse_duration(text[..end].trim())?;
        text = &text[end..];
    }
    units::parse_duration(&total.as_millis().to_string()).map(|_| total)
}
