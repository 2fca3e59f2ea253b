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

/// What the driver finds when it starts.
#[derive(Clone, Copy, Default)]
pub(super) struct Environment {
    all: Option<usize>,
    for_copies: Option<usize>,
    has_mps: bool,
}

impl Environment {
    pub(super) fn now() -> Self {
        let read = |name| Some(std::env::var_os(name)?.to_string_lossy().trim().parse().unwrap_or(0));
        let pipes = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or("/tmp/nvidia-mps".into());
        Self { all: read(ALL), for_copies: read(FOR_COPIES), has_mps: PathBuf::from(pipes).join("control").exists() }
    }

    /// The variable to start the driver with. Clients of MPS draw on one small pool of queues, so they ask for no more.
    pub(super) fn request(self, processes: usize) -> Option<(&'static str, String)> {
        let share = (FOR_A_HOST / processes.max(1)).min(MOST);
        (share >= DEFAULT_FOR_KERNELS && self.all.is_none() && !self.has_mps).then(|| (ALL, share.to_string()))
    }

    /// How many queues of its scarcest kind the driver then has. It takes zero for the default.
    pub(super) fn count(self) -> usize {
        let [all, for_copies] = [self.all, self.for_copies].map(|count| count.filter(|&count| count > 0));
        let all = all.unwrap_or(if self.has_mps { DEFAULT_WITH_MPS } else { DEFAULT_FOR_COPIES });
        all.min(for_copies.unwrap_or(MOST)).min(MOST)
    }
}

#[test]
fn a_host_shares_its_queues_and_the_user_has_the_last_word() {
    let plain = Environment::default();
    let asked = |environment: Environment, processes| environment.request(processes).map(|(_, count)| count);
    let shares = [1, 4, 5, 16, 17].map(|processes| asked(plain, processes).unwrap_or_default());
    assert_eq!((shares, plain.count()), (["32", "32", "25", "8", ""].map(String::from), 4));
    let set = |all, for_copies| Environment { all: Some(all), for_copies, ..plain };
    for (environment, count) in
        [(Environment { has_mps: true, ..plain }, 2), (set(0, None), 4), (set(64, None), 32), (set(32, Some(2)), 2)]
    {
        assert_eq!((asked(environment, 1), environment.count()), (None, count));
    }
}
