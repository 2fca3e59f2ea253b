//! Aggregation: each thread fills a frame per PE, and ships it when it is full, when the thread waits, or when the
//! progress thread finds it lying there.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use lamellae_core::Pe;

use super::Messaging;
use super::flow::Admission;
use super::frame::Frame;
use super::packer::Packer;
use super::rows::Rows;
use super::wire::{MAX_COUNT, NO_RUN, REPLY};
use crate::base::{BiasedClaim, Claimed, IN_ENCODER, Progress, is_encoding, may_wait, per_thread, reactor};
use crate::error::ThinResult;
use crate::{Error, Result, Wire};

pub(super) struct ThreadOutbox {
    /// Its place among all threads'.
    index: usize,
    outbox: BiasedClaim<Outbox>,
    /// Whether the outbox may hold something. Written under its claim.
    pub(super) unsent: AtomicBool,
    /// Nothing in it is old before this tick. It saves the progress thread a claim, which would cost the owner its bias.
    due: AtomicU64,
}
per_thread!(ThreadOutbox);

pub(super) struct Outbox {
    pub(super) frames: Frames,
    /// Oldest first.
    pub(super) packers: Vec<Packer>,
    pub(super) spare_rows: Vec<Rows>,
}

pub(super) struct Frames {
    pub(super) each: Box<[Frame]>,
    /// The PEs whose frames are `listed`, which every frame that is not empty is.
    listed: Vec<Pe>,
    /// The length of a full frame; in a job that routes, of one that is routed.
    pub(super) batch: usize,
    /// The bytes of full frames since this thread last received.
    unpolled: usize,
}

impl Outbox {
    fn new(service: &Messaging) -> Self {
        let (pes, longest) = (service.base.pes, service.longest_batch());
        let direct = |peers: usize, room: usize| (room / peers).clamp(1024, longest);
        // Routed frames share their messages, so they can be short enough for all to stay in the cache.
        let (batch, unrouted) = match &service.base.routes {
            Some(routes) => (((1 << 20) / pes).clamp(256, longest / 7), direct(routes.neighbours, 512 << 10)),
            None => (direct(pes, 8 << 20), direct(pes, 8 << 20)),
        };
        let frame = |pe| Frame::new(service, pe, if service.routing.is_routed(pe) { batch } else { unrouted });
        let each = (0..pes).map(frame).collect();
        Self {
            frames: Frames { each, listed: Vec::new(), batch, unpolled: 0 },
            packers: Vec::new(),
            spare_rows: Vec::new(),
        }
    }

    /// The frame for `pe`, if there is such a PE, and no packer holds requests that would have to go first.
    #[inline(always)]
    pub(super) fn next_frame(&mut self, pe: Pe) -> Option<&mut Frame> {
        self.frames.each.get_mut(pe).filter(|_| self.packers.is_empty())
    }

    fn is_empty(&self) -> bool {
        self.frames.listed.is_empty() && self.packers.is_empty()
    }
}

impl Frames {
    /// The frame for `pe`, with a run of `tag` open. `admit` is called if it was empty.
    #[inline(always)]
    pub(super) fn open_run<'s>(
        &mut self,
        service: &'s Messaging,
        pe: Pe,
        tag: u32,
        admit: impl FnOnce() -> Result<Admission<'s>>,
    ) -> ThinResult<&mut Frame> {
        let (was, frame) = (self.each[pe].tag, &mut self.each[pe]);
        let admission = if was == NO_RUN { Some(admit()?) } else { None };
        if was != tag {
            frame.open_run(service, tag)?;
        }
        if let Some(admission) = admission {
            frame.opened = service.ticks.load(Relaxed);
            self.listed.extend((!std::mem::replace(&mut frame.listed, true)).then_some(pe));
            // The frame's receiver finishes this work.
            std::mem::forget(admission);
        }
        Ok(frame)
    }
}

impl Messaging {
    /// A [full message](crate::base::Base::full_message), so that the record that fills a frame seldom pushes it into staging.
    /// Every record has a byte, so no run gets too many.
    fn longest_batch(&self) -> usize {
        self.base.full_message().min(MAX_COUNT as usize)
    }

    #[inline(always)]
    pub(super) fn thread(&self) -> Result<&ThreadOutbox> {
        let new = |index| {
            Ok(ThreadOutbox { index, outbox: BiasedClaim::new(Outbox::new(self)), unsent: false.into(), due: 0.into() })
        };
        // Tokio moves a task from one worker to another at any await, and its messages must keep their order.
        self.outboxes.get_or_common(&self.base, new, reactor::is_one_of_several_workers)
    }

