//! GPU memory in the address space, on CUDA and HIP (feature `gpu`).
//!
//! ```no_run
//! # lamellae::run(|world| {
//! let (mine, inbox) = (world.device_region::<f32>(1000)?, world.device_region::<f32>(1000)?);
//! mine.local().put(0, &[world.my_pe() as f32; 1000])?;
//! world.quiet()?;
//! inbox.at((world.my_pe() + 1) % world.num_pes()).put_from(0, &mine)?;
//! world.barrier()?;
//! world.all_reduce(&inbox, lamellae::Sum)?;
//! # Ok::<(), lamellae::Error>(()) }).unwrap();
//! ```
//!
//! A PE opens its device on first use. Until then, no driver is loaded.

mod allocate;
mod host;
mod part;
mod pieces;
mod region;
mod relay;

use std::sync::OnceLock;
use std::time::Duration;

use lamellae_core::{Completion, Pe};
use lamellae_gpu::{CopyEngine, DeviceHeap};
pub use lamellae_gpu::{CopyStats, Device, DevicePtr, Kernel, Memory, OpenError, Options, Pinned, Stream, Vendor};
use parking_lot::Mutex;
pub use part::DevicePart;
use pieces::Pieces;
pub use region::DeviceRegion;
use relay::Relay;

use crate::objects::Value;
use crate::runtime::Runtime;
use crate::{Error, LogLevel, Result, World};

/// One PE's use of a GPU, and the hooks through which the rest of the runtime drives it.
#[derive(Default)]
pub(crate) struct Gpu {
    pieces: Pieces,
    /// Made when some region first has a part that is not mapped.
    relay: OnceLock<Relay>,
    open: OnceLock<Open>,
    /// Held while either is being made.
    opening: Mutex<()>,
}

struct Open {
    engine: CopyEngine,
    heap: DeviceHeap,
    device: Device,
}

impl Gpu {
    /// The device, which is opened now if it has not been: as `choice`, as the settings say, or by the PE's place on its
    /// host.
    fn open(&self, rt: &Runtime, choice: Option<usize>) -> Result<&Open> {
        rt.engine.check()?;
        let _opening = self.opening.lock();
        if let Some(open) = self.open.get() {
            return Ok(open);
        }
        let (settings, mut options) = (&rt.settings.gpu, Options::default());
        options.vendor = settings.hip.map(|hip| if hip { Vendor::Hip } else { Vendor::Cuda });
        (options.events, options.staging, options.hdp_flush) = (settings.events, settings.staging, settings.hdp_flush);
        let place = rt.transport.hosts().neighbours(rt.me).take_while(|&pe| pe != rt.me).count();
        let number = choice.or(settings.device).map_or_else(|| Device::count(&options).map(|count| place % count), Ok);
        let device = number.and_then(|number| {
            options.device = number;
            Device::open(&options)
        });
        let device = device.map_err(|error| Error::Gpu { pe: rt.me, detail: error.to_string() })?;
        let engine = CopyEngine::new(&device, &options).map_err(|error| refusal(rt, error))?;
        let heap = DeviceHeap::new(&device).map_err(|error| refusal(rt, error))?;
        Ok(self.open.get_or_init(|| Open { engine, heap, device }))
    }

    /// For code that has a device region, or is making one.
    #[inline]
    fn opened(&self) -> &Open {
        self.open.get().expect("the device is opened before a region is made on it")
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.open.get().is_some()
    }

