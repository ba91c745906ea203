//! The record at the target that a row overwrites: a URL, an entity or a profile. Rows with equal resource keys are
//! versions of each other, even if their source has no key.
//!
//! Invariant: two rows have equal write keys only if the later one overwrites everything that the earlier one sets.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::field::{BoundField, Field};
use crate::row::{Row, Schema, ValueKind};
use crate::state::ResourceKeys;

/// The seeds separate these keys from each other and from row keys, since all share a map.
const PRIMARY_SEED: u64 = 1;
const SECONDARY_SEED: u64 = 2;

/// Maps values that the target considers equal to one text.
type Normalizer = fn(&str) -> String;

/// How much of a resource one row overwrites.
#[derive(Clone, Copy, PartialEq)]
pub enum WriteScope {
    Entire,
    /// One field for each of the row's columns that is not NULL.
    Columns,
    /// The row's values can select the fields, as in a JSON Patch.
    Unknown,
}

/// The values from which a key is hashed. Templates are excluded, so a key survives a corrected URL.
#[derive(Clone)]
pub struct KeyFields {
    pub fields: Vec<Field>,
    pub normalize: Option<Normalizer>,
    /// Extracts the part of an encoded route that contains the values. `None` if they form the ordering key.
    pub extract_from_route: Option<Normalizer>,
}

/// Describes how to derive the identity of a target record from a row.
#[derive(Clone)]
pub struct Resource {
    pub primary_key: KeyFields,
    /// A second identity, if rows with different primary keys can overwrite each other.
    pub secondary_key: Option<KeyFields>,
    /// Further values that may select another resource, as a tenant does, or vary between versions of the same one.
    pub qualifiers: Option<KeyFields>,
    /// True if rows of one resource always have the same ordering key.
    pub is_ordered: bool,
    pub write_scope: WriteScope,
}

impl Resource {
    /// A resource that the ordering key identifies.
    pub fn from_ordering_key(fields: Vec<Field>, normalize: Option<Normalizer>) -> Self {
        Self {
            primary_key: KeyFields { fields, normalize, extract_from_route: None },
            secondary_key: None,
            qualifiers: None,
            is_ordered: true,
            write_scope: WriteScope::Columns,
        }
    }

    /// A key is not computed if `schema` lacks one of its fields, or if `is_usable` returns false for them.
    pub fn bind_schema(&self, schema: &Schema, is_usable: &dyn Fn(&[Field]) -> bool) -> BoundResource {
        let bind_key = |key: &KeyFields| {
            let fields = key.fields.iter().map(|field| field.bind_schema(schema).ok()).collect::<Option<_>>()?;
            is_usable(&key.fields).then_some(BoundKey { fields, normalize: key.normalize })
        };
        let qualifiers = self.qualifiers.as_ref().map(bind_key);
        BoundResource {
            primary_key: bind_key(&self.primary_key),
            secondary_key: self.secondary_key.as_ref().and_then(bind_key),
            write_scope: if matches!(qualifiers, Some(None)) { WriteScope::Unknown } else { self.write_scope },
            qualifiers: qualifiers.flatten(),
        }
    }
}

/// A `Resource` whose fields are resolved to the column indexes of one schema.
pub struct BoundResource {
    primary_key: Option<BoundKey>,
    secondary_key: Option<BoundKey>,
    qualifiers: Option<BoundKey>,
    write_scope: WriteScope,
}

impl BoundResource {
    /// Dead letters store the keys.
    pub fn compute_keys(&self, row: Row) -> ResourceKeys {
        let compute_key = |key: &Option<BoundKey>, seed| {
            let (hash, has_value) = key.as_ref()?.hash_values(row, seed)?;
            has_value.then_some(hash)
        };
        let primary_key = compute_key(&self.primary_key, PRIMARY_SEED);
        ResourceKeys {
            primary_key,
            secondary_key: compute_key(&self.secondary_key, SECONDARY_SEED),
            write_key: primary_key.and_then(|primary_key| self.compute_write_key(primary_key, row)),
        }
    }

    fn compute_write_key(&self, primary_key: u64, row: Row) -> Option<u64> {
        let key = match &self.qualifiers {
            Some(qualifiers) => qualifiers.hash_values(row, primary_key)?.0,
            None => primary_key,
        };
        match self.write_scope {
            WriteScope::Entire => Some(key),
            WriteScope::Columns => {
                let (source_row, _) = row.get_original_row();
                let cells = source_row.get_schema().columns.iter().zip(source_row.iter_values());
                let name_hashes = cells
                    .filter(|(_, value)| value.kind != ValueKind::Null)
                    .map(|(column, _)| xxh3_64_with_seed(column.name.as_bytes(), key));
                Some(name_hashes.fold(!key, u64::wrapping_add))
            }
            WriteScope::Unknown => None,
        }
    }
}

struct BoundKey {
    fields: Vec<BoundField>,
    normalize: Option<Normalizer>,
}

impl BoundKey {
    /// Returns the hash, and whether any value is not empty. Returns `None` if a value is unreadable.
    fn hash_values(&self, row: Row, seed: u64) -> Option<(u64, bool)> {
        let (mut hash, mut has_value) = (seed, false);
        for field in &self.fields {
            let text = field.read_value(row).ok()?.text;
            has_value |= !text.is_empty();
            hash = match self.normalize {
                Some(normalize) => xxh3_64_with_seed(normalize(text).as_bytes(), hash),
                None => xxh3_64_with_seed(text.as_bytes(), hash),
            };
        }
        Some((hash, has_value))
    }
}
