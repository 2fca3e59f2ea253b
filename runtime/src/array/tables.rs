//! Giving a private table, which has an entry for every element, to the owners.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::bytes_of;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::plain::Plain;
use super::shard::{Shard, View};
use crate::base::{Inside, Place, Progress};
use crate::batch::{call_size, finish_all, yield_now};
use crate::lifetimes::Handle;
use crate::region::Access;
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

/// `U` with a combined operand. An element that had no request is not touched.
pub(super) struct UnlessNothing<U>(U);

impl<T, U: Update<T, Operand: Element>> Update<T> for UnlessNothing<U> {
    type Operand = U::Operand;

    #[inline(always)]
    fn apply(value: &mut T, operand: U::Operand) {
        if U::COMBINE.is_none_or(|combine| bytes_of(&combine.nothing) != bytes_of(&operand)) {
            U::apply(value, operand);
        }
    }
}

/// Takes a copy of the element as it was before and after some updates `U`, and makes the same change.
pub(super) struct Rebase<U>(U);

impl<T: Element, U: Update<T>> Update<T> for Rebase<U> {
    type Operand = [T; 2];

    #[inline(always)]
    fn apply(value: &mut T, copies: [T; 2]) {
        *value = rebase::<T, U>(*value, copies);
    }
}

/// Turns the entries of a piece of a table into updates.
pub(super) trait Reading<T>: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {
    type Entry: Element;

    fn apply(&self, elements: &mut [T], entries: &[Self::Entry]);
}

/// Each entry is an operand of `U`.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct Operands<U>(PhantomData<fn() -> U>);

impl<U> Clone for Operands<U> {
    fn clone(&self) -> Self {
        Self(PhantomData)
    }
}

impl<T: Element, U: Update<T, Operand: Element>> Reading<T> for Operands<U> {
    type Entry = U::Operand;

    fn apply(&self, elements: &mut [T], entries: &[U::Operand]) {
        elements.iter_mut().zip(entries).for_each(|(element, &operand)| U::apply(element, operand));
    }
}

/// Each entry says how often to apply one operand.
#[derive(Serialize, Deserialize)]
#[serde(bound = "O: Element")]
struct Counts<O, U>(Plain<O>, PhantomData<fn() -> U>);

impl<O: Element, U> Clone for Counts<O, U> {
    fn clone(&self) -> Self {
        Self(Plain(self.0.0.clone()), PhantomData)
    }
}

impl<T: Element, O: Element, U: Update<T, Operand = O>> Reading<T> for Counts<O, U> {
    type Entry = u8;

    fn apply(&self, elements: &mut [T], counts: &[u8]) {
        let multiples = U::COMBINE.expect("only such updates are counted").multiples(self.0.0[0]);
        let multiples = Vec::from_iter(multiples.take(1 + usize::from(counts.iter().copied().fold(0, u8::max))));
        let counted = elements.iter_mut().zip(counts).filter(|&(_, &count)| count > 0);
        counted.for_each(|(element, &count)| U::apply(element, multiples[usize::from(count)]));
    }
}

/// The entries for the elements from an offset on.
#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Element")]
struct Piece<T, R: Reading<T>>(Handle<Shard>, usize, Plain<R::Entry>, R);

impl<T: Element, R: Reading<T>> Am for Piece<T, R> {
    type Output = ();

    async fn run(self, _: &World) {
        let Self(shard, first, Plain(entries), reading) = self;
        // This fails only when the job has ended, and then no reply leaves.
        let Ok(_permit) = shard.locks.acquire(Access::Write).await else { return };
        let _inside = Inside::new(Place::Array);
        // SAFETY: the lock is held, and only a handle that may write sends this.
        reading.apply(unsafe { &mut *shard.own(first..first.saturating_add(entries.len())) }, &entries);
    }
}

/// The team's lock is the caller's concern.
impl<T: Element> View<T> {
    /// Updates each element. `operands` gives those for a run of indices.
    pub(super) async fn update_all<U: Update<T, Operand: Element>, I: Iterator<Item = U::Operand>>(
        &self,
        operands: impl Fn(Range<usize>) -> I,
        is_idle: impl Fn(&U::Operand) -> bool,
    ) -> Result<()> {
        self.hand_over(Operands::<U>(PhantomData), operands, is_idle).await
    }

    /// Applies `operand` to each element as often as `counts` says.
    pub(super) async fn repeat<U: Update<T, Operand: Element>>(
        &self,
        operand: U::Operand,
        counts: &[u8],
    ) -> Result<()> {
        let reading = Counts::<_, U>(Plain(vec![operand]), PhantomData);
        self.hand_over(reading, |run| counts[run].iter().copied(), |&count| count == 0).await
    }

    /// A piece whose entries are all idle is left out, so it waits for no guard.
    async fn hand_over<R: Reading<T>, I: Iterator<Item = R::Entry>>(
        &self,
        reading: R,
        entries_of: impl Fn(Range<usize>) -> I,
        is_idle: impl Fn(&R::Entry) -> bool,
    ) -> Result<()> {
        let (team, size) = (self.team(), size_of::<R::Entry>().max(1));
        let step = call_size(self.rt(), self.shard.longest.saturating_mul(size), 16).div_ceil(size);
        let (mut calls, mut outcome, mut entries) = (VecDeque::<Pending<()>>::new(), Ok(()), Vec::new());
        // Each PE starts with its neighbour, and does its own share while the others' travel.
        for pe in (team.my_pe() + 1..team.num_pes()).chain(0..=team.my_pe()) {
            let part = self.part(pe);
            for first in part.clone().step_by(step) {
                let offsets = first..part.end.min(first + step);
                entries.clear();
                self.shard.spread.for_each_run(pe, offsets.clone(), |index, _, len| {
                    entries.extend(entries_of(index - self.start..index - self.start + len));
                });
                if entries.iter().all(&is_idle) {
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
                self.rt().observer.count(|tally| tally.batch(entries.len()));
                if let Ok(Some(reach)) = self.reach(pe, Access::Write, false) {
                    let _inside = Inside::new(Place::Array);
                    self.count_direct(pe, entries.len());
                    // SAFETY: the reach is leave to do so.
                    let apply = || reading.apply(unsafe { &mut *reach.at(&offsets) }, &entries);
                    outcome = self.rt().guard(std::any::type_name::<R>(), apply).map_err(Error::from);
                    continue;
                }
                let (shard, entries) = (self.shard.clone(), Plain(std::mem::take(&mut entries)));
                calls.push_back(team.call_async(pe, Piece(shard, first, entries, reading.clone())));
                outcome = self.rt().flush().and(yield_now(self.rt()).await);
            }
        }
        outcome.and(finish_all(calls.into_iter().map(|call| ((), call)).collect(), |(), ()| ()).await)
    }
}
