//! A proxy for an FTP or SFTP server that interrupts transfers.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

use super::fixtures::{DirectoryFixture, DirectoryKind};

/// A TCP proxy on 127.0.0.2 that aborts or stalls the first connections to reach `FAULT_THRESHOLD_BYTES`.
pub struct FaultProxy {
    port: u16,
    faults: Arc<FaultState>,
    _shutdown_sender: tokio::sync::oneshot::Sender<()>,
}

struct FaultState {
    remaining_count: AtomicUsize,
    should_stall: AtomicBool,
}

impl FaultProxy {
    const FAULT_THRESHOLD_BYTES: usize = 50_000;

    /// Builds the URI of `fixture`, with the address of this proxy in place of the server's.
    pub fn build_uri(&self, fixture: &DirectoryFixture, options: &str) -> String {
        let uri = fixture
            .build_uri(options)
            .replace(&format!("127.0.0.1:{}", fixture.get_port()), &format!("127.0.0.2:{}", self.port));
        let known_hosts_path = format!("{}/known_hosts", fixture.server_directory.display());
        match fs::read_to_string(&known_hosts_path) {
            Ok(line) => {
                let line = format!("[127.0.0.2]:{} {}", self.port, line.split_once(' ').unwrap().1);
                uri.replace(&known_hosts_path, fixture.write_file(".known", line).to_str().unwrap())
            }
            Err(_) => uri,
        }
    }

    pub fn set_fault_count(&self, fault_count: usize) {
        self.faults.remaining_count.store(fault_count, Ordering::SeqCst);
    }

    pub fn get_remaining_fault_count(&self) -> usize {
        self.faults.remaining_count.load(Ordering::SeqCst)
    }

    /// Makes the next `fault_count` faults stall the connection without closing it, like a network partition.
    pub fn stall_connections(&self, fault_count: usize) {
        self.faults.should_stall.store(true, Ordering::SeqCst);
        self.set_fault_count(fault_count);
    }

    pub fn start_proxy(fixture: &DirectoryFixture, faults: usize) -> Self {
        // The proxy binds the server's data port numbers exclusively until its thread exits.
        static DATA_PORT_LOCKS: [tokio::sync::Mutex<()>; 4] = [const { tokio::sync::Mutex::const_new(()) }; 4];
        let port_guard = DATA_PORT_LOCKS[fixture.kind as usize].blocking_lock();
        let control_listener = std::net::TcpListener::bind("127.0.0.2:0").unwrap();
        let port = control_listener.local_addr().unwrap().port();
        let mut routes = vec![(control_listener, fixture.get_port())];
        if fixture.kind != DirectoryKind::Sftp {
            let range = fixture.read_server_setting(&format!("{}.data-ports", fixture.get_scheme()));
            let (first_port, last_port) = range.split_once(' ').unwrap();
            let bind_data_port = |port| Some((std::net::TcpListener::bind(("127.0.0.2", port)).ok()?, port));
            routes.extend((first_port.parse().unwrap()..=last_port.parse().unwrap()).filter_map(bind_data_port));
        }
        let (_shutdown_sender, shutdown_receiver) = tokio::sync::oneshot::channel();
        let faults = Arc::new(FaultState { remaining_count: faults.into(), should_stall: false.into() });
        let proxy = Self { port, faults: faults.clone(), _shutdown_sender };
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                for (socket, server_port) in routes {
                    socket.set_nonblocking(true).unwrap();
                    let (socket, faults) = (TcpListener::from_std(socket).unwrap(), faults.clone());
                    tokio::spawn(async move {
                        while let Ok((client, _)) = socket.accept().await {
                            tokio::spawn(proxy_connection(client, server_port, faults.clone()));
                        }
                    });
                }
                _ = shutdown_receiver.await;
            });
            drop(port_guard);
        });
        proxy
    }
}

async fn proxy_connection(client: TcpStream, port: u16, faults: Arc<FaultState>) -> std::io::Result<()> {
    let (server_reader, server_writer) = TcpStream::connect(("127.0.0.1", port)).await?.into_split();
    let (client_reader, client_writer) = client.into_split();
    tokio::try_join!(
        forward_bytes(client_reader, server_writer, &faults),
        forward_bytes(server_reader, client_writer, &faults)
    )
    .map(drop)
}

async fn forward_bytes(
    mut reader: OwnedReadHalf,
    mut writer: OwnedWriteHalf,
    faults: &FaultState,
) -> std::io::Result<()> {
    let copied_byte_count =
        tokio::io::copy(&mut (&mut reader).take(FaultProxy::FAULT_THRESHOLD_BYTES as u64), &mut writer).await?;
    let consume_fault = || {
        faults
            .remaining_count
            .try_update(Ordering::SeqCst, Ordering::SeqCst, |remaining_count| remaining_count.checked_sub(1))
            .is_ok()
    };
    if copied_byte_count < FaultProxy::FAULT_THRESHOLD_BYTES as u64 || !consume_fault() {
        tokio::io::copy(&mut reader, &mut writer).await?;
        return writer.shutdown().await;
    }
    if faults.should_stall.load(Ordering::SeqCst) {
        std::future::pending::<()>().await;
    }
    Err(std::io::ErrorKind::ConnectionAborted.into())
}
