//! Each merging value maps to one profile and modifies no other, even if the search index is stale or wrong.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::{NAME_MAPPER, OVERWRITE_SETTING, create_import_environment, read_dead_letter_list};
use crate::support::unomi::Unomi;
use crate::support::wait_until;

const DELETE_COLUMN_SETTING: &str = "hasDeleteColumn = true";

/// Starts a fake whose search index is never refreshed automatically.
fn start_unomi_without_index_refresh() -> Unomi {
    let unomi = Unomi::start_mock();
    unomi.lock_server().index.delay = Duration::MAX;
    unomi
}

#[test]
fn consecutive_rows_with_same_key_create_one_profile() {
    let unomi = Unomi::from_env();
    let csv = "email,name,delete\nJosé@,1,\njose@,2,\nJOSE@,3,\nbob@,1,\nbob@,,true\ncy@,1,\ncy@,,true\ncy@,2,\n";
    create_import_environment(&unomi, &[NAME_MAPPER, OVERWRITE_SETTING, DELETE_COLUMN_SETTING], csv)
        .run_once()
        .assert_exit_code(0);
    let expected = json!([{ "email": "cy@", "firstName": "2" }, { "email": "JOSE@", "firstName": "3" }]);
    assert_eq!(unomi.list_profile_properties(), expected);
}

#[test]
fn numeric_key_is_normalized_before_merging() {
    let unomi = start_unomi_without_index_refresh();
    unomi.create_profile(json!({ "email": "old@", "kids": 9 }));
    unomi.refresh_index();
    let mapper = "mapping { kids = 0, email = 1 }, mergingProperty = kids";
    create_import_environment(&unomi, &[mapper, OVERWRITE_SETTING], "kids,mail\n7,a@\n007,b@\n+7,c@\n09,d@\n")
        .run_once()
        .assert_exit_code(0);
    assert_eq!(unomi.list_profile_properties(), json!([{ "email": "c@", "kids": 7 }, { "email": "d@", "kids": 9 }]));
}

#[test]
fn merging_value_is_treated_as_literal_text() {
    let unomi = Unomi::from_env();
    let emails = ["parameter::x@", "script::1+1@", "İpek@"];
    emails.iter().for_each(|email| _ = unomi.create_profile(json!({ "email": email })));
    unomi.refresh_index();
    let csv = format!("email,name\n{},A\n", emails.join(",A\n"));
    create_import_environment(&unomi, &[NAME_MAPPER, OVERWRITE_SETTING], &csv).run_once().assert_exit_code(0);
    let expected = [2, 0, 1].map(|index| json!({ "email": emails[index], "firstName": "A" }));
    assert_eq!(unomi.list_profile_properties(), json!(expected));
}

#[test]
fn new_profile_id_is_not_predictable_from_email() {
    let (unomi, mut ids) = (Unomi::from_env(), Vec::new());
    for _ in 0..2 {
        create_import_environment(&unomi, &[NAME_MAPPER], "email,name\nann@,Ann\n").run_once().assert_exit_code(0);
        ids.push(unomi.list_profiles()[0]["itemId"].as_str().unwrap().to_owned());
        unomi.send_request(&format!("DELETE /cxs/profiles/{}", ids.last().unwrap()), Value::Null).assert_status(204);
        unomi.refresh_index();
    }
    assert_ne!(ids[0], ids[1]);
}

#[test]
fn row_matching_two_profiles_is_dead_lettered_and_both_are_unchanged() {
    let unomi = Unomi::from_env();
    let duplicate_profiles = json!([{ "email": "ann@", "city": "Bonn" }, { "email": "ann@", "city": "Oslo" }]);
    duplicate_profiles.as_array().unwrap().iter().for_each(|profile| _ = unomi.create_profile(profile.clone()));
    unomi.refresh_index();
    let environment = create_import_environment(
        &unomi,
        &[NAME_MAPPER, OVERWRITE_SETTING, DELETE_COLUMN_SETTING],
        "email,name,delete\nann@,A,\nann@,A,true\n",
    );
    environment.run_once().assert_exit_code(3);
    assert_eq!(
        read_dead_letter_list(&environment).matches("2 profiles have that value, so nothing was changed").count(),
        2
    );
    assert_eq!(unomi.list_profile_properties(), duplicate_profiles);
}

