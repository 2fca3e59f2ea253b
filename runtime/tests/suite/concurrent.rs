use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, Wake};
use std::time::{Duration, Instant};

use lamellae::update::Add;
use lamellae::{Builder, Darc, Error, SharedRegion, Sum};

use crate::harness::{job, job_with, pattern, ring};

/// Computes, without calling the library, until `done`.
fn compute_until(done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::yield_now();
    }
}

/// An executor that knows nothing of the runtime.
pub fn foreign_block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (std::pin::pin!(future), Arc::new(Unpark(std::thread::current())).into());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::park(),
        }
    }
}

message!(Count(count: Darc<AtomicUsize>) -> usize = |_| count.fetch_add(1, SeqCst));

#[test]
fn a_message_sent_just_before_an_endless_computation_arrives() {
    job(|world| {
        let count = world.darc(AtomicUsize::new(0))?;
        for round in 1..=2 {
            world.send(ring(world).1, Count(count.clone()))?;
            compute_until(|| count.load(SeqCst) >= round);
            // Long enough for the progress thread to go idle.
            std::thread::sleep(Duration::from_millis(30));
        }
        Ok(())
    });
}

#[test]
fn puts_and_atomics_just_before_an_endless_computation_arrive() {
    job(|world| {
        let (words, next) = (world.region::<u64>(2)?, (world.my_pe() + 1) % world.num_pes());
        // Long enough for the progress thread to slow down.
        std::thread::sleep(Duration::from_millis(100));
        (0..3).try_for_each(|_| words.at(next).add(0, 1))?;
        words.at(next).put_value(1, 7)?;
        compute_until(|| words.local().to_vec().is_ok_and(|words| words == [3, 7]));
        Ok(())
    });
}

#[test]
fn a_computing_target_answers() {
    job(|world| {
        let (pes, count, words) = (world.num_pes(), world.darc(AtomicUsize::new(0))?, world.region::<u64>(20_000)?);
        if world.my_pe() == 0 {
            compute_until(|| count.load(SeqCst) == pes - 1);
            assert_eq!(words.local().load(0)?, pes as u64 - 1);
            return Ok(());
        }
        let (target, start) = (words.at(0), 2000 * world.my_pe());
        target.fetch_add(0, 1)?;
        target.put(start, &pattern(1, 2000))?;
        world.quiet()?;
        assert_eq!(target.get_async(start, 2000).wait()?, pattern(1, 2000));
        assert!(world.call(0, Count(count))? < pes);
        Ok(())
    });
}

#[test]
fn a_collective_finishes_while_its_caller_computes() {
    job(|world| {
        let (sum, done) = (world.all_reduce_async(vec![1usize; 5000], Sum), Arc::new(AtomicUsize::new(0)));
        let shared = done.clone();
        let _task = world.spawn(async move { shared.store(sum.await.unwrap()[4999], SeqCst) });
        compute_until(|| done.load(SeqCst) == world.num_pes());
        Ok(())
    });
}

#[test]
fn writes_that_were_combined_arrive_while_their_writer_computes() {
    job(|world| {
        let (words, numbers) = (world.distributed_map::<String, usize>()?, world.distributed_map::<u32, usize>()?);
        for key in (0..5000).flat_map(|key| [key; 3]) {
            words.update(Add, key.to_string(), 1).and(numbers.update(Add, key % 7, 1))?;
        }
        let is_mine = |owner: usize| 3 * world.num_pes() * usize::from(owner == world.my_pe());
        let shares = (0..5000).map(|key| is_mine(words.owner(&key.to_string())) + is_mine(numbers.owner(&(key % 7))));
        let expected: usize = shares.sum();
        let (sum, other) = (|| words.local().values().sum::<usize>(), || numbers.local().values().sum::<usize>());
        compute_until(|| sum() + other() == expected);
        Ok(())
    });
}

