//! The threads that make progress when the program does not: the progress thread, its stand-in, and the workers.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::backoff::Backoff;
use super::wait::{poll_services, polling_sleep, sleep};
use super::witness::Witness;
use super::{Engine, LONG_SLEEP, Mode, Progress, RAN_HANDLERS, TICK, WaitPolicy, loading_library, panics};
use crate::{Error, Result};

/// After this many ticks in a row with nothing to flush or take over, the progress thread is [`Pace::Idle`].
const IDLE_TICKS: u32 = 8;

/// After this many in a row in which the program made progress itself, every other tick is [`Pace::Relaxed`].
const UNNEEDED_TICKS: u64 = 16;
const RELAXED_TICK: Duration = Duration::from_millis(10);

/// How long the progress thread means to sleep before its next tick. A send ends either of the longer sleeps.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    /// One [`TICK`].
    Normal,
    /// A [`RELAXED_TICK`], because each tick takes about 3% of a millisecond from a busy PE.
    Relaxed,
    /// A [`LONG_SLEEP`], because a message wakes either this thread or another that runs handlers.
    Idle,
}

/// What the program's threads have done since the last tick.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Program {
    /// One is asleep in a wait, and will run handlers when it wakes.
    Waiting,
    /// One has run handlers.
    Polling,
    /// One has driven the transport, or is asleep in it, where it may not run handlers.
    Transferring,
    /// None has made progress.
    Computing,
}

thread_local! {
    static IS_RUNTIMES: Cell<bool> = const { Cell::new(false) };
    static IS_PROGRESS_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_progress_thread() -> bool {
    IS_PROGRESS_THREAD.get()
}

impl Engine {
    /// Whether a call of the program's cannot return while this thread stays in its handler.
    pub(crate) fn holds_up_a_call(&self) -> bool {
        !IS_RUNTIMES.get() || self.blocked_calls.load(Relaxed) > 0
    }
}

/// Starts the progress thread and the workers. They stop when the job ends.
pub(crate) fn start<P: Progress + Send + Sync + 'static>(rt: &Arc<P>) -> Result<Vec<JoinHandle<()>>> {
    if rt.wait_policy() == WaitPolicy::Sleep {
        return Ok(Vec::new());
    }
    let start = |name: &str, body: fn(&P) -> Result<()>| {
        let rt = rt.clone();
        // Handlers run on any thread, so each gets the main thread's usual stack.
        let builder = thread::Builder::new().name(format!("lamellae-{name}")).stack_size(8 << 20);
        let thread = builder.spawn(move || {
            IS_RUNTIMES.set(true);
            if let Err(error) = rt.guard("the progress engine", || body(&rt)).map_err(Error::from).flatten()
                && !rt.has_ended()
            {
                rt.fail(error);
            }
        });
        thread.map_err(|error| Error::Startup(format!("no {name} thread: {error}; raise `ulimit -u` or `ulimit -v`")))
    };
    let progress = start("progress", tick_for_ever)?;
    rt.engine.progress_thread.get_or_init(|| progress.thread().clone());
    let work = |rt: &P| rt.block(Mode::Handlers, None, std::future::poll_fn(|_| Poll::Pending));
    // Like a library's thread, it runs none of the program, so deadlock detection need not ask it.
    let forwarder = rt.routes.as_ref().map(|_| loading_library(|| start("forward", stand_in_for_ever)));
    [Ok(progress)].into_iter().chain(forwarder).chain((0..rt.settings.workers).map(|_| start("worker", work))).collect()
}

