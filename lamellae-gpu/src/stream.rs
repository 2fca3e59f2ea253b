//! Streams and events.

use std::ffi::c_void;
use std::sync::Arc;

use lamellae_core::Result;

use crate::driver::{Driver, Raw, Status};
use crate::{Device, DevicePtr};

/// A queue of copies and kernels that a device runs in order. This is a handle: clone it, and use it from any thread.
///
/// Dropping it waits for nothing, and its queued work still runs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Stream(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    device: Device,
    raw: Raw,
    /// `None` for a stream that other code owns.
    priority: Option<Priority>,
}

/// HIP runs the streams of each priority on four hardware queues, so one can be held up by a kernel on another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    /// For the program's streams.
    Default,
    /// For this crate's, whose copies the program's kernels may be waiting for.
    Top,
}

/// A mark in a stream.
pub(crate) struct Event {
    device: Device,
    raw: Raw,
}

impl Device {
    /// Makes a stream. It does not synchronize with the driver's default stream.
    ///
    /// Once a process has about 35 streams, CUDA may wait for the device in order to make more, and no copy starts
    /// meanwhile. Make that many before anything waits for a peer.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with(Priority::Default)
    }

    pub(crate) fn stream_with(&self, priority: Priority) -> Result<Stream> {
        let raw = self.with(|driver| {
            let mut spare = self.spare_streams().lock();
            // SAFETY: a spare stream is live.
            let is_idle = |stream| unsafe { driver.query_stream(stream) }.ok().is_ok();
            if let Some(index) = spare.iter().position(|&(its, stream)| its == priority && is_idle(stream)) {
                return Ok(spare.swap_remove(index).1);
            }
            drop(spare);
            let (mut least, mut level, mut raw) = (0, 0, 0);
            // SAFETY: the calls write one value to each place.
            unsafe {
                if priority == Priority::Top {
                    driver.priorities(&raw mut least, &raw mut level).ok()?;
                }
                driver.create_stream(&raw mut raw, level).ok().map(|()| raw)
            }
        });
        let raw = raw.map_err(|status| self.error(status))?;
        Ok(Stream(Arc::new(Inner { device: self.clone(), raw, priority: Some(priority) })))
    }

    /// Wraps a `CUstream`, `cudaStream_t` or `hipStream_t` that other code owns. Null is the default stream.
    ///
    /// # Safety
    /// It must be a stream of this device, and not the per-thread default. It must outlive the result, its clones and
    /// the copies that are queued through them.
    pub unsafe fn stream_from_raw(&self, raw: *mut c_void) -> Stream {
        Stream(Arc::new(Inner { device: self.clone(), raw: raw as Raw, priority: None }))
    }

    pub(crate) fn event(&self) -> Result<Event> {
        // SAFETY: the call writes one handle.
        let raw = self.create(|driver, out| unsafe { driver.create_event(out) })?;
        Ok(Event { device: self.clone(), raw })
    }
}

impl Stream {
    /// The driver's handle, for launching kernels through other libraries.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw as *mut c_void
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Blocks until everything that has been queued is done.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.device().call(|driver| unsafe { driver.synchronize(self.0.raw) })
    }

    /// Whether everything that has been queued is done. It does not wait. A stream that is capturing a graph is not idle.
    pub fn is_idle(&self) -> Result<bool> {
        if self.is_capturing() {
            return Ok(false);
        }
        // SAFETY: the stream is live.
        is_done(self.device(), |driver| unsafe { driver.query_stream(self.0.raw) })
    }

    /// Whether its work is being captured into a graph instead of being run. Transfers are refused meanwhile.
    pub fn is_capturing(&self) -> bool {
        let mut status = 0;
        // SAFETY: the stream is live, and the call writes one integer.
        let outcome = self.device().with(|driver| unsafe { driver.capture_status(&raw mut status, self.0.raw) }.ok());
        outcome.map_or_else(|failure| failure.code == Status::CAPTURE_IMPLICIT, |()| status != 0)
    }

    /// Queues a copy of `len` bytes: the driver's own call, with nothing to track it.
    ///
    /// # Safety
    /// Each range must lie in device memory or pinned memory that stays alive until the copy is done, and they must not
    /// overlap.
    #[inline]
    pub unsafe fn copy(&self, source: DevicePtr, target: DevicePtr, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device().call(|driver| unsafe { driver.copy(target, source, len, self.0.raw) })
    }

    /// # Safety
    /// The range must lie in device memory that stays alive until the stream gets there.
    pub(crate) unsafe fn zero(&self, target: DevicePtr, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device().call(|driver| unsafe { driver.zero(target, len, self.0.raw) })
    }

    /// # Safety
    /// The word must be aligned, and lie in device memory that stays alive until the stream gets there.
    pub(crate) unsafe fn write_word(&self, word: DevicePtr, value: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device().call(|driver| unsafe { driver.write_word(word, value, self.0.raw) })
    }

    /// # Safety
    /// As for [`write_word`](Self::write_word), for each word.
    pub(crate) unsafe fn wait_for_words(&self, first: DevicePtr, count: usize, least: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device().call(|driver| unsafe { driver.wait_for_words(first, count, least, self.0.raw) })
    }
}

impl Event {
    /// Moves the mark to the end of `stream`.
    #[inline]
    pub(crate) fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both are live, and the driver refuses a stream of another device.
        self.device.call(|driver| unsafe { driver.record(self.raw, stream.0.raw) })
    }

    /// Whether the stream has got to the mark.
    #[inline]
    pub(crate) fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is live.
        is_done(&self.device, |driver| unsafe { driver.query(self.raw) })
    }
}

#[inline]
fn is_done(device: &Device, query: impl FnOnce(&dyn Driver) -> Status) -> Result<bool> {
    match device.with(|driver| query(driver).ok()) {
        Ok(()) => Ok(true),
        Err(Status { code: Status::NOT_READY | Status::CAPTURED_EVENT, .. }) => Ok(false),
        Err(status) => Err(device.error(status)),
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.device.spare_streams().lock().extend(self.priority.map(|priority| (priority, self.raw)));
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, which the driver allows while it is pending.
        let _ = self.device.call(|driver| unsafe { driver.destroy_event(self.raw) });
    }
}
