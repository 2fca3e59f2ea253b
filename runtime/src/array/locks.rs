//! This PE's part as a slice, and the guards that some modes need for that.

use std::sync::Arc;

use super::shard::View;
use super::{Array, LocalLock, ReadLocked, ReadOnly, Unchecked};
use crate::rwlock::{Guarded, Scope};
use crate::{Element, Pending, ReadGuard, Result, WriteGuard};

impl<T: Element> View<T> {
    /// Programs ask for it inside loops, so the whole array's takes no division.
    #[inline]
    fn own(&self) -> *mut [T] {
        if self.len == self.shard.len { self.shard.all_own() } else { self.shard.own(self.part(self.team().my_pe())) }
    }
}

impl<T: Element, M> Array<T, M> {
    /// # Safety
    /// The rules must be ones under which everything takes the owner's lock.
    unsafe fn guarded(&self) -> Guarded<[T]> {
        let team_lock = self.view.lock.clone().map(|lock| Arc::new((lock, self.mark.clone())) as _);
        // SAFETY: the caller's promise; and the rules cannot change while there is a handle to the shard.
        unsafe { Guarded::new(self.view.locks(), Scope::Local, self.view.own()) }.within(team_lock)
    }
}

impl<T: Element> Array<T, ReadOnly> {
    /// This PE's elements, whose indices are [`local_indices`](Self::local_indices).
    ///
    /// # Panics
    /// If the job failed in the middle of a change of mode, which gave this handle back.
    #[inline]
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
            /// blocking calls on the same array fail with [`Error::WouldDeadlock`](crate::Error::WouldDeadlock), but for a
            /// [`load`](Self::load) under a read guard.
            #[track_caller]
            pub fn $name(&self) -> Result<$guard<[T]>> {
                // SAFETY: this mode has such rules.
                unsafe { self.guarded() }.$take(stringify!($name))
            }

            #[doc = concat!("Starts a [`", stringify!($name), "`](Self::", stringify!($name), ").")]
            #[track_caller]
            pub fn $name_async(&self) -> Pending<$guard<[T]>> {
                // SAFETY: this mode has such rules.
                unsafe { self.guarded() }.$start()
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
