//! The `orion` target.

mod batches;
mod contract;
mod entities;
mod keystone;
mod talend;

use crate::support::environment::TestEnvironment;
use crate::support::orion::Orion;

const ID_MAPPER: &str = "id { type = name, value = id }";

fn build_config(target: &str, mapper: &str) -> String {
    format!(
        "name = spots\ninterval = 100 ms\ninputPath = in\narchivePath = archive\n{target}\nentity-mapper {{\n{mapper}\n}}\n"
    )
}

/// Creates an environment whose listener sends the rows of `csv` to `orion`.
fn create_environment(orion: &Orion, settings: &str, mapper: &str, csv: &str) -> TestEnvironment {
    let environment = TestEnvironment::new(&build_config(&orion.build_target_block(settings), mapper));
    environment.write_file("in/rows.csv", csv);
    environment
}