#[test]
fn threads_put_and_send_while_another_calls_quiet() {
    job(|world| {
        let (next, words, count) = (ring(world).1, world.region::<u64>(4)?, world.darc(AtomicUsize::new(0))?);
        let (stop, shared) = (AtomicBool::new(false), world.context()?);
        let sent: usize = std::thread::scope(|scope| {
            let work = |thread: usize| {
                let part = if thread == 0 { words.at(next) } else { words.at(next).via(&shared) };
                let mut sent = 0;
                while !stop.load(SeqCst) || sent < 50 {
                    sent += 1;
                    part.put_value(thread, sent as u64).and_then(|()| part.add(3, 1)).unwrap();
                    world.send(next, Count(count.clone())).unwrap();
                    std::thread::yield_now();
                }
                sent
            };
            let threads = [0, 1, 2].map(|thread| scope.spawn(move || work(thread)));
            (0..10)
                .try_for_each(|_| world.quiet_all().and_then(|()| world.flush_all()).and_then(|()| shared.quiet()))
                .unwrap();
            stop.store(true, SeqCst);
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        world.quiesce()?;
        assert_eq!(words.at(next).load(3)?, sent as u64);
        assert_eq!(count.load(SeqCst) as u64, words.local().load(3)?);
        Ok(())
    });
}

message!(Rendezvous(present: Darc<AtomicUsize>) -> () = |_| {
    present.fetch_add(1, SeqCst);
    compute_until(|| present.load(SeqCst) == 3);
});

#[test]
fn workers_run_handlers_in_parallel() {
    job_with(Builder::new().workers(3), |world| {
        let (next, present, count) =
            (ring(world).1, world.darc(AtomicUsize::new(0))?, world.darc(AtomicUsize::new(0))?);
        (0..3).try_for_each(|_| world.send(next, Rendezvous(present.clone())))?;
        compute_until(|| present.load(SeqCst) == 3);
        (0..10_000).try_for_each(|_| world.send(next, Count(count.clone())))?;
        world.quiesce()?;
        assert_eq!((count.load(SeqCst), world.call(world.my_pe(), Count(count.clone()))?), (10_000, 10_000));
        Ok(())
    });
}

message!(Discard(_regions: Vec<lamellae::OneSidedRegion<u8>>) -> () = |_| {});

#[test]
fn many_handles_go_at_once_with_a_single_worker() {
    job_with(Builder::new().workers(1), |world| {
        let regions = (0..5000).map(|_| world.one_sided_region(1)).collect::<Result<Vec<_>, _>>()?;
        world.send_all(Discard(regions))?;
        world.quiesce()?;
        assert_eq!(world.one_sided_heap()?.bytes_in_use(), 0);
        Ok(())
    });
}

message!(Spin(count: Darc<AtomicUsize>) -> () = |_| {
    std::future::poll_fn(|cx| {
        cx.waker().wake_by_ref();
        if count.load(SeqCst) > 0 { Poll::Ready(()) } else { Poll::Pending }
    }).await;
});

#[test]
fn tasks_that_spin_do_not_shut_out_the_message_that_they_wait_for() {
    job(|world| {
        let (me, count) = (world.my_pe(), world.darc(AtomicUsize::new(0))?);
        (0..1500).try_for_each(|_| world.send(me, Spin(count.clone())))?;
        world.flush()?;
        assert_eq!(world.call(me, Count(count))?, 0);
        Ok(())
    });
}

message!(Raise(flag: SharedRegion<u32>, pe: usize) -> () = |_| flag.at(pe).store(0, 1).unwrap());

#[test]
fn futures_work_on_another_executor() {
    job(|world| {
        let (me, next, _) = ring(world);
        foreign_block_on(async {
            let flag = world.region_async::<u32>(2).await?;
            world.call_async(next, Raise(flag.clone(), me)).await?;
            assert_eq!(flag.local().wait_until_async(0, |flag| flag == 1).await?, 1);
            flag.at(next).put_async(1, vec![7]).await?;
            world.quiet_async().await?;
            assert_eq!(flag.at(next).get_async(1, 1).await?, [7]);
            assert_eq!(world.all_reduce_async(1, Sum).await?, world.num_pes());
            Ok(())
        })
    });
}

#[test]
fn collectives_back_to_back_with_random_delays() {
    job(|world| {
        let (me, pes, mut random) = (world.my_pe(), world.num_pes(), fastrand::Rng::with_seed(world.my_pe() as u64));
        for round in 0..100 {
            std::thread::sleep(Duration::from_micros(if random.u8(..8) == 0 { random.u64(..3000) } else { 0 }));
            assert_eq!(
                world.all_reduce(vec![round + me; 1 + round % 2 * 200], Sum)?[0],
                pes * round + pes * (pes - 1) / 2
            );
            assert_eq!(world.broadcast(round % pes, round * me)?, round * (round % pes));
            world.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn collectives_from_several_threads_are_an_error_on_every_pe() {
    job(|world| {
        [false, true].into_iter().try_for_each(|is_async| {
            // PE 0's threads are both in the team before any other PE comes.
            let entered = world.region::<usize>(1)?;
            let sum = |number: usize| {
                if is_async { world.all_reduce_async(number, Sum).wait() } else { world.all_reduce(number, Sum) }
            };
            let results = std::thread::scope(|scope| {
                if world.my_pe() > 0 {
                    return entered.local().wait_until(0, |flag| flag == 1).map(|_| [sum(0), sum(1)]);
                }
                let pause = |_: &_| std::thread::sleep(Duration::from_millis(250));
                let threads = [0, 1].map(|number| Some(scope.spawn(move || sum(number))).inspect(pause).unwrap());
                entered
                    .put_all(0, &[1])
                    .and_then(|()| world.quiet())
                    .map(|()| threads.map(|thread| thread.join().unwrap()))
            })?;
            if world.num_pes() > 1 {
                assert!(results[1].is_err() && (world.my_pe() > 0 || is_async || results[0].is_err()), "{results:?}");
                assert_error!(sum(2), Error::ConcurrentCollectives { pe: 0, .. }, "one thread", "`split`");
                assert_error!(world.all_reduce_async(2, Sum).wait(), Error::ConcurrentCollectives { pe: 0, .. });
            }
            world.barrier()?;
            // Threads may take turns.
            assert_eq!(std::thread::scope(|scope| scope.spawn(|| sum(1)).join().unwrap())?, world.num_pes());
            assert_eq!(sum(1)?, world.num_pes());
            Ok(())
        })
    });
}

message!(Last(region: SharedRegion<usize>) -> usize = |_| region.local().get_value(region.len() - 1).unwrap());

#[test]
fn a_quiet_covers_what_its_task_did_on_another_thread() {
    job(|world| {
        let (next, region) = (ring(world).1, world.region::<usize>(100_000)?);
        std::thread::scope(|scope| {
            for round in 1..=10 {
                // The first thread lives on, so that the second does not take over its context.
                let (moved, (release, released)) = (region.at(next), std::sync::mpsc::channel::<()>());
                let (has_put, put) = std::sync::mpsc::channel();
                scope.spawn(move || {
                    has_put.send(moved.put(0, &vec![round; 100_000])).unwrap();
                    released.recv()
                });
                put.recv()??;
                let quiet = move || if round % 2 == 0 { world.quiet() } else { world.quiet_async().wait() };
                scope.spawn(quiet).join().unwrap()?;
                assert_eq!(world.call(next, Last(region.clone()))?, round);
                drop(release);
            }
            Ok(())
        })
    });
}

/// The first thread stands for a task that then moves, to a thread that has made no call yet.
#[test]
fn a_fence_covers_what_its_task_goes_on_to_do_on_another_thread() {
    job(|world| {
        let (next, words) = (ring(world).1, world.region::<u64>(50)?);
        let raise_flag = || words.at(next).put_value(0, 1);
        let task = || {
            (1..50).try_for_each(|index| words.at(next).put_value(index, 1))?;
            world.fence()?;
            std::thread::scope(|scope| scope.spawn(raise_flag).join().unwrap())
        };
        std::thread::scope(|scope| {
            let task = scope.spawn(task);
            words.local().wait_until(0, |flag| flag == 1)?;
            assert_eq!(words.local().to_vec()?, [1; 50]);
            Ok(task.join().unwrap()?)
        })
    });
}

#[test]
fn a_child_process_does_not_disturb_traffic() {
    job(|world| {
        let count = world.darc(AtomicUsize::new(0))?;
        for _ in 0..3 {
            (0..5000).try_for_each(|_| world.send(ring(world).1, Count(count.clone())))?;
            assert!(std::process::Command::new("true").status()?.success());
        }
        world.quiesce()?;
        assert_eq!(count.load(SeqCst), 15_000);
        Ok(())
    });
}

/// Each of two PEs stores a flag and loads the other's, at nearly the same moment. One must see the other's.
#[test]
fn a_store_to_an_array_is_visible_before_the_next_load() {
    job(|world| {
        let (me, pes, rounds) = (world.my_pe(), world.num_pes(), 2000);
        let flags = world.array::<[u64; 2]>(rounds * pes, lamellae::array::Layout::Cyclic)?;
        let mut missed = Vec::new();
        for round in 0..rounds {
            world.sync()?;
            flags.store(round * pes + me, [1; 2])?;
            missed.push(usize::from(flags.load(round * pes + (me + 1) % pes)? == [0; 2]));
        }
        assert!(world.all_reduce(missed, Sum)?.iter().all(|&count| count < pes));
        Ok(())
    });
}

#[test]
fn a_long_batch_of_floats_leaves_an_unchecked_arrays_other_elements_alone() {
    job(|world| {
        // SAFETY: PE 0 updates only element 0, and each other PE writes only its own.
        let array =
            unsafe { world.array::<f64>(64 * world.num_pes(), lamellae::array::Layout::Block)?.into_unchecked()? };
        for round in 1..=300 {
            match world.my_pe() {
                0 => array.batch_update(lamellae::update::Add, std::iter::repeat_n((0usize, 1.0), 5 * array.len()))?,
                me => {
                    array.put(64 * me, &[round.into(); 64])?;
                    assert_eq!(array.load(64 * me + 9)?, f64::from(round));
                }
            }
        }
        Ok(world.barrier()?)
    });
}

#[test]
fn a_value_that_pes_have_sent_each_other_goes_while_they_compute() {
    message!(Touch(value: Darc<Arc<()>>) -> () = |_| drop(value));
    job(|world| {
        let share = Arc::new(());
        let value = world.darc(share.clone())?;
        (0..10).try_for_each(|_| world.call(ring(world).1, Touch(value.clone())))?;
        world.barrier()?;
        drop(value);
        compute_until(|| Arc::strong_count(&share) == 1);
        Ok(())
    });
}

#[test]
fn a_short_get_never_sees_a_flag_without_the_data_stored_before_it() {
    job(|world| {
        let (first, is_done) = (16 * world.my_pe(), AtomicBool::new(false));
        let array = world.array::<u64>(16 * world.num_pes(), lamellae::array::Layout::Block)?;
        let write = || {
            let written = (1..30_000).try_for_each(|step| array.store(first, step).and(array.store(first + 15, step)));
            is_done.store(true, SeqCst);
            written
        };
        std::thread::scope(|scope| {
            let (writer, mut seen) = (scope.spawn(write), [0; 16]);
            while !is_done.load(SeqCst) {
                array.get(first, &mut seen)?;
                assert!((seen[15]..=seen[15] + 1).contains(&seen[0]), "{seen:?}");
            }
            Ok(writer.join().unwrap()?)
        })
    });
}

#[test]
fn single_updates_lose_nothing_beside_batches_guards_and_updates_of_the_programs_own() {
    use lamellae::array::{Layout, LocalLock};
    use lamellae::update::{Add, Update};

    /// It is in both halves of an element, so that a torn one shows.
    const STEP: u64 = 0x0000_0001_0000_0001;
    const ROUNDS: u64 = 12;
    const RUN: u64 = 1200;
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    struct Counted;
    impl Update<u64> for Counted {
        type Operand = ();

        fn apply(value: &mut u64, (): ()) {
            let seen = *value;
            RUNS.fetch_add(1, SeqCst);
            std::thread::yield_now();
            *value = seen + STEP;
        }
    }

    job(|world| {
        let (me, next, _) = ring(world);
        let array = world.array::<u64>(world.num_pes(), Layout::Cyclic)?.into_mode::<LocalLock>()?;
        let (is_done, before) = (AtomicBool::new(false), RUNS.load(SeqCst));
        world.sync()?;
        let flood = |index, times| (0..times).try_for_each(|_| array.update(Add, index, STEP));
        let endless = || -> lamellae::Result<u64> {
            let turns = std::iter::repeat(()).take_while(|()| !is_done.load(SeqCst));
            turns.map(|()| flood(me, 20).and_then(|()| flood(next, 1)).map(|()| 21)).sum()
        };
        let disturb = |round| {
            let mut seen = [0];
            flood(me, RUN).and_then(|()| array.get(me, &mut seen))?;
            assert!(seen[0].is_multiple_of(STEP));
            match round % 4 {
                0 => array.update(Counted, me, ())?,
                1 => array.batch_update(Add, [(next, STEP)])?,
                2 => Counted::apply(&mut array.write_local()?[0], ()),
                _ => {
                    let guard = array.read_local()?;
                    let first = *std::hint::black_box(&guard[0]);
                    std::thread::sleep(Duration::from_millis(1));
                    assert_eq!(*std::hint::black_box(&guard[0]), first);
                    drop(guard);
                    flood(me, 1)?;
                }
            }
            lamellae::Result::Ok(())
        };
        let flooded = std::thread::scope(|scope| {
            let other = scope.spawn(endless);
            let disturbed =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (0..ROUNDS).try_for_each(disturb)));
            is_done.store(true, SeqCst);
            disturbed.unwrap().and(other.join().unwrap())
        })?;
        let expected = world.all_reduce(flooded + ROUNDS * (RUN + 1), Sum)?;
        assert_eq!(array.reduce(Sum)?, Some(expected * STEP));
        // PEs that are threads share the count.
        assert!([1, world.num_pes()].map(|pes| pes * ROUNDS as usize / 2).contains(&(RUNS.load(SeqCst) - before)));
        Ok(())
    });
}

/// The first and the last task are so long that the idle PEs go to sleep. Those between end only once one has been stolen.
#[test]
fn idle_pes_of_a_work_pool_wake_for_an_offer_and_for_the_end() {
    job(|world| {
        let (me, stolen) = (world.my_pe(), world.region::<u64>(1)?);
        let dawdle = || std::thread::sleep(Duration::from_millis(1200));
        world.work_pool((me == 0).then_some(0), |stage: u8, tasks| {
            match stage {
                0 => (dawdle(), tasks.extend([1; 4])).1,
                _ if me > 0 && stolen.at(0).fetch_add(0, 1)? == 0 => dawdle(),
                _ if stolen.at(0).load(0)? == 0 && world.num_pes() > 1 => world.poll().map(|_| tasks.push(1))?,
                _ => {}
            }
            anyhow::Ok(())
        })?;
        assert_eq!(stolen.at(0).load(0)? > 0, world.num_pes() > 1);
        Ok(())
    });
}
