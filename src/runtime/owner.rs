//! Changes the user of one thread, so that a command run as root creates files that the service can use.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{Gid, Uid};

/// Under `sudo`, makes this thread and the threads that it starts write as the owner of `state_directory`, so that the
/// service can open the files that they create. The other threads remain root.
pub fn switch_thread_to_owner(state_directory: &Path) {
    let Some((existing_path, owner)) = state_directory.ancestors().find_map(|path| Some((path, path.metadata().ok()?)))
    else {
        return;
    };
    if !rustix::process::geteuid().is_root() || owner.uid() == 0 {
        return;
    }
    let set_effective_user = |uid, gid| {
        _ = rustix::thread::set_thread_res_gid(Gid::ROOT, Gid::from_raw(gid), Gid::ROOT);
        _ = rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::from_raw(uid), Uid::ROOT);
    };
    set_effective_user(owner.uid(), owner.gid());
    if existing_path.metadata().is_err() {
        set_effective_user(0, 0);
    }
}
