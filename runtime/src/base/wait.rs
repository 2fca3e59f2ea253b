//! The one loop in which every call waits. It is generic over what it drives, so a service can wait without knowing the
//! others.

use std::cell::Cell;
use std::future::poll_fn;
use std::hint::spin_loop;
use std::ops::Deref;
use std::panic::Location;
use std::pin::pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};
use std::task::{Context, Poll};
use std::time::Duration;

use lamellae_core::{Completion, Lane, Pe};

use super::backoff::{Backoff, give_way};
use super::engine::DROVE_TRANSPORT;
use super::stall::{OVERDUE, Overdue, Timer, take_testimony};
use super::witness::Witness;
use super::{Base, CallSite, LOOKS, Mode, RAN_HANDLERS, Service, Site, Stream, check_may_wait, list_pes, may_wait};
use crate::error::{Thin, ThinResult};
use crate::observe::Kind;
use crate::{Error, Result, codec};

/// The longest sleep when what is awaited wakes nobody.
pub(crate) const TICK: Duration = Duration::from_millis(1);

/// Such a sleep, after being `idle` for so long. They grow with the wait, so that they add little to it.
pub(super) fn polling_sleep(idle: Duration) -> Duration {
    (idle / 4).clamp(Duration::from_micros(50), TICK)
}

/// The longest sleep otherwise.
pub(crate) const LONG_SLEEP: Duration = Duration::from_millis(50);

/// A foreign waker or log subscriber can panic inside the transport, and the caller's buffers go with the unwinding.
const IN_FLIGHT: &str = "it panicked while a transfer was in flight";

/// What the pending conditions of a wait need of it, by their [`Wakeup`](super::Wakeup)s.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    Nothing,
    /// A look after each pass while it is awake. It is woken from a sleep.
    Looks,
    Polls,
    QuickPolls,
}

thread_local! {
    static NEED: Cell<Need> = const { Cell::new(Need::Nothing) };
}

impl Need {
    #[inline]
    pub(super) fn note(self) {
        NEED.set(NEED.get().max(self));
    }
}

/// Ends the job, for the reason that it holds, if a panic unwinds past it.
pub(crate) struct Unwinding<'a>(pub(crate) &'a Base, pub(crate) &'static str);

impl Unwinding<'_> {
    #[inline(always)]
    pub(crate) fn disarm(self) {
        std::mem::forget(self);
    }
}

impl Drop for Unwinding<'_> {
    fn drop(&mut self) {
        self.0.abandon(self.1.into());
    }
}

/// All of a PE's services as one, whose `receive` takes a channel's number for `kind`.
pub(crate) trait Progress: Service + Deref<Target = Base> + Sized {
    /// Ships this thread's frames.
    fn flush(&self) -> Result<()>;

    /// Ships this thread's frames and the decrements that this PE owes, because the thread has nothing else to do.
    fn flush_idle(&self) -> Result<()>;

    /// Ships the frames that have lain in any thread's outbox for a tick, and returns whether none is left.
    fn flush_stale(&self) -> ThinResult<bool>;

    /// Runs the handlers of one frame, if one has arrived and this PE can take it. Until one has, it asks whether to
    /// look `again`.
    fn receive_frame(&self, again: impl FnMut() -> bool) -> ThinResult<bool>;

    /// Whether a frame that arrived now would be taken at once.
    fn takes_frames(&self) -> bool;

    /// The PEs that are known to hold up a quiet. The transport does not say which hold up its own operations.
    fn unacknowledged(&self) -> Vec<Pe>;

    /// Takes the next step of deadlock detection, if one is due. The progress thread and every sleeper call this.
    fn watch_for_deadlock(&self, now: Duration);

    /// One pass over everything that can make progress. Any error ends the job, because it belongs to no call.
    /// It calls [`pass`].
    fn pass(&self, mode: Mode) -> ThinResult<bool>;

