//! Taking a cache line that a peer has read, ahead of writing to it.
//!
//! A store to such a line waits for the peer's copy to be invalidated, which is a round trip between the cores. Started
//! early, that overlaps the work that leads up to the store.

/// Starts to bring the line at `_address` into this core's cache, ready to be written.
#[inline(always)]
pub(crate) fn prefetch_for_write<T>(_address: *const T) {
    // SAFETY: a prefetch is a hint, which any address may be given to. An x86-64 CPU that lacks this one ignores it.
    #[cfg(not(lamellae_portable))]
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _address, options(nostack, preserves_flags, readonly));
    }
}
