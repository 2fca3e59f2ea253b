//! Picking one provider for the job, and a domain for each PE.

use std::collections::HashMap;
use std::net::IpAddr;

use lamellae_core::backend::rdma;
use lamellae_core::{Hosts, Interface, Pe, Result};

use crate::ffi::failure;
use crate::{Options, Provider};

const RDMA: &[&str] = &["cxi", "efa", "efa-direct", "opx", "psm2", "gni", "verbs", "psm3"];
/// Providers that have a domain for each card, and leave the choice to their caller.
const ONE_CARD_EACH: &[&str] = &["cxi", "efa", "efa-direct", "verbs"];
/// Providers that run on the kernel's sockets, best first. `net` is a fork of `tcp` that makes fewer system calls.
const SOCKETS: &[&str] = &["net", "tcp", "sockets", "udp"];
const SHARED_MEMORY: &[&str] = &["shm", "sm2"];

/// The name without its layers.
pub(crate) fn family(provider: &Provider) -> &str {
    provider.name.split(';').next().unwrap_or_default()
}

pub(crate) fn is_rdma(provider: &Provider) -> bool {
    RDMA.contains(&family(provider))
}

pub(crate) fn is_shared_memory(provider: &Provider) -> bool {
    SHARED_MEMORY.contains(&family(provider))
}

pub(crate) fn uses_sockets(provider: &Provider) -> bool {
    SOCKETS.contains(&family(provider))
}

/// Whether the provider with this name runs on TCP with no layer. It then sends a message of any length in one piece.
pub(crate) fn is_bare_tcp(name: &str) -> bool {
    SOCKETS[..2].contains(&name)
}

fn stays_on_host(provider: &Provider) -> bool {
    is_shared_memory(provider) || provider.address.is_some_and(|address| address.is_loopback())
}

fn is_ipv6(provider: &Provider) -> bool {
    provider.address.is_some_and(|address| address.is_ipv6())
}

/// Lower is better: RDMA, then TCP, then the rest. Reliability emulated over datagrams comes last.
pub(crate) fn rank(provider: &Provider, prefers_bare_tcp: bool) -> impl Ord + use<> {
    let known = RDMA.iter().chain(&SOCKETS[..2]).chain(SHARED_MEMORY).position(|name| *name == family(provider));
    // The TCP providers get their atomics from this layer.
    let is_layered = provider.name.ends_with("ofi_rxm");
    let layer = if prefers_bare_tcp && is_bare_tcp(&provider.name) { 0 } else { 2 - u8::from(is_layered) };
    (provider.name.ends_with("ofi_rxd"), known.unwrap_or(usize::MAX), layer, is_ipv6(provider))
}

/// What decides which providers a PE may use, beside its options.
#[derive(Clone, Copy)]
pub(crate) struct Setting {
    pub(crate) one_host: bool,
    pub(crate) has_active_port: bool,
    pub(crate) prefers_bare_tcp: bool,
}

/// Why this PE will not use `provider`, if it will not.
fn objection(
    provider: &Provider,
    options: &Options,
    Setting { one_host, has_active_port, .. }: Setting,
) -> Option<&'static str> {
    let names = [&provider.name, family(provider), &format!("{};", provider.name)];
    let named = |name: &String| names.iter().any(|own| own.eq_ignore_ascii_case(name));
    let sockets = uses_sockets(provider);
    if options.provider.as_ref().is_some_and(|name| !named(name)) {
        Some("another provider was asked for")
    } else if options.domain.as_ref().is_some_and(|domain| *domain != provider.domain) {
        Some("another domain was asked for")
    } else if !one_host && stays_on_host(provider) {
        Some("cannot reach other hosts")
    } else if sockets && matches!(provider.address, Some(IpAddr::V6(address)) if address.is_unicast_link_local()) {
        Some("link-local address")
    } else if family(provider) == "psm3" && !has_active_port && options.provider.is_none() {
        Some("without an RDMA port it runs over sockets, and is used only if named")
    } else if options.domain.is_some() {
        None
    } else if one_host && !stays_on_host(provider) && (sockets || options.provider.is_none()) {
        Some("a job on one host binds loopback only, unless the domain is named")
    } else if Interface::is_bridge(&provider.domain) {
        Some("a container bridge is used only if the domain is named")
    } else {
        None
    }
}

