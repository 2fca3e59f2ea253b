//! The timed kernels. They do the same work as the C programs in `peers/`, between PE 0 and PE 1.

use std::cell::Cell;
use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use lamellae::{Sum, World};

use crate::irregular::{histo, histo_steps, ig};
use crate::messages::{am_all, am_bw, am_mixed, am_rate, am_rtt, am_threads, am_vec};

pub const MIB: usize = 1 << 20;
pub const ROUNDS: u64 = 200_000;
pub const COPIES: u64 = 2_000;

type Kernel = fn(&Bench<'_>) -> Result<f64>;

/// Each kernel's name and unit.
pub const KERNELS: &[(&str, &str, Kernel)] = &[
    ("put8", "ns", put8),
    ("get8", "ns", get8),
    ("fadd8", "ns", fadd8),
    ("pingpong", "ns", pingpong),
    ("putbw", "GB/s", putbw),
    ("am_rtt", "ns", am_rtt),
    ("am_rate", "Mop/s", am_rate),
    ("am_threads", "Mop/s", am_threads),
    ("am_all", "Mop/s", am_all::<200_000>),
    ("am_steps", "Mop/s", am_all::<1_000>),
    ("am_mixed", "Mop/s", am_mixed),
    ("am_bw", "GB/s", am_bw),
    ("am_vec", "GB/s", am_vec),
    ("barrier", "ns", barrier),
    ("allreduce8", "ns", allreduce8),
    ("allreduce1m", "ns", allreduce1m),
    ("histo1k", "Mop/s", histo::<1_000, false>),
    ("ig1k", "Mop/s", ig::<1_000, false>),
    ("histo", "Mop/s", histo::<1_000_000, false>),
    ("ig", "Mop/s", ig::<1_000_000, false>),
    ("histo_stream", "Mop/s", histo::<1_000_000, true>),
    ("histo_steps", "Mop/s", histo_steps),
    ("ig_stream", "Mop/s", ig::<1_000_000, true>),
];

pub struct Bench<'w> {
    pub world: &'w World,
    /// The round counts are divided by this, and then multiplied by `times`.
    pub scale: u64,
    pub times: u64,
    /// The most bytes that a kernel has held in lists that grow with `times`.
    pub lists: Cell<usize>,
}

impl Bench<'_> {
    /// On the first `pes` PEs, runs `round` a tenth as often as `rounds` to warm up, and then against the clock, with
    /// `finish` at the end of each. Returns the nanoseconds per timed round, and the number of rounds in all.
    #[inline(always)]
    pub fn time_until(
        &self,
        pes: usize,
        rounds: u64,
        mut round: impl FnMut(u64) -> Result<()>,
        finish: impl Fn() -> Result<()>,
    ) -> Result<(f64, u64)> {
        let timed = (rounds / self.scale).max(1) * self.times;
        let (warm_up, mut start) = (timed / 10, Instant::now());
        self.world.barrier()?;
        for numbers in [1..warm_up + 1, warm_up + 1..warm_up + timed + 1] {
            start = Instant::now();
            if self.world.my_pe() < pes {
                for number in numbers {
                    round(number)?;
                }
            }
            finish()?;
        }
        let each = start.elapsed().as_secs_f64() * 1e9 / timed as f64;
        self.world.barrier()?;
        Ok((each, warm_up + timed))
    }

    #[inline(always)]
    pub fn time(&self, pes: usize, rounds: u64, round: impl FnMut(u64) -> Result<()>) -> Result<(f64, u64)> {
        self.time_until(pes, rounds, round, || Ok(()))
    }
}

fn put8(bench: &Bench<'_>) -> Result<f64> {
    let (world, word) = (bench.world, bench.world.region::<u64>(1)?);
    let (each, rounds) = bench.time(1, ROUNDS, |number| {
        word.at(1).put_value(0, number)?;
        Ok(world.quiet()?)
    })?;
    ensure!(word.at(1).get_value(0)? == rounds, "wrong result");
    Ok(each)
}

fn get8(bench: &Bench<'_>) -> Result<f64> {
    let word = bench.world.region::<u64>(1)?;
    word.local().put_value(0, 41 + bench.world.my_pe() as u64)?;
    let read = |_| {
        ensure!(black_box(&word).at(1).get_value(0)? == 42, "wrong result");
        Ok(())
    };
    Ok(bench.time(1, ROUNDS, read)?.0)
}

fn fadd8(bench: &Bench<'_>) -> Result<f64> {
    let counter = bench.world.region::<u64>(1)?;
    let add = |number| {
        ensure!(counter.at(1).fetch_add(0, 1)? == number - 1, "wrong result");
        Ok(())
    };
    Ok(bench.time(1, ROUNDS, add)?.0)
}

fn pingpong(bench: &Bench<'_>) -> Result<f64> {
    let (me, flag) = (bench.world.my_pe(), bench.world.region::<u64>(1)?);
    let (each, rounds) = bench.time(2, ROUNDS, |number| {
        if me == 0 {
            flag.at(1).put_value(0, number)?;
        }
        flag.local().wait_until(0, |seen| seen == number)?;
        if me == 1 {
            flag.at(0).put_value(0, number)?;
        }
        Ok(())
    })?;
    ensure!(flag.at(0).get_value(0)? == rounds, "wrong result");
    Ok(each)
}

fn putbw(bench: &Bench<'_>) -> Result<f64> {
    put_and_quiet(bench, MIB, COPIES)
}

/// The bandwidth of puts of `len` bytes, each with a quiet.
pub fn put_and_quiet(bench: &Bench<'_>, len: usize, rounds: u64) -> Result<f64> {
    let (world, window, source) = (bench.world, bench.world.region::<u8>(len)?, vec![1; len]);
    let (each, _) = bench.time(1, rounds, |_| {
        window.at(1).put(0, &source)?;
        Ok(world.quiet()?)
    })?;
    ensure!(window.at(1).to_vec()? == source, "wrong result");
    Ok(len as f64 / each)
}

fn barrier(bench: &Bench<'_>) -> Result<f64> {
    let (world, arrivals) = (bench.world, bench.world.region::<usize>(1)?);
    let (each, _) = bench.time(world.num_pes(), ROUNDS, |_| Ok(world.barrier()?))?;
    arrivals.at(0).add(0, 1)?;
    world.barrier()?;
    ensure!(arrivals.at(0).load(0)? == world.num_pes(), "wrong result");
    Ok(each)
}

fn allreduce8(bench: &Bench<'_>) -> Result<f64> {
    let (world, pes) = (bench.world, bench.world.num_pes());
    let sum = |_| {
        ensure!(world.all_reduce(1i64, Sum)? == pes as i64, "wrong result");
        Ok(())
    };
    Ok(bench.time(pes, ROUNDS, sum)?.0)
}

fn allreduce1m(bench: &Bench<'_>) -> Result<f64> {
    let (world, pes) = (bench.world, bench.world.num_pes());
    let (source, mut sums) = (vec![1i64; MIB / 8], vec![0; MIB / 8]);
    let (each, _) = bench.time(pes, COPIES, |_| Ok(world.all_reduce_into(&source, &mut sums, Sum).map(drop)?))?;
    ensure!(sums.iter().all(|&sum| sum == pes as i64), "wrong result");
    Ok(each)
}
