//! Masks the passwords in posted URIs, and restores them when a client posts a masked URI back.
//!
//! Invariant: the API never returns a password.

use std::ops::Range;
use std::path::Path;

use crate::clients::directory::{Location, Uri};
use crate::diagnostics::{Error, Result};

/// The mask that Camel prints instead of a password.
const MASK: &str = "xxxxxx";

fn parse_uri(text: &str) -> Result<Uri> {
    Uri::parse(text, Path::new("/"))
}

/// Replaces each secret with `MASK`. An invalid URI is masked entirely, since its secrets cannot be located.
pub fn mask_secrets(text: &str) -> String {
    let Ok(uri) = parse_uri(text) else { return MASK.to_owned() };
    replace_spans(text, uri.get_secret_spans().iter().map(|(_, span)| (span.clone(), MASK.to_owned())).collect())
}

/// Replaces each mask with the secret from the first of `previous_uris` that has the same login. A secret is never
/// restored for a different server, user, protocol or trust policy.
pub fn restore_secrets(text: &str, previous_uris: &[&str]) -> Result<String> {
    let uri = parse_uri(text)?;
    let mut secrets = Vec::new();
    for (name, span) in uri.get_secret_spans().iter().filter(|(_, span)| text[span.clone()] == *MASK) {
        let is_option = text.find('?').is_some_and(|query_start| span.start > query_start);
        let secret = previous_uris
            .iter()
            .find_map(|previous_uri| find_secret(previous_uri, name, uri.get_location(), is_option))
            .ok_or_else(|| {
                let message =
                    format!("the {name} is masked, and none is stored for this server, user and trust policy");
                Error::new(message, format!("replace {MASK} with the actual value"))
            })?;
        secrets.push((span.clone(), secret));
    }
    Ok(replace_spans(text, secrets))
}

/// Returns the secret verbatim, and therefore only from the same URI component: the authority and the query are escaped
/// differently.
fn find_secret(previous_uri: &str, name: &str, location: &Location, is_option: bool) -> Option<String> {
    let uri = parse_uri(previous_uri).ok()?;
    let (Location::Remote(previous_server), Location::Remote(server)) = (uri.get_location(), location) else {
        return None;
    };
    let is_same_login = previous_server.to_string() == server.to_string()
        && previous_server.trust == server.trust
        && previous_server.key_file == server.key_file;
    let is_in_same_component =
        |span: &Range<usize>| previous_uri.find('?').is_some_and(|query_start| span.start > query_start) == is_option;
    let (_, span) = uri
        .get_secret_spans()
        .iter()
        .find(|(secret_name, span)| is_same_login && *secret_name == name && is_in_same_component(span))?;
    Some(previous_uri[span.clone()].to_owned())
}

fn replace_spans(text: &str, mut replacements: Vec<(Range<usize>, String)>) -> String {
    replacements.sort_by_key(|(span, _)| std::cmp::Reverse(span.start));
    let mut text = text.to_owned();
    replacements.into_iter().for_each(|(span, replacement)| text.replace_range(span, &replacement));
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_in_every_syntax_are_masked_and_restored() {
        for (uri, masked_uri) in [
            ("ftp://u@h/in?password=a%26b&move=.done", "ftp://u@h/in?password=xxxxxx&move=.done"),
            (" ftp://u:p@ss@h/in ", " ftp://u:xxxxxx@h/in "),
            ("ftp://u:one@h?consumer.password=two", "ftp://u:xxxxxx@h?consumer.password=xxxxxx"),
            ("ftp://u@h?password=RAW(a&b=c)d)&delay=5", "ftp://u@h?password=xxxxxx&delay=5"),
            (
                "sftp://u@h?privateKeyPassphrase=RAW{ü)&?}&password=",
                "sftp://u@h?privateKeyPassphrase=xxxxxx&password=xxxxxx",
            ),
            ("file:in?fileName=password.csv", "file:in?fileName=password.csv"),
        ] {
            assert_eq!(mask_secrets(uri), masked_uri);
            assert_eq!(restore_secrets(masked_uri, &["ftp://other@h?password=no", uri]).unwrap(), uri);
        }
    }

    #[test]
    fn secret_is_restored_after_directory_change_but_not_login_change() {
        let previous_uris = ["sftp://u@h/in?password=s3"];
        assert_eq!(
            restore_secrets("sftp://u@h:22/out?password=xxxxxx", &previous_uris).unwrap(),
            "sftp://u@h:22/out?password=s3"
        );
        for uri_prefix in
            ["sftp://u@g?", "sftp://u@h:23?", "sftp://v@h?", "ftp://u@h:22?", "sftp://u@h?strictHostKeyChecking=no&"]
        {
            assert!(restore_secrets(&format!("{uri_prefix}password=xxxxxx"), &previous_uris).is_err(), "{uri_prefix}");
        }
    }
}
