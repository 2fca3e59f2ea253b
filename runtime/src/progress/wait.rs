//! The one loop in which every call waits.

use std::cell::Cell;
use std::future::poll_fn;
use std::panic::Location;
use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use lamellae_core::{Completion, Lane};

use super::stall::{Overdue, Site, Timer};
use super::{Backoff, DROVE_TRANSPORT, RAN_HANDLERS, check_may_wait};
use crate::Result;
use crate::observe::Kind;
use crate::runtime::Runtime;

/// The longest sleep when what is awaited wakes nobody.
pub(crate) const STEP: Duration = Duration::from_millis(1);

/// The longest sleep otherwise.
pub(crate) const DOZE: Duration = Duration::from_millis(50);

/// What a waiting thread does for others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// It drives the transport and the control lane, and runs none of the user's code. That is enough for any put, get
    /// or atomic to finish, so this kind of wait is safe anywhere.
    Transport,
    /// It also runs handlers and tasks.
    Handlers,
}

/// How a sleeper learns that a condition has changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cue {
    /// The change wakes it.
    Event,
    /// It has to look.
    Look,
}

thread_local! {
    /// Set by a pending condition that has [`Cue::Look`].
    static MUST_LOOK: Cell<bool> = const { Cell::new(false) };
}

/// Ends the job, for the reason that it holds, if a panic unwinds past it.
pub(crate) struct Unwinding<'a>(pub(crate) &'a Runtime, pub(crate) &'static str);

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

impl Runtime {
    /// Whether `waker` belongs to a thread in the wait loop, which polls after every event anyway.
    #[inline]
    pub(crate) fn is_own(&self, waker: &Waker) -> bool {
        waker.data() == self.waker.data()
    }

    /// Blocks on `future`, running handlers meanwhile.
    #[inline]
    #[track_caller]
    pub(crate) fn wait<T>(&self, call: &'static str, future: impl Future<Output = Result<T>>) -> Result<T> {
        self.wait_at(call, Location::caller(), future)
    }

    /// The same, for a call that was made at `site`.
    #[inline]
    pub(super) fn wait_at<T>(
        &self,
        call: &'static str,
        site: Site,
        future: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        check_may_wait(call)?;
        self.flush()?;
        self.block_at(Mode::Handlers, Some((call, site)), future)
    }

    /// Blocks until `done` is ready, without running handlers. After an error the transport holds no buffer.
    pub(crate) fn settle(&self, call: &'static str, done: &Completion) -> Result<u64> {
        self.drive(call, poll_fn(|_| done.status().map_err(Into::into)))
    }

    /// Blocks on a `future` that needs only the transport. Any error ends the job.
    pub(crate) fn drive<T>(&self, call: &'static str, future: impl Future<Output = Result<T>>) -> Result<T> {
        // A foreign waker or log subscriber can panic in here, and the caller's buffers go with the unwinding.
        let unwinding = Unwinding(self, "it panicked while a transfer was in flight");
        let result = self.block(Mode::Transport, Some(call), future);
        unwinding.disarm();
        result.map_err(|error| self.fail(error))
    }

    /// Awaits `done`. After an error the transport holds no buffer.
    pub(crate) async fn completed(&self, done: &Completion) -> Result<u64> {
        let status = poll_fn(|cx| if self.is_own(cx.waker()) { done.status() } else { done.poll(cx.waker()) });
        status.await.map_err(|error| self.fail(error.into()))
    }

    /// Blocks on `future`. A wait without a `call` to blame is never reported as a stall.
    #[inline]
    #[track_caller]
    pub(crate) fn block<T>(
        &self,
        mode: Mode,
        call: Option<&'static str>,
        future: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.block_at(mode, call.zip(Some(Location::caller())), future)
    }

    /// The wait loop.
    #[inline]
    fn block_at<T>(
        &self,
        mode: Mode,
        call: Option<(&'static str, Site)>,
        future: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let _span = call.and_then(|(call, _)| self.observer.span(Kind::Wait, call, None, 0));
        let (mut future, mut cx) = (pin!(future), Context::from_waker(&self.waker));
        let (mut backoff, mut rounds) = (Backoff::new(self.patience()), 0u8);
        let mut vigil = Vigil { rt: self, mode, call, timer: Timer::default(), has_napped: false };
        loop {
            // This wait may be inside the poll of another.
            let (outer, polled) = (MUST_LOOK.replace(false), future.as_mut().poll(&mut cx));
            let must_look = MUST_LOOK.replace(outer);
            if let Poll::Ready(result) = polled {
                return result.map_err(|error| self.engine.explain(error));
            }
            self.engine.note(if mode == Mode::Handlers { RAN_HANDLERS } else { DROVE_TRANSPORT });
            let mut worked = self.progress(mode)?;
            while !worked && !must_look && backoff.hurry() {
                worked = self.brief_pass(mode)?;
            }
            if worked {
                backoff.reset();
            }
            // A wait that others keep from sleeping looks at the clock now and then too.
            rounds = (rounds + 1) % 64;
            let is_idle = !worked && !backoff.linger();
            if is_idle || rounds == 0 {
                let mut result = None;
                vigil.keep(is_idle, &mut || future.as_mut().poll(&mut cx).map(|ready| result = Some(ready)));
                if let Some(result) = result {
                    return result.map_err(|error| self.engine.explain(error));
                }
            }
        }
    }

    /// Arms the transport, calls `look` for how long to sleep, and sleeps unless there is work.
    pub(crate) fn nap(&self, mode: Mode, look: impl FnOnce() -> Option<Duration>) {
        struct Asleep<'a>(&'a Runtime);
        impl Drop for Asleep<'_> {
            fn drop(&mut self) {
                self.0.engine.sleepers.fetch_sub(1, SeqCst);
            }
        }

