//! Raw bindings to libfabric.
//!
//! Nothing links against the library. Nearly all of its interface is inline functions that call through an object's
//! table, and [`Library::get`] loads the few real exports on first use. A program that never asks for them pays nothing,
//! and runs where libfabric is not installed.

use std::ffi::{c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

#[allow(
    missing_debug_implementations,
    missing_docs,
    non_camel_case_types,
    non_upper_case_globals,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}
pub use generated::*;
pub use lamellae_core::backend::load::keeping_signal_handlers;

/// The version of the interface that the headers describe.
pub const API_VERSION: u32 = (FI_MAJOR_VERSION << 16 | FI_MINOR_VERSION) as u32;
/// Stands for any peer. The header defines it with a cast, which bindgen skips.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
/// The key of a region whose key is unavailable. The header defines it with a cast, which bindgen skips.
pub const FI_KEY_NOTAVAIL: u64 = u64::MAX;

const SONAME: &str = "libfabric.so.1";

/// The functions that the shared library exports. It stays loaded until the process ends.
#[derive(Debug)]
#[non_exhaustive]
pub struct Library {
    /// See `fi_getinfo(3)`.
    pub fi_getinfo:
        unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int,
    /// See `fi_getinfo(3)`. Given null, it allocates an empty description.
    pub fi_dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    /// See `fi_getinfo(3)`.
    pub fi_freeinfo: unsafe extern "C" fn(*mut fi_info),
    /// See `fi_fabric(3)`.
    pub fi_fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    /// See `fi_errno(3)`.
    pub fi_strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    /// See `fi_version(3)`.
    pub fi_version: unsafe extern "C" fn() -> u32,
}

impl Library {
    /// Loads the library, once per process, and leaves the program's signal handlers as they were. It looks on the
    /// dynamic linker's path, and then where the library was at build time. The error names the cause and the fix.
    pub fn get() -> Result<&'static Self, &'static str> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        LIBRARY.get_or_init(Self::load).as_ref().map_err(String::as_str)
    }

    fn load() -> Result<Self, String> {
        // SAFETY: libfabric's constructors may run at any time, and the library is never unloaded.
        let library =
            unsafe { lamellae_core::backend::load::library(SONAME, env!("LIBFABRIC_BUILD_LIBDIR"), "libfabric1") };
        let library = ManuallyDrop::new(library?);
        let explain = |cause| format!("cannot use {SONAME}: {cause}");
        macro_rules! symbols {
            ($($name:ident),*) => {
                // SAFETY: each field has the signature that the headers give its symbol.
                unsafe { Self { $($name: *library.get(stringify!($name).as_bytes()).map_err(explain)?),* } }
            };
        }
        Ok(symbols!(fi_getinfo, fi_dupinfo, fi_freeinfo, fi_fabric, fi_strerror, fi_version))
    }
}
