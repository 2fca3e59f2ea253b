//! The ends of a job other than `shmem_finalize`: a failed call, `shmem_global_exit`, and a return from `main`.

use std::ffi::{c_int, c_void};
use std::fmt::Display;
use std::io::Write;
use std::pin::Pin;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use lamellae::{Am, World};
use serde::{Deserialize, Serialize};

use crate::call::Call;
use crate::job::Job;

/// How long `shmem_global_exit` waits for the other PEs to flush their output.
const PATIENCE: Duration = Duration::from_secs(1);

/// The status that this PE has passed to `shmem_global_exit`, and the thread that did.
static OWN_EXIT: OnceLock<(c_int, libc::pthread_t)> = OnceLock::new();

/// Some PE has called `shmem_global_exit`, so a failure here only follows from that.
static IS_DOOMED: AtomicBool = AtomicBool::new(false);

/// The process that is the PE. A forked child has another id, and exits as it likes.
static PROCESS: AtomicU32 = AtomicU32::new(0);

unsafe extern "C" {
    safe fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    static stdout: *mut libc::FILE;
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: it has no conditions.
    unsafe { libc::pthread_self() }
}

/// Whether this PE is running its exit handlers for `shmem_global_exit`.
pub(crate) fn is_under_way() -> bool {
    OWN_EXIT.get().is_some()
}

/// Standard output comes first, because another thread may hold some other stream for good.
fn flush_streams() {
    // SAFETY: the C library's own stream, and then all of them.
    unsafe { (libc::fflush(stdout), libc::fflush(null_mut())) };
}

fn wait_to_be_ended() -> ! {
    loop {
        std::thread::sleep(PATIENCE);
    }
}

/// Ends the job because the routine `name` has failed.
#[cold]
pub(crate) fn fail(name: &str, cause: &dyn Display) -> ! {
    if OWN_EXIT.get().is_some_and(|&(_, thread)| thread == this_thread()) {
        lamellae_unload();
    }
    if IS_DOOMED.load(Relaxed) {
        std::thread::sleep(2 * PATIENCE);
    }
    // SAFETY: the C library's own stream.
    unsafe { libc::fflush(stdout) };
    let message = format!("`{name}`: {cause}");
    if let Some(job) = Job::get() {
        job.world.fail(&message);
    }
    let _ = std::io::stderr().write_all(format!("lamellae: {message}\n").as_bytes());
    // SAFETY: ending the process at once is always sound.
    unsafe { libc::_exit(1) }
}

/// Has a program that exits with status 0 finalize first, as `start_pes` requires and many other programs expect.
pub(crate) fn finalize_at_exit() {
    extern "C" fn exiting(status: c_int, _: *mut c_void) {
        if status == 0 && PROCESS.load(Relaxed) == std::process::id() {
            Job::finish("exit");
        }
    }
    PROCESS.store(std::process::id(), Relaxed);
    on_exit(exiting, null_mut());
}

/// Tells a PE that the job is about to be ended.
#[derive(Serialize, Deserialize)]
struct Flush;

impl Am for Flush {
    type Output = ();

    async fn run(self, _: &World) {
        IS_DOOMED.store(true, Relaxed);
        flush_streams();
    }
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_global_exit(status: c_int, call: &Call) -> ! {
    match OWN_EXIT.set((status, this_thread())) {
        Err((_, thread)) if OWN_EXIT.get().is_some_and(|first| first.1 != thread) => wait_to_be_ended(),
        Err(_) => lamellae_unload(),
        Ok(()) => IS_DOOMED.store(true, Relaxed),
    }
    if Job::get().is_none() {
        // SAFETY: an ordinary exit. A launcher ends the other PEs, if they still need this one.
        unsafe { libc::exit(status) }
    }
    call.run(|Job { world, .. }| {
        let others = (0..world.num_pes()).filter(|&pe| pe != world.my_pe());
        let (mut answers, deadline) =
            (Vec::from_iter(others.map(|pe| world.call_async(pe, Flush))), Instant::now() + PATIENCE);
        while !answers.is_empty() && Instant::now() < deadline && world.poll().is_ok() {
            answers.retain_mut(|answer| Pin::new(answer).poll(&mut Context::from_waker(Waker::noop())).is_pending());
            std::thread::sleep(Duration::from_micros(100));
        }
        std::mem::forget(answers);
        Ok(())
    });
    // SAFETY: this runs the program's exit handlers and destructors, and then `lamellae_unload`, which gives the true status.
    // To the handlers it must not look like the success of a PE that has finished.
    unsafe { libc::exit(if status as u8 == 0 { 1 } else { status }) }
}

/// The library's destructor. It completes a `shmem_global_exit`, if one is under way.
#[unsafe(no_mangle)]
extern "C" fn lamellae_unload() {
    let (Some(&(status, _)), Some(Job { world, .. })) = (OWN_EXIT.get(), Job::get()) else { return };
    flush_streams();
    let message = format!("PE {} called `shmem_global_exit` with status {status}", world.my_pe());
    world.abort(status as u8, if status == 0 { "" } else { &message });
}
