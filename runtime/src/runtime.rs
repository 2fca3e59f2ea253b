//! One PE's state, and the pass of progress that routes what arrives to the layer that it is for.

use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use lamellae_core::{Lane, Pe, Transport};

use crate::am::{Ams, Sequence};
use crate::context::ContextPool;
use crate::error::{Thin, ThinResult};
use crate::gpu::Gpu;
use crate::heap::Heap;
use crate::members::Members;
use crate::objects::Objects;
use crate::observe::{Flow, Observer};
use crate::progress::{
    Control, Engine, Mode, Patience, Post, RAN_HANDLERS, Stalls, Tasks, UnreadErrors, may_wait, take_message,
    thread_mark,
};
use crate::region::{Courier, Emulation};
use crate::settings::Settings;
use crate::staging::Staging;
use crate::team::{Mailbox, RollCalls, TeamState};
use crate::threads::Threads;
use crate::{Error, Result, Team, World, codec};

/// Ends the job at once because of an error that no call can return, and may never return itself.
pub(crate) type OnFault = Box<dyn Fn(&Error) + Send + Sync>;

pub(crate) struct Runtime {
    /// Unique in the process, and not zero.
    pub(crate) id: u64,
    pub(crate) me: Pe,
    pub(crate) pes: usize,
    pub(crate) max_message: usize,
    /// The longest frame that fits in a message.
    pub(crate) max_frame: usize,
    pub(crate) software_rma: bool,
    pub(crate) has_workers: bool,
    pub(crate) observer: Observer,
    pub(crate) settings: Settings,
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) engine: Arc<Engine>,
    /// The engine, as the waker of every thread that waits.
    pub(crate) waker: Waker,
    /// Whether every PE on this machine has a core.
    pub(crate) may_spin: AtomicBool,
    cooperative: bool,
    pub(crate) post: Post,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) stalls: Arc<Stalls>,
    pub(crate) unread: UnreadErrors,
    pub(crate) threads: Threads,
    /// The mark of the thread that runs the program.
    pub(crate) home_thread: usize,
    pub(crate) contexts: ContextPool,
    pub(crate) one_sided: Arc<Heap>,
    pub(crate) objects: Objects,
    pub(crate) staging: Staging,
    pub(crate) ams: Ams,
    pub(crate) mail: Mailbox,
    pub(crate) roll_calls: RollCalls,
    pub(crate) world_team: TeamState,
    pub(crate) teams_proposed: AtomicU64,
    pub(crate) emulation: Emulation,
    pub(crate) courier: Courier,
    pub(crate) gpu: Gpu,
    on_fault: Option<OnFault>,
    reporting: parking_lot::Mutex<()>,
    /// A world to lend to handlers. Its `Arc` points to this runtime, and is not counted.
    world: OnceLock<ManuallyDrop<World>>,
}

