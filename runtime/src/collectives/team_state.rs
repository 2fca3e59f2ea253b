//! One member's state of a team.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use lamellae_core::{Collectives, Verdict};
use parking_lot::Mutex;

use super::Hierarchy;
use super::unchecked::Unchecked;
use crate::Result;
use crate::base::{Base, Claim, Event, ObjectId, WaitQueue, Wakeup};
use crate::members::Members;
use crate::memory::{Heap, Listed, Memory};

pub(crate) struct TeamState {
    /// Zero for the world.
    pub(crate) id: u64,
    pub(crate) hierarchy: Hierarchy,
    /// The team's sequence: how many collectives have been called, and how many have finished. They run one at a time.
    pub(crate) called: AtomicU64,
    pub(crate) serving: AtomicU64,
    /// Those that have been called and cannot run yet.
    waiting: WaitQueue,
    /// Signalled when a collective finishes, a message or a block is whole, or a member leaves.
    pub(crate) news: Event,
    pub(crate) race: Race,
    pub(crate) unchecked: Unchecked,
    /// Only the collective that is running uses it.
    pub(crate) native: Claim<Native>,
    pub(crate) has_native: AtomicBool,
    pub(crate) heap: Arc<Heap>,
    _listed: Listed,
    /// Whether every member maps the memory of every other. It is known once the heap has a pool.
    pub(crate) mapped: AtomicBool,
}

/// The transport's own collectives among the members on this host, if it has any.
#[derive(Default)]
pub(crate) struct Native {
    pub(crate) collectives: Option<Box<dyn Collectives>>,
    /// A verdict that the fast path has left for the collective's future to act on.
    pub(crate) unread: Option<Verdict>,
    steps: Option<u64>,
}

impl Native {
    /// For a collective that is pending: stirs the PE if it has moved on since the last call.
    #[inline]
    pub(crate) fn note_steps(&mut self, base: &Base) {
        let steps = self.collectives.as_ref().and_then(|native| native.steps());
        if std::mem::replace(&mut self.steps, steps) != steps || steps.is_none() {
            base.engine.stir();
        }
    }
}

/// What shows that several threads are making collectives at once.
#[derive(Default)]
pub(crate) struct Race {
    /// One more than the number of the latest blocking collective.
    pub(crate) blocked_until: AtomicU64,
    /// The same for the latest `_async` one that the program has begun to wait for, with the mark of the thread that did.
    pub(crate) awaited_until: Mutex<(u64, usize)>,
    pub(crate) has_happened: AtomicBool,
}

impl TeamState {
    pub(crate) fn new(base: &Base, memory: &Memory, id: u64, members: Members) -> Self {
        let hierarchy = Hierarchy::new(members, base.transport.hosts());
        let (heap, _listed) = memory.new_symmetric_heap(id, &hierarchy.all);
        let (called, serving, waiting, news, race, unchecked, native, has_native, mapped) = Default::default();
        Self {
            id,
            hierarchy,
            called,
            serving,
            waiting,
            news,
            race,
            unchecked,
            native,
            has_native,
            heap,
            _listed,
            mapped,
        }
    }

    /// The object that is the state of the team `id`.
    pub(crate) fn object_id(id: u64) -> ObjectId {
        [id, u64::MAX]
    }

    /// Waits until the collectives before `number` are over.
    pub(crate) async fn until_next(&self, base: &Base, number: u64) -> Result<()> {
        let (waiter, describe) = (self.waiting.join(number), || "for the team's earlier collectives".into());
        base.until_first(&waiter, describe).await?;
        base.until(Wakeup::By(&self.news), describe, || Ok((self.serving.load(Acquire) == number).then_some(()))).await
    }

    /// Ends the collective `number`, so that the next can run.
    #[inline(always)]
    pub(crate) fn finish(&self, base: &Base, number: u64) {
        self.serving.store(number + 1, SeqCst);
        if self.called.load(SeqCst) > number + 1 {
            self.news.signal();
            base.engine.notify();
        }
    }

    /// Takes the next place in the sequence. The caller must then run that collective.
    #[inline]
    pub(crate) fn enqueue(&self) -> u64 {
        self.called.fetch_add(1, SeqCst)
    }

    #[inline]
    pub(crate) fn is_mapped(&self) -> bool {
        self.mapped.load(Relaxed)
    }
}
