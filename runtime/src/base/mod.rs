//! What every service may hold: the PE's identity, settings and transport, the send queue, tasks and wake-ups. It knows no
//! service.

mod backoff;
mod call_site;
mod claim;
mod engine;
mod holds;
pub(crate) mod panics;
mod per_thread;
mod place;
pub(crate) mod progress_thread;
pub(crate) mod reactor;
mod registry;
mod routes;
mod send_queue;
mod service;
mod stall;
mod stream;
mod tasks;
mod threads;
mod tickets;
mod unread;
mod wait;
mod wakeup;
mod witness;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

pub(crate) use backoff::WaitPolicy;
#[cfg(feature = "raw")]
pub use call_site::named;
pub(crate) use call_site::{CallSite, Site, foreign_call, is_in_program};
pub(crate) use claim::{BiasedClaim, Claim, Claimed};
pub(crate) use engine::{Engine, RAN_HANDLERS};
pub(crate) use holds::Hold;
use lamellae_core::{Pe, Transport};
pub(crate) use panics::{catching, catching_task, panic_message, take_message};
pub(crate) use per_thread::{Cache, Cached, PerThread, forget_thread_caches, per_thread};
pub(crate) use place::{
    ENCODING, IN_ENCODER, InPool, Inside, Place, check_may_wait, in_handler, is_encoding, is_only_locked, may_wait,
    thread_mark,
};
pub(crate) use registry::{ObjectId, Registered, Registry};
pub(crate) use routes::{Routes, rails};
pub(crate) use send_queue::{CONTROL_HEADER, Channel};
pub(crate) use service::{Mode, Service, unknown_kind};
pub(crate) use stall::{Stopwatch, defer_stall, is_stall_report, list_pes, note_want};
pub(crate) use stream::{Direction, Stream};
pub(crate) use tasks::{Boxed, TaskKind};
pub(crate) use threads::{Enrolled, Others, loading_library, without_signals};
pub(crate) use tickets::Tickets;
pub(crate) use unread::Unread;
pub(crate) use wait::{LONG_SLEEP, Polling, Progress, TICK, Unwinding, pass, wait_loop};
pub(crate) use wakeup::{Event, WaitQueue, Wakeup};
pub(crate) use witness::{LOOKS, Resource, Testimony};

use crate::error::ThinResult;
use crate::observe::{Flow, Flows, Observer};
use crate::settings::Settings;
use crate::{Error, Result};

/// Hears of the error that ends the job.
pub(crate) type OnFault = Box<dyn Fn(&Error) + Send + Sync>;

/// The operations and bytes that one thread has sent to each PE.
struct Traffic(Box<[Flows<AtomicU64>]>);
per_thread!(Traffic);

pub(crate) struct Base {
    pub(crate) me: Pe,
    pub(crate) pes: usize,
    pub(crate) max_message: usize,
    pub(crate) software_rma: bool,
    /// `None` if every message goes direct.
    pub(crate) routes: Option<Routes>,
    cooperative: bool,
    /// Whether every PE on this machine has a core. Set at start-up.
    pub(crate) may_spin: AtomicBool,
    /// See [`all_mapped`](Self::all_mapped). Set at start-up.
    pub(crate) is_all_mapped: AtomicBool,
    pub(crate) settings: Settings,
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) observer: Observer,
    traffic: PerThread<Traffic>,
    pub(crate) engine: Arc<Engine>,
    /// The engine, as the waker of every thread that is blocked in a wait.
    pub(crate) waker: Waker,
    pub(crate) sends: send_queue::SendQueue,
    pub(crate) tasks: Arc<tasks::Tasks>,
    pub(crate) stalls: Arc<stall::Stalls>,
    pub(crate) witnesses: witness::Witnesses,
    pub(crate) holds: holds::Holds,
    unread: unread::UnreadErrors,
    /// What handlers and decoders are given. Only the layer that sets it knows its type.
    pub(crate) handler_context: OnceLock<Box<dyn Any + Send + Sync>>,
    /// Set after `cause`; the one flag that a fast path reads.
    ended: AtomicBool,
    cause: OnceLock<Error>,
    /// This process is a forked child of the PE.
    forked: AtomicBool,
    reporting: parking_lot::Mutex<()>,
    /// Ends the process because of an error that no call can return, and may never return itself.
    on_fault: Option<OnFault>,
    /// [Aborts](Service::abort) every service.
    pub(crate) on_abort: OnceLock<OnFault>,
}

