//! One PE's lock, as words in shared memory: a ticket reader-writer lock, with two ways to use an element without it.
//!
//! A reader of a few elements checks a *version* before and after, as with a sequence lock.
//!
//! Updaters of single words would pass the lock's cache line from core to core. So one of them now and then leaves the lock
//! *open*: it stays held for writing, on behalf of all who update words by compare-exchange. Each of those takes a slot, and then
//! checks that the lock is still open. Whoever wants the lock marks it as *closing*, and releases it once every slot is free.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(all(loom, test)))]
use std::sync::atomic::{AtomicU64, fence};

#[cfg(all(loom, test))]
use loom::sync::atomic::{AtomicU64, fence};

use crate::region::Access;

/// The lowest bits of a version are one of these, or none. The rest count the times that a writer has let go.
const WRITTEN: u64 = 1;
const OPEN: u64 = 2;
const CLOSING: u64 = 4;
const STATE: u64 = 7;

/// How many updaters can be inside an open lock at once.
const SLOTS: usize = if cfg!(all(loom, test)) { 2 } else { 16 };

/// A lock is left open once in so many updates of words. Closing it can cost as much as a hundred of those.
const STREAK: u64 = if cfg!(all(loom, test)) { 1 } else { 1024 };

/// How often a closer looks at a slot before it gives up. An updater is inside for about one cache miss, unless it has lost its core.
const LOOKS: usize = if cfg!(all(loom, test)) { 1 } else { 64 };

/// Not zero while an updater is inside.
#[repr(C, align(64))]
#[cfg_attr(test, derive(Default))]
struct Slot(AtomicU64);

/// All zeros are a free lock.
#[repr(C, align(128))]
#[cfg_attr(test, derive(Default))]
pub(crate) struct Words {
    /// The sums of the requests that have been made and of those that are over, as [`Access`] says.
    requests: AtomicU64,
    over: AtomicU64,
    /// It only grows. A writer changes it, and so does whoever closes the lock.
    version: AtomicU64,
    /// How many updates of words have taken the lock. Only a writer touches it.
    updates: AtomicU64,
    slots: [Slot; SLOTS],
}

/// The holding of the lock.
pub(crate) struct Permit<'a>(pub(super) &'a Words, pub(super) Access);

/// Leave to update words by compare-exchange.
pub(crate) struct Entry<'a>(&'a Slot);

impl Drop for Entry<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.0.store(0, Release);
    }
}

impl Words {
    /// Takes the lock, if that needs no waiting.
    #[inline(always)]
    pub(crate) fn try_acquire(&self, access: Access) -> Option<Permit<'_>> {
        self.close();
        let ticket = self.requests.load(Acquire);
        let is_mine = access.admits(ticket, self.over.load(Acquire))
            && self.requests.compare_exchange(ticket, ticket.wrapping_add(access as u64), Acquire, Relaxed).is_ok();
        is_mine.then(|| self.permit(access))
    }

    /// Joins the queue. Nobody behind gets the lock until [`admit`](Self::admit) has given it to this ticket.
    pub(super) fn take_ticket(&self, access: Access) -> u64 {
        self.requests.fetch_add(access as u64, Relaxed)
    }

    /// Takes the lock, if it is the turn of `ticket`.
    pub(super) fn admit(&self, ticket: u64, access: Access) -> Option<Permit<'_>> {
        self.close();
        access.admits(ticket, self.over.load(Acquire)).then(|| self.permit(access))
    }

    /// For a request that has just been admitted.
    #[inline(always)]
    fn permit(&self, access: Access) -> Permit<'_> {
        if access == Access::Write {
            // A plain store could wait in the CPU's buffer while this thread goes on to load another element. Two PEs that
            // each store one element and load the other's could then both see old values.
            self.version.fetch_add(WRITTEN, SeqCst);
            fence(Release);
        }
        Permit(self, access)
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.requests.load(Relaxed) != self.over.load(Relaxed)
    }

    /// Whether a writer has the lock.
    #[inline(always)]
    pub(crate) fn is_written(&self) -> bool {
        self.version.load(Relaxed) & WRITTEN != 0
    }

    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        self.version.load(Relaxed) & OPEN != 0
    }

    /// The version, unless a writer has the lock. A read between two that are equal has raced only with updates of words.
    #[inline(always)]
    pub(crate) fn version(&self) -> Option<u64> {
        fence(Acquire);
        Some(self.version.load(SeqCst)).filter(|version| version & WRITTEN == 0)
    }

    /// Runs `read`, which may race with a writer, and returns its result if it has not. It may still have raced with updates of words.
    #[inline(always)]
    pub(crate) fn unless_written<R>(&self, read: impl FnOnce() -> R) -> Option<R> {
        self.unless(WRITTEN, read)
    }

    /// The same, if it has raced with nothing.
    #[inline(always)]
    pub(crate) fn unless_changed<R>(&self, read: impl FnOnce() -> R) -> Option<R> {
        self.unless(STATE, read)
    }

    #[inline(always)]
    fn unless<R>(&self, states: u64, read: impl FnOnce() -> R) -> Option<R> {
        let before = self.version.load(SeqCst);
        let result = read();
        fence(Acquire);
        (self.version.load(Relaxed) == before & !states).then_some(result)
    }

    /// Goes inside the lock, if it is open. Updaters that start from different `seat`s share no cache line.
    #[inline(always)]
    pub(crate) fn enter(&self, seat: usize) -> Option<Entry<'_>> {
        self.is_open().then_some(())?;
        let mut slots = (0..SLOTS).map(|step| &self.slots[seat.wrapping_add(step) % SLOTS]);
        let entry = Entry(slots.find(|slot| slot.0.swap(1, SeqCst) == 0)?);
        order_for_loom();
        (self.version.load(SeqCst) & OPEN != 0).then_some(entry)
    }

    /// Releases an open lock, unless an updater stays inside. Then none gets in again, and a later call finishes the job.
    #[inline(always)]
    fn close(&self) {
        if self.version.load(Relaxed) & (OPEN | CLOSING) != 0 {
            self.close_open();
        }
    }

    #[cold]
    fn close_open(&self) {
        let shut = |version| (version & OPEN != 0).then_some(version - OPEN + CLOSING);
        let closing =
            self.version.fetch_update(SeqCst, SeqCst, shut).map_or_else(|now| now, |was| was - OPEN + CLOSING);
        order_for_loom();
        let is_free = |slot: &Slot| (0..LOOKS).any(|_| slot.0.load(SeqCst) == 0 || (std::hint::spin_loop(), false).1);
        if closing & CLOSING != 0
            && self.slots.iter().all(is_free)
            && self.version.compare_exchange(closing, (closing | STATE) + 1, SeqCst, Relaxed).is_ok()
        {
            self.end_write();
        }
    }

    #[inline(always)]
    fn end_write(&self) {
        self.over.store(self.over.load(Relaxed).wrapping_add(Access::Write as u64), Release);
    }
}

