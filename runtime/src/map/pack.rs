//! The sender's side of writes: it encodes them by owner, and combines those to keys that come up again and again.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::Hash;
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

/// So many writes of numbers are looked up together, before any total is changed. Many virtual machines let no load pass a store
/// whose address is unknown, and would otherwise finish one look-up before they start the next.
const QUEUE: usize = 64;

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
    /// Writes that have yet to be looked up in `hot`.
    queue: Vec<(K, C::Operand)>,
    /// Writes that are held back, to be combined with later ones.
    hot: HashMap<K, Cell<C::Operand>, MapHasher>,
    /// How many writes it has combined.
    hits: usize,
    /// Whether that has ever panicked, which loses a total.
    has_panicked: bool,
    /// How many writes are still to pass it by.
    rest: u32,
}

impl<K: Wire + Hash + Eq, V: Wire, C: Change<V>> Writer<K, V, C> {
    /// Whether writes of this kind go through the queue.
    #[inline(always)]
    fn has_queue() -> bool {
        C::COMBINE.is_some() && numbers::<K, C::Operand>().is_some()
    }

    pub(super) fn new(map: &DistributedMap<K, V>) -> Self {
        let members = map.team().state().hierarchy.all.clone();
        let owners = Owners { count: members.len(), others: (!map.team().is_world()).then_some(members) };
        Self {
            map: map.clone(),
            owners,
            queue: Vec::new(),
            hot: HashMap::default(),
            hits: 0,
            has_panicked: false,
            rest: 0,
        }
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

    #[inline(always)]
    fn combine(total: &Cell<C::Operand>, operand: C::Operand) {
        if let Some(Combine { combine, nothing }) = C::COMBINE {
            total.set(combine(total.replace(nothing), operand));
        }
    }

    /// Returns a write that no row takes.
    #[inline(always)]
    fn combine_or_push(&mut self, rows: &mut Rows, write: (K, C::Operand)) -> ThinResult<Option<(K, C::Operand)>> {
        // An operand that owns memory might grow without bound, or hold a handle.
        let may_combine = C::COMBINE.is_some() && !std::mem::needs_drop::<C::Operand>() && self.rest == 0;
        if may_combine && let Some(total) = self.hot.get(&write.0) {
            let unwinding = SetOnDrop(&mut self.has_panicked);
            Self::combine(total, write.1);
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

    /// A row takes every write of numbers.
    #[inline(never)]
    fn drain_queue(&mut self, rows: &mut Rows) -> ThinResult<()> {
        let (mut queue, mut totals) = (std::mem::take(&mut self.queue), [None; QUEUE]);
        totals.iter_mut().zip(&queue).for_each(|(total, (key, _))| *total = self.hot.get(key));
        let (unwinding, mut totals, queued) = (SetOnDrop(&mut self.has_panicked), totals.iter(), queue.len());
        queue.retain_mut(|(_, operand)| {
            let (Some(Some(total)), Some(Combine { nothing, .. })) = (totals.next(), C::COMBINE) else { return true };
            Self::combine(total, std::mem::replace(operand, nothing));
            false
        });
        std::mem::forget(unwinding);
        self.hits += queued - queue.len();
        queue.drain(..).try_for_each(|write| self.combine_or_push(rows, write).map(drop))?;
        self.queue = queue;
        Ok(())
    }

    /// Random draws from `n` keys repeat about `len² / 2n` times before `len` different ones are seen. So a few thousand
    /// writes show whether the table will ever pay. If not, later writes pass it by, as their order does not matter.
    #[inline(never)]
    fn remember(&mut self, (key, operand): (K, C::Operand)) {
        self.hot.insert(key, Cell::new(operand));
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
        Writes::new(&self.map, check, Vec::new())
    }

    #[inline(always)]
    fn add(&mut self, rows: &mut Rows, write: Self::Request) -> ThinResult<Option<Self::Request>> {
        if !Self::has_queue() || self.rest > 0 {
            return self.combine_or_push(rows, write);
        }
        self.queue.push(write);
        if self.queue.len() == QUEUE {
            self.drain_queue(rows)?;
        }
        Ok(None)
    }

    fn release(&mut self, rows: &mut Rows) -> ThinResult<()> {
        if Self::has_queue() {
            self.drain_queue(rows)?;
        }
        if C::COMBINE.is_none() || self.hot.is_empty() {
            return Ok(());
        }
        if self.has_panicked {
            return Err(Error::Encode("combining a map's updates panicked, which lost earlier ones".into()).into());
        }
        (self.hits, self.rest) = (0, REST);
        for (key, total) in std::mem::take(&mut self.hot) {
            self.push(rows, &(key, total.into_inner()))?
                .ok_or_else(|| Error::Encode("a combined operand is too long".into()))?;
        }
        Ok(())
    }
}