impl Base {
    pub(crate) fn new(transport: Arc<dyn Transport>, settings: Settings, on_fault: Option<OnFault>) -> Result<Self> {
        let (me, pes, caps) = (transport.my_pe(), transport.num_pes(), transport.caps());
        claim::enable_bias();
        let engine = Arc::new(Engine::new(transport.clone()));
        Ok(Self {
            me,
            pes,
            max_message: caps.max_message,
            software_rma: caps.software_rma,
            routes: Routes::new(me, transport.hosts(), settings.routing),
            cooperative: caps.cooperative,
            may_spin: AtomicBool::new(false),
            is_all_mapped: AtomicBool::new(false),
            observer: Observer::new(me, pes, &settings),
            traffic: PerThread::default(),
            waker: engine.clone().into(),
            sends: send_queue::SendQueue::new(transport.open_context()?),
            tasks: tasks::Tasks::new(engine.clone()),
            stalls: Arc::default(),
            witnesses: witness::Witnesses::default(),
            holds: holds::Holds::default(),
            unread: unread::UnreadErrors::default(),
            handler_context: OnceLock::new(),
            ended: AtomicBool::new(false),
            cause: OnceLock::new(),
            forked: AtomicBool::new(false),
            reporting: parking_lot::Mutex::default(),
            on_fault,
            on_abort: OnceLock::new(),
            engine,
            transport,
            settings,
        })
    }

    #[inline]
    pub(crate) fn context_for_handlers(&self) -> &dyn Any {
        &**self.handler_context.get().expect("a runtime has its world from the start")
    }

    /// Whether every PE maps every other's memory, so that no put, get or atomic is ever in flight.
    #[inline]
    pub(crate) fn all_mapped(&self) -> bool {
        self.is_all_mapped.load(Relaxed)
    }

    /// The length at which a message that is being filled leaves. It is a little under half the limit, so that with a short last
    /// record it fits in the 16 KiB that libfabric's `ofi_rxm` sends in one piece.
    #[inline]
    pub(crate) fn full_message(&self) -> usize {
        self.max_message / 2 - self.max_message / 64
    }

    /// Whether `pe` is reached over a network, and not through shared memory.
    pub(crate) fn is_far(&self, pe: Pe) -> bool {
        let hosts = self.transport.hosts();
        let shares_memory = self.transport.caps().shared_memory;
        pe != self.me && !self.all_mapped() && !(shares_memory && hosts.host_of(pe) == hosts.host_of(self.me))
    }

    #[inline]
    pub(crate) fn wait_policy(&self) -> WaitPolicy {
        match (self.cooperative, self.may_spin.load(Relaxed)) {
            (true, _) => WaitPolicy::Sleep,
            (false, true) => WaitPolicy::Spin,
            (false, false) => WaitPolicy::Yield,
        }
    }

    /// Counts traffic to `pe`. Each thread has its own counters, so this needs no atomic addition.
    #[inline(always)]
    pub(crate) fn count(&self, flow: Flow, pe: Pe, operations: u64, bytes: usize) -> Result<()> {
        let traffic = self.traffic.get(self, |_| Ok(Traffic((0..self.pes).map(|_| Default::default()).collect())))?;
        if let Some(flows) = traffic.0.get(pe) {
            let counters = &flows[flow as usize];
            counters[0].store(counters[0].load(Relaxed) + operations, Relaxed);
            counters[1].store(counters[1].load(Relaxed) + bytes as u64, Relaxed);
        }
        Ok(())
    }