    /// This thread's outbox, if that is to be had at once.
    #[inline(always)]
    pub(super) fn claim_own(&self) -> Option<Claimed<'_, Outbox>> {
        // SAFETY: a thread has one outbox, and no other thread has that.
        self.outboxes.own().and_then(|thread| unsafe { thread.outbox.try_claim_as_owner() })
    }

    /// For a thread that is likely to go on sending.
    #[inline(always)]
    pub(super) fn bias_own(&self) {
        // SAFETY: as in `claim_own`.
        self.outboxes.own().inspect(|thread| unsafe { thread.outbox.bias() });
    }

    /// Adds a record to this thread's frame for `pe`, which may be any number. See [`Frame::add`].
    #[inline(always)]
    pub(crate) fn emit<T: Wire>(
        &self,
        rt: &impl Progress,
        pe: Pe,
        tag: u32,
        prefix: Option<(u64, u32)>,
        value: &T,
    ) -> ThinResult<()> {
        if prefix.is_some() {
            return self.emit_any(rt, pe, tag, prefix, value);
        }
        if let Some(mut outbox) = self.claim_own()
            && let Some(frame) = outbox.next_frame(pe)
            && frame.extend(tag, value)
        {
            return Ok(());
        }
        self.emit_apart(rt, pe, tag, value)
    }

    #[inline(never)]
    fn emit_apart<T: Wire>(&self, rt: &impl Progress, pe: Pe, tag: u32, value: &T) -> ThinResult<()> {
        self.emit_any(rt, pe, tag, None, value)
    }

    #[inline(always)]
    fn emit_any<T: Wire>(
        &self,
        rt: &impl Progress,
        pe: Pe,
        tag: u32,
        prefix: Option<(u64, u32)>,
        value: &T,
    ) -> ThinResult<()> {
        let mut outbox = self.claim_own();
        let frame = match outbox.as_mut().and_then(|outbox| outbox.next_frame(pe)) {
            Some(frame) if frame.tag == tag => frame,
            // Flow control lets a frame in as a whole, but not for a reply, which it never refuses.
            Some(frame) if frame.tag != NO_RUN && frame.tag != REPLY => frame.change_run(self, tag).map(|()| frame)?,
            _ => {
                outbox = None;
                &mut outbox.insert(self.open_run_apart(rt, pe, tag)?).frames.each[pe]
            }
        };
        let start = frame.buffer.len();
        frame.add(self, prefix, value)?;
        if frame.is_full() {
            return self.ship_full(rt, outbox, pe);
        }
        frame.allow_extension(start);
        if frame.count == 1 {
            self.base.engine.wake_progress_thread();
        }
        Ok(())
    }

    #[inline]
    pub(super) fn claim<'t>(&self, call: &'static str, thread: &'t ThreadOutbox) -> ThinResult<Claimed<'t, Outbox>> {
        // The encoder is the only place where this thread runs the user's code while it holds an outbox.
        if is_encoding() {
            Err(Error::WouldDeadlock { call, place: IN_ENCODER }.into())
        } else {
            let is_own = self.outboxes.own().is_some_and(|own| std::ptr::eq(own, thread));
            // SAFETY: a thread has one outbox, and no other thread has that.
            let own = is_own.then(|| unsafe { thread.outbox.try_claim_as_owner() });
            Ok(own.flatten().unwrap_or_else(|| thread.outbox.claim()))
        }
    }

    /// Keeps the code out of a loop of sends.
    #[inline(never)]
    fn open_run_apart(&self, rt: &impl Progress, pe: Pe, tag: u32) -> ThinResult<Claimed<'_, Outbox>> {
        if pe >= self.base.pes {
            return Err(Error::InvalidPe { pe, size: self.base.pes }.into());
        }
        let thread = self.thread()?;
        if tag == REPLY {
            return self.open_run(thread, pe, tag);
        }
        self.ensure_room(rt, Some(pe))?;
        let mut outbox = self.open_run(thread, pe, tag)?;
        outbox.frames.each[pe].is_relayed |= self.ignores_pause(pe);
        Ok(outbox)
    }

    /// Once it has added a record, the caller ships the frame, or wakes the progress thread to do so.
    #[inline(always)]
    pub(super) fn open_run<'t>(&self, thread: &'t ThreadOutbox, pe: Pe, tag: u32) -> ThinResult<Claimed<'t, Outbox>> {
        self.base.check()?;
        let mut outbox = self.claim("send", thread)?;
        if !outbox.packers.is_empty() && tag != REPLY {
            self.unpack_for(&mut outbox, pe)?;
        }
        outbox.frames.open_run(self, pe, tag, || self.admit())?;
        thread.unsent.store(true, Relaxed);
        thread.due.store(0, Relaxed);
        Ok(outbox)
    }

    /// Ships a full frame. A thread that only ever sends receives here, about as much as it sends.
    #[inline(never)]
    fn ship_full(&self, rt: &impl Progress, mut outbox: Option<Claimed<'_, Outbox>>, pe: Pe) -> ThinResult<()> {
        let Some(Outbox { frames: Frames { each, batch, unpolled, .. }, .. }) = outbox.as_deref_mut() else {
            return Ok(());
        };
        *unpolled += each[pe].buffer.len().max(*batch);
        self.ship(&mut each[pe], pe)?;
        let is_time = *unpolled >= self.longest_batch();
        *unpolled = if is_time { 0 } else { *unpolled };
        drop(outbox);
        self.bias_own();
        if is_time && may_wait() {
            rt.poll_in_passing()?;
        }
        Ok(())
    }

    /// Ships the frames that were opened at least `age` ticks ago, and returns whether that was all of them.
    fn ship_older(&self, thread: &ThreadOutbox, outbox: &mut Outbox, age: u64) -> ThinResult<bool> {
        let (mut result, now) = (self.close_packers(outbox, age), self.ticks.load(Relaxed));
        outbox.frames.listed.retain(|&pe| {
            let frame = &mut outbox.frames.each[pe];
            if result.is_ok() && now.saturating_sub(frame.opened) >= age {
                result = self.ship(frame, pe);
            }
            frame.listed = frame.tag != NO_RUN;
            frame.listed
        });
        thread.unsent.store(!outbox.is_empty(), Release);
        let due = outbox.packers.iter().map(|packer| packer.due(age)).min();
        thread.due.store(due.filter(|_| outbox.frames.listed.is_empty()).unwrap_or(0), Relaxed);
        result.map(|()| outbox.is_empty())
    }

    /// Ships this thread's frames.
    #[inline]
    pub(crate) fn flush(&self) -> Result<()> {
        let thread = self.thread()?;
        if thread.unsent.load(Relaxed) {
            self.flush_thread(thread)?;
        }
        self.routing.flush()
    }

    fn flush_thread(&self, thread: &ThreadOutbox) -> ThinResult<()> {
        self.ship_older(thread, &mut *self.claim("flush", thread)?, 0).map(drop)
    }

    /// Ships the frames of every thread.
    pub(crate) fn flush_all(&self) -> Result<()> {
        let threads = self.outboxes.all();
        threads.iter().filter(|thread| thread.unsent.load(SeqCst)).try_for_each(|thread| self.flush_thread(thread))?;
        self.routing.flush()
    }

    /// Ships the frames of every other thread, so that what this one sends next comes after them.
    pub(crate) fn flush_others(&self) -> Result<()> {
        let (own, threads) = (self.thread()?.index, self.outboxes.all());
        let mut others = threads.iter().filter(|thread| thread.index != own && thread.unsent.load(SeqCst));
        others.try_for_each(|thread| Ok(self.flush_thread(thread)?))
    }

    /// Keeps the messages of a task in order. Call it before each poll: if the task has moved, this ships what it left
    /// with its `last` thread.
    #[inline]
    pub(crate) fn follow_task(&self, last: &mut Option<usize>) {
        let Ok(here) = self.thread().map(|thread| thread.index) else { return };
        if let Some(left) = last.replace(here).filter(|&left| left != here) {
            // A failure has ended the job.
            let _ = self.flush_outbox(left);
        }
    }

    /// The number of this thread's outbox, if that may hold something, and several calls await their replies. Then more are likely.
    pub(crate) fn filling_outbox(&self) -> Result<Option<usize>> {
        let thread = self.thread()?;
        Ok((thread.unsent.load(Relaxed) && self.calls.claim().len() > 1).then_some(thread.index))
    }

    /// Ships the frames of the outbox with this number.
    pub(crate) fn flush_outbox(&self, index: usize) -> Result<()> {
        let thread = self.outboxes.at(index);
        Ok(if thread.unsent.load(SeqCst) { self.flush_thread(&thread) } else { Ok(()) }?)
    }

    /// Empties the outboxes after the job has ended, so that no send finds an open run, and no frame or call holds a handle.
    pub(super) fn discard_outboxes(&self) {
        for thread in self.outboxes.all() {
            let old = thread.outbox.try_claim().map(|mut outbox| std::mem::replace(&mut *outbox, Outbox::new(self)));
            drop(old);
        }
    }

    /// One tick of the progress thread: ships frames that have lain for a while, and returns whether none is left.
    pub(crate) fn flush_stale(&self) -> ThinResult<bool> {
        let now = self.ticks.fetch_add(1, SeqCst) + 1;
        // With many PEs, each frame takes longer to fill.
        let (age, mut all_sent) =
            ((1 + self.base.pes as u64 / 256).min(if self.routing.is_on() { 8 } else { u64::MAX }), true);
        for thread in self.outboxes.all().iter().filter(|thread| thread.unsent.load(SeqCst)) {
            let outbox = (now >= thread.due.load(Relaxed)).then(|| thread.outbox.try_claim()).flatten();
            all_sent &= outbox.map_or(Ok(false), |mut outbox| self.ship_older(thread, &mut outbox, age))?;
        }
        Ok(all_sent)
    }
}
