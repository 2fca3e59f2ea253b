//! The sender's side of writes: it encodes them by owner, unless it can [combine](super::hot) them first.

use std::hash::Hash;
use std::mem::needs_drop;
use std::sync::Arc;

use lamellae_core::Pe;

use super::hot::Hot;
use super::short::Short;
use super::write::{Change, Writes, numbers};
use super::{DistributedMap, key};
use crate::codec::Number;
use crate::error::ThinResult;
use crate::members::Members;
use crate::messaging::{Packing, Rows};
use crate::{Error, Wire};

/// The most bytes that a write takes if it is held back, not counting a key that is [`Short`].
const HOT_BYTES: usize = 96;

/// How many members the map's team has, and which PEs of the world they are, unless it is the world.
struct Owners {
    count: usize,
    others: Option<Arc<Members>>,
}

impl Owners {
    /// Adds `write` to its owner's row, unless no row takes it. Returns what [`Rows::pop`] needs.
    #[inline(always)]
    fn push<K: Wire + Hash, O: Wire>(&self, rows: &mut Rows, write: &(K, O)) -> ThinResult<Option<(Pe, u64, usize)>> {
        let hash = key::hash(&write.0);
        let (rank, check) = (key::rank(hash, self.count), key::check::<K>(|| hash));
        let pe = self.others.as_ref().map_or(rank, |members| members.pes[rank]);
        Ok(match numbers() {
            Some((key, operand)) => Some((pe, 0, rows.push_bytes(pe, [key.bytes(&write.0), operand.bytes(&write.1)]))),
            None => rows.push(pe, check, write)?.map(|len| (pe, check, len)),
        })
    }

    /// The same for a write that was held back.
    #[inline(always)]
    fn push_held<K: Wire + Hash, O: Wire>(&self, rows: &mut Rows, write: (K, O)) -> ThinResult<()> {
        let pushed = self.push(rows, &write)?.map(drop);
        pushed.ok_or_else(|| Error::Encode("a combined operand is too long".into()).into())
    }
}

/// One thread's recent writes of one kind to a map.
pub(super) struct Writer<K, V, C: Change<V>> {
    map: DistributedMap<K, V>,
    owners: Owners,
    hot: Hot<K, V, C>,
    /// Takes the place of `hot` for keys that are short strings.
    short: Hot<Short, V, C>,
}

impl<K: Wire + Hash + Eq, V: Wire, C: Change<V>> Writer<K, V, C> {
    /// An operand that owns memory might grow without bound, or hold a handle.
    const COMBINES: bool = {
        let combine = C::COMBINE;
        let combines = combine.is_some() && !needs_drop::<C::Operand>() && size_of::<C::Operand>() <= HOT_BYTES;
        std::mem::forget(combine);
        combines
    };

    const MAY_BE_SHORT: bool = Self::COMBINES && Short::may_suit::<K>();

    /// Whether writes to `hot` go through its queue.
    #[inline(always)]
    fn has_queue() -> bool {
        size_of::<K>() + size_of::<C::Operand>() <= HOT_BYTES && numbers::<K, C::Operand>().is_some()
    }

    pub(super) fn new(map: &DistributedMap<K, V>) -> Self {
        let members = map.team().state().hierarchy.all.clone();
        let owners = Owners { count: members.len(), others: (!map.team().is_world()).then_some(members) };
        Self { map: map.clone(), owners, hot: Hot::new(), short: Hot::new() }
    }

    #[inline(never)]
    fn drain_queue(&mut self, rows: &mut Rows) -> ThinResult<()> {
        self.hot.drain_queue(|write| self.owners.push_held(rows, write))
    }

    #[inline(never)]
    fn drain_short_queue(&mut self, rows: &mut Rows) -> ThinResult<()> {
        self.short.drain_queue(|(key, operand)| self.owners.push_held(rows, (key.to_key::<K>(), operand)))
    }
}

impl<K: Wire + Hash + Eq, V: Wire, C: Change<V>> Packing for Writer<K, V, C> {
    type Head = Writes<K, V, C>;
    type Request = (K, C::Operand);

    fn head(&self, check: u64) -> Self::Head {
        Writes::new(&self.map, check, Vec::new())
    }

    #[inline(always)]
    fn add(&mut self, rows: &mut Rows, mut write: Self::Request) -> ThinResult<Option<Self::Request>> {
        let mut may_hold = false;
        if Self::MAY_BE_SHORT
            && Number::<C::Operand>::new().is_some()
            && let Some(key) = Short::new(&write.0)
        {
            if !self.short.skips() {
                let is_full = self.short.enqueue((key, write.1));
                return if is_full { self.drain_short_queue(rows).map(|()| None) } else { Ok(None) };
            }
        } else if Self::COMBINES && !self.hot.skips() {
            if Self::has_queue() {
                return if self.hot.enqueue(write) { self.drain_queue(rows).map(|()| None) } else { Ok(None) };
            }
            let Some(missed) = self.hot.combine(write) else { return Ok(None) };
            (write, may_hold) = (missed, self.hot.has_room());
        }
        let Some((pe, check, len)) = self.owners.push(rows, &write)? else { return Ok(Some(write)) };
        if Self::COMBINES && may_hold && len <= HOT_BYTES {
            // It was pushed only to see that it can be.
            rows.pop(pe, check, len);
            self.hot.remember(write);
        }
        Ok(None)
    }

    fn held(&self) -> usize {
        self.hot.len() + self.short.len()
    }

    fn release(&mut self, rows: &mut Rows) -> ThinResult<()> {
        if Self::MAY_BE_SHORT && Short::suits::<K>() {
            self.drain_short_queue(rows)?;
            self.short.release(|(key, total)| self.owners.push_held(rows, (key.to_key::<K>(), total)))?;
        }
        if Self::COMBINES {
            if Self::has_queue() {
                self.drain_queue(rows)?;
            }
            self.hot.release(|write| self.owners.push_held(rows, write))?;
        }
        Ok(())
    }
}
