//! The threads that make progress when the application does not.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Backoff, DOZE, Mode, Patience, RAN_HANDLERS, STEP};
use crate::runtime::Runtime;
use crate::{Error, Result};

/// How many ticks with nothing to flush or take over pass before the service thread dozes.
const DROWSY: u32 = 8;

/// A tick takes the core from a busy PE for about 3% of a millisecond. So after this many in a row in which the program
/// has looked after the PE itself, every other one is [`RELAXED`]. The short ones between show when it no longer does.
const TRUSTING: u64 = 16;
const RELAXED: Duration = Duration::from_millis(10);

impl Runtime {
    /// Starts the service thread and the workers. They stop when the job ends.
    pub(crate) fn start_threads(&self) -> Result<Vec<JoinHandle<()>>> {
        if self.patience() == Patience::Sleep {
            return Ok(Vec::new());
        }
        let start = |name: &str, body: fn(&Runtime) -> Result<()>| {
            let rt = self.share();
            // Handlers run on any thread, so each gets the main thread's usual stack.
            let builder = thread::Builder::new().name(format!("lamellae-{name}")).stack_size(8 << 20);
            let thread = builder.spawn(move || {
                if let Err(error) = rt.guard("the progress engine", || body(&rt)).map_err(Error::from).flatten()
                    && !rt.engine.has_ended()
                {
                    rt.fail(error);
                }
            });
            thread
                .map_err(|error| Error::Startup(format!("no {name} thread: {error}; raise `ulimit -u` or `ulimit -v`")))
        };
        let service = start("service", Self::serve)?;
        self.engine.service.get_or_init(|| service.thread().clone());
        let work = |rt: &Runtime| rt.block(Mode::Handlers, None, std::future::poll_fn(|_| Poll::Pending));
        [Ok(service)].into_iter().chain((0..self.settings.workers).map(|_| start("worker", work))).collect()
    }

    /// Once a millisecond: sends what has lain in an outbox, and takes over if no other thread is running handlers.
    fn serve(&self) -> Result<()> {
        let (engine, mut idle, mut needless) = (&self.engine, 0, 0u64);
        loop {
            engine.check()?;
            let relaxes = needless >= TRUSTING && needless % 2 == 0;
            let dozes = idle >= DROWSY || relaxes;
            engine.dozing.store(dozes, SeqCst);
            // Another executor's future may have asked to be polled again after a waiting thread fell asleep.
            let polled = self.tasks.has_pollers();
            if polled && engine.attendants.load(SeqCst) > 0 {
                self.tasks.run_pollers();
            }
            self.scan_for_stalls(self.transport.now());
            let is_calm = self.flush_stale()? && !polled;
            let activity = engine.activity.swap(0, Relaxed);
            let attended = engine.attendants.load(SeqCst) > 0;
            let rest = if idle >= DROWSY && is_calm { DOZE } else { STEP };
            let mut is_needed = activity == 0;
            let pause = |is_needed: bool| if relaxes && is_calm && !is_needed { RELAXED } else { STEP };
            if attended || activity & RAN_HANDLERS != 0 {
                thread::park_timeout(if attended { rest } else { pause(is_needed) });
            } else {
                let (finished, is_busy) = (engine.finished.load(Relaxed), self.take_over(activity == 0)?);
                is_needed |= is_busy || engine.finished.load(Relaxed) != finished;
                if !is_busy && activity == 0 {
                    self.nap(Mode::Handlers, || Some(if engine.dozing.load(SeqCst) { rest } else { STEP }));
                } else if !is_busy {
                    // Another thread is driving the transport, and sleeping there too would only steal its events.
                    thread::park_timeout(pause(is_needed));
                }
            }
            let roused = dozes && !engine.dozing.load(SeqCst);
            needless = if is_needed || roused { 0 } else { needless + 1 };
            idle = if is_calm && !roused && (attended || activity == 0) { DROWSY.min(idle + 1) } else { 0 };
        }
    }

    /// Makes progress until there is none to make, a tick is due, or another thread is back. Returns whether there
    /// may be more. If it may `linger`, it stays awake a moment after some for the next request.
    fn take_over(&self, linger: bool) -> Result<bool> {
        let (tick, mut backoff, mut worked) = (self.transport.now() + STEP, Backoff::new(Patience::Yield), false);
        while self.engine.activity.load(Relaxed) & RAN_HANDLERS == 0 && self.transport.now() < tick {
            if self.progress(Mode::Handlers)? {
                worked = true;
                backoff.reset();
            } else if !(worked && linger && backoff.linger()) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
