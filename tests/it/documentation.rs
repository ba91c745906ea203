//! Checks the documentation against the code: the reference is complete, examples load, and links resolve.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use regex::Regex;

use crate::support::environment::{CommandOutput, TestEnvironment};
use crate::support::fixture::list_files;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const EXAMPLE_TARGET: &str = "src/targets/example.rs";

/// The arguments of `.get("...")` calls in `src` that are not configuration keys.
const NON_CONFIGURATION_KEYS: [&str; 1] = ["x-subject-token"];

static CODE_BLOCK: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"(?ms)^ *```.*?^ *```$"));
static CODE_SPAN: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"`([^`]+)`"));
static VARIABLE: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"\$\{([A-Z_]+)\}"));

/// A complete configuration.
struct Example {
    location: String,
    config: String,
}

fn compile_regex(pattern: &str) -> Regex {
    Regex::new(pattern).unwrap()
}

/// Returns the text of the first capture group of each match.
fn find_captures<'a>(regex: &Regex, text: &'a str) -> Vec<&'a str> {
    regex.captures_iter(text).map(|captures| captures.get(1).unwrap().as_str()).collect()
}

/// `directory` is relative to the repository, and is searched recursively.
fn list_files_with_extension(directory: &str, extension: &str) -> Vec<PathBuf> {
    let mut paths = list_files(&Path::new(ROOT).join(directory));
    paths.retain(|path| path.extension().is_some_and(|actual| actual == extension));
    assert!(!paths.is_empty(), "{directory} has no .{extension} file");
    paths
}

fn read_text(path: &Path) -> String {
    fs::read_to_string(path).unwrap()
}

/// Returns a Markdown page without its fenced code blocks.
fn read_prose(page: &Path) -> String {
    CODE_BLOCK.replace_all(&read_text(page), "").into_owned()
}

fn format_path(path: &Path) -> String {
    path.strip_prefix(ROOT).unwrap().display().to_string()
}

/// Returns the inline code of the reference. A name that appears only in an example is not documented.
fn list_reference_spans() -> Vec<String> {
    let prose: String = list_files_with_extension("docs/reference", "md").iter().map(|page| read_prose(page)).collect();
    find_captures(&CODE_SPAN, &prose).into_iter().map(str::to_owned).collect()
}

#[track_caller]
fn assert_no_failures(description: &str, failures: &[String]) {
    assert!(failures.is_empty(), "{description}:\n{}", failures.join("\n"));
}

/// Completes a fragment. `scope` is the word after `hocon` in its code fence, and is empty for a complete file.
fn build_config(scope: &str, fragment: &str) -> String {
    let supply_default = |keys: &[&str], default: &'static str| {
        let is_set = |line: &str| line.split([' ', '.']).next().is_some_and(|key| keys.contains(&key));
        if fragment.lines().any(is_set) { "" } else { default }
    };
    match scope {
        "" | "agent" => fragment.to_owned(),
        "listener" => format!(
            "listeners += {{\n{fragment}{}{}{}}}\n",
            supply_default(&["name"], "name = example\n"),
            supply_default(&["inputPath", "source", "connection", "segment"], "inputPath = in\narchivePath = out\n"),
            supply_default(&["target"], "target { type = http, url = \"http://127.0.0.1:9/rows\" }\n"),
        ),
        "step" => build_config("listener", &format!("steps = [{{\n{}}}]\n", indent_lines(fragment))),
        "target" => {
            let target_type = supply_default(&["type"], "type = http\n");
            let url = supply_default(&["url"], "url = \"http://127.0.0.1:9/rows\"\n");
            build_config("listener", &format!("target {{\n{}{target_type}{url}}}\n", indent_lines(fragment)))
        }
        _ => panic!("```hocon {scope}: the scope must be agent, listener, step or target"),
    }
}

fn indent_lines(text: &str) -> String {
    text.lines().map(|line| format!("  {line}\n")).collect()
}

