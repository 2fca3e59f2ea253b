//! Settings in code.

use std::path::Path;
use std::time::Duration;

use crate::settings::Overrides;
use crate::{Backend, LogLevel};

/// Chooses settings and then [runs](Self::run) the job.
///
/// Each method stands for the environment variable that it names, and wins over it. Values are checked when the job
/// starts.
///
/// ```
/// use lamellae::{Backend, Builder, Sum};
///
/// # #[cfg(feature = "shmem")] {
/// let pes = Builder::new().backend(Backend::Local).pes(3).run(|world| world.all_reduce(1, Sum))?;
/// assert_eq!(pes, 3);
/// # }
/// # Ok::<(), lamellae::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder(pub(super) Overrides);

impl Builder {
    /// Leaves every setting to the environment.
    pub fn new() -> Self {
        Self::default()
    }

    fn set(mut self, name: &'static str, value: impl ToString) -> Self {
        self.0.insert(name, value.to_string());
        self
    }

    /// `LAMELLAE_PES`: how many PEs the program starts on this host. Under a launcher it must match the launcher's number.
    pub fn pes(self, pes: usize) -> Self {
        self.set("LAMELLAE_PES", pes)
    }

    /// `LAMELLAE_BACKEND`: the transport. By default, shared memory on one host and the best network across hosts.
    pub fn backend(self, backend: Backend) -> Self {
        self.set("LAMELLAE_BACKEND", backend)
    }

    /// `LAMELLAE_NODE_SHORTCUT`: whether PEs on one host use shared memory when the backend is a network. On by default.
    pub fn node_shortcut(self, on: bool) -> Self {
        self.set("LAMELLAE_NODE_SHORTCUT", if on { "on" } else { "off" })
    }

    /// `LAMELLAE_ROUTING`: whether small messages cross between hosts by way of gateway PEs, which fills the network's
    /// messages and keeps its connections few. By default, large jobs with several PEs on a host do. It must be the same on
    /// every PE.
    pub fn routing(self, on: bool) -> Self {
        self.set("LAMELLAE_ROUTING", if on { "on" } else { "off" })
    }

    /// `LAMELLAE_BIND`: whether each of the [PEs that this program starts](Self::pes) gets its own share of the cores, within
    /// one NUMA node. By default they do on an idle host with many cores. `lamellae-run` reads the variable.
    pub fn bind(self, on: bool) -> Self {
        self.set("LAMELLAE_BIND", if on { "on" } else { "off" })
    }

    /// `LAMELLAE_OFI_PROVIDER`: the libfabric provider, such as `verbs` or `tcp`.
    pub fn ofi_provider(self, provider: &str) -> Self {
        self.set("LAMELLAE_OFI_PROVIDER", provider)
    }

    /// `LAMELLAE_OFI_DOMAIN`: the libfabric domain, such as `mlx5_0` or `eth0`.
    pub fn ofi_domain(self, domain: &str) -> Self {
        self.set("LAMELLAE_OFI_DOMAIN", domain)
    }

    /// `LAMELLAE_ROFI_ARENA`: what a PE's heaps may add up to over ROFI, which cannot add memory later. A page takes
    /// memory only once it is touched. By default, half of the host's memory.
    pub fn rofi_arena(self, bytes: usize) -> Self {
        self.set("LAMELLAE_ROFI_ARENA", bytes)
    }

    /// `LAMELLAE_LINK_SECONDS`: how long a host may fail to answer over the network before it counts as lost, in whole
    /// seconds; 60 by default. A PE that is only slow or stopped never does.
    pub fn link_timeout(self, time: Duration) -> Self {
        self.set("LAMELLAE_LINK_SECONDS", time.as_secs())
    }

    /// `LAMELLAE_HEAP_SIZE`: the first pool of each heap for regions, 1 MiB by default. Heaps grow on demand.
    pub fn heap_size(self, bytes: usize) -> Self {
        self.set("LAMELLAE_HEAP_SIZE", bytes)
    }

    /// `LAMELLAE_WORKERS`: how many threads to start for running handlers in parallel.
    ///
    /// With none, the default, each handler runs on the thread that receives it, which is fastest for short ones. With
    /// any, each becomes a task that any worker or waiting thread may take, which suits handlers that compute. They
    /// are taken in the order sent, and then overlap.
    pub fn workers(self, threads: usize) -> Self {
        self.set("LAMELLAE_WORKERS", threads)
    }

