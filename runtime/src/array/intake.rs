//! Taking a batch's requests from the program's iterator, and checking them.

use super::shard::View;
use crate::update::Update;
use crate::{Element, Error};

/// How many requests were taken, and why the next was not, if it is not sound.
pub(super) type Taken = (usize, Option<Error>);

/// The largest iterator that is worth moving to registers.
const SMALL: usize = 64;

/// The requests that are left. The iterator is absent only while it is in use.
pub(super) struct Intake<I>(Option<I>);

impl<I> Intake<I> {
    pub(super) fn new(requests: I) -> Self {
        Self(Some(requests))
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
        let (mut moved, len) = (self.0.take_if(|_| size_of::<I>() <= SMALL), view.len);
        let requests = if size_of::<I>() <= SMALL { &mut moved } else { &mut self.0 };
        let Some(iterator) = requests else { return (0, None) };
        let (mut count, mut refused) = (0, None);
        while count < most
            && let Some((index, operand)) = iterator.next()
        {
            if index >= len || U::refuse(&operand).is_some() {
                refused = Some((index, operand));
                break;
            }
            visit(count, index, operand);
            count += 1;
        }
        if moved.is_some() {
            self.0 = moved;
        }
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
