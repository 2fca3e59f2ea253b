//! Gateways that compute, stop or die. Run these under `xtask/hosts with 3`: with six PEs, a message from PE 3 to PE 1 then
//! goes by way of PEs 0 and 4.

use std::path::{Path, PathBuf};
use std::time::Duration;

use lamellae::{Builder, LogLevel, World};
use rustix::process::{Pid, Signal, kill_process};

use crate::faults::{check_ended, doom, introduce};
use crate::harness::{check_finished, observe};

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

#[test]
#[ignore = "needs three hosts"]
fn a_stall_report_names_the_gateways() {
    let job = observe(builder().stall_time(Duration::from_millis(300)), 6, |world| {
        let gateway = world.broadcast(4, std::process::id())?;
        world.barrier()?;
        if world.my_pe() == 3 {
            signal(gateway, Signal::STOP);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    std::thread::sleep(Duration::from_secs(4));
                    signal(gateway, Signal::CONT);
                });
                std::thread::sleep(Duration::from_millis(200));
                ask(world, 1)
            })?;
        }
        Ok(world.barrier()?)
    });
    assert!(job.status.success() && job.stderr.contains("::Double`, by way of PEs [0, 4]"), "{job:?}");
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
