//! Giving each PE one RDMA port.
//!
//! With one, everything that reaches a PE passes through one card, so a read shows that the writes before it are in
//! memory. With several, UCX might write through one and read through another.

use lamellae_core::backend::rdma::{self, Port};
use lamellae_core::bootstrap::all_gather_outcome;
use lamellae_core::{Bootstrap, Hosts, Pe, Result};

/// The name of this PE's port, if the job spans hosts and this one has an active port. Collective.
pub(crate) fn choose(bootstrap: &dyn Bootstrap, hosts: &Hosts, ports: &[Port]) -> Result<Option<String>> {
    if hosts.num_hosts() == 1 {
        return Ok(None);
    }
    let offers = all_gather_outcome(bootstrap, Ok(encode(ports)), &mut || ())?;
    let offers: Vec<_> = offers.iter().map(|offer| decode(offer)).collect();
    Ok(agree(&offers, hosts, bootstrap.rank()).map(Into::into))
}

/// Spreads a host's PEs over its fastest ports, on a network that every PE has if there is one.
fn agree<'o>(offers: &'o [Vec<Port>], hosts: &Hosts, me: Pe) -> Option<&'o str> {
    let is_shared = |port: &Port| offers.iter().all(|offer| offer.iter().any(|other| other.network == port.network));
    let best = offers[me].iter().rev().max_by_key(|port| (is_shared(port), port.rate))?;
    let alike = |pe: Pe| offers[pe].iter().filter(|port| (&port.network, port.rate) == (&best.network, best.rate));
    rdma::assign_card(hosts, me, |pe| alike(pe).map(|port| (&*port.name, port.is_far)).collect())
}

fn encode(ports: &[Port]) -> Vec<u8> {
    let line = |port: &Port| format!("{}\t{}\t{}\t{}\n", port.name, port.rate, port.network, port.is_far);
    ports.iter().filter(|port| port.is_active).map(line).collect::<String>().into()
}

fn decode(offer: &[u8]) -> Vec<Port> {
    let parse = |line: &str| {
        let [name, rate, network, is_far] = *line.split('\t').collect::<Vec<_>>() else { return None };
        let mut port = Port::new(name, rate.parse().ok()?, network);
        port.is_far = is_far.parse().ok()?;
        Some(port)
    };
    String::from_utf8_lossy(offer).lines().filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pes_spread_over_the_fastest_active_ports_of_a_shared_network() {
        let port = |(name, is_active, rate, network): (&str, _, _, &str)| {
            let mut port = Port::new(name, rate, network);
            port.is_active = is_active;
            port
        };
        let first = [
            ("down", false, 200, "ib"),
            ("private", true, 400, "storage"),
            ("slow", true, 25, "roce"),
            ("a", true, 200, "ib"),
            ("b", true, 200, "ib"),
        ];
        let second = [("slow", true, 25, "roce"), ("c", true, 100, "ib")];
        let [first, second] = [&first.map(port)[..], &second.map(port)].map(|ports| decode(&encode(ports)));
        let (offers, hosts) = ([first.clone(), first.clone(), second, first], Hosts::from_labels([0, 0, 1, 0]));
        assert_eq!([0, 1, 2, 3].map(|pe| agree(&offers, &hosts, pe).unwrap()), ["a", "b", "c", "a"]);
    }
}
