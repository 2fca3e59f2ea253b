//! Counts what a histogram costs the worst PE of a large job, with the real runtime on the simulated fabric.
//!
//! It prints lines of `name value unit`. No time is measured, since the PEs take turns on one core.

mod meter;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lamellae::array::{Layout, ReadOnly};
use lamellae::update::Add;
use lamellae::{Builder, Sum, World};
use lamellae_core::sim::{self, NetworkUse, Options};
use meter::Account;

const USAGE: &str = "\
usage: scale PES [OPTION...]
  --routing on|off   force it; by default the job's shape decides
  --skewed           half of the updates go to one PE in 64, instead of all being uniform
  --per-host PES     64 by default
  --updates N        by each PE; 131072 by default";

/// Each PE's share of the histogram. The whole is too large for a private table.
const BUCKETS: usize = 1 << 12;
const LEAST_BUCKETS: usize = 1 << 23;

/// As over libfabric and UCX.
const MAX_MESSAGE: usize = 32 << 10;

struct Job {
    pes: usize,
    per_host: usize,
    updates: usize,
    is_skewed: bool,
    settings: Builder,
}

fn arguments() -> Result<Job> {
    use lexopt::prelude::*;

    let mut job = Job { pes: 0, per_host: 64, updates: 1 << 17, is_skewed: false, settings: Builder::new() };
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("routing") => match parser.value()?.to_str() {
                Some(value @ ("on" | "off")) => job.settings = job.settings.routing(value == "on"),
                _ => bail!("--routing takes on or off"),
            },
            Long("skewed") => job.is_skewed = true,
            Long("per-host") => job.per_host = parser.value()?.parse().context("--per-host takes a number")?,
            Long("updates") => job.updates = parser.value()?.parse().context("--updates takes a number")?,
            Value(pes) if job.pes == 0 => job.pes = pes.parse().context(USAGE)?,
            other => bail!("{}\n{USAGE}", other.unexpected()),
        }
    }
    ensure!(job.pes > 0 && job.per_host > 0, USAGE);
    Ok(job)
}

/// A number for each bucket, so that one sum shows an update that was lost, repeated or misplaced.
fn weight(bucket: usize) -> u64 {
    let mixed = (bucket as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40
}

fn histogram(world: &World, job: &Job, account: &Account) -> Result<()> {
    let share = BUCKETS.max(LEAST_BUCKETS / job.pes);
    let counts = world.array::<u64>(share * job.pes, Layout::Block)?;
    let (mut random, mut sent) = (fastrand::Rng::with_seed(world.my_pe() as u64), 0u64);
    let hot = job.pes.div_ceil(64);
    let updates = (0..job.updates).map(|_| {
        // The busy PEs are the first, so they share a host too.
        let owners = if job.is_skewed && random.bool() { hot } else { job.pes };
        let bucket = random.usize(..share * owners);
        sent += weight(bucket);
        (bucket, 1)
    });
    account.forget_peak();
    counts.batch_update(Add, updates)?;
    let counts = counts.into_mode::<ReadOnly>()?;
    let found = counts.local_indices().zip(counts.local()).map(|(bucket, count)| count * weight(bucket)).sum();
    let [sent, found, total] = world.all_reduce([sent, found, counts.local().iter().sum()], Sum)?;
    ensure!(sent == found && total == (job.pes * job.updates) as u64, "wrong result");
    Ok(())
}

fn main() -> Result<()> {
    let (job, mut options) = (arguments()?, Options::new(0));
    options.placement = (0..job.pes).map(|pe| pe / job.per_host).collect();
    (options.max_message, options.steady_latency) = (MAX_MESSAGE, Some(Duration::from_micros(2)));
    options.time_limit = Duration::from_secs(3600);
    // Handing the turn to a thread on another core takes much longer.
    let mut one_core = rustix::thread::CpuSet::new();
    one_core.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &one_core)?;

    let outcome = sim::run(job.pes, &options, |transport| {
        let account = Account::open();
        job.settings.clone().run_on(transport, |world| histogram(world, &job, account)).map(|()| account.peak())
    });
    let memory = outcome.results.into_iter().collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or(0);
    let mean = |pe: &NetworkUse| pe.bytes.checked_div(pe.messages);
    println!("network_peers {} PEs", outcome.network.iter().map(|pe| pe.peers).max().unwrap_or(0));
    println!("buffer_memory {} KiB", memory.div_ceil(1024));
    println!("mean_frame {} bytes", outcome.network.iter().filter_map(mean).min().unwrap_or(0));
    Ok(())
}
