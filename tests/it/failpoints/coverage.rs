//! Every failpoint in the source has a crash test. A sweep fails unless its failpoints fire, so a name suffices.

use std::collections::BTreeSet;
use std::path::Path;

use crate::support::fixture::list_files;

/// Returns the lines of the Rust files in `directory`, without comments.
fn read_code(directory: &str) -> String {
    let paths = list_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join(directory));
    let rust_paths = paths.iter().filter(|path| path.extension().is_some_and(|extension| extension == "rs"));
    let text: String = rust_paths.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect()
}

#[test]
fn every_failpoint_has_unique_name_and_crash_test() {
    let (source_code, test_code) = (read_code("src"), read_code("tests/it/failpoints"));
    let mut names = BTreeSet::new();
    for invocation in source_code.split("check_failpoint!").skip(1) {
        let name = invocation.split('"').nth(1).unwrap();
        assert!(names.insert(name), "two failpoints are named {name}");
        assert!(test_code.contains(&format!("\"{name}\"")), "no crash test sweeps the failpoint {name}");
    }
    assert!(!names.is_empty());
}
