//! Learning that operations have finished.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::{Poll, Waker};

use parking_lot::{Mutex, MutexGuard};

use crate::{Error, Result};

/// Counts unfinished operations. Give a fresh one to a single operation to await it, or the same one to many.
///
/// An operation that finishes inside the call that starts it leaves the count alone.
#[derive(Clone, Debug, Default)]
pub struct Completion(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    pending: AtomicUsize,
    value: AtomicU64,
    /// Whether `slow` has ever held anything, so that a plain success takes no lock.
    is_slow: AtomicBool,
    slow: Mutex<(Option<Error>, Option<Waker>)>,
}

impl Shared {
    fn slow(&self) -> MutexGuard<'_, (Option<Error>, Option<Waker>)> {
        self.is_slow.store(true, SeqCst);
        self.slow.lock()
    }
}

impl Completion {
    /// A count of zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// Counts one more operation, until the token is used. A transport calls this once it has accepted the operation.
    #[inline]
    pub fn begin(&self) -> Token {
        self.0.pending.fetch_add(1, Relaxed);
        Token { shared: self.0.clone(), is_used: false }
    }

    /// Ready when no operation is unfinished, with the first failure, or else the bits that an atomic fetched.
    #[inline]
    pub fn status(&self) -> Poll<Result<u64>> {
        if self.0.pending.load(SeqCst) != 0 {
            return Poll::Pending;
        }
        let error = self.0.is_slow.load(Relaxed).then(|| self.0.slow.lock().0.clone()).flatten();
        Poll::Ready(error.map_or(Ok(self.0.value.load(Relaxed)), Err))
    }

    /// Like [`status`](Self::status), and if that is pending, `waker` is woken when the count reaches zero.
    pub fn poll(&self, waker: &Waker) -> Poll<Result<u64>> {
        if self.0.pending.load(Acquire) != 0 {
            self.0.slow().1 = Some(waker.clone());
        }
        self.status()
    }
}

/// The handle through which a transport completes one operation. Dropping it fails the operation with [`Error::Closed`].
#[derive(Debug)]
#[must_use = "dropping it fails the operation"]
pub struct Token {
    shared: Arc<Shared>,
    is_used: bool,
}

impl Token {
    /// The operation succeeded.
    pub fn finish(mut self) {
        self.is_used = true;
    }

    /// The operation succeeded and fetched these bits.
    pub fn finish_with(self, value: u64) {
        self.shared.value.store(value, Relaxed);
        self.finish();
    }

    /// The operation failed, and the transport will not touch its buffer again.
    pub fn fail(self, error: Error) {
        self.shared.slow().0.get_or_insert(error);
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        if !self.is_used {
            self.shared.slow().0.get_or_insert(Error::Closed);
        }
        // Either this sees that there is a waker, or its owner sees that the count is zero.
        if self.shared.pending.fetch_sub(1, SeqCst) == 1 && self.shared.is_slow.load(SeqCst) {
            let waker = self.shared.slow.lock().1.take();
            if let Some(waker) = waker {
                waker.wake();
            }
        }
    }
}

/// The group of operations in a [`Ledger`] that were issued between two quiets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch(u64);

/// Implements [`Context::quiet`](crate::Context::quiet) for operations that finish in any order: a watcher waits for
/// those issued before it, and is not held up by later ones. Dropping the ledger fails its watchers.
#[derive(Debug, Default)]
pub struct Ledger {
    /// The number of the oldest epoch.
    first: u64,
    /// The epochs that have watchers, each with its count of unfinished operations.
    watched: VecDeque<(usize, Vec<Token>)>,
    /// That count for the epoch after them.
    open: usize,
}

impl Ledger {
    /// Counts an operation.
    #[inline]
    pub fn issue(&mut self) -> Epoch {
        self.open += 1;
        Epoch(self.first + self.watched.len() as u64)
    }

    /// Notes that an operation is visible at its target.
    ///
    /// # Panics
    /// If `epoch` has no unfinished operation in this ledger.
    #[inline]
    pub fn retire(&mut self, epoch: Epoch) {
        match epoch.0.wrapping_sub(self.first) as usize {
            index if index == self.watched.len() => self.open = self.open.checked_sub(1).expect("it was issued"),
            index => self.retire_watched(index),
        }
    }

    fn retire_watched(&mut self, index: usize) {
        self.watched[index].0 -= 1;
        while let Some((_, watchers)) = self.watched.pop_front_if(|(open, _)| *open == 0) {
            self.first += 1;
            watchers.into_iter().for_each(Token::finish);
        }
    }

    /// Holds `done` until every operation issued so far has been retired.
    #[inline]
    pub fn watch(&mut self, done: &Completion) {
        if self.open > 0 {
            self.watched.push_back((std::mem::take(&mut self.open), Vec::new()));
        }
        if let Some((_, watchers)) = self.watched.back_mut() {
            watchers.push(done.begin());
        }
    }

    /// Fails every watcher with `error`.
    pub fn fail(self, error: &Error) {
        self.watched.into_iter().flat_map(|(_, watchers)| watchers).for_each(|token| token.fail(error.clone()));
    }

    /// Whether every operation has been retired.
    pub fn is_idle(&self) -> bool {
        self.open == 0 && self.watched.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watcher_waits_for_earlier_operations_only() {
        let (mut ledger, done) = (Ledger::default(), Completion::new());
        let early = ledger.issue();
        ledger.watch(&done);
        let (late, _never) = (ledger.issue(), ledger.issue());
        ledger.retire(late);
        assert_eq!(done.status(), Poll::Pending);
        ledger.retire(early);
        assert_eq!(done.status(), Poll::Ready(Ok(0)));
        assert!(!ledger.is_idle());
    }

    #[test]
    fn a_dropped_token_is_a_failure() {
        let done = Completion::new();
        drop(done.begin());
        assert_eq!(done.status(), Poll::Ready(Err(Error::Closed)));
    }
}
