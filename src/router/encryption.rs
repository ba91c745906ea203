//! Encrypts the passwords in stored configurations with AES-256-GCM. The key is derived from a secret in the
//! configuration file, so it is available to every agent on a shared store but is never stored.

use std::num::NonZeroU32;

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::pbkdf2;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::diagnostics::{Error, Result, Secret};
use crate::runtime::run_blocking;

/// The secret can be a password, so a brute-force attack on a copy of the state must be slow. Part of the stored
/// format.
const PBKDF2_ITERATIONS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();

type Salt = [u8; 16];

/// Base64 of the salt, the nonce, the encrypted bytes and the tag.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ciphertext(String);

/// The result of a decryption. If `used_previous_secret` is true, the plaintext should be encrypted again.
pub struct DecryptedData {
    pub plaintext: Vec<u8>,
    pub used_previous_secret: bool,
}

/// The current and previous secrets, with a cache of the keys derived from them.
#[derive(Default)]
pub struct Keyring {
    /// The first element is the current secret.
    secrets: Vec<Secret>,
    derived_keys: Vec<(Secret, Salt, RandomizedNonceKey)>,
    /// Reused from a stored ciphertext if there is one, so that startup derives one key for all configurations.
    salt: Option<Salt>,
}

fn convert_error(error: aws_lc_rs::error::Unspecified) -> Error {
    Error::new(format!("a password could not be encrypted: {error}"), "report this as a bug")
}

impl Keyring {
    /// Derives no key until the first encryption or decryption.
    pub fn from_secrets(secrets: &[Secret]) -> Self {
        Self { secrets: secrets.to_vec(), ..Self::default() }
    }

    /// Retains the previous secrets for decryption. Returns true if the current secret was replaced.
    pub fn set_secrets(&mut self, secrets: &[Secret]) -> bool {
        let is_replaced = self.secrets.first().is_some_and(|current| Some(current) != secrets.first());
        self.secrets.retain(|secret| !secrets.contains(secret));
        self.secrets.splice(..0, secrets.iter().cloned());
        is_replaced
    }

    async fn derive_key(&mut self, secret: Secret, salt: Salt) -> Result<&RandomizedNonceKey> {
        let cached_index = self.derived_keys.iter().position(|entry| entry.0 == secret && entry.1 == salt);
        let index = cached_index.unwrap_or(self.derived_keys.len());
        if cached_index.is_none() {
            let compute_key = move || {
                let mut key = [0; 32];
                let secret_bytes = secret.expose_secret().as_bytes();
                pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, PBKDF2_ITERATIONS, &salt, secret_bytes, &mut key);
                Ok((secret, salt, RandomizedNonceKey::new(&AES_256_GCM, &key).map_err(convert_error)?))
            };
            self.derived_keys.push(run_blocking(compute_key).await?);
        }
        Ok(&self.derived_keys[index].2)
    }

    /// Encrypts with the current secret. Decryption requires the same `associated_data`.
    pub async fn encrypt_bytes(&mut self, mut bytes: Vec<u8>, associated_data: &str) -> Result<Ciphertext> {
        let build_error = || Error::new_transient("the `router` block has not been applied yet", "try again");
        let secret = self.secrets.first().cloned().ok_or_else(build_error)?;
        let mut random_salt = Salt::default();
        aws_lc_rs::rand::fill(&mut random_salt).map_err(convert_error)?;
        let salt = *self.salt.get_or_insert(random_salt);
        let key = self.derive_key(secret, salt).await?;
        let nonce = key.seal_in_place_append_tag(Aad::from(associated_data), &mut bytes).map_err(convert_error)?;
        Ok(Ciphertext(BASE64_STANDARD.encode([&salt[..], &nonce.as_ref()[..], &bytes].concat())))
    }

    /// Returns `None` if no secret decrypts `ciphertext`, or if it or `associated_data` was altered.
    pub async fn decrypt_bytes(
        &mut self,
        ciphertext: &Ciphertext,
        associated_data: &str,
    ) -> Result<Option<DecryptedData>> {
        let bytes = BASE64_STANDARD.decode(&ciphertext.0).unwrap_or_default();
        let Some((&salt, remainder)) = bytes.split_first_chunk() else { return Ok(None) };
        let Some((&nonce, encrypted_bytes)) = remainder.split_first_chunk::<NONCE_LEN>() else { return Ok(None) };
        self.salt.get_or_insert(salt);
        for (index, secret) in self.secrets.clone().into_iter().enumerate() {
            let (key, mut buffer) = (self.derive_key(secret, salt).await?, encrypted_bytes.to_vec());
            let nonce = Nonce::assume_unique_for_key(nonce);
            if let Ok(plaintext) = key.open_in_place(nonce, Aad::from(associated_data), &mut buffer) {
                return Ok(Some(DecryptedData { plaintext: plaintext.to_vec(), used_previous_secret: index > 0 }));
            }
        }
        Ok(None)
    }
}
