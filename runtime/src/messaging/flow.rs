//! Flow control at the sender: when a message has to wait for room, and when it may not be sent at all.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use lamellae_core::Pe;
use lamellae_core::backend::host_memory;
use parking_lot::Mutex;

use super::Messaging;
use crate::base::{
    Base, Engine, Mode, Progress, TaskKind, WaitPolicy, Wakeup, in_handler, is_only_locked, list_pes, may_wait,
};
use crate::error::ThinResult;
use crate::rendezvous::Account;
use crate::{Error, LogLevel, Result};

/// An application's send waits while the backlog is longer than this.
const BACKLOG_WINDOW: usize = 32 << 10;

/// Or while peers have yet to read more than this many staged bytes. Shared memory is fastest while they stay in the
/// cache, and a network while the next frame is ready before the last has crossed.
const STAGING_WINDOWS: [usize; 2] = [3 << 19, 5 << 19];

/// What may be queued before a send under a lock waits. It is too little to make the PE congested.
const LOCKED_WINDOW: usize = 512 << 10;

/// How long such a send waits for a queue that does not shrink, before it doubles the window; and, at the backlog limit,
/// before it fails.
const STANDSTILL: Duration = Duration::from_millis(50);
const LAST_STANDSTILL: Duration = Duration::from_secs(5);

/// How long threads that the program has left behind may go on sending before that is reported.
const LINGERING: Duration = Duration::from_secs(2);

pub(super) struct FlowControl {
    /// What may be queued before the sends of handlers fail.
    pub(super) handler_limit: usize,
    /// About how much of the queue handlers have sent, and is not replies. Each frame that they open counts as full, up to the queue's length.
    sent: AtomicUsize,
    /// The window of sends under a lock, if it has grown.
    widened: AtomicUsize,
    /// How many threads hold a lock and wait for room.
    locked_waiters: AtomicUsize,
    /// The program has returned on every PE.
    is_closing: AtomicBool,
    /// From this time on, a send by a thread that it has left behind is worth a warning, unless there has been one.
    warn_from: Mutex<Option<Duration>>,
}

impl FlowControl {
    /// Unless the program has set a limit, a host's PEs may fill a quarter of its memory.
    pub(super) fn new(base: &Base) -> Self {
        let share = host_memory() as usize / 4 / base.transport.hosts().neighbours(base.me).count();
        let handler_limit = base.settings.backlog_limit.max(if base.settings.is_backlog_limited { 0 } else { share });
        let (sent, widened, locked_waiters, is_closing, warn_from) = Default::default();
        Self { handler_limit, sent, widened, locked_waiters, is_closing, warn_from }
    }
}

/// A unit of work that the end of the job waits for, for as long as this lives.
pub(crate) struct Admission<'a>(&'a Engine);

impl Drop for Admission<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.finish_work();
    }
}

impl Messaging {
    /// From now on, work is [admitted](Self::admit) only on behalf of other work.
    pub(crate) fn close(&self) {
        *self.flow.warn_from.lock() = Some(self.base.transport.now() + LINGERING);
        self.flow.is_closing.store(true, SeqCst);
    }

