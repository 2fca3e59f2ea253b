//! Running a closure on several PEs inside an ordinary `#[test]`.
//!
//! ```
//! use lamellae::Sum;
//! use lamellae::testing::Job;
//!
//! let totals = Job::new(4).run(|world| Ok(world.all_reduce(world.my_pe(), Sum)?));
//! assert_eq!(totals, [6; 4]);
//! ```
//!
//! The PEs are threads of the test's process, so they share its statics. A job reads no `LAMELLAE_` variable, ignores
//! any launcher, and shares nothing with the jobs of other tests.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use lamellae_core::sim::{self, Atomics};
use lamellae_core::{Pe, Transport};

use super::life::Blame;
use super::life::{self, Cause, Life};
use super::{Builder, backend};
use crate::base::{Enrolled, OnFault, panic_message};
use crate::settings::{SETTINGS, Settings, pe_count};
use crate::{Error, World};

/// How long the PEs of a failed job get to unwind before they are left behind.
const GRACE: Duration = Duration::from_secs(2);

/// What `?` turns any error into.
type AnyError = Box<dyn std::error::Error>;

/// A job for a test: how many PEs it has, what joins them, and how long it may take.
#[derive(Clone, Debug)]
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    pes: usize,
    seed: Option<u64>,
    timeout: Duration,
    settings: Builder,
}

/// Why a [`Job`] failed. Its text names the PE, the panic's message or the error, and the seed.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pe: Option<usize>,
    message: String,
}

impl Failure {
    /// The PE that failed first or, after a time-out, one that held the job up. `None` if no PE is to blame.
    pub fn pe(&self) -> Option<usize> {
        self.pe
    }
}

