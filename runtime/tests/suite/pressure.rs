//! Many waiters, floods of handlers that suspend, deep recursion, and memory that has been freed.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use lamellae::{Builder, Bytes, Darc, Error, HeapReport, RwDarc, Sum, World};

use crate::harness::{job, job_with, observe, ring};

/// How many handlers have started on a PE and not ended, and the most that have been.
#[derive(Default)]
struct Gauge([AtomicUsize; 2]);

impl Gauge {
    async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        self.0[1].fetch_max(self.0[0].fetch_add(1, SeqCst) + 1, SeqCst);
        (work.await, self.0[0].fetch_sub(1, SeqCst)).0
    }
}

/// Awaits `future`, and counts how often it is polled.
async fn counting<T>(polls: &AtomicUsize, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    poll_fn(|cx| (polls.fetch_add(1, SeqCst), future.as_mut().poll(cx)).1).await
}

message!(Add(total: RwDarc<usize>, gauge: Darc<Gauge>, _ballast: Bytes) -> () = |_| {
    *gauge.during(total.write_async()).await.unwrap() += 1;
});

message!(Forward(pe: usize, add: Add) -> () = |world| world.send(pe, add).unwrap());

/// The window for suspended handlers is then 1 MiB.
fn tight() -> Builder {
    Builder::new().backlog_limit(4 << 20)
}

#[test]
fn the_message_that_releases_a_flood_gets_through() {
    job_with(tight(), |world| {
        for total in [world.local_rw_darc(0)?, world.global_rw_darc(0)?] {
            let (gauge, guard) =
                (world.darc(Gauge::default())?, (world.my_pe() == 0).then(|| total.write()).transpose()?);
            world.barrier()?;
            (0..8000 / world.num_pes())
                .try_for_each(|_| world.send(0, Add(total.clone(), gauge.clone(), Bytes::default())))?;
            world.barrier()?;
            drop(guard);
            world.quiesce()?;
            let sum = *total.read()?;
            assert_eq!(world.all_reduce(sum, Sum)?, 8000 / world.num_pes() * world.num_pes());
        }
        Ok(())
    });
}

#[test]
fn suspended_handlers_hold_back_their_senders_and_theirs() {
    let program = |world: &World| {
        for is_forwarded in [false, true] {
            let (total, gauge) = (world.local_rw_darc(0)?, world.darc(Gauge::default())?);
            let guard = total.write()?;
            world.barrier()?;
            let add = || Add(total.clone(), gauge.clone(), vec![0; 4000].into());
            match world.my_pe() {
                0 => std::thread::sleep(Duration::from_millis(1500)),
                1 => {}
                _ if is_forwarded => (0..20_000).try_for_each(|_| world.send(1, Forward(0, add())))?,
                _ => (0..20_000).try_for_each(|_| world.send(0, add()))?,
            }
            let early = gauge.0[1].load(SeqCst);
            drop(guard);
            world.quiesce()?;
            assert!(world.my_pe() > 0 || *total.read()? == 20_000 && early < 10_000, "{early} were suspended");
        }
        Ok(())
    };
    let job = observe(tight(), 3, program);
    assert!(job.status.success(), "{job:?}");
}

#[test]
fn a_pending_collective_or_lock_is_polled_only_a_few_times() {
    job(|world| {
        let (team, polls) = (world.split_by_host()?, std::sync::Arc::new(AtomicUsize::new(0)));
        let (lock, group) = (world.distributed_lock()?, world.task_group());
        for number in 0..500 {
            let (sum, guard, polls) = (team.all_reduce_async(number, Sum), lock.lock_async(), polls.clone());
            let (size, counted) = (team.num_pes(), polls.clone());
            group.spawn(async move { assert_eq!(counting(&polls, sum).await, Ok(number * size)) })?;
            group.spawn(async move { counting(&counted, guard).await.unwrap().unlock().unwrap() })?;
        }
        world.block_on(world.spawn(group.wait_async()))???;
        assert!(polls.load(SeqCst) <= 3000, "{polls:?}");
        Ok(world.quiesce()?)
    });
}

message!(Fibonacci(gauge: Darc<Gauge>, n: u64) -> u64 = |world| {
    if n < 2 {
        return n;
    }
    let (first, second) = (world.call_async(ring(world).0, Fibonacci(gauge.clone(), n - 1)), world.call_async(ring(world).1, Fibonacci(gauge.clone(), n - 2)));
    gauge.during(async { first.await.unwrap() + second.await.unwrap() }).await
});

#[test]
fn recursive_calls_go_depth_first() {
    let peak = Builder::new().pes(1).run(|world| {
        let gauge = world.darc(Gauge::default())?;
        assert_eq!(world.call(0, Fibonacci(gauge.clone(), 26))?, 121_393);
        Ok::<_, Error>(gauge.0[1].load(SeqCst))
    });
    // Breadth first, it is over 100,000.
    assert!(peak.as_ref().is_ok_and(|&peak| peak < 30_000), "{peak:?} were suspended");
}

message!(Note(log: Darc<lamellae::Mutex<Vec<usize>>>, number: usize) -> () = |_| log.lock().push(number));

// Calls and sends in turn, while the PE is crowded with recursion.
message!(Count(log: Darc<lamellae::Mutex<Vec<usize>>>) -> () = |world| {
    for number in 0..600 {
        match number % 5 {
            0 => world.send(0, Note(log.clone(), number)).unwrap(),
            4 => world.call_async(0, Note(log.clone(), number)).await.unwrap(),
            _ => drop(world.call_async(0, Note(log.clone(), number))),
        }
    }
});

