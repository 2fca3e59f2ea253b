//! Random programs that wait for each other, and a model that says who can go on.

use std::sync::Mutex;
use std::time::Duration;

use lamellae::array::{Layout, LocalLock};
use lamellae::{Builder, Error, Result, SharedRegion, World};
use lamellae_core::Transport;
use lamellae_core::sim::{self, Atomics, Options};

const PATIENCE: Duration = Duration::from_millis(16);
const LOCKS: usize = 3;

/// Has a handler on a PE wait until that has had so many signals.
pub type Ask = fn(&World, usize, &SharedRegion<u64>, u64) -> Result<()>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Lock(usize),
    Unlock(usize),
    /// A barrier of the team with this number.
    Meet(usize),
    Signal(usize),
    /// Until a PE has had so many signals.
    Await(usize, u64),
    /// Takes or drops the guard of the PE's part of an array, which holds up loads from there.
    Guard(bool),
    Load(usize),
    /// For several times the detector's patience, with or without polling.
    Compute(bool),
}

pub struct Program {
    seed: u64,
    /// The number of members of each team, which are the first PEs.
    teams: [usize; 3],
    steps: Vec<Vec<Step>>,
    /// How many steps each PE has finished.
    done: Mutex<Vec<usize>>,
}

/// How a program ended.
pub struct Ending {
    pub report: Option<String>,
    /// Whether the PE that only computes was still doing that.
    pub was_early: bool,
}

impl Program {
    /// A program that would run to its end, in which some steps then change places.
    pub fn new(seed: u64, has_asks: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let pes = if seed.is_multiple_of(200) { 20 } else { random.usize(1..=4) };
        let (teams, mut steps, mut signals) = ([pes, pes, pes.div_ceil(2)], vec![Vec::new(); pes], vec![0; pes]);
        for _ in 0..random.usize(4..16) {
            let (pe, other, lock) = (random.usize(..pes), random.usize(..pes), random.usize(..LOCKS));
            match random.u8(..7) {
                0 | 1 => {
                    let second = (lock + random.usize(1..LOCKS)) % LOCKS;
                    let pair = [Step::Lock(lock), Step::Compute(random.bool()), Step::Lock(second)];
                    steps[pe].extend(pair.into_iter().chain([Step::Unlock(lock), Step::Unlock(second)]));
                }
                2 | 3 => steps[..teams[lock]].iter_mut().for_each(|own| own.push(Step::Meet(lock))),
                4 | 5 => {
                    signals[other] += 1;
                    steps[pe].extend([Step::Compute(random.bool()), Step::Signal(other)]);
                    steps[if has_asks { random.usize(..pes) } else { other }].push(Step::Await(other, signals[other]));
                }
                _ => {
                    steps[pe].extend([Step::Guard(true), Step::Compute(true), Step::Guard(false)]);
                    steps[other].push(Step::Load(pe));
                }
            }
        }
        for _ in 0..random.usize(..6) {
            let own = &mut steps[random.usize(..pes)];
            let at = random.usize(..own.len().max(1));
            let is_movable = |step: &Step| matches!(step, Step::Meet(_) | Step::Await(..));
            if own.get(at).is_some_and(is_movable) {
                let step = own.remove(at);
                own.insert(random.usize(..=at), step);
            }
        }
        Self { seed, teams, steps, done: Mutex::new(vec![0; pes]) }
    }

    /// The PEs that keep `pe` from its next step, if any do. One that needs a signal could get it from anybody.
    fn blockers(&self, done: &[usize], pe: usize) -> Option<Vec<usize>> {
        let count = |pe: usize, step| self.steps[pe][..done[pe]].iter().filter(|&&other| other == step).count();
        let begun = |pe: usize, step| count(pe, step) + usize::from(self.steps[pe].get(done[pe]) == Some(&step));
        let those = |end, is_one: &dyn Fn(usize) -> bool| {
            Some(Vec::from_iter((0..end).filter(|&pe| is_one(pe)))).filter(|pes| !pes.is_empty())
        };
        match self.steps[pe].get(done[pe]) {
            None => those(done.len(), &|pe| done[pe] < self.steps[pe].len()),
            Some(&Step::Lock(lock)) => {
                those(done.len(), &|pe| count(pe, Step::Lock(lock)) > begun(pe, Step::Unlock(lock)))
            }
            Some(&step @ Step::Meet(team)) => those(self.teams[team], &|other| begun(other, step) <= count(pe, step)),
            Some(&Step::Await(target, signals)) => {
                ((0..done.len()).map(|pe| begun(pe, Step::Signal(target)) as u64).sum::<u64>() < signals).then(Vec::new)
            }
            Some(&Step::Load(owner)) => {
                (count(owner, Step::Guard(true)) > begun(owner, Step::Guard(false))).then(Vec::new)
            }
            Some(_) => None,
        }
    }

