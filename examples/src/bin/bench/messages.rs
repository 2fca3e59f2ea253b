//! The kernels of active messages, from PE 0 to PE 1 but for `am_all`.

use std::hint::black_box;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, anyhow, ensure};
use lamellae::{Am, Bytes, Darc, Sum, World};
use serde::{Deserialize, Serialize};

use crate::kernels::{Bench, COPIES, MIB, ROUNDS};

#[derive(Serialize, Deserialize)]
struct Echo(u64);

impl Am for Echo {
    type Output = u64;

    async fn run(self, _: &World) -> u64 {
        self.0
    }
}

pub fn am_rtt(bench: &Bench<'_>) -> Result<f64> {
    let call = |number| {
        ensure!(bench.world.call(1, Echo(number))? == number, "wrong result");
        Ok(())
    };
    Ok(bench.time(1, ROUNDS, call)?.0)
}

/// What the handlers on PE 1 have added up.
static TOTAL: AtomicU64 = AtomicU64::new(0);

/// Takes PE 1's total.
fn take_total(world: &World) -> Result<u64> {
    Ok(world.broadcast(1, if world.my_pe() == 1 { TOTAL.swap(0, Relaxed) } else { 0 })?)
}

#[derive(Serialize, Deserialize)]
struct Add(u64);

impl Am for Add {
    type Output = ();

    async fn run(self, _: &World) {
        TOTAL.fetch_add(self.0, Relaxed);
    }
}

pub fn am_rate(bench: &Bench<'_>) -> Result<f64> {
    let world = bench.world;
    let (each, rounds) =
        bench.time_until(1, 100 * ROUNDS, |number| Ok(world.send(1, Add(number))?), || Ok(world.quiesce()?))?;
    ensure!(take_total(world)? == rounds * (rounds + 1) / 2, "wrong result");
    Ok(1e3 / each)
}

/// `am_rate` from two threads. In each round, both send a burst.
pub fn am_threads(bench: &Bench<'_>) -> Result<f64> {
    let (world, burst) = (bench.world, 5 * ROUNDS / bench.scale);
    let send = || (1..=burst).try_for_each(|number| world.send(1, Add(number))).and_then(|()| world.flush());
    let round = |_| {
        std::thread::scope(|scope| {
            let (other, sent) = (scope.spawn(send), send());
            Ok(sent.and(other.join().map_err(|_| anyhow!("a sending thread panicked"))?)?)
        })
    };
    let (each, rounds) = bench.time_until(1, 10 * bench.scale, round, || Ok(world.quiesce()?))?;
    ensure!(take_total(world)? == rounds * burst * (burst + 1), "wrong result");
    Ok(2e3 * burst as f64 / each)
}

/// `am_rate` from every PE to random PEs, with a quiesce after each `STEP` messages of a PE. The rate is that of the job.
pub fn am_all<const STEP: u64>(bench: &Bench<'_>) -> Result<f64> {
    let (world, pes) = (bench.world, bench.world.num_pes());
    let mut random = fastrand::Rng::with_seed(world.my_pe() as u64);
    let step = |_| {
        (1..=STEP).try_for_each(|number| world.send(random.usize(..pes), Add(number)))?;
        Ok(world.quiesce()?)
    };
    let (each, steps) = bench.time(pes, (200 * ROUNDS / STEP).min(1_000), step)?;
    let total = world.all_reduce(TOTAL.swap(0, Relaxed), Sum)?;
    ensure!(total == pes as u64 * steps * STEP * (STEP + 1) / 2, "wrong result");
    Ok(1e3 * (pes as u64 * STEP) as f64 / each)
}

/// Adds to one of three counters. Each `KIND` is a message type of its own.
#[derive(Serialize, Deserialize)]
struct Tally<const KIND: usize>(Darc<[AtomicU64; 3]>, u64);

impl<const KIND: usize> Am for Tally<KIND> {
    type Output = ();

    async fn run(self, _: &World) {
        self.0[KIND].fetch_add(self.1, Relaxed);
    }
}

/// `am_rate` with three types in turn, so that no two neighbours have the same, and a `Darc` in each message.
pub fn am_mixed(bench: &Bench<'_>) -> Result<f64> {
    let (world, counters) = (bench.world, bench.world.darc(<[AtomicU64; 3]>::default())?);
    let round = |number| {
        world.send(1, Tally::<0>(counters.clone(), number))?;
        world.send(1, Tally::<1>(counters.clone(), 2 * number))?;
        Ok(world.send(1, Tally::<2>(counters.clone(), 3 * number))?)
    };
    let (each, rounds) = bench.time_until(1, 10 * ROUNDS, round, || Ok(world.quiesce()?))?;
    let totals = world.broadcast(1, counters.each_ref().map(|counter| counter.load(Relaxed)))?;
    ensure!(totals == [1, 2, 3].map(|times| times * rounds * (rounds + 1) / 2), "wrong result");
    Ok(3e3 / each)
}

#[derive(Serialize, Deserialize)]
struct Payload(Bytes);

impl Am for Payload {
    type Output = ();

    async fn run(self, _: &World) {
        let owned = black_box(self.0);
        let is_whole = owned.first() == Some(&1) && owned.last() == Some(&1);
        TOTAL.fetch_add(if is_whole { owned.len() as u64 } else { 0 }, Relaxed);
    }
}

pub fn am_bw(bench: &Bench<'_>) -> Result<f64> {
    stream(bench, MIB, COPIES)
}

#[derive(Serialize, Deserialize)]
struct Numbers(Vec<u64>);

impl Am for Numbers {
    type Output = ();

    async fn run(self, _: &World) {
        let owned = black_box(self.0);
        let is_whole = owned.first() == Some(&1) && owned.last() == Some(&1);
        TOTAL.fetch_add(if is_whole { size_of_val(&owned[..]) as u64 } else { 0 }, Relaxed);
    }
}

/// `am_bw` with a vector of numbers. `send` takes its message, so the time includes making each.
pub fn am_vec(bench: &Bench<'_>) -> Result<f64> {
    let (world, source) = (bench.world, vec![1; MIB / 8]);
    let (each, rounds) =
        bench.time_until(1, COPIES, |_| Ok(world.send(1, Numbers(source.clone()))?), || Ok(world.quiesce()?))?;
    ensure!(take_total(world)? == rounds * MIB as u64, "wrong result");
    Ok(MIB as f64 / each)
}

/// The bandwidth of messages of `len` bytes.
pub fn stream(bench: &Bench<'_>, len: usize, rounds: u64) -> Result<f64> {
    let (world, source) = (bench.world, Bytes::from(vec![1; len]));
    let (each, rounds) =
        bench.time_until(1, rounds, |_| Ok(world.send(1, Payload(source.clone()))?), || Ok(world.quiesce()?))?;
    ensure!(take_total(world)? == rounds * len as u64, "wrong result");
    Ok(len as f64 / each)
}
