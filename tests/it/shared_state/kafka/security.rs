//! Tests TLS and SASL. The mock cluster has neither, so proxies add them to the bootstrap connection that `check` uses.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};

use super::broker::KafkaFixture;
use crate::support::api::MockApi;
use crate::support::environment::TestEnvironment;
use crate::support::rows::build_rows_listener;
use crate::support::tls::CertificateAuthority;

const METADATA: u8 = 3;
const SASL_HANDSHAKE: u8 = 17;
const API_VERSIONS: u8 = 18;
const SASL_AUTHENTICATE: u8 = 36;
const AUTHENTICATION_FAILED: u8 = 58;

fn read_frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length).min(1 << 16) as usize];
    stream.read_exact(&mut frame).map(|()| frame)
}

fn write_frame(stream: &mut TcpStream, frame: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat())
}

/// Implements SASL PLAIN, and forwards requests to `broker` after successful authentication.
fn serve_sasl_connection(mut client: TcpStream, broker: &str) -> io::Result<()> {
    let (mut broker, mut is_authenticated) = (TcpStream::connect(broker)?, false);
    loop {
        let request = read_frame(&mut client)?;
        let body = match request[1] {
            API_VERSIONS => {
                let versions = [(METADATA, 4), (SASL_HANDSHAKE, 1), (API_VERSIONS, 3), (SASL_AUTHENTICATE, 0)];
                [
                    &[0, 0, 5],
                    versions.map(|(api_key, max_version)| [0, api_key, 0, 0, 0, max_version, 0]).as_flattened(),
                    &[0; 5],
                ]
                .concat()
            }
            SASL_HANDSHAKE => b"\0\0\0\0\0\x01\0\x05PLAIN".to_vec(),
            SASL_AUTHENTICATE => {
                is_authenticated = request.ends_with(b"\0loader\0right-password");
                [&[0, if is_authenticated { 0 } else { AUTHENTICATION_FAILED }], &b"\0\x02no\0\0\0\0"[..]].concat()
            }
            _ if is_authenticated => {
                write_frame(&mut broker, &request).and_then(|()| read_frame(&mut broker))?.split_off(4)
            }
            _ => return Ok(()),
        };
        write_frame(&mut client, &[&request[4..8], &body].concat())?;
    }
}

fn start_sasl_proxy(kafka: &KafkaFixture) -> u16 {
    let (socket, broker) = (TcpListener::bind("127.0.0.1:0").unwrap(), kafka.brokers.clone());
    let port = socket.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for client in socket.incoming().flatten() {
            let broker = broker.clone();
            std::thread::spawn(move || serve_sasl_connection(client, &broker));
        }
    });
    port
}

#[test]
fn password_is_sent_only_over_verified_tls_and_never_printed() {
    let (kafka, api, authority) = (KafkaFixture::with_mock_cluster(3), MockApi::new(), CertificateAuthority::new());
    let (client_certificate, key) = authority.issue_certificate("loader");
    let config = build_rows_listener(&(api.build_target_block("") + &kafka.build_buffer_block("SETTINGS")));
    let run_check = |port: u16, password: &str, tls: &str| {
        let settings = format!(
            "brokers = \"127.0.0.1:{port}\", role = send, {tls}
             sasl {{ mechanism = PLAIN, user = loader, password = {password} }}"
        );
        let node = TestEnvironment::new(&config.replace("SETTINGS", &settings));
        node.write_file("ca.pem", authority.to_pem());
        node.write_file("client.pem", client_certificate.pem());
        node.write_file("client.key", key.serialize_pem());
        let output = node.run_command(&["check"]);
        assert!(!output.get_combined_output().contains(password));
        output
    };
    let plaintext_port = start_sasl_proxy(&kafka);
    let [tls_port, wrong_hostname_port] = ["127.0.0.1", "kafka.example"]
        .map(|name| authority.start_tls_proxy(plaintext_port, name, b"", Some(&authority)));
    let tls = "tls { caFile = ca.pem, certFile = client.pem, keyFile = client.key }";
    run_check(tls_port, "right-password", tls).assert_exit_code(0).assert_output_contains("has 3 partitions");
    run_check(plaintext_port, "right-password", "tls = false").assert_exit_code(0);
    std::thread::scope(|scope| {
        let failure_cases = [
            (tls_port, "wrong-password", tls, "correct `mechanism`, `user` and `password`"),
            (tls_port, "right-password", "tls = true", "`caFile`"),
            (wrong_hostname_port, "right-password", tls, "certificate verify failed"),
        ];
        for (port, password, tls, expected_message) in failure_cases {
            let run_check = &run_check;
            scope.spawn(move || {
                run_check(port, password, tls).assert_exit_code(1).assert_output_contains(expected_message)
            });
        }
    });
}
