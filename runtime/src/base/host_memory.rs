//! How much memory the processes of this host may use.

use std::path::Path;
use std::sync::LazyLock;

/// The host's memory in bytes, or the limit of this process's control group if that is less.
pub(crate) fn host_memory() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        let (host, groups) =
            (rustix::system::sysinfo(), std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default());
        let limit = group_limit(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(usize::MAX);
        (host.totalram as usize).saturating_mul(host.mem_unit as usize).min(limit)
    });
    *BYTES
}

/// The least limit of the `groups` and of those above them, in version 2 of the hierarchy or in version 1.
fn group_limit(root: &Path, groups: &str) -> Option<usize> {
    let limits = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => (root.into(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group| std::fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group).ancestors().filter_map(read).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_above_a_process_counts() {
        let root = std::env::temp_dir().join(format!("lamellae-groups-{}", std::process::id()));
        let files =
            [("job/step/memory.max", "max\n"), ("job/memory.max", "4096\n"), ("memory/memory.limit_in_bytes", "99\n")];
        for (file, text) in files {
            std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            std::fs::write(root.join(file), text).unwrap();
        }
        let found =
            ["0::/job/step\n", "5:cpu:/job\n4:memory:/hidden\n0::/\n", "0::/\n", ""].map(|it| group_limit(&root, it));
        std::fs::remove_dir_all(root).unwrap();
        assert_eq!(found, [Some(4096), Some(99), None, None]);
    }
}
