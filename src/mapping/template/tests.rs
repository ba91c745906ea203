//! Tests template parsing and rendering, and that row values cannot change the structure of a URL or a header.

use std::path::Path;
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::header::HeaderTemplates;
use super::text::Template;
use super::url::UrlTemplate;
use crate::config::{Location, Node, ParseContext, Setting, Value};
use crate::diagnostics::Result;
use crate::row::{Batch, Numbering, Origin, Schema, ValueKind};

const FRAGMENTS: [&str; 28] = [
    ".", "..", "/", "\\", "?", "#", "@", ":", "%", "%2e", "%2F", "&", "=", ";", " ", "\t", "\r\n", "\0", "\u{7f}", "{",
    "}", "a", "b", "2e", "é", "+", "'", "\"",
];

fn generate_random_text(random: &mut fastrand::Rng) -> String {
    (0..random.usize(..4)).map(|_| FRAGMENTS[random.usize(..FRAGMENTS.len())]).collect()
}

fn create_node(value: Value) -> Node {
    Node { value, location: Location { file: Path::new("test.conf").into(), line: 1 } }
}

/// Applies `parse` to a setting that contains `value`. Returns the result, or the message of a configuration error.
fn parse_setting<T>(value: Value, parse: impl FnOnce(&Setting) -> Option<T>) -> Result<T, String> {
    let tree = create_node(Value::Object(vec![("key".into(), create_node(value))]));
    let context = ParseContext::new("/".into());
    let parsed_value = parse(&context.get_root_section(&tree).get("key"));
    context.into_errors().pop().map_or_else(|| Ok(parsed_value.unwrap()), |error| Err(error.message))
}

fn parse_url_template(text: &str) -> Result<UrlTemplate, String> {
    parse_setting(Value::Text(text.into()), UrlTemplate::parse)
}

fn parse_header_template(name: &str, text: &str) -> Result<HeaderTemplates, String> {
    parse_setting(Value::Object(vec![(name.into(), create_node(Value::Text(text.into())))]), |block| {
        Some(HeaderTemplates::parse(block))
    })
}

/// Returns a batch of one row with the columns `a` and `b`.
fn create_batch(a: &str, b: &str) -> Batch {
    let origin = Origin { name: "a.csv".into(), numbering: Numbering::Counted("line".into()) };
    let mut batch = Batch::new(Arc::new(Schema::from_names(["a", "b"])), Arc::new(origin));
    batch.push(ValueKind::Text, a);
    batch.push(ValueKind::Text, b);
    batch.end_row(0, 1);
    batch
}

fn render_url(template: &UrlTemplate, a: &str, b: &str) -> Result<String, String> {
    let batch = create_batch(a, b);
    template.bind_schema(&batch.schema).unwrap().render_url(batch.get_row(0))
}

#[test]
fn placeholders_are_substituted_once_and_doubled_braces_are_literal() {
    let batch = create_batch("{b}", "2");
    let bound_template = Template::new("{{{ A }}}-{b}}}").unwrap().bind_schema(&batch.schema).unwrap();
    assert_eq!(bound_template.render_text(batch.get_row(0)).unwrap(), "{{b}}-2}");
    for invalid_template in ["{a", "a}", "{}", "{a{b}"] {
        assert!(Template::new(invalid_template).is_err(), "{invalid_template}");
    }
}

#[test]
fn url_placeholder_is_allowed_only_in_path_and_query() {
    let invalid_templates = [
        "{a}://h.test/",
        "http://{a}/",
        "http://h.test{a}",
        "http://h.test:{a}/",
        "http://{a}@h.test/",
        "http:///{a}",
        "http://h.test/#{a}",
        "http://h.test/{a}/../x",
        "http://h.test/%{a}",
        "http://h.test/%2{a}",
    ];
    for text in invalid_templates {
        assert!(parse_url_template(text).is_err(), "{text}");
    }
    let template = parse_url_template("http://me:hunter2@h.test/v1/qzxj-{a}.json?key=abcdef&b={b}").unwrap();
    assert_eq!(template.get_display_text(), "http://h.test/v1/qzxj-{a}.json");
    assert_eq!(template.get_base_url().as_str(), "http://h.test/v1/");
    assert!(template.get_credentials().is_some());
    assert_eq!(render_url(&template, "x/y", "1&2").unwrap(), "http://h.test/v1/qzxj-x%2Fy.json?key=abcdef&b=1%262");
}

#[test]
fn url_value_that_changes_resource_is_rejected() {
    let template = parse_url_template("http://h.test/users/{a}/plan?q={b}").unwrap();
    for value in ["", " ", ".", "..", "../admin", "x\\..", &"é".repeat(2000)] {
        assert!(render_url(&template, value, "").is_err(), "{value}");
    }
    assert!(render_url(&parse_url_template("http://h.test/x/{a}{b}").unwrap(), ".", ".").is_err());
    assert!(render_url(&parse_url_template("http://h.test/x/%2E{a}").unwrap(), ".", "").is_err());
    assert_eq!(render_url(&template, "a..b", "..").unwrap(), "http://h.test/users/a..b/plan?q=..");
}

