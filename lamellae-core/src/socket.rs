//! Stream sockets between PEs: waiting on them, accepting a peer, and detecting a lost host.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{SocketFlags, accept_with};

/// The longest wait for a connection at start-up, which the peer's kernel makes without the peer's help.
pub(crate) const CONNECTING: Duration = Duration::from_secs(30);
/// Probes are a second apart at best, and one that is lost must not end a job.
pub(crate) const LEAST_TIMEOUT: Duration = Duration::from_secs(4);

/// Sleeps until `descriptor` is ready or broken. Returns `false` if `timeout` ran out or a signal came first.
pub(crate) fn is_ready(descriptor: BorrowedFd<'_>, wanted: PollFlags, timeout: Duration) -> bool {
    let watched = &mut [PollFd::from_borrowed_fd(descriptor, wanted)];
    poll(watched, Timespec::try_from(timeout).ok().as_ref()) == Ok(1)
}

/// Makes a TCP connection fail once the other host's kernel has not answered for `timeout`; never, if that is over 24 days.
pub(crate) fn keep_alive(stream: impl AsFd, timeout: Duration) -> io::Result<()> {
    if let Ok(millis) = i32::try_from(timeout.max(LEAST_TIMEOUT).as_millis()) {
        let interval = (timeout / 16).clamp(Duration::from_secs(1), Duration::from_secs(3600));
        sockopt::set_tcp_keepidle(&stream, interval)?;
        sockopt::set_tcp_keepintvl(&stream, interval)?;
        sockopt::set_tcp_user_timeout(&stream, millis as u32)?;
        sockopt::set_socket_keepalive(&stream, true)?;
    }
    Ok(())
}

/// Takes the first connection to any of `listeners` that begins with one of `secrets`, and says with which.
pub(crate) fn accept_peer(listeners: &[impl AsFd], secrets: &[u64]) -> io::Result<(usize, OwnedFd)> {
    let start = Instant::now();
    while let Some(left) = CONNECTING.checked_sub(start.elapsed()) {
        let mut watched: Vec<_> = listeners.iter().map(|listener| PollFd::new(listener, PollFlags::IN)).collect();
        let _ = poll(&mut watched, Timespec::try_from(left).ok().as_ref());
        for listener in watched.iter().filter(|listener| !listener.revents().is_empty()) {
            let (mut stream, mut word) = (std::fs::File::from(accept_with(listener, SocketFlags::CLOEXEC)?), [0; 8]);
            sockopt::set_socket_timeout(&stream, Timeout::Recv, Some(CONNECTING / 6))?;
            if stream.read_exact(&mut word).is_ok()
                && let Some(index) = secrets.iter().position(|secret| secret.to_le_bytes() == word)
            {
                return Ok((index, stream.into()));
            }
        }
    }
    Err(Errno::TIMEDOUT.into())
}
