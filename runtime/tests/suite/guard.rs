//! Jobs that `init` starts, and several jobs in one process.

use anyhow::bail;
use lamellae::{Backend, Builder, Error, Sum};

use crate::harness::{command, is_job, launcher};
use crate::launcher::{Finished, finish};

/// Runs `program` as each of three PEs, under a launcher and by its own start.
fn processes(program: impl Fn() -> anyhow::Result<()>) -> [Finished; 2] {
    if is_job() {
        std::process::exit(program().map_or_else(|error| (eprintln!("Error: {error}"), 1).1, |()| 0));
    }
    let launched = command(&program, 3);
    let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
    alone
        .args(launched.get_args().skip_while(|word| *word != "--exact"))
        .env("LAMELLAE_PES", "3")
        .env("TEST_IS_JOB", "1");
    let piped = std::process::Stdio::piped;
    assert_eq!(launcher(), "lamellae-run", "not run: this test is of our own launcher");
    [launched, alone].map(|mut job| finish(job.stdin(piped()).stdout(piped()).stderr(piped()).spawn().unwrap(), b""))
}

message!(Say(job: u8) -> () = |_| println!("job {job}"));

#[test]
fn one_job_follows_another() {
    for job in processes(|| {
        let first = lamellae::init()?;
        let _in_scope = first.region::<u64>(1)?;
        first.send_all(Say(1))?;
        let old = (*first).clone();
        first.finish()?;
        assert_eq!(lamellae::run(|world| world.send_all(Say(2)).and_then(|()| world.all_reduce(1, Sum)))?, 3);
        let third = lamellae::init()?;
        assert_eq!(old.barrier(), Err(Error::Closed));
        Ok(third.send_all(Say(3))?)
    }) {
        assert!(job.status.success() && job.stderr.is_empty(), "{job:?}");
        assert_eq!([1, 2, 3].map(|number| job.stdout.matches(&format!("job {number}\n")).count()), [9; 3]);
    }
}

#[test]
fn a_pe_that_skips_the_second_job_ends_it() {
    for job in processes(|| {
        if lamellae::init()?.my_pe() != 1 {
            lamellae::init()?.finish()?;
        }
        Ok(())
    }) {
        assert!(!job.status.success() && job.stderr.contains("PE 1 exited with status 0"), "{job:?}");
    }
}

#[test]
fn an_error_that_drops_the_guard_is_shown() {
    for job in processes(|| {
        let world = lamellae::init()?;
        if world.my_pe() == 1 {
            bail!("no luck");
        }
        Ok(world.barrier()?)
    }) {
        assert!(!job.status.success() && job.stderr.contains("no luck"), "{job:?}");
    }
}

#[test]
fn a_panic_that_drops_the_guard_ends_the_job() {
    for job in processes(|| {
        let world = lamellae::init()?;
        let flag = world.region::<u64>(1)?;
        assert_ne!(world.my_pe(), 1, "no luck");
        Ok(flag.local().wait_until(0, |word| word != 0).map(drop)?)
    }) {
        assert!(job.status.code() == Some(101) && job.stderr.contains("no luck"), "{job:?}");
    }
}

message!(Fail() -> () = |_| panic!("no luck"));

#[test]
fn alone_a_failure_is_returned_or_is_a_panic() {
    let failing = || Builder::new().pes(1).init().inspect(|world| world.send(0, Fail()).unwrap()).unwrap();
    assert_error!(failing().finish(), Error::Panicked { .. }, "no luck");
    assert!(std::panic::catch_unwind(|| drop(failing())).is_err());
    assert_error!(Builder::new().backend(Backend::Local).pes(2).init(), Error::Startup(_), "use `run`");
}
