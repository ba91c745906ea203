//! Files that are replaced, renamed, deleted or extended before their rows are delivered.

use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use super::fixtures::{DirectoryFixture, DirectoryKind, create_listener_environment, test_each_directory_kind};
use super::*;
use crate::support::environment::{ChildProcess, CommandOutput};
use crate::support::http::{AdminClient, build_admin_block};
use crate::support::rows::{assert_ids_delivered_once, get_accepted_ids};
use crate::support::tmpfs::Tmpfs;

test_each_directory_kind!(
    replaced_versions_survive_kill_and_are_delivered_and_archived_in_order,
    renaming_or_deleting_pending_file_neither_loses_nor_duplicates_rows,
    replaced_versions_are_delivered_with_noop_and_delete,
    paused_listener_claims_each_version_and_sends_nothing_until_resumed,
);

fn list_claim_files(environment: &TestEnvironment) -> Vec<PathBuf> {
    let directories = fs::read_dir(environment.resolve_path("state/claims")).into_iter().flatten();
    let files = directories.flat_map(|directory| fs::read_dir(directory.unwrap().path()).unwrap());
    files.map(|file| file.unwrap().path()).collect()
}

/// Runs `change`, and waits until a new claim file exists and the claim is committed.
#[track_caller]
fn wait_for_claim(environment: &TestEnvironment, change: impl FnOnce()) {
    let files_before = list_claim_files(environment);
    change();
    wait_until("a claim file is created", || {
        list_claim_files(environment).iter().any(|file| !files_before.contains(file))
    });
}

fn read_contents(directory: impl AsRef<Path>) -> Vec<String> {
    let read_file = |name: String| fs::read_to_string(directory.as_ref().join(name)).unwrap();
    let mut contents: Vec<String> = list_file_names(&directory).into_iter().map(read_file).collect();
    contents.sort();
    contents
}

/// Builds rows of 10 kB each, so that a few rows produce a large file.
fn build_wide_csv(ids: std::ops::Range<usize>) -> String {
    ids.fold("id,user,padding\n".to_owned(), |text, id| text + &format!("{id},u0,{}\n", "x".repeat(10_000)))
}

fn paused_listener_claims_each_version_and_sends_nothing_until_resumed(fixture: &DirectoryFixture) {
    let (environment, api) = create_listener_environment(&fixture.build_uri("move=done"), &build_admin_block(""));
    let agent = environment.start_agent();
    let admin = AdminClient::from_environment(&environment);
    let name = admin.get_first_listener()["name"].as_str().unwrap().to_owned();
    admin.send_request(&format!("POST /api/listeners/{name}/pause")).assert_status(200);
    let versions = [0..1, 1..3, 3..6].map(|ids| build_user_csv(ids, 1));
    for version in &versions {
        wait_for_claim(&environment, || _ = fixture.write_file("daily.csv", version));
        // A repeated pause locks the listener, after which claiming must continue.
        admin.send_request(&format!("POST /api/listeners/{name}/pause")).assert_status(200);
    }
    assert_eq!(environment.get_listener_status()["state"], "paused");
    assert_eq!((api.get_requests().len(), list_file_names(fixture.resolve_path("done")).len()), (0, 0));
    admin.send_request(&format!("POST /api/listeners/{name}/resume")).assert_status(200);
    api.wait_for_events(6);
    wait_until("every version is archived", || list_file_names(fixture.resolve_path("done")).len() == versions.len());
    agent.stop_process();
    assert!(get_accepted_ids(&api).into_iter().eq(0..6));
}

#[test]
fn restored_copy_of_pending_file_is_delivered_once() {
    let fixture = DirectoryFixture::new(DirectoryKind::Local);
    // The scan waits for the copy to settle, so the reader finishes the recovered version first.
    let (environment, api) =
        create_listener_environment(&fixture.build_uri("move=done&readLock=changed"), "settle = 500 ms");
    fixture.write_file("daily.csv", build_user_csv(0..3, 1));
    accept_ids_below(&api, 0);
    let agent = environment.start_agent();
    environment.wait_for_log("returned 503");
    agent.stop_process();
    fixture.write_file("daily.csv", build_user_csv(0..3, 1));
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..3);
    assert_eq!(list_file_names(fixture.resolve_path("")), ["done"]);
}