    /// Whether a transfer may be in flight.
    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.open.get().is_some_and(|open| open.engine.is_busy() || self.pieces.is_busy())
    }

    #[inline]
    pub(crate) fn poll(&self, rt: &Runtime) -> Result<bool> {
        let Some(open) = self.open.get() else { return Ok(false) };
        Ok(open.engine.poll()? | self.pieces.poll(rt)?)
    }

    /// Whether transfers of the GPU's can refer to this value of an object.
    pub(crate) fn is_device_memory(&self, value: &Value) -> bool {
        value.is::<region::DeviceBlock>()
    }

    /// A finished copy wakes nobody.
    pub(crate) fn longest_sleep(&self) -> Duration {
        if self.is_busy() { CopyEngine::NAP } else { Duration::MAX }
    }

    /// Flushes the host data path, on hardware that needs it.
    #[inline]
    pub(crate) fn flush(&self) {
        if let Some(open) = self.open.get() {
            open.device.flush_host_data_path();
        }
    }

    /// Holds `done` until the transfers of one stream, or of all, are complete.
    pub(crate) fn quiet(&self, stream: Option<u64>, done: &Completion) -> Result<()> {
        self.pieces.quiet(stream, done);
        Ok(self.open.get().map_or(Ok(()), |open| open.engine.quiet(stream, done))?)
    }

    pub(crate) fn receive(&self, rt: &Runtime, from: Pe, body: &[u8]) -> Result<()> {
        self.relay
            .get()
            .ok_or_else(|| Error::Decode("it is for a GPU that is not in use".into()))?
            .receive(rt, from, body)
    }

    /// Fails every transfer, once the job has ended. Afterwards no host buffer of the program's is touched.
    pub(crate) fn abandon(&self) {
        self.pieces.abandon();
        self.open.get().inspect(|open| open.engine.close(&lamellae_core::Error::Closed));
    }

    pub(crate) fn log_use(&self, rt: &Runtime) {
        if let Some(Open { engine, device, .. }) = self.open.get() {
            let (CopyStats { high_water, events, .. }, name) = (engine.stats(), device.name());
            let usage = format!("at most {high_water} of {events} events were in use; LAMELLAE_GPU_EVENTS sets that");
            rt.settings.log.log(LogLevel::Info, &format!("PE {}, GPU {} ({name}): {usage}", rt.me, device.ordinal()));
        }
    }
}

/// A failure to get something from the driver, after which the job can go on.
fn refusal(rt: &Runtime, error: lamellae_core::Error) -> Error {
    match error {
        lamellae_core::Error::OutOfMemory { requested, detail } => Error::OutOfMemory { pe: rt.me, requested, detail },
        other => Error::Gpu { pe: rt.me, detail: other.to_string() },
    }
}

/// The GPU. A PE has one, and any of its threads may use it.
impl World {
    /// This PE's device, for making streams and loading kernels. Unless one was [selected](Self::select_gpu) or
    /// [set](crate::Builder::gpu_device), the PEs of a host take its devices in turn.
    ///
    /// # Errors
    /// [`Error::Gpu`] if there is no driver or no device. The job can go on.
    pub fn gpu(&self) -> Result<&Device> {
        self.rt.gpu.open(&self.rt, None).map(|open| &open.device)
    }

    /// Makes device `number` this PE's. It is not collective, and must come before any other use of the GPU.
    pub fn select_gpu(&self, number: usize) -> Result<&Device> {
        let device = &self.rt.gpu.open(&self.rt, Some(number))?.device;
        match device.ordinal() {
            current if current == number => Ok(device),
            current => Err(Error::InvalidArgument(format!(
                "cannot select GPU {number}: this PE already uses GPU {current}; select before the first device region"
            ))),
        }
    }

    /// Gives the memory of dropped device regions back to the driver. Collective.
    ///
    /// It [quiesces](Self::quiesce), and waits for the kernels on every device that has such memory. Allocating a device
    /// region reuses that memory without this call; it is for making room for another library.
    #[track_caller]
    pub fn trim_gpu(&self) -> Result<()> {
        self.quiesce()?;
        // The importers close in the first round, so the owners can free in the second.
        (0..2).try_for_each(|_| {
            self.rt.gpu.open.get().inspect(|open| open.heap.reclaim());
            self.sync()
        })
    }

    /// What this PE's copy engine has done, its high-water mark included. All zero if no device is open.
    pub fn gpu_stats(&self) -> CopyStats {
        self.rt.gpu.open.get().map(|open| open.engine.stats()).unwrap_or_default()
    }
}
