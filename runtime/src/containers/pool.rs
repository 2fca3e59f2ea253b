//! A pool of tasks that make more, which the PEs balance by stealing.
//!
//! A PE works from the top of a private stack, and keeps the older half of its tasks on *offer*. A count on PE 0 says how many
//! PEs have tasks. One that gives some away counts their thief first, so the count is zero only when no task is left anywhere.
//!
//! A thief that has long found nothing tells every PE, and sleeps until one has an offer. So a pool whose tasks wait for what cannot
//! happen comes to rest, and is seen to be a deadlock.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::{Event, InPool, Progress, Unwinding, Wakeup};
use crate::lifetimes::Exports;
use crate::runtime::Runtime;
use crate::team::Call;
use crate::{Am, Darc, Error, Mutex, Result, SharedRegion, Team, Wire, World};

/// A thief takes no more tasks once it has this many bytes.
const LOOT: usize = 1 << 20;

/// About how often a PE that has tasks looks for thieves, and the most tasks that it runs in between.
const PERIOD: Duration = Duration::from_micros(100);
const LONGEST_STRIDE: u32 = 1 << 14;

/// A thief sleeps after this many attempts in a row, or one for each PE if that is more.
const PATIENCE: usize = 256;

/// Where a task of a [work pool](Team::work_pool) puts the tasks that it makes.
#[derive(Debug)]
pub struct Tasks<T>(Vec<T>);

impl<T> Tasks<T> {
    /// Adds a task. This PE runs the latest first, unless another PE has taken it.
    #[inline]
    pub fn push(&mut self, task: T) {
        self.0.push(task);
    }
}

impl<T> Extend<T> for Tasks<T> {
    #[inline]
    fn extend<I: IntoIterator<Item = T>>(&mut self, tasks: I) {
        self.0.extend(tasks);
    }
}

struct Shared<T> {
    offer: Mutex<Vec<T>>,
    /// Whether the owner should leave its loop: because the offer is empty, or the pool has stopped.
    needs_attention: AtomicBool,
    has_stopped: AtomicBool,
    busy: SharedRegion<i64>,
    /// The thieves to wake when there is an offer, or `None` if this PE has done the last task. One is added only while the offer is
    /// locked and empty.
    sleepers: Mutex<Option<BTreeSet<usize>>>,
    is_asleep: AtomicBool,
    woken: Event,
    /// While the owner runs tasks, how many collectives of the team it has called. That shows one which a task has left to another
    /// thread, where [`InPool`] cannot refuse it. It changes under the lock.
    collectives: AtomicU64,
}

/// That count at any other time.
const OUTSIDE: u64 = u64::MAX;

/// Has a PE receive between its tasks. Otherwise a thief would wait for the progress thread, for as long as many pools last.
struct Lookout {
    stride: u32,
    last: Duration,
}

