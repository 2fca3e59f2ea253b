//! How a team's members are spread over hosts.

use std::collections::BTreeMap;
use std::sync::Arc;

use lamellae_core::Hosts;

use crate::members::Members;

/// The groups on which a team's collectives run.
pub(crate) struct Hierarchy {
    pub(crate) all: Arc<Members>,
    /// The members on this host.
    pub(crate) host: Members,
    /// The first member on each host, if this PE is one.
    pub(crate) leaders: Option<Members>,
    /// The ranks on each host, hosts in the order of their leaders.
    pub(crate) by_host: Vec<Vec<usize>>,
}

impl Hierarchy {
    pub(crate) fn new(all: Members, hosts: &Hosts) -> Self {
        let mut by_host = BTreeMap::<usize, Vec<usize>>::new();
        all.pes.iter().enumerate().for_each(|(rank, &pe)| by_host.entry(hosts.host_of(pe)).or_default().push(rank));
        let me = all.pes[all.rank];
        let host = by_host[&hosts.host_of(me)].iter().map(|&rank| all.pes[rank]).collect();
        let mut by_host: Vec<_> = by_host.into_values().collect();
        by_host.sort();
        let leaders = Members::new(by_host.iter().map(|ranks| all.pes[ranks[0]]).collect(), me);
        Self { all: Arc::new(all), host: Members::new(host, me).expect("a PE is on its own host"), leaders, by_host }
    }

    #[inline]
    pub(crate) fn spans_hosts(&self) -> bool {
        self.by_host.len() > 1
    }

    /// Whether there are several hosts and some have several members.
    pub(crate) fn has_two(&self) -> bool {
        self.spans_hosts() && self.by_host.len() < self.all.len()
    }
}
