//! Reports of waits that last too long.
//!
//! Nothing is recorded about a wait that goes well. When one is overdue, it is polled once more with a note left for this
//! thread, and the innermost future that is pending takes the note and [describes](Base::describe_stall) itself. A
//! blocking call times itself as it sleeps. A future on an executor has a [`Stopwatch`], which a periodic scan wakes.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use lamellae_core::Pe;
use parking_lot::Mutex;

use super::{Base, LONG_SLEEP, Polling, Resource, Site, Testimony, Tickets, foreign_call, in_handler, is_in_program};
use crate::LogLevel;

/// The most reports that a PE makes within one stall time.
const REPORTS: usize = 16;

/// The most tasks that a deadlock's picture shows for one PE, and the most that are woken for it.
const PICTURED: [usize; 2] = [8, 1024];

/// A wait that is to describe itself.
#[derive(Clone, Copy)]
pub(super) struct Overdue {
    /// For how long, if this is for a stall report; else it is for deadlock detection.
    pub(super) waited: Option<Duration>,
    pub(super) site: Site,
    /// The blocking call. It is empty for a future on an executor.
    pub(super) call: &'static str,
}

thread_local! {
    pub(super) static OVERDUE: Cell<Option<Overdue>> = const { Cell::new(None) };
    static IS_STALL_REPORT: Cell<bool> = const { Cell::new(false) };
    static TESTIMONY: RefCell<Testimony> = const { RefCell::new(Testimony { text: String::new(), wants: None }) };
}

/// For a wait that is describing itself: whether that is for a stall report.
pub(crate) fn is_stall_report() -> bool {
    IS_STALL_REPORT.get()
}

/// For a wait that is describing itself: says that only `resource` can end it.
pub(crate) fn note_want(resource: Resource) {
    let _ = TESTIMONY.try_with(|testimony| testimony.borrow_mut().wants = Some(resource));
}

/// What this thread's blocking call has just said of itself.
pub(super) fn take_testimony() -> Testimony {
    TESTIMONY.try_with(RefCell::take).unwrap_or_default()
}

type Name = fn() -> &'static str;

#[derive(Default)]
pub(crate) struct Stalls {
    /// In nanoseconds.
    next_scan: AtomicU64,
    /// The type of the message whose handlers are running, or null. A scan sets the lowest bit, and the next run clears it.
    handler: AtomicPtr<Name>,
    /// Whether every pending task is to add itself to the picture of a deadlock.
    is_picturing: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    awaiters: Tickets<Awaiter>,
    handler: Timer,
    /// The latest reports, so that a thousand tasks that wait for one thing make one.
    reported: Vec<(Duration, String)>,
    picture: Vec<String>,
}

struct Awaiter {
    waker: Waker,
    timer: Timer,
    /// Set if it is to describe itself, to what [`Overdue::waited`] is.
    overdue: Option<Option<Duration>>,
}

impl Awaiter {
    /// Has it describe itself once the result is woken. The next poll puts a waker back.
    fn ask(&mut self, waited: Option<Duration>) -> Waker {
        self.overdue = Some(waited);
        std::mem::replace(&mut self.waker, Waker::noop().clone())
    }
}

/// Goes off once, a limit after it is first read.
#[derive(Default)]
pub(super) struct Timer {
    began: Option<Duration>,
    rung: bool,
}

impl Timer {
    pub(super) fn elapsed(&mut self, now: Duration) -> Duration {
        now.saturating_sub(*self.began.get_or_insert(now))
    }

    /// How long it has been, if it goes off now.
    pub(super) fn read(&mut self, now: Duration, limit: Option<Duration>) -> Option<Duration> {
        let waited = self.elapsed(now);
        (waited >= limit? && !std::mem::replace(&mut self.rung, true)).then_some(waited)
    }
}

/// Shows which type's handlers are running, until it is dropped.
pub(crate) struct HandlerWatch<'a>(&'a AtomicPtr<Name>);

impl HandlerWatch<'_> {
    #[inline]
    pub(crate) fn begin(&self, name: &'static Name) {
        self.0.store(std::ptr::from_ref(name).cast_mut(), Relaxed);
    }
}

impl Drop for HandlerWatch<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(std::ptr::null_mut(), Relaxed);
    }
}

