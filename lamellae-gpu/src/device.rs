//! Finding a device, and calling its driver from any thread.

use std::ffi::{CStr, c_char, c_int};
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use lamellae_core::{Error, Result};
use parking_lot::Mutex;

use crate::driver::{self, CAPTURE_RELAXED, Driver, Raw, Status};
use crate::hdp::HostDataPath;
use crate::stream::Priority;
use crate::waits::Waiting;
use crate::{Options, Vendor};

/// A device's PCI address as text, padded with zeroes. Unlike its number, it is the same in every process of a host.
pub(crate) type BusId = [u8; 24];

/// How long a drop waits for the device's running work.
const DROP_PATIENCE: Duration = Duration::from_millis(500);

/// Why no device could be opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// No usable driver library was found.
    #[error("no GPU driver: {0}; install NVIDIA's driver or ROCm, or add its folder to LD_LIBRARY_PATH")]
    NoDriver(String),
    /// The driver does not have that device.
    #[error(
        "no GPU number {wanted}: the {vendor} driver shows {count} device(s); \
         check the number, CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES, and access to the device files"
    )]
    #[non_exhaustive]
    NoDevice {
        /// The driver that was asked.
        vendor: Vendor,
        /// The number that was asked for.
        wanted: usize,
        /// How many there are.
        count: usize,
    },
    /// The driver failed.
    #[error(transparent)]
    Driver(#[from] Error),
}

/// One accelerator. This is a handle: clone it, and use it from any thread.
///
/// It uses the context that the CUDA runtime and other libraries share, so its pointers and streams work with theirs. A
/// call leaves another context that was current on the thread as it found it.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    loaded: Loaded,
    handle: c_int,
    context: Raw,
    ordinal: usize,
    name: String,
    bus: BusId,
    hdp: HostDataPath,
    coherent: bool,
    /// Streams whose handles have gone. Destroying one can wait for a kernel, so they are used again instead.
    spare_streams: Mutex<Vec<(Priority, Raw)>>,
    /// What was dropped while the device was busy.
    deferred: Mutex<Vec<Release>>,
    /// Whether a thread is still waiting for the device on behalf of a drop.
    is_watched: AtomicBool,
}

/// The call that gives something back to the driver.
type Release = Box<dyn FnOnce(&dyn Driver) -> Status + Send>;

/// A driver that has been initialised.
struct Loaded {
    driver: Box<dyn Driver>,
    vendor: Vendor,
    count: usize,
}

impl Loaded {
    fn new(vendor: Vendor, processes: usize) -> Result<Self, OpenError> {
        let mut loaded = Self { driver: driver::load(vendor).map_err(OpenError::NoDriver)?, vendor, count: 0 };
        let mut count = 0;
        // SAFETY: the second call writes one integer.
        match unsafe {
            loaded.driver.init(processes).ok().and_then(|()| loaded.driver.device_count(&raw mut count).ok())
        } {
            Err(status) if status.code != Status::NO_DEVICE => return Err(loaded.error(status).into()),
            _ => loaded.count = count as usize,
        }
        Ok(loaded)
    }

