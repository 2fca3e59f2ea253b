//! Locks that nobody sleeps on, which makes them cheaper to release than a mutex.
//!
//! Whoever has changed a [`Claim`]'s `taken` from false to true may touch its value, until it stores false.
//!
//! That exchange would be most of the cost of a send, so a thread's outbox has a [`BiasedClaim`]. While that is biased, its
//! owner only sets `in_use`, and then checks the bias. Any other thread takes the claim, clears the bias, and then checks
//! `in_use`. One of them must see the other's store, which needs a fence on both sides. The other thread makes both, with
//! `membarrier`.

use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(all(loom, test)))]
use std::{cell::UnsafeCell, sync::atomic::AtomicBool, thread::yield_now};

#[cfg(all(loom, test))]
use loom::{cell::UnsafeCell, sync::atomic::AtomicBool, thread::yield_now};
use rustix::thread::{MembarrierCommand, membarrier};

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
        Some(self.guard(&self.taken))
    }

    /// The caller has set `flag`, and so has the value.
    #[inline(always)]
    fn guard<'a>(&'a self, flag: &'a AtomicBool) -> Claimed<'a, T> {
        #[cfg(not(all(loom, test)))]
        let value = self.value.get();
        #[cfg(all(loom, test))]
        let value = self.value.with_mut(|value| value);
        Claimed { taken: flag, value }
    }

    /// Waits for the value, which the calling thread must not hold already.
    #[inline]
    pub(crate) fn claim(&self) -> Claimed<'_, T> {
        retry(|| self.try_claim())
    }
}

#[inline]
fn retry<T>(attempt: impl Fn() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(claimed) => return claimed,
            None => yield_now(),
        }
    }
}

/// Whether the kernel will make the fences that a bias needs.
static CAN_BIAS: OnceLock<bool> = OnceLock::new();

/// This takes milliseconds once the process has other threads, so call it early.
pub(super) fn enable_bias() {
    CAN_BIAS.get_or_init(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());
}

/// The two sides of a fence between an owner and another thread.
#[inline(always)]
fn fence(is_owner: bool) {
    #[cfg(all(loom, test))]
    let is_owner = (loom::sync::atomic::fence(SeqCst), is_owner).1;
    std::sync::atomic::compiler_fence(SeqCst);
    if !is_owner {
        membarrier(MembarrierCommand::PrivateExpedited).expect("`membarrier` worked when the job started");
    }
}

pub(crate) struct BiasedClaim<T> {
    claim: Claim<T>,
    /// It changes only under the claim.
    is_biased: AtomicBool,
    /// Only the owner writes it.
    in_use: AtomicBool,
}

impl<T> BiasedClaim<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { claim: Claim::new(value), is_biased: AtomicBool::new(false), in_use: AtomicBool::new(false) }
    }

    /// # Safety
    /// Only one thread at a time may be the owner, and it must drop the result before another is.
    #[inline(always)]
    pub(crate) unsafe fn try_claim_as_owner(&self) -> Option<Claimed<'_, T>> {
        if self.in_use.load(Relaxed) {
            return None;
        }
        self.in_use.store(true, Relaxed);
        fence(true);
        if self.is_biased.load(Relaxed) {
            return Some(self.claim.guard(&self.in_use));
        }
        self.in_use.store(false, Release);
        self.claim.try_claim()
    }

    /// Makes the owner's claims cheap, until another thread claims it.
    ///
    /// # Safety
    /// The caller must be the owner.
    pub(crate) unsafe fn bias(&self) {
        if CAN_BIAS.get() == Some(&true)
            && !self.is_biased.load(Relaxed)
            && let Some(_claimed) = self.claim.try_claim()
        {
            self.is_biased.store(true, Relaxed);
        }
    }

    pub(crate) fn try_claim(&self) -> Option<Claimed<'_, T>> {
        let taken = &self.claim.taken;
        taken.compare_exchange(false, true, Acquire, Relaxed).ok()?;
        if self.is_biased.swap(false, Relaxed) {
            fence(false);
        }
        if self.in_use.load(Acquire) {
            taken.store(false, Release);
            return None;
        }
        Some(self.claim.guard(taken))
    }

    /// Waits for the value, which the calling thread must not hold already.
    pub(crate) fn claim(&self) -> Claimed<'_, T> {
        retry(|| self.try_claim())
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
    fn the_progress_thread_takes_each_buffered_message_once() {
        enable_bias();
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(|| {
            let buffer = Arc::new(BiasedClaim::new(UnsafeCell::new(Vec::new())));
            let tick = |buffer: &BiasedClaim<UnsafeCell<Vec<u8>>>| {
                // SAFETY: claimed; `loom` checks that no other access races with this one.
                buffer
                    .try_claim()
                    .map_or(Vec::new(), |held| held.with_mut(|held| std::mem::take(unsafe { &mut *held })))
            };
            let shared = buffer.clone();
            let service = loom::thread::spawn(move || [tick(&shared), tick(&shared)].concat());
            for message in [1, 2] {
                // SAFETY: as above, and this thread is the only owner.
                unsafe {
                    buffer.bias();
                    buffer
                        .try_claim_as_owner()
                        .unwrap_or_else(|| buffer.claim())
                        .with_mut(|held| (*held).push(message));
                }
            }
            let sent = [service.join().unwrap(), tick(&buffer)].concat();
            assert_eq!(sent, [1, 2]);
        });
    }
}
