//! The sender's side of writes: it encodes them by owner, and combines those to keys that come up again and again.

use std::collections::HashMap;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use lamellae_core::Pe;

use super::write::{Change, Writes, numbers};
use super::{DistributedMap, MapHasher, key};
use crate::error::ThinResult;
use crate::members::Members;
use crate::messaging::{Packing, Rows};
use crate::update::Combine;
use crate::{Error, Wire};

/// The most keys that are remembered, and the most bytes that a write to one of them takes.
const HOT_KEYS: usize = 1 << 16;
const HOT_BYTES: usize = 96;

/// After keys have failed to come up again, this many writes go by before any is remembered.
const REST: u32 = 1 << 20;

/// How many members the map's team has, and which PEs of the world they are, unless it is the world.
struct Owners {
    count: usize,
    others: Option<Arc<Members>>,
}

/// Sets a flag if a panic unwinds past it. It is forgotten otherwise.
struct SetOnDrop<'a>(&'a mut bool);

impl Drop for SetOnDrop<'_> {
    #[inline]
    fn drop(&mut self) {
        *self.0 = true;
    }
}

/// One thread's recent writes of one kind to a map.
pub(super) struct Writer<K, V, C: Change<V>> {
    map: DistributedMap<K, V>,
    owners: Owners,
    /// Writes that are held back, to be combined with later ones.
    hot: HashMap<K, C::Operand, MapHasher>,
    /// How many writes it has combined.
    hits: usize,
    /// Whether that has ever panicked, which loses a total.
    has_panicked: bool,
    /// How many writes are still to pass it by.
    rest: u32,
}

impl<K: Wire + Hash + Eq, V: Wire, C: Change<V>> Writer<K, V, C> {
    pub(super) fn new(map: &DistributedMap<K, V>) -> Self {
        let members = map.team().state().hierarchy.all.clone();
        let owners = Owners { count: members.len(), others: (!map.team().is_world()).then_some(members) };
        Self { map: map.clone(), owners, hot: HashMap::default(), hits: 0, has_panicked: false, rest: 0 }
    }

    /// Returns what [`Rows::pop`] needs.
    #[inline(always)]
    fn push(&self, rows: &mut Rows, write: &(K, C::Operand)) -> ThinResult<Option<(Pe, u64, usize)>> {
        let hash = key::hash(&write.0);
        let rank = key::rank(hash, self.owners.count);
        let pe = self.owners.others.as_ref().map_or(rank, |members| members.pes[rank]);
        Ok(match numbers() {
            Some((key, operand)) => Some((pe, 0, rows.push_bytes(pe, [key.bytes(&write.0), operand.bytes(&write.1)]))),
            None => rows.push(pe, hash, write)?.map(|len| (pe, hash, len)),
        })
    }

    /// Random draws from `n` keys repeat about `len² / 2n` times before `len` different ones are seen. So a few thousand
    /// writes show whether the table will ever pay. If not, later writes pass it by, as their order does not matter.
    #[inline(never)]
    fn remember(&mut self, (key, operand): (K, C::Operand)) {
        self.hot.insert(key, operand);
        let len = self.hot.len();
        if len >= 1024 && self.hits < len * len / (2 * HOT_KEYS) {
            self.rest = REST;
        }
    }
}

impl<K: Wire + Hash + Eq, V: Wire, C: Change<V>> Packing for Writer<K, V, C> {
    type Head = Writes<K, V, C>;
    type Request = (K, C::Operand);

    fn head(&self, check: u64) -> Self::Head {
        Writes(self.map.clone(), check, Vec::new(), None, PhantomData)
    }

    #[inline(always)]
    fn add(&mut self, rows: &mut Rows, write: Self::Request) -> ThinResult<Option<Self::Request>> {
        // An operand that owns memory might grow without bound, or hold a handle.
        let combine = C::COMBINE.filter(|_| !std::mem::needs_drop::<C::Operand>() && self.rest == 0);
        if let Some(Combine { combine, nothing }) = combine
            && let Some(total) = self.hot.get_mut(&write.0)
        {
            let unwinding = SetOnDrop(&mut self.has_panicked);
            *total = combine(std::mem::replace(total, nothing), write.1);
            std::mem::forget(unwinding);
            self.hits += 1;
            return Ok(None);
        }
        let Some((pe, check, len)) = self.push(rows, &write)? else { return Ok(Some(write)) };
        match self.rest {
            _ if C::COMBINE.is_none() || std::mem::needs_drop::<C::Operand>() => {}
            0 if len <= HOT_BYTES && self.hot.len() < HOT_KEYS => {
                // It was pushed only to see that it can be.
                rows.pop(pe, check, len);
                self.remember(write);
            }
            0 => {}
            _ => self.rest -= 1,
        }
        Ok(None)
    }

    fn release(&mut self, rows: &mut Rows) -> ThinResult<()> {
        if C::COMBINE.is_none() || self.hot.is_empty() {
            return Ok(());
        }
        if self.has_panicked {
            return Err(Error::Encode("combining a map's updates panicked, which lost earlier ones".into()).into());
        }
        (self.hits, self.rest) = (0, REST);
        for write in std::mem::take(&mut self.hot) {
            self.push(rows, &write)?.ok_or_else(|| Error::Encode("a combined operand is too long".into()))?;
        }
        Ok(())
    }
}
