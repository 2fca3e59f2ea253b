//! Updating one element that is a machine word, by compare-exchange, while its PE's lock is [open](crate::rwlock::Words::enter).

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

use bytemuck::{bytes_of, pod_read_unaligned};

use super::shard::View;
use crate::Element;
use crate::update::Update;

/// Whether `U` can be done so. An update of the program's own cannot, because it may count on running exactly once.
#[inline(always)]
pub(super) const fn is_word<T, U: Update<T>>() -> bool {
    U::IS_PURE.0 && size_of::<T>() == align_of::<T>() && size_of::<T>() <= size_of::<u64>()
}

/// The threads of a process count from 1, in the order of their first calls.
#[inline(always)]
fn thread_number() -> usize {
    static LAST: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: Cell<usize> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(LAST.fetch_add(1, Relaxed) + 1);
    }
    NUMBER.get()
}

/// Applies an update, and returns the element as it was. One that changes nothing leaves its cache line shared.
///
/// # Safety
/// [`is_word`] must hold, the element must be valid, and nothing may touch it meanwhile but atomics of its size.
#[inline(always)]
unsafe fn exchange<T: Element, U: Update<T, Operand: Element>>(element: *mut T, operand: U::Operand) -> T {
    macro_rules! with {
        ($atomic:ty) => {{
            let change = |bits| {
                let mut value: T = pod_read_unaligned(bytes_of(&bits));
                U::apply(&mut value, operand);
                Some(pod_read_unaligned(bytes_of(&value))).filter(|&new| new != bits)
            };
            // SAFETY: the caller's promise, and the atomic has the element's size and alignment.
            let (Ok(old) | Err(old)) = unsafe { &*element.cast::<$atomic>() }.fetch_update(SeqCst, SeqCst, change);
            pod_read_unaligned(bytes_of(&old))
        }};
    }
    match size_of::<T>() {
        1 => with!(AtomicU8),
        2 => with!(AtomicU16),
        4 => with!(AtomicU32),
        _ => with!(AtomicU64),
    }
}

impl<T: Element> View<T> {
    /// Applies an update if `pe` is near and its lock is open, and returns the element as it was.
    ///
    /// # Safety
    /// `offset` must be that of an element of `pe`, and the mode must allow `U` with no team's lock.
    #[inline(always)]
    pub(super) unsafe fn update_word<U: Update<T, Operand: Element>>(
        &self,
        pe: usize,
        offset: usize,
        operand: U::Operand,
    ) -> Option<T> {
        if const { !is_word::<T, U>() } {
            return None;
        }
        let (first, lock) = self.shard.near(pe)?;
        // The odd step keeps the first few threads of the first few PEs apart.
        let _entry = lock.enter(self.team().my_pe() + 7 * thread_number())?;
        // SAFETY: the caller's promise. While the lock is open, the only other accesses that count are loads of whole words.
        Some(unsafe { exchange::<T, U>(first.cast::<T>().add(offset), operand) })
    }
}
