//! Making the arenas and finding the peers' at start-up.

use std::sync::Arc;

use lamellae_core::backend::random_u64;
use lamellae_core::bootstrap::all_gather_outcome;
use lamellae_core::{Bootstrap, Error, Hosts, Pe, Result};

use crate::Shmem;
use crate::arena::{Arena, Backing, Liveness, follow, span};
use crate::inbox::Layout;
use crate::node::Node;
use crate::space::Space;

/// Settings of the transport. They must be the same on every PE.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The room for messages in each lane of each PE: 512 KiB by default. It is rounded up to a power of two from
    /// 16 KiB to 64 MiB, and a message takes at most a quarter of it, or 68 KiB.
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

/// Removes the files of a [job](Bootstrap::job_name) whose PEs have all ended. A PE leaves one only if its peers
/// cannot see its descriptors, and it is killed between making its arena and hearing that they have mapped it.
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

fn memory_and_swap() -> u64 {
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

/// The PEs' mapping of each other's arenas.
struct Meeting<'a> {
    bootstrap: &'a dyn Bootstrap,
    hosts: &'a Hosts,
    layout: Layout,
}

impl Meeting<'_> {
    /// `make` gives this PE's arena of some length, and `find` the path of a PE's from its address. `agree` gathers the PEs'
    /// outcomes, and returns `None` on all of them if they are to try another way.
    fn join(
        &self,
        make: impl FnOnce(usize) -> Result<Backing>,
        find: impl Fn(Pe, &[u8]) -> Result<String>,
        agree: impl Fn(Result<Vec<u8>>) -> Result<Option<Vec<Vec<u8>>>>,
    ) -> Result<Option<Node>> {
        let (me, mut address) = (self.bootstrap.rank(), Vec::new());
        let (near, mut arenas) = (Vec::from_iter(self.hosts.neighbours(me)), vec![None; self.hosts.num_pes()]);
        let own = make(span(near.len(), memory_and_swap())).inspect(|own| address = own.address());
        let own = own.and_then(|own| init_arena(own, &self.layout));
        let Some(addresses) = agree(own.as_ref().map(|_| address).map_err(Clone::clone))? else { return Ok(None) };
        let ((own, space), path) = (own?, |pe: Pe| find(pe, &addresses[pe]));
        let mapped = near.iter().try_for_each(|&pe| {
            arenas[pe] = Some(if pe == me { own.clone() } else { Arc::new(Arena::open(&path(pe)?)?) });
            Ok(())
        });
        let liveness = mapped.and_then(|()| Liveness::join(&path(near[0])?, me));
        let Some(_) = agree(liveness.as_ref().map(|_| vec![0]).map_err(Clone::clone))? else { return Ok(None) };
        Ok(Some(Node::new(me, self.hosts.clone(), self.layout, arenas, own, space, Some(liveness?))))
    }

    /// `None` if it fails on any PE. The other way then either works, or says why not.
    fn join_unnamed(&self) -> Result<Option<Node>> {
        self.join(
            Arena::unnamed,
            |_, address| follow(address),
            |outcome| {
                let blocks = self.bootstrap.all_gather(&outcome.unwrap_or_default(), &mut || ())?;
                Ok(blocks.iter().all(|block| !block.is_empty()).then_some(blocks))
            },
        )
    }

    /// For PEs that cannot see each other's descriptors: the files have names until all have mapped them.
    fn join_by_name(&self, stem: &str) -> Result<Node> {
        let (me, name) = (self.bootstrap.rank(), |pe| format!("/{stem}-{pe}"));
        let mut names = Names(self.hosts.neighbours(me).map(|pe| (pe, name(pe))).collect());
        let node = self.join(
            |len| Arena::create(&name(me), len),
            |pe, _| Ok(format!("/dev/shm{}", name(pe))),
            |outcome| all_gather_outcome(self.bootstrap, outcome, &mut || ()).map(Some),
        );
        let node = node?.expect("a failure is an error here");
        // Every PE is here, so two for each name are enough.
        let (place, count) = (names.0.iter().take_while(|(pe, _)| *pe != me).count(), names.0.len());
        names.0 = [place, (place + 1) % count].map(|at| names.0[at].clone()).into();
        Ok(node)
    }
}

impl Shmem {
    /// Joins the PEs of `bootstrap`. Collective; if it fails on one PE it fails on all.
    ///
    /// The PEs may span hosts. Those on another host are then [unreachable](Error::Unreachable), and
    /// [`barrier`](lamellae_core::CommProgress::barrier) does not work.
    pub fn open(bootstrap: &dyn Bootstrap, options: &Options) -> Result<Self> {
        let (hosts, layout) = (Hosts::discover(bootstrap)?, Layout::new(options.queue_size));
        let offer = random_u64().map(|nonce| format!("{nonce:016x} {}", layout.len).into_bytes());
        let offers = all_gather_outcome(bootstrap, offer, &mut || ())?;
        if offers.iter().any(|offer| offer.get(16..) != offers[0].get(16..)) {
            return Err(Error::Backend { backend: "shmem", message: "give every PE the same queue size".into() });
        }
        let stem = prefix(bootstrap.job_name().unwrap_or("job")) + &String::from_utf8_lossy(&offers[0][..16]);
        let meeting = Meeting { bootstrap, hosts: &hosts, layout };
        Ok(Self::new("shmem", meeting.join_unnamed()?.map_or_else(|| meeting.join_by_name(&stem), Ok)?))
    }

    /// Makes a job of `pes` PEs inside this process, in order, each for a thread of its own. It uses no file.
    pub fn local(pes: usize, options: &Options) -> Result<Vec<Self>> {
        let (layout, len) = (Layout::new(options.queue_size), span(pes.max(1), memory_and_swap()));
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
