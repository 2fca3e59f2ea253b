//! Segments of device memory, shared between the processes of a host.

use std::collections::{BTreeMap, btree_map};

use bytemuck::{Pod, Zeroable};
use lamellae_core::{Error, Pe, RemoteSegment, Result, Segment, SegmentId};
use parking_lot::{Mutex, MutexGuard};

use crate::device::BusId;
use crate::driver::{IpcHandle, Status};
use crate::lease::{Leases, Owner};
use crate::memory::Import;
use crate::stream::Priority;
use crate::{Device, DevicePtr, Memory, Stream};

/// The driver carves smaller allocations out of a block of this size, and an IPC handle shares the whole block.
const GRANULE: usize = 2 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Key {
    owner: Owner,
    /// Never reused, unlike an address or a handle.
    id: u64,
    len: u64,
    address: DevicePtr,
    /// 1 if the device is known to have no flush register, so that an importer need not be able to see it.
    coherent: u32,
    /// The driver's code for the export. Unless that succeeded, only the owner's process can attach the segment.
    export: u32,
    bus: BusId,
    handle: IpcHandle,
}

/// One PE's segments of device memory, and those of its peers that it has opened.
///
/// A peer's handle is opened once, however often it is attached. A heap never opens a handle of its own process. A
/// destroyed segment is freed only after every importer has closed it or died.
///
/// Closing a handle and freeing memory wait for every kernel on the device, and a kernel may be waiting for a peer. So
/// they happen only in [`reclaim`](Self::reclaim), in [`create`](Self::create) and when the heap is dropped.
#[derive(Debug)]
pub struct DeviceHeap {
    stream: Stream,
    owner: Owner,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    leases: Leases,
    next: u64,
    live: BTreeMap<u64, Memory>,
    /// Destroyed, but perhaps still open elsewhere.
    condemned: BTreeMap<u64, Memory>,
    peers: BTreeMap<Owner, Peer>,
}

#[derive(Debug)]
struct Peer {
    /// Dropped first: the handles close before the leases end.
    attached: BTreeMap<u64, Attached>,
    leases: Leases,
}

#[derive(Debug)]
struct Attached {
    users: usize,
    address: DevicePtr,
    /// `None` for a heap in this process.
    _import: Option<Import>,
}

