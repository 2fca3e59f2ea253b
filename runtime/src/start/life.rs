//! One PE's life on an open transport: setting up, running the program, and leaving with the others.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use lamellae_core::Transport;

use super::cores::Cores;
use super::identity::build_identity;
use super::{fork, record};
use crate::base::{OnFault, Progress, TaskKind, Wakeup, progress_thread, reactor, thread_mark, without_signals};
use crate::memory::Shape;
use crate::runtime::Runtime;
use crate::settings::Settings;
use crate::team::{Call, CollectiveOp};
use crate::{Error, LogLevel, Result, World};

/// How a PE went wrong.
pub(super) enum Cause<E> {
    Error(E),
    Panic(Box<dyn Any + Send>),
}

pub(super) struct Failure<E> {
    pub(super) cause: Cause<E>,
    pub(super) blame: Blame,
}

/// Whose failure it is. Of several, the least is the one to report.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Blame {
    Own,
    /// The transport has failed, perhaps only because another PE did.
    Unclear,
    Peer,
}

impl Blame {
    fn of(error: &Error) -> Self {
        match error {
            Error::PeerFailed { .. } => Self::Peer,
            Error::Transport(lamellae_core::Error::Backend { .. }) => Self::Unclear,
            _ => Self::Own,
        }
    }
}

impl<E: From<Error>> From<Error> for Failure<E> {
    fn from(error: Error) -> Self {
        Self { blame: Blame::of(&error), cause: Cause::Error(error.into()) }
    }
}

/// One PE's runtime, from its start to its end, whether those are calls or surround a closure.
pub(super) struct Life {
    pub(super) world: World,
    threads: Vec<JoinHandle<()>>,
}

impl Life {
    pub(super) fn new(transport: Arc<dyn Transport>, settings: Settings, on_fault: Option<OnFault>) -> Result<Self> {
        transport.warning().inspect(|warning| settings.log.log(LogLevel::Warn, warning));
        let rt = Runtime::new(transport.clone(), settings, on_fault).inspect_err(|_| transport.force_shutdown())?;
        keep_freed_buffers();
        fork::watch(&rt.base);
        Ok(Self { world: World::new(rt), threads: Vec::new() })
    }

    /// Collective.
    pub(super) fn set_up(&mut self) -> Result<()> {
        let rt = &self.world.rt;
        reactor::start()?;
        self.threads = without_signals(|| progress_thread::start(rt))?;
        self.world.run("start-up", async |coll| set_up(coll).await)?;
        let (pe, pes, backend) = (rt.me, rt.pes, rt.transport.name());
        let (hosts, spins) = (rt.transport.hosts().num_hosts(), rt.may_spin.load(Relaxed));
        tracing::info!(target: "lamellae::job", pe, pes, hosts, backend, spins, "the PE has started");
        Ok(())
    }

    /// Ends the job in good order. Collective.
    pub(super) fn leave(&mut self) -> Result<()> {
        let (rt, pe) = (&self.world.rt, self.world.rt.me);
        tracing::debug!(target: "lamellae::job", pe, "the program has returned");
        wait_for_the_end(&self.world)?;
        record::publish(&self.world)?;
        log_heaps(rt);
        log_routing(rt);
        rt.gpu.log_use();
        if !rt.end(Error::Closed) {
            return Err(rt.ending());
        }
        // Everything has finished, so no thread can be stuck in a handler.
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        rt.transport.shutdown()?;
        tracing::info!(target: "lamellae::job", pe, "the PE has shut down");
        Ok(())
    }

    /// Records that this PE has failed, and finds out whether another did first.
    pub(super) fn judge<E>(&self, cause: Cause<E>) -> Failure<E> {
        let rt = &self.world.rt;
        // The call that failed may have heard of a peer's death before the runtime did.
        let ending = rt.check().and_then(|()| Ok(rt.transport.poll()?));
        // `fail` has recorded whatever ended the job.
        if !rt.has_ended() {
            let own = if let Cause::Panic(_) = cause { "the program panicked" } else { "an error was returned" };
            rt.record_failure(&ending.as_ref().err().map_or(own.into(), Error::to_string));
        }
        Failure { cause, blame: ending.as_ref().err().map_or(Blame::Own, Blame::of) }
    }

    /// Runs `main` between the start and the end. If it fails, `report` hears of it before the peers do.
    pub(super) fn run<T, E: From<Error>>(
        mut self,
        main: impl FnOnce(&World) -> Result<T, E>,
        report: &dyn Fn(&Failure<E>),
    ) -> Result<T, Failure<E>> {
        let rt = self.world.rt.clone();
        rt.rma.home_thread.store(thread_mark(), Relaxed);
        let program = || {
            self.set_up()?;
            let value = reactor::for_program(|| main(&self.world))?;
            if rt.is_forked() {
                fork::exit_child::<E>(rt.me, None);
            }
            self.leave()?;
            if let leaked @ 1.. = rt.memory.region_bytes.load(Relaxed) {
                let warning = format!("PE {} leaked {leaked} bytes: a region's handle was never dropped", rt.me);
                rt.settings.log.log(LogLevel::Warn, &warning);
            }
            Ok(value)
        };
        let outcome =
            catch_unwind(AssertUnwindSafe(program)).map_err(Cause::Panic).and_then(|it| it.map_err(Cause::Error));
        let judge = |cause| if rt.is_forked() { fork::exit_child(rt.me, Some(&cause)) } else { self.judge(cause) };
        outcome.map_err(judge).inspect_err(report)
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        if self.world.rt.is_forked() {
            // Its memory and connections are the parent's.
            return std::mem::forget(self.world.clone());
        }
        self.world.rt.dismantle();
    }
}

