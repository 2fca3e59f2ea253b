//! Gateways that compute, stop or die. Run these under `xtask/hosts with 3`: with six PEs, a message from PE 3 to PE 1 then
//! goes by way of PEs 0 and 4.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use lamellae::{Builder, LogLevel, World};
use rustix::process::{Pid, Signal, kill_process};

use crate::faults::{check_ended, doom, introduce};
use crate::harness::{check_finished, observe, rank};

fn builder() -> Builder {
    let hosts = std::env::var("TEST_HOSTS").map_or(0, |hosts| hosts.split(' ').count());
    assert_eq!(hosts, 3, "not run: this test needs `xtask/hosts with 3`");
    Builder::new().routing(true)
}

message!(Double(number: usize) -> usize = |_| 2 * number);

fn await_file(path: &Path) {
    while !path.exists() {
        std::thread::sleep(Duration::from_millis(5));
    }
}

message!(Dawdle(until: PathBuf) -> () = |_| await_file(&until));

fn ask(world: &World, number: usize) -> lamellae::Result<()> {
    world.call_async(1, Double(number)).wait().map(|answer| assert_eq!(answer, 2 * number))
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

#[test]
#[ignore = "needs three hosts"]
fn gateways_forward_while_their_programs_and_handlers_compute() {
    let job = observe(builder().log(LogLevel::Info), 6, |world| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let done = folder.join(format!("forwarded-{}", world.broadcast(0, std::process::id())?));
        world.barrier()?;
        if world.my_pe() == 4 {
            // The progress thread takes this one.
            world.send(4, Dawdle(done.clone()))?;
        }
        if world.my_pe() == 3 {
            std::thread::sleep(Duration::from_millis(100));
            (0..200).try_for_each(|number| ask(world, number))?;
            std::fs::write(&done, "")?;
        }
        await_file(&done);
        world.quiesce()?;
        Ok((world.my_pe() == 3).then(|| std::fs::remove_file(&done)).transpose().map(drop)?)
    });
    assert!(
        job.status.success() && ["PE 0: routed 200 ", "PE 4: routed 200 "].iter().all(|it| job.stderr.contains(it)),
        "{job:?}"
    );
    check_finished(&job.stdout, 6);
}

/// Runs `work` on PE 3 while PE `victim` is stopped for some `seconds`.
fn while_stopped(
    world: &World,
    victim: usize,
    seconds: u64,
    work: impl FnOnce() -> lamellae::Result<()>,
) -> lamellae::Result<()> {
    let pid = world.broadcast(victim, std::process::id())?;
    world.barrier()?;
    if world.my_pe() == 3 {
        signal(pid, Signal::STOP);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_secs(seconds));
                signal(pid, Signal::CONT);
            });
            std::thread::sleep(Duration::from_millis(200));
            work()
        })?;
    }
    world.barrier()
}

fn impatient() -> Builder {
    builder().stall_time(Duration::from_millis(300))
}

#[test]
#[ignore = "needs three hosts"]
fn a_stall_report_names_the_gateways() {
    let job = observe(impatient(), 6, |world| Ok(while_stopped(world, 4, 4, || ask(world, 1))?));
    assert!(job.status.success() && job.stderr.contains("::Double`, by way of PEs [0, 4]"), "{job:?}");
}

message!(Halve(number: usize) -> usize = |_| number / 2);

/// Twelve PEs take two hops: from PE 3 to PE 7 by way of PE 4, and back by way of PE 6.
#[test]
#[ignore = "needs three hosts"]
fn the_way_back_is_named_and_a_blocking_call_avoids_it() {
    let job = observe(builder().stall_time(Duration::from_secs(2)), 12, |world| {
        introduce(world)?;
        let work = || {
            for number in 0..50 {
                world.send(7, Double(number)).and_then(|()| world.flush())?;
                assert_eq!(world.call(7, Halve(2 * number))?, number);
            }
            world.call_async(7, Double(1)).wait().map(drop)
        };
        Ok(while_stopped(world, 6, 5, work)?)
    });
    let is_named = job.stderr.contains("::Double`, by way of PEs [6, 4]");
    assert!(job.status.success() && is_named && !job.stderr.contains("::Halve`"), "{job:?}");
}

message!(Ballast(_bytes: Vec<u8>) -> () = |_| ());

#[test]
#[ignore = "needs three hosts"]
fn a_flood_of_a_stopped_pe_is_reported_with_its_target() {
    let job = observe(impatient().backlog_limit(16 << 20), 6, |world| {
        Ok(while_stopped(world, 1, 5, || (0..12_000).try_for_each(|_| world.send(1, Ballast(vec![0; 4000]))))?)
    });
    let last =
        job.stderr.lines().filter(|line| line.contains("PE 4 has") && line.ends_with("forward messages to PEs [1]"));
    assert!(job.status.success() && last.count() == 1, "{job:?}");
    assert!(job.stderr.contains("room to send to PEs [1], by way of PEs [0]"), "{job:?}");
}

#[test]
#[ignore = "needs three hosts"]
fn a_pe_that_would_not_route_is_named() {
    let job = observe(builder().routing(rank() != 2), 6, |_| Ok(()));
    let words = ["not started alike", "PE 2 ", "LAMELLAE_ROUTING 0"];
    assert!(!job.status.success() && words.iter().all(|it| job.stderr.contains(it)), "{job:?}");
}

#[test]
#[ignore = "needs three hosts"]
fn a_gateway_that_dies_is_the_pe_that_is_named() {
    let job = observe(builder(), 6, |world| {
        let gateway = world.broadcast(4, std::process::id())?;
        introduce(world)?;
        for number in (0..).take_while(|_| world.my_pe() == 3) {
            if number == 100 {
                doom();
                signal(gateway, Signal::KILL);
            }
            ask(world, number)?;
        }
        Ok(world.barrier()?)
    });
    check_ended(&job, 6, 137, &["PE 4", "SIGKILL"]);
}

/// The word passes between the network and shared memory. The PE becomes another program, so that the launcher does not end the
/// job before the others have heard.
#[test]
#[ignore = "needs three hosts"]
fn no_survivor_is_blamed_for_a_death() {
    let job = observe(builder(), 9, |world| {
        world.barrier()?;
        if world.my_pe() == 4 {
            return Err(std::process::Command::new("sleep").arg("2").exec().into());
        }
        let error = world.barrier().unwrap_err();
        println!("blamed: {error}");
        std::thread::sleep(Duration::from_secs(1));
        Err(error.into())
    });
    let blamed = Vec::from_iter(job.stdout.lines().filter_map(|line| line.strip_prefix("blamed: ")));
    assert!(!blamed.is_empty() && blamed.iter().all(|error| error.starts_with("PE 4 failed")), "{job:?}");
}
