//! What the kernel says of this process's threads: whether one that is not waiting in the runtime could ever act by itself.
//!
//! One that waits with no time-out on a futex that is private to the process can be woken only by another of its threads, or
//! by a signal's handler. That is how locks, channels, joins and idle pools wait. Whatever cannot be read counts as active.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::fs::{read_dir, read_to_string};

use parking_lot::Mutex;

use super::reactor;

/// The kernel's id of a thread.
pub(crate) type Tid = i32;

pub(crate) fn own_tid() -> Tid {
    rustix::thread::gettid().as_raw_pid()
}

/// A new thread inherits its maker's name. This is that of one which is loading a network library.
const LOADING: &CStr = c"lamellae-net";

/// The threads that were started meanwhile.
static LIBRARIES: Mutex<BTreeSet<Tid>> = Mutex::new(BTreeSet::new());

/// The threads that a job accounts for, each with the job's number.
static ENROLLED: Mutex<Vec<(Tid, u64)>> = Mutex::new(Vec::new());

/// A mask of the signals that come only from a fault, and of the two that the C library sends among threads.
const HARMLESS_SIGNALS: u64 =
    (1 << libc::SIGILL | 1 << libc::SIGABRT | 1 << libc::SIGBUS | 1 << libc::SIGFPE | 1 << libc::SIGSEGV | 3 << 32)
        >> 1;

/// While this lives, the thread that made it is left out of its job's [`Others`].
pub(crate) struct Enrolled(pub(super) Tid, u64);

impl Enrolled {
    pub(crate) fn new(job: u64) -> Self {
        ENROLLED.lock().push((own_tid(), job));
        Self(own_tid(), job)
    }
}

impl Drop for Enrolled {
    fn drop(&mut self) {
        let mut enrolled = ENROLLED.lock();
        enrolled.iter().position(|entry| *entry == (self.0, self.1)).map(|index| enrolled.swap_remove(index));
    }
}

/// Runs `start`, whose new threads then get no signal but those of faults. The rest are left to the program's own threads,
/// which may have blocked one in order to wait for it.
pub(crate) fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    struct Restore(libc::sigset_t);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: a mask that the call gave.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
        }
    }

    // SAFETY: all zeroes is a valid set.
    let _restore = unsafe {
        let (mut blocked, mut earlier) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut blocked);
        for fault in [libc::SIGILL, libc::SIGTRAP, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV, libc::SIGSYS] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut earlier);
        Restore(earlier)
    };
    start()
}

/// Runs `open`, and takes the threads that it starts for a library's, which run none of the program.
pub(crate) fn loading_library<T>(open: impl FnOnce() -> T) -> T {
    let (name, threads) = (rustix::thread::name(), all());
    let _ = rustix::thread::set_name(LOADING);
    let opened = without_signals(open);
    let _ = name.and_then(|name| rustix::thread::set_name(&name));
    LIBRARIES.lock().extend(all().zip(threads).into_iter().flat_map(|(after, before)| &after - &before));
    opened
}

fn all() -> Option<BTreeSet<Tid>> {
    read_dir("/proc/self/task").ok()?.map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect()
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()))
}

fn caught_signals() -> u64 {
    let read = || u64::from_str_radix(field(&read_to_string("/proc/self/status").ok()?, "SigCgt:")?, 16).ok();
    read().unwrap_or(u64::MAX)
}

/// The threads that a PE cannot question, if all of them are blocked for good. If two of these are equal, none ran between.
#[derive(Default, PartialEq)]
pub(crate) struct Others {
    /// The id and name of each, and how often it has gone to sleep.
    pub(crate) blocked: Vec<(Tid, String, u64)>,
    /// Whether other PEs of the job have threads in this process.
    pub(crate) has_neighbours: bool,
}

impl Others {
    /// `None` if a thread could act. `own` are those that the PE has enrolled in `job`.
    pub(crate) fn look(job: u64, own: &[Tid]) -> Option<Self> {
        let (threads, mut others) = (all()?, Self::default());
        for &tid in threads.iter().filter(|tid| !own.contains(tid)) {
            if ENROLLED.lock().contains(&(tid, job)) {
                others.has_neighbours = true;
                continue;
            }
            let read = |file| read_to_string(format!("/proc/self/task/{tid}/{file}")).ok();
            // The program may have started a thread of its own while a library was loading. UCX calls its one `async`.
            let has_library_name =
                || read("comm").is_some_and(|name| name == "async\n" || name.starts_with("lamellae-"));
            if LIBRARIES.lock().contains(&tid) && has_library_name() {
                continue;
            }
            let status = is_blocked(tid, &read("syscall")?, &threads)?.then(|| read("status"))??;
            let sleeps = field(&status, "voluntary_ctxt_switches:")?.parse().ok()?;
            others.blocked.push((tid, field(&status, "Name:")?.into(), sleeps));
        }
        let may_be_signalled = || caught_signals() & !HARMLESS_SIGNALS != 0;
        (others.blocked.is_empty() || !may_be_signalled()).then_some(others)
    }
}

/// `call` has the number of the system call that thread `tid` is in, and then its arguments.
fn is_blocked(tid: Tid, call: &str, threads: &BTreeSet<Tid>) -> Option<bool> {
    let mut words = call.split_whitespace();
    let number: libc::c_long = words.next()?.parse().ok()?;
    let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let (first, operation, value, timeout) = (argument()?, argument()? as i32, argument()? as Tid, argument()?);
    if number == libc::SYS_futex {
        let is_wait = [libc::FUTEX_WAIT, libc::FUTEX_WAIT_BITSET].contains(&(operation & libc::FUTEX_CMD_MASK));
        // A join waits on a word that the kernel clears, which holds the other thread's id.
        let is_private = operation & libc::FUTEX_PRIVATE_FLAG != 0 || threads.contains(&value);
        return Some(is_wait && is_private && timeout == 0);
    }
    // Tokio waits in `epoll`, with no time-out if it has no timer. Its own two descriptors have the tokens 0 and 1.
    let watched = (reactor::parked_thread() == tid && timeout as i32 == -1)
        .then(|| read_to_string(format!("/proc/self/fdinfo/{first}")).ok())??;
    let mut tokens = watched.split("data:").skip(1).map(|rest| rest.split_whitespace().next()).peekable();
    Some(tokens.peek().is_some() && tokens.all(|token| matches!(token, Some("0" | "1"))))
}
