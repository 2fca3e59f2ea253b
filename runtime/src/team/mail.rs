//! The messages that collectives are made of, which travel in fragments: on the control lane, or as parcels.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use lamellae_core::{Combine, Pe};
use parking_lot::Mutex;

use crate::codec::take;
use crate::{Error, Result};

/// The team, the number of the collective, and how many letters its sender had sent this PE in that collective.
pub(super) type Address = [u64; 3];

/// A fragment starts with the address, the letter's length and the fragment's offset.
pub(super) type Header = [u64; 5];

/// One message of a collective. Only bytes that have really arrived take memory.
#[derive(Default)]
pub(super) struct Letter {
    /// With their offsets, in that order.
    fragments: VecDeque<(u64, Vec<u8>)>,
    /// How much of the first fragment has been read.
    read: usize,
    /// Unread bytes that have arrived.
    len: usize,
    whole: bool,
}

impl Letter {
    pub(super) fn len(&self) -> usize {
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
    pub(super) fn fold_into(&mut self, mut target: &mut [u8], element: usize, combine: Combine<'_>) -> Result<()> {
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

    pub(super) fn read_into(&mut self, mut target: &mut [u8]) -> Result<()> {
        self.consume(target.len(), |piece| {
            target.split_off_mut(..piece.len()).expect("the pieces add up to the target").copy_from_slice(piece);
        })
    }

    pub(super) fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        if let Some((_, whole)) = self.fragments.pop_front_if(|(_, first)| self.read == 0 && first.len() == len) {
            self.len -= len;
            return Ok(whole);
        }
        let mut bytes = Vec::with_capacity(len.min(self.len));
        self.consume(len, |piece| bytes.extend_from_slice(piece))?;
        Ok(bytes)
    }

    pub(super) fn read_u64(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.read_into(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    }
}

/// The letters that have arrived and are not yet collected.
#[derive(Default)]
pub(crate) struct Mailbox {
    letters: Mutex<BTreeMap<(Address, Pe), Letter>>,
    /// For each team that a member has finished with: how many collectives that member made, and who it is.
    leavers: Mutex<BTreeMap<u64, (u64, Pe)>>,
    has_leavers: AtomicBool,
}

impl Mailbox {
    pub(crate) fn add_fragment(&self, from: Pe, header: Header, body: Vec<u8>) -> Result<()> {
        let [team, number, ordinal, len, offset] = header;
        let mut letters = self.letters.lock();
        let letter = letters.entry(([team, number, ordinal], from)).or_default();
        letter.len += body.len();
        letter.whole = letter.len as u64 == len;
        let place = letter.fragments.binary_search_by_key(&offset, |fragment| fragment.0).err();
        let place = place.filter(|_| letter.len as u64 <= len);
        let place = place.ok_or_else(|| Error::Decode("the fragments of a collective's message overlap".into()))?;
        letter.fragments.insert(place, (offset, body));
        Ok(())
    }

    pub(super) fn collect(&self, address: Address, from: Pe) -> Option<Letter> {
        let mut letters = self.letters.lock();
        letters.get(&(address, from))?.whole.then(|| letters.remove(&(address, from)))?
    }

    pub(crate) fn receive_leaving(&self, from: Pe, mut body: &[u8]) -> Result<()> {
        let [team, made] = take::<[u64; 2]>(&mut body)?;
        self.leavers.lock().entry(team).and_modify(|first| *first = (*first).min((made, from))).or_insert((made, from));
        self.has_leavers.store(true, Release);
        Ok(())
    }

    /// A member that has finished its program without making this collective of this team.
    #[inline]
    pub(super) fn leaver(&self, team: u64, number: u64) -> Option<Pe> {
        let first = self.has_leavers.load(Acquire).then(|| self.leavers.lock().get(&team).copied())??;
        (first.0 <= number).then_some(first.1)
    }
}
