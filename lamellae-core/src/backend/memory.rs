//! How much memory this process may use. Past that the kernel kills a process; it does not refuse it pages.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

/// The host, or a control group that this process is in, such as a container or a batch job.
struct Limit {
    bytes: u64,
    /// The most that it could move to swap besides.
    swap: u64,
    /// Has a line for each kind of page: a name, and a number of `unit`s.
    statistics: PathBuf,
    unit: u64,
    /// The kinds that only swap could take: private and shared memory, but not the cache of files.
    held: [&'static str; 3],
}

fn own_limits() -> Vec<Limit> {
    let host = rustix::system::sysinfo();
    let [memory, swap] = [host.totalram, host.freeswap].map(|units| units * u64::from(host.mem_unit));
    limits(Path::new("/"), memory, swap)
}

/// The host's limit, and the tighter ones of this process's groups and of those above them, in either version of the hierarchy.
fn limits(root: &Path, host: u64, swap: u64) -> Vec<Limit> {
    let held = ["Active(anon):", "Inactive(anon):", "Unevictable:"];
    let mut limits = vec![Limit { bytes: host, swap, statistics: root.join("proc/meminfo"), unit: 1024, held }];
    let groups = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    for (controllers, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        let (file, held) = match controllers {
            "" => ("memory.max", ["active_anon", "inactive_anon", "unevictable"]),
            "memory" => ("memory.limit_in_bytes", ["total_active_anon", "total_inactive_anon", "total_unevictable"]),
            _ => continue,
        };
        limits.extend(Path::new(group).ancestors().filter_map(|group| {
            let folder = root.join("sys/fs/cgroup").join(controllers).join(group);
            let read = |file| read_to_string(folder.join(file)).ok()?.trim().parse::<u64>().ok();
            let bytes = read(file).filter(|&bytes| bytes < host)?;
            let allowed = read("memory.swap.max").or_else(|| read("memory.memsw.limit_in_bytes")?.checked_sub(bytes));
            let swap = allowed.map_or(swap, |allowed| allowed.min(swap));
            Some(Limit { bytes, swap, statistics: folder.join("memory.stat"), unit: 1, held })
        }));
    }
    limits
}

impl Limit {
    fn spare(&self) -> u64 {
        let statistics = read_to_string(&self.statistics).unwrap_or_default();
        let held = statistics.lines().filter_map(|line| {
            let mut words = line.split_whitespace();
            self.held.contains(&words.next()?).then(|| words.next()?.parse::<u64>().ok())?
        });
        (self.bytes + self.swap).saturating_sub(self.unit * held.sum::<u64>())
    }
}

/// The host's memory in bytes, or the limit of this process's control group if that is less.
pub fn host_memory() -> u64 {
    own_limits().iter().map(|limit| limit.bytes).min().unwrap_or(u64::MAX)
}

/// The most bytes that this process could still get, with the cache of files emptied and swap filled. It reads files in `/proc`.
pub fn spare_memory() -> u64 {
    own_limits().iter().map(Limit::spare).min().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_group_above_a_process_counts_what_it_cannot_give_back() {
        let root = std::env::temp_dir().join(format!("lamellae-groups-{}", std::process::id()));
        let write = |file: &str, text: &str| {
            std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            std::fs::write(root.join(file), text).unwrap();
        };
        write("proc/meminfo", "Active:   9 kB\nActive(anon):   1 kB\nInactive(anon):   2 kB\nUnevictable:   0 kB\n");
        write("sys/fs/cgroup/job/step/memory.max", "max\n");
        write("sys/fs/cgroup/job/memory.max", "4096\n");
        write("sys/fs/cgroup/job/memory.swap.max", "0\n");
        write("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "104\n");
        write("sys/fs/cgroup/job/memory.stat", "file 900\ninactive_anon 90\nactive_anon 4\nunevictable 2\n");
        write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "9223372036854771712\n");
        write("sys/fs/cgroup/memory/memory.limit_in_bytes", "99\n");
        write("sys/fs/cgroup/memory/memory.stat", "active_anon 1\ntotal_active_anon 100\n");
        let found = ["0::/job/step\n", "5:cpu:/job\n4:memory:/job\n0::/\n", "0::/\n", ""].map(|groups| {
            write("proc/self/cgroup", groups);
            Vec::from_iter(limits(&root, 10_000, 50).iter().map(|limit| (limit.bytes, limit.spare())))
        });
        std::fs::remove_dir_all(&root).unwrap();
        let host = (10_000, 6978);
        assert_eq!(found, [vec![host, (4096, 4000)], vec![host, (99, 4)], vec![host], vec![host]]);
    }
}
