//! Picking the network interface through which a PE reaches the others.

use std::collections::HashMap;
use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr};

use crate::bootstrap::all_gather_outcome;
use crate::{Bootstrap, Error, Hosts, Pe, Result};

/// How the names of interfaces that serve containers and virtual machines begin.
const BRIDGES: &[&str] =
    &["docker", "br-", "virbr", "podman", "cni", "flannel", "cali", "cilium", "kube", "lxc", "lxdbr", "incusbr"];

/// One address of a network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// This host's address on it.
    pub address: IpAddr,
    /// The address with its host bits cleared.
    pub(crate) network: u128,
}

impl Interface {
    /// Whether `name` is that of an interface for containers or virtual machines, which other hosts cannot reach.
    pub fn is_bridge(name: &str) -> bool {
        BRIDGES.iter().any(|prefix| name.starts_with(prefix))
    }

    /// The subnet of one of this host's addresses: the address with its host bits cleared.
    pub fn subnet_of(address: IpAddr) -> Option<u128> {
        list().ok()?.into_iter().find(|interface| interface.address == address).map(|interface| interface.network)
    }

    /// Picks loopback for a job on one host. Otherwise it picks one of the `named` interfaces or, if this host has none
    /// of them, any but a bridge; a network that all PEs are on comes first. Collective.
    pub fn choose(bootstrap: &dyn Bootstrap, hosts: &Hosts, named: &[&str]) -> Result<Self> {
        if hosts.num_hosts() == 1 {
            return Ok(Self { name: "lo".into(), address: Ipv4Addr::LOCALHOST.into(), network: 0 });
        }
        let offer = Self::candidates(named).map(|found| {
            found.iter().map(|it| format!("{} {} {}\n", it.name, it.address, it.network)).collect::<String>().into()
        });
        let offers: Vec<_> = all_gather_outcome(bootstrap, offer, &mut || ())?.iter().map(|it| decode(it)).collect();
        Ok(agree(&offers, hosts).map_err(Self::none_reaches)?[bootstrap.rank()].clone())
    }

    /// The `named` interfaces or, if this host has none of them, all but the bridges. IPv4 comes first.
    pub(crate) fn candidates(named: &[&str]) -> Result<Vec<Self>> {
        let (mut found, is_named) = (list()?, |interface: &Self| named.contains(&interface.name.as_str()));
        let any_named = found.iter().any(is_named);
        found.retain(|it| if any_named { is_named(it) } else { !Self::is_bridge(&it.name) });
        found.sort_by_key(|interface| interface.address.is_ipv6());
        Ok(found)
    }

    /// The error for a PE whose interfaces lead nowhere.
    pub(crate) fn none_reaches(pe: Pe) -> Error {
        let fix = "bring up an interface, and give each host its own address";
        Error::PeerFailed { pe, cause: format!("it has no IP address that other hosts could reach; {fix}") }
    }
}

pub(crate) fn decode(offer: &[u8]) -> Vec<Interface> {
    let parse = |line: &str| {
        let [name, address, network] = *line.split(' ').collect::<Vec<_>>() else { return None };
        Some(Interface { name: name.into(), address: address.parse().ok()?, network: network.parse().ok()? })
    };
    String::from_utf8_lossy(offer).lines().filter_map(parse).collect()
}

/// An interface for each PE, or a PE that has none.
fn agree<'o>(offers: &'o [Vec<Interface>], hosts: &Hosts) -> Result<Vec<&'o Interface>, Pe> {
    // An address that two hosts both have belongs to a private bridge, whatever its name.
    let mut owners = HashMap::new();
    for (pe, offer) in offers.iter().enumerate() {
        for interface in offer {
            let host = Some(hosts.host_of(pe));
            let owner = owners.entry(interface.address).or_insert(host);
            *owner = owner.filter(|_| *owner == host);
        }
    }
    let each = |fits: &dyn Fn(&Interface) -> bool| {
        let find = |pe: Pe| offers[pe].iter().find(|it| owners[&it.address].is_some() && fits(it)).ok_or(pe);
        (0..offers.len()).map(find).collect::<Result<Vec<_>, _>>()
    };
    let shared = offers[0].iter().find_map(|first| each(&|other| other.network == first.network).ok());
    shared.map_or_else(|| each(&|_| true), Ok)
}

/// The addresses that could reach another host.
pub(crate) fn list() -> Result<Vec<Interface>> {
    let (mut first, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: the list is valid until it is freed, and a socket address is as long as its family says.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return Err(Error::os("getifaddrs", std::io::Error::last_os_error()));
        }
        let read = |socket: *mut libc::sockaddr| match i32::from(socket.as_ref()?.sa_family) {
            libc::AF_INET => Some(IpAddr::from((*socket.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes())),
            libc::AF_INET6 => Some(IpAddr::from((*socket.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr)),
            _ => None,
        };
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let (address, network) = match (read(entry.ifa_addr), read(entry.ifa_netmask)) {
                (Some(IpAddr::V4(address)), Some(IpAddr::V4(mask))) if !address.is_link_local() => {
                    (address.into(), (address & mask).to_bits().into())
                }
                (Some(IpAddr::V6(address)), Some(IpAddr::V6(mask))) if !address.is_unicast_link_local() => {
                    (address.into(), (address & mask).to_bits())
                }
                _ => continue,
            };
            if entry.ifa_flags as i32 & (libc::IFF_RUNNING | libc::IFF_LOOPBACK) == libc::IFF_RUNNING {
                found.push(Interface {
                    name: CStr::from_ptr(entry.ifa_name).to_string_lossy().into(),
                    address,
                    network,
                });
            }
        }
        libc::freeifaddrs(first);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pick(offers: [&str; 2]) -> Result<Vec<String>, Pe> {
        let offers = offers.map(|offer| decode(offer.as_bytes()));
        Ok(agree(&offers, &Hosts::from_labels([0, 1]))?.iter().map(|it| it.name.clone()).collect())
    }

    #[test]
    fn a_shared_network_wins_and_a_repeated_address_never_does() {
        let first = "private 10.9.9.1 9\neth0 10.1.0.1 1\neth1 10.0.0.1 7";
        assert_eq!(pick([first, "private 10.9.9.1 9\neth0 10.2.0.2 2\nib0 10.0.0.2 7"]).unwrap(), ["eth1", "ib0"]);
        assert_eq!(pick([first, "private 10.9.9.1 9\neth0 10.2.0.2 2"]).unwrap(), ["eth0", "eth0"]);
        assert_eq!(pick([first, "private 10.9.9.1 9"]), Err(1));
    }
}
