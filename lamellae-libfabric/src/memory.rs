//! Making memory fit to register.

use std::ptr::NonNull;

use lamellae_core::{Error, Result};
use rustix::io::Errno;
use rustix::mm;

use crate::endpoint::Limits;
use crate::ffi;

/// Backs a range with physical pages, if the provider registers only such memory. The contents do not change.
pub(crate) fn prepare(limits: &Limits, base: NonNull<u8>, len: usize) -> Result<()> {
    if !limits.requires(ffi::FI_MR_ALLOCATED) {
        return Ok(());
    }
    let lead = base.addr().get() % rustix::param::page_size();
    // SAFETY: this advice only faults pages in.
    match unsafe { mm::madvise(base.as_ptr().wrapping_sub(lead).cast(), lead + len, mm::Advice::LinuxPopulateWrite) } {
        // Linux before 5.14 lacks the advice. A provider that pins pages then faults them in itself.
        Ok(()) | Err(Errno::INVAL) => Ok(()),
        Err(errno) => {
            let detail =
                format!("the provider needs physical pages behind all of it ({errno}); free some, or ask for less");
            Err(Error::OutOfMemory { requested: len, detail })
        }
    }
}
