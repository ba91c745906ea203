//! Parses Camel URIs: `file:dir`, `file:///abs` and `ftp|ftps|sftp://[user@]host[:port]/dir`, each with options.
//!
//! `parse` consumes the connection options. The caller consumes its own options, and then `into_location` rejects any
//! that remain.
//!
//! Invariant: no error message contains the URI, since it may contain a password.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use super::camel::{self, IgnoredOption};
use super::location::{Location, Protocol, ServerConfig, TrustPolicy, parse_host_and_port};
use super::path::normalize_path;
use super::template::Template;
use crate::diagnostics::{Error, Result, Secret, text};

const MAX_URI_BYTES: usize = 8192;
const SYNTAX_FIX: &str =
    "write file:DIR, or ftp, ftps or sftp://USER@HOST:PORT/DIR, and then ?option=value&option=value";
const RAW_VALUE_FIX: &str = "write a value that contains & or % as RAW(value)";

/// A parsed URI with its unconsumed options. Each `take_*` method consumes one option, and returns `None` if it is
/// absent.
pub struct Uri {
    parsed_location: Location,
    options: Vec<(String, String)>,
    known_options: Vec<&'static str>,
    /// The names of options that directly follow a secret. Such a name may be part of a secret with an unescaped `&`.
    options_after_secret: Vec<String>,
    secret_spans: Vec<(&'static str, Range<usize>)>,
}

impl Uri {
    /// Resolves relative local paths against `base`.
    pub fn parse(text: &str, base: &Path) -> Result<Self> {
        if text.len() > MAX_URI_BYTES || text.trim().contains(char::is_control) {
            return Err(Error::new("the URI is too long, or contains a control character", SYNTAX_FIX));
        }
        let (address, query) = text.trim().split_once('?').unwrap_or((text.trim(), ""));
        let (scheme, remainder) = address.split_once(':').unwrap_or_default();
        let mut uri = Self {
            parsed_location: Location::Local(base.into()),
            options: Vec::new(),
            known_options: Vec::new(),
            options_after_secret: Vec::new(),
            secret_spans: Vec::new(),
        };
        uri.read_options(text, query)?;
        let protocol = match scheme.to_ascii_lowercase().as_str() {
            "file" => None,
            "ftp" => Some(Protocol::Ftp),
            "ftps" => Some(Protocol::Ftps),
            "sftp" => Some(Protocol::Sftp),
            _ => return Err(Error::new("the URI does not begin with file:, ftp:, ftps: or sftp:", SYNTAX_FIX)),
        };
        let remainder = remainder.strip_prefix("//").unwrap_or(remainder);
        uri.discard_ignored_options(camel::COMMON_OPTIONS)?;
        let should_disconnect = uri.take_bool("disconnect")?.unwrap_or(false);
        uri.parsed_location = match protocol {
            Some(protocol) => Location::Remote(Arc::new(ServerConfig {
                should_disconnect,
                ..uri.read_server(protocol, text, remainder, base)?
            })),
            None if remainder.is_empty() => return Err(Error::new("the URI specifies no directory", SYNTAX_FIX)),
            None => {
                let to_absolute_path =
                    |path: String| std::path::absolute(base.join(&path)).unwrap_or_else(|_| path.into());
                let path = to_absolute_path(parse_directory(remainder)?);
                match uri.take_option("within").map(to_absolute_path) {
                    Some(sandbox_root) => {
                        Location::Sandboxed { sandbox_root: normalize_path(&sandbox_root), path: normalize_path(&path) }
                    }
                    None => Location::Local(path.components().collect()),
                }
            }
        };
        Ok(uri)
    }

