//! Streams of puts, gets and atomics: starting them on the transport, ordering them and completing them.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

use lamellae_core::{Atomic, Completion, Pe, racy};
use parking_lot::Mutex;

use crate::heap::Route;
use crate::observe::{Flow, Kind, Span};
use crate::progress::{Cue, in_handler, thread_mark};
use crate::runtime::Runtime;
use crate::{Error, Pending, Result};

/// A transport context, as a thread's default or inside a [`Context`].
pub(crate) struct Stream {
    context: Box<dyn lamellae_core::Context>,
    /// Unique in the process, and not zero. Transfers of GPU memory are counted under it.
    pub(crate) id: u64,
    /// Set for good once an operation has gone by one path to a PE that others reach by another. The transport's fence
    /// cannot order those, so from then on a fence completes.
    pub(crate) mixed: AtomicBool,
    /// Set for good once the courier has taken a put, of which the transport's quiet knows nothing.
    pub(crate) uses_courier: AtomicBool,
}

impl Stream {
    pub(crate) fn open(rt: &Runtime) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Ok(Self {
            context: rt.transport.open_context()?,
            id: NEXT_ID.fetch_add(1, Relaxed),
            mixed: AtomicBool::new(false),
            uses_courier: AtomicBool::new(false),
        })
    }

    pub(crate) fn context(&self) -> &dyn lamellae_core::Context {
        &*self.context
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Put,
    Get,
}

impl Direction {
    #[inline(always)]
    pub(crate) fn flow(self) -> Flow {
        if self == Self::Put { Flow::Put } else { Flow::Get }
    }
}

impl Runtime {
    #[inline]
    fn time_transfer(&self, direction: Direction, pe: Pe, len: usize) -> Option<Span<'_>> {
        self.observer.span(Kind::Transfer, if direction == Direction::Put { "put" } else { "get" }, Some(pe), len)
    }

    /// A put or get of mapped memory that is long enough to show on the timeline.
    ///
    /// # Safety
    /// As for [`racy::copy`].
    #[inline(never)]
    pub(crate) unsafe fn copy_large(&self, direction: Direction, pe: Pe, local: *mut u8, remote: *mut u8, len: usize) {
        let _span = self.time_transfer(direction, pe, len);
        let (source, target) = if direction == Direction::Put { (local, remote) } else { (remote, local) };
        // SAFETY: the caller's promise.
        unsafe { racy::copy(source, target, len) }
    }

    /// The stream of `context`, or else the calling thread's.
    pub(crate) fn stream<'a>(&'a self, context: Option<&'a Context>) -> Result<&'a Stream> {
        match context {
            Some(context) if context.rt.id == self.id => Ok(context.stream()),
            Some(_) => Err(Error::InvalidArgument("the context belongs to another PE or an earlier job".into())),
            None => Ok(&self.thread()?.stream),
        }
    }

    /// Whether it is certain, without asking the transport, that every put, get and atomic is complete. Every call that
    /// orders memory asks this, so it is also where a GPU's host data path is flushed.
    #[inline]
    pub(crate) fn nothing_in_flight(&self) -> bool {
        self.gpu.flush();
        self.all_mapped() && !self.gpu.is_busy()
    }

    /// Hands a whole transfer to the transport, waiting for room if it must. After an error the job has ended.
    ///
    /// # Safety
    /// As for [`lamellae_core::Context::try_put`] and `try_get`, with `offset` in the pool; `len` may be zero.
    #[expect(clippy::too_many_arguments)]
    pub(crate) unsafe fn start_transfer(
        &self,
        stream: &Stream,
        direction: Direction,
        route: &Route,
        offset: usize,
        local: *mut u8,
        len: usize,
        done: &Completion,
    ) -> Result<()> {
        let (context, segment, mut at) = (&stream.context, &route.segment, 0);
        let _span = self.time_transfer(direction, segment.pe, len);
        self.submit(segment.pe, || {
            while at < len {
                let (offset, local) = (route.skew + offset + at, local.wrapping_add(at));
                // SAFETY: the rest of the ranges that the caller vouches for.
                let taken = unsafe {
                    match direction {
                        Direction::Put => context.try_put(segment, offset, local, len - at, done),
                        Direction::Get => context.try_get(segment, offset, local, len - at, done),
                    }
                };
                match taken? {
                    0 => return Ok(false),
                    taken => at += taken,
                }
            }
            Ok(true)
        })
    }

    /// Hands an atomic to the transport, waiting for room if it must.
    ///
    /// # Safety
    /// As for [`lamellae_core::Context::try_atomic`], with `offset` in the pool.
    pub(crate) unsafe fn start_atomic(
        &self,
        stream: &Stream,
        route: &Route,
        offset: usize,
        atomic: Atomic,
        fetch: Option<&Completion>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let attempt = || Ok(unsafe { stream.context.try_atomic(&route.segment, route.skew + offset, atomic, fetch) }?);
        self.submit(route.segment.pe, attempt)
    }

    /// Drives the transport until `attempt` finds room.
    pub(crate) fn submit(&self, pe: usize, mut attempt: impl FnMut() -> Result<bool>) -> Result<()> {
        let accepted = || Ok(attempt()?.then_some(()));
        self.drive("put", self.until(Cue::Look, || format!("for room to reach PE {pe}"), accepted))
    }

    /// Starts to complete `stream`, or every stream. `None` means that everything is complete already.
    #[inline]
    fn start_quiet(&self, stream: Option<&Stream>) -> Result<Option<Completion>> {
        fence(SeqCst);
        self.engine.check()?;
        if self.nothing_in_flight() { Ok(None) } else { self.start_slow_quiet(stream).map(Some) }
    }

    fn start_slow_quiet(&self, stream: Option<&Stream>) -> Result<Completion> {
        let done = Completion::new();
        let started =
            self.quiet_host(stream, &done).and_then(|()| self.gpu.quiet(stream.map(|stream| stream.id), &done));
        started.map(|()| done).map_err(|error| self.engine.explain(error))
    }

    /// Holds `done` until the operations on host memory of `stream`, or of every stream, are complete.
    pub(crate) fn quiet_host(&self, stream: Option<&Stream>, done: &Completion) -> Result<()> {
        if !self.all_mapped() {
            stream.map_or_else(|| self.transport.quiet_all(done), |stream| stream.context.quiet(done))?;
            self.emulation.watch(done);
            if stream.is_none_or(|stream| stream.uses_courier.load(Relaxed)) {
                self.courier.watch(done);
            }
            // A failure on another thread empties both ledgers.
            self.engine.check()?;
        }
        Ok(())
    }

    /// Completes `stream`, or every stream.
    #[inline]
    pub(crate) fn quiet(&self, stream: Option<&Stream>) -> Result<()> {
        self.start_quiet(stream)?.map_or(Ok(()), |done| self.settle("quiet", &done).map(drop))
    }

    pub(crate) async fn quiet_async(&self, stream: Option<&Stream>) -> Result<()> {
        let Some(done) = self.start_quiet(stream)? else { return Ok(()) };
        self.completed(&done).await.map(drop)
    }

    pub(crate) fn quiet_pending(&self, stream: Option<&Stream>) -> Pending<()> {
        Pending::start(self, || {
            let (done, rt) = (self.start_quiet(stream)?, self.share());
            let Some(done) = done else { return Ok(Pending::ready(())) };
            Ok(Pending::watch(self, async move { rt.completed(&done).await.map(drop) }))
        })
    }

    /// Starts to complete the other threads' operations, if the caller may be a task that has moved here from one of them.
    /// Only the program's own code on the thread that started the job is known not to be.
    #[inline]
    pub(crate) fn start_quiet_of_other_threads(&self) -> Result<Option<Completion>> {
        if self.all_mapped() || self.home_thread == thread_mark() && !in_handler() {
            return Ok(None);
        }
        let (done, own, threads) = (Completion::new(), self.thread()?.index, self.threads.all());
        let mut others = threads.iter().filter(|thread| thread.index != own);
        let started = others.try_for_each(|thread| self.quiet_host(Some(&thread.stream), &done));
        started.map(|()| Some(done)).map_err(|error| self.engine.explain(error))
    }

    #[inline]
    pub(crate) fn quiet_other_threads(&self) -> Result<()> {
        self.start_quiet_of_other_threads()?.map_or(Ok(()), |done| self.settle("quiet", &done).map(drop))
    }

    #[inline]
    pub(crate) fn fence(&self, stream: &Stream) -> Result<()> {
        fence(Release);
        if self.nothing_in_flight() { self.engine.check() } else { self.slow_fence(stream) }
    }

    fn slow_fence(&self, stream: &Stream) -> Result<()> {
        // Even the first atomic after this fence may take another path than the puts before it. So may a transfer
        // of GPU memory, on either side of it, and the first put that the courier takes.
        let may_mix = self.gpu.is_open() || self.software_rma || !self.has_network_atomics();
        if self.all_mapped() || may_mix || stream.mixed.load(Relaxed) {
            return self.quiet(Some(stream));
        }
        let done = Completion::new();
        stream.context.fence(&done).map_err(|error| self.engine.explain(error.into()))?;
        self.settle("fence", &done).map(drop)
    }
}

