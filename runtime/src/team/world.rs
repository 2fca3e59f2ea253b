//! The job as one PE sees it.

use std::any::Any;
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::task::Poll;

use lamellae_core::Collective;

use super::spawn_collective;
use crate::base::{Base, Progress, Service, TaskKind, catching_task, check_may_wait};
use crate::context::{fence, quiet_async, start_quiet_of_other_threads};
use crate::pending::Filler;
use crate::runtime::Runtime;
use crate::{Context, Pending, Result, Team};

/// All the PEs of the job, and the calls that concern this PE as a whole.
///
/// It dereferences to the [`Team`] of every PE, which has the messages, regions and collectives. Clone it to use it from
/// other threads. It works until the closure given to [`run`](crate::run) has returned on every PE.
#[derive(Clone, Debug)]
pub struct World(pub(crate) Team);

impl World {
    /// Makes the world of a new runtime, and leaves a copy with it for handlers and decoders.
    pub(crate) fn new(rt: Arc<Runtime>) -> Self {
        // SAFETY: the pointer is from a live `Arc`. This second one is not counted, so that there is no cycle, and is
        // never dropped.
        let uncounted = Self(Team { rt: unsafe { Arc::from_raw(Arc::as_ptr(&rt)) }, part: None });
        rt.handler_context.get_or_init(|| Box::new(ManuallyDrop::new(uncounted)));
        Self(Team { rt, part: None })
    }

    /// # Safety
    /// The runtime that has `base` must be alive, and outlive the use of the result.
    #[inline]
    pub(crate) unsafe fn of<'a>(base: &Base) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_context(base.context_for_handlers()) }
    }

    /// # Safety
    /// As for [`of`](Self::of), with that base's [context](Base::context_for_handlers).
    #[inline]
    pub(crate) unsafe fn from_context<'a>(context: &dyn Any) -> &'a Self {
        // SAFETY: only `new` sets the context, to a `World` in a transparent wrapper; and the runtime keeps its base.
        unsafe { &*std::ptr::from_ref(context).cast() }
    }
}

impl Deref for World {
    type Target = Team;

    #[inline]
    fn deref(&self) -> &Team {
        &self.0
    }
}

/// What this PE has sent to one PE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Puts, gets, atomics, active messages, replies, and the messages of collectives that the transport does not supply.
    /// An active message counts once it has left its buffer.
    pub operations: u64,
    /// The bytes that those moved.
    pub bytes: u64,
}

/// Ordering and completion.
impl World {
    /// Orders this thread's or task's puts and atomics: at each PE, those before the fence take effect before those after it.
    #[inline]
    pub fn fence(&self) -> Result<()> {
        let (rt, stream) = (&*self.rt, self.rt.rma.stream()?);
        if rt.is_quiet() || rt.rma.may_fence(stream) { fence(rt, stream) } else { self.quiet() }
    }

    /// Waits until this thread's or task's puts and atomics are visible at their targets, and its gets have arrived.
    #[inline]
    pub fn quiet(&self) -> Result<()> {
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        if !self.rt.has_ended() && self.rt.is_quiet() { Ok(()) } else { self.quiet_transfers() }
    }

    #[inline(never)]
    fn quiet_transfers(&self) -> Result<()> {
        start_quiet_of_other_threads(&self.rt)?.map_or(Ok(()), |done| self.rt.settle("quiet", &done).map(drop))?;
        self.rt.quiet(Some(self.rt.rma.stream()?))
    }

    /// Starts a [`quiet`](Self::quiet).
    #[track_caller]
    pub fn quiet_async(&self) -> Pending<()> {
        Pending::start(&self.rt, || {
            let others = start_quiet_of_other_threads(&self.rt)?;
            let own = quiet_async(&self.rt, Some(self.rt.rma.stream()?));
            let Some((others, rt)) = others.map(|others| (others, self.rt.clone())) else { return Ok(own) };
            Ok(Pending::watch(&self.rt, async move { own.await.and(rt.completed(&others).await.map(drop)) }))
        })
    }

    /// A [`quiet`](Self::quiet) for what every thread and [`Context`] of this PE has started so far.
    pub fn quiet_all(&self) -> Result<()> {
        self.rt.quiet(None)
    }

    /// Starts a [`quiet_all`](Self::quiet_all).
    pub fn quiet_all_async(&self) -> Pending<()> {
        quiet_async(&self.rt, None)
    }

