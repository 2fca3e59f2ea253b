//! Which PEs share a host.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;

use crate::{Bootstrap, Error, Pe, Result};

/// The host of every PE. Two PEs share a host when they share a kernel, a host name, `/dev/shm` and a loopback
/// interface; so containers on one machine count as different hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hosts {
    of_pe: Vec<u32>,
    count: usize,
}

/// A digest of what the PEs of a host share.
pub(crate) fn identity() -> u64 {
    let mut identity = DefaultHasher::new();
    std::fs::read("/proc/sys/kernel/random/boot_id").ok().hash(&mut identity);
    rustix::system::uname().nodename().hash(&mut identity);
    for path in ["/dev/shm", "/proc/self/ns/net"] {
        std::fs::metadata(path).ok().map(|file| (file.dev(), file.ino())).hash(&mut identity);
    }
    identity.finish()
}

impl Hosts {
    /// Asks every PE where it runs, unless `bootstrap` [knows](Bootstrap::hosts). Collective. As the first exchange, it also checks
    /// the bootstrap's ranks and its all-gather.
    pub fn discover(bootstrap: &dyn Bootstrap) -> Result<Self> {
        if let Some(hosts) = bootstrap.hosts() {
            return Ok(hosts.clone());
        }
        let (rank, size) = (bootstrap.rank(), bootstrap.size());
        let blocks = bootstrap.all_gather(&[rank as u64, identity()].map(u64::to_le_bytes).concat(), &mut || ())?;
        let is_right = |(pe, block): (Pe, &Vec<u8>)| block.len() == 16 && block.starts_with(&(pe as u64).to_le_bytes());
        if rank >= size || blocks.len() != size || !blocks.iter().enumerate().all(is_right) {
            return Err(Error::Bootstrap(format!(
                "the bootstrap of rank {rank} in a job of {size} must count ranks from 0, and gather each PE's own block, \
                 unpadded and in rank order"
            )));
        }
        Ok(Self::from_labels(blocks.iter().map(|block| &block[8..])))
    }

    /// Takes a label for each PE; PEs with equal labels share a host.
    pub fn from_labels<T: Hash + Eq>(labels: impl IntoIterator<Item = T>) -> Self {
        let mut seen = HashMap::new();
        let number = |label| {
            let next = seen.len() as u32;
            *seen.entry(label).or_insert(next)
        };
        let of_pe = labels.into_iter().map(number).collect();
        Self { of_pe, count: seen.len() }
    }

    /// How many PEs there are.
    pub fn num_pes(&self) -> usize {
        self.of_pe.len()
    }

    /// How many hosts there are.
    pub fn num_hosts(&self) -> usize {
        self.count
    }

    /// The host of `pe`. Hosts are numbered in the order of their first PE.
    ///
    /// # Panics
    /// If there is no such PE.
    pub fn host_of(&self, pe: Pe) -> usize {
        self.of_pe[pe] as usize
    }

    /// The PEs on the host of `pe`, itself included, in order.
    pub fn neighbours(&self, pe: Pe) -> impl Iterator<Item = Pe> {
        (0..self.num_pes()).filter(move |&other| self.of_pe[other] == self.of_pe[pe])
    }
}