impl Lookout {
    /// Receives, and returns how many tasks to run before the next time.
    #[inline(never)]
    fn look(&mut self, rt: &Runtime) -> Result<u32> {
        rt.poll_in_passing()?;
        let now = rt.transport.now();
        let share = PERIOD.div_duration_f32(now.saturating_sub(std::mem::replace(&mut self.last, now)));
        self.stride = ((self.stride as f32 * share.min(2.0)).ceil() as u32).clamp(1, LONGEST_STRIDE);
        Ok(self.stride)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Wire")]
struct Steal<T>(Darc<Shared<T>>);

impl<T: Wire> Am for Steal<T> {
    type Output = Vec<T>;

    async fn run(self, world: &World) -> Vec<T> {
        // Under the lock, the owner cannot find the offer empty and count itself out before the thief is counted in.
        let (mut offer, mut bytes) = (self.0.offer.lock(), 0);
        if ![OUTSIDE, self.0.collectives_now()].contains(&self.0.collectives.load(Relaxed)) {
            let cause =
                "a task of a `work_pool` has called a collective, which the other PEs cannot join; call it afterwards";
            world.rt.fail(Error::InvalidArgument(cause.into()));
        }
        let fits = |task: &&T| (bytes < LOOT, bytes += Exports::measure(&world.rt.lifetimes, *task)).0;
        let count = offer.iter().take_while(fits).count();
        // This fails only when the job has ended.
        if count == 0 || self.0.busy.at(0).fetch_add(0, 1).is_err() {
            return Vec::new();
        }
        self.0.needs_attention.fetch_or(count == offer.len(), Relaxed);
        offer.drain(..count).collect()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Wire")]
struct Stop<T>(Darc<Shared<T>>);

impl<T: Wire> Am for Stop<T> {
    type Output = ();

    async fn run(self, _: &World) {
        let _offer = self.0.offer.lock();
        self.0.has_stopped.store(true, Relaxed);
        self.0.needs_attention.store(true, Relaxed);
        self.0.woken.signal();
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Wire")]
struct Sleeping<T>(Darc<Shared<T>>, usize);

impl<T: Wire> Am for Sleeping<T> {
    type Output = ();

    async fn run(self, world: &World) {
        let offer = self.0.offer.lock();
        let is_noted = offer.is_empty() && self.0.sleepers.lock().as_mut().map(|all| all.insert(self.1)).is_some();
        drop(offer);
        if !is_noted && let Err(error) = Shared::wake(&self.0, [self.1]) {
            world.rt.fail(error);
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Wire")]
struct Wake<T>(Darc<Shared<T>>);

impl<T: Wire> Am for Wake<T> {
    type Output = ();

    async fn run(self, _: &World) {
        self.0.is_asleep.store(false, Relaxed);
        self.0.woken.signal();
    }
}

fn describe() -> String {
    "for the other PEs' tasks".into()
}

impl<T: Wire> Shared<T> {
    fn collectives_now(&self) -> u64 {
        self.busy.team().state().called.load(Relaxed)
    }

    fn note_collectives(&self, count: u64) {
        let _offer = self.offer.lock();
        self.collectives.store(count, Relaxed);
    }

    /// Puts the older half of `stack` on offer, if nothing is. Returns whether to go on.
    #[inline(never)]
    fn attend(this: &Darc<Self>, stack: &mut Vec<T>) -> Result<bool> {
        let mut offer = this.offer.lock();
        if offer.is_empty() {
            offer.extend(stack.drain(..stack.len().div_ceil(2)));
        }
        this.needs_attention.store(offer.is_empty(), Relaxed);
        let (goes_on, sleepers) = (!this.has_stopped.load(Relaxed), this.sleepers.lock().as_mut().map(std::mem::take));
        drop(offer);
        Self::wake(this, sleepers.unwrap_or_default()).map(|()| goes_on)
    }

    fn wake(this: &Darc<Self>, sleepers: impl IntoIterator<Item = usize>) -> Result<()> {
        sleepers.into_iter().try_for_each(|pe| this.busy.team().send(pe, Wake(this.clone())))
    }

    /// Waits until some PE has an offer, or the pool is done or has stopped.
    #[track_caller]
    fn sleep(this: &Darc<Self>, team: &Team) -> Result<()> {
        this.is_asleep.store(true, Relaxed);
        team.send_all(Sleeping(this.clone(), team.my_pe()))?;
        let is_woken = || Ok((!this.is_asleep.load(Relaxed) || this.has_stopped.load(Relaxed)).then_some(()));
        team.rt.wait("work_pool", team.rt.until(Wakeup::By(&this.woken), describe, is_woken))
    }

    /// Takes back half of the offer, or else steals. Returns no task only when the pool is done or has stopped.
    #[track_caller]
    fn find_work(this: &Darc<Self>, team: &Team, attempts: &mut u64) -> Result<Vec<T>> {
        let mut offer = this.offer.lock();
        let kept = offer.len() / 2;
        let (mut tasks, mut pause) = (offer.split_off(kept), Duration::from_micros(10));
        this.needs_attention.fetch_or(kept == 0, Relaxed);
        drop(offer);
        let mut is_done = tasks.is_empty() && this.busy.at(0).fetch_sub(0, 1)? == 1;
        if is_done {
            let sleepers = this.sleepers.lock().take();
            Self::wake(this, sleepers.unwrap_or_default())?;
        }
        let first = *attempts;
        while tasks.is_empty() && !is_done && !this.has_stopped.load(Relaxed) {
            *attempts += 1;
            let draw = foldhash::quality::FixedState::default().hash_one((team.my_pe(), *attempts)) as usize;
            tasks =
                team.call((team.my_pe() + 1 + draw % (team.num_pes() - 1)) % team.num_pes(), Steal(this.clone()))?;
            if tasks.is_empty() {
                match (*attempts - first).is_multiple_of(PATIENCE.max(team.num_pes()) as u64) {
                    true => Self::sleep(this, team)?,
                    false => team.rt.wait("work_pool", team.rt.pause(pause, describe))?,
                }
                pause = (2 * pause).min(Duration::from_millis(1 + team.num_pes() as u64 / 100));
                is_done = this.busy.at(0).load(0)? == 0;
            }
        }
        Ok(if this.has_stopped.load(Relaxed) { Vec::new() } else { tasks })
    }
}

impl Team {
    /// Calls `run` on each of `tasks`, and on each task that those make, on whichever PE has time. It returns when none is left
    /// anywhere. Collective.
    ///
    /// `run` keeps its results where it likes, and may send messages. A collective of several PEs is an error there. If `run`
    /// fails, the other PEs stop after their current tasks, and get an error that quotes it.
    ///
    /// ```
    /// # lamellae::run(|world| {
    /// let mut leaves = 0;
    /// world.work_pool((world.my_pe() == 0).then_some(10), |depth: u32, tasks| {
    ///     if depth == 0 { leaves += 1 } else { tasks.extend([depth - 1; 2]) }
    ///     Ok::<(), lamellae::Error>(())
    /// })?;
    /// assert_eq!(world.all_reduce(leaves, lamellae::Sum)?, 1024);
    /// # Ok::<(), lamellae::Error>(()) }).unwrap();
    /// ```
    #[doc(alias = "work_stealing")]
    #[track_caller]
    pub fn work_pool<T: Wire, E: From<Error> + Display>(
        &self,
        tasks: impl IntoIterator<Item = T>,
        mut run: impl FnMut(T, &mut Tasks<T>) -> Result<(), E>,
    ) -> Result<(), E> {
        let call = Call::new("work_pool").of::<T>();
        self.meet(call)?;
        let busy = self.region(1)?;
        if self.my_pe() == 0 {
            busy.at(0).fetch_add(0, self.num_pes() as i64)?;
        }
        let needs_attention = AtomicBool::new(self.num_pes() > 1);
        let (offer, has_stopped, collectives) = (Mutex::new(Vec::new()), false.into(), OUTSIDE.into());
        let (sleepers, is_asleep, woken) = (Mutex::new(Some(BTreeSet::new())), false.into(), Event::default());
        let shared =
            self.darc(Shared { offer, needs_attention, has_stopped, busy, sleepers, is_asleep, woken, collectives })?;
        // The others would wait for ever for this PE's tasks.
        let unwinding = (self.num_pes() > 1).then(|| Unwinding(&self.rt, "it panicked inside `work_pool`"));
        let (mut stack, mut attempts, is_alone) = (Tasks(Vec::from_iter(tasks)), 0, self.num_pes() == 1);
        let (mut lookout, mut left) = (Lookout { stride: 1, last: self.rt.transport.now() }, 1u32);
        shared.note_collectives(shared.collectives_now());
        let in_pool = (!is_alone).then(InPool::new);
        let mut work = || loop {
            while let Some(task) = stack.0.pop() {
                if shared.needs_attention.load(Relaxed)
                    && (!stack.0.is_empty() || shared.has_stopped.load(Relaxed))
                    && !Shared::attend(&shared, &mut stack.0)?
                {
                    return Ok(());
                }
                left -= 1;
                if left == 0 {
                    left = lookout.look(&self.rt)?;
                }
                run(task, &mut stack)?;
            }
            stack.0 = if is_alone { Vec::new() } else { Shared::find_work(&shared, self, &mut attempts)? };
            if stack.0.is_empty() {
                return Ok::<(), E>(());
            }
        };
        let outcome = work();
        drop(in_pool);
        unwinding.into_iter().for_each(Unwinding::disarm);
        shared.note_collectives(OUTSIDE);
        if outcome.is_err() {
            self.send_all(Stop(shared))?;
        }
        let told = outcome.as_ref().map_err(|error| Error::InvalidArgument(format!("{error:#}")));
        let agreed = self.settle(call, "a task", told.map(drop));
        outcome.and(agreed.map_err(E::from))
    }
}