#[test]
fn a_handlers_messages_keep_their_order_among_deeper_calls() {
    let program = |world: &World| {
        let (gauge, log) = (world.darc(Gauge::default())?, world.darc(lamellae::Mutex::default())?);
        let deep = world.call_async(0, Fibonacci(gauge, 22));
        if world.my_pe() == 1 {
            world.call(1, Count(log.clone()))?;
        }
        assert_eq!(deep.wait()?, 17_711);
        world.quiesce()?;
        assert!(world.my_pe() > 0 || log.lock().iter().copied().eq(0..600));
        Ok(())
    };
    let job = observe(Builder::new(), 2, program);
    assert!(job.status.success(), "{job:?}");
}

message!(Grow(_ballast: Bytes) -> () = |world| world.call_async(0, Grow(vec![1; 1 << 20].into())).await.unwrap());

#[test]
fn endless_recursion_ends_with_its_cause() {
    let ended = Builder::new().pes(1).run(|world| world.call(0, Grow(Bytes::default())));
    assert_error!(ended, Error::TooManySuspended { .. }, "recurse less");
}

fn size(report: &HeapReport) -> usize {
    report.pools().iter().map(|pool| pool.bytes()).sum()
}

#[test]
fn idle_pools_go_back_at_a_quiesce() {
    job(|world| {
        let team = world.split(Some(0), -(world.my_pe() as i64))?.unwrap();
        let kept = world.region::<u8>(2 << 20)?;
        drop((world.region::<u8>(17 << 20)?, team.region::<u8>(17 << 20)?, world.one_sided_region::<u8>(17 << 20)?));
        world.quiesce()?;
        let sizes = [world.symmetric_heap()?, team.symmetric_heap()?, world.one_sided_heap()?].map(|heap| size(&heap));
        assert!(sizes.iter().all(|&size| size <= 4 << 20), "{sizes:?}");
        let again = team.region::<u8>(17 << 20)?;
        again.at(0).put_value(5, 1).and_then(|()| kept.at(0).put_value(5, 2))?;
        world.barrier()?;
        assert_eq!((again.at(0).get_value(5)?, kept.at(0).get_value(5)?), (1, 2));
        Ok(())
    });
}

message!(Ballast(bytes: Bytes) -> usize = |_| bytes.len());

#[test]
#[ignore = "it needs a /dev/shm of 64 MiB to itself"]
fn idle_pools_go_back_before_an_allocation_fails() {
    let program = |world: &World| {
        let (team, large) = (world.split_by_host()?, 40 << 20);
        for round in 0..8 {
            match (round % 4, round / 4 == world.my_pe()) {
                (0, _) => drop(world.region::<u8>(large / 2)?),
                (1, true) => drop(world.one_sided_region::<u8>(large)?),
                (2, _) => drop(team.region::<u8>(large / 2)?),
                (3, true) => assert_eq!(world.call(0, Ballast(vec![1; large].into()))?, large),
                _ => {}
            }
            world.barrier()?;
        }
        Ok(())
    };
    let job = observe(Builder::new(), 2, program);
    assert!(job.status.success(), "{job:?}");
}

/// Shared memory's own collectives then get no buffers, and decline.
#[test]
#[ignore = "it needs a /dev/shm of 64 MiB to itself"]
fn collectives_go_on_when_shared_memory_is_full() {
    assert!(std::env::var_os("TEST_SMALL_SHM").is_some(), "not run: this test fills /dev/shm");
    let job = observe(Builder::new(), 2, |world| {
        world.barrier()?;
        let name = format!("/dev/shm/filler-{}", world.my_pe());
        let mut filler = std::fs::File::create(&name)?;
        std::fs::remove_file(name)?;
        let filled = std::io::copy(&mut std::io::repeat(1), &mut filler);
        assert_eq!(filled.unwrap_err().kind(), std::io::ErrorKind::StorageFull);
        world.barrier()?;
        for len in [200, 600, 5000] {
            assert!(world.all_reduce(vec![world.my_pe() + 1; len], lamellae::Sum)? == vec![3; len], "{len}");
            assert!(world.broadcast(1, vec![world.my_pe(); len])? == vec![1; len], "{len}");
        }
        Ok(world.barrier()?)
    });
    assert!(job.status.success(), "{job:?}");
}

message!(Wide(taken: Darc<AtomicUsize>, more: usize, _ballast: Bytes) -> () = |world| {
    // It weighs as many small handlers would, if it had to wait behind the call.
    let weight = std::mem::MaybeUninit::<[u8; 40_000]>::uninit();
    std::future::ready(()).await;
    std::hint::black_box(&weight);
    if taken.fetch_add(1, SeqCst) == 0 {
        drop(world.call_async(0, Ballast(Bytes::default())));
    }
    (0..more).for_each(|_| world.send(0, Wide(taken.clone(), 0, vec![0; 4000].into())).unwrap());
});

#[test]
fn by_default_a_frontier_of_300_megabytes_fits_in_the_queues_with_a_call_among_it() {
    let memory = rustix::system::sysinfo();
    if (memory.totalram * u64::from(memory.mem_unit)) < 2 << 30 {
        return println!("not run: it needs 2 GiB of memory");
    }
    let taken = Builder::new().pes(1).run(|world| {
        let taken = world.darc(AtomicUsize::new(0))?;
        world.send(0, Wide(taken.clone(), 75_000, Bytes::default()))?;
        world.quiesce().map(|()| taken.load(SeqCst))
    });
    assert_eq!(taken, Ok(75_001));
}
