//! How long an idle waiter stays awake: it spins, then yields, then sleeps.
//!
//! Beside a busy process, a yield gives the core away for a whole time slice, while a sleeper gets it back as soon as it is
//! woken. So after a slow yield the host counts as busy for a while, and waiters sleep instead. They still spin first for as
//! long as that pays, which it does while the peer is running on another core.
//!
//! With a busy process on another core, the kernel may keep two PEs on one. Then each spins for the one that it is holding up,
//! and no yield is slow. A waiter that keeps being answered while it is off its core moves to another.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

/// If every PE has a core, a waiter spins for this long, and yields until this long.
const SPINNING: Duration = Duration::from_micros(50);
const YIELDING: Duration = Duration::from_millis(1);

/// A wait for a peer's store yields for this much longer, once. The store wakes nobody, so a sleeper sees it late.
const POLLING: Duration = Duration::from_millis(16);

/// If PEs share cores, a waiter yields this often.
const YIELDS: u32 = 40;

/// A yield that takes longer than this has let another thread run.
const HANDOVER: Duration = Duration::from_micros(20);

/// One that takes longer than this shows that the host is busy.
const SLOW_YIELD: Duration = Duration::from_millis(1);

/// The longest that it then counts as busy.
const LONGEST_BUSY: Duration = Duration::from_secs(1);

static IS_BUSY: AtomicBool = AtomicBool::new(false);

/// How many waits in a row on a busy host have not ended while they spun.
static MISSES: AtomicU32 = AtomicU32::new(0);

/// After so many, only a wait now and then tries again.
const PATIENCE: u32 = 8;

/// A wait that spun in vain but ended within this time probably kept its peer from the core.
const NEAR_MISS: Duration = Duration::from_micros(250);

/// How many waits in a row, of those that outlasted their spin, have ended during a [handover](HANDOVER).
static HANDOVERS: AtomicU32 = AtomicU32::new(0);

/// When the latest busy period ends, by [`now`], and how long it is.
static BUSY_PERIOD: Mutex<(Duration, Duration)> = Mutex::new((Duration::ZERO, Duration::ZERO));

fn now() -> Duration {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed()
}

/// What waiting costs the other threads of this machine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaitPolicy {
    /// Every PE has a core.
    Spin,
    /// Somebody else needs this core.
    Yield,
    /// The transport schedules the PEs, and runs another only when this one sleeps.
    Sleep,
}

impl WaitPolicy {
    /// How often to read a word of memory, before doing anything else, when a peer is likely to be writing it now.
    #[inline]
    pub(crate) fn first_spins(self) -> u32 {
        if self == Self::Spin { 200 } else { 0 }
    }
}

/// Counts idle rounds. Staying awake outlasts a sleeper's wake-up, so that two PEs in step do not take turns to sleep.
pub(super) struct Backoff {
    policy: WaitPolicy,
    idle: u32,
    /// When it first looked at the clock, since the last work.
    since: Option<Duration>,
    has_spun_out: bool,
    /// Its latest round was a brief [handover](HANDOVER).
    has_handed_over: bool,
    /// When it first outlasted [`YIELDING`], whatever work has come since.
    began: Option<Duration>,
}

impl Backoff {
    #[inline]
    pub(super) fn new(policy: WaitPolicy) -> Self {
        Self { policy, idle: 0, since: None, has_spun_out: false, has_handed_over: false, began: None }
    }

    /// Call it when there has been work, and when the wait is over.
    #[inline]
    pub(super) fn reset(&mut self) {
        if (self.has_spun_out || IS_BUSY.load(Relaxed)) && self.idle > 0 && self.policy == WaitPolicy::Spin {
            self.learn();
        }
        (self.idle, self.since, self.has_spun_out) = (0, None, false);
    }

    #[cold]
    fn learn(&self) {
        if !IS_BUSY.load(Relaxed) {
            let handovers = if self.has_handed_over { HANDOVERS.load(Relaxed).wrapping_add(1) } else { 0 };
            HANDOVERS.store(handovers, Relaxed);
            if handovers >= PATIENCE / 2 && handovers.is_power_of_two() {
                leave_core();
            }
            return;
        }
        let misses = if self.is_spinning() { 0 } else { MISSES.load(Relaxed).wrapping_add(1) };
        MISSES.store(misses, Relaxed);
        if misses >= PATIENCE / 2 && misses.is_power_of_two() && self.since.is_some_and(|it| now() - it < NEAR_MISS) {
            leave_core();
        }
    }

    #[inline]
    fn is_spinning(&self) -> bool {
        let pays = |misses: u32| misses < PATIENCE || misses.is_power_of_two() || misses.is_multiple_of(64);
        self.policy == WaitPolicy::Spin && !self.has_spun_out && (!IS_BUSY.load(Relaxed) || pays(MISSES.load(Relaxed)))
    }

    /// Whether to look for messages again at once, and leave everything else for a later round.
    #[inline]
    pub(super) fn spin(&mut self) -> bool {
        let spins = self.is_spinning() && self.idle % 16 != 15;
        self.idle += u32::from(spins);
        spins
    }

    /// Passes a moment, or returns `false` if it is time to sleep.
    #[inline]
    pub(super) fn stay_awake(&mut self, is_for_store: bool) -> bool {
        self.idle = self.idle.saturating_add(1);
        let is_time = self.idle.is_multiple_of(if IS_BUSY.load(Relaxed) { 16 } else { 64 });
        self.is_spinning() && !is_time || self.policy != WaitPolicy::Sleep && self.slow_round(is_for_store)
    }

    #[cold]
    fn slow_round(&mut self, is_for_store: bool) -> bool {
        let now = now();
        let waited = now - *self.since.get_or_insert(now);
        self.has_spun_out = waited >= SPINNING;
        let is_early = waited < YIELDING || is_for_store && now - *self.began.get_or_insert(now) < POLLING;
        let may_yield = if self.policy == WaitPolicy::Spin { is_early } else { self.idle <= YIELDS };
        if self.is_spinning() {
            return true;
        }
        let away = may_yield.then(|| try_yield(now)).flatten();
        self.has_handed_over = away.is_some_and(|away| (HANDOVER..SLOW_YIELD).contains(&away));
        away.is_some()
    }
}

/// Moves this thread to another of its cores. On a busy host the kernel puts two PEs that wake each other on one, and never
/// parts them, though each could be running beside the other.
fn leave_core() {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut others = allowed;
    others.unset(sched_getcpu());
    if sched_setaffinity(None, &others).is_ok() {
        let _ = sched_setaffinity(None, &allowed);
    }
}

/// Yields, unless the host is busy.
pub(super) fn give_way() {
    try_yield(now());
}

/// Returns how long the yield took, if it made one.
fn try_yield(before: Duration) -> Option<Duration> {
    if IS_BUSY.load(Relaxed) {
        if before < BUSY_PERIOD.lock().0 {
            return None;
        }
        IS_BUSY.store(false, Relaxed);
    }
    std::thread::yield_now();
    let after = now();
    if after - before > SLOW_YIELD {
        // One interruption should cost little, so the period is long only if the host was busy a moment ago too.
        let (end, length) = &mut *BUSY_PERIOD.lock();
        let is_again = before < *end + 2 * *length;
        *length = if is_again { 32 * *length } else { 2 * (after - before) }.min(LONGEST_BUSY);
        *end = after + *length;
        IS_BUSY.store(true, Relaxed);
    }
    Some(after - before)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_leaves_its_core_keeps_its_affinity() {
        let before = sched_getaffinity(None).unwrap();
        leave_core();
        assert!(sched_getaffinity(None).unwrap() == before);
    }
}
