//! The fair reader-writer locks of arrays and `RwDarc`s: one on each PE, and one for the team.
//!
//! A PE's lock is a few [`Words`] in a region, which only CPUs touch. Its owner queues for it. A peer that maps it may take it
//! while it is free, and so do a short operation without the owner's help, but never queues.

mod guard;
mod words;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

pub(crate) use guard::{Guarded, Mark, RawGuard};
pub use guard::{ReadGuard, WriteGuard};
use parking_lot::Mutex;
pub(crate) use words::{Permit, Words};

use crate::base::{Boxed, Hold, Site, WaitQueue, Wakeup, check_may_wait, is_in_program, thread_mark};
use crate::region::Access;
use crate::team::{Call, CollectiveOp};
use crate::{DistributedLock, Error, Result, SharedRegion, Team};

/// Where the team's lock starts among the words, after the first PE's own.
const GLOBAL: usize = size_of::<Words>() / size_of::<u64>();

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

impl RwLocks {
    /// `name` is the type that it is for, which `call` makes. The PEs must meet before any uses it.
    pub(crate) fn new<'a>(coll: &'a mut CollectiveOp<'_>, call: Call, name: &'static str) -> Boxed<'a, Self> {
        Box::pin(async move {
            let words = coll.region_within(call, GLOBAL + DistributedLock::WORDS, align_of::<Words>()).await?;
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

    /// The lock of `pe`, if it is mapped here.
    #[inline(always)]
    pub(crate) fn of(&self, pe: usize) -> Result<Option<&Words>> {
        // SAFETY: the aligned start of a part of a live region, which began as zeros, and which nothing else touches.
        Ok(self.words.at(pe).mapped()?.map(|words| unsafe { &*words.cast() }))
    }

    fn own(&self) -> Result<&Words> {
        Ok(self.of(self.team().my_pe())?.expect("a PE maps its own part"))
    }

    /// Whether this thread has a read guard on this PE's lock, from a blocking call.
    pub(crate) fn is_read_here(&self) -> Result<bool> {
        Ok(self.has_mark(Scope::Local) && !self.own()?.is_written())
    }

    /// Whether any thread has a guard from a blocking call.
    #[inline(always)]
    pub(crate) fn has_marks(&self) -> bool {
        self.marks.load(Relaxed) > 0
    }

    #[inline]
    fn has_mark(&self, scope: Scope) -> bool {
        self.has_marks() && self.holders.lock().contains(&(thread_mark(), scope))
    }

    /// Takes the lock of `pe`, if it is mapped here and that needs no waiting.
    #[inline(always)]
    pub(crate) fn try_acquire(&self, pe: usize, access: Access) -> Result<Option<Permit<'_>>> {
        Ok(self.of(pe)?.and_then(|words| words.try_acquire(access)))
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
            let words = self.own()?;
            // A holder that is no guard is about to let go. One waiter would make all that come after it wait too.
            let times = if self.holds() == 0 && self.waiters.is_empty() {
                self.team().rt.wait_policy().first_spins()
            } else {
                0
            };
            if let Some(permit) = (0..times).inspect(|_| std::hint::spin_loop()).find_map(|_| words.try_acquire(access))
            {
                return Ok(permit);
            }
            let ticket = words.take_ticket(access);
            let admitted = || Result::Ok(words.admit(ticket, access));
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
