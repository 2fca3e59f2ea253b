//! The fair reader-writer locks of arrays and `RwDarc`s: one on each PE, and one for the team.
//!
//! A PE's lock is a few counts in a region, which only CPUs touch. Its owner queues for it. A peer that maps it may take it
//! while it is free, and so do a short operation without the owner's help, but never queues. A reader of one
//! element needs no lock if no writer comes meanwhile.

mod guard;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};

pub(crate) use guard::{Guarded, Mark, RawGuard};
pub use guard::{ReadGuard, WriteGuard};
use parking_lot::Mutex;

use crate::base::{Boxed, Hold, Site, WaitQueue, Wakeup, check_may_wait, is_in_program, thread_mark};
use crate::region::Access;
use crate::team::CollectiveOp;
use crate::{DistributedLock, Error, Result, SharedRegion, Team};

/// Where the team's lock starts among the words, clear of the cache lines of the first PE's own.
const GLOBAL: usize = 16;

/// Which of an object's locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Local,
    Global,
}

pub(crate) struct RwLocks {
    words: SharedRegion<u64>,
    pub(crate) global: DistributedLock,
    local: Arc<Hold>,
    /// How many [`RawGuard`]s there are on this PE.
    holds: AtomicUsize,
    /// The threads that have a lock because of a blocking call, and how many entries that is.
    holders: Mutex<Vec<(usize, Scope)>>,
    marks: AtomicUsize,
    /// Those that wait for this PE's lock. A peer releases it with no message, so the first of them polls.
    waiters: WaitQueue,
}

/// The sums of the requests that have been made and of those that are over, as [`Access`] says; and a *version*, which
/// goes up when a writer gets the lock and when it lets go.
type Counts = [AtomicU64; 3];

/// The holding of one PE's lock.
pub(crate) struct Permit<'a>(&'a Counts, Access);

impl<'a> Permit<'a> {
    /// For a request that has just been admitted.
    #[inline(always)]
    fn new(counts: &'a Counts, access: Access) -> Self {
        if access == Access::Write {
            // A plain store could wait in the CPU's buffer while this thread goes on to load another element. Two PEs that
            // each store one element and load the other's could then both see old values.
            counts[2].fetch_add(1, SeqCst);
            fence(Release);
        }
        Self(counts, access)
    }
}

/// A [`Permit`] that reports know of.
pub(crate) struct Held<'a> {
    hold: &'a Hold,
    _permit: Permit<'a>,
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.hold.end();
    }
}

/// Runs `read`, which may race with a writer, and returns its result if it has not.
#[inline(always)]
pub(crate) fn unless_written<R>(version: &AtomicU64, read: impl FnOnce() -> R) -> Option<R> {
    let before = version.load(SeqCst);
    let result = read();
    fence(Acquire);
    (version.load(Relaxed) == before & !1).then_some(result)
}

impl Drop for Permit<'_> {
    #[inline]
    fn drop(&mut self) {
        let [_, over, version] = self.0;
        match self.1 {
            Access::Read => drop(over.fetch_add(Access::Read as u64, Release)),
            Access::Write => {
                version.store(version.load(Relaxed) + 1, Release);
                over.store(over.load(Relaxed).wrapping_add(Access::Write as u64), Release);
            }
        }
    }
}

