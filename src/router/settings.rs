//! Parses the `router` block of the configuration file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::allowlist::Allowlist;
use super::job_kind::JobKind;
use crate::agent::AgentConfig;
use crate::config::{Node, Section, Setting};
use crate::contracts::TargetConfig;
use crate::diagnostics::{Report, Result, Secret};
use crate::targets::unomi;

/// Failed logins are not rate-limited, so the password must be long enough to resist brute force.
const MIN_SECRET_LENGTH: usize = 12;

/// The validated `router` block. Its presence enables the router API.
pub struct RouterSettings {
    pub(super) user: String,
    pub(super) password: Secret,
    /// The first secret encrypts the passwords in stored configurations. All are tried for decryption.
    pub encryption_secrets: Vec<Secret>,
    /// The unparsed `unomi` block, which is copied into each export's settings.
    pub(super) unomi: Node,
    /// The `unomi` block as a target. All imports share its connections and its rate limit.
    pub(super) target: Arc<dyn TargetConfig>,
    /// A hash of the secret files that the `unomi` block references.
    pub(super) secret_files_fingerprint: u64,
    pub(super) allowlist: Allowlist,
    /// The directory against which relative paths are resolved.
    pub(super) base_directory: PathBuf,
    pub(super) upload_path: PathBuf,
    pub(super) max_upload_bytes: u64,
}

impl RouterSettings {
    /// Returns `None` if the block is absent, which disables the API. `config` contains the other settings of the file.
    pub fn parse(root: &Section, config: &AgentConfig, log_file: &Path) -> Option<Self> {
        let section = root.get("router").get_optional_section()?;
        if !root.has_key("admin") {
            section.report_error(
                "is served by the admin server, which is off",
                "add `admin { listen = \"127.0.0.1:8686\" }`",
            );
        }
        for name in config
            .listeners
            .iter()
            .map(|listener| listener.get_name())
            .filter(|name| JobKind::ALL.iter().any(|job_kind| name.starts_with(job_kind.get_prefix())))
        {
            section.report_error(
                format!("the listener \"{name}\" has a prefix reserved for the router"),
                "omit the colon",
            );
        }
        let user = section.get("user").require_value("user = importer");
        let user = user.parse("a name without a colon", |user| (!user.contains(':')).then(|| user.to_owned()));
        let password = parse_secret(&section.get("password").require_value("password = ${ROUTER_PASSWORD}"));
        let encryption_key = parse_secret(&section.get("encryptionKey"));
        let previous_key = parse_secret(&section.get("previousEncryptionKey"));
        let upload_path = section.get("uploadPath");
        if config.store.shared_store.is_some() && !upload_path.is_set() {
            let message = "must be set when the state is shared, since any agent may read an upload";
            upload_path.report_error(
                message,
                "use a directory shared by all agents, as in `uploadPath = /mnt/shared/uploads`",
            );
        }
        let upload_path = upload_path.parse_path().unwrap_or_else(|| config.store.directory.join("uploads"));
        let protected_paths = [&*config.file, &config.store.directory, log_file, &upload_path];
        let allowlist = Allowlist::parse(&section, &protected_paths);
        let max_upload_bytes = section.get("maxUpload").parse_byte_size().unwrap_or(256_000_000);

        root.take_files_fingerprint();
        let unomi =
            section.get("unomi").require_value("unomi { url = \"http://unomi:8181\", user = karaf, password = ... }");
        Some(Self {
            target: unomi::parse(&unomi.get_optional_section()?),
            unomi: unomi.get_node()?.clone(),
            secret_files_fingerprint: root.take_files_fingerprint(),
            user: user?,
            encryption_secrets: [encryption_key, password.clone(), previous_key].into_iter().flatten().collect(),
            password: password?,
            allowlist,
            base_directory: root.get_base_directory().to_owned(),
            upload_path,
            max_upload_bytes,
        })
    }

    /// Verifies the credentials with a read-only request to Unomi. Returns a message for the `check` report.
    pub async fn check_connection(&self) -> Result<String> {
        self.target.check_target(&mut Report::default()).await?;
        Ok(format!("{} accepts the credentials", self.target.get_description()))
    }
}

fn parse_secret(setting: &Setting) -> Option<Secret> {
    let secret = setting.read_secret()?;
    if secret.expose_secret().len() < MIN_SECRET_LENGTH {
        let message = format!("needs at least {MIN_SECRET_LENGTH} characters");
        setting.report_error(message, "use the output of `openssl rand -hex 12`");
    }
    Some(secret)
}