    /// What all threads have sent to each PE.
    pub(crate) fn traffic(&self) -> Vec<Flows<u64>> {
        let mut sums = vec![Flows::<u64>::default(); self.pes];
        for thread in self.traffic.all() {
            let (sums, counters) = (sums.as_flattened_mut().as_flattened_mut(), thread.0.as_flattened().as_flattened());
            sums.iter_mut().zip(counters).for_each(|(sum, counter)| *sum += counter.load(Relaxed));
        }
        sums
    }

    /// Runs the program's code where a panic must not unwind further.
    #[inline]
    pub(crate) fn guard<T>(&self, what: &str, body: impl FnOnce() -> T) -> ThinResult<T> {
        let panicked = |panic: Box<_>| Error::Panicked { pe: self.me, what: what.into(), message: take_message(panic) };
        catch_unwind(AssertUnwindSafe(body)).map_err(|panic| panicked(panic).into())
    }
}

/// The end of the job.
impl Base {
    /// Fails once the job has failed or finished.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.has_ended() { Err(self.ending()) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.ended.load(Acquire)
    }

    #[cold]
    pub(crate) fn ending(&self) -> Error {
        if self.is_forked() { Error::Forked } else { self.cause.get().cloned().unwrap_or(Error::Closed) }
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.forked.load(Relaxed)
    }

    /// Ends the job for a process that has just been forked, and tells nobody.
    pub(crate) fn end_in_child(&self) {
        self.forked.store(true, Relaxed);
        self.ended.store(true, Release);
    }

    /// Another thread that ends the job closes the transport, which then says only that. This gives the cause instead.
    #[cold]
    pub(crate) fn explain(&self, error: Error) -> Error {
        if error == Error::Closed { self.ending() } else { error }
    }

    /// Makes every later call fail with `error`. Returns `false` if the job had already ended.
    pub(crate) fn end(&self, error: Error) -> bool {
        let first = self.cause.set(error).is_ok();
        self.ended.store(true, Release);
        self.engine.wake_progress_thread();
        self.engine.notify();
        first
    }

    /// Ends the job because of `error`, unless it has ended already, and returns the error that it ended with. Afterwards
    /// the transport touches no buffer, and every wait fails.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        if self.is_forked() {
            return Error::Forked;
        }
        // Other threads wait for the report. If they closed the transport first, a peer could report that instead.
        let reporting = self.reporting.lock();
        if self.end(error.clone()) && error != Error::Closed {
            self.record_failure(&error.to_string());
            if let Some(on_fault) = self.on_fault.as_ref().filter(|_| !matches!(error, Error::PeerFailed { .. })) {
                on_fault(&error);
            }
        }
        drop(reporting);
        self.transport.force_shutdown();
        let error = self.ending();
        self.on_abort.get().inspect(|abort| abort(&error));
        self.stalls.wake_all();
        self.tasks.wake_pollers();
        error
    }

    /// Tells `tracing` and the timeline why this PE fails.
    #[cold]
    pub(crate) fn record_failure(&self, cause: &str) {
        self.observer.recorder().inspect(|recorder| recorder.salvage(cause));
        let pe = self.me;
        // A subscriber that panics must not keep the job from ending.
        let _ = catch_unwind(|| tracing::error!(target: "lamellae::job", pe, cause, "the job has failed"));
    }

    /// Ends the job, and leaves the report to the panic that is now unwinding.
    #[cold]
    pub(crate) fn abandon(&self, reason: String) {
        let error = Error::Panicked { pe: self.me, what: "the program".into(), message: reason };
        if !self.is_forked() && self.end(error.clone()) {
            self.record_failure(&error.to_string());
        }
        self.fail(Error::Closed);
    }
}
