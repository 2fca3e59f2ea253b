//! Taking frames off the bulk lane, and deciding when not to.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use lamellae_core::Lane;

use super::inbox::{Origin, Queues};
use super::table::{self, Dispatcher, Entry, Run};
use super::wire::{REPLY, handler_of, take_run, take_table};
use super::{Fault, Messaging};
use crate::Error;
use crate::base::{Base, Inside, LONG_SLEEP, Place, TICK, reactor, take_message};
use crate::error::{Thin, ThinResult};
use crate::lifetimes::Imports;
use crate::observe::Kind;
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
    /// Its handlers have queued more than its [ceiling](Throttle::ceiling), although it has paused its senders. It takes a frame
    /// only every [`TICK`], so that PEs that are congested with each other's messages cannot deadlock.
    Congested,
    /// It has tasks to run first. It takes a frame only every [`LONG_SLEEP`], in case they spin until a message comes.
    Busy,
}

/// What a PE that is not [`Intake::Open`] remembers.
#[derive(Default)]
pub(super) struct Throttle {
    /// What its handlers may queue before it is congested, if that is over an eighth of the backlog limit. It rises while the queue
    /// stands still, because a search whose frontier is in the queues can go on only by making them longer.
    ceiling: AtomicUsize,
    /// How many messages had left the queue when it last took a frame.
    drained: AtomicU64,
    /// When it last took a frame, in nanoseconds.
    time: AtomicU64,
}

impl Messaging {
    #[inline]
    fn intake(&self) -> Intake {
        match () {
            () if self.base.tasks.ready() >= READY_TASKS => Intake::Busy,
            () if self.queued() > self.base.settings.backlog_limit / 8 && self.is_over_ceiling() => Intake::Congested,
            () => Intake::Open,
        }
    }

    /// The ceiling comes down again with the queue.
    #[cold]
    fn is_over_ceiling(&self) -> bool {
        let queued = self.queued();
        queued > self.throttle.ceiling.fetch_min(2 * queued, Relaxed)
    }

    /// Whether a PE that is not [`Intake::Open`] may take a frame now. If so, it is counted as taken.
    #[cold]
    fn take_credit(&self, intake: Intake) -> bool {
        let (Throttle { ceiling, drained, time }, now) = (&self.throttle, self.base.transport.now().as_nanos() as u64);
        let period = if intake == Intake::Busy { LONG_SLEEP } else { TICK };
        if now.saturating_sub(time.load(Relaxed)) < period.as_nanos() as u64 {
            return false;
        }
        time.store(now, Relaxed);
        let (queued, limit, left) = (self.queued(), self.flow.handler_limit, self.base.sends.drained.load(Relaxed));
        // A peer that is congested too takes one message in a tick.
        if left - drained.swap(left, Relaxed) > 1 {
            ceiling.update(Relaxed, Relaxed, |ceiling| ceiling - ceiling / 2048);
        } else {
            // Near the limit it rises slowly, which gives a peer that has stopped some seconds to come back.
            let step = if queued < limit / 2 { queued / 128 } else { limit.saturating_sub(queued) / 2048 };
            ceiling.fetch_max(queued + step, Relaxed);
        }
        true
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
        let (from, _inside) = (origin.pe, Inside::new(Place::Handler));
        let imports = Imports::new(&self.lifetimes, from, take_table(&mut frame)?)?;
        imports.lend(
            #[inline(always)]
            move || {
                let mut has_handled = false;
                loop {
                    let mut rest = frame;
                    (frame, has_handled) = match take_run(&mut rest)? {
                        (REPLY, _, records) => self.receive_replies(from, records).map(|()| (rest, has_handled))?,
                        _ => (reactor::for_handlers(|| self.run_handlers(queues, origin, frame))?, true),
                    };
                    if frame.is_empty() {
                        return if has_handled { self.pause_if_full(from) } else { Ok(()) };
                    }
                }
            },
        )
    }

    /// Runs the sends and calls at the start of `frame`, and returns what follows them. Where types take turns a run is one
    /// message, so all that runs have in common is done here, once, and not in the code that each type has.
    #[inline(never)]
    fn run_handlers<'f>(&self, queues: &Queues, origin: Origin, mut frame: &'f [u8]) -> ThinResult<&'f [u8]> {
        let (Origin { pe: from, is_routed }, base, entries) = (origin, &*self.base, table::entries());
        let (context, spares, has_workers) = (base.context_for_handlers(), &queues.spares, base.settings.workers > 0);
        let mut run = Run { context, spares, from, has_workers, is_last: false, count: 0, records: &[] };
        let (watch, recorder) = (base.stalls.watch_handlers(), base.observer.recorder());
        let mut dispatcher = Dispatcher::default();
        while !frame.is_empty() {
            let (mut rest, tag);
            rest = frame;
            (tag, run.count, run.records) = take_run(&mut rest)?;
            let Some(id) = handler_of(tag) else { return if tag == REPLY { Ok(frame) } else { Err(no_handler(tag)) } };
            let entry = entries.get(id as usize).ok_or_else(|| no_handler(tag))?;
            (frame, run.is_last) = (rest, rest.is_empty() && !is_routed);
            watch.begin(&entry.name);
            let handle = || match recorder {
                None => dispatcher.call(entry, &run),
                Some(_) => run_observed(base, entry, &run),
            };
            catch_unwind(AssertUnwindSafe(handle)).unwrap_or_else(|panic| Err(blame(base, entry, panic)))?;
        }
        Ok(frame)
    }
}

#[cold]
fn no_handler(tag: u32) -> Thin {
    Error::Decode(format!("this binary has no handler for tag {tag}")).into()
}

#[cold]
fn run_observed(base: &Base, entry: &Entry, run: &Run<'_>) -> ThinResult<()> {
    let _span = base.observer.span(Kind::Handler, (entry.name)(), Some(run.from), run.count as usize);
    (entry.handle)(run)
}

#[cold]
fn blame(base: &Base, entry: &Entry, panic: Box<dyn Any + Send>) -> Thin {
    Fault::Panicked(take_message(panic)).into_error(base.me, (entry.name)()).into()
}
