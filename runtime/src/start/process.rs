//! A PE that is a process of a launched job. If it fails, the job ends, with one message.

use std::cell::Cell;
use std::fmt::Display;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lamellae_core::Bootstrap;
use lamellae_core::bootstrap::{Launcher, Pmi};
use rustix::process::{Signal, getppid, parent_process_death_signal, set_parent_process_death_signal};

use super::backend;
use super::life::{Cause, Failure, live};
use crate::progress::{PANIC_SITE, in_handler, panic_message};
use crate::runtime::OnFault;
use crate::settings::{Overrides, Settings};
use crate::{Error, Result, World};

thread_local! {
    /// Whether this is the thread that runs the job's closure, and has not left it.
    static IN_JOB: Cell<bool> = const { Cell::new(false) };
}

/// The launcher that started this process, if one did.
pub(super) fn find_launcher() -> Result<Option<Arc<dyn Launcher>>> {
    if let Some(pmi) = Pmi::from_env()? {
        return Ok(Some(Arc::new(pmi)));
    }
    #[cfg(feature = "pmix")]
    if let Some(pmix) = lamellae_core::bootstrap::Pmix::from_env()? {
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
             with Slurm, use `srun --mpi=pmi2`, or `srun --mpi=pmix` and the `pmix` feature"
        ))),
        None => Ok(None),
    }
}

/// Runs `main` as the PE that `launcher` says. It returns only if the whole job succeeds.
pub(super) fn run<T, E: From<Error> + Display>(
    launcher: &Arc<dyn Launcher>,
    overrides: &Overrides,
    main: impl FnOnce(&World) -> Result<T, E>,
) -> T {
    let outcome = open(&**launcher, overrides).map_err(Failure::from).and_then(|(transport, settings)| {
        quieten_panics();
        IN_JOB.set(true);
        if !is_ours(&**launcher) {
            refuse_clean_exit(launcher.rank());
        }
        let shared = launcher.clone();
        let on_fault: OnFault = Box::new(move |error| report(&*shared, &Failure::<Error>::from(error.clone())));
        let value = live(transport, settings, Some(on_fault), main, |failure| report(&**launcher, failure))?;
        IN_JOB.set(false);
        NEEDED.store(0, Relaxed);
        launcher.finalize().map_err(Error::from)?;
        Ok(value)
    });
    outcome.unwrap_or_else(|failure| report(&**launcher, &failure))
}

fn report<E: Display>(launcher: &dyn Bootstrap, Failure { cause, secondary }: &Failure<E>) -> ! {
    let pe = launcher.rank();
    match cause {
        Cause::Error(error) => abort(launcher, *secondary, 1, &format!("PE {pe} failed: {error:#}")),
        Cause::Panic(panic) => {
            abort(launcher, *secondary, 101, &format!("PE {pe} panicked: {}", panic_message(&**panic)))
        }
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
    if bound || is_ours(launcher) {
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
                let message =
                    format!("lamellae: PE {} exited with status 0 while the job still needed it\n", pe.addr());
                let _ = std::io::stderr().write_all(message.as_bytes());
                // SAFETY: ending the process at once is always sound.
                unsafe { libc::_exit(1) }
            }
        }
        on_exit(exiting, std::ptr::without_provenance_mut(pe));
    }
}

/// Asks the launcher to end the job, and waits to be ended with it.
fn abort(launcher: &dyn Bootstrap, secondary: bool, status: u8, message: &str) -> ! {
    if secondary {
        // The PE that failed first, or the launcher that saw it die, has more to say.
        std::thread::sleep(Duration::from_millis(500));
    }
    // Another thread may hold the lock on standard output for good, so this does not wait for it.
    let flusher = std::thread::Builder::new().spawn(|| std::io::stdout().flush());
    for _ in 0..50 {
        if flusher.as_ref().is_ok_and(|flusher| !flusher.is_finished()) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    launcher.abort(status, &format!("lamellae: {message}"));
    std::thread::sleep(Duration::from_millis(500));
    // SAFETY: ending the process without running exit handlers, which other threads' locks could block, is always sound.
    unsafe { libc::_exit(status.into()) }
}

/// Leaves it to the runtime to report the panics of this thread and of handlers, once and with the PE's number. They are
/// printed as usual too if a backtrace is asked for.
fn quieten_panics() {
    if std::env::var_os("RUST_BACKTRACE").is_some_and(|value| value != "0") {
        return;
    }
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        // A program that aborts on a panic gives the runtime no chance.
        if cfg!(panic = "unwind") && (in_handler() || IN_JOB.get()) {
            PANIC_SITE.set(info.location().map(ToString::to_string));
        } else {
            usual(info);
        }
    }));
}
