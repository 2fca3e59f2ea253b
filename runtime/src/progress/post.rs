//! Sending without ever blocking: what the transport has no room for waits in the backlog.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use lamellae_core::{Context, Lane, Pe};
use parking_lot::Mutex;

use crate::Result;
use crate::error::ThinResult;

/// What a queued message costs beyond its bytes.
const OVERHEAD: usize = 64;

/// The first byte of a message on the control lane.
#[derive(Clone, Copy)]
pub(crate) enum Control {
    /// A fragment of a collective's message.
    Letter,
    /// The sender has finished its program, and will make no more collective calls on a team.
    Leaving,
    /// Handles that the sender no longer holds.
    Repay,
    /// Objects that no PE holds any more.
    Free,
    /// The receiver has read a parcel.
    Unstage,
    /// An atomic operation for the owner to perform.
    Atomic,
    /// Its result.
    Fetched,
    /// A request for GPU memory that the sender does not map, or its answer.
    Device,
    /// Whether the receiver has reached a collective that has stalled, or the answer.
    Roll,
    /// The notice of a long fragment of a collective's message.
    Parcel,
    /// A short put.
    Put,
    /// Short puts that are visible.
    Landed,
}

impl Control {
    pub(crate) const ALL: [Self; 12] = [
        Self::Letter,
        Self::Leaving,
        Self::Repay,
        Self::Free,
        Self::Unstage,
        Self::Atomic,
        Self::Fetched,
        Self::Device,
        Self::Roll,
        Self::Parcel,
        Self::Put,
        Self::Landed,
    ];
}

type Queue = VecDeque<Vec<u8>>;

pub(crate) struct Post {
    pub(crate) context: Box<dyn Context>,
    backlog: Mutex<BTreeMap<(Lane, Pe), Queue>>,
    bytes: AtomicUsize,
    /// How many messages have ever left the backlog or the staging heap.
    pub(crate) drained: AtomicU64,
}

impl Post {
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

    #[inline]
    pub(crate) fn send(&self, pe: Pe, lane: Lane, parts: &[&[u8]]) -> ThinResult<()> {
        // Overtaking the queue for this PE could starve it.
        let first = self.backlog() == 0 || !self.backlog.lock().contains_key(&(lane, pe));
        if !(first && self.context.try_send(pe, lane, parts)?) {
            self.queue(pe, lane, parts.concat());
        }
        Ok(())
    }

    pub(crate) fn control(&self, pe: Pe, kind: Control, body: &[u8]) -> Result<()> {
        Ok(self.send(pe, Lane::Control, &[&[kind as u8], body])?)
    }

    #[cold]
    fn queue(&self, pe: Pe, lane: Lane, message: Vec<u8>) {
        let mut backlog = self.backlog.lock();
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
