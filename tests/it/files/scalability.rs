//! Scalability with large numbers of files and listeners.

use super::*;
use crate::support::rows::get_accepted_ids;

#[test]
fn thousands_of_files_are_delivered_oldest_first_in_shared_batches() {
    let (environment, api) = create_inbox_environment("");
    environment.write_config(&rows::build_rows_listener(&api.build_target_block("batch { size = 500 }")));
    let (file_count, start_time) = (2100, SystemTime::now() - Duration::from_secs(86_400));
    for id in 0..file_count {
        let mut file = File::create(environment.resolve_path(&format!("in/{}.csv", id * 7919 % file_count))).unwrap();
        file.write_all(build_user_csv(id..id + 1, 1).as_bytes()).unwrap();
        file.set_modified(start_time + Duration::from_secs(id as u64)).unwrap();
    }
    environment.run_once().assert_exit_code(0);
    assert!(get_accepted_ids(&api).into_iter().eq(0..file_count));
    assert!(api.get_requests().len() < file_count / 10, "{} requests", api.get_requests().len());
    assert_eq!(
        (
            list_file_names(environment.resolve_path("in")).len(),
            list_file_names(environment.resolve_path("archive")).len()
        ),
        (0, file_count)
    );
}

#[test]
fn idle_listeners_share_one_watcher_and_use_no_dedicated_threads() {
    let api = MockApi::new();
    let build_listener = |index| {
        format!("{{ name = l{index}, interval = 2 s, inputPath = in/{index}, archivePath = done\n{} }}\n", rows::MAPPER)
    };
    let environment = TestEnvironment::new(&format!(
        "{}listeners = [{}]",
        api.build_target_block(""),
        (0..200).map(build_listener).collect::<String>()
    ));
    let agent = environment.start_agent();
    wait_until("all 200 input directories are created", || {
        list_file_names(environment.resolve_path("in")).len() == 200
    });
    environment.write_file("in/199/a.csv", build_user_csv(0..1, 1));
    api.wait_for_events(1);
    let process_directory = Path::new("/proc").join(agent.0.id().to_string());
    wait_until("the thread count is at most 20", || list_file_names(process_directory.join("task")).len() <= 20);
    let is_watcher = |fd: &String| {
        fs::read_link(process_directory.join("fd").join(fd))
            .is_ok_and(|link_target| link_target.ends_with("anon_inode:inotify"))
    };
    assert_eq!(list_file_names(process_directory.join("fd")).into_iter().filter(is_watcher).count(), 1);
}

#[test]
fn blocked_readers_exceeding_default_thread_pool_starve_no_listener() {
    const LISTENER_COUNT: usize = 530;
    let api = MockApi::with_handler(|_| MockResponse::from_status(503).with_header("Retry-After", 600));
    let build_listener = |index| {
        let target = format!("target {{ url = \"{}?{index}\", concurrency = 1 }}", api.get_url());
        let directories = format!("inputPath = in/{index}, archivePath = done, interval = 1 hour");
        format!("{{ name = l{index}, {directories}, steps = [{{ filter = \"true\" }}], {target}\n{} }}\n", rows::MAPPER)
    };
    let environment =
        TestEnvironment::new(&format!("listeners = [{}]", (0..LISTENER_COUNT).map(build_listener).collect::<String>()));
    // More batches than the channel between a reader and delivery can buffer, so that each reader blocks its thread.
    let content = build_user_csv(0..12_000, 12_000);
    (0..LISTENER_COUNT).for_each(|index| _ = environment.write_file(&format!("in/{index}/a.csv"), &content));
    let _agent = environment.start_agent();
    wait_until("every listener has sent a request", || {
        api.get_requests().into_iter().map(|request| request.path).collect::<std::collections::HashSet<_>>().len()
            == LISTENER_COUNT
    });
}
