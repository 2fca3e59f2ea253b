//! A wait that lasts too long says what it waits for, and the job goes on.

use std::time::{Duration, Instant};

use lamellae::{Builder, Darc, Sum, World};

use crate::concurrent::foreign_block_on;
use crate::harness::{Program, observe};

/// Long enough for a report and for the arrival query after it, on a busy machine.
const LATE: Duration = Duration::from_millis(2500);

/// Runs a job that must succeed, and checks that for each entry of `expected` one report holds all of its words.
pub fn reports(pes: usize, expected: &[&[&str]], program: impl Program) -> String {
    let job = observe(Builder::new().stall_time(Duration::from_millis(500)), pes, program);
    assert!(job.status.success(), "{job:?}");
    for words in expected {
        let found = job.stderr.lines().any(|line| words.iter().all(|word| line.contains(word)));
        assert!(found, "no report has {words:?}:\n{}", job.stderr);
    }
    job.stderr
}

/// How a report ends if its call is `below` lines under the caller's.
#[track_caller]
fn site(below: u32) -> String {
    format!("(at {}:{}:", file!(), std::panic::Location::caller().line() + below)
}

fn dawdle(world: &World, pes: &[usize]) {
    std::thread::sleep(if pes.contains(&world.my_pe()) { LATE } else { Duration::ZERO });
}

#[test]
fn a_collective_names_its_call_site_and_all_who_are_missing() {
    let all_reduce = ["PE 0 has waited", "in `all_reduce` (type u64", &site(3)];
    reports(5, &[&all_reduce, &["`all_reduce`", "PEs [2, 3]"]], |world| {
        dawdle(world, &[2, 3]);
        Ok(world.all_reduce(1u64, Sum).map(drop)?)
    });
}

message!(Await(flag: lamellae::SharedRegion<u32>) -> () = |_| {
    flag.local().wait_until_async(0, |flag| flag == 1).await.unwrap();
});

#[test]
fn calls_locks_and_futures_on_any_executor_say_what_they_wait_for() {
    let expected: &[&[&str]] = &[
        &["PE 0 has waited", "for PE 1 to answer `", "::Await`", &site(13)],
        &["PE 0 has waited", "for PE 1 to answer `", "::Await`", &site(13)],
        &["PE 0 has waited", "for the lock made at", "stalls.rs", "PE 1 holds", &site(13)],
        &["PE 0 has waited", "in `barrier` for PEs [1]", &site(13)],
        &["PE 0 has waited", "in `wait_until`", &site(13)],
        &["PE 1 has waited", "in `wait_until`", "stalls.rs"],
    ];
    let reports = reports(2, expected, |world| {
        let (flag, lock) = (world.region::<u32>(1)?, world.distributed_lock()?);
        let held = (world.my_pe() == 1).then(|| lock.lock()).transpose()?;
        world.barrier()?;
        let waits: [&(dyn Fn() -> lamellae::Result<()> + Sync); 6] = [
            &|| (0..200).try_for_each(|_| world.send(1, Await(flag.clone()))),
            &|| world.call(1, Await(flag.clone())),
            &|| foreign_block_on(world.call_async(1, Await(flag.clone()))),
            &|| lock.lock().map(drop),
            &|| foreign_block_on(world.barrier_async()),
            &|| foreign_block_on(flag.local().wait_until_async(0, |flag| flag == 1)).map(drop),
        ];
        if world.my_pe() == 0 {
            std::thread::scope(|scope| {
                waits.map(|wait| scope.spawn(wait)).map(|thread| thread.join().unwrap().unwrap())
            });
            return Ok(());
        }
        dawdle(world, &[1]);
        drop(held);
        (0..2).try_for_each(|pe| flag.at(pe).store(0, 1))?;
        Ok(world.barrier()?)
    });
    // Two hundred handlers wait for one thing.
    assert!(reports.matches("PE 1 has waited").count() < 5, "{reports}");
}

// A real deadlock would last for ever; this one gives up.
message!(Grab(lock: Darc<std::sync::Mutex<()>>) -> () = |_| {
    let start = Instant::now();
    while lock.try_lock().is_err() && start.elapsed() < LATE {
        std::thread::sleep(Duration::from_millis(5));
    }
});

#[test]
fn a_handler_that_is_stuck_on_a_foreign_lock_is_named() {
    reports(2, &[&["PE 1 has spent", "in the handler of `", "::Grab`", "lock"]], |world| {
        let lock = world.darc(std::sync::Mutex::new(()))?;
        let _held = (world.my_pe() == 1).then(|| lock.lock());
        world.barrier()?;
        if world.my_pe() == 0 {
            world.call(1, Grab(lock.clone()))?;
        }
        Ok(world.barrier()?)
    });
}
