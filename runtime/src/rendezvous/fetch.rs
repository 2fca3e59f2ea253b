//! Getting payloads. It never waits, so several can be on their way while the PE does other work.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use lamellae_core::{Completion, Context, Pe};

use super::{Piece, ReadyToSend, Rendezvous};
use crate::base::Base;
use crate::codec::{self, MAX_VALUE};
use crate::error::ThinResult;
use crate::memory::Pool;
use crate::{Bytes, Error, Result};

/// The most that is allocated for a payload on the word of its ready-to-send.
const BELIEVED: usize = 4 << 20;

/// A frame is left with its sender while those ahead of it here have more bytes than this. Those that are longer than
/// [`BELIEVED`] queue apart, so that one whose sender has stopped holds up no ordinary traffic.
const WINDOW: usize = 32 << 20;

/// The header of the message that a payload is a fragment of, or `None` for a frame.
type Label = Option<[u64; 5]>;

type Fragment = (Pe, [u64; 5], Vec<u8>);

/// What is left to start of a get from one of an arrival's pools.
struct Get {
    pool: usize,
    offset: usize,
    /// Where it goes in the arrival's bytes.
    at: usize,
    len: usize,
}

#[derive(PartialEq, Eq)]
enum Phase {
    /// The keys come from the ready-to-send too, so only the owner's answers show that a long payload is really there.
    Probing,
    Getting,
    Whole,
}

/// A payload on its way here. Until it is whole, it must not be dropped while the transport is open.
pub(crate) struct Arrival {
    from: Pe,
    label: Label,
    rts: ReadyToSend,
    /// One for each remote piece.
    pools: Vec<Pool>,
    len: usize,
    phase: Phase,
    gets: Vec<Get>,
    done: Completion,
    /// The gets fill its spare room.
    bytes: Vec<u8>,
}

impl Piece {
    fn len(&self) -> usize {
        match self {
            Self::Remote { len, .. } => *len,
            Self::Inline(bytes) => bytes.len(),
        }
    }
}

impl Arrival {
    fn new(base: &Base, from: Pe, label: Label, rts: &[u8]) -> Result<Self> {
        let rts = codec::from_slice::<ReadyToSend>(rts)?;
        let len = rts.pieces.iter().map(Piece::len).fold(0, usize::saturating_add);
        // One value, the smaller ones before it, and a table that is no longer than a value.
        if len > 2 * MAX_VALUE + base.max_message {
            return Err(Error::Decode(format!("a frame claims {len} bytes")));
        }
        let (mut pools, mut gets) = (Vec::new(), Vec::new());
        for piece in &rts.pieces {
            let &Piece::Remote { ref key, start, len: piece } = piece else { continue };
            let end = start.saturating_add(piece);
            if len > BELIEVED && piece > 0 {
                gets.push(Get { pool: pools.len(), offset: end - 1, at: gets.len(), len: 1 });
            }
            pools.push(Pool::attach(&base.transport, from, key, end)?);
        }
        let (bytes, done) = (Vec::with_capacity(gets.len()), Completion::new());
        Ok(Self { from, label, rts, pools, len, phase: Phase::Probing, gets, done, bytes })
    }

    /// The whole payload, if it is one piece that is mapped here.
    fn mapped(&self) -> Option<&[u8]> {
        let ([Piece::Remote { start, len, .. }], [pool]) = (&self.rts.pieces[..], &self.pools[..]) else {
            return None;
        };
        // SAFETY: the range is inside the attached segment, and its owner leaves it alone until it hears from us.
        Some(unsafe { std::slice::from_raw_parts(pool.routes[0].direct?.as_ptr().add(*start), *len) })
    }

    /// Allocates the bytes, copies in those that came with the ready-to-send, and plans to get the others.
    fn plan(&mut self) {
        let (mut at, mut pools) = (0, 0..);
        self.bytes = Vec::with_capacity(self.len);
        for piece in &self.rts.pieces {
            match *piece {
                Piece::Inline(ref bytes) => {
                    self.bytes.spare_capacity_mut()[at..][..bytes.len()].write_copy_of_slice(bytes);
                }
                Piece::Remote { start, len, .. } => {
                    self.gets.extend(pools.next().map(|pool| Get { pool, offset: start, at, len }));
                }
            }
            at += piece.len();
        }
    }

