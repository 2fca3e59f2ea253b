//! Threads that outlast the program, and children that it forks.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use lamellae::array::{Layout, LocalLock};
use lamellae::{Builder, Error, Sum, World};
use rayon::prelude::*;
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::harness::{command, is_job, observe, ring};
use crate::launcher::finish;

static RAN: AtomicUsize = AtomicUsize::new(0);

message!(Run() -> () = |_| _ = RAN.fetch_add(1, SeqCst));

// Its threads are no handlers, but the job must not end under them.
message!(FanOut() -> () = |world| {
    std::thread::sleep(std::time::Duration::from_millis(20));
    (0..8).into_par_iter().try_for_each(|_| world.send(0, Run()).and_then(|()| world.flush())).unwrap();
});

#[test]
fn a_send_as_the_job_ends_runs_or_is_refused() {
    let test = || ();
    if is_job() {
        let start = |world: &World| {
            let (own, next) = (world.clone(), ring(world).1);
            let send = move |number| match number % 3 {
                0 => own.send(next, Run()),
                1 => own.task_group().spawn(async { _ = RAN.fetch_add(1, SeqCst) }),
                _ => own.send(next, Run()).inspect(|()| _ = own.flush()),
            };
            let sender = std::thread::spawn(move || (0..).find_map(|sent| Some((sent, send(sent).err()?))).unwrap());
            world.send(next, FanOut()).map(|()| sender)
        };
        let (sent, error): (usize, _) = lamellae::run(start).unwrap().join().unwrap();
        assert_eq!(error, Error::Closed);
        return println!("sent {}\nran {}", sent + 8, RAN.load(SeqCst));
    }
    for _ in 0..5 {
        let job = finish(command(&test, 2).spawn().unwrap(), b"");
        let total = |word| -> usize {
            job.stdout.lines().filter_map(|line| line.strip_prefix(word)?.parse::<usize>().ok()).sum()
        };
        assert!(job.status.success() && total("sent ") >= 16 && total("sent ") == total("ran "), "{job:?}");
    }
}

message!(Carry(_region: lamellae::SharedRegion<u64>) -> () = |_| {});

#[test]
fn a_forked_child_gets_errors_and_the_job_goes_on() {
    let job = observe(Builder::new(), 2, |world| {
        let (next, region, lock) = (ring(world).1, world.region::<u64>(1)?, world.distributed_lock()?);
        let array = world.array::<u64>(2, Layout::Block)?.into_mode::<LocalLock>()?;
        for fails in [false, true] {
            let guards = (lock.lock()?, array.write_local()?, world.context()?);
            // This leaves a decrement owed, which the child must not send too.
            world.call(world.my_pe(), Carry(region.clone()))?;
            world.send(next, Run())?;
            // SAFETY: the child calls only the library, which is what is being tested.
            let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
                assert_error!(world.send(next, Run()), Error::Forked, "forked child");
                assert_error!(world.call(next, Run()), Error::Forked);
                assert_error!(world.call_async(next, Run()).wait(), Error::Forked);
                assert_error!(region.at(next).put_value(0, 1), Error::Forked);
                assert_error!(region.at(next).fetch_add(0, 1), Error::Forked);
                assert_error!(world.barrier(), Error::Forked);
                assert_error!(world.poll(), Error::Forked);
                assert_error!(world.one_sided_region::<u8>(1), Error::Forked);
                drop(guards);
                assert_error!(array.load(0), Error::Forked);
                return if fails { Ok(world.quiesce()?) } else { Ok(()) };
            };
            assert_eq!(waitpid(Some(child), WaitOptions::empty())?.unwrap().1.exit_status(), Some(fails.into()));
            assert!(lock.try_lock()?.is_none());
        }
        world.quiesce()?;
        assert_eq!((world.all_reduce(RAN.load(SeqCst), Sum)?, region.local().load(0)?), (4, 0));
        Ok(())
    });
    assert!(job.status.success() && job.stderr.matches("a forked child of PE").count() == 2, "{job:?}");
}

message!(Occupy() -> () = |world| {
    let flag = world.one_sided_region::<u64>(1).unwrap();
    let (own, raised, began) = (world.clone(), flag.clone(), std::time::Instant::now());
    std::thread::spawn(move || {
        while began.elapsed() < std::time::Duration::from_secs(3) {
            own.send(0, Run()).and_then(|()| own.flush()).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        raised.local().unwrap().store(0, 1).unwrap();
    });
    flag.local().unwrap().wait_until_async(0, |flag| flag == 1).await.unwrap();
});

#[test]
fn a_thread_that_holds_up_the_end_of_the_job_is_reported_once() {
    let job = crate::harness::observe(lamellae::Builder::new(), 1, |world| Ok(world.send(0, Occupy())?));
    assert!(job.status.success() && job.stderr.matches("keep handlers busy").count() == 1, "{job:?}");
}
