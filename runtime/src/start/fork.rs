//! Keeping a forked child out of its parent's job.
//!
//! The child shares the job's queues, heaps and connections, and has copies of the state that says how far they have been
//! used. So in the child every job has ended, and nothing there tells the transport or the launcher so.

use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};

use lamellae_core::backend::print_line;

use super::life::Cause;
use crate::base::{Base, panic_message};

/// The standard library's lock is one word, so the child can release it whoever else was waiting.
static JOBS: Mutex<Vec<Weak<Base>>> = Mutex::new(Vec::new());

type Jobs = MutexGuard<'static, Vec<Weak<Base>>>;

thread_local! {
    /// The lock, while this thread forks.
    static FORKING: Cell<Option<Jobs>> = const { Cell::new(None) };
}

fn jobs() -> Jobs {
    JOBS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has `job` end in any child that this process forks.
pub(super) fn watch(job: &Arc<Base>) {
    extern "C" fn before() {
        let _ = FORKING.try_with(|forking| forking.set(Some(jobs())));
    }
    extern "C" fn in_parent() {
        let _ = FORKING.try_with(Cell::take);
    }
    extern "C" fn in_child() {
        let Ok(Some(jobs)) = FORKING.try_with(Cell::take) else { return };
        jobs.iter().filter_map(Weak::upgrade).for_each(|job| job.end_in_child());
        crate::base::forget_thread_caches();
    }

    static HANDLERS: Once = Once::new();
    // SAFETY: in the child, the handler only writes atomics and thread-local variables, and releases its own lock.
    HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
    let mut jobs = jobs();
    jobs.retain(|job| job.strong_count() > 0);
    jobs.push(Arc::downgrade(job));
}

/// Ends a child that has left the job's closure. What follows there is the parent's to do.
pub(super) fn exit_child<E>(pe: usize, failure: Option<&Cause<E>>) -> ! {
    let (status, what) = match failure {
        None => (0, String::new()),
        Some(Cause::Error(_)) => (1, "returned an error; it cannot use Lamellae".into()),
        Some(Cause::Panic(panic)) => (101, format!("panicked: {}", panic_message(&**panic))),
    };
    if status != 0 {
        print_line(&format!("lamellae: a forked child of PE {pe} {what}"));
    }
    // SAFETY: ending the process without the exit handlers of the parent's libraries is always sound.
    unsafe { libc::_exit(status) }
}
