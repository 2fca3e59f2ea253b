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
pub(super) struct Predecessors(Mutex<BTreeMap<(usize, Pe), Stages<Completion>>>);

/// A signal through the relay follows an operation that has been sent, since the owner keeps them in order. A signal to
/// a mapped word follows only one that has arrived.
#[derive(Default)]
pub(super) struct Stages<T> {
    pub(super) sent: T,
    pub(super) arrived: T,
}

/// What an operation has in order to hold back the next signal.
pub(super) type Hold = Stages<Token>;

impl Stages<Completion> {
    fn hold(&self) -> Hold {
        Hold { sent: self.sent.begin(), arrived: self.arrived.begin() }
    }

    fn is_pending(&self) -> bool {
        self.arrived.status().is_pending()
    }
}

impl Predecessors {
    pub(super) fn add_put(&self, stream: &Stream, pe: Pe) -> Hold {
        let (mut all, key) = (self.0.lock(), (stream.as_raw().addr(), pe));
        if !all.contains_key(&key) {
            all.retain(|_, stages| stages.is_pending());
        }
        all.entry(key).or_default().hold()
    }

    /// Counts a signal, and gives what it must follow. Later puts do not hold it up.
    fn add_signal(&self, stream: &Stream, pe: Pe) -> (Stages<Completion>, Hold) {
        let next = Stages::default();
        let hold = next.hold();
        (self.0.lock().insert((stream.as_raw().addr(), pe), next).unwrap_or_default(), hold)
    }

    fn any(&self, stream: &Stream, pe: Pe) -> bool {
        self.0.lock().get(&(stream.as_raw().addr(), pe)).is_some_and(Stages::is_pending)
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
        let (earlier, hold) = stream.map(|stream| gpu.predecessors.add_signal(stream, self.pe)).unzip();
        let (sent, arrived) = hold.map(|hold| (hold.sent, hold.arrived)).unzip();
        let delivery = self.deliver(gpu.share(), reached, earlier.unwrap_or_default(), sent);
        adding.add(Some(self.context), async move { report(arrived, delivery.await) });
        gpu.base.engine.notify();
        Ok(true)
    }

    async fn deliver(
        self,
        gpu: Arc<Gpu>,
        reached: Completion,
        earlier: Stages<Completion>,
        sent: Option<Token>,
    ) -> Result<()> {
        finished(&reached).await?;
        match self.word {
            Place::Mapped(word) => {
                finished(&earlier.arrived).await?;
                // SAFETY: this piece keeps the region from being freed.
                let written = unsafe { start_write(&gpu, word, self.value) }.await?;
                report(sent, finished(&written).await)
            }
            Place::Far(far) => {
                if let Err(closed) = finished(&earlier.sent).await {
                    // Only the later stage is told the cause.
                    return finished(&earlier.arrived).await.and(Err(closed));
                }
                far.signal(&gpu, self.value, sent).await
            }
        }
    }
}

/// Queues the storing of `value` to `word` on the engine's own stream.
///
/// # Safety
/// The word must be aligned, and lie in device memory that is kept until the result has finished or the job has ended.
pub(super) async unsafe fn start_write(gpu: &Gpu, word: DevicePtr, value: u64) -> Result<Completion> {
    let done = Completion::new();
    // SAFETY: the caller's promise.
    until(|| Ok(unsafe { gpu.opened().engine.try_signal(None, (word, value), 0, Some(&done)) }?)).await?;
    Ok(done)
}
