//! Flow control at the sender: when a message has to wait for room, and when it may not be sent at all.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use crate::error::ThinResult;
use crate::progress::{Cue, Duty, Mode, Patience, in_handler, is_only_locked, may_wait};
use crate::runtime::Runtime;
use crate::staging::Account;
use crate::team::list_pes;
use crate::{Error, Result};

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

#[derive(Default)]
pub(super) struct FlowControl {
    /// The window of sends under a lock, if it has grown.
    widened: AtomicUsize,
    /// How many threads hold a lock and wait for room.
    locked_waiters: AtomicUsize,
    /// The program has returned on every PE.
    is_closing: AtomicBool,
}

/// A unit of work that the end of the job waits for, for as long as this lives.
pub(crate) struct Admission<'a>(&'a Runtime);

impl Drop for Admission<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.engine.finish_work();
    }
}

impl Runtime {
    /// From now on, work is [admitted](Self::admit) only on behalf of other work.
    pub(super) fn close(&self) {
        self.ams.flow.is_closing.store(true, SeqCst);
    }

    /// Counts new work, unless the job might end without it.
    ///
    /// While a handler or task is under way here, the job cannot end before it has seen the new count. Any thread is
    /// admitted then, because that handler may be waiting for it.
    #[inline]
    pub(crate) fn admit(&self) -> Result<Admission<'_>> {
        let is_too_late = || {
            self.ams.flow.is_closing.load(SeqCst)
                && !(in_handler() || self.ams.inbox.is_running() || self.tasks.live(Duty::Work) > 0)
        };
        self.engine.check()?;
        // Looking first keeps a thread that tries again and again from upsetting the counts for ever.
        if is_too_late() {
            return Err(Error::Closed);
        }
        self.engine.begin_work();
        Some(Admission(self)).filter(|_| !is_too_late()).ok_or(Error::Closed)
    }

    #[inline]
    fn has_room(&self) -> bool {
        let staged = self.staging.unread(Account::Waited) + self.staging.unread(Account::Unwaited);
        self.post.backlog() <= BACKLOG_WINDOW && staged <= STAGING_WINDOWS[usize::from(!self.all_mapped())]
    }

    /// What counts against the backlog limit.
    #[inline]
    pub(super) fn queued(&self) -> usize {
        self.post.backlog() + self.staging.unread(Account::Unwaited)
    }

    #[inline]
    pub(crate) fn ensure_room(&self) -> ThinResult<()> {
        if self.has_room() { Ok(()) } else { self.make_room() }
    }

    /// Waits for room, receiving meanwhile. A sender that must not wait goes ahead, up to the limit.
    #[cold]
    fn make_room(&self) -> ThinResult<()> {
        if may_wait() {
            let room = self.until(Cue::Look, || self.describe_crowding(), || Ok(self.has_room().then_some(())));
            return Ok(self.block(Mode::Handlers, Some("send"), room)?);
        }
        self.progress(Mode::Transport)?;
        // In a simulation there is no other thread to run handlers meanwhile.
        if is_only_locked() && self.patience() != Patience::Sleep {
            return Ok(self.make_room_under_lock()?);
        }
        let limit = self.settings.backlog_limit;
        if self.queued() > limit { Err(Error::BacklogFull { limit }.into()) } else { Ok(()) }
    }

    fn describe_crowding(&self) -> String {
        match &self.post.congested()[..] {
            [] => "for other PEs to read its large messages".into(),
            pes => format!("for room to send to {}", list_pes(pes)),
        }
    }

    /// Waits without running handlers, which the service thread does instead. If one of them needs this thread's lock, the
    /// queue may stand still until the lock is free. So a standstill widens the window, up to the limit.
    fn make_room_under_lock(&self) -> Result<()> {
        let (FlowControl { widened, locked_waiters, .. }, limit) = (&self.ams.flow, self.settings.backlog_limit);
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
            let has_shrunk = self.shrinks_to(window, if window < limit { STANDSTILL } else { LAST_STANDSTILL });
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
    fn shrinks_to(&self, window: usize, patience: Duration) -> Result<bool> {
        let (mut least, mut since) = (usize::MAX, Duration::ZERO);
        let outcome = || {
            let (queued, now) = (self.queued(), self.transport.now());
            if queued < least {
                (least, since) = (queued, now);
            }
            Ok((queued <= window || now - since >= patience).then_some(queued <= window))
        };
        self.block(Mode::Transport, Some("send"), self.until(Cue::Look, || self.describe_crowding(), outcome))
    }

    /// Whether a thread that holds a lock is waiting for room, and so for handlers to go on.
    pub(crate) fn has_locked_waiters(&self) -> bool {
        self.ams.flow.locked_waiters.load(Relaxed) > 0
    }
}
