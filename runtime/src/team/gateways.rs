//! The all-to-all of short blocks in a job that routes. The blocks take the three hops that messages take, so each member
//! has few peers on the network, and none carries a whole host's blocks as a leader would.

use super::CollectiveOp;
use super::blocks::SMALL_BLOCK;
use super::two_level::{bundle, unbundle};
use crate::Result;
use crate::base::rails;

/// The longest block that is worth three hops.
const ROUTED_BLOCK: usize = 2048;

/// The most peers that a gateway may have. Past that, the logarithmic number of rounds among leaders is better.
const PEERS: usize = 32;

/// One of the rails from this PE's host.
struct Rail {
    host: usize,
    /// The ranks of its gateways, here and there.
    ends: [usize; 2],
    /// It carries the blocks for every `count`th member of the receiving host, from this one.
    number: usize,
    count: usize,
}

impl Rail {
    fn targets<'a>(&self, members: &'a [usize]) -> impl Iterator<Item = &'a usize> + use<'a> {
        members.iter().skip(self.number).step_by(self.count)
    }
}

impl CollectiveOp<'_> {
    pub(super) fn has_gateways(&self) -> bool {
        let (hierarchy, hosts) = (self.hierarchy, self.hierarchy.by_host.len());
        self.rt.routes.is_some() && hierarchy.has_two() && hosts * hosts <= PEERS * hierarchy.all.len()
    }

    /// The longest block that an all-to-all bundles with others.
    pub(super) fn short_block(&self) -> usize {
        match self.hierarchy.has_two() {
            true if self.has_gateways() => ROUTED_BLOCK,
            true => SMALL_BLOCK,
            // Each round carries half of the blocks, which costs no more than short ones do while they fit in a message.
            false => SMALL_BLOCK.max(self.rt.full_message() / (self.hierarchy.all.len() / 2).max(1)),
        }
    }

    /// Sends each of these ranks its bytes, and returns what each sent back.
    async fn swap(&mut self, mut messages: Vec<(usize, Vec<u8>)>) -> Result<Vec<Vec<u8>>> {
        let all = &*self.hierarchy.all;
        // Each PE starts after itself, so that they do not all send to one at a time.
        let start = messages.partition_point(|(rank, _)| *rank <= all.rank);
        for at in (start..messages.len()).chain(0..start) {
            if let (rank, bytes) = &mut messages[at]
                && *rank != all.rank
            {
                self.send(all.pes[*rank], &[&std::mem::take(bytes)]).await?;
            }
        }
        for (rank, bytes) in messages.iter_mut().filter(|(rank, _)| *rank != all.rank) {
            *bytes = self.receive(all.pes[*rank]).await.and_then(|mut message| message.read(message.len()))?;
        }
        Ok(messages.into_iter().map(|(_, bytes)| bytes).collect())
    }

    pub(super) async fn all_to_all_by_gateways(&mut self, blocks: Vec<&[u8]>) -> Result<Vec<Vec<u8>>> {
        let (by_host, me) = (&self.hierarchy.by_host, self.hierarchy.all.rank);
        let home = self.hierarchy.home_of(me).0;
        let (here, place) = (&by_host[home], self.hierarchy.host.rank);
        let to_host = |host| {
            let rails = rails(by_host, home, host);
            let count = rails.len();
            rails.enumerate().map(move |(number, ends)| Rail { host, ends, number, count })
        };
        let all = Vec::from_iter((0..by_host.len()).filter(|&host| host != home).flat_map(to_host));
        let rails_of = |gateway: usize| all.iter().filter(move |rail| rail.ends[0] == gateway);
        let loads_of = |gateway: usize| rails_of(gateway).flat_map(|rail| rail.targets(&by_host[rail.host]).copied());
        let mut result = vec![Vec::new(); blocks.len()];

        // A neighbour gets its own block, and then those that it is the gateway for.
        let gather = |rank: &usize| (*rank, bundle([*rank].into_iter().chain(loads_of(*rank)).map(|to| blocks[to])));
        let (gathered, count) = (self.swap(here.iter().map(gather).collect()).await?, 1 + loads_of(me).count());
        let rows = gathered.iter().map(|row| unbundle(row, count)).collect::<Result<Vec<_>>>()?;
        here.iter().zip(&rows).for_each(|(&rank, row)| result[rank] = row[0].to_vec());

        // A rail carries a bundle for each of its targets, of the blocks from this host's members.
        let mut columns = (1..count).map(|column| bundle(rows.iter().map(|row| row[column])));
        let cross =
            |rail: &Rail| (rail.ends[1], bundle(columns.by_ref().take(rail.targets(&by_host[rail.host]).count())));
        let outgoing = rails_of(me).map(cross).collect();
        drop(rows);
        drop(gathered);
        let mut scatter = Vec::from_iter(here.iter().map(|&rank| (rank, Vec::new())));
        for (rail, bundles) in rails_of(me).zip(self.swap(outgoing).await?) {
            let bundles = unbundle(&bundles, rail.targets(here).count())?;
            let targets = scatter.iter_mut().skip(rail.number).step_by(rail.count);
            targets.zip(bundles).for_each(|((_, bytes), bundle)| bytes.extend_from_slice(bundle));
        }

        for (&gateway, bytes) in here.iter().zip(self.swap(scatter).await?) {
            let mine = rails_of(gateway).filter(|rail| place % rail.count == rail.number);
            let origins = Vec::from_iter(mine.flat_map(|rail| &by_host[rail.host]));
            let blocks = unbundle(&bytes, origins.len())?;
            origins.into_iter().zip(blocks).for_each(|(&rank, block)| result[rank] = block.to_vec());
        }
        Ok(result)
    }
}
