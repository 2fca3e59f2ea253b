//! The locks around the workers, and what happens outside them: completions are reported, and wakers and sinks run,
//! only after a lock is released. No thread holds two workers' locks at once.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use lamellae_core::backend::{Engine as _, EngineLock};
use lamellae_core::{Caps, Completion, Error, Lane, Pe, Result, Ticket};
use parking_lot::MutexGuard;

use crate::engine::Engine;
use crate::main_worker::MainWorker;
use crate::pool::{DedicatedWorker, State, WorkerConfig, WorkerPool};

pub(crate) struct Shared {
    /// They are dropped first, because they may have this PE's segments in use as local buffers.
    pub(crate) pool: WorkerPool,
    /// It outlasts shutdown, because its memory and mappings have to. Only [`with`](Self::with) may communicate.
    pub(crate) main: EngineLock<MainWorker>,
    descriptors: [OwnedFd; 2],
    pub(crate) me: Pe,
    pub(crate) pes: usize,
    /// For each PE, the longest put or get that goes there as [messages of ours](crate::transfer).
    pub(crate) longest_by_messages: Box<[usize]>,
    pub(crate) max_message: usize,
    pub(crate) max_put_notify: usize,
    pub(crate) bytes_moved: AtomicU64,
}

impl Shared {
    pub(crate) fn new(
        main: MainWorker,
        config: WorkerConfig,
        longest_by_messages: Box<[usize]>,
        &Caps { max_message, max_put_notify, .. }: &Caps,
    ) -> Result<Self> {
        let detector = main.detector.as_fd().try_clone_to_owned().map_err(|error| Error::os("dup", error))?;
        let (descriptors, me, pes) = ([main.engine.worker.descriptor()?, detector], config.me, config.infos.len());
        Ok(Self {
            pool: WorkerPool::new(config),
            main: EngineLock::new(main)?,
            descriptors,
            me,
            pes,
            longest_by_messages,
            max_message,
            max_put_notify,
            bytes_moved: 0.into(),
        })
    }

    /// Runs `work` on the main worker; see [`EngineLock::with`].
    #[inline]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut MainWorker) -> Result<T>) -> Result<T> {
        // A call that finds its connection broken reports that through the callbacks.
        let work = |main: &mut MainWorker| work(main).and_then(|value| main.engine.reap().map(|()| value));
        self.main.with(work, |closed| closed.into_iter().for_each(|error| self.close_dedicated(error)))
    }

    /// Runs `work` on a dedicated worker, and then reports what finished.
    #[inline]
    pub(crate) fn with_dedicated<T>(
        &self,
        dedicated: &DedicatedWorker,
        work: impl FnOnce(&mut Engine) -> Result<T>,
    ) -> Result<T> {
        self.with_locked(dedicated, dedicated.state.lock(), work)
    }

    #[inline]
    fn with_locked<T>(
        &self,
        dedicated: &DedicatedWorker,
        mut state: MutexGuard<'_, State>,
        work: impl FnOnce(&mut Engine) -> Result<T>,
    ) -> Result<T> {
        let is_open = state.failure.clone().map_or_else(|| self.main.check(), Err);
        match is_open.and_then(|()| work(&mut state.engine)).and_then(|value| state.engine.reap().map(|()| value)) {
            Err(error) if MainWorker::is_fatal(&error) => {
                state.failure = Some(error.clone());
                drop(state);
                self.with(|_| Err(error))
            }
            result => {
                self.pool.update(dedicated, &mut state);
                let report = state.engine.report(0);
                drop(state);
                report.deliver(&self.main.sleeper);
                result
            }
        }
    }

    /// Stops every dedicated worker, and fails what is unfinished there. Each call on a closed transport comes here, so
    /// that none can return while the first is still on its way.
    #[cold]
    fn close_dedicated(&self, error: &Error) {
        let is_orderly = self.main.lock().is_orderly();
        let stop = |engine: &mut Engine| (engine.close(is_orderly), engine.report(0));
        for (cancelled, report) in
            Vec::from_iter(self.pool.opened().map(|dedicated| stop(&mut dedicated.state.lock().engine)))
        {
            cancelled.into_iter().for_each(|token| token.fail(error.clone()));
            report.deliver(&self.main.sleeper);
        }
    }

    /// A dedicated worker that another thread is using is left for the next poll.
    #[inline]
    pub(crate) fn poll(&self) -> Result<bool> {
        let mut wake = self.with(MainWorker::poll)?;
        for dedicated in self.pool.active() {
            if let Some(state) = dedicated.state.try_lock() {
                wake |= self.with_locked(dedicated, state, Engine::poll)?;
            }
        }
        Ok(wake)
    }

    pub(crate) fn quiet_all(&self, done: &Completion) -> Result<()> {
        self.with(|main| main.engine.quiet(None, done))?;
        self.pool.active().try_for_each(|dedicated| self.with_dedicated(dedicated, |engine| engine.quiet(None, done)))
    }

    /// A dedicated worker drops its copy of a key when the main worker drops the original, or if it is busy, the next one.
    pub(crate) fn detach(&self, pe: Pe, serial: u64) {
        let kept = {
            let engine = &mut self.main.lock().engine;
            engine.peers.detach(pe, serial, engine.requests.is_busy(pe))
        };
        let Some(kept) = kept else { return };
        for dedicated in self.pool.opened() {
            let engine = &mut dedicated.state.lock().engine;
            if !engine.requests.is_busy(pe) {
                engine.peers.forget(pe, &kept);
            }
        }
    }

    pub(crate) fn arm(&self, lanes: &[Lane]) -> Option<Ticket> {
        // The ticket comes first: whatever another thread reaps or starts from now on ends the sleep.
        let ticket = self.main.sleeper.arm();
        let is_armed = self.with(MainWorker::arm) == Ok(true)
            && self.pool.active().all(|dedicated| self.with_dedicated(dedicated, Engine::arm) == Ok(true));
        (is_armed && !lanes.iter().any(|&lane| self.main.may_receive(lane))).then_some(ticket)
    }

    pub(crate) fn sleep(&self, ticket: Ticket, timeout: Duration) {
        let descriptors = self.descriptors.iter().chain(self.pool.active().map(|dedicated| &dedicated.descriptor));
        self.main.sleeper.sleep(ticket, &descriptors.map(AsFd::as_fd).collect::<Vec<_>>(), timeout);
    }
}
