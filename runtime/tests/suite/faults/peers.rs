//! Telling a dead peer from a slow one, without the launcher's help.

use std::process::Command;
use std::time::Duration;

use lamellae::{Builder, Error, SharedRegion, World};
use rustix::process::{Signal, getpid, kill_process};

use super::stalls::reports;
use super::{AMPLE, doom, doomed_at, is_ours, kill_self, now, size};
use crate::harness::{is_job, observe, rank};

/// PE 1 runs below a process that outlives it and keeps its connection to the launcher, which therefore sees nothing.
#[test]
fn a_death_that_the_launcher_misses_fails_waiting_calls() {
    if is_job() && rank() == 1 && std::env::var_os("TEST_BELOW").is_none() {
        let mut arguments = std::env::args_os();
        Command::new(arguments.next().unwrap()).args(arguments).env("TEST_BELOW", "1").status().unwrap();
        std::thread::sleep(Duration::from_secs(100));
    }
    let job = observe(Builder::new().link_timeout(Duration::from_secs(5)), size(), |world| {
        world.barrier()?;
        if world.my_pe() == 1 {
            std::thread::sleep(Duration::from_millis(100));
            doom();
            kill_self()?;
        }
        let outcome = world.barrier();
        println!("it knows: {}", matches!(outcome, Err(Error::PeerFailed { .. })));
        Ok(outcome?)
    });
    assert!(!job.status.success() && now() - doomed_at(&job) < AMPLE, "{job:?}");
    assert!(job.stdout.contains("it knows: true") && (job.stderr.contains("PE 1 failed") || !is_ours()), "{job:?}");
}

/// Stops PE 1 until the reports are in. The others then call `meanwhile`, and all meet in a barrier.
fn stop_one(world: &World, meanwhile: impl Fn(&SharedRegion<u64>) -> lamellae::Result<()>) -> anyhow::Result<()> {
    let (words, pid) = (world.region::<u64>(2)?, world.all_gather(std::process::id())?[1]);
    words.at(1).add(0, 1)?;
    world.barrier()?;
    if world.my_pe() == 1 {
        let script =
            format!("until [ -e \"$TEST_REPORTED\" ]; do sleep 0.1; kill -0 $PPID || exit; done; kill -CONT {pid}");
        let mut alarm = Command::new("sh").args(["-c", &script]).spawn()?;
        // The others may still need it to leave the last barrier.
        words.local().wait_until(0, |present| present == 2 * world.num_pes() as u64 - 1)?;
        kill_process(getpid(), Signal::STOP)?;
        alarm.wait()?;
    } else {
        words.at(1).add(0, 1)?;
        meanwhile(&words)?;
    }
    Ok(world.barrier()?)
}

#[test]
fn a_pe_that_is_stopped_is_reported_and_not_declared_dead() {
    reports(size(), &[&["`barrier`", "PEs [1]"]], |world| stop_one(world, |_| Ok(())));
}

/// On a network that the target's CPU drives, the barrier gets no further than its quiet.
#[test]
fn a_stopped_pe_is_named_when_it_holds_up_an_atomic() {
    reports(size(), &[&["`barrier`", "PEs [1]"]], |world| {
        stop_one(world, |words| {
            std::thread::sleep(Duration::from_millis(200));
            words.at(1).add(1, 1)
        })
    });
}
