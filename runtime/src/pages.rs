//! Hints to the memory system: prefetches, and large vectors that ask for huge pages, which spares them most of their page
//! faults and page-table walks.

use bytemuck::Zeroable;
pub(crate) use lamellae_core::backend::prefetch;
use rustix::mm::{Advice, madvise};

const HUGE: usize = 2 << 20;

/// The most bytes that [`expect`] makes room for.
const EXPECTED: usize = 256 << 20;

/// The bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// Data of up to this many bytes stays in the nearest caches.
pub(crate) const CACHED: usize = 256 << 10;

/// The advice covers every page that the vector touches. Advice for only some would split the allocator's mapping, which could then
/// grow only by a copy.
fn prefer_huge(first: *mut u8, len: usize) {
    if len >= first.addr().wrapping_neg() % HUGE + HUGE {
        let before = first.addr() % rustix::param::page_size();
        // SAFETY: those pages are mapped, and this advice changes no contents. It may be refused.
        let _ = unsafe { madvise(first.wrapping_sub(before).cast(), before + len, Advice::LinuxHugepage) };
    }
}

pub(crate) fn with_capacity<T>(capacity: usize) -> Vec<T> {
    let mut vector = Vec::<T>::with_capacity(capacity);
    prefer_huge(vector.as_mut_ptr().cast(), capacity * size_of::<T>());
    vector
}

/// Makes room for the results of a batch that claims to have so many, and may end early.
pub(crate) fn expect<T>(results: &mut Vec<T>, claimed: usize) {
    reserve(results, claimed.min(EXPECTED / size_of::<T>().max(1)));
}

#[inline]
fn reserve<T>(vector: &mut Vec<T>, more: usize) {
    #[cold]
    fn grow<T>(vector: &mut Vec<T>, more: usize) {
        // Something short often follows something long, and should not make all of it move.
        vector.reserve(more + more / 16);
        prefer_huge(vector.as_mut_ptr().cast(), vector.capacity() * size_of::<T>());
    }

    if more > vector.capacity() - vector.len() {
        grow(vector, more);
    }
}

#[inline]
pub(crate) fn extend<T: Copy>(vector: &mut Vec<T>, more: &[T]) {
    reserve(vector, more.len());
    vector.extend_from_slice(more);
}

pub(crate) fn zeroed<T: Zeroable>(len: usize) -> Vec<T> {
    let mut vector = bytemuck::zeroed_vec::<T>(len);
    prefer_huge(vector.as_mut_ptr().cast(), len * size_of::<T>());
    vector
}

#[cfg(feature = "grid")]
pub(crate) fn try_zeroed<T: Zeroable>(len: usize) -> Option<Vec<T>> {
    let mut vector = bytemuck::allocation::try_zeroed_vec::<T>(len).ok()?;
    prefer_huge(vector.as_mut_ptr().cast(), len * size_of::<T>());
    Some(vector)
}
