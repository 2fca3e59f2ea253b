//! Taking a batch's requests from the program's iterator, and checking them.

use super::shard::View;
use crate::update::Update;
use crate::{Element, Error};

/// How many requests were taken, and why the next was not, if it is not sound.
pub(super) type Taken = (usize, Option<Error>);

/// The largest iterator that is worth moving to registers.
const SMALL: usize = 64;

/// The requests that are left.
pub(super) struct Intake<I> {
    /// It is absent only while it is in use.
    iterator: Option<I>,
    /// How many more may be taken. The requests seem to end there.
    pub(super) allowed: usize,
}

impl<I: Iterator> Intake<I> {
    pub(super) fn new(requests: I) -> Self {
        Self { iterator: Some(requests), allowed: usize::MAX }
    }

    /// The most that may yet be taken.
    pub(super) fn most(&self) -> usize {
        self.iterator.as_ref().and_then(|iterator| iterator.size_hint().1).unwrap_or(usize::MAX).min(self.allowed)
    }

    /// Passes up to `most` sound requests to `visit`: the position of each in this call, its index in the view, and its
    /// operand. A `visit` that captures by value stays in registers too.
    #[inline(never)]
    pub(super) fn visit<T: Element, U: Update<T>>(
        &mut self,
        view: &View<T>,
        most: usize,
        mut visit: impl FnMut(usize, usize, U::Operand),
    ) -> Taken
    where
        I: Iterator<Item = (usize, U::Operand)>,
    {
        // Left in place, the iterator would be stored at each step, and stores limit how far the CPU can read ahead.
        let (mut moved, len, most) =
            (self.iterator.take_if(|_| size_of::<I>() <= SMALL), view.len, most.min(self.allowed));
        let requests = if size_of::<I>() <= SMALL { &mut moved } else { &mut self.iterator };
        let Some(iterator) = requests.as_mut().filter(|_| most > 0) else {
            self.iterator = self.iterator.take().or(moved);
            return (0, None);
        };
        // Iterating from the inside gives each level of a `flat_map` a plain loop.
        let ended = iterator.try_fold(0, move |count, (index, operand)| {
            if index >= len || U::refuse(&operand).is_some() {
                return Err((count, Some((index, operand))));
            }
            visit(count, index, operand);
            if count + 1 == most { Err((most, None)) } else { Ok(count + 1) }
        });
        let (count, refused) = ended.map_or_else(|stopped| stopped, |count| (count, None));
        if moved.is_some() {
            self.iterator = moved;
        }
        self.allowed -= count;
        (count, refused.and_then(|(index, operand)| view.admit::<U>(index, &operand).err()))
    }

    /// Fills `indices` with those in the whole array, and `operands`.
    #[inline(always)]
    pub(super) fn fill<T: Element, U: Update<T>>(
        &mut self,
        view: &View<T>,
        indices: &mut [usize],
        operands: &mut [U::Operand],
    ) -> Taken
    where
        I: Iterator<Item = (usize, U::Operand)>,
    {
        let (start, most) = (view.start, indices.len());
        self.visit::<T, U>(view, most, move |at, index, operand| (indices[at], operands[at]) = (start + index, operand))
    }
}
