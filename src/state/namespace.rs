//! The stored names that several layers share: state namespaces and key prefixes.

const SENDER_SUFFIX: &str = "@kafka";

/// Returns the name of the listener whose sender uses `namespace`, or `None` if it is not a sender's namespace.
pub fn get_reader_name(namespace: &str) -> Option<&str> {
    let (listener, agent) = namespace.split_once(SENDER_SUFFIX)?;
    (agent.is_empty() || agent.starts_with('.')).then_some(listener)
}

/// True if `namespace` is that of `listener` or of one of its senders.
pub fn is_listener_namespace(namespace: &str, listener: &str) -> bool {
    namespace == listener || get_reader_name(namespace) == Some(listener)
}

/// Returns the namespace of the sender of `listener`. `agent_name` is set if each agent runs its own sender.
pub fn build_sender_namespace(listener: &str, agent_name: Option<&str>) -> String {
    format!("{listener}{SENDER_SUFFIX}{}", agent_name.map_or(String::new(), |name| format!(".{name}")))
}

/// The key prefix of the stored ranges of acknowledged row ids.
pub const ACKNOWLEDGED_PREFIX: &[u8] = b"acked/";

/// The store namespace of the router. It cannot collide with a listener name, which never begins with a space.
pub const ROUTER_NAMESPACE: &str = " router";