impl Runtime {
    pub(crate) fn new(
        transport: Arc<dyn Transport>,
        settings: Settings,
        on_fault: Option<OnFault>,
    ) -> Result<Arc<Self>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let (me, pes, caps) = (transport.my_pe(), transport.num_pes(), transport.caps());
        let everyone = Members::new((0..pes).collect(), me).ok_or(Error::InvalidPe { pe: me, size: pes })?;
        let engine = Arc::new(Engine::new(transport.clone()));
        let rt = Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            me,
            pes,
            max_message: caps.max_message,
            max_frame: caps.max_message - size_of::<Sequence>(),
            software_rma: caps.software_rma,
            has_workers: settings.workers > 0,
            observer: Observer::new(me, pes, &settings),
            waker: engine.clone().into(),
            may_spin: AtomicBool::new(false),
            cooperative: caps.cooperative,
            post: Post::new(transport.open_context()?),
            tasks: Tasks::new(engine.clone()),
            stalls: Arc::default(),
            unread: UnreadErrors::default(),
            threads: Threads::default(),
            home_thread: thread_mark(),
            contexts: ContextPool::default(),
            one_sided: Heap::new(settings.heap_size),
            objects: Objects::new(engine.clone()),
            staging: Staging::new(),
            ams: Ams::new(pes),
            mail: Mailbox::default(),
            roll_calls: RollCalls::default(),
            world_team: TeamState::new(0, everyone, &*transport, &settings),
            teams_proposed: AtomicU64::new(0),
            emulation: Emulation::default(),
            courier: Courier::default(),
            gpu: Gpu::default(),
            world: OnceLock::new(),
            on_fault,
            reporting: parking_lot::Mutex::default(),
            engine,
            transport,
            settings,
        });
        // SAFETY: the pointer is from a live `Arc`. This second `Arc` is never dropped, and is reached only through the
        // runtime, by somebody who holds a counted one.
        let uncounted = unsafe { Arc::from_raw(Arc::as_ptr(&rt)) };
        let _ = rt.world.set(ManuallyDrop::new(World(Team { rt: uncounted, part: None })));
        Ok(rt)
    }

    #[inline]
    pub(crate) fn world(&self) -> &World {
        self.world.get().expect("a runtime has its world from the start")
    }

    #[inline]
    pub(crate) fn share(&self) -> Arc<Self> {
        self.world().rt.clone()
    }

    /// Whether every PE maps every other's memory, so that no put, get or atomic is ever in flight.
    #[inline]
    pub(crate) fn all_mapped(&self) -> bool {
        self.world_team.mapped.load(Relaxed)
    }

    /// Whether `pe` is reached over a network, and not through shared memory.
    pub(crate) fn is_far(&self, pe: Pe) -> bool {
        let hosts = self.transport.hosts();
        let shares_memory = self.transport.caps().shared_memory;
        pe != self.me && !self.all_mapped() && !(shares_memory && hosts.host_of(pe) == hosts.host_of(self.me))
    }

    #[inline]
    pub(crate) fn patience(&self) -> Patience {
        match (self.cooperative, self.may_spin.load(Relaxed)) {
            (true, _) => Patience::Sleep,
            (false, true) => Patience::Spin,
            (false, false) => Patience::Yield,
        }
    }

    /// Counts a message of a collective.
    pub(crate) fn count_message(&self, pe: Pe, len: usize) -> Result<()> {
        self.thread().map(|thread| thread.count(Flow::Letter, pe, 1, len))
    }

    /// One pass by a thread that is waiting. When there is nothing else to do, it sends what its handlers have buffered.
    #[inline]
    pub(crate) fn progress(&self, mode: Mode) -> ThinResult<bool> {
        let worked = self.pass(mode)?;
        if !worked && mode == Mode::Handlers {
            self.flush()?;
        }
        Ok(worked)
    }

    /// A few passes by a thread that is busy sending, which leave its half-full frames alone.
    pub(crate) fn poll_in_passing(&self) -> Result<()> {
        self.engine.note(RAN_HANDLERS);
        for _ in 0..4 {
            if !self.pass(Mode::Handlers)? {
                break;
            }
        }
        Ok(())
    }

    /// One pass, with handlers if they may run here.
    pub(crate) fn poll(&self) -> Result<bool> {
        if !may_wait() {
            return Ok(self.pass(Mode::Transport)?);
        }
        self.engine.note(RAN_HANDLERS);
        self.flush()?;
        Ok(self.progress(Mode::Handlers)?)
    }

    /// Frees what has been dropped here, and what peers have said is free.
    pub(crate) fn reap(&self) -> Result<()> {
        self.pass(Mode::Transport)?;
        let mut waited = false;
        loop {
            while self.objects.has_chores() && self.do_chores().map_err(|error| self.fail(error))? {}
            // Waiting once is enough for what was dropped before this call, and other threads may go on dropping.
            let Some(done) = self.objects.parked_on_host().filter(|_| !waited) else { return Ok(()) };
            waited = self.settle("freeing a region", &done).map(|_| true)?;
        }
    }

    /// The same, unless this is no place to run the destructors of the program's values.
    pub(crate) fn reap_if_allowed(&self) -> Result<()> {
        if may_wait() { self.reap() } else { self.engine.check() }
    }

    /// Whether a pass would find work that no message announces.
    pub(crate) fn has_local_work(&self) -> bool {
        self.tasks.ready() > 0 || self.objects.has_chores()
    }

    /// Any error ends the job, because it belongs to no call.
    #[inline]
    pub(crate) fn pass(&self, mode: Mode) -> ThinResult<bool> {
        self.engine.check()?;
        let worked = self.try_pass(mode).map_err(|error| self.fail(error.into()))?;
        if worked {
            self.engine.notify();
        }
        Ok(worked)
    }

    /// The part of a pass that is worth repeating quickly. With every PE mapped, that is to look for a frame.
    #[inline]
    pub(crate) fn brief_pass(&self, mode: Mode) -> ThinResult<bool> {
        if mode == Mode::Transport || !self.all_mapped() {
            return self.pass(mode);
        }
        let worked = self.receive_frame().map_err(|error| self.fail(error.into()))?;
        if worked {
            self.engine.notify();
        }
        Ok(worked)
    }

    #[inline]
    fn try_pass(&self, mode: Mode) -> ThinResult<bool> {
        if self.courier.owes() {
            self.answer_puts()?;
        }
        let mut worked = self.transport.poll()? | self.gpu.poll(self)?;
        if self.post.backlog() > 0 {
            worked |= self.post.drain()?;
        }
        for _ in 0..64 {
            let mut routed = Ok(());
            if !self.post.context.try_receive(Lane::Control, &mut |from, message| {
                routed = self.route(from, message).map_err(Thin::from)
            })? {
                break;
            }
            worked = routed.map(|()| true)?;
        }
        if self.has_arrivals() {
            worked |= self.advance_arrivals(|from, header, bytes| self.mail.add_fragment(from, header, bytes))?;
        }
        if mode == Mode::Handlers {
            worked |= self.receive_frame()?;
            if self.objects.has_chores() {
                worked |= self.do_chores()?;
            }
            match self.tasks.ready() {
                0 => {}
                // A task catches its own panics, but not those of the destructors that run when it ends.
                ready => worked |= self.guard("a task", || self.tasks.run(ready.min(64)))?,
            }
            if self.tasks.has_pollers() {
                // Looking is not work: if it finds something, a task finishes or a message follows.
                self.guard("a task", || self.tasks.run_pollers())?;
            }
        }
        Ok(worked)
    }

    /// Handles a control message. Nothing here waits or runs the program's code.
    fn route(&self, from: Pe, mut body: &[u8]) -> Result<()> {
        let kind = codec::take::<u8>(&mut body)?;
        match *Control::ALL
            .get(usize::from(kind))
            .ok_or_else(|| Error::Decode(format!("{kind} is no kind of message")))?
        {
            Control::Letter => self.mail.add_fragment(from, codec::take(&mut body)?, body.to_vec()),
            Control::Parcel => self.receive_notice(from, Some(codec::take(&mut body)?), body).map(drop),
            Control::Put => self.serve_put(from, body),
            Control::Landed => self.courier.receive(body),
            Control::Leaving => self.mail.receive_leaving(from, body),
            kind @ (Control::Repay | Control::Free) => self.objects.receive(kind, body),
            Control::Roll => self.receive_roll_call(from, body),
            Control::Unstage => self.unstage(body),
            Control::Atomic => self.serve_atomic(from, body),
            Control::Fetched => self.emulation.receive(body),
            Control::Device => self.gpu.receive(self, from, body),
        }
    }

    /// Runs the program's code where a panic must not unwind further.
    #[inline]
    pub(crate) fn guard<T>(&self, what: &str, body: impl FnOnce() -> T) -> ThinResult<T> {
        let panicked = |panic: Box<_>| Error::Panicked { pe: self.me, what: what.into(), message: take_message(panic) };
        catch_unwind(AssertUnwindSafe(body)).map_err(|panic| panicked(panic).into())
    }

    /// Ends the job because of `error`, unless it has ended already, and returns the error that it ended with. Afterwards
    /// the transport touches no buffer, and every wait fails.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        if self.engine.is_forked() {
            return Error::Forked;
        }
        // Other threads wait for the report. If they closed the transport first, a peer could report that instead.
        let reporting = self.reporting.lock();
        if self.engine.end(error.clone()) && error != Error::Closed {
            self.record_failure(&error.to_string());
            if let Some(on_fault) = self.on_fault.as_ref().filter(|_| !matches!(error, Error::PeerFailed { .. })) {
                on_fault(&error);
            }
        }
        drop(reporting);
        self.transport.force_shutdown();
        let error = self.engine.ending();
        self.fail_calls(&error);
        self.emulation.abandon();
        self.courier.abandon();
        self.gpu.abandon();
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
        if self.engine.is_forked() {
            return;
        }
        let error = Error::Panicked { pe: self.me, what: "the program".into(), message: reason };
        if self.engine.end(error.clone()) {
            self.record_failure(&error.to_string());
        }
        self.fail(Error::Closed);
    }

    /// Ends the job and breaks the cycles through the runtime. Its memory goes with the last handle.
    pub(crate) fn dismantle(&self) {
        self.fail(Error::Closed);
        self.tasks.abandon();
        self.discard_outboxes();
        self.objects.clear();
        [&self.world_team.heap, &self.one_sided, &self.staging.heap].into_iter().for_each(|heap| heap.clear());
    }
}
