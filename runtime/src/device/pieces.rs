//! Transfers of several steps. Each is a future that any pass of progress polls, because a put or a quiet has to finish
//! where handlers may not run.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};

use lamellae_core::{Completion, Epoch, Ledger, Token};
use parking_lot::{Mutex, MutexGuard};

use crate::base::Base;
use crate::{Error, Result};

struct Piece {
    steps: Pin<Box<dyn Future<Output = Result<()>> + Send>>,
    /// The stream whose quiet waits for it.
    counted: Option<(u64, Epoch)>,
}

#[derive(Default)]
pub(crate) struct Pieces {
    unfinished: AtomicUsize,
    /// Locked while they are polled, and before any other lock of this module's parent.
    running: Mutex<Vec<Piece>>,
    ledgers: Mutex<BTreeMap<u64, Ledger>>,
}

/// The right to add a piece. Whoever ends the job waits for this, and so finds the piece.
pub(crate) struct Adding<'a>(&'a Pieces, MutexGuard<'a, Vec<Piece>>);

impl Adding<'_> {
    /// A quiet of `stream` waits for `steps`. An error from them ends the job.
    pub(crate) fn add(mut self, stream: Option<u64>, steps: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        let counted = stream.map(|stream| (stream, self.0.ledgers.lock().entry(stream).or_default().issue()));
        self.1.push(Piece { steps: Box::pin(steps), counted });
        self.0.unfinished.store(self.1.len(), SeqCst);
        self
    }
}

impl Pieces {
    /// Fails once the job has ended.
    pub(crate) fn adding(&self, base: &Base) -> Result<Adding<'_>> {
        let running = self.running.lock();
        base.check().map(|()| Adding(self, running))
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.unfinished.load(SeqCst) > 0
    }

    /// Advances every piece, and returns whether one finished.
    pub(crate) fn poll(&self, base: &Base) -> Result<bool> {
        let Some(mut running) = self.is_busy().then(|| self.running.try_lock()).flatten() else { return Ok(false) };
        base.check()?;
        let (before, mut outcome, mut cx) = (running.len(), Ok(()), Context::from_waker(Waker::noop()));
        running.retain_mut(|piece| {
            let Poll::Ready(end) = piece.steps.as_mut().poll(&mut cx) else { return true };
            if let (Ok(()), Some((stream, epoch))) = (&end, piece.counted) {
                let mut ledgers = self.ledgers.lock();
                ledgers.entry(stream).and_modify(|ledger| ledger.retire(epoch));
                ledgers.retain(|_, ledger| !ledger.is_idle());
            }
            outcome = outcome.clone().and(end);
            false
        });
        // A piece that has failed stays counted, so that no quiet succeeds before the job has ended.
        outcome?;
        self.unfinished.store(running.len(), SeqCst);
        Ok(running.len() < before)
    }

    /// Holds `done` until the pieces of one stream, or of all, have finished.
    pub(crate) fn quiet(&self, stream: Option<u64>, done: &Completion) {
        let streams = stream.map_or(0..=u64::MAX, |stream| stream..=stream);
        self.ledgers.lock().range_mut(streams).for_each(|(_, ledger)| ledger.watch(done));
    }

    /// Drops every piece, which fails whoever waits for it.
    pub(crate) fn abandon(&self) {
        self.running.lock().clear();
        self.ledgers.lock().clear();
    }
}

/// Gives the end of a piece to whoever waits for it. They may hear of a failure before the thread that polls has ended
/// the job, and must get the cause.
pub(crate) fn report(token: Option<Token>, end: Result<()>) -> Result<()> {
    match (token, &end) {
        (Some(token), Ok(())) => token.finish(),
        (Some(token), Err(Error::Transport(cause))) => token.fail(cause.clone()),
        _ => {}
    }
    end
}

pub(crate) fn until(mut ready: impl FnMut() -> Result<bool>) -> impl Future<Output = Result<()>> {
    poll_fn(move |_| ready().map(|ready| ready.then_some(())).transpose().map_or(Poll::Pending, Poll::Ready))
}

pub(crate) fn finished(done: &Completion) -> impl Future<Output = Result<()>> {
    poll_fn(|_| done.status().map(|status| Ok(status.map(drop)?)))
}
