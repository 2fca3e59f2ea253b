//! Messages and tasks that are awaited together.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::Mutex;

use super::calls::{Expectant, Fill};
use super::wire::{CALL, tag};
use super::{Am, table};
use crate::error::ThinResult;
use crate::progress::{Cue, Duty, catching};
use crate::{Error, Pending, Result, Team};

/// Messages and tasks that can be waited for apart from all other traffic, and without the other PEs taking part.
///
/// It covers the handlers of its messages, but not the messages that those send without awaiting them. Clones share one
/// group. If a member fails and no wait reports that, the job ends.
///
/// ```
/// # #[derive(serde::Serialize, serde::Deserialize)]
/// # struct Greet;
/// # impl lamellae::Am for Greet { type Output = (); async fn run(self, _: &lamellae::World) {} }
/// # lamellae::run(|world| {
/// let group = world.task_group();
/// for pe in 0..world.num_pes() {
///     group.send(pe, Greet)?;
/// }
/// group.wait()?; // every `Greet` has run
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct TaskGroup(Arc<Tally>);

struct Tally {
    team: Team,
    unfinished: AtomicUsize,
    /// The first failure since the last wait.
    failure: Mutex<Option<Error>>,
}

impl Tally {
    fn finish(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.failure.lock().get_or_insert(error);
        }
        self.unfinished.fetch_sub(1, Release);
    }
}

impl Fill for Tally {
    fn fill_from(&self, reply: ThinResult<&[u8]>) {
        self.finish(reply.map(drop).map_err(Error::from));
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        if let Some(error) = self.failure.get_mut().take() {
            self.team.rt.fail(error);
        }
    }
}

impl Team {
    /// Makes an empty group, whose messages go to PEs of this team. It is not collective.
    pub fn task_group(&self) -> TaskGroup {
        TaskGroup(Arc::new(Tally { team: self.clone(), unfinished: 0.into(), failure: Mutex::default() }))
    }
}

impl TaskGroup {
    /// [Sends](Team::send) `message` as a member of the group. Its output is dropped.
    #[inline]
    pub fn send<A: Am>(&self, pe: usize, message: A) -> Result<()> {
        let (rt, pe) = (&self.0.team.rt, self.0.team.to_world(pe)?);
        let ticket = rt.ams.calls.lock().issue(Expectant::Pending(self.0.clone()));
        /// Takes a message that was not sent, because of an error or a panic in its encoder, out of the group again.
        struct Unsent<'a>(&'a Tally, u64);
        impl Drop for Unsent<'_> {
            fn drop(&mut self) {
                let call = self.0.team.rt.ams.calls.lock().redeem(self.1);
                call.inspect(|_| self.0.finish(Ok(())));
            }
        }

        self.0.unfinished.fetch_add(1, Relaxed);
        let unsent = Unsent(&self.0, ticket);
        rt.emit(pe, tag(CALL, table::id::<A>()), Some((ticket, 0)), &message)?;
        std::mem::forget(unsent);
        Ok(())
    }

    /// [Spawns](crate::World::spawn) `future` as a member of the group.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) -> Result<()> {
        let (rt, tally) = (&self.0.team.rt, self.0.clone());
        rt.engine.check()?;
        tally.unfinished.fetch_add(1, Relaxed);
        rt.tasks.spawn(Duty::Work, async move {
            let panicked = |message| Error::Panicked { pe: tally.team.rt.me, what: "a task".into(), message };
            tally.finish(catching(future).await.map_err(panicked));
        });
        Ok(())
    }

    /// Waits until no member is unfinished, and returns the first failure among them. The group can then be used again.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        self.0.team.rt.wait("wait", self.finished())
    }

    /// Starts a [`wait`](Self::wait).
    #[track_caller]
    pub fn wait_async(&self) -> Pending<()> {
        let group = self.clone();
        Pending::watch(&self.0.team.rt, async move { group.finished().await })
    }

    async fn finished(&self) -> Result<()> {
        let describe = || format!("for {} member(s) of a task group", self.unfinished());
        self.0.team.rt.until(Cue::Event, describe, || Ok((self.unfinished() == 0).then_some(()))).await?;
        self.take_failure()
    }

    pub(crate) fn unfinished(&self) -> usize {
        self.0.unfinished.load(Acquire)
    }

    pub(crate) fn take_failure(&self) -> Result<()> {
        self.0.failure.lock().take().map_or_else(|| self.0.team.rt.engine.check(), Err)
    }
}

impl fmt::Debug for TaskGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskGroup").field("unfinished", &self.0.unfinished).finish()
    }
}