impl DeviceHeap {
    /// An empty heap on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        let ((leases, owner), (live, condemned, peers)) = (Leases::create()?, Default::default());
        let state = Mutex::new(State { leases, next: 1, live, condemned, peers });
        Ok(Self { stream: device.stream_with(Priority::Top)?, owner, state })
    }

    /// Creates a segment of `len` zeroed bytes. It takes up a multiple of 2 MiB. This [reclaims](Self::reclaim) first.
    ///
    /// If the driver will not share the memory, this succeeds, and [`attach`](Self::attach) fails in other processes.
    pub fn create(&self, len: usize) -> Result<Segment> {
        self.reclaim();
        let device = self.stream.device();
        // Past this, drivers call the size invalid instead of too large.
        let memory = device.allocate(len.clamp(1, 1 << 46).next_multiple_of(GRANULE)).map_err(|error| match error {
            Error::OutOfMemory { detail, .. } => Error::OutOfMemory { requested: len, detail },
            other => other,
        })?;
        if len > 0 {
            // SAFETY: the allocation is at least this long, and waits for the device when it is dropped.
            unsafe { self.stream.zero(memory.device_ptr(), len) }.and_then(|()| self.stream.synchronize())?;
        }
        let (handle, export) = memory.export().map_or_else(|status| ([0; _], status.code), |it| (it, Status::SUCCESS));
        let (address, mut state) = (memory.device_ptr(), self.state.lock());
        let (coherent, bus) = (device.is_coherent().into(), *device.bus());
        let key = Key { owner: self.owner, id: state.next, len: len as u64, address, coherent, export, bus, handle };
        state.next += 1;
        state.live.insert(key.id, memory);
        Ok(Segment::new(SegmentId(key.id), None, len, bytemuck::bytes_of(&key).to_vec()))
    }

    /// The first byte of a segment of this heap, unless that has been destroyed.
    pub fn device_ptr(&self, id: SegmentId) -> Option<DevicePtr> {
        self.state.lock().live.get(&id.0).map(Memory::device_ptr)
    }

    /// Destroys a segment of this heap, without waiting. A later [`reclaim`](Self::reclaim) frees its memory.
    pub fn destroy(&self, id: SegmentId) {
        let mut state = self.state.lock();
        if let Some(memory) = state.live.remove(&id.0) {
            state.condemned.insert(id.0, memory);
        }
    }

    /// Closes the handles that are no longer attached, and frees the destroyed segments that no importer has open. If
    /// there are any, it waits for the device's running work. Other threads may use the heap meanwhile. The same goes for
    /// what was dropped while the device was busy, once it is not.
    pub fn reclaim(&self) {
        let mut state = self.state.lock();
        let mut closed = Vec::new();
        for (&owner, peer) in &state.peers {
            let unused = peer.attached.iter().filter(|(_, attached)| attached.users == 0);
            closed.extend(unused.map(|(&id, _)| (owner, id)));
        }
        if !closed.is_empty() {
            // The long wait comes first and outside the lock, so that closing finds the device idle.
            MutexGuard::unlocked(&mut state, || self.stream.device().wait_until_idle());
        }
        for (owner, id) in closed {
            if let Some(peer) = state.peers.get_mut(&owner)
                && peer.attached.get(&id).is_some_and(|attached| attached.users == 0)
            {
                peer.attached.remove(&id);
                peer.leases.let_go(id);
            }
        }
        let State { peers, condemned, leases, .. } = &mut *state;
        peers.retain(|_, peer| !peer.attached.is_empty());
        let freed: Vec<_> = condemned.extract_if(.., |&id, _| leases.revoke(id)).collect();
        drop(state);
        if freed.is_empty() {
            self.stream.device().release_deferred_unless_busy();
        } else {
            drop(freed);
            self.stream.device().release_deferred();
        }
    }

    /// How many segments hold memory, destroyed ones that wait for an importer included.
    pub fn segments(&self) -> usize {
        let state = self.state.lock();
        state.live.len() + state.condemned.len()
    }

    /// Maps the segment of `pe` that has this [key](Segment::key).
    ///
    /// # Errors
    /// [`Error::Unreachable`] if the owner is not a process that this one can see, or is a thread that uses another
    /// device. The driver's own error if the devices have no path to each other, or the owner could not export the memory.
    pub fn attach(&self, pe: Pe, key: &[u8]) -> Result<RemoteSegment> {
        let key: Key = bytemuck::try_pod_read_unaligned(key)
            .map_err(|_| Error::Corrupt(format!("{} bytes are not the key of a device segment", key.len())))?;
        let mut state = self.state.lock();
        let (address, lease) = if key.owner == self.owner {
            (state.live.get(&key.id).map(Memory::device_ptr).ok_or_else(|| stale(pe))?, 0)
        } else {
            let opened = self.open(&mut state, pe, &key);
            state.peers.retain(|_, peer| !peer.attached.is_empty());
            (opened?, key.id)
        };
        Ok(RemoteSegment::new(pe, key.len as usize, None, [address, lease]))
    }

    fn open(&self, state: &mut State, pe: Pe, key: &Key) -> Result<DevicePtr> {
        let device = self.stream.device();
        if !key.owner.is_this_process() {
            Status { call: "the owner's IPC export", code: key.export }.ok().map_err(|status| device.error(status))?;
        }
        let peer = match state.peers.entry(key.owner) {
            btree_map::Entry::Occupied(peer) => peer.into_mut(),
            btree_map::Entry::Vacant(place) => {
                let leases = Leases::open(key.owner)?.ok_or(Error::Unreachable(pe))?;
                if key.owner.is_this_process() && key.bus != *device.bus() {
                    return Err(Error::Unreachable(pe));
                }
                if key.coherent == 0 {
                    device.include_in_flush(&key.bus)?;
                }
                place.insert(Peer { attached: BTreeMap::new(), leases })
            }
        };
        if let Some(attached) = peer.attached.get_mut(&key.id) {
            attached.users += 1;
            return Ok(attached.address);
        }
        if !peer.leases.hold(key.id)? {
            return Err(stale(pe));
        }
        // SAFETY: the handle is another process's, and the lease keeps that from freeing the memory.
        let import = (!key.owner.is_this_process()).then(|| unsafe { device.import(key.handle) }).transpose();
        let import = import.inspect_err(|_| peer.leases.let_go(key.id))?;
        let address = import.as_ref().map_or(key.address, |import| import.address);
        peer.attached.insert(key.id, Attached { users: 1, address, _import: import });
        Ok(address)
    }

    /// The first byte, for this PE's device, of a segment that [`attach`](Self::attach) gave.
    pub fn mapped(segment: &RemoteSegment) -> DevicePtr {
        segment.route[0]
    }

    /// Undoes one [`attach`](Self::attach), without waiting. After the last, a [`reclaim`](Self::reclaim) closes the handle.
    pub fn detach(&self, segment: &RemoteSegment) {
        let ([address, id], peers) = (segment.route, &mut self.state.lock().peers);
        let mut with_id = peers.values_mut().filter_map(|peer| peer.attached.get_mut(&id));
        if let Some(attached) = with_id.find(|attached| attached.address == address && attached.users > 0) {
            attached.users -= 1;
        }
    }
}

fn stale(pe: Pe) -> Error {
    Error::Corrupt(format!("the key is of a device segment that PE {pe} has freed"))
}

impl Drop for State {
    /// Memory that is still open elsewhere is left for the driver to take back when this process exits.
    fn drop(&mut self) {
        self.peers.clear();
        let all = std::mem::take(&mut self.live).into_iter().chain(std::mem::take(&mut self.condemned));
        let still_open: Vec<_> = all.filter(|(id, _)| !self.leases.revoke(*id)).collect();
        if !still_open.is_empty() {
            // Its importers have the file open, and must go on finding the other segments revoked.
            self.leases.keep_for_good();
            std::mem::forget(still_open);
        }
    }
}
