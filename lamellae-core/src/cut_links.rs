//! Noticing a link that is cut between two hosts only, from the TCP connections that a network library has over it.
//!
//! The kernel retransmits for about 15 minutes. `TCP_USER_TIMEOUT` would shorten that, but would also end the connection to a
//! PE that is only stopped. Such a PE's kernel still answers, so this looks for a connection that gets no answer at all.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use crate::Pe;

/// How many looks there are in one time-out.
const LOOKS: u32 = 4;

#[derive(Debug, Default)]
pub(crate) struct CutLinks {
    /// A PE at each address of another host.
    pub(crate) hosts: BTreeMap<IpAddr, Pe>,
    next_look: Option<Duration>,
    /// Since when each connection that has no answer has been seen so.
    unanswered: BTreeMap<(RawFd, Pe), Duration>,
}

impl CutLinks {
    /// A PE whose host has left a connection of this process without an answer for `timeout`, if it is time to look.
    pub(crate) fn find(&mut self, now: Duration, timeout: Duration) -> Option<Pe> {
        let later = now.saturating_add(timeout / LOOKS);
        if self.hosts.is_empty() || now < *self.next_look.get_or_insert(later) {
            return None;
        }
        self.next_look = Some(later);
        let entries = std::fs::read_dir("/proc/self/fd").ok()?.flatten();
        let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let since = |key| (key, self.unanswered.get(&key).copied().unwrap_or(now));
        self.unanswered = descriptors.filter_map(|fd| Some((fd, self.unanswered_peer(fd)?))).map(since).collect();
        self.unanswered.iter().find(|(_, since)| now - **since >= timeout - timeout / LOOKS).map(|((_, pe), _)| *pe)
    }

    fn unanswered_peer(&self, fd: RawFd) -> Option<Pe> {
        let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: the descriptor is not -1, and is only asked about itself, which is harmless if it has been closed. All
        // zeroes is a valid `tcp_info`, and the kernel writes at most `len` bytes of it.
        let (peer, info) = unsafe {
            let (peer, mut info) =
                (rustix::net::getpeername(BorrowedFd::borrow_raw(fd)).ok()??, std::mem::zeroed::<libc::tcp_info>());
            libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &raw mut len);
            (SocketAddr::try_from(peer).ok()?, info)
        };
        // The last two are ages. A receiver that has no room refuses what is sent again, but says so.
        let is_resent_in_vain = info.tcpi_retransmits >= 2 && info.tcpi_last_ack_recv > info.tcpi_last_data_sent + 100;
        self.hosts.get(&peer.ip().to_canonical()).copied().filter(|_| is_resent_in_vain || info.tcpi_probes >= 3)
    }
}
