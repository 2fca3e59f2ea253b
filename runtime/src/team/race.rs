//! Refusing collectives that several threads make on one team at once.
//!
//! Such calls take their places in a different order on each PE, and their signatures need not differ. A call that finds
//! another thread waiting in the team therefore keeps its place, and uses it to tell every member. The calls around it
//! are suspect too, so all are refused until a barrier brings the members back in step.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::{Call, CollectiveOp, Team};
use crate::base::{check_may_wait, in_handler, thread_mark};
use crate::collectives::Race;
use crate::{Error, Pending, Result};

impl Race {
    /// Whether another thread is waiting for an `_async` collective that is not over.
    #[cold]
    fn is_awaited_elsewhere(&self, serving: u64) -> bool {
        let (until, thread) = *self.awaited_until.lock();
        until > serving && thread != thread_mark()
    }
}

/// The signature with which a PE reports a race.
pub(super) fn race_call() -> Call {
    Call::new("a collective from several threads")
}

impl Team {
    /// Takes the next place for a blocking call. The caller must then run that [`CollectiveOp`].
    #[inline(always)]
    #[track_caller]
    pub(super) fn enqueue_blocking(&self, call: &'static str) -> Result<u64> {
        check_may_wait(call)?;
        self.check_outside_pool(call)?;
        let (state, number) = (self.state(), self.state().enqueue());
        let (blocked_until, serving) =
            (state.race.blocked_until.swap(number + 1, Relaxed), state.serving.load(Acquire));
        let overlaps = blocked_until > serving || serving != number && state.race.is_awaited_elsewhere(serving);
        if overlaps || state.race.has_happened.load(Relaxed) {
            self.judge_race(call, number, overlaps)?;
        }
        Ok(number)
    }

    #[cold]
    #[track_caller]
    fn judge_race(&self, call: &'static str, number: u64, overlaps: bool) -> Result<()> {
        let is_race = self.num_pes() > 1 && (overlaps || !["barrier", "sync", "quiesce"].contains(&call));
        self.state().race.has_happened.store(is_race, Relaxed);
        if is_race { self.run_at(call, number, async |coll| coll.report_race().await) } else { Ok(()) }
    }

    /// Whether an `_async` form that is called now races with another thread. A handler's has no order to keep.
    pub(crate) fn would_race(&self) -> bool {
        let race = &self.state().race;
        let (blocked_until, serving) = (race.blocked_until.load(Relaxed), self.state().serving.load(Acquire));
        if self.num_pes() > 1 && !in_handler() && (blocked_until > serving || race.is_awaited_elsewhere(serving)) {
            race.has_happened.store(true, Relaxed);
        }
        race.has_happened.load(Relaxed)
    }

    /// Has a thread that waits for the collective `number` count as being in the team.
    #[track_caller]
    pub(crate) fn note_waits<T: Send + 'static>(&self, number: u64, mut collective: Pending<T>) -> Pending<T> {
        let team = self.clone();
        let poll = poll_fn(move |cx| {
            if !in_handler() {
                let mut awaited = team.state().race.awaited_until.lock();
                *awaited = if awaited.0 > number + 1 { *awaited } else { (number + 1, thread_mark()) };
            }
            Pin::new(&mut collective).poll(cx)
        });
        Pending::watch(&self.rt, poll)
    }

    /// Passes on the result of a blocking call, unless another thread has come in beside it.
    #[inline(always)]
    pub(crate) fn unless_raced<T>(&self, result: Result<T>) -> Result<T> {
        if result.is_ok() && self.state().race.has_happened.load(Relaxed) {
            return Err(Error::ConcurrentCollectives { pe: self.rt.me });
        }
        result
    }
}

impl CollectiveOp<'_> {
    /// Fails on every member.
    pub(crate) async fn report_race<T>(&mut self) -> Result<T> {
        self.agree(race_call()).await?;
        Err(Error::ConcurrentCollectives { pe: self.rt.me })
    }
}
