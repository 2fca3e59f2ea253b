//! Remote memory access: starting puts, gets and atomics on the transport, and completing them.

mod batches;
mod software;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use lamellae_core::{Atomic, AtomicType, Completion, Pe, racy};
use parking_lot::Mutex;
pub(crate) use software::{Eager, Exposed, Operation, Request};

use crate::base::{Base, Channel, Direction, Mode, PerThread, Progress, Service, Stream, in_handler, thread_mark};
use crate::error::ThinResult;
use crate::memory::{Pool, Route};
use crate::observe::{Kind, Span};
use crate::{Error, Result};

pub(crate) struct Rma {
    base: Arc<Base>,
    channel: Channel,
    /// Each thread's default stream.
    streams: PerThread<Stream>,
    /// How many explicit contexts are in use, and the streams of those that are not.
    contexts: Mutex<(usize, Vec<Stream>)>,
    /// The mark of the thread that runs the job's closure, if there is one.
    pub(crate) home_thread: AtomicUsize,
    /// The stream on which a possible task made a fence while no other thread had one, or 0. The first other thread to start
    /// an operation completes that stream's, since the task may have moved to it.
    pub(crate) lone_fence: AtomicU64,
    /// How many PEs the world's last pool mapped here, and whether two pools have ever differed in that.
    mapped_pes: AtomicUsize,
    pub(crate) has_mixed_routes: AtomicBool,
    /// Whether the transport can serve every atomic, if need be through a compare-exchange loop.
    pub(crate) has_network_atomics: bool,
    /// Whether those are atomics of the target's CPU, so that requests, and any CPU that maps the word, may join in.
    pub(crate) are_atomics_software: bool,
    software: Mutex<software::State>,
    windows: software::Windows,
    /// Whether there has been an operation since the last pass, which may have left batches to send.
    has_messages: AtomicBool,
}

impl Rma {
    pub(crate) fn new(base: &Arc<Base>, channel: Channel) -> Arc<Self> {
        let (streams, contexts, home_thread, lone_fence, mapped_pes, has_mixed_routes, software, windows, has_messages) =
            Default::default();
        let (base, has_network_atomics) =
            (base.clone(), AtomicType::ALL.iter().all(|&ty| base.transport.atomic_avail(ty)));
        Arc::new(Self {
            are_atomics_software: base.software_rma && base.transport.caps().atomics_match_cpu,
            base,
            channel,
            streams,
            contexts,
            home_thread,
            lone_fence,
            mapped_pes,
            has_mixed_routes,
            has_network_atomics,
            software,
            windows,
            has_messages,
        })
    }

    /// Notes a pool of the world. A PE that is mapped in one and not in another is reached by two paths, which only a quiet orders.
    pub(crate) fn note_routes(&self, pool: &Pool) {
        let mapped = pool.routes.iter().filter(|route| route.direct.is_some()).count();
        if ![0, mapped].contains(&self.mapped_pes.swap(mapped, Relaxed)) {
            self.has_mixed_routes.store(true, Relaxed);
        }
    }

    /// The calling thread's default stream.
    #[inline]
    pub(crate) fn stream(&self) -> Result<&Stream> {
        self.streams.get(&self.base, |_| Stream::open(&self.base))
    }

    /// A stream for an explicit context.
    pub(crate) fn take_stream(&self) -> Result<Stream> {
        self.base.check()?;
        let ((in_use, spare), limit) = (&mut *self.contexts.lock(), self.base.settings.context_limit);
        if *in_use == limit {
            return Err(Error::ContextsExhausted { limit });
        }
        spare.pop().map_or_else(|| Stream::open(&self.base), Ok).inspect(|_| *in_use += 1)
    }

    pub(crate) fn return_stream(&self, stream: Stream) {
        let (in_use, spare) = &mut *self.contexts.lock();
        *in_use -= 1;
        spare.push(stream);
    }

    #[inline]
    fn time_transfer(&self, direction: Direction, pe: Pe, len: usize) -> Option<Span<'_>> {
        self.base.observer.span(Kind::Transfer, if direction == Direction::Put { "put" } else { "get" }, Some(pe), len)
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

    /// Whether the caller is the job's closure, on its own thread. Any other may be a task that moves between threads.
    #[inline]
    pub(crate) fn is_at_home(&self) -> bool {
        self.home_thread.load(Relaxed) == thread_mark() && !in_handler()
    }

