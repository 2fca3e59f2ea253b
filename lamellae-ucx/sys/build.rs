//! Generates the bindings from the installed headers.

use std::path::PathBuf;
use std::process::ExitCode;

const FUNCTIONS: &str = "ucp_(get_version_string|config_(read|modify|release)|init_version|cleanup|\
    context_print_info|get_version|\
    worker_(create|destroy|get_address|release_address|get_efd|arm|progress|set_am_recv_handler)|\
    ep_(create|flush_nbx|rkey_unpack)|mem_(map|query|unmap)|rkey_(pack|buffer_release|ptr|destroy)|\
    (put|get|atomic_op|am_send)_nbx|request_free)|ucs_(status_string|log_push_handler)|ucm_vm_munmap";

fn generate() -> Result<(), String> {
    let library =
        pkg_config::Config::new().atleast_version("1.12").cargo_metadata(false).probe("ucx").map_err(|cause| {
            format!(
                "UCX 1.12 or later was not found. Install `libucx-dev` and `pkg-config` (Debian, Ubuntu) or \
                 `ucx-devel` (Fedora, RHEL), or add the folder of `ucx.pc` to PKG_CONFIG_PATH.\n{cause}"
            )
        })?;
    let folder = pkg_config::get_variable("ucx", "libdir").map_err(|cause| cause.to_string())?;
    println!("cargo::rustc-env=UCX_BUILD_LIBDIR={folder}");

    let out = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("OUT_DIR is not set; build with cargo")?);
    let builder = bindgen::builder()
        .header("wrapper.h")
        .clang_args(library.include_paths.iter().map(|path| format!("-I{}", path.display())))
        .allowlist_function(FUNCTIONS)
        .allowlist_type("ucp_.*|ucs_log_level_t")
        .allowlist_var("UCP_.*")
        .dynamic_library_name("Library")
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .wrap_unsafe_ops(true)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()));
    // bindgen reports a missing libclang by panicking.
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| builder.generate()))
        .map_err(|_| "bindgen failed. Install `libclang-dev` (Debian, Ubuntu) or `clang-devel` (Fedora, RHEL, SUSE).")?
        .map_err(|cause| format!("cannot read UCX's headers; install `libucx-dev` or `ucx-devel`: {cause}"))?
        .write_to_file(out.join("bindings.rs"))
        .map_err(|cause| format!("cannot write the bindings: {cause}"))
}

fn main() -> ExitCode {
    generate().inspect_err(|message| eprintln!("{message}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
