//! The library, its status codes and its log.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::sync::Once;

use lamellae_core::{Error, Result};
pub(crate) use lamellae_ucx_sys::*;

pub(crate) const NAME: &str = "ucx";

pub(crate) type Ucp = &'static Library;

thread_local! {
    /// The last error that UCX logged on this thread, which says much more than a status does.
    static LOGGED: Cell<String> = const { Cell::new(String::new()) };
}

/// Loads UCX. It logs to standard output, so its log goes to `tracing` instead, unless the user has configured that log
/// or another part of the process had loaded UCX first.
pub(crate) fn library() -> Result<Ucp> {
    static FIRST: Once = Once::new();
    FIRST.call_once(|| {
        let soname = CString::new(SONAME).unwrap_or_default();
        // SAFETY: with this flag the call loads nothing.
        let is_ours = unsafe { libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null();
        let is_configured = ["UCX_LOG_LEVEL", "UCX_LOG_FILE"].iter().any(|name| std::env::var_os(name).is_some());
        if let (true, false, Ok(ucp)) = (is_ours, is_configured, Library::get()) {
            // SAFETY: the signatures differ only in the type of pointers; both of our targets pass a `va_list` as one.
            unsafe { ucp.ucs_log_push_handler(std::mem::transmute::<*const (), ucs_log_func_t>(log as *const ())) };
        }
    });
    Library::get().map_err(failure)
}

unsafe extern "C" fn log(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: ucs_log_level_t,
    _component: *const c_void,
    format: *const c_char,
    arguments: *mut c_void,
) -> ucs_log_func_rc_t {
    unsafe extern "C" {
        fn vsnprintf(buffer: *mut c_char, len: usize, format: *const c_char, arguments: *mut c_void) -> c_int;
    }
    if !matches!(level, UCS_LOG_LEVEL_ERROR | UCS_LOG_LEVEL_WARN) {
        return UCS_LOG_FUNC_RC_CONTINUE;
    }
    let mut buffer = [0; 1024];
    // SAFETY: UCX passes a format with its arguments, and the result ends in a zero within the buffer.
    let text = unsafe {
        vsnprintf(buffer.as_mut_ptr(), buffer.len() - 1, format, arguments);
        string(buffer.as_ptr())
    };
    tracing::warn!("UCX says: {text}");
    if level == UCS_LOG_LEVEL_ERROR {
        let _ = LOGGED.try_with(|logged| logged.set(text));
    }
    UCS_LOG_FUNC_RC_STOP
}

/// # Safety
/// `text` must point to a C string.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// The version of the UCX library, which this loads.
pub fn version() -> Result<String> {
    // SAFETY: the call returns a static string.
    library().map(|ucp| unsafe { string(ucp.ucp_get_version_string()) })
}

pub(crate) fn failure(message: impl Into<String>) -> Error {
    Error::Backend { backend: NAME, message: message.into() }
}

#[cold]
pub(crate) fn explain(status: ucs_status_t) -> String {
    // SAFETY: the call returns a static string for any status.
    let text = Library::get().map(|ucp| unsafe { string(ucp.ucs_status_string(status)) }).unwrap_or_default();
    match LOGGED.take() {
        logged if logged.is_empty() => text,
        logged => format!("{text} ({logged})"),
    }
}

pub(crate) fn check(call: &str, status: ucs_status_t) -> Result<()> {
    if status == UCS_OK { Ok(()) } else { Err(failure(format!("{call} failed: {}", explain(status)))) }
}

/// Whether a failure with `status` says nothing about the peer.
pub(crate) fn is_local(status: ucs_status_t) -> bool {
    matches!(status, UCS_ERR_NO_MEMORY | UCS_ERR_INVALID_PARAM | UCS_ERR_UNSUPPORTED)
}

/// What an `_nbx` call returned: the status with which it ended at once, or `None` if that is a request.
pub(crate) fn immediate(returned: ucs_status_ptr_t) -> Option<ucs_status_t> {
    let code = returned.addr() as isize;
    (isize::from(UCS_ERR_LAST)..=0).contains(&code).then_some(code as ucs_status_t)
}