impl Stalls {
    #[inline]
    pub(crate) fn watch_handlers(&self) -> HandlerWatch<'_> {
        HandlerWatch(&self.handler)
    }

    /// Whether any future on an executor is waiting.
    pub(crate) fn has_awaiters(&self) -> bool {
        self.state.lock().awaiters.values_mut().next().is_some()
    }

    /// Has the futures on executors describe themselves, until [`end_picture`](Self::end_picture).
    pub(crate) fn begin_picture(&self) {
        self.is_picturing.store(true, Relaxed);
        let ask = |awaiter: &mut Awaiter| awaiter.ask(None);
        let wakers: Vec<_> = self.state.lock().awaiters.values_mut().take(PICTURED[1]).map(ask).collect();
        wakers.into_iter().for_each(Waker::wake);
    }

    pub(crate) fn end_picture(&self) -> Vec<String> {
        self.is_picturing.store(false, Relaxed);
        std::mem::take(&mut self.state.lock().picture)
    }

    /// A task that has been heard both with its call site and without is shown once.
    fn add_to_picture(&self, text: String) {
        let picture = &mut self.state.lock().picture;
        picture.retain(|known| !text.starts_with(known));
        if picture.len() < PICTURED[0] && picture.iter().all(|known| !known.starts_with(&text)) {
            picture.push(text);
        }
    }

    /// Wakes every future that has a running stopwatch, so that it finds that the job has ended.
    pub(crate) fn wake_all(&self) {
        let awaiters = self.state.lock().awaiters.drain();
        awaiters.into_iter().for_each(|awaiter| awaiter.waker.wake());
    }
}

/// Times a future that an executor polls, and sees to it that it is woken when the job ends.
pub(crate) struct Stopwatch {
    pub(crate) site: Site,
    running: Option<(Arc<Stalls>, u64)>,
}

impl Stopwatch {
    #[inline]
    pub(crate) fn new(site: Site) -> Self {
        Self { site, running: None }
    }

    /// Calls `poll`, which polls the future. A thread in the wait loop keeps its own time.
    #[inline]
    pub(crate) fn poll<T>(
        &mut self,
        rt: &Base,
        cx: &mut Context<'_>,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let mut output = Poll::Pending;
        self.poll_once(rt, cx, &mut |cx| poll(cx).map(|ready| output = Poll::Ready(ready)));
        output
    }

    fn poll_once(&mut self, rt: &Base, cx: &mut Context<'_>, poll: Polling<'_>) {
        let waker = cx.waker();
        if rt.is_own(waker) {
            _ = poll(cx);
            return;
        }
        let result = match self.check(waker) {
            // The outermost of several futures that are overdue together has the program's call site.
            Some(waited) if OVERDUE.get().is_none() => {
                rt.poll_overdue(Overdue { waited, site: self.site, call: "" }, || poll(cx))
            }
            _ => poll(cx),
        };
        if result.is_ready() {
            self.stop();
        } else if self.running.is_none() {
            let awaiter = Awaiter { waker: waker.clone(), timer: Timer::default(), overdue: None };
            self.running = Some((rt.stalls.clone(), rt.stalls.state.lock().awaiters.issue(awaiter)));
            if rt.has_ended() {
                waker.wake_by_ref();
            }
        }
    }

    fn check(&self, waker: &Waker) -> Option<Option<Duration>> {
        let (stalls, ticket) = self.running.as_ref()?;
        let mut state = stalls.state.lock();
        let awaiter = state.awaiters.get_mut(*ticket)?;
        if awaiter.waker.will_wake(waker) {
            return awaiter.overdue.take();
        }
        // A waker's code may drop a future, and so another stopwatch, which takes the lock.
        drop(state);
        let (mut waker, mut state) = (waker.clone(), stalls.state.lock());
        let overdue = state.awaiters.get_mut(*ticket).and_then(|awaiter| {
            std::mem::swap(&mut awaiter.waker, &mut waker);
            awaiter.overdue.take()
        });
        drop(state);
        overdue
    }

    #[inline]
    fn stop(&mut self) {
        if let Some((stalls, ticket)) = self.running.take() {
            let awaiter = stalls.state.lock().awaiters.redeem(ticket);
            drop(awaiter);
        }
    }
}

impl Drop for Stopwatch {
    #[inline]
    fn drop(&mut self) {
        self.stop();
    }
}

/// For a future that is pending: leaves the report to the task that it waits for.
#[inline]
pub(crate) fn defer_stall() {
    if OVERDUE.get().is_some_and(|overdue| overdue.waited.is_some() || overdue.call.is_empty()) {
        OVERDUE.set(None);
    }
}

/// Some world numbers, for a report.
pub(crate) fn list_pes(pes: &[Pe]) -> String {
    const NAMED: usize = 16;
    match pes.len().saturating_sub(NAMED) {
        0 => format!("PEs {pes:?}"),
        more => format!("PEs {:?} and {more} more", &pes[..NAMED]),
    }
}

