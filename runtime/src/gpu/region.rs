//! The handle to a device region, and the memory behind it.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::{Pe, RemoteSegment, Segment};
use lamellae_gpu::{DeviceHeap, DevicePtr};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::DevicePart;
use crate::base::CallSite;
use crate::base::{ObjectId, Registered};
use crate::device::refusal;
use crate::digest::type_digest;
use crate::lifetimes::Handle;
use crate::region::sub_range;
use crate::{Element, Result, Team};

/// One PE's record of a device region. It is dropped when no PE has a handle or a transfer in flight, or else after the
/// job has ended.
pub(super) struct DeviceBlock {
    pub(super) team: Team,
    pub(super) segment: Segment,
    /// For each member, its number in the world, and its part if that is mapped here. This PE's own always is.
    pub(super) routes: Vec<(Pe, Option<RemoteSegment>)>,
    element: u64,
    /// The relay can reach this PE's part while it is set.
    listed: OnceLock<Registered<ObjectId, (DevicePtr, usize)>>,
}

impl DeviceBlock {
    /// This PE's part, with no routes yet.
    pub(super) fn create(team: &Team, bytes: usize, element: u64) -> Result<Self> {
        let rt = &*team.rt;
        let segment = rt.gpu.open(None)?.heap.create(bytes).map_err(|error| refusal(rt, error))?;
        rt.memory.region_bytes.fetch_add(bytes, Relaxed);
        Ok(Self { team: team.clone(), segment, routes: Vec::new(), element, listed: OnceLock::new() })
    }

    /// The first byte of this PE's part.
    #[inline]
    pub(super) fn base(&self) -> DevicePtr {
        DeviceHeap::mapped(self.routes[self.team.my_pe()].1.as_ref().expect("a PE maps its own part"))
    }
}

impl Drop for DeviceBlock {
    fn drop(&mut self) {
        self.listed.take();
        let rt = &self.team.rt;
        let heap = &rt.gpu.opened().heap;
        self.routes.iter().flat_map(|(_, mapped)| mapped).for_each(|part| heap.detach(part));
        heap.destroy(self.segment.id);
        rt.memory.region_bytes.fetch_sub(self.segment.len, Relaxed);
    }
}

/// GPU memory with an equally long part on every PE of a team. Make one with [`Team::device_region`].
///
/// This is a handle: clone it, or send it to the team's members inside a message. Once the last handle anywhere, in
/// flight or not, has gone, the next device allocation or [`trim_gpu`](crate::World::trim_gpu) frees the memory, and waits
/// for the kernels that are running on the device to do so.
///
/// A reference to it is [`Data`](crate::Data), so [`broadcast`](Team::broadcast), [`all_reduce`](Team::all_reduce) and the
/// other collectives take it. They go through host memory, and do not wait for your kernels.
#[derive(Clone)]
#[must_use]
pub struct DeviceRegion<T> {
    pub(super) block: Handle<DeviceBlock>,
    /// In bytes. The elements lie inside the block.
    pub(super) offset: usize,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Element> DeviceRegion<T> {
    /// The whole of a new block.
    pub(super) fn whole(block: Handle<DeviceBlock>) -> Self {
        block.mark_on_device();
        block.listed.get_or_init(|| block.team.rt.gpu.regions.insert(block.id(), (block.base(), block.segment.len)));
        Self { offset: 0, len: block.segment.len / size_of::<T>(), block, element: PhantomData }
    }

    /// How many elements there are on a PE.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The team that made the region.
    pub fn team(&self) -> &Team {
        &self.block.team
    }

    /// A handle to some of the elements. It keeps the whole region alive.
    #[track_caller]
    pub fn sub_region(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = CallSite::new("sub_region").check(sub_range(range, self.len))?;
        Ok(Self { offset: self.offset + range.start * size_of::<T>(), len: range.len(), ..self.clone() })
    }

    /// The part on `pe`. If the team has no such PE, every operation on the part fails with
    /// [`Error::InvalidPe`](crate::Error::InvalidPe).
    #[inline]
    pub fn at(&self, pe: usize) -> DevicePart<'_, T> {
        DevicePart::new(self, pe)
    }

    /// The part on this PE.
    #[inline]
    pub fn local(&self) -> DevicePart<'_, T> {
        self.at(self.team().my_pe())
    }

    /// The first element of this PE's part, for a kernel. It is valid while this handle lives.
    #[inline]
    pub fn device_ptr(&self) -> DevicePtr {
        self.block.base() + self.offset as u64
    }
}

impl<T> Serialize for DeviceRegion<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.block, self.offset, self.len).serialize(serializer)
    }
}

impl<'de, T: Element> Deserialize<'de> for DeviceRegion<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (block, offset, len) = <(Handle<DeviceBlock>, usize, usize)>::deserialize(deserializer)?;
        let end = len.checked_mul(size_of::<T>()).and_then(|bytes| bytes.checked_add(offset));
        if block.element != type_digest::<T>() || end.is_none_or(|end| end > block.segment.len) {
            return Err(de::Error::custom(format!("the handle is not to a device region of `{}`", type_name::<T>())));
        }
        Ok(Self { block, offset, len, element: PhantomData })
    }
}

impl<T> fmt::Debug for DeviceRegion<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceRegion").field("len", &self.len).finish_non_exhaustive()
    }
}
