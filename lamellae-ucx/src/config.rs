//! What UCX is told.

use std::time::Duration;

use lamellae_core::{Hosts, Interface, Lifeline};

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

    /// The value that the user gave a setting.
    pub(crate) fn given(&self, name: &str) -> Option<String> {
        let set = self.settings.iter().rfind(|setting| setting.0 == name).map(|setting| setting.1.clone());
        set.or_else(|| std::env::var(format!("UCX_{name}")).ok())
    }

    /// What UCX may refuse: our values for the settings that the user left alone, and the old spellings of the user's.
    pub(crate) fn defaults(&self, hosts: &Hosts, interface: &Interface) -> Vec<(String, String)> {
        // Left alone, UCX listens on every interface, and tries to reach other hosts through container bridges.
        let rdma = if hosts.num_hosts() > 1 { rdma_ports() } else { Vec::new() };
        let devices = [rdma, vec![interface.name.clone()]].concat().join(",");
        // The kernel takes no longer time than this.
        let keep_idle =
            i16::try_from(self.link_timeout().as_secs()).map_or("inf".into(), |it| format!("{}s", it.max(1)));
        // UCX refuses to send longer pieces than it receives.
        let segment = self.given("TCP_TX_SEG_SIZE").or(self.given("TCP_RX_SEG_SIZE")).unwrap_or("256K".into());
        let defaults = [
            ("NET_DEVICES", &*devices),
            // UCX's own list without `thp` and `heap`, so that a segment is fresh from the kernel, and so zeroed.
            ("ALLOC_PRIO", "md:sysv,md:posix,huge,md:*,mmap"),
            // Or else first contact across a cut link blocks.
            ("TCP_CONN_NB", "y"),
            ("TCP_KEEPIDLE", &keep_idle),
            // A put or get over TCP takes a system call for each piece of this size.
            ("TCP_TX_SEG_SIZE", &segment),
            ("TCP_RX_SEG_SIZE", &segment),
        ];
        let defaults = defaults.into_iter().filter(|(name, _)| self.given(name).is_none());
        let theirs = self.settings.iter().flat_map(|(name, value)| spellings(name, value).filter(|it| it.0 != *name));
        defaults.flat_map(|(name, value)| spellings(name, value)).chain(theirs).collect()
    }
}

/// Old versions of UCX take a transport's settings only without its prefix, and new ones only with it.
fn spellings(name: &str, value: &str) -> impl Iterator<Item = (String, String)> {
    const PREFIXES: &str = "TCP_ SM_ MM_ POSIX_ SYSV_ CMA_ RC_VERBS_ RC_MLX5_ RC_ UD_VERBS_ UD_MLX5_ UD_ DC_MLX5_ IB_";
    // Without a prefix, `SEG_SIZE` is another setting, of UCP itself.
    let bare = PREFIXES.split(' ').find_map(|prefix| name.strip_prefix(prefix)).filter(|&bare| bare != "SEG_SIZE");
    bare.into_iter().chain([name]).map(move |name| (name.into(), value.into()))
}

/// The ports of this host's RDMA devices, as UCX names them.
pub(crate) fn rdma_ports() -> Vec<String> {
    let list = |folder: &str| {
        let entries = std::fs::read_dir(format!("/sys/class/infiniband/{folder}")).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
    };
    list("").flat_map(|device| list(&format!("{device}/ports")).map(move |port| format!("{device}:{port}"))).collect()
}
