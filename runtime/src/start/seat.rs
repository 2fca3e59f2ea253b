//! Whose the launcher's variables are, and what ties a PE to its launcher.
//!
//! A program that a PE starts inherits the variables, and must not take the PE's place. So a PE maps a file whose name has a
//! digest of them, and a process that finds that name in an ancestor's mappings is a job of its own.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Once, OnceLock};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{fcntl_dupfd_cloexec, fcntl_getfd, retry_on_intr};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::net::sockopt::socket_type;
use rustix::process::{Signal, getpid, getppid, kill_process};

use crate::base::loading_library;
use crate::launch::parent_of;

const VARIABLES: [&str; 6] = ["PMI_FD", "PMI_JOBID", "PMI_RANK", "PMI_SIZE", "PMIX_NAMESPACE", "PMIX_RANK"];

fn mark() -> String {
    let mut hasher = DefaultHasher::new();
    VARIABLES.map(std::env::var_os).hash(&mut hasher);
    format!("lamellae-pe-{:016x}", hasher.finish())
}

/// What `PMI_FD` names, if that is a socket.
fn pmi_socket() -> Option<BorrowedFd<'static>> {
    let fd: RawFd = std::env::var("PMI_FD").ok()?.parse().ok().filter(|&fd| fd >= 0)?;
    // SAFETY: it is not -1, and is only asked what it is or duplicated, which is harmless if it is closed.
    Some(unsafe { BorrowedFd::borrow_raw(fd) }).filter(|&fd| socket_type(fd).is_ok())
}

/// Says that this process is the PE that the variables describe, for the rest of its life.
pub(super) fn take() {
    static ONCE: Once = Once::new();
    // SAFETY: the mapping is new, and cannot be read or written.
    let map = |file| unsafe { mmap(std::ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE, file, 0) };
    ONCE.call_once(|| _ = memfd_create(mark(), MemfdFlags::CLOEXEC).and_then(map));
}

/// Whether the variables are those of a PE above this process.
pub(super) fn is_taken() -> bool {
    // A PE's socket does not outlive an `exec`, so one that has is meant for this process.
    let has_socket = pmi_socket().is_some_and(|socket| fcntl_getfd(socket).is_ok_and(|flags| flags.is_empty()));
    if has_socket || VARIABLES.iter().all(|name| std::env::var_os(name).is_none()) {
        return false;
    }
    let (mark, parent) = (mark(), getppid().map(|pid| pid.as_raw_pid()));
    let has_mark =
        |pid| std::fs::read(format!("/proc/{pid}/maps")).is_ok_and(|it| String::from_utf8_lossy(&it).contains(&mark));
    std::iter::successors(parent, |&pid| parent_of(pid)).any(has_mark)
}

/// Has this process killed when our launcher ends, if a wrapper stands between them. The kernel does that for a child.
/// Returns whether it has.
pub(super) fn follow_launcher() -> bool {
    // In a later job, the descriptor's number may be another socket's.
    static FOLLOWS: OnceLock<bool> = OnceLock::new();
    *FOLLOWS.get_or_init(|| {
        let is_child = std::env::var("PMI_JOBID").ok() == getppid().map(|parent| parent.to_string());
        let Some(Ok(socket)) = pmi_socket().filter(|_| !is_child).map(|it| fcntl_dupfd_cloexec(it, 0)) else {
            return false;
        };
        let watch = move || {
            if retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], None)).is_ok() {
                let _ = kill_process(getpid(), Signal::KILL);
            }
        };
        let thread = std::thread::Builder::new().name("lamellae-watch".into()).stack_size(64 << 10);
        loading_library(|| thread.spawn(watch)).is_ok()
    })
}
