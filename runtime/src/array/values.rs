//! One PE's walk over a whole array.

use std::collections::VecDeque;
use std::fmt;

use super::{Array, Mode};
use crate::base::Progress;
use crate::batch::call_size;
use crate::{Element, Pending, Result};

/// Over a network, a fetch may be as long as this many messages.
const MESSAGES: usize = 8;

/// How many fetches are under way.
const AHEAD: usize = 4;

/// The elements of every PE, in order. See [`Array::values`].
#[must_use = "iterators are lazy"]
pub struct Values<T, M> {
    array: Array<T, M>,
    /// The first index that has not been asked for.
    next: usize,
    fetches: VecDeque<Pending<Vec<T>>>,
    arrived: std::vec::IntoIter<T>,
}

impl<T: Element, M: Mode> Array<T, M> {
    /// Iterates over the elements of every PE, in order, while the next are being fetched: about 128 KiB or, far into a
    /// walk over a network, up to 1 MiB. It is not collective.
    /// It ends after an error.
    #[doc(alias = "onesided_iter")]
    pub fn values(&self) -> Values<T, M> {
        Values { array: self.clone(), next: 0, fetches: VecDeque::new(), arrived: Vec::new().into_iter() }
    }
}

impl<T: Element, M: Mode> Values<T, M> {
    #[inline(never)]
    #[track_caller]
    fn refill(&mut self) -> Result<()> {
        let view = &self.array.view;
        view.check_may_wait("values")?;
        while self.fetches.len() <= AHEAD && self.next < view.len {
            // A walk that has come far is likely to go on, so its fetches grow.
            let bytes = call_size(view.rt(), self.next * size_of::<T>(), MESSAGES);
            let len = (bytes / size_of::<T>()).max(1).min(view.len - self.next);
            self.fetches.push_back(view.get_async(self.next, len));
            self.next += len;
        }
        if let Some(fetch) = self.fetches.pop_front() {
            self.arrived = view.rt().wait("values", fetch)?.into_iter();
        }
        Ok(())
    }
}

impl<T: Element, M: Mode> Iterator for Values<T, M> {
    type Item = Result<T>;

    #[inline]
    #[track_caller]
    fn next(&mut self) -> Option<Result<T>> {
        if self.arrived.len() == 0
            && (self.next < self.array.len() || !self.fetches.is_empty())
            && let Err(error) = self.refill()
        {
            self.next = self.array.len();
            self.fetches.clear();
            return Some(Err(error));
        }
        self.arrived.next().map(Ok)
    }
}

impl<T, M> fmt::Debug for Values<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Values").field("array", &self.array).finish_non_exhaustive()
    }
}