/// Those of `found` that this PE is willing to use, best first.
pub(crate) fn acceptable(found: &[Provider], options: &Options, setting: Setting) -> Result<Vec<Provider>> {
    let verdicts = found.iter().map(|provider| (provider, objection(provider, options, setting)));
    let mut usable: Vec<_> = verdicts.clone().filter(|(_, no)| no.is_none()).map(|(it, _)| it.clone()).collect();
    if !usable.is_empty() {
        usable.sort_by_key(|provider| rank(provider, setting.prefers_bare_tcp));
        return Ok(usable);
    }
    let list: String = verdicts.map(|(provider, no)| format!("\n  {provider}: {}", no.unwrap_or_default())).collect();
    Err(failure(format!(
        "no usable provider (asked for provider {}, domain {}). Found:{}\nName a provider and domain that fit, bring \
         up an interface, or install the network card's libfabric provider. FI_PROVIDER, if set, hides the others.",
        options.provider.as_deref().unwrap_or("any"),
        options.domain.as_deref().unwrap_or("any"),
        if list.is_empty() { " none with reliable messages and RMA." } else { &list },
    )))
}

/// Picks from the `offers` of PE `me`, so that every PE gets the same provider and, if there is one, the same network.
pub(crate) fn agree<'o>(offers: &'o [Vec<Provider>], hosts: &Hosts, me: Pe) -> Result<&'o Provider> {
    // An address that two hosts both have belongs to a private bridge, whatever its name.
    let mut owners = HashMap::new();
    for (pe, offer) in offers.iter().enumerate() {
        for address in offer.iter().filter_map(|provider| provider.address) {
            let host = Some(hosts.host_of(pe));
            owners
                .entry(address)
                .and_modify(|owner: &mut Option<_>| *owner = owner.filter(|_| *owner == host))
                .or_insert(host);
        }
    }
    let find = |pe: Pe, like: &Provider, same_network: bool| {
        offers[pe].iter().find(|provider| {
            (provider.name == like.name && is_ipv6(provider) == is_ipv6(like))
                && (!same_network || provider.fabric == like.fabric)
                && provider.address.is_none_or(|address| owners[&address].is_some())
        })
    };
    let everywhere = |like: &Provider, same_network| (0..offers.len()).all(|pe| find(pe, like, same_network).is_some());
    let best = offers[0].iter().find(|like| everywhere(like, false));
    let chosen = best.and_then(|best| match offers[0].iter().find(|it| it.name == best.name && everywhere(it, true)) {
        Some(shared) => find(me, shared, true),
        None => find(me, best, false),
    });
    chosen.map(|first| spread(offers, hosts, me, first)).ok_or_else(|| {
        let other = (1..offers.len()).find(|&pe| offers[pe] != offers[0]).unwrap_or(offers.len() - 1);
        let list = |pe: Pe| offers[pe].iter().map(Provider::to_string).collect::<Vec<_>>().join(", ");
        failure(format!(
            "no provider joins all the PEs: PE 0 has {}; PE {other} has {}. Name the same provider everywhere, and \
             give each host its own address",
            list(0),
            list(other)
        ))
    })
}

