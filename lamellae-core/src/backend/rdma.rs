//! This host's RDMA cards as the kernel describes them, and how a host's PEs are assigned to them.

use std::path::Path;

use rustix::thread::sched_getaffinity;

use crate::{Hosts, Pe};

/// One port of a card that the kernel's verbs layer drives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The card and the port's number, such as `mlx5_0:1`.
    pub name: String,
    /// Whether its link is up and configured.
    pub is_active: bool,
    /// Its speed in Gb/s.
    pub rate: u32,
    /// Its link layer and subnet prefix. Ports that differ in these cannot be assumed to reach each other.
    pub network: String,
    /// Whether the card is on another NUMA node than this thread; see [`is_far`].
    pub is_far: bool,
}

impl Port {
    /// An active port that is near this thread, such as one that a peer has described.
    pub fn new(name: &str, rate: u32, network: &str) -> Self {
        Self { name: name.into(), is_active: true, rate, network: network.into(), is_far: false }
    }
}

/// This host's ports, by name.
pub fn ports() -> Vec<Port> {
    ports_under(Path::new("/sys/class/infiniband"))
}

fn ports_under(class: &Path) -> Vec<Port> {
    let mut ports = Vec::new();
    for card in entries(class) {
        let folder = class.join(&card);
        for number in entries(&folder.join("ports")) {
            let read =
                |file| std::fs::read_to_string(folder.join("ports").join(&number).join(file)).unwrap_or_default();
            let prefix: Vec<_> = read("gids/0").split(':').take(4).map(str::to_owned).collect();
            ports.push(Port {
                name: format!("{card}:{number}"),
                is_active: read("state").starts_with("4:"),
                rate: read("rate").split([' ', '.']).next().and_then(|rate| rate.parse().ok()).unwrap_or(0),
                network: format!("{}/{}", read("link_layer").trim(), prefix.join(":")),
                is_far: is_far(&folder.join("device")),
            });
        }
    }
    ports
}

/// The names in a folder, in order; none if it is missing.
fn entries(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// Whether this thread may run on none of the processors next to the PCI `device`, which is a folder of `/sys`.
pub fn is_far(device: &Path) -> bool {
    let (Ok(list), Ok(allowed)) = (std::fs::read_to_string(device.join("local_cpulist")), sched_getaffinity(None))
    else {
        return false;
    };
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(rustix::thread::CpuSet::MAX_CPU - 1))
    };
    !list.trim().split(',').filter_map(range).flatten().any(|cpu| allowed.is_set(cpu))
}

/// The card for PE `me`. `cards` gives those that a PE could use, each with whether it [is far](is_far) from that PE.
/// The PEs of a host choose in rank order, and each takes the least used of its near cards, or of all if none is near.
pub fn assign_card<'c>(hosts: &Hosts, me: Pe, cards: impl Fn(Pe) -> Vec<(&'c str, bool)>) -> Option<&'c str> {
    let mut taken = Vec::new();
    for pe in hosts.neighbours(me).take_while(|&pe| pe <= me) {
        let users = |card| taken.iter().filter(|&&other| other == Some(card)).count();
        let card = cards(pe).into_iter().min_by_key(|&(card, is_far)| (is_far, users(card)));
        taken.push(card.map(|(card, _)| card));
    }
    taken.pop().flatten()
}

/// What to tell a user whose job runs over TCP although this host has `ports`, or `None` if it has none. `otherwise`
/// is the cause, with its fix, if a port is up.
pub fn fallback_warning(ports: &[Port], otherwise: &str) -> Option<String> {
    let names = ports.iter().map(|port| &*port.name).collect::<Vec<_>>().join(", ");
    let is_up = ports.iter().any(|port| port.is_active);
    let cause = if is_up { otherwise } else { "no port is active; check the cables and the subnet manager" };
    (!ports.is_empty()).then(|| format!("this job runs over TCP, although this host has RDMA ({names}): {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_read_from_the_kernels_files() {
        let class = std::env::temp_dir().join(format!("lamellae-ports-{}", std::process::id()));
        let cards = [("b", "1: DOWN", "2.5 Gb/sec (1X SDR)", "1023"), ("a", "4: ACTIVE", "200 Gb/sec", "0-3,4-99999")];
        for (card, state, rate, cpus) in cards {
            let gid = "fe80:0000:0000:0001:aaaa:bbbb:cccc:dddd";
            let port = [("state", state), ("rate", rate), ("link_layer", "InfiniBand"), ("gids/0", gid)];
            let files = port.map(|(file, text)| (format!("ports/1/{file}"), text));
            for (file, text) in files.into_iter().chain([("device/local_cpulist".into(), cpus)]) {
                let path = class.join(card).join(file);
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, format!("{text}\n")).unwrap();
            }
        }
        let ports = ports_under(&class);
        std::fs::remove_dir_all(class).unwrap();
        let seen: Vec<_> = ports.iter().map(|port| (&*port.name, port.is_active, port.rate, port.is_far)).collect();
        assert_eq!(seen, [("a:1", true, 200, false), ("b:1", false, 2, true)]);
        assert_eq!(ports[0].network, "InfiniBand/fe80:0000:0000:0001");

        assert!(fallback_warning(&ports, "no driver").unwrap().ends_with("(a:1, b:1): no driver"));
        assert!(fallback_warning(&ports[1..], "no driver").unwrap().contains("no port is active"));
        assert_eq!(fallback_warning(&[], "no driver"), None);
    }

    /// The card of each PE on a host with cards `a` and `b` on socket 0 and `c` and `d` on socket 1, given the socket
    /// that each PE is pinned to. Every other PE of the job is on another host.
    fn cards_of(sockets: &[Option<usize>]) -> String {
        let hosts = Hosts::from_labels((0..2 * sockets.len()).map(|pe| pe % 2));
        let cards = |pe: Pe| {
            let is_far = |socket| sockets[pe / 2].is_some_and(|own| own != socket);
            vec![("a", is_far(0)), ("b", is_far(0)), ("c", is_far(1)), ("d", is_far(1))]
        };
        (0..sockets.len()).map(|index| assign_card(&hosts, 2 * index + 1, cards).unwrap()).collect()
    }

    #[test]
    fn a_hosts_pes_are_spread_over_their_nearest_cards() {
        assert_eq!(cards_of(&[None; 5]), "abcda");
        assert_eq!(cards_of(&[0, 0, 1, 1].map(Some)), "abcd");
        assert_eq!(cards_of(&[0, 1, 0, 1].map(Some)), "acbd");
        assert_eq!(cards_of(&[1, 1, 1, 2].map(Some)), "cdca");
    }
}
