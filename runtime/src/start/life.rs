//! One PE's life on an open transport: setting up, running the program, and leaving with the others.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lamellae_core::Transport;

use super::cores::Cores;
use super::identity::build_identity;
use super::{fork, record};
use crate::heap::Shape;
use crate::progress::{Cue, Duty, reactor};
use crate::runtime::{OnFault, Runtime};
use crate::settings::Settings;
use crate::team::{Call, TeamState, Turn};
use crate::{Error, LogLevel, Result, World};

/// How a PE went wrong.
pub(super) enum Cause<E> {
    Error(E),
    Panic(Box<dyn Any + Send>),
}

pub(super) struct Failure<E> {
    pub(super) cause: Cause<E>,
    /// It probably only follows from the failure of another PE.
    pub(super) secondary: bool,
}

fn is_secondary(error: &Error) -> bool {
    matches!(error, Error::PeerFailed { .. } | Error::Transport(lamellae_core::Error::Backend { .. }))
}

impl<E: From<Error>> From<Error> for Failure<E> {
    fn from(error: Error) -> Self {
        Self { secondary: is_secondary(&error), cause: Cause::Error(error.into()) }
    }
}

/// Runs `main` as one PE. If it fails, `report` hears of it before the peers do.
pub(super) fn live<T, E: From<Error>>(
    transport: Arc<dyn Transport>,
    settings: Settings,
    on_fault: Option<OnFault>,
    main: impl FnOnce(&World) -> Result<T, E>,
    report: impl FnOnce(&Failure<E>),
) -> Result<T, Failure<E>> {
    transport.warning().inspect(|warning| settings.log.log(LogLevel::Warn, warning));
    let rt = Runtime::new(transport.clone(), settings, on_fault).inspect_err(|_| transport.force_shutdown())?;
    keep_freed_buffers();
    fork::watch(&rt.engine);
    let program = || {
        reactor::start()?;
        let threads = rt.start_threads()?;
        rt.world().run("start-up", async |turn| set_up(turn).await)?;
        let (pe, pes, backend) = (rt.me, rt.pes, rt.transport.name());
        let (hosts, spins) = (rt.transport.hosts().num_hosts(), rt.may_spin.load(Relaxed));
        tracing::info!(target: "lamellae::job", pe, pes, hosts, backend, spins, "the PE has started");
        let value = reactor::for_program(|| main(rt.world()))?;
        if rt.engine.is_forked() {
            fork::exit_child::<E>(pe, None);
        }
        tracing::debug!(target: "lamellae::job", pe, "the program has returned");
        leave(&rt)?;
        record::publish(&rt)?;
        log_heaps(&rt);
        rt.gpu.log_use(&rt);
        if !rt.engine.end(Error::Closed) {
            return Err(rt.engine.ending().into());
        }
        // Everything has finished, so no thread can be stuck in a handler.
        threads.into_iter().for_each(|thread| drop(thread.join()));
        rt.transport.shutdown().map_err(Error::from)?;
        tracing::info!(target: "lamellae::job", pe, "the PE has shut down");
        Ok(value)
    };
    let outcome =
        catch_unwind(AssertUnwindSafe(program)).map_err(Cause::Panic).and_then(|result| result.map_err(Cause::Error));
    let outcome = outcome.map_err(|cause| {
        if rt.engine.is_forked() {
            fork::exit_child(rt.me, Some(&cause));
        }
        // The call that failed may have heard of a peer's death before the engine did.
        let ending = rt.engine.check().and_then(|()| Ok(rt.transport.poll()?));
        // `fail` has recorded whatever ended the engine.
        if !rt.engine.has_ended() {
            let own = if let Cause::Panic(_) = cause { "the program panicked" } else { "an error was returned" };
            rt.record_failure(&ending.as_ref().err().map_or(own.into(), Error::to_string));
        }
        Failure { cause, secondary: ending.is_err_and(|error| is_secondary(&error)) }
    });
    let outcome = outcome.inspect_err(report);
    rt.dismantle();
    outcome
}

/// glibc starts by giving free memory back to the kernel as soon as it has 128 KiB, so each large message would fault its
/// buffers in again. Once it has seen a large block freed, it keeps twice that much, unless the user has tuned it.
fn keep_freed_buffers() {
    let mut untouched = Vec::<u8>::new();
    let _ = untouched.try_reserve(4 << 20);
    std::hint::black_box(untouched);
}

async fn set_up(turn: &mut Turn<'_>) -> Result<()> {
    let rt = turn.rt;
    let records = i64::from(rt.settings.stats) + 2 * i64::from(rt.settings.trace.is_some());
    let numbers = [build_identity() as i64, rt.settings.heap_size as i64, records];
    let labels = &["binary", "LAMELLAE_HEAP_SIZE", "LAMELLAE_STATS (1) plus LAMELLAE_TRACE (2)"];
    let call = Call::new("start-up").with(labels, numbers);
    turn.agree(call).await?;
    record::open_trace(turn).await?;
    let cores = turn.exchange(Cores::mine(1 + rt.settings.workers)).await?;
    rt.may_spin.store(cores[rt.me].suffice(&cores), Relaxed);
    turn.connect_native(Some(&rt.world_team)).await?;
    let smallest = Shape { len: 64, align: 64 };
    turn.add_pool(call, rt.world_team.heap.growth(smallest)[0]).await?;
    rt.one_sided.allocate_or_grow(&rt.transport, smallest).map(drop)
}

/// Waits until every PE has finished, and every message has been handled.
fn leave(rt: &Runtime) -> Result<()> {
    let (began, mut announced) = (rt.transport.now(), false);
    let mut finish = pin!(async {
        let over = || Ok((rt.tasks.live(Duty::Collective) == 0).then_some(()));
        rt.until(Cue::Event, || "at the end of its program, for collectives that it started".into(), over).await?;
        Turn::begin(rt.world(), rt.world().enqueue()).await?.end_job().await
    });
    let finish = poll_fn(|cx| {
        // Peers that are slow to come may be waiting for this PE in a collective of another team. Tell them not to.
        if !announced && rt.tasks.live(Duty::Work) == 0 && rt.transport.now() - began > Duration::from_millis(100) {
            announced = true;
            let mut sent = Ok(());
            rt.objects.for_each(|team: &TeamState| sent = sent.clone().and_then(|()| team.announce_leaving(rt)));
            sent?;
        }
        finish.as_mut().poll(cx)
    });
    rt.wait("the end of the program", finish)?;
    rt.check_unread()
}

fn log_heaps(rt: &Runtime) {
    let (me, log) = (rt.me, rt.settings.log);
    match rt.objects.region_bytes.load(Relaxed) {
        0 => {}
        leaked => {
            log.log(LogLevel::Warn, &format!("PE {me} leaked {leaked} bytes: a region's handle was never dropped"))
        }
    }
    for (name, heap) in [("symmetric", &rt.world_team.heap), ("one-sided", &rt.one_sided)] {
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
