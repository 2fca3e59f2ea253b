//! The messages that collectives are made of, which travel in fragments: on the control lane, or as payloads.

use std::collections::{BTreeMap, HashMap, VecDeque};

use foldhash::fast::FixedState;
use lamellae_core::backend::{append, copy};
use lamellae_core::{Combine, Pe};
use parking_lot::Mutex;

use crate::{Error, Result};

/// The team, the number of the collective among those that are not one-way, and how many messages its sender had sent this PE in that collective.
pub(crate) type Address = [u64; 3];

/// In the message of a one-way broadcast, the last word also has this times its place among those in a row, from 1.
pub(crate) const ONE_WAY: u64 = 1 << 48;

/// A fragment starts with the address, the message's length and the fragment's offset.
pub(crate) type Header = [u64; 5];

/// A copy of bytes that the transport has only lent.
#[inline]
pub(super) fn keep(bytes: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    append(&mut kept, bytes);
    kept
}

/// One message of a collective. Only bytes that have really arrived take memory.
#[derive(Default)]
pub(crate) struct Message {
    /// With their offsets, in that order.
    fragments: VecDeque<(u64, Vec<u8>)>,
    /// How much of the first fragment has been read.
    read: usize,
    /// Unread bytes that have arrived.
    len: usize,
    whole: bool,
}

impl Message {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Passes the next `len` bytes to `sink`, piece by piece.
    fn consume(&mut self, mut len: usize, mut sink: impl FnMut(&[u8])) -> Result<()> {
        self.len =
            self.len.checked_sub(len).ok_or_else(|| Error::Decode("a collective's message is cut short".into()))?;
        while let Some((_, first)) = self.fragments.front().filter(|_| len > 0) {
            let piece = len.min(first.len() - self.read);
            sink(&first[self.read..][..piece]);
            (self.read, len) = (self.read + piece, len - piece);
            if self.read == first.len() {
                self.fragments.pop_front();
                self.read = 0;
            }
        }
        Ok(())
    }

    /// Combines the next elements into `target`. Only one that lies across two fragments is copied first.
    pub(crate) fn fold_into(&mut self, mut target: &mut [u8], element: usize, combine: Combine<'_>) -> Result<()> {
        while !target.is_empty() {
            let ready = self.fragments.front().map_or(0, |(_, first)| first.len() - self.read).min(target.len());
            let piece = target.split_off_mut(..element.max(ready - ready % element)).expect("whole elements are left");
            match ready < element {
                true => combine(piece, &self.read(element)?),
                false => self.consume(piece.len(), |other| combine(piece, other))?,
            }
        }
        Ok(())
    }

    pub(crate) fn read_into(&mut self, mut target: &mut [u8]) -> Result<()> {
        self.consume(target.len(), |piece| {
            copy(target.split_off_mut(..piece.len()).expect("the pieces add up to the target"), piece);
        })
    }

    pub(crate) fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        if let Some((_, whole)) = self.fragments.pop_front_if(|(_, first)| self.read == 0 && first.len() == len) {
            self.len -= len;
            return Ok(whole);
        }
        let mut bytes = Vec::with_capacity(len.min(self.len));
        self.consume(len, |piece| append(&mut bytes, piece))?;
        Ok(bytes)
    }

    pub(crate) fn read_u64(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.read_into(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    }
}

/// A piece of an offer starts with its address, whose last word numbers the exchange and the piece; and then the first three fields
/// of a [`Piece`].
pub(crate) type OfferHeader = [u64; 6];

/// One message of an offer. Most offers have no other.
pub(crate) struct Piece {
    pub(crate) signature: u64,
    /// Where `data` lies in the vector. Whatever no piece has is zeros.
    pub(crate) start: usize,
    /// How many bytes follow in later pieces.
    pub(crate) left: usize,
    pub(crate) data: Vec<u8>,
}

/// The offers of signature exchanges that have arrived and have not been matched.
#[derive(Default)]
pub(crate) struct Offers(Mutex<HashMap<(Address, Pe), Piece, FixedState>>);

impl Offers {
    pub(super) fn add(&self, from: Pe, header: OfferHeader, data: &[u8]) -> Result<()> {
        let [team, number, exchange, signature, start, left] = header;
        let piece = Piece { signature, start: start as usize, left: left as usize, data: keep(data) };
        match self.0.lock().insert(([team, number, exchange], from), piece) {
            None => Ok(()),
            Some(_) => Err(Error::Decode("a collective's signature has come twice".into())),
        }
    }

    #[inline]
    pub(crate) fn take(&self, address: Address, from: Pe) -> Option<Piece> {
        let mut offers = self.0.lock();
        if offers.is_empty() { None } else { offers.remove(&(address, from)) }
    }
}

/// The messages that have arrived, or are arriving, and have not been matched.
#[derive(Default)]
pub(super) struct UnexpectedQueue(Mutex<BTreeMap<(Address, Pe), Message>>);

impl UnexpectedQueue {
    /// Returns whether the message is now whole.
    pub(super) fn add_fragment(&self, from: Pe, header: Header, body: Vec<u8>) -> Result<bool> {
        let ([team, number, ordinal, len, offset], mut messages) = (header, self.0.lock());
        let message = messages.entry(([team, number, ordinal], from)).or_default();
        message.len += body.len();
        message.whole = message.len as u64 == len;
        let place = message.fragments.binary_search_by_key(&offset, |fragment| fragment.0).err();
        let place = place.filter(|_| message.len as u64 <= len);
        let place = place.ok_or_else(|| Error::Decode("the fragments of a collective's message overlap".into()))?;
        message.fragments.insert(place, (offset, body));
        Ok(message.whole)
    }

    pub(super) fn one_way_sender(&self) -> Option<Pe> {
        self.0.lock().keys().find(|([.., ordinal], _)| *ordinal >= ONE_WAY).map(|&(_, pe)| pe)
    }

    pub(super) fn take(&self, address: Address, from: Pe) -> Option<Message> {
        let mut messages = self.0.lock();
        messages.get(&(address, from))?.whole.then(|| messages.remove(&(address, from)))?
    }
}
