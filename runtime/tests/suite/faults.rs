//! Whatever happens to one PE, the job ends promptly, says why, and leaves nothing behind.

mod deadlocks;
mod peers;
mod stalls;
mod surroundings;
mod unread;

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::bail;
use lamellae::{Builder, Bytes, World};

use crate::harness::{Program, be_a_pe, command, is_job, launcher, observe, rank};
use crate::launcher::{Finished, finish, pe_counts};

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

/// Prints what [`check_ended`] needs: the process id, and the shared-memory files that the PE maps.
pub fn introduce(world: &World) -> lamellae::Result<()> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let files = maps.split_whitespace().filter(|word| word.starts_with("/dev/shm/"));
    println!("left? /proc/{}/fd/1 {}", std::process::id(), files.collect::<Vec<_>>().join(" "));
    world.barrier()
}

/// A doomed job never ends by itself, so its end is the event. This only tells a prompt one from a time-out, such as a link's.
const AMPLE: f64 = 20.0;

/// Marks the moment from which the job has to end.
pub fn doom() {
    println!("doomed at {}", now());
}

fn doomed_at(job: &Finished) -> f64 {
    let doomed = job.stdout.lines().find_map(|line| line.strip_prefix("doomed at ")?.parse().ok());
    doomed.unwrap_or_else(|| panic!("the fault did not happen: {job:?}"))
}

pub fn check_nothing_is_left(stdout: &str, pes: usize) {
    let lines: Vec<_> = stdout.lines().filter_map(|line| line.strip_prefix("left? ")).collect();
    let left = || lines.iter().flat_map(|line| line.split_whitespace()).find(|path| Path::new(path).exists());
    // Other launchers do not wait for the processes that they kill.
    (0..2000).take_while(|_| left().is_some()).for_each(|_| std::thread::sleep(Duration::from_millis(10)));
    assert_eq!((lines.len(), left()), (pes, None), "{stdout}");
}

fn is_ours() -> bool {
    ["lamellae-run", "self"].contains(&launcher().as_str())
}

/// Checks that the job has ended as promised: with `status`, and one message that has all of `words`.
pub fn check_ended(job: &Finished, pes: usize, status: i32, words: &[&str]) {
    assert!(!job.status.success(), "{job:?}");
    if is_ours() {
        assert!(now() - doomed_at(job) < AMPLE, "it took too long: {job:?}");
        // UCX may abort a PE that replies to a dead one, with a message of its own.
        if job.stderr.contains("Fatal: unexpected error") {
            return check_nothing_is_left(&job.stdout, pes);
        }
        // ROFI prints about a connection that ends while it is being called.
        let messages = job.stderr.lines().filter(|line| !line.starts_with("[ROFI ")).count();
        assert_eq!((job.status.code(), messages), (Some(status), 1), "{job:?}");
        assert!(words.iter().all(|word| job.stderr.contains(word)), "{job:?}");
        check_nothing_is_left(&job.stdout, pes);
    }
}

/// The size of a job with a victim, which is PE 1, and at least one other.
fn size() -> usize {
    pe_counts().into_iter().max().unwrap().clamp(2, 3)
}

fn ends(status: i32, words: &[&str], program: impl Program) {
    check_ended(&observe(Builder::new(), size(), program), size(), status, words);
}

message!(Ballast(_bytes: Bytes) -> () = |_| {});

/// PE 1 meets its `fate` in the middle of traffic, which the others keep up for ever.
fn amid_traffic(world: &World, fate: impl Fn() -> anyhow::Result<()>) -> anyhow::Result<()> {
    let region = world.region::<u8>(100_000)?;
    introduce(world)?;
    for round in 0.. {
        region.put_all(0, &[1; 100_000])?;
        world.send_all(Ballast(vec![0; round % 7 * 20_000].into()))?;
        if round == 20 && world.my_pe() == 1 {
            doom();
            fate()?;
        }
        world.barrier()?;
    }
    Ok(())
}

fn kill_self() -> anyhow::Result<()> {
    Ok(rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)?)
}

#[test]
fn a_task_of_a_work_pool_has_a_thread_call_a_collective() {
    ends(1, &["`work_pool`", "has called a collective"], |world| {
        introduce(world)?;
        doom();
        let elsewhere = || std::thread::scope(|scope| scope.spawn(|| world.barrier()).join().unwrap());
        Ok(world.work_pool((world.my_pe() == 0).then_some(()), |(), _| elsewhere())?)
    });
}

#[test]
fn a_task_of_a_work_pool_panics() {
    ends(101, &["PE 0 panicked: the sky fell"], |world| {
        introduce(world)?;
        doom();
        world.work_pool((world.my_pe() == 0).then_some(()), |(), _| panic!("the sky fell"))
    });
}

