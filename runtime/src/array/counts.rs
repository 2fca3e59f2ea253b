//! Giving a table of counts to the owners, who repeat one update that many times on each element.

use std::collections::VecDeque;
use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

use super::plain::Plain;
use super::request::apply;
use super::shard::{Shard, View};
use crate::base::{Inside, Place, Progress};
use crate::batch::{finish_all, yield_now};
use crate::lifetimes::Handle;
use crate::region::Access;
use crate::update::{Combine, Update};
use crate::{Am, Element, Pending, Result, World};

/// The most messages that are under way.
const WINDOW: usize = 8;

impl<O: Copy> Combine<O> {
    /// The operands that are as good as `operand` no times, once, twice, and so on.
    pub(super) fn multiples(self, operand: O) -> impl Iterator<Item = O> {
        std::iter::successors(Some(self.nothing), move |&sum| Some((self.combine)(sum, operand)))
    }
}

/// The counts of the elements from the offset `first` on.
#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Element, U::Operand: Element")]
struct Repeat<T, U: Update<T>> {
    shard: Handle<Shard<T>>,
    first: usize,
    counts: Plain<u8>,
    operand: Plain<U::Operand>,
    update: PhantomData<fn() -> U>,
}

impl<T: Element, U: Update<T, Operand: Element>> Am for Repeat<T, U> {
    type Output = ();

    async fn run(self, _: &World) {
        // This fails only when the job has ended, and then no reply leaves.
        let Ok(_permit) = self.shard.locks.acquire(Access::Write).await else { return };
        let (_inside, Plain(counts)) = (Inside::new(Place::Lock), self.counts);
        let multiples = U::COMBINE.expect("only such updates are counted").multiples(self.operand.0[0]);
        let multiples = Vec::from_iter(multiples.take(1 + usize::from(counts.iter().copied().fold(0, u8::max))));
        let elements = self.shard.own(self.first..self.first.saturating_add(counts.len()));
        for (offset, count) in counts.into_iter().enumerate().filter(|&(_, count)| count > 0) {
            // SAFETY: the lock is held, and only a handle whose mode allows `U` sends this.
            unsafe { apply::<T, U>(elements, offset, multiples[usize::from(count)]) };
        }
    }
}

impl<T: Element> View<T> {
    /// Applies `operand` to each element as often as `counts` says. The team's lock is the caller's concern.
    pub(super) async fn repeat<U: Update<T, Operand: Element>>(
        &self,
        operand: U::Operand,
        counts: &[u8],
    ) -> Result<()> {
        let (team, step) = (self.team(), self.rt().max_message * 15 / 16);
        let (mut calls, mut outcome) = (VecDeque::<Pending<()>>::new(), Ok(()));
        // Each PE starts with its neighbour, and does its own share while the others' travel.
        for pe in (team.my_pe() + 1..team.num_pes()).chain(0..=team.my_pe()) {
            let part = self.part(pe);
            for first in part.clone().step_by(step) {
                let mut piece = vec![0; step.min(part.end - first)];
                self.shard.spread.for_each_run(pe, first..first + piece.len(), |index, at, len| {
                    piece[at..][..len].copy_from_slice(&counts[index - self.start..][..len]);
                });
                if calls.len() == WINDOW
                    && let Some(oldest) = calls.pop_front()
                {
                    outcome = outcome.and(oldest.await);
                }
                if outcome.is_ok() && piece.iter().any(|&count| count > 0) {
                    self.rt().observer.count(|tally| tally.batch(piece.iter().filter(|&&count| count > 0).count()));
                    let (shard, counts, operand) = (self.shard.clone(), Plain(piece), Plain(vec![operand]));
                    let message = Repeat::<T, U> { shard, first, counts, operand, update: PhantomData };
                    calls.push_back(team.call_async(pe, message));
                    outcome = self.rt().flush().and(yield_now(self.rt()).await);
                }
            }
        }
        outcome.and(finish_all(calls.into_iter().map(|call| ((), call)).collect(), |(), ()| ()).await)
    }
}
