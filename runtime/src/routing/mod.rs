//! Routing: a small message for another host takes three hops, so that a PE has few peers on the network and fills its
//! messages to them. [`Routes`] says which way; this service bundles the messages for each next hop, and forwards those of
//! other PEs without decoding them.
//!
//! Forwarding needs only the control lane, so any wait does it, and so does the progress thread. It keeps no order, since
//! frames have sequence numbers and control messages need none.

mod credit;
mod link;
mod relay;
mod wire;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use lamellae_core::{Lane, Pe};
use parking_lot::Mutex;
use relay::Relay;
pub(crate) use wire::Cargo;
use wire::{Envelope, Kind, Message, envelope};

use crate::base::{Base, CONTROL_HEADER, Channel, Mode, Progress, Service, unknown_kind};
use crate::codec::take;
use crate::error::ThinResult;
use crate::{Error, Result};

pub(crate) struct Routing {
    base: Arc<Base>,
    /// `None` if the job does not route.
    relay: Option<Mutex<Relay>>,
    /// Copies of the relay's [`is_idle`](Relay::is_idle), negated, and its [`backlog`](Relay::backlog).
    has_work: AtomicBool,
    backlog: AtomicUsize,
}

impl Routing {
    pub(crate) fn new(base: &Arc<Base>, channel: Channel) -> Arc<Self> {
        let relay = base.routes.as_ref().map(|routes| Mutex::new(Relay::new(base, routes, channel)));
        Arc::new(Self { base: base.clone(), relay, has_work: false.into(), backlog: 0.into() })
    }

    /// If so, every message on the bulk lane is a bundle.
    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.relay.is_some()
    }

    /// What routing adds to a message's length.
    pub(crate) fn overhead(&self) -> usize {
        if self.is_on() { CONTROL_HEADER + size_of::<Envelope>() } else { 0 }
    }

    /// The bytes of this PE's own frames that wait for room.
    #[inline]
    pub(crate) fn backlog(&self) -> usize {
        self.backlog.load(Relaxed)
    }

    /// For a report: whom those are for, if there are any.
    pub(crate) fn describe_backlog(&self) -> Option<String> {
        self.relay.as_ref()?.lock().describe_backlog(&self.base)
    }

    /// How many messages this PE has carried across the network, and in how many bundles.
    pub(crate) fn carried(&self) -> Option<[u64; 2]> {
        self.relay.as_ref().map(|relay| relay.lock().carried)
    }

    fn with_relay<R>(&self, visit: impl FnOnce(&mut Relay) -> Result<R>) -> Result<R> {
        let relay = self.relay.as_ref().ok_or_else(|| Error::Decode("it is routed, and this job is not".into()));
        let relay = &mut *relay?.lock();
        let outcome = visit(relay);
        self.backlog.store(relay.backlog(), Relaxed);
        if self.has_work.load(Relaxed) == relay.is_idle() {
            self.has_work.store(!relay.is_idle(), SeqCst);
            self.base.engine.wake_progress_thread();
        }
        outcome
    }

    pub(crate) fn is_routed(&self, pe: Pe) -> bool {
        self.base.routes.as_ref().is_some_and(|routes| routes.gateways(pe).is_some())
    }

    /// Sends the concatenation of `parts` on the bulk lane, or queues it.
    #[inline(always)]
    pub(crate) fn send_frame(&self, pe: Pe, parts: [&[u8]; 2], is_direct: bool) -> ThinResult<()> {
        if self.is_on() {
            self.send_in_bundle(pe, parts, is_direct)
        } else {
            self.base.sends.send(pe, Lane::Bulk, &parts)
        }
    }

    #[inline(never)]
    fn send_in_bundle(&self, pe: Pe, parts: [&[u8]; 2], is_direct: bool) -> ThinResult<()> {
        let envelope = envelope(self.base.me, pe, parts, false);
        if is_direct || !self.is_routed(pe) {
            return self.base.sends.send(pe, Lane::Bulk, &[bytemuck::bytes_of(&envelope), parts[0], parts[1]]);
        }
        Ok(self.with_relay(|relay| relay.start(&self.base, Cargo::Frames, envelope, parts))?)
    }

    /// As [`Channel::send`], for a message that a PE may have to send to many others. If it travels as [`Cargo::Frames`],
    /// it saves bundles, but arrives only once its target takes frames.
    pub(crate) fn send_control(&self, cargo: Cargo, channel: Channel, pe: Pe, kind: u8, body: &[u8]) -> Result<()> {
        if !self.is_routed(pe) {
            return channel.send(&self.base, pe, kind, body);
        }
        channel.count(&self.base);
        let parts = [&channel.header(kind), body];
        self.with_relay(|relay| relay.start(&self.base, cargo, envelope(self.base.me, pe, parts, true), parts))
    }

    /// Passes each frame of a bundle from the bulk lane to `accept`, with its origin.
    pub(crate) fn unpack(
        &self,
        mut bundle: &[u8],
        mut accept: impl FnMut(Pe, &[u8]) -> ThinResult<()>,
    ) -> ThinResult<()> {
        let mut control = Vec::new();
        while !bundle.is_empty() {
            match Message::take(&mut bundle, self.base.pes)? {
                Message { is_control: true, whole, .. } => control.extend_from_slice(whole),
                frame => accept(frame.origin, frame.body())?,
            }
        }
        if !control.is_empty() {
            self.with_relay(|relay| {
                relay.arrived.append(&mut control);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Sends the bundles that are not full, because this PE has nothing to add for now.
    #[inline]
    pub(crate) fn flush(&self) -> Result<()> {
        if self.has_work.load(SeqCst) { self.flush_bundles() } else { Ok(()) }
    }

    /// To fail would lose them, so that ends the job.
    fn flush_bundles(&self) -> Result<()> {
        self.with_relay(|relay| relay.flush(&self.base)).map_err(|error| self.base.fail(error))
    }

    /// One tick of the progress thread. Returns whether nothing is left to do.
    pub(crate) fn flush_stale(&self) -> Result<bool> {
        self.flush()?;
        if self.has_work.load(SeqCst) && self.with_relay(|relay| relay.advance(&self.base))? {
            self.base.engine.notify();
        }
        Ok(!self.has_work.load(SeqCst))
    }

    #[inline(never)]
    fn advance(&self, rt: &impl Progress) -> Result<bool> {
        let (worked, arrived) =
            self.with_relay(|relay| Ok((relay.advance(&self.base)?, std::mem::take(&mut relay.arrived))))?;
        let mut bundle = &arrived[..];
        while !bundle.is_empty() {
            let message = Message::take(&mut bundle, self.base.pes)?;
            let mut body = message.body();
            rt.receive(message.origin, take(&mut body)?, body)?;
        }
        Ok(worked || !arrived.is_empty())
    }
}

impl Service for Routing {
    fn receive(&self, from: Pe, kind: u8, body: &[u8]) -> Result<()> {
        let &kind = Kind::ALL.get(usize::from(kind)).ok_or_else(|| unknown_kind(kind))?;
        self.with_relay(|relay| relay.receive(&self.base, from, kind, body))
    }

    #[inline]
    fn poll(&self, rt: &impl Progress, _: Mode) -> ThinResult<bool> {
        Ok(self.has_work.load(Relaxed) && self.advance(rt)?)
    }

    fn longest_sleep(&self, _: Mode) -> Duration {
        let relay = self.relay.as_ref().filter(|_| self.has_work.load(SeqCst));
        relay.map_or(Duration::MAX, |relay| relay.lock().longest_sleep(&self.base))
    }
}
