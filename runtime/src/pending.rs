//! The result of an operation that is under way.

use std::fmt;
use std::future::poll_fn;
use std::panic::Location;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use crate::base::{
    Base, Boxed, Inside, Place, Progress, Stopwatch, TaskKind, Unread, catching, catching_task, check_may_wait,
    defer_stall, is_in_program, may_wait,
};
use crate::runtime::Runtime;
use crate::{Error, Result};

/// What fills a slot, for a stall report.
#[derive(Clone, Copy)]
pub(crate) enum Filler {
    /// The reply from this PE to a message of this type.
    Reply(usize, fn() -> &'static str),
    /// A task of the runtime's, which reports its own stall.
    Operation,
    /// A task of the program's, which may run for as long as it likes.
    Task,
}

impl Filler {
    /// For a wait on the slot that goes on.
    #[inline]
    pub(crate) fn describe_stall(self, rt: &Base) {
        match self {
            Self::Reply(pe, name) => rt.describe_stall(&|| {
                let way = rt.routes.as_ref().map(|routes| routes.describe(rt.me, pe)).unwrap_or_default();
                match name() {
                    name if name.starts_with("lamellae::") => format!("for PE {pe} to answer{way}"),
                    name => format!("for PE {pe} to answer `{name}`{way}"),
                }
            }),
            Self::Operation => defer_stall(),
            Self::Task => rt.describe_stall(&|| "for a task".into()),
        }
    }
}

/// A result, once there is one and until it is taken.
type Outcome<T> = Option<Result<T, Unread>>;

/// A place for one result.
pub(crate) struct Slot<T> {
    pub(crate) rt: Arc<Runtime>,
    filled: AtomicBool,
    filler: Filler,
    state: Mutex<(Outcome<T>, Option<Waker>)>,
}

impl<T> Slot<T> {
    pub(crate) fn new(rt: &Runtime, filler: Filler) -> Arc<Self> {
        Arc::new(Self { rt: rt.share(), filled: AtomicBool::new(false), filler, state: Mutex::new((None, None)) })
    }

    /// The caller then has the engine notified, as a pass that did work and a finished task do.
    pub(crate) fn fill(&self, result: Result<T>) {
        let result = result.map_err(|error| Unread::new(&self.rt.base, error));
        let mut state = self.state.lock();
        state.0 = Some(result);
        self.filled.store(true, Release);
        let waker = state.1.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }

    #[inline]
    fn poll(&self, waker: &Waker) -> Poll<Result<T>> {
        if self.filled.load(Acquire) || !self.rt.is_own(waker) {
            let mut state = self.state.lock();
            match state.0.take().map(|result| result.map_err(Unread::read)).or_else(|| self.rt.check().err().map(Err)) {
                Some(result) => return Poll::Ready(result),
                None => state.1 = Some(waker.clone()),
            }
        }
        self.filler.describe_stall(&self.rt);
        Poll::Pending
    }
}

/// An operation that has started. Await it on any executor, or [`wait`](Self::wait) for it.
///
/// The operation goes on if this is dropped or forgotten. If it fails, nobody is left to handle the error, so the job ends
/// with it.
///
/// ```
/// # lamellae::run(|world| {
/// let sum = world.all_reduce_async(1usize, lamellae::Sum); // both are under way
/// let mut names = world.all_gather_value_async(format!("PE {}", world.my_pe()));
/// assert_eq!(sum.wait()?, world.num_pes());
/// assert_eq!(world.block_on(async { (&mut names).await })??[0], "PE 0"); // it is `Unpin`
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
#[must_use = "await it or call `wait` to learn whether the operation succeeded"]
pub struct Pending<T> {
    state: State<T>,
    /// It has the place where the operation was started.
    stopwatch: Stopwatch,
    /// The outbox that it has left unsent for one turn of its executor.
    unsent: Option<u32>,
}

enum State<T> {
    Ready(Outcome<T>),
    Slot(Arc<Slot<T>>),
    /// A wait with no effects, which therefore needs no task and ends when it is dropped.
    Watch(Arc<Runtime>, Boxed<'static, T>),
}

impl<T> Pending<T> {
    #[track_caller]
    fn new(state: State<T>) -> Self {
        Self { state, stopwatch: Stopwatch::new(Location::caller()), unsent: None }
    }

    pub(crate) fn ready(value: T) -> Self {
        Self::new(State::Ready(Some(Ok(value))))
    }

    /// An operation that is over already.
    pub(crate) fn finished(rt: &Runtime, result: Result<T>) -> Self {
        Self::new(State::Ready(Some(result.map_err(|error| Unread::new(&rt.base, error)))))
    }

    /// Whether the operation was over when it was started.
    pub(crate) fn was_immediate(&self) -> bool {
        matches!(self.state, State::Ready(_))
    }

    /// An operation that may have failed to start.
    #[track_caller]
    pub(crate) fn start(rt: &Runtime, start: impl FnOnce() -> Result<Self>) -> Self {
        let mut pending = start().unwrap_or_else(|error| Self::finished(rt, Err(error)));
        pending.stopwatch.site = Location::caller();
        pending
    }

    #[track_caller]
    pub(crate) fn slot(slot: Arc<Slot<T>>) -> Self {
        Self::new(State::Slot(slot))
    }

    #[track_caller]
    pub(crate) fn watch(rt: &Runtime, future: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self::new(State::Watch(rt.share(), Box::pin(future)))
    }

