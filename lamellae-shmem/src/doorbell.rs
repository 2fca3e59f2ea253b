//! Waking a PE that sleeps, at no cost when it does not.
//!
//! The word holds a count of rings above an "armed" bit. The owner's threads set the bit, look for work once more, and
//! sleep on the value they armed. Anyone who has made work adds one to an armed word, which clears the bit and counts a
//! ring. Each side orders its write before its read, so one of them always sees the other.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use crate::sync::{AtomicU32, fence, futex};

const ARMED: u32 = 1;

/// All zeroes is a valid doorbell.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Doorbell(AtomicU32);

impl Doorbell {
    /// Returns the ticket to sleep on. Look for work between this and [`sleep`](Self::sleep).
    pub(crate) fn arm(&self) -> u32 {
        let ticket = self.0.fetch_or(ARMED, SeqCst) | ARMED;
        fence(SeqCst);
        ticket
    }

    pub(crate) fn sleep(&self, ticket: u32, timeout: Duration) {
        futex::wait(&self.0, ticket, timeout);
    }

    #[inline]
    pub(crate) fn is_armed(&self) -> bool {
        self.0.load(SeqCst) & ARMED != 0
    }

    /// Wakes the sleepers. The work must have been announced by a `SeqCst` update, or be followed by a `SeqCst` fence.
    #[inline]
    pub(crate) fn ring(&self) {
        let word = self.0.load(SeqCst);
        // If the exchange fails, somebody else has rung since.
        if word & ARMED != 0 && self.0.compare_exchange(word, word.wrapping_add(1), SeqCst, Relaxed).is_ok() {
            futex::wake_all(&self.0);
        }
    }

    /// Waits, without arming, until the count of rings is not `seen`, and returns the count.
    pub(crate) fn wait_for_wakeup(&self, seen: u32, timeout: Duration) -> u32 {
        let word = self.0.load(SeqCst);
        if word >> 1 == seen {
            futex::wait(&self.0, word, timeout);
        }
        self.0.load(SeqCst) >> 1
    }
}

#[cfg(all(loom, test))]
mod tests {
    use loom::sync::Arc;
    use loom::thread;

    use super::*;

    fn wait_for(bell: &Doorbell, work: &AtomicU32, wanted: u32) {
        while work.load(Relaxed) < wanted {
            let ticket = bell.arm();
            if work.load(Relaxed) < wanted {
                bell.sleep(ticket, Duration::MAX);
            }
        }
    }

    fn model(sleepers: usize, ringers: u32) {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || {
            let shared = Arc::new((Doorbell::default(), AtomicU32::new(0)));
            let mut threads = Vec::new();
            for _ in 0..ringers {
                let shared = shared.clone();
                threads.push(thread::spawn(move || {
                    shared.1.fetch_add(1, Relaxed);
                    fence(SeqCst);
                    shared.0.ring();
                }));
            }
            for _ in 1..sleepers {
                let shared = shared.clone();
                threads.push(thread::spawn(move || wait_for(&shared.0, &shared.1, ringers)));
            }
            wait_for(&shared.0, &shared.1, ringers);
            threads.into_iter().for_each(|thread| thread.join().unwrap());
            assert_eq!(shared.1.load(Relaxed), ringers);
        });
    }

    #[test]
    fn no_ring_is_lost_between_two_ringers() {
        model(1, 2);
    }

    #[test]
    fn one_ring_wakes_two_sleepers() {
        model(2, 1);
    }
}