#[test]
fn url_value_round_trips_or_is_rejected() {
    let template = parse_url_template("http://h.test/x/{a}/y?q={b}&last=1").unwrap();
    let (mut random, mut accepted_count) = (fastrand::Rng::with_seed(7), 0);
    for _ in 0..5000 {
        let (a, b) = (generate_random_text(&mut random), generate_random_text(&mut random));
        let Ok(text) = render_url(&template, &a, &b) else { continue };
        let url = Url::parse(&text).unwrap();
        let decode = |segment| percent_decode_str(segment).decode_utf8().unwrap();
        assert_eq!(url.path_segments().unwrap().map(decode).collect::<Vec<_>>(), ["x", &a, "y"]);
        assert_eq!(url.query_pairs().collect::<Vec<_>>(), [("q".into(), b.into()), ("last".into(), "1".into())]);
        accepted_count += 1;
    }
    assert!(accepted_count > 2500, "{accepted_count}");
}

#[test]
fn url_value_cannot_change_host_or_path_depth() {
    let (mut random, mut comparison_count) = (fastrand::Rng::with_seed(8), 0);
    for _ in 0..10_000 {
        let [prefix, infix, suffix, a, b] = std::array::from_fn(|_| generate_random_text(&mut random));
        let slash = if random.bool() { "/" } else { "" };
        let Ok(template) = parse_url_template(&format!("http://h.test{slash}{prefix}{{a}}{infix}{{b}}{suffix}")) else {
            continue;
        };
        if template.get_column_names() != ["a", "b"] {
            continue;
        }
        let (Ok(baseline_url), Ok(text)) = (render_url(&template, "x", "y"), render_url(&template, &a, &b)) else {
            continue;
        };
        let (baseline_url, url) = (Url::parse(&baseline_url).unwrap(), Url::parse(&text).unwrap());
        let get_structure = |url: &Url| (url.origin(), url.path().split('/').map(str::is_empty).collect::<Vec<_>>());
        assert_eq!(
            (get_structure(&url), url.as_str(), url.fragment()),
            (get_structure(&baseline_url), text.as_str(), None)
        );
        comparison_count += 1;
    }
    assert!(comparison_count > 1000, "{comparison_count}");
}

#[test]
fn header_value_cannot_inject_control_characters() {
    let headers = parse_header_template("X-Note", "<{a}{b}>").unwrap();
    let mut random = fastrand::Rng::with_seed(9);
    for _ in 0..3000 {
        let a = generate_random_text(&mut random);
        let b = generate_random_text(&mut random);
        let mut rendered_values = Vec::new();
        let (batch, expected) = (create_batch(&a, &b), format!("<{a}{b}>"));
        let outcome =
            headers.bind_schema(&batch.schema).unwrap().render_headers(batch.get_row(0), &mut rendered_values);
        assert_eq!(outcome.is_err(), expected.contains(char::is_control));
        if outcome.is_ok() {
            let values: Vec<_> = headers.parse_rendered_headers(&rendered_values).map(|(_, value)| value).collect();
            assert_eq!(values, [expected.as_bytes()]);
        }
    }
    for (name, text) in [("Host", "{a}"), ("Content-Length", "1"), ("X Y", "1"), ("X-Note", "a\nb")] {
        assert!(parse_header_template(name, text).is_err(), "{name}");
    }
}

#[test]
fn foreign_placeholder_syntax_is_rejected_with_suggested_fix() {
    for text in ["${a}", "%{a}", "{{a}}", "{{ a }}", "id ${a} of {b}", "{b}/{{a}}/x"] {
        let Err(error) = Template::new(text) else { panic!("{text} was accepted") };
        assert!(error.fix.starts_with("write the column as {a};"), "{text}: {error}");
    }
}

#[test]
fn literal_braces_and_currency_signs_render_unchanged() {
    let origin = Origin { name: "a.csv".into(), numbering: Numbering::Counted("line".into()) };
    let mut batch = Batch::new(Schema::from_names(["a"]).into(), origin.into());
    batch.push(ValueKind::Text, "5");
    batch.end_row(0, 1);
    let cases = [
        ("{'$'}{a}", "$5"),
        ("{'{a}'} = {a}", "{a} = 5"),
        ("$ {a} %", "$ 5 %"),
        ("query {{ user(id: {a}) {{ a }} }}", "query { user(id: 5) { a } }"),
        (r#"{{"a": 1}} {{}} {{0}}"#, r#"{"a": 1} {} {0}"#),
    ];
    for (text, expected) in cases {
        let template = Template::new(text).unwrap().bind_schema(&batch.schema).unwrap();
        assert_eq!(template.render_text(batch.get_row(0)).unwrap(), expected);
    }
}
