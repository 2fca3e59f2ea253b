//! One PE's view of its host: the state that the transport, its contexts and its collectives share.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use lamellae_core::{Error, Hosts, Lane, Pe, Result};

use crate::arena::{Arena, Liveness};
use crate::inbox::{Inbox, Layout};
use crate::space::Space;

/// How often a waiting PE checks that its peers are alive.
pub(crate) const LIVENESS_PERIOD: Duration = Duration::from_millis(250);

/// The shortest time between two such checks on one host.
const HOST_PERIOD: Duration = Duration::from_millis(50);

pub(crate) struct Node {
    pub(crate) me: Pe,
    pub(crate) hosts: Hosts,
    pub(crate) layout: Layout,
    /// Indexed by PE; `None` on another host. Each begins with a reserved inbox of `layout`.
    pub(crate) arenas: Vec<Option<Arc<Arena>>>,
    pub(crate) own: Arc<Arena>,
    pub(crate) space: Space,
    /// `None` if the PEs are threads of one process.
    pub(crate) liveness: Option<Liveness>,
    pub(crate) next_liveness_check: AtomicU64,
    /// For each lane, whether a thread is taking a message from it.
    pub(crate) receiving: [AtomicBool; Lane::ALL.len()],
    pub(crate) closed: AtomicBool,
    pub(crate) bytes_moved: AtomicU64,
}

impl Node {
    #[inline]
    pub(crate) fn arena(&self, pe: Pe) -> Result<&Arena> {
        match self.arenas.get(pe) {
            Some(Some(arena)) => Ok(arena),
            _ => Err(Error::Unreachable(pe)),
        }
    }

    #[inline]
    pub(crate) fn inbox(&self, pe: Pe) -> Result<Inbox<'_>> {
        // SAFETY: the invariant of `arenas`.
        Ok(unsafe { Inbox::new(self.arena(pe)?.base, &self.layout) })
    }

    #[inline]
    pub(crate) fn own_inbox(&self) -> Inbox<'_> {
        // SAFETY: `own` is one of `arenas`.
        unsafe { Inbox::new(self.own.base, &self.layout) }
    }

    /// The inbox of every PE on this host.
    pub(crate) fn inboxes(&self) -> impl Iterator<Item = (Pe, Inbox<'_>)> {
        (0..self.arenas.len()).filter_map(|pe| Some((pe, self.inbox(pe).ok()?)))
    }

    /// Fails once the transport is closed or a peer has failed.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match (self.closed.load(Relaxed), self.own_inbox().header().failed.load(Acquire)) {
            (false, 0) => Ok(()),
            (closed, failed) => Err(self.failure(closed, failed)),
        }
    }

    /// Frees a range of the arena. After a failure a peer may still be using it, so it then goes with the arena.
    pub(crate) fn give_back(&self, offset: usize) {
        if self.check().is_ok() {
            self.space.give_back(offset);
        }
    }

    /// Tells every PE on the host that `pe` has failed, unless it already knows of a failure.
    pub(crate) fn announce_failure(&self, pe: Pe) {
        for (_, inbox) in self.inboxes() {
            let _ = inbox.header().failed.compare_exchange(0, pe + 1, SeqCst, Relaxed);
            inbox.header().bell.ring();
        }
    }

    /// Looks for a dead peer, if it is time to.
    pub(crate) fn check_liveness(&self, now: Duration) {
        let Some(liveness) = &self.liveness else { return };
        if (now.as_millis() as u64) < self.next_liveness_check.load(Relaxed) {
            return;
        }
        self.next_liveness_check.store((now + LIVENESS_PERIOD).as_millis() as u64, Relaxed);
        // One PE checks for the whole host, because the kernel walks every lock for each PE that is tested. A due time that
        // is far in the future was written by a PE with another clock, and is ignored.
        let (now, period) = (now.as_millis() as u64, HOST_PERIOD.as_millis() as u64);
        let claim = |due: u64| (!(now + 1..=now + 2 * period).contains(&due)).then_some(now + period);
        if self
            .inboxes()
            .next()
            .is_some_and(|(_, first)| first.header().next_check.try_update(Relaxed, Relaxed, claim).is_err())
        {
            return;
        }
        let dead = |(pe, inbox): &(Pe, Inbox<'_>)| {
            *pe != self.me && liveness.is_dead(*pe) && !inbox.header().leaving.load(SeqCst)
        };
        if let Some((pe, _)) = self.inboxes().find(dead) {
            self.announce_failure(pe);
        }
    }

    #[cold]
    fn failure(&self, closed: bool, failed: usize) -> Error {
        let Some(pe) = failed.checked_sub(1).filter(|_| !closed) else { return Error::Closed };
        let cause = match self.arena(pe) {
            Ok(_) => "it left the job without shutting down",
            Err(_) => "it is gone or out of reach, a PE on this host reports",
        };
        Error::PeerFailed { pe, cause: cause.into() }
    }
}
