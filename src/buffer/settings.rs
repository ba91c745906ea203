//! Parses the `buffer` block.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[cfg(feature = "kafka")]
use super::kafka::create_broker;
use super::stream::{Broker, BufferSettings, LISTENER_PLACEHOLDER, Role, is_topic_char};
use crate::config::{Section, Setting, units};
use crate::runtime::lock_mutex;

const SESSION_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_MAX_MESSAGE_BYTES: u64 = 1_000_000;

#[cfg(feature = "kafka")]
const KAFKA: Option<&dyn Broker> = Some(&super::kafka::Kafka);
#[cfg(not(feature = "kafka"))]
const KAFKA: Option<&dyn Broker> = None;

/// Properties that delivery, ordering and graceful rebalances depend on, or that the block's own keys set.
const RESERVED_PROPERTIES: [&str; 22] = [
    "acks",
    "auto.offset.reset",
    "bootstrap.servers",
    "delivery.report.only.error",
    "delivery.timeout.ms",
    "enable.auto.commit",
    "enable.gapless.guarantee",
    "enable.idempotence",
    "enable.partition.eof",
    "group.id",
    "group.instance.id",
    "group.protocol",
    "max.poll.interval.ms",
    "message.max.bytes",
    "message.timeout.ms",
    "metadata.broker.list",
    "partition.assignment.strategy",
    "partitioner",
    "request.required.acks",
    "session.timeout.ms",
    "statistics.interval.ms",
    "transactional.id",
];

/// The value of a `buffer` setting.
#[derive(Clone)]
pub enum BufferMode {
    Off,
    /// Like `Off`, even if the previous buffer still contains rows.
    Abandon,
    Kafka(Arc<BufferSettings>),
}

impl BufferMode {
    /// Returns `BufferMode::Off` if `buffer` is unset or invalid. Errors are reported on the setting.
    pub fn parse(buffer: &Setting) -> Self {
        let mode = match buffer.is_object() {
            true => BufferSettings::parse_block(buffer).inspect(register_settings).map(BufferMode::Kafka),
            false => buffer.parse_choice(&[("off", BufferMode::Off), ("abandon", BufferMode::Abandon)]),
        };
        mode.unwrap_or(BufferMode::Off)
    }
}

impl BufferSettings {
    /// Builds settings to inspect a topic that is no longer configured. Returns `None` in a build without Kafka.
    pub fn from_connection(brokers: String, properties: BTreeMap<String, String>) -> Option<Arc<Self>> {
        Some(Arc::new(Self {
            broker: KAFKA?,
            brokers,
            topic: String::new(),
            group: String::new(),
            role: Role::Send,
            session_timeout: SESSION_TIMEOUT,
            max_message_bytes: DEFAULT_MAX_MESSAGE_BYTES as usize,
            properties,
            fingerprint: 0,
        }))
    }

    fn parse_block(buffer: &Setting) -> Option<Arc<Self>> {
        let block = buffer.get_section();
        let kafka = block.get("kafka").require_value("kafka { brokers = \"k1:9092\" }").get_optional_section()?;
        let brokers =
            kafka.get("brokers").require_value("brokers = \"k1:9092\"").get_text_list().map(|list| list.join(","));
        if brokers.as_ref().is_some_and(|brokers| brokers.trim().is_empty()) {
            kafka.get("brokers").report_error("names no broker", "write `brokers = \"k1:9092\"`");
        }
        let topic = kafka.get("topic").parse("up to 140 letters, digits, dots, _ and -, and {listener}", |topic| {
            let is_valid =
                (1..=140).contains(&topic.len()) && topic.replace(LISTENER_PLACEHOLDER, "").chars().all(is_topic_char);
            is_valid.then(|| topic.to_owned())
        });
        let group = kafka.get("groupId").parse("a name", |group| (!group.is_empty()).then(|| group.to_owned()));
        let role = kafka.get("role").parse_choice(&[("both", Role::Both), ("read", Role::Read), ("send", Role::Send)]);
        let session_timeout = kafka.get("sessionTimeout").parse("a time from 2 seconds to 5 minutes", |text| {
            units::parse_duration(text).filter(|duration| (2..=300).contains(&duration.as_secs()))
        });
        let max_message_bytes = kafka.get("maxMessageSize").parse("a size from 10 KB to 100 MB", |text| {
            units::parse_byte_size(text).filter(|size| (10_000..=100_000_000).contains(size))
        });
        let mut properties = parse_security_properties(&kafka);
        read_properties("", &kafka.get("properties"), &mut properties);
        let mut fingerprint = DefaultHasher::new();
        (buffer.get_node(), &properties).hash(&mut fingerprint);
        // librdkafka reads certificates and keys once for each client, so a reload must restart it.
        for (_, path) in properties.iter().filter(|(name, _)| name.starts_with("ssl.") && name.ends_with(".location")) {
            std::fs::read(path).ok().hash(&mut fingerprint);
        }
        Some(Arc::new(Self {
            broker: create_broker(&kafka, &properties)?,
            brokers: brokers?,
            topic: topic.unwrap_or_else(|| "rowcast".into()),
            group: group.unwrap_or_else(|| "rowcast".into()),
            role: role.unwrap_or(Role::Both),
            session_timeout: session_timeout.unwrap_or(SESSION_TIMEOUT),
            max_message_bytes: max_message_bytes.unwrap_or(DEFAULT_MAX_MESSAGE_BYTES) as usize,
            properties,
            fingerprint: fingerprint.finish(),
        }))
    }
}

