//! Making ROFI pick the provider and the interface that are wanted.
//!
//! ROFI crashes if libfabric offers it nothing, takes the first offer if none matches, and does not say which it took. So
//! this asks libfabric what ROFI will ask, and works out which arguments lead to the right answer.

use std::ffi::{CStr, c_char};
use std::{fmt, ptr};

use lamellae_core::Result;
use lamellae_rofi_sys::libfabric as fi;

use crate::{Options, failure};

/// The providers that put all the traffic to a peer on one TCP stream, which [`wire`](crate::wire) relies on.
const STREAMS: [&str; 2] = ["tcp", "net"];
/// Variables that make those providers write memory outside ROFI's calls.
const ASYNCHRONOUS: [&str; 3] = ["FI_OFI_RXM_DATA_AUTO_PROGRESS", "FI_TCP_IO_URING", "FI_NET_IO_URING"];

/// A libfabric provider on one interface.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Provider {
    /// Its name with its layers, such as `tcp;ofi_rxm`.
    pub name: String,
    /// The interface.
    pub domain: String,
    /// libfabric's number for the family of the interface's first address, which is the one that ROFI takes.
    pub(crate) address_format: u32,
}

impl Provider {
    fn family(&self) -> &str {
        self.name.split(';').next().unwrap_or_default()
    }

    /// What must be the same on every PE. ROFI carries on with addresses of another family, which it cannot use.
    pub(crate) fn terms(&self) -> String {
        match self.address_format {
            2 => format!("{} over IPv4", self.name),
            3 => format!("{} over IPv6", self.name),
            other => format!("{} with address format {other}", self.name),
        }
    }

    /// Refuses `pe` if its [`terms`](Self::terms) are not these.
    pub(crate) fn check_peer(&self, pe: usize, terms: &[u8]) -> Result<()> {
        if terms == self.terms().as_bytes() {
            return Ok(());
        }
        Err(failure(format!(
            "this PE has {} on {}, but PE {pe} has {}; name one provider for all, and a domain whose first address is of \
             the same family on every host",
            self.terms(),
            self.domain,
            String::from_utf8_lossy(terms)
        )))
    }

    fn is_usable(&self) -> bool {
        STREAMS.contains(&self.family()) && self.name.ends_with(";ofi_rxm")
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.domain)
    }
}

/// The providers that the transport can run on. It loads ROFI and libfabric, and opens nothing.
pub fn providers() -> Result<Vec<Provider>> {
    Ok(offers()?.into_iter().filter(Provider::is_usable).collect())
}

/// What libfabric will offer ROFI, in order.
pub(crate) fn offers() -> Result<Vec<Provider>> {
    // ROFI first, so that both use the libfabric that it was built with.
    crate::calls::library()?;
    let (library, mut list, mut found) =
        (fi::Library::get().map_err(failure)?, ptr::null_mut(), Vec::<Provider>::new());
    // SAFETY: libfabric allocates the hints with all their parts, and ends each name with a zero byte. Nothing is used
    // after it is freed.
    unsafe {
        let hints = (library.fi_dupinfo)(ptr::null()).as_mut().ok_or_else(|| failure("libfabric is out of memory"))?;
        (hints.caps, hints.mode) = (fi::FI_RMA | fi::FI_ATOMIC | fi::FI_COLLECTIVE | fi::FI_MSG, fi::FI_CONTEXT);
        (*hints.ep_attr).type_ = fi::FI_EP_RDM;
        (*hints.tx_attr).op_flags = fi::FI_DELIVERY_COMPLETE;
        // ROFI also asks for manual progress, which rules nothing out.
        let domain = &mut *hints.domain_attr;
        (domain.resource_mgmt, domain.threading) = (fi::FI_RM_ENABLED, fi::FI_THREAD_DOMAIN);
        // `FI_MR_BASIC`, which is an enumerator in libfabric 1 and a macro in 2.
        domain.mr_mode = 1;
        // A failure leaves the list empty.
        fi::keeping_signal_handlers(|| {
            (library.fi_getinfo)(fi::API_VERSION, ptr::null(), ptr::null(), 0, hints, &mut list)
        });
        let text =
            |text: *mut c_char| text.as_ref().map_or(String::new(), |_| CStr::from_ptr(text).to_string_lossy().into());
        for info in std::iter::successors(list.as_ref(), |info| info.next.as_ref()) {
            let (name, domain) = (text((*info.fabric_attr).prov_name), text((*info.domain_attr).name));
            // Each address of an interface is an offer of its own, and ROFI always takes the first.
            if !found.iter().any(|offer| offer.name == name && offer.domain == domain) {
                found.push(Provider { name, domain, address_format: info.addr_format });
            }
        }
        (library.fi_freeinfo)(list);
        (library.fi_freeinfo)(hints);
    }
    Ok(found)
}

