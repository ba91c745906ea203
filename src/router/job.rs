//! Converts a posted configuration to a `ListenerConfig`.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value as Json, json};

use super::allowlist::{encode_path, prepend_option};
use super::catalog::Catalog;
use super::configuration::{Configuration, ConfigurationKind};
use super::execution_recorder::ExecutionRecorder;
use super::job_kind::JobKind;
use super::settings::RouterSettings;
use super::upload;
use crate::agent;
use crate::clients::directory::{Uri, camel};
use crate::config::{Location, Node, ParseContext, Value};
use crate::diagnostics::{Error, Result};
use crate::pipeline::ListenerConfig;

/// Each export reads a whole segment, so consecutive exports need a minimum interval.
const MIN_EXPORT_PERIOD: Duration = Duration::from_secs(1);

/// The definition of one posted listener. Equal jobs build equal listeners for the same settings.
#[derive(Clone, PartialEq)]
pub struct Job {
    pub(super) kind: JobKind,
    pub(super) configuration: Arc<Configuration>,
}

impl Job {
    /// Returns a name such as `import:ID`, which is also the listener's store namespace.
    pub fn get_listener_name(&self) -> String {
        self.kind.get_listener_name(&self.configuration.id)
    }

    /// Like `build_listener`, but attaches an `ExecutionRecorder` and prefixes errors with the listener name.
    pub fn build_recorded_listener(&self, settings: &RouterSettings) -> Result<Arc<ListenerConfig>> {
        let mut listener =
            self.build_listener(settings).map_err(|error| error.with_location(self.get_listener_name()))?;
        listener.run_observer = Some(ExecutionRecorder::new(self.configuration.clone()));
        // A recorder is bound to one version of its configuration, so every save must restart the listener.
        let serialized_configuration =
            serde_json::to_vec(&self.configuration).expect("a configuration always serializes");
        listener.fingerprint ^=
            xxhash_rust::xxh3::xxh3_64_with_seed(&serialized_configuration, settings.secret_files_fingerprint);
        Ok(Arc::new(listener))
    }

    /// Fails if a URI is not allowed or not decrypted, or if a setting is invalid.
    pub(super) fn build_listener(&self, settings: &RouterSettings) -> Result<ListenerConfig> {
        let configuration = &*self.configuration;
        let get_authorized_uri = |key| {
            configuration.ensure_decrypted()?;
            let build_missing_error =
                || Error::new(format!("properties.{key} is missing"), "give a URI such as \"file:///srv/in\"");
            settings
                .allowlist
                .authorize_uri(configuration.get_uri(key).ok_or_else(build_missing_error)?, &settings.base_directory)
                .map_err(|error| error.with_location(key))
        };
        let listener_json = match self.kind {
            JobKind::Import => {
                build_import_settings(configuration, &add_default_error_directory(get_authorized_uri("source")?)?)
            }
            JobKind::Upload => {
                let directory = encode_path(&upload::get_upload_directory(settings, &configuration.id));
                let mut listener_json = build_import_settings(
                    configuration,
                    &format!("file:{directory}?delete=true&moveFailed={}", upload::ERROR_DIRECTORY),
                );
                // An upload is renamed into the directory only when it is complete.
                listener_json["settle"] = 0.into();
                listener_json
            }
            JobKind::Export => {
                let mut listener_json = build_export_settings(configuration, &get_authorized_uri("destination")?);
                let build_missing_error = || Error::new("properties.period is missing", "give a time such as \"1h\"");
                listener_json["period"] = format_milliseconds(
                    parse_duration_property(configuration, "period")?
                        .ok_or_else(build_missing_error)?
                        .max(MIN_EXPORT_PERIOD),
                );
                listener_json["delay"] =
                    parse_duration_property(configuration, "delay")?.map_or(Json::Null, format_milliseconds);
                listener_json
            }
        };
        parse_listener(&self.get_listener_name(), listener_json, settings)
    }
}

/// Builds the listener of a `oneshot` export, which writes to `file_name` in `directory`.
pub fn build_download_listener(
    configuration: &Configuration,
    settings: &RouterSettings,
    directory: &Path,
    file_name: &str,
) -> Result<ListenerConfig> {
    let destination = format!("file:{}?fileName={file_name}", encode_path(directory));
    parse_listener(
        &JobKind::Export.get_listener_name(&configuration.id),
        build_export_settings(configuration, &destination),
        settings,
    )
}

/// Rejects a configuration that cannot run. An inactive configuration may be incomplete, but its URIs must still be
/// valid, since a password can be located and masked only in a valid URI.
pub fn validate_configuration(posted_configuration: &Arc<Configuration>, settings: &RouterSettings) -> Result<()> {
    for (key, uri) in posted_configuration.iter_uris() {
        let (kind, job_kind, mapping) = match key {
            "source" => (ConfigurationKind::Import, JobKind::Import, json!({ "id": 0 })),
            _ => (ConfigurationKind::Export, JobKind::Export, json!({ "0": "id" })),
        };
        let mut minimal_document =
            json!({ "properties": { key: uri, "mapping": mapping, "segment": "any", "period": "1h" } });
        if kind == ConfigurationKind::Import {
            minimal_document["mergingProperty"] = "id".into();
        }
        let configuration = Arc::new(Configuration::parse(kind, minimal_document.to_string().as_bytes())?);
        Job { kind: job_kind, configuration }.build_listener(settings)?;
    }
    let build_job =
        |job_kind| Job { kind: job_kind, configuration: posted_configuration.clone() }.build_listener(settings);
    let build_result = match (posted_configuration.kind, posted_configuration.is_recurrent()) {
        _ if !posted_configuration.is_active() => return Ok(()),
        (ConfigurationKind::Import, true) => build_job(JobKind::Import),
        (ConfigurationKind::Import, false) => build_job(JobKind::Upload),
        (ConfigurationKind::Export, true) => build_job(JobKind::Export),
        (ConfigurationKind::Export, false) => {
            build_download_listener(posted_configuration, settings, &settings.base_directory, "export.csv")
        }
    };
    build_result.map(drop)
}