impl RwLocks {
    /// `name` is the type that it is for.
    pub(crate) fn new<'a>(coll: &'a mut CollectiveOp<'_>, name: &'static str) -> Boxed<'a, Self> {
        Box::pin(async move {
            let words = coll.region(GLOBAL + DistributedLock::WORDS, 128).await?;
            let made = coll.site.filter(|site| is_in_program(site)).map(|site| format!(" made at {site}"));
            let owner = format!("the `{name}`{}", made.unwrap_or_default());
            let global = DistributedLock::new(words.sub_region(GLOBAL..)?, format!("the lock of {owner}"));
            let local = coll.rt.holds.add(format!("its own lock of {owner}"), None);
            Ok(Self {
                words,
                global,
                local,
                holds: 0.into(),
                holders: Mutex::default(),
                marks: 0.into(),
                waiters: WaitQueue::default(),
            })
        })
    }

    #[inline]
    pub(crate) fn team(&self) -> &Team {
        self.words.team()
    }

    #[inline(always)]
    fn counts(&self, pe: usize) -> Result<Option<&Counts>> {
        // SAFETY: the first three words of a part of a live region, which nothing touches but through these atomics.
        Ok(self.words.at(pe).mapped()?.map(|words| unsafe { &*words.cast() }))
    }

    fn own_counts(&self) -> Result<&Counts> {
        Ok(self.counts(self.team().my_pe())?.expect("a PE maps its own part"))
    }

    /// For [`unless_written`], if the lock of `pe` is mapped here. It is odd while a writer has the lock.
    #[inline(always)]
    pub(crate) fn version(&self, pe: usize) -> Result<Option<&AtomicU64>> {
        Ok(self.counts(pe)?.map(|counts| &counts[2]))
    }

    /// Whether this thread has a read guard on this PE's lock, from a blocking call.
    pub(crate) fn is_read_here(&self) -> Result<bool> {
        Ok(self.has_mark(Scope::Local) && self.own_counts()?[2].load(Relaxed).is_multiple_of(2))
    }

    #[inline]
    fn has_mark(&self, scope: Scope) -> bool {
        self.marks.load(Relaxed) > 0 && self.holders.lock().contains(&(thread_mark(), scope))
    }

    /// Takes the lock of `pe`, if it is mapped here and that needs no waiting.
    #[inline(always)]
    pub(crate) fn try_acquire(&self, pe: usize, access: Access) -> Result<Option<Permit<'_>>> {
        let Some(counts @ [requests, over, _]) = self.counts(pe)? else { return Ok(None) };
        let ticket = requests.load(Acquire);
        let is_mine = access.admits(ticket, over.load(Acquire))
            && requests.compare_exchange(ticket, ticket.wrapping_add(access as u64), Acquire, Relaxed).is_ok();
        Ok(is_mine.then(|| Permit::new(counts, access)))
    }

    /// Takes this PE's lock for writing, if it is free, to keep it across waits. Reports then name the call at `site`.
    pub(crate) fn try_hold(&self, site: Site) -> Result<Option<Held<'_>>> {
        let permit = self.try_acquire(self.team().my_pe(), Access::Write)?;
        Ok(permit.inspect(|_| self.local.begin(site)).map(|_permit| Held { hold: &self.local, _permit }))
    }

    /// Waits for this PE's lock. Those behind never get it unless the future, once polled, is run to its end.
    pub(crate) async fn acquire(&self, access: Access) -> Result<Permit<'_>> {
        match self.try_acquire(self.team().my_pe(), access)? {
            Some(permit) => Ok(permit),
            None => self.queue(access).await,
        }
    }

    fn queue(&self, access: Access) -> Boxed<'_, Permit<'_>> {
        Box::pin(async move {
            let counts @ [requests, over, _] = self.own_counts()?;
            let ticket = requests.fetch_add(access as u64, Relaxed);
            let admitted =
                || Result::Ok(access.admits(ticket, over.load(Acquire)).then(|| Permit::new(counts, access)));
            let describe = || format!("for {}, which one of its guards holds", self.local.name);
            if let Some(permit) = admitted()? {
                return Ok(permit);
            }
            let (rt, waiter) = (&self.team().rt, self.waiters.join(ticket));
            rt.until_first(&waiter, describe).await?;
            rt.until(Wakeup::Poll, describe, admitted).await
        })
    }

    /// How many guards there are on this PE.
    pub(crate) fn holds(&self) -> usize {
        self.holds.load(Acquire)
    }

    /// Fails if this thread may not block here, or would wait for a guard of its own. Whether it would have to depends on
    /// the other PEs, so any guard in `scope` counts, and the mistake shows on the first run.
    #[inline]
    pub(crate) fn check_may_wait(&self, call: &'static str, scope: Scope) -> Result<()> {
        if self.has_mark(scope) {
            let place = "while this thread has a guard on the same data, or is inside a call that locks it; use the guard, or drop it first";
            return Err(Error::WouldDeadlock { call, place });
        }
        check_may_wait(call)
    }
}