        self.engine.sleepers.fetch_add(1, SeqCst);
        let _asleep = Asleep(self);
        let handlers = mode == Mode::Handlers;
        let takes_frames = handlers && self.takes_frames();
        let lanes: &[_] = if takes_frames { &[Lane::Control, Lane::Bulk] } else { &[Lane::Control] };
        let Some(ticket) = self.transport.arm(lanes) else { return std::thread::yield_now() };
        let Some(timeout) = look() else { return };
        if !(self.engine.has_ended() || self.courier.owes() || handlers && self.has_local_work()) {
            let must_look = self.post.backlog() > 0
                || self.has_arrivals()
                || handlers && (self.tasks.has_pollers() || !takes_frames || self.holds_messages());
            self.transport.sleep(ticket, self.gpu.longest_sleep().min(if must_look { STEP } else { timeout }));
        }
    }

    /// Awaits a condition that has no waker of its own. `describe` names it in a stall report.
    #[inline]
    pub(crate) fn until<T>(
        &self,
        cue: Cue,
        describe: impl Fn() -> String,
        mut condition: impl FnMut() -> Result<Option<T>>,
    ) -> impl Future<Output = Result<T>> {
        poll_fn(move |cx| match condition().transpose() {
            Some(result) => Poll::Ready(result),
            None => self.not_yet(cx, cue, &describe).map(Err),
        })
    }

    /// Arranges for a future whose condition does not hold to be polled again, unless the job has ended.
    #[inline]
    pub(crate) fn not_yet(&self, cx: &Context<'_>, cue: Cue, describe: &dyn Fn() -> String) -> Poll<crate::Error> {
        if !self.is_own(cx.waker()) {
            self.tasks.poll_again(cx.waker());
        } else if cue == Cue::Look {
            MUST_LOOK.set(true);
        }
        if self.engine.has_ended() {
            return Poll::Ready(self.engine.ending());
        }
        self.describe_stall(describe);
        Poll::Pending
    }

    /// Pauses between the rounds of a wait that `began` then. Asking less often as time goes by keeps a long wait cheap,
    /// and makes it little longer.
    pub(crate) async fn back_off(&self, began: Duration, describe: impl Fn() -> String) -> Result<()> {
        self.pause(((self.transport.now() - began) / 32).min(Duration::from_millis(20)), describe).await
    }

    /// Lets at least one pass of progress, and at least `time`, go by.
    pub(crate) async fn pause(&self, time: Duration, describe: impl Fn() -> String) -> Result<()> {
        let (end, mut first) = (self.transport.now() + time, true);
        let over = || Ok((!std::mem::take(&mut first) && self.transport.now() >= end).then_some(()));
        self.until(Cue::Look, describe, over).await
    }
}

/// The slow part of one wait.
struct Vigil<'a> {
    rt: &'a Runtime,
    mode: Mode,
    call: Option<(&'a str, Site)>,
    timer: Timer,
    has_napped: bool,
}

impl Vigil<'_> {
    /// Reports a stall if it is time to, and sleeps if the thread `is_idle`.
    #[cold]
    fn keep(&mut self, is_idle: bool, poll: &mut dyn FnMut() -> Poll<()>) {
        let (rt, now) = (self.rt, self.rt.transport.now());
        rt.scan_for_stalls(now);
        let is_ready = self.timer.read(now, rt.settings.stall).zip(self.call).is_some_and(|(waited, (call, site))| {
            rt.poll_overdue(Overdue { waited, site }, &|| format!("in `{call}`"), &mut *poll).is_ready()
        });
        if is_ready || !is_idle {
            return;
        }
        let (attends, mut attending) = (usize::from(self.mode == Mode::Handlers), 0);
        self.has_napped = true;
        rt.nap(self.mode, || {
            MUST_LOOK.set(false);
            poll().is_pending().then(|| {
                rt.engine.attendants.fetch_add(attends, SeqCst);
                attending = attends;
                if MUST_LOOK.get() { STEP } else { DOZE }
            })
        });
        rt.engine.attendants.fetch_sub(attending, SeqCst);
    }
}

impl Drop for Vigil<'_> {
    #[inline]
    fn drop(&mut self) {
        // The service thread may have dozed off because this thread was minding the PE.
        if self.has_napped {
            self.rt.engine.rouse();
        }
    }
}
