//! A `Darc` whose values are behind a reader-writer lock.

use std::cell::UnsafeCell;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::lifetimes::Handle;
use crate::rwlock::{Guarded, RwLocks, Scope};
use crate::team::{Call, CollectiveOp, collective};
use crate::{Pending, ReadGuard, Result, Team, WriteGuard};

/// A [`Darc`](crate::Darc) whose values are behind a fair reader-writer lock: one for each PE, or one for the team.
///
/// A guard gives the value of the PE that it is on. Unlike a [`Mutex`](crate::Mutex)'s, it may be held across a wait,
/// since handlers await the lock instead of blocking on it. The lock is not re-entrant: a thread that asks again while it
/// has a guard from a blocking call gets [`Error::WouldDeadlock`](crate::Error::WouldDeadlock).
///
/// ```
/// # lamellae::run(|world| {
/// let log = world.local_rw_darc(Vec::new())?;
/// log.write()?.push("started");
/// assert_eq!(log.read()?.len(), 1);
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
#[derive(Serialize, Deserialize)]
#[serde(transparent, bound(serialize = "", deserialize = "T: 'static"))]
#[must_use]
pub struct RwDarc<T>(Handle<Locked<T>>);

struct Locked<T> {
    locks: RwLocks,
    scope: Scope,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through its lock, as in any reader-writer lock.
unsafe impl<T: Send + Sync> Sync for Locked<T> {}

impl Team {
    collective! {
        /// Makes an [`RwDarc`] in which each PE's `value` has a lock of its own. Collective.
        fn local_rw_darc, local_rw_darc_async [T: Send + Sync + 'static](value: T) -> RwDarc<T>;

        /// Makes an [`RwDarc`] with one lock for the whole team: a writer on any PE keeps out readers on all. Collective.
        fn global_rw_darc, global_rw_darc_async [T: Send + Sync + 'static](value: T) -> RwDarc<T>;
    }
}

impl CollectiveOp<'_> {
    async fn local_rw_darc<T: Send + Sync + 'static>(&mut self, value: T) -> Result<RwDarc<T>> {
        self.rw_darc(Call::new("local_rw_darc").of::<T>(), Scope::Local, value).await
    }

    async fn global_rw_darc<T: Send + Sync + 'static>(&mut self, value: T) -> Result<RwDarc<T>> {
        self.rw_darc(Call::new("global_rw_darc").of::<T>(), Scope::Global, value).await
    }

    async fn rw_darc<T: Send + Sync + 'static>(&mut self, call: Call, scope: Scope, value: T) -> Result<RwDarc<T>> {
        self.agree_after_reaping(call).await?;
        let locks = RwLocks::new(self, call, std::any::type_name::<RwDarc<T>>()).await?;
        self.publish(call, Locked { locks, scope, value: value.into() }).await.map(RwDarc)
    }
}

impl<T: Send + Sync + 'static> RwDarc<T> {
    /// Tells it from its team's other objects.
    #[cfg(feature = "grid")]
    pub(crate) fn number(&self) -> i64 {
        self.0.number()
    }

    pub(crate) fn guarded(&self) -> Guarded<T> {
        // SAFETY: the value is in the same object as its lock, and is only ever reached through it with this scope.
        unsafe { Guarded::new(self.0.project(|locked| &locked.locks), self.0.scope, self.0.value.get()) }
    }

    /// Fails if a guard of this thread's, or the place that it is in, would keep it from taking one.
    #[cfg(feature = "grid")]
    pub(crate) fn check_may_wait(&self, call: &'static str) -> Result<()> {
        self.0.locks.check_may_wait(call, self.0.scope)
    }

    /// Waits until there is no writer, and gives shared access to this PE's value.
    #[track_caller]
    pub fn read(&self) -> Result<ReadGuard<T>> {
        self.guarded().read("read")
    }

    /// Starts a [`read`](Self::read).
    #[track_caller]
    pub fn read_async(&self) -> Pending<ReadGuard<T>> {
        self.guarded().read_async()
    }

    /// Waits until there is no other holder, and gives sole access to this PE's value.
    #[track_caller]
    pub fn write(&self) -> Result<WriteGuard<T>> {
        self.guarded().write("write")
    }

    /// Starts a [`write`](Self::write).
    #[track_caller]
    pub fn write_async(&self) -> Pending<WriteGuard<T>> {
        self.guarded().write_async()
    }
}

impl<T> Clone for RwDarc<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for RwDarc<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RwDarc").field("scope", &self.0.scope).finish_non_exhaustive()
    }
}