    /// `LAMELLAE_QUEUE_SIZE`: the size of each shared-memory message queue, 512 KiB by default.
    pub fn queue_size(self, bytes: usize) -> Self {
        self.set("LAMELLAE_QUEUE_SIZE", bytes)
    }

    /// `LAMELLAE_BACKLOG_LIMIT`: how much a PE's handlers may queue for PEs that have no room. By default a host's PEs share a
    /// quarter of its memory, and each has at least 256 MiB.
    pub fn backlog_limit(self, bytes: usize) -> Self {
        self.set("LAMELLAE_BACKLOG_LIMIT", bytes)
    }

    /// `LAMELLAE_CONTEXT_LIMIT`: how many explicit [contexts](crate::Context) may be open at once, 64 by default.
    pub fn context_limit(self, contexts: usize) -> Self {
        self.set("LAMELLAE_CONTEXT_LIMIT", contexts)
    }

    /// `LAMELLAE_STALL_SECONDS`: how long a wait lasts before it is reported, 60 s by default. Zero means never.
    pub fn stall_time(self, time: Duration) -> Self {
        self.set("LAMELLAE_STALL_SECONDS", time.as_secs_f64())
    }

    /// `LAMELLAE_DEADLOCK_SECONDS`: how long a job that cannot go on stands still before it is ended, 2 s by default. Zero
    /// means never, which leaves it for a debugger.
    pub fn deadlock_time(self, time: Duration) -> Self {
        self.set("LAMELLAE_DEADLOCK_SECONDS", time.as_secs_f64())
    }

    /// `LAMELLAE_GRACE_SECONDS`: how long the [PEs that this program starts](Self::pes) have after SIGTERM or Ctrl-C, before
    /// they are killed; 1 s by default. `lamellae-run` reads the variable.
    pub fn grace_time(self, time: Duration) -> Self {
        self.set("LAMELLAE_GRACE_SECONDS", time.as_secs_f64())
    }

    /// `LAMELLAE_STATS`: whether PE 0 prints the job's operations, batches, heaps and traffic to standard error at its
    /// end. Off by default. It must be the same on every PE.
    pub fn stats(self, on: bool) -> Self {
        self.set("LAMELLAE_STATS", if on { "on" } else { "off" })
    }

    /// `LAMELLAE_TRACE`: a file that PE 0 replaces with the job's timeline, in the JSON that Perfetto opens. It must be
    /// set on every PE or on none.
    pub fn trace(self, file: impl AsRef<Path>) -> Self {
        self.set("LAMELLAE_TRACE", file.as_ref().display())
    }

    /// `LAMELLAE_LOG`: how much is printed to standard error, warnings by default.
    pub fn log(self, level: LogLevel) -> Self {
        self.set("LAMELLAE_LOG", format!("{level:?}"))
    }
}

/// The GPU (feature `gpu`).
#[cfg(feature = "gpu")]
impl Builder {
    /// `LAMELLAE_GPU`: the driver. By default, the first of CUDA and HIP that has a device.
    pub fn gpu(self, vendor: crate::gpu::Vendor) -> Self {
        self.set("LAMELLAE_GPU", vendor)
    }

    /// `LAMELLAE_GPU_DEVICE`: the device's number. By default, the PEs of a host take its devices in turn.
    pub fn gpu_device(self, number: usize) -> Self {
        self.set("LAMELLAE_GPU_DEVICE", number)
    }

    /// `LAMELLAE_GPU_EVENTS`: how many copies may be in flight, 400 by default. One more waits for the oldest.
    pub fn gpu_events(self, events: usize) -> Self {
        self.set("LAMELLAE_GPU_EVENTS", events)
    }

    /// `LAMELLAE_GPU_STAGING`: pinned memory for copies to and from the host, 8 MiB by default. A PE takes as much again
    /// if they cross the network. It must be the same on every PE.
    pub fn gpu_staging(self, bytes: usize) -> Self {
        self.set("LAMELLAE_GPU_STAGING", bytes)
    }

    /// `LAMELLAE_GPU_HDP_FLUSH`: whether to flush the host data path of an AMD device that has one. On by default.
    pub fn gpu_hdp_flush(self, on: bool) -> Self {
        self.set("LAMELLAE_GPU_HDP_FLUSH", if on { "on" } else { "off" })
    }
}
