//! A lock that spans the PEs of a team.

use std::panic::Location;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::SharedRegion;
use super::block::Mechanism;
use crate::base::{Hold, Progress, Site, TaskKind, Wakeup, check_may_wait, note_want};
use crate::{Pending, Result, Team};

/// The sums of the requests that have been made and of those that are over. They are a cache line apart, on the first PE.
const NEXT: usize = 0;
const SERVING: usize = 8;

/// The number in the world of the PE that last took the lock.
const HOLDER: usize = 9;

/// What a request for a fair reader-writer lock adds to a count. Its *ticket* is the sum of the requests before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub(crate) enum Access {
    Read = 1,
    Write = 1 << 32,
}

impl Access {
    /// Whether a request may go ahead, given the sum of those that are over. Readers that carry into the upper half only
    /// make the next reader wait for them.
    #[inline(always)]
    pub(crate) fn admits(self, ticket: u64, over: u64) -> bool {
        if self == Self::Read { ticket >> 32 == over >> 32 } else { ticket == over }
    }
}

/// A lock that one thread of one PE of a team holds at a time. It is fair: holders follow in the order that they asked.
///
/// It guards whatever the program agrees that it does, usually parts of regions. It is not re-entrant. This is a handle:
/// clone it, or send it to the team's members inside a message.
///
/// ```
/// # lamellae::run(|world| {
/// let (lock, total) = (world.distributed_lock()?, world.region::<usize>(1)?);
/// let guard = lock.lock()?;
/// total.at(0).put_value(0, total.at(0).get_value(0)? + 1)?;
/// guard.unlock()?;
/// world.barrier()?;
/// assert_eq!(total.at(0).get_value(0)?, world.num_pes());
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
#[must_use]
pub struct DistributedLock(SharedRegion<u64>);

/// The holding of a [`DistributedLock`]. Releasing it first completes this PE's puts and atomics, so the next holder
/// sees them.
#[derive(Debug)]
#[must_use = "the lock is released when this is dropped"]
pub struct DistributedLockGuard(Option<(DistributedLock, Access, bool)>);

impl Team {
    /// Makes a lock. Collective.
    #[track_caller]
    pub fn distributed_lock(&self) -> Result<DistributedLock> {
        Ok(DistributedLock::new(
            self.region(DistributedLock::WORDS)?,
            format!("the lock made at {}", Location::caller()),
        ))
    }

    /// Starts a [`distributed_lock`](Self::distributed_lock).
    #[track_caller]
    pub fn distributed_lock_async(&self) -> Pending<DistributedLock> {
        let (words, site) = (self.region_async(DistributedLock::WORDS), Location::caller());
        Pending::watch(
            &self.rt,
            async move { Ok(DistributedLock::new(words.await?, format!("the lock made at {site}"))) },
        )
    }
}

impl DistributedLock {
    pub(crate) const WORDS: usize = 16;

    /// `name` is what a report calls it.
    pub(crate) fn new(words: SharedRegion<u64>, name: String) -> Self {
        let _ = words.0.block.lock_hold.set(words.team().rt.holds.add(name, Some(words.0.block.id())));
        Self(words)
    }

    /// `None` only if a peer has sent the lock before this PE has finished making it.
    fn record(&self) -> Option<&Hold> {
        self.0.0.block.lock_hold.get().map(|hold| &**hold)
    }

    /// Waits for the lock, running handlers meanwhile.
    #[track_caller]
    pub fn lock(&self) -> Result<DistributedLockGuard> {
        check_may_wait("lock")?;
        self.0.team().rt.wait("lock", self.request(Access::Write, Location::caller())?)
    }

    /// Joins the queue for the lock now, and gives the guard when its turn comes.
    #[track_caller]
    pub fn lock_async(&self) -> Pending<DistributedLockGuard> {
        match self.request(Access::Write, Location::caller()) {
            Ok(granted) => Pending::spawn(&self.0.team().rt, TaskKind::Work, granted),
            Err(error) => Pending::finished(&self.0.team().rt, Err(error)),
        }
    }

