//! The sender's side of writes: it encodes them by owner, unless it can [combine](super::hot) or [group](super::runs) them first.

use std::hash::Hash;
use std::mem::needs_drop;
use std::sync::Arc;

use lamellae_core::Pe;

use super::hot::{HOT_BYTES, Hot};
use super::runs::{Pause, Runs};
use super::short::Short;
use super::text::is_text;
use super::write::{Change, Writes, numbers};
use super::{DistributedMap, key};
use crate::codec::{self, Number};
use crate::error::ThinResult;
use crate::members::Members;
use crate::messaging::{Drain, Packing, Pushed, Queue, Rows};
use crate::{Error, Wire};

/// How many members the map's team has, and which PEs of the world they are, unless it is the world.
struct Owners {
    count: usize,
    others: Option<Arc<Members>>,
}

impl Owners {
    #[inline(always)]
    fn of(&self, hash: u64) -> Pe {
        let rank = key::rank(hash, self.count);
        self.others.as_ref().map_or(rank, |members| members.pes[rank])
    }

    /// Adds `write` to its owner's row, unless no row takes it.
    #[inline(always)]
    fn push<K: Wire + Hash, O: Wire>(
        &self,
        rows: &mut Rows,
        write: &(K, O),
        may_go_alone: bool,
    ) -> ThinResult<Option<Pushed>> {
        let hash = key::hash(&write.0);
        let pe = self.of(hash);
        match numbers() {
            Some((key, operand)) => Ok(Some(rows.push_bytes(pe, [key.bytes(&write.0), operand.bytes(&write.1)]))),
            None => rows.push(pe, key::check::<K>(|| hash), write, may_go_alone),
        }
    }

    /// The same for a write whose caller has returned.
    #[inline(always)]
    fn push_queued<K: Wire + Hash, O: Wire>(&self, rows: &mut Rows, write: &(K, O)) -> Option<Pushed> {
        let pushed = self.push(rows, write, false);
        rows.or_refuse(pushed)
    }

    /// The same for [`numbers`] among which there may be runs.
    fn push_with_length<K: Hash + 'static, O: 'static>(
        &self,
        rows: &mut Rows,
        write: &(K, O),
        (key, operand): (Number<K>, Number<O>),
    ) -> Pushed {
        let len = ((size_of::<K>() + size_of::<O>()) as u32).to_le_bytes();
        rows.push_encoded(self.of(key::hash(&write.0)), 1, &[&len, key.bytes(&write.0), operand.bytes(&write.1)])
    }

    /// The same for each write of a queue.
    #[inline(always)]
    fn push_all<K: Wire + Hash, O: Wire>(&self, rows: &mut Rows, writes: &[(K, O)]) {
        let mut rest = writes;
        if let Some((key, operand)) = numbers() {
            while let Some((some, more)) = rest.split_first_chunk::<4>() {
                let pe = |at: usize| self.of(key::hash(&some[at].0));
                let bytes = |at: usize| [key.bytes(&some[at].0), operand.bytes(&some[at].1)];
                rows.push_several([pe(0), pe(1), pe(2), pe(3)], [bytes(0), bytes(1), bytes(2), bytes(3)]);
                rest = more;
            }
        }
        rest.iter().for_each(|write| _ = self.push_queued(rows, write));
    }

    /// The same for a write whose key was a `K` that is short.
    #[inline]
    fn push_short<K: 'static, O: 'static>(
        &self,
        rows: &mut Rows,
        (key, operand): &(Short, O),
        number: &Number<O>,
    ) -> Pushed {
        let (padded, len) = key.padded();
        let (key, header) = (&padded[..len], codec::text_header(len));
        // SAFETY: the bytes are those of a `String`.
        let hash = if is_text::<K>() { key::hash(&unsafe { str::from_utf8_unchecked(key) }) } else { key::hash(&key) };
        rows.push_with(self.of(hash), key::check::<K>(|| hash), |bytes| {
            bytes.extend_from_slice(&((header.len() + len + size_of::<O>()) as u32).to_le_bytes());
            bytes.extend_from_slice(&header);
            // A copy of a fixed length needs no call.
            bytes.extend_from_slice(&padded);
            bytes.truncate(bytes.len() - padded.len() + len);
            bytes.extend_from_slice(number.bytes(operand));
        })
    }
}

/// Writes that are held back, under keys of the type `Q`. Which of the two holds them depends on the change.
struct Held<Q, V, C: Change<V>> {
    hot: Hot<Q, V, C>,
    runs: Runs<Q, C::Operand>,
}

