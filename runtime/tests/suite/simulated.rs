//! What only a simulation can show.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use lamellae::{AtomicOp, Builder, Error, Sum, Team, World};
use lamellae_core::Transport;
use lamellae_core::sim::{self, Atomics, Options, Outcome};

use crate::harness::pattern;
use crate::portable::ordering;
use crate::portable::runs::Chain;

fn simulate<T: Send>(
    pes: usize,
    options: &Options,
    program: impl Fn(&World, &dyn Transport) -> anyhow::Result<T> + Sync,
) -> Outcome<T> {
    sim::run(pes, options, |transport| {
        Builder::new().run_on(transport.clone(), |world| program(world, &*transport)).unwrap()
    })
}

#[test]
fn each_litmus_test_fails_without_the_call_that_it_tests() {
    for atomics in [Atomics::None, Atomics::All] {
        for (promise, litmus) in ordering::ALL {
            // An odd seed has software RMA, which keeps short operations in order even with no fence.
            let mut options = Options::new(2);
            options.atomics = atomics;
            let broken: usize = simulate(3, &options, |world, _| litmus(world, false)).results.iter().sum();
            assert!(broken > 0, "{promise}, {atomics:?}");
        }
    }
}

message!(Bounce(region: lamellae::OneSidedRegion<u64>, left: usize) -> u64 = |world| match left {
    0 => region.part().fetch_add(0, 1).unwrap(),
    _ => world.call_async(left % world.num_pes(), Bounce(region, left - 1)).await.unwrap(),
});

#[test]
fn one_seed_gives_one_trace_of_the_runtime() {
    let run = |seed| {
        let outcome = simulate(5, &Options::new(seed), |world, _| {
            let own = world.broadcast_value(0, Some(world.one_sided_region(1)?))?;
            let team = world.split_2d(2)?.0;
            let (ticket, sum) = (world.call_async(0, Bounce(own, 9)), team.all_reduce(pattern(1, 3000), Sum)?);
            Ok((ticket.wait()?, sum[0]))
        });
        (outcome.trace, outcome.results)
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1).0, run(2).0);
}

message!(MeetWorld() -> () = |world| assert_error!(world.barrier_async().await, Error::WouldDeadlock { .. }, "`quiesce`"));

/// With no progress thread, the handler is certain to start inside the quiesce.
#[test]
fn a_handler_cannot_queue_a_world_collective_behind_a_quiesce() {
    simulate(3, &Options::new(0), |world, _| {
        world.send(world.my_pe(), MeetWorld())?;
        Ok(world.quiesce()?)
    });
}

#[test]
fn availability_tells_native_from_emulated() {
    for (atomics, expected) in
        [(Atomics::None, [false; 3]), (Atomics::Few, [true, true, false]), (Atomics::All, [true; 3])]
    {
        let mut options = Options::new(0);
        options.atomics = atomics;
        let ask = |world: &World| {
            [
                world.atomic_avail::<f32>(),
                world.atomic_op_avail::<i64>(AtomicOp::Sub),
                world.atomic_op_avail::<f64>(AtomicOp::Add),
            ]
        };
        assert_eq!(simulate(2, &options, |world, _| Ok(ask(world))).results, [expected; 2]);
    }
}