    /// Counts new work, unless the job might end without it.
    ///
    /// While a handler or task is under way here, the job cannot end before it has seen the new count. Any thread is
    /// admitted then, because that handler may be waiting for it.
    #[inline(always)]
    pub(crate) fn admit(&self) -> Result<Admission<'_>> {
        let is_too_late = || self.flow.is_closing.load(SeqCst) && !self.admits_late();
        self.base.check()?;
        // Looking first keeps a thread that tries again and again from upsetting the counts for ever.
        if is_too_late() {
            return Err(Error::Closed);
        }
        self.base.engine.begin_work();
        let admission = Admission(&self.base.engine);
        if is_too_late() { Err(Error::Closed) } else { Ok(admission) }
    }

    #[cold]
    fn admits_late(&self) -> bool {
        if in_handler() {
            return true;
        }
        let is_admitted = self.inbox.is_running() || self.base.tasks.live(TaskKind::Work) > 0;
        if is_admitted && self.flow.warn_from.lock().take_if(|from| self.base.transport.now() >= *from).is_some() {
            let text = format!(
                "PE {}: the program has returned, but the job goes on while its other threads or tasks keep handlers busy; stop \
                 them first, or if they serve the handlers, call `quiesce`",
                self.base.me
            );
            self.base.settings.log.log(LogLevel::Warn, &text);
        }
        is_admitted
    }

    /// Counts work that follows from work that is still counted.
    pub(super) fn follow_up(&self) -> Admission<'_> {
        self.base.engine.begin_work();
        Admission(&self.base.engine)
    }

    /// Whether a message that this thread sends now goes to a PE that has asked for a pause.
    #[inline]
    pub(super) fn ignores_pause(&self, pe: Pe) -> bool {
        self.suspended.is_paused_by(Some(pe)) && pe != self.base.me && !may_wait()
    }

    /// The bytes that this PE has sent, and that the next hop has had no room for.
    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.base.sends.backlog() + self.routing.backlog()
    }

    #[inline]
    fn has_room(&self) -> bool {
        let staged = self.rendezvous.unread_frames();
        self.backlog() <= BACKLOG_WINDOW && staged <= STAGING_WINDOWS[usize::from(!self.base.all_mapped())]
    }

    /// What counts against the backlog limit.
    #[inline]
    pub(super) fn queued(&self) -> usize {
        self.backlog() + self.rendezvous.unread(Account::Unwaited)
    }

    /// Waits until `pe`, or with `None` every PE, takes messages again, and there is room to queue one.
    #[inline]
    pub(crate) fn ensure_room(&self, rt: &impl Progress, pe: Option<Pe>) -> ThinResult<()> {
        if self.suspended.is_paused_by(pe) {
            self.sit_out_pause(rt, pe)?;
        }
        self.ensure_window(rt)
    }

    /// A sender that must not wait goes ahead.
    #[cold]
    fn sit_out_pause(&self, rt: &impl Progress, pe: Option<Pe>) -> Result<()> {
        // As in `make_room`.
        self.thread()?;
        let mode = match () {
            () if may_wait() => Mode::Handlers,
            () if self.may_wait_under_lock() => Mode::Transport,
            () => return Ok(()),
        };
        let who = || pe.map_or("another PE".into(), |pe| format!("PE {pe}"));
        let describe = || format!("for room to send to {}, whose suspended handlers hold all that they may", who());
        let is_over = || Ok((!self.suspended.is_paused_by(pe)).then_some(()));
        let is_locked = usize::from(mode == Mode::Transport);
        self.flow.locked_waiters.fetch_add(is_locked, Relaxed);
        let resumed = rt.block(mode, Some("send"), rt.until(Wakeup::Transport, describe, is_over));
        self.flow.locked_waiters.fetch_sub(is_locked, Relaxed);
        resumed
    }

    /// In a simulation there is no other thread to run handlers meanwhile.
    fn may_wait_under_lock(&self) -> bool {
        is_only_locked() && self.base.wait_policy() != WaitPolicy::Sleep
    }

    #[inline]
    pub(super) fn ensure_window(&self, rt: &impl Progress) -> ThinResult<()> {
        if self.has_room() { Ok(()) } else { self.make_room(rt) }
    }

    /// Waits for room, receiving meanwhile. A sender that must not wait goes ahead, up to the limit.
    #[cold]
    fn make_room(&self, rt: &impl Progress) -> ThinResult<()> {
        // Inside a handler, a thread could no longer tell which outbox it should have.
        self.thread()?;
        if may_wait() {
            let mut stuck_since = None;
            let has_room = || Ok((self.has_room() || self.is_stuck_behind_handler(&mut stuck_since)).then_some(()));
            return Ok(rt.block(
                Mode::Handlers,
                Some("send"),
                rt.until(Wakeup::Poll, || self.describe_crowding(), has_room),
            )?);
        }
        rt.progress(Mode::Transport)?;
        if self.may_wait_under_lock() {
            return Ok(self.make_room_under_lock(rt)?);
        }
        let (queued, limit) = (self.queued(), self.flow.handler_limit);
        self.flow.sent.update(Relaxed, Relaxed, |sent| queued.min(sent + self.max_frame));
        if queued > limit { Err(Error::BacklogFull { limit }.into()) } else { Ok(()) }
    }

    /// Replies may fill half of the backlog limit, beside what handlers have sent, as far as that leaves as much for more sends.
    #[inline]
    pub(super) fn has_room_for_replies(&self) -> bool {
        let (FlowControl { handler_limit, sent, .. }, queued) = (&self.flow, self.queued());
        let half = self.base.settings.backlog_limit / 2;
        let before = sent.load(Relaxed);
        if queued < before {
            sent.store(queued, Relaxed);
        }
        queued <= (half + before).min(handler_limit - half)
    }

    /// A handler that waits for this thread keeps its PE from reading, and the same may be true of the peer. So while one
    /// runs and the queue stands still, a send goes ahead now and then. `since` has the count of drained messages and the time.
    fn is_stuck_behind_handler(&self, since: &mut Option<(u64, Duration)>) -> bool {
        let (drained, waiting) =
            (self.base.sends.drained.load(Relaxed), self.queued() + self.rendezvous.unread(Account::Waited));
        if !self.inbox.is_running() || waiting > self.base.settings.backlog_limit / 2 {
            *since = None;
            return false;
        }
        since.take_if(|since| since.0 != drained);
        let now = self.base.transport.now();
        now - since.get_or_insert((drained, now)).1 >= STANDSTILL / 10
    }

    fn describe_crowding(&self) -> String {
        let direct = Some(self.base.sends.congested()).filter(|pes| !pes.is_empty());
        match direct.map(|pes| list_pes(&pes)).or_else(|| self.routing.describe_backlog()) {
            Some(targets) => format!("for room to send to {targets}"),
            None => "for other PEs to read its large messages".into(),
        }
    }

    /// Waits without running handlers, which the progress thread does instead. If one of them needs this thread's lock, the
    /// queue may stand still until the lock is free. So a standstill widens the window, up to the limit.
    fn make_room_under_lock(&self, rt: &impl Progress) -> Result<()> {
        let (FlowControl { widened, locked_waiters, .. }, limit) = (&self.flow, self.base.settings.backlog_limit);
        if self.queued() <= LOCKED_WINDOW.min(limit) {
            widened.store(0, Relaxed);
            return Ok(());
        }
        loop {
            let window = widened.load(Relaxed).max(LOCKED_WINDOW).min(limit);
            if self.queued() <= window {
                return Ok(());
            }
            locked_waiters.fetch_add(1, Relaxed);
            let has_shrunk = self.shrinks_to(rt, window, if window < limit { STANDSTILL } else { LAST_STANDSTILL });
            locked_waiters.fetch_sub(1, Relaxed);
            if has_shrunk? {
                widened.store(window - window / 16, Relaxed);
                return Ok(());
            }
            if window == limit {
                return Err(Error::BacklogFull { limit });
            }
            widened.store(2 * window, Relaxed);
        }
    }

    /// Waits until at most `window` is queued, or returns `false` once the queue has not shrunk for `patience`.
    fn shrinks_to(&self, rt: &impl Progress, window: usize, patience: Duration) -> Result<bool> {
        let (mut least, mut since) = (usize::MAX, Duration::ZERO);
        let outcome = || {
            let (queued, now) = (self.queued(), self.base.transport.now());
            if queued < least {
                (least, since) = (queued, now);
            }
            Ok((queued <= window || now - since >= patience).then_some(queued <= window))
        };
        rt.block(Mode::Transport, Some("send"), rt.until(Wakeup::Poll, || self.describe_crowding(), outcome))
    }

    /// Whether a thread that holds a lock is waiting for room, and so for handlers to go on.
    pub(crate) fn has_locked_waiters(&self) -> bool {
        self.flow.locked_waiters.load(Relaxed) > 0
    }
}