/// The explicit contexts of one PE.
#[derive(Default)]
pub(crate) struct ContextPool(Mutex<(usize, Vec<Stream>)>);

/// A stream of puts, gets and atomics that is ordered and completed apart from all others.
///
/// Each thread has one already; take more from [`World::context`](crate::World::context), and use them through
/// [`Part::via`](crate::Part::via). Threads may share one. Dropping it completes its work and returns it to the pool.
///
/// ```
/// # lamellae::run(|world| {
/// let (region, context) = (world.region::<u8>(3)?, world.context()?);
/// region.at(0).via(&context).put(0, b"abc")?;
/// context.quiet()?; // completes that put, and need not wait for any other
/// assert_eq!(region.at(0).to_vec()?, b"abc");
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
#[must_use]
pub struct Context {
    pub(crate) rt: Arc<Runtime>,
    stream: Option<Stream>,
}

impl Context {
    pub(crate) fn take(rt: &Runtime) -> Result<Self> {
        rt.engine.check()?;
        let ((in_use, spare), limit) = (&mut *rt.contexts.0.lock(), rt.settings.context_limit);
        if *in_use == limit {
            return Err(Error::ContextsExhausted { limit });
        }
        let stream = spare.pop().map_or_else(|| Stream::open(rt), Ok)?;
        *in_use += 1;
        Ok(Self { rt: rt.share(), stream: Some(stream) })
    }

    pub(crate) fn stream(&self) -> &Stream {
        self.stream.as_ref().expect("a context has its stream until it is dropped")
    }

    /// Like [`World::fence`](crate::World::fence), for this context.
    pub fn fence(&self) -> Result<()> {
        self.rt.fence(self.stream())
    }

    /// Like [`World::quiet`](crate::World::quiet), for this context.
    pub fn quiet(&self) -> Result<()> {
        self.rt.quiet(Some(self.stream()))
    }

    /// Starts a [`quiet`](Self::quiet).
    pub fn quiet_async(&self) -> Pending<()> {
        self.rt.quiet_pending(Some(self.stream()))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // This fails only if the job has ended, which every later call reports.
        let _ = self.quiet();
        let (in_use, spare) = &mut *self.rt.contexts.0.lock();
        *in_use -= 1;
        spare.extend(self.stream.take());
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}
