//! Our values for libfabric's variables on hosts that have RDMA cards. A variable that the user has set is left alone.

use std::path::Path;

use lamellae_core::rdma;

use crate::environment;

/// `ofi_rxm` posts 2 MiB of receive buffers for each connection, or 64 MiB for all if they share a receive queue.
const SHARE_RECEIVES_ABOVE: usize = 32;
/// `ofi_rxm` asks for a completion queue of 256 entries for each PE of its universe, or of 128 each and 4,096 more with
/// a shared receive queue, and some cards allow only 32,767. This fits either way. It is enough for any job, because a
/// PE's operations are bounded over all its connections, and so are its receives once they are shared.
const UNIVERSE: usize = 112;

/// The kinds of card that a host has.
#[derive(Clone, Copy)]
struct Cards {
    verbs: bool,
    cxi: bool,
}

pub(crate) fn has_cxi() -> bool {
    !rdma::entries(Path::new("/sys/class/cxi")).is_empty()
}

/// Runs calls that make libfabric read its variables, for a job of `pes`. It reads most only once in a process.
pub(crate) fn apply<T>(pes: usize, work: impl FnOnce() -> T) -> T {
    let cards = Cards { verbs: !rdma::ports().is_empty(), cxi: has_cxi() };
    environment::with(|| defaults(cards, pes, |name| std::env::var_os(name).is_some()), work)
}

fn defaults(cards: Cards, pes: usize, is_set: impl Fn(&str) -> bool) -> Vec<(&'static str, String)> {
    let mut values = Vec::new();
    if cards.cxi {
        // Matching in hardware alone aborts the process when unexpected messages use up the card's list entries.
        // The cache and the universe stay: `cxi` looks up every message's buffer in one, and sizes a queue by the other.
        values.push(("FI_CXI_RX_MATCH_MODE", "hybrid".into()));
    } else if cards.verbs {
        // Nothing is registered twice, so the cache could only keep freed pages locked, or hand them out again.
        values.push(("FI_MR_CACHE_MAX_COUNT", "0".into()));
        // A user who chooses may have turned sharing off, and then each connection needs its room.
        let universe = if is_set("FI_OFI_RXM_USE_SRX") { UNIVERSE.max(pes) } else { UNIVERSE };
        values.push(("FI_UNIVERSE_SIZE", universe.to_string()));
    }
    if cards.verbs && pes > SHARE_RECEIVES_ABOVE {
        values.push(("FI_OFI_RXM_USE_SRX", "1".into()));
    }
    values.retain(|(name, _)| !is_set(name));
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(verbs: bool, cxi: bool, pes: usize, users: &[&str]) -> String {
        let values = defaults(Cards { verbs, cxi }, pes, |name| users.contains(&name));
        values.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn each_kind_of_card_gets_its_own_values() {
        assert_eq!(set(false, false, 1000, &[]), "");
        assert_eq!(set(false, true, 1000, &[]), "FI_CXI_RX_MATCH_MODE=hybrid");
        assert_eq!(set(true, false, 32, &[]), "FI_MR_CACHE_MAX_COUNT=0 FI_UNIVERSE_SIZE=112");
        assert_eq!(set(true, false, 33, &[]), "FI_MR_CACHE_MAX_COUNT=0 FI_UNIVERSE_SIZE=112 FI_OFI_RXM_USE_SRX=1");
    }

    #[test]
    fn the_users_values_win() {
        assert_eq!(set(false, true, 2, &["FI_CXI_RX_MATCH_MODE"]), "");
        assert_eq!(set(true, false, 2, &["FI_MR_CACHE_MAX_COUNT", "FI_UNIVERSE_SIZE"]), "");
        assert_eq!(set(true, false, 1000, &["FI_MR_CACHE_MAX_COUNT", "FI_OFI_RXM_USE_SRX"]), "FI_UNIVERSE_SIZE=1000");
    }
}
