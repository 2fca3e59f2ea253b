//! Noticing a link that is cut between two hosts only, from the TCP connections that a network library has over it.
//!
//! The kernel retransmits for about 15 minutes. `TCP_USER_TIMEOUT` would shorten that, but would also end the connection to a
//! PE that is only stopped. Such a PE's kernel still answers, so this looks for a connection that gets no answer at all.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use crate::Pe;
use crate::backend::TcpConnection;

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
        let key = |it: TcpConnection| Some((it.fd, *self.hosts.get(&it.peer.ip().to_canonical())?));
        let since = |key| (key, self.unanswered.get(&key).copied().unwrap_or(now));
        self.unanswered =
            TcpConnection::all()?.into_iter().filter(|it| it.is_unanswered).filter_map(key).map(since).collect();
        self.unanswered.iter().find(|(_, since)| now - **since >= timeout - timeout / LOOKS).map(|((_, pe), _)| *pe)
    }
}
