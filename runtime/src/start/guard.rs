//! A job whose start and end are separate calls.

use std::ops::Deref;

use super::life::{Cause, Failure, Life};
use super::process::{self, Launched};
use super::{Builder, Start};
use crate::{Error, Result, World};

/// Starts the job with the settings of the environment, for a program that cannot hand its work to [`run`](crate::run).
/// See [`Builder::init`].
///
/// ```
/// let world = lamellae::init()?;
/// assert_eq!(world.all_reduce(1, lamellae::Sum)?, world.num_pes());
/// world.finish()?;
/// # Ok::<(), lamellae::Error>(())
/// ```
pub fn init() -> Result<WorldGuard> {
    Builder::new().init()
}

/// The [`World`] of a job that lasts until this is [finished](Self::finish) or dropped, which every PE must do.
///
/// A drop is a `finish` whose failure ends the job or, with no launcher, panics. A drop during a panic ends the job at once.
#[must_use = "the job ends when this is dropped"]
pub struct WorldGuard {
    life: Life,
    launched: Option<Launched>,
    is_finished: bool,
}

impl Builder {
    /// Starts the job as [`run`](Self::run) does, and returns on every PE. With [several PEs](Self::pes) and no launcher,
    /// the process that called it stays behind to watch them, so call it early.
    ///
    /// # Errors
    /// Where the PEs are processes, a failure ends the job with one message. [`Backend::Local`](crate::Backend::Local)
    /// with several PEs is refused, because its threads need the closure of `run`.
    pub fn init(self) -> Result<WorldGuard> {
        let (mut life, launched) = match self.start()? {
            Start::Launched(launched) => (launched.join(&self.0), Some(launched)),
            Start::Threads(mut transports, settings) if transports.len() == 1 => {
                (Life::new(transports.remove(0), *settings, None)?, None)
            }
            Start::Threads(..) => {
                return Err(Error::Startup(
                    "`init` cannot start PEs that are threads; use `run`, or another backend".into(),
                ));
            }
        };
        let started = life.set_up();
        let mut guard = WorldGuard { life, launched, is_finished: true };
        guard.report(started)?;
        guard.is_finished = false;
        Ok(guard)
    }
}

impl WorldGuard {
    /// Waits until every PE has called this and every message has been handled, and ends the job. Collective.
    ///
    /// # Errors
    /// Where the PEs are processes, a failure ends the job with one message, and this does not return.
    pub fn finish(mut self) -> Result<()> {
        let left = self.leave();
        self.report(left)
    }

    fn leave(&mut self) -> Result<()> {
        self.is_finished = true;
        self.life.leave().and_then(|()| self.launched.as_ref().map_or(Ok(()), Launched::leave))
    }

    fn report(&self, outcome: Result<()>) -> Result<()> {
        match (outcome, &self.launched) {
            (Err(error), Some(launched)) if error != Error::Forked => {
                launched.report(&self.life.judge(Cause::Error(error)))
            }
            (outcome, _) => outcome,
        }
    }
}

/// For bindings (feature `raw`).
#[cfg(feature = "raw")]
impl WorldGuard {
    /// Says that the binding ends the job itself as the process exits. Otherwise an `exit(0)` during the job is a failure.
    pub fn allow_exit(&self) {
        process::allow_exit();
    }

    /// Ends the job with status 1 and one message, which names this PE and `cause`, unless another PE failed first.
    pub fn fail(&self, cause: &dyn std::fmt::Display) -> ! {
        let failure = self.life.judge(Cause::Error(cause));
        process::report(self.launched.as_ref().filter(|_| !self.rt.is_forked()).map(Launched::bootstrap), &failure)
    }

    /// Ends every PE at once, wherever it is, and the job with `status`, which may be 0. `message` is shown unless it is empty.
    pub fn abort(&self, status: u8, message: &str) -> ! {
        process::abort(self.launched.as_ref().map(Launched::bootstrap), super::life::Blame::Own, status, message)
    }
}

impl Drop for WorldGuard {
    fn drop(&mut self) {
        if self.is_finished || self.rt.is_forked() {
            return;
        }
        if std::thread::panicking() {
            let failure: Failure<Error> =
                self.life.judge(Cause::Panic(Box::new("the job's guard was dropped by the panic above")));
            return self.launched.as_ref().map_or((), |launched| launched.report(&failure));
        }
        match (self.leave(), &self.launched) {
            (Ok(()), _) => {}
            // The program is probably returning an error of its own, which says more.
            (Err(error @ Error::Mismatch { .. }), Some(_)) => process::fail_at_exit(self.rt.me, &error),
            (failed @ Err(_), Some(_)) => drop(self.report(failed)),
            (Err(error), None) => panic!("the job failed as its guard was dropped: {error}"),
        }
    }
}

impl Deref for WorldGuard {
    type Target = World;

    #[inline]
    fn deref(&self) -> &World {
        &self.life.world
    }
}

impl std::fmt::Debug for WorldGuard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("WorldGuard").field(&**self).finish()
    }
}
