//! One PE's services, and the order in which a pass of progress visits them.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Duration;

use lamellae_core::{Completion, Pe, Transport};

use crate::base::{self, Base, Channel, Mode, OnFault, Polling, Progress, Service, Site, Stream, may_wait};
use crate::collectives::Collectives;
use crate::deadlock::Deadlock;
use crate::device::Gpu;
use crate::error::ThinResult;
use crate::lifetimes::Lifetimes;
use crate::memory::Memory;
use crate::messaging::Messaging;
use crate::rendezvous::Rendezvous;
use crate::rma::Rma;
use crate::routing::Routing;
use crate::settings::Settings;
use crate::{Error, Result, codec};

/// Defines [`Runtime`] with a field for each service, and makes it a [`Service`] that passes every call on to them. A
/// service's channel is its place in the list, and it can be handed only those above it.
macro_rules! compose {
    (|$base:ident, $channel:ident| $($name:ident: $service:ty = $new:expr;)*) => {
        pub(crate) struct Runtime {
            pub(crate) $base: Arc<Base>,
            $(pub(crate) $name: $service,)*
            this: Weak<Self>,
        }

        enum Channels {
            $(#[expect(non_camel_case_types)] $name,)*
        }

        impl Runtime {
            fn compose($base: Arc<Base>) -> Result<Arc<Self>> {
                $(let $channel = Channel(Channels::$name as u8); let $name = $new;)*
                Ok(Arc::new_cyclic(|this| Self { $base, $($name,)* this: this.clone() }))
            }
        }

        impl Service for Runtime {
            fn receive(&self, from: Pe, channel: u8, mut body: &[u8]) -> Result<()> {
                $(if channel & !Channel::UNCOUNTED == Channels::$name as u8 {
                    self.$name.receive(from, codec::take(&mut body)?, body)?;
                    if channel & Channel::UNCOUNTED == 0 {
                        self.engine.count_control(-1);
                    }
                    return Ok(());
                })*
                Err(Error::Decode(format!("{channel} is no service's channel")))
            }

            #[inline]
            fn poll(&self, rt: &impl Progress, mode: Mode) -> ThinResult<bool> {
                Ok($(self.$name.poll(rt, mode)?)|*)
            }

            fn longest_sleep(&self, mode: Mode) -> Duration {
                Duration::MAX$(.min(self.$name.longest_sleep(mode)))*
            }

            fn is_at_rest(&self) -> bool {
                $(self.$name.is_at_rest())&*
            }

            #[inline]
            fn is_quiet(&self) -> bool {
                $(self.$name.is_quiet())&*
            }

            fn start_quiet(&self, stream: Option<&Stream>, done: &Completion) -> Result<()> {
                Ok(())$(.and_then(|()| self.$name.start_quiet(stream, done)))*
            }

            fn abort(&self, error: &Error) {
                $(self.$name.abort(error);)*
            }

            fn clear(&self) {
                $(self.$name.clear();)*
            }
        }
    };
}

compose! { |base, channel|
    rma: Arc<Rma> = Rma::new(&base, channel.uncounted());
    gpu: Arc<Gpu> = Gpu::new(&base, channel);
    routing: Arc<Routing> = Routing::new(&base, channel.uncounted());
    memory: Arc<Memory> = Memory::new(&base, channel, &routing);
    rendezvous: Arc<Rendezvous> = Rendezvous::new(&base, channel, &memory)?;
    lifetimes: Arc<Lifetimes> = Lifetimes::new(&base, channel, &routing, &rma, &gpu);
    collectives: Collectives = Collectives::new(&base, channel, &routing, &memory, &rendezvous, &lifetimes)?;
    messaging: Messaging = Messaging::new(&base, channel, &routing, &rendezvous, &lifetimes);
    deadlock: Deadlock = Deadlock::new(&base, channel.uncounted());
}

impl Runtime {
    pub(crate) fn new(
        transport: Arc<dyn Transport>,
        settings: Settings,
        on_fault: Option<OnFault>,
    ) -> Result<Arc<Self>> {
        let rt = Self::compose(Arc::new(Base::new(transport, settings, on_fault)?))?;
        let this = rt.this.clone();
        rt.on_abort.get_or_init(|| Box::new(move |error| this.upgrade().iter().for_each(|rt| rt.abort(error))));
        Ok(rt)
    }

    #[inline]
    pub(crate) fn share(&self) -> Arc<Self> {
        // SAFETY: `self` is borrowed from an `Arc`, to which `this` points. The copy is not counted, and is never dropped.
        Arc::clone(&ManuallyDrop::new(unsafe { Arc::from_raw(self.this.as_ptr()) }))
    }

    /// Frees what has been dropped here, and what peers have said is free, unless this is no place to run the destructors
    /// of the program's values.
    pub(crate) fn reap_if_allowed(&self) -> Result<()> {
        if may_wait() { self.lifetimes.reap(self) } else { self.check() }
    }

    /// Ends the job and breaks the cycles through the runtime. Its memory goes with the last handle.
    pub(crate) fn dismantle(&self) {
        self.fail(Error::Closed);
        self.tasks.abandon();
        self.clear();
        // What the services dropped may have woken more.
        self.tasks.abandon();
    }
}

impl Deref for Runtime {
    type Target = Base;

    #[inline(always)]
    fn deref(&self) -> &Base {
        &self.base
    }
}

impl Progress for Runtime {
    fn pass(&self, mode: Mode) -> ThinResult<bool> {
        base::pass(self, mode)
    }

    fn wait_loop(&self, mode: Mode, call: Option<(&'static str, Site)>, poll: Polling<'_>) -> ThinResult<()> {
        base::wait_loop(self, mode, call, poll)
    }

    #[inline]
    fn flush(&self) -> Result<()> {
        self.messaging.flush()
    }

    fn flush_idle(&self) -> Result<()> {
        self.lifetimes.send_owed().and_then(|()| self.flush())
    }

    fn flush_stale(&self) -> ThinResult<bool> {
        self.rma.flush()?;
        self.lifetimes.send_owed()?;
        Ok(self.messaging.flush_stale()? & self.routing.flush_stale()?)
    }

    #[inline(always)]
    fn receive_frame(&self, again: impl FnMut() -> bool) -> ThinResult<bool> {
        self.messaging.receive_frame(again)
    }

    fn takes_frames(&self) -> bool {
        self.messaging.takes_frames()
    }

    fn unacknowledged(&self) -> Vec<Pe> {
        self.rma.unacknowledged()
    }

    fn watch_for_deadlock(&self, now: Duration) {
        if let Err(error) = self.deadlock.advance(self, now, &|| self.collectives.next_of_each_team()) {
            self.fail(error);
        }
    }
}
