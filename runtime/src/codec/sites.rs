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

/// How many slots may be a site's own, and how many from that one on may hold it.
const HOMES: usize = 8192;
const PROBES: usize = 16;

/// An open-addressed set that only grows. A site that finds no room is tried anew each time.
static PROVEN: [AtomicU64; HOMES + PROBES] = [const { AtomicU64::new(0) }; _];

impl Site {
    /// A field that was left out, or a sequence of unknown length. It is never proven.
    pub(super) const IRREGULAR: Self = Self(2);

    #[inline(always)]
    pub(super) fn new(digest: u64) -> Self {
        Self(digest | 1)
    }

    /// Its own slot, and those after it.
    #[inline(always)]
    fn slots(self) -> &'static [AtomicU64] {
        &PROVEN[(self.0 >> 16) as usize % HOMES..]
    }

    /// It calls nothing, since even a cold call would drive the encoder's state out of the registers.
    #[inline(always)]
    pub(super) fn is_proven(self) -> bool {
        let mut sites = self.slots().iter().map(|slot| slot.load(Relaxed));
        sites.next() == Some(self.0) || {
            std::hint::cold_path();
            sites.take_while(|&site| site != 0).any(|site| site == self.0)
        }
    }

    pub(super) fn prove(self) {
        let takes =
            |slot: &AtomicU64| slot.compare_exchange(0, self.0, Relaxed, Relaxed).err().is_none_or(|it| it == self.0);
        self.slots()[..PROBES].iter().any(takes);
    }
}
