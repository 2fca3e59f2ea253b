//! The GPU's service: its copy engine, and the relay to device memory that is not mapped here. The API is in `gpu`.

mod order;
pub(crate) mod pieces;
mod relay;
mod signals;

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use lamellae_core::{Completion, Pe};
use lamellae_gpu::{CopyEngine, CopyStats, Device, DeviceHeap, DevicePtr, Options, Vendor};
use parking_lot::Mutex;
use pieces::Pieces;
pub(crate) use relay::{Far, Relay};
use signals::Predecessors;
pub(crate) use signals::SignalWrite;

use crate::base::{Base, Channel, Mode, ObjectId, Progress, Registry, Service, Stream};
use crate::error::ThinResult;
use crate::{Backend, Error, LogLevel, Result};

pub(crate) struct Gpu {
    base: Arc<Base>,
    channel: Channel,
    this: Weak<Self>,
    pub(crate) pieces: Pieces,
    predecessors: Predecessors,
    /// The first byte and the length of this PE's part of each device region.
    pub(crate) regions: Registry<ObjectId, (DevicePtr, usize)>,
    /// Dropped before the relay, whose unpinning waits for the streams that the engine lets go.
    pub(crate) open: OnceLock<Open>,
    /// Made when some region first has a part that is not mapped.
    relay: OnceLock<Relay>,
    /// Held while either is being made.
    opening: Mutex<()>,
}

/// Where some bytes of a device region are.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Mapped(DevicePtr),
    Far(Far),
}

pub(crate) struct Open {
    pub(crate) engine: CopyEngine,
    pub(crate) heap: DeviceHeap,
    pub(crate) device: Device,
}

impl Gpu {
    pub(crate) fn new(base: &Arc<Base>, channel: Channel) -> Arc<Self> {
        let (base, (pieces, predecessors, regions, relay, open, opening)) = (base.clone(), Default::default());
        Arc::new_cyclic(|this| Self {
            base,
            channel,
            this: this.clone(),
            pieces,
            predecessors,
            regions,
            relay,
            open,
            opening,
        })
    }

    fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("it is borrowed from its `Arc`")
    }

    /// The device, which is opened now if it has not been: as `choice`, as the settings say, or by the PE's place on its
    /// host.
    pub(crate) fn open(&self, choice: Option<usize>) -> Result<&Open> {
        let base = &*self.base;
        base.check()?;
        let _opening = self.opening.lock();
        if let Some(open) = self.open.get() {
            return Ok(open);
        }
        let (settings, mut options) = (&base.settings.gpu, Options::default());
        options.vendor = settings.hip.map(|hip| if hip { Vendor::Hip } else { Vendor::Cuda });
        (options.events, options.staging, options.hdp_flush) = (settings.events, settings.staging, settings.hdp_flush);
        if base.settings.backend != Some(Backend::Local) {
            options.processes = base.transport.hosts().neighbours(base.me).count();
        }
        let place = base.transport.hosts().neighbours(base.me).take_while(|&pe| pe != base.me).count();
        let number = choice.or(settings.device).map_or_else(|| Device::count(&options).map(|count| place % count), Ok);
        let device = number.and_then(|number| {
            options.device = number;
            Device::open(&options)
        });
        let device = device.map_err(|error| Error::Gpu { pe: base.me, detail: error.to_string() })?;
        let engine = CopyEngine::new(&device, &options).map_err(|error| refusal(base, error))?;
        let heap = DeviceHeap::new(&device).map_err(|error| refusal(base, error))?;
        Ok(self.open.get_or_init(|| Open { engine, heap, device }))
    }

    /// For code that has a device region, or is making one.
    #[inline]
    pub(crate) fn opened(&self) -> &Open {
        self.open.get().expect("the device is opened before a region is made on it")
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.open.get().is_some()
    }

    /// Whether a transfer may be in flight.
    #[inline]
    fn is_busy(&self) -> bool {
        self.open.get().is_some_and(|open| open.engine.is_busy() || self.pieces.is_busy())
    }

    /// Flushes the host data path, on hardware that needs it.
    #[inline]
    pub(crate) fn flush(&self) {
        if let Some(open) = self.open.get() {
            open.device.flush_host_data_path();
        }
    }

    /// Holds `done` until the transfers of `stream` are complete, but for those that are queued on the program's GPU streams.
    pub(crate) fn start_quiet_off_streams(&self, stream: &Stream, done: &Completion) -> Result<()> {
        self.start_quiet_of_group(Some(group(stream, false)), done)
    }

    /// Holds `done` until the transfers of one [`group`], or of all, are complete.
    pub(crate) fn start_quiet_of_group(&self, group: Option<u64>, done: &Completion) -> Result<()> {
        self.pieces.quiet(group, done);
        Ok(self.open.get().map_or(Ok(()), |open| open.engine.quiet(group, done))?)
    }

    pub(crate) fn log_use(&self) {
        let base = &self.base;
        if let Some(Open { engine, device, .. }) = self.open.get() {
            let (CopyStats { high_water, events, .. }, name) = (engine.stats(), device.name());
            let usage = format!("at most {high_water} of {events} events were in use; LAMELLAE_GPU_EVENTS sets that");
            base.settings
                .log
                .log(LogLevel::Info, &format!("PE {}, GPU {} ({name}): {usage}", base.me, device.ordinal()));
        }
    }
}

impl Service for Gpu {
    fn receive(&self, from: Pe, _: u8, body: &[u8]) -> Result<()> {
        self.relay
            .get()
            .ok_or_else(|| Error::Decode("it is for a GPU that is not in use".into()))?
            .receive(self, from, body)
    }

    #[inline]
    fn poll(&self, _: &impl Progress, _: Mode) -> ThinResult<bool> {
        let Some(open) = self.open.get() else { return Ok(false) };
        Ok(open.engine.poll()? | self.pieces.poll(&self.base)?)
    }

    /// A kernel that the program has launched may yet write anything.
    fn is_at_rest(&self) -> bool {
        self.open.get().is_none()
    }

    /// A finished copy wakes nobody.
    fn longest_sleep(&self, _: Mode) -> Duration {
        if self.is_busy() { CopyEngine::NAP } else { Duration::MAX }
    }

    /// Every call that orders memory asks this, so it is also where the host data path is flushed.
    #[inline]
    fn is_quiet(&self) -> bool {
        self.flush();
        !self.is_busy()
    }

    fn start_quiet(&self, stream: Option<&Stream>, done: &Completion) -> Result<()> {
        let Some(stream) = stream else { return self.start_quiet_of_group(None, done) };
        [false, true].into_iter().try_for_each(|queued| self.start_quiet_of_group(Some(group(stream, queued)), done))
    }

    /// Afterwards no host buffer of the program's is touched.
    fn abort(&self, _: &Error) {
        self.pieces.abandon();
        self.open.get().inspect(|open| open.engine.close(&lamellae_core::Error::Closed));
    }
}

/// The name under which the engine and the pieces count a transfer of `context`. Those on the program's GPU streams are
/// counted apart, so that another thread's quiet can leave them out.
pub(crate) fn group(context: &Stream, is_on_gpu_stream: bool) -> u64 {
    context.id | u64::from(is_on_gpu_stream) << 63
}

/// A failure to get something from the driver, after which the job can go on.
pub(crate) fn refusal(base: &Base, error: lamellae_core::Error) -> Error {
    match error {
        lamellae_core::Error::OutOfMemory { requested, detail } => {
            Error::OutOfMemory { pe: base.me, requested, detail }
        }
        other => Error::Gpu { pe: base.me, detail: other.to_string() },
    }
}
