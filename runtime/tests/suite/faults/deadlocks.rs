//! A job that cannot go on ends with the cause, and one that can is left alone.

use std::pin::Pin;
use std::sync::Mutex;
use std::task::Poll;
use std::time::{Duration, Instant};

use lamellae::array::{Layout, LocalLock};
use lamellae::{Array, Builder, DistributedLockGuard, Sum, World};
use rustix::process::{Signal, getpid, kill_process};

use super::{check_nothing_is_left, introduce, is_ours};
use crate::concurrent::foreign_block_on;
use crate::harness::{Program, check_finished, observe};

const PATIENCE: Duration = Duration::from_millis(200);

fn impatient() -> Builder {
    Builder::new().deadlock_time(PATIENCE)
}

/// Checks that the job ends with one message, and that for each entry of `expected` a line of that holds all of its words.
fn ends(builder: Builder, pes: usize, expected: &[&[&str]], program: impl Program) {
    let job = observe(builder, pes, program);
    assert!(!job.status.success(), "{job:?}");
    if is_ours() {
        assert_eq!(
            (job.status.code(), job.stderr.matches("deadlock; no PE can go on").count()),
            (Some(1), 1),
            "{job:?}"
        );
        for words in expected {
            let found = job.stderr.lines().any(|line| words.iter().all(|word| line.contains(word)));
            assert!(found, "no line has {words:?}:\n{}", job.stderr);
        }
        check_nothing_is_left(&job.stdout, pes);
    }
}

/// The line that is `below` lines under the caller's.
#[track_caller]
fn line(below: u32) -> String {
    format!("{}:{}:", file!(), std::panic::Location::caller().line() + below)
}

#[test]
fn a_word_that_nobody_writes() {
    let expected: &[&[&str]] = &[&["PE 1 waits in `wait_until`", &line(4)], &["PEs [0, 2]", "end of the program"]];
    ends(Builder::new(), 3, expected, |world| {
        let word = introduce(world).and_then(|()| world.region::<u32>(1))?;
        if world.my_pe() == 1 {
            word.local().wait_until(0, |word| word == 1)?;
        }
        Ok(())
    });
}

#[test]
fn two_locks_in_opposite_orders() {
    let expected: &[&[&str]] = &[
        &["PE 0 waits for the lock made at", &line(5), "PE 1 holds", &line(8)],
        &["PE 1 holds the lock made at", &line(4), "since", &line(5)],
    ];
    ends(impatient(), 2, expected, |world| {
        let first = introduce(world).and_then(|()| world.distributed_lock())?;
        let locks = [first, world.distributed_lock()?];
        let _own = locks[world.my_pe()].lock()?;
        world.barrier()?;
        Ok(locks[1 - world.my_pe()].lock().map(drop)?)
    });
}

#[test]
fn a_task_of_a_work_pool_waits_for_an_idle_pes_lock() {
    let expected: &[&[&str]] = &[&["waits for the lock", "holds"], &["`work_pool`", "for the other PEs' tasks"]];
    ends(impatient(), 2, expected, |world| {
        let lock = introduce(world).and_then(|()| world.distributed_lock())?;
        let _held = (world.my_pe() == 1).then(|| lock.lock()).transpose()?;
        Ok(world.work_pool((world.my_pe() == 0).then_some(()), |(), _| lock.lock().map(drop))?)
    });
}

#[test]
fn one_lock_twice() {
    let expected: &[&[&str]] =
        &[&["PE 1 waits for the lock", "PE 1 holds"], &["PE 0 waits in `write` for its own lock", "RwDarc"]];
    ends(impatient(), 2, expected, |world| {
        let (lock, value) = (world.distributed_lock()?, world.local_rw_darc(0)?);
        introduce(world)?;
        match world.my_pe() {
            0 => drop((value.read_async().wait()?, value.write()?)),
            _ => drop((lock.lock()?, lock.lock()?)),
        }
        Ok(())
    });
}

#[test]
fn two_teams_in_opposite_orders() {
    ends(
        impatient(),
        3,
        &[&["PE 0 waits in `barrier` of the team of PEs [0, 1]"], &["PEs [1, 2] waits in `barrier`"]],
        |world| {
            let pair = introduce(world).and_then(|()| world.split_strided(0, 1, 2))?;
            pair.as_ref().filter(|_| world.my_pe() == 0).map(|pair| pair.barrier()).transpose()?;
            Ok(world.barrier()?)
        },
    );
}

message!(Peek(array: Array<u64>) -> bool = |_| array.store_async(0, 1).await.is_ok());

#[test]
fn a_comparison_that_waits_for_the_array_that_is_being_sorted() {
    ends(impatient(), 2, &[&["PEs [0, 1] holds its own lock", "Array", "since", &line(6)]], |world| {
        let array = introduce(world).and_then(|()| world.array::<u64>(8, Layout::Block))?;
        let compare = |left: &u64, right: &u64| {
            assert!(world.my_pe() == 1 || world.call(1, Peek(array.clone())).is_ok());
            left.cmp(right)
        };
        Ok(array.sort_by(compare)?)
    });
}

#[test]
fn a_guard_that_is_held_across_a_collective() {
    let expected: &[&[&str]] = &[
        &["PE 0 holds its own lock", "Array", "since", &line(6)],
        &["PE 0 waits in `all_reduce`", &line(8)],
        &["PE 1 waits in `store`", "PE 0", &line(6)],
    ];
    ends(impatient(), 2, expected, |world| {
        let array = world.array::<u64>(2, Layout::Block)?.into_mode::<LocalLock>()?;
        let _guard = if world.my_pe() == 0 { Some(array.read_local()?) } else { None };
        introduce(world)?;
        let _ = if world.my_pe() == 1 { Some(array.store(0, 1)?) } else { None };
        Ok(world.all_reduce(1, Sum).map(drop)?)
    });
}

