//! Generates paths from a listener's patterns, with which `overlap` tests whether two listeners select the same file.

use regex_syntax::hir::{Class, Hir, HirKind};

use super::selection::Selection;

const MAX_SAMPLE_COUNT: usize = 64;

/// Returns typical paths generated from the patterns. Some may not satisfy `Selection::matches_path`.
pub fn generate_sample_paths(selection: &Selection) -> Vec<String> {
    let patterns = selection
        .include
        .iter()
        .chain(&selection.path_includes)
        .filter_map(|regex| regex_syntax::parse(regex.as_str()).ok());
    let generic_names = ["x.csv", "x.json"].map(str::to_owned);
    let names = selection.name.iter().map(|name| name.render_path("")).chain(generic_names);
    names.chain(patterns.flat_map(|pattern| generate_matches(&pattern))).collect()
}

/// Returns a few short strings that `pattern` matches.
fn generate_matches(pattern: &Hir) -> Vec<String> {
    let contains_symbol = |pattern: &Hir, symbol: char| {
        matches!(pattern.kind(), HirKind::Class(Class::Unicode(class))
            if class.iter().any(|range| (range.start()..=range.end()).contains(&symbol)))
    };
    let mut matches = match pattern.kind() {
        HirKind::Empty | HirKind::Look(_) => vec![String::new()],
        HirKind::Literal(literal) => vec![String::from_utf8_lossy(&literal.0).into_owned()],
        HirKind::Class(Class::Bytes(_)) => Vec::new(),
        HirKind::Class(Class::Unicode(class)) => {
            let symbol = ['.', 'x', '0'].into_iter().find(|symbol| contains_symbol(pattern, *symbol));
            symbol.or(class.ranges().first().map(|range| range.start())).map(String::from).into_iter().collect()
        }
        HirKind::Repetition(repeat) if repeat.max.is_none() && contains_symbol(&repeat.sub, '.') => {
            ["x", "x.csv", "x."].map(str::to_owned).to_vec()
        }
        HirKind::Repetition(repeat) => {
            let count = repeat.min.clamp(1, 255) as usize;
            let repetitions = generate_matches(&repeat.sub).into_iter().map(|text| text.repeat(count));
            (repeat.min == 0).then(String::new).into_iter().chain(repetitions).collect()
        }
        HirKind::Capture(group) => generate_matches(&group.sub),
        HirKind::Alternation(branches) => branches.iter().flat_map(generate_matches).collect(),
        HirKind::Concat(parts) => parts.iter().map(generate_matches).fold(vec![String::new()], |prefixes, suffixes| {
            let combinations =
                prefixes.iter().flat_map(|prefix| suffixes.iter().map(move |suffix| format!("{prefix}{suffix}")));
            combinations.take(MAX_SAMPLE_COUNT).collect()
        }),
    };
    matches.retain(|text| text.len() <= 4096);
    matches.truncate(MAX_SAMPLE_COUNT);
    matches
}
