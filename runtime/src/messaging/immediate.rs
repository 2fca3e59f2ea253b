//! Sending a blocking call, or its reply, at once and direct, because somebody is waiting for it.

use std::sync::atomic::Ordering::Acquire;

use lamellae_core::{Lane, Pe};

use super::Messaging;
use super::flow::Admission;
use super::frame::Frame;
use super::wire::{Header, NO_RUN, PREFIX, REPLY, prefix};
use crate::Wire;
use crate::base::Progress;
use crate::codec::Step;
use crate::error::ThinResult;
use crate::lifetimes::{Exports, Recipients};

/// The longest frame that is written on the stack.
const SHORT: usize = 128;

impl Messaging {
    /// Sends a record after whatever this thread has buffered for `pe`.
    #[inline(always)]
    pub(crate) fn emit_now<T: Wire>(
        &self,
        rt: &impl Progress,
        pe: Pe,
        tag: u32,
        ticket: u64,
        value: &T,
    ) -> ThinResult<()> {
        // A reply is never refused, since its call is deferred instead; and a blocking call cannot be part of a flood.
        if tag != REPLY {
            self.ensure_window(rt)?;
        }
        self.base.sends.context.prepare_send(pe, Lane::Bulk);
        // A value that owns no memory is short and holds no handle, unless its `Serialize` is unusual.
        if !std::mem::needs_drop::<T>() && self.outboxes.own().is_some_and(|own| !own.unsent.load(Acquire)) {
            let (mut frame, mut exports) = ([0; SHORT], Exports::new(&self.lifetimes, Recipients::One(pe)));
            let (head, mut room) = frame.split_at_mut(size_of::<Header>() + PREFIX);
            let (encoding, capacity) = (exports.collect(), room.len());
            let is_written = Step::Compact.take(value, &mut room);
            drop(encoding);
            if is_written && exports.is_empty() {
                let len = capacity - room.len();
                let (header, record) = head.split_at_mut(size_of::<Header>());
                header.copy_from_slice(bytemuck::bytes_of::<Header>(&[tag, 1, (PREFIX + len) as u32]));
                record.copy_from_slice(&prefix(ticket, len as u32));
                return self.ship_short(pe, tag, &frame[..size_of::<Header>() + PREFIX + len]);
            }
        }
        self.ship_with(pe, tag, &|frame| frame.add(self, Some((ticket, 0)), value))
    }

    /// The frame's receiver finishes this work.
    #[inline(always)]
    fn admit_frame(&self, tag: u32) -> ThinResult<Admission<'_>> {
        Ok(if tag == REPLY { self.base.check().map(|()| self.follow_up()) } else { self.admit() }?)
    }

    fn ship_short(&self, pe: Pe, tag: u32, frame: &[u8]) -> ThinResult<()> {
        std::mem::forget(self.admit_frame(tag)?);
        self.shipped(self.count_frame(pe, 1, frame.len()).and_then(|()| self.send_frame(pe, frame, true)))
    }

    /// A record that is alone in its frame leaves before the outbox's claim does, so nothing need list it.
    fn ship_with(&self, pe: Pe, tag: u32, add: &dyn Fn(&mut Frame) -> ThinResult<()>) -> ThinResult<()> {
        struct Unsent<'a>(&'a mut Frame);
        impl Drop for Unsent<'_> {
            fn drop(&mut self) {
                self.0.discard();
            }
        }

        let mut outbox = self.claim_own();
        let Some(frame) = outbox.as_mut().and_then(|outbox| outbox.next_frame(pe)).filter(|frame| frame.tag == NO_RUN)
        else {
            drop(outbox);
            return self.ship_after_others(pe, tag, add);
        };
        let (admission, unsent) = (self.admit_frame(tag)?, Unsent(frame));
        unsent.0.open_run(self, tag)?;
        add(unsent.0)?;
        std::mem::forget((admission, unsent));
        self.ship_by(frame, pe, true)?;
        drop(outbox);
        self.bias_own();
        Ok(())
    }

    #[inline(never)]
    fn ship_after_others(&self, pe: Pe, tag: u32, add: &dyn Fn(&mut Frame) -> ThinResult<()>) -> ThinResult<()> {
        let mut outbox = self.open_run(self.thread()?, pe, tag)?;
        add(&mut outbox.frames.each[pe])?;
        self.ship_by(&mut outbox.frames.each[pe], pe, true)?;
        drop(outbox);
        self.bias_own();
        Ok(())
    }
}
