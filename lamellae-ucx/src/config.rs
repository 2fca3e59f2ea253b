//! What UCX is told.

use std::time::Duration;

use lamellae_core::{Interface, Lifeline};

use crate::transfer::SEGMENT;

/// How to open UCX.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// UCX's settings, by the names of their variables without `UCX_`, such as `("TLS", "tcp,self")`. They win over the
    /// environment, which wins over this crate's defaults. In UCX 1.13, one with a transport's prefix applies to every
    /// transport that has a setting of that name.
    pub settings: Vec<(String, String)>,
    /// How long a peer's host may fail to answer before it counts as lost; 60 seconds if unset. A PE that is only slow
    /// or stopped never does. [`Duration::MAX`] waits for ever.
    pub link_timeout: Option<Duration>,
}

impl Options {
    pub(crate) fn link_timeout(&self) -> Duration {
        self.link_timeout.unwrap_or(Lifeline::DEFAULT_TIMEOUT)
    }

    /// The value that the user gave a setting. A transport also takes one that lacks its prefix.
    pub(crate) fn given(&self, name: &str) -> Option<String> {
        let given = |name: &str| {
            let set = self.settings.iter().rfind(|setting| setting.0 == name).map(|setting| setting.1.clone());
            set.or_else(|| std::env::var(format!("UCX_{name}")).ok())
        };
        given(name).or_else(|| given(without_prefix(name)))
    }

    /// Our values for the settings that the user left alone, for a PE that has this `interface` and RDMA `port`, and may have a
    /// peer in another network namespace of its kernel.
    pub(crate) fn defaults(
        &self,
        interface: &Interface,
        port: Option<&str>,
        is_walled_off: bool,
    ) -> Vec<(String, String)> {
        // Left alone, UCX listens on every interface, and tries to reach other hosts through container bridges.
        let devices = port.into_iter().chain([&*interface.name]).collect::<Vec<_>>().join(",");
        // UCX refuses to send longer pieces than it receives.
        let segment = self.given("TCP_TX_SEG_SIZE").or(self.given("TCP_RX_SEG_SIZE")).unwrap_or(SEGMENT.into());
        let defaults = [
            ("NET_DEVICES", &*devices),
            // UCX's own list without `thp` and `heap`, so that a segment is fresh from the kernel, and so zeroed.
            ("ALLOC_PRIO", "md:sysv,md:posix,huge,md:*,mmap"),
            // Or else first contact across a cut link blocks.
            ("TCP_CONN_NB", "y"),
            // UCX may close a connection whose probes fail and tell nobody, which hides it from the failure detector.
            ("TCP_KEEPIDLE", "inf"),
            ("TCP_TX_SEG_SIZE", &segment),
            ("TCP_RX_SEG_SIZE", &segment),
        ];
        // UCX would reach that peer by shared memory, whose wake-ups go through a socket that does not leave its network namespace.
        let transports = is_walled_off.then_some(("TLS", "^sm"));
        let defaults = defaults.into_iter().chain(transports).filter(|(name, _)| self.given(name).is_none());
        defaults.map(|(name, value)| (name.into(), value.into())).collect()
    }
}

/// A setting's name as UCX before 1.17 takes it, which is without a transport's prefix. Later ones need the prefix.
pub(crate) fn without_prefix(name: &str) -> &str {
    const PREFIXES: &str = "TCP_ SM_ MM_ POSIX_ SYSV_ CMA_ RC_VERBS_ RC_MLX5_ RC_ UD_VERBS_ UD_MLX5_ UD_ DC_MLX5_ IB_";
    // Without a prefix, `SEG_SIZE` is another setting, of UCP itself.
    PREFIXES.split(' ').find_map(|prefix| name.strip_prefix(prefix)).filter(|&bare| bare != "SEG_SIZE").unwrap_or(name)
}
