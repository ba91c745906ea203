//! Caches recent lookup results and in-flight requests, keyed by a hash of the request.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::fields::FieldValues;
use crate::config::Setting;

const MAX_CACHE_BYTES: usize = 16 << 20;

/// Shared by all rows with the same request, and set when that request completes.
pub type SharedResult = Arc<OnceLock<LookupResult>>;

/// The result of a completed lookup request.
pub struct LookupResult {
    pub fields: FieldValues,
    pub completion_time: Instant,
}

impl LookupResult {
    /// Estimates the heap size, for the memory limits of the cache and the queue.
    pub fn get_byte_size(&self) -> usize {
        self.fields.as_ref().map_or_else(String::len, |cells| cells.iter().map(|(_, text)| 32 + text.len()).sum())
    }
}

/// The validated `cache` block of a lookup.
#[derive(Clone, Copy)]
pub struct CacheSettings {
    max_entry_count: usize,
    ttl: Duration,
}

impl CacheSettings {
    /// `size` defaults to 10,000 entries and `ttl` to 60 seconds.
    pub fn parse(setting: &Setting) -> Self {
        let block = setting.get_section();
        Self {
            max_entry_count: block.get("size").parse_integer(0..=10_000_000).unwrap_or(10_000),
            ttl: block.get("ttl").parse_nonzero_duration().unwrap_or(Duration::from_secs(60)),
        }
    }
}

/// Approximates LRU: when `new_generation` is full it replaces `old_generation`, and a hit moves an entry to it.
pub struct Cache {
    settings: CacheSettings,
    new_generation: FxHashMap<u128, SharedResult>,
    old_generation: FxHashMap<u128, SharedResult>,
    new_generation_bytes: usize,
}

impl Cache {
    /// Creates an empty cache. A `size` of 0 disables caching.
    pub fn new(settings: CacheSettings) -> Self {
        Self {
            settings,
            new_generation: FxHashMap::default(),
            old_generation: FxHashMap::default(),
            new_generation_bytes: 0,
        }
    }

    /// Returns `None` for a missing or expired entry. An in-flight request never expires.
    pub fn get(&mut self, key: u128, now: Instant) -> Option<SharedResult> {
        let ttl = self.settings.ttl;
        let is_fresh = |shared_result: &SharedResult| {
            shared_result.get().is_none_or(|result| now.duration_since(result.completion_time) < ttl)
        };
        if let Some(shared_result) = self.new_generation.get(&key) {
            return is_fresh(shared_result).then(|| shared_result.clone());
        }
        let shared_result = self.old_generation.remove(&key).filter(is_fresh)?;
        self.insert(key, shared_result.clone());
        self.add_bytes(shared_result.get().map_or(0, LookupResult::get_byte_size));
        Some(shared_result)
    }

    /// May evict the whole old generation.
    pub fn insert(&mut self, key: u128, shared_result: SharedResult) {
        if self.new_generation.len() >= self.settings.max_entry_count.div_ceil(2) {
            self.rotate_generations();
        }
        if self.settings.max_entry_count > 0 {
            self.new_generation.insert(key, shared_result);
        }
    }

    /// Adds the size of a received result, and rotates the generations at half of `MAX_CACHE_BYTES`.
    pub fn add_bytes(&mut self, bytes: usize) {
        self.new_generation_bytes += bytes;
        if self.new_generation_bytes > MAX_CACHE_BYTES / 2 {
            self.rotate_generations();
        }
    }

    fn rotate_generations(&mut self) {
        (self.old_generation, self.new_generation_bytes) = (std::mem::take(&mut self.new_generation), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cache_retains_used_entries_until_ttl_and_evicts_others() {
        let (now, ttl) = (Instant::now(), Duration::from_secs(60));
        let mut cache = Cache::new(CacheSettings { max_entry_count: 10, ttl });
        for key in 0..1000 {
            cache.insert(key, Arc::new(OnceLock::from(LookupResult { fields: Ok(Vec::new()), completion_time: now })));
            assert!(cache.get(0, now).is_some());
            assert!(cache.new_generation.len() + cache.old_generation.len() <= 10);
        }
        assert!(cache.get(1, now).is_none());
        assert!(cache.get(0, now + ttl).is_none());
    }
}
