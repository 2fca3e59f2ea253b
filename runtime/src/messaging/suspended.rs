//! Flow control at the receiver, for handlers that have suspended or have yet to start, and for what handlers have sent.
//!
//! Their PE cannot stop reading, because they may be waiting for a later message. So once they hold more memory than a
//! *window*, it tells its senders to pause, and goes on reading. A pause stops the sends of a program's threads. Replies
//! and blocking calls go on. So do handlers' sends, but those count against their own PE's window, which passes the pause
//! on to whoever is behind them.
//!
//! The message that the handlers wait for may be behind the pause too. So while none finishes, the window widens: quickly
//! if this PE's program is waiting as well, slowly if it is computing and may yet release them, and never past a limit.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use lamellae_core::Pe;
use parking_lot::Mutex;

use super::Messaging;
use crate::base::{Base, unknown_kind};
use crate::codec::take;
use crate::error::ThinResult;
use crate::rendezvous::Account;
use crate::routing::Cargo;
use crate::{Error, Result};

/// Each of these carries a serial number, because control messages may overtake each other.
const RESUME: u8 = 0;
const PAUSE: u8 = 1;

/// About what a handler costs beyond its future and its message: its task, and the operation that it awaits.
const OVERHEAD: usize = 512;

/// How long nothing may finish before the first window widens, if the program is waiting and if it is not. A wider
/// window takes longer, in proportion.
const STANDSTILL: [Duration; 2] = [Duration::from_millis(25), Duration::from_millis(500)];

/// How long the load may fail to fall while many handlers are finishing, as it does while the frames that were on their way arrive.
const BUSY_STANDSTILL: Duration = Duration::from_secs(2);

/// How long a waiting program lets nothing finish at the limit, before it ends the job.
const LAST_STANDSTILL: Duration = Duration::from_secs(30);

pub(super) struct Suspended {
    /// What this PE's unfinished handlers hold, in bytes.
    held: AtomicUsize,
    /// What those that have finished held, since it was last busy.
    finished: AtomicUsize,
    /// What its handlers have sent to PEs that have paused it. Each that resumes takes an equal share off.
    relayed: AtomicUsize,
    first_window: usize,
    window: AtomicUsize,
    limit: usize,
    has_paused_any: AtomicBool,
    paused: Mutex<Paused>,
    /// The latest message from each PE: its serial number, with its kind as the lowest bit.
    heard: Box<[AtomicU64]>,
    /// How many of those are pauses.
    pauses: AtomicUsize,
}

#[derive(Default)]
struct Paused {
    senders: BTreeSet<Pe>,
    serial: u64,
    /// The lowest load since they were paused, and when it was reached.
    lowest: (usize, Duration),
    /// The last time at which many handlers had just finished.
    was_busy: Duration,
    /// The last time at which the program was seen not to be waiting.
    was_active: Duration,
}

impl Suspended {
    pub(super) fn new(base: &Base) -> Self {
        let backlog_limit = base.settings.backlog_limit;
        let (first_window, limit) = ((backlog_limit / 4).max(1 << 20), backlog_limit.saturating_mul(4).max(1 << 30));
        let (held, finished, relayed, has_paused_any, paused, pauses) = Default::default();
        let heard = (0..base.pes).map(|_| AtomicU64::new(0)).collect();
        Self {
            held,
            finished,
            relayed,
            first_window,
            window: first_window.into(),
            limit,
            has_paused_any,
            paused,
            heard,
            pauses,
        }
    }

    #[inline]
    pub(super) fn has_paused_any(&self) -> bool {
        self.has_paused_any.load(Relaxed)
    }

    /// Whether `pe`, or with `None` any PE, has asked this one to pause.
    #[inline]
    pub(super) fn is_paused_by(&self, pe: Option<Pe>) -> bool {
        self.pauses.load(Relaxed) != 0 && pe.is_none_or(|pe| self.heard[pe].load(Relaxed) & 1 == u64::from(PAUSE))
    }

    /// Counts a frame that went to a PE in spite of its pause.
    pub(super) fn relay(&self, records: u64, len: usize) {
        if self.is_paused_by(None) {
            self.relayed.fetch_add(len + records as usize * OVERHEAD, Relaxed);
        }
    }

    /// Whether so many handlers are unfinished that the order in which more start matters.
    #[inline]
    pub(super) fn is_crowded(&self) -> bool {
        self.held.load(Relaxed) > 1 << 20
    }