    fn read_options(&mut self, uri_text: &str, mut query: &str) -> Result<()> {
        let mut follows_secret = false;
        while !query.is_empty() {
            let pair = query.split('&').next().unwrap_or_default();
            let Some((name, encoded_value)) = pair.split_once('=') else {
                if !pair.is_empty() {
                    return Err(Error::new(format!("option {} has no `=`", self.options.len() + 1), RAW_VALUE_FIX));
                }
                query = &query[1..];
                continue;
            };
            let (value_text, position) = (&query[name.len() + 1..], self.options.len() + 1);
            let raw_delimiters = [("RAW(", ")"), ("RAW{", "}")]
                .into_iter()
                .find(|(opening_delimiter, _)| value_text.starts_with(opening_delimiter));
            let value;
            (value, query) = match raw_delimiters {
                Some((opening_delimiter, closing_delimiter)) => {
                    let raw_text = &value_text[opening_delimiter.len()..];
                    let raw_parts = raw_text
                        .split_once(&format!("{closing_delimiter}&"))
                        .or(raw_text.strip_suffix(closing_delimiter).map(|raw_value| (raw_value, "")));
                    let build_error = || {
                        Error::new(
                            format!("option {position} has an unclosed RAW"),
                            format!("append {closing_delimiter}"),
                        )
                    };
                    raw_parts.map(|(value, remainder)| (value.to_owned(), remainder)).ok_or_else(build_error)?
                }
                None => (decode_component(encoded_value)?, &query[pair.len()..]),
            };
            let name = name.strip_prefix("consumer.").unwrap_or(name).to_owned();
            if self.options.iter().any(|(option_name, _)| *option_name == name) {
                return Err(Error::new(format!("option {position} repeats an earlier one"), "give each option once"));
            }
            if follows_secret {
                self.options_after_secret.push(name.clone());
            }
            let secret = ["password", "privateKeyPassphrase"].into_iter().find(|secret| *secret == name);
            let value_length = raw_delimiters.map_or(encoded_value.len(), |(opening_delimiter, closing_delimiter)| {
                opening_delimiter.len() + value.len() + closing_delimiter.len()
            });
            self.secret_spans.extend(secret.map(|secret| (secret, get_span(uri_text, &value_text[..value_length]))));
            follows_secret = raw_delimiters.is_none() && secret.is_some();
            self.options.push((name, value));
        }
        Ok(())
    }

    fn read_server(
        &mut self,
        protocol: Protocol,
        uri_text: &str,
        remainder: &str,
        base: &Path,
    ) -> Result<ServerConfig> {
        let (authority, path) = remainder.split_once('/').unwrap_or((remainder, ""));
        let (login, address) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').map_or((login, None), |(user, password)| (user, Some(password)));
        self.secret_spans.extend(password.map(|password| ("password", get_span(uri_text, password))));
        let password = self.take_option("password").or(password.map(decode_component).transpose()?).map(Secret::new);
        let user = self.take_option("username").unwrap_or(decode_component(user)?);
        let (host, port) = parse_host_and_port(address).ok_or_else(|| {
            Error::new(
                "the URI has no valid host and port",
                format!("{SYNTAX_FIX}; give a password as password=RAW(...)"),
            )
        })?;
        let mut server = ServerConfig {
            protocol,
            host,
            port: port.unwrap_or(protocol.get_default_port()),
            directory: parse_directory(path)?,
            user: if user.is_empty() { "anonymous".to_owned() } else { user },
            password,
            key_file: None,
            key_passphrase: None,
            trust: TrustPolicy::System,
            is_passive: true,
            should_disconnect: false,
            timeout: self.take_duration("timeout")?.filter(|time| !time.is_zero()).unwrap_or(Duration::from_secs(30)),
        };
        // Transfers are always binary, since the format readers accept every line terminator.
        self.take_bool("binary")?;
        server.is_passive = self.take_bool("passiveMode")?.unwrap_or(true);
        let mut trust_policies = Vec::new();
        if protocol == Protocol::Sftp {
            server.key_file = self.take_option("privateKeyFile").map(|path| base.join(path));
            server.key_passphrase = self.take_option("privateKeyPassphrase").map(Secret::new);
            trust_policies.extend(self.take_option("knownHostsFile").map(|path| TrustPolicy::File(base.join(path))));
        } else if protocol == Protocol::Ftps {
            trust_policies.extend(self.take_option("caFile").map(|path| TrustPolicy::File(base.join(path))));
        }
        if protocol != Protocol::Ftp {
            trust_policies.extend(self.take_option("fingerprint").map(TrustPolicy::Fingerprint));
        }
        if trust_policies.len() > 1 {
            return Err(Error::new("the URI has both a fingerprint and a file of trusted servers", "keep one"));
        }
        let should_skip_verification =
            protocol == Protocol::Sftp && self.take_bool("strictHostKeyChecking")? == Some(false);
        server.trust = trust_policies.pop().unwrap_or(if should_skip_verification {
            TrustPolicy::Unverified
        } else {
            TrustPolicy::System
        });
        Ok(server)
    }

    /// Returns the location without checking for unconsumed options.
    pub fn get_location(&self) -> &Location {
        &self.parsed_location
    }

