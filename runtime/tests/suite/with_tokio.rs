//! The `tokio` feature.

#![expect(clippy::redundant_closure, reason = "a closure's type tells the harness which test to run again")]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use anyhow::Result;
use lamellae::array::Layout;
use lamellae::update::Add;
use lamellae::{Builder, Darc, Sum, World};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Handle, Runtime};
use tokio::time::{sleep, timeout};

use crate::harness::{Program, is_job, job, job_with, ring};

const NAP: Duration = Duration::from_millis(20);

fn multi_thread(workers: usize) -> Runtime {
    runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build().unwrap()
}

message!(Double(value: usize) -> usize = |_| 2 * value);

// It says which thread started it.
message!(Nap(count: Darc<AtomicUsize>) -> String = |_| {
    let (began, thread) = (Instant::now(), std::thread::current().name().unwrap().to_owned());
    sleep(NAP).await;
    assert!(began.elapsed() >= NAP);
    assert!(timeout(NAP / 10, std::future::pending::<()>()).await.is_err());
    count.fetch_add(1, SeqCst);
    thread
});

// It does more than tokio allows a task between two yields, and yields too.
message!(Echo(rounds: u32) -> u32 = |_| {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let mut far = tokio::spawn(async move { listener.accept().await.unwrap().0 }).await.unwrap();
    near.set_nodelay(true).unwrap();
    let mut sum = 0;
    for round in 0..rounds {
        near.write_u32(round).await.unwrap();
        sum += far.read_u32().await.unwrap();
        if round < 5 {
            tokio::task::yield_now().await;
        }
    }
    sum
});

/// Handlers sleep and use sockets while this thread blocks.
fn handlers_use_tokio(world: &World) -> Result<()> {
    let (count, next) = (world.darc(AtomicUsize::new(0))?, ring(world).1);
    assert_eq!(world.call(next, Echo(300))?, 299 * 150);
    (0..50).try_for_each(|_| world.send(next, Nap(count.clone())))?;
    world.quiesce()?;
    assert_eq!(count.load(SeqCst), 50);
    world.block_on(async { sleep(NAP).await })?;
    world.spawn(async { sleep(NAP).await }).wait()?;
    let call = world.call_async(next, Double(4));
    assert_eq!(world.block_on(tokio::spawn(call))???, 8);
    world.block_on(async {
        for _ in 0..1000 {
            tokio::task::coop::consume_budget().await;
        }
    })?;
    Ok(())
}

#[test]
fn handlers_get_a_runtime_if_the_program_has_none() {
    job(|world| handlers_use_tokio(world));
}

