//! Crashes while output files are written and published. No row may be lost, duplicated or published partially.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::thread;

use super::sweep::{Failpoint, LOCAL_COMMIT_FAILPOINTS, sweep_failpoints};
use crate::files::fixtures::{DirectoryFixture, DirectoryKind};
use crate::files::list_file_names;
use crate::support::environment::TestEnvironment;
use crate::support::rows::build_user_csv;

/// The output file `r.csv` has the rows `0..2`, and the two input files have the rows `2..row_count`.
fn create_environment(fixture: &DirectoryFixture, destination: &str, row_count: usize) -> TestEnvironment {
    let target = format!("target {{ type = file, destination = {destination:?} }}");
    let environment = TestEnvironment::new(&format!("name = rows, inputPath = in, archivePath = archive\n{target}"));
    fixture.write_file("r.csv", build_user_csv(0..2, 1));
    environment.write_file("in/a.csv", build_user_csv(2..4, 1));
    environment.write_file("in/b.csv", build_user_csv(4..row_count, 1));
    environment
}

fn read_output(fixture: &DirectoryFixture) -> String {
    fs::read_to_string(fixture.resolve_path("r.csv")).unwrap()
}

/// A consumer removes the output file between the crash and the restart, so recovery cannot rely on its content.
fn append_rows(kind: DirectoryKind, row_count: usize, failpoint: &Failpoint) -> Option<()> {
    let fixture = DirectoryFixture::new(kind);
    let environment = create_environment(&fixture, &fixture.build_uri("fileName=r.csv&doneFileName=done"), row_count);
    failpoint.crash_run(&environment)?;
    let consumed_content = read_output(&fixture);
    let consumed_row_count = consumed_content.lines().count() - 1;
    assert!(consumed_content == build_user_csv(0..consumed_row_count, 1));
    fs::remove_file(fixture.resolve_path("r.csv")).unwrap();
    environment.run_once().assert_exit_code(0);
    if consumed_row_count < row_count {
        assert!(read_output(&fixture) == build_user_csv(consumed_row_count..row_count, 1));
        fs::remove_file(fixture.resolve_path("r.csv")).unwrap();
    }
    assert_eq!(list_file_names(fixture.resolve_path("")), ["done"]);
    Some(())
}

#[test]
fn local_append_is_exact_after_crash_at_commit() {
    sweep_failpoints(&LOCAL_COMMIT_FAILPOINTS, |failpoint| append_rows(DirectoryKind::Local, 6, failpoint));
}

#[test]
fn local_append_is_exact_after_crash_at_file_operation() {
    let names = ["local_directory.after_write", "local_directory.after_rename", "local_directory.after_delete"];
    sweep_failpoints(&names, |failpoint| append_rows(DirectoryKind::Local, 6, failpoint));
}

#[test]
fn remote_append_is_exact() {
    sweep_failpoints(&["remote_directory.after_upload", "remote_directory.after_delete"], |failpoint| {
        append_rows(DirectoryKind::Ftp, 6, failpoint)
    });
    // A batch has up to 10,000 rows, and the second batch is appended.
    sweep_failpoints(&["remote_directory.after_append", "remote_directory.after_rename"], |failpoint| {
        append_rows(DirectoryKind::Sftp, 10_010, failpoint)
    });
}

#[test]
fn replacement_is_atomic() {
    sweep_failpoints(
        &["local_directory.after_write", "local_directory.after_rename", "local_store.after_commit"],
        |failpoint| {
            let fixture = DirectoryFixture::new(DirectoryKind::Local);
            let environment = create_environment(&fixture, &fixture.build_uri("fileName=r.csv&fileExist=Override"), 6);
            failpoint.crash_run(&environment)?;
            assert!([build_user_csv(0..2, 1), build_user_csv(2..6, 1)].contains(&read_output(&fixture)));
            environment.run_once().assert_exit_code(0);
            assert_eq!(read_output(&fixture), build_user_csv(2..6, 1));
            assert_eq!(list_file_names(fixture.resolve_path("")), ["r.csv"]);
            Some(())
        },
    );
}

/// Forwards FTP commands, but makes a rename fail if its destination exists in `directory`, as Windows servers do.
fn forward_commands(client: TcpStream, server_port: u16, directory: &Path) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", server_port))?;
    let (mut server_reader, mut client_writer) = (server.try_clone()?, client.try_clone()?);
    client.set_nodelay(true)?;
    thread::spawn(move || io::copy(&mut server_reader, &mut client_writer));
    for line in BufReader::new(client).lines().map_while(Result::ok) {
        let is_overwrite = line.starts_with("RNTO ") && directory.join(line.rsplit('/').next().unwrap()).exists();
        // The server rejects a path below a regular file.
        server.write_all(format!("{line}{}\r\n", if is_overwrite { "/invalid" } else { "" }).as_bytes())?;
    }
    server.shutdown(Shutdown::Both)
}

/// Returns the port of a proxy that runs `forward_commands` for each connection.
fn start_ftp_proxy(server_port: u16, directory: PathBuf) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|client| _ = forward_commands(client, server_port, &directory))
    });
    port
}

#[test]
fn append_is_exact_and_leaves_no_backup_if_server_cannot_overwrite() {
    let names = ["remote_directory.after_backup_rename", "remote_directory.before_backup_removal"];
    sweep_failpoints(&names, |failpoint| {
        let fixture = DirectoryFixture::new(DirectoryKind::Ftp);
        let environment = create_environment(&fixture, &build_non_overwriting_uri(&fixture), 6);
        failpoint.crash_run(&environment)?;
        environment.run_once().assert_exit_code(0);
        assert_eq!(read_output(&fixture), build_user_csv(0..6, 1));
        assert_eq!(list_file_names(fixture.resolve_path("")), ["r.csv"]);
        Some(())
    });
}

#[test]
fn second_listener_retains_rows_in_backup_of_interrupted_replacement() {
    sweep_failpoints(&["remote_directory.after_backup_rename"], |failpoint| {
        let fixture = DirectoryFixture::new(DirectoryKind::Ftp);
        let destination = build_non_overwriting_uri(&fixture);
        let [first, second] = [(); 2].map(|()| create_environment(&fixture, &destination, 6));
        second.write_file("in/a.csv", build_user_csv(6..7, 1));
        second.write_file("in/b.csv", build_user_csv(7..8, 1));
        failpoint.crash_run(&first)?;
        second.run_once().assert_exit_code(0);
        first.run_once().assert_exit_code(0);
        let sort_lines = |text: String| {
            let mut lines: Vec<String> = text.lines().map(str::to_owned).collect();
            lines.sort();
            lines
        };
        assert_eq!(sort_lines(read_output(&fixture)), sort_lines(build_user_csv(0..8, 1)));
        Some(())
    });
}

/// Returns the URI of `r.csv` behind a proxy that rejects a rename to an existing file.
fn build_non_overwriting_uri(fixture: &DirectoryFixture) -> String {
    let proxy_port = start_ftp_proxy(fixture.get_port(), fixture.resolve_path(""));
    fixture.build_uri("fileName=r.csv").replace(&format!(":{}/", fixture.get_port()), &format!(":{proxy_port}/"))
}
