//! Redacts secrets: each secret is registered when it is read, and removed from every log line and error.

use std::fmt;
use std::sync::RwLock;

/// A shorter secret would match common words and numbers, and redacting those would reveal it.
const MIN_REDACTED_LENGTH: usize = 6;
/// Tokens are renewed indefinitely, so only the newest are retained.
const MAX_TOKENS: usize = 256;

struct SecretRegistry {
    settings: Vec<String>,
    tokens: Vec<String>,
}

static REGISTRY: RwLock<SecretRegistry> = RwLock::new(SecretRegistry { settings: Vec::new(), tokens: Vec::new() });

/// A string whose `Debug` output is `***`. The constructors register it for `redact_secrets`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// Registers a secret from the configuration for the lifetime of the process.
    pub fn new(value: impl Into<String>) -> Self {
        let value = value.into();
        register_secret(&mut REGISTRY.write().unwrap_or_else(|error| error.into_inner()).settings, &value);
        Self(value)
    }

    /// Registers a token that a server issued. It is evicted after `MAX_TOKENS` newer tokens.
    pub fn from_token(value: impl Into<String>) -> Self {
        let value = value.into();
        register_token(&mut REGISTRY.write().unwrap_or_else(|error| error.into_inner()).tokens, &value);
        Self(value)
    }

    /// Registers `url` only if it can contain credentials, which need a `user@` part or a `name=value` parameter.
    /// Any other URL can equal the database address that messages show, which must not be redacted.
    pub fn from_database_url(url: String) -> Self {
        if url.contains(['@', '=']) { Self::new(url) } else { Self(url) }
    }

    /// Returns the plaintext, which must not be logged or stored.
    pub fn expose_secret(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

fn register_secret(secrets: &mut Vec<String>, value: &str) {
    // The program name is also a common word, and redacting it would corrupt every command in a message.
    let is_common_text = value.len() < MIN_REDACTED_LENGTH || value == env!("CARGO_PKG_NAME");
    if !is_common_text && !secrets.iter().any(|secret| secret == value) {
        secrets.push(value.to_owned());
    }
}

/// A token that is issued again becomes the newest, so that it is not evicted while it is in use.
fn register_token(tokens: &mut Vec<String>, value: &str) {
    tokens.retain(|token| token != value);
    register_secret(tokens, value);
    if tokens.len() > MAX_TOKENS {
        tokens.remove(0);
    }
}

/// Replaces every registered secret in `text` with `***`. Text from a library or a server can contain secrets.
pub fn redact_secrets(mut text: String) -> String {
    let registry = REGISTRY.read().unwrap_or_else(|error| error.into_inner());
    let mut matching_secrets: Vec<&String> =
        registry.settings.iter().chain(&registry.tokens).filter(|candidate| text.contains(*candidate)).collect();
    // Longest first, so that a secret that contains another secret is redacted completely.
    matching_secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    for secret in matching_secrets {
        text = text.replace(secret, "***");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secret_containing_another_secret_is_fully_redacted() {
        Secret::new("tr0ub4dor");
        Secret::new("tr0ub4dor-and-more");
        assert_eq!(redact_secrets("got tr0ub4dor-and-more, tr0ub4dor".into()), "got ***, ***");
    }

    #[test]
    fn only_new_token_evicts_least_recently_issued_token() {
        let mut tokens: Vec<String> = (0..MAX_TOKENS).map(|index| format!("token-{index}")).collect();
        ["token-0", "token-9", "short"].into_iter().for_each(|token| register_token(&mut tokens, token));
        assert_eq!((tokens.len(), tokens[0].as_str()), (MAX_TOKENS, "token-1"));
        register_token(&mut tokens, "new-token");
        assert_eq!((tokens.len(), tokens[0].as_str()), (MAX_TOKENS, "token-2"));
    }
}
