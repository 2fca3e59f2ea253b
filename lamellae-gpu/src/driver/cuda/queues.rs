//! How many hardware queues the driver shares among the streams of a device, whatever their priority.
//!
//! It has no call that tells or sets the number. It reads these variables once, when it starts.

use std::path::PathBuf;

const ALL: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
const FOR_COPIES: &str = "CUDA_DEVICE_MAX_COPY_CONNECTIONS";

/// The most that the driver uses.
const MOST: usize = 32;

/// By default there are 8 for kernels, but only these for copies in each direction, where a wait can land too.
const DEFAULT: usize = 4;

/// The default for a client of the Multi-Process Service.
const DEFAULT_WITH_MPS: usize = 2;

/// The variable to start the driver with. Clients of MPS draw on one pool of queues, so they ask for no more.
pub(super) fn request() -> Vec<(&'static str, String)> {
    Vec::from_iter((std::env::var_os(ALL).is_none() && !has_mps()).then(|| (ALL, MOST.to_string())))
}

/// How many a driver has that starts with the present environment.
pub(super) fn count() -> usize {
    let read = |name| std::env::var(name).ok()?.trim().parse::<usize>().ok().filter(|&count| count > 0);
    let all = read(ALL).unwrap_or(if has_mps() { DEFAULT_WITH_MPS } else { DEFAULT });
    all.min(read(FOR_COPIES).unwrap_or(MOST)).min(MOST)
}

/// Whether the service's control socket is where the driver looks for it.
fn has_mps() -> bool {
    let folder = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or("/tmp/nvidia-mps".into());
    PathBuf::from(folder).join("control").exists()
}
