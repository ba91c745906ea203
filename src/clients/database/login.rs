//! The URL and the credentials of a database.

use crate::diagnostics::Secret;

/// The `connection` block.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Login {
    /// JDBC or native.
    pub url: Secret,
    /// `user` and `password` override the credentials in `url`.
    pub user: Option<String>,
    pub password: Option<Secret>,
}

impl Login {
    /// Returns `url` without surrounding whitespace and any `jdbc:` prefix. It may contain a password.
    pub fn expose_native_url(&self) -> &str {
        let url = self.url.expose_secret().trim();
        url.split_at_checked(5)
            .filter(|(prefix, _)| prefix.eq_ignore_ascii_case("jdbc:"))
            .map_or(url, |(_, remainder)| remainder)
    }
}
