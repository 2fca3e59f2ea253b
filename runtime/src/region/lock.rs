//! A lock that spans the PEs of a team.

use std::panic::Location;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::SharedRegion;
use super::block::Mechanism;
use crate::base::{Progress, TaskKind, check_may_wait};
use crate::{Pending, Result, Team};

/// The sums of the requests that have been made and of those that are over. They are a cache line apart, on the first PE.
const NEXT: usize = 0;
const SERVING: usize = 8;

/// The number in the world of the PE that last took the lock.
const HOLDER: usize = 9;

/// Where each PE has, as text, the end of what a stall report calls the lock.
const NAME: usize = 16;
type Name = [u8; 128];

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
pub struct DistributedLockGuard(Option<(DistributedLock, Access)>);

impl Team {
    /// Makes a lock. Collective.
    #[track_caller]
    pub fn distributed_lock(&self) -> Result<DistributedLock> {
        DistributedLock::new(self.region(DistributedLock::WORDS)?, &format!("made at {}", Location::caller()))
    }

    /// Starts a [`distributed_lock`](Self::distributed_lock).
    #[track_caller]
    pub fn distributed_lock_async(&self) -> Pending<DistributedLock> {
        let (words, site) = (self.region_async(DistributedLock::WORDS), Location::caller());
        Pending::watch(&self.rt, async move { DistributedLock::new(words.await?, &format!("made at {site}")) })
    }
}

impl DistributedLock {
    pub(crate) const WORDS: usize = NAME + size_of::<Name>() / 8;

    /// A stall report has `text` after "the lock".
    pub(crate) fn new(words: SharedRegion<u64>, text: &str) -> Result<Self> {
        let mut name = [b' '; size_of::<Name>()];
        name.iter_mut().rev().zip(text.bytes().rev()).for_each(|(place, byte)| *place = byte);
        words.local().put(NAME, &bytemuck::pod_collect_to_vec(&name)).map(|()| Self(words))
    }

    /// Waits for the lock, running handlers meanwhile.
    #[track_caller]
    pub fn lock(&self) -> Result<DistributedLockGuard> {
        check_may_wait("lock")?;
        self.0.team().rt.wait("lock", self.request(Access::Write)?)
    }

    /// Joins the queue for the lock now, and gives the guard when its turn comes.
    #[track_caller]
    pub fn lock_async(&self) -> Pending<DistributedLockGuard> {
        match self.request(Access::Write) {
            Ok(granted) => Pending::spawn(&self.0.team().rt, TaskKind::Work, granted),
            Err(error) => Pending::finished(&self.0.team().rt, Err(error)),
        }
    }

    /// Takes the lock if nobody holds it or waits for it.
    pub fn try_lock(&self) -> Result<Option<DistributedLockGuard>> {
        let over = self.0.at(0).load(SERVING)?;
        let is_mine = self.0.at(0).compare_exchange(NEXT, over, over.wrapping_add(Access::Write as u64))? == over;
        is_mine.then(|| self.clone().hold(Access::Write)).transpose()
    }

    /// Joins the queue. Those behind never get the lock unless the future is run to its end.
    pub(crate) fn request(&self, access: Access) -> Result<impl Future<Output = Result<DistributedLockGuard>> + use<>> {
        Ok(self.clone().wait_for(access, self.0.at(0).fetch_add(NEXT, access as u64)?))
    }

    fn hold(self, access: Access) -> Result<DistributedLockGuard> {
        self.0.at(0).store(HOLDER, self.0.team().rt.me as u64).map(|()| DistributedLockGuard(Some((self, access))))
    }

    async fn wait_for(self, access: Access, ticket: u64) -> Result<DistributedLockGuard> {
        // Over a network, those further back ask less often, so the first PE's load hardly grows with the queue.
        let step = if self.0.0.block.mechanism == Mechanism::Cpu { 0 } else { 10 };
        let ahead = |over: u64| (ticket.wrapping_sub(over) >> 32) + (ticket.wrapping_sub(over) & u64::from(u32::MAX));
        let (rt, serving) = (&self.0.team().rt, || self.0.at(0).load(SERVING));
        let describe = || self.describe(serving().map_or(0, ahead));
        // Of this PE's waiters, only the first polls.
        let waiter = self.0.0.block.lock_waiters.join(ticket);
        rt.until_first(&waiter, describe).await?;
        while let Some(over) = Some(serving()?).filter(|&over| !access.admits(ticket, over)) {
            rt.pause(Duration::from_micros(step * ahead(over).min(1000)), describe).await?;
        }
        drop(waiter);
        self.hold(access)
    }

    fn describe(&self, ahead: u64) -> String {
        let words = self.0.local().to_vec().unwrap_or_default();
        let name = String::from_utf8_lossy(bytemuck::cast_slice(words.get(NAME..).unwrap_or_default()));
        let holder = self.0.at(0).load(HOLDER).map_or("another PE".into(), |pe| format!("PE {pe}"));
        format!("for the lock {}, which {holder} holds, with {} more ahead", name.trim_start(), ahead.saturating_sub(1))
    }
}

impl DistributedLockGuard {
    /// Releases the lock, as dropping the guard does, and reports a failure.
    pub fn unlock(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        let Some((lock, access)) = self.0.take() else { return Ok(()) };
        lock.0.team().rt.quiet(None)?;
        lock.0.at(0).fetch_add(SERVING, access as u64).map(drop)
    }
}

impl Drop for DistributedLockGuard {
    fn drop(&mut self) {
        // This fails only if the job has ended, which every later call reports.
        let _ = self.release();
    }
}
