//! One step of a plan: reading or updating each of its distinct elements, in place or by calls to their owners.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::Range;

use lamellae_core::racy;
use serde::{Deserialize, Serialize};

use super::plain::{OffsetSlice, Plain};
use super::request::{access, apply_all};
use super::routes::Routes;
use super::shard::{Shard, View};
use crate::base::{Inside, Place, Progress};
use crate::batch::{call_size, finish_all};
use crate::lifetimes::Handle;
use crate::update::Update;
use crate::{Am, Element, Error, Pending, Result, World, pages};

/// Over a network, a call may be as long as this many messages.
const MESSAGES: usize = 8;

/// The calls under way hold at most as many bytes as this many messages do.
const WINDOW: usize = 4 * MESSAGES;

/// A call counts as at least this many bytes, which bounds their number.
const SHORTEST: usize = 512;

/// In a job that routes, requests leave when they have this many bytes between them, which lets routing bundle them.
const BUNDLE: usize = 8 << 10;

/// The range that ascending `offsets` fill, if they have no gap, as those of a halo often do not.
fn as_run(offsets: OffsetSlice<'_>) -> Option<Range<usize>> {
    Some(offsets.get(0)..offsets.get(offsets.len() - 1) + 1).filter(|run| run.len() == offsets.len())
}

/// Updates each element with its own operand, or with the only one.
fn update_run<T, U: Update<T, Operand: Element>>(elements: &mut [T], operands: &[U::Operand]) {
    let _inside = Inside::new(Place::Array);
    match *operands {
        [only] => elements.iter_mut().for_each(|element| U::apply(element, only)),
        _ => elements.iter_mut().zip(operands).for_each(|(element, &operand)| U::apply(element, operand)),
    }
}

/// Requests for consecutive elements, which need no offsets. It fetches only if it changes nothing.
#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Element, U::Operand: Element")]
struct ApplyRun<T, U: Update<T>>(Handle<Shard>, Range<usize>, Plain<U::Operand>, PhantomData<fn() -> (T, U)>);

impl<T: Element, U: Update<T, Operand: Element>> Am for ApplyRun<T, U> {
    type Output = Plain<T>;

    async fn run(self, _: &World) -> Plain<T> {
        let (Self(shard, offsets, Plain(operands), _), mut found) = (self, Vec::new());
        // This fails only when the job has ended, and then no reply leaves.
        let Ok(_permit) = shard.locks.acquire(access::<U>()).await else { return Plain(found) };
        // SAFETY: the lock is held, and only a handle whose mode allows `U` sends this.
        unsafe {
            match U::IS_LOAD.0 {
                true => pages::extend(&mut found, &*shard.own(offsets)),
                false => update_run::<T, U>(&mut *shard.own(offsets), &operands),
            }
        }
        Plain(found)
    }
}

impl<T: Element> View<T> {
    /// Applies an operand to each distinct element of `routes`, or loads them into `found`.
    pub(super) async fn replay<U: Update<T, Operand: Element>, const FETCH: bool>(
        &self,
        routes: &Routes,
        operands: &[U::Operand],
        found: &mut [T],
    ) -> Result<()> {
        let (_lock, mut calls, mut outcome) = (self.lock(access::<U>()).await?, VecDeque::new(), Ok(()));
        let store = |found: &mut [T], piece: Range<usize>, Plain(values): Plain<T>| {
            found.get_mut(piece).into_iter().flatten().zip(values).for_each(|(place, value)| *place = value);
        };
        // What an element takes in a call or in its reply, whichever is longer.
        let (rt, size) = (self.rt(), if FETCH { size_of::<T>().max(4) } else { 4 + size_of::<U::Operand>() });
        let cut = |&(pe, ref all): &(usize, Range<usize>)| {
            let (step, end) = ((call_size(rt, all.len() * size, MESSAGES) / size).max(1), all.end);
            all.clone().step_by(step).map(move |first| (pe, first..end.min(first + step), first + step >= end))
        };
        let (window, weight) = (WINDOW * rt.max_message, |piece: &Range<usize>| SHORTEST.max(piece.len() * size));
        let (mut pieces, mut under_way, mut unflushed) = (Vec::new(), 0, 0);
        routes.owners.iter().for_each(|owner| pieces.extend(cut(owner)));
        for (pe, piece, is_last) in pieces {
            let (offsets, operands) = (routes.offsets.slice(piece.clone()), &operands[piece.clone()]);
            let target = found.get_mut(piece.clone()).unwrap_or_default();
            match self.replay_in_place::<U, FETCH>(pe, offsets, operands, target) {
                Some(applied) => outcome = outcome.and(applied),
                None => {
                    (under_way, unflushed) = (under_way + weight(&piece), unflushed + piece.len() * size);
                    calls.push_back((piece, self.replay_by_call::<U, FETCH>(pe, offsets, operands)));
                }
            }
            // The calls to one owner leave together, unless they fill the window first.
            if (is_last || under_way > window) && unflushed >= if rt.routes.is_some() { BUNDLE } else { 1 } {
                (outcome, unflushed) = (outcome.and(rt.flush()), 0);
            }
            while under_way > window
                && let Some((piece, oldest)) = calls.pop_front()
            {
                under_way -= weight(&piece);
                outcome = outcome.and(oldest.await.map(|values| store(found, piece, values)));
            }
        }
        outcome.and(finish_all(calls.into(), |piece, values| store(found, piece, values)).await)
    }

    /// The offsets ascend, so even a peer's elements are cheap to reach in place. `None` means that they cannot be just now.
    fn replay_in_place<U: Update<T, Operand: Element>, const FETCH: bool>(
        &self,
        pe: usize,
        offsets: OffsetSlice<'_>,
        operands: &[U::Operand],
        target: &mut [T],
    ) -> Option<Result<()>> {
        let reach = self.reach(pe, access::<U>(), self.is_one_sided::<U>()).ok()??;
        let (all, run) = (reach.at(&(0..offsets.get(offsets.len() - 1) + 1)), as_run(offsets));
        assert!(!FETCH || target.len() == offsets.len(), "each element has a place");
        self.count_direct(pe, offsets.len());
        // SAFETY: the reach is leave to do so, and no offset is greater than the last, which `at` has checked.
        let apply = || unsafe {
            match run.map(|run| reach.at(&run)) {
                Some(run) if FETCH => racy::copy(run.cast(), target.as_mut_ptr().cast(), size_of_val(target)),
                Some(run) => update_run::<T, U>(&mut *run, operands),
                None if FETCH => {
                    let first = all.cast::<T>();
                    target.iter_mut().enumerate().for_each(|(at, place)| *place = first.add(offsets.get(at)).read());
                }
                None => drop(apply_all::<T, U, false>(reach.elements, offsets, operands)),
            }
        };
        Some(self.rt().guard(std::any::type_name::<U>(), apply).map_err(Error::from))
    }

    fn replay_by_call<U: Update<T, Operand: Element>, const FETCH: bool>(
        &self,
        pe: usize,
        offsets: OffsetSlice<'_>,
        operands: &[U::Operand],
    ) -> Pending<Plain<T>> {
        let Some(run) = as_run(offsets) else { return self.submit::<U, FETCH>(pe, offsets, operands) };
        self.team().call_async(pe, ApplyRun::<T, U>(self.shard.clone(), run, Plain(operands.to_vec()), PhantomData))
    }
}
