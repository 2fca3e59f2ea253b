//! Allocating a device region, and finding the way to each part of it.

use serde::{Deserialize, Serialize};

use super::region::{DeviceBlock, DeviceRegion};
use crate::base::Progress;
use crate::device::Relay;
use crate::digest::type_digest;
use crate::region::layout;
use crate::team::{Call, CollectiveOp, spawn_collective};
use crate::{Element, Error, LogLevel, Or, Pending, Result, Team, Wire};

/// A dropped region is free once its decrements, owed ones first, have reached the root, and the importers have heard back and
/// closed. Each failed attempt takes it a step further.
const ATTEMPTS: usize = 5;

/// Why a PE could not do its share. Running out of memory has a size.
#[derive(Serialize, Deserialize)]
struct Refusal(Option<usize>, String);

/// Device memory.
impl Team {
    /// Allocates `len` zeroed elements on the GPU of every PE of the team. Collective.
    ///
    /// Each region is an allocation of the driver's, and takes up a multiple of 2 MiB. For many small pieces, make one
    /// region and take [sub-regions](DeviceRegion::sub_region).
    ///
    /// # Errors
    /// If a PE has no GPU or no room on it, every PE gets [`Error::Gpu`] or [`Error::OutOfMemory`], and the job can go on.
    #[track_caller]
    pub fn device_region<T: Element>(&self, len: usize) -> Result<DeviceRegion<T>> {
        self.run("device_region", async |coll| coll.device_region(len).await)
    }

    /// Starts a [`device_region`](Self::device_region).
    #[track_caller]
    pub fn device_region_async<T: Element>(&self, len: usize) -> Pending<DeviceRegion<T>> {
        spawn_collective!(self, |coll| coll.device_region(len))
    }
}

impl CollectiveOp<'_> {
    async fn device_region<T: Element>(&mut self, len: usize) -> Result<DeviceRegion<T>> {
        let (rt, members) = (self.rt, &self.team.state().hierarchy.all);
        let numbers = [len as i64, rt.settings.gpu.staging as i64];
        let call = Call::new("device_region").of::<T>().with(&["length", "LAMELLAE_GPU_STAGING"], numbers);
        let (mut attempts, mut pauses) = (1.., 0);
        let (mut block, keys) = loop {
            self.agree_after_reaping(call).await?;
            let block = DeviceBlock::create(self.team, layout::<T>(len, 1)?.size(), type_digest::<T>());
            match self.all_or_none(block.as_ref().map(|block| block.segment.key.clone())).await {
                Err(Error::OutOfMemory { .. }) if attempts.next() < Some(ATTEMPTS) => rt.quiet_all_async().await?,
                Err(Error::OutOfMemory { .. }) if self.pause_for_room(&mut pauses).await? => attempts = 1..,
                keys => break keys.and_then(|keys| Ok((block?, keys)))?,
            }
        };
        let (heap, hosts) = (&rt.gpu.opened().heap, rt.transport.hosts());
        for (&pe, key) in members.pes.iter().zip(&keys) {
            let is_near = pe == rt.me || rt.settings.node_shortcut && hosts.host_of(pe) == hosts.host_of(rt.me);
            let warn = |error: &_| {
                let what = format!("PE {} cannot map the GPU memory of PE {pe}, and uses host buffers: {error}", rt.me);
                rt.settings.log.log(LogLevel::Warn, &what);
            };
            block.routes.push((pe, is_near.then(|| heap.attach(pe, key).inspect_err(warn).ok()).flatten()));
        }
        let mut relayed = [u8::from(block.routes.iter().any(|(_, mapped)| mapped.is_none()))];
        self.all_reduce_slice(call, None, &mut relayed, &Or).await?;
        if relayed == [1] {
            let relay = Relay::of(&rt.gpu);
            let keys = self.all_or_none(relay.as_ref().map(|relay| relay.key())).await?;
            relay?.connect(&rt.gpu, &members.pes, &keys).map_err(|error| rt.fail(error))?;
        }
        let region = DeviceRegion::whole(rt.lifetimes.add_for_team(self.object_id(), members, block));
        // Nobody may put to the region, or send it, until every part is known.
        self.agree(call).await.map(|()| region)
    }

    /// Gives every PE the value of every PE, or else the first PE's error.
    async fn all_or_none<V: Wire>(&mut self, mine: Result<V, &Error>) -> Result<Vec<V>> {
        let offer = mine.map_err(|error| match error {
            Error::OutOfMemory { requested, detail, .. } => Refusal(Some(*requested), detail.clone()),
            Error::Gpu { detail, .. } => Refusal(None, detail.clone()),
            other => Refusal(None, other.to_string()),
        });
        let offers = self.exchange(offer).await?.into_iter().zip(&self.team.state().hierarchy.all.pes);
        let check = |(offer, &pe)| match offer {
            Ok(value) => Ok(value),
            Err(Refusal(Some(requested), detail)) => Err(Error::OutOfMemory { pe, requested, detail }),
            Err(Refusal(None, detail)) => Err(Error::Gpu { pe, detail }),
        };
        offers.map(check).collect()
    }
}
