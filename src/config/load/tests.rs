//! Tests of HOCON loading: source locations, includes, variables and syntax errors.

use super::tree::load_tree;
use crate::config::node::{ConfigError, Node, Value};

/// Writes `files` to a temporary directory, and loads the first.
fn load_files(files: &[(&str, &str)]) -> Result<Node, Vec<ConfigError>> {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = directory.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    load_tree(&directory.path().join(files[0].0))
}

/// Formats each leaf as `path=value@file:line`, in tree order.
fn format_leaves(files: &[(&str, &str)]) -> Vec<String> {
    fn visit_node(node: &Node, path: String) -> Vec<String> {
        let text = match &node.value {
            Value::Object(fields) => {
                return fields.iter().flat_map(|(key, child)| visit_node(child, format!("{path}.{key}"))).collect();
            }
            Value::List(items) => {
                return items
                    .iter()
                    .enumerate()
                    .flat_map(|(index, child)| visit_node(child, format!("{path}.{index}")))
                    .collect();
            }
            Value::Text(text) | Value::Number(text) => text.clone(),
            other => format!("{other:?}"),
        };
        vec![format!(
            "{}={text}@{}:{}",
            &path[1..],
            node.location.file.file_stem().unwrap().display(),
            node.location.line
        )]
    }
    visit_node(&load_files(files).unwrap(), String::new())
}

#[test]
fn values_preserve_text_order_and_line_number() {
    let text = "\u{feff}z = 007\r\nip = 10.0.0.1\nİ = İzmir\nempty { values = { } }\nat = 2026-01-01 10:30:00\n\
                path = /srv/in box # why\nl = [\n a\n b, null\n]\nq =\n \"\"\"${KEPT}\"\"\"\nb.c : host:80\n";
    let expected = [
        "z=007@a:1",
        "ip=10.0.0.1@a:2",
        "İ=İzmir@a:3",
        "at=2026-01-01 10:30:00@a:5",
        "path=/srv/in box@a:6",
        "l.0=a@a:8",
        "l.1=b@a:9",
        "l.2=Null@a:9",
        "q=${KEPT}@a:11",
        "b.c=host:80@a:13",
    ];
    assert_eq!(format_leaves(&[("a.conf", text)]), expected);
}

#[test]
fn json_is_accepted_as_configuration() {
    let text = "{\n \"a\": {\"b\": [\"x\", \"y\"], \"c\": true},\n \"d\": \"http://h/#\"\n}\n";
    assert_eq!(
        format_leaves(&[("a.conf", text)]),
        ["a.b.0=x@a:2", "a.b.1=y@a:2", "a.c=Boolean(true)@a:2", "d=http://h/#@a:3"]
    );
}

#[test]
fn merged_and_copied_values_keep_source_location() {
    let text = "m { x = 1\n y = 2 }\nn = ${m} {\n y = 3 }\nm.z = 4\nl = [1]\nl += 2\nl = ${l} [3]\n";
    let actual = format_leaves(&[("a.conf", text)]);
    let expected = "m.x=1@a:1 m.y=2@a:2 m.z=4@a:5 n.x=1@a:1 n.y=3@a:4 n.z=4@a:5 l.0=1@a:6 l.1=2@a:7 l.2=3@a:8";
    assert_eq!(actual.join(" "), expected);
}

#[test]
fn included_values_have_location_in_included_file() {
    let actual = format_leaves(&[
        (
            "a.conf",
            "top = 1\nlisteners += { include \"sub/b\" }\nt { include file(\"t.conf\") }\ninclude \"more.conf\"",
        ),
        ("sub/b.conf", "\nname = ${top}\ninclude required(\"c.conf\")\n"),
        ("sub/c.conf", "\n\ndeep = 3"),
        ("t.conf", "host = h\nurl = ${host}/x"),
        ("more.conf", "listeners += { name = two }"),
    ]);
    let expected = "top=1@a:1 listeners.0.name=1@b:2 listeners.0.deep=3@c:3 listeners.1.name=two@more:1 \
                    t.host=h@t:1 t.url=h/x@t:2";
    assert_eq!(actual.join(" "), expected);
}

#[test]
fn unset_variable_marks_only_dependent_values() {
    let text = "a = ${NO_SUCH_A}\nb = \"x\"${NO_SUCH_B}/y\nc = ${a}\nd = kept\nd = ${?NO_SUCH_A}\ne = [${?NO_SUCH_A}]";
    let actual = format_leaves(&[("a.conf", text)]);
    assert_eq!(actual[..3], ["a=Unset(\"NO_SUCH_A\")@a:1", "b=Unset(\"NO_SUCH_B\")@a:2", "c=Unset(\"NO_SUCH_A\")@a:3"]);
    assert!(actual[3].starts_with("d=kept@") && actual.len() == 4, "{actual:?}");
}

