//! A PE that is a process of a launched job. If it fails, the job ends, with one message.

use std::cell::Cell;
use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::Duration;

use lamellae_core::Bootstrap;
use lamellae_core::backend::print_line;
use lamellae_core::bootstrap::{Launcher, Pmi};
use parking_lot::Mutex;
use rustix::process::{Signal, getppid, parent_process_death_signal, set_parent_process_death_signal};

use super::life::{Blame, Cause, Failure, Life};
use super::{backend, seat};
use crate::base::{OnFault, in_handler, panic_message, panics};
use crate::settings::{Overrides, Settings};
use crate::{Error, Result, World};

thread_local! {
    /// Whether this is the thread that runs the job's closure, and has not left it.
    static IN_JOB: Cell<bool> = const { Cell::new(false) };
}

/// The connection to our own launcher between two jobs, with the id of the process that it belongs to.
static BETWEEN_JOBS: Mutex<Option<(u32, Arc<Pmi>)>> = Mutex::new(None);

/// The launcher that started this process.
pub(super) struct Launched {
    launcher: Arc<dyn Launcher>,
    /// The same, if it is ours, which lets a process join again.
    ours: Option<Arc<Pmi>>,
}

/// The launcher, unless it speaks PMI-1.
fn find_other_launcher() -> Result<Option<Arc<dyn Launcher>>> {
    #[cfg(feature = "pmix")]
    if let Some(pmix) = crate::base::loading_library(lamellae_core::bootstrap::Pmix::from_env)? {
        return Ok(Some(Arc::new(pmix)));
    }
    let is_set = |name| std::env::var_os(name).is_some();
    if is_set("PMIX_RANK") {
        return Err(Error::Startup("the launcher speaks PMIx; build with the `pmix` feature".into()));
    }
    let is_several = |name: &&str| std::env::var(name).is_ok_and(|size| size.parse().is_ok_and(|size: usize| size > 1));
    let size =
        ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PALS_LOCAL_SIZE"].into_iter().find(is_several);
    match size.or(is_set("PMI_PORT").then_some("PMI_PORT")) {
        Some(name) => Err(Error::Startup(format!(
            "{name} shows that a launcher started several processes, but it offers neither PMI-1 on PMI_FD nor PMIx; \
             with Slurm, use `srun --mpi=pmi2`, or `srun --mpi=pmix` and the `pmix` feature; \
             with PALS, use `mpiexec --pmi=pmix` and the `pmix` feature"
        ))),
        None => Ok(None),
    }
}

impl Launched {
    pub(super) fn find() -> Result<Option<Self>> {
        let earlier = BETWEEN_JOBS.lock().take().filter(|(process, _)| *process == std::process::id());
        if earlier.is_none() && seat::is_taken() {
            return Ok(None);
        }
        let Some(pmi) = earlier.map_or_else(Pmi::from_env, |(_, pmi)| pmi.rejoin().map(Some))?.map(Arc::new) else {
            return Ok(find_other_launcher()?.map(|launcher| Self { launcher, ours: None }));
        };
        Ok(Some(Self { ours: is_ours(&*pmi).then(|| pmi.clone()), launcher: pmi }))
    }

    /// Opens the transport, or ends the job.
    pub(super) fn join(&self, overrides: &Overrides) -> Life {
        static HOOK: Once = Once::new();
        seat::take();
        let life = open(&*self.launcher, overrides).and_then(|(transport, settings)| {
            HOOK.call_once(|| quieten_panics(self.launcher.rank()));
            if self.ours.is_none() {
                refuse_clean_exit(self.launcher.rank());
            }
            let launcher = self.launcher.clone();
            let on_fault: OnFault =
                Box::new(move |error| report(Some(&*launcher), &Failure::<Error>::from(error.clone())));
            Life::new(transport, settings, Some(on_fault))
        });
        life.unwrap_or_else(|error| self.report(&Failure::<Error>::from(error)))
    }

    /// Tells the launcher that the job has ended in good order.
    pub(super) fn leave(&self) -> Result<()> {
        allow_exit();
        panics::print_older(Duration::ZERO);
        self.launcher.finalize()?;
        *BETWEEN_JOBS.lock() = self.ours.clone().map(|pmi| (std::process::id(), pmi));
        Ok(())
    }

    /// Ends the job.
    pub(super) fn report<E: Display>(&self, failure: &Failure<E>) -> ! {
        report(Some(self.bootstrap()), failure)
    }

    pub(super) fn bootstrap(&self) -> &dyn Bootstrap {
        &*self.launcher
    }

    /// Runs `main` as this PE. It returns only if the whole job succeeds.
    pub(super) fn run<T, E: From<Error> + Display>(
        &self,
        overrides: &Overrides,
        main: impl FnOnce(&World) -> Result<T, E>,
    ) -> T {
        let life = self.join(overrides);
        IN_JOB.set(true);
        let outcome = life.run(main, &|failure| self.report(failure));
        IN_JOB.set(false);
        outcome.and_then(|value| Ok(self.leave().map(|()| value)?)).unwrap_or_else(|failure| self.report(&failure))
    }
}

