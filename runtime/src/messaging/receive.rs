//! Taking frames off the bulk lane, and deciding when not to.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::Lane;

use super::Messaging;
use super::inbox::{Origin, Queues};
use super::table::{self, Entry, Run};
use super::wire::{CALL, Header, REPLY, TABLE, handler_of, take_run};
use crate::Error;
use crate::base::{Inside, LONG_SLEEP, Place, TICK, reactor};
use crate::error::{Thin, ThinResult};
use crate::lifetimes::Imports;
use crate::rendezvous::Arrival;

/// A PE with this many tasks that are ready to run is [`Intake::Busy`].
const READY_TASKS: usize = 1024;

/// A PE takes new frames as a congested one does while those that wait for earlier ones cost more than this.
const HELD_BYTES: usize = 32 << 20;

/// The most frames that are searched for deeper calls before deferred handlers start.
const LOOK_AHEAD: usize = 64;

/// How readily a PE takes frames. One that is left in the transport holds its sender back.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Intake {
    /// It takes every frame.
    Open,
    /// Its handlers have queued an eighth of the backlog limit, although it has paused its senders. It takes one frame for each message that leaves its send queue. It also
    /// takes one every [`TICK`], so that PEs that are congested with each other's messages cannot deadlock.
    Congested,
    /// It has tasks to run first. It takes a frame only every [`LONG_SLEEP`], in case they spin until a message comes.
    Busy,
}

/// What a PE that is not [`Intake::Open`] remembers.
#[derive(Default)]
pub(super) struct Throttle {
    /// How many of the messages that have left its send queue it has taken a frame for.
    spent: AtomicU64,
    /// When it last took a frame, in nanoseconds.
    time: AtomicU64,
}

/// The kind, id and handler of a run of sends or calls.
#[inline(always)]
fn find_handler(tag: u32) -> ThinResult<(u32, u32, Entry)> {
    #[cold]
    fn unknown(tag: u32) -> Thin {
        Error::Decode(format!("this binary has no handler for tag {tag}")).into()
    }

    handler_of(tag).and_then(|(kind, id)| Some((kind, id, table::find(id)?))).ok_or_else(|| unknown(tag))
}

/// Checks the whole of a frame's structure before any of it runs, and returns its table of objects.
#[inline(never)]
fn inspect(mut frame: &[u8]) -> ThinResult<&[u8]> {
    let mut objects = &[][..];
    while !frame.is_empty() {
        match take_run(&mut frame)? {
            (REPLY, ..) => {}
            (TABLE, _, table) if frame.is_empty() && !table.is_empty() => objects = table,
            (tag, ..) => _ = find_handler(tag)?,
        }
    }
    Ok(objects)
}

impl Messaging {
    #[inline]
    fn intake(&self) -> Intake {
        match () {
            () if self.base.tasks.ready() >= READY_TASKS => Intake::Busy,
            () if self.queued() > self.base.settings.backlog_limit / 8 => Intake::Congested,
            () => Intake::Open,
        }
    }

    /// Whether a PE that is not [`Intake::Open`] may take a frame now. If so, it is counted as taken.
    #[cold]
    fn take_credit(&self, intake: Intake) -> bool {
        let Throttle { spent, time } = &self.throttle;
        let (now, earned) = (self.base.transport.now().as_nanos() as u64, self.base.sends.drained.load(Relaxed));
        // Only the latest credits count.
        let used = spent.load(Relaxed).max(earned.saturating_sub(8));
        let (has_credit, period) = if intake == Intake::Busy { (false, LONG_SLEEP) } else { (used < earned, TICK) };
        let may_take = has_credit || now.saturating_sub(time.load(Relaxed)) >= period.as_nanos() as u64;
        if may_take {
            spent.store(earned.min(used + 1), Relaxed);
            time.store(now, Relaxed);
        }
        may_take
    }

    /// Whether a frame that arrived now would be taken at once.
    pub(crate) fn takes_frames(&self) -> bool {
        self.intake() == Intake::Open && !self.inbox.is_running() && self.inbox.held() <= HELD_BYTES
    }

    /// Starts deferred handlers, or handles one frame if this PE can take it. Returns whether it did either. While no
    /// frame has come, it asks whether to look `again`.
    #[inline(always)]
    pub(crate) fn receive_frame(&self, again: impl FnMut() -> bool) -> ThinResult<bool> {
        let Some(mut queues) = self.inbox.queues.try_claim() else { return Ok(false) };
        if self.deferred.is_empty() { self.take_frame(&mut queues, again) } else { self.catch_up(&mut queues) }
    }

