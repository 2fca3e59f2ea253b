//! Combining a thread's writes to keys that come up again and again, before they are sent.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::Hash;
use std::marker::PhantomData;

use super::MapHasher;
use super::misses::Misses;
use super::write::Change;
use crate::Error;
use crate::codec::Number;
use crate::error::ThinResult;
use crate::messaging::{Pushed, QUEUED, Rows};
use crate::update::Combine;

/// The most keys that are remembered.
const KEYS: usize = 1 << 16;

/// The most bytes that a write takes if it is held back.
pub(super) const HOT_BYTES: usize = 96;

/// After keys have failed to come up again, this many writes go by before any is remembered.
const REST: u32 = 1 << 20;

/// Sets a flag if a panic unwinds past it. It is forgotten otherwise.
struct SetOnDrop<'a>(&'a mut bool);

impl Drop for SetOnDrop<'_> {
    #[inline]
    fn drop(&mut self) {
        *self.0 = true;
    }
}

/// Writes that are held back, to be combined with later ones. It is for a change that has a `COMBINE`.
pub(super) struct Hot<K, V, C: Change<V>> {
    totals: HashMap<K, Cell<C::Operand>, MapHasher>,
    /// How many writes it has combined.
    hits: usize,
    /// Whether that has ever panicked, which loses a total.
    has_panicked: bool,
    /// How many writes are still to pass it by.
    rest: u32,
    values: PhantomData<fn(V)>,
}

impl<K: Hash + Eq, V, C: Change<V>> Hot<K, V, C> {
    pub(super) fn new() -> Self {
        let (totals, hits, has_panicked, rest, values) = Default::default();
        Self { totals, hits, has_panicked, rest, values }
    }

    pub(super) fn len(&self) -> usize {
        self.totals.len()
    }

    /// Whether the next `count` writes are to pass it by.
    #[inline(always)]
    pub(super) fn skips(&mut self, count: usize) -> bool {
        let skips = self.rest > 0;
        if skips {
            self.rest = self.rest.saturating_sub(count as u32);
        }
        skips
    }

    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.rest == 0 && self.totals.len() < KEYS
    }

    #[inline(always)]
    fn add_to(total: &Cell<C::Operand>, operand: C::Operand) {
        if let Some(Combine { combine, nothing }) = C::COMBINE {
            total.set(combine(total.replace(nothing), operand));
        }
    }

    /// Returns a write whose key it does not have.
    #[inline(always)]
    pub(super) fn combine(&mut self, write: (K, C::Operand)) -> Option<(K, C::Operand)> {
        let Some(total) = self.totals.get(&write.0) else { return Some(write) };
        let unwinding = SetOnDrop(&mut self.has_panicked);
        Self::add_to(total, write.1);
        std::mem::forget(unwinding);
        self.hits += 1;
        None
    }

    /// Holds a write, if there is room. It has been pushed, which shows that it can be.
    #[inline(always)]
    pub(super) fn take_back(&mut self, rows: &mut Rows, pushed: Pushed, write: (K, C::Operand)) {
        if self.has_room() && pushed.len <= HOT_BYTES {
            rows.pop(pushed);
            self.remember(write);
        }
    }

    /// Adds a write to its key's total, or starts one.
    ///
    /// Random draws from `n` keys repeat about `len² / 2n` times before `len` different ones are seen. So a few thousand
    /// writes show whether the table will ever pay. If not, later writes pass it by, as their order does not matter.
    #[inline(never)]
    fn remember(&mut self, (key, operand): (K, C::Operand)) {
        // The last write of a rest has not been looked up.
        let Some((key, operand)) = self.combine((key, operand)) else { return };
        self.totals.insert(key, Cell::new(operand));
        let len = self.totals.len();
        if len >= 1024 && self.hits < len * len / (2 * KEYS) {
            self.rest = REST;
        }
    }

    /// Combines each of `writes` whose key it has, and returns the others.
    ///
    /// All are looked up before any total is changed. Many virtual machines let no load pass a store whose address is unknown, and would
    /// otherwise finish one look-up before they start the next.
    #[inline(always)]
    pub(super) fn combine_all(&mut self, writes: &[(K, C::Operand)], number: &Number<C::Operand>) -> Misses {
        let (mut totals, mut misses) = ([None; QUEUED], Misses::default());
        totals.iter_mut().zip(writes).for_each(|(total, (key, _))| *total = self.totals.get(key));
        for (at, (total, (_, operand))) in totals.iter().zip(writes).enumerate() {
            match total {
                Some(total) => Self::add_to(total, number.copy(operand)),
                None => misses.add(at),
            }
        }
        self.hits += writes.len() - misses.len();
        misses
    }

    /// Gives up its totals.
    pub(super) fn release(&mut self, mut send: impl FnMut((K, C::Operand)) -> ThinResult<()>) -> ThinResult<()> {
        if self.totals.is_empty() {
            return Ok(());
        }
        if self.has_panicked {
            return Err(Error::Encode("combining a map's updates panicked, which lost earlier ones".into()).into());
        }
        (self.hits, self.rest) = (0, REST);
        std::mem::take(&mut self.totals).into_iter().try_for_each(|(key, total)| send((key, total.into_inner())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::map::write::FromDefault;
    use crate::update::Add;

    #[test]
    fn the_write_that_ends_a_rest_adds_to_its_key_s_total() {
        let (mut hot, mut totals) = (Hot::<u16, u32, FromDefault<Add>>::new(), Vec::new());
        (0..1024).for_each(|key| hot.remember((key, 5)));
        assert!(hot.skips(REST as usize - 1) && !hot.has_room() && hot.skips(1) && hot.has_room());
        hot.remember((7, 1));
        assert_eq!(hot.release(|total| Ok(_ = totals.push_mut(total))).map_err(Error::from), Ok(()));
        assert!(totals.len() == 1024 && totals.contains(&(7, 6)));
    }
}
