//! Steps applied to input files with different schemas.

use serde_json::json;

use super::*;

/// The input is one CSV schema and two JSON schemas. Rows whose seller differs from the lookup result are delivered.
#[test]
fn three_schemas_are_normalized_and_compared_with_lookup() {
    let (api, lookup_api) = (MockApi::new(), MockApi::with_handler(build_product_response));
    let steps = format!(
        r#"{{ when = "fileName().contains('_V2')", rename {{ seller = seller_name }} }}
        {{ rename {{ id = product_id }} }}
        {{ lookup {{ url = "{}/products/{{id}}", fields {{ user = "/seller/name" }} }} }}
        {{ compute {{ sameSeller = "seller == user" }} }}
        {{ filter = "sameSeller == false" }}"#,
        lookup_api.get_base_url()
    );
    let environment = create_environment(&api, &steps, "a.csv", "seller,product_id\nseller of 1,1\nAda,2\n");
    environment.write_file("in/b.json", r#"[{"seller":"Bo","product_id":3},{"seller":"seller of 4","product_id":4}]"#);
    environment.write_file("in/c_V2.json", r#"{"product_id":"5","seller_name":"Cy"}"#);
    environment.write_file("in/d_V2.csv", "Sellers\nseller_name,product_id\nDi,6\n");
    environment.run_command(&["check"]).assert_exit_code(0);
    environment.run_once().assert_exit_code(0);
    let build_mismatch =
        |(id, seller)| json!({"id": id, "seller": seller, "user": format!("seller of {id}"), "sameSeller": "false"});
    assert_eq!(list_event_data(&api), [("2", "Ada"), ("3", "Bo"), ("5", "Cy"), ("6", "Di")].map(build_mismatch));
}

#[test]
fn file_whose_schema_does_not_match_its_name_is_rejected() {
    let api = MockApi::new();
    let steps = r#"{ when = "fileName().contains('_V2')", rename { user = login } }"#;
    let environment = create_environment(&api, steps, "old_V2.csv", "id,user\n1,a\n");
    environment.write_file("in/new.csv", "id,login\n2,b\n");
    environment.run_once().assert_exit_code(3);
    assert!(
        environment.resolve_path("archive/failed/old_V2.csv").exists()
            && environment.resolve_path("archive/failed/new.csv").exists()
    );
    assert!(api.get_requests().is_empty());
    assert_dead_letters(&environment, &[]);
}

#[test]
fn expression_selects_between_optional_columns() {
    let api = MockApi::new();
    let environment = create_environment(
        &api,
        r#"{ compute { user = "has(row.login) ? login : name" } }"#,
        "a.csv",
        "id,login\n1,a\n",
    );
    environment.write_file("in/b.csv", "id,name\n2,b\n");
    environment.write_file("in/c.csv", "id,other\n3,c\n");
    environment.run_once().assert_exit_code(3);
    assert_eq!(list_event_data(&api).iter().map(|data| &data["user"]).collect::<Vec<_>>(), ["a", "b"]);
    assert_dead_letters(&environment, &[("c.csv line 2", "the column \"name\" is missing")]);
}
