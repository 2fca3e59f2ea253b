//! The one door to libfabric. In unit tests, the checking shim stands in for some of the calls.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use lamellae_core::{Error, Result};
pub(crate) use lamellae_libfabric_sys::*;

#[cfg(test)]
pub(crate) use crate::shim::{
    fi_close, fi_compare_atomicmsg, fi_cq_open, fi_cq_read, fi_domain, fi_fetch_atomicmsg, fi_mr_bind, fi_mr_desc,
    fi_mr_enable, fi_mr_key, fi_mr_reg, fi_readmsg, fi_recv, fi_sendmsg, fi_writemsg,
};

pub(crate) const NAME: &str = "libfabric";

pub(crate) fn failure(message: impl Into<String>) -> Error {
    Error::Backend { backend: NAME, message: message.into() }
}

pub(crate) fn library() -> Result<&'static Library> {
    Library::get().map_err(failure)
}

/// Whether the library is of this version or later.
pub(crate) fn is_at_least(major: u32, minor: u32) -> Result<bool> {
    // SAFETY: it has no conditions.
    Ok(unsafe { (library()?.fi_version)() } >= (major << 16 | minor))
}

/// The version of the interface to ask for, given those of the headers and the library.
///
/// A library refuses a version newer than its own, and we use nothing that came after 1.11. Asked for less than 1.18,
/// `efa` leaves the RDMA of its first two generations of card off; the structures that we fill in are the same in 1.18.
fn interface_version(headers: u32, library: u32) -> Result<u32> {
    if library < 1 << 16 | 11 {
        let found = format!("{}.{}", library >> 16, library & 0xffff);
        return Err(failure(format!("the library is version {found}; put 1.11 or later on LD_LIBRARY_PATH")));
    }
    Ok(headers.max(1 << 16 | 18).min(library))
}

/// The providers that satisfy `hints`, as a list for the caller to free; null if there is none.
pub(crate) fn getinfo(hints: &fi_info) -> Result<*mut fi_info> {
    let (library, mut list) = (library()?, ptr::null_mut());
    // SAFETY: the call only returns a constant.
    let version = interface_version(API_VERSION, unsafe { (library.fi_version)() })?;
    // SAFETY: `hints` and `list` are valid, and the node and service are optional. The first call loads the providers.
    let code = keeping_signal_handlers(|| unsafe {
        (library.fi_getinfo)(version, ptr::null(), ptr::null(), 0, hints, &mut list)
    });
    if code != -FI_ENODATA {
        check("fi_getinfo", code)?;
    }
    #[cfg(test)]
    // SAFETY: the list is fresh from libfabric.
    let list = unsafe { crate::shim::advertise(hints, list) };
    Ok(list)
}

/// Copies a C string; null gives an empty one.
///
/// # Safety
/// `text` must be null or end in a zero byte.
pub(crate) unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned() }
}

/// Describes an error number of either sign, with the fix if a resource limit may be the cause.
pub(crate) fn explain(code: c_int) -> String {
    use rustix::process::{Resource, getrlimit};
    // SAFETY: `fi_strerror` takes any number and returns a C string.
    let text = library().map(|library| unsafe { string((library.fi_strerror)(code.abs())) }).unwrap_or_default();
    match (code.abs(), getrlimit(Resource::Memlock).current, getrlimit(Resource::Nofile).current) {
        (libc::ENOMEM | libc::EPERM | libc::EAGAIN, Some(bytes), _) => format!(
            "{text}; RDMA providers lock the memory they register, and this process may lock only {} KiB: \
             raise that with `ulimit -l unlimited`, or `memlock` in /etc/security/limits.conf",
            bytes / 1024
        ),
        (libc::EMFILE, _, Some(files)) => format!("{text}; the limit is {files} open files: raise it with `ulimit -n`"),
        (libc::ENOSPC, ..) => format!("{text}; the shm provider needs room in /dev/shm: enlarge it, or use tcp"),
        _ => text,
    }
}

pub(crate) fn check(call: &str, code: c_int) -> Result<()> {
    if code < 0 { Err(failure(format!("{call} failed: {}", explain(code)))) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::interface_version;

    #[test]
    fn the_version_asked_for_suits_the_library() {
        let [v1_9, v1_17, v1_18, v2_6] = [0x1_0009, 0x1_0011, 0x1_0012, 0x2_0006];
        assert_eq!(interface_version(v2_6, v1_17), Ok(v1_17));
        assert_eq!(interface_version(v1_17, v2_6), Ok(v1_18));
        assert_eq!(interface_version(v2_6, v2_6), Ok(v2_6));
        assert!(interface_version(v1_17, v1_9).unwrap_err().to_string().contains("version 1.9"));
    }
}
