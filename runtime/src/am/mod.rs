//! Active messages.

mod call;
mod group;
mod handler;
mod quiesce;
mod reply;

pub use group::TaskGroup;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::{Unread, check_may_wait};
use crate::messaging::wire::SEND;
use crate::team::Private;
use crate::{Pending, Result, Team, World, codec};

/// An active message: a value that is sent to a PE and runs there.
///
/// Any serde type will do, generic or not, and nothing has to be registered. It may hold [`Darc`](crate::Darc)s, regions
/// and teams. Messages run on any thread of their PE: one that is waiting in a Lamellae call, the progress thread, or a
/// [worker](crate::Builder::workers).
///
/// The messages that one thread, handler or task sends to one PE start in the order sent, whatever their types and sizes.
/// Each runs until it ends or first suspends before the next starts; workers take them in order, and run them side by side.
///
/// A handler may send, put, get and use atomics. To wait for anything else it must await the `_async` form. With
/// the `tokio` feature it may also await tokio's timers and I/O, whichever thread it is on.
///
/// ```
/// use lamellae::{Am, World};
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Serialize, Deserialize)]
/// struct Square(u64);
///
/// impl Am for Square {
///     type Output = u64;
///
///     async fn run(self, _world: &World) -> u64 {
///         self.0 * self.0
///     }
/// }
///
/// lamellae::run(|world| {
///     assert_eq!(world.call(world.num_pes() - 1, Square(12))?, 144);
///     Ok::<(), lamellae::Error>(())
/// })?;
/// # Ok::<(), lamellae::Error>(())
/// ```
pub trait Am: Serialize + DeserializeOwned + Send + 'static {
    /// What a [`call`](Team::call) gets back. A [`send`](Team::send) drops it.
    type Output: Serialize + DeserializeOwned + Send + 'static;

    /// Whether the handler starts on the thread that receives it even if there are workers, and so before the next does.
    #[doc(hidden)]
    const IS_SERIAL: bool = false;

    /// Decodes the record of a call, to which the runtime's own messages may have had more appended.
    #[doc(hidden)]
    #[inline(always)]
    fn decode_call(record: &[u8], _: Private) -> Result<Self> {
        codec::decode_whole(record)
    }

    /// Why part of a call could not be decoded, if its output says so. The caller gets that instead.
    #[doc(hidden)]
    #[inline(always)]
    fn take_decode_error(_: &mut Self::Output, _: Private) -> Option<String> {
        None
    }

    /// The handler. If it panics, its caller gets [`Error::Panicked`](crate::Error::Panicked); with no caller, the job
    /// ends.
    fn run(self, world: &World) -> impl Future<Output = Self::Output> + Send;
}

/// Active messages. A message that would not arrive whole, is over 1 GiB, is nested too deeply (128 levels are safe), or holds
/// a handle that its target may not have is not sent, and the call fails with [`Error::Encode`](crate::Error::Encode).
impl Team {
    /// Sends `message` to run on `pe`, and does not wait for it; [`World::quiesce`] does.
    ///
    /// Messages are packed together and leave when enough have gathered, when this thread waits, or after about a
    /// millisecond. If `pe` cannot keep up, this waits for room, and it may run handlers; under a [`Mutex`](crate::Mutex)
    /// it leaves them to other threads. In a handler it queues instead, and fails with
    /// [`Error::BacklogFull`](crate::Error::BacklogFull) past the [limit](crate::Builder::backlog_limit).
    ///
    /// If this returns `Ok`, the message runs before the job ends. A thread that comes too late gets
    /// [`Error::Closed`](crate::Error::Closed).
    #[inline(always)]
    pub fn send<A: Am>(&self, pe: usize, message: A) -> Result<()> {
        self.send_borrowed(pe, &message)
    }

    #[inline(always)]
    fn send_borrowed<A: Am>(&self, pe: usize, message: &A) -> Result<()> {
        let pe = if self.part.is_some() { self.to_world(pe)? } else { pe };
        Ok(self.rt.messaging.emit(&*self.rt, pe, handler::tag_of::<A, SEND>(), None, message)?)
    }

    /// [Sends](Self::send) `message` to every PE of the team, this one included.
    pub fn send_all<A: Am>(&self, message: A) -> Result<()> {
        (0..self.num_pes()).try_for_each(|pe| self.send_borrowed(pe, &message))
    }

    /// Runs `message` on `pe` and waits for its output.
    #[inline]
    #[track_caller]
    pub fn call<A: Am>(&self, pe: usize, message: A) -> Result<A::Output> {
        call::call(&self.rt, self.to_world(pe)?, &message)
    }

    /// Starts a [`call`](Self::call). Calls are packed together as [sends](Self::send) are.
    #[track_caller]
    pub fn call_async<A: Am>(&self, pe: usize, message: A) -> Pending<A::Output> {
        self.call_borrowed(pe, &message)
    }

    #[inline]
    #[track_caller]
    pub(crate) fn call_borrowed<A: Am>(&self, pe: usize, message: &A) -> Pending<A::Output> {
        Pending::start(&self.rt, || call::start_call(&self.rt, self.to_world(pe)?, message))
    }

    /// Runs `message` on every PE of the team, and returns their outputs in order, or the first error.
    #[track_caller]
    pub fn call_all<A: Am>(&self, message: A) -> Result<Vec<A::Output>> {
        check_may_wait("call_all")?;
        self.call_all_async(message).wait()
    }

    /// Starts a [`call_all`](Self::call_all).
    #[track_caller]
    pub fn call_all_async<A: Am>(&self, message: A) -> Pending<Vec<A::Output>> {
        let calls: Vec<_> = (0..self.num_pes()).map(|pe| self.call_borrowed(pe, &message)).collect();
        let rt = self.rt.clone();
        Pending::watch(&self.rt, async move {
            let (mut outputs, mut failure) = (Vec::with_capacity(calls.len()), None);
            for call in calls {
                match call.await {
                    Ok(output) => outputs.push(output),
                    // This future may be dropped before the later calls have been answered.
                    Err(error) => _ = failure.get_or_insert_with(|| Unread::new(&rt.base, error)),
                }
            }
            failure.map_or(Ok(outputs), |failure| Err(failure.read()))
        })
    }
}