/// The same as its text, which is what a test that returns or unwraps it should show.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Job {
    /// A job of `pes` threads that share memory (feature `shmem`), with a time-out of a minute.
    pub fn new(pes: usize) -> Self {
        Self { pes, seed: None, timeout: Duration::from_secs(60), settings: Builder::new() }
    }

    /// Joins the PEs by a simulated network that delays and reorders all that the memory model allows, which shows up
    /// a missing fence or barrier. `seed` decides every delay and every switch between PEs, so a failure repeats. Any
    /// three seeds in a row cover a network with no atomics, some and all, and one, two and many hosts.
    ///
    /// One PE runs at a time. The closure must use the runtime from its own thread only, and wait only in its calls.
    ///
    /// ```
    /// use lamellae::testing::Job;
    ///
    /// for seed in 0..10 {
    ///     Job::new(2).simulated(seed).run(|world| {
    ///         let visits = world.region::<u64>(1)?;
    ///         visits.at(0).add(0, 1)?;
    ///         world.barrier()?;
    ///         assert_eq!(visits.at(0).load(0)?, 2);
    ///         Ok(())
    ///     });
    /// }
    /// ```
    pub fn simulated(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Fails the job if it takes longer than this. After half of it, each waiting PE prints what it waits for. In a
    /// simulation it also bounds the virtual clock, which runs fast while every PE waits.
    ///
    /// A thread cannot be killed, so a PE that spins or blocks outside the runtime stays until the process ends.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Uses the settings of `builder`, except those that choose the PEs and the transport.
    pub fn settings(self, builder: Builder) -> Self {
        Self { settings: builder, ..self }
    }

    /// Runs `main` on every PE, and returns their values in PE order. `main` owns what it captures, because a PE that
    /// hangs outlives this call.
    ///
    /// # Panics
    /// With the text of the [`Failure`], where [`try_run`](Self::try_run) would return one.
    #[track_caller]
    pub fn run<T: Send + 'static>(
        &self,
        main: impl Fn(&World) -> Result<T, Box<dyn std::error::Error>> + Send + Sync + 'static,
    ) -> Vec<T> {
        match self.try_run(main) {
            Ok(values) => values,
            Err(failure) => panic!("{failure}"),
        }
    }

    /// Like [`run`](Self::run), for a test that expects a failure.
    ///
    /// # Errors
    /// If `main` or a handler panics on any PE, `main` returns an error, the time runs out, or the job cannot start.
    ///
    /// ```
    /// use lamellae::testing::Job;
    ///
    /// let outcome = Job::new(3).try_run(|world| {
    ///     assert!(world.my_pe() != 2, "out of luck");
    ///     Ok(world.barrier()?)
    /// });
    /// assert_eq!(outcome.unwrap_err().to_string(), "PE 2 of 3 panicked: out of luck");
    /// ```
    pub fn try_run<T: Send + 'static>(
        &self,
        main: impl Fn(&World) -> Result<T, Box<dyn std::error::Error>> + Send + Sync + 'static,
    ) -> Result<Vec<T>, Failure> {
        let (simulation, (sender, events)) = (self.seed.map(|seed| self.simulation(seed)), mpsc::channel());
        let turn = simulation.as_ref().map(|options| options.running_pe.clone());
        let outcome = match self.start(simulation, sender, main) {
            Ok(_enrolled) => self.watch(&events, || turn.as_ref().map(|turn| turn.load(Relaxed))),
            Err(error) => Err((None, format!("the job could not start: {error}"))),
        };
        let seed = self.seed.map(|seed| format!(" (simulated, seed {seed})")).unwrap_or_default();
        outcome.map_err(|(pe, message)| Failure { pe, message: message + &seed })
    }

    fn simulation(&self, seed: u64) -> sim::Options {
        let mut options = sim::Options::new(seed);
        let fabrics = [(Atomics::None, 2), (Atomics::Few, self.pes), (Atomics::All, 1)];
        (options.atomics, options.hosts) = fabrics[(seed % 3) as usize];
        options.time_limit = self.timeout;
        options
    }

    /// Starts the PEs on threads that nobody joins. This thread only watches them, so it cannot end a deadlock.
    fn start<T: Send + 'static>(
        &self,
        simulation: Option<sim::Options>,
        events: Sender<Event<T>>,
        main: impl Fn(&World) -> Result<T, AnyError> + Send + Sync + 'static,
    ) -> crate::Result<Enrolled> {
        pe_count(&self.pes.to_string())
            .map_err(|range| Error::Startup(format!("the number of PEs must be {range}")))?;
        let mut chosen = self.settings.0.clone();
        chosen.entry("LAMELLAE_STALL_SECONDS").or_insert((self.timeout / 2).as_secs_f64().to_string());
        // A blank hides the environment and leaves the default.
        SETTINGS.iter().for_each(|setting| _ = chosen.entry(setting.0).or_default());
        let settings = Settings::read(&chosen)?;
        let (pes, virtual_limit) = (self.pes, simulation.as_ref().map(|options| options.time_limit));
        let own_settings = settings.clone();
        let pe = Arc::new(move |transport| be_a_pe(transport, own_settings.clone(), virtual_limit, &events, &main));
        let spawn = |name: String, body: Box<dyn FnOnce() + Send>| {
            let thread = std::thread::Builder::new().name(name).stack_size(8 << 20).spawn(body);
            thread.map(drop).map_err(|error| Error::Startup(format!("no thread: {error}; raise `ulimit -u` or `-v`")))
        };
        match simulation {
            Some(options) => spawn("simulation".into(), Box::new(move || drop(sim::run(pes, &options, &*pe)))),
            None if cfg!(feature = "shmem") => {
                let transports = backend::open_local(pes, &settings)?;
                let started = transports.iter().cloned().try_for_each(|transport| {
                    let pe = pe.clone();
                    spawn(format!("PE {}", transport.my_pe()), Box::new(move || pe(transport)))
                });
                started.inspect_err(|_| transports.iter().for_each(|transport| transport.force_shutdown()))
            }
            None => Err(Error::Startup("threads as PEs need the `shmem` feature; `Job::simulated` does not".into())),
        }
        .map(|()| Enrolled::new(settings.job))
    }

    /// Waits for the values, or else ends the job and says who is to blame. `turn` gives the PE that a simulation runs.
    fn watch<T>(
        &self,
        events: &Receiver<Event<T>>,
        turn: impl Fn() -> Option<Pe>,
    ) -> Result<Vec<T>, (Option<Pe>, String)> {
        let mut seen = Seen::new(self.pes);
        seen.follow(events, self.timeout, |seen| seen.out_of_time || !seen.failures.is_empty());
        if seen.values.iter().all(Option::is_some) {
            return Ok(seen.values.into_iter().flatten().collect());
        }
        let (timed_out, unfinished) = (seen.failures.is_empty(), seen.in_closure.clone());
        if timed_out {
            seen.transports.iter().for_each(|transport| transport.force_shutdown());
        }
        seen.follow(events, GRACE, |_| false);
        if !timed_out && let Some((_, pe, what)) = seen.failures.iter().min_by_key(|(blame, ..)| blame) {
            return Err((Some(*pe), format!("PE {pe} of {} {what}", self.pes)));
        }
        // In a simulation, the PE that keeps its turn holds up all the others.
        let stuck = seen.running.into_iter().filter(|&pe| turn().is_none_or(|running| running == pe));
        let (blamed, state) = match stuck.collect::<Vec<_>>() {
            stuck if !stuck.is_empty() => (stuck, "busy or blocked outside the runtime"),
            _ if !unfinished.is_empty() => (unfinished, "still in the closure"),
            _ => return Err((None, format!("timed out after {:?}, in handlers or tasks", self.timeout))),
        };
        let list = blamed.iter().map(|pe| format!("PE {pe}")).collect::<Vec<_>>().join(", ");
        Err((Some(blamed[0]), format!("timed out after {:?}, with {list} of {} {state}", self.timeout, self.pes)))
    }
}

