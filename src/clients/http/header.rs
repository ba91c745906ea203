//! Builds the header values that rowcast sets on requests.

use reqwest::header::HeaderValue;

use crate::diagnostics::Secret;

/// Returns a value that is excluded from logs and HTTP/2 compression tables, or `None` if `secret` is empty or invalid.
pub fn build_secret_header(prefix: &str, secret: &Secret) -> Option<HeaderValue> {
    let text = secret.expose_secret().trim();
    let mut value = HeaderValue::try_from(format!("{prefix}{text}")).ok().filter(|_| !text.is_empty())?;
    value.set_sensitive(true);
    Some(value)
}

/// Returns a copy with its own reference count, for which threads would otherwise contend at every request.
pub fn copy_header_value(value: &HeaderValue) -> HeaderValue {
    let mut copy = HeaderValue::from_bytes(value.as_bytes()).expect("`value` is a valid header value");
    copy.set_sensitive(value.is_sensitive());
    copy
}

/// Returns `key` as an `Idempotency-Key` value of 32 hex digits.
pub fn format_idempotency_key(key: u128) -> HeaderValue {
    let mut digits = [0; 32];
    hex::encode_to_slice(key.to_be_bytes(), &mut digits).expect("16 bytes have 32 hex digits");
    HeaderValue::from_bytes(&digits).expect("hex is a valid header")
}