    /// Whether a fence on the calling thread's `stream` orders all that the caller does. A task that has moved here, or is about
    /// to move on, needs a quiet instead, unless no other thread has a stream yet.
    pub(crate) fn may_fence(&self, stream: &Stream) -> bool {
        if self.is_at_home() {
            return true;
        }
        self.streams.with_len(|len| (len == 1).then(|| self.lone_fence.store(stream.id, Relaxed)).is_some())
    }

    /// Starts to complete the other threads' operations. It calls `also` for each of their streams.
    pub(crate) fn start_quiet_of_other_threads(
        &self,
        also: impl Fn(&Stream, &Completion) -> Result<()>,
    ) -> Result<Completion> {
        let (done, own, streams) = (Completion::new(), self.stream()?.id, self.streams.all());
        let started = streams
            .iter()
            .filter(|it| it.id != own)
            .try_for_each(|it| self.start_quiet(Some(it), &done).and_then(|()| also(it, &done)));
        started.map(|()| done).map_err(|error| self.base.explain(error))
    }
}

impl Service for Rma {
    fn receive(&self, from: Pe, kind: u8, body: &[u8]) -> Result<()> {
        self.receive_software(from, kind, body)
    }

    #[inline]
    fn poll(&self, _: &impl Progress, _: Mode) -> ThinResult<bool> {
        self.flush()?;
        Ok(false)
    }

    fn longest_sleep(&self, _: Mode) -> Duration {
        if self.has_messages.load(Relaxed) { Duration::ZERO } else { Duration::MAX }
    }

    /// A peer that polls a lock keeps it busy, to no effect.
    fn is_at_rest(&self) -> bool {
        true
    }

    #[inline]
    fn is_quiet(&self) -> bool {
        self.base.all_mapped()
    }

    fn start_quiet(&self, stream: Option<&Stream>, done: &Completion) -> Result<()> {
        if self.is_quiet() {
            return Ok(());
        }
        stream.map_or_else(|| self.base.transport.quiet_all(done), |stream| stream.context.quiet(done))?;
        if stream.is_none_or(|stream| stream.uses_messages.load(Relaxed)) {
            self.start_quiet_of_requests(stream, done)?;
        }
        // A failure on another thread empties the ledger.
        self.base.check()
    }

    fn abort(&self, _: &Error) {
        let state = std::mem::take(&mut *self.software.lock());
        drop(state);
    }
}

/// Where an operation goes.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) route: &'a Route,
    /// From the start of the pool.
    pub(crate) offset: usize,
}

impl Target<'_> {
    /// Its address, if it is mapped here.
    #[inline(always)]
    pub(crate) fn direct(self) -> Option<*mut u8> {
        self.route.direct.map(|base| base.as_ptr().wrapping_add(self.offset))
    }
}

/// Each of these hands an operation to the transport, and drives `rt` if it must wait for room. After an error the job
/// has ended.
impl Rma {
    /// # Safety
    /// As for [`lamellae_core::Context::try_put`] and `try_get`; `local` may be empty.
    pub(crate) unsafe fn start_transfer(
        &self,
        rt: &impl Progress,
        stream: &Stream,
        direction: Direction,
        Target { route, offset }: Target<'_>,
        local: *mut [u8],
        done: &Completion,
    ) -> Result<()> {
        let (context, segment, len, mut at) = (&stream.context, &route.segment, local.len(), 0);
        let _span = self.time_transfer(direction, segment.pe, len);
        self.follow_requests(rt, stream, segment.pe)?;
        rt.submit(segment.pe, || {
            while at < len {
                let (offset, local) = (route.skew + offset + at, local.cast::<u8>().wrapping_add(at));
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

    /// # Safety
    /// As for [`lamellae_core::Context::try_atomic`].
    pub(crate) unsafe fn start_atomic(
        &self,
        rt: &impl Progress,
        stream: &Stream,
        Target { route, offset }: Target<'_>,
        atomic: Atomic,
        fetch: Option<&Completion>,
    ) -> Result<()> {
        self.follow_requests(rt, stream, route.segment.pe)?;
        // SAFETY: the caller's promise.
        let attempt = || Ok(unsafe { stream.context.try_atomic(&route.segment, route.skew + offset, atomic, fetch) }?);
        rt.submit(route.segment.pe, attempt)
    }
}
