//! Working out a plan: ridding its indices of duplicates, and sorting them by owner.

use std::ops::Range;

use foldhash::HashMap;

use super::buckets::BLOCK;
use super::layout::Spread;
use super::plain::Offsets;
use super::shard::RawView;
use crate::{Error, Result, pages};

pub(super) struct Routes {
    /// The layout, and the indices of the whole array that the plan's stand for.
    pub(super) shape: (Spread, Range<usize>),
    /// The offsets of the distinct elements, ascending for each owner.
    pub(super) offsets: Offsets,
    /// Each owner, and which of them it has. This PE's come last, so that it does its own share while the others' travel.
    pub(super) owners: Vec<(usize, Range<usize>)>,
    pub(super) positions: Vec<u32>,
}

/// The indices of a plan so far, as *keys*, which ascend by owner and then by offset.
pub(super) struct Builder<'a> {
    view: &'a RawView,
    /// Each index's key or, once there is a `listed`, the key's number there.
    entries: Vec<u32>,
    listed: Option<HashMap<usize, u32>>,
}

fn list(listed: &mut HashMap<usize, u32>, key: usize) -> u32 {
    let next = listed.len() as u32;
    *listed.entry(key).or_insert(next)
}

impl<'a> Builder<'a> {
    pub(super) fn new(view: &'a RawView, expected: usize) -> Self {
        let is_wide = u32::try_from(view.shard.longest.saturating_mul(view.team().num_pes())).is_err();
        Self { view, entries: pages::with_capacity(expected.min(1 << 28)), listed: is_wide.then(HashMap::default) }
    }

    /// It takes at most [`BLOCK`] at a time.
    pub(super) fn add(&mut self, indices: &mut [usize]) -> Result<()> {
        let view = self.view;
        if let Some(&index) = indices.iter().find(|&&index| index >= view.len) {
            return Err(view.outside(index, 1));
        }
        // In such a layout, an element's key is its index in the whole array.
        if view.shard.spread.is_in_order() && self.listed.is_none() {
            let start = view.start as u32;
            self.entries.extend(indices.iter().map(|&index| start + index as u32));
            return Ok(());
        }
        let mut keys = [0; BLOCK];
        indices.iter_mut().for_each(|index| *index += view.start);
        view.shard.spread.locate_each(indices, &mut keys, |key, pe, offset| *key = pe * view.shard.longest + offset);
        let keys = keys[..indices.len()].iter();
        match &mut self.listed {
            Some(listed) if listed.len() > u32::MAX as usize - BLOCK => {
                return Err(Error::InvalidArgument("a plan holds under 2³² distinct indices; make several".into()));
            }
            Some(listed) => self.entries.extend(keys.map(|&key| list(listed, key))),
            None => self.entries.extend(keys.map(|&key| key as u32)),
        }
        Ok(())
    }

    /// The distinct keys in order, and the position among them of each entry's.
    fn number(&mut self) -> (Vec<usize>, Vec<u32>) {
        let bound = self.view.shard.longest * self.view.team().num_pes();
        if self.listed.is_none() && bound / 8 <= self.entries.len() {
            let mut positions = pages::zeroed(bound);
            self.entries.iter().for_each(|&key| positions[key as usize] = 1);
            let distinct = Vec::from_iter((0..bound).filter(|&key| positions[key] == 1));
            distinct.iter().zip(0..).for_each(|(&key, position)| positions[key] = position);
            return (distinct, positions);
        }
        let mut pairs = Vec::from_iter(self.listed.take().unwrap_or_else(|| {
            let mut listed = HashMap::default();
            self.entries.iter_mut().for_each(|entry| *entry = list(&mut listed, *entry as usize));
            listed
        }));
        pairs.sort_unstable();
        let mut positions = vec![0; pairs.len()];
        pairs.iter().zip(0..).for_each(|(&(_, number), position)| positions[number as usize] = position);
        (pairs.into_iter().map(|(key, _)| key).collect(), positions)
    }

    pub(super) fn finish(mut self) -> Routes {
        let ((mut offsets, positions), view) = (self.number(), self.view);
        self.entries.iter_mut().for_each(|entry| *entry = positions[*entry as usize]);
        let (part, me, pes) = (view.shard.longest, view.team().my_pe(), view.team().num_pes());
        let (mut owners, mut start) = (Vec::new(), 0);
        while let Some(pe) = offsets.get(start).map(|key| key / part) {
            let len = offsets[start..].partition_point(|&key| key < (pe + 1) * part);
            offsets[start..][..len].iter_mut().for_each(|key| *key -= pe * part);
            owners.push((pe, start..start + len));
            start += len;
        }
        owners.sort_by_key(|&(pe, _)| (pe + pes - me - 1) % pes);
        let shape = (view.shard.spread, view.start..view.start + view.len);
        Routes { shape, offsets: offsets[..].into(), owners, positions: self.entries }
    }
}
