//! The combinations that run every behavior. Each differs from the baseline (SQLite, `http`, the local store) in one
//! component, so the test count is the sum of the components and not their product.

use std::collections::BTreeSet;

use regex::Regex;

use super::behaviors;
use super::fixture::TargetFixture;
use super::scenario::Scenario;
use super::sources::{DirectorySource, SegmentSource, TableSource};
use super::stores::LocalStore;
use super::targets::{EventsTarget, FileTarget, HttpTarget, OrionTarget, UnomiTarget};
use crate::files::fixtures::DirectoryKind;
use crate::shared_state::cluster::StateDatabase;
use crate::support::database::Engine;
use crate::support::environment::TestEnvironment;
use crate::support::rows::build_rows_listener;

/// Generates the module `$name`, with one test for each behavior.
macro_rules! test_behaviors {
    ($name:ident: $source:expr, $target:expr, $store:expr) => {
        test_behaviors!($name: Scenario::new(Box::new($source), Box::new($target), Box::new($store)) =>
            every_row_is_delivered,
            restart_sends_only_new_rows,
            kill_loses_no_rows,
            target_outage_loses_no_rows,
            rejected_row_is_dead_lettered_and_replayed,
            check_and_preview_change_nothing,
            versions_of_key_end_at_last_version
        );
    };
    ($name:ident: $scenario:expr => $($behavior:ident),+) => {
        mod $name {
            use super::*;
            $(#[test]
            fn $behavior() {
                behaviors::$behavior($scenario);
            })+
        }
    };
}

macro_rules! test_sources {
    ($($name:ident: $source:expr,)+) => {
        $(test_behaviors!($name: $source, HttpTarget::new(), LocalStore);)+
    };
}

macro_rules! test_targets {
    ($($name:ident: $target:expr,)+) => {
        $(test_behaviors!($name: TableSource::new(Engine::Sqlite), $target, LocalStore);)+

        fn create_target_fixtures() -> Vec<Box<dyn TargetFixture>> {
            vec![$(Box::new($target)),+]
        }
    };
}

// `http_target` is the baseline, which covers the SQLite source and the local store.
test_targets! {
    events_target: EventsTarget::new(),
    http_target: HttpTarget::new(),
    file_target: FileTarget::new(),
    orion_target: OrionTarget::new(),
    unomi_target: UnomiTarget::new(),
}

test_sources! {
    local_source: DirectorySource::new(DirectoryKind::Local),
    ftp_source: DirectorySource::new(DirectoryKind::Ftp),
    sftp_source: DirectorySource::new(DirectoryKind::Sftp),
    postgres_source: TableSource::new(Engine::Postgres),
    mariadb_source: TableSource::new(Engine::MariaDb),
    mysql_source: TableSource::new(Engine::MySql),
    sql_server_source: TableSource::new(Engine::SqlServer),
    unomi_source: SegmentSource::new(),
}

test_behaviors!(postgres_store: TableSource::new(Engine::Sqlite), HttpTarget::new(), StateDatabase::new());

/// The error for an unknown `type` lists the registered types.
#[test]
fn every_registered_target_type_has_fixture() {
    let environment = TestEnvironment::new(&build_rows_listener("target.type = unregistered"));
    let output = environment.run_command(&["check", "--offline"]).assert_exit_code(2).get_combined_output();
    let (_, type_list) = output.split_once("use one of ").unwrap_or_else(|| panic!("no list of types in {output}"));
    let registered_types: BTreeSet<String> = type_list.lines().next().unwrap().split(", ").map(String::from).collect();

    let type_pattern = Regex::new(r"type = ([\w-]+)").unwrap();
    let get_type =
        |target: Box<dyn TargetFixture>| type_pattern.captures(&target.build_settings()).unwrap()[1].to_owned();
    let tested_types: BTreeSet<String> = create_target_fixtures().into_iter().map(get_type).collect();
    assert_eq!(tested_types, registered_types, "each registered target type needs a line in `test_targets!`");
}
