//! Soak tests for a file source, without steps and with every step type.

use serde_json::json;

use super::{assert_delivery_guarantee, create_fault_injector, get_kill_count, run_kill_loop, start_flaky_api};
use crate::support::api::{MockApi, MockResponse};
use crate::support::environment::TestEnvironment;
use crate::support::rows::{build_rows_listener, build_user_csv};

const ROWS_PER_FILE: usize = 1200;

#[test]
fn file_source_loses_no_rows_despite_kills() {
    let api = start_flaky_api();
    let environment = TestEnvironment::new(&build_rows_listener(&api.build_target_block("")));
    let write_input_file = |run_index: usize| {
        environment.write_file(
            &format!("in/{run_index:04}.csv"),
            build_user_csv(run_index * ROWS_PER_FILE..(run_index + 1) * ROWS_PER_FILE, 300),
        );
    };
    let kill_times = run_kill_loop(&environment, 2 * ROWS_PER_FILE, || api.get_event_count(), write_input_file);
    environment.run_once().assert_exit_code(0);
    assert_delivery_guarantee(&api, &environment, &kill_times, (0..get_kill_count() * ROWS_PER_FILE).collect());
    assert_eq!(environment.resolve_path("archive").read_dir().unwrap().count(), get_kill_count());
}

#[test]
fn step_chain_loses_no_rows_despite_kills() {
    let (api, mut inject_fault) = (start_flaky_api(), create_fault_injector());
    let lookup_api = MockApi::with_handler(move |request| {
        inject_fault(request).unwrap_or(MockResponse::new_ok().with_body(json!({ "path": request.path })))
    });
    let steps = format!(
        "steps = [
          {{ split-csv {{ key = csv, skipLines = 1, columns = [{{ name = n, index = 0 }}, {{ name = user, index = 1 }}] }} }}
          {{ rename {{ id = n }} }}
          {{ compute {{ sku = \"int(id) % 200\" }} }}
          {{ lookup {{ url = \"{}/{{sku}}\", fields {{ path = \"/path\" }} }} }}
          {{ filter = \"path != '/7'\" }}
        ]",
        lookup_api.get_base_url()
    );
    let environment = TestEnvironment::new(&build_rows_listener(&(api.build_target_block("") + &steps)));
    // Each file has one parent row with 700 child rows, followed by parent rows with 50 each.
    let write_input_file = |run_index: usize| {
        let bounds: Vec<usize> = [0].into_iter().chain((700..=ROWS_PER_FILE).step_by(50)).collect();
        let first_id = run_index * ROWS_PER_FILE;
        let format_parent_row = |pair: &[usize]| {
            format!("{}\n", json!({ "csv": build_user_csv(first_id + pair[0]..first_id + pair[1], 300) }))
        };
        environment.write_file(
            &format!("in/{run_index:04}.jsonl"),
            bounds.windows(2).map(format_parent_row).collect::<String>(),
        );
    };
    let kill_times = run_kill_loop(&environment, 2 * ROWS_PER_FILE, || api.get_event_count(), write_input_file);
    environment.run_once().assert_exit_code(0);
    let expected_ids = (0..get_kill_count() * ROWS_PER_FILE).filter(|id| id % 200 != 7).collect();
    assert_delivery_guarantee(&api, &environment, &kill_times, expected_ids);
}