/// Of the cards that could stand in for `first`, the one whose turn it is on this host.
fn spread<'o>(offers: &'o [Vec<Provider>], hosts: &Hosts, me: Pe, first: &'o Provider) -> &'o Provider {
    // With shared receive queues, `verbs` lists each card a second time, for connections of another kind.
    let kind = |it: &'o Provider| (&it.name, &it.fabric, &it.link, is_ipv6(it), it.domain.ends_with("-xrc"));
    let alike = |pe: Pe| offers[pe].iter().filter(|it| ONE_CARD_EACH.contains(&family(it)) && kind(it) == kind(first));
    let card = rdma::assign_card(hosts, me, |pe| alike(pe).map(|it| (&*it.domain, it.is_far)).collect());
    alike(me).find(|it| Some(&*it.domain) == card && it.domain != first.domain).unwrap_or(first)
}

pub(crate) fn encode(offer: &[Provider]) -> Vec<u8> {
    let line = |Provider { name, domain, fabric, address, link, is_far }: &Provider| {
        let address = address.map(|address| address.to_string()).unwrap_or_default();
        format!("{name}\t{domain}\t{fabric}\t{address}\t{link}\t{}\n", if *is_far { "far" } else { "" })
    };
    offer.iter().map(line).collect::<String>().into_bytes()
}