/// What a PE tells the test's thread.
enum Event<T> {
    Started(Arc<dyn Transport>),
    LeftClosure(Pe),
    /// Whose failure it is, the PE, and the end of a sentence about it.
    Failed(Blame, Pe, String),
    /// The virtual clock has passed the time-out.
    OutOfTime,
    Ended(Pe, Option<T>),
}

/// The events so far.
struct Seen<T> {
    transports: Vec<Arc<dyn Transport>>,
    in_closure: Vec<Pe>,
    running: Vec<Pe>,
    failures: Vec<(Blame, Pe, String)>,
    out_of_time: bool,
    values: Vec<Option<T>>,
}

impl<T> Seen<T> {
    fn new(pes: usize) -> Self {
        let (in_closure, running, values) = ((0..pes).collect(), (0..pes).collect(), (0..pes).map(|_| None).collect());
        Self { transports: Vec::new(), in_closure, running, failures: Vec::new(), out_of_time: false, values }
    }

    /// Takes events until every PE has ended, `limit` has passed, or there are `enough`.
    fn follow(&mut self, events: &Receiver<Event<T>>, limit: Duration, enough: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !self.running.is_empty()
            && !enough(self)
            && let Ok(event) = events.recv_timeout(limit.saturating_sub(start.elapsed()))
        {
            match event {
                Event::Started(transport) => self.transports.push(transport),
                Event::LeftClosure(pe) => self.in_closure.retain(|&other| other != pe),
                Event::Failed(blame, pe, what) => self.failures.push((blame, pe, what)),
                Event::OutOfTime => self.out_of_time = true,
                Event::Ended(pe, value) => {
                    self.running.retain(|&other| other != pe);
                    self.values[pe] = value;
                }
            }
        }
    }
}

fn be_a_pe<T: Send + 'static>(
    transport: Arc<dyn Transport>,
    settings: Settings,
    virtual_limit: Option<Duration>,
    events: &Sender<Event<T>>,
    main: &dyn Fn(&World) -> Result<T, AnyError>,
) {
    let (pe, clock, events) = (transport.my_pe(), transport.clone(), events.clone());
    // Nobody listens to a PE that was left behind.
    let tell = Arc::new(move |event| drop(events.send(event)));
    tell(Event::Started(transport.clone()));
    let tell_failure = tell.clone();
    let report = Arc::new(move |failure: &life::Failure<AnyError>| {
        tell_failure(match &failure.cause {
            _ if virtual_limit.is_some_and(|limit| clock.now() > limit) => Event::OutOfTime,
            Cause::Error(error) => Event::Failed(failure.blame, pe, format!("failed: {}", with_causes(&**error))),
            Cause::Panic(panic) => Event::Failed(failure.blame, pe, format!("panicked: {}", panic_message(&**panic))),
        })
    });
    let report_fault = report.clone();
    let on_fault: OnFault = Box::new(move |error| report_fault(&error.clone().into()));
    let main = |world: &World| main(world).inspect(|_| tell(Event::LeftClosure(pe)));
    // `live` reports before the peers hear, but not if it fails before the runtime exists.
    let value = Life::new(transport, settings, Some(on_fault))
        .map_err(Into::into)
        .and_then(|life| life.run(main, &*report))
        .inspect_err(&*report)
        .ok();
    tell(Event::Ended(pe, value));
}

fn with_causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") })
}
