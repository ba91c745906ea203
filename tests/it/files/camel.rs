//! Camel's options for selecting and ordering files.

use super::fixtures::{DirectoryFixture, DirectoryKind, create_listener_environment};
use super::*;
use crate::support::rows::get_accepted_ids;

#[test]
fn selection_and_sorting_options_determine_files_and_order() {
    let fixture = DirectoryFixture::new(DirectoryKind::Local);
    for (id, path) in ["b.csv", "C.csv", "a.txt", "eu/d.csv", "eu/old/e.csv"].into_iter().enumerate() {
        let padding = "\n".repeat([2, 0, 1, 4, 3][id]);
        set_file_age(fixture.write_file(path, build_user_csv(id..id + 1, 1) + &padding), 1000 - 100 * id as u64);
    }
    let cases: [(&str, &[usize]); 9] = [
        ("antInclude=*.csv", &[0, 1]),
        ("antInclude=**/*.csv&antExclude=**/old/**,b.*", &[1, 3]),
        ("antInclude=c.???&antFilterCaseSensitive=false", &[1]),
        ("includeExt=TXT,json", &[2]),
        ("excludeExt=txt&minDepth=2&maxDepth=2", &[3]),
        ("sortBy=file:name", &[1, 2, 0, 3, 4]),
        ("sortBy=reverse:ignoreCase:file:name", &[4, 3, 1, 0, 2]),
        ("sortBy=file:ext;reverse:file:modified", &[4, 3, 1, 0, 2]),
        ("sortBy=${file:length}", &[1, 2, 0, 4, 3]),
    ];
    for (options, expected_ids) in cases {
        let (environment, api) =
            create_listener_environment(&fixture.build_uri(&format!("noop=true&recursive=true&{options}")), "");
        environment.run_once().assert_exit_code(0);
        assert_eq!(get_accepted_ids(&api), expected_ids, "{options}");
    }
}

#[test]
fn max_messages_per_poll_defers_remaining_files_to_next_poll() {
    let fixture = DirectoryFixture::new(DirectoryKind::Local);
    (0..3).for_each(|id| set_file_age(fixture.write_file(&format!("{id}.csv"), build_user_csv(id..id + 1, 1)), 60));
    let (environment, api) =
        create_listener_environment(&fixture.build_uri("maxMessagesPerPoll=2&move=done"), "interval = 1 hour");
    let agent = environment.start_agent();
    wait_until("two files are archived", || list_file_names(fixture.resolve_path("done")).len() == 2);
    assert_eq!(environment.get_listener_status()["filesWaiting"], 1);
    agent.stop_process();
    assert_eq!(get_accepted_ids(&api), [0, 1]);
    environment.run_once().assert_exit_code(0);
    assert_eq!(get_accepted_ids(&api), [0, 1, 2]);
}

#[test]
fn no_op_options_are_accepted_unless_value_changes_behavior() {
    let fixture = DirectoryFixture::new(DirectoryKind::Ftp);
    fixture.write_file("a.csv", build_user_csv(0..1, 1));
    let options = "move=.done&preMove=inprogress&disconnect=true&stepwise=false&readLock=markerFile&idempotent=true";
    let (environment, api) = create_listener_environment(&fixture.build_uri(options), "");
    environment.run_once().assert_exit_code(0);
    assert_eq!(
        (get_accepted_ids(&api), list_file_names(fixture.resolve_path(".done"))),
        (vec![0], vec!["a.csv".to_owned()])
    );
    for option in ["isImplicit=true", "noop=true&idempotent=false", "sortBy=header:id", "stepwise=sometimes"] {
        create_listener_environment(&fixture.build_uri(option), "")
            .0
            .run_command(&["check", "--offline"])
            .assert_exit_code(2);
    }
}
