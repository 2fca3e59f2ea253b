//! A pool: a transport segment on one or many PEs, and the routes to it.

use std::ptr::NonNull;
use std::sync::Arc;

use lamellae_core::{Pe, RemoteSegment, Segment, Transport};
use serde::{Deserialize, Serialize};

#[cfg(feature = "raw")]
use super::FileMapping;
use crate::{Error, Result};

/// What every segment is aligned to.
pub(crate) const PAGE: usize = 4096;

/// The size and alignment of a pool or a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub(crate) len: usize,
    pub(crate) align: usize,
}

/// What a peer needs in order to reach one PE's part of a pool.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PoolKey {
    segment: Vec<u8>,
    skew: usize,
}

impl PoolKey {
    /// The key to the whole of a segment.
    pub(crate) fn of(segment: &Segment) -> Self {
        Self { segment: segment.key.clone(), skew: 0 }
    }
}

/// The way to one PE's part of a pool.
#[derive(Debug)]
pub(crate) struct Route {
    /// The part's first byte, if it is mapped here. This PE's own always is.
    pub(crate) direct: Option<NonNull<u8>>,
    pub(crate) segment: RemoteSegment,
    /// Where the part starts in its segment, which is not zero if the pool is aligned to more than a page.
    pub(crate) skew: usize,
}

/// Dropping a pool frees this PE's part, so no PE may still be using that.
pub(crate) struct Pool {
    pub(super) transport: Arc<dyn Transport>,
    pub(crate) shape: Shape,
    own: Option<(Segment, PoolKey)>,
    /// In the order that they were connected.
    pub(crate) routes: Vec<Route>,
    /// Whether the transport has no part in it, so that the segments of `own` and `routes` are not the transport's.
    is_apart: bool,
    /// What this process has mapped for it without the transport.
    #[cfg(feature = "raw")]
    mappings: Vec<FileMapping>,
}

// SAFETY: the pointers are into shared mappings that `transport` keeps, and belong to no thread.
unsafe impl Send for Pool {}
// SAFETY: as above; a pool itself never reads or writes through them.
unsafe impl Sync for Pool {}

impl Pool {
    fn new(transport: &Arc<dyn Transport>, shape: Shape, own: Option<(Segment, PoolKey)>) -> Self {
        Self {
            transport: transport.clone(),
            shape,
            own,
            routes: Vec::new(),
            is_apart: false,
            #[cfg(feature = "raw")]
            mappings: Vec::new(),
        }
    }

    /// Creates this PE's part of a pool, with no routes yet: a symmetric pool on `members`, or else a one-sided one.
    pub(crate) fn create(transport: &Arc<dyn Transport>, shape: Shape, members: Option<&[Pe]>) -> Result<Self> {
        let len = shape.len.saturating_add(shape.align - PAGE);
        let segment = match members {
            Some(members) => transport.create_symmetric(len, members),
            None => transport.create_segment(len),
        };
        let segment = segment.map_err(|error| match error {
            lamellae_core::Error::OutOfMemory { requested, detail } => {
                Error::OutOfMemory { pe: transport.my_pe(), requested, detail }
            }
            other => other.into(),
        })?;
        let base = segment.base.ok_or_else(|| Error::Startup("the transport's memory is not host memory".into()))?;
        let key = PoolKey { segment: segment.key.clone(), skew: base.addr().get().wrapping_neg() % shape.align };
        Ok(Self::new(transport, shape, Some((segment, key))))
    }

    /// Reaches the first `len` bytes of the one-sided pool of `owner`, which keeps it alive meanwhile.
    pub(crate) fn attach(transport: &Arc<dyn Transport>, owner: Pe, key: &PoolKey, len: usize) -> Result<Self> {
        let mut pool = Self::new(transport, Shape { len, align: PAGE }, None);
        pool.connect(owner, key)?;
        Ok(pool)
    }

    /// Adds the route to the part of `pe`.
    pub(crate) fn connect(&mut self, pe: Pe, key: &PoolKey) -> Result<()> {
        let segment = self.transport.attach(pe, &key.segment)?;
        let own = self.own.as_ref().filter(|_| pe == self.transport.my_pe()).and_then(|(segment, _)| segment.base);
        let direct = own.or(segment.direct).and_then(|base| NonNull::new(base.as_ptr().wrapping_add(key.skew)));
        self.routes.push(Route { direct, segment, skew: key.skew });
        if key.skew.checked_add(self.shape.len).is_none_or(|end| end > segment.len) {
            return Err(Error::Decode(format!("PE {pe} named memory outside its segment")));
        }
        Ok(())
    }

    /// The key to this PE's part, if it has one.
    pub(crate) fn key(&self) -> Option<&PoolKey> {
        self.own.as_ref().map(|(_, key)| key)
    }

    /// The first byte of this PE's part, if it has one.
    pub(crate) fn local(&self) -> Option<NonNull<u8>> {
        let (segment, key) = self.own.as_ref()?;
        NonNull::new(segment.base?.as_ptr().wrapping_add(key.skew))
    }
}

/// Pools whose parts are [`Shareable`](super::Shareable) pages.
#[cfg(feature = "raw")]
impl Pool {
    /// This PE's part, with no routes yet. It `is_apart` from the transport if every PE will map every other's.
    pub(crate) fn over(transport: &Arc<dyn Transport>, own: FileMapping, len: usize, is_apart: bool) -> Result<Self> {
        let segment = match is_apart {
            true => Segment::new(lamellae_core::SegmentId(0), Some(own.base()), len, Vec::new()),
            // SAFETY: the pool keeps the mapping until it has destroyed the segment.
            false => unsafe { transport.register(own.base(), len) }?,
        };
        let key = PoolKey::of(&segment);
        let mut pool = Self::new(transport, Shape { len, align: PAGE }, Some((segment, key)));
        (pool.is_apart, pool.mappings) = (is_apart, vec![own]);
        Ok(pool)
    }

    /// Adds the route to the part of `pe`. It is direct if there is a `mapping`, without which only the network can serve.
    pub(crate) fn connect_over(&mut self, pe: Pe, key: &PoolKey, mapping: Option<Result<FileMapping>>) -> Result<()> {
        let mapping = if self.is_apart { mapping.transpose()? } else { mapping.and_then(Result::ok) };
        let direct = if pe == self.transport.my_pe() { self.local() } else { mapping.as_ref().map(FileMapping::base) };
        self.mappings.extend(mapping);
        let segment = match self.is_apart {
            true => RemoteSegment::new(pe, self.shape.len, direct, [0; 2]),
            false => self.transport.attach(pe, &key.segment)?,
        };
        self.routes.push(Route { direct, segment, skew: 0 });
        Ok(())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.is_apart {
            return;
        }
        // SAFETY: each route was attached once. Every block holds its pool, and a block is dropped only when no PE has
        // a handle to it or an operation on it in flight, or else after the transport has closed.
        unsafe {
            self.routes.iter().for_each(|route| self.transport.detach(&route.segment));
            self.own.iter().for_each(|(segment, _)| self.transport.destroy_segment(segment.id));
        }
    }
}