/// Refuses settings under which ROFI misbehaves, whatever the host offers.
pub(crate) fn check(options: &Options) -> Result<()> {
    if let Some(name) = options.provider.as_ref().filter(|name| !STREAMS.contains(&&*asked_family(name))) {
        return Err(failure(format!(
            "it cannot run on the provider `{name}`, only on {}; name one of those, or use the libfabric backend",
            STREAMS.join(" and ")
        )));
    }
    let is_off = |value: &str| ["0", "no", "off", "false"].contains(&&*value.to_ascii_lowercase());
    match ASYNCHRONOUS.iter().find(|name| std::env::var(name).is_ok_and(|value| !is_off(&value))) {
        Some(name) => Err(failure(format!("it cannot tell when operations complete while {name} is on; unset it"))),
        None => Ok(()),
    }
}

fn asked_family(name: &str) -> String {
    name.split(';').next().unwrap_or_default().to_ascii_lowercase()
}

/// The provider to use, and the two arguments of `rofi_init` that make ROFI take it.
pub(crate) fn pick(
    offers: &[Provider],
    provider: Option<&str>,
    domain: &str,
) -> Result<(Provider, [Option<String>; 2])> {
    let fits = |offer: &&Provider| {
        offer.is_usable() && offer.domain == domain && provider.is_none_or(|name| asked_family(name) == offer.family())
    };
    let Some(wanted) = offers.iter().find(fits) else {
        let list = offers.iter().map(Provider::to_string).collect::<Vec<_>>().join(", ");
        return Err(failure(format!(
            "no usable provider: it needs {} on {domain}, and libfabric offers it {}. Name a provider and a domain that \
             fit; FI_PROVIDER, if set, hides the others",
            provider.map_or(STREAMS.join(" or "), asked_family),
            if list.is_empty() { "nothing" } else { &list },
        )));
    };
    // ROFI compares prefixes. Given a provider, it takes that provider's first offer whatever the domain.
    let names = if offers.iter().find(|offer| offer.domain.starts_with(&wanted.domain)) == Some(wanted) {
        [None, Some(wanted.domain.clone())]
    } else if offers.iter().find(|offer| offer.name.starts_with(wanted.family())) == Some(wanted) {
        [Some(wanted.family().into()), None]
    } else {
        let family = wanted.family();
        return Err(failure(format!(
            "ROFI cannot be told to take {wanted} while libfabric offers it others first; hide those with \
             FI_PROVIDER={family},ofi_rxm, and if that is not enough, FI_{}_IFACE={}",
            family.to_ascii_uppercase(),
            wanted.domain
        )));
    };
    Ok((wanted.clone(), names))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pick_from(provider: Option<&str>, domain: &str) -> Result<String> {
        let all = ["verbs mlx5_0", "tcp eth10", "tcp eth1", "tcp lo", "net eth10", "net eth1", "net lo"];
        let offers = all.map(|offer| offer.split_once(' ').unwrap());
        let offers = offers.map(|(name, domain)| Provider {
            name: format!("{name};ofi_rxm"),
            domain: domain.into(),
            address_format: 2,
        });
        check(&Options { provider: provider.map(Into::into), ..Options::default() })?;
        pick(&offers, provider, domain).map(|(provider, names)| format!("{provider} by {names:?}"))
    }

    #[test]
    fn rofi_gets_the_one_name_that_leads_to_the_choice() {
        assert_eq!(pick_from(None, "lo").unwrap(), r#"tcp;ofi_rxm on lo by [None, Some("lo")]"#);
        assert_eq!(pick_from(Some("net"), "eth10").unwrap(), r#"net;ofi_rxm on eth10 by [Some("net"), None]"#);
    }

    #[test]
    fn a_peer_with_another_address_family_is_refused() {
        let [v4, v6] =
            [2, 3].map(|address_format| Provider { name: "tcp".into(), domain: "eth0".into(), address_format });
        assert_eq!(v4.check_peer(1, v4.terms().as_bytes()), Ok(()));
        let error = v4.check_peer(1, v6.terms().as_bytes()).unwrap_err().to_string();
        assert!(error.contains("IPv4 on eth0, but PE 1 has tcp over IPv6"), "{error}");
    }

    #[test]
    fn loopback_has_a_known_address_family() {
        let offer = providers().unwrap().into_iter().find(|offer| offer.domain == "lo").unwrap();
        assert!(offer.terms().contains(" over IPv"), "{}", offer.terms());
    }

    #[test]
    fn what_rofi_would_get_wrong_is_refused() {
        for (provider, domain, words) in [
            (Some("verbs"), "mlx5_0", "libfabric backend"),
            (None, "mlx5_0", "no usable provider"),
            (Some("net"), "lo", "FI_PROVIDER=net,ofi_rxm"),
            (None, "eth1", "FI_TCP_IFACE=eth1"),
        ] {
            let error = pick_from(provider, domain).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
