//! Requests: what has to be told when an operation ends.

use std::mem;
use std::sync::Arc;

use lamellae_core::backend;
use lamellae_core::{Completion, Epoch, Error, Ledger, Result, Token};
use parking_lot::Mutex;

/// Keeps the buffer of a future alive while the provider uses it.
pub(crate) type KeepAlive = Arc<Vec<u8>>;

/// Counts unfinished operations, for quiet. It holds the error instead once one of them has failed.
#[derive(Clone)]
pub(crate) struct Stream(Arc<Mutex<Result<Ledger>>>);

impl Stream {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Mutex::new(Ok(Ledger::default()))))
    }

    pub(crate) fn watch(&self, done: &Completion) -> Result<()> {
        self.0.lock().as_mut().map(|ledger| ledger.watch(done)).map_err(|error| error.clone())
    }

    fn issue(&self) -> Option<(Self, Epoch)> {
        Some((self.clone(), self.0.lock().as_mut().ok()?.issue()))
    }
}

/// An operation in flight, with the completion and the quiets that wait for it.
pub(crate) struct Request {
    keep: Option<KeepAlive>,
    token: Option<Token>,
    /// Its place in the ledgers of its context and of the whole transport.
    entries: [Option<(Stream, Epoch)>; 2],
}

impl Request {
    /// Counts an operation that the provider has accepted, in `streams` and in `done`.
    pub(crate) fn new(streams: [&Stream; 2], done: Option<&Completion>, keep: Option<&KeepAlive>) -> Self {
        Self { keep: keep.cloned(), token: done.map(Completion::begin), entries: streams.map(Stream::issue) }
    }

    /// Counts an operation that no quiet waits for.
    pub(crate) fn local(done: &Completion) -> Self {
        Self { keep: None, token: Some(done.begin()), entries: [None, None] }
    }

    /// Takes away the part that a quiet waits for, and leaves the part that concerns the buffer.
    pub(crate) fn split_off_quiet(&mut self) -> Self {
        Self { keep: None, token: None, entries: mem::take(&mut self.entries) }
    }
}

impl backend::Request for Request {
    fn complete(self, outcome: Result<Option<u64>, &Error>) {
        // A future takes its buffer back as soon as the token is used.
        drop(self.keep);
        if let Some(token) = self.token {
            token.complete(outcome);
        }
        for (stream, epoch) in self.entries.iter().flatten() {
            if let Err(error) = outcome {
                let ledger = mem::replace(&mut *stream.0.lock(), Err(error.clone()));
                ledger.into_iter().for_each(|ledger| ledger.fail(error));
            } else if let Ok(ledger) = &mut *stream.0.lock() {
                ledger.retire(*epoch);
            }
        }
    }
}
