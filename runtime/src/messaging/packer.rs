//! Packing: many small requests to one object share a call for each PE, and so one handler, one handle and one reply.
//!
//! A thread's outbox has a *packer* for each object that it has lately written to, with a row of encoded requests for each
//! PE. A row joins the frame as a call when it is full, when the thread sends that PE something else, and when the packer
//! is closed. So requests keep their order among the thread's messages, though not among those to other objects.
//!
//! Short requests that own nothing can first gather in a [queue](super::queue).

use std::any::TypeId;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::Pe;

use super::frame::Frame;
use super::outbox::{Frames, Outbox, ThreadOutbox};
use super::queue::{QUEUED, Queue};
use super::rows::{Row, Rows};
use super::{Fill, Messaging, ReplyTarget};
use crate::Wire;
use crate::base::{Claimed, Progress, may_wait};
use crate::error::ThinResult;
use crate::lifetimes::{Exports, Recipients};

/// The most packers that a thread has open.
const MAX_OPEN: usize = 16;

/// How many requests a thread packs before it serves other PEs.
const BUDGET: u32 = 4096;

/// A packer stays open this many times longer than a frame, since it may be combining requests.
const LIFE: u64 = 8;

/// One that is in use stays open a tick for every so many requests that it holds back, as the next would have to gather them anew.
const HELD_PER_TICK: usize = 1024;

/// The part of a packer that knows the type of its requests.
pub(crate) trait Packing: Send + 'static {
    /// What a call starts with. Its requests follow.
    type Head: Wire;
    type Request;

    /// `check` is the wrapping sum of those that the call's requests were [pushed](Rows::push) with.
    fn head(&self, check: u64) -> Self::Head;

    /// Pushes `request`, or holds it back to combine it with others. One that no row takes is returned.
    fn add(&mut self, rows: &mut Rows, request: Self::Request) -> ThinResult<Option<Self::Request>>;

    /// The same for requests that were [queued](Messaging::enqueue), all of which it must take.
    fn add_queued(&mut self, rows: &mut Rows, queue: &mut Queue);

    /// About how many requests it is holding back.
    fn held(&self) -> usize;

    /// Pushes all that it has held back.
    fn release(&mut self, rows: &mut Rows) -> ThinResult<()>;
}

trait AnyPacking: Send {
    fn add_head(&self, service: &Messaging, frame: &mut Frame, ticket: u64, check: u64) -> ThinResult<()>;
    fn add_queued(&mut self, rows: &mut Rows, queue: &mut Queue);
    fn held(&self) -> usize;
    fn release(&mut self, rows: &mut Rows) -> ThinResult<()>;
}

impl<P: Packing> AnyPacking for P {
    fn add_head(&self, service: &Messaging, frame: &mut Frame, ticket: u64, check: u64) -> ThinResult<()> {
        frame.add(service, Some((ticket, 0)), &self.head(check))
    }

    fn add_queued(&mut self, rows: &mut Rows, queue: &mut Queue) {
        Packing::add_queued(self, rows, queue)
    }

    fn held(&self) -> usize {
        Packing::held(self)
    }

    fn release(&mut self, rows: &mut Rows) -> ThinResult<()> {
        Packing::release(self, rows)
    }
}

/// Counts the calls that have yet to be answered.
pub(crate) trait Group: Fill {
    /// Expects one more reply.
    fn join(&self);

    /// Whether somebody is waiting for those that have joined.
    fn is_awaited(&self) -> bool;
}

/// What a new packer is made of.
pub(crate) struct Opening {
    tag: u32,
    group: Arc<dyn Group>,
    packing: Box<dyn AnyPacking>,
    kind: TypeId,
}

impl Opening {
    /// `tag` is that of a call whose handler reads the head and the requests.
    pub(crate) fn new<P: Packing>(tag: u32, group: Arc<dyn Group>, packing: P) -> Self {
        Self { tag, group, packing: Box::new(packing), kind: TypeId::of::<P>() }
    }
}

