//! The eventually consistent search index of the Unomi mock. A write becomes searchable after `delay`.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use serde_json::Value;

pub struct SearchIndex {
    /// Elasticsearch's default is one second. With `Duration::MAX`, only `refresh_index` makes writes visible.
    pub delay: Duration,
    /// A null profile is a deletion.
    pending_writes: VecDeque<(Instant, String, Value)>,
    visible_profiles: BTreeMap<String, Value>,
    /// The profile ids for each pair of `properties.NAME` and term.
    ids_by_term: HashMap<(String, String), BTreeSet<String>>,
}

impl Default for SearchIndex {
    fn default() -> Self {
        let (pending_writes, visible_profiles, ids_by_term) = Default::default();
        Self { delay: Duration::from_secs(1), pending_writes, visible_profiles, ids_by_term }
    }
}

impl SearchIndex {
    pub fn queue_write(&mut self, id: &str, profile: Value) {
        self.pending_writes.push_back((Instant::now(), id.to_owned(), profile));
    }

    pub fn refresh_index(&mut self) {
        self.apply_pending_writes(Duration::ZERO);
    }

    fn apply_pending_writes(&mut self, min_age: Duration) {
        while let Some((_, id, profile)) =
            self.pending_writes.pop_front_if(|(write_time, ..)| write_time.elapsed() >= min_age)
        {
            for term in extract_terms(&self.visible_profiles.remove(&id).unwrap_or_default()) {
                self.ids_by_term.entry(term).or_default().remove(&id);
            }
            for term in extract_terms(&profile) {
                self.ids_by_term.entry(term).or_default().insert(id.clone());
            }
            self.visible_profiles.extend((!profile.is_null()).then_some((id, profile)));
        }
    }

    /// Returns `None` if `condition` causes an internal error in Unomi.
    pub fn search_profiles(&mut self, condition: &Value) -> Option<Vec<Value>> {
        self.apply_pending_writes(self.delay);
        let parameters = &condition["parameterValues"];
        if condition["type"] == "profilePropertyCondition" && parameters["comparisonOperator"] == "equals" {
            let ids = self.ids_by_term.get(&parse_search_term(parameters)?);
            return Some(ids.into_iter().flatten().map(|id| self.visible_profiles[id].clone()).collect());
        }
        let mut profiles = Vec::new();
        for profile in self.visible_profiles.values() {
            profiles.extend(evaluate_condition(profile, condition)?.then(|| profile.clone()));
        }
        Some(profiles)
    }
}

pub fn evaluate_condition(profile: &Value, condition: &Value) -> Option<bool> {
    let parameters = &condition["parameterValues"];
    match (condition["type"].as_str(), parameters["comparisonOperator"].as_str()) {
        (Some("profileSegmentCondition"), _) => {
            let segments = parameters["segments"].as_array().filter(|_| parameters["matchType"] == "in")?;
            Some(segments.iter().any(|segment| profile["segments"].as_array().unwrap().contains(segment)))
        }
        (Some("profilePropertyCondition"), Some("endsWith")) => {
            let (name, suffix) = parse_search_term(parameters)?;
            Some(extract_terms(profile).iter().any(|term| term.0 == name && term.1.ends_with(&suffix)))
        }
        (Some("profilePropertyCondition"), _) => None,
        // Unomi matches every profile if the condition type is missing or unknown.
        _ => Some(true),
    }
}

fn parse_search_term(parameters: &Value) -> Option<(String, String)> {
    let term = match (parameters["propertyValue"].as_str(), parameters["propertyValueInteger"].as_i64()) {
        // Unomi evaluates values with these prefixes instead of comparing them.
        (Some(text), _) if text.starts_with("script::") || text.starts_with("parameter::") => return None,
        (Some(text), _) => fold_accents(&text.to_lowercase()),
        (None, number) => number?.to_string(),
    };
    Some((parameters["propertyName"].as_str()?.to_owned(), term))
}

fn extract_terms(profile: &Value) -> Vec<(String, String)> {
    let mut terms = Vec::new();
    for (name, property) in profile["properties"].as_object().into_iter().flatten() {
        for value in property.as_array().map_or(std::slice::from_ref(property), Vec::as_slice) {
            let text = value.as_str().map_or_else(|| value.to_string(), |text| text.replace('İ', "i").to_lowercase());
            terms.push((format!("properties.{name}"), fold_accents(&text)));
        }
    }
    terms
}

/// Implements a subset of the search engine's ASCII folding.
fn fold_accents(text: &str) -> String {
    const ASCII_REPLACEMENTS: [(char, &str); 7] =
        [('é', "e"), ('ü', "u"), ('ş', "s"), ('ç', "c"), ('ı', "i"), ('ø', "o"), ('ß', "ss")];
    let replacements = ASCII_REPLACEMENTS.iter().filter(|_| !text.is_ascii());
    replacements.fold(text.to_owned(), |text, (character, replacement)| text.replace(*character, replacement))
}