#[test]
fn threads_that_are_blocked_elsewhere_and_a_panic_that_waits_for_one() {
    let expected: &[&[&str]] = &[
        &["PE 1 panicked", "the sky fell"],
        &["PE 1 waits in `wait_until`"],
        &["PE 0 has a handler or task that waits in `barrier`"],
        &["blocked outside the runtime"],
    ];
    ends(impatient().workers(2), 2, expected, |world| {
        let word = introduce(world).and_then(|()| world.region::<u32>(1))?;
        if world.my_pe() == 1 {
            std::thread::scope(|scope| {
                scope.spawn(|| word.local().wait_until(0, |word| word == 1));
                panic!("the sky fell");
            });
        }
        Ok(foreign_block_on(world.barrier_async())?)
    });
}

const LONG: Duration = Duration::from_millis(700);

static KEPT: Mutex<Option<DistributedLockGuard>> = Mutex::new(None);

message!(Release() -> () = |_| drop(KEPT.lock().unwrap().take()));
message!(Doze() -> () = |_| std::thread::sleep(LONG));

/// Keeps waking itself, for a long time.
fn fidget() -> impl Future<Output = ()> {
    let start = Instant::now();
    std::future::poll_fn(move |cx| {
        if start.elapsed() > LONG { Poll::Ready(()) } else { (cx.waker().wake_by_ref(), Poll::Pending).1 }
    })
}

/// In each part, everything else waits for one thing that is slow.
#[test]
fn whatever_can_still_act_keeps_the_job_alive() {
    let job = observe(impatient(), 3, |world: &World| {
        let (me, word, lock) = (world.my_pe(), world.region::<u64>(1)?, world.distributed_lock()?);
        let (sleep, child) = (
            || std::thread::sleep(LONG),
            |script: &str| std::process::Command::new("sh").args(["-c", script]).output(),
        );
        let delays: [&(dyn Fn() -> anyhow::Result<()> + Sync); 7] = [
            &|| foreign_block_on(async { (fidget().await, Ok(())).1 }),
            &|| Ok(world.block_on(fidget())?),
            &|| Ok(world.spawn(fidget()).wait()?),
            &|| Ok(world.call(2, Doze())?),
            &|| Ok(child("sleep 0.7").map(drop)?),
            &|| (std::thread::park_timeout(LONG), Ok(())).1,
            &|| {
                let mut alarm = std::process::Command::new("sh").args(["-c", "sleep 1; kill -CONT $PPID"]).spawn()?;
                Ok(kill_process(getpid(), Signal::STOP).map(|()| drop(alarm.wait()))?)
            },
        ];
        for (number, delay) in (1..).zip(delays) {
            std::thread::scope(|scope| {
                (me == 1).then(|| scope.spawn(|| delay().map(|()| word.at(1).store(0, number)).unwrap()));
                (me == 1).then(|| word.local().wait_until(0, |word| word == number)).transpose()?;
                world.barrier()
            })?;
        }

        // Two futures that are always pending, and take turns through memory alone.
        let (start, mut turns) = (
            Instant::now(),
            Box::pin(async {
                for turn in (100 + me as u64..400).step_by(2).filter(|_| me < 2) {
                    word.local().wait_until_async(0, move |word| word == turn || turn == 100).await?;
                    std::thread::sleep(LONG / 300);
                    word.at(1 - me).store(0, turn + 1)?;
                }
                anyhow::Ok(())
            }),
        );
        world.block_on(Pin::as_mut(&mut turns))??;
        assert!(me == 2 || start.elapsed() > LONG / 2);

        // A collective that moves through shared memory in steps, and puts that send no message.
        let slowly = |a: u64, b: u64| (a.is_multiple_of(1 << 10).then(|| std::thread::sleep(LONG / 150)), a.max(b)).1;
        world.all_reduce(Vec::from_iter(0..1u64 << 18), slowly)?;
        let (start, far) = (Instant::now(), word.at((me + 1) % 3));
        world.block_on(async {
            while me == 0 && start.elapsed() < LONG {
                far.add(0, 1)?;
                world.quiet_async().await?;
            }
            anyhow::Ok(())
        })??;

        // A cycle of PEs 0 and 1, which a handler breaks.
        *KEPT.lock().unwrap() = (me == 0).then(|| lock.lock()).transpose()?;
        world.barrier()?;
        match me {
            1 => drop(lock.lock()?),
            2 => (sleep(), world.send(0, Release())?).1,
            _ => {}
        }
        Ok(world.barrier()?)
    });
    assert!(job.status.success() && !job.stderr.contains("lamellae:"), "{job:?}");
    check_finished(&job.stdout, 3);
}

#[cfg(feature = "tokio")]
message!(Timed(address: std::net::SocketAddr) -> () = |_| {
    tokio::time::sleep(LONG).await;
    tokio::net::TcpStream::connect(address).await.unwrap().readable().await.unwrap();
});

#[cfg(feature = "tokio")]
#[test]
fn timers_and_sockets_keep_the_job_alive() {
    let job = observe(impatient(), 1, |world: &World| {
        let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?;
        // The connection ends when the child does, which has the only handle to the listener.
        let mut child =
            std::process::Command::new("sleep").arg("2").stdin(std::os::fd::OwnedFd::from(listener)).spawn()?;
        world.call(0, Timed(address))?;
        Ok(child.wait().map(drop)?)
    });
    assert!(job.status.success(), "{job:?}");
}
