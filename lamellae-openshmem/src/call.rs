//! The routine that the program has called, and ending the job when it fails.

use std::ffi::c_int;

use lamellae::raw::named;
use lamellae::{Error, Result};

use crate::exit;
use crate::job::Job;

/// A routine's description, as `struct call` in `c/glue.h`.
#[repr(C)]
pub(crate) struct Call {
    name: *const u8,
    name_len: usize,
    /// The bytes of an element.
    pub(crate) size: usize,
    /// Equal for routines that may stand in for each other in a collective, such as those on `long` and `int64_t`.
    pub(crate) kind: u64,
    pub(crate) is_signed: bool,
    /// A reduction's operator, which folds this many bytes of the second array into the first.
    pub(crate) combine: Option<unsafe extern "C" fn(*mut u8, *const u8, usize)>,
}

// SAFETY: it is constant, and so is the name that it points to.
unsafe impl Sync for Call {}

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
}

/// While this lives, `pthread_cancel` does not act on the thread. The networks' system calls are cancellation points, and are made
/// under locks.
pub(crate) struct Uncancelled(c_int);

impl Uncancelled {
    #[inline]
    pub(crate) fn new() -> Self {
        const DISABLE: c_int = 1;
        let mut old = DISABLE;
        pthread_setcancelstate(DISABLE, &mut old);
        Self(old)
    }
}

impl Drop for Uncancelled {
    #[inline]
    fn drop(&mut self) {
        pthread_setcancelstate(self.0, &mut 0);
    }
}

pub(crate) fn invalid<T>(cause: impl Into<String>) -> Result<T> {
    Err(Error::InvalidArgument(cause.into()))
}

impl Call {
    #[inline]
    pub(crate) fn name(&self) -> &'static str {
        // SAFETY: the glue gives an ASCII literal and its length.
        unsafe { str::from_utf8_unchecked(std::slice::from_raw_parts(self.name, self.name_len)) }
    }

    /// Runs the routine, and ends the job if it fails.
    #[inline]
    pub(crate) fn run<T>(&self, body: impl FnOnce(&'static Job) -> Result<T>) -> T {
        let job = Job::get().unwrap_or_else(|| self.outside_job());
        let _uncancelled = Uncancelled::new();
        named(self.name(), || body(job)).unwrap_or_else(|error| self.fail(&error))
    }

    #[cold]
    fn fail(&self, error: &Error) -> ! {
        let cause: &dyn std::fmt::Display = match error {
            Error::Closed => &"another thread has ended the job; join the threads before `shmem_finalize` or `exit`",
            Error::ConcurrentCollectives { pe, .. } => &format!(
                "PE {pe} called collectives of one team from several threads at once; call them from one thread, or give each \
                 a team of its own from `shmem_team_split_strided`"
            ),
            other => other,
        };
        exit::fail(self.name(), cause)
    }

    #[cold]
    pub(crate) fn outside_job(&self) -> ! {
        exit::fail(self.name(), &"the library is not initialized; call it between `shmem_init` and `shmem_finalize`")
    }

    /// The bytes of `count` elements.
    #[inline]
    pub(crate) fn bytes(&self, count: usize) -> usize {
        match count.checked_mul(self.size).filter(|&bytes| isize::try_from(bytes).is_ok()) {
            Some(bytes) => bytes,
            None => self.too_many(count),
        }
    }

    #[cold]
    fn too_many(&self, count: usize) -> ! {
        exit::fail(self.name(), &format!("{count} elements of {} bytes overflow the address space", self.size))
    }
}
