//! A wait that lasts too long says what it waits for, and the job goes on.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::time::Duration;

use lamellae::{Builder, Darc, Sum, World};

use crate::concurrent::foreign_block_on;
use crate::harness::{Program, be_a_pe, command, is_job};
use crate::launcher::finish;

/// Runs a job that must succeed, and checks that for each entry of `expected` one report holds all of its words. Until then,
/// [`is_reported`] is false in the job.
pub fn reports(pes: usize, expected: &[&[&str]], program: impl Program) -> String {
    if is_job() {
        be_a_pe(Builder::new().stall_time(Duration::from_millis(500)), program);
    }
    let name = format!("reported-{}-{:?}", std::process::id(), std::thread::current().id());
    let flag = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let mut job = command(&program, pes).env("TEST_REPORTED", &flag).spawn().unwrap();
    let (lines, mut missing) = (BufReader::new(job.stderr.take().unwrap()).lines(), expected.to_vec());
    let hear = |line: std::io::Result<String>| {
        let line = line.unwrap();
        missing.retain(|words| !words.iter().all(|word| line.contains(word)));
        missing.is_empty().then(|| std::fs::write(&flag, "").unwrap());
        line + "\n"
    };
    let (job, stderr) = std::thread::scope(|scope| {
        let listener = scope.spawn(|| String::from_iter(lines.map(hear)));
        (finish(job, b""), listener.join().unwrap())
    });
    assert!(job.status.success() && missing.is_empty(), "no report has {missing:?}:\n{stderr}\n{job:?}");
    std::fs::remove_file(flag).map(|()| stderr).unwrap()
}

fn is_reported() -> bool {
    Path::new(&std::env::var_os("TEST_REPORTED").unwrap()).exists()
}

/// Sleeps until the reports are in, or it is clear that they will not come.
fn await_reports() {
    (0..6000).take_while(|_| !is_reported()).for_each(|_| std::thread::sleep(Duration::from_millis(10)));
}

/// How a report ends if its call is `below` lines under the caller's.
#[track_caller]
fn site(below: u32) -> String {
    format!("(at {}:{}:", file!(), std::panic::Location::caller().line() + below)
}

fn dawdle(world: &World, pes: &[usize]) {
    pes.contains(&world.my_pe()).then(await_reports);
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
    lock.try_lock().is_err().then(await_reports);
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
