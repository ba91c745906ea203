//! An FTP server that records the password of each login and rejects it.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};

use super::wait_until;

pub struct FtpLoginRecorder {
    pub address: SocketAddr,
    passwords: Arc<Mutex<Vec<String>>>,
}

impl FtpLoginRecorder {
    /// Binds a random loopback address, so that the address is still unused when a fixture refers to it later.
    pub fn start_server() -> Self {
        Self::start_server_at((Ipv4Addr::new(127, 1, fastrand::u8(..), fastrand::u8(1..255)), 2121).into())
    }

    /// Retries while another test has bound `address`.
    pub fn start_server_at(address: SocketAddr) -> Self {
        let mut listener = None;
        wait_until("the address is free", || {
            listener = TcpListener::bind(address).ok();
            listener.is_some()
        });
        let passwords = Arc::default();
        let weak_passwords = Arc::downgrade(&passwords);
        std::thread::spawn(move || {
            for stream in listener.unwrap().incoming().flatten().take_while(|_| weak_passwords.strong_count() > 0) {
                _ = serve_login(&stream, &weak_passwords);
            }
        });
        Self { address, passwords }
    }

    pub fn build_uri(&self, password: &str) -> String {
        format!("ftp://partner@{}/in?password={password}", self.address)
    }

    pub fn build_hosts_setting(&self) -> String {
        format!("hosts = [\"{}\"]\n", self.address)
    }

    /// Returns the passwords received since the previous call.
    pub fn take_passwords(&self) -> Vec<String> {
        std::mem::take(&mut self.passwords.lock().unwrap())
    }

    #[track_caller]
    pub fn assert_login_password(&self, expected_password: &str) {
        wait_until("the agent logs in", || !self.passwords.lock().unwrap().is_empty());
        self.take_passwords().iter().for_each(|password| assert_eq!(password, expected_password));
    }
}

impl Drop for FtpLoginRecorder {
    fn drop(&mut self) {
        self.passwords = Arc::default();
        // Wakes the thread, which then closes the socket.
        _ = TcpStream::connect(self.address);
    }
}

fn serve_login(mut stream: &TcpStream, passwords: &Weak<Mutex<Vec<String>>>) -> std::io::Result<()> {
    stream.write_all(b"220 ready\r\n")?;
    for line in BufReader::new(stream).lines() {
        match line?.split_once(' ') {
            Some(("USER", _)) => stream.write_all(b"331 password required\r\n")?,
            Some(("PASS", password)) => {
                passwords.upgrade().inspect(|passwords| passwords.lock().unwrap().push(password.to_owned()));
                return stream.write_all(b"530 login incorrect\r\n");
            }
            _ => stream.write_all(b"502 not implemented\r\n")?,
        }
    }
    Ok(())
}
