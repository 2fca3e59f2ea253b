//! Locks, as queues of Mellor-Crummey and Scott: they are first come, first served, and a waiter reads only its own memory.
//!
//! A lock's first four bytes, on its home PE, are the *tail*: one more than the last PE in the queue. The other four, on
//! every PE, are its *node*: [`GRANTED`], and above that one more than the PE behind it. An idle lock is all zeroes.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

use lamellae::raw::{Atomic, AtomicType};
use lamellae::{AtomicOp, Result};
use parking_lot::Mutex;

use crate::address::Place;
use crate::atomic::{self, Fetch};
use crate::call::{Call, invalid};
use crate::job::Job;

const GRANTED: u32 = 1;

/// The addresses of the locks that this PE holds or is queued for. It has one node, so its threads take turns.
#[derive(Default)]
pub(crate) struct Locks(Mutex<BTreeSet<usize>>);

struct Lock<'a> {
    job: &'a Job,
    address: usize,
    tail: Place<'a>,
    node: Place<'a>,
    own_node: &'a AtomicU32,
    home: usize,
    /// One more than this PE's number.
    mark: u64,
}

impl<'a> Lock<'a> {
    fn new(job: &'a Job, lock: *mut u8) -> Result<Self> {
        let (tail, node) = (Place::of_word(job, "lock", lock, 8)?, lock.wrapping_add(4));
        let (home, mark) = ((tail.identity() / 8) as usize % job.world.num_pes(), job.world.my_pe() as u64 + 1);
        // SAFETY: half of a word that was just checked, and that only these routines may use.
        let own_node = unsafe { AtomicU32::from_ptr(node.cast()) };
        Ok(Self { job, address: lock.addr(), tail, node: Place::of(job, "lock", node, 4)?, own_node, home, mark })
    }

    /// It waits, so that the PE that is told does not depend on this one's progress.
    fn fetch(&self, place: Place<'_>, pe: usize, atomic: Atomic) -> Result<u64> {
        // SAFETY: no result is stored.
        unsafe { atomic::start(self.job, &self.job.contexts.default, place, pe, atomic, Fetch::Returned) }
    }

    fn tell(&self, mark: u64, news: u64) -> Result<()> {
        if mark > self.job.world.num_pes() as u64 {
            return invalid("`lock` is damaged; set it to 0 on every PE before its first use, and leave it alone then");
        }
        self.fetch(self.node, mark as usize - 1, Atomic::new(AtomicType::U32, AtomicOp::Add, news)).map(drop)
    }

    fn replace_tail(&self, expected: u64, new: u64) -> Result<bool> {
        Ok(self.fetch(self.tail, self.home, Atomic::compare_exchange(AtomicType::U32, expected, new))? == expected)
    }

    /// Takes this PE's node, unless it is in use.
    fn claim(&self) -> bool {
        self.job.locks.0.lock().insert(self.address)
    }

    fn unclaim(&self) {
        self.own_node.store(0, SeqCst);
        self.job.locks.0.lock().remove(&self.address);
    }

    fn set(&self) -> Result<()> {
        let world = &self.job.world;
        world.wait_for("for a lock that this PE holds or is queued for, in this thread or another", 64, || {
            self.claim().then_some(())
        })?;
        let ahead = self.fetch(self.tail, self.home, Atomic::new(AtomicType::U32, AtomicOp::Store, self.mark))?;
        if ahead == 0 {
            return Ok(());
        }
        self.tell(ahead, self.mark << 1)?;
        let what = format!("for a lock, behind PE {}", ahead - 1);
        world.wait_for(&what, 1, || (self.own_node.load(Acquire) & GRANTED != 0).then_some(()))
    }

    fn try_set(&self) -> Result<bool> {
        if self.claim() {
            if self.replace_tail(0, self.mark)? {
                return Ok(true);
            }
            self.unclaim();
        }
        self.job.world.relax().map(|()| false)
    }

    fn clear(&self) -> Result<()> {
        if !self.job.locks.0.lock().contains(&self.address) {
            return invalid("this PE does not hold the lock");
        }
        self.job.contexts.default.quiet(&self.job.world)?;
        let behind = || Some(self.own_node.load(Acquire) >> 1).filter(|&mark| mark != 0);
        if behind().is_some() || !self.replace_tail(self.mark, 0)? {
            self.tell(self.job.world.wait_for("for the next PE to join the queue", 1, behind)?.into(), GRANTED.into())?;
        }
        self.unclaim();
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_set_lock(lock: *mut u8, call: &Call) {
    call.run(|job| Lock::new(job, lock)?.set());
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_try_lock(lock: *mut u8, call: &Call) -> bool {
    call.run(|job| Lock::new(job, lock)?.try_set())
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_clear_lock(lock: *mut u8, call: &Call) {
    call.run(|job| Lock::new(job, lock)?.clear());
}
