//! Partial writes and dropped connections. `failpoints::file_target` kills the process at each write.

use super::*;
use crate::files::fault_proxy::FaultProxy;

/// A server retains the bytes that it received before a kill, so this applies to every directory kind.
#[test]
fn uncommitted_bytes_in_temp_file_are_discarded_after_crash() {
    let environment = create_environment("file:out?fileName=r.csv&fileExist=Fail", "");
    environment.write_file("out/r.csv", "old");
    environment.write_file("in/a.csv", build_user_csv(0..2, 1));
    environment.run_once().assert_exit_code(1);
    let temp_path = format!("out/{}", list_file_names(environment.resolve_path("out"))[0]);
    environment.write_file(&temp_path, environment.read_file(&temp_path) + "2,u0\n3,");
    fs::remove_file(environment.resolve_path("out/r.csv")).unwrap();
    environment.run_once().assert_exit_code(0);
    assert_eq!(environment.read_file("out/r.csv"), build_user_csv(0..2, 1));
}

#[test]
fn interrupted_uploads_and_downloads_are_retried() {
    let run_scenario = |fixture: DirectoryFixture| {
        let proxy = FaultProxy::start_proxy(&fixture, 2);
        let environment = create_environment(&proxy.build_uri(&fixture, "fileName=r.csv"), "");
        deliver_input(&environment, build_user_csv(0..30_000, 7));
        assert_eq!(proxy.get_remaining_fault_count(), 0);
        proxy.set_fault_count(3);
        deliver_input(&environment, build_user_csv(30_000..30_005, 7));
        assert_eq!(proxy.get_remaining_fault_count(), 0);
        assert!(read_text(fixture.resolve_path("r.csv")) == build_user_csv(0..30_005, 7));
    };
    let server_kinds = [DirectoryKind::Sftp, DirectoryKind::Ftp, DirectoryKind::Ftps];
    std::thread::scope(|scope| {
        server_kinds.into_iter().for_each(|kind| _ = scope.spawn(move || run_scenario(DirectoryFixture::new(kind))))
    });
}
