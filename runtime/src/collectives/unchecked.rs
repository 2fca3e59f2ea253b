//! A team's one-way broadcasts whose signatures no exchange has covered yet. See `team::one_way`.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

/// The signature of one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct OneWay {
    pub(crate) name: &'static str,
    pub(crate) len: usize,
    pub(crate) root: usize,
}

impl fmt::Display for OneWay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` (bytes {}, root {})", self.name, self.len, self.root)
    }
}

/// Only the collective that is running uses it.
#[derive(Default)]
pub(crate) struct Unchecked {
    pub(crate) calls: Mutex<Vec<OneWay>>,
    pub(crate) has_any: AtomicBool,
    /// How many the team has made in all.
    pub(crate) ever: AtomicU64,
}

impl Unchecked {
    /// Takes them, for the exchange that is about to cover them.
    #[inline]
    pub(crate) fn take(&self) -> Vec<OneWay> {
        if !self.has_any.load(Relaxed) {
            return Vec::new();
        }
        self.has_any.store(false, Relaxed);
        std::mem::take(&mut self.calls.lock())
    }
}
