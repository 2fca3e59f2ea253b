//! Messages and tasks that are awaited together.

use std::cell::Cell;
use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::Context;

use parking_lot::Mutex;

use super::Am;
use super::handler::tag_of;
use crate::base::{Event, Progress, TaskKind, Unread, Wakeup, catching_task};
use crate::error::ThinResult;
use crate::messaging::wire::CALL;
use crate::messaging::{Fill, Group, Opening, Packing};
use crate::runtime::Runtime;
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
#[must_use]
pub struct TaskGroup(Arc<Generations>);

/// New members join one of two tallies, and a waiter sends them to the other so that the first can drain.
struct Generations {
    tallies: [Arc<Tally>; 2],
    /// Its lowest bit picks the tally. It goes up by one, under the lock, only when the other is seen to be empty.
    number: AtomicUsize,
    turning: Mutex<()>,
}

struct Tally {
    team: Team,
    unfinished: AtomicUsize,
    /// A waiter has sent new members to the other.
    is_draining: AtomicBool,
    shared: Arc<Shared>,
}

/// What a group's two tallies share.
#[derive(Default)]
struct Shared {
    /// The first failure since the last wait.
    failure: Mutex<Option<Unread>>,
    /// Signalled when either becomes empty.
    drained: Event,
}

thread_local! {
    /// The address of the tally of the task that this thread is polling.
    static PARENT: Cell<usize> = const { Cell::new(0) };
}

impl Tally {
    fn finish(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.shared.failure.lock().get_or_insert_with(|| Unread::new(&self.team.rt.base, error));
        }
        if self.unfinished.fetch_sub(1, Release) == 1 {
            self.shared.drained.signal();
        }
    }

    /// Runs a member, so that whatever it adds to the group joins this tally.
    async fn run(&self, task: impl Future<Output = ()>) -> Result<()> {
        struct Restore(usize);
        impl Drop for Restore {
            fn drop(&mut self) {
                PARENT.set(self.0);
            }
        }

        let (mut task, mut thread) = (pin!(task), None);
        let poll = |cx: &mut Context<'_>| {
            self.team.rt.messaging.follow_task(&mut thread);
            let _restore = Restore(PARENT.replace(std::ptr::from_ref(self).addr()));
            task.as_mut().poll(cx).map(Ok)
        };
        poll_fn(poll).await
    }
}

impl Fill for Tally {
    fn fill_from(&self, reply: ThinResult<&[u8]>) {
        self.finish(reply.map(drop).map_err(Error::from));
    }
}

impl Group for Tally {
    #[inline]
    fn join(&self) {
        self.unfinished.fetch_add(1, Relaxed);
    }

    fn is_awaited(&self) -> bool {
        self.is_draining.load(Relaxed)
    }
}

impl Team {
    /// Makes an empty group, whose messages go to PEs of this team. It is not collective.
    pub fn task_group(&self) -> TaskGroup {
        let shared = Arc::<Shared>::default();
        let tally = |()| {
            Arc::new(Tally {
                team: self.clone(),
                unfinished: 0.into(),
                is_draining: false.into(),
                shared: shared.clone(),
            })
        };
        TaskGroup(Arc::new(Generations { tallies: [(); 2].map(tally), number: 0.into(), turning: Mutex::new(()) }))
    }
}

impl TaskGroup {
    /// [Sends](Team::send) `message` as a member of the group. Its output is dropped.
    #[inline]
    pub fn send<A: Am>(&self, pe: usize, message: A) -> Result<()> {
        self.send_borrowed(pe, &message)
    }

    #[inline]
    pub(crate) fn send_borrowed<A: Am>(&self, pe: usize, message: &A) -> Result<()> {
        let (rt, tally) = (self.rt(), self.tally());
        let to = (tally.team.to_world(pe)?, tag_of::<A, CALL>());
        rt.check()?;
        tally.join();
        Ok(rt.messaging.start_call(rt, to, message, tally.clone(), || tally.finish(Ok(())))?)
    }

    /// For a packer whose calls are members of the group.
    pub(crate) fn opening<P: Packing<Head: Am>>(&self, packing: P) -> Opening {
        Opening::new(tag_of::<P::Head, CALL>(), self.tally().clone(), packing)
    }

    /// [Spawns](crate::World::spawn) `future` as a member of the group.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) -> Result<()> {
        let (rt, tally) = (self.rt(), self.tally().clone());
        let _admission = rt.messaging.admit()?;
        tally.join();
        let future = Box::pin(future);
        let member = async move { tally.finish(catching_task(tally.team.rt.me, pin!(tally.run(future))).await) };
        rt.tasks.spawn(TaskKind::Work, Box::pin(member));
        Ok(())
    }

    /// Waits for the members so far, and for those that its tasks add in turn, and returns the first failure among them. A
    /// steady stream of new members from elsewhere does not hold it up. The group can then be used again.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        self.rt().wait("wait", self.finished(|| self.describe()))
    }

    /// Starts a [`wait`](Self::wait).
    #[track_caller]
    pub fn wait_async(&self) -> Pending<()> {
        let group = self.clone();
        Pending::watch(self.rt(), async move { group.finished(|| group.describe()).await })
    }

    /// Waits until each tally has been empty at some moment since now.
    pub(crate) async fn finished(&self, describe: impl Fn() -> String) -> Result<()> {
        let Generations { tallies, number, turning } = &*self.0;
        let mut goal = None;
        let has_drained = || {
            let (_turning, mut now) = (turning.lock(), number.load(Relaxed));
            let goal = *goal.get_or_insert(now + 2);
            while now < goal && tallies[(now + 1) % 2].unfinished.load(Acquire) == 0 {
                tallies[now % 2].is_draining.store(true, Relaxed);
                now += 1;
                tallies[now % 2].is_draining.store(false, Relaxed);
                number.store(now, Relaxed);
            }
            Ok((now >= goal).then_some(()))
        };
        self.rt().until(Wakeup::By(&tallies[0].shared.drained), describe, has_drained).await?;
        tallies[0].shared.failure.lock().take().map_or_else(|| self.rt().check(), |unread| Err(unread.read()))
    }

    /// The tally that a new member joins.
    #[inline]
    fn tally(&self) -> &Arc<Tally> {
        let Generations { tallies, number, .. } = &*self.0;
        let inherited = tallies.iter().find(|tally| Arc::as_ptr(tally).addr() == PARENT.get());
        inherited.unwrap_or_else(|| &tallies[number.load(Relaxed) % 2])
    }

    fn rt(&self) -> &Runtime {
        &self.0.tallies[0].team.rt
    }

    pub(crate) fn unfinished(&self) -> usize {
        self.0.tallies.iter().map(|tally| tally.unfinished.load(Relaxed)).sum()
    }

    fn describe(&self) -> String {
        format!("for {} member(s) of a task group", self.unfinished())
    }
}

impl fmt::Debug for TaskGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskGroup").field("unfinished", &self.unfinished()).finish()
    }
}