impl<Q: Hash + Eq + 'static, V, C: Change<V>> Held<Q, V, C> {
    /// An operand that owns memory might grow without bound, or hold a handle.
    const COMBINES: bool = {
        let combine = C::COMBINE;
        let combines = combine.is_some() && !needs_drop::<C::Operand>() && size_of::<C::Operand>() <= HOT_BYTES;
        std::mem::forget(combine);
        combines
    };

    fn new() -> Self {
        Self { hot: Hot::new(), runs: Runs::new() }
    }

    fn len(&self) -> usize {
        self.hot.len() + self.runs.len()
    }

    /// Holds the `writes` that it can, and has `push` add the others to rows. If they are all to pass it by, it returns them.
    #[inline(always)]
    fn add_all<'q>(
        &mut self,
        rows: &mut Rows,
        writes: Drain<'q, (Q, C::Operand)>,
        (number, pause): (&Number<C::Operand>, &Pause),
        push: impl Fn(&mut Rows, &(Q, C::Operand)) -> Option<Pushed>,
    ) -> Option<Drain<'q, (Q, C::Operand)>> {
        let count = writes.as_slice().len();
        if Self::COMBINES && !self.hot.skips(count) {
            for write in self.hot.combine_all(writes.as_slice(), number).pick(writes) {
                let missed = if self.hot.has_room() { self.hot.combine(write) } else { Some(write) };
                if let Some(write) = missed
                    && let Some(pushed) = push(rows, &write)
                {
                    self.hot.take_back(rows, pushed, write);
                }
            }
        } else if !Self::COMBINES && !self.runs.skips(count, pause) {
            self.runs.add_all(rows, writes, (number, pause), push);
        } else {
            return Some(writes);
        }
        None
    }
}

/// One thread's recent writes of one kind to a map.
pub(super) struct Writer<K, V, C: Change<V>> {
    map: DistributedMap<K, V>,
    owners: Owners,
    held: Held<K, V, C>,
    /// Takes the place of `held` for keys that are short strings.
    short: Held<Short, V, C>,
}

impl<K: Wire + Hash + Eq, V: Wire, C: Change<V>> Writer<K, V, C> {
    const COMBINES: bool = Held::<K, V, C>::COMBINES;

    /// Whether writes go through the queue, if their operands are numbers: as they are, or with their keys made [`Short`].
    pub(super) const MAY_QUEUE: bool = Queue::takes::<(K, C::Operand)>();
    pub(super) const MAY_BE_SHORT: bool = Short::may_suit::<K>() && Queue::takes::<(Short, C::Operand)>();

    /// Whether a call can have [runs](super::runs).
    pub(super) const MAY_GROUP: bool = !Self::COMBINES && (Self::MAY_QUEUE || Self::MAY_BE_SHORT);

    pub(super) fn new(map: &DistributedMap<K, V>) -> Self {
        let members = map.team().state().hierarchy.all.clone();
        let owners = Owners { count: members.len(), others: (!map.team().is_world()).then_some(members) };
        Self { map: map.clone(), owners, held: Held::new(), short: Held::new() }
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
        let hot = &mut self.held.hot;
        if Self::COMBINES && !hot.skips(1) {
            let Some(missed) = hot.combine(write) else { return Ok(None) };
            write = missed;
        }
        let Some(pushed) = self.owners.push(rows, &write, true)? else { return Ok(Some(write)) };
        if Self::COMBINES {
            hot.take_back(rows, pushed, write);
        }
        Ok(None)
    }

    fn add_queued(&mut self, rows: &mut Rows, queue: &mut Queue) {
        let (Some(number), owners) = (Number::new(), &self.owners) else { return };
        let how = (&number, &self.map.0.grouping_pause);
        if Self::MAY_BE_SHORT && Short::suits::<K>() {
            let push = |rows: &mut Rows, write: &_| Some(owners.push_short::<K, _>(rows, write, &number));
            let left = self.short.add_all(rows, queue.drain::<Self, _>(), how, push);
            left.into_iter().flatten().for_each(|write| _ = push(rows, &write));
        } else if Self::MAY_QUEUE {
            let push = |rows: &mut Rows, write: &_| match numbers().filter(|_| Self::MAY_GROUP) {
                Some(numbers) => Some(owners.push_with_length(rows, write, numbers)),
                None => owners.push_queued(rows, write),
            };
            if let Some(left) = self.held.add_all(rows, queue.drain::<Self, _>(), how, push) {
                owners.push_all(rows, left.as_slice());
            }
        }
    }

    fn held(&self) -> usize {
        self.held.len() + self.short.len()
    }

    fn release(&mut self, rows: &mut Rows) -> ThinResult<()> {
        let owners = &self.owners;
        if Self::MAY_BE_SHORT
            && let Some(number) = Number::new()
        {
            if Self::COMBINES {
                self.short.hot.release(|write| Ok(_ = owners.push_short::<K, _>(rows, &write, &number)))?;
            } else {
                self.short.runs.release(rows, &number);
            }
        }
        if Self::COMBINES {
            self.held.hot.release(|write| {
                let pushed = owners.push(rows, &write, false)?.map(drop);
                pushed.ok_or_else(|| Error::Encode("a combined operand holds a handle".into()).into())
            })?;
        } else if Self::MAY_QUEUE
            && let Some(number) = Number::new()
        {
            self.held.runs.release(rows, &number);
        }
        Ok(())
    }
}