    /// It calls [`wait_loop`]. These two are required, so that they are compiled once and not in every program.
    fn wait_loop(&self, mode: Mode, call: Option<(&'static str, Site)>, poll: Polling<'_>) -> ThinResult<()>;

    /// One pass by a thread that is waiting. When there is nothing else to do, it sends what its handlers have buffered.
    #[inline]
    fn progress(&self, mode: Mode) -> ThinResult<bool> {
        let worked = self.pass(mode)?;
        // Behind a long backlog, a frame that is shipped early arrives no sooner.
        if !worked && mode == Mode::Handlers && self.sends.backlog() < 1 << 20 {
            self.flush()?;
        }
        Ok(worked)
    }

    /// A few passes by a thread that is busy sending, which leave its half-full frames alone.
    fn poll_in_passing(&self) -> Result<()> {
        self.engine.note(RAN_HANDLERS);
        for _ in 0..4 {
            if !self.pass(Mode::Handlers)? {
                break;
            }
        }
        Ok(())
    }

    /// One pass by a thread that is busy with one-sided operations.
    fn poll_transport(&self) -> Result<()> {
        self.engine.note(DROVE_TRANSPORT);
        Ok(self.pass(Mode::Transport).map(drop)?)
    }

    /// One pass, with handlers if they may run here.
    fn poll_once(&self) -> Result<bool> {
        if !may_wait() {
            return Ok(self.pass(Mode::Transport)?);
        }
        self.engine.note(RAN_HANDLERS);
        self.flush_idle()?;
        Ok(self.progress(Mode::Handlers)?)
    }

    /// Blocks on `future`, running handlers meanwhile.
    #[inline]
    #[track_caller]
    fn wait<T>(&self, call: &'static str, future: impl Future<Output = Result<T>>) -> Result<T> {
        self.wait_at(call, Location::caller(), future)
    }

    /// The same, for a call that was made at `site`.
    #[inline]
    fn wait_at<T>(&self, call: &'static str, site: Site, future: impl Future<Output = Result<T>>) -> Result<T> {
        self.begin_wait(call)?;
        block_at(self, Mode::Handlers, Some((call, site)), future)
    }

    #[inline(never)]
    fn begin_wait(&self, call: &'static str) -> ThinResult<()> {
        check_may_wait(call)?;
        Ok(self.flush()?)
    }

    /// Blocks on `future` without flushing first. A wait without a `call` to blame is never reported as a stall.
    #[inline]
    #[track_caller]
    fn block<T>(&self, mode: Mode, call: Option<&'static str>, future: impl Future<Output = Result<T>>) -> Result<T> {
        block_at(self, mode, call.zip(Some(Location::caller())), future)
    }

    /// Blocks on a `future` that needs only the transport. Any error ends the job.
    fn drive<T>(&self, call: &'static str, future: impl Future<Output = Result<T>>) -> Result<T> {
        let unwinding = Unwinding(self, IN_FLIGHT);
        // This may be part of the poll of a longer wait, which is to describe itself.
        let (outer, result) = (OVERDUE.take(), self.block(Mode::Transport, Some(call), future));
        OVERDUE.set(outer);
        unwinding.disarm();
        result.map_err(|error| self.fail(error))
    }

    /// Blocks until `done` is ready, without running handlers. After an error the transport holds no buffer.
    fn settle(&self, call: &'static str, done: &Completion) -> Result<u64> {
        self.drive(call, poll_fn(|_| name_unacknowledged(self, done.status().map_err(Into::into))))
    }

    /// Tries once to start an operation. An error or a panic ends the job, so that the caller's buffer is let go.
    #[inline]
    fn attempt(&self, attempt: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let unwinding = Unwinding(self, IN_FLIGHT);
        let outcome = attempt();
        unwinding.disarm();
        outcome.map_err(|error| self.fail(self.explain(error)))
    }

    /// Drives the transport until `attempt` finds room for an operation on `pe`.
    fn submit(&self, pe: Pe, mut attempt: impl FnMut() -> Result<bool>) -> Result<()> {
        if self.attempt(&mut attempt)? {
            return Ok(());
        }
        // A poll of a lock comes through here. So, unlike `until`, this neither stirs the PE nor shows in a deadlock.
        let accepted = poll_fn(|_| {
            if attempt()? {
                return Poll::Ready(Ok(()));
            }
            Need::Polls.note();
            OVERDUE.get().inspect(|_| self.describe_stall(&|| format!("for room to reach PE {pe}")));
            Poll::Pending
        });
        self.drive("put", accepted)
    }

    /// Starts to complete `stream`, or every stream. `None` means that everything is complete already.
    #[inline]
    fn begin_quiet(&self, stream: Option<&Stream>) -> Result<Option<Completion>> {
        fence(SeqCst);
        self.check()?;
        if self.is_quiet() {
            return Ok(None);
        }
        let done = Completion::new();
        self.start_quiet(stream, &done).map_err(|error| self.explain(error))?;
        Ok(Some(done).filter(|done| !matches!(done.status(), Poll::Ready(Ok(_)))))
    }

    /// Completes `stream`, or every stream.
    #[inline]
    fn quiet(&self, stream: Option<&Stream>) -> Result<()> {
        self.begin_quiet(stream)?.map_or(Ok(()), |done| self.settle("quiet", &done).map(drop))
    }

    /// Completes every stream.
    async fn quiet_all_async(&self) -> Result<()> {
        let Some(done) = self.begin_quiet(None)? else { return Ok(()) };
        self.finish_quiet(&done).await
    }

    /// Awaits a quiet that has begun.
    async fn finish_quiet(&self, done: &Completion) -> Result<()> {
        let mut completed = pin!(self.completed(done));
        poll_fn(|cx| name_unacknowledged(self, completed.as_mut().poll(cx))).await.map(drop)
    }
}

/// Has an overdue wait for one-sided operations say whose acks are missing.
#[inline]
fn name_unacknowledged<T>(rt: &impl Progress, polled: Poll<T>) -> Poll<T> {
    if polled.is_pending()
        && OVERDUE.get().is_some()
        && let pes @ [_, ..] = &rt.unacknowledged()[..]
    {
        rt.describe_stall(&|| format!("for {} to acknowledge its puts, gets and atomics", list_pes(pes)));
    }
    polled
}

#[inline]
pub(crate) fn pass(rt: &impl Progress, mode: Mode) -> ThinResult<bool> {
    rt.check()?;
    conclude(rt, try_pass(rt, mode))
}

#[inline]
fn try_pass(rt: &impl Progress, mode: Mode) -> ThinResult<bool> {
    let mut worked = rt.transport.poll()?;
    if rt.sends.backlog() > 0 {
        worked |= rt.sends.drain()?;
    }
    // Control messages come after the services, so that the caller sees what one did before a service follows it up.
    if rt.poll(rt, mode)? {
        rt.engine.stir();
        worked = true;
    }
    for _ in 0..64 {
        let mut routed = Ok(());
        let mut route = |from, mut message: &[u8]| {
            routed =
                codec::take(&mut message).and_then(|channel| rt.receive(from, channel, message).map_err(Thin::from));
        };
        if !rt.sends.context.try_receive(Lane::Control, &mut route)? {
            break;
        }
        worked = routed.map(|()| true)?;
    }
    if mode == Mode::Handlers && rt.tasks.has_any_to_run() {
        // A task catches its own panics, but not those of the destructors that run when it ends.
        worked |= rt.guard("a task", || rt.tasks.run_some(worked))?;
    }
    Ok(worked)
}

/// The services' part of a pass, which leaves the transport to the thread that is driving it. Returns whether handlers have
/// anything to do.
pub(super) fn poll_services(rt: &impl Progress) -> ThinResult<bool> {
    rt.check()?;
    let worked = conclude(rt, rt.poll(rt, Mode::Handlers))?;
    if worked {
        rt.engine.stir();
    }
    Ok(worked || rt.tasks.has_any_to_run())
}

/// Ends the job after a pass that failed, and wakes the sleepers after one that did work.
#[inline(always)]
fn conclude(base: &Base, outcome: ThinResult<bool>) -> ThinResult<bool> {
    let worked = outcome.map_err(|error| base.fail(error.into()))?;
    if worked {
        base.engine.notify();
    }
    Ok(worked)
}

/// Polls a future, and keeps its output.
pub(crate) type Polling<'a> = &'a mut dyn FnMut(&mut Context<'_>) -> Poll<()>;

#[inline]
fn block_at<T>(
    rt: &impl Progress,
    mode: Mode,
    call: Option<(&'static str, Site)>,
    future: impl Future<Output = Result<T>>,
) -> Result<T> {
    let (mut future, mut output) = (pin!(future), None);
    rt.wait_loop(mode, call, &mut |cx| future.as_mut().poll(cx).map(|ready| output = Some(ready)))?;
    output.expect("the loop ends when the future does").map_err(|error| explain(rt, call, error))
}

#[cold]
fn explain(base: &Base, call: Option<(&'static str, Site)>, error: Error) -> Error {
    // A `Pending` knows where its operation began, but not by which name.
    let call = call.filter(|call| call.0 != "wait").map(|(call, site)| CallSite(call, site));
    call.into_iter().fold(base.explain(error), |error, call| call.blame(error))
}

/// The wait loop.
#[inline]
pub(crate) fn wait_loop(
    rt: &impl Progress,
    mode: Mode,
    call: Option<(&'static str, Site)>,
    poll: Polling<'_>,
) -> ThinResult<()> {
    let _span = call.and_then(|(call, _)| rt.observer.span(Kind::Wait, call, None, 0));
    let cx = &mut Context::from_waker(&rt.waker);
    let (mut backoff, mut rounds) = (Backoff::new(rt.wait_policy()), 0u8);
    let mut slow =
        SlowPath { rt, mode, call, timer: Timer::default(), idle_since: None, has_slept: false, witness: None };
    loop {
        // This wait may be inside the poll of another.
        let (outer, polled) = (NEED.replace(Need::Nothing), poll(cx));
        let need = NEED.replace(outer);
        if polled.is_ready() {
            backoff.reset();
            return Ok(());
        }
        rt.engine.note(if mode == Mode::Handlers { RAN_HANDLERS } else { DROVE_TRANSPORT });
        let mut worked = rt.progress(mode)?;
        while !worked && need == Need::Nothing && backoff.spin() {
            // With every PE mapped, only the look for a frame is worth repeating quickly.
            let is_brief = mode == Mode::Handlers && rt.all_mapped();
            let again = || {
                spin_loop();
                backoff.spin()
            };
            worked = if is_brief { conclude(rt, rt.receive_frame(again))? } else { rt.pass(mode)? };
        }
        if worked {
            backoff.reset();
            slow.idle_since = None;
        }
        // A wait that others keep from sleeping looks at the clock now and then too.
        rounds = (rounds + 1) % 64;
        let is_idle = !worked && !backoff.stay_awake(need == Need::QuickPolls);
        if is_idle || rounds == 0 {
            let mut is_ready = false;
            slow.step(is_idle, &mut || poll(cx).map(|()| is_ready = true));
            if is_ready {
                return Ok(());
            }
        }
    }
}

/// Counts the thread in a counter while it lives.
struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    fn new(counter: &'a AtomicUsize) -> Self {
        counter.fetch_add(1, SeqCst);
        Self(counter)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// Arms the transport, calls `look` for how long to sleep, and sleeps unless there is work.
pub(super) fn sleep(rt: &impl Progress, mode: Mode, look: impl FnOnce() -> Option<Duration>) {
    let (_asleep, handlers) = (Counted::new(&rt.engine.sleepers), mode == Mode::Handlers);
    let takes_frames = handlers && rt.takes_frames();
    let lanes: &[_] = if takes_frames { &[Lane::Control, Lane::Bulk] } else { &[Lane::Control] };
    let Some(ticket) = rt.transport.arm(lanes) else { return give_way() };
    let Some(timeout) = look().map(|timeout| timeout.min(rt.longest_sleep(mode))) else { return };
    if !(rt.has_ended() || timeout.is_zero() || handlers && rt.tasks.ready() > 0) {
        let must_poll = rt.sends.backlog() > 0 || handlers && (rt.tasks.has_pollers() || !takes_frames);
        rt.transport.sleep(ticket, if must_poll { timeout.min(TICK) } else { timeout });
    }
}

/// The part of a wait that reports stalls and sleeps.
struct SlowPath<'a, P: Progress> {
    rt: &'a P,
    mode: Mode,
    call: Option<(&'static str, Site)>,
    timer: Timer,
    /// When it first went to sleep after the last pass that did work.
    idle_since: Option<Duration>,
    has_slept: bool,
    witness: Option<Witness<'a>>,
}

impl<P: Progress> SlowPath<'_, P> {
    /// Makes the thread a witness once it has `waited` long, and answers any round that has begun.
    fn testify(&mut self, waited: Duration, poll: &mut dyn FnMut() -> Poll<()>) -> Poll<()> {
        let (rt, mut polled) = (self.rt, Poll::Pending);
        if self.mode == Mode::Handlers && rt.settings.deadlock.is_some_and(|patience| waited >= patience / LOOKS) {
            self.witness.get_or_insert_with(|| Witness::new(rt)).attend(rt, || {
                let (call, site) = self.call?;
                polled = rt.poll_overdue(Overdue { waited: None, site, call }, poll).map(|()| rt.engine.stir());
                Some(take_testimony())
            });
        }
        polled
    }

    #[cold]
    fn step(&mut self, is_idle: bool, poll: &mut dyn FnMut() -> Poll<()>) {
        let (rt, now) = (self.rt, self.rt.transport.now());
        rt.scan_for_stalls(now);
        let is_ready = self.timer.read(now, rt.settings.stall).zip(self.call).is_some_and(|(waited, (call, site))| {
            rt.poll_overdue(Overdue { waited: Some(waited), site, call }, &mut *poll).is_ready()
        });
        let waited = self.timer.elapsed(now);
        if is_ready || self.testify(waited, poll).is_ready() {
            return;
        }
        if self.mode == Mode::Handlers {
            rt.watch_for_deadlock(now);
        }
        if !is_idle {
            return;
        }
        if !std::mem::replace(&mut self.has_slept, true) {
            rt.engine.blocked_calls.fetch_add(self.call.is_some().into(), Relaxed);
        }
        // A failure has ended the job, which the next pass finds.
        let (_, mut _counted) = ((self.mode == Mode::Handlers).then(|| rt.flush_idle()), None);
        let idle = now - *self.idle_since.get_or_insert(now);
        sleep(rt, self.mode, || {
            NEED.set(Need::Nothing);
            poll().is_pending().then(|| {
                _counted = (self.mode == Mode::Handlers).then(|| Counted::new(&rt.engine.handler_sleepers));
                let must_poll = NEED.get() >= Need::Polls || self.mode == Mode::Handlers && rt.tasks.has_pollers();
                if must_poll { polling_sleep(idle) } else { LONG_SLEEP }
            })
        });
    }
}

impl<P: Progress> Drop for SlowPath<'_, P> {
    #[inline]
    fn drop(&mut self) {
        if self.has_slept {
            self.rt.engine.blocked_calls.fetch_sub(self.call.is_some().into(), Relaxed);
            // It may have parked because this thread was there to run handlers.
            self.rt.engine.wake_progress_thread();
        }
    }
}
