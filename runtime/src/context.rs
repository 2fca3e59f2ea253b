//! Explicit contexts, and ordering and completing a stream.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Poll;

use lamellae_core::Completion;

use crate::base::{Progress, Service, Stream};
use crate::runtime::Runtime;
use crate::{Error, Pending, Result};

/// The stream of `context`, or else the calling thread's.
pub(crate) fn stream<'a>(rt: &'a Runtime, context: Option<&'a Context>) -> Result<&'a Stream> {
    match context {
        Some(context) if std::ptr::eq(&*context.rt, rt) => Ok(context.stream()),
        Some(_) => Err(Error::InvalidArgument("the context belongs to another PE or an earlier job".into())),
        None => {
            let stream = rt.rma.stream()?;
            if ![0, stream.id].contains(&rt.rma.lone_fence.load(Acquire)) {
                rt.settle("fence", &rt.rma.start_quiet_of_other_threads(|_, _| Ok(()))?)?;
                rt.rma.lone_fence.store(0, Release);
            }
            Ok(stream)
        }
    }
}

/// Starts to complete `stream`, or every stream.
pub(crate) fn quiet_async(rt: &Runtime, stream: Option<&Stream>) -> Pending<()> {
    Pending::start(rt, || {
        let (Some(done), base) = (rt.begin_quiet(stream)?, rt.base.clone()) else { return Ok(Pending::ready(())) };
        Ok(Pending::watch(rt, async move { base.completed(&done).await.map(drop) }))
    })
}

#[inline]
pub(crate) fn fence(rt: &Runtime, stream: &Stream) -> Result<()> {
    std::sync::atomic::fence(Release);
    if rt.is_quiet() { rt.check() } else { slow_fence(rt, stream) }
}

fn slow_fence(rt: &Runtime, stream: &Stream) -> Result<()> {
    // In each of these cases, operations on the two sides of this fence may reach one PE by paths that nothing orders.
    if rt.all_mapped() || rt.gpu.is_open() || stream.mixed.load(Relaxed) || rt.rma.has_mixed_routes.load(Relaxed) {
        return rt.quiet(Some(stream));
    }
    let (done, explain) = (Completion::new(), |error: lamellae_core::Error| rt.explain(error.into()));
    if !rt.software_rma && rt.rma.has_network_atomics {
        stream.context.fence(&done).map_err(explain)?;
        return rt.settle("fence", &done).map(drop);
    }
    // The next operation may be a request of software RMA, which the transport's fence does not hold back.
    stream.context.quiet(&done).map_err(explain)?;
    if !matches!(done.status(), Poll::Ready(Ok(_))) {
        // The acks come during the same round trip, and then nothing later has to wait for them.
        rt.rma.start_quiet_of_requests(Some(stream), &done)?;
        rt.settle("fence", &done)?;
    }
    rt.rma.fence_requests(stream);
    rt.check()
}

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
        Ok(Self { stream: Some(rt.rma.take_stream()?), rt: rt.share() })
    }

    pub(crate) fn stream(&self) -> &Stream {
        self.stream.as_ref().expect("a context has its stream until it is dropped")
    }

    /// Like [`World::fence`](crate::World::fence), for this context.
    pub fn fence(&self) -> Result<()> {
        fence(&self.rt, self.stream())
    }

    /// Like [`World::quiet`](crate::World::quiet), for this context.
    pub fn quiet(&self) -> Result<()> {
        self.rt.quiet(Some(self.stream()))
    }

    /// Starts a [`quiet`](Self::quiet).
    pub fn quiet_async(&self) -> Pending<()> {
        quiet_async(&self.rt, Some(self.stream()))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // This fails only if the job has ended, which every later call reports.
        let _ = self.quiet();
        self.stream.take().into_iter().for_each(|stream| self.rt.rma.return_stream(stream));
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}

/// Starts to complete the other threads' operations, for a caller that may be a task. It leaves out what they have queued on
/// the program's GPU streams, where a kernel may be waiting for the caller.
#[inline]
pub(crate) fn start_quiet_of_other_threads(rt: &Runtime) -> Result<Option<Completion>> {
    if rt.is_quiet() || rt.rma.is_at_home() {
        return Ok(None);
    }
    rt.rma.start_quiet_of_other_threads(|stream, done| rt.gpu.start_quiet_off_streams(stream, done)).map(Some)
}
