//! Start-up. Each step ends in an exchange that also carries failures, so that no PE waits for one that has given up.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use lamellae_core::backend::{random_u64, rdma, wire};
use lamellae_core::bootstrap::all_gather_outcome;
use lamellae_core::{
    Atomic, AtomicOp, Blocking, Bootstrap, CommInfo, CommProgress, Error, Hosts, Interface, Lifeline, RemoteSegment,
    Result,
};

use crate::choose::Setting;
use crate::connections::Connections;
use crate::discover::{self, Info};
use crate::endpoint::{Endpoint, Route};
use crate::engine::{Engine, Job, Port};
use crate::shared::Shared;
use crate::wakeup::Wakeup;
use crate::{Libfabric, Provider, choose, fallback, ffi, slots, tuning};

/// The least that the transport contract allows as a message limit.
const MIN_MESSAGE: usize = 4000;

/// What to open. The default picks the best provider and domain for the job's hosts.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// A provider's full name, such as `tcp;ofi_rxm`, or the part before the semicolon. `net;` is `net` with no layer.
    pub provider: Option<String>,
    /// A device or network interface, as [`providers`](crate::providers) lists it.
    pub domain: Option<String>,
    /// How long a peer's host may fail to answer before it counts as lost; 60 seconds if unset. A PE that is only slow
    /// or stopped never does. [`Duration::MAX`] waits for ever.
    pub link_timeout: Option<Duration>,
    /// The caller can do without atomics. TCP then runs with no layer where it can, which is faster.
    pub atomics_are_optional: bool,
}

/// An [`all_gather_outcome`] that keeps a value beside this PE's bytes.
fn exchange<T>(bootstrap: &dyn Bootstrap, mine: Result<(T, Vec<u8>)>) -> Result<(T, Vec<Vec<u8>>)> {
    let all = all_gather_outcome(bootstrap, mine.as_ref().map(|it| it.1.clone()).map_err(Clone::clone), &mut || ())?;
    Ok((mine?.0, all))
}

/// What a PE tells the others about its endpoint.
struct PeerInfo<'b> {
    key: u64,
    max_transfer: usize,
    probe_area: Route,
    name: &'b [u8],
}

impl<'b> PeerInfo<'b> {
    fn encode(&self) -> Vec<u8> {
        [&wire::pack(&[self.key, self.max_transfer as u64, self.probe_area[0], self.probe_area[1]]), self.name].concat()
    }

    fn decode(bytes: &'b [u8]) -> Result<Self> {
        let short = || Error::Corrupt("a PE's endpoint address was cut short at start-up".into());
        let ([key, max_transfer, probe_area @ ..], name) = wire::unpack::<4>(bytes).ok_or_else(short)?;
        Ok(Self { key, max_transfer: max_transfer as usize, probe_area, name })
    }
}

/// The provider that the PEs have agreed on.
struct Choice {
    provider: Provider,
    info: Info,
    warning: Option<String>,
}

fn choose_provider(bootstrap: &dyn Bootstrap, options: &Options, hosts: &Hosts) -> Result<Result<Choice>> {
    let (ports, one_host) = (rdma::ports(), hosts.num_hosts() == 1);
    let has_active_port = ports.iter().any(|port| port.is_active);
    let offer = discover::candidates(bootstrap.size()).and_then(|found| {
        let prefers_bare_tcp = options.atomics_are_optional && discover::has_sound_bare_tcp()?;
        let setting = Setting { one_host, has_active_port, prefers_bare_tcp };
        let names: Vec<_> = found.iter().map(|(provider, _)| provider.clone()).collect();
        Ok((found, choose::encode(&choose::acceptable(&names, options, setting)?)))
    });
    let (found, offers) = exchange(bootstrap, offer)?;
    let offers: Vec<_> = offers.iter().map(|offer| choose::decode(offer)).collect();
    Ok(choose::agree(&offers, hosts, bootstrap.rank()).and_then(|chosen| {
        let mine = found.into_iter().find(|(provider, _)| provider == chosen);
        let (provider, info) =
            mine.ok_or_else(|| Error::Corrupt("the launcher changed this PE's list of providers".into()))?;
        let is_named =
            options.provider.is_some() || options.domain.is_some() || std::env::var_os("FI_PROVIDER").is_some();
        let fell_back = !one_host && !is_named && choose::uses_sockets(&provider) && bootstrap.rank() == 0;
        let warning = fell_back.then(|| fallback::warning(&offers, &ports, tuning::has_cxi())).flatten();
        Ok(Choice { provider, info, warning })
    }))
}

fn open_port(Choice { provider, info, .. }: &Choice, pes: usize) -> Result<(Port, Vec<u8>)> {
    let (mut port, probe_area) =
        Port::new(tuning::apply(pes, || Endpoint::open(info, &provider.name, slots::COUNT, pes))?)?;
    let (max_transfer, needed) = (port.endpoint.limits.max_transfer, wire::HEADER + MIN_MESSAGE);
    if max_transfer < needed {
        let limit = format!("the provider's largest message is {max_transfer} bytes and {needed} are needed");
        return Err(ffi::failure(format!("{limit}; name another provider")));
    }
    let peer = PeerInfo { key: random_u64()?, max_transfer, probe_area, name: &port.endpoint.name()? }.encode();
    Ok((port, peer))
}

