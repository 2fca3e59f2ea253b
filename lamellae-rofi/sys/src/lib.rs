//! Raw bindings to ROFI, the Rust OpenFabrics Interface transport layer.
//!
//! Nothing links against the library: [`Library::get`] loads it, and libfabric with it, on first use. A program that never
//! asks pays nothing, and runs where neither is installed.

use std::sync::OnceLock;

/// The library that ROFI is built on.
pub use lamellae_libfabric_sys as libfabric;

#[allow(
    missing_debug_implementations,
    missing_docs,
    non_camel_case_types,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));

    impl Library {
        /// The address of the structure that holds all of ROFI's state, which its header does not describe.
        pub fn state(&self) -> Option<*mut std::ffi::c_void> {
            // SAFETY: the symbol's address is only returned.
            unsafe { self.__library.get::<*mut std::ffi::c_void>(b"rofi\0") }.ok().map(|address| *address)
        }
    }
}
pub use generated::*;

impl Library {
    /// Loads the library, once per process, and leaves the program's signal handlers as they were. It looks where the
    /// library was at build time, and then on the dynamic linker's path. The error names the cause and the fix.
    pub fn get() -> Result<&'static Self, &'static str> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        let load = || {
            // SAFETY: the constructors of ROFI and libfabric may run at any time, the signatures are those of ROFI's
            // header, and the library is never unloaded.
            let open = |path: &str| unsafe { Self::new(path) };
            open(env!("ROFI_BUILD_LIBRARY")).or_else(|first| open("librofi.so").map_err(|_| first)).map_err(|cause| {
                format!(
                    "cannot load ROFI ({cause}); install `libfabric1`, and add librofi.so's folder to LD_LIBRARY_PATH"
                )
            })
        };
        LIBRARY.get_or_init(|| libfabric::keeping_signal_handlers(load)).as_ref().map_err(String::as_str)
    }
}
