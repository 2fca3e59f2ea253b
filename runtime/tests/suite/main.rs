//! The runtime's tests. `launcher` says how the environment picks PE counts, launchers and backends.

#[macro_use]
mod harness;
mod launcher;
mod meter;
mod patterns;

/// These run on every backend, the simulated fabric included.
mod portable {
    mod arrays;
    mod atomics;
    mod batches;
    mod collectives;
    mod containers;
    #[cfg(feature = "files")]
    pub mod files;
    #[cfg(feature = "grid")]
    mod grids;
    mod iterators;
    mod lifetimes;
    mod locks;
    mod maps;
    mod messages;
    mod mismatches;
    mod misuse;
    pub mod ordering;
    mod plans;
    mod regions;
    pub mod runs;
    #[cfg(all(feature = "files", feature = "grid"))]
    mod saving;
    mod sequence;
    mod teams;
    mod values;
    mod words;
}

/// These need real threads and real time.
mod concurrent;
/// These check deadlock detection against a model, on the simulated fabric.
mod deadlocks;
mod embedded;
/// These test a network transport under a launcher, on the RDMA hosts above all.
#[cfg(any(feature = "libfabric", feature = "ucx"))]
mod fabric;
/// These watch real processes fail.
mod faults;
/// These need NumPy, a small disk, a pipe or a PE's death.
#[cfg(all(feature = "files", feature = "grid"))]
mod files;
/// These feed damaged messages to a simulated PE.
mod frames;
/// These start and end jobs with `init`, and run one after another.
mod guard;
/// These test our own launcher, start-up, and the limits of shared memory.
mod host;
mod links;
mod networks;
/// These check that our launcher passes input and output on whole.
mod output;
/// These pile up waiters, handlers and idle memory.
mod pressure;
/// These check random programs against a model.
mod random;
/// These read the statistics, the timeline and the `tracing` events of known programs.
mod records;
/// These test what only the ROFI backend does.
#[cfg(all(feature = "rofi", feature = "shmem"))]
mod rofi;
/// These send messages through gateways, on the simulated fabric and on hosts made of namespaces.
mod routing;
/// These measure how costs grow with the number of PEs.
mod scale;
/// These pick a simulation of their own.
mod simulated;
mod slow;
/// These test what start-up asks of the launcher and the system, a caller's own bootstrap, and the cluster check.
mod startup;
/// These use threads and processes that the runtime did not start.
mod strangers;
mod testing;
/// These put our launcher among wrappers, children, signals and terminals.
mod unix;
/// These await the runtime in tokio's tasks, and tokio in handlers.
#[cfg(feature = "tokio")]
mod with_tokio;