    /// Runs an operation of the runtime's as a task.
    #[track_caller]
    pub(crate) fn spawn(rt: &Runtime, kind: TaskKind, future: impl Future<Output = Result<T>> + Send + 'static) -> Self
    where
        T: Send + 'static,
    {
        let (base, mut future) = (rt.base.clone(), catching(Box::pin(future) as Boxed<'_, T>));
        let panicked = move |message| match kind {
            TaskKind::Work => Error::Panicked { pe: base.me, what: "a task".into(), message },
            TaskKind::Collective => base.fail(Error::Panicked { pe: base.me, what: "a collective".into(), message }),
        };
        let caught =
            poll_fn(move |cx| Pin::new(&mut future).poll(cx).map(|outcome| outcome.map_err(&panicked).flatten()));
        Self::spawn_as(rt, kind, Filler::Operation, caught)
    }

    /// `future` must catch its own panics.
    #[track_caller]
    pub(crate) fn spawn_as(
        rt: &Runtime,
        kind: TaskKind,
        filler: Filler,
        future: impl Future<Output = Result<T>> + Unpin + Send + 'static,
    ) -> Self
    where
        T: Send + 'static,
    {
        if let Err(error) = rt.check() {
            return Self::finished(rt, Err(error));
        }
        let slot = Slot::new(rt, filler);
        let (shared, mut stopwatch, mut thread, mut future) =
            (slot.clone(), Stopwatch::new(Location::caller()), None, future);
        let task = poll_fn(move |cx| {
            let outcome = match shared.filler {
                Filler::Operation => stopwatch.poll(&shared.rt, cx, |cx| Pin::new(&mut future).poll(cx)),
                _ => {
                    shared.rt.messaging.follow_task(&mut thread);
                    Pin::new(&mut future).poll(cx)
                }
            };
            outcome.map(|outcome| shared.fill(outcome.map_err(|error| shared.rt.explain(error))))
        });
        rt.tasks.spawn(kind, Box::pin(task));
        Self::slot(slot)
    }

    /// Runs `future` here until it first has to wait, and from then on as a task that `quiesce` waits for.
    #[track_caller]
    pub(crate) fn begin(rt: &Runtime, future: impl Future<Output = Result<T>> + Send + 'static) -> Self
    where
        T: Send + 'static,
    {
        Self::begin_boxed(rt, Box::pin(future))
    }

    #[track_caller]
    fn begin_boxed(rt: &Runtime, future: Boxed<'static, T>) -> Self
    where
        T: Send + 'static,
    {
        let mut future = catching_task(rt.me, future);
        // The future sends as a handler does, without waiting, so this is what holds back a flood of them.
        let _admission =
            match rt.messaging.ensure_room(rt, None).map_err(Error::from).and_then(|()| rt.messaging.admit()) {
                Ok(admission) => admission,
                Err(error) => return Self::finished(rt, Err(error)),
            };
        let _inside = Inside::new(Place::Handler);
        match Pin::new(&mut future).poll(&mut Context::from_waker(&rt.waker)) {
            Poll::Ready(result) => Self::finished(rt, result),
            Poll::Pending => Self::spawn_as(rt, TaskKind::Work, Filler::Operation, future),
        }
    }

    /// The same operation, whose result goes through `finish`.
    pub(crate) fn map<U>(self, rt: &Runtime, finish: fn(T) -> U) -> Pending<U>
    where
        T: Send + 'static,
        U: 'static,
    {
        let stopwatch = Stopwatch::new(self.stopwatch.site);
        let state = match self.state {
            State::Ready(result) => State::Ready(result.map(|result| result.map(finish))),
            _ => State::Watch(rt.share(), Box::pin(async move { self.await.map(finish) })),
        };
        Pending { state, stopwatch, unsent: None }
    }

    /// Blocks until the operation is done, running handlers meanwhile.
    ///
    /// # Errors
    /// The operation's own error, or [`Error::WouldDeadlock`] inside a handler, where you should await it instead.
    #[track_caller]
    pub fn wait(self) -> Result<T> {
        check_may_wait("wait")?;
        let site = Some(self.stopwatch.site).filter(|site| is_in_program(site)).unwrap_or(Location::caller());
        match self.state {
            State::Ready(result) => result.expect("the result was already taken by awaiting it").map_err(Unread::read),
            State::Slot(slot) => slot.rt.wait_at("wait", site, poll_fn(|cx| slot.poll(cx.waker()))),
            State::Watch(rt, future) => rt.wait_at("wait", site, future),
        }
    }
}

impl<T> Unpin for Pending<T> {}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let Self { state, stopwatch, unsent } = &mut *self;
        let (rt, poll) = match state {
            State::Ready(result) => {
                return Poll::Ready(result.take().expect("polled after it was ready").map_err(Unread::read));
            }
            State::Slot(slot) => (&slot.rt, stopwatch.poll(&slot.rt, cx, |cx| slot.poll(cx.waker()))),
            State::Watch(rt, future) => (&*rt, stopwatch.poll(rt, cx, |cx| future.as_mut().poll(cx))),
        };
        if (poll.is_pending() || unsent.is_some()) && !rt.is_own(cx.waker()) && may_wait() {
            leave_to_executor(rt, unsent, cx.waker())?;
        }
        poll
    }
}

/// Another executor is about to wait for a request that may still be in this thread's outbox. If it has others, they get one turn to add
/// theirs, so that all leave together. If the task is not polled again, the progress thread ships them.
fn leave_to_executor(rt: &Runtime, unsent: &mut Option<u32>, waker: &Waker) -> Result<()> {
    match unsent.take() {
        Some(outbox) => rt.messaging.flush_outbox(outbox as usize)?,
        None => *unsent = rt.messaging.filling_outbox()?.map(|outbox| outbox as u32),
    }
    if unsent.is_some() {
        waker.wake_by_ref();
        return Ok(());
    }
    rt.engine.hand_over();
    rt.flush()
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
