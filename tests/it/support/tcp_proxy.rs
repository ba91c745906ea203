//! A TCP proxy on loopback that can close its connections, or pause forwarding without notifying either peer.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use url::Url;

pub struct TcpProxy {
    pub url: Url,
    is_paused: Arc<AtomicBool>,
    /// The client socket and the server socket of each connection.
    connections: Arc<Mutex<Vec<[TcpStream; 2]>>>,
}

impl TcpProxy {
    pub fn from_upstream(server: &Url) -> Self {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut url = server.clone();
        url.set_host(Some("127.0.0.1")).unwrap();
        url.set_port(Some(socket.local_addr().unwrap().port())).unwrap();
        let proxy = Self { url, is_paused: Arc::default(), connections: Arc::default() };
        let (address, is_paused, connections) =
            (server.socket_addrs(|| Some(5432)).unwrap(), proxy.is_paused.clone(), proxy.connections.clone());
        std::thread::spawn(move || {
            for client in socket.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&address[..]) else { continue };
                for (source, destination) in [(&client, &server), (&server, &client)] {
                    let (source, destination, is_paused) =
                        (source.try_clone().unwrap(), destination.try_clone().unwrap(), is_paused.clone());
                    std::thread::spawn(move || forward_bytes(source, destination, &is_paused));
                }
                connections.lock().unwrap().push([client, server]);
            }
        });
        proxy
    }

    /// Data sent while `is_paused` is true is delivered afterwards, as after a temporary network partition.
    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.store(is_paused, Ordering::Relaxed);
    }

    pub fn close_connections(&self) {
        self.connections.lock().unwrap().drain(..).flatten().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
    }

    /// Closes the server sockets and pauses forwarding, which leaves the client with half-open connections.
    pub fn close_upstream_connections(&self) {
        self.set_paused(true);
        self.connections.lock().unwrap().iter().for_each(|[_, server]| _ = server.shutdown(Shutdown::Both));
    }
}

impl Drop for TcpProxy {
    fn drop(&mut self) {
        self.close_connections();
        self.set_paused(false);
    }
}

fn forward_bytes(mut source: TcpStream, mut destination: TcpStream, is_paused: &AtomicBool) {
    _ = destination.set_nodelay(true);
    let mut buffer = [0; 16 << 10];
    loop {
        let length = source.read(&mut buffer).unwrap_or(0);
        while is_paused.load(Ordering::Relaxed) {
            std::thread::sleep(Duration::from_millis(10));
        }
        if length == 0 || destination.write_all(&buffer[..length]).is_err() {
            _ = destination.shutdown(Shutdown::Both);
            return;
        }
    }
}
