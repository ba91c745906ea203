//! Import of row values as Unomi profile properties.

use serde_json::json;

use super::{NAME_MAPPER, OVERWRITE_SETTING, build_config, create_import_environment, read_dead_letter_list};
use crate::support::environment::TestEnvironment;
use crate::support::unomi::Unomi;

#[test]
fn values_are_converted_to_registered_property_types() {
    let unomi = Unomi::from_env();
    let types = [("rcPoints", "long", false), ("rcVip", "boolean", false), ("rcHome", "set", false)];
    for (id, value_type, multivalued) in [("rcTags", "string", true), ("rcSizes", "integer", true)].iter().chain(&types)
    {
        unomi.register_property_type(id, value_type, *multivalued);
    }
    let mapper = r#"mapping { email = 0, firstName = "First name", age = 2, birthDate = 3, rcPoints = 4, rcVip = 5
                              rcTags = 6, rcSizes = 7, rcHome = 8, company { type = static, value = Acme } }
                    mergingProperty = email, multiValueSeparator = ";", multiValueDelimiter = "[]""#;
    let csv = "mail,First name,age,born,points,vip,tags,sizes,home\n\
               ann@,\"Ann \"\"A\"\";\nO'Brien\",034,1990-2-3,9007199254740993,TRUE,[a; b[1];],38;40,\"{\"\"floor\"\":2}\"\n\
               bob@,,,2001-02-03 04:05,,no,,[],\n";
    create_import_environment(&unomi, &[mapper], csv).run_once().assert_exit_code(0);
    let ann = json!({
        "email": "ann@", "firstName": "Ann \"A\";\nO'Brien", "age": 34, "birthDate": "1990-02-03", "company": "Acme",
        "rcPoints": 9_007_199_254_740_993_i64, "rcVip": true, "rcTags": ["a", "b[1]"], "rcSizes": [38, 40],
        "rcHome": { "floor": 2 },
    });
    let bob = json!({
        "email": "bob@", "firstName": "", "birthDate": "2001-02-03T04:05:00Z", "company": "Acme",
        "rcVip": false, "rcTags": [], "rcSizes": [],
    });
    assert_eq!(unomi.list_profile_properties(), json!([ann, bob]));
    assert_eq!(unomi.list_profiles()[0]["scope"], "integration");
}

#[test]
fn invalid_row_is_dead_lettered_with_reason_and_other_rows_are_delivered() {
    let unomi = Unomi::from_env();
    let mapper = "mapping { age = 0, email = 1, birthDate = 2 }, mergingProperty = email, hasDeleteColumn = true";
    let csv = "age,mail,born,delete\nold,a@,,\n2147483648,b@,,\n1,c@,03/02/1990,\n2,,,\n3,e@,,1\n,f@,,false\n";
    let environment = create_import_environment(&unomi, &[mapper], csv);
    environment.run_once().assert_exit_code(3);
    assert_eq!(unomi.list_profile_properties(), json!([{ "email": "f@" }]));
    let dead_letter_list = read_dead_letter_list(&environment);
    for reason in [
        "the property \"age\" has the value \"old\", which is not an integer",
        "has the value \"2147483648\", which is not an integer of at most 32 bits",
        "the property \"birthDate\" has the value \"03/02/1990\", which is not a time",
        "the merging property email is empty (column \"mail\")",
        "the column \"delete\" contains \"1\", which is not true, false or empty",
    ] {
        assert!(dead_letter_list.contains(reason), "{reason}: {dead_letter_list}");
    }
}

#[test]
fn existing_profile_is_updated_according_to_overwrite_settings() {
    let mapper = "mapping { email = 0, firstName = 1, lastName = 2, kids = 3 }, mergingProperty = email";
    let first_name_setting = "propertiesToOverwrite = [firstName]";
    let original_properties =
        json!({ "email": "ann@", "firstName": "Ann", "lastName": "Lee", "kids": 1, "city": "Oslo" });
    let renamed_properties =
        json!({ "email": "ann@", "firstName": "Anna", "lastName": "Lee", "kids": 1, "city": "Oslo" });
    let replaced_properties = json!({ "email": "ANN@", "firstName": "Anna", "lastName": "Berg", "city": "Oslo" });
    for (settings, expected_properties) in [
        (["", first_name_setting], &original_properties),
        ([OVERWRITE_SETTING, first_name_setting], &renamed_properties),
        ([OVERWRITE_SETTING, "propertiesToOverwrite = []"], &replaced_properties),
    ] {
        let unomi = Unomi::from_env();
        let id = unomi.create_profile(original_properties.clone());
        unomi.refresh_index();
        let csv = "mail,first,last,kids\nANN@,Anna,Berg,\nbob@,Bob,Ray,2\n";
        let expected_summary =
            if expected_properties == &original_properties { "2 rows sent (1 skipped) in" } else { "2 rows sent in" };
        create_import_environment(&unomi, &[mapper, settings[0], settings[1]], csv)
            .run_once()
            .assert_exit_code(0)
            .assert_output_contains(expected_summary);
        let bob = json!({ "email": "bob@", "firstName": "Bob", "lastName": "Ray", "kids": 2 });
        assert_eq!(unomi.list_profile_properties(), json!([expected_properties, bob]), "{settings:?}");
        assert_eq!(unomi.list_profiles()[0]["itemId"], id);
    }
}