impl Base {
    /// For a future that is pending: says what it waits for, if its wait is overdue.
    #[inline]
    pub(crate) fn describe_stall(&self, describe: &dyn Fn() -> String) {
        if OVERDUE.get().is_some() || self.stalls.is_picturing.load(Relaxed) {
            self.take_description(describe);
        }
    }

    #[cold]
    fn take_description(&self, describe: &dyn Fn() -> String) {
        let Some(Overdue { waited, site, call }) = OVERDUE.take() else {
            return in_handler().then(describe).into_iter().for_each(|text| self.stalls.add_to_picture(text));
        };
        let _ = (take_testimony(), IS_STALL_REPORT.replace(waited.is_some()));
        let (what, _) = (describe(), IS_STALL_REPORT.replace(false));
        // These calls say no more than the description does.
        let shown = foreign_call().unwrap_or(call);
        let is_plain = what.starts_with("in ") || ["", "block_on", "call", "lock", "send", "wait"].contains(&shown);
        let name = if is_plain { String::new() } else { format!("in `{shown}` ") };
        let text = format!("{name}{what}{}", if is_in_program(site) { format!(" (at {site})") } else { String::new() });
        match waited {
            Some(waited) => {
                self.report_stall(&format!("has waited {:.1} s ", waited.as_secs_f64()), text);
                self.holds.held().iter().for_each(|hold| self.report_stall("", hold.describe()));
            }
            None if call.is_empty() => self.stalls.add_to_picture(text),
            None => drop(TESTIMONY.try_with(|testimony| {
                // A future of the program's may wait for several things, of which only the first has spoken.
                let wants = testimony.take().wants.filter(|_| call != "block_on");
                testimony.replace(Testimony { text, wants })
            })),
        }
    }

    /// Polls a future that is `overdue`. If it does not describe itself, its call does.
    pub(super) fn poll_overdue<T>(&self, overdue: Overdue, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
        /// The future may panic.
        struct Restore(Option<Overdue>);
        impl Drop for Restore {
            fn drop(&mut self) {
                OVERDUE.set(self.0);
            }
        }

        let _restore = Restore(OVERDUE.replace(Some(overdue)));
        let result = poll();
        if result.is_pending() && OVERDUE.get().is_some() {
            self.take_description(&|| match overdue.call {
                "" => "for an operation to complete".into(),
                call => format!("in `{}`", foreign_call().unwrap_or(call)),
            });
        }
        result
    }

    /// Warns that this PE did `how_long` and `what`, unless it has said `what` lately, or much else.
    pub(crate) fn report_stall(&self, how_long: &str, what: String) {
        let (now, limit) = (self.transport.now(), self.settings.stall.unwrap_or_default());
        let (message, mut state) = (format!("PE {} {how_long}{what}", self.me), self.stalls.state.lock());
        state.reported.retain(|(time, _)| now.saturating_sub(*time) < limit);
        if state.reported.len() < REPORTS && state.reported.iter().all(|(_, said)| *said != what) {
            state.reported.push((now, what));
            drop(state);
            self.settings.log.log(LogLevel::Warn, &message);
        }
    }

    /// Looks for overdue futures and handlers, if it is time to. The progress thread and every sleeper call this.
    pub(super) fn scan_for_stalls(&self, now: Duration) {
        let (stalls, limit, nanos) = (&*self.stalls, self.settings.stall, now.as_nanos() as u64);
        let next = |due| (due <= nanos).then_some(nanos + LONG_SLEEP.as_nanos() as u64);
        if limit.is_none() || stalls.next_scan.try_update(Relaxed, Relaxed, next).is_err() {
            return;
        }
        let (mut state, mut wakers, mut next) = (stalls.state.lock(), Vec::new(), nanos);
        for awaiter in state.awaiters.values_mut() {
            // However many there are, scanning them takes about 1% of the time.
            next += 1000;
            if let Some(waited) = awaiter.timer.read(now, limit) {
                wakers.push(awaiter.ask(Some(waited)));
            }
        }
        stalls.next_scan.fetch_max(next, Relaxed);
        let handler = stalls.handler.fetch_or(1, Relaxed);
        if handler.addr() & 1 == 0 {
            state.handler = Timer::default();
        }
        // SAFETY: without the mark, it is null or a static reference.
        let name = unsafe { handler.map_addr(|address| address & !1).as_ref() };
        let stuck = name.and_then(|name| Some((name(), state.handler.read(now, limit)?)));
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
        if let Some((name, spent)) = stuck {
            let advice = "if that needs a lock, no thread may hold the lock across a call that waits";
            self.report_stall(
                &format!("has spent {:.1} s ", spent.as_secs_f64()),
                format!("in the handler of `{name}`; {advice}"),
            );
        }
    }
}
