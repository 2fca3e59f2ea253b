//! How long an idle waiter stays awake: it spins, then yields, then sleeps.
//!
//! Beside a busy process, a yield gives the core away for a whole time slice, while a sleeper gets it back as soon as it is
//! woken. So after a slow yield, the process's waiters spin only briefly, and then sleep.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Yielding ends after this long if every PE has a core, because then only other programs can be taking the turns.
const YIELDING: Duration = Duration::from_millis(1);

/// A yield that takes longer than this shows that the host is busy.
const SLOW_YIELD: Duration = Duration::from_millis(1);

/// How many times the length of that yield goes by before the next is tried, and the most that this may be.
const BUSY_FACTOR: u32 = 50;
const LONGEST_BUSY: Duration = Duration::from_millis(500);

/// How long a waiter spins on a busy host.
const BUSY_SPINNING: Duration = Duration::from_micros(30);

/// When the host stops counting as busy, in nanoseconds by [`now`]; or zero.
static BUSY_UNTIL: AtomicU64 = AtomicU64::new(0);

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
}

impl Backoff {
    const SPINS: u32 = 4000;

    #[inline]
    pub(super) fn new(policy: WaitPolicy) -> Self {
        Self { policy, idle: 0, since: None }
    }

    #[inline]
    pub(super) fn reset(&mut self) {
        (self.idle, self.since) = (0, None);
    }

    /// Whether to look for messages again at once, and leave everything else for a later round.
    #[inline]
    pub(super) fn spin(&mut self) -> bool {
        let spins = self.policy == WaitPolicy::Spin && self.idle % 16 != 15;
        self.idle += u32::from(spins);
        spins
    }

    /// Passes a moment, or returns `false` if it is time to sleep.
    #[inline]
    pub(super) fn stay_awake(&mut self) -> bool {
        self.idle = self.idle.saturating_add(1);
        self.policy == WaitPolicy::Spin && self.idle <= Self::SPINS && BUSY_UNTIL.load(Relaxed) == 0
            || self.slow_round()
    }

    #[cold]
    fn slow_round(&mut self) -> bool {
        if self.policy == WaitPolicy::Sleep {
            return false;
        }
        let (now, busy_until) = (now(), BUSY_UNTIL.load(Relaxed));
        let waited = now - *self.since.get_or_insert(now);
        if (now.as_nanos() as u64) < busy_until {
            return self.policy == WaitPolicy::Spin && waited < BUSY_SPINNING;
        }
        if busy_until != 0 {
            BUSY_UNTIL.store(0, Relaxed);
        }
        let stays = if self.policy == WaitPolicy::Spin { waited < YIELDING } else { self.idle <= 40 };
        if stays {
            Self::give_way();
        }
        stays
    }

    /// Yields, unless the host is busy.
    pub(super) fn give_way() {
        let before = now();
        if before.as_nanos() as u64 >= BUSY_UNTIL.load(Relaxed) {
            std::thread::yield_now();
            let took = now() - before;
            if took > SLOW_YIELD {
                BUSY_UNTIL.store((before + LONGEST_BUSY.min(took * BUSY_FACTOR)).as_nanos() as u64, Relaxed);
            }
        }
    }
}
