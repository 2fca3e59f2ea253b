//! Loading a network library at run time, so that a job which does not use it pays nothing for it.

use std::{mem, ptr};

use libloading::Library;

/// Opens `soname`, and leaves the program's signal handlers as they were. It looks on the dynamic linker's path, and
/// then in `folder`. The error names `package` as the fix.
///
/// # Safety
/// The library's constructors run, and its destructors do when the result is dropped.
pub unsafe fn library(soname: &str, folder: &str, package: &str) -> Result<Library, String> {
    // SAFETY: the caller's promise.
    let open = |path: &str| unsafe { Library::new(path) };
    keeping_signal_handlers(|| open(soname).or_else(|first| open(&format!("{folder}/{soname}")).map_err(|_| first)))
        .map_err(|why| {
            format!("cannot load {soname} ({why}); install `{package}`, or add its folder to LD_LIBRARY_PATH")
        })
}

/// Runs `work`, and then puts back the handlers of the signals that network libraries take over, and this thread's
/// stack for signals.
pub fn keeping_signal_handlers<T>(work: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    // Without this, one thread could save, and later put back, a handler that another's `work` had just installed.
    static ONE_AT_A_TIME: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    // SAFETY: all zeroes is a valid `sigaction` and `stack_t`, and with a null new value each call only reads.
    let (actions, stack) = unsafe {
        let mut stack: libc::stack_t = mem::zeroed();
        libc::sigaltstack(ptr::null(), &mut stack);
        let current = |signal| {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            (signal, action)
        };
        ([SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(current), stack)
    };
    let result = work();
    // SAFETY: all of these were in force a moment ago.
    unsafe {
        actions.iter().for_each(|(signal, action)| _ = libc::sigaction(*signal, action, ptr::null_mut()));
        libc::sigaltstack(&stack, ptr::null_mut());
    }
    result
}
