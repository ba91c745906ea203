//! Soak tests for stateful targets, whose final state must equal the result of applying the rows in source order.

use std::time::Duration;

use super::{create_fault_injector, get_kill_count, run_kill_loop};
use crate::support::environment::TestEnvironment;
use crate::support::orion::Orion;
use crate::support::unomi::Unomi;

/// The number of consecutive rows per key. Versions are numbered from 0.
const VERSIONS_PER_KEY: usize = 3;

fn create_environment(settings: &str) -> TestEnvironment {
    TestEnvironment::new(&format!("name = rows, interval = 100 ms, inputPath = in, archivePath = archive\n{settings}"))
}

fn write_input_file(environment: &TestEnvironment, run_index: usize, row_count: usize, domain: &str) {
    let format_row = |row: usize| format!("k{}@{domain},{}\n", row / VERSIONS_PER_KEY, row % VERSIONS_PER_KEY);
    let rows: String = (run_index * row_count..(run_index + 1) * row_count).map(format_row).collect();
    environment.write_file(&format!("in/{run_index:04}.csv"), format!("key,version\n{rows}"));
}

#[test]
fn orion_entities_reach_last_version_despite_kills() {
    const ROWS_PER_FILE: usize = 1500;
    let orion = Orion::start_mock();
    orion.set_interceptor(create_fault_injector());
    orion.set_delay(Duration::from_millis(20));
    let environment = create_environment(
        &(orion.build_target_block("batch.size = 20") + "entity-mapper.id { type = name, value = key }"),
    );
    run_kill_loop(
        &environment,
        2 * ROWS_PER_FILE,
        || orion.get_write_count(),
        |run_index| write_input_file(&environment, run_index, ROWS_PER_FILE, "example.com"),
    );
    environment.run_once().assert_exit_code(0);
    let entities = orion.get_entities("/");
    assert_eq!(entities.len(), get_kill_count() * ROWS_PER_FILE / VERSIONS_PER_KEY);
    let stale_entities: Vec<_> = entities.values().filter(|entity| entity["version"]["value"] != "2").collect();
    assert!(stale_entities.is_empty(), "{} entities are stale, such as {}", stale_entities.len(), stale_entities[0]);
    println!("{} kills, {} entities, each at its last version", get_kill_count(), entities.len());
}

#[test]
fn unomi_profiles_reach_last_version_despite_kills() {
    const ROWS_PER_FILE: usize = 150;
    let unomi = Unomi::start_mock();
    unomi.lock_server().set_interceptor(create_fault_injector());
    unomi.lock_server().delay = Duration::from_millis(5);
    let mapper = "profile-mapper { mapping { email = key, firstName = version }
        mergingProperty = email, overwriteExistingProfiles = true }";
    let environment = create_environment(&(unomi.build_target_block("") + mapper));
    run_kill_loop(
        &environment,
        2 * ROWS_PER_FILE,
        || unomi.lock_server().write_count,
        |run_index| write_input_file(&environment, run_index, ROWS_PER_FILE, &unomi.domain),
    );
    environment.run_once().assert_exit_code(0);
    unomi.lock_server().set_interceptor(|_| None);
    let profiles = unomi.list_profiles();
    assert_eq!(profiles.len(), get_kill_count() * ROWS_PER_FILE / VERSIONS_PER_KEY);
    let stale_profiles: Vec<_> = profiles.iter().filter(|profile| profile["properties"]["firstName"] != "2").collect();
    assert!(stale_profiles.is_empty(), "{} profiles are stale, such as {}", stale_profiles.len(), stale_profiles[0]);
    println!("{} kills, {} profiles, each once and at its last version", get_kill_count(), profiles.len());
}
