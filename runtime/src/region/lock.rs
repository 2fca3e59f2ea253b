//! A lock that spans the PEs of a team.

use std::panic::Location;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::SharedRegion;
use super::block::Mechanism;
use crate::progress::{Duty, check_may_wait};
use crate::{Pending, Result, Team};

/// The next ticket to hand out, and the ticket that holds the lock. They are a cache line apart, on the first PE.
const NEXT: usize = 0;
const SERVING: usize = 8;

/// Tickets go in steps of this. Below it, `SERVING` has one more than the holder's number in the world.
const TICKET: u64 = 1 << 24;

/// Where each PE has, as text, the end of the place in the program where it made the lock.
const NAME: usize = 16;
type Name = [u8; 128];

/// A lock that one thread of one PE of a team holds at a time. It is fair: holders follow in the order that they asked.
///
/// It guards whatever the program agrees that it does, usually parts of regions. It is not re-entrant. This is a handle:
/// clone it, or send it to the team's members inside a message.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct DistributedLock(SharedRegion<u64>);

/// The holding of a [`DistributedLock`]. Releasing it first completes this PE's puts and atomics, so the next holder
/// sees them.
#[derive(Debug)]
#[must_use = "the lock is released when this is dropped"]
pub struct DistributedLockGuard(Option<DistributedLock>);

impl Team {
    /// Makes a lock. Collective.
    #[track_caller]
    pub fn distributed_lock(&self) -> Result<DistributedLock> {
        DistributedLock::new(self.region(NAME + size_of::<Name>() / 8)?, Location::caller())
    }

    /// Starts a [`distributed_lock`](Self::distributed_lock).
    #[track_caller]
    pub fn distributed_lock_async(&self) -> Pending<DistributedLock> {
        let (words, site) = (self.region_async(NAME + size_of::<Name>() / 8), Location::caller());
        Pending::watch(&self.rt, async move { DistributedLock::new(words.await?, site) })
    }
}

impl DistributedLock {
    fn new(words: SharedRegion<u64>, site: &Location<'_>) -> Result<Self> {
        let (text, mut name) = (site.to_string(), [b' '; size_of::<Name>()]);
        name.iter_mut().rev().zip(text.bytes().rev()).for_each(|(place, byte)| *place = byte);
        words.local().put(NAME, &bytemuck::pod_collect_to_vec(&name)).map(|()| Self(words))
    }

    /// Waits for the lock, running handlers meanwhile.
    #[track_caller]
    pub fn lock(&self) -> Result<DistributedLockGuard> {
        check_may_wait("lock")?;
        self.0.team().rt.wait("lock", self.clone().wait_for(self.0.at(0).fetch_add(NEXT, TICKET)?))
    }

    /// Joins the queue for the lock now, and gives the guard when its turn comes.
    #[track_caller]
    pub fn lock_async(&self) -> Pending<DistributedLockGuard> {
        match self.0.at(0).fetch_add(NEXT, TICKET) {
            Ok(ticket) => Pending::spawn(&self.0.team().rt, Duty::Work, self.clone().wait_for(ticket)),
            Err(error) => Pending::ready(Err(error)),
        }
    }

    /// Takes the lock if nobody holds it or waits for it.
    pub fn try_lock(&self) -> Result<Option<DistributedLockGuard>> {
        let serving = self.0.at(0).load(SERVING)? / TICKET * TICKET;
        let is_mine = self.0.at(0).compare_exchange(NEXT, serving, serving.wrapping_add(TICKET))? == serving;
        is_mine.then(|| self.clone().hold()).transpose()
    }

    /// What this PE adds to `SERVING` while it holds the lock.
    fn mark(&self) -> u64 {
        (self.0.team().rt.me as u64 + 1) % TICKET
    }

    fn hold(self) -> Result<DistributedLockGuard> {
        self.0.at(0).add(SERVING, self.mark()).map(|()| DistributedLockGuard(Some(self)))
    }

    async fn wait_for(self, ticket: u64) -> Result<DistributedLockGuard> {
        // Over a network, those further back ask less often, so the first PE's load hardly grows with the queue.
        let step = if self.0.0.block.mechanism == Mechanism::Cpu { 0 } else { 10 };
        loop {
            let serving = self.0.at(0).load(SERVING)?;
            let (ahead, mark) = (ticket.wrapping_sub(serving / TICKET * TICKET) / TICKET, serving % TICKET);
            if ahead == 0 {
                return self.hold();
            }
            let pause = Duration::from_micros(step * ahead.min(1000));
            self.0.team().rt.pause(pause, || self.describe(ahead, mark)).await?;
        }
    }

    fn describe(&self, ahead: u64, mark: u64) -> String {
        let words = self.0.local().to_vec().unwrap_or_default();
        let name = String::from_utf8_lossy(bytemuck::cast_slice(words.get(NAME..).unwrap_or_default()));
        let holder = mark.checked_sub(1).map_or("another PE".into(), |pe| format!("PE {pe}"));
        format!("for the lock made at {}, which {holder} holds, with {} more ahead", name.trim_start(), ahead - 1)
    }
}

impl DistributedLockGuard {
    /// Releases the lock, as dropping the guard does, and reports a failure.
    pub fn unlock(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        let Some(lock) = self.0.take() else { return Ok(()) };
        lock.0.team().rt.quiet(None)?;
        lock.0.at(0).fetch_add(SERVING, TICKET - lock.mark()).map(drop)
    }
}

impl Drop for DistributedLockGuard {
    fn drop(&mut self) {
        // This fails only if the job has ended, which every later call reports.
        let _ = self.release();
    }
}