impl Libfabric {
    /// Joins the job. Collective: if it fails on one PE it fails on all, where the others get [`Error::PeerFailed`] with
    /// the cause. When it returns, each PE has reached the next one over the fabric.
    pub fn open(bootstrap: &dyn Bootstrap, options: &Options) -> Result<Self> {
        let (me, pes, hosts) = (bootstrap.rank(), bootstrap.size(), Hosts::discover(bootstrap)?);
        let opened = choose_provider(bootstrap, options, &hosts)?
            .and_then(|choice| open_port(&choice, pes).map(|(port, peer)| ((choice, port), peer)));
        let ((Choice { provider, warning, .. }, mut port), peers) = exchange(bootstrap, opened)?;
        let peers = peers.iter().map(|peer| PeerInfo::decode(peer)).collect::<Result<Vec<_>>>()?;
        let timeout = options.link_timeout.unwrap_or(Lifeline::DEFAULT_TIMEOUT);
        // Watch the link that the provider uses, if that is an IP interface.
        let interface = Interface::choose(bootstrap, &hosts, &[&provider.domain])?;
        let detector = Lifeline::open(bootstrap, &hosts, interface.address, timeout)?;

        port.endpoint.limits.max_transfer = peers.iter().fold(usize::MAX, |least, peer| least.min(peer.max_transfer));
        let limits = port.endpoint.limits;
        let max_message = limits.max_message.min(limits.max_transfer - wire::HEADER);
        let addresses = peers.iter().map(|peer| port.endpoint.insert(peer.name)).collect::<Result<_>>();
        let shared = addresses.and_then(|addresses| {
            // `net` became `tcp` in 1.18.0, and learnt to clear its descriptor in 1.18.1.
            let is_1_18 = ffi::is_at_least(1, 18)? && !ffi::is_at_least(1, 19)?;
            let is_sticky = choose::family(&provider) == "net" || is_1_18 && choose::family(&provider) == "tcp";
            let wakeup = Wakeup::new(port.endpoint.descriptor()?, is_sticky)?;
            let probe_areas = peers.iter().map(|peer| peer.probe_area).collect();
            let connections = Connections::new(me, peers.iter().map(|peer| peer.name), timeout)
                .filter(|_| matches!(choose::family(&provider), "net" | "tcp"));
            let engine =
                Engine::new(port, Job { me, key: peers[0].key, addresses, probe_areas, detector, connections });
            Ok((Shared::new(engine, wakeup, me, pes, max_message)?, Vec::new()))
        });
        let mut fabric = Self::new(exchange(bootstrap, shared)?.0, &limits, provider, hosts);
        fabric.warning = warning;

        let claims = all_gather_outcome(bootstrap, fabric.probe(&peers, timeout), &mut || drop(fabric.poll()))?;
        for (index, (ty, op)) in Atomic::kinds().enumerate() {
            if claims.iter().all(|claims| claims.get(index) == Some(&1)) {
                fabric.caps.allow_atomic(ty, op);
            }
        }
        fabric.shared.caps.get_or_init(|| fabric.caps.clone());
        fabric.shared.bytes_moved.store(0, Relaxed);
        // Every peer has mapped the shm provider's file. Without a name, it cannot outlive the job however that ends.
        if let Some(file) = String::from_utf8_lossy(peers[me].name).trim_end_matches('\0').strip_prefix("fi_shm://") {
            let _ = std::fs::remove_file(format!("/dev/shm/{file}"));
        }
        tracing::debug!(provider = %fabric.provider(), "opened libfabric");
        Ok(fabric)
    }

    /// Makes first contact, and returns a flag for each atomic operation that works here.
    fn probe(&self, peers: &[PeerInfo<'_>], timeout: Duration) -> Result<Vec<u8>> {
        let expect_contact = |by| {
            self.shared.with(|engine| {
                engine.contact_by = by;
                Ok(())
            })
        };
        expect_contact(Instant::now().checked_add(timeout.max(Duration::from_secs(10))))?;
        let (link, next) = (Blocking::new(self)?, (self.my_pe() + 1) % peers.len());
        let probe_area = |pe: usize| RemoteSegment::new(pe, 16, None, peers[pe].probe_area);
        // The shm provider maps a peer on first contact, which has to come before the files are unlinked.
        for pe in if choose::is_shared_memory(self.provider()) { 0..peers.len() } else { next..next + 1 } {
            // SAFETY: a probe area has two words, and lives as long as its endpoint.
            unsafe { link.get(&probe_area(pe), 0, &mut [0; 8]) }?;
        }
        let claims =
            |engine: &mut Engine| Ok(Atomic::kinds().map(|(ty, op)| engine.port.endpoint.claims(ty, op)).collect());
        let claims: Vec<bool> = self.shared.with(claims)?;
        // Some providers claim atomics and then refuse or botch them, so one is tried.
        let trial = Atomic::kinds().zip(&claims).find(|&((_, op), &claimed)| claimed && op != AtomicOp::Load);
        let mut works = true;
        if let Some(((ty, op), _)) = trial {
            let (atomic, mut after) = (Atomic::new(ty, op, 1), [0; 8]);
            // SAFETY: the probe area's second word is aligned, and no other PE uses it.
            works = unsafe {
                match link.fetch(&probe_area(next), 8, atomic) {
                    Err(Error::Unsupported(_)) => false,
                    before => {
                        link.get(&probe_area(next), 8, &mut after)?;
                        (before?, u64::from_le_bytes(after)) == (0, atomic.result(0))
                    }
                }
            };
        }
        expect_contact(None)?;
        Ok(claims.into_iter().map(|claimed| u8::from(claimed && works)).collect())
    }
}
