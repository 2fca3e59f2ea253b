//! Getting elements updated: sorting requests by owner, and applying them there.

use std::any::{TypeId, type_name};
use std::marker::PhantomData;

use bytemuck::bytes_of;
use serde::{Deserialize, Serialize};

use super::plain::{Offsets, Plain};
use super::shard::{Shard, View};
use crate::batch::Dealer;
use crate::objects::Handle;
use crate::progress::{Inside, Place};
use crate::region::Access;
use crate::update::Update;
use crate::{Am, Element, Error, Pending, Result, World};

/// Up to this many requests, the caller applies them itself to a peer that it maps. More would drag the peer's elements
/// out of its cache, which costs more than a message.
const FEW: usize = 32;

/// The most requests that one round holds, unless the PEs are so many that each would get under [`FEW`].
const ROUND: usize = 1 << 18;

/// The update that changes nothing.
pub(super) struct Load;

impl<T> Update<T> for Load {
    type Operand = ();

    const COMMUTES: bool = true;

    fn apply(_: &mut T, (): ()) {}
}

#[inline(always)]
pub(super) fn access<U: 'static>() -> Access {
    if TypeId::of::<U>() == TypeId::of::<Load>() { Access::Read } else { Access::Write }
}

/// Applies an update, and returns the element as it was.
///
/// # Safety
/// The elements must be valid, and this one must be the caller's to read and, unless `U` is [`Load`], to write.
#[inline(always)]
pub(super) unsafe fn apply<T: Element, U: Update<T>>(elements: *mut [T], offset: usize, operand: U::Operand) -> T {
    assert!(offset < elements.len(), "the request is outside the array");
    // SAFETY: the caller's promise, and the offset was just checked.
    unsafe {
        let element = elements.cast::<T>().add(offset);
        let old = element.read();
        if access::<U>() == Access::Write {
            U::apply(&mut *element, operand);
        }
        old
    }
}

/// Requests for one PE.
#[derive(Serialize, Deserialize)]
#[serde(bound = "O: Element")]
pub(super) struct Hand<O> {
    offsets: Offsets,
    /// One for each offset, or one for all.
    operands: Plain<O>,
}

impl<O: Element> Hand<O> {
    fn new(offsets: Vec<usize>, operands: Vec<O>) -> Self {
        Self { offsets: Offsets(offsets), operands: Plain(operands) }
    }

    pub(super) fn one(offset: usize, operand: O) -> Self {
        Self::new(vec![offset], vec![operand])
    }

    /// # Safety
    /// As for [`apply`].
    #[inline(never)]
    unsafe fn play<T: Element, U: Update<T, Operand = O>, const FETCH: bool>(&self, elements: *mut [T]) -> Plain<T> {
        #[inline(always)]
        fn run<T, const FETCH: bool>(updates: impl Iterator<Item = T>) -> Vec<T> {
            if FETCH {
                return updates.collect();
            }
            updates.for_each(drop);
            Vec::new()
        }

        let _inside = Inside::new(Place::Lock);
        // SAFETY: the caller's promise.
        let one = move |(&offset, &operand): (&usize, &O)| unsafe { apply::<T, U>(elements, offset, operand) };
        Plain(match self.operands.0[..] {
            [same] => run::<T, FETCH>(self.offsets.0.iter().map(move |offset| one((offset, &same)))),
            ref each => run::<T, FETCH>(self.offsets.0.iter().zip(each).map(one)),
        })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Element, U::Operand: Element")]
struct Apply<T, U: Update<T>, const FETCH: bool> {
    shard: Handle<Shard<T>>,
    hand: Hand<U::Operand>,
    update: PhantomData<fn() -> U>,
}

impl<T: Element, U: Update<T, Operand: Element>, const FETCH: bool> Am for Apply<T, U, FETCH> {
    type Output = Plain<T>;

    async fn run(self, _: &World) -> Plain<T> {
        // This fails only when the job has ended, and then no reply leaves.
        let Ok(_pass) = self.shard.gate.pass(access::<U>()).await else { return Plain(Vec::new()) };
        // SAFETY: the lock is held, and only a handle whose mode allows `U` sends this.
        unsafe { self.hand.play::<T, U, FETCH>(self.shard.all_own()) }
    }
}

impl<T: Element> View<T> {
    /// Whether `U` needs no lock.
    #[inline(always)]
    pub(super) fn is_one_sided<U: 'static>(&self) -> bool {
        access::<U>() == Access::Read && self.rules.are_one_sided()
    }

    /// Has the requests in `hand` applied on `pe`, and empties it. The team's lock is the caller's concern.
    pub(super) fn submit<U: Update<T, Operand: Element>, const FETCH: bool>(
        &self,
        pe: usize,
        hand: &mut Hand<U::Operand>,
    ) -> Pending<Plain<T>> {
        let (team, one_sided) = (self.team(), self.is_one_sided::<U>());
        let call = Pending::start(|| {
            if (one_sided || pe == team.my_pe() || hand.offsets.0.len() <= FEW)
                && let Some(reach) = self.reach(pe, access::<U>(), one_sided)?
            {
                // SAFETY: the reach is leave to do so.
                let play = || unsafe { hand.play::<T, U, FETCH>(reach.elements) };
                return Ok(Pending::ready(Ok(team.rt.guard(type_name::<U>(), play)?)));
            }
            let lent = std::mem::replace(hand, Hand::new(Vec::new(), Vec::new()));
            let message = Apply::<T, U, FETCH> { shard: self.shard.clone(), hand: lent, update: PhantomData };
            let call = team.call_borrowed(pe, &message);
            *hand = message.hand;
            Ok(call)
        });
        hand.offsets.0.clear();
        hand.operands.0.clear();
        call
    }

    /// Where a request goes, if it is sound.
    #[inline(always)]
    pub(super) fn admit<U: Update<T>>(&self, index: usize, operand: &U::Operand) -> Result<(usize, usize)> {
        let place = self.locate(index)?;
        U::refuse(operand).map_or(Ok(place), |reason| Err(refusal(index, reason)))
    }
}

#[cold]
fn refusal(index: usize, reason: &str) -> Error {
    Error::InvalidArgument(format!("cannot update the element at index {index}: {reason}"))
}

/// A batch of updates that is being sorted by owner.
pub(super) struct Deck<'a, T, U: Update<T>, I, const FETCH: bool> {
    view: &'a View<T>,
    requests: I,
    hands: Vec<Hand<U::Operand>>,
    /// A hand of this many is full.
    limit: usize,
}

