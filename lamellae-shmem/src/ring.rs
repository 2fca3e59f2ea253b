//! The protocol of a bounded queue with many senders and one receiver.
//!
//! A message takes one *slot* and, if it does not fit there, a run of *units* in a second circular area. A position
//! packs both counters into 64 bits, so one compare-exchange reserves both.
//!
//! Who touches what:
//! - `tail` and `known_head`: senders. `known_head` is an old `head`, so that senders seldom read the receiver's line.
//! - A slot's body and its units: the sender that reserved them, until it sets the slot's mark; then the receiver, until
//!   it moves `head` past them.
//! - `head`: written by the receiver alone, one thread at a time.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sync::{AtomicU32, AtomicU64, after_seqcst_update};

/// The ends of a ring. All zeroes is an empty ring.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Ends {
    senders: Senders,
    receiver: Receiver,
}

#[derive(Default)]
#[repr(C, align(128))]
struct Senders {
    tail: AtomicU64,
    known_head: AtomicU64,
}

#[derive(Default)]
#[repr(C, align(128))]
struct Receiver {
    head: AtomicU64,
}

/// A ring's capacity. Both are powers of two, and a message takes at most half the units.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub(crate) slots: u32,
    pub(crate) units: u32,
}

/// Counts of slots and units since the ring began, wrapping.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub(crate) slot: u32,
    pub(crate) unit: u32,
}

impl Position {
    fn unpack(word: u64) -> Self {
        Self { slot: word as u32, unit: (word >> 32) as u32 }
    }

    fn pack(self) -> u64 {
        u64::from(self.unit) << 32 | u64::from(self.slot)
    }

    /// Where a message of `units` starts: its units never wrap, so it may skip the end of the area.
    #[inline]
    pub(crate) fn place(self, units: u32, capacity: Capacity) -> Self {
        let left = capacity.units - (self.unit & (capacity.units - 1));
        Self { unit: if units > left { self.unit.wrapping_add(left) } else { self.unit }, ..self }
    }

    #[inline]
    pub(crate) fn after(self, units: u32) -> Self {
        Self { slot: self.slot.wrapping_add(1), unit: self.unit.wrapping_add(units) }
    }

    /// Sender: hands the message at this position to the receiver.
    #[inline]
    pub(crate) fn publish(self, mark: &AtomicU32) {
        mark.store(self.slot.wrapping_add(1), Release);
    }

    /// Receiver: whether the message at this position is ready.
    #[inline]
    pub(crate) fn is_published(self, mark: &AtomicU32) -> bool {
        mark.load(Acquire) == self.slot.wrapping_add(1)
    }
}

impl Ends {
    /// Sender: reserves a slot and `units`, unless the ring is full. Ring the doorbell after publishing; it needs no
    /// fence, because the reservation is what a PE about to sleep looks for.
    #[inline]
    pub(crate) fn reserve(&self, units: u32, capacity: Capacity) -> Option<Position> {
        let Senders { tail, known_head } = &self.senders;
        loop {
            let (known, word) = (known_head.load(Acquire), tail.load(Relaxed));
            let start = Position::unpack(word).place(units, capacity);
            let end = start.after(units);
            let fits = |head: Position| {
                end.slot.wrapping_sub(head.slot) <= capacity.slots && end.unit.wrapping_sub(head.unit) <= capacity.units
            };
            if !fits(Position::unpack(known)) {
                let head = self.receiver.head.load(Acquire);
                if head == known {
                    return None;
                }
                // An exchange, so that a sender that was stopped here for long cannot store a head from another lap.
                let _ = known_head.compare_exchange(known, head, Release, Relaxed);
            } else if tail.compare_exchange(word, end.pack(), SeqCst, Relaxed).is_ok() {
                after_seqcst_update();
                return Some(start);
            }
        }
    }

    /// Sender: where the next message will go, unless another sender is first.
    #[inline]
    pub(crate) fn tail(&self) -> Position {
        Position::unpack(self.senders.tail.load(Relaxed))
    }

    /// Receiver: the position of the next message, before [placing](Position::place) it.
    #[inline]
    pub(crate) fn head(&self) -> Position {
        Position::unpack(self.receiver.head.load(Relaxed))
    }

    /// Receiver: gives back the message of `units` that starts at `start`.
    #[inline]
    pub(crate) fn release(&self, start: Position, units: u32) {
        self.receiver.head.store(start.after(units).pack(), Release);
    }

    /// Receiver: whether no message is waiting or being written.
    pub(crate) fn is_empty(&self) -> bool {
        self.senders.tail.load(SeqCst) == self.receiver.head.load(Relaxed)
    }
}

#[cfg(all(loom, test))]
mod tests {
    use std::time::Duration;

    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    use loom::thread;

    use super::*;
    use crate::doorbell::Doorbell;

    const CAPACITY: Capacity = Capacity { slots: 2, units: 4 };

    /// A ring whose memory `loom` watches. A message is a number `n`, repeated in `n % 3` units.
    #[derive(Default)]
    struct Model {
        ends: Ends,
        bell: Doorbell,
        slots: [(AtomicU32, UnsafeCell<u32>); 2],
        units: [UnsafeCell<u32>; 4],
    }

    impl Model {
        fn try_send(&self, message: u32) -> bool {
            let Some(start) = self.ends.reserve(message % 3, CAPACITY) else { return false };
            let (mark, body) = &self.slots[start.slot as usize % 2];
            for cell in self.units[start.unit as usize % 4..][..message as usize % 3].iter().chain([body]) {
                // SAFETY: reserved; `loom` checks that claim.
                cell.with_mut(|cell| unsafe { *cell = message });
            }
            start.publish(mark);
            self.bell.ring();
            true
        }

        fn try_receive(&self) -> Option<u32> {
            let head = self.ends.head();
            let (mark, body) = &self.slots[head.slot as usize % 2];
            // SAFETY: published; `loom` checks that claim.
            let read = |cell: &UnsafeCell<u32>| cell.with(|cell| unsafe { *cell });
            let message = head.is_published(mark).then(|| read(body))?;
            let start = head.place(message % 3, CAPACITY);
            assert!(self.units[start.unit as usize % 4..][..message as usize % 3].iter().all(|u| read(u) == message));
            self.ends.release(start, message % 3);
            Some(message)
        }
    }

    #[test]
    fn two_senders_reuse_slots_and_units_without_a_race() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(|| {
            let ring = Arc::new(Model::default());
            assert!(ring.try_send(1) && ring.try_send(2));
            let senders = [5, 7].map(|message| {
                let ring = ring.clone();
                thread::spawn(move || ring.try_send(message).then_some(message))
            });
            let mut received: Vec<_> = (0..3).filter_map(|_| ring.try_receive()).collect();
            let mut sent = vec![1, 2];
            sent.extend(senders.into_iter().filter_map(|sender| sender.join().unwrap()));
            received.extend(std::iter::from_fn(|| ring.try_receive()));
            received.sort();
            assert_eq!(received, sent);
        });
    }

    #[test]
    fn a_receiver_never_sleeps_through_a_message() {
        loom::model(|| {
            let ring = Arc::new(Model::default());
            let sender = ring.clone();
            let sender = thread::spawn(move || sender.try_send(4));
            while ring.try_receive() != Some(4) {
                let ticket = ring.bell.arm();
                if ring.ends.is_empty() { ring.bell.sleep(ticket, Duration::MAX) } else { thread::yield_now() }
            }
            assert!(sender.join().unwrap());
        });
    }
}