#[test]
fn paused_scheduled_listener_claims_file_after_settle_delay() {
    let fixture = DirectoryFixture::new(DirectoryKind::Local);
    let settings = format!("schedule = \"0 0 1 1 *\"\ninterval = null\nsettle = 200 ms\n{}", build_admin_block(""));
    let (environment, api) = create_listener_environment(&fixture.build_uri("move=done&readLock=changed"), &settings);
    let environment = environment.with_fake_clock("+0");
    let agent = environment.start_agent();
    environment.wait_for_log("the next run is at");
    let admin = AdminClient::from_environment(&environment);
    let name = admin.get_first_listener()["name"].as_str().unwrap().to_owned();
    admin.send_request(&format!("POST /api/listeners/{name}/pause")).assert_status(200);
    fixture.write_file("daily.csv", build_user_csv(0..2, 1));
    // Exactly one scheduled run becomes due.
    wait_for_claim(&environment, || _ = environment.write_file("clock-offset", "+367d"));
    agent.stop_process();
    assert_eq!(api.get_requests().len(), 0);
    environment.run_once().assert_exit_code(0);
    assert!(get_accepted_ids(&api).into_iter().eq(0..2));
}

fn replaced_versions_survive_kill_and_are_delivered_and_archived_in_order(fixture: &DirectoryFixture) {
    let (environment, api) = create_listener_environment(&fixture.build_uri("move=done"), "target.batch.size = 500");
    accept_ids_below(&api, 0);
    // Large enough to block the reader, so that the later versions are claimed under backpressure.
    let versions = [
        build_user_csv(0..20_000, 1),
        build_user_csv(20_000..20_002, 1),
        build_user_csv(20_002..20_005, 1),
        build_user_csv(20_005..20_009, 1),
    ];
    let agent = environment.start_agent();
    wait_for_claim(&environment, || _ = fixture.write_file("daily.csv", &versions[0]));
    wait_for_claim(&environment, || _ = fixture.write_file("daily.csv", &versions[1]));
    // An upload in progress cannot be detected on a remote server, and this test does not set `settle`.
    wait_for_claim(&environment, || match fixture.kind {
        DirectoryKind::Local => fs::write(fixture.resolve_path("daily.csv"), &versions[2]).unwrap(),
        _ => _ = fixture.write_file("daily.csv", &versions[2]),
    });
    // Claims are committed in order, so the third is durable once the fourth has a file.
    wait_for_claim(&environment, || _ = fixture.write_file("daily.csv", &versions[3]));
    agent.kill_process();
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    assert!(get_accepted_ids(&api).into_iter().eq(0..20_009));
    assert!(read_contents(fixture.resolve_path("done")) == versions);
    assert_eq!(list_file_names(fixture.resolve_path("")), ["done"]);
    assert_eq!(list_claim_files(&environment), [] as [PathBuf; 0]);
}

fn renaming_or_deleting_pending_file_neither_loses_nor_duplicates_rows(fixture: &DirectoryFixture) {
    let (environment, api) = create_listener_environment(&fixture.build_uri("move=done"), "");
    accept_ids_below(&api, 0);
    let agent = environment.start_agent();
    wait_for_claim(&environment, || _ = fixture.write_file("a.csv", build_user_csv(0..2, 1)));
    wait_for_claim(&environment, || _ = fixture.write_file("deleted.csv", build_user_csv(2..5, 1)));
    wait_for_claim(&environment, || _ = fixture.write_file("returning.csv", build_user_csv(5..9, 1)));
    agent.stop_process();
    fs::rename(fixture.resolve_path("a.csv"), fixture.resolve_path("b.csv")).unwrap();
    fixture.write_file("a.csv", build_user_csv(9..14, 1));
    fs::remove_file(fixture.resolve_path("deleted.csv")).unwrap();
    fs::rename(fixture.resolve_path("returning.csv"), fixture.resolve_path(".away")).unwrap();
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    assert_eq!(list_file_names(fixture.resolve_path("done")), ["a.csv", "b.csv", "deleted.csv", "returning.csv"]);
    assert_eq!(fs::read_to_string(fixture.resolve_path("done/deleted.csv")).unwrap(), build_user_csv(2..5, 1));
    fs::rename(fixture.resolve_path(".away"), fixture.resolve_path("returning.csv")).unwrap();
    environment.run_once().assert_exit_code(0);
    assert!(get_accepted_ids(&api).into_iter().eq(0..14));
    assert_eq!(list_file_names(fixture.resolve_path("")), ["done"]);
}

