//! Persists the posted configurations. Their namespace is not guarded by a lease, so any agent can write to it.
//!
//! | Key | Value |
//! |---|---|
//! | `configuration/KIND/ID` | A `Configuration`, with its passwords encrypted. |
//! | `uploaded/ID` | Empty. Marks an import that has received an upload, and so needs an upload listener. |
//! | `downloads/ID` | The history of an export's `oneshot` calls. |
//! | `revision` | Changes with every write to the first two prefixes, so that other agents poll only this key. |

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::configuration::{Configuration, ConfigurationKind};
use super::encryption::Keyring;
use super::history::{self, Execution};
use crate::diagnostics::Result;
use crate::state::{
    KeyRange, ListenerState, ROUTER_NAMESPACE, Replacement, StateStore, Store, WriteBatch, decode_json,
};

const CONFIGURATION_PREFIX: &str = "configuration/";
const UPLOAD_PREFIX: &str = "uploaded/";
const REVISION_KEY: &str = "revision";

/// An in-memory snapshot of the stored configurations at `revision`.
#[derive(Default)]
pub struct Catalog {
    pub(super) revision: Option<Vec<u8>>,
    pub(super) configurations: BTreeMap<(ConfigurationKind, String), Arc<Configuration>>,
    pub(super) uploaded_ids: BTreeSet<String>,
}

impl Catalog {
    /// Does not decrypt the passwords.
    pub async fn load_from_store(store: &Store) -> Result<Self> {
        let state = store.get_listener_state(ROUTER_NAMESPACE);
        // The revision is read first, so that the next poll detects a concurrent write.
        let mut catalog = Self { revision: load_revision(store).await?, ..Self::default() };
        let add_entry = |key: &[u8], value: &[u8]| {
            let configuration: Configuration = decode_json(key, value)?;
            catalog.configurations.insert((configuration.kind, configuration.id.clone()), Arc::new(configuration));
            Ok(())
        };
        state.visit_entries(KeyRange::from_prefix(CONFIGURATION_PREFIX), add_entry).await?;
        let add_entry = |key: &[u8], _: &[u8]| {
            catalog.uploaded_ids.insert(String::from_utf8_lossy(&key[UPLOAD_PREFIX.len()..]).into_owned());
            Ok(())
        };
        state.visit_entries(KeyRange::from_prefix(UPLOAD_PREFIX), add_entry).await?;
        Ok(catalog)
    }

    /// A configuration that `keyring` cannot decrypt remains encrypted. Returns true if a stored password requires
    /// `encrypt_passwords`.
    pub async fn decrypt_passwords(&mut self, keyring: &mut Keyring) -> Result<bool> {
        let mut needs_encryption = false;
        for configuration in self.configurations.values_mut() {
            needs_encryption |= Arc::make_mut(configuration).decrypt_passwords(keyring).await?;
        }
        Ok(needs_encryption)
    }

    /// Imports and exports have separate id spaces.
    pub(super) fn get(&self, kind: ConfigurationKind, id: &str) -> Option<&Arc<Configuration>> {
        self.configurations.get(&(kind, id.to_owned()))
    }
}

fn get_configuration_key(kind: ConfigurationKind, id: &str) -> String {
    format!("{CONFIGURATION_PREFIX}{}/{id}", kind.as_str())
}

fn get_downloads_key(id: &str) -> String {
    format!("downloads/{id}")
}

/// Returns `None` if no configuration has ever been saved.
pub async fn load_revision(store: &Store) -> Result<Option<Vec<u8>>> {
    store.get_listener_state(ROUTER_NAMESPACE).get(REVISION_KEY).await
}

/// Encrypts, in one commit, the passwords that are stored as plaintext or under a previous secret.
pub async fn encrypt_passwords(backend: &dyn StateStore, keyring: &mut Keyring) -> Result<()> {
    let mut replacements = Vec::new();
    for (key, old_value) in
        backend.scan_range(ROUTER_NAMESPACE, KeyRange::from_prefix(CONFIGURATION_PREFIX), usize::MAX).await?
    {
        let mut configuration: Configuration = decode_json(&key, &old_value)?;
        if configuration.decrypt_passwords(keyring).await? {
            let encrypted_configuration = configuration.encrypt_passwords(keyring).await?;
            let new_value = serde_json::to_vec(&encrypted_configuration).expect("a configuration always serializes");
            replacements.push(Replacement { key, old_value, new_value });
        }
    }
    if replacements.is_empty() { Ok(()) } else { backend.replace_values(ROUTER_NAMESPACE, replacements).await }
}

/// Reads one configuration without decrypting its passwords. `state` can be any namespace of the store.
pub async fn find_configuration(
    state: &ListenerState,
    kind: ConfigurationKind,
    id: &str,
) -> Result<Option<Configuration>> {
    state.with_listener(ROUTER_NAMESPACE).get_json(get_configuration_key(kind, id)).await
}

async fn commit_with_new_revision(store: &Store, add_writes: impl FnOnce(&mut WriteBatch)) -> Result<()> {
    let mut writes = WriteBatch::default();
    add_writes(&mut writes);
    writes.put_value(REVISION_KEY, format!("{:x}-{:x}", chrono::Utc::now().timestamp_micros(), fastrand::u64(..)));
    store.get_listener_state(ROUTER_NAMESPACE).commit_writes(writes).await
}

/// Stores `configuration` with encrypted passwords, and updates the revision.
pub async fn save_configuration(store: &Store, configuration: &Configuration, keyring: &mut Keyring) -> Result<()> {
    let encrypted_configuration = configuration.encrypt_passwords(keyring).await?;
    commit_with_new_revision(store, |writes| {
        writes.put_json(
            get_configuration_key(encrypted_configuration.kind, &encrypted_configuration.id),
            &encrypted_configuration,
        )
    })
    .await
}

/// Marks the import `id` as requiring an upload listener, and updates the revision.
pub async fn record_upload(store: &Store, id: &str) -> Result<()> {
    commit_with_new_revision(store, |writes| writes.put_value(format!("{UPLOAD_PREFIX}{id}"), "")).await
}

/// Also deletes the upload marker or the download history, and updates the revision.
pub async fn delete_configuration(store: &Store, kind: ConfigurationKind, id: &str) -> Result<()> {
    let related_key =
        if kind == ConfigurationKind::Import { format!("{UPLOAD_PREFIX}{id}") } else { get_downloads_key(id) };
    commit_with_new_revision(store, |writes| {
        [get_configuration_key(kind, id), related_key].into_iter().for_each(|key| writes.delete_key(key))
    })
    .await
}

/// Returns the most recent `oneshot` executions of the export `id`, oldest first.
pub async fn load_downloads(store: &Store, id: &str) -> Result<Vec<Execution>> {
    Ok(store.get_listener_state(ROUTER_NAMESPACE).get_json(get_downloads_key(id)).await?.unwrap_or_default())
}

/// Appends `execution` to the download history, and discards the entries beyond the history limit.
pub async fn record_download(store: &Store, id: &str, execution: Execution) -> Result<()> {
    let mut writes = WriteBatch::default();
    writes.put_json(
        get_downloads_key(id),
        &history::retain_newest(load_downloads(store, id).await?.into_iter().chain([execution])),
    );
    store.get_listener_state(ROUTER_NAMESPACE).commit_writes(writes).await
}
