//! Refusing collectives that several threads make on one team at once.
//!
//! Such calls take their places in a different order on each PE, and their signatures need not differ. A call that finds
//! another thread blocked in the team therefore keeps its place, and uses it to tell every member. The calls around it
//! are suspect too, so all are refused until a barrier brings the members back in step.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::{Call, Team, Turn};
use crate::progress::{check_may_wait, in_handler};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Race {
    /// One more than the number of the latest blocking collective.
    blocked_until: AtomicU64,
    has_happened: AtomicBool,
}

/// The signature with which a PE reports a race.
pub(super) fn race_call() -> Call {
    Call::new("a collective from several threads")
}

impl Team {
    /// Takes the next place for a blocking call. The caller must then take that [`Turn`].
    #[inline(always)]
    #[track_caller]
    pub(super) fn enqueue_blocking(&self, call: &'static str) -> Result<u64> {
        check_may_wait(call)?;
        let (state, number) = (self.state(), self.enqueue());
        let overlaps = state.race.blocked_until.swap(number + 1, Relaxed) > state.serving.load(Acquire);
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
        if is_race { self.run_at(call, number, async |turn| turn.report_race().await) } else { Ok(()) }
    }

    /// Whether an `_async` form that is called now races with another thread. A handler's has no order to keep.
    pub(crate) fn would_race(&self) -> bool {
        let (Race { blocked_until, has_happened }, serving) = (&self.state().race, &self.state().serving);
        if self.num_pes() > 1 && !in_handler() && blocked_until.load(Relaxed) > serving.load(Acquire) {
            has_happened.store(true, Relaxed);
        }
        has_happened.load(Relaxed)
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

impl Turn<'_> {
    /// Fails on every member.
    pub(crate) async fn report_race<T>(&mut self) -> Result<T> {
        self.agree(race_call()).await?;
        Err(Error::ConcurrentCollectives { pe: self.rt.me })
    }
}
