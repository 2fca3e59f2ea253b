//! Our values for libfabric's variables. A variable that the user has set is left alone.

use lamellae_core::backend::rdma;

/// `ofi_rxm` posts this many receive buffers of 16 KiB for each connection. A queue that all share gets as many for each
/// PE, within [`SHARES`].
const RECEIVES: usize = 128;
const SHARES: [usize; 2] = [2, 32];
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
    std::fs::read_dir("/sys/class/cxi").is_ok_and(|mut cards| cards.next().is_some())
}

/// Runs calls that make libfabric read its variables, for a job of `pes`. It reads most only once in a process.
pub(crate) fn apply<T>(pes: usize, work: impl FnOnce() -> T) -> T {
    let cards = Cards { verbs: !rdma::ports().is_empty(), cxi: has_cxi() };
    lamellae_core::backend::with_environment(|| defaults(cards, pes, |name| std::env::var_os(name).is_some()), work)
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
    // Sharing bounds the memory. Without it, `ofi_rxm` up to 2.0 can also post a receive to a connection that it has just
    // closed, and crash.
    if !is_set("FI_OFI_RXM_USE_SRX") {
        values.push(("FI_OFI_RXM_USE_SRX", "1".into()));
        values.push(("FI_OFI_RXM_MSG_RX_SIZE", (RECEIVES * pes.clamp(SHARES[0], SHARES[1])).to_string()));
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

    const SRX: &[&str] = &["FI_OFI_RXM_USE_SRX"];

    #[test]
    fn each_kind_of_card_gets_its_own_values() {
        assert_eq!(set(false, false, 2, SRX), "");
        assert_eq!(set(false, true, 2, SRX), "FI_CXI_RX_MATCH_MODE=hybrid");
        assert_eq!(set(true, false, 2, SRX), "FI_MR_CACHE_MAX_COUNT=0 FI_UNIVERSE_SIZE=112");
    }

    #[test]
    fn the_shared_receive_queue_grows_with_the_job_up_to_a_limit() {
        for (pes, size) in [(1, 256), (8, 1024), (1000, 4096)] {
            assert_eq!(set(false, false, pes, &[]), format!("FI_OFI_RXM_USE_SRX=1 FI_OFI_RXM_MSG_RX_SIZE={size}"));
        }
    }

    #[test]
    fn the_users_values_win() {
        assert_eq!(set(false, true, 2, &["FI_CXI_RX_MATCH_MODE", "FI_OFI_RXM_MSG_RX_SIZE"]), "FI_OFI_RXM_USE_SRX=1");
        assert_eq!(set(true, false, 2, &["FI_MR_CACHE_MAX_COUNT", "FI_UNIVERSE_SIZE", SRX[0]]), "");
        assert_eq!(set(true, false, 1000, &["FI_MR_CACHE_MAX_COUNT", SRX[0]]), "FI_UNIVERSE_SIZE=1000");
    }
}
