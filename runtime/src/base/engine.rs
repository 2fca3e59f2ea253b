//! The state through which the threads of one PE wake each other and count their work.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, OnceLock};
use std::task::Wake;
use std::thread::Thread;

use lamellae_core::Transport;

use super::progress_thread::is_progress_thread;

/// What the program's threads have done since the progress thread's last tick, as bits of [`Engine::activity`].
pub(crate) const RAN_HANDLERS: u8 = 1;
pub(super) const DROVE_TRANSPORT: u8 = 2;

/// As a waker, it ends the sleep of every waiting thread.
pub(crate) struct Engine {
    pub(super) transport: Arc<dyn Transport>,
    /// Threads that have armed the transport or are asleep in it.
    pub(super) sleepers: AtomicUsize,
    /// Those of them that will run handlers when they wake, the progress thread apart.
    pub(super) handler_sleepers: AtomicUsize,
    /// Calls of the program's that have waited long enough to sleep.
    pub(crate) blocked_calls: AtomicUsize,
    pub(super) activity: AtomicU8,
    /// The progress thread is in a sleep of more than one tick, and has to be woken if there is something to flush.
    pub(super) is_parked: AtomicBool,
    /// The progress thread leaves the work to the program's threads for a tick, unless one [hands it over](Self::hand_over).
    pub(super) stands_by: AtomicBool,
    pub(super) progress_thread: OnceLock<Thread>,
    /// Counts its beginnings and ends of running handlers, so it is odd in between.
    pub(super) takeovers: AtomicU64,
    /// Units of work that quiescence waits for: frames, reference messages, dropped handles and tasks. Each is counted
    /// as created before whatever caused it is counted as finished.
    pub(crate) created: AtomicU64,
    pub(crate) finished: AtomicU64,
    /// The counted control messages that this PE has sent, less those that it has received.
    pub(crate) control_balance: AtomicU64,
    is_stirred: AtomicBool,
}

impl Engine {
    pub(super) fn new(transport: Arc<dyn Transport>) -> Self {
        let (sleepers, handler_sleepers, blocked_calls, activity, is_parked, progress_thread, created, finished) =
            Default::default();
        let (control_balance, is_stirred, takeovers, stands_by) = Default::default();
        Self {
            control_balance,
            is_stirred,
            takeovers,
            transport,
            sleepers,
            handler_sleepers,
            blocked_calls,
            activity,
            is_parked,
            stands_by,
            progress_thread,
            created,
            finished,
        }
    }

    /// Wakes the threads that are asleep, because something they may be waiting for has happened.
    #[inline]
    pub(crate) fn notify(&self) {
        fence(SeqCst);
        if self.sleepers.load(Relaxed) > 0 {
            self.transport.wake();
        }
    }

    #[inline]
    pub(crate) fn wake_progress_thread(&self) {
        if self.is_parked.load(SeqCst) && self.is_parked.swap(false, SeqCst) {
            self.progress_thread.get().inspect(|thread| thread.unpark());
            self.notify();
        }
    }

    /// For a thread that is about to compute, or to wait in another executor: has the progress thread take over now, whatever progress this one
    /// has lately made itself.
    pub(crate) fn hand_over(&self) {
        if self.activity.load(Relaxed) != 0 {
            self.activity.store(0, SeqCst);
        }
        if self.stands_by.load(SeqCst) && self.stands_by.swap(false, SeqCst) {
            self.progress_thread.get().inspect(|thread| thread.unpark());
        }
    }

    #[inline]
    pub(crate) fn note(&self, activity: u8) {
        if self.activity.load(Relaxed) & activity == 0 {
            self.note_anew(activity);
        }
    }

    /// The progress thread must not take the gets and atomics of its own handlers for the program's.
    #[cold]
    fn note_anew(&self, activity: u8) {
        if !is_progress_thread() {
            self.activity.fetch_or(activity, Relaxed);
        }
    }

    /// Notes that something has happened, or will by itself, so that the PE is in no deadlock now.
    #[inline(always)]
    pub(crate) fn stir(&self) {
        if !self.is_stirred.load(Relaxed) {
            self.is_stirred.store(true, Relaxed);
        }
    }

    /// Whether the PE has stirred since the last call.
    pub(crate) fn take_stir(&self) -> bool {
        self.is_stirred.swap(false, SeqCst)
    }

    /// Counts control messages that have been sent or, if `change` is negative, handled.
    #[inline]
    pub(crate) fn count_control(&self, change: i64) {
        self.stir();
        self.control_balance.fetch_add(change as u64, SeqCst);
    }

    #[inline]
    pub(crate) fn begin_work(&self) {
        self.created.fetch_add(1, SeqCst);
    }

    #[inline]
    pub(crate) fn finish_work(&self) {
        self.finished.fetch_add(1, SeqCst);
    }
}

impl Wake for Engine {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.stir();
        self.notify();
    }
}
