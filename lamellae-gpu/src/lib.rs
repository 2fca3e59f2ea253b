//! GPU memory for Lamellae, on NVIDIA's CUDA and AMD's HIP. It builds with no toolkit and loads the driver at run time.
//!
//! | Type | Job |
//! |---|---|
//! | [`Device`] | One accelerator, whichever the driver: its [`Memory`], [`Stream`]s and [`Kernel`]s |
//! | [`DeviceHeap`] | Segments of device memory that the processes of a host share by IPC handles |
//! | [`CopyEngine`] | Asynchronous copies and signals, each followed by an event, and their completion |
//! | [`Gpu`] | The three as a [`Transport`](lamellae_core::Transport), for use without the runtime |
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use lamellae_core::{Blocking, CommMem};
//! use lamellae_gpu::{Device, Gpu, Options};
//!
//! let carrier = lamellae_shmem::Shmem::local(1, &Default::default())?.remove(0);
//! let options = Options::default();
//! let gpu = Gpu::open(Arc::new(carrier), &Device::open(&options)?, &options)?;
//! let segment = gpu.create_segment(4096)?;
//! let (part, link) = (gpu.attach(0, &segment.key)?, Blocking::new(&gpu)?);
//! // SAFETY: the range lies inside the segment, which outlives the quiet.
//! unsafe { link.put(&part, 0, b"to the device") }?;
//! link.quiet()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod bounce;
mod device;
mod driver;
mod engine;
mod hdp;
mod heap;
mod kernel;
mod lease;
mod memory;
mod options;
mod stream;
mod transport;
mod waits;

pub use device::{Device, OpenError};
pub use engine::{Address, CopyEngine, CopyStats, Transfer};
pub use heap::DeviceHeap;
pub use kernel::Kernel;
pub use memory::{Memory, Pinned};
pub use options::{Options, Vendor};
pub use stream::Stream;
pub use transport::Gpu;

/// The text of `lamellae_kernel.h`: puts, gets, atomics and signals on mapped peers, from CUDA and HIP kernels.
///
/// Give it to NVRTC or HIPRTC under that name, or write it to a file for a compiler.
pub const KERNEL_HEADER: &str = include_str!("../include/lamellae_kernel.h");

/// An address that a device can use: in its own memory, in a peer's that is mapped, or in pinned host memory.
pub type DevicePtr = u64;