/// While it is open, it counts as a call of its group, and as work that the job's end waits for.
pub(super) struct Packer {
    /// The address of the object.
    subject: usize,
    parts: Opening,
    queue: Queue,
    rows: Rows,
    /// Catches the handles in requests, and makes a call to the runtime from the program's `Hash` or `Serialize` an error.
    unsent: Exports,
    budget: u32,
    /// A PE that a full row has just gone to: one that has asked for a pause, if any has.
    crowded: Option<Pe>,
    /// The progress thread's tick when it was opened.
    opened: u64,
    /// The tick when it was last given a budget.
    used: u64,
}

impl Packer {
    /// The tick at which it is closed, if frames are shipped at `age` ticks.
    pub(super) fn due(&self, age: u64) -> u64 {
        let worth = (self.parts.packing.held() / HELD_PER_TICK) as u64;
        self.used.min(self.opened + worth) + LIFE * age
    }
}

impl Messaging {
    /// Packs a request to the object at `subject`, or returns it to be sent in a call of its own. `owner` says where it goes.
    #[inline(always)]
    pub(crate) fn pack<P: Packing>(
        &self,
        rt: &impl Progress,
        subject: usize,
        request: P::Request,
        owner: impl FnOnce(&P::Request) -> Pe,
        open: impl Fn() -> Opening,
    ) -> ThinResult<Option<P::Request>> {
        let kind = TypeId::of::<P>();
        let is_ready = |packer: &Packer| packer.subject == subject && packer.parts.kind == kind && packer.budget > 0;
        let mut outbox = self.claim_own();
        let packer = match outbox.as_mut().and_then(|outbox| outbox.packers.iter_mut().find(|packer| is_ready(packer)))
        {
            Some(packer) => packer,
            None => {
                outbox = None;
                // Moved here, the closure is built only when it is needed.
                let (index, claimed) = self.prepare_packer(rt, (subject, kind), owner(&request), &{ open })?;
                &mut outbox.insert(claimed).packers[index]
            }
        };
        let Packer { parts, rows, unsent, budget, .. } = packer;
        *budget -= 1;
        // SAFETY: its `kind` says that it is a `P`.
        let packing = unsafe { &mut *(&raw mut *parts.packing).cast::<P>() };
        let encoding = unsent.collect();
        let left = packing.add(rows, request);
        drop(encoding);
        if rows.has_full() {
            self.ship_full_rows(outbox)?;
        }
        left
    }