    /// Whether every PE is blocked.
    pub fn is_stuck(&self) -> bool {
        let done = self.done.lock().unwrap();
        (0..done.len()).all(|pe| self.blockers(&done, pe).is_some())
    }

    /// The most PEs of which each waits for a lock that one of them holds, or for one of them to join a collective.
    pub fn knot(&self) -> Vec<usize> {
        let done = self.done.lock().unwrap();
        (0..done.len()).fold(Vec::from_iter(0..done.len()), |knot, _| {
            let is_tied =
                |&pe: &usize| self.blockers(&done, pe).is_some_and(|pes| pes.iter().any(|pe| knot.contains(pe)));
            knot.iter().copied().filter(is_tied).collect()
        })
    }

    /// Runs it, beside one more PE that only computes if it `has_bystander`. Every fourth seed has a link that is slower than
    /// the detector's patience.
    pub fn run(&self, ask: Option<Ask>, has_bystander: bool) -> Ending {
        let (mut options, pes, was_early) = (Options::new(self.seed), self.steps.len(), Mutex::new(false));
        options.atomics = [Atomics::None, Atomics::Few, Atomics::All][self.seed as usize % 3];
        options.steady_latency = (self.seed % 4 == 1 && !has_bystander).then_some(3 * PATIENCE / 2);
        let outcome = sim::run(pes + usize::from(has_bystander), &options, |transport| {
            Builder::new().routing(self.seed % 4 == 3).deadlock_time(PATIENCE).run_on(transport.clone(), |world| {
                self.act(world, &*transport, ask).inspect_err(|_| *was_early.lock().unwrap() |= world.my_pe() == pes)
            })
        });
        let report = match &outcome.results[0] {
            Ok(()) => None,
            Err(Error::Deadlock { report, .. }) => Some(report.clone()),
            Err(error) => panic!("{error}\n{self}"),
        };
        Ending { report, was_early: was_early.into_inner().unwrap() }
    }

    fn act(&self, world: &World, transport: &dyn Transport, ask: Option<Ask>) -> Result<()> {
        let compute = |time: Duration, polls: bool| {
            let end = transport.now() + time;
            while transport.now() < end {
                let _ = if polls { world.poll() } else { Ok(false) }?;
                // The fabric would end any sleep at once while something is waiting to be delivered.
                // A transport that the runtime has closed says only that, and the world knows why.
                transport.poll().or_else(|error| world.poll().and(Err(error.into())))?;
                transport.arm(&[]).inspect(|&ticket| transport.sleep(ticket, PATIENCE / 16));
            }
            Result::Ok(())
        };
        let (me, signals) = (world.my_pe(), world.region::<u64>(1)?);
        let array = world.array::<u64>(world.num_pes(), Layout::Block)?.into_mode::<LocalLock>()?;
        let locks = (0..LOCKS).map(|_| world.distributed_lock()).collect::<Result<Vec<_>>>()?;
        let teams = self.teams.map(|size| world.split_strided(0, 1, size)).into_iter().collect::<Result<Vec<_>>>()?;
        let Some(steps) = self.steps.get(me) else { return compute(100 * PATIENCE, true) };
        let (mut held, mut guard) = ([const { None }; LOCKS], None);
        for &step in steps {
            match step {
                Step::Lock(lock) => held[lock] = Some(locks[lock].lock()?),
                Step::Unlock(lock) => drop(held[lock].take()),
                Step::Meet(team) => teams[team].as_ref().unwrap().barrier()?,
                Step::Signal(pe) => signals.at(pe).add(0, 1)?,
                Step::Await(pe, count) if pe == me => drop(signals.local().wait_until(0, |sum| sum >= count)?),
                Step::Await(pe, count) => ask.unwrap()(world, pe, &signals, count)?,
                Step::Guard(takes) => {
                    drop(std::mem::replace(&mut guard, takes.then(|| array.write_local()).transpose()?))
                }
                Step::Load(pe) => drop(array.load(pe)?),
                Step::Compute(polls) => compute(3 * PATIENCE, polls)?,
            }
            self.done.lock().unwrap()[me] += 1;
        }
        Ok(())
    }
}

impl std::fmt::Display for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "seed {}: {:?}, of which {:?} are done", self.seed, self.steps, self.done.lock().unwrap())
    }
}
