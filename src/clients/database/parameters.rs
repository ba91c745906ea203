//! The named parameters of a database URL or connection string.
//!
//! Invariant: each parameter is applied, known to have no effect on results, or rejected.

use percent_encoding::percent_decode_str;

use crate::diagnostics::{Error, Result, text};

struct Parameter {
    /// With its original letter case and separators.
    name: String,
    value: String,
    /// True for a name without `=` after the password, which may be the rest of a password that contains `&`.
    is_possibly_secret: bool,
}

/// The parameters that have not been taken yet. Names are compared without case, spaces, `-` and `_`.
pub struct Parameters {
    remaining_parameters: Vec<Parameter>,
    /// Every name that was requested, to suggest one for a misspelling.
    supported_names: Vec<&'static str>,
    /// True if an empty value is equivalent to an absent parameter.
    is_empty_unset: bool,
}

fn is_same_name(left: &str, right: &str) -> bool {
    let normalize_name = |name: &str| name.to_lowercase().replace([' ', '-', '_'], "");
    normalize_name(left) == normalize_name(right)
}

impl Parameters {
    /// Splits and percent-decodes a URL's query string. `+` is a space.
    pub fn parse(query: &str) -> Self {
        let decode_text = |text: &str| percent_decode(&text.replace('+', " "));
        let mut remaining_parameters: Vec<Parameter> = Vec::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let follows_password =
                remaining_parameters.iter().any(|parameter| is_same_name(&parameter.name, "password"));
            let is_possibly_secret = follows_password && !pair.contains('=');
            remaining_parameters.push(Parameter {
                name: decode_text(name),
                value: decode_text(value),
                is_possibly_secret,
            });
        }
        Self { remaining_parameters, supported_names: Vec::new(), is_empty_unset: false }
    }

    /// For decoded names and values, as in a SQL Server connection string. An empty value unsets its parameter.
    pub fn from_pairs(pairs: Vec<(String, String)>) -> Self {
        let create_parameter = |(name, value)| Parameter { name, value, is_possibly_secret: false };
        let remaining_parameters = pairs.into_iter().map(create_parameter).collect();
        Self { remaining_parameters, supported_names: Vec::new(), is_empty_unset: true }
    }

    /// Adds a parameter that any existing one with `name` overrides.
    pub fn set_default(&mut self, name: &str, value: &str) {
        self.remaining_parameters
            .insert(0, Parameter { name: name.into(), value: value.into(), is_possibly_secret: false });
    }

    /// True if a parameter with `name` has not been taken yet.
    pub fn contains_name(&self, name: &str) -> bool {
        self.remaining_parameters.iter().any(|parameter| is_same_name(&parameter.name, name))
    }

    /// Removes every parameter with one of `names`, and returns the last.
    fn take_parameter(&mut self, names: &[&'static str]) -> Option<Parameter> {
        self.supported_names.extend(names);
        self.remaining_parameters
            .extract_if(.., |parameter| names.iter().any(|name| is_same_name(name, &parameter.name)))
            .last()
            .filter(|parameter| !(self.is_empty_unset && parameter.value.is_empty()))
    }

    /// Removes every parameter with one of `names`, and returns the value of the last.
    pub fn take_text(&mut self, names: &[&'static str]) -> Option<String> {
        self.take_parameter(names).map(|parameter| parameter.value)
    }

    /// Like `take_text`, but fails if `parse` returns `None`. `expected` describes the values that `parse` accepts.
    pub fn take_parsed<T>(
        &mut self,
        names: &[&'static str],
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let parse_value = |Parameter { name, value, .. }| {
            parse(&value).ok_or_else(|| create_invalid_parameter_error(&name, &value, expected))
        };
        self.take_parameter(names).map(parse_value).transpose()
    }

    /// Like `take_text`, for a boolean. A URL parameter without a value is true.
    pub fn take_flag(&mut self, names: &[&'static str]) -> Result<Option<bool>> {
        self.take_parsed(names, "true or false", |value| match value.to_lowercase().as_str() {
            "" | "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        })
    }

    /// Accepts a parameter only if its value is one of `supported_values`, which rowcast satisfies without it.
    pub fn restrict_values(&mut self, names: &[&'static str], supported_values: &[&str], fix: &str) -> Result<()> {
        match self.take_parameter(names) {
            Some(Parameter { name, value, .. })
                if !supported_values.iter().any(|other| is_same_name(other, &value)) =>
            {
                Err(Error::new(format!("has {name}={value}, which is not supported"), fix))
            }
            _ => Ok(()),
        }
    }

    /// Fails if a parameter remains that is not in `ignored_names`, a list separated by whitespace. An entry
    /// `name=value` matches only that value.
    pub fn reject_remaining(&self, ignored_names: &str) -> Result<()> {
        let is_ignored = |Parameter { name, value, .. }: &Parameter| {
            ignored_names
                .split_whitespace()
                .any(|entry| is_same_name(entry, name) || is_same_name(entry, &format!("{name}={value}")))
        };
        match self.remaining_parameters.iter().find(|parameter| !is_ignored(parameter)) {
            None => Ok(()),
            Some(Parameter { is_possibly_secret: true, .. }) => Err(Error::new(
                "has a parameter without a value after the password",
                "set a password with special characters in `password` instead",
            )),
            Some(Parameter { name, .. }) => Err(Error::new(
                format!("has the parameter `{name}`, which is not supported"),
                match text::find_closest_match(name, self.supported_names.iter().copied()) {
                    Some(suggested_name) => format!("rename it to `{suggested_name}`, or remove it"),
                    None => {
                        "remove it; docs/reference/database-connections.md lists the supported parameters".to_owned()
                    }
                },
            )),
        }
    }
}

/// Returns the error for the URL parameter `name`. `expected` describes its valid values.
pub fn create_invalid_parameter_error(name: &str, value: &str, expected: &str) -> Error {
    Error::new(format!("has {name}={value}, which is not valid"), format!("use {expected}"))
}

/// Decodes one component of a URL. Invalid UTF-8 becomes the replacement character.
pub fn percent_decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}