/// Runs `main` as one PE. See [`Life::run`].
pub(super) fn live<T, E: From<Error>>(
    transport: Arc<dyn Transport>,
    settings: Settings,
    on_fault: Option<OnFault>,
    main: impl FnOnce(&World) -> Result<T, E>,
) -> Result<T, Failure<E>> {
    Life::new(transport, settings, on_fault)?.run(main, &|_| ())
}

/// glibc starts by giving free memory back to the kernel as soon as it has 128 KiB, so each large message would fault its
/// buffers in again. Once it has seen a large block freed, it keeps twice that much, unless the user has tuned it.
fn keep_freed_buffers() {
    let mut untouched = Vec::<u8>::new();
    let _ = untouched.try_reserve(4 << 20);
    std::hint::black_box(untouched);
}

/// Fails unless every PE has the same executable, and the same values of the settings that they act on together.
async fn agree_on_settings(coll: &mut CollectiveOp<'_>) -> Result<()> {
    let (rt, call) = (coll.rt, Call::new("start-up"));
    let (settings, is_routed) = (&rt.settings, rt.routes.is_some());
    // Collectives choose their algorithms by the longest message, and a gateway must be able to pass on whatever it is given.
    let sizes = [build_identity() as i64, settings.heap_size as i64, rt.max_message as i64];
    let switches = [settings.stats, settings.trace.is_some(), is_routed].map(i64::from);
    for call in [
        call.with(&["LAMELLAE_STATS", "LAMELLAE_TRACE", "LAMELLAE_ROUTING"], switches),
        call.with(&["binary", "LAMELLAE_HEAP_SIZE", "longest message, by LAMELLAE_QUEUE_SIZE,"], sizes),
    ] {
        coll.agree(call).await.map_err(|error| match error {
            Error::Mismatch { first, second } => Error::Startup(format!(
                "the PEs were not started alike: {first}, but {second}; give each the same executable and these settings"
            )),
            other => other,
        })?;
    }
    Ok(())
}

async fn set_up(coll: &mut CollectiveOp<'_>) -> Result<()> {
    let rt = coll.rt;
    agree_on_settings(coll).await?;
    record::open_trace(coll).await?;
    let cores = Cores::mine(1 + rt.settings.workers);
    rt.may_spin.store(cores.suffice(&coll.exchange_by_host(&cores, Cores::merge).await?), Relaxed);
    coll.connect_native(Some(&rt.collectives.world)).await?;
    let smallest = Shape { len: 64, align: 64 };
    coll.add_pool(Call::new("start-up"), rt.collectives.world.heap.growth(smallest)[0]).await?;
    rt.memory.one_sided.allocate_or_grow(&rt.transport, smallest).map(drop)
}

/// Waits until every PE has finished, and every message has been handled.
fn wait_for_the_end(world: &World) -> Result<()> {
    let rt = &world.rt;
    let (began, mut announced) = (rt.transport.now(), false);
    let mut finish = pin!(async {
        let over = || Ok((rt.tasks.live(TaskKind::Collective) == 0).then_some(()));
        rt.until(
            Wakeup::By(&rt.tasks.all_done),
            || "at the end of its program, for collectives that it started".into(),
            over,
        )
        .await?;
        CollectiveOp::begin(world, world.state().enqueue()).await?.end_job().await
    });
    let finish = poll_fn(|cx| {
        // Peers that are slow to come may be waiting for this PE in a collective of another team. Tell them not to.
        if !announced && rt.tasks.live(TaskKind::Work) == 0 {
            rt.engine.stir();
            announced = rt.transport.now() - began > Duration::from_millis(100);
            announced.then(|| rt.collectives.announce_leaving()).transpose()?;
        }
        finish.as_mut().poll(cx)
    });
    rt.wait("the end of the program", finish)?;
    rt.collectives.check_all_matched().map_err(|error| rt.fail(error))?;
    rt.check_unread()
}

fn log_routing(rt: &Runtime) {
    if let Some([messages, bundles]) = rt.routing.carried().filter(|carried| carried[0] > 0) {
        let text =
            format!("PE {}: routed {messages} frames and control messages to other hosts, in {bundles} bundles", rt.me);
        rt.settings.log.log(LogLevel::Info, &text);
    }
}

fn log_heaps(rt: &Runtime) {
    let (me, log) = (rt.me, rt.settings.log);
    for (name, heap) in [("symmetric", &rt.collectives.world.heap), ("one-sided", &rt.memory.one_sided)] {
        let report = heap.report();
        if let extra @ 1.. = report.pools().len().saturating_sub(1) {
            let total: usize = report.pools().iter().map(|pool| pool.bytes()).sum();
            let advice = "LAMELLAE_HEAP_SIZE sets the first";
            log.log(
                LogLevel::Info,
                &format!("PE {me}: the {name} heap has {extra} extra pool(s), {total} bytes in all; {advice}"),
            );
        }
    }
}