    /// Sends this thread's buffered active messages now, instead of within a millisecond. It does not wait for them.
    pub fn flush(&self) -> Result<()> {
        self.rt.check().and_then(|()| self.rt.flush()).map(|()| self.rt.rendezvous.serve_in_background())
    }

    /// A [`flush`](Self::flush) for every thread of this PE.
    pub fn flush_all(&self) -> Result<()> {
        self.rt.check().and_then(|()| self.rt.messaging.flush_all()).map(|()| self.rt.rendezvous.serve_in_background())
    }

    /// The world's [`barrier`](Team::barrier), under OpenSHMEM's name: complete, then meet.
    #[track_caller]
    pub fn barrier_all(&self) -> Result<()> {
        self.barrier()
    }

    /// The world's [`sync`](Team::sync), under OpenSHMEM's name: meet, without completing.
    #[track_caller]
    pub fn sync_all(&self) -> Result<()> {
        self.sync()
    }

    /// Waits until every active message and task on every PE has finished, with all that they caused in turn; every put
    /// is complete; and everything that was dropped is freed, with the heaps' idle memory but for a small reserve. Collective.
    #[track_caller]
    pub fn quiesce(&self) -> Result<()> {
        self.run("quiesce", async |coll| coll.quiesce().await)
    }

    /// Starts a [`quiesce`](Self::quiesce). A handler or task that awaits it waits for itself.
    #[track_caller]
    pub fn quiesce_async(&self) -> Pending<()> {
        spawn_collective!(&self.0, |coll| coll.quiesce())
    }

    /// Takes a context from the pool, or fails with [`Error::ContextsExhausted`](crate::Error::ContextsExhausted) if the
    /// [limit](crate::Builder::context_limit) is reached.
    pub fn context(&self) -> Result<Context> {
        Context::take(&self.rt)
    }
}

/// Futures.
impl World {
    /// Blocks this thread on `future`, running handlers meanwhile. It fails if the job ends first.
    #[track_caller]
    pub fn block_on<F: Future>(&self, future: F) -> Result<F::Output> {
        let mut future = std::pin::pin!(future);
        // The future may have taken a lock, and be holding it across an await.
        let step = poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => {
                check_may_wait("block_on").map_or_else(|error| Poll::Ready(Err(error)), |()| Poll::Pending)
            }
        });
        self.rt.wait("block_on", step)
    }

    /// Runs `future` in the background, under the same rules as a handler. [`quiesce`](Self::quiesce) waits for it.
    #[track_caller]
    pub fn spawn<F: Future<Output: Send> + Send + 'static>(&self, future: F) -> Pending<F::Output> {
        match self.rt.messaging.admit() {
            Ok(_admission) => Pending::spawn_as(
                &self.rt,
                TaskKind::Work,
                Filler::Task,
                catching_task(self.rt.me, Box::pin(async { Ok(future.await) })),
            ),
            Err(error) => Pending::finished(&self.rt, Err(error)),
        }
    }

    /// Sends what is buffered and handles some of what has arrived, without waiting. Returns whether there was anything.
    /// The progress thread does this anyway within milliseconds; a loop that computes can call it to answer sooner.
    pub fn poll(&self) -> Result<bool> {
        self.rt.poll_once()
    }
}

/// Facts and counters.
impl World {
    /// The name of the backend. In a job that uses both shared memory and a network, it is the network's.
    pub fn backend(&self) -> &'static str {
        self.rt.transport.name()
    }

    /// The payload bytes that this PE has moved through [that backend](Self::backend). Direct copies to and from memory
    /// that is mapped here do not go through it.
    pub fn backend_bytes(&self) -> u64 {
        self.rt.transport.bytes_moved()
    }

    /// Whether the transport has its own version of `collective`, which is then used among the PEs of each host. An
    /// all-gather or all-to-all uses it only on a team that has one host, with blocks of one length.
    pub fn collective_avail(&self, collective: Collective) -> bool {
        self.rt.transport.collective_avail(collective)
    }

    /// What this PE has sent to each PE of the world so far.
    pub fn traffic(&self) -> Vec<Traffic> {
        let add = |sum: Traffic, [operations, bytes]: [u64; 2]| Traffic {
            operations: sum.operations + operations,
            bytes: sum.bytes + bytes,
        };
        let flows = self.rt.traffic();
        flows.into_iter().map(|flows| flows.into_iter().fold(Traffic::default(), add)).collect()
    }
}
