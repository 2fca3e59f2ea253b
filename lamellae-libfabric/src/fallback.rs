//! Explaining why a job runs over TCP on hosts that have RDMA.

use lamellae_core::backend::rdma::{self, Port};

use crate::Provider;
use crate::choose::is_rdma;

/// The warning for a job that was left to choose and got TCP, given every PE's `offers` and this host's cards.
pub(crate) fn warning(offers: &[Vec<Provider>], ports: &[Port], has_cxi: bool) -> Option<String> {
    let fix = "set LAMELLAE_OFI_PROVIDER=tcp if TCP is what you want";
    if let Some((pe, rdma)) =
        offers.iter().enumerate().find_map(|(pe, it)| Some((pe, it.iter().find(|it| is_rdma(it))?)))
    {
        let cause = match offers.iter().position(|offer| offer.iter().all(|other| other.name != rdma.name)) {
            Some(other) => format!("PE {other} has no such provider; compare `lamellae-run --info` on their hosts"),
            None => "its addresses do not join all the PEs; give each host's card an IP address of its own".into(),
        };
        return Some(format!("this job runs over TCP, although PE {pe} has {rdma}: {cause}, or {fix}"));
    }
    if has_cxi {
        let cause = "libfabric offers no `cxi` provider; put the site's libfabric on LD_LIBRARY_PATH";
        return Some(format!("this job runs over TCP, although this host has a Slingshot card: {cause}, or {fix}"));
    }
    let cause = "libfabric offers no provider for it. `verbs` needs the card's driver (`ibverbs-providers`), access to \
                 /dev/infiniband and an IP address on the port, and FI_LOG_LEVEL=info shows which is missing";
    Some(format!("{}; {fix}", rdma::fallback_warning(ports, cause)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::choose::decode;

    #[test]
    fn the_warning_names_the_cause_and_needs_a_card() {
        let offer = |names: &[&str]| {
            decode(names.iter().map(|it| format!("{it}\tcard\t\t\t\t\n")).collect::<String>().as_bytes())
        };
        let (tcp, both) = (offer(&["tcp"]), offer(&["verbs;ofi_rxm", "tcp"]));
        let port = Port::new("mlx5_0:1", 100, "");
        let says = |offers: [&Vec<Provider>; 2], ports: &[Port], has_cxi, words: &str| {
            let warning = warning(&offers.map(Clone::clone), ports, has_cxi).unwrap();
            assert!(warning.contains(words), "{warning}");
        };
        says([&tcp, &both], &[], false, "PE 1 has verbs;ofi_rxm on card: PE 0 has no such provider");
        says([&both, &both], &[], false, "an IP address of its own");
        says([&tcp, &tcp], &[], true, "no `cxi` provider");
        says([&tcp, &tcp], &[port], false, "(mlx5_0:1): libfabric offers no provider");
        assert_eq!(warning(&[tcp.clone(), tcp], &[], false), None);
    }
}