/// Returns the `hocon` blocks of README.md and docs/, and the files of conf/.
fn list_examples() -> Vec<Example> {
    let hocon_block = compile_regex(r"(?ms)^ *```hocon ?(\w*)\n(.*?)^ *```");
    let mut examples = Vec::new();
    for page in list_files_with_extension("docs", "md").into_iter().chain([Path::new(ROOT).join("README.md")]) {
        let text = read_text(&page);
        examples.extend(hocon_block.captures_iter(&text).map(|block| Example {
            location: format!("{}:{}", format_path(&page), text[..block.get_match().start()].lines().count() + 1),
            config: build_config(&block[1], &block[2]),
        }));
    }
    assert!(!examples.is_empty(), "no page has a hocon block");
    let files = list_files_with_extension("conf", "conf");
    examples.extend(files.iter().map(|file| Example { location: format_path(file), config: read_text(file) }));
    // A binary without the feature rejects these examples by design.
    examples.retain(|example| cfg!(feature = "kafka") || !example.config.contains("brokers"));
    examples
}

/// Runs `check --offline` with every required variable set. Examples name public hosts, so it runs without a network.
fn run_offline_check(config: &str) -> CommandOutput {
    let environment = TestEnvironment::new(config);
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net"]).arg(&environment.binary).args(["check", "--offline"]);
    command.current_dir(environment.get_root()).env_clear();
    command.envs(find_captures(&VARIABLE, config).into_iter().map(|name| (name, "example-secret-value")));
    CommandOutput::from_command(&mut command)
}

