//! References that a sending thread passes from each message to the next.
//!
//! To clone a handle into a message, and drop it once that is encoded, takes two atomic operations, which cost more than the
//! send. So while a thread fills one frame after another, it keeps the reference that a message drops, for the next clone.
//!
//! It keeps one only to an object that an unsent frame's table holds anyway, and whoever empties that table takes the reference
//! away. So no object lives any longer for it, even if the thread never runs again. Another thread pays a `membarrier` for that,
//! as it does for the outbox: at most once for each full frame, and in a stream about once a millisecond.

use std::sync::Arc;

use super::Lease;
use crate::base::{Base, BiasedClaim, Claimed, PerThread, per_thread};

/// References are kept to so many of a table's first objects.
pub(super) const MOST: usize = 4;

/// For each: the address of its lease, and the reference.
type Kept = [(usize, Option<Arc<Lease>>); MOST];

struct ThreadSpares {
    /// Its place among all threads'.
    index: usize,
    kept: BiasedClaim<Kept>,
}
per_thread!(ThreadSpares);

#[derive(Default)]
pub(super) struct SpareLeases(PerThread<ThreadSpares>);

impl SpareLeases {
    /// This thread's, if they are to be had without an atomic operation.
    #[inline(always)]
    fn own(&self) -> Option<Claimed<'_, Kept>> {
        // SAFETY: no other thread gets this one's value from `own`.
        self.0.own().and_then(|thread| unsafe { thread.kept.try_claim_by_bias() })
    }

    /// The same, if it is the thread with this index.
    fn own_at(&self, index: usize) -> Option<Claimed<'_, Kept>> {
        self.0.own().filter(|thread| thread.index == index).and_then(|_| self.own())
    }

    /// Makes this thread ready to keep references, and returns its index.
    pub(super) fn enlist(&self, base: &Base) -> Option<usize> {
        let thread =
            self.0.get(base, |index| Ok(ThreadSpares { index, kept: BiasedClaim::new(Kept::default()) })).ok()?;
        // SAFETY: no other thread gets this one's value from `get`.
        unsafe { thread.kept.bias() };
        Some(thread.index)
    }

    /// If this is the thread with that index, it now keeps references to `leases`, and to no others. Call
    /// [`recall`](Self::recall) before letting go of them.
    pub(super) fn keep(&self, index: usize, leases: &[Arc<Lease>]) {
        if let Some(mut kept) = self.own_at(index) {
            *kept = std::array::from_fn(|at| (leases.get(at).map_or(0, address), None));
        }
    }

    /// Drops what the thread with this index has kept, and has it keep no more.
    pub(super) fn recall(&self, index: usize) {
        match self.own_at(index) {
            Some(mut kept) => *kept = Kept::default(),
            None => *self.0.at(index).kept.claim() = Kept::default(),
        }
    }
}

#[inline(always)]
fn address(lease: &Arc<Lease>) -> usize {
    Arc::as_ptr(lease).addr()
}

#[inline(always)]
fn place_for<'k>(kept: &'k mut Kept, lease: &Arc<Lease>) -> Option<&'k mut Option<Arc<Lease>>> {
    kept.iter_mut().find(|(wanted, _)| *wanted == address(lease)).map(|(_, place)| place)
}

/// Clones `lease`.
#[inline(never)]
pub(super) fn acquire(lease: &Arc<Lease>) -> Arc<Lease> {
    let spare = lease.deferred.spares.own().and_then(|mut kept| place_for(&mut kept, lease)?.take());
    spare.unwrap_or_else(|| lease.clone())
}

/// Drops `lease`. Its callers need no stack frame, since this is the last thing that they do.
#[inline(never)]
pub(super) fn release(lease: Arc<Lease>) {
    // SAFETY: `lease` keeps them alive, and if it is put among them nobody can take it out before the claim ends.
    let spares = unsafe { &*std::ptr::from_ref(&lease.deferred.spares) };
    if let Some(mut kept) = spares.own()
        && let Some(place @ None) = place_for(&mut kept, &lease)
    {
        *place = Some(lease);
    }
}