#[test]
fn workers_get_it_too() {
    job_with(Builder::new().workers(2), |world| handlers_use_tokio(world));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_job_keeps_the_multi_thread_runtime_that_it_starts_in() {
    let own = Handle::current().id();
    job(move |world| {
        assert!(!is_job() || Handle::current().id() == own);
        handlers_use_tokio(world)
    });
}

#[tokio::test]
async fn a_job_may_block_a_current_thread_runtime() {
    job(|world| handlers_use_tokio(world));
}

#[test]
fn a_job_may_block_the_only_worker() {
    fn in_a_task(program: impl Program + Send + 'static) {
        let runtime = multi_thread(1);
        runtime.block_on(runtime.spawn(async { job(program) })).unwrap();
    }
    in_a_task(|world| handlers_use_tokio(world));
}

#[test]
fn the_progress_thread_runs_handlers_that_sleep() {
    job(|world| {
        let count = world.darc(AtomicUsize::new(0))?;
        let call = world.call_async(world.my_pe(), Nap(count.clone()));
        while count.load(SeqCst) == 0 {
            std::thread::sleep(NAP / 10);
        }
        assert_eq!(call.wait()?, "lamellae-progress");
        Ok(())
    });
}

async fn await_everything(world: World) -> Result<()> {
    let ((me, next, previous), pes) = (ring(&world), world.num_pes());
    let calls: Vec<_> = (0..100).map(|value| tokio::spawn(world.call_async(next, Double(value)))).collect();
    for (value, call) in calls.into_iter().enumerate() {
        assert_eq!(call.await??, 2 * value);
    }
    assert_eq!(world.all_reduce_async(vec![1; 5000], Sum).await?, [pes; 5000]);

    let (region, context) = (world.region_async::<usize>(2).await?, world.context()?);
    region.at(next).via(&context).put_async(0, vec![me + 1]).await?;
    context.quiet_async().await?;
    assert_eq!(region.at(next).get_async(0, 1).await?, [me + 1]);
    assert_eq!(region.local().wait_until_async(0, |value| value > 0).await?, previous + 1);

    let lock = world.distributed_lock_async().await?;
    let guard = lock.lock_async().await?;
    let seen = region.at(0).load_async(1).await?;
    sleep(NAP / 10).await;
    region.at(0).swap_async(1, seen + 1).await?;
    drop(guard);

    let array = world.array_async::<usize>(1000, Layout::Block).await?;
    array.batch_update_async(Add, Vec::from_iter((0..1000).map(|index| (index, 1)))).await?;
    let map = world.distributed_map_async::<usize, usize>().await?;
    map.insert(me, 7)?;
    map.quiet_async().await?;
    world.barrier_async().await?;
    assert_eq!(region.at(0).load_async(1).await?, pes);
    assert_eq!(array.reduce_async(Sum).await?, Some(1000 * pes));
    assert_eq!(map.get_async(next).await?, Some(7));

    let count = world.darc_async(AtomicUsize::new(0)).await?;
    world.send(next, Nap(count.clone()))?;
    world.quiesce_async().await?;
    assert_eq!(count.load(SeqCst), 1);
    Ok(())
}

#[test]
fn spawned_tasks_await_every_kind_of_operation() {
    job(|world| {
        let runtime = multi_thread(2);
        runtime.block_on(runtime.spawn(await_everything(world.clone())))?
    });
}

#[test]
fn so_does_a_current_thread_runtime() {
    job(|world| runtime::Builder::new_current_thread().enable_all().build()?.block_on(await_everything(world.clone())));
}

#[test]
fn a_call_that_times_out_still_ends_before_quiesce_does() {
    job(|world| {
        let count = world.darc(AtomicUsize::new(0))?;
        let call = world.call_async(ring(world).1, Nap(count.clone()));
        // On a busy machine the answer may come first.
        Handle::current().block_on(async { timeout(NAP / 10, call).await }).ok().transpose()?;
        world.quiesce()?;
        assert_eq!(count.load(SeqCst), 1);
        Ok(())
    });
}

message!(Step(done: Darc<AtomicUsize>, step: usize) -> () = |_| assert_eq!(done.fetch_add(1, SeqCst), step));

/// No test can make a task change workers. So two tasks that each hold one take turns at its steps.
#[test]
fn a_task_that_changes_workers_keeps_the_order_of_its_writes_and_messages() {
    job(|world| {
        let ((me, next, _), runtime, turns) = (ring(world), multi_thread(2), Arc::new(Barrier::new(2)));
        let (map, done) = (world.distributed_map::<(usize, usize), usize>()?, world.darc(AtomicUsize::new(0))?);
        let halves = [0, 1].map(|half| {
            let (world, map, done, turns) = (world.clone(), map.clone(), done.clone(), turns.clone());
            runtime.spawn(async move {
                for step in 0..200 {
                    turns.wait();
                    match step {
                        _ if step % 2 != half => {}
                        ..100 => map.batch_insert([step, step + 1].map(|key| ((me, key), step))).unwrap(),
                        _ => world.send(next, Step(done.clone(), step - 100)).unwrap(),
                    }
                }
            })
        });
        halves.into_iter().try_for_each(|half| runtime.block_on(half))?;
        world.quiesce()?;
        assert_eq!(map.batch_get((0..100).map(|key| (me, key)))?, Vec::from_iter((0..100).map(Some)));
        assert_eq!(done.load(SeqCst), 100);
        Ok(())
    });
}

#[test]
fn each_of_many_tasks_that_poll_sees_its_store() {
    job(|world| {
        let (flags, runtime) = (world.region::<u64>(300)?, multi_thread(2));
        let waits =
            Vec::from_iter((0..300).map(|at| runtime.spawn(flags.local().wait_until_async(at, |flag| flag > 0))));
        world.barrier()?;
        runtime.block_on(async {
            for (at, wait) in waits.into_iter().enumerate() {
                flags.at(ring(world).1).swap_async(at, at as u64 + 1).await?;
                assert_eq!(wait.await??, at as u64 + 1);
            }
            Ok(())
        })
    });
}

/// Prints the median latencies that a task sees.
#[test]
#[ignore = "a measurement"]
fn latency() {
    async fn median<T>(name: &str, start: impl Fn() -> lamellae::Pending<T>) -> Result<String> {
        let mut times = Vec::new();
        for _ in 0..1000 {
            let began = Instant::now();
            start().await?;
            times.push(began.elapsed());
        }
        times.sort_unstable();
        Ok(format!("{name}: median {:?}, nine in ten under {:?}", times[500], times[900]))
    }
    let job = crate::harness::observe(Builder::new(), 2, |world| {
        let (runtime, world) = (multi_thread(1), world.clone());
        runtime.block_on(runtime.spawn(async move {
            if world.my_pe() == 0 {
                eprintln!("{}", median("call", || world.call_async(1, Double(1))).await?);
            }
            eprintln!("{}", median("barrier", || world.barrier_async()).await?);
            Ok(())
        }))?
    });
    assert!(job.status.success(), "{job:?}");
    eprint!("{}", job.stderr);
}