pub(crate) fn decode(bytes: &[u8]) -> Vec<Provider> {
    let parse = |line: &str| {
        let [name, domain, fabric, address, link, distance] = *line.split('\t').collect::<Vec<_>>() else {
            return None;
        };
        Some(Provider {
            name: name.into(),
            domain: domain.into(),
            fabric: fabric.into(),
            address: address.parse().ok(),
            link: link.into(),
            is_far: distance == "far",
        })
    };
    String::from_utf8_lossy(bytes).lines().filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOCAL: &str = "shm\tshm\tshm\t\t\t\ntcp;ofi_rxm\tlo\t127.0.0.1/32\t127.0.0.1\t\t\n";
    const VERBS: &str = "verbs;ofi_rxm\tmlx5_0\tIB-0xfe80\t\t\t\n";

    fn tcp(domain: &str, network: &str, host: u8) -> String {
        format!("tcp;ofi_rxm\t{domain}\t{network}.0/24\t{network}.{host}\t\t\n")
    }

    /// The domain of each PE, given its host and what it found beside loopback.
    fn pick(pes: &[(u8, String)], provider: Option<&str>, domain: Option<&str>) -> Result<Vec<String>> {
        let options =
            Options { provider: provider.map(Into::into), domain: domain.map(Into::into), ..Options::default() };
        let hosts = Hosts::from_labels(pes.iter().map(|(host, _)| host));
        let offer = |(_, found): &(u8, String)| {
            let setting = Setting {
                one_host: hosts.num_hosts() == 1,
                has_active_port: found.contains("irdma"),
                prefers_bare_tcp: false,
            };
            let found = decode(format!("{LOCAL}{found}").as_bytes());
            Ok(decode(&encode(&acceptable(&found, &options, setting)?)))
        };
        let offers = pes.iter().map(offer).collect::<Result<Vec<_>>>()?;
        (0..pes.len()).map(|pe| Ok(agree(&offers, &hosts, pe)?.domain.clone())).collect()
    }

    #[test]
    fn one_host_stays_on_loopback_unless_told_otherwise() {
        let pes = [(0, tcp("eth0", "10.0.0", 1) + VERBS), (0, tcp("eth0", "10.0.0", 1) + VERBS)];
        assert_eq!(pick(&pes, None, None).unwrap(), ["lo", "lo"]);
        assert_eq!(pick(&pes, Some("tcp"), None).unwrap(), ["lo", "lo"]);
        assert_eq!(pick(&pes, Some("verbs"), None).unwrap(), ["mlx5_0", "mlx5_0"]);
        assert_eq!(pick(&pes, None, Some("eth0")).unwrap(), ["eth0", "eth0"]);
    }

    #[test]
    fn rdma_wins_only_if_every_host_has_it() {
        let host = |host, more| (host, tcp("eth0", "10.0.0", host) + more);
        assert_eq!(pick(&[host(1, VERBS), host(2, VERBS)], None, None).unwrap(), ["mlx5_0", "mlx5_0"]);
        assert_eq!(pick(&[host(1, VERBS), host(2, "")], None, None).unwrap(), ["eth0", "eth0"]);
    }

    #[test]
    fn tcp_runs_bare_if_that_is_preferred_and_every_host_can() {
        let chosen = |prefers_bare_tcp, names: [&str; 2]| {
            let setting = Setting { one_host: false, has_active_port: false, prefers_bare_tcp };
            let offers = [1, 2].map(|host| {
                let layered = tcp("eth0", "10.0.0", host);
                let other = layered.replace("tcp;ofi_rxm", names[usize::from(host - 1)]);
                acceptable(&decode((layered + &other).as_bytes()), &Options::default(), setting).unwrap()
            });
            agree(&offers, &Hosts::from_labels([1, 2]), 0).unwrap().name.clone()
        };
        assert_eq!([chosen(true, ["tcp"; 2]), chosen(false, ["tcp"; 2])], ["tcp", "tcp;ofi_rxm"]);
        assert_eq!(chosen(true, ["tcp", "net"]), "tcp;ofi_rxm");
    }

    #[test]
    fn psm3_beats_tcp_only_on_an_rdma_card() {
        let pes = |card| [1, 2].map(|host| (host, tcp("eth0", "10.0.0", host) + &format!("psm3\t{card}\t\t\t\t\n")));
        assert_eq!(pick(&pes("irdma0"), None, None).unwrap(), ["irdma0", "irdma0"]);
        assert_eq!(pick(&pes("eth1"), None, None).unwrap(), ["eth0", "eth0"]);
        assert_eq!(pick(&pes("eth1"), Some("psm3"), None).unwrap(), ["eth1", "eth1"]);
    }

    #[test]
    fn a_hosts_pes_spread_over_the_cards_of_one_network() {
        let cards = |host, far: &str| {
            let cards = [("ib0", "IB"), ("ib0-xrc", "IB"), ("roce", "Ethernet"), ("ib1", "IB")].map(|(card, link)| {
                format!("verbs;ofi_rxm\t{card}\tIB-0xfe80\t\t{link}\t{}\n", if card == far { "far" } else { "" })
            });
            (host, cards.concat())
        };
        let pes = [cards(1, ""), cards(2, "ib0"), cards(1, ""), cards(2, "ib0"), cards(1, ""), cards(2, "ib1")];
        assert_eq!(pick(&pes, None, None).unwrap(), ["ib0", "ib1", "ib1", "ib1", "ib0", "ib0"]);
        assert_eq!(pick(&pes, None, Some("ib1")).unwrap(), ["ib1"; 6]);
    }

    #[test]
    fn bridges_are_passed_over_and_a_shared_network_is_preferred() {
        let host = |host, own| {
            let bridges = tcp("docker0", "172.17.0", host) + &tcp("private", "10.9.9", 1);
            (host, bridges + &tcp("eth0", own, host) + &tcp("eth1", "10.0.0", host))
        };
        let pes = [host(1, "10.1.0"), host(2, "10.2.0")];
        assert_eq!(pick(&pes, None, None).unwrap(), ["eth1", "eth1"]);
        assert_eq!(pick(&pes, None, Some("eth0")).unwrap(), ["eth0", "eth0"]);
        assert_eq!(pick(&pes, None, Some("docker0")).unwrap(), ["docker0", "docker0"]);
        assert!(pick(&pes, None, Some("private")).unwrap_err().to_string().contains("its own address"));
    }

    #[test]
    fn many_hosts_never_use_loopback_or_shared_memory() {
        let pes = [(1, String::new()), (2, String::new())];
        for (provider, domain) in [(None, None), (Some("shm"), None), (None, Some("lo"))] {
            assert!(pick(&pes, provider, domain).unwrap_err().to_string().contains("cannot reach other hosts"));
        }
    }
}
