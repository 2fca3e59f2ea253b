//! Noticing that a launcher's process has ended before it joined, which Hydra and Slurm let pass.

use std::fs::read_to_string;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

/// How many processes the launcher has started on this host.
fn expected() -> Option<usize> {
    let hydra = std::env::var("MPI_LOCALNRANKS").ok().map(|count| count.parse().ok());
    hydra.unwrap_or_else(|| Some(std::env::var("SLURM_GTIDS").ok()?.split(',').count()))
}

/// The process that made a pair of sockets; zero if that is not known in this namespace.
fn maker(socket: &UnixStream) -> i32 {
    let (mut peer, mut len) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the socket is open, and the kernel writes at most `len` bytes.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &raw mut len)
    };
    peer.pid
}

/// The state and the parent of a process.
fn status(pid: i32) -> Option<(String, i32)> {
    let stat = read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit(')').next()?.split_whitespace();
    Some((fields.next()?.into(), fields.next()?.parse().ok()?))
}

/// Whether the daemon that made `socket` has fewer live children than it started. `None` if that cannot be known.
pub(super) fn has_one_ended(socket: &UnixStream) -> Option<bool> {
    let (expected, daemon) = (expected()?, maker(socket));
    let children = read_to_string(format!("/proc/{daemon}/task/{daemon}/children")).ok()?;
    let children: Vec<i32> = children.split_whitespace().filter_map(|pid| pid.parse().ok()).collect();
    let mut lineage = std::iter::successors(Some(std::process::id() as i32), |&pid| Some(status(pid)?.1));
    let has_ended = |pid: i32| {
        let is_gone = || !std::path::Path::new(&format!("/proc/{pid}")).exists();
        status(pid).map_or_else(is_gone, |(state, _)| state == "Z")
    };
    lineage
        .any(|pid| children.contains(&pid))
        .then(|| children.iter().filter(|&&pid| !has_ended(pid)).count() < expected)
}
