//! Running each sender's frames in the order that it shipped them.
//!
//! A transport may deliver messages in any order, and a staged frame takes longer to fetch than the short ones behind it.
//! So each message on the bulk lane starts with a sequence number, and one that is not due yet is held here.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use lamellae_core::Pe;

use super::wire::{STAGED, Sequence, take_run};
use super::{Messaging, Spares};
use crate::base::Claim;
use crate::error::ThinResult;
use crate::rendezvous::Arrival;
use crate::{Error, codec};

/// What a held frame costs beyond its bytes.
const OVERHEAD: usize = 64;

pub(super) struct Inbox {
    /// For each PE, the sequence number of the next frame to it.
    shipped: Box<[AtomicU32]>,
    /// Whoever claims this may run handlers of frames, so one thread does at a time.
    pub(super) queues: Claim<Queues>,
    /// The cost of the frames in the queues.
    held: AtomicUsize,
    /// Whether the holder of the claim is running handlers.
    is_running: AtomicBool,
}

pub(super) struct Queues {
    /// For each PE, the sequence number of the next frame from it.
    due: Box<[Sequence]>,
    /// Frames that overtook an earlier one in the transport.
    early: BTreeMap<(Pe, Sequence), (Origin, Vec<u8>)>,
    /// Frames that are in order, and wait for those in front. No queue is empty.
    ordered: BTreeMap<Pe, VecDeque<(Origin, Held)>>,
    pub(super) spares: Spares,
}

/// Where a frame comes from.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub(super) pe: Pe,
    /// Whether it was routed, so that its replies should be.
    pub(super) is_routed: bool,
}

enum Held {
    Eager(Vec<u8>),
    /// A staged frame that is mapped here, or has been fetched.
    Staged(Box<Arrival>),
    /// A staged frame that is being fetched.
    Arriving,
}

impl Held {
    fn cost(&self) -> usize {
        OVERHEAD + if let Self::Eager(frame) = self { frame.len() } else { 0 }
    }
}

impl Inbox {
    pub(super) fn new(pes: usize) -> Self {
        let (early, ordered, spares) = Default::default();
        let queues = Queues { due: vec![0; pes].into(), early, ordered, spares };
        let shipped = (0..pes).map(|_| AtomicU32::new(0)).collect();
        let (held, is_running) = Default::default();
        Self { shipped, queues: Claim::new(queues), held, is_running }
    }

    #[inline]
    pub(super) fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    #[inline]
    pub(super) fn is_running(&self) -> bool {
        self.is_running.load(SeqCst)
    }

    /// Runs handlers. The caller has the claim, and afterwards counts their work as finished.
    #[inline(always)]
    pub(super) fn running<R>(&self, handlers: impl FnOnce() -> R) -> R {
        self.is_running.store(true, Relaxed);
        let result = handlers();
        self.is_running.store(false, Release);
        result
    }
}

impl Messaging {
    /// Sends a frame, or the ready-to-send of a staged one, with its sequence number. One that `is_direct` is not routed.
    #[inline(always)]
    pub(super) fn send_frame(&self, pe: Pe, frame: &[u8], is_direct: bool) -> ThinResult<()> {
        let number: Sequence = self.inbox.shipped[pe].fetch_add(1, Relaxed);
        self.routing.send_frame(pe, [&number.to_le_bytes(), frame], is_direct)
    }

    /// Takes a message from the transport.
    #[inline(always)]
    pub(super) fn accept(&self, queues: &mut Queues, from: Pe, message: &[u8]) -> ThinResult<()> {
        match self.routing.is_on() {
            true => self.accept_bundle(queues, from, message),
            false => self.accept_frame(queues, Origin { pe: from, is_routed: false }, message),
        }
    }

    #[inline(never)]
    fn accept_bundle(&self, queues: &mut Queues, from: Pe, bundle: &[u8]) -> ThinResult<()> {
        self.routing.unpack(bundle, |pe, frame| self.accept_frame(queues, Origin { pe, is_routed: pe != from }, frame))
    }