fn replaced_versions_are_delivered_with_noop_and_delete(fixture: &DirectoryFixture) {
    for (option, remaining_count) in [("delete=true", 0), ("noop=true", 1)] {
        let (environment, api) = create_listener_environment(&fixture.build_uri(option), "");
        accept_ids_below(&api, 0);
        let _agent = environment.start_agent();
        for ids in [0..2, 2..5, 5..9] {
            wait_for_claim(&environment, || _ = fixture.write_file("a.csv", build_user_csv(ids, 1)));
        }
        api.set_handler(|_| MockResponse::new_ok());
        wait_until("the claims are released", || list_claim_files(&environment).is_empty());
        assert!(get_accepted_ids(&api).into_iter().eq(0..9));
        assert_eq!(list_file_names(fixture.resolve_path("")).len(), remaining_count);
    }
}

#[test]
fn large_file_is_linked_and_then_copied_when_delivery_stalls() {
    let (environment, api) = create_inbox_environment("");
    environment.write_config(&rows::build_rows_listener(&api.build_target_block("batch { size = 50 }")));
    accept_ids_below(&api, 0);
    let path = environment.write_file("in/large.csv", build_wide_csv(0..3500));
    let original_metadata = path.metadata().unwrap();
    let _agent = environment.start_agent();
    let is_copy = |file: &PathBuf| file.metadata().is_ok_and(|copy| copy.ino() != original_metadata.ino());
    wait_until("the file is linked", || path.metadata().unwrap().ctime_nsec() != original_metadata.ctime_nsec());
    wait_until("a copy has replaced the link", || {
        list_claim_files(&environment).iter().any(is_copy) && path.metadata().unwrap().nlink() == 1
    });
    fs::write(&path, build_user_csv(3500..3501, 1)).unwrap();
    api.set_handler(|_| MockResponse::new_ok());
    wait_until("both versions are archived", || {
        list_file_names(environment.resolve_path("archive")).len() == 2 && list_claim_files(&environment).is_empty()
    });
    assert!(get_accepted_ids(&api).into_iter().eq(0..3501));
}

#[test]
fn claims_preserve_free_space_on_small_state_disk_and_defer_other_files() {
    for fixture in [DirectoryKind::Local, DirectoryKind::Sftp].map(DirectoryFixture::new) {
        let disk = Tmpfs::mount_file_system(48);
        let (environment, api) = create_listener_environment(
            &fixture.build_uri("delete=true"),
            &(disk.build_state_setting() + "target.batch.size = 50"),
        );
        accept_ids_below(&api, 0);
        for index in 0..16 {
            set_file_age(
                fixture.write_file(&format!("{index}.csv"), build_wide_csv(300 * index..300 * (index + 1))),
                100 - index as u64,
            );
        }
        let _agent = environment.start_agent();
        wait_until("the scan has reached the limit", || match fixture.kind {
            DirectoryKind::Local => environment.read_log().contains("an undelivered file cannot be copied"),
            _ => disk.get_available_bytes() < 32 << 20,
        });
        assert!(disk.get_available_bytes() > 16 << 20);
        api.set_handler(|_| MockResponse::new_ok());
        wait_until("every file is deleted", || list_file_names(fixture.resolve_path("")).is_empty());
        assert!(get_accepted_ids(&api).into_iter().eq(0..4800));
    }
}

#[test]
fn startup_deletes_unreferenced_claim_files() {
    let (environment, _api) = create_inbox_environment("");
    environment.write_file("in/a.csv", build_user_csv(0..1, 1));
    environment.run_once().assert_exit_code(0);
    let directory = format!("state/claims/{}", list_file_names(environment.resolve_path("state/claims"))[0]);
    environment.write_file(&format!("{directory}/00000000000000ab"), "left by a crash");
    environment.run_once().assert_exit_code(0);
    assert_eq!(list_claim_files(&environment), [] as [PathBuf; 0]);
}

