//! How long an idle waiter stays awake: it spins, then yields, then sleeps.

use std::time::{Duration, Instant};

/// Yielding ends after this long if every PE has a core, because then only other programs can be taking the turns.
const YIELDING: Duration = Duration::from_millis(1);

/// Counts idle rounds. Staying awake outlasts a sleeper's wake-up, so that two PEs in step do not take turns to sleep.
pub(crate) struct Backoff {
    patience: Patience,
    idle: u32,
    yielding_since: Option<Instant>,
}

/// What waiting costs the other threads of this machine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    /// Every PE has a core.
    Spin,
    /// Somebody else needs this core.
    Yield,
    /// The transport schedules the PEs, and runs another only when this one sleeps.
    Sleep,
}

impl Patience {
    /// How often to look at a word of memory, before doing anything else, when a peer is likely to be writing it now.
    #[inline]
    pub(crate) fn glances(self) -> u32 {
        if self == Self::Spin { 200 } else { 0 }
    }
}

impl Backoff {
    const SPINS: u32 = 4000;

    #[inline]
    pub(crate) fn new(patience: Patience) -> Self {
        Self { patience, idle: 0, yielding_since: None }
    }

    #[inline]
    pub(crate) fn reset(&mut self) {
        self.idle = 0;
    }

    /// Whether to look for messages again at once, and leave everything else for a later round.
    #[inline]
    pub(crate) fn hurry(&mut self) -> bool {
        let hurry = self.patience == Patience::Spin && self.idle != Self::SPINS && self.idle % 16 != 15;
        self.idle += u32::from(hurry);
        hurry
    }

    /// Passes a moment, or returns `false` if it is time to sleep.
    #[inline]
    pub(crate) fn linger(&mut self) -> bool {
        self.idle = self.idle.saturating_add(1);
        self.patience == Patience::Spin && self.idle <= Self::SPINS || self.yield_now()
    }

    #[cold]
    fn yield_now(&mut self) -> bool {
        let stays = match self.patience {
            Patience::Spin => {
                self.yielding_since.take_if(|_| self.idle == Self::SPINS + 1);
                self.yielding_since.get_or_insert_with(Instant::now).elapsed() < YIELDING
            }
            Patience::Yield => self.idle <= 40,
            Patience::Sleep => false,
        };
        if stays {
            std::thread::yield_now();
        }
        stays
    }
}