#[test]
fn a_pe_catches_the_panic_of_a_task_of_a_work_pool() {
    ends(1, &["PE 0", "panicked inside `work_pool`"], |world| {
        introduce(world)?;
        doom();
        let task = |(), _: &mut _| -> anyhow::Result<()> { std::panic::resume_unwind(Box::new(())) };
        let pool = std::panic::AssertUnwindSafe(|| world.work_pool((world.my_pe() == 0).then_some(()), task));
        std::panic::catch_unwind(pool).unwrap_or(Ok(()))?;
        Ok(world.barrier()?)
    });
}

#[test]
fn a_pe_panics() {
    ends(101, &["PE 1 panicked: the sky fell", "faults.rs"], |world| amid_traffic(world, || panic!("the sky fell")));
}

#[test]
fn a_pe_is_killed() {
    ends(137, &["PE 1", "SIGKILL"], |world| amid_traffic(world, kill_self));
}

#[test]
fn a_pe_returns_an_error() {
    ends(1, &["PE 1 failed: no luck"], |world| amid_traffic(world, || bail!("no luck")));
}

#[test]
fn a_pe_exits_with_zero() {
    ends(1, &["PE 1 exited with status 0"], |world| amid_traffic(world, || std::process::exit(0)));
}

#[test]
fn every_pe_fails_at_once() {
    ends(1, &["no luck"], |world| {
        introduce(world)?;
        doom();
        bail!("no luck")
    });
}

/// Each way to go, with the job's status and the words of its message.
const FATES: [(&str, i32, &str); 4] = [
    ("panic", 101, "PE 1 panicked: the sky fell"),
    ("kill", 137, "PE 1 was killed by SIGKILL"),
    ("error", 1, "PE 1 failed: no luck"),
    ("exit", 1, "PE 1 exited with status 0"),
];

fn meet_fate() -> anyhow::Result<()> {
    doom();
    match std::env::var("TEST_FATE")?.as_str() {
        "panic" => panic!("the sky fell"),
        "kill" => kill_self(),
        "error" => bail!("no luck"),
        _ => std::process::exit(0),
    }
}

/// Runs `program` once for each fate, and passes on what happened and what should have.
fn for_each_fate(program: impl Program, check: impl Fn(&Finished, i32, &str)) {
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    for (fate, status, words) in FATES {
        check(&finish(command(&program, size()).env("TEST_FATE", fate).spawn().unwrap(), b""), status, words);
    }
}

#[test]
fn a_pe_goes_while_the_others_are_leaving() {
    let program = |world: &World| {
        introduce(world)?;
        if world.my_pe() == 1 {
            std::thread::sleep(Duration::from_millis(100));
            meet_fate()?;
        }
        Ok(())
    };
    for_each_fate(program, |job, status, words| check_ended(job, size(), status, &[words]));
}

/// The runtime is not there yet to hear of a panic or an error, so those are an exit with a status.
#[test]
fn a_pe_goes_before_it_joins() {
    if !is_job() && launcher() == "openmpi" {
        return println!("not run: whether Open MPI notices depends on which process is first");
    }
    if is_job() && rank() == 1 {
        let _ = meet_fate();
        std::process::exit(1);
    }
    // Hydra drops the job's output if it kills a PE in the middle of a request, so each job is timed from its start.
    let started = std::cell::Cell::new(now());
    for_each_fate(
        |_: &World| Ok(()),
        |job, status, _| {
            let is_named = job.stderr.matches("lamellae: ").count() == 1 && job.stderr.contains("lamellae: PE 1 ");
            assert!(
                if is_ours() { job.status.code() == Some(status) && is_named } else { !job.status.success() },
                "{job:?}"
            );
            assert!(now() - started.replace(now()) < AMPLE, "{job:?}");
        },
    );
}

message!(Die() -> () = |_| {
    doom();
    kill_self().unwrap();
});

#[test]
fn a_pe_is_killed_after_its_program_has_ended() {
    ends(137, &["PE 1", "SIGKILL"], |world| {
        introduce(world)?;
        if world.my_pe() == 0 {
            std::thread::sleep(Duration::from_millis(100));
            world.send(1, Die())?;
        }
        Ok(())
    });
}

/// It can be read only where it was written.
#[derive(serde::Serialize, serde::Deserialize)]
#[serde(try_from = "u32")]
struct Garbled(u32);

impl TryFrom<u32> for Garbled {
    type Error = &'static str;

    fn try_from(process: u32) -> Result<Self, Self::Error> {
        if process == std::process::id() { Ok(Self(process)) } else { Err("it is from elsewhere") }
    }
}

message!(Garble(_garbled: Garbled) -> () = |_| println!("it ran"));

