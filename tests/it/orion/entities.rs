//! Mapping of rows to Orion entities with `entity-mapper`.

use serde_json::{Value, json};

use super::{ID_MAPPER, build_config, create_environment};
use crate::support::environment::TestEnvironment;
use crate::support::orion::Orion;
use crate::support::rows::{self, build_user_csv};

/// Returns each attribute of `entity` as `[type, value]`, keyed by name.
pub fn extract_typed_attributes(entity: &Value) -> Value {
    let attributes = entity.as_object().unwrap().iter().filter(|(_, attribute)| attribute.is_object());
    attributes.map(|(name, attribute)| (name.clone(), json!([attribute["type"], attribute["value"]]))).collect()
}

#[test]
fn columns_map_to_entity_in_row_service_path() {
    let orion = Orion::from_env();
    let mapper = r#"id { type = name, value = spot }, type { type = name, value = kind }
        servicePath { type = name, value = zone }, ignore = "secret, other"
        attributes {
          free = Boolean, seen = DateTime, extra = StructuredValue, sensor = Relationship
          price { type = Number, column = "Price (EUR)" }, location { latitude = lat, longitude = lon }
        }"#;
    let rows = "spot,kind,zone,secret,other,owner,free,seen,extra,sensor,Price (EUR),lat,lon
s1,Spot,north/a/,x,y,O'Brien,yes,2026-05-01 10:00:00.123456+03:00,\"{\"\"a\"\":[1]}\",urn:7,2.50,41.4,2.17
s2,Bay,,x,y,Zoë,0,,\"[\"\"a=b\"\"]\",,,,\n";
    let environment = create_environment(&orion, "servicePath = /parking", mapper, rows);
    environment
        .run_command(&["check"])
        .assert_exit_code(0)
        .assert_output_contains("path /parking) lists its entities")
        .assert_output_contains("permission to write");
    let preview = environment.run_command(&["preview"]).assert_exit_code(0).parse_json_lines();
    assert_eq!((&preview[0]["servicePath"], &preview[0]["entity"]["id"]), (&json!("/parking/north/a"), &json!("s1")));
    environment.run_once().assert_exit_code(0);

    let (first_entity, second_entity) =
        (&orion.get_entities("/parking/north/a")["s1"], &orion.get_entities("/parking")["s2"]);
    assert_eq!([&first_entity["type"], &second_entity["type"]], ["Spot", "Bay"]);
    let expected = json!({
        "owner": ["TextUnrestricted", "O'Brien"], "free": ["Boolean", true], "price": ["Number", 2.5],
        "seen": ["DateTime", "2026-05-01T07:00:00.123Z"], "extra": ["StructuredValue", {"a": [1]}],
        "sensor": ["Relationship", "urn:7"], "location": ["geo:json", {"type": "Point", "coordinates": [2.17, 41.4]}],
    });
    assert_eq!(extract_typed_attributes(first_entity), expected);
    let expected = json!({
        "owner": ["Text", "Zoë"], "free": ["Boolean", false], "price": ["Number", null], "seen": ["DateTime", null],
        "extra": ["TextUnrestricted", ["a=b"]], "sensor": ["Relationship", ""], "location": ["geo:json", null],
    });
    assert_eq!(extract_typed_attributes(second_entity), expected);
}

#[test]
fn invalid_row_is_dead_lettered_with_violated_rule() {
    let orion = Orion::from_env();
    let mapper = format!(
        "{ID_MAPPER}, servicePath {{ type = name, value = zone }}, attributes {{ at = \"geo:json\", more = StructuredValue }}"
    );
    let build_point = |longitude| format!("\"{{\"\"type\"\":\"\"Point\"\",\"\"coordinates\"\":[{longitude},1]}}\"");
    let cases = [
        ("a b,z,,".to_owned(), "without spaces"),
        ("a/b,z,,".to_owned(), "this has '/'"),
        (format!("{},z,,", "a".repeat(257)), "1 to 256 characters"),
        (",z,,".to_owned(), "entity id is empty"),
        ("a,../other,,".to_owned(), "1 to 50 of A-Z"),
        (format!("a,{},,", "z/".repeat(11)), "at most 10 levels"),
        (format!("a,z,{},", build_point(200)), "in range"),
        ("a,z,,\"{\"\"$inc\"\":1}\"".to_owned(), "update operator"),
    ];
    let rows: String = cases.iter().map(|(row, _)| format!("{row}\n")).collect();
    let environment =
        create_environment(&orion, "", &mapper, &format!("id,zone,at,more\n{rows}a\\b,z,{},\n", build_point(20)));
    environment.run_once().assert_exit_code(3);
    assert_eq!(orion.get_entities("/z").keys().collect::<Vec<_>>(), ["a\\b"]);
    let dead_letters = environment.list_dead_letters();
    assert_eq!(dead_letters.len(), cases.len());
    for (dead_letter, (_, rule)) in dead_letters.iter().zip(cases) {
        assert!(dead_letter["reason"].as_str().unwrap().contains(rule), "{rule} in {dead_letter}");
    }
}