/// Each tick ships what has lain in an outbox, and takes over if no other thread is running handlers.
fn tick_for_ever(rt: &impl Progress) -> Result<()> {
    IS_PROGRESS_THREAD.set(true);
    let (engine, mut idle_ticks, mut unneeded_ticks) = (&*rt.engine, 0, 0u64);
    let (mut witness, mut was_called) = (Witness::new(rt), false);
    let mut last_work = rt.transport.now();
    loop {
        rt.check()?;
        let pace = match () {
            () if idle_ticks >= IDLE_TICKS => Pace::Idle,
            () if unneeded_ticks >= UNNEEDED_TICKS && unneeded_ticks % 2 == 0 => Pace::Relaxed,
            () => Pace::Normal,
        };
        // This comes before the look at the outboxes, so that a send is either seen there or wakes this thread.
        engine.is_parked.store(pace != Pace::Normal, SeqCst);
        // Another executor's future may have asked to be polled again after a waiting thread fell asleep.
        let has_pollers = rt.tasks.has_pollers();
        if has_pollers && engine.handler_sleepers.load(SeqCst) > 0 {
            rt.tasks.run_pollers();
        }
        rt.scan_for_stalls(rt.transport.now());
        panics::print_older(panics::UNWINDING);
        let has_sent_all = rt.flush_stale()?;
        if has_sent_all {
            witness.attend(rt, || None);
        }
        rt.watch_for_deadlock(rt.transport.now());
        let is_calm = has_sent_all && !has_pollers;
        // This comes before the look at the activity, so that a hand-over is either seen there or wakes this thread.
        engine.stands_by.store(true, SeqCst);
        let program = match engine.activity.swap(0, SeqCst) {
            _ if engine.handler_sleepers.load(SeqCst) > 0 => Program::Waiting,
            0 if engine.sleepers.load(Relaxed) == 0 => Program::Computing,
            activity if activity & RAN_HANDLERS != 0 => Program::Polling,
            _ => Program::Transferring,
        };
        // If it was called in vain, another thread is making progress, and each await would wake it again.
        let is_on_call = matches!(program, Program::Polling | Program::Transferring) && !was_called;
        if !is_on_call {
            engine.stands_by.store(false, Relaxed);
        }
        let time_for = |wanted, time| if pace == wanted && is_calm { time } else { TICK };
        let (idle_time, relaxed_time) = (time_for(Pace::Idle, LONG_SLEEP), time_for(Pace::Relaxed, RELAXED_TICK));
        let mut was_needed = program == Program::Computing;
        match program {
            Program::Waiting => thread::park_timeout(idle_time),
            Program::Polling => thread::park_timeout(relaxed_time),
            Program::Transferring | Program::Computing => {
                let finished = engine.finished.load(Relaxed);
                engine.takeovers.fetch_add(1, Relaxed);
                // To contend for the transport's lock costs both threads a time slice on a busy host.
                let has_work = program == Program::Computing || rt.sends.backlog() > 0 || poll_services(rt)?;
                let has_more = has_work && take_over(rt, program == Program::Computing, &mut last_work)?;
                engine.takeovers.fetch_add(1, Relaxed);
                was_needed |= has_more || engine.finished.load(Relaxed) != finished;
                if !has_more && program == Program::Computing {
                    sleep(rt, Mode::Handlers, || Some(if engine.is_parked.load(SeqCst) { idle_time } else { TICK }));
                } else if !has_more {
                    // Sleeping in the transport would only steal the events of the thread that drives it.
                    thread::park_timeout(if was_needed { TICK } else { relaxed_time });
                }
            }
        }
        was_called = is_on_call && !engine.stands_by.load(Relaxed);
        let was_woken = pace != Pace::Normal && !engine.is_parked.load(SeqCst);
        let is_idle = is_calm && !was_woken && matches!(program, Program::Waiting | Program::Computing);
        unneeded_ticks = if was_needed || was_woken { 0 } else { unneeded_ticks + 1 };
        idle_ticks = if is_idle { IDLE_TICKS.min(idle_ticks + 1) } else { 0 };
    }
}

/// In a job that routes, other PEs' messages must not wait for this one's handlers. So while the progress thread is stuck in
/// one, this thread serves the control lane.
fn stand_in_for_ever(rt: &impl Progress) -> Result<()> {
    let takeovers = &rt.engine.takeovers;
    loop {
        let before = takeovers.load(Relaxed);
        thread::park_timeout(LONG_SLEEP);
        rt.check()?;
        while before % 2 == 1 && takeovers.load(Relaxed) == before {
            if !rt.pass(Mode::Transport)? {
                rt.flush()?;
                sleep(rt, Mode::Transport, || Some(LONG_SLEEP));
            }
        }
    }
}

/// Makes progress until there is none to make, a tick is due, or another thread is back. Returns whether there may be
/// more. If it `may_stay_awake`, it waits a moment after each request for the next, and polls often for a while after the `last_work`.
fn take_over(rt: &impl Progress, may_stay_awake: bool, last_work: &mut Duration) -> Result<bool> {
    let (tick, mut backoff, mut worked) = (rt.transport.now() + TICK, Backoff::new(WaitPolicy::Yield), false);
    while rt.engine.activity.load(Relaxed) & RAN_HANDLERS == 0 && rt.transport.now() < tick {
        if rt.progress(Mode::Handlers)? {
            (worked, *last_work) = (true, rt.transport.now());
            backoff.reset();
        } else if !(worked && may_stay_awake && backoff.stay_awake(false)) {
            let nap = polling_sleep(rt.transport.now() - *last_work);
            if !(may_stay_awake && nap < TICK && rt.tasks.has_pollers()) {
                return Ok(false);
            }
            sleep(rt, Mode::Handlers, || Some(nap));
        }
    }
    Ok(true)
}
