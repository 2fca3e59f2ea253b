//! A value that one thread uses all the time and another may borrow now and then.
//!
//! It is how a thread's outbox passes to the progress thread, and a lock that is cheaper to release than a mutex. Whoever has changed `taken` from false to true may touch
//! the value, until it stores false. The owner pays one uncontended exchange; nobody ever sleeps on it or has to be woken.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
#[cfg(not(all(loom, test)))]
use std::{cell::UnsafeCell, sync::atomic::AtomicBool, thread::yield_now};

#[cfg(all(loom, test))]
use loom::{cell::UnsafeCell, sync::atomic::AtomicBool, thread::yield_now};

pub(crate) struct Claim<T> {
    taken: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: `taken` gives the value to one thread at a time.
unsafe impl<T: Send> Sync for Claim<T> {}

pub(crate) struct Claimed<'a, T> {
    taken: &'a AtomicBool,
    value: *mut T,
}

impl<T: Default> Default for Claim<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Claim<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { taken: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub(crate) fn try_claim(&self) -> Option<Claimed<'_, T>> {
        self.taken.compare_exchange(false, true, Acquire, Relaxed).ok()?;
        #[cfg(not(all(loom, test)))]
        let value = self.value.get();
        #[cfg(all(loom, test))]
        let value = self.value.with_mut(|value| value);
        Some(Claimed { taken: &self.taken, value })
    }

    /// Waits for the value, which the calling thread must not hold already.
    #[inline]
    pub(crate) fn claim(&self) -> Claimed<'_, T> {
        loop {
            match self.try_claim() {
                Some(claimed) => return claimed,
                None => yield_now(),
            }
        }
    }
}

impl<T> Deref for Claimed<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the claim.
        unsafe { &*self.value }
    }
}

impl<T> DerefMut for Claimed<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the claim.
        unsafe { &mut *self.value }
    }
}

impl<T> Drop for Claimed<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.taken.store(false, Release);
    }
}

#[cfg(all(loom, test))]
mod tests {
    use loom::sync::Arc;

    use super::*;

    /// The owner buffers two messages and never looks again; the progress thread takes what it finds on each tick.
    #[test]
    fn the_service_thread_takes_each_buffered_message_once() {
        loom::model(|| {
            let buffer = Arc::new(Claim::new(UnsafeCell::new(Vec::new())));
            let tick = |buffer: &Claim<UnsafeCell<Vec<u8>>>| {
                // SAFETY: claimed; `loom` checks that no other access races with this one.
                buffer
                    .try_claim()
                    .map_or(Vec::new(), |held| held.with_mut(|held| std::mem::take(unsafe { &mut *held })))
            };
            let shared = buffer.clone();
            let service = loom::thread::spawn(move || [tick(&shared), tick(&shared)].concat());
            for message in [1, 2] {
                // SAFETY: as above.
                buffer.claim().with_mut(|held| unsafe { &mut *held }.push(message));
            }
            let sent = [service.join().unwrap(), tick(&buffer)].concat();
            assert_eq!(sent, [1, 2]);
        });
    }
}
