//! The calls that the crate needs from a driver. Everything else is written once, above them.

mod cuda;
mod hip;
mod table;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::NonNull;

use crate::Vendor;

/// A pointer or handle of the driver's.
pub(crate) type Raw = u64;

/// What another process needs in order to map an allocation.
pub(crate) type IpcHandle = [c_char; 64];

/// The capture mode in which a thread's calls do not conflict with the graphs that are being captured. It is the same in
/// both drivers.
pub(crate) const CAPTURE_RELAXED: c_uint = 2;

/// The most words in one wait, which bounds what a wait takes of the driver's queue.
pub(crate) const WORDS_IN_A_WAIT: usize = 8;

/// The addresses of `count` words.
pub(crate) fn words(first: Raw, count: usize) -> impl Iterator<Item = Raw> {
    (first..).step_by(size_of::<u64>()).take(count)
}

/// The outcome of a driver call. The codes that are named here are the same in both drivers.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub(crate) struct Status {
    pub(crate) call: &'static str,
    pub(crate) code: u32,
}

impl Status {
    pub(crate) const SUCCESS: u32 = 0;
    pub(crate) const INVALID_VALUE: u32 = 1;
    pub(crate) const OUT_OF_MEMORY: u32 = 2;
    pub(crate) const NOT_INITIALIZED: u32 = 3;
    pub(crate) const NO_DEVICE: u32 = 100;
    pub(crate) const NOT_READY: u32 = 600;
    pub(crate) const NOT_SUPPORTED: u32 = 801;
    pub(crate) const CAPTURE_IMPLICIT: u32 = 906;
    pub(crate) const CAPTURED_EVENT: u32 = 907;

    pub(crate) fn ok(self) -> Result<(), Self> {
        if self.code == Self::SUCCESS { Ok(()) } else { Err(self) }
    }
}

/// Each method has the contract of the C function that it stands for. Those from `memory_info` on act on the calling
/// thread's current context.
pub(crate) trait Driver: Send + Sync {
    fn error_name(&self, code: u32) -> Option<&'static CStr>;

    /// The context of a device that the whole process shares. It is never released.
    fn context(&self, device: c_int) -> Result<Raw, Status>;

    /// Makes `context` current on this thread. Returns the one to put back, if another was.
    unsafe fn enter(&self, context: Raw) -> Result<Option<Raw>, Status>;

    /// The register that flushes the host data path of the device at `bus`, if it has one.
    fn flush_register(&self, bus: &CStr) -> Result<Option<NonNull<u32>>, Status>;

    /// Whether the device has [`write_word`](Self::write_word) and [`wait_for_words`](Self::wait_for_words).
    fn has_signals(&self, device: c_int) -> bool;

    /// How many streams that wait it takes to hold up a stream of top priority.
    fn hardware_queues(&self) -> usize;

    /// Whether a query of an event fails, and spoils the graph, if the event's stream began a capture after the record.
    fn capture_hides_earlier_events(&self) -> bool;

    /// `processes` is how many of them share the host's devices.
    unsafe fn init(&self, processes: usize) -> Status;
    unsafe fn device_count(&self, out: *mut c_int) -> Status;
    unsafe fn device(&self, out: *mut c_int, ordinal: c_int) -> Status;
    unsafe fn device_name(&self, out: *mut c_char, len: c_int, device: c_int) -> Status;
    unsafe fn bus_id(&self, out: *mut c_char, len: c_int, device: c_int) -> Status;

    unsafe fn memory_info(&self, free: *mut usize, total: *mut usize) -> Status;
    unsafe fn synchronize_device(&self) -> Status;
    /// Memory in which a running kernel sees the writes of others, if the device has that.
    unsafe fn allocate(&self, out: *mut Raw, len: usize) -> Status;
    unsafe fn free(&self, memory: Raw) -> Status;
    unsafe fn allocate_pinned(&self, out: *mut Raw, len: usize) -> Status;
    unsafe fn free_pinned(&self, memory: Raw) -> Status;
    unsafe fn pin(&self, memory: Raw, len: usize) -> Status;
    /// The device's address for host memory that has been pinned.
    unsafe fn pinned_address(&self, out: *mut Raw, memory: Raw) -> Status;
    unsafe fn unpin(&self, memory: Raw) -> Status;
    unsafe fn export(&self, out: *mut IpcHandle, memory: Raw) -> Status;
    unsafe fn import(&self, out: *mut Raw, handle: IpcHandle) -> Status;
    unsafe fn close(&self, memory: Raw) -> Status;

    unsafe fn exchange_capture_mode(&self, mode: *mut c_uint) -> Status;
    unsafe fn priorities(&self, least: *mut c_int, greatest: *mut c_int) -> Status;
    /// A stream that does not synchronize with the default one.
    unsafe fn create_stream(&self, out: *mut Raw, priority: c_int) -> Status;
    unsafe fn query_stream(&self, stream: Raw) -> Status;
    /// Writes zero if the stream is not capturing a graph.
    unsafe fn capture_status(&self, out: *mut c_uint, stream: Raw) -> Status;
    unsafe fn destroy_stream(&self, stream: Raw) -> Status;
    unsafe fn synchronize(&self, stream: Raw) -> Status;
    unsafe fn copy(&self, target: Raw, source: Raw, len: usize, stream: Raw) -> Status;
    unsafe fn zero(&self, target: Raw, len: usize, stream: Raw) -> Status;
    /// Stores a word, after a fence that makes the stream's earlier writes visible to the whole system.
    unsafe fn write_word(&self, word: Raw, value: u64, stream: Raw) -> Status;
    /// Holds the stream up until each of `count` words, at most [`WORDS_IN_A_WAIT`], is at least `least`. The drivers
    /// agree on that only below 2⁶³.
    unsafe fn wait_for_words(&self, first: Raw, count: usize, least: u64, stream: Raw) -> Status;

    /// An event that takes no time stamp.
    unsafe fn create_event(&self, out: *mut Raw) -> Status;
    unsafe fn destroy_event(&self, event: Raw) -> Status;
    unsafe fn record(&self, event: Raw, stream: Raw) -> Status;
    unsafe fn query(&self, event: Raw) -> Status;

    unsafe fn load_module(&self, out: *mut Raw, image: *const c_void) -> Status;
    unsafe fn unload_module(&self, module: Raw) -> Status;
    unsafe fn function(&self, out: *mut Raw, module: Raw, name: *const c_char) -> Status;
    unsafe fn launch(&self, function: Raw, blocks: u32, threads: u32, stream: Raw, values: *mut *mut c_void) -> Status;
}

/// Loads a driver, or says why it cannot.
pub(crate) fn load(vendor: Vendor) -> Result<Box<dyn Driver>, String> {
    Ok(match vendor {
        Vendor::Cuda => Box::new(cuda::Cuda::load()?),
        Vendor::Hip => Box::new(hip::Hip::load()?),
    })
}