#[cfg(not(feature = "kafka"))]
fn create_broker(kafka: &Section, _: &BTreeMap<String, String>) -> Option<&'static dyn Broker> {
    kafka.report_error(
        "this rowcast was built without Kafka",
        "install a release package, or build with `cargo build --release --features kafka`",
    );
    None
}

/// With `sasl`, TLS is enabled unless `tls = false` is set, so that the password is encrypted.
fn parse_security_properties(kafka: &Section) -> BTreeMap<String, String> {
    let mut properties = BTreeMap::new();
    let mut set_property =
        |name: &str, value: Option<String>| properties.extend(value.map(|value| (name.to_owned(), value)));
    let get_secret = |setting: Setting| setting.read_secret().map(|secret| secret.expose_secret().to_owned());
    let (tls, sasl) = (kafka.get("tls"), kafka.get("sasl").get_optional_section());
    if let Some(sasl) = &sasl {
        let mechanisms = ["SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN"].map(|name| (name, name));
        set_property(
            "sasl.mechanism",
            Some(sasl.get("mechanism").parse_choice(&mechanisms).unwrap_or(mechanisms[0].0).into()),
        );
        set_property("sasl.username", sasl.get("user").require_value("user = rowcast").get_text());
        set_property("sasl.password", get_secret(sasl.get("password").require_value("password = ${KAFKA_PASSWORD}")));
    }
    let is_tls_enabled = tls.is_object() || tls.parse_boolean().unwrap_or(sasl.is_some());
    if tls.is_object() {
        let tls = tls.get_section();
        for (key, name) in
            [("caFile", "ssl.ca.location"), ("certFile", "ssl.certificate.location"), ("keyFile", "ssl.key.location")]
        {
            set_property(name, tls.get(key).parse_path().map(|path| path.display().to_string()));
        }
        set_property("ssl.key.password", get_secret(tls.get("keyPassword")));
    }
    let protocol =
        format!("{}{}", if sasl.is_some() { "sasl_" } else { "" }, if is_tls_enabled { "ssl" } else { "plaintext" });
    set_property("security.protocol", Some(protocol));
    properties
}

/// Flattens `block` recursively, because HOCON parses an unquoted `a.b = 1` as nested objects.
fn read_properties(prefix: &str, block: &Setting, properties: &mut BTreeMap<String, String>) {
    for (key, setting) in block.get_entries().unwrap_or_default() {
        let name = format!("{prefix}{key}");
        if setting.is_object() {
            read_properties(&format!("{name}."), &setting, properties);
        } else if RESERVED_PROPERTIES.contains(&name.trim_start_matches("topic.")) {
            setting.report_error(
                "is reserved by rowcast",
                "remove it; see the keys of `kafka` in docs/reference/kafka-buffer.md",
            );
        } else if ["password", "secret", "key.pem"].iter().any(|keyword| name.contains(keyword)) {
            properties.extend(setting.read_secret().map(|secret| (name, secret.expose_secret().to_owned())));
        } else {
            properties.extend(setting.get_text().map(|value| (name, value)));
        }
    }
}

/// The latest settings that this process has loaded for each broker list, including the credentials.
pub static SETTINGS_BY_BROKERS: Mutex<BTreeMap<String, Arc<BufferSettings>>> = Mutex::new(BTreeMap::new());

/// Retains `settings`, so that the backlog can be checked after a reload removes the buffer.
fn register_settings(settings: &Arc<BufferSettings>) {
    lock_mutex(&SETTINGS_BY_BROKERS).insert(settings.brokers.clone(), settings.clone());
}
