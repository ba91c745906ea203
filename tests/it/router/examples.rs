//! Runs conf/examples/unomi-router, whose JSON follows the format in the Unomi router's README.

use super::*;
use crate::files::list_file_names;

fn create_example_environment(unomi: &Unomi) -> TestEnvironment {
    TestEnvironment::new(include_str!("../../../conf/examples/unomi-router.conf"))
        .with_env("ROUTER_LISTEN", "127.0.0.1:0")
        .with_env("ROUTER_PASSWORD", PASSWORD)
        .with_env("UNOMI_URL", &format!("http://127.0.0.1:{}", unomi.port))
        .with_env("UNOMI_PASSWORD", &unomi.password)
}

#[test]
fn import_example_creates_profiles_and_overwrites_only_listed_properties() {
    let unomi = Unomi::from_env();
    unomi.create_profile(json!({ "email": "ada@", "firstName": "A.", "city": "Paris" }));
    unomi.refresh_index();
    let environment = create_example_environment(&unomi);
    let contacts = include_str!("../../../conf/examples/unomi-router/contacts.csv");
    environment.write_file("unomi-router/files/in/contacts.csv", contacts.replace("example.com", &unomi.domain));
    let (_agent, client) = RouterClient::start_agent(&environment);
    let posted_config = include_str!("../../../conf/examples/unomi-router/import.json");
    let saved_config = client
        .send_request(&format!("POST {IMPORTS_PATH}"), &[JSON_HEADER], posted_config)
        .assert_status(200)
        .parse_json();
    let posted_config: Value = serde_json::from_str(posted_config).unwrap();
    posted_config
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(field, value)| assert_eq!(saved_config[field], *value, "{field}"));

    let stored_config = client.wait_for_executions(1, IMPORTS_PATH, "contacts-in");
    assert_eq!(
        (extract_row_counts(&stored_config["executions"][0]), &stored_config["status"]),
        ([2, 2, 0], &json!("SUCCESS"))
    );
    let expected = json!([
        { "email": "ada@", "firstName": "Ada", "lastName": "Lovelace", "city": "Paris" },
        { "email": "grace@", "firstName": "Grace", "lastName": "Hopper, Jr.", "city": "New York" },
    ]);
    assert_eq!(unomi.list_profile_properties(), expected);
    wait_until("the file is moved", || environment.resolve_path("unomi-router/files/in/.done/contacts.csv").exists());
}

#[test]
fn export_example_writes_segment_to_date_named_file() {
    let unomi = Unomi::from_env();
    let segment = unomi.create_segment();
    unomi.create_profile(json!({ "email": "grace@", "firstName": "Grace", "lastName": "Hopper, Jr." }));
    unomi.refresh_index();
    let environment = create_example_environment(&unomi);
    let (_agent, client) = RouterClient::start_agent(&environment);
    let posted_config = include_str!("../../../conf/examples/unomi-router/export.json");
    client
        .send_request(
            &format!("POST {EXPORTS_PATH}"),
            &[JSON_HEADER],
            &posted_config.replace("\"contacts\"", &format!("{segment:?}")),
        )
        .assert_status(200);

    let stored_config = client.wait_for_executions(1, EXPORTS_PATH, "contacts-out");
    assert_eq!(
        (&stored_config["executions"][0]["extractedProfiles"], &stored_config["status"]),
        (&json!(1), &json!("SUCCESS"))
    );
    let find_output_file = || {
        list_file_names(environment.resolve_path("unomi-router/files/out"))
            .into_iter()
            .find(|name| !name.starts_with('.'))
    };
    wait_until("the output file exists", || find_output_file().is_some());
    let name = find_output_file().unwrap();
    assert!(regex::Regex::new(r"^profiles-export-\d{12}\.csv$").unwrap().is_match(&name), "{name}");
    assert_eq!(
        environment.read_file(&format!("unomi-router/files/out/{name}")),
        unomi.qualify_emails("Grace,\"Hopper, Jr.\",grace@\n")
    );
}