#[test]
fn missing_claim_directory_fails_startup_and_then_versions_are_reported_lost() {
    let (environment, api) = create_inbox_environment("");
    accept_ids_below(&api, 0);
    let agent = environment.start_agent();
    wait_for_claim(&environment, || _ = environment.write_file("in/a.csv", build_user_csv(0..2, 1)));
    agent.stop_process();
    let directory = list_claim_files(&environment)[0].parent().unwrap().to_owned();
    fs::remove_dir_all(environment.resolve_path("state/claims")).unwrap();
    environment.write_file("in/a.csv", build_user_csv(2..3, 1));
    api.set_handler(|_| MockResponse::new_ok());
    environment
        .run_once()
        .assert_exit_code(1)
        .assert_output_contains("is missing, and it contained an undelivered version of a.csv");
    assert!(get_accepted_ids(&api).is_empty());
    fs::create_dir_all(directory).unwrap();
    environment.run_once().assert_exit_code(3);
    assert!(environment.read_log().contains("a.csv was replaced after 0 rows, and rowcast has no copy"));
    environment.run_once().assert_exit_code(0);
    assert_eq!(get_accepted_ids(&api), [2]);
}

#[test]
fn missing_claim_directory_is_accepted_if_input_files_are_unchanged() {
    let (environment, api) = create_inbox_environment("");
    accept_ids_below(&api, 0);
    let agent = environment.start_agent();
    wait_for_claim(&environment, || _ = environment.write_file("in/a.csv", build_user_csv(0..2, 1)));
    agent.stop_process();
    fs::remove_dir_all(environment.resolve_path("state/claims")).unwrap();
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..2);
}

/// Root writes the claims, and the owner of `stateDir` reads them. Without root, one user does both.
#[test]
fn claims_written_under_sudo_or_temporarily_unreadable_are_delivered() {
    let (environment, api) = create_inbox_environment("");
    let is_root = rustix::process::geteuid().is_root();
    fs::copy(&environment.binary, environment.resolve_path("rowcast")).unwrap();
    for name in ["", "in", "archive", "logs", "state"] {
        fs::create_dir_all(environment.resolve_path(name)).unwrap();
        chown(environment.resolve_path(name), is_root.then_some(65534), is_root.then_some(65534)).unwrap();
    }
    let run_as_owner = || {
        let mut command = std::process::Command::new(environment.resolve_path("rowcast"));
        command.args(["run", "--once"]).current_dir(environment.get_root()).env_clear();
        if is_root {
            command.uid(65534).gid(65534);
        }
        CommandOutput::from_command(&mut command)
    };
    accept_ids_below(&api, 0);
    let agent = environment.start_agent();
    for ids in [0..2, 2..5] {
        wait_for_claim(&environment, || _ = environment.write_file("in/a.csv", build_user_csv(ids, 1)));
    }
    agent.stop_process();
    fs::remove_file(environment.resolve_path("in/a.csv")).unwrap();
    api.set_handler(|_| MockResponse::new_ok());
    let set_mode =
        |mode| fs::set_permissions(environment.resolve_path("state/claims"), fs::Permissions::from_mode(mode)).unwrap();
    set_mode(0o000);
    run_as_owner().assert_exit_code(1).assert_output_contains("Permission denied");
    set_mode(0o700);
    run_as_owner().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..5);
}

#[test]
fn renaming_file_overwritten_in_place_duplicates_no_rows() {
    let (environment, api) = create_inbox_environment("");
    accept_ids_below(&api, 0);
    let agent = environment.start_agent();
    for id in 0..12 {
        let path = environment.resolve_path(&format!("in/{}.csv", id / 4));
        wait_for_claim(&environment, || fs::write(path, build_user_csv(id..id + 1, 1)).unwrap());
    }
    agent.stop_process();
    for index in 0..3 {
        fs::rename(
            environment.resolve_path(&format!("in/{index}.csv")),
            environment.resolve_path(&format!("in/renamed-{index}.csv")),
        )
        .unwrap();
    }
    let agent = environment.start_agent();
    wait_for_claim(&environment, || _ = environment.write_file("in/z.csv", build_user_csv(12..13, 1)));
    agent.stop_process();
    fs::rename(environment.resolve_path("in/renamed-0.csv"), environment.resolve_path("in/0.csv")).unwrap();
    api.set_handler(|_| MockResponse::new_ok());
    environment.run_once().assert_exit_code(0);
    assert_ids_delivered_once(&api, 0..13);
}

