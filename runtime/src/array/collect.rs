//! Making an array of an iteration's items.

use std::ops::Range;

use super::collective::share;
use super::indices::Mask;
use super::items::Items;
use super::{Array, Iter, Layout};
use crate::region::Access;
use crate::team::Call;
use crate::update::Store;
use crate::{Element, Result, Team, pages};

/// The items that have passed a filter on one thread.
struct Found<I> {
    values: Vec<I>,
    /// Their indices, if those are needed.
    indices: Vec<usize>,
    /// The rank of each batch, and where its items are.
    batches: Vec<(usize, Range<usize>)>,
}

impl<I> Default for Found<I> {
    fn default() -> Self {
        Self { values: Vec::new(), indices: Vec::new(), batches: Vec::new() }
    }
}

impl<I: Element> Found<I> {
    fn add(&mut self, rank: usize, values: &[I], indices: &[usize]) {
        self.batches.push((rank, self.values.len()..self.values.len() + values.len()));
        pages::extend(&mut self.values, values);
        pages::extend(&mut self.indices, indices);
    }

    /// Puts those of all threads in order.
    fn join(mut threads: Vec<Self>) -> Self {
        if threads.len() == 1 {
            return threads.remove(0);
        }
        let mut batches = Vec::from_iter(threads.iter().flat_map(|it| it.batches.iter().map(move |batch| (batch, it))));
        batches.sort_unstable_by_key(|((rank, _), _)| *rank);
        let mut all = Self::default();
        for ((rank, items), found) in batches {
            all.add(*rank, &found.values[items.clone()], found.indices.get(items.clone()).unwrap_or_default());
        }
        all
    }

    /// Gives each PE the items from one block of `0..len`, in order.
    fn regroup(self, team: &Team, len: usize) -> Result<Vec<I>> {
        let (me, pes) = (team.my_pe(), team.num_pes());
        let before = |index| self.indices.partition_point(|&own| own < index);
        let cuts = (0..pes).map(|pe| share(len, pe, pes)).map(|block| before(block.start)..before(block.end));
        let indices = team.all_to_all_varying(cuts.clone().map(|cut| self.indices[cut].to_vec()).collect())?;
        let values = team.all_to_all_varying(cuts.map(|cut| self.values[cut].to_vec()).collect())?;
        drop(self);
        let block = share(len, me, pes);
        let mask = Mask::of(block.len(), indices.iter().flatten().map(|index| index - block.start));
        let (rank_of, mut mine) = (mask.ranks(), pages::zeroed(values.iter().map(Vec::len).sum()));
        for (indices, values) in indices.iter().zip(&values) {
            indices.iter().zip(values).for_each(|(index, &value)| mine[rank_of(index - block.start)] = value);
        }
        Ok(mine)
    }
}

impl<I: Element> Iter<'_, I> {
    /// Makes an array of the items, in the order of the indices that they came from.
    #[track_caller]
    pub fn collect(mut self, layout: Layout) -> Result<Array<I>> {
        let team = self.team;
        if !self.is_filtered {
            // Each item keeps its index, so it can go straight to its place.
            self.begin()?;
            let array = team.array(self.len, layout)?;
            self.prepare_to_reach(&array);
            return self.finish(|(): &mut (), items| store(&array, items)).map(|_| array);
        }
        let is_in_order = self.source.is_none_or(|(spread, _)| spread.is_in_order());
        let found = Found::join(self.drain(|found: &mut Found<I>, Items { indices, values, .. }| {
            found.add(indices.rank(), &values, &if is_in_order { Vec::new() } else { indices.list() });
            Ok(())
        })?);
        let mine = if is_in_order { found.values } else { found.regroup(team, self.len)? };
        team.join_into_array(Call::new("collect"), &mine, layout)
    }
}

fn store<I: Element>(array: &Array<I>, Items { indices, values, .. }: Items<I>) -> Result<()> {
    if let Some(offsets) = indices.offsets_in(&array.view)
        && let Some(reach) = array.view.reach(array.team().my_pe(), Access::Write, false)?
    {
        // SAFETY: the reach is leave to do so.
        unsafe { &mut *reach.at(&offsets) }.copy_from_slice(&values);
        return Ok(());
    }
    match indices.as_run() {
        Some(run) => array.put(run.start, &values),
        None => array.batch_update(Store, indices.list().into_iter().zip(values)),
    }
}
