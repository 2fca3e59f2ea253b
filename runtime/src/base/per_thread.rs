//! A value for each thread that uses a runtime.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock};

use parking_lot::{Mutex, RwLock};

use super::Base;
use crate::{Error, Result};

/// The id of the [`PerThread`] of one type that this thread used last, and its value there.
pub(crate) type Cache = Cell<(u64, *const ())>;

/// A type that has a [`Cache`]. A thread-local variable cannot be generic, so [`per_thread`] declares each.
pub(crate) trait Cached: Send + Sync {
    fn with_cache<R>(visit: impl FnOnce(&Cache) -> R) -> R;
}

macro_rules! per_thread {
    ($name:ty) => {
        impl $crate::base::Cached for $name {
            #[inline(always)]
            fn with_cache<R>(visit: impl FnOnce(&$crate::base::Cache) -> R) -> R {
                thread_local!(static CACHE: $crate::base::Cache = const { std::cell::Cell::new((0, std::ptr::null())) });
                // Unlike `with`, this is always inlined.
                CACHE.try_with(visit).expect("it has no destructor")
            }
        }
    };
}
pub(crate) use per_thread;

/// One thread's value. Any thread may use it; it is merely fastest when one does.
#[repr(C, align(128))]
pub(crate) struct Slot<T> {
    value: T,
    /// Whether a live thread has it. The next new thread takes over one that is free.
    in_use: Arc<AtomicBool>,
}

impl<T> Deref for Slot<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// The values of all threads. None is freed before this is.
pub(crate) struct PerThread<T> {
    /// Unique in the process, and not zero.
    id: u64,
    slots: RwLock<Vec<Arc<Slot<T>>>>,
    /// The slot that some threads have in common, once there is one. It is never free, and is no thread's own.
    common: Mutex<Option<Arc<Slot<T>>>>,
}

/// A thread's hold on a slot, which ends with the thread.
struct Lease {
    id: u64,
    value: *const (),
    in_use: Arc<AtomicBool>,
    is_own: bool,
    clear_cache: fn(),
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.is_own {
            (self.clear_cache)();
            self.in_use.store(false, Release);
        }
    }
}

thread_local! {
    /// It has no destructor, which would never run if a destructor of a C program's thread key were the first to use it.
    static LEASES: ManuallyDrop<RefCell<Vec<Lease>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

/// Has this thread's leases end when it does. The destructors of keys run last, and again if one of them sets a key.
fn end_leases_at_exit() -> Result<()> {
    extern "C" fn end(_: *mut libc::c_void) {
        drop(LEASES.with(|leases| leases.take()));
    }

    static KEY: LazyLock<(libc::pthread_key_t, libc::c_int)> = LazyLock::new(|| {
        let mut key = 0;
        // SAFETY: `key` is a place to write, and `end` ignores its argument.
        let status = unsafe { libc::pthread_key_create(&mut key, Some(end)) };
        (key, status)
    });
    // SAFETY: the key was made, and is never deleted.
    match if KEY.1 == 0 { unsafe { libc::pthread_setspecific(KEY.0, std::ptr::dangling()) } } else { KEY.1 } {
        0 => Ok(()),
        errno => Err(lamellae_core::Error::Os { call: "setting a thread key", errno }.into()),
    }
}

/// Makes this thread look its values up again.
pub(crate) fn forget_thread_caches() {
    let _ = LEASES.with(|leases| leases.try_borrow().map(|all| all.iter().for_each(|lease| (lease.clear_cache)())));
}

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

impl<T> Default for PerThread<T> {
    fn default() -> Self {
        Self { id: NEXT_ID.fetch_add(1, Relaxed), slots: RwLock::default(), common: Mutex::default() }
    }
}

impl<T: Cached> PerThread<T> {
    /// The calling thread's value. If none is free, `make` gets the index of a new one.
    #[inline(always)]
    pub(crate) fn get(&self, base: &Base, make: impl Fn(usize) -> Result<T>) -> Result<&T> {
        self.get_or_common(base, make, || false)
    }

    /// The same, but all threads that have no value yet when they find that they `share` get one and the same.
    #[inline(always)]
    pub(crate) fn get_or_common(
        &self,
        base: &Base,
        make: impl Fn(usize) -> Result<T>,
        share: fn() -> bool,
    ) -> Result<&T> {
        // SAFETY: it is a `T` that `self` keeps for its whole life.
        self.own().map_or_else(|| Ok(unsafe { &*self.find(base, make, share)?.cast() }), Ok)
    }

    /// The value that the calling thread last got, if it has that to itself: no other thread gets it from this call until
    /// this one has exited.
    #[inline(always)]
    pub(crate) fn own(&self) -> Option<&T> {
        let (id, value) = T::with_cache(Cell::get);
        // SAFETY: no other `PerThread` ever has this id, so the value is a `T` that `self` keeps for its whole life.
        (id == self.id).then(|| unsafe { &*value.cast() })
    }

    #[cold]
    #[inline(never)]
    fn find(&self, base: &Base, make: impl Fn(usize) -> Result<T>, share: fn() -> bool) -> Result<*const ()> {
        if base.is_forked() {
            return Err(Error::Forked);
        }
        LEASES.with(|leases| {
            // A `PerThread` that is gone has dropped its share of the flag.
            leases.borrow_mut().retain(|lease| Arc::strong_count(&lease.in_use) > 1);
            let found = |lease: &Lease| (lease.value, lease.is_own);
            let known = leases.borrow().iter().find(|lease| lease.id == self.id).map(found);
            let add = || self.lease(&make, !share()).map(|new| found(leases.borrow_mut().push_mut(new)));
            let (value, is_own) = known.map_or_else(add, Ok)?;
            if is_own {
                T::with_cache(|cache| cache.set((self.id, value)));
            }
            Ok(value)
        })
    }

    fn lease(&self, make: impl Fn(usize) -> Result<T>, is_own: bool) -> Result<Lease> {
        end_leases_at_exit()?;
        let (mut slots, mut common) = (self.slots.write(), self.common.lock());
        let (index, is_free) = (slots.len(), |slot: &&Arc<Slot<T>>| !slot.in_use.swap(true, Acquire));
        let slot = match common.as_ref().filter(|_| !is_own).or_else(|| slots.iter().find(is_free)) {
            Some(slot) => slot.clone(),
            None => slots.push_mut(Arc::new(Slot { value: make(index)?, in_use: Arc::new(true.into()) })).clone(),
        };
        let (value, in_use) = ((&raw const slot.value).cast(), slot.in_use.clone());
        if !is_own {
            *common = Some(slot);
        }
        let clear_cache = || T::with_cache(|cache| cache.set((0, std::ptr::null())));
        Ok(Lease { id: self.id, value, in_use, is_own, clear_cache })
    }

    pub(crate) fn all(&self) -> Vec<Arc<Slot<T>>> {
        self.slots.read().clone()
    }

    /// Gives `visit` the number of values. None is added before it returns.
    pub(crate) fn with_len<R>(&self, visit: impl FnOnce(usize) -> R) -> R {
        visit(self.slots.read().len())
    }

    pub(crate) fn at(&self, index: usize) -> Arc<Slot<T>> {
        self.slots.read()[index].clone()
    }
}
