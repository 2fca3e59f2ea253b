//! Watching the TCP connections of `net` and `tcp`, whose failures they do not report.
//!
//! When the provider cannot make a connection, it says "try again" for ever, as it also does about a PE that is only stopped. When one
//! breaks, it makes another, and the messages that were on their way are gone; so each check here is one of the message queues too.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use lamellae_core::backend::TcpConnection;
use lamellae_core::{Error, Pe, Result};
use rustix::time::{ClockId, clock_gettime};

/// How many checks there are in one time-out.
const CHECKS: u32 = 4;

pub(crate) struct Connections {
    /// Where each PE listens.
    addresses: Vec<SocketAddr>,
    me: Pe,
    timeout: Duration,
    /// By [`now`].
    next_check: Duration,
    /// The PEs for which the provider has said "try again" since the last check.
    refused: BTreeSet<Pe>,
    /// For how many checks in a row each of those has had no connection.
    unconnected: BTreeMap<Pe, u32>,
    /// The connections at the last check, if it looked.
    established: Established,
}

/// Every poll asks, so this is the clock that costs least. It may be a few milliseconds behind.
#[inline]
fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::MonotonicCoarse)).unwrap_or_default()
}

/// The address in a `sockaddr_in` or `sockaddr_in6`, which is what these providers' endpoints are named by.
fn socket_address(name: &[u8]) -> Option<SocketAddr> {
    let (&[low, high, port @ ..], rest) = name.split_first_chunk::<4>()?;
    let address = match i32::from(u16::from_ne_bytes([low, high])) {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(address, u16::from_be_bytes(port)))
}

/// The peer's address and this end's port, of each connection.
type Established = BTreeSet<(SocketAddr, u16)>;

fn established() -> Established {
    let established = TcpConnection::all().into_iter().flatten().filter(|connection| connection.is_established);
    established
        .map(|connection| (SocketAddr::new(connection.peer.ip(), connection.peer.port()), connection.port))
        .collect()
}

impl Connections {
    /// `None` if the endpoints' `names` are not those of sockets, or the `timeout` is for ever.
    pub(crate) fn new<'a>(me: Pe, names: impl Iterator<Item = &'a [u8]>, timeout: Duration) -> Option<Self> {
        let (addresses, timeout) =
            (names.map(socket_address).collect::<Option<_>>()?, timeout.max(Duration::from_secs(4)));
        let (next_check, (refused, unconnected, established)) =
            (now().checked_add(timeout / CHECKS)?, Default::default());
        Some(Self { addresses, me, timeout, next_check, refused, unconnected, established })
    }

    /// The provider has refused an operation on `pe`.
    #[cold]
    pub(crate) fn note_refusal(&mut self, pe: Pe) {
        self.refused.insert(pe);
    }

    /// The provider has taken an operation on `pe`.
    #[inline]
    pub(crate) fn note_success(&mut self, pe: Pe) {
        if !self.unconnected.is_empty() {
            self.unconnected.remove(&pe);
        }
    }

    /// The time until the next check is due.
    #[inline]
    pub(crate) fn time_to_check(&self) -> Duration {
        self.next_check.saturating_sub(now())
    }

    /// Fails if a PE cannot be reached. A provider that `is_busy` with other operations may refuse one for want of room.
    pub(crate) fn check(&mut self, is_busy: bool) -> Result<()> {
        self.next_check = now() + self.timeout / CHECKS;
        let mut refused = std::mem::take(&mut self.refused);
        let current = if is_busy || refused.is_empty() { BTreeSet::new() } else { established() };
        // A stopped PE's kernel accepts a connection, which lasts. One that missed the end of the last hangs up on each new one.
        let connected = BTreeSet::from_iter(current.intersection(&self.established).map(|&(peer, _)| peer));
        // The failure detector has connections too, so a list of none means nothing.
        refused.retain(|&pe| !current.is_empty() && !connected.contains(&self.addresses[pe]));
        self.established = current;
        self.unconnected = refused.into_iter().map(|pe| (pe, self.unconnected.get(&pe).unwrap_or(&0) + 1)).collect();
        let Some((&pe, _)) = self.unconnected.iter().find(|&(_, &checks)| checks > CHECKS) else { return Ok(()) };
        let Self { addresses, me, timeout, .. } = self;
        let fix = "a link is down, or a firewall is in the way";
        Err(Error::PeerFailed {
            pe,
            cause: format!("PE {me} could not connect to {} for {timeout:?}: {fix}", addresses[pe]),
        })
    }
}
