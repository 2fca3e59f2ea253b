//! Whether the PEs on this machine each have a core.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::launch::allowed_cpus;

/// The processors that one PE, or those of one host, may use.
#[derive(Serialize, Deserialize)]
pub(super) struct Cores {
    /// The kernel that it runs on. Containers that count as different hosts still share its processors.
    machine: String,
    allowed: BTreeSet<u16>,
    /// The control group's quota in cores, if that is fewer than `allowed`.
    quota: Option<usize>,
    threads: usize,
}

impl Cores {
    /// Those of this PE, which keeps `threads` busy.
    pub(super) fn mine(threads: usize) -> Self {
        let machine = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let allowed: BTreeSet<_> = allowed_cpus().into_iter().map(|cpu| cpu as u16).collect();
        let quota = std::thread::available_parallelism().ok().map(usize::from).filter(|&usable| usable < allowed.len());
        Self { machine, allowed, quota, threads }
    }

    /// Those of two PEs on one host.
    pub(super) fn merge(mut self, other: Self) -> Self {
        self.allowed.extend(other.allowed);
        Self { threads: self.threads + other.threads, ..self }
    }

    /// Whether there are enough on this PE's machine. A launcher may have pinned each PE to a core of its own, so it is
    /// the union of their masks that counts.
    pub(super) fn suffice(&self, all: &[Self]) -> bool {
        let here = || all.iter().filter(|other| other.machine == self.machine);
        let cores = here().flat_map(|other| &other.allowed).collect::<BTreeSet<_>>().len();
        here().map(|other| other.threads).sum::<usize>() <= cores.min(self.quota.unwrap_or(usize::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pe(machine: &str, allowed: &[u16], quota: Option<usize>) -> Cores {
        Cores { machine: machine.into(), allowed: allowed.iter().copied().collect(), quota, threads: 1 }
    }

    #[test]
    fn masks_quotas_and_machines_all_count() {
        let suffice = |all: &[Cores]| all[0].suffice(all);
        assert!(suffice(&[pe("a", &[0], None), pe("a", &[1], None)]));
        assert!(suffice(&[pe("a", &[0], None), pe("b", &[0], None)]));
        assert!(!suffice(&[pe("a", &[0], None), pe("a", &[0], None)]));
        assert!(!suffice(&[pe("a", &[0, 1], Some(1)), pe("a", &[0, 1], Some(1))]));
    }
}
