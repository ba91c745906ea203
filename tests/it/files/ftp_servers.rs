//! Truncated and unparsable FTP directory listings.

use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};

use super::fixtures::{DirectoryFixture, DirectoryKind, create_listener_environment};
use super::*;
use crate::support::rows::get_accepted_ids;

/// Hard links are much cheaper to create than files, and share one modification time.
fn add_old_files(fixture: &DirectoryFixture, indexes: std::ops::Range<usize>) {
    let original = fixture.write_file(".old", "x");
    set_file_age(&original, 86_400);
    indexes.for_each(|index| fs::hard_link(&original, fixture.resolve_path(&format!("{index:05}.bak"))).unwrap());
}

#[test]
fn files_beyond_pure_ftpd_listing_limit_are_read_or_reported() {
    let fixture = DirectoryFixture::new(DirectoryKind::PureFtpd);
    let (environment, api) = create_listener_environment(&fixture.build_uri("include=.*[.]csv&delete=true"), "");
    add_old_files(&fixture, 0..12_000);
    (0..20).for_each(|id| {
        set_file_age(fixture.write_file(&format!("orders-{id:02}.csv"), build_user_csv(id..id + 1, 1)), 60)
    });
    environment.run_once().assert_exit_code(0);
    assert!(get_accepted_ids(&api).into_iter().eq(0..20));

    // `10500.csv` is in neither the first nor the last 10,000 names.
    add_old_files(&fixture, 12_000..21_000);
    fixture.write_file("10500.csv", build_user_csv(20..21, 1));
    environment.run_once().assert_exit_code(3);
    assert!(get_accepted_ids(&api).into_iter().eq(0..21));
    assert!(
        environment.read_log().contains("the server truncated the listing (226 Output truncated to 10000 matches)")
    );
}

/// Serves one file, and a LIST line in VMS format, which no server packaged by Debian produces.
fn serve_ftp_session(mut control_stream: TcpStream) -> std::io::Result<()> {
    let (content, data_listener) = (build_user_csv(0..1, 1), TcpListener::bind("127.0.0.1:0")?);
    let port = data_listener.local_addr()?.port();
    let listing =
        format!("sales.csv;1 12 1-JAN-2020 10:00\r\n-rw-r--r-- 1 ftp ftp {} Jan  1  2020 a.csv\r\n", content.len());
    let mut data_stream = None;
    control_stream.write_all(b"220 ready\r\n")?;
    for line in BufReader::new(control_stream.try_clone()?).lines() {
        let line = line?;
        let response = match line.split(' ').next().unwrap_or_default() {
            "USER" => "230 logged in".to_owned(),
            "PWD" => "257 \"/\"".to_owned(),
            "CWD" => "250 ok".to_owned(),
            "TYPE" | "NOOP" => "200 ok".to_owned(),
            "SIZE" => format!("213 {}", content.len()),
            "MDTM" => "213 20200101000000".to_owned(),
            "PASV" => {
                write!(control_stream, "227 (127,0,0,1,{},{})\r\n", port >> 8, port & 255)?;
                data_stream = Some(data_listener.accept()?.0);
                continue;
            }
            command @ ("LIST" | "RETR") => {
                control_stream.write_all(b"150 sending\r\n")?;
                data_stream
                    .take()
                    .unwrap()
                    .write_all(if command == "LIST" { &listing } else { &content }.as_bytes())?;
                "226 done".to_owned()
            }
            _ => "500 unknown command".to_owned(),
        };
        control_stream.write_all(format!("{response}\r\n").as_bytes())?;
    }
    Ok(())
}

#[test]
fn unparsable_list_line_is_reported_and_other_files_are_read() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let (environment, api) = create_listener_environment(&format!("ftp://{}/in", server.local_addr().unwrap()), "");
    std::thread::spawn(move || serve_ftp_session(server.accept()?.0));
    environment.run_once().assert_exit_code(3);
    assert_eq!(get_accepted_ids(&api), [0]);
    assert!(environment.read_log().contains("the listing line \"sales.csv;1 12 1-JAN-2020 10:00\" cannot be parsed"));
}