/// Returns the keys that the source reads by a literal name.
fn find_literal_keys() -> BTreeSet<String> {
    let key_access = compile_regex(r#"\.get\(\s*"([\w-]+)"\s*\)"#);
    let mut keys = BTreeSet::new();
    let is_test_code = |file: &Path| file.ends_with("tests.rs") || file.ends_with(EXAMPLE_TARGET);
    for file in list_files_with_extension("src", "rs").iter().filter(|file| !is_test_code(file)) {
        let text = read_text(file);
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        keys.extend(find_captures(&key_access, code).into_iter().map(str::to_owned));
    }
    keys.retain(|key| !NON_CONFIGURATION_KEYS.contains(&key.as_str()));
    keys
}

/// Returns the keys of each block that an example has, including those that the source reads through a variable.
/// The error for an unknown key lists them, so one is inserted into every block.
fn find_accepted_keys() -> BTreeSet<String> {
    let (block_start, key_list) = (compile_regex(r"[ \[]\{\s"), compile_regex(r"the keys known here are ([\w, -]+)"));
    let mut keys = BTreeSet::new();
    for example in list_examples() {
        let config = block_start.replace_all(&example.config, "${0}zzzzzzzz = 1, ");
        let output = run_offline_check(&format!("zzzzzzzz = 1\n{config}")).get_combined_output();
        keys.extend(find_captures(&key_list, &output).iter().flat_map(|list| list.split(", ")).map(str::to_owned));
    }
    keys
}

#[test]
fn reference_has_every_configuration_key() {
    let (literal_keys, accepted_keys) = (find_literal_keys(), find_accepted_keys());
    assert!(literal_keys.contains("sliderColumn"), "the source scan is outdated: {literal_keys:?}");
    for key in ["split-csv", "exclude", "oauth2"] {
        assert!(accepted_keys.contains(key), "no unknown key error lists `{key}`: {accepted_keys:?}");
    }
    let spans = list_reference_spans();
    let key_paths = spans.iter().filter_map(|span| span.split(' ').next());
    let documented_keys: BTreeSet<&str> = key_paths.flat_map(|path| path.split('.')).collect();
    let missing_keys = literal_keys.union(&accepted_keys).filter(|key| !documented_keys.contains(key.as_str()));
    assert_no_failures("keys that are missing from docs/reference", &missing_keys.cloned().collect::<Vec<_>>());
}

#[test]
fn reference_has_every_command_and_option() {
    let (environment, spans) = (TestEnvironment::new(""), list_reference_spans());
    let is_documented = |name: &str| spans.iter().any(|span| format!("{span} ").starts_with(&format!("{name} ")));
    let option_line = compile_regex(r"(?m)^ +(-[\w-]+(?:, --[\w-]+)?)");
    let command_list = compile_regex(r"(?m)^Commands:\n((?:  .*\n)+)");
    let (mut pending_commands, mut names) = (vec!["rowcast".to_owned()], BTreeSet::new());
    while let Some(command) = pending_commands.pop() {
        let arguments: Vec<&str> = command.split(' ').skip(1).chain(["-h"]).collect();
        let usage = environment.run_command(&arguments).assert_exit_code(0).stdout;
        names.extend(find_captures(&option_line, &usage).iter().flat_map(|line| line.split(", ")).map(str::to_owned));
        let command_lines = find_captures(&command_list, &usage).into_iter().flat_map(str::lines);
        let subcommands = command_lines.filter_map(|line| line.split_whitespace().next());
        pending_commands.extend(subcommands.filter(|name| *name != "help").map(|name| format!("{command} {name}")));
        names.insert(command);
    }
    assert!(names.contains("rowcast offsets set") && names.contains("--offline"), "the usage has changed: {names:?}");
    let missing_names: Vec<String> = names.into_iter().filter(|name| !is_documented(name)).collect();
    assert_no_failures("commands and options that are missing from docs/reference", &missing_names);
}

#[test]
fn every_example_configuration_loads() {
    let check_example = |example: Example| {
        let output = run_offline_check(&example.config);
        (output.exit_code != 0).then(|| format!("{}: {}", example.location, output.get_combined_output()))
    };
    let failures: Vec<String> = list_examples().into_iter().filter_map(check_example).collect();
    assert_no_failures("examples that do not load", &failures);
}

/// Returns the anchors that GitHub derives from the headings of `page`.
fn list_anchors(page: &Path) -> BTreeSet<String> {
    let mut anchors = BTreeSet::new();
    for heading in read_prose(page).lines().filter(|line| line.starts_with('#')) {
        let mut name = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        name.retain(|character| character.is_alphanumeric() || "-_".contains(character));
        let (mut anchor, mut repeat_count) = (name.clone(), 0);
        while !anchors.insert(anchor) {
            repeat_count += 1;
            anchor = format!("{name}-{repeat_count}");
        }
    }
    anchors
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let top_level_files = fs::read_dir(ROOT).unwrap().map(|entry| entry.unwrap().path());
    let directories = ["benches", "conf", "docs", "packaging", "patches", "scripts", "src", "tests"];
    let files = top_level_files.chain(directories.iter().flat_map(|name| list_files(&Path::new(ROOT).join(name))));
    let link_target = compile_regex(r"\]\(([^)\s:]+)\)");
    let (mut link_count, mut failures) = (0, Vec::new());
    for page in files.filter(|file| file.extension().is_some_and(|extension| extension == "md")) {
        for link in find_captures(&link_target, &CODE_SPAN.replace_all(&read_prose(&page), "")) {
            link_count += 1;
            let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
            let destination = if path.is_empty() { page.clone() } else { page.parent().unwrap().join(path) };
            if !destination.exists() || !(anchor.is_empty() || list_anchors(&destination).contains(anchor)) {
                failures.push(format!("{}: {link}", format_path(&page)));
            }
        }
    }
    assert!(link_count > 0, "no page has a relative link");
    assert_no_failures("broken links", &failures);
}

#[test]
fn contributing_guide_shows_the_compiled_example_target() {
    let [guide, code] = ["CONTRIBUTING.md", EXAMPLE_TARGET].map(|name| read_text(&Path::new(ROOT).join(name)));
    assert!(guide.contains(&format!("```rust\n{code}```")), "copy {EXAMPLE_TARGET} to CONTRIBUTING.md");
}
