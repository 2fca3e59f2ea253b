//! Anonymous memory, for transports that register memory of their own.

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
    /// Maps `requested` bytes.
    pub fn new(requested: usize) -> Result<Self> {
        let (len, access) = (requested.max(1), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { libc::mmap(null_mut(), len, access, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) };
        let detail = || Error::os("mmap", std::io::Error::last_os_error()).to_string();
        let base = NonNull::new(base.cast()).filter(|_| base != libc::MAP_FAILED);
        Ok(Self { base: base.ok_or_else(|| Error::OutOfMemory { requested, detail: detail() })?, len })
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
