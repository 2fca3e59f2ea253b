//! Making the arenas and finding the peers' at start-up.

use std::sync::Arc;

use lamellae_core::backend::random_u64;
use lamellae_core::bootstrap::all_gather_outcome;
use lamellae_core::{Bootstrap, Error, Hosts, Pe, Result};

use crate::Shmem;
use crate::arena::{Arena, Backing, Liveness, span};
use crate::inbox::Layout;
use crate::node::Node;
use crate::space::Space;

/// Settings of the transport. They must be the same on every PE.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The room for messages in each lane of each PE: 512 KiB by default. It is rounded up to a power of two from
    /// 16 KiB to 64 MiB, and a message takes at most a quarter of it, or 64 KiB.
    pub queue_size: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self { queue_size: 512 << 10 }
    }
}

fn prefix(job_name: &str) -> String {
    format!("lamellae-{}-", job_name.chars().filter(char::is_ascii_alphanumeric).take(64).collect::<String>())
}

/// Removes the files of a [job](Bootstrap::job_name) whose PEs have all ended. A PE leaves one only if it is killed in
/// the moment between making its arena and hearing that its peers have mapped it.
pub fn remove_job_files(job_name: &str) {
    let prefix = prefix(job_name);
    for file in std::fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
        if file.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()) {
            let _ = std::fs::remove_file(file.path());
        }
    }
}

/// The names of a host's arenas. After a failure every PE unlinks all of them, so a dead PE's goes too.
struct Names(Vec<(Pe, String)>);

impl Drop for Names {
    fn drop(&mut self) {
        for (_, name) in &self.0 {
            let _ = rustix::shm::unlink(name);
        }
    }
}

fn host_memory() -> u64 {
    let info = rustix::system::sysinfo();
    (info.totalram + info.totalswap) * u64::from(info.mem_unit)
}

/// Puts an inbox at the start of a new arena.
fn init_arena(backing: Backing, layout: &Layout) -> Result<(Arc<Arena>, Space)> {
    let arena = backing.arena.clone();
    let space = Space::new(backing, arena.len);
    space.take(layout.len, layout.len)?;
    Ok((arena, space))
}

impl Shmem {
    /// Joins the PEs of `bootstrap`. Collective; if it fails on one PE it fails on all.
    ///
    /// The PEs may span hosts. Those on another host are then [unreachable](Error::Unreachable), and
    /// [`barrier`](lamellae_core::CommProgress::barrier) does not work.
    pub fn open(bootstrap: &dyn Bootstrap, options: &Options) -> Result<Self> {
        let (me, hosts, layout) = (bootstrap.rank(), Hosts::discover(bootstrap)?, Layout::new(options.queue_size));
        let offer = random_u64().map(|nonce| format!("{nonce:016x} {}", layout.len).into_bytes());
        let offers = all_gather_outcome(bootstrap, offer, &mut || ())?;
        if offers.iter().any(|offer| offer.get(16..) != offers[0].get(16..)) {
            return Err(Error::Backend { backend: "shmem", message: "give every PE the same queue size".into() });
        }
        let stem = prefix(bootstrap.job_name().unwrap_or("job")) + &String::from_utf8_lossy(&offers[0][..16]);
        let mut names = Names(hosts.neighbours(me).map(|pe| (pe, format!("/{stem}-{pe}"))).collect());

        let len = span(names.0.len(), host_memory());
        let own = Arena::create(&format!("/{stem}-{me}"), len).and_then(|arena| init_arena(arena, &layout));
        all_gather_outcome(bootstrap, own.as_ref().map(|_| Vec::new()).map_err(Clone::clone), &mut || ())?;
        let (own, space) = own?;

        let mut arenas = vec![None; hosts.num_pes()];
        let mapped = names.0.iter().try_for_each(|(pe, name)| {
            arenas[*pe] = Some(if *pe == me { own.clone() } else { Arc::new(Arena::open(name)?) });
            Ok(())
        });
        let liveness = mapped.and_then(|()| Liveness::join(&names.0[0].1, me));
        all_gather_outcome(bootstrap, liveness.as_ref().map(|_| Vec::new()).map_err(Clone::clone), &mut || ())?;
        // Every PE is here, so two for each name are enough.
        let (place, count) = (names.0.iter().take_while(|(pe, _)| *pe != me).count(), names.0.len());
        names.0 = [place, (place + 1) % count].map(|at| names.0[at].clone()).into();
        Ok(Self::new("shmem", Node::new(me, hosts, layout, arenas, own, space, Some(liveness?))))
    }

    /// Makes a job of `pes` PEs inside this process, in order, each for a thread of its own. It uses no file.
    pub fn local(pes: usize, options: &Options) -> Result<Vec<Self>> {
        let (layout, len) = (Layout::new(options.queue_size), span(pes.max(1), host_memory()));
        let parts = (0..pes).map(|_| init_arena(Arena::anonymous(len)?, &layout)).collect::<Result<Vec<_>>>()?;
        let arenas: Vec<_> = parts.iter().map(|(arena, _)| Some(arena.clone())).collect();
        let hosts = Hosts::from_labels(vec![(); pes]);
        let node = |(me, (own, space))| Node::new(me, hosts.clone(), layout, arenas.clone(), own, space, None);
        Ok(parts.into_iter().enumerate().map(|part| Self::new("local", node(part))).collect())
    }
}

impl Node {
    fn new(
        me: Pe,
        hosts: Hosts,
        layout: Layout,
        arenas: Vec<Option<Arc<Arena>>>,
        own: Arc<Arena>,
        space: Space,
        liveness: Option<Liveness>,
    ) -> Self {
        let (next_liveness_check, receiving, closed, bytes_moved) = Default::default();
        Self { me, hosts, layout, arenas, own, space, liveness, next_liveness_check, receiving, closed, bytes_moved }
    }
}
