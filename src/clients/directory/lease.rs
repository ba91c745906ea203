//! Detects whether a file is open for writing. The kernel grants a read lease only if no process, of any user or
//! container, has the file open for writing. A lease on another user's file requires `CAP_LEASE`.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::contract::WriterStatus;

/// The `statfs` types of file systems that other machines write to.
const SHARED_FILE_SYSTEM_TYPES: [u32; 13] = [
    0x0000_6969, // NFS
    0x0000_517b, // SMB
    0xff53_4d42, // CIFS
    0xfe53_4d42, // SMB2
    0x6573_5546, // FUSE and virtiofs
    0x0102_1997, // 9p
    0x00c3_6400, // Ceph
    0x6b41_4653, // AFS
    0x0116_1970, // GFS2
    0x7461_636f, // OCFS2
    0x0bd0_0bd0, // Lustre
    0x4750_4653, // GPFS
    0x786f_4256, // VirtualBox
];

/// Defined here, since the libc crate does not define it for every target.
const F_SETSIG: libc::c_int = 10;

/// Acquires and immediately releases a read lease. `file` must be open read-only.
pub fn get_writer_status(file: &File) -> WriterStatus {
    if rustix::fs::fstatfs(file)
        .is_ok_and(|file_system| SHARED_FILE_SYSTEM_TYPES.contains(&(file_system.f_type as u32)))
    {
        return WriterStatus::Unknown;
    }
    // A writer that opens the file during the lease causes a signal. The default, SIGIO, would terminate this process.
    let lease_result =
        call_fcntl(file, F_SETSIG, libc::SIGURG).and_then(|()| call_fcntl(file, libc::F_SETLEASE, libc::F_RDLCK));
    match lease_result.map_err(|error| error.kind()) {
        Ok(()) => {
            _ = call_fcntl(file, libc::F_SETLEASE, libc::F_UNLCK);
            WriterStatus::Closed
        }
        Err(io::ErrorKind::WouldBlock) => WriterStatus::Open,
        Err(io::ErrorKind::PermissionDenied) => {
            WriterStatus::PermissionDenied(get_time_since_change(file).unwrap_or_default())
        }
        Err(_) => WriterStatus::Unknown,
    }
}

fn get_time_since_change(file: &File) -> Option<Duration> {
    let metadata = file.metadata().ok()?;
    let changed_at = Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec().try_into().ok()?);
    SystemTime::now().duration_since(UNIX_EPOCH + changed_at).ok()
}

#[allow(unsafe_code)]
fn call_fcntl(file: &File, command: libc::c_int, argument: libc::c_int) -> io::Result<()> {
    // SAFETY: the descriptor is open, and each command used here takes a plain integer.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
