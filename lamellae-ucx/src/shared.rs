//! The locks around the workers, and what happens outside them: completions are reported, and wakers and sinks run,
//! only after a lock is released. No thread holds two workers' locks at once.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::Duration;

use lamellae_core::{Completion, Error, FdSleeper, Lane, Pe, Result, Ticket};
use parking_lot::{Mutex, MutexGuard};

use crate::engine::Engine;
use crate::home::Home;
use crate::sides::{Recipe, Side, Sides, State};

pub(crate) struct Shared {
    /// They are dropped first, because they may have this PE's segments in use as local buffers.
    pub(crate) sides: Sides,
    /// It outlasts shutdown, because its memory and mappings have to. Only [`with`](Self::with) may communicate.
    pub(crate) home: Mutex<Home>,
    /// Why the transport is closed. It is set under the home worker's lock.
    closed: OnceLock<Error>,
    /// The lanes on which a receive would not come back empty-handed, so that the others need no lock.
    waiting: AtomicU8,
    descriptors: [OwnedFd; 2],
    pub(crate) sleeper: FdSleeper,
    pub(crate) me: Pe,
    pub(crate) pes: usize,
    pub(crate) bytes_moved: AtomicU64,
}

/// An error closes the transport, unless it says only that something is unsupported or that memory is short.
fn is_fatal(error: &Error) -> bool {
    !matches!(error, Error::Unsupported(_) | Error::OutOfMemory { .. })
}

impl Shared {
    pub(crate) fn new(home: Home, recipe: Recipe) -> Result<Self> {
        let lifeline = home.lifeline.as_fd().try_clone_to_owned().map_err(|error| Error::os("dup", error))?;
        let (descriptors, sleeper) = ([home.engine.worker.descriptor()?, lifeline], FdSleeper::new()?);
        let (me, pes, (closed, waiting, bytes_moved)) = (recipe.me, recipe.cards.len(), Default::default());
        let (sides, home) = (Sides::new(recipe), Mutex::new(home));
        Ok(Self { sides, home, closed, waiting, descriptors, sleeper, me, pes, bytes_moved })
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.closed.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Runs `work` on the home worker, and then reports what finished.
    #[inline]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Home) -> Result<T>) -> Result<T> {
        let mut home = self.home.lock();
        // A call that finds its connection broken reports that through the callbacks.
        match self.check().and_then(|()| work(&mut home)).and_then(|value| home.engine.reap().map(|()| value)) {
            Err(error) if is_fatal(&error) => Err(self.close(home, error)),
            result => {
                self.waiting.store(home.engine.worker.events.borrow().mailbox.waiting(), Release);
                let report = home.engine.report();
                drop(home);
                report.deliver(&self.sleeper);
                result
            }
        }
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
        let is_open = state.failure.clone().map_or_else(|| self.check(), Err);
        match is_open.and_then(|()| work(&mut state.engine)).and_then(|value| state.engine.reap().map(|()| value)) {
            Err(error) if is_fatal(&error) => {
                state.failure = Some(error.clone());
                drop(state);
                Err(self.close(self.home.lock(), error))
            }
            result => {
                self.sides.update(side, &mut state);
                let report = state.engine.report();
                drop(state);
                report.deliver(&self.sleeper);
                result
            }
        }
    }

    /// Stops every worker, fails what is unfinished, and returns what to blame. A later caller goes through every
    /// worker too, so that it cannot return while the first is still on its way.
    #[cold]
    fn close(&self, mut home: MutexGuard<'_, Home>, error: Error) -> Error {
        let error = self.closed.get_or_init(|| {
            let cause = home.lifeline.cut(error);
            home.engine.news = true;
            if home.leaving { Error::Closed } else { cause }
        });
        self.waiting.store(u8::MAX, Release);
        let is_orderly = home.leaving || self.pes == 1;
        let stop = |engine: &mut Engine| (engine.close(is_orderly), engine.report());
        let mut stopped = vec![stop(&mut home.engine)];
        drop(home);
        stopped.extend(self.sides.opened().map(|side| stop(&mut side.state.lock().engine)));
        // The home worker's comes last, because it wakes the sleepers.
        for (cancelled, report) in stopped.into_iter().rev() {
            cancelled.into_iter().for_each(|token| token.fail(error.clone()));
            report.deliver(&self.sleeper);
        }
        error.clone()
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

    #[inline]
    pub(crate) fn may_receive(&self, lane: Lane) -> bool {
        self.waiting.load(Acquire) & 1 << lane as u8 != 0
    }

    pub(crate) fn arm(&self, lanes: &[Lane]) -> Option<Ticket> {
        // The ticket comes first: whatever another thread reaps or starts from now on ends the sleep.
        let ticket = self.sleeper.arm();
        let is_armed = self.with(Home::arm) == Ok(true)
            && self.sides.active().all(|side| self.with_side(side, Engine::arm) == Ok(true));
        (is_armed && !lanes.iter().any(|&lane| self.may_receive(lane))).then_some(ticket)
    }

    pub(crate) fn sleep(&self, ticket: Ticket, timeout: Duration) {
        let descriptors = self.descriptors.iter().chain(self.sides.active().map(|side| &side.descriptor));
        self.sleeper.sleep(ticket, &descriptors.map(AsFd::as_fd).collect::<Vec<_>>(), timeout);
    }
}
