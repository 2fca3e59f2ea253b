//! Handing a frame to the transport: eagerly, or by rendezvous if it is too long.

use lamellae_core::Pe;

use super::Messaging;
use super::frame::Frame;
use super::wire::{Header, NO_RUN, STAGED};
use crate::base::may_wait;
use crate::error::ThinResult;
use crate::observe::Flow;
use crate::rendezvous::Account;

impl Messaging {
    /// Sends a frame of a claimed outbox, unless it is empty. To fail would lose it, so that ends the job.
    #[inline(never)]
    pub(super) fn ship(&self, frame: &mut Frame, pe: Pe) -> ThinResult<()> {
        self.ship_by(frame, pe, false)
    }

    #[inline(always)]
    pub(super) fn ship_by(&self, frame: &mut Frame, pe: Pe, is_direct: bool) -> ThinResult<()> {
        if frame.tag == NO_RUN {
            return Ok(());
        }
        self.shipped(self.try_ship(frame, pe, is_direct))
    }

    #[inline(always)]
    pub(super) fn shipped(&self, outcome: ThinResult<()>) -> ThinResult<()> {
        outcome.map_err(|error| self.base.fail(error.into()))?;
        if self.base.sends.backlog() > 0 {
            self.base.engine.wake_progress_thread();
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn count_frame(&self, pe: Pe, records: u64, len: usize) -> ThinResult<()> {
        self.base.observer.count(move |tally| tally.frame(records, len));
        Ok(self.base.count(Flow::Message, pe, records, len)?)
    }

    #[inline(always)]
    fn try_ship(&self, frame: &mut Frame, pe: Pe, is_direct: bool) -> ThinResult<()> {
        let (records, len) = (frame.seal(self)?, frame.buffer.len());
        self.count_frame(pe, records, len)?;
        if std::mem::take(&mut frame.is_relayed) {
            self.suspended.relay(records, len);
        }
        if len > self.max_frame {
            return self.ship_staged(frame, pe, len);
        }
        let sent = self.send_frame(pe, frame.buffer.bytes(), is_direct);
        if self.keeps_buffers {
            frame.buffer.reset();
        } else {
            frame.buffer.release();
        }
        sent
    }

    #[inline(never)]
    fn ship_staged(&self, frame: &mut Frame, pe: Pe, len: usize) -> ThinResult<()> {
        let account = if may_wait() { Account::Waited } else { Account::Unwaited };
        // SAFETY: a buffer's bytes are written or lent.
        let rts =
            unsafe { self.rendezvous.stage(*frame.buffer.reset().expect("a long frame is staged"), len, account) };
        let header: Header = [STAGED, 1, rts.len() as u32];
        self.send_frame(pe, &[bytemuck::bytes_of(&header), &rts].concat(), true)
    }
}