pub(super) fn report<E: Display>(launcher: Option<&dyn Bootstrap>, Failure { cause, blame }: &Failure<E>) -> ! {
    let pe = launcher.map_or(0, Bootstrap::rank);
    match cause {
        Cause::Error(error) => abort(launcher, *blame, 1, &format!("PE {pe} failed: {error:#}")),
        Cause::Panic(panic) => abort(launcher, *blame, 101, &format!("PE {pe} panicked: {}", panic_message(&**panic))),
    }
}

fn open(launcher: &dyn Launcher, overrides: &Overrides) -> Result<(Arc<dyn lamellae_core::Transport>, Settings)> {
    let settings = Settings::read(overrides)?;
    backend::fit(launcher, &settings)?;
    // While the transport opens, a PE has files that only it can remove if the launcher is killed. So it outlives the
    // launcher for that long, and learns of its death from the closed socket.
    let (parent, bound) = (getppid(), parent_process_death_signal().ok().flatten().is_some());
    let _ = set_parent_process_death_signal(None);
    let transport = backend::open_launched(launcher, &settings);
    // A wrapper may die of a signal that the PE is still handling.
    let is_wrapped = is_ours(launcher) && seat::follow_launcher();
    if (bound || is_ours(launcher)) && !is_wrapped {
        let _ = set_parent_process_death_signal(Some(Signal::KILL));
        if getppid() != parent {
            return Err(Error::Startup("the launcher has gone".into()));
        }
    }
    Ok((transport?, settings))
}

fn is_ours(launcher: &dyn Bootstrap) -> bool {
    launcher.job_name().is_some_and(|name| name.starts_with(crate::launch::JOB_PREFIX))
}

/// The id of this process while the job needs it. A forked child has another, and may exit as it likes.
static NEEDED: AtomicU32 = AtomicU32::new(0);

pub(super) fn allow_exit() {
    NEEDED.store(0, Relaxed);
}

/// Turns an `exit(0)` in the middle of the job into a failure. Other launchers kill the remaining PEs after one, and may
/// then report success. Only glibc tells an exit handler the status.
fn refuse_clean_exit(pe: usize) {
    NEEDED.store(std::process::id(), Relaxed);
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::{c_int, c_void};
        unsafe extern "C" {
            safe fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        extern "C" fn exiting(status: c_int, pe: *mut c_void) {
            if status == 0 && NEEDED.load(Relaxed) == std::process::id() {
                let message = format!("lamellae: PE {} exited with status 0 while the job still needed it", pe.addr());
                print_line(&message);
                // SAFETY: ending the process at once is always sound.
                unsafe { libc::_exit(1) }
            }
        }
        on_exit(exiting, std::ptr::without_provenance_mut(pe));
    }
}

/// Reports `error`, and lets the process go on to its exit. The other PEs have failed too, and end the job.
pub(super) fn fail_at_exit(pe: usize, error: &Error) {
    print_line(&format!("lamellae: PE {pe} left the job early: {error}"));
}

/// Asks the launcher to end the job, and waits to be ended with it. With none, the job is this process.
pub(super) fn abort(launcher: Option<&dyn Bootstrap>, blame: Blame, status: u8, message: &str) -> ! {
    // The PE that failed first, or the launcher that saw it die, has more to say. A transport that fails tells its peers at once, so
    // they wait longer than its own PE does.
    std::thread::sleep(Duration::from_millis(match blame {
        Blame::Own => 0,
        Blame::Unclear => 300,
        Blame::Peer => 500,
    }));
    panics::print_older(Duration::ZERO);
    // Another thread may hold the lock on standard output for good, so this does not wait for it.
    let flusher = std::thread::Builder::new().spawn(|| std::io::stdout().flush());
    for _ in 0..50 {
        if flusher.as_ref().is_ok_and(|flusher| !flusher.is_finished()) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    let message = if message.is_empty() { String::new() } else { format!("lamellae: {message}") };
    if let Some(launcher) = launcher {
        launcher.abort(status, &message);
        std::thread::sleep(Duration::from_millis(500));
    } else if !message.is_empty() {
        print_line(&message);
    }
    // SAFETY: ending the process without running exit handlers, which other threads' locks could block, is always sound.
    unsafe { libc::_exit(status.into()) }
}

/// Leaves it to the runtime to report the panics of this thread and of handlers, once and with the PE's number. They are
/// printed as usual too if a backtrace is asked for.
fn quieten_panics(pe: usize) {
    if std::env::var_os("RUST_BACKTRACE").is_some_and(|value| value != "0") {
        return;
    }
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        // A panic that aborts gives the runtime no chance. Only its `Debug` form says whether it will.
        let unwinds = || cfg!(panic = "unwind") && !format!("{info:?}").contains("can_unwind: false");
        if (in_handler() || IN_JOB.get()) && unwinds() {
            panics::defer(pe, info);
        } else {
            panics::print_own();
            usual(info);
        }
    }));
}
