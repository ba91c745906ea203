//! Encodes dead letter numbers in state keys.

/// The key under which `DeadLetterMetadata` is stored.
pub const DEAD_LETTER_METADATA_KEY: &str = "letters";

pub const KEY_PREFIX: &[u8] = b"letter/";
/// Covers the version index and the progress of split dead letters.
pub const REPLAY_PREFIX: &[u8] = b"replay/";

pub fn build_key(number: u64) -> Vec<u8> {
    [KEY_PREFIX, &number.to_be_bytes()].concat()
}

/// The number at the end of a stored key.
pub fn decode_dead_letter_number(key: &[u8]) -> u64 {
    key.last_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}
