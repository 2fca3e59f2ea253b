//! The histogram and index-gather kernels. Each is one call on a cyclic array, given a list of random indices.
//!
//! With `STREAM`, each call gets only as many indices as the array has elements. It then uses no private table, as on a
//! large array, and does the same work as the C program.

use std::time::Instant;

use anyhow::{Result, ensure};
use lamellae::Sum;
use lamellae::array::{Layout, ReadOnly};
use lamellae::update::Add;

use crate::kernels::Bench;

const UPDATES: usize = 10_000_000;

impl Bench<'_> {
    /// The same indices as the C program draws. As there, `--scale 20` leaves their number alone. The caller holds
    /// that many `lists` of this length.
    fn indices(&self, len: usize, lists: usize) -> Vec<usize> {
        let mut state = 88_172_645_463_325_252 + self.world.my_pe();
        let draw = |_| {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            state % len
        };
        let count = UPDATES / (self.scale as usize / 20).max(1) * self.times as usize;
        self.lists.set(self.lists.get().max(lists * count * size_of::<usize>()));
        (0..count).map(draw).collect()
    }

    /// Millions of operations a second on all PEs together, if each does `count` in `work`.
    fn rate(&self, count: usize, work: impl FnOnce() -> lamellae::Result<()>) -> Result<f64> {
        self.world.barrier()?;
        let start = Instant::now();
        work()?;
        self.world.barrier()?;
        Ok((count * self.world.num_pes()) as f64 / start.elapsed().as_secs_f64() / 1e6)
    }
}

pub fn histo<const SLOTS: usize, const STREAM: bool>(bench: &Bench<'_>) -> Result<f64> {
    let table = bench.world.array::<u64>(SLOTS * bench.world.num_pes(), Layout::Cyclic)?;
    let indices = bench.indices(table.len(), 1);
    table.for_each_mut(|_, count| *count = 0)?;
    let rate = bench.rate(indices.len(), || match STREAM {
        true => indices
            .chunks(table.len())
            .try_for_each(|some| table.batch_update(Add, some.iter().map(|index| (index, 1)))),
        false => table.batch_update(Add, indices.iter().map(|index| (index, 1))),
    })?;
    // Weighing each count by its index shows an increment in the wrong slot too.
    let found = table.iter().enumerate().map(|(index, count)| (index + 1) * count as usize).reduce(Sum)?;
    let expected = bench.world.all_reduce(indices.iter().map(|index| index + 1).sum::<usize>(), Sum)?;
    ensure!(found == Some(expected), "wrong result");
    Ok(rate)
}

/// A histogram in batches of a thousand, each of which is only a few updates for each PE of a large job.
pub fn histo_steps(bench: &Bench<'_>) -> Result<f64> {
    let (world, pes) = (bench.world, bench.world.num_pes());
    let table = world.array::<u64>(1_000_000 * pes, Layout::Cyclic)?;
    let (mut random, mut sum) = (fastrand::Rng::with_seed(world.my_pe() as u64), 0);
    let step = |_| {
        let indices = (0..1000).map(|_| random.usize(..table.len())).inspect(|index| sum += index + 1);
        Ok(table.batch_update(Add, indices.map(|index| (index, 1)))?)
    };
    let (each, _) = bench.time_until(pes, 2_000, step, || Ok(world.barrier()?))?;
    let found = table.iter().enumerate().map(|(index, count)| (index + 1) * count as usize).reduce(Sum)?;
    ensure!(found == Some(world.all_reduce(sum, Sum)?), "wrong result");
    Ok(1e6 * pes as f64 / each)
}

pub fn ig<const SLOTS: usize, const STREAM: bool>(bench: &Bench<'_>) -> Result<f64> {
    let table = bench.world.array::<usize>(SLOTS * bench.world.num_pes(), Layout::Cyclic)?;
    table.for_each_mut(|index, element| *element = index)?;
    let (indices, table) = (bench.indices(table.len(), 2), table.into_mode::<ReadOnly>()?);
    // The C program writes to its output before the clock starts, too.
    let mut found = vec![usize::MAX; indices.len()];
    std::hint::black_box(&mut found).clear();
    let rate = bench.rate(indices.len(), || match STREAM {
        true => indices.chunks(table.len()).try_for_each(|some| table.batch_load_into(some, &mut found)),
        false => table.batch_load_into(&indices, &mut found),
    })?;
    ensure!(found == indices, "wrong result");
    Ok(rate)
}
