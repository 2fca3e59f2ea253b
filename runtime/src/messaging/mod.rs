//! The protocol of active messages: aggregation into frames, their order, calls and replies, and flow control. What a
//! handler is, and how it runs, is in `am`.

mod calls;
mod copier;
mod deferred;
mod flow;
mod frame;
mod immediate;
mod inbox;
mod outbox;
mod packer;
mod queue;
mod receive;
mod rows;
mod ship;
mod spares;
mod suspended;
pub(crate) use spares::Spares;
pub(crate) mod table;
pub(crate) mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

pub(crate) use calls::{Fault, Fill, ReplyTarget, decode_reply};
pub(crate) use deferred::{AtDepth, Deferred};
use lamellae_core::Pe;
pub(crate) use packer::{Group, Opening, Packing};
pub(crate) use queue::{Drain, QUEUED, Queue};
pub(crate) use rows::{Pushed, Rows};

use crate::base::{Base, Channel, Claim, Mode, PerThread, Progress, Service, TICK, Tickets};
use crate::error::ThinResult;
use crate::lifetimes::Lifetimes;
use crate::rendezvous::Rendezvous;
use crate::routing::Routing;
use crate::{Error, Result};

pub(crate) struct Messaging {
    base: Arc<Base>,
    channel: Channel,
    routing: Arc<Routing>,
    rendezvous: Arc<Rendezvous>,
    lifetimes: Arc<Lifetimes>,
    /// The longest frame that is sent eagerly.
    max_frame: usize,
    /// Whether a frame keeps its memory when it is shipped. With very many PEs, most would lie idle.
    keeps_buffers: bool,
    outboxes: PerThread<outbox::ThreadOutbox>,
    /// The progress thread's ticks, by which frames age.
    ticks: AtomicU64,
    calls: Claim<Tickets<ReplyTarget>>,
    inbox: inbox::Inbox,
    deferred: deferred::Queue,
    throttle: receive::Throttle,
    flow: flow::FlowControl,
    suspended: suspended::Suspended,
    /// The world's current collective is a quiesce.
    pub(crate) quiescing: AtomicBool,
}

impl Messaging {
    pub(crate) fn new(
        base: &Arc<Base>,
        channel: Channel,
        routing: &Arc<Routing>,
        rendezvous: &Arc<Rendezvous>,
        lifetimes: &Arc<Lifetimes>,
    ) -> Self {
        Self {
            base: base.clone(),
            channel,
            routing: routing.clone(),
            rendezvous: rendezvous.clone(),
            lifetimes: lifetimes.clone(),
            max_frame: base.max_message - size_of::<wire::Sequence>() - routing.overhead(),
            keeps_buffers: base.pes < 1024,
            outboxes: PerThread::default(),
            ticks: AtomicU64::new(0),
            calls: Claim::default(),
            inbox: inbox::Inbox::new(base.pes),
            deferred: deferred::Queue::default(),
            throttle: receive::Throttle::default(),
            flow: flow::FlowControl::new(base),
            suspended: suspended::Suspended::new(base),
            quiescing: AtomicBool::new(false),
        }
    }
}

impl Service for Messaging {
    fn receive(&self, from: Pe, kind: u8, body: &[u8]) -> Result<()> {
        self.suspended.receive(from, kind, body)
    }

    #[inline]
    fn poll(&self, _: &impl Progress, mode: Mode) -> ThinResult<bool> {
        if self.suspended.has_paused_any() {
            self.resume_senders_if_due()?;
        }
        Ok(mode == Mode::Handlers && self.receive_frame(|| false)?)
    }

    /// No event says when a frame or handler that is held back may start, or a sender may go on.
    fn longest_sleep(&self, mode: Mode) -> Duration {
        match mode == Mode::Handlers && (self.inbox.held() > 0 || !self.deferred.is_empty()) {
            true => TICK,
            false if self.suspended.has_paused_any() => 10 * TICK,
            false => Duration::MAX,
        }
    }

    fn abort(&self, error: &Error) {
        self.fail_calls(error);
    }

    fn clear(&self) {
        self.deferred.clear();
        self.discard_outboxes();
    }
}
