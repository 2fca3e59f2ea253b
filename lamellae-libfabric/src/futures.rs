//! Operations as futures.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use lamellae_core::{Atomic, Completion, Context, Lane, Pe, RemoteSegment, Result};

use crate::context::FabricContext;
use crate::engine::RETRY;
use crate::{Libfabric, ffi};

/// A stream of operations whose calls are futures. They finish while a [`Driver`](crate::Driver) runs, or while anything
/// else polls the transport. Clones share one stream.
///
/// A future owns its buffer, so dropping or forgetting it is safe: what it has started still finishes, and
/// [`quiet`](Self::quiet) waits for that.
#[derive(Clone)]
pub struct AsyncContext(FabricContext);

impl fmt::Debug for AsyncContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncContext").field("pe", &self.0.shared.me).finish_non_exhaustive()
    }
}

impl Libfabric {
    /// Opens a stream of operations for async code.
    pub fn async_context(&self) -> AsyncContext {
        AsyncContext(FabricContext::new(&self.shared))
    }
}

pub(crate) fn register_waker(list: &mut Vec<Waker>, waker: &Waker) {
    if !list.iter().rev().take(8).any(|known| known.will_wake(waker)) {
        list.push(waker.clone());
    }
}

fn check_range(segment: &RemoteSegment, offset: usize, len: usize) -> Result<()> {
    if offset.checked_add(len).is_some_and(|end| end <= segment.len) {
        return Ok(());
    }
    Err(ffi::failure(format!("{len} bytes at offset {offset} do not fit in a segment of {} bytes", segment.len)))
}

async fn finish(done: &Completion) -> Result<u64> {
    poll_fn(|task| done.poll(task.waker())).await
}

impl AsyncContext {
    /// Repeats `attempt` until the transport takes it.
    async fn start(&self, mut attempt: impl FnMut() -> Result<bool>) -> Result<()> {
        let shared = &self.0.shared;
        poll_fn(|task| {
            let mut started = attempt()?;
            if !started {
                // Room that appears from here on wakes the task, and the second attempt finds any that came before.
                register_waker(&mut shared.tasks.lock().retriers, task.waker());
                started = attempt()?;
            }
            if !started {
                // No event announces a new connection, and there may be no driver, so any poll checks the time to retry.
                shared.with(|engine| Ok(*engine.retry_at.get_or_insert_with(|| Instant::now() + RETRY)))?;
                shared.engine.sleeper.wake();
            }
            // In these cases no descriptor will tell a sleeping driver that it has work.
            if !started || !shared.wakeup.is_exact() {
                let drivers = std::mem::take(&mut shared.tasks.lock().drivers);
                drivers.into_iter().for_each(Waker::wake);
            }
            if started { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    async unsafe fn transfer(
        &self,
        put: bool,
        segment: &RemoteSegment,
        offset: usize,
        mut buffer: Vec<u8>,
    ) -> Result<Vec<u8>> {
        check_range(segment, offset, buffer.len())?;
        // An address, unlike a pointer, lets the future move between threads.
        let (base, len) = (buffer.as_mut_ptr().expose_provenance(), buffer.len());
        let (buffer, done, mut at) = (Arc::new(buffer), Completion::new(), 0);
        while at < len {
            self.start(|| {
                let rest = (std::ptr::with_exposed_provenance_mut(base + at), len - at);
                // SAFETY: the range was checked, and the operation keeps the buffer alive; nothing else touches it.
                let taken = unsafe { self.0.transfer(put, (segment, offset + at), rest, &done, Some(&buffer)) }?;
                at += taken;
                Ok(taken > 0)
            })
            .await?;
        }
        finish(&done).await?;
        Ok(Arc::unwrap_or_clone(buffer))
    }

    /// Copies `source` to `offset` in `target`, and gives it back. The bytes are visible after the next
    /// [`quiet`](Self::quiet). A range outside the segment is an error.
    ///
    /// # Safety
    /// `target` must be attached through this transport, and stay alive until the put is visible.
    pub async unsafe fn put(&self, target: &RemoteSegment, offset: usize, source: Vec<u8>) -> Result<Vec<u8>> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(true, target, offset, source) }.await
    }

    /// Fills `target` from `offset` in `source`, and gives it back. A range outside the segment is an error.
    ///
    /// # Safety
    /// `source` must be attached through this transport, and stay alive until the get has finished.
    pub async unsafe fn get(&self, source: &RemoteSegment, offset: usize, target: Vec<u8>) -> Result<Vec<u8>> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(false, source, offset, target) }.await
    }

    /// Performs `atomic` and returns the word's previous bits. A word outside the segment is an error.
    ///
    /// # Safety
    /// The word must be aligned. `target` must be attached through this transport, and stay alive until the operation
    /// has finished.
    pub async unsafe fn fetch(&self, target: &RemoteSegment, offset: usize, atomic: Atomic) -> Result<u64> {
        check_range(target, offset, atomic.ty.size())?;
        let done = Completion::new();
        // SAFETY: the range was checked, and the rest is the caller's promise.
        self.start(|| unsafe { self.0.try_atomic(target, offset, atomic, Some(&done)) }).await?;
        finish(&done).await
    }

    /// Sends a message, waiting for room. It is copied in one step, so a dropped future has sent all of it or nothing.
    pub async fn send(&self, pe: Pe, lane: Lane, message: &[u8]) -> Result<()> {
        self.start(|| self.0.try_send(pe, lane, &[message])).await
    }

    /// Waits for a message, and returns it with its sender. Dropping the future loses none.
    pub async fn receive(&self, lane: Lane) -> Result<(Pe, Vec<u8>)> {
        poll_fn(|task| {
            let mut message = self.0.take(lane)?;
            if message.is_none() {
                register_waker(&mut self.0.shared.tasks.lock().receivers, task.waker());
                message = self.0.take(lane)?;
            }
            message.map_or(Poll::Pending, |message| Poll::Ready(Ok(message)))
        })
        .await
    }

    /// Waits until every operation started so far on this stream is visible at its target, or has arrived.
    pub async fn quiet(&self) -> Result<()> {
        let done = Completion::new();
        self.0.quiet(&done)?;
        finish(&done).await.map(drop)
    }
}
