//! The helper for users' own tests, on threads and on the simulated fabric.

use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Context;
use lamellae::testing::{Failure, Job};
use lamellae::{Builder, LogLevel, Sum, World};

use crate::launcher;

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Runs `program` on 3 PEs both ways. It has to fail, blame `pe`, and say `text` and the seed.
fn fails(timeout: Duration, pe: usize, text: &str, program: fn(&World) -> Outcome) {
    let job = Job::new(3).timeout(timeout).settings(Builder::new().log(LogLevel::Off));
    for (job, seed) in [(job.clone(), ""), (job.simulated(7), " (simulated, seed 7)")] {
        let failure = job.try_run(program).unwrap_err();
        assert_eq!((failure.to_string(), failure.pe()), (format!("{text}{seed}"), Some(pe)));
    }
}

const AMPLE: Duration = Duration::from_secs(100);
const SHORT: Duration = Duration::from_secs(2);

fn block() -> ! {
    loop {
        std::thread::park();
    }
}

#[test]
fn jobs_side_by_side_return_each_pes_value() {
    std::thread::scope(|scope| {
        for pes in 1..=4 {
            for job in [Job::new(pes).timeout(Duration::MAX), Job::new(pes).simulated(pes as u64)] {
                scope.spawn(move || {
                    let values = job.run(|world| Ok((world.my_pe(), world.all_reduce(1, Sum)?)));
                    assert_eq!(values, Vec::from_iter((0..pes).map(|pe| (pe, pes))));
                });
            }
        }
    });
}

#[test]
fn a_panic_is_reported_and_not_what_follows_from_it() {
    fails(AMPLE, 2, "PE 2 of 3 panicked: no luck on 2", |world| {
        assert!(world.my_pe() != 2, "no luck on {}", world.my_pe());
        world.barrier().unwrap();
        Ok(())
    });
}

#[test]
#[should_panic = "PE 0 of 1 panicked: no luck"]
fn run_passes_the_failure_on_as_a_panic() {
    Job::new(1).run(|_| -> Outcome { panic!("no luck") });
}

#[test]
fn an_error_is_reported_with_its_causes() {
    fails(AMPLE, 1, "PE 1 of 3 failed: reading the size: invalid digit found in string", |world| {
        ["1", "x", "1"][world.my_pe()].parse::<u8>().context("reading the size")?;
        Ok(world.barrier()?)
    });
}

#[test]
fn a_handlers_panic_is_reported() {
    message!(Explode() -> () = |_| panic!("in a handler"));
    for job in [Job::new(3), Job::new(3).simulated(1)] {
        let failure = job.try_run(|world| Ok(world.send(2, Explode())?)).unwrap_err();
        assert!(failure.pe() == Some(2) && failure.to_string().contains("in a handler"), "{failure}");
    }
}

#[test]
fn a_wait_that_never_ends_times_out() {
    fails(SHORT, 1, "timed out after 2s, with PE 1 of 3 still in the closure", |world| {
        let _region = world.region::<u64>(1)?;
        if world.my_pe() == 1 {
            world.block_on(std::future::pending::<()>())?;
        }
        Ok(())
    });
}

#[test]
fn a_pe_that_blocks_outside_the_runtime_is_named() {
    fails(SHORT, 1, "timed out after 2s, with PE 1 of 3 busy or blocked outside the runtime", |world| {
        if world.my_pe() == 1 { block() } else { Ok(world.barrier()?) }
    });
}

#[test]
fn a_pe_that_spins_is_named() {
    static SPIN: AtomicBool = AtomicBool::new(true);
    let failure = Job::new(2).timeout(SHORT).settings(Builder::new().log(LogLevel::Off)).try_run(|world| {
        while world.my_pe() == 1 && SPIN.load(Relaxed) {
            std::thread::yield_now();
        }
        Ok(())
    });
    SPIN.store(false, Relaxed);
    assert_eq!(failure.unwrap_err().pe(), Some(1));
}

#[test]
fn a_failure_does_not_wait_for_a_blocked_pe() {
    let start = Instant::now();
    let failure = Job::new(2).timeout(AMPLE).try_run(|world| -> Outcome {
        world.barrier()?;
        if world.my_pe() == 0 { block() } else { Err("no luck".into()) }
    });
    assert_eq!(failure.unwrap_err().to_string(), "PE 1 of 2 failed: no luck");
    assert!(start.elapsed() < AMPLE);
}

#[test]
fn a_seed_repeats_and_seeds_differ() {
    let order = |seed| Job::new(4).simulated(seed).run(|world| Ok(world.region::<u64>(1)?.at(0).fetch_add(0, 1)?));
    let orders = Vec::from_iter((0..6).map(order));
    assert_eq!(orders, Vec::from_iter((0..6).map(order)));
    assert!(orders.iter().any(|order| *order != orders[0]));
}

#[test]
fn a_job_that_cannot_start_says_why() {
    let failure = |job: Job| -> Failure { job.try_run(|_| Ok(())).unwrap_err() };
    assert!(failure(Job::new(0)).to_string().contains("from 1 to 4096"));
    let failure = failure(Job::new(2).settings(Builder::new().heap_size(1)));
    assert!(failure.pe().is_none() && failure.to_string().contains("LAMELLAE_HEAP_SIZE"), "{failure}");
}

#[test]
fn variables_for_jobs_are_ignored() {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "testing::jobs_side_by_side_return_each_pes_value"]);
    command.envs([("LAMELLAE_PES", "7"), ("LAMELLAE_BACKEND", "none"), ("LAMELLAE_HEAP_SIZE", "1")]);
    command.envs([("LAMELLAE_WORKERS", "2"), ("LAMELLAE_TYPO", "1"), ("PMI_SIZE", "2"), ("PMIX_RANK", "1")]);
    let piped = std::process::Stdio::piped;
    let run = launcher::finish(command.stdout(piped()).stderr(piped()).spawn().unwrap(), b"");
    assert!(run.stdout.contains("1 passed") && run.stderr.is_empty(), "{run:?}");
}

#[test]
fn float_collectives_over_many_pes_are_as_accurate_as_pairwise_sums() {
    // One after another, the ones would all be lost against PE 0's number.
    let sums = Job::new(32).run(|world| {
        let mine = if world.my_pe() == 0 { (1 << 24) as f32 } else { 1.0 };
        let (small, large) = (world.all_reduce(mine, Sum)?, world.all_reduce(vec![mine; 1000], Sum)?);
        Ok([small, large[0], large[999], world.scan(mine, Sum)?, world.scan(vec![mine; 132_000], Sum)?[0]])
    });
    assert!(sums[31].iter().all(|sum| (sum - (1 << 24) as f32 - 31.0).abs() <= 9.0), "{:?}", sums[31]);
}
