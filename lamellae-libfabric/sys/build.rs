//! Generates the bindings from the installed headers, and compiles callable copies of their inline functions.

use std::path::PathBuf;
use std::process::ExitCode;

use bindgen::callbacks::{IntKind, ParseCallbacks};

/// The inline functions to wrap. Each only calls through an object's table, so none needs the library at link time.
const INLINE: &str = "fi_(close|control|domain|endpoint|ep_bind|enable|getname|av_open|av_insert|cq_open|cq_read|\
    cq_readerr|cq_strerror|trywait|mr_reg|mr_bind|mr_enable|mr_key|mr_desc|recv|sendmsg|readmsg|writemsg|\
    atomicmsg|fetch_atomicmsg|compare_atomicmsg|atomicvalid|fetch_atomicvalid|compare_atomicvalid)";

/// Gives error numbers and registration modes the type `int`, and the other constants that of a flags word.
#[derive(Debug)]
struct ConstantTypes;

impl ParseCallbacks for ConstantTypes {
    fn int_macro(&self, name: &str, value: i64) -> Option<IntKind> {
        let error = name.starts_with("FI_E") && name != "FI_EVENT";
        // Some names that begin alike, such as `FI_MR_DMABUF`, are 64-bit flags.
        let mode = name.starts_with("FI_MR_") && i32::try_from(value).is_ok();
        Some(if error || mode { IntKind::I32 } else { IntKind::U64 })
    }
}

fn generate() -> Result<(), String> {
    let library =
        pkg_config::Config::new().atleast_version("1.11").cargo_metadata(false).probe("libfabric").map_err(|cause| {
            format!(
                "libfabric 1.11 or later was not found. Install `libfabric-dev` and `pkg-config` (Debian, Ubuntu) or \
                 `libfabric-devel` (Fedora, RHEL, SUSE), or add the folder of `libfabric.pc` to PKG_CONFIG_PATH.\n{cause}"
            )
        })?;
    let folder = pkg_config::get_variable("libfabric", "libdir").map_err(|cause| cause.to_string())?;
    println!("cargo::rustc-env=LIBFABRIC_BUILD_LIBDIR={folder}");

    let out = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("OUT_DIR is not set; build with cargo")?);
    let builder = bindgen::builder()
        .header("wrapper.h")
        .clang_args(library.include_paths.iter().map(|path| format!("-I{}", path.display())))
        .allowlist_function(INLINE)
        .allowlist_function("lamellae_.*")
        .allowlist_type("fi_.*")
        .allowlist_var("FI_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .wrap_unsafe_ops(true)
        .wrap_static_fns(true)
        .wrap_static_fns_suffix("_lamellae")
        .wrap_static_fns_path(out.join("inline"))
        .parse_callbacks(Box::new(ConstantTypes))
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()));
    // bindgen reports a missing libclang by panicking.
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| builder.generate()))
        .map_err(|_| "bindgen failed. Install `libclang-dev` (Debian, Ubuntu) or `clang-devel` (Fedora, RHEL, SUSE).")?
        .map_err(|cause| format!("cannot read libfabric's headers: {cause}"))?
        .write_to_file(out.join("bindings.rs"))
        .map_err(|cause| format!("cannot write the bindings: {cause}"))?;
    cc::Build::new()
        .file(out.join("inline.c"))
        .include(".")
        .includes(&library.include_paths)
        .warnings(false)
        .try_compile("lamellae_libfabric_inline")
        .map_err(|cause| format!("cannot compile libfabric's inline functions: {cause}"))
}

fn main() -> ExitCode {
    generate().map_or_else(
        |message| {
            eprintln!("{message}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
