//! One PE's part of a map, and how handlers get at it while the program holds it.

use std::collections::HashMap;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::runs::Pause;
use super::{MapHasher, key};
use crate::base::{TICK, Wakeup};
use crate::pending::{Filler, Slot};
use crate::{Error, Mutex, MutexGuard, Pending, Result, TaskGroup, Team};

/// For so many ticks a handler blocks on the program's guard even if that holds up a call.
const PATIENCE: u64 = 10;

pub(super) type Entries<K, V> = HashMap<K, V, MapHasher>;

type Request<K, V> = Box<dyn FnOnce(&mut Entries<K, V>) + Send>;

pub(super) struct Table<K, V> {
    pub(super) team: Team,
    pub(super) entries: Mutex<Entries<K, V>>,
    /// Requests that could not wait for the entries, oldest first. The next handler to get them does these first.
    deferred: parking_lot::Mutex<Vec<Request<K, V>>>,
    has_deferred: AtomicBool,
    /// This PE's writes that have yet to be applied.
    pub(super) writes: TaskGroup,
    /// Whether another PE has been asked to check the hash of a key.
    pub(super) is_probed: AtomicBool,
    /// Whether the program has had the entries since their owners were last checked.
    pub(super) was_lent: AtomicBool,
    pub(super) grouping_pause: Pause,
}

impl<K, V> Table<K, V> {
    pub(super) fn new(team: &Team) -> Self {
        let (entries, deferred, has_deferred, is_probed, was_lent, grouping_pause) = Default::default();
        Self {
            team: team.clone(),
            entries,
            deferred,
            has_deferred,
            writes: team.task_group(),
            is_probed,
            was_lent,
            grouping_pause,
        }
    }

    /// Sends the writes that other threads have packed.
    pub(super) fn flush_others(&self) -> Result<()> {
        if self.writes.unfinished() > 0 { self.team.rt.messaging.flush_others() } else { Ok(()) }
    }

    /// Waits for the writes that this PE has made so far.
    pub(super) async fn quiet(&self) -> Result<()> {
        self.flush_others()?;
        self.writes.finished(|| "for its writes to a map to be applied".into()).await
    }

    /// Fails if the program has added a key that belongs to another PE.
    pub(super) fn check_owners(&self) -> Result<()>
    where
        K: Hash,
    {
        let is_stray = |key: &K| key::owner(key::hash(key), &self.team) != self.team.my_pe();
        if self.was_lent.swap(false, Relaxed) && self.team.num_pes() > 1 && self.entries.lock().keys().any(is_stray) {
            self.was_lent.store(true, Relaxed);
            let cause = "a key was added through `local` on a PE that is not its `owner`; use `insert`";
            return Err(Error::InvalidArgument(cause.into()));
        }
        Ok(())
    }

    /// For a handler: runs `request` on the entries, after all earlier ones. `None` means that the job has ended.
    #[inline]
    pub(super) async fn with_entries<R: Send + 'static>(
        &self,
        request: impl FnOnce(&mut Entries<K, V>) -> R + Send + 'static,
    ) -> Option<R> {
        if let Some(mut entries) = self.lock_unless_in_the_way() {
            return Some(request(self.catch_up(&mut entries)));
        }
        Box::pin(self.defer(request)).await
    }

    /// Blocking on the program's guard holds back the senders, which bounds memory. But the guard's thread may itself be
    /// waiting for room to send, which it gets only if handlers go on; or for other threads that are, as in a parallel loop.
    #[inline]
    fn lock_unless_in_the_way(&self) -> Option<MutexGuard<'_, Entries<K, V>>> {
        let (rt, mut entries, mut ticks) = (&self.team.rt, self.entries.try_lock(), 0);
        let is_overdue = |ticks| (ticks >= PATIENCE || self.has_deferred.load(Relaxed)) && rt.engine.holds_up_a_call();
        while entries.is_none() && !rt.messaging.has_locked_waiters() && !is_overdue(ticks) {
            (entries, ticks) = (self.entries.try_lock_for(TICK), ticks + 1);
        }
        entries
    }

    #[inline]
    fn catch_up<'e>(&self, entries: &'e mut Entries<K, V>) -> &'e mut Entries<K, V> {
        if self.has_deferred.load(Relaxed) {
            let mut deferred = self.deferred.lock();
            let requests = std::mem::take(&mut *deferred);
            self.has_deferred.store(false, Relaxed);
            drop(deferred);
            requests.into_iter().for_each(|request| request(entries));
        }
        entries
    }

    async fn defer<R: Send + 'static>(
        &self,
        request: impl FnOnce(&mut Entries<K, V>) -> R + Send + 'static,
    ) -> Option<R> {
        let rt = &self.team.rt;
        let slot = Slot::new(rt, Filler::Operation);
        let outcome = Pending::slot(slot.clone());
        let is_first = {
            let mut deferred = self.deferred.lock();
            deferred.push(Box::new(move |entries| slot.fill(Ok(catch_unwind(AssertUnwindSafe(|| request(entries)))))));
            !self.has_deferred.swap(true, Relaxed)
        };
        // Only the first looks for the lock, so a long queue costs a pass nothing.
        if is_first {
            let look = || Ok(self.entries.try_lock().map(|mut entries| _ = self.catch_up(&mut entries)));
            rt.until(Wakeup::Poll, || "for a guard on its part of a map".into(), look).await.ok()?;
        }
        Some(outcome.await.ok()?.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}