    pub(super) fn receive(&self, from: Pe, kind: u8, mut body: &[u8]) -> Result<()> {
        if kind > PAUSE {
            return Err(unknown_kind(kind));
        }
        let new = take::<u64>(&mut body)? << 1 | u64::from(kind);
        let _one_at_a_time = self.paused.lock();
        let old = self.heard[from].fetch_max(new, Relaxed);
        let before = self.pauses.load(Relaxed);
        let after = before + (new.max(old) & 1) as usize - (old & 1) as usize;
        self.pauses.store(after, Relaxed);
        if after < before {
            self.relayed.update(Relaxed, Relaxed, |relayed| relayed / before * after);
        }
        Ok(())
    }
}

impl Messaging {
    /// What counts against the window. Unsent messages weigh more, because a sender that is paused for them soon goes on.
    #[inline]
    fn load(&self) -> usize {
        let unsent = 16 * self.backlog() + 4 * self.rendezvous.unread(Account::Unwaited);
        self.suspended.held.load(Relaxed) + self.suspended.relayed.load(Relaxed) + unsent
    }

    /// Counts a handler whose future and message take `bytes`, until it is [released](Self::release). Handlers' own sends
    /// are never paused, so they can overrun the limit, which is an error.
    pub(crate) fn charge(&self, bytes: usize) -> Result<()> {
        let Suspended { held, limit, .. } = &self.suspended;
        let is_within = held.fetch_add(bytes + OVERHEAD, Relaxed) <= limit + limit / 4;
        if is_within { Ok(()) } else { Err(Error::TooManySuspended { pe: self.base.me, limit: *limit }) }
    }

    pub(crate) fn release(&self, bytes: usize) {
        self.suspended.held.fetch_sub(bytes + OVERHEAD, Relaxed);
        if self.suspended.has_paused_any() {
            self.suspended.finished.fetch_add(bytes + OVERHEAD, Relaxed);
        }
    }

    /// For a frame of `sender` that has been handled.
    #[inline(always)]
    pub(super) fn pause_if_full(&self, sender: Pe) -> ThinResult<()> {
        let (Suspended { first_window, window, .. }, load) = (&self.suspended, self.load());
        // It narrows again as the load falls.
        let width = window.load(Relaxed).min(first_window + 2 * load);
        window.store(if load < first_window / 2 { *first_window } else { width }, Relaxed);
        if load > width { self.pause(sender) } else { Ok(()) }
    }

    #[cold]
    fn pause(&self, sender: Pe) -> ThinResult<()> {
        let paused = &mut *self.suspended.paused.lock();
        if !self.suspended.has_paused_any.swap(true, Relaxed) {
            paused.lowest = (usize::MAX, Duration::ZERO);
        }
        if paused.senders.insert(sender) {
            paused.serial += 1;
            self.routing.send_control(Cargo::Control, self.channel, sender, PAUSE, &paused.serial.to_le_bytes())?;
        }
        Ok(())
    }

    /// Lets the senders go on if a quarter of the window is free, or if nothing has finished for too long.
    #[cold]
    pub(super) fn resume_senders_if_due(&self) -> Result<()> {
        let Suspended { first_window, window, limit, .. } = &self.suspended;
        let (paused, load, now) = (&mut *self.suspended.paused.lock(), self.load(), self.base.transport.now());
        if load < paused.lowest.0 {
            paused.lowest = (load, now);
        }
        if load > window.load(Relaxed) / 4 * 3 {
            let (standstill, is_waiting) = (now - paused.lowest.1, self.base.engine.blocked_calls.load(Relaxed) > 0);
            paused.was_active = if is_waiting { paused.was_active } else { now };
            if self.suspended.held.load(Relaxed) >= *limit {
                let is_stuck = standstill.min(now - paused.was_active) > LAST_STANDSTILL;
                return if is_stuck {
                    Err(Error::TooManySuspended { pe: self.base.me, limit: *limit })
                } else {
                    Ok(())
                };
            }
            let step = (first_window / 4).max(load / 32);
            let patience = STANDSTILL[usize::from(!is_waiting)].mul_f64((load as f64 / *first_window as f64).min(16.0));
            if self.suspended.finished.load(Relaxed) > load / 256 {
                self.suspended.finished.store(0, Relaxed);
                paused.was_busy = now;
            }
            if standstill < patience || now - paused.was_busy < patience && standstill < BUSY_STANDSTILL {
                return Ok(());
            }
            window.store(load + step, Relaxed);
        }
        self.suspended.has_paused_any.store(false, Relaxed);
        paused.serial += 1;
        let mut senders = std::mem::take(&mut paused.senders).into_iter();
        senders.try_for_each(|pe| {
            self.routing.send_control(Cargo::Control, self.channel, pe, RESUME, &paused.serial.to_le_bytes())
        })
    }
}
