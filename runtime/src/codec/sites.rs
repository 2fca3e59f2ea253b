//! The parts of types for which the compact format has proven right.
//!
//! What a `Deserialize` asks for depends on the type, and on the choices that the value makes: its variants, and which
//! options and sequences hold something. Each such choice, at each position in a type, is a *site*. A trial of one value
//! settles its sites for all others.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A digest, which is a constant wherever the encoder is inlined.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Site(u64);

/// How many slots of the table, from a site's own, may hold it.
const PROBES: usize = 16;

/// An open-addressed set that only grows. A site that finds no room is tried anew each time.
static PROVEN: [AtomicU64; 8192] = [const { AtomicU64::new(0) }; _];

impl Site {
    /// A field that was left out, or a sequence of unknown length. It is never proven.
    pub(super) const IRREGULAR: Self = Self(2);

    #[inline(always)]
    pub(super) fn new(digest: u64) -> Self {
        Self(digest | 1)
    }

    #[inline(always)]
    fn slot(self, probe: usize) -> &'static AtomicU64 {
        &PROVEN[((self.0 >> 16) as usize + probe) % PROVEN.len()]
    }

    #[inline(always)]
    pub(super) fn is_proven(self) -> bool {
        self.slot(0).load(Relaxed) == self.0 || self.is_in_a_later_slot()
    }

    #[cold]
    fn is_in_a_later_slot(self) -> bool {
        (1..PROBES).any(|probe| self.slot(probe).load(Relaxed) == self.0)
    }

    pub(super) fn prove(self) {
        let takes =
            |slot: &AtomicU64| slot.compare_exchange(0, self.0, Relaxed, Relaxed).err().is_none_or(|it| it == self.0);
        (0..PROBES).map(|probe| self.slot(probe)).any(takes);
    }
}
