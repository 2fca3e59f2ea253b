//! A lock for state that handlers share with the rest of the program.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::base::{Inside, Place, thread_mark};

/// A mutex that cannot deadlock with a handler.
///
/// Any waiting call may run a handler on the waiting thread. If the thread held an ordinary lock that the handler
/// needs, it would hang. While a thread holds this one it runs no handlers: a call that must wait for other PEs fails with
/// [`Error::WouldDeadlock`](crate::Error::WouldDeadlock). Puts, gets, atomics and sends work as usual; if a handler that
/// needs the lock holds up the queue, sends go on to the [limit](crate::Builder::backlog_limit). There is no poisoning.
#[derive(Default)]
pub struct Mutex<T: ?Sized> {
    /// The [`thread_mark`] of the holder, or zero.
    holder: AtomicUsize,
    inner: parking_lot::Mutex<T>,
}

/// Access to the value in a [`Mutex`]. It cannot be held across an `await` in a handler.
#[must_use = "the lock is released when this is dropped"]
pub struct MutexGuard<'a, T: ?Sized> {
    holder: &'a AtomicUsize,
    inner: parking_lot::MutexGuard<'a, T>,
    _inside: Inside,
}

impl<T> Mutex<T> {
    /// An unlocked mutex.
    pub const fn new(value: T) -> Self {
        Self { holder: AtomicUsize::new(0), inner: parking_lot::Mutex::new(value) }
    }

    /// The value.
    pub fn into_inner(self) -> T {
        self.inner.into_inner()
    }
}

impl<T: ?Sized> Mutex<T> {
    /// Waits for the lock.
    ///
    /// # Panics
    /// If this thread holds it already.
    #[inline]
    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        if let Some(guard) = self.try_lock() {
            return guard;
        }
        assert!(
            self.holder.load(Relaxed) != thread_mark(),
            "this thread already holds the mutex; drop that guard first"
        );
        self.guard(self.inner.lock())
    }

    /// [`lock`](Self::lock) for a map's `local`, so that a mistake is not blamed on a mutex that the program never made.
    #[inline]
    #[track_caller]
    pub(crate) fn lock_for_map(&self) -> MutexGuard<'_, T> {
        let is_own = self.holder.load(Relaxed) == thread_mark();
        assert!(!is_own, "this thread already has the guard from the map's `local()`; drop that first");
        let mut guard = self.lock();
        guard._inside = Inside::new(Place::Map);
        guard
    }

    /// Takes the lock if it is free.
    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.inner.try_lock().map(|inner| self.guard(inner))
    }

    /// Takes the lock if it is free within `time`.
    #[inline]
    pub(crate) fn try_lock_for(&self, time: Duration) -> Option<MutexGuard<'_, T>> {
        self.inner.try_lock_for(time).map(|inner| self.guard(inner))
    }

    #[inline]
    fn guard<'a>(&'a self, inner: parking_lot::MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        self.holder.store(thread_mark(), Relaxed);
        MutexGuard { holder: &self.holder, inner, _inside: Inside::new(Place::Mutex) }
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for Mutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl<T: ?Sized> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: ?Sized> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

impl<T: ?Sized> Drop for MutexGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.holder.store(0, Relaxed);
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for MutexGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
