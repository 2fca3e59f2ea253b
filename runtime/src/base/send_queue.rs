//! The send queue. It never blocks: what the transport has no room for waits here, as the backlog.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use lamellae_core::{Context, Lane, Pe};
use parking_lot::Mutex;

use super::Base;
use crate::Result;
use crate::error::ThinResult;

/// What a queued message costs beyond its bytes.
const OVERHEAD: usize = 64;

/// A control message starts with its channel's number and its kind.
pub(crate) const CONTROL_HEADER: usize = 2;

/// One service's share of the control lane.
#[derive(Clone, Copy)]
pub(crate) struct Channel(pub(crate) u8);

impl Channel {
    /// Set in the number of a channel whose messages deadlock detection does not count as in flight.
    pub(crate) const UNCOUNTED: u8 = 0x80;

    pub(crate) fn uncounted(self) -> Self {
        Self(self.0 | Self::UNCOUNTED)
    }

    #[inline]
    pub(crate) fn header(self, kind: u8) -> [u8; CONTROL_HEADER] {
        [self.0, kind]
    }

    /// Counts a message that is about to be sent.
    pub(crate) fn count(self, base: &Base) {
        if self.0 & Self::UNCOUNTED == 0 {
            base.engine.count_control(1);
        }
    }

    /// Sends a message to the same service on `pe`, or queues it.
    pub(crate) fn send(self, base: &Base, pe: Pe, kind: u8, body: &[u8]) -> Result<()> {
        self.count(base);
        Ok(base.sends.send(pe, Lane::Control, &[&self.header(kind), body])?)
    }
}

type Queue = VecDeque<Vec<u8>>;

pub(crate) struct SendQueue {
    pub(crate) context: Box<dyn Context>,
    backlog: Mutex<BTreeMap<(Lane, Pe), Queue>>,
    bytes: AtomicUsize,
    /// How many messages have ever left the backlog or the staging heap.
    pub(crate) drained: AtomicU64,
}

impl SendQueue {
    pub(crate) fn new(context: Box<dyn Context>) -> Self {
        Self { context, backlog: Mutex::default(), bytes: AtomicUsize::new(0), drained: AtomicU64::new(0) }
    }

    /// The size of the backlog.
    #[inline]
    pub(crate) fn backlog(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// The PEs that the backlog is for.
    pub(crate) fn congested(&self) -> Vec<Pe> {
        Vec::from_iter(BTreeSet::from_iter(self.backlog.lock().keys().map(|&(_, pe)| pe)))
    }

    #[inline(always)]
    pub(crate) fn send(&self, pe: Pe, lane: Lane, parts: &[&[u8]]) -> ThinResult<()> {
        // Overtaking the queue for this PE could starve it.
        let first = self.backlog() == 0 || !self.has_queue(pe, lane);
        if !(first && self.context.try_send(pe, lane, parts)?) {
            self.queue(pe, lane, parts);
        }
        Ok(())
    }

    #[cold]
    fn has_queue(&self, pe: Pe, lane: Lane) -> bool {
        self.backlog.lock().contains_key(&(lane, pe))
    }

    #[cold]
    fn queue(&self, pe: Pe, lane: Lane, parts: &[&[u8]]) {
        let (message, mut backlog) = (parts.concat(), self.backlog.lock());
        self.bytes.fetch_add(message.len() + OVERHEAD, Relaxed);
        backlog.entry((lane, pe)).or_default().push_back(message);
    }

    /// Sends what now has room, and returns whether there was any.
    pub(crate) fn drain(&self) -> Result<bool> {
        let Some(mut backlog) = self.backlog.try_lock() else { return Ok(false) };
        let mut sent = false;
        for (&(lane, pe), queue) in &mut *backlog {
            while let Some(message) = queue.front()
                && self.context.try_send(pe, lane, &[message])?
            {
                self.bytes.fetch_sub(message.len() + OVERHEAD, Relaxed);
                self.drained.fetch_add(1, Relaxed);
                queue.pop_front();
                sent = true;
            }
        }
        backlog.retain(|_, queue| !queue.is_empty());
        Ok(sent)
    }
}
