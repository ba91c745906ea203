//! The Unomi import and export, against a fake server unless `ROWCAST_TEST_UNOMI` specifies a real one.

mod contract;
mod export;
mod faults;
mod import;
mod merging;

use crate::support::environment::TestEnvironment;
use crate::support::unomi::Unomi;

/// Maps columns by header name, and merges profiles on `email`.
const NAME_MAPPER: &str = "mapping { email = email, firstName = name }, mergingProperty = email";
const OVERWRITE_SETTING: &str = "overwriteExistingProfiles = true";

fn build_config(target: &str, listener_settings: &str, mapper: &[&str]) -> String {
    let mapper = mapper.join("\n");
    format!(
        "name = contacts\ninputPath = inbox\narchivePath = done\n{listener_settings}\n{target}profile-mapper {{\n{mapper}\n}}"
    )
}

/// Creates an environment with `csv` in its input directory, after appending the test's domain to each email address.
fn create_import_environment(unomi: &Unomi, mapper: &[&str], csv: &str) -> TestEnvironment {
    let environment = TestEnvironment::new(&build_config(&unomi.build_target_block(""), "hasHeader = true", mapper));
    environment.write_file("inbox/contacts.csv", unomi.qualify_emails(csv));
    environment
}

/// Returns the output of `dead-letters list`.
fn read_dead_letter_list(environment: &TestEnvironment) -> String {
    environment.run_command(&["dead-letters", "list"]).assert_exit_code(0).stdout
}
