//! The block algorithms on a whole team. Where PEs share hosts, blocks are bundled so that only each host's leader uses
//! the network.

use lamellae_core::Pe;

use super::{CollectiveOp, Hierarchy, Members};
use crate::Result;
use crate::base::Boxed;
use crate::codec::{take, take_slice};

/// Each block after its length, so that bundles can be joined.
pub(super) fn bundle(blocks: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    blocks.into_iter().fold(Vec::new(), |mut bytes, block| {
        bytes.extend((block.as_ref().len() as u64).to_le_bytes());
        bytes.extend(block.as_ref());
        bytes
    })
}

pub(super) fn unbundle(mut bytes: &[u8], count: usize) -> Result<Vec<&[u8]>> {
    let mut next = |_| take::<u64>(&mut bytes).and_then(|len| take_slice(&mut bytes, len as usize));
    Ok((0..count).map(&mut next).collect::<Result<_, _>>()?)
}

impl Hierarchy {
    /// Sorts a bundle of every member's block, host after host, by rank.
    fn by_rank(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut blocks = vec![Vec::new(); self.all.len()];
        let pairs = self.by_host.iter().flatten().zip(unbundle(bytes, self.all.len())?);
        pairs.for_each(|(&rank, block)| blocks[rank] = block.to_vec());
        Ok(blocks)
    }

    /// The number of the host of `rank`, and that host's leader.
    pub(super) fn home_of(&self, rank: usize) -> (usize, Pe) {
        let host = self.by_host.iter().position(|ranks| ranks.contains(&rank)).expect("every member is on a host");
        (host, self.all.pes[self.by_host[host][0]])
    }

    /// The groups in which this PE passes on a broadcast, in order, and the rank in each that has the data. With two levels, the
    /// root's host gets it first; then the leaders; then the other hosts.
    pub(super) fn levels(&self, root: usize) -> impl Iterator<Item = (&Members, usize)> {
        let levels = if self.has_two() {
            let here = self.host.rank_of(self.all.pes[root]).map(|root| (&self.host, root));
            let leaders = self.leaders.as_ref().map(|leaders| (leaders, self.home_of(root).0));
            [here, leaders, here.is_none().then_some((&self.host, 0))]
        } else {
            [Some((&*self.all, root)), None, None]
        };
        levels.into_iter().flatten()
    }
}

impl CollectiveOp<'_> {
    /// Moves the `bytes` that `from` has to `to`.
    async fn hand_over(&mut self, from: Pe, to: Pe, bytes: Option<Vec<u8>>) -> Result<Option<Vec<u8>>> {
        match bytes {
            _ if from == to => Ok(bytes),
            Some(bytes) => self.send(to, &[&bytes]).await.map(|()| None),
            None if self.rt.me == to => {
                Ok(self.receive(from).await.and_then(|mut message| message.read(message.len())).map(Some)?)
            }
            None => Ok(None),
        }
    }

    pub(super) fn gather_on_team(&mut self, root: usize, mine: Vec<u8>) -> Boxed<'_, Option<Vec<Vec<u8>>>> {
        Box::pin(async move {
            let hierarchy = self.hierarchy;
            if !hierarchy.has_two() {
                return self.gather_blocks(&hierarchy.all, root, mine).await;
            }
            let ((home, leader), mut everything) = (hierarchy.home_of(root), None);
            if let (Some(blocks), Some(leaders)) =
                (self.gather_blocks(&hierarchy.host, 0, mine).await?, &hierarchy.leaders)
            {
                everything = self.gather_blocks(leaders, home, bundle(blocks)).await?.map(|bundles| bundles.concat());
            }
            self.hand_over(leader, hierarchy.all.pes[root], everything)
                .await?
                .map(|bytes| hierarchy.by_rank(&bytes))
                .transpose()
        })
    }

    pub(super) async fn scatter_on_team(&mut self, root: usize, blocks: Vec<&[u8]>) -> Result<Vec<u8>> {
        let hierarchy = self.hierarchy;
        if !hierarchy.has_two() {
            return self.scatter_blocks(&hierarchy.all, root, blocks).await;
        }
        let (home, leader) = hierarchy.home_of(root);
        let for_host = |ranks: &Vec<usize>| bundle(ranks.iter().map(|&rank| blocks[rank]));
        let everything = (hierarchy.all.rank == root).then(|| bundle(hierarchy.by_host.iter().map(for_host)));
        let (everything, mut ours) = (self.hand_over(hierarchy.all.pes[root], leader, everything).await?, None);
        if let Some(leaders) = &hierarchy.leaders {
            let bundles = everything.as_ref().map(|bytes| unbundle(bytes, leaders.len())).transpose()?;
            ours = Some(self.scatter_blocks(leaders, home, bundles.unwrap_or_default()).await?);
        }
        let blocks = ours.as_ref().map(|bytes| unbundle(bytes, hierarchy.host.len())).transpose()?;
        self.scatter_blocks(&hierarchy.host, 0, blocks.unwrap_or_default()).await
    }

    pub(super) fn all_gather_on_team(&mut self, mine: Vec<u8>) -> Boxed<'_, Vec<Vec<u8>>> {
        Box::pin(async move {
            let hierarchy = self.hierarchy;
            if !hierarchy.has_two() {
                return self.all_gather_blocks(&hierarchy.all, mine).await;
            }
            let mut everything = Vec::new();
            if let (Some(blocks), Some(leaders)) =
                (self.gather_blocks(&hierarchy.host, 0, mine).await?, &hierarchy.leaders)
            {
                everything = self.all_gather_blocks(leaders, bundle(blocks)).await?.concat();
            }
            hierarchy.by_rank(&self.broadcast_block(&hierarchy.host, 0, everything).await?)
        })
    }

    /// It is for short blocks. A long one has to cross the network once anyway, and a leader would only be a bottleneck.
    pub(super) fn all_to_all_on_team<'a>(&'a mut self, blocks: Vec<&'a [u8]>) -> Boxed<'a, Vec<Vec<u8>>> {
        Box::pin(async move {
            let hierarchy = self.hierarchy;
            if !hierarchy.has_two() {
                return self.all_to_all_blocks(&hierarchy.all, blocks).await;
            }
            if self.has_gateways() {
                return self.all_to_all_by_gateways(blocks).await;
            }
            let (here, mut columns) = (hierarchy.host.len(), Vec::new());
            if let (Some(rows), Some(leaders)) =
                (self.gather_blocks(&hierarchy.host, 0, bundle(blocks)).await?, &hierarchy.leaders)
            {
                let rows = rows.iter().map(|row| unbundle(row, hierarchy.all.len())).collect::<Result<Vec<_>>>()?;
                // For each host, a bundle for each of its members, of what this host's members have for that one.
                let for_member = |&to: &usize| bundle(rows.iter().map(|row| row[to]));
                let outgoing: Vec<_> =
                    hierarchy.by_host.iter().map(|ranks| bundle(ranks.iter().map(for_member))).collect();
                let incoming = self.all_to_all_blocks(leaders, outgoing.iter().map(Vec::as_slice).collect()).await?;
                let incoming = incoming.iter().map(|bundles| unbundle(bundles, here)).collect::<Result<Vec<_>>>()?;
                columns = (0..here)
                    .map(|to| incoming.iter().map(|bundles| bundles[to]).collect::<Vec<_>>().concat())
                    .collect();
            }
            hierarchy
                .by_rank(&self.scatter_blocks(&hierarchy.host, 0, columns.iter().map(Vec::as_slice).collect()).await?)
        })
    }
}