fn build_import_settings(configuration: &Configuration, source: &str) -> Json {
    // Unomi reads every file as CSV, regardless of its extension.
    let mut listener_json = json!({ "source": source, "format": "csv", "profile-mapper": { "mapping": configuration.get_property("mapping") } });
    copy_fields(configuration, &["hasHeader", "columnSeparator", "lineSeparator"], &mut listener_json);
    let fields = [
        "mergingProperty",
        "overwriteExistingProfiles",
        "propertiesToOverwrite",
        "multiValueSeparator",
        "multiValueDelimiter",
        "hasDeleteColumn",
    ];
    copy_fields(configuration, &fields, &mut listener_json["profile-mapper"]);
    listener_json
}

fn build_export_settings(configuration: &Configuration, destination: &str) -> Json {
    let mut listener_json = json!({
        "segment": configuration.get_property("segment"), "mapping": configuration.get_property("mapping"),
        "target": { "type": "file", "format": "csv", "destination": destination, "hasHeader": false },
    });
    copy_fields(configuration, &["multiValueSeparator", "multiValueDelimiter"], &mut listener_json);
    copy_fields(configuration, &["columnSeparator", "lineSeparator"], &mut listener_json["target"]);
    listener_json
}

fn copy_fields(configuration: &Configuration, fields: &[&str], listener_json: &mut Json) {
    fields.iter().for_each(|name| listener_json[name] = configuration.get_field(name).clone());
}

/// Adds `moveFailed=.error`, Unomi's directory for unreadable files, unless `uri` sets `moveFailed`.
fn add_default_error_directory(uri: String) -> Result<String> {
    let has_error_directory = Uri::parse(&uri, Path::new("/"))?.take_option("moveFailed").is_some();
    Ok(if has_error_directory { uri } else { prepend_option(&uri, "moveFailed=.error") })
}

fn parse_duration_property(configuration: &Configuration, key: &str) -> Result<Option<Duration>> {
    let duration = match configuration.get_property(key) {
        Json::Null => return Ok(None),
        Json::String(text) => camel::parse_duration(text.trim()).filter(|_| !text.trim().is_empty()),
        value => camel::parse_duration(&value.to_string()),
    };
    let fix = "use milliseconds, or a time such as \"20s\" or \"2m30s\"";
    duration.map(Some).ok_or_else(|| Error::new(format!("properties.{key} is not a time"), fix))
}

fn format_milliseconds(duration: Duration) -> Json {
    format!("{} ms", duration.as_millis()).into()
}

fn parse_listener(name: &str, mut listener_json: Json, settings: &RouterSettings) -> Result<ListenerConfig> {
    listener_json["name"] = name.into();
    let is_export = listener_json.get("target").is_some();
    let mut tree = convert_to_node(&listener_json, &settings.unomi.location);
    if let Value::Object(fields) = &mut tree.value
        && is_export
    {
        fields.push(("unomi".to_owned(), settings.unomi.clone()));
    }
    let context = ParseContext::new(settings.base_directory.clone());
    let listener =
        agent::parse_listener(&context.get_root_section(&tree), &Some((settings.target.clone(), &settings.unomi)));
    match (listener, context.into_errors().into_iter().next()) {
        (Some(listener), None) => Ok(listener),
        (_, config_error) => {
            let (message, fix) =
                config_error.map(|config_error| (config_error.message, config_error.fix)).unwrap_or_default();
            // Removes the block prefixes, which do not exist in the posted document.
            Err(Error::new(message.trim_start_matches("profile-mapper.").trim_start_matches("target."), fix))
        }
    }
}

fn convert_to_node(json: &Json, location: &Location) -> Node {
    let value = match json {
        Json::Null => Value::Null,
        Json::Bool(flag) => Value::Boolean(*flag),
        Json::Number(number) => Value::Number(number.to_string()),
        Json::String(text) => Value::Text(text.clone()),
        Json::Array(items) => Value::List(items.iter().map(|item| convert_to_node(item, location)).collect()),
        Json::Object(fields) => Value::Object(
            fields.iter().map(|(key, field_value)| (key.clone(), convert_to_node(field_value, location))).collect(),
        ),
    };
    Node { value, location: location.clone() }
}

/// Returns the jobs that should run. As in Unomi, an upload is imported regardless of `active` and `configType`.
pub fn list_jobs(catalog: &Catalog) -> impl Iterator<Item = Job> {
    catalog.configurations.values().flat_map(|configuration| {
        let should_run = |job_kind: &JobKind| match job_kind {
            JobKind::Upload => catalog.uploaded_ids.contains(&configuration.id),
            JobKind::Import | JobKind::Export => configuration.is_active() && configuration.is_recurrent(),
        };
        JobKind::list_for_configuration(configuration.kind)
            .iter()
            .copied()
            .filter(should_run)
            .map(|job_kind| Job { kind: job_kind, configuration: configuration.clone() })
    })
}
