//! What each thread that uses a runtime has to itself.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use lamellae_core::Pe;
use parking_lot::RwLock;

use crate::am::Outbox;
use crate::context::Stream;
use crate::observe::{Flow, Flows};
use crate::progress::Claim;
use crate::runtime::Runtime;
use crate::{Error, Result};

/// Everything in here is safe to use from any thread; it is merely fastest when one thread does.
#[repr(align(128))]
pub(crate) struct ThreadState {
    /// Its place among the runtime's states.
    pub(crate) index: usize,
    pub(crate) outbox: Claim<Outbox>,
    /// Whether the outbox may hold something. Written under its claim.
    pub(crate) unsent: AtomicBool,
    /// The thread's default context.
    pub(crate) stream: Stream,
    /// Operations and bytes sent to each PE. Written by the owner, or under the outbox's claim for messages.
    traffic: Box<[Flows<AtomicU64>]>,
    /// Whether a live thread has this state. The next new thread takes over one that is free.
    in_use: Arc<AtomicBool>,
}

impl ThreadState {
    /// Counts operations of the owning thread, or messages from the claimed outbox.
    #[inline(always)]
    pub(crate) fn count(&self, flow: Flow, pe: Pe, operations: u64, bytes: usize) {
        if let Some(flows) = self.traffic.get(pe) {
            let counters = &flows[flow as usize];
            counters[0].store(counters[0].load(Relaxed) + operations, Relaxed);
            counters[1].store(counters[1].load(Relaxed) + bytes as u64, Relaxed);
        }
    }
}

/// The states of a runtime's threads. None is freed before the runtime is.
#[derive(Default)]
pub(crate) struct Threads(RwLock<Vec<Arc<ThreadState>>>);

impl Threads {
    pub(crate) fn all(&self) -> Vec<Arc<ThreadState>> {
        self.0.read().clone()
    }

    pub(crate) fn get(&self, index: usize) -> Arc<ThreadState> {
        self.0.read()[index].clone()
    }

    /// What all of them have sent to each of the `pes`.
    pub(crate) fn traffic(&self, pes: usize) -> Vec<Flows<u64>> {
        let mut sums = vec![Flows::<u64>::default(); pes];
        for thread in self.all() {
            let counters = thread.traffic.as_flattened().as_flattened();
            let sums = sums.as_flattened_mut().as_flattened_mut();
            sums.iter_mut().zip(counters).for_each(|(sum, counter)| *sum += counter.load(Relaxed));
        }
        sums
    }
}

/// A thread's hold on a state of the runtime with this id.
struct Tenancy(u64, *const ThreadState, Arc<AtomicBool>);

impl Drop for Tenancy {
    fn drop(&mut self) {
        forget_current();
        self.2.store(false, Release);
    }
}

thread_local! {
    /// The runtime that this thread used last, and its state there.
    static CURRENT: Cell<(u64, *const ThreadState)> = const { Cell::new((0, std::ptr::null())) };
    static TENANCIES: RefCell<Vec<Tenancy>> = const { RefCell::new(Vec::new()) };
}

/// Makes this thread look its state up again.
pub(crate) fn forget_current() {
    CURRENT.set((0, std::ptr::null()));
}

impl Runtime {
    /// The calling thread's state.
    #[inline]
    pub(crate) fn thread(&self) -> Result<&ThreadState> {
        let (id, state) = CURRENT.get();
        let state = if id == self.id { state } else { self.find_thread()? };
        // SAFETY: no two runtimes ever have the same id, so the state is one that `self` keeps for its whole life.
        Ok(unsafe { &*state })
    }

    #[cold]
    fn find_thread(&self) -> Result<*const ThreadState> {
        if self.engine.is_forked() {
            return Err(Error::Forked);
        }
        let find = |tenancies: &RefCell<Vec<Tenancy>>| {
            let mut tenancies = tenancies.borrow_mut();
            // A runtime that is gone has dropped its share of the flag.
            tenancies.retain(|tenancy| Arc::strong_count(&tenancy.2) > 1);
            let state = match tenancies.iter().find(|tenancy| tenancy.0 == self.id) {
                Some(tenancy) => tenancy.1,
                None => tenancies.push_mut(self.take_thread_state()?).1,
            };
            CURRENT.set((self.id, state));
            Ok(state)
        };
        // A thread that is exiting borrows a free state for one call.
        TENANCIES.try_with(find).unwrap_or_else(|_| Ok(self.take_thread_state()?.1))
    }

    fn take_thread_state(&self) -> Result<Tenancy> {
        let mut states = self.threads.0.write();
        let index = states.len();
        let state = match states.iter().find(|state| !state.in_use.swap(true, Acquire)) {
            Some(state) => state,
            None => states.push_mut(Arc::new(ThreadState {
                index,
                outbox: Claim::new(Outbox::new(self)),
                unsent: AtomicBool::new(false),
                stream: Stream::open(self)?,
                traffic: (0..self.pes).map(|_| Default::default()).collect(),
                in_use: Arc::new(AtomicBool::new(true)),
            })),
        };
        Ok(Tenancy(self.id, Arc::as_ptr(state), state.in_use.clone()))
    }
}