#[test]
fn a_send_that_cannot_be_decoded_runs_nothing() {
    let job = observe(Builder::new(), size(), |world| {
        introduce(world)?;
        doom();
        if world.my_pe() == 0 {
            world.send(1, Garble(Garbled(std::process::id())))?;
        }
        Ok(())
    });
    check_ended(&job, size(), 1, &["PE 1", "refused a message", "Garble"]);
    assert!(!job.stdout.contains("it ran"));
}

struct Brittle;

impl Drop for Brittle {
    fn drop(&mut self) {
        doom();
        panic!("it shattered");
    }
}

#[test]
fn the_destructor_of_a_darcs_value_panics() {
    ends(1, &["a destructor", "PE 1", "it shattered"], |world| {
        introduce(world)?;
        drop(world.darc((world.my_pe() == 1).then(|| Brittle))?);
        Ok(world.quiesce()?)
    });
}

#[test]
fn a_destructor_panics_during_another_panic() {
    let job = observe(Builder::new(), 2, |world| {
        let _brittle = (world.my_pe() == 1).then(|| Brittle);
        assert!(world.my_pe() != 1, "the sky fell");
        Ok(())
    });
    let is_shown = |text| job.stderr.contains(&format!("PE 1 panicked: {text} (at {}", file!()));
    assert!(!job.status.success() && (is_shown("the sky fell") && is_shown("it shattered") || !is_ours()), "{job:?}");
}

#[test]
fn the_operator_of_a_reduction_in_the_background_panics() {
    ends(1, &["a collective panicked", "cannot add", "faults.rs"], |world| {
        introduce(world)?;
        doom();
        Ok(world.all_reduce_async(1u64, |_: u64, _: u64| -> u64 { panic!("cannot add") }).wait().map(drop)?)
    });
}

/// The panic must not surface in whatever call happens to run the task, whose caller might catch it and then wait for ever.
#[test]
fn the_destructor_of_an_abandoned_tasks_output_panics() {
    ends(1, &["a task", "PE 1", "it shattered"], |world| {
        introduce(world)?;
        if world.my_pe() == 1 {
            let flag = world.one_sided_region::<u32>(1)?;
            let raised = flag.local()?.wait_until_async(0, |flag| flag == 1);
            drop(world.spawn(async { raised.await.map(|_| Brittle) }));
            flag.part().store(0, 1)?;
            let _ =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| world.block_on(std::future::pending::<()>())));
        }
        Ok(())
    });
}

message!(Explode() -> () = |_| panic!("boom"));

#[test]
fn a_handler_with_no_caller_panics_while_everybody_computes() {
    ends(1, &["Explode", "PE 1", "boom"], |world| {
        introduce(world)?;
        if world.my_pe() == 0 {
            doom();
            world.send(1, Explode())?;
        }
        loop {
            std::thread::park();
        }
    });
}

#[test]
fn a_handler_whose_caller_has_gone_panics() {
    ends(1, &["Explode", "PE 1", "boom"], |world| {
        introduce(world)?;
        if world.my_pe() == 0 {
            doom();
            drop(world.call_async(1, Explode()));
        }
        Ok(())
    });
}

#[test]
fn a_pe_skips_a_barrier_and_finishes() {
    ends(1, &["`barrier`", "the end of the program"], |world| {
        introduce(world)?;
        doom();
        if world.my_pe() == 1 { Ok(()) } else { Ok(world.barrier()?) }
    });
}

#[test]
fn leaks_and_growth_are_logged_and_exit_does_not_hang() {
    let job = observe(Builder::new().log(lamellae::LogLevel::Info), 2, |world| {
        let region = world.region::<u8>(3_000_000)?;
        if world.my_pe() == 1 {
            std::mem::forget(region);
        }
        Ok(())
    });
    assert!(job.status.success(), "{job:?}");
    assert!(
        job.stderr.contains("PE 0 leaked 3000000 bytes") && job.stderr.contains("symmetric heap has 1 extra pool"),
        "{job:?}"
    );
}

#[test]
fn a_caught_panic_in_combining_updates_loses_none_in_silence() {
    struct Checked;
    impl lamellae::update::Update<u8> for Checked {
        type Operand = u8;
        const COMBINE: Option<lamellae::update::Combine<u8>> =
            Some(lamellae::update::Combine::new(0, |a, b| a.checked_add(b).unwrap()));

        fn apply(value: &mut u8, operand: u8) {
            *value = value.wrapping_add(operand);
        }
    }
    let job = observe(Builder::new(), 1, |world| {
        let map = world.distributed_map::<u32, u8>()?;
        let flood = || (0..100_000).try_for_each(|_| map.update(Checked, 1, 200));
        assert!(!matches!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(flood)), Ok(Ok(()))));
        Ok(map.quiet()?)
    });
    // If this thread was held up, the progress thread has done the combining.
    let is_told = ["lost earlier ones", "combining or encoding"].iter().any(|cause| job.stderr.contains(cause));
    assert!(!job.status.success() && is_told, "{job:?}");
}
