//! Taking a batch's requests from the program's iterator, and checking them.

use super::buckets::Rows;
use super::layout::Simple;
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

/// Where the program wants a batch's results.
pub(super) struct Lent<'a, E>(pub(super) &'a mut E);

// SAFETY: only a batch's future holds one. A blocking call polls and drops that on its own thread, and an `_async` call
// requires an iterator that is `Send`, and lends a vector of elements.
unsafe impl<I> Send for Intake<I> {}
// SAFETY: as above.
unsafe impl<E> Send for Lent<'_, E> {}

impl<E> Lent<'_, E> {
    /// The place, if it is a vector, which can be filled with no copy in between.
    #[inline(always)]
    pub(super) fn as_vec<T: Element>(&mut self) -> Option<&mut Vec<T>> {
        // SAFETY: the types differ at most in lifetimes, and an element is plain data, which borrows nothing.
        (typeid::of::<E>() == typeid::of::<Vec<T>>()).then(|| unsafe { &mut *std::ptr::from_mut(self.0).cast() })
    }
}

impl<T, E: Extend<T>> Extend<T> for Lent<'_, E> {
    #[inline(always)]
    fn extend<I: IntoIterator<Item = T>>(&mut self, results: I) {
        self.0.extend(results);
    }
}

impl<I: Iterator> Intake<I> {
    pub(super) fn new(requests: I) -> Self {
        Self { iterator: Some(requests), allowed: usize::MAX }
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
        // Iterating from the inside gives each level of a `flat_map` a plain loop. It carries nothing but the count, to spare
        // registers: spilling a pointer that the iterator stores through can double the time of the loop.
        let mut refused = None;
        let note = &mut refused;
        let ended = iterator.try_fold(0, move |count, (index, operand)| {
            let reason = U::refuse(&operand);
            if index >= len || reason.is_some() {
                refuse(note, index, reason);
                return Err(count);
            }
            visit(count, index, operand);
            if count + 1 == most { Err(most) } else { Ok(count + 1) }
        });
        let (Ok(count) | Err(count)) = ended;
        if moved.is_some() {
            self.iterator = moved;
        }
        self.allowed -= count;
        (count, refused.and_then(|(index, reason)| view.admit_unless(index, reason).err()))
    }
}

#[cold]
#[inline(never)]
fn refuse<R>(note: &mut Option<(usize, R)>, index: usize, reason: R) {
    *note = Some((index, reason));
}

/// An [`Intake`], whatever its iterator.
pub(super) trait Source<T, U: Update<T>>: Send {
    /// The most requests that may yet be taken.
    fn most(&self) -> usize;

    /// Fills `indices` with those in the whole array, and `operands`.
    fn fill(&mut self, view: &View<T>, indices: &mut [usize], operands: &mut [U::Operand]) -> Taken;

    /// # Safety
    /// As for [`Rows::take`].
    unsafe fn sort(
        &mut self,
        view: (&View<T>, Simple),
        rows: &mut Rows<U::Operand>,
        operands: &mut [U::Operand],
    ) -> Taken;
}

impl<T: Element, U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>> Source<T, U> for Intake<I> {
    unsafe fn sort(
        &mut self,
        view: (&View<T>, Simple),
        rows: &mut Rows<U::Operand>,
        operands: &mut [U::Operand],
    ) -> Taken {
        // SAFETY: the caller's promise.
        unsafe { rows.take::<T, U, I>(self, view, operands) }
    }

    fn most(&self) -> usize {
        self.iterator.as_ref().and_then(|iterator| iterator.size_hint().1).unwrap_or(usize::MAX).min(self.allowed)
    }

    fn fill(&mut self, view: &View<T>, indices: &mut [usize], operands: &mut [U::Operand]) -> Taken {
        let (start, most, operands) = (view.start, indices.len(), &mut operands[..indices.len()]);
        // SAFETY: `visit` gives positions below `most`, which is the length of both.
        self.visit::<T, U>(view, most, move |at, index, operand| unsafe {
            (*indices.get_unchecked_mut(at), *operands.get_unchecked_mut(at)) = (start + index, operand);
        })
    }
}
