//! The job as one PE sees it.

use std::future::poll_fn;
use std::ops::Deref;
use std::task::Poll;

use lamellae_core::Collective;

use super::spawn_collective;
use crate::progress::{Duty, Filler, check_may_wait};
use crate::{Context, Pending, Result, Team};

/// All the PEs of the job, and the calls that concern this PE as a whole.
///
/// It dereferences to the [`Team`] of every PE, which has the messages, regions and collectives. Clone it to use it from
/// other threads. It works until the closure given to [`run`](crate::run) has returned on every PE.
#[derive(Clone, Debug)]
pub struct World(pub(crate) Team);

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
        self.rt.quiet_other_threads()?;
        self.rt.fence(&self.rt.thread()?.stream)
    }

    /// Waits until this thread's or task's puts and atomics are visible at their targets, and its gets have arrived.
    #[inline]
    pub fn quiet(&self) -> Result<()> {
        self.rt.quiet_other_threads()?;
        self.rt.quiet(Some(&self.rt.thread()?.stream))
    }

    /// Starts a [`quiet`](Self::quiet).
    #[track_caller]
    pub fn quiet_async(&self) -> Pending<()> {
        Pending::start(&self.rt, || {
            let others = self.rt.start_quiet_of_other_threads()?;
            let own = self.rt.quiet_pending(Some(&self.rt.thread()?.stream));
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
        self.rt.quiet_pending(None)
    }

    /// Sends this thread's buffered active messages now, instead of within a millisecond. It does not wait for them.
    pub fn flush(&self) -> Result<()> {
        self.rt.engine.check().and_then(|()| self.rt.flush())
    }

    /// A [`flush`](Self::flush) for every thread of this PE.
    pub fn flush_all(&self) -> Result<()> {
        self.rt.engine.check().and_then(|()| self.rt.flush_all())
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
    /// is complete; and everything that was dropped is freed. Collective.
    #[track_caller]
    pub fn quiesce(&self) -> Result<()> {
        self.run("quiesce", async |turn| turn.quiesce().await)
    }

    /// Starts a [`quiesce`](Self::quiesce). A handler or task that awaits it waits for itself.
    #[track_caller]
    pub fn quiesce_async(&self) -> Pending<()> {
        spawn_collective!(&self.0, |turn| turn.quiesce())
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
        match self.rt.admit() {
            Ok(_admission) => Pending::spawn_as(&self.rt, Duty::Work, Filler::Task, async { Ok(future.await) }),
            Err(error) => Pending::finished(&self.rt, Err(error)),
        }
    }

    /// Sends what is buffered and handles some of what has arrived, without waiting. Returns whether there was anything.
    /// The service thread does this anyway within milliseconds; a loop that computes can call it to answer sooner.
    pub fn poll(&self) -> Result<bool> {
        self.rt.poll()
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

    /// Whether the transport has its own version of `collective`, which is then used among the PEs of each host.
    pub fn collective_avail(&self, collective: Collective) -> bool {
        self.rt.transport.collective_avail(collective)
    }

    /// What this PE has sent to each PE of the world so far.
    pub fn traffic(&self) -> Vec<Traffic> {
        let add = |sum: Traffic, [operations, bytes]: [u64; 2]| Traffic {
            operations: sum.operations + operations,
            bytes: sum.bytes + bytes,
        };
        let flows = self.rt.threads.traffic(self.rt.pes);
        flows.into_iter().map(|flows| flows.into_iter().fold(Traffic::default(), add)).collect()
    }
}