    /// Returns the option name and the byte range in the URI text of each secret. The secret that takes precedence is
    /// first.
    pub fn get_secret_spans(&self) -> &[(&'static str, Range<usize>)] {
        &self.secret_spans
    }

    /// Returns the decoded value, and records `name` as a known option for error messages.
    pub fn take_option(&mut self, name: &'static str) -> Option<String> {
        self.known_options.push(name);
        let index = self.options.iter().position(|(option_name, _)| option_name == name)?;
        Some(self.options.remove(index).1)
    }

    /// Converts the value with `parse`, and prefixes any error with `name`. An empty value is an error.
    pub fn take_parsed_option<T>(
        &mut self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let parse_value = |value: String| match value.as_str() {
            "" => Err(Error::new("is empty", "give it a value, or remove it")),
            value => parse(value),
        };
        self.take_option(name)
            .map(parse_value)
            .transpose()
            .map_err(|error| error.with_location(format_args!("the option {name}")))
    }

    /// Matches the value against the keywords in `choices`, case-insensitively.
    pub fn take_choice<T: Clone>(&mut self, name: &'static str, choices: &[(&str, T)]) -> Result<Option<T>> {
        self.take_parsed_option(name, |value| {
            let choice = choices.iter().find(|(keyword, _)| keyword.eq_ignore_ascii_case(value));
            let keywords: Vec<&str> = choices.iter().map(|(keyword, _)| *keyword).collect();
            choice
                .map(|(_, mapped_value)| mapped_value.clone())
                .ok_or_else(|| build_invalid_value_error(value, &format!("one of {}", keywords.join(", "))))
        })
    }

    /// Accepts `true`, `false`, `yes` and `no`.
    pub fn take_bool(&mut self, name: &'static str) -> Result<Option<bool>> {
        self.take_choice(name, &[("true", true), ("false", false), ("yes", true), ("no", false)])
    }

    /// Accepts milliseconds, or a duration such as `20s` or `5m30s`.
    pub fn take_duration(&mut self, name: &'static str) -> Result<Option<Duration>> {
        self.take_parsed_option(name, |value| {
            camel::parse_duration(value)
                .ok_or_else(|| build_invalid_value_error(value, "milliseconds, or a time such as 20s or 5m30s"))
        })
    }

    /// Accepts a file name with Camel placeholders.
    pub fn take_template(&mut self, name: &'static str) -> Result<Option<Template>> {
        self.take_parsed_option(name, Template::parse)
    }

    /// Accepts a non-negative integer.
    pub fn take_count(&mut self, name: &'static str) -> Result<Option<usize>> {
        self.take_parsed_option(name, |value| {
            value.parse().map_err(|_| build_invalid_value_error(value, "an integer, 0 or more"))
        })
    }

    /// Validates and consumes `options`, without adding them to the known options that error messages list.
    pub fn discard_ignored_options(&mut self, options: &[IgnoredOption]) -> Result<()> {
        for (name, values) in options {
            match *values {
                [] => _ = self.take_option(name),
                values => _ = self.take_choice(name, &values.iter().map(|value| (*value, ())).collect::<Vec<_>>())?,
            }
            self.known_options.pop();
        }
        Ok(())
    }

    /// Fails if an option was not consumed.
    pub fn into_location(mut self) -> Result<Location> {
        let Some((name, _)) = self.options.first() else { return Ok(self.parsed_location) };
        self.known_options.sort_unstable();
        let suggestion = text::find_closest_match(name, self.known_options.iter().copied());
        let fix = match suggestion {
            Some(suggestion) => format!("did you mean `{suggestion}`?"),
            None => format!("remove it; the supported options are {}", self.known_options.join(", ")),
        };
        Err(match self.options_after_secret.contains(name) {
            true => {
                Error::new("the option after the password is unknown", format!("{RAW_VALUE_FIX}. Otherwise, {fix}"))
            }
            false => Error::new(format!("the option \"{}\" is unknown", text::truncate_text(name, 80)), fix),
        })
    }
}

/// Returns the byte range of `substring`, which must be a slice of `uri_text`.
fn get_span(uri_text: &str, substring: &str) -> Range<usize> {
    let start = substring.as_ptr().addr() - uri_text.as_ptr().addr();
    start..start + substring.len()
}

fn build_invalid_value_error(value: &str, expected: &str) -> Error {
    Error::new(format!("\"{}\" is not valid", text::truncate_text(value, 80)), format!("use {expected}"))
}

/// Decodes percent escapes. `+` is preserved, since it occurs in regular expressions and passwords.
fn decode_component(text: &str) -> Result<String> {
    let decoded_text = percent_decode_str(text).decode_utf8().ok().filter(|text| !text.contains(char::is_control));
    decoded_text
        .map(Into::into)
        .ok_or_else(|| Error::new("a % in the URI does not encode printable text", RAW_VALUE_FIX))
}

fn parse_directory(path: &str) -> Result<String> {
    if path.contains("${") {
        return Err(Error::new("the directory contains a placeholder", "move the placeholder to fileName"));
    }
    let path = decode_component(path)?;
    Ok(if path.len() > 1 { path.trim_end_matches('/').to_owned() } else { path })
}
