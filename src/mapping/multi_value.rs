//! Splits and joins cells that contain several values, such as `[red|green]`.

use std::borrow::Borrow;

use crate::config::Section;

/// The separator and the optional enclosing brackets of a multi-valued cell.
#[derive(Clone, Debug)]
pub struct MultiValueFormat {
    separator: String,
    brackets: Option<(char, char)>,
}

impl Default for MultiValueFormat {
    fn default() -> Self {
        Self { separator: "|".into(), brackets: None }
    }
}

impl MultiValueFormat {
    /// Parses `multiValueSeparator` and `multiValueDelimiter` in `section`.
    pub fn parse(section: &Section) -> Self {
        let setting = section.get("multiValueSeparator");
        let separator = setting.get_text().unwrap_or(Self::default().separator);
        if separator.is_empty() {
            setting.report_error("is empty", "use a character such as \"|\"");
        }
        let parse_brackets = |text: &str| match text.chars().collect::<Vec<_>>()[..] {
            [] => Some(None),
            [opening_bracket, closing_bracket] => Some(Some((opening_bracket, closing_bracket))),
            _ => None,
        };
        let brackets =
            section.get("multiValueDelimiter").parse("two characters, such as \"[]\", or none", parse_brackets);
        Self { separator, brackets: brackets.flatten() }
    }

    /// Returns the trimmed, non-empty values of `cell`.
    pub fn split_values<'a>(&'a self, cell: &'a str) -> impl Iterator<Item = &'a str> {
        self.strip_brackets(cell).split(self.separator.as_str()).map(str::trim).filter(|value| !value.is_empty())
    }

    /// Formats `values` as one cell. A separator inside a value is not escaped.
    pub fn join_values(&self, values: &[impl Borrow<str>]) -> String {
        let text = values.join(&self.separator);
        match self.brackets {
            Some((opening_bracket, closing_bracket)) => format!("{opening_bracket}{text}{closing_bracket}"),
            None => text,
        }
    }

    fn strip_brackets<'a>(&self, cell: &'a str) -> &'a str {
        let inner_text = self.brackets.and_then(|(opening_bracket, closing_bracket)| {
            cell.trim().strip_prefix(opening_bracket)?.strip_suffix(closing_bracket)
        });
        inner_text.unwrap_or(cell)
    }
}
