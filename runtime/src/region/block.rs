//! The memory behind a region, and a typed window on it.

use std::any::type_name;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use lamellae_core::Pe;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::base::{Base, Hold, WaitQueue};
use crate::digest::type_digest;
use crate::lifetimes::{Handle, Value};
use crate::memory::{Allocation, Pool, PoolKey};
use crate::rma::Exposed;
use crate::runtime::Runtime;
use crate::team::zero_sized;
use crate::{Element, Error, Result, Team, World, codec};

/// What performs a region's atomics. There is one per region, because they are not atomic with respect to each other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mechanism {
    /// The caller's CPU: every PE that may hold the region maps it.
    Cpu,
    /// The network, even from the owner.
    Network,
    /// The caller's CPU if it maps the owner, and else the owner's, at the caller's request.
    Owner,
}

/// One PE's record of a region's memory.
pub(super) struct Block {
    pub(super) rt: Arc<Runtime>,
    /// The team of a shared region, whose pool has a route for each member. A one-sided region's has one, to its owner.
    pub(super) team: Option<Team>,
    pub(super) pool: Arc<Pool>,
    /// Its bytes in the pool.
    pub(super) range: Range<usize>,
    pub(super) mechanism: Mechanism,
    /// The digest of the element type that every handle has.
    pub(super) element: AtomicU64,
    /// Those on this PE that wait for the lock whose words it holds, if it is one.
    pub(super) lock_waiters: WaitQueue,
    pub(super) lock_hold: OnceLock<Arc<Hold>>,
    /// Set if this PE has a part, which requests reach until the range is freed.
    exposed: OnceLock<Exposed>,
    /// Held by the one PE that picked the range.
    _allocation: Option<Allocation>,
}

/// How other PEs reach a one-sided region.
#[derive(Serialize, Deserialize)]
struct Descriptor {
    owner: Pe,
    key: PoolKey,
    range: Range<usize>,
    element: u64,
}

impl Block {
    pub(super) fn new(
        rt: &Runtime,
        team: Option<Team>,
        pool: Arc<Pool>,
        range: Range<usize>,
        element: u64,
        allocation: Option<Allocation>,
    ) -> Self {
        let mechanism = match team.as_ref().map_or(&rt.collectives.world, Team::state).is_mapped() {
            true => Mechanism::Cpu,
            false if rt.rma.has_network_atomics && !rt.rma.are_atomics_software => Mechanism::Network,
            false => Mechanism::Owner,
        };
        rt.memory.region_bytes.fetch_add(pool.local().map_or(0, |_| range.len()), Relaxed);
        let (lock_waiters, lock_hold, exposed) = Default::default();
        Self {
            rt: rt.share(),
            team,
            pool,
            range,
            mechanism,
            element: element.into(),
            lock_waiters,
            lock_hold,
            exposed,
            _allocation: allocation,
        }
    }

    /// The descriptor of a one-sided block of this PE.
    pub(super) fn describe(&self) -> Vec<u8> {
        let key = self.pool.key().cloned().expect("the owner has the pool's key");
        codec::to_vec(&Descriptor {
            owner: self.rt.me,
            key,
            range: self.range.clone(),
            element: self.element.load(Relaxed),
        })
    }

    fn from_descriptor(base: &Base, descriptor: &[u8]) -> Result<Option<Value>> {
        // SAFETY: a value is decoded only inside a call on the runtime.
        let rt = &unsafe { World::of(base) }.rt;
        let Descriptor { owner, key, range, element } = codec::from_slice(descriptor)?;
        if owner == rt.me {
            return Err(Error::Decode("it names a region that this PE should have made, and has not".into()));
        }
        let pool = Pool::attach(&rt.transport, owner, &key, range.end.max(range.start))?;
        Ok(Some(Box::new(Self::new(rt, None, Arc::new(pool), range, element, None))))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.rt.memory.region_bytes.fetch_sub(self.pool.local().map_or(0, |_| self.range.len()), Relaxed);
    }
}

/// Checks a range of `size` elements.
pub(crate) fn sub_range(range: impl RangeBounds<usize>, size: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => size.max(start),
    };
    let len = end
        .checked_sub(start)
        .ok_or_else(|| Error::InvalidArgument(format!("the range {start}..{end} runs backwards")))?;
    if end > size {
        return Err(Error::OutOfBounds { start, len, size, call: None });
    }
    Ok(start..end)
}

/// `len` elements of a block. They lie inside it, `T` is not zero-sized, and `offset` is aligned for `T`.
pub(super) struct Window<T> {
    pub(super) block: Handle<Block>,
    /// In bytes from the start of the pool.
    pub(super) offset: usize,
    pub(super) len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Element> Window<T> {
    /// The whole of a new block of which this PE has a part.
    pub(super) fn whole(block: Handle<Block>) -> Self {
        block.exposed.get_or_init(|| block.rt.rma.expose(block.id(), &block.pool, block.range.clone()));
        Self { offset: block.range.start, len: block.range.len() / size_of::<T>(), block, element: PhantomData }
    }

    pub(super) fn sub(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = sub_range(range, self.len)?;
        Ok(Self { offset: self.offset + range.start * size_of::<T>(), len: range.len(), ..self.clone() })
    }

    /// How many `U`s the window holds, if it can be seen as those.
    pub(super) fn len_as<U: Element>(&self) -> Result<usize> {
        let (bytes, name, size, align) = (self.len * size_of::<T>(), type_name::<U>(), size_of::<U>(), align_of::<U>());
        let misfit = match () {
            () if size == 0 => return Err(zero_sized(name)),
            () if bytes % size != 0 => format!("its {bytes} bytes are not a multiple of {size}"),
            () if !self.offset.is_multiple_of(align) || align > self.block.pool.shape.align => {
                format!("it is not aligned to {align} bytes")
            }
            () => return Ok(bytes / size),
        };
        Err(Error::InvalidArgument(format!("cannot cast the region to `{name}`: {misfit}; cast a sub-region that is")))
    }

    /// Changes the element type of the block, to which this must be the only handle anywhere.
    pub(super) fn retype<U: Element>(self, len: usize) -> Window<U> {
        self.block.element.store(type_digest::<U>(), Relaxed);
        Window { block: self.block, offset: self.offset, len, element: PhantomData }
    }

    /// Decodes a window on a block that is `shared`, or else one-sided.
    pub(super) fn decode<'de, D: Deserializer<'de>>(deserializer: D, shared: bool) -> Result<Self, D::Error> {
        struct Any(Handle<Block>);
        impl<'de> Deserialize<'de> for Any {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Handle::decode(deserializer, Block::from_descriptor).map(Self)
            }
        }

        let (Any(block), offset, len) = <(Any, usize, usize)>::deserialize(deserializer)?;
        let end = len.checked_mul(size_of::<T>()).and_then(|bytes| bytes.checked_add(offset));
        let fits = block.range.start <= offset && end.is_some_and(|end| end <= block.range.end);
        let typed = block.element.load(Relaxed) == type_digest::<T>() && offset % align_of::<T>() == 0;
        if !(fits && typed && block.team.is_some() == shared) {
            return Err(de::Error::custom(format!(
                "the handle is not to this kind of region of `{}`",
                type_name::<T>()
            )));
        }
        Ok(Self { block, offset, len, element: PhantomData })
    }
}

impl<T> Clone for Window<T> {
    fn clone(&self) -> Self {
        Self { block: self.block.clone(), ..*self }
    }
}

impl<T> Serialize for Window<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.block, self.offset, self.len).serialize(serializer)
    }
}