    /// Takes the lock if nobody holds it or waits for it.
    #[track_caller]
    pub fn try_lock(&self) -> Result<Option<DistributedLockGuard>> {
        let over = self.0.at(0).load(SERVING)?;
        let is_mine = self.0.at(0).compare_exchange(NEXT, over, over.wrapping_add(Access::Write as u64))? == over;
        let site = Location::caller();
        is_mine.then(|| self.clone().hold(Access::Write, site)).transpose()
    }

    /// Joins the queue. Those behind never get the lock unless the future is run to its end.
    pub(crate) fn request(
        &self,
        access: Access,
        site: Site,
    ) -> Result<impl Future<Output = Result<DistributedLockGuard>> + use<>> {
        Ok(self.clone().wait_for(access, self.0.at(0).fetch_add(NEXT, access as u64)?, site))
    }

    fn hold(self, access: Access, site: Site) -> Result<DistributedLockGuard> {
        let is_recorded = self.record().inspect(|hold| hold.begin(site)).is_some();
        self.0
            .at(0)
            .store(HOLDER, self.0.team().rt.me as u64)
            .map(|()| DistributedLockGuard(Some((self, access, is_recorded))))
    }

    async fn wait_for(self, access: Access, ticket: u64, site: Site) -> Result<DistributedLockGuard> {
        // Over a network, those further back ask less often, so the first PE's load hardly grows with the queue.
        let step = if self.0.0.block.mechanism == Mechanism::Cpu { 0 } else { 10 };
        let ahead = |over: u64| (ticket.wrapping_sub(over) >> 32) + (ticket.wrapping_sub(over) & u64::from(u32::MAX));
        let (rt, serving) = (&self.0.team().rt, || self.0.at(0).load(SERVING));
        let describe = || self.describe(serving().map_or(0, ahead));
        // Of this PE's waiters, only the first polls.
        let waiter = self.0.0.block.lock_waiters.join(ticket);
        rt.until_first(&waiter, describe).await?;
        let (mut due, mut round) = (Duration::ZERO, 0);
        let admitted = || {
            let (now, latest) = (if step > 0 { rt.transport.now() } else { due }, rt.witnesses.round());
            if std::mem::replace(&mut round, latest) == latest && now < due {
                return Ok(None);
            }
            let over = serving()?;
            due = now + Duration::from_micros(step * ahead(over).min(1000));
            Ok(access.admits(ticket, over).then_some(()))
        };
        rt.until(Wakeup::Poll, describe, admitted).await?;
        drop(waiter);
        self.hold(access, site)
    }

    fn describe(&self, ahead: u64) -> String {
        note_want((self.0.0.block.id(), 0));
        let name = self.record().map_or("a lock", |hold| &hold.name);
        let holder = self.0.at(0).load(HOLDER).map_or("another PE".into(), |pe| format!("PE {pe}"));
        let queue = if ahead > 1 { format!(", with {} more ahead", ahead - 1) } else { String::new() };
        format!("for {name}, which {holder} holds{queue}")
    }
}

impl DistributedLockGuard {
    /// Releases the lock, as dropping the guard does, and reports a failure.
    pub fn unlock(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        let Some((lock, access, is_recorded)) = self.0.take() else { return Ok(()) };
        lock.record().filter(|_| is_recorded).inspect(|hold| hold.end());
        lock.0.team().rt.quiet(None)?;
        lock.0.at(0).fetch_add(SERVING, access as u64)?;
        // The next may be a task, and this thread about to sleep in its executor.
        if !lock.0.0.block.lock_waiters.is_empty() {
            lock.0.team().rt.engine.hand_over();
        }
        Ok(())
    }
}

impl Drop for DistributedLockGuard {
    fn drop(&mut self) {
        // This fails only if the job has ended, which every later call reports.
        let _ = self.release();
    }
}