type Named = (&'static str, fn(&Team) -> lamellae::Result<()>);

const LATENCY: Duration = Duration::from_millis(10);

#[test]
fn with_software_rma_a_fence_between_short_puts_waits_for_nothing() {
    let mut options = Options::new(1);
    (options.hosts, options.steady_latency, options.time_limit) = (2, Some(LATENCY), Duration::from_secs(60));
    simulate(2, &options, |world, transport| {
        let (words, other) = (world.region::<u64>(100)?, 1 - world.my_pe());
        let start = transport.now();
        for round in 1..=4 {
            words.at(other).put(1, &[round; 99])?;
            world.fence()?;
            words.at(other).put_value(0, round)?;
        }
        assert!(transport.now() - start < LATENCY);
        words.local().wait_until(0, |flag| flag == 4)?;
        assert_eq!(words.local().to_vec()?, [4; 100]);
        Ok(())
    });
}

/// For each PE of 64: the network crossings that `collective` took, and the messages and bytes that the PE sent.
fn cost(hosts: usize, collectives: &[Named]) -> Vec<Vec<[u64; 3]>> {
    let mut options = Options::new(0);
    (options.hosts, options.steady_latency, options.time_limit) = (hosts, Some(LATENCY), Duration::from_secs(3600));
    let outcome = simulate(64, &options, |world, transport| {
        let sent = || world.traffic().iter().fold((0, 0), |sum, pe| (sum.0 + pe.operations, sum.1 + pe.bytes));
        let measure = |(_, collective): &Named| {
            // Every PE starts on the next whole second.
            let start = Duration::from_secs(transport.now().as_secs() + 1);
            while let Some(left) = start.checked_sub(transport.now()) {
                transport.arm(&[]).inspect(|&ticket| transport.sleep(ticket, left));
                transport.poll()?;
            }
            let before = sent();
            collective(world)?;
            let rounds = (transport.now() - start).div_duration_f64(LATENCY).round() as u64;
            Ok([rounds, sent().0 - before.0, sent().1 - before.1])
        };
        collectives.iter().map(measure).collect()
    });
    outcome.results
}

#[test]
fn small_collectives_take_logarithmic_rounds_at_64_pes() {
    let collectives: &[Named] = &[
        ("barrier", |team| team.barrier()),
        ("broadcast", |team| team.broadcast(5, 1u64).map(drop)),
        ("reduce", |team| team.reduce(5, 1u64, Sum).map(drop)),
        ("all_reduce", |team| team.all_reduce(1u64, Sum).map(drop)),
        ("reduce_scatter", |team| team.reduce_scatter([1u64; 64], Sum).map(drop)),
        ("scan", |team| team.scan(1u64, Sum).map(drop)),
        ("gather", |team| team.gather(5, 1u64).map(drop)),
        ("all_gather", |team| team.all_gather([1u64; 4]).map(drop)),
        ("scatter", |team| team.scatter(5, [1u64; 64]).map(drop)),
        ("all_to_all", |team| team.all_to_all([1u64; 64]).map(drop)),
    ];
    // Each is a meeting and at most one more pass, of log2(64) = 6 rounds each; with two levels a pass takes 9.
    for (hosts, limit) in [(64, 12), (8, 18)] {
        for costs in cost(hosts, collectives) {
            for ((name, _), [rounds, messages, _]) in collectives.iter().zip(costs) {
                assert!(
                    (1..=limit).contains(&rounds) && messages <= limit,
                    "{name}: {rounds} rounds, {messages} messages"
                );
            }
        }
    }
}

#[test]
fn no_pe_carries_a_large_all_reduce_alone() {
    const BYTES: u64 = 128 << 10;
    let all_reduce = |team: &Team| {
        team.all_reduce(vec![1u8; BYTES as usize], Sum).map(|sum| assert!(sum.iter().all(|&sum| sum == 64)))
    };
    // Twice the vector for each level; and a host's leader passes the result on once more.
    for (hosts, times) in [(64, 2), (8, 6)] {
        let most = cost(hosts, &[("all_reduce", all_reduce)]).iter().map(|costs| costs[0][2]).max().unwrap();
        assert!((BYTES..=times * BYTES).contains(&most), "one PE sent {most} bytes");
    }
}

#[test]
fn one_pe_running_out_of_memory_is_an_error_on_all() {
    let mut options = Options::new(0);
    options.memory = 8 << 20;
    simulate(3, &options, |world, _| {
        let hoard = world.one_sided_region::<u8>(if world.my_pe() == 1 { 4 << 20 } else { 0 })?;
        assert_error!(world.region::<u8>(4 << 20), Error::OutOfMemory { pe: 1, .. });
        assert_eq!(world.region::<u8>(1 << 20)?.at(1).len() + hoard.len() % 2, 1 << 20);
        Ok(())
    });
}

static MADE: AtomicUsize = AtomicUsize::new(0);

message!(Inflate() -> lamellae::Bytes = |_| {
    MADE.fetch_add(1, SeqCst);
    vec![1; 100_000].into()
});

/// One frame holds every call, and the replies could be built long before the first has been read.
#[test]
fn replies_do_not_pile_up_past_the_backlog_limit() {
    let program = |world: &World| {
        let calls: Vec<_> = (0..100 * world.my_pe()).map(|_| world.call_async(0, Inflate())).collect();
        for (read, call) in calls.into_iter().enumerate() {
            assert_eq!(call.wait()?.len(), 100_000);
            assert!(MADE.load(SeqCst) <= read + 20, "{MADE:?} replies were made when {read} had been read");
        }
        anyhow::Ok(())
    };
    sim::run(2, &Options::new(0), |transport| {
        Builder::new().backlog_limit(1 << 20).run_on(transport, program).unwrap()
    });
    assert_eq!(MADE.load(SeqCst), 100);
}

message!(Branch(leaves: lamellae::Darc<AtomicUsize>, path: usize, depth: u32, _ballast: lamellae::Bytes) -> () = |world| {
    leaves.fetch_add((depth == 0).into(), SeqCst);
    for path in (0..4).map(|child| 4 * path + child).filter(|_| depth > 0) {
        let pe = fastrand::Rng::with_seed(path as u64).usize(..world.num_pes());
        world.send(pe, Branch(leaves.clone(), path, depth - 1, vec![0; 200].into())).unwrap();
    }
});

/// The clock is the fabric's, so this counts waits, and no work.
#[test]
fn pes_that_are_congested_with_each_others_messages_seldom_wait() {
    let outcome = sim::run(3, &Options::new(4), |transport| {
        let program = |world: &World| {
            let (leaves, start) = (world.darc(AtomicUsize::new(0))?, transport.now());
            world.send(0, Branch(leaves.clone(), world.my_pe(), 7, lamellae::Bytes::default()))?;
            world.quiesce()?;
            assert_eq!(world.all_reduce(leaves.load(SeqCst), Sum)?, 3 << 14);
            anyhow::Ok(transport.now() - start)
        };
        Builder::new().backlog_limit(8 << 20).run_on(transport.clone(), program).unwrap()
    });
    // At one frame a millisecond it takes about 450.
    assert!(outcome.results[0] < Duration::from_millis(150), "{:?}", outcome.results);
}

message!(Produce(gauge: lamellae::Darc<AtomicUsize>, left: usize) -> () = |world| {
    let ahead = PRODUCED.fetch_add(1, SeqCst) - CONSUMED.load(SeqCst);
    gauge.fetch_max(ahead, SeqCst);
    world.send(1, Consume(vec![0; 2000].into())).unwrap();
    if left > 0 {
        world.send(0, Produce(gauge.clone(), left - 1)).and_then(|()| world.flush()).unwrap();
    }
});

message!(Consume(_ballast: lamellae::Bytes) -> () = |_| _ = CONSUMED.fetch_add(1, SeqCst));

static PRODUCED: AtomicUsize = AtomicUsize::new(0);
static CONSUMED: AtomicUsize = AtomicUsize::new(0);

#[test]
fn a_handler_that_feeds_a_slower_pe_stays_near_the_first_ceiling() {
    const CHUNKS: usize = 6000;
    let outcome = sim::run(2, &Options::new(4), |transport| {
        let program = |world: &World| {
            let gauge = world.darc(AtomicUsize::new(0))?;
            if world.my_pe() == 0 {
                world.send(0, Produce(gauge.clone(), CHUNKS - 1))?;
            }
            while world.my_pe() == 1 && CONSUMED.load(SeqCst) < CHUNKS {
                let (before, until) = (CONSUMED.load(SeqCst), transport.now() + Duration::from_micros(200));
                while transport.now() < until {
                    transport.poll()?;
                }
                while CONSUMED.load(SeqCst) == before {
                    world.poll()?;
                }
            }
            world.quiesce()?;
            anyhow::Ok(gauge.load(SeqCst))
        };
        Builder::new().backlog_limit(4 << 20).run_on(transport.clone(), program).unwrap()
    });
    // The first ceiling holds about 250 of them.
    assert!((200..500).contains(&outcome.results[0]), "{:?} were ahead", outcome.results);
}

message!(Nothing() -> () = |_| ());

#[test]
fn a_locks_queue_ends_in_a_few_passes() {
    use lamellae::array::{Layout, LocalLock};

    let outcome = simulate(1, &Options::new(0), |world, _| {
        let array = world.array::<u64>(1, Layout::Block)?.into_mode::<LocalLock>()?;
        let guard = array.write_local()?;
        (0..1000).for_each(|_| drop(array.update_async(lamellae::update::Add, 0, 1)));
        // This is answered only after all of those have joined the queue.
        world.call(0, Nothing())?;
        drop(guard);
        (0..5).try_for_each(|_| world.poll().map(drop))?;
        let next = std::pin::pin!(array.read_local_async()).poll(&mut Context::from_waker(Waker::noop()));
        Ok(next.map(|guard| guard.unwrap()[0]))
    });
    assert_eq!(outcome.results, [Poll::Ready(1000)]);
}

#[test]
fn short_batches_in_the_background_share_their_frames() {
    let outcome = simulate(2, &Options::new(0), |world, _| {
        let array = world.array::<u64>(1000, lamellae::array::Layout::Cyclic)?;
        let start = |at| array.batch_update_async(lamellae::update::Add, [(at, 1), (at + 1, 1)]);
        Vec::from_iter((0..999usize).map(start)).into_iter().try_for_each(lamellae::Pending::wait)?;
        world.sync()?;
        Ok(array.reduce(Sum)?)
    });
    assert_eq!(outcome.results, [Some(4 * 999); 2]);
    assert!(outcome.network.iter().all(|used| used.messages < 300), "{:?}", outcome.network);
}

#[test]
fn tasks_that_loop_on_a_lock_take_few_turns_in_a_pass() {
    let outcome = simulate(1, &Options::new(0), |world, _| {
        let (turns, group) = (world.local_rw_darc(0)?, world.task_group());
        let (guard, seen) = (turns.write()?, std::sync::Arc::new(AtomicUsize::new(0)));
        for (turns, seen) in [(); 2].map(|()| (turns.clone(), seen.clone())) {
            group.spawn(async move {
                while seen.load(SeqCst) < 20_000 {
                    *turns.write_async().await.unwrap() = seen.fetch_add(1, SeqCst);
                }
            })?;
        }
        world.poll().map(|_| drop(guard))?;
        (0..10).try_for_each(|_| world.poll().map(drop))?;
        let early = seen.load(SeqCst);
        Ok(group.wait().map(|()| early)?)
    });
    assert!((1..100).contains(&outcome.results[0]), "{:?}", outcome.results);
}

/// Where time is real, a thread that is held up sends its writes before they can be grouped.
#[test]
fn writes_to_few_keys_cross_the_network_as_little_more_than_their_operands() {
    let outcome = simulate(2, &Options::new(1), |world, _| {
        let (map, before) = (world.distributed_map()?, world.backend_bytes());
        map.batch_update(Chain, (0..50_000).map(|step| ([u64::from(step % 50); 3], step)))?;
        map.count()?;
        Ok(world.backend_bytes() - before)
    });
    // The keys alone would take 600,000.
    assert!(outcome.results.iter().all(|bytes| (1..250_000).contains(bytes)), "{:?}", outcome.results);
}
