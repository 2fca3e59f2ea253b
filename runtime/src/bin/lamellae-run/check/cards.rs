//! Which of this host's network cards carried some traffic, by the kernel's counters. A library may choose other cards
//! than it was offered, and not say.

use std::collections::BTreeMap;
use std::fs::read_to_string;
use std::path::{Path, PathBuf};

/// The bytes that each IP interface and RDMA port has sent.
pub struct Sent(BTreeMap<String, u64>);

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = (String, PathBuf)> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
}

impl Sent {
    pub fn so_far() -> Self {
        Self::under(Path::new("/sys/class"))
    }

    fn under(class: &Path) -> Self {
        let counter = |file: PathBuf| read_to_string(file).ok()?.trim().parse::<u64>().ok();
        let interfaces = entries(class.join("net")).filter(|(name, _)| name != "lo");
        let interfaces = interfaces.filter_map(|(name, path)| Some((name, counter(path.join("statistics/tx_bytes"))?)));
        let ports = entries(class.join("infiniband")).flat_map(|(device, path)| {
            // This counts words of four bytes.
            let sent = move |path: PathBuf| counter(path.join("counters/port_xmit_data"))?.checked_mul(4);
            entries(path.join("ports")).filter_map(move |(port, path)| Some((format!("{device}:{port}"), sent(path)?)))
        });
        Self(interfaces.chain(ports).collect())
    }

    /// The names of the cards that have sent much since these counts were taken.
    pub fn busy_since(&self) -> String {
        self.busy_until(Self::so_far())
    }

    /// Much is a mebibyte, and a tenth of what the busiest card sent.
    fn busy_until(&self, Self(mut sent): Self) -> String {
        sent.iter_mut().for_each(|(card, bytes)| *bytes = bytes.saturating_sub(*self.0.get(card).unwrap_or(bytes)));
        let least = sent.values().fold(1 << 20, |least, bytes| least.max(bytes / 10));
        let busy: Vec<_> = sent.into_iter().filter(|&(_, bytes)| bytes >= least).map(|(card, _)| card).collect();
        if busy.is_empty() { "no card that the kernel counts".into() } else { busy.join(", ") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_busy_interfaces_and_ports_are_named() {
        let class = std::env::temp_dir().join(format!("lamellae-cards-{}", std::process::id()));
        let count = |eth0: u64, lo: u64, port: u64| {
            for (file, count) in [
                ("net/eth0/statistics/tx_bytes", eth0),
                ("net/lo/statistics/tx_bytes", lo),
                ("infiniband/mlx5_0/ports/1/counters/port_xmit_data", port),
            ] {
                std::fs::create_dir_all(class.join(file).parent().unwrap()).unwrap();
                std::fs::write(class.join(file), format!("{count}\n")).unwrap();
            }
            Sent::under(&class)
        };
        let before = count(1 << 40, 0, 0);
        assert_eq!(before.busy_until(count((1 << 40) + (2 << 20), 1 << 30, 10 << 20)), "mlx5_0:1");
        assert_eq!(before.busy_until(count((1 << 40) + (9 << 20), 0, 10 << 20)), "eth0, mlx5_0:1");
        assert!(before.busy_until(count(1 << 40, 1 << 30, 100)).starts_with("no card"));
        std::fs::remove_dir_all(class).unwrap();
    }
}
