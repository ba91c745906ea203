//! Parses listener settings, from the `listeners` list or, as in a Herogi file, from the top level.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use crate::buffer::{BufferMode, ListenerBufferConfig, PipelineRole};
use crate::config::{Node, Section, Value};
use crate::contracts::{TargetConfig, TransformChain};
use crate::diagnostics::Error;
use crate::pipeline::{ListenerConfig, ListenerOutline, Schedule};
use crate::sources::file::get_file_scope;
use crate::sources::registry::parse_source;
use crate::state::{DeadLetterUsage, get_reader_name};
use crate::steps::registry::parse_steps;
use crate::targets::registry::parse_target;

/// If one of these keys is at the top level, the top level itself defines a listener.
const LISTENER_MARKER_KEYS: [&str; 7] =
    ["name", "inputPath", "source", "connection", "query", "event-mapper", "interval"];

/// The top-level `target`, which listeners share along with its connections and rate limit.
type SharedTarget<'a> = Option<(Arc<dyn TargetConfig>, &'a Node)>;

/// Returns an error if `listener` and one of `others` would read the same files.
pub fn find_file_conflict<'a>(
    listener: &ListenerConfig,
    others: impl IntoIterator<Item = &'a Arc<ListenerConfig>>,
) -> Option<Error> {
    let scope = get_file_scope(&*listener.source)?;
    let mut others = others.into_iter().filter(|other| other.get_name() != listener.get_name());
    others.find_map(|other| scope.find_conflict(get_file_scope(&*other.source)?))
}

/// Reports errors through `section`. Returns `None` if no source can be built.
pub fn parse_listener(section: &Section, shared_target: &SharedTarget) -> Option<ListenerConfig> {
    let outline = ListenerOutline::parse(section);
    let mut fingerprint = DefaultHasher::new();
    hash_listener_keys(section, &mut fingerprint);
    let target = match shared_target {
        Some((target, node)) if uses_shared_target(section, node) => {
            node.hash(&mut fingerprint);
            target.clone()
        }
        _ => parse_target(&section.get("target").require_value("target { url = \"https://api.example/event\" }")),
    };
    let target = target.create_listener_config(section).unwrap_or(target);
    let chain = Arc::new(TransformChain::new(parse_steps(section), target.create_mapper(section)));
    let source = parse_source(section, &chain);
    let interval = source.as_ref().and_then(|source| source.get_poll_interval());
    let schedule = Schedule::parse(section, interval);
    if section.has_key("timezone") && !section.has_key("schedule") {
        let fix = "remove it; the zone of a SQL column is `sliderTimezone`";
        section.get("timezone").report_error("applies only to `schedule`", fix);
    }
    let schedule = if source.as_ref().is_some_and(|source| !source.is_recurring()) { Schedule::Once } else { schedule };
    let is_export = source.as_ref().is_some_and(|source| source.is_export());
    let target = is_export.then(|| target.create_export_config()).flatten().unwrap_or(target);
    if let Some(file) =
        target.get_local_path().filter(|file| source.as_ref().is_some_and(|source| source.is_input_file(file)))
    {
        section.get("target").report_error(
            format!("the listener would read {}, its own output, and write the same rows without end", file.display()),
            "choose another directory for `destination`, or `exclude` that name",
        );
    }
    let limits = section.get("deadLetters").get_section();
    Some(ListenerConfig {
        outline,
        schedule,
        commit_threshold: section.get("offsetFlush").parse_integer(1..=1_000_000).unwrap_or(10),
        dead_letter_limit: DeadLetterUsage {
            row_count: limits.get("maxRows").parse_integer(1..=1_000_000_000).unwrap_or(100_000) as u64,
            byte_count: limits.get("maxSize").parse_byte_size().unwrap_or(256_000_000),
        },
        source: source?,
        chain,
        target,
        buffer_role: Arc::new(PipelineRole::Unbuffered),
        fingerprint: fingerprint.finish(),
        run_observer: None,
    })
}

/// True if the listener has no `target` of its own, or is defined at the top level.
fn uses_shared_target(section: &Section, shared_node: &Node) -> bool {
    section.get("target").get_node().is_none_or(|node| std::ptr::eq(node, shared_node))
}

/// Skips the agent's own keys, so that changing them does not restart a listener that is defined at the top level.
fn hash_listener_keys(section: &Section, hasher: &mut impl Hasher) {
    const AGENT_KEYS: [&str; 7] = ["listeners", "router", "vars", "log", "admin", "stopTimeout", "state"];
    if let Some(Value::Object(fields)) = section.get_node().map(|node| &node.value) {
        fields.iter().filter(|(key, _)| !AGENT_KEYS.contains(&key.as_str())).for_each(|field| field.hash(hasher));
    }
}

fn visit_listener_sections(root: &Section, mut visitor: impl FnMut(&Section)) {
    if LISTENER_MARKER_KEYS.iter().any(|key| root.has_key(key)) {
        visitor(root);
    }
    for item in root.get("listeners").get_list().unwrap_or_default() {
        if let Some(section) = item.get_optional_section() {
            visitor(&section);
        }
    }
}

/// Parses every listener, and reports duplicate names and conflicting input files through `root`.
pub fn parse_listeners(root: &Section) -> Vec<Arc<ListenerConfig>> {
    let top_level_target = root.get("target");
    let shared_target = top_level_target.get_node().map(|node| (parse_target(&top_level_target), node));
    let shared_files_fingerprint = root.take_files_fingerprint();
    let shared_buffer = BufferMode::parse(&root.get("buffer"));
    root.take_files_fingerprint();
    let mut names: Vec<String> = Vec::new();
    let mut listeners = Vec::new();
    visit_listener_sections(root, |section| {
        if let Some(name) = section.get("name").get_text().map(|name| name.trim().to_owned()) {
            if names.contains(&name) {
                let message = format!("another listener is also named \"{name}\"");
                section.get("name").report_error(message, "use a unique name, because the position is stored under it");
            }
            if get_reader_name(&name).is_some() {
                section.get("name").report_error("has the form of a Kafka sender's name", "remove the @");
            }
            names.push(name);
        }
        let buffer = ListenerBufferConfig::parse(section, &shared_buffer);
        if let Some(mut listener) = parse_listener(section, &shared_target) {
            if let Some(error) = find_file_conflict(&listener, &listeners) {
                section
                    .get(if section.has_key("source") { "source" } else { "inputPath" })
                    .report_error(error.message, error.fix);
            }
            let is_shared = shared_target.as_ref().is_some_and(|(_, node)| uses_shared_target(section, node));
            listener.fingerprint ^=
                section.take_files_fingerprint().wrapping_add(if is_shared { shared_files_fingerprint } else { 0 });
            listeners.push(Arc::new(buffer.apply_to_listener(listener)));
        }
    });
    listeners
}

/// Parses the outline of every listener, and ignores all other keys.
pub fn parse_outlines(root: &Section) -> Vec<ListenerOutline> {
    let mut outlines = Vec::new();
    visit_listener_sections(root, |section| {
        section.ignore_unknown_keys();
        outlines.push(ListenerOutline::parse(section));
    });
    outlines
}
