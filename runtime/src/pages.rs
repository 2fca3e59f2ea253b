//! Hints to the memory system: prefetches, and large vectors that ask for huge pages, which spares them most of their page
//! faults and page-table walks.

use bytemuck::Zeroable;
use rustix::mm::{Advice, madvise};

const HUGE: usize = 2 << 20;

/// The most bytes that [`expect`] makes room for.
const EXPECTED: usize = 256 << 20;

/// The bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// Data of up to this many bytes stays in the nearest caches.
pub(crate) const CACHED: usize = 256 << 10;

/// Starts to bring memory into the cache.
#[inline(always)]
pub(crate) fn prefetch<T>(_address: *const T) {
    #[cfg(all(target_arch = "x86_64", not(lamellae_portable)))]
    // SAFETY: a prefetch is a hint, which any address may be given to.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

fn prefer_huge(first: *mut u8, len: usize) {
    let skip = first.addr().wrapping_neg() % HUGE;
    if let len @ 1.. = len.saturating_sub(skip) / HUGE * HUGE {
        // SAFETY: the range is inside a vector's memory, and this advice changes no contents. It may be refused.
        let _ = unsafe { madvise(first.wrapping_add(skip).cast(), len, Advice::LinuxHugepage) };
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

fn reserve<T>(vector: &mut Vec<T>, more: usize) {
    if more > vector.capacity() - vector.len() {
        vector.reserve(more);
        let spare = vector.spare_capacity_mut();
        prefer_huge(spare.as_mut_ptr().cast(), size_of_val(spare));
    }
}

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