fn count_bytes_read(agent: &ChildProcess) -> u64 {
    let statistics = fs::read_to_string(format!("/proc/{}/io", agent.0.id())).unwrap();
    statistics.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok()).unwrap()
}

#[test]
fn growing_file_is_hashed_incrementally_and_verified_at_next_startup() {
    let fixture = DirectoryFixture::new(DirectoryKind::Local);
    let (environment, api) = create_listener_environment(&fixture.build_uri("noop=true"), "target.batch.size = 50");
    let path = fixture.write_file("log.csv", build_wide_csv(0..3000));
    let agent = environment.start_agent();
    api.wait_for_events(3000);
    wait_until("the claim is released", || list_claim_files(&environment).is_empty());
    let initial_byte_count = count_bytes_read(&agent);
    for id in 3000..3008 {
        append_text(&path, &format!("{id},u0,x\n"));
        api.wait_for_events(id + 1);
    }
    // Hashing from the start would read the file 8 times. A slow machine may copy it once or twice.
    assert!(count_bytes_read(&agent) - initial_byte_count < 5 * path.metadata().unwrap().len());
    // Modify a byte between two sampled ranges, and append a row.
    let file = File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"y", 15_000).unwrap();
    file.write_all_at(b"3008,u0,x\n", path.metadata().unwrap().len()).unwrap();
    drop(file);
    api.wait_for_events(3009);
    agent.stop_process();
    environment.run_once().assert_exit_code(0);
    assert!(get_accepted_ids(&api).into_iter().eq((0..3009).chain(0..3009)));
}

#[test]
fn rows_appended_during_file_deletion_are_not_lost() {
    let fixture = DirectoryFixture::new(DirectoryKind::Local);
    let (environment, api) =
        create_listener_environment(&fixture.build_uri("delete=true"), "target.batch.size = 50\ninterval = 10 ms");
    let _agent = environment.start_agent();
    let mut rng = fastrand::Rng::with_seed(9);
    for id in 0..300 {
        let mut file = File::options().create(true).append(true).open(fixture.resolve_path("log.csv")).unwrap();
        let header = if file.metadata().unwrap().len() == 0 { "id,user\n" } else { "" };
        file.write_all(format!("{header}{id},u0\n").as_bytes()).unwrap();
        // An old modification time makes the file eligible for deletion at once.
        file.set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
        drop(file);
        std::thread::sleep(Duration::from_millis(rng.u64(..4).pow(3)));
    }
    wait_until("the last file is deleted", || list_file_names(fixture.resolve_path("")).is_empty());
    assert_ids_delivered_once(&api, 0..300);
}

#[test]
fn headerless_file_is_rejected_and_file_with_only_known_header_is_archived() {
    let api = MockApi::new();
    let environment = TestEnvironment::new(&format!(
        "name = rows\ninputPath = in\narchivePath = archive\ntarget {{ type = http, url = {:?} }}",
        api.get_url()
    ));
    let cases = [
        ("id,amount\n1,10\n", 0),
        ("2,20\n", 3),
        ("ann,thirty\n", 3),
        ("4,40\n5,50\n", 3),
        ("name,city\nbo,Oslo\n", 0),
        ("ID; Amount\n", 0),
    ];
    for (content, exit_code) in cases {
        environment.write_file("in/orders.csv", content);
        environment.run_once().assert_exit_code(exit_code);
    }
    assert_eq!(api.get_event_count(), 2);
    assert_eq!(environment.read_file("archive/failed/orders.csv"), "2,20\n");
    assert!(
        environment
            .read_file("archive/failed/orders.csv.error.txt")
            .contains("differs from the listener's last header (id,amount)")
    );
}
