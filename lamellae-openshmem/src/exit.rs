//! The ends of a job other than `shmem_finalize`: a failed call, `shmem_global_exit`, and a return from `main`.

use std::ffi::{c_int, c_void};
use std::fmt::Display;
use std::pin::Pin;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use lamellae::{Am, World, WorldGuard};
use lamellae_core::backend::print_line;
use serde::{Deserialize, Serialize};

use crate::call::Uncancelled;
use crate::job::Job;

/// How long `shmem_global_exit` waits for the other PEs to flush their output.
const PATIENCE: Duration = Duration::from_secs(1);

/// This PE's call of `shmem_global_exit`.
struct Exit {
    status: c_int,
    thread: libc::pthread_t,
    job: Option<&'static Job>,
}

static OWN_EXIT: OnceLock<Exit> = OnceLock::new();

/// Some PE has called `shmem_global_exit`, so a failure here only follows from that.
static IS_DOOMED: AtomicBool = AtomicBool::new(false);

/// The process is exiting, with status 0.
static IS_CLEAN_EXIT: AtomicBool = AtomicBool::new(false);

/// The process that is the PE. A forked child has another id, and exits as it likes.
static PROCESS: AtomicU32 = AtomicU32::new(0);

unsafe extern "C" {
    safe fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn fcloseall() -> c_int;
    static stdout: *mut libc::FILE;
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: it has no conditions.
    unsafe { libc::pthread_self() }
}

/// Whether this process has been a PE, and is not just a forked child of one.
pub(crate) fn is_pe() -> bool {
    PROCESS.load(Relaxed) == std::process::id()
}

/// Flushes as `exit` does. A thread that is waiting for input holds its stream for good, which some versions of the C library
/// wait for. So this gives up in time, and standard output comes first.
fn flush_streams() {
    let (flushing, flushed) = std::sync::mpsc::channel::<()>();
    let flush = move || {
        // SAFETY: the C library's own stream, and then all of them, which glibc leaves open and unbuffered.
        unsafe { (libc::fflush(stdout), fcloseall()) };
        drop(flushing);
    };
    let _ = std::thread::Builder::new().spawn(flush).map(|_| flushed.recv_timeout(PATIENCE / 2));
}

/// For a call during this PE's `shmem_global_exit`, whose exit handlers could only wait for PEs that will not come.
fn join_own_exit() {
    match OWN_EXIT.get() {
        Some(exit) if exit.thread == this_thread() => lamellae_unload(),
        Some(_) => loop {
            std::thread::sleep(PATIENCE);
        },
        None => {}
    }
}

/// Ends the job because the routine `name` has failed.
#[cold]
pub(crate) fn fail(name: &str, cause: &dyn Display) -> ! {
    let _uncancelled = Uncancelled::new();
    join_own_exit();
    if IS_DOOMED.load(Relaxed) {
        std::thread::sleep(2 * PATIENCE);
    }
    // SAFETY: the C library's own stream.
    unsafe { libc::fflush(stdout) };
    let message = format!("`{name}`: {cause}");
    if let Some(job) = Job::get() {
        job.world.fail(&message);
    }
    print_line(&format!("lamellae: {message}"));
    // SAFETY: ending the process at once is always sound.
    unsafe { libc::_exit(1) }
}

/// Has a program that exits with status 0 finalize, as `start_pes` requires and many other programs expect. That is left to
/// the library's destructor, so that the program's own exit handlers can still use it.
pub(crate) fn finalize_at_exit(world: &WorldGuard) {
    extern "C" fn exiting(status: c_int, _: *mut c_void) {
        IS_CLEAN_EXIT.store(status == 0, Relaxed);
    }
    PROCESS.store(std::process::id(), Relaxed);
    on_exit(exiting, null_mut());
    world.allow_exit();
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
extern "C" fn lamellae_global_exit(status: c_int) -> ! {
    let _uncancelled = Uncancelled::new();
    join_own_exit();
    let exit = OWN_EXIT.get_or_init(|| Exit { status, thread: this_thread(), job: Job::withdraw() });
    if exit.thread != this_thread() {
        join_own_exit();
    }
    if let Some(Job { world, .. }) = exit.job {
        let others = (0..world.num_pes()).filter(|&pe| pe != world.my_pe());
        let (mut answers, deadline) =
            (Vec::from_iter(others.map(|pe| world.call_async(pe, Flush))), Instant::now() + PATIENCE);
        while !answers.is_empty() && Instant::now() < deadline && world.poll().is_ok() {
            answers.retain_mut(|answer| Pin::new(answer).poll(&mut Context::from_waker(Waker::noop())).is_pending());
            std::thread::sleep(Duration::from_micros(100));
        }
        std::mem::forget(answers);
    }
    // SAFETY: an ordinary exit. It runs the program's handlers and destructors, and then `lamellae_unload`.
    unsafe { libc::exit(status) }
}

/// The library's destructor. It completes a `shmem_global_exit`, or finalizes for a program that has not.
#[unsafe(no_mangle)]
extern "C" fn lamellae_unload() {
    let _uncancelled = Uncancelled::new();
    if !is_pe() {
        return;
    }
    if let Some(&Exit { status, job: Some(Job { world, .. }), .. }) = OWN_EXIT.get() {
        flush_streams();
        let message = format!("PE {} called `shmem_global_exit` with status {status}", world.my_pe());
        world.abort(status as u8, if status == 0 { "" } else { &message });
    }
    if IS_CLEAN_EXIT.load(Relaxed) {
        Job::finish("exit");
    }
}
