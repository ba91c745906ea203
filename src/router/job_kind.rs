//! The kinds of listener that a posted configuration can have.

use super::configuration::ConfigurationKind;

/// The role of a listener that is built from a configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobKind {
    /// Reads the configuration's `source`.
    Import,
    /// Reads the files that were uploaded for the configuration.
    Upload,
    Export,
}

impl JobKind {
    /// Every variant, for checks against the reserved listener name prefixes.
    pub const ALL: [Self; 3] = [Self::Import, Self::Upload, Self::Export];

    /// Returns the jobs that a configuration of `kind` can have.
    pub fn list_for_configuration(kind: ConfigurationKind) -> &'static [Self] {
        match kind {
            ConfigurationKind::Import => &[Self::Import, Self::Upload],
            ConfigurationKind::Export => &[Self::Export],
        }
    }

    /// Returns the listener name prefix, which listeners in the configuration file must not use.
    pub fn get_prefix(self) -> &'static str {
        match self {
            Self::Import => "import:",
            Self::Upload => "upload:",
            Self::Export => "export:",
        }
    }

    /// Returns the listener name for the configuration `id`.
    pub fn get_listener_name(self, id: &str) -> String {
        format!("{}{id}", self.get_prefix())
    }
}
