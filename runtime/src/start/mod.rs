//! Starting a job.

mod backend;
mod builder;
mod cores;
mod fork;
mod guard;
#[cfg(all(feature = "shmem", any(feature = "libfabric", feature = "rofi", feature = "ucx")))]
mod hybrid;
mod identity;
mod life;
mod process;
mod record;
mod seat;
pub mod testing;

use std::fmt::Display;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use backend::provider_in_use;
pub use builder::Builder;
pub use guard::{WorldGuard, init};
use lamellae_core::backend::print_line;
use lamellae_core::bootstrap::Threads;
use lamellae_core::{Bootstrap, Transport};
use life::{Blame, Cause, Failure, live};
use process::Launched;

use crate::base::OnFault;
use crate::deadlock::BLOCKED_ELSEWHERE;
use crate::settings::Settings;
use crate::{Backend, Error, Result, World};

/// Runs `main` on every PE, with the settings of the environment. See [`Builder::run`].
pub fn run<T, E: From<Error> + Display>(main: impl Fn(&World) -> Result<T, E> + Sync) -> Result<T, E> {
    Builder::new().run(main)
}

/// Which PEs this process is.
enum Start {
    Launched(Launched),
    /// One for each transport.
    Threads(Vec<Arc<dyn Transport>>, Box<Settings>),
}

impl Builder {
    /// A process that has to start the PEs does not return.
    fn start(&self) -> Result<Start> {
        if let Some(launched) = Launched::find()? {
            return Ok(Start::Launched(launched));
        }
        let settings = Settings::read(&self.0)?;
        crate::launch::raise_descriptor_limit(settings.pes.unwrap_or(1));
        let transports = match (settings.pes.unwrap_or(1), settings.backend) {
            (pes @ 1, None) | (pes, Some(Backend::Local)) => backend::open_local(pes, &settings)?,
            (1, _) => vec![backend::open(&Threads::group(1)[0], &settings)?],
            (pes, _) => return crate::launch::run_self(pes, settings.launch).and_then(|()| self.start()),
        };
        settings.warn_of_unknown_variables();
        Ok(Start::Threads(transports, settings.into()))
    }

    /// Runs `main` on every PE, and returns once it has returned on all of them and every message has been handled.
    ///
    /// | How the program was started | What happens |
    /// |---|---|
    /// | Plainly | This thread is the only PE. |
    /// | With [several PEs](Self::pes) | The process starts that many copies of itself, watches them, and exits with their status. Code before this call therefore runs in all of them and in the watcher, so call it early. |
    /// | With several PEs and [`Backend::Local`] | This thread is PE 0, and the others are threads. It returns PE 0's value. |
    /// | By a launcher | This process is one PE. Under our launchers it may run one job after another; under others, only one. |
    ///
    /// # Errors
    /// If `main` fails or panics on any PE, the job ends. Where the PEs are processes, one message names the PE and the
    /// cause, and they all exit without returning from here. Otherwise the error is returned, or the panic resumed;
    /// but a deadlock that keeps a PE's thread blocked outside the runtime ends the process.
    pub fn run<T, E: From<Error> + Display>(self, main: impl Fn(&World) -> Result<T, E> + Sync) -> Result<T, E> {
        let main: &(dyn Fn(&World) -> Result<T, E> + Sync) = &main;
        match self.start()? {
            Start::Launched(launched) => Ok(launched.run(&self.0, main)),
            Start::Threads(transports, settings) => run_threads(transports, &settings, main),
        }
    }

    /// Runs `main` as one PE of the job that `bootstrap` describes, such as an MPI communicator. Collective. The transport
    /// is chosen and opened as for [`run`](Self::run), but the launcher is left alone, so a process may do this many times.
    ///
    /// `bootstrap` is used only by this thread, and only before `main` starts. It is never aborted or finalised.
    ///
    /// ```
    /// use lamellae::{Builder, Sum};
    /// use lamellae_core::bootstrap::Threads;
    ///
    /// # #[cfg(feature = "shmem")]
    /// std::thread::scope(|scope| {
    ///     for bootstrap in Threads::group(2) {
    ///         scope.spawn(move || assert_eq!(Builder::new().run_with(&bootstrap, |world| world.all_reduce(1, Sum)), Ok(2)));
    ///     }
    /// });
    /// ```
    ///
    /// # Errors
    /// If start-up fails on one PE, it fails on all. If `main` fails or panics, that is passed on, and the other PEs'
    /// waiting calls fail with [`Error::PeerFailed`].
    pub fn run_with<T, E: From<Error>>(
        self,
        bootstrap: &dyn Bootstrap,
        main: impl FnOnce(&World) -> Result<T, E>,
    ) -> Result<T, E> {
        let (transport, settings) = backend::open_given(bootstrap, &self.0)?;
        live(transport, settings, None, main).map_err(Failure::resume)
    }

