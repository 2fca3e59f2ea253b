//! The objects behind the handles of teams and contexts.
//!
//! A handle is a small number, so a bad one is an error and no crash. Numbers are used in turn, so a stale one usually is too.

use std::collections::BTreeSet;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use parking_lot::Mutex;

/// The numbers below this are the headers' constants.
const FIRST: usize = 16;
const CAPACITY: usize = 1 << 16;

/// Where a table starts to try slots: after all that those of earlier jobs have tried.
static START: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Handles<T> {
    slots: Box<[AtomicPtr<T>]>,
    /// How many slots have been tried so far, and the handles in use. The lock keeps changes and walks apart.
    used: Mutex<(usize, BTreeSet<usize>)>,
}

impl<T> Default for Handles<T> {
    fn default() -> Self {
        let used = Mutex::new((START.load(Relaxed), BTreeSet::new()));
        // SAFETY: all zeroes is a null pointer.
        Self { slots: unsafe { Box::new_zeroed_slice(CAPACITY).assume_init() }, used }
    }
}

impl<T> Handles<T> {
    /// `None` if there is no room.
    pub(crate) fn insert(&self, value: T) -> Option<usize> {
        let (tried, live) = &mut *self.used.lock();
        *tried = (*tried..*tried + CAPACITY).find(|index| self.slots[index % CAPACITY].load(Acquire).is_null())? + 1;
        let index = (*tried - 1) % CAPACITY;
        self.slots[index].store(Box::into_raw(Box::new(value)), Release);
        live.insert(FIRST + index);
        Some(FIRST + index)
    }

    #[inline(always)]
    pub(crate) fn get(&self, handle: usize) -> Option<&T> {
        // SAFETY: it came from a box, which `remove` frees only once nobody uses the handle.
        unsafe { self.slots.get(handle.wrapping_sub(FIRST))?.load(Acquire).as_ref() }
    }

    /// # Safety
    /// No reference from [`get`](Self::get) to this object may be used again.
    pub(crate) unsafe fn remove(&self, handle: usize) -> Option<Box<T>> {
        let mut used = self.used.lock();
        used.1.remove(&handle);
        let object = self.slots.get(handle.wrapping_sub(FIRST))?.swap(null_mut(), Acquire);
        // SAFETY: it came from a box, and has just left the table.
        (!object.is_null()).then(|| unsafe { Box::from_raw(object) })
    }

    /// The handles of the objects that `is_wanted`.
    pub(crate) fn select(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<usize> {
        self.used.lock().1.iter().copied().filter(|&handle| self.get(handle).is_some_and(&is_wanted)).collect()
    }
}

impl<T> Drop for Handles<T> {
    fn drop(&mut self) {
        START.fetch_max(self.used.get_mut().0, Relaxed);
        // SAFETY: nothing borrows the table.
        self.select(|_| true).into_iter().for_each(|handle| drop(unsafe { self.remove(handle) }));
    }
}
