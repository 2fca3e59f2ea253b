//! Getting and giving back memory in ways that the registration caches of network libraries can follow.

use std::ptr::{NonNull, null_mut};

use crate::{Error, Result};

/// Zeroed, page-aligned memory.
///
/// It is mapped through the C library, whose calls network libraries watch to keep their registration caches right.
#[derive(Debug)]
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: this owns plain memory, and reaching it takes `unsafe`.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Maps `requested` bytes. From 6 MiB it asks for huge pages, which speed up random access.
    pub fn new(requested: usize) -> Result<Self> {
        let (len, access) = (requested.max(1), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { libc::mmap(null_mut(), len, access, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) };
        let detail = || Error::os("mmap", std::io::Error::last_os_error()).to_string();
        let base = NonNull::new(base).filter(|_| base != libc::MAP_FAILED);
        let base = base.ok_or_else(|| Error::OutOfMemory { requested, detail: detail() })?;
        if len >= 6 << 20 {
            // SAFETY: the range was just mapped, and this advice changes no contents. It may be refused.
            unsafe { libc::madvise(base.as_ptr(), len, libc::MADV_HUGEPAGE) };
        }
        Ok(Self { base: base.cast(), len })
    }

    /// Its first byte.
    #[inline]
    pub fn base(&self) -> NonNull<u8> {
        self.base
    }

    /// Its length in bytes, which is at least 1.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole of a mapping that `self` owns.
        unsafe { libc::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

/// Asks for the pages under part of a shared mapping to be freed, in a way that registration caches hear of. The caller must
/// then punch the hole in the file itself: the kernel refuses locked memory, and QEMU reports success and does nothing.
///
/// A hole alone would leave a cached registration with the old pages, and the next segment at this address would get it.
///
/// # Safety
/// The range must be whole pages of a shared, writable mapping, and nothing may need their contents.
pub unsafe fn discard_shared_pages(base: NonNull<u8>, len: usize) {
    #[cfg(feature = "sim")]
    crate::sim::invalidate(base, len);
    // SAFETY: the caller's promise.
    unsafe { libc::madvise(base.as_ptr().cast(), len, libc::MADV_REMOVE) };
}
