//! Runs conf/examples/camel-demo.conf with its sample files and a mock product API.

use super::*;
use crate::support::api::{MockApi, MockResponse};

#[test]
fn camel_demo_enriches_three_input_layouts_and_writes_report() {
    let example_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("conf/examples/camel-demo");
    let product_directory = example_directory.join("api");
    let api =
        MockApi::with_handler(move |request| match fs::read_to_string(product_directory.join(&request.path[1..])) {
            Ok(product) => MockResponse::new_ok().with_body(product),
            Err(_) => MockResponse::from_status(404),
        });
    let environment = TestEnvironment::new(&read_text(example_directory.with_extension("conf")))
        .with_env("PRODUCT_API", &api.get_base_url());
    for sample in ["csv/sellers.csv", "json/sellers.json", "json/sellers_V2.json"] {
        environment.write_file(
            &format!("camel-demo/inbox/{sample}"),
            read_text(example_directory.join("samples").join(sample)),
        );
    }
    let rows = "North Pottery,1001,North Pottery,true\n\
        Harbour Tea,1002,Harbour Tea,true\n\
        \"Copper, Tin & Co\",1003,Copperworks,false\n\
        Harbour Tea,1001,North Pottery,false\n\
        \"Copper, Tin & Co\",1003,Copperworks,false\n\
        Harbour Tea,1002,Harbour Tea,true\n\
        North Pottery,9999,,false\n";
    environment.run_command(&["check"]).assert_exit_code(0);
    assert_eq!(environment.run_command(&["preview"]).assert_exit_code(0).stdout, rows);
    environment.run_once().assert_exit_code(0);
    let [report] = &list_file_names(environment.resolve_path("camel-demo/out"))[..] else {
        panic!("expected exactly one report")
    };
    assert!(report.starts_with("report-2") && report.len() == "report-20260501.csv".len(), "{report}");
    assert_eq!(
        environment.read_file(&format!("camel-demo/out/{report}")),
        format!("seller,product_id,apiSeller,sameSeller\n{rows}")
    );
    assert_eq!(
        list_file_names(environment.resolve_path("camel-demo/archive/json")),
        ["sellers.json", "sellers_V2.json"]
    );
}
