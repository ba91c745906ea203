//! Infers the role of a column from its name.

/// Terms for the person that an event belongs to, in order of preference.
const PERSON_WORDS: [&str; 10] =
    ["session", "customer", "user", "member", "client", "account", "contact", "subscriber", "visitor", "profile"];
const CONTACT_WORDS: [&str; 6] = ["email", "emailaddress", "mail", "login", "phone", "msisdn"];
const SECRET_SUFFIXES: [&str; 9] =
    ["password", "passwd", "pwd", "secret", "token", "apikey", "salt", "cvv", "privatekey"];
const CREATION_TIME_PREFIXES: [&str; 7] = ["creat", "insert", "added", "logged", "recorded", "received", "placed"];
const UPDATE_TIME_PREFIXES: [&str; 3] = ["updat", "modif", "changed"];

/// A column of the sample file or table, as it is offered in prompts.
pub struct Column {
    pub name: String,
    /// The column's type or a sample value, shown in selection prompts.
    pub hint: String,
    pub is_nullable: bool,
}

impl Column {
    /// Returns the name, followed by the hint if there is one.
    pub fn format_label(&self) -> String {
        if self.hint.is_empty() { self.name.clone() } else { format!("{}  ({})", self.name, self.hint) }
    }
}

/// Maps `Customer ID`, `customer_id` and `customerId` to the same string.
fn normalize_name(name: &str) -> String {
    name.chars().filter(|character| character.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Returns the index of the most likely session column. `entity_name` describes the rows, such as `customers`.
pub fn infer_session_column(columns: &[Column], key: Option<&str>, entity_name: &str) -> usize {
    let is_person_entity = PERSON_WORDS.contains(&normalize_name(entity_name).trim_end_matches('s'));
    let rank_column = |column: &Column| {
        let (name, is_key) = (normalize_name(&column.name), key == Some(&column.name));
        let matches_person_word = |person_word| {
            ["", "id", "no", "number", "key", "code", "name"].map(Some).contains(&name.strip_prefix(person_word))
        };
        let (class, word_index) = match (
            PERSON_WORDS.into_iter().position(matches_person_word),
            CONTACT_WORDS.iter().position(|word| *word == name),
        ) {
            _ if is_secret(&name) => return (true, 9, 0, true),
            _ if is_key && is_person_entity => (0, 0),
            (Some(word_index), _) => (1, word_index),
            (_, Some(word_index)) => (2, word_index),
            _ if is_key => (3, 0),
            _ if name.ends_with("id") => (4, 0),
            _ => (5, 0),
        };
        // A person column ranks first even if it is nullable, because a row id would put each event in its own session.
        (class > 2, class + 3 * usize::from(column.is_nullable), word_index, name.ends_with("name"))
    };
    (0..columns.len()).min_by_key(|&index| rank_column(&columns[index])).unwrap_or(0)
}

/// Whether `name` ends in one of `SECRET_SUFFIXES`, optionally followed by `hash` or `digest`.
pub fn is_secret(name: &str) -> bool {
    let name = normalize_name(name);
    let name = ["hash", "digest"].iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(&name);
    SECRET_SUFFIXES.iter().any(|word| name.ends_with(word))
}

/// Whether `name` suggests the time at which the row was inserted, such as `created_at`.
pub fn is_creation_time(name: &str) -> bool {
    let name = normalize_name(name);
    CREATION_TIME_PREFIXES.iter().any(|word| name.starts_with(word) || name.starts_with(&format!("date{word}")))
        || ["timestamp", "ts", "ctime"].contains(&name.as_str())
}

/// Whether `name` suggests the time at which the row was last updated, such as `last_modified`.
pub fn is_update_time(name: &str) -> bool {
    let name = normalize_name(name);
    let name = name.trim_start_matches("date").trim_start_matches("last");
    UPDATE_TIME_PREFIXES.iter().any(|word| name.starts_with(word)) || name == "mtime"
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `names` is comma-separated, and a trailing `?` marks a nullable column. The key column is `id`.
    fn infer_session_column_name(entity_name: &str, names: &str) -> String {
        let build_column = |name: &str| Column {
            name: name.trim_end_matches('?').to_owned(),
            hint: String::new(),
            is_nullable: name.ends_with('?'),
        };
        let columns: Vec<Column> = names.split(',').map(build_column).collect();
        columns[infer_session_column(&columns, Some("id"), entity_name)].name.clone()
    }

    #[test]
    fn session_inference_prefers_person_identifiers() {
        assert_eq!(infer_session_column_name("orders", "id,product_id,customer_name,Customer ID,email"), "Customer ID");
        assert_eq!(infer_session_column_name("orders", "id,user_id?,email"), "email");
        assert_eq!(infer_session_column_name("orders", "id,userId?,total"), "userId");
        assert_eq!(infer_session_column_name("Customers", "account_id,id,email"), "id");
        assert_eq!(infer_session_column_name("readings", "value,sensor_id,id"), "id");
        assert_eq!(infer_session_column_name("readings", "password,value"), "value");
    }

    #[test]
    fn secret_detection_matches_suffixes_only() {
        assert!(["password_hash", "API Key", "resetToken"].into_iter().all(is_secret));
        assert!(!["password_changed_at", "tokens_used", "hash"].into_iter().any(is_secret));
    }

    #[test]
    fn unrelated_timestamps_are_not_creation_or_update_times() {
        assert!(is_creation_time("DateCreated") && is_update_time("last_update"));
        let unrelated_names = ["birth_date", "expires_at", "password_changed_at", "account_created"];
        assert!(!unrelated_names.iter().any(|name| is_creation_time(name) || is_update_time(name)));
    }
}