    /// Runs a frame if nothing is in front of it.
    #[inline(always)]
    fn accept_frame(&self, queues: &mut Queues, from: Origin, mut frame: &[u8]) -> ThinResult<()> {
        let number: Sequence = codec::take(&mut frame)?;
        if number != queues.due[from.pe] || self.inbox.held() > 0 {
            return self.accept_among_others(queues, from, number, frame);
        }
        queues.due[from.pe] = number.wrapping_add(1);
        self.open_frame(queues, from, frame, true)
    }

    #[cold]
    fn accept_among_others(
        &self,
        queues: &mut Queues,
        origin: Origin,
        number: Sequence,
        frame: &[u8],
    ) -> ThinResult<()> {
        let from = origin.pe;
        let (held, ahead) = (&self.inbox.held, number.wrapping_sub(queues.due[from]));
        if ahead > Sequence::MAX / 2 || queues.early.contains_key(&(from, number)) {
            return Err(Error::Decode(format!("frame {number} from PE {from} came twice")).into());
        }
        if ahead > 0 {
            held.fetch_add(OVERHEAD + frame.len(), Relaxed);
            queues.early.insert((from, number), (origin, frame.to_vec()));
            return Ok(());
        }
        self.open_frame(queues, origin, frame, !queues.ordered.contains_key(&from))?;
        loop {
            queues.due[from] = queues.due[from].wrapping_add(1);
            let Some((origin, frame)) = queues.early.remove(&(from, queues.due[from])) else { return Ok(()) };
            held.fetch_sub(OVERHEAD + frame.len(), Relaxed);
            self.open_frame(queues, origin, &frame, false)?;
        }
    }

    /// Runs a frame that is in order if it `is_first` and all here, and otherwise queues it.
    #[inline(always)]
    fn open_frame(&self, queues: &mut Queues, from: Origin, frame: &[u8], is_first: bool) -> ThinResult<()> {
        match is_first && !frame.starts_with(&STAGED.to_ne_bytes()) {
            true => self.run_eager(queues, from, frame),
            false => self.fetch_or_hold(queues, from, frame, is_first),
        }
    }

    #[inline(never)]
    fn fetch_or_hold(&self, queues: &mut Queues, from: Origin, frame: &[u8], is_first: bool) -> ThinResult<()> {
        let held = match take_run(&mut { frame })? {
            (STAGED, _, rts) => match self.rendezvous.receive_ready_to_send(from.pe, None, rts)? {
                Some(arrival) if is_first => return self.run_payload(queues, from, arrival),
                Some(arrival) => Held::Staged(arrival.into()),
                None => Held::Arriving,
            },
            _ => Held::Eager(frame.to_vec()),
        };
        self.inbox.held.fetch_add(held.cost(), Relaxed);
        queues.ordered.entry(from.pe).or_default().push_back((from, held));
        Ok(())
    }

    /// Runs one held frame that nothing is in front of, if there is one.
    #[inline(never)]
    pub(super) fn run_held_frame(&self, queues: &mut Queues) -> ThinResult<bool> {
        let first = queues.ordered.iter_mut().find_map(|(&from, queue)| {
            if let Held::Arriving = queue[0].1 {
                queue[0].1 = Held::Staged(self.rendezvous.take_frame(from)?.into());
            }
            Some((queue.pop_front()?, queue.is_empty()))
        });
        let Some(((from, held), was_last)) = first else { return Ok(false) };
        if was_last {
            queues.ordered.remove(&from.pe);
        }
        self.inbox.held.fetch_sub(held.cost(), Relaxed);
        match held {
            Held::Eager(frame) => self.run_eager(queues, from, &frame)?,
            Held::Staged(arrival) => self.run_payload(queues, from, *arrival)?,
            Held::Arriving => unreachable!("it has arrived"),
        }
        Ok(true)
    }
}