#[test]
fn delete_column_deletes_profile() {
    let unomi = Unomi::from_env();
    for email in ["ann@", "bob@"] {
        unomi.create_profile(json!({ "email": email }));
    }
    unomi.refresh_index();
    let mapper = "mapping { email = 0, age = 1 }, mergingProperty = email, hasDeleteColumn = true";
    let environment =
        create_import_environment(&unomi, &[mapper], "mail,age,delete\nann@,not read,True\nbob@,1,\nnobody@,1,true\n");
    environment.run_once().assert_exit_code(0);
    assert_eq!(unomi.list_profile_properties(), json!([{ "email": "bob@" }]));

    environment.write_file("inbox/short.csv", unomi.qualify_emails("mail,age\nbob@,true\n"));
    environment
        .run_once()
        .assert_exit_code(3)
        .assert_output_contains("there is no delete column, since the last column is mapped to \"age\"");
    assert_eq!(unomi.list_profile_properties(), json!([{ "email": "bob@" }]));
}

#[test]
fn unchanged_row_causes_no_write() {
    let unomi = Unomi::start_mock();
    let csv = "email,name\nann@,Ann\nann@,Ann\n";
    create_import_environment(&unomi, &[NAME_MAPPER, OVERWRITE_SETTING], csv).run_once().assert_exit_code(0);
    assert_eq!(unomi.lock_server().write_count, 1);
}

#[test]
fn check_and_preview_write_nothing_and_unknown_property_is_reported() {
    let unomi = Unomi::from_env();
    let environment = create_import_environment(&unomi, &[NAME_MAPPER], "email,name\nann@,Ann\n");
    environment
        .run_command(&["check"])
        .assert_exit_code(0)
        .assert_output_contains("every mapped property has a type")
        .assert_output_contains("is skipped");
    let previewed_profiles = environment.run_command(&["preview"]).assert_exit_code(0).parse_json_lines();
    assert_eq!(
        previewed_profiles,
        [json!({ "properties": { "email": unomi.qualify_emails("ann@"), "firstName": "Ann" } })]
    );

    environment.write_config(&build_config(
        &unomi.build_target_block(""),
        "",
        &[&NAME_MAPPER.replace("firstName", "firstname")],
    ));
    for output in [environment.run_command(&["check"]), environment.run_once()] {
        output
            .assert_exit_code(1)
            .assert_output_contains("Unomi has no profile property \"firstname\"")
            .assert_output_contains("map \"firstName\"");
    }
    let birth_date_mapper = "mapping { birthDate = name }, mergingProperty = birthDate";
    environment.write_config(&build_config(&unomi.build_target_block(""), "", &[birth_date_mapper]));
    environment
        .run_command(&["check"])
        .assert_exit_code(1)
        .assert_output_contains("profiles cannot be merged on \"birthDate\"");
    assert_eq!(unomi.list_profile_properties(), json!([]));
    assert!(environment.resolve_path("inbox/contacts.csv").exists());
}

#[test]
fn all_import_configuration_errors_are_reported() {
    let target = "target { type = unomi, url = \"http://127.0.0.1:1\" }\n";
    let mapper = "mapping { email = mail }, mergingProperty = mail, propertiesToOverwrite = [city]
                  multiValueSeparator = \"\", multiValueDelimiter = \"[\"";
    let environment = TestEnvironment::new(&build_config(target, "", &[mapper, OVERWRITE_SETTING]));
    (environment.run_command(&["check", "--offline"]).assert_exit_code(2))
        .assert_output_contains("add `user = karaf`")
        .assert_output_contains("mergingProperty: the property \"mail\" is not mapped")
        .assert_output_contains("propertiesToOverwrite[0]: the property \"city\" is not mapped")
        .assert_output_contains("multiValueSeparator: is empty")
        .assert_output_contains("use two characters");
}
