//! What goes through an iteration's stages.

use std::ops::Range;

use super::Iter;
use super::indices::{Indices, Mask};
use crate::pages::{LINE, prefetch};
use crate::team::{Private, Unpacking};
use crate::{Element, Op, Result, Scalar};

/// How many elements usually go through the stages together, and how many futures run at once.
pub(super) const BATCH: usize = 1024;

/// Items, and the index that each came from, in ascending order.
pub(super) struct Items<I> {
    pub(super) indices: Indices,
    pub(super) values: Vec<I>,
    pub(super) ahead: Ahead,
}

/// How many items a stage takes between two [steps](Ahead::step).
const STRIDE: usize = Mask::WORD;

/// The elements that the next batch will read from up to three arrays. The stages prefetch them a little at a time, so that
/// memory is busy while they compute.
#[derive(Clone, Copy, Default)]
pub(super) struct Ahead {
    /// For each array: the next address, and how many cache lines a step fetches.
    arrays: [(usize, usize); 3],
    steps: usize,
}

impl Ahead {
    /// Adds the elements that follow `batch`. Two stages fetch them all.
    pub(super) fn and_after<T>(self, batch: &[T]) -> Self {
        let next = (batch.as_ptr_range().end.addr(), (size_of::<T>() * STRIDE / 2).div_ceil(LINE));
        Self { arrays: [next, self.arrays[0], self.arrays[1]], steps: 2 * (batch.len() / STRIDE) }
    }

    #[inline(always)]
    pub(super) fn step(&mut self) {
        let Some(left) = self.steps.checked_sub(1) else { return };
        self.steps = left;
        for (next, lines) in &mut self.arrays {
            (0..*lines).for_each(|line| prefetch(std::ptr::without_provenance::<u8>(*next + line * LINE)));
            *next += *lines * LINE;
        }
    }
}

impl<I> Items<I> {
    pub(super) fn new(indices: Indices, values: Vec<I>) -> Self {
        Self { indices, values, ahead: Ahead::default() }
    }

    #[inline(always)]
    pub(super) fn map<J>(self, mut change: impl FnMut(I) -> J) -> Items<J> {
        // Collecting would work in place, which keeps the loop from being vectorised.
        let (Self { indices, values, mut ahead }, mut changed) = (self, Vec::new());
        changed.reserve_exact(values.len());
        if const { std::mem::needs_drop::<I>() } {
            changed.extend(values.into_iter().map(change));
        } else {
            for some in values.chunks(STRIDE) {
                ahead.step();
                // SAFETY: each is read once, and dropping the vector does nothing with it.
                changed.extend(some.iter().map(|value| change(unsafe { std::ptr::read(value) })));
            }
        }
        Items { indices, values: changed, ahead }
    }

    #[inline(always)]
    pub(super) fn fold<S>(self, mut state: S, mut step: impl FnMut(S, I) -> S) -> S {
        let (mut values, mut ahead) = (self.values.into_iter(), self.ahead);
        while values.len() > 0 {
            ahead.step();
            state = values.by_ref().take(STRIDE / 2).fold(state, &mut step);
        }
        state
    }

    #[inline(always)]
    pub(super) fn enumerate(self) -> Items<(usize, I)> {
        let Some(Range { mut start, .. }) = self.indices.as_run() else {
            let mut indices = self.indices.list().into_iter();
            return self.map(move |value| (indices.next().unwrap_or_default(), value));
        };
        self.map(move |value| {
            start += 1;
            (start - 1, value)
        })
    }

    /// How many would pass a [`filter`](Self::filter).
    #[inline(always)]
    pub(super) fn count(mut self, keep: impl Fn(&I) -> bool) -> usize {
        let count = |some: &[I]| {
            self.ahead.step();
            some.iter().filter(|value| keep(value)).count()
        };
        self.values.chunks(STRIDE / 2).map(count).sum()
    }

    #[inline(always)]
    pub(super) fn filter(self, keep: impl Fn(&I) -> bool) -> Self {
        let Self { indices, mut values, mut ahead } = self;
        let judge = |some: &[I]| {
            ahead.step();
            let mut flags = [false; STRIDE];
            flags.iter_mut().zip(some).for_each(|(flag, value)| *flag = keep(value));
            Mask::word(flags)
        };
        let mask = Mask(values.chunks(STRIDE).map(judge).collect());
        if const { std::mem::needs_drop::<I>() } {
            let mut positions = 0..;
            values.retain(|_| positions.next().is_some_and(|position| mask.has(position)));
        } else {
            // In place, the CPU would have each load wait for the stores before it.
            let (mut kept, mut count) = (Vec::<I>::with_capacity(values.len()), 0);
            let (from, to) = (values.as_ptr(), kept.as_mut_ptr());
            // SAFETY: the mask has only positions of items, so each moves at most once, and there is room for all. Dropping
            // the old vector does nothing with them.
            unsafe {
                mask.for_each(|position| {
                    to.add(count).write(from.add(position).read());
                    count += 1;
                });
                kept.set_len(count);
            }
            values = kept;
        }
        Self { indices: Indices::Kept(Box::new(indices), mask), values, ahead }
    }
}

/// An item that [`Iter::reduce`] takes: any [`Element`], or a `bool` or tuple that is a [`Scalar`]. The compiler infers
/// `Kind`. This trait is sealed.
pub trait Item<Kind>: Copy + Send {
    #[doc(hidden)]
    fn reduce_present<O: Op<Self>>(
        mine: Result<Option<Self>>,
        op: O,
        iter: &Iter<'_, Self>,
        _: Private,
    ) -> Result<Option<Self>>;
}

impl<T: Element> Item<()> for T {
    #[track_caller]
    fn reduce_present<O: Op<T>>(mine: Result<Option<T>>, op: O, iter: &Iter<'_, T>, _: Private) -> Result<Option<T>> {
        iter.team.run("reduce", async |coll| coll.reduce_present(iter.call.by::<O>(), mine, op).await)
    }
}

macro_rules! items {
    ($([$($field:ident)*] $ty:ty),*) => {$(
        impl<$($field: Scalar),*> Item<bool> for $ty {
            #[track_caller]
            fn reduce_present<O: Op<Self>>(mine: Result<Option<Self>>, op: O, iter: &Iter<'_, Self>, _: Private) -> Result<Option<Self>> {
                let (call, mine, op) = (iter.call.by::<O>(), mine.map(|mine| mine.map(|mine| mine.pack(Private))), Unpacking::<Self, O>::new(op));
                let all = iter.team.run("reduce", async |coll| coll.reduce_present(call, mine, op).await)?;
                Ok(all.map(|all| Self::unpack(all, Private)))
            }
        }
    )*};
}

items!([] bool, [A B] (A, B), [A B C] (A, B, C), [A B C D] (A, B, C, D));
