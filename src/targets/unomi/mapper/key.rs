//! Normalizes merging values to compare as in Unomi's search index, which ignores case and Latin accents.

use unicode_normalization::UnicodeNormalization;

/// Lowercases each character to exactly one, as the index does. Java maps `İ` to two, which would not match the index.
pub fn to_index_lowercase(text: &str) -> String {
    text.chars().filter_map(|character| character.to_lowercase().next()).collect()
}

/// Trims and lowercases `text`, and removes Latin accents. New profile ids are derived from the result, so it must not
/// change between releases.
pub fn fold_merging_value(text: &str) -> String {
    let mut folded_text = String::with_capacity(text.len());
    for character in to_index_lowercase(text.trim()).chars() {
        match get_ascii_equivalent(character) {
            Some(ascii_text) => folded_text.push_str(ascii_text),
            None => folded_text.push(character.nfd().next().filter(char::is_ascii_alphabetic).unwrap_or(character)),
        }
    }
    folded_text
}

/// Covers the characters that Unicode does not decompose into a base letter and an accent.
fn get_ascii_equivalent(character: char) -> Option<&'static str> {
    Some(match character {
        'æ' => "ae",
        'đ' | 'ð' => "d",
        'ħ' => "h",
        'ı' => "i",
        'ł' => "l",
        'ø' => "o",
        'œ' => "oe",
        'ß' => "ss",
        'ŧ' => "t",
        'þ' => "th",
        '‘' | '’' => "'",
        '‐' | '‑' | '–' | '—' => "-",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folding_removes_latin_accents_and_preserves_other_scripts() {
        let texts = [" José@X.org ", "İŞÇİ ılık", "Straße Łódź Søren", "ЙОД", "ガ", "a≠b"];
        assert_eq!(
            texts.map(fold_merging_value),
            ["jose@x.org", "isci ilik", "strasse lodz soren", "йод", "ガ", "a≠b"]
        );
    }
}
