//! Giving each PE its own cores. Linux takes a page from the NUMA node of the core that first touches or reserves it, so a
//! PE that is bound within one node keeps its memory there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{read_dir, read_to_string};

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::settings::LaunchSettings;

/// A host with fewer cores has nothing to gain.
const MANY_CORES: usize = 16;

/// The processors of each core of each NUMA node.
type Topology = Vec<Vec<Vec<usize>>>;

/// The processors that this thread may use.
pub(crate) fn allowed_cpus() -> Vec<usize> {
    let mask = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect()
}

/// The processors of each PE, or nothing if they are not to be bound.
pub(super) fn shares(pes: usize, LaunchSettings { bind: is_forced, workers, .. }: LaunchSettings) -> Vec<CpuSet> {
    let allowed = allowed_cpus();
    if allowed.is_empty() || !is_forced.unwrap_or(allowed.len() >= MANY_CORES) {
        return Vec::new();
    }
    let nodes = topology(&allowed);
    let (shares, quota) = (divide(&nodes, pes), std::thread::available_parallelism().map_or(0, usize::from));
    if is_forced.is_none() && !(is_own_and_large(&nodes, quota, load_average()) && are_fair(&shares, 1 + workers)) {
        return Vec::new();
    }
    let to_set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    };
    shares.into_iter().map(to_set).collect()
}

fn topology(allowed: &[usize]) -> Topology {
    let mut nodes = BTreeMap::<Option<usize>, BTreeMap<usize, Vec<usize>>>::new();
    for &cpu in allowed {
        let folder = format!("/sys/devices/system/cpu/cpu{cpu}");
        let mut names = read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let node = names.find_map(|name| name.to_str()?.strip_prefix("node")?.parse().ok());
        // A core goes by its first processor.
        let siblings = read_to_string(folder + "/topology/thread_siblings_list").unwrap_or_default();
        let core = siblings.trim().split([',', '-']).next().and_then(|first| first.parse().ok()).unwrap_or(cpu);
        nodes.entry(node).or_default().entry(core).or_default().push(cpu);
    }
    nodes.into_values().map(|cores| cores.into_values().collect()).collect()
}

fn load_average() -> f64 {
    let text = read_to_string("/proc/loadavg").unwrap_or_default();
    text.split(' ').next().and_then(|load| load.parse().ok()).unwrap_or(f64::INFINITY)
}

/// Whether the host has many cores and is not shared: no control group limits the job to a `quota` of its processors, and
/// the `load` of others is light.
fn is_own_and_large(nodes: &Topology, quota: usize, load: f64) -> bool {
    let (cores, cpus) = (nodes.iter().flatten().count(), nodes.iter().flatten().flatten().count());
    cores >= MANY_CORES && quota >= cpus && load < cores as f64 / 8.0
}

/// Whether each of several PEs has processors of its own for its `threads`, and none has far more than another.
fn are_fair(shares: &[Vec<usize>], threads: usize) -> bool {
    let (least, most) =
        shares.iter().fold((usize::MAX, 0), |(least, most), it| (least.min(it.len()), most.max(it.len())));
    let distinct = BTreeSet::from_iter(shares.iter().flatten()).len();
    shares.len() > 1 && distinct == shares.iter().map(Vec::len).sum::<usize>() && least >= threads && most <= 2 * least
}

/// Consecutive PEs share a node. Between them they get all of its cores, so that their threads have room, and whole ones if
/// there are enough.
fn divide(nodes: &Topology, pes: usize) -> Vec<Vec<usize>> {
    let (cores, mut before, mut shares) = (nodes.iter().flatten().count(), 0, Vec::new());
    for node in nodes {
        before += node.len();
        let count = (before * pes).div_ceil(cores) - shares.len();
        let units = if count <= node.len() { node.clone() } else { node.concat().chunks(1).map(Vec::from).collect() };
        let first = |pe: usize| pe * units.len() / count;
        shares.extend((0..count).map(|pe| units[first(pe)..first(pe + 1).max(first(pe) + 1)].concat()));
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two nodes of `cores` each, with two processors to a core, numbered as Linux does.
    fn two_sockets(cores: usize) -> Topology {
        let node = |first: usize| (first..first + cores).map(|core| vec![core, core + 2 * cores]).collect();
        vec![node(0), node(cores)]
    }

    #[test]
    fn shares_are_whole_cores_of_one_node() {
        assert_eq!(divide(&two_sockets(2), 2), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(divide(&two_sockets(2), 4), [[0, 4], [1, 5], [2, 6], [3, 7]]);
        assert_eq!(divide(&two_sockets(2), 8).concat(), [0, 4, 1, 5, 2, 6, 3, 7]);
        for pes in 1..100 {
            let (shares, node_of) = (divide(&two_sockets(12), pes), |cpu: &usize| cpu / 12 % 2);
            assert_eq!(shares.len(), pes);
            assert!(shares.iter().all(|share| share.iter().all(|cpu| node_of(cpu) == node_of(&share[0]))), "{pes}");
            let mut all = shares.concat();
            all.sort_unstable();
            assert!(!(2..=48).contains(&pes) || all.into_iter().eq(0..48), "{pes} PEs use each processor once");
        }
    }

    #[test]
    fn only_a_large_idle_host_with_room_binds() {
        let large = two_sockets(16);
        assert!(is_own_and_large(&large, 64, 0.5) && !is_own_and_large(&two_sockets(4), 16, 0.0));
        assert!(!is_own_and_large(&large, 8, 0.5) && !is_own_and_large(&large, 64, 20.0));
        assert!([2, 9, 32, 64].iter().all(|&pes| are_fair(&divide(&large, pes), 1)));
        assert!([1, 65].iter().all(|&pes| !are_fair(&divide(&large, pes), 1)) && !are_fair(&divide(&large, 32), 3));
        assert!(!are_fair(&divide(&vec![large[0][..2].into(), large[1].clone()], 2), 1));
    }
}
