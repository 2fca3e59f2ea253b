//! The locks around the workers, and what happens outside them: completions are reported, and wakers and sinks run,
//! only after a lock is released. No thread holds two workers' locks at once.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use lamellae_core::backend::{Engine as _, EngineLock};
use lamellae_core::{Completion, Error, Lane, Pe, Result, Ticket};
use parking_lot::MutexGuard;

use crate::engine::Engine;
use crate::home::Home;
use crate::sides::{Recipe, Side, Sides, State};

pub(crate) struct Shared {
    /// They are dropped first, because they may have this PE's segments in use as local buffers.
    pub(crate) sides: Sides,
    /// It outlasts shutdown, because its memory and mappings have to. Only [`with`](Self::with) may communicate.
    pub(crate) home: EngineLock<Home>,
    descriptors: [OwnedFd; 2],
    pub(crate) me: Pe,
    pub(crate) pes: usize,
    pub(crate) bytes_moved: AtomicU64,
}

impl Shared {
    pub(crate) fn new(home: Home, recipe: Recipe) -> Result<Self> {
        let lifeline = home.lifeline.as_fd().try_clone_to_owned().map_err(|error| Error::os("dup", error))?;
        let (descriptors, me, pes) = ([home.engine.worker.descriptor()?, lifeline], recipe.me, recipe.cards.len());
        Ok(Self {
            sides: Sides::new(recipe),
            home: EngineLock::new(home)?,
            descriptors,
            me,
            pes,
            bytes_moved: 0.into(),
        })
    }

    /// Runs `work` on the home worker; see [`EngineLock::with`].
    #[inline]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Home) -> Result<T>) -> Result<T> {
        // A call that finds its connection broken reports that through the callbacks.
        let work = |home: &mut Home| work(home).and_then(|value| home.engine.reap().map(|()| value));
        self.home.with(work, |closed| closed.into_iter().for_each(|error| self.close_sides(error)))
    }

    /// Runs `work` on a side worker, and then reports what finished.
    #[inline]
    pub(crate) fn with_side<T>(&self, side: &Side, work: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        self.with_locked(side, side.state.lock(), work)
    }

    #[inline]
    fn with_locked<T>(
        &self,
        side: &Side,
        mut state: MutexGuard<'_, State>,
        work: impl FnOnce(&mut Engine) -> Result<T>,
    ) -> Result<T> {
        let is_open = state.failure.clone().map_or_else(|| self.home.check(), Err);
        match is_open.and_then(|()| work(&mut state.engine)).and_then(|value| state.engine.reap().map(|()| value)) {
            Err(error) if Home::is_fatal(&error) => {
                state.failure = Some(error.clone());
                drop(state);
                self.with(|_| Err(error))
            }
            result => {
                self.sides.update(side, &mut state);
                let report = state.engine.report(0);
                drop(state);
                report.deliver(&self.home.sleeper);
                result
            }
        }
    }

    /// Stops every side worker, and fails what is unfinished there. Each call on a closed transport comes here, so that
    /// none can return while the first is still on its way.
    #[cold]
    fn close_sides(&self, error: &Error) {
        let is_orderly = self.home.lock().is_orderly();
        let stop = |engine: &mut Engine| (engine.close(is_orderly), engine.report(0));
        for (cancelled, report) in Vec::from_iter(self.sides.opened().map(|side| stop(&mut side.state.lock().engine))) {
            cancelled.into_iter().for_each(|token| token.fail(error.clone()));
            report.deliver(&self.home.sleeper);
        }
    }

    /// A side worker that another thread is using is left for the next poll.
    #[inline]
    pub(crate) fn poll(&self) -> Result<bool> {
        let mut news = self.with(Home::poll)?;
        for side in self.sides.active() {
            if let Some(state) = side.state.try_lock() {
                news |= self.with_locked(side, state, Engine::poll)?;
            }
        }
        Ok(news)
    }

    pub(crate) fn quiet_all(&self, done: &Completion) -> Result<()> {
        self.with(|home| home.engine.quiet(None, done))?;
        self.sides.active().try_for_each(|side| self.with_side(side, |engine| engine.quiet(None, done)))
    }

    /// A side worker drops its copy of a key when the home worker drops the original, or if it is busy, the next one.
    pub(crate) fn detach(&self, pe: Pe, serial: u64) {
        let kept = {
            let engine = &mut self.home.lock().engine;
            engine.peers.detach(pe, serial, engine.requests.is_busy(pe))
        };
        let Some(kept) = kept else { return };
        for side in self.sides.opened() {
            let engine = &mut side.state.lock().engine;
            if !engine.requests.is_busy(pe) {
                engine.peers.forget(pe, &kept);
            }
        }
    }

    pub(crate) fn arm(&self, lanes: &[Lane]) -> Option<Ticket> {
        // The ticket comes first: whatever another thread reaps or starts from now on ends the sleep.
        let ticket = self.home.sleeper.arm();
        let is_armed = self.with(Home::arm) == Ok(true)
            && self.sides.active().all(|side| self.with_side(side, Engine::arm) == Ok(true));
        (is_armed && !lanes.iter().any(|&lane| self.home.may_receive(lane))).then_some(ticket)
    }

    pub(crate) fn sleep(&self, ticket: Ticket, timeout: Duration) {
        let descriptors = self.descriptors.iter().chain(self.sides.active().map(|side| &side.descriptor));
        self.home.sleeper.sleep(ticket, &descriptors.map(AsFd::as_fd).collect::<Vec<_>>(), timeout);
    }
}
