//! What goes through an iteration's stages.

use std::borrow::Cow;
use std::ops::Range;

use super::Iter;
use super::layout::Place;
use super::shard::View;
use crate::pages::{LINE, prefetch};
use crate::team::{Private, Unpacking};
use crate::{Element, Op, Result, Scalar};

/// Items, and the index that each came from, in ascending order.
pub(super) struct Items<I> {
    pub(super) indices: Indices,
    pub(super) values: Vec<I>,
    pub(super) ahead: Ahead,
}

/// How many items a stage takes between two [steps](Ahead::step).
pub(super) const STRIDE: usize = 64;

/// The elements that the next batch will read from up to two arrays. The stages prefetch them a little at a time, so that
/// memory is busy while they compute.
#[derive(Clone, Copy, Default)]
pub(super) struct Ahead {
    /// For each array: the next address, and how many cache lines a step fetches.
    arrays: [(usize, usize); 2],
    steps: usize,
}

impl Ahead {
    /// Adds the elements that follow `batch`. Two stages fetch them all.
    pub(super) fn and_after<T>(self, batch: &[T]) -> Self {
        let next = (batch.as_ptr_range().end.addr(), (size_of::<T>() * STRIDE / 2).div_ceil(LINE));
        Self { arrays: [next, self.arrays[0]], steps: 2 * (batch.len() / STRIDE) }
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
    pub(super) fn map<J>(self, change: impl Fn(I) -> J) -> Items<J> {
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
}

pub(super) enum Indices {
    /// They are consecutive, so another array's elements at them are one range.
    Run(Range<usize>),
    /// Those of a run of this PE's elements, so an array that is laid out alike has its elements at the same offsets.
    Own(Place, Range<usize>),
    Listed(Vec<usize>),
}

impl Indices {
    pub(super) fn first(&self) -> Option<usize> {
        match self {
            Self::Run(run) => run.clone().next(),
            Self::Own(place, offsets) => Some(place.index(offsets.start)),
            Self::Listed(listed) => listed.first().copied(),
        }
    }

    pub(super) fn as_run(&self) -> Option<Range<usize>> {
        match self {
            Self::Run(run) => Some(run.clone()),
            Self::Own(place, offsets) => Some(place.index(offsets.start)..place.index(offsets.end - 1) + 1)
                .filter(|run| run.len() == offsets.len()),
            Self::Listed(_) => None,
        }
    }

    pub(super) fn list(&self) -> Cow<'_, [usize]> {
        match (self, self.as_run()) {
            (Self::Listed(listed), _) => listed.into(),
            (Self::Own(place, offsets), None) => offsets.clone().map(|offset| place.index(offset)).collect(),
            (_, run) => run.unwrap_or_default().collect(),
        }
    }

    /// The offsets of the elements of `view` at these indices, if they are a run of this PE's.
    pub(super) fn offsets_in<T: Element>(&self, view: &View<T>) -> Option<Range<usize>> {
        if let Self::Own(place, offsets) = self { (*place == view.place()).then(|| offsets.clone()) } else { None }
    }
}

/// An item that [`Iter::reduce`] takes: any [`Element`], or a `bool` or tuple that is a [`Scalar`]. The compiler infers
/// `Kind`. This trait is sealed.
pub trait Item<Kind>: Copy + Send {
    #[doc(hidden)]
    fn reduce_present<O: Op<Self>>(
        mine: Option<Self>,
        op: O,
        iter: &Iter<'_, Self>,
        _: Private,
    ) -> Result<Option<Self>>;
}

impl<T: Element> Item<()> for T {
    #[track_caller]
    fn reduce_present<O: Op<T>>(mine: Option<T>, op: O, iter: &Iter<'_, T>, _: Private) -> Result<Option<T>> {
        iter.team.run("reduce", async |coll| coll.reduce_present(iter.call.by::<O>(), mine, op).await)
    }
}

macro_rules! items {
    ($([$($field:ident)*] $ty:ty),*) => {$(
        impl<$($field: Scalar),*> Item<bool> for $ty {
            #[track_caller]
            fn reduce_present<O: Op<Self>>(mine: Option<Self>, op: O, iter: &Iter<'_, Self>, _: Private) -> Result<Option<Self>> {
                let (call, mine, op) = (iter.call.by::<O>(), mine.map(|mine| mine.pack(Private)), Unpacking::<Self, O>::new(op));
                let all = iter.team.run("reduce", async |coll| coll.reduce_present(call, mine, op).await)?;
                Ok(all.map(|all| Self::unpack(all, Private)))
            }
        }
    )*};
}

items!([] bool, [A B] (A, B), [A B C] (A, B, C), [A B C D] (A, B, C, D));
