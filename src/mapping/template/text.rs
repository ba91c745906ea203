//! Text with `{column}` placeholders.

use crate::config::Setting;
use crate::contracts::foreign_syntax;
use crate::diagnostics::{Error, Result};
use crate::row::{Row, Schema};

/// A parsed template. It may contain a secret, so it does not implement `Debug` and no message includes it.
#[derive(Clone)]
pub struct Template {
    /// The text around the placeholders. It has one more element than `column_names`.
    pub(super) literals: Vec<String>,
    pub(super) column_names: Vec<String>,
}

impl Template {
    /// Returns `None` if `setting` is absent or invalid. A syntax error is reported on `setting`.
    pub fn parse(setting: &Setting) -> Option<Self> {
        Self::new(&setting.get_text()?).inspect_err(|error| setting.report_error(&error.message, &error.fix)).ok()
    }

    /// Fails on an unbalanced brace, an empty placeholder, or the placeholder syntax of another tool.
    pub fn new(text: &str) -> Result<Self> {
        let create_syntax_error =
            |message| Error::new(message, "write a column as {name}, and a literal brace as {{ or }}");
        let (mut literals, mut names, mut literal) = (Vec::new(), Vec::new(), String::new());
        let (mut remaining_text, mut brace_depth) = (text, 0_usize);
        while let Some(index) = remaining_text.find(['{', '}']) {
            let prefix = &remaining_text[..index];
            let brace = &remaining_text[index..=index];
            let suffix = &remaining_text[index + 1..];
            literal.push_str(prefix);
            if let Some(suffix) = suffix.strip_prefix(brace) {
                // Inside other literal braces, `{{ id }}` is valid GraphQL.
                if let Some(name) =
                    foreign_syntax::parse_name(suffix, "}}").filter(|_| brace == "{" && brace_depth == 0)
                {
                    return Err(foreign_syntax::create_syntax_error("{{", name, "}}"));
                }
                brace_depth = if brace == "{" { brace_depth + 1 } else { brace_depth.saturating_sub(1) };
                literal.push_str(brace);
                remaining_text = suffix;
                continue;
            }
            if brace == "}" {
                return Err(create_syntax_error("has a } without a matching {"));
            }
            if let Some((quoted_text, suffix)) = suffix.strip_prefix('\'').and_then(|suffix| suffix.split_once("'}")) {
                literal.push_str(quoted_text);
                remaining_text = suffix;
                continue;
            }
            let placeholder = suffix.split_once('}').filter(|(name, _)| !name.contains('{'));
            let (name, suffix) = placeholder.ok_or_else(|| create_syntax_error("has a { that is never closed"))?;
            if name.trim().is_empty() {
                return Err(create_syntax_error("has a {} that names no column"));
            }
            if prefix.ends_with(['$', '%']) {
                return Err(foreign_syntax::create_syntax_error(&remaining_text[index - 1..=index], name.trim(), "}"));
            }
            literals.push(std::mem::take(&mut literal));
            names.push(name.trim().to_owned());
            remaining_text = suffix;
        }
        literals.push(literal + remaining_text);
        Ok(Self { literals, column_names: names })
    }

    /// Returns the column name of each placeholder, in order and with duplicates.
    pub fn get_column_names(&self) -> &[String] {
        &self.column_names
    }

    /// Returns the text, or `None` if the template has a placeholder.
    pub fn get_constant_text(&self) -> Option<&str> {
        self.column_names.is_empty().then(|| self.literals[0].as_str())
    }

    /// Returns the column name, if the template consists of exactly one placeholder.
    pub fn get_single_placeholder(&self) -> Option<&str> {
        (self.column_names.len() == 1 && self.literals.iter().all(String::is_empty))
            .then(|| self.column_names[0].as_str())
    }

    /// Resolves column names to indexes. Fails if a column is missing from `schema` or ambiguous.
    pub fn bind_schema(&self, schema: &Schema) -> Result<BoundTemplate> {
        let column_indexes = self.column_names.iter().map(|name| schema.find_column(name)).collect::<Result<_>>()?;
        Ok(BoundTemplate { literals: self.literals.clone(), column_indexes })
    }
}

/// A template whose placeholders refer to the column indexes of one schema.
pub struct BoundTemplate {
    literals: Vec<String>,
    column_indexes: Vec<usize>,
}

impl BoundTemplate {
    /// Returns the column index of each placeholder, in order and with duplicates.
    pub fn get_column_indexes(&self) -> &[usize] {
        &self.column_indexes
    }

    /// Substitutes the values of `row` unescaped, and NULL as empty text. An error is the reason to dead-letter `row`.
    pub fn render_text(&self, row: Row) -> Result<String, String> {
        self.render_text_with(row, |_, value, output| {
            output.push_str(value);
            Ok(())
        })
    }

    /// `write` receives each placeholder's index and value, and appends the value or returns why it is invalid.
    pub(super) fn render_text_with(
        &self,
        row: Row,
        write: impl Fn(usize, &str, &mut String) -> Result<(), String>,
    ) -> Result<String, String> {
        let mut output = self.literals[0].clone();
        for (placeholder_index, (&column, literal)) in self.column_indexes.iter().zip(&self.literals[1..]).enumerate() {
            write(placeholder_index, row.read_value(column)?.text, &mut output)
                .map_err(|reason| format!("the column \"{}\" {reason}", row.get_schema().columns[column].name))?;
            output.push_str(literal);
        }
        Ok(output)
    }
}