#[test]
fn invalid_attribute_name_rejects_file_and_suggests_fix() {
    let orion = Orion::from_env();
    for column in ["dateExpires", "type", "free spots"] {
        let environment = create_environment(&orion, "", ID_MAPPER, &format!("id,{column}\na,2020-01-01\n"));
        environment.run_once().assert_exit_code(3);
        environment.wait_for_log(&format!("attributes {{ newName {{ column = \"{column}\" }} }}"));
    }
    assert!(orion.get_entities("/").is_empty());
}

#[test]
fn invalid_static_values_are_configuration_errors() {
    let target = "target { type = orion, url = \"http://127.0.0.1:1\", service = my-city, servicePath = \"/a//b\" }";
    let mapper =
        "id { type = static, value = \"a b\" }, attributes { a = \"geo:json\", b { latitude = y, longitude = x } }";
    let output =
        TestEnvironment::new(&build_config(target, mapper)).run_command(&["check", "--offline"]).assert_exit_code(2);
    output
        .assert_output_contains("service \"my-city\"")
        .assert_output_contains("service path level \"\"")
        .assert_output_contains("entity id \"a b\"")
        .assert_output_contains("two locations");
}

#[test]
fn single_entity_mode_stores_last_row() {
    let orion = Orion::from_env();
    let mapper = "id { type = static, value = meter }, type { type = static, value = Meter }
        attributes { reading { column = id, type = Number } }";
    create_environment(&orion, "batch.size = 7", mapper, &build_user_csv(0..200, 3)).run_once().assert_exit_code(0);
    let entities = orion.get_entities("/");
    assert_eq!(
        (entities.len(), extract_typed_attributes(&entities["meter"])),
        (1, json!({"reading": ["Number", 199], "user": ["Text", "u1"]}))
    );
}

#[test]
fn default_ids_continue_across_files() {
    let orion = Orion::from_env();
    let environment = create_environment(&orion, "", "", "n,m\na,1\nb,2\n");
    assert_eq!(environment.run_command(&["preview"]).parse_json_lines()[1]["entity"]["id"], "ID1");
    environment.run_once().assert_exit_code(0);
    environment.write_file("in/later.csv", "n,m\nc,3\n");
    environment.run_once().assert_exit_code(0);
    let actual: Vec<Value> = orion
        .get_entities("/")
        .values()
        .map(|entity| json!([entity["id"], entity["type"], entity["n"]["value"]]))
        .collect();
    assert_eq!(json!(actual), json!([["ID0", "Thing", "a"], ["ID1", "Thing", "b"], ["ID2", "Thing", "c"]]));
}

#[test]
fn arbitrary_text_round_trips_or_is_dead_lettered_before_sending() {
    let texts = rows::generate_special_strings(400, 12);
    let text_id_mapper = "id { type = name, value = text }, attributes.row.column = id";
    let text_path_mapper = format!("{ID_MAPPER}, servicePath {{ type = name, value = text }}");
    for mapper in [ID_MAPPER, text_id_mapper, &text_path_mapper] {
        let orion = Orion::from_env();
        let environment = TestEnvironment::new(&(build_config(&orion.build_target_block(""), mapper) + "trim = false"));
        environment.write_file("in/rows.jsonl", rows::build_text_json_lines(&texts));
        environment.run_once().assert_exit_code(3);
        let (entities, dead_letters) = (orion.get_entities("/"), environment.list_dead_letters());
        assert!(
            !entities.is_empty() && dead_letters.iter().all(|dead_letter| dead_letter["answer"].is_null()),
            "{dead_letters:?}"
        );
        if mapper == ID_MAPPER {
            let storable_texts = texts.iter().enumerate().filter(|(_, text)| !text.contains('\0'));
            storable_texts.for_each(|(id, text)| assert_eq!(entities[&id.to_string()]["text"]["value"], *text));
        }
    }
}

#[test]
fn integer_exceeding_double_precision_is_sent_as_text() {
    let orion = Orion::from_env();
    let environment = TestEnvironment::new(&build_config(&orion.build_target_block(""), ID_MAPPER));
    environment
        .write_file("in/rows.jsonl", r#"{"id":"a","fits":9007199254740992,"long":9007199254740993,"tags":["x"]}"#);
    environment.run_once().assert_exit_code(0);
    let actual = extract_typed_attributes(&orion.get_entities("/")["a"]);
    assert_eq!((&actual["fits"][0], actual["fits"][1].as_f64()), (&json!("Number"), Some(2_f64.powi(53))));
    assert_eq!(
        [&actual["long"], &actual["tags"]],
        [&json!(["Text", "9007199254740993"]), &json!(["StructuredValue", ["x"]])]
    );
}