    /// Runs `main` as one PE of a transport that the caller has opened, and shuts that down afterwards. The settings that
    /// choose a transport are ignored.
    ///
    /// # Errors
    /// If `main` fails or panics, that is passed on, and the other PEs' waiting calls fail with [`Error::PeerFailed`].
    pub fn run_on<T, E: From<Error>>(
        self,
        transport: Arc<dyn Transport>,
        main: impl FnOnce(&World) -> Result<T, E>,
    ) -> Result<T, E> {
        let settings = Settings::read(&self.0).inspect_err(|_| transport.force_shutdown())?;
        live(transport, settings, None, main).map_err(Failure::resume)
    }
}

impl<E> Failure<E> {
    fn resume(self) -> E {
        match self.cause {
            Cause::Error(error) => error,
            Cause::Panic(panic) => std::panic::resume_unwind(panic),
        }
    }
}

/// Runs the first PE on this thread and each other on a new one. Of several failures, it passes on the original one.
fn run_threads<T, E: From<Error> + Display>(
    transports: Vec<Arc<dyn Transport>>,
    settings: &Settings,
    main: &(dyn Fn(&World) -> Result<T, E> + Sync),
) -> Result<T, E> {
    let mut own = None;
    // The error type need not be `Send`, so it leaves a thread as text.
    let other = |pe, transport| {
        let Failure { cause, blame } = live(transport, settings.clone(), None, main).err()?;
        let cause = match cause {
            Cause::Error(error) => Cause::Error(Error::PeerFailed { pe, cause: format!("{error:#}") }),
            Cause::Panic(panic) => Cause::Panic(panic),
        };
        Some(Failure { cause, blame })
    };
    let running = Arc::new(());
    let on_fault = || Some(exit_if_held_up(Arc::downgrade(&running)));
    let other =
        on_threads(transports, &mut |first| own = Some(live(first, settings.clone(), on_fault(), main)), &other)?;
    match (own.expect("PE 0 has run"), other) {
        (Ok(value), None) => Ok(value),
        (Ok(_) | Err(Failure { blame: Blame::Unclear | Blame::Peer, .. }), Some(other)) => Err(other.resume().into()),
        (Err(own), _) => Err(own.resume()),
    }
}

/// A deadlock may have a PE's thread blocked outside the runtime, and then `run` can never return it. So this ends the process
/// if the job is still `running` a while later.
fn exit_if_held_up(running: Weak<()>) -> OnFault {
    Box::new(move |error| {
        let Error::Deadlock { report } = error else { return };
        let (running, message) = (running.clone(), format!("lamellae: PE 0 failed: {error}"));
        let exit = move || {
            std::thread::sleep(Duration::from_secs(1));
            if running.strong_count() > 0 {
                print_line(&message);
                std::process::exit(1);
            }
        };
        let _ = report.contains(BLOCKED_ELSEWHERE).then(|| std::thread::Builder::new().spawn(exit));
    })
}

/// Runs PE 0 here and each `other` on a thread, and returns the failure among those that came first.
fn on_threads(
    transports: Vec<Arc<dyn Transport>>,
    first: &mut dyn FnMut(Arc<dyn Transport>),
    other: &(dyn Fn(usize, Arc<dyn Transport>) -> Option<Failure<Error>> + Sync),
) -> Result<Option<Failure<Error>>> {
    let own = transports[0].clone();
    std::thread::scope(|scope| {
        let start = |(pe, transport)| {
            let builder = std::thread::Builder::new().name(format!("PE {pe}")).stack_size(8 << 20);
            builder.spawn_scoped(scope, move || other(pe, transport)).map_err(|error| {
                Error::Startup(format!("no thread for PE {pe}: {error}; raise `ulimit -u` or `ulimit -v`"))
            })
        };
        let threads = transports.into_iter().enumerate().skip(1).map(start).collect::<Result<Vec<_>>>();
        let threads = threads.inspect_err(|_| own.force_shutdown())?;
        first(own);
        let failures = threads
            .into_iter()
            .filter_map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        Ok(failures.min_by_key(|failure| failure.blame))
    })
}
