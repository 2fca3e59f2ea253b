//! Giving a private table, which has an entry for every element, to the owners.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::bytes_of;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::plain::Plain;
use super::shard::{RawView, Shard, View};
use crate::base::{Inside, Place, Progress};
use crate::batch::{call_size, finish_all, yield_now};
use crate::lifetimes::Handle;
use crate::region::Access;
use crate::team::bytes;
use crate::update::{Combine, Update, rebase};
use crate::{Am, Element, Error, Pending, Result, World};

/// The most calls that are under way.
const WINDOW: usize = 8;

impl<O: Copy> Combine<O> {
    /// The operands that are as good as `operand` no times, once, twice, and so on.
    pub(super) fn multiples(self, operand: O) -> impl Iterator<Item = O> {
        std::iter::successors(Some(self.nothing), move |&sum| Some((self.combine)(sum, operand)))
    }
}

/// The entries of a table, or of a piece of it. Most tables have only the first column.
pub(super) type Columns<'a, E> = [&'a [E]; 2];

/// Turns the entries of a piece of a table into updates.
pub(super) trait Reading<T>: Serialize + DeserializeOwned + Send + Sync + 'static {
    type Entry: Element;

    /// Whether they would change nothing.
    fn are_idle(&self, entries: Columns<'_, Self::Entry>) -> bool;

    fn apply(&self, elements: &mut [T], entries: Columns<'_, Self::Entry>);
}

/// Each entry is a combined operand of `U`. An element that had no request is not touched.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub(super) struct Totals<U>(pub(super) PhantomData<fn() -> U>);

#[inline(always)]
fn is_nothing<T, U: Update<T, Operand: Element>>(total: &U::Operand) -> bool {
    U::COMBINE.is_some_and(|combine| bytes_of(&combine.nothing) == bytes_of(total))
}

impl<T: Element, U: Update<T, Operand: Element>> Reading<T> for Totals<U> {
    type Entry = U::Operand;

    fn are_idle(&self, [totals, _]: Columns<'_, U::Operand>) -> bool {
        totals.iter().all(is_nothing::<T, U>)
    }

    fn apply(&self, elements: &mut [T], [totals, _]: Columns<'_, U::Operand>) {
        for (element, total) in elements.iter_mut().zip(totals) {
            if !is_nothing::<T, U>(total) {
                U::apply(element, *total);
            }
        }
    }
}

/// The columns are copies of the elements from before and after some updates `U`, and the same changes are to be made.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub(super) struct Changes<U>(pub(super) PhantomData<fn() -> U>);

impl<T: Element, U: Update<T>> Reading<T> for Changes<U> {
    type Entry = T;

    fn are_idle(&self, [before, after]: Columns<'_, T>) -> bool {
        bytes(before) == bytes(after)
    }

    fn apply(&self, elements: &mut [T], [before, after]: Columns<'_, T>) {
        if bytes(elements) == bytes(before) {
            return elements.copy_from_slice(after);
        }
        for ((element, &before), &after) in elements.iter_mut().zip(before).zip(after) {
            *element = rebase::<T, U>(*element, [before, after]);
        }
    }
}

/// Each entry says how often to apply one operand.
#[derive(Serialize, Deserialize)]
#[serde(bound = "O: Element")]
pub(super) struct Counts<O, U>(pub(super) Plain<O>, pub(super) PhantomData<fn() -> U>);

impl<T: Element, O: Element, U: Update<T, Operand = O>> Reading<T> for Counts<O, U> {
    type Entry = u8;

    fn are_idle(&self, [counts, _]: Columns<'_, u8>) -> bool {
        counts.iter().all(|&count| count == 0)
    }

    fn apply(&self, elements: &mut [T], [counts, _]: Columns<'_, u8>) {
        let multiples = U::COMBINE.expect("only such updates are counted").multiples(self.0.0[0]);
        let multiples = Vec::from_iter(multiples.take(1 + usize::from(counts.iter().copied().fold(0, u8::max))));
        let counted = elements.iter_mut().zip(counts).filter(|&(_, &count)| count > 0);
        counted.for_each(|(element, &count)| U::apply(element, multiples[usize::from(count)]));
    }
}

/// The entries for the elements from an offset on.
#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Element")]
struct Piece<T, R: Reading<T>>(Handle<Shard>, usize, [Plain<R::Entry>; 2], R);

impl<T: Element, R: Reading<T>> Am for Piece<T, R> {
    type Output = ();

    async fn run(self, _: &World) {
        let Self(shard, first, [Plain(entries), Plain(beside)], reading) = self;
        // This fails only when the job has ended, and then no reply leaves.
        let Ok(_permit) = shard.locks.acquire(Access::Write).await else { return };
        let _inside = Inside::new(Place::Array);
        // SAFETY: the lock is held, and only a handle that may write sends this.
        reading.apply(unsafe { &mut *shard.own(first..first.saturating_add(entries.len())) }, [&entries, &beside]);
    }
}

impl<T: Element> View<T> {
    /// Updates the elements from a `table` that is as long as the view. A piece whose entries are all idle is left out, so it waits
    /// for no guard. `new_reading` is called for each piece that travels, and once besides. The team's lock is the caller's concern.
    pub(super) async fn hand_over<R: Reading<T>>(
        &self,
        new_reading: impl Fn() -> R,
        table: Columns<'_, R::Entry>,
    ) -> Result<()> {
        let (reading, width) = (new_reading(), table.iter().filter(|column| !column.is_empty()).count());
        let (team, size) = (self.team(), (width * size_of::<R::Entry>()).max(1));
        let step = call_size(self.rt(), self.shard.longest.saturating_mul(size), 16).div_ceil(size);
        let (mut calls, mut outcome) = (VecDeque::<Pending<()>>::new(), Ok(()));
        // Each PE starts with its neighbour, and does its own share while the others' travel.
        for pe in (team.my_pe() + 1..team.num_pes()).chain(0..=team.my_pe()) {
            let part = self.part(pe);
            for first in part.clone().step_by(step) {
                let offsets = first..part.end.min(first + step);
                let piece = table.map(|column| self.pick(column, pe, offsets.clone()));
                let entries = [&*piece[0], &*piece[1]];
                if reading.are_idle(entries) {
                    continue;
                }
                if calls.len() == WINDOW
                    && let Some(oldest) = calls.pop_front()
                {
                    outcome = outcome.and(oldest.await);
                }
                if outcome.is_err() {
                    break;
                }
                self.rt().observer.count(|tally| tally.batch(offsets.len()));
                if let Ok(Some(reach)) = self.reach(pe, Access::Write, false) {
                    let _inside = Inside::new(Place::Array);
                    self.count_direct(pe, offsets.len());
                    // SAFETY: the reach is leave to do so.
                    let apply = || reading.apply(unsafe { &mut *reach.at(&offsets) }, entries);
                    outcome = self.rt().guard(std::any::type_name::<R>(), apply).map_err(Error::from);
                    continue;
                }
                let (shard, entries) = (self.shard.clone(), piece.map(|column| Plain(column.into_owned())));
                calls.push_back(team.call_async(pe, Piece(shard, first, entries, new_reading())));
                outcome = self.rt().flush().and(yield_now(self.rt()).await);
            }
        }
        outcome.and(finish_all(calls.into_iter().map(|call| ((), call)).collect(), |(), ()| ()).await)
    }
}

impl RawView {
    /// The entries of `column`, unless that is empty, for the elements of `pe` at `offsets`.
    fn pick<'a, E: Copy>(&self, column: &'a [E], pe: usize, offsets: Range<usize>) -> Cow<'a, [E]> {
        let spread = &self.shard.spread;
        if column.is_empty() {
            return Cow::Borrowed(column);
        }
        if spread.is_in_order() {
            return Cow::Borrowed(&column[spread.index(pe, offsets.start) - self.start..][..offsets.len()]);
        }
        let mut entries = Vec::with_capacity(offsets.len());
        spread
            .for_each_run(pe, offsets, |index, _, len| entries.extend_from_slice(&column[index - self.start..][..len]));
        Cow::Owned(entries)
    }
}
