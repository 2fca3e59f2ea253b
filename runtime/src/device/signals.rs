//! Signals that keep their place behind the puts of a GPU stream.
//!
//! Usually the driver does that: the signal is a write on the same stream. It cannot if the word is not mapped, if an
//! earlier put to that PE is still in the relay, or if the host data path must be flushed in between. The signal is then
//! a piece, which waits for the stream and for those puts, and writes the word through the engine or the relay.

use std::collections::BTreeMap;
use std::sync::Arc;

use lamellae_core::{Completion, Pe, Token};
use lamellae_gpu::{DevicePtr, Stream};
use parking_lot::Mutex;

use super::pieces::{finished, report, until};
use super::{Gpu, Place};
use crate::Result;

/// For each stream and target, the relayed puts and deferred signals that the next signal must follow.
#[derive(Default)]
pub(super) struct Predecessors(Mutex<BTreeMap<(usize, Pe), Completion>>);

impl Predecessors {
    /// Counts a put, until the token is used.
    pub(super) fn add_put(&self, stream: &Stream, pe: Pe) -> Token {
        let (mut all, key) = (self.0.lock(), (stream.as_raw().addr(), pe));
        if !all.contains_key(&key) {
            all.retain(|_, unfinished| unfinished.status().is_pending());
        }
        all.entry(key).or_default().begin()
    }

    /// Counts a signal, and gives what it must follow. Later puts do not hold it up.
    fn add_signal(&self, stream: &Stream, pe: Pe) -> (Completion, Token) {
        let next = Completion::new();
        let token = next.begin();
        (self.0.lock().insert((stream.as_raw().addr(), pe), next).unwrap_or_default(), token)
    }

    fn any(&self, stream: &Stream, pe: Pe) -> bool {
        self.0.lock().get(&(stream.as_raw().addr(), pe)).is_some_and(|unfinished| unfinished.status().is_pending())
    }
}

/// A value to store to a word of a device region.
#[derive(Clone, Copy)]
pub(crate) struct SignalWrite {
    pub(crate) pe: Pe,
    pub(crate) word: Place,
    pub(crate) value: u64,
    /// The [group](super::group) whose quiet waits for it.
    pub(crate) context: u64,
}

impl SignalWrite {
    /// Starts it: behind the work of `stream`, or else at once. Returns `false` for "would block".
    ///
    /// # Safety
    /// The word must be an element of a region, which is not freed before this PE has completed its transfers.
    pub(crate) unsafe fn try_start(self, gpu: &Gpu, stream: Option<&Stream>) -> Result<bool> {
        let (open, reached) = (gpu.opened(), Completion::new());
        if let Place::Mapped(word) = self.word
            && stream.is_none_or(|stream| !open.device.needs_flush() && !gpu.predecessors.any(stream, self.pe))
        {
            // SAFETY: the caller's promise.
            return Ok(unsafe { open.engine.try_signal(stream, (word, self.value), self.context, None) }?);
        }
        let adding = gpu.pieces.adding(&gpu.base)?;
        if !stream.map_or(Ok(true), |stream| open.engine.try_mark(stream, self.context, &reached))? {
            return Ok(false);
        }
        let (earlier, token) = stream.map(|stream| gpu.predecessors.add_signal(stream, self.pe)).unzip();
        let (shared, first) = (gpu.share(), [reached, earlier.unwrap_or_default()]);
        adding.add(Some(self.context), async move { report(token, self.deliver(shared, first).await) });
        gpu.base.engine.notify();
        Ok(true)
    }

    async fn deliver(self, gpu: Arc<Gpu>, first: [Completion; 2]) -> Result<()> {
        for done in &first {
            finished(done).await?;
        }
        match self.word {
            // SAFETY: this piece keeps the region from being freed.
            Place::Mapped(word) => unsafe { write(&gpu, word, self.value) }.await,
            Place::Far(far) => far.signal(&gpu, self.value).await,
        }
    }
}

/// Stores `value` to `word` through the engine's own stream.
///
/// # Safety
/// The word must be aligned, and lie in device memory that is kept until this has finished or the job has ended.
pub(super) async unsafe fn write(gpu: &Gpu, word: DevicePtr, value: u64) -> Result<()> {
    let done = Completion::new();
    // SAFETY: the caller's promise.
    until(|| Ok(unsafe { gpu.opened().engine.try_signal(None, (word, value), 0, Some(&done)) }?)).await?;
    finished(&done).await
}
