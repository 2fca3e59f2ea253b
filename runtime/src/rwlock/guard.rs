//! Holding an object's lock for as long as the program likes.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::{Permit, RwLocks, Scope};
use crate::base::{Boxed, Progress, Site, thread_mark};
use crate::lifetimes::Handle;
use crate::region::Access;
use crate::{DistributedLockGuard, Pending, Result};

/// The holding of one of an object's locks. It keeps the object alive.
pub(crate) struct RawGuard {
    locks: Handle<RwLocks>,
    access: Access,
    /// `None` if it is this PE's lock that is held.
    global: Option<DistributedLockGuard>,
    pub(crate) mark: Option<Mark>,
    _outer: Outer,
}

/// Keeps another lock held, under which this one was taken.
pub(crate) type Outer = Option<Arc<dyn Send + Sync>>;

/// While this lives, the thread that made it may not block on one of an object's locks.
pub(crate) struct Mark(Handle<RwLocks>, (usize, Scope));

impl Mark {
    pub(crate) fn new(locks: Handle<RwLocks>, scope: Scope) -> Self {
        locks.holders.lock().push((thread_mark(), scope));
        locks.marks.fetch_add(1, Relaxed);
        Self(locks, (thread_mark(), scope))
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        self.0.holders.lock().retain(|other| *other != self.1);
        self.0.marks.fetch_sub(1, Relaxed);
    }
}

impl RawGuard {
    /// The lock must have been taken.
    fn new(locks: Handle<RwLocks>, access: Access, global: Option<DistributedLockGuard>, site: Site) -> Self {
        if global.is_none() {
            locks.local.begin(site);
        }
        locks.holds.fetch_add(1, Relaxed);
        Self { locks, access, global, mark: None, _outer: None }
    }

    fn within(mut self, outer: Outer) -> Self {
        self._outer = outer;
        self
    }

    fn acquire(locks: Handle<RwLocks>, scope: Scope, access: Access, site: Site) -> Boxed<'static, Self> {
        Box::pin(async move {
            let global = match scope {
                Scope::Global => Some(Box::pin(locks.global.request(access, site)?).await?),
                Scope::Local => {
                    std::mem::forget(locks.acquire(access).await?);
                    None
                }
            };
            Ok(Self::new(locks, access, global, site))
        })
    }

    /// Blocks until the lock is held.
    #[track_caller]
    pub(crate) fn take(locks: &Handle<RwLocks>, call: &'static str, scope: Scope, access: Access) -> Result<Self> {
        locks.check_may_wait(call, scope)?;
        let mut hold = locks.team().rt.wait(call, Self::acquire(locks.clone(), scope, access, Location::caller()))?;
        hold.mark = Some(Mark::new(locks.clone(), scope));
        Ok(hold)
    }

    /// Joins the queue now, and gives what `guard` makes of the hold.
    #[track_caller]
    pub(crate) fn start<G: Send + 'static>(
        locks: Handle<RwLocks>,
        scope: Scope,
        access: Access,
        guard: impl FnOnce(Self) -> G + Send + 'static,
    ) -> Pending<G> {
        let site = Location::caller();
        let is_free =
            |locks: &RwLocks| locks.try_acquire(locks.team().my_pe(), access).ok().flatten().map(std::mem::forget);
        if scope == Scope::Local && is_free(&locks).is_some() {
            return Pending::ready(guard(Self::new(locks, access, None, site)));
        }
        Pending::begin(
            &locks.team().rt.clone(),
            async move { Self::acquire(locks, scope, access, site).await.map(guard) },
        )
    }
}

impl Drop for RawGuard {
    fn drop(&mut self) {
        let locks = &*self.locks;
        // Once the job has ended there are no words, and nobody gets the lock again.
        let is_local = self.global.take().is_none();
        if is_local {
            locks.local.end();
        }
        if is_local && let Ok(words) = locks.own() {
            drop(Permit(words, self.access));
            if words.is_wanted() {
                locks.team().rt.engine.notify();
            }
        }
        locks.holds.fetch_sub(1, Release);
    }
}

/// A value, and the lock that is to be taken for it.
pub(crate) struct Guarded<T: ?Sized> {
    locks: Handle<RwLocks>,
    scope: Scope,
    value: Target<T>,
    outer: Outer,
}

/// Invariant in `T`, as a mutable reference is.
struct Target<T: ?Sized>(*mut T);

// SAFETY: it is followed only under the lock, to a shared or a sole reference, and `T` allows both on any thread.
unsafe impl<T: ?Sized + Send + Sync> Send for Target<T> {}
// SAFETY: as above.
unsafe impl<T: ?Sized + Send + Sync> Sync for Target<T> {}

impl<T: ?Sized + Send + Sync + 'static> Guarded<T> {
    /// # Safety
    /// `value` must be valid while the object has a handle. Meanwhile it may be read only under the lock of
    /// `scope`, and written only under its write side.
    pub(crate) unsafe fn new(locks: Handle<RwLocks>, scope: Scope, value: *mut T) -> Self {
        Self { locks, scope, value: Target(value), outer: None }
    }

    /// Has the guard keep `outer` too.
    pub(crate) fn within(self, outer: Outer) -> Self {
        Self { outer, ..self }
    }

    #[track_caller]
    pub(crate) fn read(self, call: &'static str) -> Result<ReadGuard<T>> {
        RawGuard::take(&self.locks, call, self.scope, Access::Read)
            .map(|hold| ReadGuard { value: self.value, _hold: hold.within(self.outer) })
    }

    #[track_caller]
    pub(crate) fn read_async(self) -> Pending<ReadGuard<T>> {
        let Self { locks, scope, value, outer } = self;
        RawGuard::start(locks, scope, Access::Read, |hold| ReadGuard { value, _hold: hold.within(outer) })
    }

    #[track_caller]
    pub(crate) fn write(self, call: &'static str) -> Result<WriteGuard<T>> {
        RawGuard::take(&self.locks, call, self.scope, Access::Write)
            .map(|hold| WriteGuard { value: self.value, _hold: hold.within(self.outer) })
    }

    #[track_caller]
    pub(crate) fn write_async(self) -> Pending<WriteGuard<T>> {
        let Self { locks, scope, value, outer } = self;
        RawGuard::start(locks, scope, Access::Write, |hold| WriteGuard { value, _hold: hold.within(outer) })
    }
}

/// Shared access to this PE's value of an [`RwDarc`](crate::RwDarc), or to its part of an [`Array`](crate::Array).
#[must_use = "the lock is released when this is dropped"]
pub struct ReadGuard<T: ?Sized> {
    value: Target<T>,
    _hold: RawGuard,
}

/// Sole access to this PE's value of an [`RwDarc`](crate::RwDarc), or to its part of an [`Array`](crate::Array).
#[must_use = "the lock is released when this is dropped"]
pub struct WriteGuard<T: ?Sized> {
    value: Target<T>,
    _hold: RawGuard,
}

macro_rules! guard {
    ($($name:ident)*) => {$(
        impl<T: ?Sized> Deref for $name<T> {
            type Target = T;

            #[inline]
            fn deref(&self) -> &T {
                // SAFETY: the hold keeps the value alive, and keeps other writers out.
                unsafe { &*self.value.0 }
            }
        }

        impl<T: ?Sized + fmt::Debug> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                (**self).fmt(f)
            }
        }
    )*};
}

guard!(ReadGuard WriteGuard);

impl<T: ?Sized> DerefMut for WriteGuard<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the hold keeps the value alive, and keeps everybody else out.
        unsafe { &mut *self.value.0 }
    }
}
