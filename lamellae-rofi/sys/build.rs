//! Finds ROFI, and generates the bindings from its header.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

fn generate() -> Result<(), String> {
    println!("cargo::rerun-if-env-changed=ROFI_DIR");
    let prefix = match std::env::var_os("ROFI_DIR").filter(|prefix| !prefix.is_empty()) {
        Some(prefix) => PathBuf::from(prefix),
        None => Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap_or(Path::new("/")).join("target/rofi"),
    };
    let header = prefix.join("include/rofi.h");
    let library = ["lib", "lib64"].iter().find_map(|at| prefix.join(at).join("librofi.so").canonicalize().ok());
    let Some(library) = library.filter(|_| header.exists()) else {
        return Err(format!(
            "ROFI was not found in {}. Run `cargo xtask setup rofi` with ROFI_DIR unset, or set ROFI_DIR to the full \
             path of a folder that holds include/rofi.h and lib/librofi.so.",
            prefix.display()
        ));
    };
    println!("cargo::rerun-if-changed={}", header.display());
    println!("cargo::rustc-env=ROFI_BUILD_LIBRARY={}", library.display());

    let out = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("OUT_DIR is not set; build with cargo")?);
    let builder = bindgen::builder()
        // The header uses `ssize_t` without including its definition.
        .clang_args(["-include", "sys/types.h"])
        .header(header.to_string_lossy())
        .allowlist_item("rofi_.*")
        .prepend_enum_name(false)
        .dynamic_library_name("Library")
        .dynamic_link_require_all(true)
        .wrap_unsafe_ops(true);
    // bindgen reports a missing libclang by panicking.
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| builder.generate()))
        .map_err(|_| "bindgen failed. Install `libclang-dev` (Debian, Ubuntu) or `clang-devel` (Fedora, RHEL, SUSE).")?
        .map_err(|cause| format!("cannot read {}: {cause}", header.display()))?
        .write_to_file(out.join("bindings.rs"))
        .map_err(|cause| format!("cannot write the bindings: {cause}"))
}

fn main() -> ExitCode {
    generate().inspect_err(|message| eprintln!("{message}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