/// `loom` takes a `SeqCst` access for an `AcqRel` one, and needs a fence to see the same order.
#[inline(always)]
fn order_for_loom() {
    #[cfg(all(loom, test))]
    fence(SeqCst);
}

impl Permit<'_> {
    /// Ends a write that could have been made [inside an open lock](Words::enter), and perhaps leaves the lock open.
    #[inline(always)]
    pub(crate) fn end_update(self) {
        let Words { requests, over, version, updates, .. } = self.0;
        assert!(self.1 == Access::Write);
        let count = updates.load(Relaxed).wrapping_add(1);
        updates.store(count, Relaxed);
        // A waiter would close it at once.
        if count.is_multiple_of(STREAK)
            && requests.load(Relaxed).wrapping_sub(over.load(Relaxed)) == Access::Write as u64
        {
            version.store(version.load(Relaxed) - WRITTEN + OPEN, Release);
            std::mem::forget(self);
        }
    }
}

impl Drop for Permit<'_> {
    #[inline]
    fn drop(&mut self) {
        let Self(words, access) = *self;
        match access {
            Access::Read => drop(words.over.fetch_add(Access::Read as u64, Release)),
            Access::Write => {
                words.version.store((words.version.load(Relaxed) | STATE) + 1, Release);
                words.end_write();
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn opened() -> Words {
        let words = Words::default();
        for _ in 0..STREAK {
            assert!(words.enter(0).is_none());
            words.try_acquire(Access::Write).unwrap().end_update();
        }
        words
    }

    #[test]
    fn an_open_lock_is_had_only_after_its_updaters_have_left() {
        for access in [Access::Read, Access::Write] {
            let words = opened();
            let (first, second) = (words.enter(3).unwrap(), words.enter(3).unwrap());
            assert_eq!((words.unless_written(|| ()), words.unless_changed(|| ())), (Some(()), None));
            assert!(words.try_acquire(access).is_none() && words.enter(0).is_none());
            let ticket = words.take_ticket(access);
            drop(first);
            assert!(words.admit(ticket, access).is_none() && words.unless_changed(|| ()).is_none());
            drop(second);
            drop(words.admit(ticket, access).unwrap());
            assert!(!words.is_wanted() && words.unless_changed(|| ()).is_some() && words.enter(0).is_none());
        }
    }

    #[test]
    fn an_updater_that_finds_no_slot_leaves_the_others_theirs() {
        let words = opened();
        let inside = Vec::from_iter(std::iter::from_fn(|| words.enter(5)));
        assert!(inside.len() == SLOTS && words.try_acquire(Access::Write).is_none());
        drop(inside);
        assert!(words.try_acquire(Access::Write).is_some());
    }

    #[test]
    fn a_read_that_spans_an_open_spell_is_refused() {
        let words = opened();
        assert!(words.unless_written(|| drop(words.try_acquire(Access::Write))).is_none());
        let spell = || (0..STREAK).for_each(|_| words.try_acquire(Access::Write).unwrap().end_update());
        assert!(words.unless_changed(|| (spell(), drop(words.try_acquire(Access::Read)))).is_none());
    }
}

#[cfg(all(loom, test))]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;

    use super::*;

    /// An updater inside stands for a reader of the cell, and a holder of the lock for its writer.
    #[test]
    fn no_updater_is_inside_while_a_writer_has_the_lock() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(2);
        model.check(|| {
            let shared = Arc::new((Words::default(), UnsafeCell::new(())));
            shared.0.try_acquire(Access::Write).unwrap().end_update();
            let (for_updater, for_writer) = (shared.clone(), shared.clone());
            let write = |(words, cell): &(Words, UnsafeCell<()>)| {
                if let Some(permit) = words.try_acquire(Access::Write) {
                    cell.with_mut(drop);
                    permit.end_update();
                }
            };
            let threads = [
                loom::thread::spawn(move || _ = for_updater.0.enter(0).inspect(|_| for_updater.1.with(drop))),
                loom::thread::spawn(move || write(&for_writer)),
            ];
            write(&shared);
            threads.into_iter().for_each(|thread| thread.join().unwrap());
            drop(shared.0.try_acquire(Access::Write).unwrap());
            assert!(!shared.0.is_wanted());
        });
    }
}
