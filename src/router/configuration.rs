//! The router's JSON document, with Unomi's field names and the defaults in Unomi's code. Part of the stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::encryption::{Ciphertext, Keyring};
use super::passwords;
use crate::diagnostics::{Error, Result, text};
use crate::state::{decode_json, get_reader_name};

/// Allows for the prefix in a listener name, and for percent-encoding in a directory name.
const MAX_ID_BYTES: usize = 80;
const MAX_CONFIGURATION_BYTES: usize = 64 << 10;
/// The properties whose value is a URI.
const URI_PROPERTIES: [&str; 2] = ["source", "destination"];
/// The fields that a server adds to responses. They are ignored in requests, since clients post them back.
const READ_ONLY_FIELDS: [&str; 12] = [
    "itemType",
    "version",
    "status",
    "executions",
    "systemMetadata",
    "tenantId",
    "createdBy",
    "creationDate",
    "lastModifiedBy",
    "lastModificationDate",
    "sourceInstanceId",
    "lastSyncDate",
];

/// Selects the endpoint: `importConfiguration` or `exportConfiguration`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ConfigurationKind {
    Import,
    Export,
}

impl ConfigurationKind {
    /// Returns the name used in URL paths and store keys.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Import => "import",
            Self::Export => "export",
        }
    }

    /// Returns each field with its default value, which also determines its type. `null` denotes a string field.
    fn get_default_fields(self) -> Map<String, Value> {
        let common_fields = json!({
            "itemId": null, "scope": null, "name": null, "description": null, "configType": null, "properties": {},
            "columnSeparator": ",", "lineSeparator": "\n", "multiValueSeparator": ";", "multiValueDelimiter": "",
            "active": false,
        });
        let import_fields = json!({
            "mergingProperty": null, "overwriteExistingProfiles": false, "propertiesToOverwrite": [],
            "hasHeader": false, "hasDeleteColumn": false,
        });
        let parts = [Some(common_fields), (self == Self::Import).then_some(import_fields)].into_iter().flatten();
        parts.filter_map(|part| part.as_object().cloned()).flatten().collect()
    }
}

/// One import or export configuration. Its structure is validated, but it may not be runnable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Configuration {
    pub kind: ConfigurationKind,
    pub id: String,
    /// The number of times that the configuration has been saved.
    pub version: u64,
    /// All fields of `kind`. While `encrypted_uris` is set, the passwords are masked.
    fields: Map<String, Value>,
    /// An encrypted JSON object of the URIs that contain a password. State format 1 stores them in `fields`.
    #[serde(default, rename = "encryptedUris", skip_serializing_if = "Option::is_none")]
    encrypted_uris: Option<Ciphertext>,
}

impl Configuration {
    /// Validates the structure of `body`, and generates an id if `itemId` is absent.
    pub fn parse(kind: ConfigurationKind, body: &[u8]) -> Result<Self> {
        // serde's message is not used, since it can quote the input, including a password.
        let posted_fields: BTreeMap<String, &RawValue> = serde_json::from_slice(body).map_err(|error| {
            let message = format!("the body is not a JSON object (line {}, column {})", error.line(), error.column());
            Error::new(message, "send one object, without comments or trailing commas")
        })?;
        let iter_writable_fields =
            || posted_fields.iter().filter(|(name, _)| !READ_ONLY_FIELDS.contains(&name.as_str()));
        if iter_writable_fields().map(|(_, value)| value.get().len()).sum::<usize>() > MAX_CONFIGURATION_BYTES {
            return Err(Error::new(
                format!("the configuration is larger than {} KiB", MAX_CONFIGURATION_BYTES >> 10),
                "shorten it",
            ));
        }
        let mut fields = kind.get_default_fields();
        for (name, value) in iter_writable_fields() {
            let Some(field) = fields.get_mut(name) else { return Err(build_unknown_field_error(name, &fields)) };
            let value = serde_json::from_str(value.get()).map_err(|_| "valid JSON within the depth limit");
            *field = value
                .and_then(|value| coerce_value(field, value))
                .map_err(|kind| Error::new(format!("{name} is not {kind}"), "correct it"))?;
        }
        let id = fields["itemId"].as_str().map_or_else(generate_id, str::to_owned);
        let is_valid_id = id == id.trim() && !id.contains(char::is_control) && id != "oneshot";
        if get_reader_name(&id).is_some() {
            return Err(Error::new("the itemId cannot be used: it has the form of a Kafka sender name", "omit the @"));
        }
        if id.is_empty() || id.len() > MAX_ID_BYTES || !is_valid_id {
            let fix = format!("omit it to generate one, or use up to {MAX_ID_BYTES} bytes of printable text");
            return Err(Error::new("the itemId cannot be used", fix));
        }
        fields["itemId"] = id.as_str().into();
        let configuration = Self { kind, id, version: 0, fields, encrypted_uris: None };
        configuration.validate_config_type().map(|()| configuration)
    }

