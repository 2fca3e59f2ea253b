//! Choosing the transport and opening it.

use std::sync::Arc;

use lamellae_core::bootstrap::{Launcher, Tree, all_gather_outcome};
use lamellae_core::{Bootstrap, Hosts, Transport};
use parking_lot::Mutex;

use super::identity::build_identity;
#[cfg(any(feature = "libfabric", feature = "rofi", feature = "ucx"))]
use crate::base::loading_library;
use crate::launch::raise_descriptor_limit;
use crate::settings::{Overrides, Settings};
use crate::{Backend, Error, Result};

/// What the last network transport that this process opened runs on.
static PROVIDER: Mutex<String> = Mutex::new(String::new());

/// The backend, provider and card of this process's job, in words, for `lamellae-run --check`.
#[doc(hidden)]
pub fn provider_in_use() -> String {
    Some(PROVIDER.lock().clone()).filter(|network| !network.is_empty()).unwrap_or_else(|| "shared memory".into())
}

#[cfg(feature = "shmem")]
fn shmem_options(settings: &Settings) -> lamellae_shmem::Options {
    let mut options = lamellae_shmem::Options::default();
    options.queue_size = settings.queue_size;
    options
}

/// The transports for PEs that are threads of this process.
pub(super) fn open_local(pes: usize, settings: &Settings) -> Result<Vec<Arc<dyn Transport>>> {
    #[cfg(feature = "shmem")]
    return Ok(lamellae_shmem::Shmem::local(pes, &shmem_options(settings))?
        .into_iter()
        .map(|pe| Arc::new(pe) as _)
        .collect());
    #[cfg(not(feature = "shmem"))]
    (0..pes).map(|_| open(&lamellae_core::bootstrap::Threads::group(1)[0], settings)).collect()
}

/// A bootstrap that has the hosts already, so that no transport asks every PE for them again.
struct Located<'a> {
    bootstrap: &'a dyn Bootstrap,
    hosts: Option<Hosts>,
}

impl Bootstrap for Located<'_> {
    fn rank(&self) -> usize {
        self.bootstrap.rank()
    }

    fn size(&self) -> usize {
        self.bootstrap.size()
    }

    fn all_gather(&self, mine: &[u8], idle: &mut dyn FnMut()) -> lamellae_core::Result<Vec<Vec<u8>>> {
        self.bootstrap.all_gather(mine, idle)
    }

    fn abort(&self, status: u8, message: &str) {
        self.bootstrap.abort(status, message);
    }

    fn hosts(&self) -> Option<&Hosts> {
        self.hosts.as_ref()
    }

    fn job_name(&self) -> Option<&str> {
        self.bootstrap.job_name()
    }

    fn finalize(&self) -> lamellae_core::Result<()> {
        self.bootstrap.finalize()
    }
}

/// Checks the settings against a job that somebody else has started, and makes room for its descriptors.
pub(super) fn fit(bootstrap: &dyn Bootstrap, settings: &Settings) -> Result<()> {
    if bootstrap.rank() == 0 {
        settings.warn_of_unknown_variables();
    }
    if let Some(pes) = settings.pes.filter(|&pes| pes != bootstrap.size()) {
        let expected = format!("unset, or the {} PEs that the launcher started", bootstrap.size());
        return Err(Error::Setting { name: "LAMELLAE_PES", value: pes.to_string(), expected });
    }
    raise_descriptor_limit(bootstrap.size());
    Ok(())
}

/// [Opens](open) the transport over a tree of the PEs' own sockets, so that `launcher` gets only a few requests.
pub(super) fn open_launched(launcher: &dyn Launcher, settings: &Settings) -> Result<Arc<dyn Transport>> {
    // The tree keeps to any interface that the user chose for the network.
    let [ucx, tcp] = ["UCX_NET_DEVICES", "FI_TCP_IFACE"].map(|name| std::env::var(name).unwrap_or_default());
    let named: Vec<_> = ucx.split(',').chain([&*tcp]).chain(settings.ofi.domain.as_deref()).collect();
    open(&Tree::open(launcher, &named, settings.link_timeout)?, settings)
}

/// [Opens](open) the transport over a caller's bootstrap. No launcher will end the job, so every PE must hear of a failure.
pub(super) fn open_given(bootstrap: &dyn Bootstrap, overrides: &Overrides) -> Result<(Arc<dyn Transport>, Settings)> {
    // Asking for the hosts is what checks the bootstrap, so it is done even if they are known.
    let found = Hosts::discover(&Located { hosts: None, bootstrap })?;
    let bootstrap = &Located { hosts: bootstrap.hosts().cloned().or(Some(found)), bootstrap };
    let settings = Settings::read(overrides).and_then(|settings| fit(bootstrap, &settings).map(|()| settings));
    let unfit = |error: &Error| lamellae_core::Error::Backend { backend: "its settings", message: error.to_string() };
    let agreed = all_gather_outcome(bootstrap, settings.as_ref().map(|_| Vec::new()).map_err(unfit), &mut || ());
    let settings = settings?;
    agreed?;
    Ok((open(bootstrap, &settings)?, settings))
}

