//! Raw bindings to UCP, the high-level interface of UCX.
//!
//! Nothing links against the library: [`Library::get`] loads it on first use. A program that never asks for it pays
//! nothing, and runs where UCX is not installed.

use std::sync::OnceLock;

#[allow(
    missing_debug_implementations,
    missing_docs,
    nonstandard_style,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}
pub use generated::*;

/// The file that is loaded.
pub const SONAME: &str = "libucp.so.0";

impl Library {
    /// Loads the library, once per process, and leaves the program's signal handlers as they were. It looks on the
    /// dynamic linker's path, and then where the library was at build time. The error names the cause and the fix.
    pub fn get() -> Result<&'static Self, &'static str> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        // SAFETY: each symbol has the signature that the headers give it. UCX's constructors patch the C library, so
        // it must never be unloaded; the second handle sees to that even if a symbol is missing.
        let load = || unsafe {
            let open = || lamellae_core::backend::load::library(SONAME, env!("UCX_BUILD_LIBDIR"), "libucx0");
            std::mem::forget(open()?);
            Self::from_library(open()?)
                .map_err(|cause| format!("{SONAME} is too old; install UCX 1.12 or later: {cause}"))
        };
        LIBRARY.get_or_init(load).as_ref().map_err(String::as_str)
    }
}
