//! How long an idle waiter stays awake: it spins, then yields, then sleeps.
//!
//! Beside a busy process, a yield gives the core away for a whole time slice, while a sleeper gets it back as soon as it is
//! woken. So after a slow yield the host counts as busy for a while, and waiters sleep instead.

use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// If every PE has a core, a waiter spins for this long, and yields until this long.
const SPINNING: Duration = Duration::from_micros(50);
const YIELDING: Duration = Duration::from_millis(1);

/// Otherwise it yields this often.
const YIELDS: u32 = 40;

/// A yield that takes longer than this shows that the host is busy.
const SLOW_YIELD: Duration = Duration::from_millis(1);

/// The longest that it then counts as busy.
const LONGEST_BUSY: Duration = Duration::from_secs(1);

static IS_BUSY: AtomicBool = AtomicBool::new(false);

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
    /// Whether a round makes no system call, so that spinning is worth its time on a busy host too.
    is_cheap: bool,
    idle: u32,
    /// When it first looked at the clock, since the last work.
    since: Option<Duration>,
    has_spun_out: bool,
}

impl Backoff {
    #[inline]
    pub(super) fn new(policy: WaitPolicy, is_cheap: bool) -> Self {
        Self { policy, is_cheap, idle: 0, since: None, has_spun_out: false }
    }

    #[inline]
    pub(super) fn reset(&mut self) {
        (self.idle, self.since, self.has_spun_out) = (0, None, false);
    }

    #[inline]
    fn is_spinning(&self) -> bool {
        self.policy == WaitPolicy::Spin && !self.has_spun_out && (self.is_cheap || !IS_BUSY.load(Relaxed))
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
    pub(super) fn stay_awake(&mut self) -> bool {
        self.idle = self.idle.saturating_add(1);
        self.is_spinning() && !self.idle.is_multiple_of(64) || self.policy != WaitPolicy::Sleep && self.slow_round()
    }

    #[cold]
    fn slow_round(&mut self) -> bool {
        let now = now();
        let waited = now - *self.since.get_or_insert(now);
        self.has_spun_out = waited >= SPINNING;
        let may_yield = if self.policy == WaitPolicy::Spin { waited < YIELDING } else { self.idle <= YIELDS };
        self.is_spinning() || may_yield && try_yield(now)
    }
}

/// Yields, unless the host is busy.
pub(super) fn give_way() {
    try_yield(now());
}

fn try_yield(before: Duration) -> bool {
    if IS_BUSY.load(Relaxed) {
        if before < BUSY_PERIOD.lock().0 {
            return false;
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
    true
}
