//! Puts from the device of PE 0 to that of PE 1, each followed by a quiet.
//!
//! Where PE 1's memory is mapped, a second line gives the bare driver: an asynchronous copy between the same two addresses,
//! and a stream synchronization. The two take turns in batches, and each figure is its median batch.

use std::time::Instant;

use anyhow::{Result, bail, ensure};

use crate::kernels::Bench;

const BATCHES: usize = 21;

pub fn run(bench: &Bench<'_>, names: &[&str]) -> Result<()> {
    ensure!(bench.world.num_pes() > 1, "the kernels need two PEs or more; set LAMELLAE_PES=2");
    for &name in names {
        let (bytes, rounds, unit) = match name {
            "gpu_put8" => (8, 2000, "ns"),
            "gpu_putbw" => (64 << 20, 100, "GB/s"),
            _ => bail!("no GPU kernel `{name}`; there are gpu_put8 and gpu_putbw"),
        };
        for (time, suffix) in put(bench, bytes / 8, (rounds / bench.scale).max(1))?.into_iter().zip(["", "_bare"]) {
            println!("{name}{suffix} {:.2} {unit}", if unit == "ns" { time } else { bytes as f64 / time });
        }
    }
    Ok(())
}

/// On PE 0, the nanoseconds for one put, and for one bare copy if that is possible.
fn put(bench: &Bench<'_>, words: usize, rounds: u64) -> Result<Vec<f64>> {
    let (world, data) = (bench.world, Vec::from_iter(1..=words as u64));
    let (source, target) = (world.device_region::<u64>(words)?, world.device_region::<u64>(words)?);
    let mut times = [Vec::new(), Vec::new()];
    if world.my_pe() == 0 {
        let (stream, mapped) = (world.gpu()?.stream()?, target.at(1).device_ptr()?);
        let ours = || Ok(target.at(1).put_from(0, &source).and_then(|()| world.quiet())?);
        source.local().put(0, &data).and_then(|()| world.quiet())?;
        ours()?;
        ensure!(target.at(1).to_vec()? == data, "wrong result");
        for _ in 0..BATCHES {
            times[0].push(time(rounds, ours)?);
            let Some(mapped) = mapped else { continue };
            // SAFETY: both regions are this long, and outlive the synchronization.
            let bare = || unsafe { stream.copy(source.device_ptr(), mapped, 8 * words) };
            times[1].push(time(rounds, || Ok(bare().and_then(|()| stream.synchronize())?))?);
        }
    }
    world.barrier()?;
    times.iter_mut().for_each(|batches| batches.sort_by(f64::total_cmp));
    Ok(times.iter().filter_map(|batches| batches.get(BATCHES / 2).copied()).collect())
}

fn time(rounds: u64, round: impl Fn() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..rounds).try_for_each(|_| round())?;
    Ok(start.elapsed().as_secs_f64() * 1e9 / rounds as f64)
}