#[test]
fn secrets_env_is_parsed_literally_and_overridden_by_environment() {
    let actual = format_leaves(&[
        ("a.conf", "a = ${FILE_A}\nb = ${FILE_B}\nc = ${CARGO_PKG_NAME}"),
        ("secrets.env", "# note\nFILE_A=p$w#d\\n=\r\nexport FILE_B=\" two \"\nCARGO_PKG_NAME=other\n"),
    ]);
    assert_eq!(actual, ["a=p$w#d\\n=@a:1", "b= two @a:2", "c=rowcast@a:3"]);
}

#[test]
fn append_operator_supports_hundreds_of_listeners() {
    let text: String = (0..300).map(|index| format!("listeners += {{ name = l{index} }}\n")).collect();
    assert_eq!(format_leaves(&[("a.conf", &text)])[299], "listeners.299.name=l299@a:300");
}

#[test]
fn syntax_errors_are_reported_once_with_line_and_without_values() {
    let deeply_nested_text = format!("{}a = 1", "a.".repeat(100));
    let cases = [
        ("a { b = 1 }\n}\nc = 2", 2, "has no opening bracket"),
        ("a {\n  b {\n    c = 1\n  d = 2\n}\n", 1, "starts on line 2"),
        ("a = [\n { b = 1\n]", 3, "does not match the `{` on line 2"),
        ("\nurl = jdbc:mysql://u:hunter2/db", 2, "truncated at `//`"),
        ("password = hunter2#x", 1, "starts a comment"),
        ("path = ${HOME}//hunter2", 1, "starts a comment"),
        ("a = 1 b = hunter2", 1, "another setting"),
        ("a: 1 b: hunter2", 1, "another setting"),
        ("a { b = 1 } c { d = 2 }", 1, "another setting"),
        ("password = #hunter2\nuser = bob", 1, "has no value"),
        ("password = a,hunter2\nuser = bob", 1, "key with no value"),
        ("password = hunter2+x", 1, "double quotes"),
        ("password = hunter2@x", 1, "double quotes"),
        ("password = \"hunter2\nb = 1", 1, "not closed"),
        ("password = \"hunter2\\q\"", 1, "backslash"),
        ("password = 'hunter2'", 1, "straight double quotes"),
        ("password = \"hunter2\";", 1, "`;`"),
        ("password = \"${PASSWORD}\"", 1, "not replaced inside quotes"),
        ("steps = [\n{ a = 1 } { b = 2 }]", 2, "comma between"),
        ("values = [\"a\" \"b\"]", 1, "comma between"),
        ("listeners = [\n name = a\n]", 2, "{ } around"),
        ("separator = ,", 1, "value is missing"),
        ("listeners = [{ a = 1 }]\nlisteners = [{ a = 2 }]", 2, "replaces the listeners at"),
        ("listeners = [{ s = [1]\n s += 2 }]", 2, "`+=` does not work"),
        ("\na = ${vars.none} { b = 1 }", 2, "names something that exists"),
        ("a = ${b}, b = ${a}", 1, "depends on itself"),
        ("\ninclude \"none.conf\"", 2, "cannot include"),
        ("include \"a.conf\"", 1, "circular"),
        ("[1]", 1, "is a list"),
        (&deeply_nested_text, 1, "nest"),
    ];
    let failures = cases.iter().filter_map(|(text, line, expected_message)| {
        let errors = load_files(&[("a.conf", text)]).err().unwrap_or_default();
        let is_expected = matches!(&errors[..], [error] if error.location.line == *line && error.to_string().contains(expected_message));
        (!is_expected || format!("{errors:?}").contains("hunter2")).then(|| format!("{text:?} returned {errors:?}"))
    });
    assert_eq!(failures.collect::<Vec<_>>().join("\n"), "");
}

#[test]
fn included_herogi_files_are_not_merged_into_one_listener() {
    let files = [("a.conf", "include \"b.conf\"\ninclude \"c.conf\""), ("b.conf", "name = b"), ("c.conf", "name = c")];
    assert!(load_files(&files).unwrap_err()[0].fix.contains("listeners += { include"));
}

#[test]
fn random_input_does_not_panic() {
    let fragments =
        ["a", "İ", " ", "\n", "=", ":", "+=", "{", "}", "[", "]", ",", "\"", "${a}", "${?b}", "#", "//", "."];
    let mut random = fastrand::Rng::with_seed(7);
    let accepted_inputs = (0..2000).filter(|_| {
        let text: String = (0..random.usize(1..10)).map(|_| fragments[random.usize(..fragments.len())]).collect();
        load_files(&[("a.conf", &format!("a = {text}"))]).is_ok()
    });
    assert!((50..1950).contains(&accepted_inputs.count()));
}