    /// The first driver that has a device. If none has, the error of a driver that is installed is preferred.
    fn find(options: &Options) -> Result<Self, OpenError> {
        let (mut absent, mut failure) = (Vec::new(), None);
        for vendor in options.vendor.map_or(vec![Vendor::Cuda, Vendor::Hip], |vendor| vec![vendor]) {
            match Self::new(vendor, options.processes) {
                Ok(loaded) if loaded.count > 0 => return Ok(loaded),
                Ok(_) => failure = failure.or(Some(OpenError::NoDevice { vendor, wanted: options.device, count: 0 })),
                Err(OpenError::NoDriver(reason)) => absent.push(reason),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(failure.unwrap_or_else(|| OpenError::NoDriver(absent.join(", and "))))
    }

    #[cold]
    fn error(&self, Status { call, code }: Status) -> Error {
        let name = self.driver.error_name(code).map_or("an unknown error".into(), CStr::to_string_lossy);
        Error::Backend { backend: self.vendor.name(), message: format!("{call} failed with {name} ({code})") }
    }
}

impl Device {
    /// How many devices the driver that `options` picks shows to this process. None is an error.
    pub fn count(options: &Options) -> Result<usize, OpenError> {
        Loaded::find(options).map(|loaded| loaded.count)
    }

    /// Loads the driver and opens the device that `options` names.
    pub fn open(options: &Options) -> Result<Self, OpenError> {
        let (loaded, ordinal) = (Loaded::find(options)?, options.device);
        if ordinal >= loaded.count {
            return Err(OpenError::NoDevice { vendor: loaded.vendor, wanted: ordinal, count: loaded.count });
        }
        let (driver, mut device, mut name, mut bus) = (&*loaded.driver, 0, [0u8; 256], BusId::default());
        // SAFETY: each call is told of less room than there is, so both strings end with a zero.
        let mut describe = || unsafe {
            driver.device(&raw mut device, ordinal as c_int).ok()?;
            driver.device_name(name.as_mut_ptr().cast::<c_char>(), name.len() as c_int - 1, device).ok()?;
            driver.bus_id(bus.as_mut_ptr().cast::<c_char>(), bus.len() as c_int - 1, device).ok()?;
            driver.context(device)
        };
        let context = describe().map_err(|status| loaded.error(status))?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        let hdp = HostDataPath::new(options.hdp_flush);
        let own = CStr::from_bytes_until_nul(&bus).unwrap_or_default();
        hdp.include(driver, own).map_err(|status| loaded.error(status))?;
        let coherent = options.hdp_flush && !hdp.is_needed();
        let (handle, (spare_streams, deferred, is_watched)) = (device, Default::default());
        Ok(Self(Arc::new(Inner {
            loaded,
            handle,
            context,
            ordinal,
            name,
            bus,
            hdp,
            coherent,
            spare_streams,
            deferred,
            is_watched,
        })))
    }

    /// Its driver.
    pub fn vendor(&self) -> Vendor {
        self.0.loaded.vendor
    }

    /// Its number among the devices that this process sees.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// The name of its model.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// How many bytes of its memory are free, and how many it has.
    pub fn memory_info(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call writes one size to each.
        self.call(|driver| unsafe { driver.memory_info(&raw mut free, &raw mut total) }).map(|()| (free, total))
    }

    /// Pushes writes that came over PCIe into the memory of this device and of the peers that it maps. It does nothing
    /// on coherent hardware, which includes all of NVIDIA's.
    #[inline]
    pub fn flush_host_data_path(&self) {
        self.0.hdp.flush();
    }

    /// Whether [`flush_host_data_path`](Self::flush_host_data_path) does anything.
    #[inline]
    pub fn needs_flush(&self) -> bool {
        self.0.hdp.is_needed()
    }

    /// Whether its streams can write and wait for signals. With CUDA, that takes a driver for 11.7 or later, and two
    /// hardware queues. With HIP it takes fine-grained memory, so ask after the memory has been allocated.
    pub fn has_signals(&self) -> bool {
        self.0.loaded.driver.has_signals(self.0.handle) && self.hardware_queues() > 1
    }

    pub(crate) fn hardware_queues(&self) -> usize {
        self.0.loaded.driver.hardware_queues()
    }

    pub(crate) fn capture_hides_earlier_events(&self) -> bool {
        self.0.loaded.driver.capture_hides_earlier_events()
    }

    pub(crate) fn spare_streams(&self) -> &Mutex<Vec<(Priority, Raw)>> {
        &self.0.spare_streams
    }

    /// Has every later flush cover the device at `bus`. It fails if that needs a register which this process cannot see.
    pub(crate) fn include_in_flush(&self, bus: &BusId) -> Result<()> {
        let bus =
            CStr::from_bytes_until_nul(bus).map_err(|_| Error::Corrupt("a device's address has no end".into()))?;
        self.0.hdp.include(&*self.0.loaded.driver, bus).map_err(|status| self.error(status))
    }

    /// Whether the driver was asked for its flush register, and named none.
    pub(crate) fn is_coherent(&self) -> bool {
        self.0.coherent
    }

    /// Waits for every copy and kernel. A device that has faulted runs nothing.
    pub(crate) fn wait_until_idle(&self) {
        // SAFETY: the call only waits.
        let _ = self.call(|driver| unsafe { driver.synchronize_device() });
    }

    pub(crate) fn bus(&self) -> &BusId {
        &self.0.bus
    }

    pub(crate) fn error(&self, status: Status) -> Error {
        self.0.loaded.error(status)
    }

    /// Runs `calls` with the device's context current, and in the mode that leaves the program's graph captures alone.
    #[inline]
    pub(crate) fn with<T>(&self, calls: impl FnOnce(&dyn Driver) -> Result<T, Status>) -> Result<T, Status> {
        self.0.with(calls)
    }

    #[inline]
    pub(crate) fn call(&self, call: impl FnOnce(&dyn Driver) -> Status) -> Result<()> {
        self.with(|driver| call(driver).ok()).map_err(|status| self.error(status))
    }

    /// Makes a call that writes a new handle to the place that it is given.
    pub(crate) fn create(&self, call: impl FnOnce(&dyn Driver, *mut Raw) -> Status) -> Result<Raw> {
        let mut raw = 0;
        self.call(|driver| call(driver, &raw mut raw)).map(|()| raw)
    }

    /// Gives something back to the driver once no copy or kernel can be using it. If the driver fails there is nobody to
    /// tell, and it takes everything back when the process exits.
    pub(crate) fn release(&self, call: impl FnOnce(&dyn Driver) -> Status) {
        self.0.release(call);
    }

    /// A [`release`](Self::release) that is put off while a stream waits for a signal, or if the device stays busy. The
    /// caller may be returning the very error that ends the job, whose peers a kernel is spinning for.
    pub(crate) fn release_or_defer(&self, call: impl FnOnce(&dyn Driver) -> Status + Send + 'static) {
        self.0.deferred.lock().push(Box::new(call));
        self.release_deferred_unless_busy();
    }

    pub(crate) fn release_deferred_unless_busy(&self) {
        let is_due = !self.0.deferred.lock().is_empty() && !Waiting::any(self);
        if is_due && self.becomes_idle() {
            self.release_deferred();
        }
    }

    /// The drivers can only wait for a whole device without a limit, so another thread does that.
    fn becomes_idle(&self) -> bool {
        if self.0.is_watched.swap(true, SeqCst) {
            return false;
        }
        let (device, (report, reported)) = (self.clone(), mpsc::channel());
        let watcher = std::thread::Builder::new().name("lamellae-gpu".into()).spawn(move || {
            device.wait_until_idle();
            device.0.is_watched.store(false, SeqCst);
            drop(device);
            let _ = report.send(());
        });
        if watcher.is_err() {
            self.0.is_watched.store(false, SeqCst);
        }
        reported.recv_timeout(DROP_PATIENCE).is_ok()
    }

    /// Makes the releases that were put off. If there are any, it waits for the device's running work.
    pub(crate) fn release_deferred(&self) {
        self.0.release_deferred();
    }
}

impl Inner {
    fn release(&self, call: impl FnOnce(&dyn Driver) -> Status) {
        // SAFETY: the call only waits.
        let _ = self.with(|driver| unsafe { driver.synchronize_device() }.ok().and_then(|()| call(driver).ok()));
    }

    fn release_deferred(&self) {
        let deferred = std::mem::take(&mut *self.deferred.lock());
        deferred.into_iter().for_each(|call| self.release(call));
    }

    #[inline]
    fn with<T>(&self, calls: impl FnOnce(&dyn Driver) -> Result<T, Status>) -> Result<T, Status> {
        let (driver, mut mode) = (&*self.loaded.driver, CAPTURE_RELAXED);
        // SAFETY: the context is never released.
        let previous = unsafe { driver.enter(self.context) }?;
        // SAFETY: the call reads and writes one integer. It fails only in a driver that has no such modes.
        let mut exchange = || unsafe { driver.exchange_capture_mode(&raw mut mode) }.ok().is_ok();
        let (is_relaxed, result) = (exchange(), calls(driver));
        if is_relaxed {
            exchange();
        }
        // SAFETY: it was current on this thread a moment ago.
        previous.map_or(Ok(None), |context| unsafe { driver.enter(context) })?;
        result
    }
}

impl Drop for Inner {
    /// A stream that still has work is left for the driver to take back when the process exits.
    fn drop(&mut self) {
        self.release_deferred();
        for (_, stream) in std::mem::take(self.spare_streams.get_mut()) {
            // SAFETY: the stream is live, and has no handle left.
            let _ = self.with(|driver| unsafe {
                driver.query_stream(stream).ok().and_then(|()| driver.destroy_stream(stream).ok())
            });
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({} {}: {})", self.vendor(), self.ordinal(), self.name())
    }
}
