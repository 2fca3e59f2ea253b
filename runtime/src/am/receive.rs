//! Taking frames off the bulk lane, and deciding when not to.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::{Lane, Pe};

use super::handler::Run;
use super::table;
use super::wire::{CALL, Header, REPLY, TABLE, handler_of, take_run};
use crate::Error;
use crate::error::ThinResult;
use crate::objects::Imports;
use crate::progress::{DOZE, Duty, Inside, Place, STEP, reactor};
use crate::runtime::Runtime;
use crate::staging::{Account, Arrival};

/// Hardly a frame is taken while this many tasks are ready to run.
const READY_TASKS: usize = 1024;

/// A PE is congested when this many handlers are suspended, or when its handlers have staged this many bytes.
const LIVE_TASKS: usize = 1 << 16;
const STAGED_BYTES: usize = 8 << 20;

/// Frames are taken as by a congested PE while those that wait for their turn cost more than this.
const HELD_BYTES: usize = 32 << 20;

/// When a congested PE last took a frame: how many messages had left its backlog, and the time in nanoseconds.
#[derive(Default)]
pub(super) struct Throttle {
    drained: AtomicU64,
    time: AtomicU64,
}

/// Checks the whole of a frame's structure before any of it runs, and returns its table of objects.
#[inline(always)]
fn inspect(mut frame: &[u8]) -> ThinResult<&[u8]> {
    let mut objects = &[][..];
    while !frame.is_empty() {
        match take_run(&mut frame)? {
            (REPLY, ..) => {}
            (TABLE, _, table) if frame.is_empty() => objects = table,
            (tag, ..) if handler_of(tag).and_then(|(_, id)| table::find(id)).is_some() => {}
            (tag, ..) => return Err(Error::Decode(format!("this binary has no handler for tag {tag}")).into()),
        }
    }
    Ok(objects)
}

impl Runtime {
    /// Whether handlers are piling up work faster than it gets done.
    #[inline]
    pub(crate) fn is_congested(&self) -> bool {
        let share = self.settings.backlog_limit / 8;
        self.post.backlog() > share.min(1 << 20)
            || self.staging.unread(Account::Unwaited) > share.min(STAGED_BYTES)
            || self.tasks.live(Duty::Work) > LIVE_TASKS
    }

    /// A congested PE takes a frame for each message that it gets rid of, which pushes back on its senders. It also takes
    /// one every so often regardless, so that PEs that are congested with each other's messages cannot deadlock. One that
    /// `is_busy` with tasks takes only those, and rarely, in case the tasks are spinning until a message comes.
    #[cold]
    fn has_earned_a_frame(&self, is_busy: bool) -> bool {
        let Throttle { drained, time } = &self.ams.throttle;
        let (now, total) = (self.transport.now().as_nanos() as u64, self.post.drained.load(Relaxed));
        // What was earned long ago does not count.
        let spent = drained.load(Relaxed).max(total.saturating_sub(8));
        let patience = if is_busy { DOZE } else { STEP };
        let earned = spent < total && !is_busy || now.saturating_sub(time.load(Relaxed)) >= patience.as_nanos() as u64;
        if earned {
            drained.store(total.min(spent + 1), Relaxed);
            time.store(now, Relaxed);
        }
        earned
    }

    /// Whether a frame that arrived now would be taken at once.
    pub(crate) fn takes_frames(&self) -> bool {
        !(self.is_congested() || self.ams.inbox.is_running() || self.ams.inbox.held() > HELD_BYTES)
    }

    /// Whether messages wait here, to be started when no event may say so.
    pub(crate) fn holds_messages(&self) -> bool {
        self.ams.inbox.held() > 0 || !self.ams.line.is_empty()
    }

    /// Handles one frame, if one has arrived and this PE can take it.
    #[inline]
    pub(crate) fn receive_frame(&self) -> ThinResult<bool> {
        let inbox = &self.ams.inbox;
        let Some(mut queues) = inbox.queues.try_claim() else { return Ok(false) };
        if !self.ams.line.is_empty() && self.advance_line()? {
            return Ok(true);
        }
        let is_busy = self.tasks.ready() >= READY_TASKS;
        let is_throttled = is_busy || self.is_congested();
        if is_throttled && !self.has_earned_a_frame(is_busy) {
            return Ok(false);
        }
        if inbox.held() > 0 {
            if self.run_held_frame(&mut queues)? {
                return Ok(true);
            }
            if inbox.held() > HELD_BYTES && !is_throttled && !self.has_earned_a_frame(false) {
                return Ok(false);
            }
        }
        let mut handled = Ok(());
        let mut accept = |from, message: &[u8]| handled = self.accept_frame(&mut queues, from, message);
        let received = self.post.context.try_receive(Lane::Bulk, &mut accept)?;
        handled.map(|()| received)
    }

    #[inline]
    pub(super) fn run_eager(&self, from: Pe, frame: &[u8]) -> ThinResult<()> {
        self.ams.inbox.running(|| self.run_frame(from, frame)).map(|()| self.engine.finish_work())
    }

    #[inline(never)]
    pub(super) fn run_parcel(&self, arrival: Arrival) -> ThinResult<()> {
        let from = arrival.sender();
        let run = |frame: &[u8]| self.ams.inbox.running(|| self.run_frame(from, frame));
        arrival.read(self, run).map(|()| self.engine.finish_work())
    }

    #[inline]
    fn run_frame(&self, from: Pe, mut frame: &[u8]) -> ThinResult<()> {
        let (table, _inside) = (inspect(frame)?, Inside::new(Place::Handler));
        let tail = if table.is_empty() { 0 } else { size_of::<Header>() + table.len() };
        Imports::new(self, from, table)?.lend(|| {
            while !frame.is_empty() {
                let (tag, count, records) = take_run(&mut frame)?;
                if tag == REPLY {
                    self.receive_replies(from, records)?;
                } else if let Some((kind, id)) = handler_of(tag)
                    && let Some(entry) = table::find(id)
                {
                    let (wants_reply, is_last) = (kind == CALL, frame.len() == tail);
                    reactor::for_handlers(|| entry(&mut Run { rt: self, from, wants_reply, is_last, count, records }))?;
                }
            }
            Ok(())
        })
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