    #[cold]
    fn catch_up(&self, queues: &mut Queues) -> ThinResult<bool> {
        // Deeper calls should go first, and they are in frames that have yet to be taken.
        let mut taken = 0;
        while taken < LOOK_AHEAD && self.deferred.can_be_overtaken() && self.take_frame(queues, || false)? {
            taken += 1;
        }
        Ok(self.start_deferred()? || taken > 0 || self.take_frame(queues, || false)?)
    }

    #[inline(always)]
    fn take_frame(&self, queues: &mut Queues, mut again: impl FnMut() -> bool) -> ThinResult<bool> {
        let intake = self.intake();
        if intake != Intake::Open && !self.take_credit(intake) {
            return Ok(false);
        }
        if self.inbox.held() > 0 {
            if self.run_held_frame(queues)? {
                return Ok(true);
            }
            if self.inbox.held() > HELD_BYTES && intake == Intake::Open && !self.take_credit(Intake::Congested) {
                return Ok(false);
            }
        }
        let mut handled = Ok(());
        let mut accept = |from, message: &[u8]| handled = self.accept(queues, from, message);
        while !self.base.sends.context.try_receive(Lane::Bulk, &mut accept)? {
            if !again() {
                return Ok(false);
            }
        }
        handled.map(|()| true)
    }

    #[inline(always)]
    pub(super) fn run_eager(&self, queues: &Queues, from: Origin, frame: &[u8]) -> ThinResult<()> {
        self.inbox
            .running(
                #[inline(always)]
                || self.run_frame(queues, from, frame),
            )
            .map(|()| self.base.engine.finish_work())
    }

    #[inline(never)]
    pub(super) fn run_payload(&self, queues: &Queues, from: Origin, arrival: Arrival) -> ThinResult<()> {
        let run = |frame: &[u8]| self.inbox.running(|| self.run_frame(queues, from, frame));
        arrival.read(&self.rendezvous, run).map(|()| self.base.engine.finish_work())
    }

    #[inline(always)]
    fn run_frame(&self, queues: &Queues, origin: Origin, mut frame: &[u8]) -> ThinResult<()> {
        let (Origin { pe: from, is_routed }, _inside) = (origin, Inside::new(Place::Handler));
        let (whole, mut run) = (frame, take_run(&mut frame)?);
        // A frame of one run has no table, and nothing behind that run to check first.
        let table = if frame.is_empty() { &[] } else { inspect(whole)? };
        let tail = if table.is_empty() { 0 } else { size_of::<Header>() + table.len() };
        Imports::new(&self.lifetimes, from, table)?.lend(
            #[inline(always)]
            || {
                let mut has_handled = false;
                loop {
                    let (tag, count, records) = run;
                    if tag == REPLY {
                        self.receive_replies(from, records)?;
                    } else {
                        let (kind, id, entry) = find_handler(tag)?;
                        let (wants_reply, is_last) = (kind == CALL, frame.len() == tail && !is_routed);
                        let spare = &queues.spares[id as usize % queues.spares.len()];
                        let run = Run { base: &self.base, from, wants_reply, is_last, count, records, spare };
                        has_handled = reactor::for_handlers(|| entry(&run)).map(|()| true)?;
                    }
                    if frame.len() <= tail {
                        return if has_handled { self.pause_if_full(from) } else { Ok(()) };
                    }
                    run = take_run(&mut frame)?;
                }
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::super::wire::{SEND, STAGED, tag};
    use super::*;

    fn run(tag: u32, count: u32, len: u32, records: &[u8]) -> Vec<u8> {
        [bytemuck::cast_slice(&[tag, count, len]), records].concat()
    }

    #[test]
    fn a_damaged_frame_is_refused_whole() {
        let good = run(REPLY, 0, 0, &[]);
        assert_eq!(inspect(&[&good[..], &run(TABLE, 0, 2, &[7, 8])].concat()), Ok(&[7, 8][..]));
        for bad in [
            good[..11].to_vec(),
            run(REPLY, 1, u32::MAX, &[0; 8]),
            run(REPLY, u32::MAX, 0, &[]),
            run(tag(SEND, 1 << 29), 1, 0, &[]),
            run(STAGED, 1, 0, &[]),
            [run(TABLE, 0, 0, &[]), good.clone()].concat(),
        ] {
            assert!(
                matches!(inspect(&[&good[..], &bad].concat()).map_err(Error::from), Err(Error::Decode(_))),
                "{bad:?}"
            );
        }
    }
}
