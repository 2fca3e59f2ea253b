//! Asking libfabric what this host offers.

use std::fmt;
use std::net::IpAddr;
use std::path::Path;
use std::ptr::{self, NonNull};

use lamellae_core::backend::rdma;
use lamellae_core::{Interface, Result};

use crate::ffi::{self, fi_info};
use crate::tuning;

/// A libfabric provider on one of its domains.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Provider {
    /// The provider's full name, such as `verbs;ofi_rxm`.
    pub name: String,
    /// The device or network interface, such as `mlx5_0` or `eth0`.
    pub domain: String,
    /// The network that the domain is on, such as `10.0.0.0/24`.
    pub fabric: String,
    /// The address that an endpoint binds, for providers that use IP addresses.
    pub address: Option<IpAddr>,
    /// The card's kind of link, speed and IP subnet. Only cards that agree in these can stand in for each other.
    pub(crate) link: String,
    /// The card is next to none of the processors that this PE may use.
    pub(crate) is_far: bool,
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.domain)?;
        self.address.map_or(Ok(()), |address| write!(f, " ({address})"))
    }
}

/// Lists this host's providers and domains that have reliable messages and RMA with delivery completion, best first if
/// [atomics are optional](crate::Options::atomics_are_optional). It loads libfabric, and opens nothing.
pub fn providers() -> Result<Vec<Provider>> {
    Ok(candidates(1)?.into_iter().map(|(provider, _)| provider).collect())
}

/// An owned list of provider descriptions.
pub(crate) struct Info(NonNull<fi_info>);

impl Info {
    /// Copies one description, or makes an empty one from `None`.
    fn copy(of: Option<&fi_info>) -> Result<Self> {
        // SAFETY: `fi_dupinfo` takes a valid description or null.
        let copy = unsafe { (ffi::library()?.fi_dupinfo)(of.map_or(ptr::null(), ptr::from_ref)) };
        NonNull::new(copy).map(Self).ok_or_else(|| ffi::failure("fi_dupinfo ran out of memory"))
    }

    /// The description. All its attribute pointers are valid.
    pub(crate) fn as_ptr(&self) -> *mut fi_info {
        self.0.as_ptr()
    }

    fn iter(&self) -> impl Iterator<Item = &fi_info> {
        // SAFETY: `self` owns every node of the list.
        unsafe { std::iter::successors(Some(self.0.as_ref()), |info| info.next.as_ref()) }
    }

    fn provider(&self) -> Provider {
        // SAFETY: libfabric filled in the description, and a socket address is as long as its family says.
        unsafe {
            let info = self.0.as_ref();
            let socket = matches!(info.addr_format, ffi::FI_SOCKADDR | ffi::FI_SOCKADDR_IN | ffi::FI_SOCKADDR_IN6);
            let source = info.src_addr.cast::<libc::sockaddr>().as_ref().filter(|_| socket);
            let address = match source.map(|source| source.sa_family.into()) {
                Some(libc::AF_INET) => {
                    Some((*info.src_addr.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into())
                }
                Some(libc::AF_INET6) => Some((*info.src_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into()),
                _ => None,
            };
            let (name, domain) = (ffi::string((*info.fabric_attr).prov_name), ffi::string((*info.domain_attr).name));
            let (link, is_far) = self.card(&domain, address).unwrap_or_default();
            Provider { name, domain, fabric: ffi::string((*info.fabric_attr).name), address, link, is_far }
        }
    }

    /// The `link` and `is_far` of a [`Provider`], if it describes a card.
    fn card(&self, domain: &str, address: Option<IpAddr>) -> Option<(String, bool)> {
        // SAFETY: each pointer of a description is null or valid, and the bus's type says which member is in use.
        unsafe {
            let nic = self.0.as_ref().nic.as_ref()?;
            let link = nic.link_attr.as_ref().map(|link| (ffi::string(link.network_type), link.speed));
            let device = match nic.bus_attr.as_ref().filter(|bus| bus.bus_type == ffi::FI_BUS_PCI) {
                Some(bus) => {
                    let ffi::fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr.pci;
                    format!("/sys/bus/pci/devices/{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}")
                }
                // Older versions of `verbs` do not give the bus.
                None => format!("/sys/class/infiniband/{}/device", domain.trim_end_matches("-xrc")),
            };
            Some((format!("{link:?} {:?}", address.and_then(Interface::subnet_of)), rdma::is_far(Path::new(&device))))
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        if let Ok(library) = ffi::library() {
            // SAFETY: libfabric allocated the list, and nothing else refers to it.
            unsafe { (library.fi_freeinfo)(self.as_ptr()) };
        }
    }
}

/// Every provider and domain that a job of `pes` could use, with its description, best first.
pub(crate) fn candidates(pes: usize) -> Result<Vec<(Provider, Info)>> {
    tuning::apply(pes, list)
}

fn list() -> Result<Vec<(Provider, Info)>> {
    let mut found: Vec<(Provider, Info)> = Vec::new();
    for atomics in [ffi::FI_ATOMIC, 0] {
        let hints = Info::copy(None)?;
        // SAFETY: an empty description has all its attributes allocated, and nothing else refers to it.
        let list = ffi::getinfo(unsafe {
            let hints = &mut *hints.as_ptr();
            hints.caps = ffi::FI_MSG | ffi::FI_RMA | atomics;
            hints.mode = ffi::FI_CONTEXT | ffi::FI_CONTEXT2;
            (*hints.ep_attr).type_ = ffi::FI_EP_RDM;
            (*hints.tx_attr).op_flags = ffi::FI_DELIVERY_COMPLETE;
            // An older library's structure is shorter than that of the headers, so it is not borrowed whole.
            let domain = hints.domain_attr;
            (*domain).threading = ffi::FI_THREAD_DOMAIN;
            ffi::lamellae_set_data_progress(domain, ffi::FI_PROGRESS_MANUAL);
            (*domain).resource_mgmt = ffi::FI_RM_ENABLED;
            (*domain).mr_mode = ffi::FI_MR_VIRT_ADDR
                | ffi::FI_MR_PROV_KEY
                | ffi::FI_MR_ALLOCATED
                | ffi::FI_MR_LOCAL
                | ffi::FI_MR_ENDPOINT;
            hints
        })?;
        for info in NonNull::new(list).map(Info).iter().flat_map(Info::iter) {
            let info = Info::copy(Some(info))?;
            let provider = info.provider();
            if found.iter().all(|(known, _)| *known != provider) {
                found.push((provider, info));
            }
        }
    }
    let prefers_bare_tcp = has_sound_bare_tcp()?;
    found.sort_by_key(|(provider, _)| crate::choose::rank(provider, prefers_bare_tcp));
    Ok(found)
}

/// In 1.16, `net` was still experimental.
pub(crate) fn has_sound_bare_tcp() -> Result<bool> {
    ffi::is_at_least(1, 17)
}