    fn validate_config_type(&self) -> Result<()> {
        if let Some(key) =
            URI_PROPERTIES.iter().find(|key| !matches!(self.get_property(key), Value::Null | Value::String(_)))
        {
            return Err(Error::new(format!("properties.{key} is not text"), "give a URI such as \"file:///srv/in\""));
        }
        match self.get_field("configType").as_str() {
            Some("recurrent" | "oneshot") => Ok(()),
            None if !self.is_active() || self.iter_uris().next().is_none() => Ok(()),
            _ => Err(Error::new("the configType is not valid", "use \"recurrent\" or \"oneshot\"")),
        }
    }

    /// Returns `null` if there is no top-level field `name`.
    pub fn get_field(&self, name: &str) -> &Value {
        self.fields.get(name).unwrap_or(&Value::Null)
    }

    /// Returns `properties[name]`, or `null` if it is absent.
    pub fn get_property(&self, name: &str) -> &Value {
        &self.get_field("properties")[name]
    }

    /// Whether the `active` field is true. Uploads are imported regardless.
    pub fn is_active(&self) -> bool {
        self.get_field("active") == true
    }

    /// Whether `configType` is `recurrent`, as opposed to `oneshot` or unset.
    pub fn is_recurrent(&self) -> bool {
        self.get_field("configType") == "recurrent"
    }

    /// Returns `None` if the property `key` is absent or blank.
    pub fn get_uri(&self, key: &str) -> Option<&str> {
        self.get_property(key).as_str().filter(|uri| !uri.trim().is_empty())
    }

    /// Yields the property name and the value of each URI that is set.
    pub fn iter_uris(&self) -> impl Iterator<Item = (&'static str, &str)> {
        URI_PROPERTIES.into_iter().filter_map(|key| Some((key, self.get_uri(key)?)))
    }

    /// Replaces each password mask with the matching password from `previous_uris`. Fails if there is none.
    pub fn restore_passwords(&mut self, previous_uris: &[&str]) -> Result<()> {
        for key in URI_PROPERTIES {
            let Some(uri) = self.get_uri(key) else { continue };
            let restored_uri =
                passwords::restore_secrets(uri, previous_uris).map_err(|error| error.with_location(key))?;
            self.fields["properties"][key] = restored_uri.into();
        }
        Ok(())
    }

    /// Returns a copy for storage, in which the URIs with passwords are masked in `fields` and encrypted.
    pub async fn encrypt_passwords(&self, keyring: &mut Keyring) -> Result<Self> {
        let uris: BTreeMap<&str, &str> =
            self.iter_uris().filter(|(_, uri)| passwords::mask_secrets(uri) != *uri).collect();
        let mut encrypted_configuration = self.clone();
        if !uris.is_empty() {
            let plaintext = serde_json::to_vec(&uris).expect("a map of strings always serializes");
            encrypted_configuration.encrypted_uris =
                Some(keyring.encrypt_bytes(plaintext, &self.get_associated_data()).await?);
            uris.iter().for_each(|(key, uri)| {
                encrypted_configuration.fields["properties"][key] = passwords::mask_secrets(uri).into()
            });
        }
        Ok(encrypted_configuration)
    }

