//! The order of one PE's relay requests to another, which lets a signal set out right behind its data.
//!
//! Messages may overtake each other. So the asker numbers its requests, and the owner takes them up in that order. It
//! serves several at once, but queues a signal on its device only after every earlier write.

use std::collections::{BTreeMap, BTreeSet};

/// Both directions between this PE and one other.
pub(super) struct Order<R> {
    sent: u64,
    admitted: u64,
    /// The requests that have arrived and are not admitted, with whether each writes.
    early: BTreeMap<u64, (R, bool)>,
    /// The admitted writes that a signal must not yet follow to the device.
    unqueued: BTreeSet<u64>,
}

impl<R> Order<R> {
    pub(super) fn new() -> Self {
        Self { sent: 0, admitted: 0, early: BTreeMap::new(), unqueued: BTreeSet::new() }
    }

    /// The number for a request that is about to be sent.
    pub(super) fn next_number(&mut self) -> u64 {
        self.sent += 1;
        self.sent
    }

    /// Takes a request that has arrived, and gives those whose turn has come.
    pub(super) fn admit(&mut self, number: u64, request: R, writes: bool) -> impl Iterator<Item = R> {
        self.early.insert(number, (request, writes));
        std::iter::from_fn(|| {
            let (request, writes) = self.early.remove(&(self.admitted + 1))?;
            self.admitted += 1;
            self.unqueued.extend(writes.then_some(self.admitted));
            Some(request)
        })
    }

    /// Whether every write before this admitted one has been [queued](Self::mark_queued).
    pub(super) fn is_first(&self, number: u64) -> bool {
        self.unqueued.first() == Some(&number)
    }

    pub(super) fn mark_queued(&mut self, number: u64) {
        self.unqueued.remove(&number);
    }
}

#[test]
fn a_signal_that_overtakes_its_put_waits_for_it_and_for_no_get() {
    let mut order = Order::new();
    assert_eq!(order.admit(3, "signal", true).count(), 0);
    assert!(order.admit(1, "get", false).eq(["get"]));
    assert!(order.admit(2, "put", true).eq(["put", "signal"]));
    assert!(!order.is_first(3));
    order.mark_queued(2);
    assert!(order.is_first(3));
}