    /// Starts the gets that there is room for, and returns whether the payload has just become whole.
    fn advance(&mut self, context: &dyn Context) -> Result<bool> {
        while self.phase != Phase::Whole {
            while let Some(get) = self.gets.last_mut() {
                if get.len == 0 {
                    self.gets.pop();
                    continue;
                }
                let (route, target) = (&self.pools[get.pool].routes[0], self.bytes.as_mut_ptr().wrapping_add(get.at));
                // SAFETY: the pool was attached for this range, and the vector has room for it. Both are kept until
                // `done` finishes or the transport has closed.
                match unsafe { context.try_get(&route.segment, route.skew + get.offset, target, get.len, &self.done) }?
                {
                    0 => return Ok(false),
                    taken => (get.offset, get.at, get.len) = (get.offset + taken, get.at + taken, get.len - taken),
                }
            }
            match self.done.status()? {
                Poll::Pending => return Ok(false),
                Poll::Ready(_) if self.phase == Phase::Probing => {
                    self.plan();
                    self.phase = Phase::Getting;
                }
                Poll::Ready(_) => {
                    // SAFETY: the pieces cover these bytes, and each has been copied or has arrived.
                    unsafe { self.bytes.set_len(self.len) };
                    self.phase = Phase::Whole;
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Passes a whole or mapped frame to `read`, and then lets its sender free it.
    pub(crate) fn read(self, service: &Rendezvous, read: impl FnOnce(&[u8]) -> ThinResult<()>) -> ThinResult<()> {
        match self.mapped() {
            Some(frame) => read(frame)?,
            None => Bytes::sharing(self.bytes, read)?,
        }
        Ok(service.send_finish(self.from, self.rts.ticket)?)
    }
}

impl Rendezvous {
    /// A frame that is mapped here is returned, to be read at once. Anything else is fetched.
    pub(crate) fn receive_ready_to_send(&self, from: Pe, label: Label, rts: &[u8]) -> Result<Option<Arrival>> {
        let arrival = Arrival::new(&self.base, from, label, rts)?;
        if label.is_none() && arrival.mapped().is_some() {
            return Ok(Some(arrival));
        }
        let mut all = self.arrivals.lock();
        all.push(arrival);
        self.has_arrivals.store(true, Relaxed);
        Ok(None)
    }

    /// Moves the payloads along, and returns whether any became whole.
    pub(super) fn advance_arrivals(&self) -> Result<bool> {
        let (Some(mut all), mut worked, mut ahead) = (self.arrivals.try_lock(), false, [0; 2]) else {
            return Ok(false);
        };
        for arrival in &mut *all {
            let ahead = &mut ahead[usize::from(arrival.len > BELIEVED)];
            if arrival.label.is_some() || *ahead <= WINDOW {
                worked |= arrival.advance(&*self.context)?;
                *ahead += arrival.len;
            }
        }
        Ok(worked)
    }

    /// A whole fragment of a collective's message, with its sender and header.
    #[inline]
    pub(crate) fn take_fragment(&self) -> ThinResult<Option<Fragment>> {
        let is_wanted = |it: &Arrival| it.label.is_some() && it.phase == Phase::Whole;
        let Some(it) = self.has_arrivals.load(Relaxed).then(|| self.take_arrival(is_wanted)).flatten() else {
            return Ok(None);
        };
        self.send_finish(it.from, it.rts.ticket)?;
        Ok(it.label.map(|header| (it.from, header, it.bytes)))
    }

    /// The oldest frame from `pe`, if it is whole.
    pub(crate) fn take_frame(&self, pe: Pe) -> Option<Arrival> {
        self.take_arrival(|it| it.label.is_none() && it.from == pe)
    }

    /// The oldest payload that `is_wanted`, if it is whole.
    fn take_arrival(&self, is_wanted: impl Fn(&Arrival) -> bool) -> Option<Arrival> {
        let mut all = self.arrivals.lock();
        let index = all.iter().position(is_wanted).filter(|&index| all[index].phase == Phase::Whole)?;
        self.has_arrivals.store(all.len() > 1, Relaxed);
        Some(all.remove(index))
    }
}
