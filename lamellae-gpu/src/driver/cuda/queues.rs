//! How many hardware queues the driver shares among the streams of a device, whatever their priority.
//!
//! It has no call that tells or sets the number. It reads these variables once, when it starts.

use std::path::PathBuf;

const ALL: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
const FOR_COPIES: &str = "CUDA_DEVICE_MAX_COPY_CONNECTIONS";

/// The most that the driver uses.
const MOST: usize = 32;

const DEFAULT_FOR_KERNELS: usize = 8;

/// That is for each direction. A wait that follows a copy stays on the copy's queue.
const DEFAULT_FOR_COPIES: usize = 4;

/// The default for a client of the Multi-Process Service.
const DEFAULT_WITH_MPS: usize = 2;

/// What the processes of a host ask for together. Each queue adds about 12 ms to opening a device, and a card runs out of
/// them: an H100 cannot give 32 each to 24 processes.
const FOR_A_HOST: usize = 128;

/// The variable to start the driver with. Clients of MPS draw on one small pool of queues, so they ask for no more.
pub(super) fn request(processes: usize) -> Vec<(&'static str, String)> {
    let share = (FOR_A_HOST / processes.max(1)).min(MOST);
    let asks = share >= DEFAULT_FOR_KERNELS && std::env::var_os(ALL).is_none() && !has_mps();
    Vec::from_iter(asks.then(|| (ALL, share.to_string())))
}

/// How many a driver has that starts with the present environment.
pub(super) fn count() -> usize {
    let read = |name| std::env::var(name).ok()?.trim().parse::<usize>().ok().filter(|&count| count > 0);
    let all = read(ALL).unwrap_or(if has_mps() { DEFAULT_WITH_MPS } else { DEFAULT_FOR_COPIES });
    all.min(read(FOR_COPIES).unwrap_or(MOST)).min(MOST)
}

/// Whether the service's control socket is where the driver looks for it.
fn has_mps() -> bool {
    let folder = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or("/tmp/nvidia-mps".into());
    PathBuf::from(folder).join("control").exists()
}
