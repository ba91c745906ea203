//! Parses and renders file names with Camel's placeholders: `${date:now:PATTERN}` and `${file:...}`.

use std::fmt::Write;

use chrono::{DateTime, Datelike, FixedOffset, Local, Timelike};

use super::path::split_path;
use crate::diagnostics::{Error, Result};

/// A parsed file name pattern. The default renders as the empty string.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Template {
    tokens: Vec<Token>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    Text(String),
    /// A letter of a Java date pattern, and its repeat count.
    Date(char, usize),
    File(FilePlaceholder),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FilePlaceholder {
    Parent,
    Name { includes_directory: bool, truncate_at: Option<ExtensionStart> },
    Extension(ExtensionStart),
}

/// The dot at which the extension of a file name starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ExtensionStart {
    FirstDot,
    LastDot,
}

const FILE_PLACEHOLDERS: [(&str, FilePlaceholder); 10] = [
    ("name", FilePlaceholder::Name { includes_directory: true, truncate_at: None }),
    ("name.noext", FilePlaceholder::Name { includes_directory: true, truncate_at: Some(ExtensionStart::FirstDot) }),
    (
        "name.noext.single",
        FilePlaceholder::Name { includes_directory: true, truncate_at: Some(ExtensionStart::LastDot) },
    ),
    ("onlyname", FilePlaceholder::Name { includes_directory: false, truncate_at: None }),
    (
        "onlyname.noext",
        FilePlaceholder::Name { includes_directory: false, truncate_at: Some(ExtensionStart::FirstDot) },
    ),
    (
        "onlyname.noext.single",
        FilePlaceholder::Name { includes_directory: false, truncate_at: Some(ExtensionStart::LastDot) },
    ),
    ("ext", FilePlaceholder::Extension(ExtensionStart::FirstDot)),
    ("name.ext", FilePlaceholder::Extension(ExtensionStart::FirstDot)),
    ("name.ext.single", FilePlaceholder::Extension(ExtensionStart::LastDot)),
    ("parent", FilePlaceholder::Parent),
];

const DATE_LETTERS: &str = "yYMwdDEuaHhmsSZ";

impl Template {
    /// Fails on an unknown or unclosed placeholder, and on an invalid date pattern.
    pub fn parse(text: &str) -> Result<Self> {
        let (mut template, mut remainder) = (Self { tokens: Vec::new() }, text);
        while let Some((literal, after_opening)) = ["${", "$simple{"]
            .iter()
            .filter_map(|delimiter| remainder.split_once(delimiter))
            .min_by_key(|(literal, _)| literal.len())
        {
            template.push_text(literal);
            let Some((placeholder, suffix)) = after_opening.split_once('}') else {
                return Err(Error::new(format!("a placeholder in \"{text}\" is not closed"), "end it with `}`"));
            };
            let find_placeholder = |name| FILE_PLACEHOLDERS.iter().find(|(known_name, _)| *known_name == name);
            if let Some(pattern) = placeholder.strip_prefix("date:now:") {
                template.push_date(pattern)?;
            } else if let Some((_, token)) = placeholder.strip_prefix("file:").and_then(find_placeholder) {
                template.tokens.push(Token::File(*token));
            } else {
                let names = FILE_PLACEHOLDERS.map(|(name, _)| name).join(", ");
                return Err(Error::new(
                    format!("${{{placeholder}}} is not a known placeholder"),
                    format!("use ${{date:now:yyyyMMdd}}, or ${{file:PART}} with one of {names}"),
                ));
            }
            remainder = suffix;
        }
        template.push_text(remainder);
        Ok(template)
    }

    fn push_text(&mut self, text: &str) {
        match self.tokens.last_mut() {
            _ if text.is_empty() => {}
            Some(Token::Text(previous_text)) => previous_text.push_str(text),
            _ => self.tokens.push(Token::Text(text.to_owned())),
        }
    }