#[test]
fn search_ignoring_condition_modifies_no_profile() {
    let unomi = Unomi::start_mock();
    unomi.create_profile(json!({ "email": "bystander@" }));
    unomi.refresh_index();
    unomi.lock_server().should_ignore_conditions = true;
    let environment = create_import_environment(
        &unomi,
        &[NAME_MAPPER, OVERWRITE_SETTING, DELETE_COLUMN_SETTING],
        "email,name,delete\nann@,A,\nbob@,B,true\n",
    );
    environment.run_once().assert_exit_code(3);
    assert!(read_dead_letter_list(&environment).contains("the search returned a profile with \"bystander@"));
    assert_eq!(unomi.list_profile_properties(), json!([{ "email": "bystander@" }]));
}

#[test]
fn profile_with_changed_merging_value_is_not_modified() {
    let unomi = start_unomi_without_index_refresh();
    let environment = create_import_environment(
        &unomi,
        &[NAME_MAPPER, OVERWRITE_SETTING, DELETE_COLUMN_SETTING],
        "email,name,delete\nann@,Ann,\nbob@,Bob,\n",
    );
    environment.run_once().assert_exit_code(0);
    for (profile, email) in unomi.list_profiles().iter().zip(["was-ann@", "was-bob@"]) {
        unomi.save_profile(profile["itemId"].as_str().unwrap(), json!({ "email": email }));
    }
    environment.write_file("inbox/next.csv", unomi.qualify_emails("email,name,delete\nann@,1,\nann@,2,\nbob@,,true\n"));
    environment.run_once().assert_exit_code(0);
    let expected = [("ann@", "2"), ("was-ann@", "Ann"), ("was-bob@", "Bob")];
    assert_eq!(
        unomi.list_profile_properties(),
        json!(expected.map(|(email, name)| json!({ "email": email, "firstName": name })))
    );
}

#[test]
fn update_follows_profile_merged_into_master() {
    let unomi = start_unomi_without_index_refresh();
    let environment = create_import_environment(&unomi, &[NAME_MAPPER, OVERWRITE_SETTING], "email,name\nann@,1\n");
    environment.run_once().assert_exit_code(0);
    let imported_id = unomi.list_profiles()[0]["itemId"].as_str().unwrap().to_owned();
    let master_id = unomi.create_profile(json!({ "email": "ann@", "city": "Oslo" }));
    unomi.refresh_index();
    unomi.lock_server().merge_profile(&imported_id, &master_id);
    environment.write_file("inbox/next.csv", unomi.qualify_emails("email,name\nann@,2\n"));
    environment.run_once().assert_exit_code(0);
    assert_eq!(unomi.list_profile_properties(), json!([{ "email": "ann@", "city": "Oslo", "firstName": "2" }]));
}

#[test]
fn kills_during_repeated_keys_leave_one_correct_profile_per_key() {
    let unomi = start_unomi_without_index_refresh();
    unomi.lock_server().delay = Duration::from_millis(5);
    let (mut rng, mut csv, mut expected_profiles) =
        (fastrand::Rng::with_seed(8), "email,name,delete\n".to_owned(), BTreeMap::new());
    for row in 0..3000 {
        let (key, should_delete) = (row / 4 + rng.usize(..3), rng.usize(..8) == 0);
        let email = format!("{}{key:04}@", if rng.bool() { "user" } else { "USER" });
        csv += &format!("{email},{row},{should_delete}\n");
        expected_profiles
            .insert(key, (!should_delete).then(|| json!({ "email": email, "firstName": row.to_string() })));
    }
    let environment = create_import_environment(&unomi, &[NAME_MAPPER, OVERWRITE_SETTING, DELETE_COLUMN_SETTING], &csv);
    for _ in 0..5 {
        let initial_write_count = unomi.lock_server().write_count;
        let agent = environment.start_agent();
        wait_until("200 more profiles are written", || unomi.lock_server().write_count >= initial_write_count + 200);
        agent.kill_process();
    }
    assert!(environment.resolve_path("inbox/contacts.csv").exists(), "the import finished before the last kill");
    environment.run_once().assert_exit_code(0);
    assert_eq!(unomi.list_profile_properties(), expected_profiles.into_values().flatten().collect::<Value>());
}
