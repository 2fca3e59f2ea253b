//! Ranges of memory that peers can reach.

use std::collections::BTreeMap;
use std::ptr::NonNull;

use crate::Pe;

/// Names a segment on the PE that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SegmentId(pub u64);

/// Where a segment's memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary memory that the CPU can load and store.
    Host,
    /// An accelerator's memory, for which there is no host pointer.
    Device,
}

/// A segment of this PE.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Segment {
    /// Its name on this PE.
    pub id: SegmentId,
    /// Its first byte; `None` for device memory.
    pub base: Option<NonNull<u8>>,
    /// Its length in bytes.
    pub len: usize,
    /// What a peer passes to [`CommMem::attach`](crate::CommMem::attach). Opaque, and a few dozen bytes long.
    pub key: Vec<u8>,
}

// SAFETY: this only describes memory; reaching it through `base` takes `unsafe`.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// Describes a segment.
    pub fn new(id: SegmentId, base: Option<NonNull<u8>>, len: usize, key: Vec<u8>) -> Self {
        Self { id, base, len, key }
    }

    /// Where its memory lives.
    pub fn kind(&self) -> MemoryKind {
        if self.base.is_some() { MemoryKind::Host } else { MemoryKind::Device }
    }
}

/// A segment of any PE, attached so that this PE can put to it and get from it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RemoteSegment {
    /// The PE that owns it.
    pub pe: Pe,
    /// Its length in bytes.
    pub len: usize,
    /// Its first byte in this process, if it is mapped here. The mapping outlasts shutdown: it stays valid until the
    /// segment is detached or the transport is dropped. Either all the host segments that a PE created are mapped here,
    /// or none is; memory that it [registered](crate::CommMem::register) may be unmapped even so.
    pub direct: Option<NonNull<u8>>,
    /// The transport's own data, such as a remote key and a base address.
    pub route: [u64; 2],
}

// SAFETY: this only describes memory; reaching it through `direct` takes `unsafe`.
unsafe impl Send for RemoteSegment {}
// SAFETY: as above.
unsafe impl Sync for RemoteSegment {}

impl RemoteSegment {
    /// Describes an attached segment.
    pub fn new(pe: Pe, len: usize, direct: Option<NonNull<u8>>, route: [u64; 2]) -> Self {
        Self { pe, len, direct, route }
    }
}

/// A transport's list of its live host segments, each with the transport's own state `T`.
#[derive(Debug)]
pub struct SegmentTable<T> {
    next: u64,
    entries: BTreeMap<SegmentId, (Segment, T)>,
}

impl<T> Default for SegmentTable<T> {
    fn default() -> Self {
        Self { next: 0, entries: BTreeMap::new() }
    }
}

impl<T> SegmentTable<T> {
    /// Adds a segment under an id that was never used before.
    pub fn insert(&mut self, base: NonNull<u8>, len: usize, key: Vec<u8>, state: T) -> Segment {
        let segment = Segment::new(SegmentId(self.next), Some(base), len, key);
        self.next += 1;
        self.entries.insert(segment.id, (segment.clone(), state));
        segment
    }

    /// Takes a segment out.
    pub fn remove(&mut self, id: SegmentId) -> Option<(Segment, T)> {
        self.entries.remove(&id)
    }

    /// The segments, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &(Segment, T)> {
        self.entries.values()
    }

    /// Implements [`CommMem::locate`](crate::CommMem::locate).
    pub fn locate(&self, address: *const u8) -> Option<(SegmentId, usize)> {
        self.iter().find_map(|(segment, _)| {
            let offset = address.addr().checked_sub(segment.base?.addr().get())?;
            (offset < segment.len).then_some((segment.id, offset))
        })
    }

    /// Implements [`CommMem::address`](crate::CommMem::address).
    pub fn address(&self, id: SegmentId, offset: usize) -> Option<NonNull<u8>> {
        let (segment, _) = self.entries.get(&id).filter(|(segment, _)| offset < segment.len)?;
        NonNull::new(segment.base?.as_ptr().wrapping_add(offset))
    }
}