    fn push_date(&mut self, pattern: &str) -> Result<()> {
        let build_error = |reason: &str| {
            let fix = format!("use the letters {DATE_LETTERS}, as in yyyyMMdd-HHmmss, and put other text in 'quotes'");
            Err(Error::new(format!("the date pattern \"{pattern}\" {reason}"), fix))
        };
        let (mut letters, mut is_quoted) = (pattern.chars().peekable(), false);
        while let Some(letter) = letters.next() {
            match letter {
                '\'' if letters.next_if_eq(&'\'').is_some() => self.push_text("'"),
                '\'' => is_quoted = !is_quoted,
                _ if is_quoted || !letter.is_ascii_alphabetic() => self.push_text(letter.encode_utf8(&mut [0; 4])),
                _ if DATE_LETTERS.contains(letter) => {
                    let width = 1 + std::iter::from_fn(|| letters.next_if_eq(&letter)).count();
                    if width > 9 {
                        return build_error(&format!("repeats {letter} more than 9 times"));
                    }
                    self.tokens.push(Token::Date(letter, width));
                }
                _ => return build_error(&format!("has the unknown letter {letter}")),
            }
        }
        match pattern {
            "" => build_error("is empty"),
            _ if is_quoted => build_error("has an unclosed quote"),
            _ => Ok(()),
        }
    }

    /// Whether the rendered path depends on the time.
    pub fn has_date_placeholder(&self) -> bool {
        self.tokens.iter().any(|token| matches!(token, Token::Date(..)))
    }

    /// Whether the rendered path depends on the input path.
    pub fn has_file_placeholder(&self) -> bool {
        self.tokens.iter().any(|token| matches!(token, Token::File(_)))
    }

    /// Returns the text before the first placeholder and the text after the last. Without placeholders, both are the
    /// whole text.
    pub fn get_literal_affixes(&self) -> (&str, &str) {
        let [prefix, suffix] = [self.tokens.first(), self.tokens.last()].map(|token| match token {
            Some(Token::Text(text)) => text.as_str(),
            _ => "",
        });
        (prefix, suffix)
    }

    /// Substitutes the current local time and the components of `path`, which is relative to the directory.
    pub fn render_path(&self, path: &str) -> String {
        self.render_path_at(path, Local::now().fixed_offset())
    }

    /// Like `render_path`, but substitutes `time` for the current time.
    pub fn render_path_at(&self, path: &str, time: DateTime<FixedOffset>) -> String {
        let mut buffer = String::new();
        for token in &self.tokens {
            match *token {
                Token::Text(ref text) => buffer.push_str(text),
                Token::Date(letter, width) => write_date(&mut buffer, letter, width, time),
                Token::File(token) => buffer.push_str(token.extract_component(path)),
            }
        }
        buffer
    }
}

impl FilePlaceholder {
    fn extract_component(self, path: &str) -> &str {
        let (directory, name) = split_path(path);
        let start = path.len() - name.len();
        let find_dot = |extension_start| {
            if extension_start == ExtensionStart::FirstDot { name.find('.') } else { name.rfind('.') }
        };
        match self {
            Self::Parent if directory.is_empty() => ".",
            Self::Parent => directory,
            Self::Extension(extension_start) => find_dot(extension_start).map_or("", |index| &name[index + 1..]),
            Self::Name { includes_directory, truncate_at } => {
                &path[if includes_directory { 0 } else { start }
                    ..start + truncate_at.and_then(find_dot).unwrap_or(name.len())]
            }
        }
    }
}

fn write_date(buffer: &mut String, letter: char, width: usize, time: DateTime<FixedOffset>) {
    let format_year = |year: i32| if width == 2 { year.unsigned_abs() % 100 } else { year.unsigned_abs() };
    let number = match letter {
        'y' => format_year(time.year()),
        'Y' => format_year(time.iso_week().year()),
        'M' if width < 3 => time.month(),
        'w' => time.iso_week().week(),
        'd' => time.day(),
        'D' => time.ordinal(),
        'u' => time.weekday().number_from_monday(),
        'H' => time.hour(),
        'h' => time.hour12().1,
        'm' => time.minute(),
        's' => time.second(),
        'S' => time.timestamp_subsec_millis(),
        _ => {
            let specifier = match (letter, width) {
                ('M', 3) => "%b",
                ('M', _) => "%B",
                ('E', ..4) => "%a",
                ('E', _) => "%A",
                ('a', _) => "%p",
                _ => "%z",
            };
            return buffer.push_str(&time.format(specifier).to_string());
        }
    };
    _ = write!(buffer, "{number:0width$}");
}
