//! This PE's part as a slice, and the guards that some modes need for that.

use std::fmt;
use std::ops::Deref;

use super::shard::View;
use super::{Array, GlobalLock, LocalLock, Mode, ReadLocked, ReadOnly, Unchecked};
use crate::gate::{Guarded, Hold, Scope};
use crate::region::Access;
use crate::{Element, Pending, ReadGuard, Result, WriteGuard};

impl<T: Element> View<T> {
    fn own(&self) -> *mut [T] {
        self.shard.own(self.part(self.team().my_pe()))
    }

    /// # Safety
    /// The rules must be ones under which everything takes the owner's lock.
    unsafe fn guarded(&self) -> Guarded<[T]> {
        // SAFETY: the caller's promise; and the rules cannot change while there is a handle to the shard.
        unsafe { Guarded::new(self.gate(), Scope::Local, self.own()) }
    }
}

impl<T: Element> Array<T, ReadOnly> {
    /// This PE's elements, whose indices are [`local_indices`](Self::local_indices).
    ///
    /// # Panics
    /// If the job failed in the middle of a change of mode, which gave this handle back.
    pub fn local(&self) -> &[T] {
        assert!(self.view.shard.allows(self.view.rules), "the job failed while the array's mode was changing");
        // SAFETY: nobody writes until the mode changes, which takes the only handle.
        unsafe { &*self.view.own() }
    }
}

impl<T: Element> Array<T, Unchecked> {
    /// This PE's elements, whose indices are [`local_indices`](Self::local_indices).
    ///
    /// # Safety
    /// No thread or PE may write them while the slice lives.
    pub unsafe fn local(&self) -> &[T] {
        // SAFETY: the caller's promise.
        unsafe { &*self.view.own() }
    }

    /// This PE's elements, to change.
    ///
    /// # Safety
    /// No thread or PE may read or write them in any other way while the slice lives.
    pub unsafe fn local_mut(&mut self) -> &mut [T] {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.view.own() }
    }
}

macro_rules! local_guards {
    ($($modes:ident)* => $(#[$doc:meta])* $name:ident, $name_async:ident = $take:ident, $start:ident -> $guard:ident) => {
        local_guards!(@each [$($modes)*] [$(#[$doc])*] $name $name_async $take $start $guard);
    };
    (@each [] $($rest:tt)*) => {};
    (@each [$mode:ident $($modes:ident)*] [$(#[$doc:meta])*] $name:ident $name_async:ident $take:ident $start:ident $guard:ident) => {
        impl<T: Element> Array<T, $mode> {
            $(#[$doc])*
            ///
            /// The lock covers the part of the whole array, and is fair. While a thread has a guard from this call, its
            /// blocking calls on the same array fail with [`Error::WouldDeadlock`](crate::Error::WouldDeadlock).
            #[track_caller]
            pub fn $name(&self) -> Result<$guard<[T]>> {
                // SAFETY: this mode has such rules.
                unsafe { self.view.guarded() }.$take(stringify!($name))
            }

            #[doc = concat!("Starts a [`", stringify!($name), "`](Self::", stringify!($name), ").")]
            #[track_caller]
            pub fn $name_async(&self) -> Pending<$guard<[T]>> {
                // SAFETY: this mode has such rules.
                unsafe { self.view.guarded() }.$start()
            }
        }

        local_guards!(@each [$($modes)*] [$(#[$doc])*] $name $name_async $take $start $guard);
    };
}

local_guards! {
    LocalLock ReadLocked =>
    /// This PE's elements, whose indices are [`local_indices`](Self::local_indices). Writes to them wait for the guard.
    read_local, read_local_async = read, read_async -> ReadGuard
}

local_guards! {
    LocalLock =>
    /// This PE's elements, to change. Every other operation on them waits for the guard.
    write_local, write_local_async = write, write_async -> WriteGuard
}

/// The holding of the lock of a [`GlobalLock`] array. It dereferences to the array in a mode that does not take that
/// lock again. A clone or sub-array of that, or an `_async` call on it, is not covered by the lock once the guard has gone.
#[must_use = "the lock is released when this is dropped"]
pub struct GlobalGuard<T, M> {
    array: Array<T, M>,
    _hold: Hold,
}

impl<T, M> Deref for GlobalGuard<T, M> {
    type Target = Array<T, M>;

    fn deref(&self) -> &Array<T, M> {
        &self.array
    }
}

impl<T, M> fmt::Debug for GlobalGuard<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GlobalGuard").field(&self.array).finish()
    }
}

/// Holding the team's lock over several calls. It covers the whole array, and is fair. While a thread has a guard from a
/// blocking call, its blocking calls on the same array must go through the guard.
impl<T: Element> Array<T, GlobalLock> {
    /// Waits until no PE is writing, and keeps writers out.
    #[track_caller]
    pub fn read(&self) -> Result<GlobalGuard<T, ReadLocked>> {
        self.take("read", Access::Read)
    }

    /// Starts a [`read`](Self::read).
    #[track_caller]
    pub fn read_async(&self) -> Pending<GlobalGuard<T, ReadLocked>> {
        self.start(Access::Read)
    }

    /// Waits until no PE is reading or writing, and keeps all others out.
    #[track_caller]
    pub fn write(&self) -> Result<GlobalGuard<T, LocalLock>> {
        self.take("write", Access::Write)
    }

    /// Starts a [`write`](Self::write).
    #[track_caller]
    pub fn write_async(&self) -> Pending<GlobalGuard<T, LocalLock>> {
        self.start(Access::Write)
    }

    #[track_caller]
    fn take<M: Mode>(&self, call: &'static str, access: Access) -> Result<GlobalGuard<T, M>> {
        Hold::take(&self.view.gate(), call, Scope::Global, access)
            .map(|_hold| GlobalGuard { array: self.as_mode(), _hold })
    }

    #[track_caller]
    fn start<M: Mode>(&self, access: Access) -> Pending<GlobalGuard<T, M>> {
        let array = self.as_mode();
        Hold::start(self.view.gate(), Scope::Global, access, |_hold| GlobalGuard { array, _hold })
    }
}
