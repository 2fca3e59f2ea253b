//! What can be chosen.

use std::fmt;

/// A family of devices, and its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Vendor {
    /// NVIDIA's driver API, in `libcuda`.
    Cuda,
    /// AMD's runtime, in `libamdhip64`.
    Hip,
}

impl Vendor {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Hip => "hip",
        }
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How to open a [`Device`](crate::Device) and size a [`CopyEngine`](crate::CopyEngine).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The driver. By default, the first of CUDA and HIP that has a device.
    pub vendor: Option<Vendor>,
    /// The device's number, among those that the driver shows to this process. By default 0.
    pub device: usize,
    /// How many copies may be in flight, each with its event. By default 400, and at least 2: one is kept for the
    /// engine's own stream.
    pub events: usize,
    /// Bytes of pinned memory through which copies to and from ordinary host memory go. By default 8 MiB, and at least
    /// 4 KiB.
    pub staging: usize,
    /// Whether to flush the host data path of an AMD device that has one. On by default.
    pub hdp_flush: bool,
    /// How many processes of this host use its devices. The more there are, the fewer of CUDA's hardware queues each asks
    /// for. By default 1.
    pub processes: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self { vendor: None, device: 0, events: 400, staging: 8 << 20, hdp_flush: true, processes: 1 }
    }
}