/// The transport for a PE that is a process. Collective.
pub(super) fn open(bootstrap: &dyn Bootstrap, settings: &Settings) -> Result<Arc<dyn Transport>> {
    check_agreement(bootstrap, settings)?;
    let hosts = Hosts::discover(bootstrap)?;
    let (hosts, bootstrap) = (hosts.num_hosts(), &Located { hosts: Some(hosts), bootstrap });
    let backend = match settings.backend {
        Some(Backend::Local) if bootstrap.size() > 1 => {
            return Err(Error::Startup(
                "the `local` backend is for threads of one process; unset LAMELLAE_BACKEND".into(),
            ));
        }
        Some(Backend::Shmem) if hosts > 1 => {
            return Err(Error::Startup(format!(
                "the PEs are on {hosts} hosts, which `shmem` cannot join; unset LAMELLAE_BACKEND"
            )));
        }
        Some(backend) => backend,
        None if hosts == 1 && cfg!(feature = "shmem") => Backend::Shmem,
        // libfabric drives the most kinds of RDMA hardware, and ROFI the fewest.
        None if cfg!(feature = "libfabric") => Backend::Libfabric,
        None if cfg!(feature = "ucx") => Backend::Ucx,
        None => Backend::Rofi,
    };
    let (pe, by_setting) = (bootstrap.rank(), settings.backend.is_some());
    tracing::debug!(target: "lamellae::job", pe, %backend, hosts, by_setting, "chose a backend");
    match backend {
        #[cfg(feature = "shmem")]
        Backend::Local | Backend::Shmem => {
            Ok(Arc::new(lamellae_shmem::Shmem::open(bootstrap, &shmem_options(settings))?))
        }
        #[cfg(feature = "libfabric")]
        Backend::Libfabric => {
            let mut options = lamellae_libfabric::Options::default();
            (options.provider, options.domain) = (settings.ofi.provider.clone(), settings.ofi.domain.clone());
            (options.link_timeout, options.atomics_are_optional) = (Some(settings.link_timeout), true);
            let network = loading_library(|| lamellae_libfabric::Libfabric::open(bootstrap, &options))?;
            *PROVIDER.lock() = format!("libfabric, {}", network.provider());
            with_shortcut(Arc::new(network), bootstrap, settings)
        }
        #[cfg(feature = "ucx")]
        Backend::Ucx => {
            let mut options = lamellae_ucx::Options::default();
            options.link_timeout = Some(settings.link_timeout);
            let network = loading_library(|| lamellae_ucx::Ucx::open(bootstrap, &options))?;
            *PROVIDER.lock() = format!("UCX {}, which picks its own cards", lamellae_ucx::version()?);
            with_shortcut(Arc::new(network), bootstrap, settings)
        }
        #[cfg(feature = "rofi")]
        Backend::Rofi => {
            let mut options = lamellae_rofi::Options::default();
            (options.provider, options.domain) = (settings.ofi.provider.clone(), settings.ofi.domain.clone());
            (options.link_timeout, options.arena) = (Some(settings.link_timeout), settings.rofi_arena);
            let network = loading_library(|| lamellae_rofi::Rofi::open(bootstrap, &options))?;
            *PROVIDER.lock() = network.provider().map_or("ROFI".into(), |provider| format!("ROFI, {provider}"));
            with_shortcut(Arc::new(network), bootstrap, settings)
        }
        #[allow(unreachable_patterns, reason = "it depends on the features")]
        _ => Err(Error::Startup(format!(
            "this build has no backend for PEs on {hosts} host(s); build it with the {} feature",
            if hosts > 1 { "`libfabric` or `ucx`" } else { "`shmem`" }
        ))),
    }
}

/// Adds shared memory to `network` for the PEs that share a host, unless the settings say not to. Collective.
#[cfg(any(feature = "libfabric", feature = "rofi", feature = "ucx"))]
#[cfg_attr(not(feature = "shmem"), expect(unused_variables))]
fn with_shortcut(
    network: Arc<dyn Transport>,
    bootstrap: &dyn Bootstrap,
    settings: &Settings,
) -> Result<Arc<dyn Transport>> {
    #[cfg(feature = "shmem")]
    if settings.node_shortcut && network.hosts().num_hosts() < bootstrap.size() {
        let near = lamellae_shmem::Shmem::open(bootstrap, &shmem_options(settings))?;
        return Ok(Arc::new(loading_library(|| super::hybrid::Hybrid::new(near, network))?));
    }
    Ok(network)
}

/// Fails on every PE unless all run one binary and will open the same transport.
fn check_agreement(bootstrap: &dyn Bootstrap, settings: &Settings) -> Result<()> {
    let choice = format!("LAMELLAE_BACKEND {:?}, LAMELLAE_NODE_SHORTCUT {}", settings.backend, settings.node_shortcut);
    let all = bootstrap.all_gather(&[&build_identity().to_le_bytes(), choice.as_bytes()].concat(), &mut || ())?;
    let Some(pe) = all.iter().position(|other| *other != all[0]) else { return Ok(()) };
    let choice = |pe: usize| String::from_utf8_lossy(all[pe].get(8..).unwrap_or_default());
    Err(Error::Startup(if all[pe].get(..8) != all[0].get(..8) {
        format!("PE 0 and PE {pe} run different binaries; give every PE the same file")
    } else {
        format!("PE 0 has {} but PE {pe} has {}; give every PE the same settings", choice(0), choice(pe))
    }))
}