impl<'a, T: Element, U: Update<T, Operand: Element>, I: Iterator, const FETCH: bool> Deck<'a, T, U, I, FETCH> {
    pub(super) fn new(view: &'a View<T>, requests: I) -> Self {
        let (pes, width) = (view.team().num_pes(), Offsets::width(view.shard.data.len()));
        // A full hand, and its answers, each fit in one message beside whatever else is in the frame.
        let bytes = (width + size_of::<U::Operand>()).max(if FETCH { size_of::<T>() } else { 0 });
        let limit = (view.rt().max_message * 3 / 4 / bytes).clamp(1, (ROUND / pes).max(FEW));
        Self { view, requests, hands: (0..pes).map(|_| Hand::new(Vec::new(), Vec::new())).collect(), limit }
    }
}

impl<T: Element, U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>, const FETCH: bool> Dealer
    for Deck<'_, T, U, I, FETCH>
{
    type Answers = Plain<T>;

    const WINDOW: usize = if U::COMMUTES && (!FETCH || size_of::<U::Operand>() == 0) { 4 } else { 1 };
    const FETCHES: bool = FETCH;

    fn deal(&mut self, owners: &mut Vec<u32>) -> Result<bool> {
        let (view, limit, hands) = (&self.view.clone(), self.limit, &mut self.hands[..]);
        let Some(mut request) = self.requests.next() else { return Ok(false) };
        // Often the operands are all the same, and then only one is kept and sent.
        let (first, mut are_same) = (request.1, true);
        let more = loop {
            let (index, operand) = request;
            let (pe, offset) = match view.admit::<U>(index, &operand) {
                Ok(place) => place,
                Err(error) => break Err(error),
            };
            if are_same && bytes_of(&operand) != bytes_of(&first) {
                hands.iter_mut().for_each(|hand| hand.operands.0.resize(hand.offsets.0.len(), first));
                are_same = false;
            }
            let hand = &mut hands[pe];
            hand.offsets.0.push(offset);
            if !are_same {
                hand.operands.0.push(operand);
            }
            if FETCH {
                owners.push(pe as u32);
            }
            if hand.offsets.0.len() == limit {
                break Ok(true);
            }
            match self.requests.next() {
                Some(next) => request = next,
                None => break Ok(false),
            }
        };
        hands
            .iter_mut()
            .filter(|hand| are_same && !hand.offsets.0.is_empty())
            .for_each(|hand| hand.operands.0.push(first));
        more
    }

    fn send(&mut self, pe: usize) -> Option<Pending<Plain<T>>> {
        let hand = &mut self.hands[pe];
        (!hand.offsets.0.is_empty()).then(|| self.view.submit::<U, FETCH>(pe, hand))
    }
}