    /// Changes nothing if no secret in `keyring` decrypts the URIs. Returns true if the stored form must be encrypted
    /// again, because it contains plaintext or was encrypted with a previous secret.
    pub async fn decrypt_passwords(&mut self, keyring: &mut Keyring) -> Result<bool> {
        let Some(ciphertext) = &self.encrypted_uris else {
            return Ok(self.iter_uris().any(|(_, uri)| passwords::mask_secrets(uri) != uri));
        };
        let Some(decryption) = keyring.decrypt_bytes(ciphertext, &self.get_associated_data()).await? else {
            return Ok(false);
        };
        for (key, uri) in decode_json::<Map<String, Value>>(self.id.as_bytes(), &decryption.plaintext)? {
            self.fields["properties"][key] = uri;
        }
        self.encrypted_uris = None;
        Ok(decryption.used_previous_secret)
    }

    /// Binds a ciphertext to its configuration.
    fn get_associated_data(&self) -> String {
        format!("{}/{}", self.kind.as_str(), self.id)
    }

    /// Fails if the URIs still contain masks instead of their passwords.
    pub fn ensure_decrypted(&self) -> Result<()> {
        if self.encrypted_uris.is_none() {
            return Ok(());
        }
        Err(Error::new(
            "the stored password cannot be decrypted: it was encrypted with another `router.encryptionKey`, whose \
             default is `router.password`",
            "set `router.previousEncryptionKey` to the earlier value and reload, or save the configuration again with \
             its password; nothing is lost",
        ))
    }

    /// Returns the API representation, with masked passwords.
    pub fn to_json(&self) -> Value {
        let mut document = Value::Object(self.fields.clone());
        self.iter_uris().for_each(|(key, uri)| document["properties"][key] = passwords::mask_secrets(uri).into());
        document["itemType"] = format!("{}Config", self.kind.as_str()).into();
        document["version"] = self.version.into();
        document
    }
}

/// Returns `value` if it has the type of `default`, and otherwise the name of that type as the error. Like Unomi,
/// accepts a boolean as a string.
fn coerce_value(default: &Value, value: Value) -> Result<Value, &'static str> {
    match (default, value) {
        (_, Value::Null) => Ok(default.clone()),
        (Value::Bool(_), Value::String(text)) => text.parse().map(Value::Bool).map_err(|_| "true or false"),
        (Value::Bool(_), value) => value.is_boolean().then_some(value).ok_or("true or false"),
        (Value::Array(_), value) => value.is_array().then_some(value).ok_or("a list"),
        (Value::Object(_), value) => value.is_object().then_some(value).ok_or("an object"),
        (_, value) => value.is_string().then_some(value).ok_or("text"),
    }
}

fn build_unknown_field_error(name: &str, fields: &Map<String, Value>) -> Error {
    let iter_field_names = || fields.keys().map(String::as_str);
    let fix = match text::find_closest_match(&text::truncate_text(name, 80), iter_field_names()) {
        Some(suggestion) => format!("did you mean `{suggestion}`?"),
        None => format!("remove it; the fields are {}", iter_field_names().collect::<Vec<_>>().join(", ")),
    };
    Error::new(format!("the field \"{}\" is unknown", text::truncate_text(name, 80)), fix)
}

/// Returns a random UUID.
fn generate_id() -> String {
    let random_bits = fastrand::u128(..) ^ chrono::Utc::now().timestamp_micros() as u128;
    uuid::Builder::from_random_bytes(random_bits.to_be_bytes()).into_uuid().to_string()
}
