//! The bundles that wait for one next hop.

use std::collections::VecDeque;
use std::time::Duration;

use lamellae_core::Pe;

use super::wire::{Cargo, Hop, Message};
use crate::Result;

/// What a link's bundles have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Way {
    pub(super) to: Pe,
    pub(super) hop: Hop,
    pub(super) cargo: Cargo,
}

pub(super) struct Link {
    pub(super) way: Way,
    /// Bundles that take no more, oldest first, and their bytes.
    full: VecDeque<Vec<u8>>,
    pub(super) waiting: usize,
    /// The bundle that is being filled, and how many messages it has.
    open: Vec<u8>,
    count: usize,
    /// When it was opened, and whether it is to leave as soon as it can.
    pub(super) opened: Duration,
    pub(super) is_due: bool,
    /// The length of the last bundle, and whether that had several messages.
    last_len: usize,
    pub(super) is_dense: bool,
    /// How many more bytes the next hop will take. The last bundle may overdraw it.
    pub(super) credit: isize,
    /// Whether it is on the service's lists of links with an open bundle, and of those that the transport has refused.
    pub(super) is_listed: bool,
    pub(super) is_refused: bool,
}

impl Link {
    pub(super) fn new(way: Way, credit: isize) -> Self {
        let (full, waiting, open, count, opened, is_due, last_len, is_dense, is_listed, is_refused) =
            Default::default();
        Self { way, full, waiting, open, count, opened, is_due, last_len, is_dense, credit, is_listed, is_refused }
    }

    pub(super) fn is_open(&self) -> bool {
        self.count > 0
    }

    /// Adds a message, in a new bundle if the open one would grow past `size`. Returns whether it opened one.
    #[inline]
    pub(super) fn add(&mut self, parts: [&[u8]; 3], size: usize) -> bool {
        let len = parts.iter().map(|part| part.len()).sum::<usize>();
        if self.is_open() && self.open.len() + len > size {
            self.close();
        }
        if self.open.len() + len > self.open.capacity() {
            let capacity = (self.open.len() + len).max(self.last_len).next_power_of_two().min(size).max(len);
            self.open.reserve_exact(capacity - self.open.len());
        }
        parts.iter().for_each(|part| self.open.extend_from_slice(part));
        self.count += 1;
        // Another message like this one would not fit.
        if self.open.len() + len > size {
            self.close();
        }
        self.count == 1
    }

    /// The target of each message in the bundles that are full.
    pub(super) fn targets(&self, pes: usize) -> impl Iterator<Item = Pe> {
        self.full.iter().map(Vec::as_slice).flat_map(move |mut bundle| {
            std::iter::from_fn(move || Message::take(&mut bundle, pes).ok().map(|message| message.target))
        })
    }

    fn take_open(&mut self) -> Vec<u8> {
        (self.last_len, self.is_dense, self.count, self.is_due) = (self.open.len(), self.count > 1, 0, false);
        std::mem::take(&mut self.open)
    }

    fn close(&mut self) {
        let bundle = self.take_open();
        self.waiting += bundle.len();
        self.full.push_back(bundle);
    }

    /// Offers `try_send` each bundle that is due and has credit. Returns `false` if it refused one.
    pub(super) fn send(&mut self, mut try_send: impl FnMut(&[u8]) -> Result<bool>) -> Result<bool> {
        while let Some(bundle) = self.full.front().or(self.is_due.then_some(&self.open)).filter(|_| self.credit > 0) {
            if !try_send(bundle)? {
                return Ok(false);
            }
            self.credit -= bundle.len() as isize;
            match self.full.pop_front() {
                Some(mut sent) => {
                    self.waiting -= sent.len();
                    // A link that fills bundles will soon need the memory again.
                    if self.open.capacity() == 0 {
                        sent.clear();
                        self.open = sent;
                    }
                }
                None => drop(self.take_open()),
            }
        }
        Ok(true)
    }
}
