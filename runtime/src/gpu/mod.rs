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
mod region;
mod signal;

pub use lamellae_gpu::{
    CopyStats, Device, DevicePtr, KERNEL_HEADER, Kernel, Memory, OpenError, Options, Pinned, Stream, Vendor,
};
pub use part::DevicePart;
pub use region::DeviceRegion;

use crate::{Error, Result, World};

/// The GPU. A PE has one, and any of its threads may use it.
impl World {
    /// This PE's device, for making streams and loading kernels. Unless one was [selected](Self::select_gpu) or
    /// [set](crate::Builder::gpu_device), the PEs of a host take its devices in turn.
    ///
    /// # Errors
    /// [`Error::Gpu`] if there is no driver or no device. The job can go on.
    pub fn gpu(&self) -> Result<&Device> {
        self.rt.gpu.open(None).map(|open| &open.device)
    }

    /// Makes device `number` this PE's. It is not collective, and must come before any other use of the GPU.
    pub fn select_gpu(&self, number: usize) -> Result<&Device> {
        let device = &self.rt.gpu.open(Some(number))?.device;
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
