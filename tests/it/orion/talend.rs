//! The example that replaces the Talend job, run against a real database and a real Keystone.

use serde_json::json;

use super::entities::extract_typed_attributes;
use super::keystone::{Keystone, PASSWORD};
use crate::support::database::{Database, Engine};
use crate::support::environment::TestEnvironment;

fn assert_initial_and_incremental_delivery(server_variable: &str) {
    let server_url = std::env::var(server_variable).expect("the database URL is not set: run scripts/test.sh");
    let (database, keystone) =
        (Database::from_server(Engine::MariaDb, server_url.parse().unwrap()), Keystone::connect_as_admin());
    database.execute_sql(include_str!("../../../conf/examples/talend-orion/spots.sql"));
    let (orion, url) = (keystone.start_protected_orion("domain"), &database.url);
    let environment = TestEnvironment::new(include_str!("../../../conf/examples/talend-orion.conf"))
        .with_env("DB_URL", &format!("jdbc:mysql://127.0.0.1:{}/{}", url.port().unwrap(), database.name))
        .with_env("DB_USER", url.username())
        .with_env("DB_PASSWORD", url.password().unwrap())
        .with_env("ORION_URL", &orion.get_url())
        .with_env("FIWARE_SERVICE", &orion.service)
        .with_env("KEYSTONE_URL", &keystone.get_url())
        .with_env("KEYSTONE_PASSWORD", PASSWORD);
    let check_output = environment
        .run_command(&["check"])
        .assert_exit_code(0)
        .assert_output_contains("issued a token")
        .assert_output_contains("lists its entities");
    assert!(!check_output.get_combined_output().contains("replica"), "{}", check_output.get_combined_output());
    environment.run_once().assert_exit_code(0);

    let (spot, bay) = (&orion.get_entities("/parking/north")["s1"], &orion.get_entities("/parking")["b1"]);
    assert_eq!([&spot["type"], &bay["type"]], ["ParkingSpot", "LoadingBay"]);
    let expected = json!({
        "street": ["TextUnrestricted", "O'Brien Street"], "free": ["Boolean", true], "level": ["Number", 2],
        "price": ["Number", 2.5], "updated_at": ["DateTime", "2026-05-01T10:00:00.000Z"],
        "location": ["geo:json", {"type": "Point", "coordinates": [2.1744, 41.4036]}],
    });
    assert_eq!(extract_typed_attributes(spot), expected);
    let expected = json!({
        "street": ["Text", "Market Square"], "free": ["Boolean", true], "level": ["Number", 0], "price": ["None", null],
        "updated_at": ["DateTime", "2026-05-02T08:30:00.250Z"], "location": ["geo:json", null],
    });
    assert_eq!((extract_typed_attributes(bay), orion.get_write_count()), (expected, 3));

    database.execute_sql("UPDATE spots SET free = TRUE WHERE spot = 's2'");
    environment.run_once().assert_exit_code(0);
    assert_eq!(
        (&orion.get_entities("/parking/south")["s2"]["free"]["value"], orion.get_write_count()),
        (&json!(true), 4)
    );
}

#[test]
fn talend_example_delivers_typed_rows_and_changes_from_mysql() {
    assert_initial_and_incremental_delivery("ROWCAST_TEST_MYSQL");
}

#[test]
fn talend_example_delivers_typed_rows_and_changes_from_mariadb() {
    assert_initial_and_incremental_delivery("ROWCAST_TEST_MARIADB");
}