    /// Packs a request of a type that a [`Queue`] takes, and that is the same for every call with this `P`. If it cannot be encoded, the
    /// group fails. The rest is as for [`pack`](Self::pack), whose requests can overtake these.
    #[inline(always)]
    pub(crate) fn enqueue<P: Packing, R: Send + 'static>(
        &self,
        rt: &impl Progress,
        subject: usize,
        request: R,
        owner: impl FnOnce(&R) -> Pe,
        open: impl Fn() -> Opening,
    ) -> ThinResult<()> {
        if let Some(mut outbox) = self.claim_own()
            && let Some(packer) = outbox.packers.iter_mut().find(|packer| packer.subject == subject)
            && let Some(vacancy) = packer.queue.vacancy::<P, R>()
        {
            vacancy.fill(request);
            return Ok(());
        }
        std::hint::cold_path();
        let (index, mut outbox) = self.make_vacancy(rt, (subject, TypeId::of::<P>()), owner(&request), &{ open })?;
        let queue = &mut outbox.packers[index].queue;
        queue.prepare::<P, R>();
        queue.vacancy::<P, R>().expect("the queue is not full").fill(request);
        Ok(())
    }

    /// Finds or opens the packer, and drains its queue if that is full.
    #[inline(never)]
    fn make_vacancy(
        &self,
        rt: &impl Progress,
        (subject, kind): (usize, TypeId),
        pe: Pe,
        open: &dyn Fn() -> Opening,
    ) -> ThinResult<(usize, Claimed<'_, Outbox>)> {
        let mut outbox = self.claim("send", self.thread()?)?;
        loop {
            let Outbox { frames, packers, .. } = &mut *outbox;
            if let Some(index) = packers.iter().position(|it| it.subject == subject && it.parts.kind == kind) {
                let packer = &mut packers[index];
                if packer.queue.is_full() {
                    packer.budget = packer.budget.saturating_sub(QUEUED as u32);
                    self.catch_up_packer(packer, false)?;
                    self.add_full_rows(frames, packer)?;
                }
                if packer.budget > 0 {
                    return Ok((index, outbox));
                }
            }
            drop(outbox);
            // Handlers that run meanwhile may fill the queue again.
            (_, outbox) = self.prepare_packer(rt, (subject, kind), pe, open)?;
        }
    }

    /// Waits for room, serves other PEs, and finds or opens the packer.
    #[cold]
    #[inline(never)]
    fn prepare_packer(
        &self,
        rt: &impl Progress,
        (subject, kind): (usize, TypeId),
        pe: Pe,
        open: &dyn Fn() -> Opening,
    ) -> ThinResult<(usize, Claimed<'_, Outbox>)> {
        let (thread, is_it) = (self.thread()?, |packer: &Packer| packer.subject == subject);
        let spent =
            self.claim("send", thread)?.packers.iter().find(|it| is_it(it) && it.budget == 0).map(|it| it.crowded);
        if spent.is_some() && may_wait() {
            rt.poll_in_passing()?;
        }
        self.ensure_room(rt, spent.flatten().or(Some(pe)))?;
        spent.inspect(|_| self.bias_own());
        self.base.check()?;
        let mut outbox = self.claim("send", thread)?;
        let found = outbox.packers.iter().position(is_it);
        let may_go_on = |Opening { kind: own, group, .. }: &Opening| *own == kind && !group.is_awaited();
        let index = match found.filter(|&index| may_go_on(&outbox.packers[index].parts)) {
            Some(index) => index,
            None => {
                // Earlier requests to this object come first.
                let surplus = found.or((outbox.packers.len() == MAX_OPEN).then_some(0));
                surplus.map_or(Ok(()), |index| self.close_packer(&mut outbox, index))?;
                self.open_packer(thread, &mut outbox, subject, open())?
            }
        };
        let packer = &mut outbox.packers[index];
        assert!(packer.parts.kind == kind);
        (packer.budget, packer.crowded, packer.used) = (BUDGET, None, self.ticks.load(Relaxed));
        Ok((index, outbox))
    }

    fn open_packer(
        &self,
        thread: &ThreadOutbox,
        outbox: &mut Outbox,
        subject: usize,
        parts: Opening,
    ) -> ThinResult<usize> {
        std::mem::forget(self.admit()?);
        parts.group.join();
        let rows = outbox.spare_rows.pop().unwrap_or_else(|| Rows::new(&self.lifetimes, outbox.frames.batch));
        let (unsent, opened) = (Exports::new(&self.lifetimes, Recipients::One(self.base.me)), self.ticks.load(Relaxed));
        let (queue, budget, crowded) = (Queue::new(), 0, None);
        outbox.packers.push(Packer { subject, parts, queue, rows, unsent, budget, crowded, opened, used: opened });
        thread.unsent.store(true, Relaxed);
        self.base.engine.wake_progress_thread();
        Ok(outbox.packers.len() - 1)
    }

    #[inline(never)]
    fn ship_full_rows(&self, mut outbox: Option<Claimed<'_, Outbox>>) -> ThinResult<()> {
        let Some(Outbox { frames, packers, .. }) = outbox.as_deref_mut() else { return Ok(()) };
        packers.iter_mut().try_for_each(|packer| self.add_full_rows(frames, packer))
    }

    fn add_full_rows(&self, frames: &mut Frames, packer: &mut Packer) -> ThinResult<()> {
        while let Some(pe) = packer.rows.full.pop() {
            let paused = packer.crowded.filter(|&earlier| self.suspended.is_paused_by(Some(earlier)));
            (packer.budget, packer.crowded) = (0, paused.or(Some(pe)));
            self.add_row(frames, packer, pe)?;
        }
        if packer.budget == 0 {
            // The next request is to meet flow control, even if an earlier one has been refused by that.
            packer.queue.close_if_empty();
        }
        Ok(())
    }

    /// Makes a call of a row, unless it is empty. To fail would lose requests, so that ends the job.
    fn add_row(&self, frames: &mut Frames, packer: &mut Packer, pe: Pe) -> ThinResult<()> {
        let (Packer { parts: Opening { tag, group, packing, .. }, rows, .. }, batch) = (packer, frames.batch);
        let Row { bytes, check, .. } = &mut rows.rows[pe];
        if bytes.is_empty() {
            return Ok(());
        }
        group.join();
        let ticket = self.expect_reply(ReplyTarget::Pending(group.clone()));
        // The packer was admitted, so its calls are.
        let added = frames.open_run(self, pe, *tag, || Ok(self.follow_up())).and_then(|frame| {
            let start = frame.buffer.len();
            packing.add_head(self, frame, ticket, std::mem::take(check))?;
            frame.extend_call(self, start, bytes)?;
            frame.is_relayed |= self.ignores_pause(pe);
            if frame.is_full() { self.ship(frame, pe) } else { Ok(()) }
        });
        bytes.clear();
        bytes.shrink_to(2 * batch);
        added.map_err(|error| self.base.fail(error.into()).into())
    }

    /// Drains the queue, and then has the packing `release` what it holds, if asked. To fail or panic would lose some, so that ends the job.
    fn catch_up_packer(
        &self,
        Packer { parts: Opening { packing, group, .. }, rows, queue, unsent, .. }: &mut Packer,
        release: bool,
    ) -> ThinResult<()> {
        let _encoding = unsent.collect();
        let outcome = self.base.guard("combining or encoding requests", || {
            if !queue.is_empty() {
                packing.add_queued(rows, queue);
            }
            if release { packing.release(rows) } else { Ok(()) }
        });
        if let Some(refusal) = rows.refusal.take() {
            group.join();
            group.fill_from(Err(refusal));
        }
        outcome.and_then(|outcome| outcome).map_err(|error| self.base.fail(error.into()).into())
    }

    /// Puts all requests for `pe` in its frame, because another message is about to follow them.
    #[cold]
    pub(super) fn unpack_for(&self, Outbox { frames, packers, .. }: &mut Outbox, pe: Pe) -> ThinResult<()> {
        for packer in packers {
            self.catch_up_packer(packer, true)?;
            self.add_full_rows(frames, packer)?;
            self.add_row(frames, packer, pe)?;
        }
        Ok(())
    }

    fn close_packer(&self, Outbox { frames, packers, spare_rows }: &mut Outbox, index: usize) -> ThinResult<()> {
        let mut packer = packers.remove(index);
        let mut outcome = self.catch_up_packer(&mut packer, true);
        packer.rows.full.clear();
        while let Some(pe) = packer.rows.listed.pop() {
            packer.rows.rows[pe].is_listed = false;
            outcome = outcome.and(self.add_row(frames, &mut packer, pe));
        }
        packer.parts.group.fill_from(Ok(&[]));
        spare_rows.push(packer.rows);
        drop(packer.parts);
        self.base.engine.finish_work();
        outcome
    }

    /// Closes the packers that are old enough, when frames of `age` ticks are.
    pub(super) fn close_packers(&self, outbox: &mut Outbox, age: u64) -> ThinResult<()> {
        let now = self.ticks.load(Relaxed);
        while let Some(index) = outbox.packers.iter().position(|packer| age == 0 || now >= packer.due(age)) {
            self.close_packer(outbox, index)?;
        }
        Ok(())
    }
}
