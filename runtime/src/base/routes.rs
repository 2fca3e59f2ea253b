//! Which PEs a routed message passes through.
//!
//! Two hosts are joined by one or more *rails*, each with a *gateway* at either end. A host deals its rails out to its PEs
//! in turn, so each PE has about (hosts - 1) / (PEs on its host) peers on the network, or one.
//!
//! Among a few large hosts, every PE is its own gateway instead, which saves the first hop. It has a peer on each other host.

use lamellae_core::{Hosts, Pe};

use super::list_pes;

/// Routing pays from this many PEs on other hosts, if a host has [`CROWD`] on average.
const FAR_PES: usize = 128;
const CROWD: usize = 4;

/// The most hosts among which a route may have two hops.
const FEW_HOSTS: usize = 8;

/// The gateways on host `from` and on host `to` of each rail between them, given the members of each host. With few hosts
/// there are several rails, so that no PE carries much more than its share.
pub(crate) fn rails(by_host: &[Vec<usize>], from: usize, to: usize) -> impl ExactSizeIterator<Item = [usize; 2]> {
    let hosts = by_host.len();
    let count = (by_host[from].len().min(by_host[to].len()) / (hosts - 1)).max(1);
    let gateway = move |own: usize, other: usize, rail| {
        by_host[own][((other + hosts - own - 1) % hosts * count + rail) % by_host[own].len()]
    };
    (0..count).map(move |rail| [gateway(from, to, rail), gateway(to, from, rail)])
}

/// The ways from this PE's host.
pub(crate) struct Routes {
    /// For each PE on another host, the gateways here and there. With two hops, the one here is only on the way back.
    gateways: Box<[Option<[u32; 2]>]>,
    /// How many PEs this host has.
    pub(crate) neighbours: usize,
    /// Whether every PE is its own gateway.
    pub(crate) has_two_hops: bool,
}

impl Routes {
    /// `None` if messages go direct. Every PE of a job decides the same.
    pub(crate) fn new(me: Pe, hosts: &Hosts, is_forced: Option<bool>) -> Option<Self> {
        let (pes, count, home) = (hosts.num_pes(), hosts.num_hosts(), hosts.host_of(me));
        if count == 1 || !is_forced.unwrap_or(pes >= CROWD * count && pes - pes / count >= FAR_PES) {
            return None;
        }
        let (mut by_host, mut gateways) = (vec![Vec::new(); count], vec![None; pes]);
        (0..pes).for_each(|pe| by_host[hosts.host_of(pe)].push(pe));
        // A much smaller host's PEs would each have many senders, and a window of memory for each.
        let least = by_host.iter().map(|members| members.len().div_ceil(2)).fold(2 * (count - 1), usize::max);
        let has_two_hops = count <= FEW_HOSTS && by_host.iter().all(|members| members.len() >= least);
        let seat = by_host[home].partition_point(|&pe| pe < me);
        for (host, members) in by_host.iter().enumerate().filter(|&(host, _)| host != home) {
            let there = members[seat % members.len()];
            let rails = match has_two_hops {
                true => Vec::from_iter(by_host[home].iter().map(|&here| [here, there])),
                false => Vec::from_iter(rails(&by_host, home, host)),
            };
            for (&pe, rail) in members.iter().zip(rails.iter().cycle()) {
                gateways[pe] = Some(rail.map(|gateway| gateway as u32));
            }
        }
        Some(Self { gateways: gateways.into(), neighbours: by_host[home].len(), has_two_hops })
    }

    /// The gateways between this PE and `pe`, on this host and on that one's. `None` if it is on this host.
    #[inline]
    pub(crate) fn gateways(&self, pe: Pe) -> Option<[Pe; 2]> {
        self.gateways[pe].map(|rail| rail.map(|gateway| gateway as Pe))
    }

    /// For a report: the other PEs that a message from `me` to `pe` and its reply need.
    pub(crate) fn describe(&self, me: Pe, pe: Pe) -> String {
        match &Vec::from_iter(self.gateways(pe).into_iter().flatten().filter(|it| ![me, pe].contains(it)))[..] {
            [] => String::new(),
            others => format!(", by way of {}", list_pes(others)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn blocks(sizes: &[usize]) -> Hosts {
        Hosts::from_labels(sizes.iter().enumerate().flat_map(|(host, &size)| vec![host; size]))
    }

    #[test]
    fn it_is_on_for_large_jobs_with_shared_hosts_and_where_it_is_forced() {
        let is_on = |sizes: &[usize], is_forced| Routes::new(0, &blocks(sizes), is_forced).is_some();
        assert!(is_on(&[64; 64], None) && is_on(&[8; 32], None) && is_on(&[1, 1], Some(true)));
        assert!(!is_on(&[2; 2], None) && !is_on(&[1; 1000], None) && !is_on(&[64; 64], Some(false)));
        assert!(!is_on(&[512], None) && !is_on(&[4], Some(true)));
    }

    #[test]
    fn among_a_few_large_hosts_a_pe_has_one_gateway_on_each_other() {
        let routes = Routes::new(5, &blocks(&[7, 4, 8]), Some(true)).unwrap();
        let far = |count: usize, there| Vec::from_iter((0..count).map(|seat| Some([seat % 7, there])));
        let expected = [vec![None; 7], far(4, 8), far(8, 16)].concat();
        assert!(routes.has_two_hops && (0..19).map(|pe| routes.gateways(pe)).eq(expected));
        assert_eq!(routes.describe(5, 9), ", by way of PEs [2, 8]");
        assert_eq!(Routes::new(9, &blocks(&[7, 4, 8]), Some(true)).unwrap().gateways(5), Some([8, 2]));
        assert!(!Routes::new(5, &blocks(&[128, 128, 4]), None).unwrap().has_two_hops);
    }

    #[test]
    fn gateways_are_on_the_two_hosts_and_share_the_load() {
        for sizes in [&[5; 4][..], &[4; 13], &[40; 9], &[1; 5], &[7, 1, 3, 12, 2]] {
            let (hosts, mut links) = (blocks(sizes), BTreeSet::new());
            for me in 0..hosts.num_pes() {
                let routes = Routes::new(me, &hosts, Some(true)).unwrap();
                for pe in 0..hosts.num_pes() {
                    let (ends, rail) = ([me, pe].map(|pe| hosts.host_of(pe)), routes.gateways(pe));
                    assert_eq!(rail.map(|rail| rail.map(|pe| hosts.host_of(pe))), (ends[0] != ends[1]).then_some(ends));
                    links.extend(rail);
                }
            }
            for &[here, there] in &links {
                assert!(links.contains(&[there, here]), "a rail serves both ways");
                let peers = links.iter().filter(|link| link[0] == here).count();
                assert!(peers <= (sizes.len() - 1).div_ceil(sizes[hosts.host_of(here)]) + 1, "{sizes:?}");
            }
        }
    }
}
