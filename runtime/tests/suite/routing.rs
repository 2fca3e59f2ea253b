//! What routing adds to the portable tests, which the matrix also runs with it forced on.

mod gateways;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lamellae::array::Layout;
use lamellae::update::Add;
use lamellae::{Builder, Bytes, Darc, Error, Mutex, Sum, World};
use lamellae_core::fuzz::fuzz;
use lamellae_core::sim::{self, Options, Outcome};
use lamellae_core::{Blocking, Lane};

use crate::harness::pattern;

/// How many PEs each host has. The routes of the second have two hops.
const SHAPES: [&[usize]; 5] = [&[3, 3, 3], &[5, 3], &[1, 1, 1], &[5, 1, 2, 3], &[2; 6]];

fn options(shape: &[usize], seed: u64) -> Options {
    let mut options = Options::new(seed);
    options.placement = shape.iter().enumerate().flat_map(|(host, &pes)| vec![host; pes]).collect();
    // A launcher may deal its ranks out in any order.
    if seed % 2 == 1 {
        fastrand::Rng::with_seed(seed).shuffle(&mut options.placement);
    }
    options
}

fn simulate<T: Send>(
    options: &Options,
    builder: Builder,
    program: impl Fn(&World) -> anyhow::Result<T> + Sync,
) -> Outcome<T> {
    let builder = builder.heap_size(4096);
    sim::run(options.placement.len(), options, |transport| builder.clone().run_on(transport, &program).unwrap())
}

fn on_every_shape(program: impl Fn(&World) -> anyhow::Result<()> + Sync) {
    for (shape, seed) in SHAPES.into_iter().flat_map(|shape| [(shape, 0), (shape, 1)]) {
        simulate(&options(shape, seed), Builder::new().routing(true), &program);
    }
}

message!(Numbered(next: Darc<Mutex<Vec<u32>>>, from: usize, number: u32, _ballast: Bytes) -> u32 = |_| {
    let next = &mut next.lock()[from];
    assert_eq!(std::mem::replace(next, number + 1), number, "from PE {from}");
    number
});

/// Long messages and blocking calls go direct, and so overtake the others on the way.
#[test]
fn routed_and_direct_messages_keep_their_order() {
    on_every_shape(|world| {
        let (me, pes) = (world.my_pe(), world.num_pes());
        let (next, mut sent) = (world.darc(Mutex::new(vec![0; pes]))?, vec![0; pes]);
        let (mut random, mut calls) = (fastrand::Rng::with_seed(me as u64), Vec::new());
        for _ in 0..150 {
            let (pe, len) = (random.usize(..pes), [0, 0, 0, 0, 100, 100, 3000, 3900, 9000][random.usize(..9)]);
            let (number, message) = (sent[pe], Numbered(next.clone(), me, sent[pe], vec![1; len].into()));
            sent[pe] += 1;
            match random.u8(..12) {
                0 => assert_eq!(world.call(pe, message)?, number),
                1..4 => calls.push((number, world.call_async(pe, message))),
                _ => world.send(pe, message)?,
            }
        }
        calls.into_iter().try_for_each(|(number, call)| call.wait().map(|answer| assert_eq!(answer, number)))?;
        world.quiesce()?;
        let expected = world.all_to_all(sent)?;
        assert_eq!(*next.lock(), expected);
        Ok(())
    });
}

#[test]
fn all_to_all_delivers_blocks_of_every_length_on_every_shape() {
    on_every_shape(|world| {
        let odd = world.split(Some(world.my_pe() % 3 % 2), -(world.my_pe() as i64))?.unwrap();
        for team in [&**world, &odd] {
            let (me, pes) = (team.my_pe(), team.num_pes());
            for len in [0, 1, 256, 257] {
                let all = |block: &dyn Fn(usize) -> usize| (0..pes).flat_map(|pe| pattern(block(pe), len)).collect();
                let (mine, theirs): (Vec<u64>, Vec<u64>) = (all(&|to| me * pes + to), all(&|from| from * pes + me));
                assert!(team.all_to_all(mine)? == theirs, "blocks of {len}");
            }
            let block =
                |from: usize, to: usize| pattern(from * pes + to, [0, 0, 7, 256, 257, 2000][(from * 7 + to * to) % 6]);
            let received = team.all_to_all_varying((0..pes).map(|to| block(me, to)).collect())?;
            assert!(received.into_iter().eq((0..pes).map(|from| block(from, me))));
        }
        Ok(())
    });
}

message!(Count(count: Darc<AtomicU64>, _ballast: Bytes) -> () = |_| _ = count.fetch_add(1, Relaxed));

/// Sends, calls, batches, plans, maps, a sort and an all-to-all, each from every PE to every PE.
fn talk_to_all(world: &World) -> anyhow::Result<()> {
    let (me, pes, count) = (world.my_pe(), world.num_pes(), world.darc(AtomicU64::new(0))?);
    world.send_all(Count(count.clone(), Bytes::default()))?;
    world.call_all(Count(count.clone(), Bytes::default()))?;
    let (array, map) = (world.array::<usize>(pes * pes, Layout::Block)?, world.distributed_map::<usize, usize>()?);
    let column = || (0..pes).map(|pe| pe * pes + me);
    array.batch_update(Add, column().map(|index| (index, 1)))?;
    array.scatter(Add, &array.plan(column())?, column().map(|index| index * 7919 % 1000))?;
    map.batch_insert(column().map(|key| (key, me)))?;
    world.quiesce()?;
    array.sort()?;
    assert_eq!((count.load(Relaxed), map.count()?), (2 * pes as u64, pes * pes));
    assert_eq!(array.reduce(Sum)?, Some((0..pes * pes).map(|index| 1 + index * 7919 % 1000).sum()));
    assert!(world.all_to_all(vec![me; pes])?.into_iter().eq(0..pes));
    Ok(())
}

/// The fabric's own last barrier takes up to nine of them.
#[test]
fn a_pe_that_talks_to_all_has_few_peers() {
    let mut options = options(&[8; 4], 0);
    options.steady_latency = Some(Duration::from_micros(1));
    let peers = [true, false].map(|is_on| {
        let outcome = simulate(&options, Builder::new().routing(is_on), talk_to_all);
        outcome.network.iter().map(|pe| pe.peers).max().unwrap()
    });
    assert!(peers[0] <= 11 && peers[1] == 24, "{peers:?}");
}

#[test]
fn one_busy_owner_does_not_shorten_the_messages_to_the_others() {
    let (share, updates) = (4096, 100_000);
    let index = |at: usize| if at.is_multiple_of(50) { at * 7919 % (32 * share) } else { share + at % share };
    let mut options = options(&[1; 32], 0);
    (options.max_message, options.steady_latency) = (4096, Some(Duration::from_micros(1)));
    let outcome = simulate(&options, Builder::new(), |world| {
        let (array, mut expected) = (world.array::<usize>(32 * share, Layout::Block)?, vec![0; 32 * share]);
        if world.my_pe() == 0 {
            // Rows that were kept while the operands were all the same meet others.
            let changes = (0..updates).map(|at| (index(at), if at < updates / 2 { 1 } else { at }));
            changes.clone().for_each(|(index, operand)| expected[index] += operand);
            array.batch_update(Add, changes)?;
            assert!(array.to_vec()? == expected);
        }
        Ok(world.barrier()?)
    });
    assert!(outcome.network[0].messages < 2000, "{:?}", outcome.network[0]);
}

/// PE 3 waits without taking frames, until PE 1 has had its answer from PE 5. All share one rail, which PE 0's flood fills.
#[test]
fn a_target_that_does_not_read_holds_back_its_sender_but_not_the_others() {
    let mut options = options(&[3, 3, 1], 0);
    options.steady_latency = Some(Duration::from_micros(20));
    let sent = AtomicU64::new(0);
    simulate(&options, Builder::new().routing(true), |world| {
        let (count, flag) = (world.darc(AtomicU64::new(0))?, world.region::<u64>(1)?);
        let (start, sleep) = (flag.at(6), |rounds| (0..rounds).try_for_each(|_| flag.at(6).load(0).map(drop)));
        match world.my_pe() {
            0 => {
                for _ in 0..20_000 {
                    world.send(3, Count(count.clone(), vec![0; 1000].into()))?;
                    sent.fetch_add(1, Relaxed);
                }
            }
            1 => {
                sleep(500)?;
                assert!((100..3000).contains(&sent.load(Relaxed)), "{sent:?} KB are on their way");
                world.call_async(5, Count(count.clone(), Bytes::default())).wait()?;
                assert!(sent.load(Relaxed) < 10_000, "{sent:?} KB are on their way");
                start.store(0, 1)?;
            }
            3 => while start.load(0)? == 0 {},
            _ => {}
        }
        world.quiesce()?;
        assert_eq!(world.all_reduce(count.load(Relaxed), Sum)?, 20_001);
        Ok(())
    });
}

#[test]
fn pes_that_disagree_about_routing_do_not_start() {
    let options = options(&[1, 1], 0);
    let outcome = sim::run(2, &options, |transport| {
        Builder::new().routing(transport.my_pe() == 0).run_on(transport, |_| Ok::<(), Error>(())).unwrap_err()
    });
    assert!(
        outcome.results.iter().any(|error| error.to_string().contains("LAMELLAE_ROUTING")),
        "{:?}",
        outcome.results
    );
}

/// PE 0 gives itself one message, on the bulk lane if its first byte is 0xff. Returns what became of its job.
fn deliver(input: &[u8]) -> lamellae::Result<()> {
    let mut options = options(&[1, 1], 0);
    (options.steady_latency, options.time_limit) = (Some(Duration::from_micros(1)), Duration::from_secs(1));
    let outcome = Mutex::new(Ok(()));
    sim::run(2, &options, |transport| {
        let _ = Builder::new().routing(true).heap_size(4096).run_on(transport.clone(), |world| {
            if world.my_pe() == 1 {
                return world.barrier();
            }
            let (lane, message) = input.strip_prefix(&[0xff]).map_or((Lane::Control, input), |rest| (Lane::Bulk, rest));
            Blocking::new(&*transport)?.send(0, lane, message)?;
            let polled = (0..300).try_for_each(|_| world.poll().map(drop));
            *outcome.lock() = polled;
            Err(Error::Closed)
        });
    });
    outcome.lock().clone()
}

#[test]
fn damaged_bundles_are_refused_or_harmless() {
    // A header, and then an envelope and words: an empty frame, or a control message that resumes a sender.
    let bundle = |header: &[u8], words: &[u32]| [header, bytemuck::cast_slice(words)].concat();
    let resume =
        |header, origin, target| [bundle(header, &[origin, target, 10 | 1 << 31]), vec![7, 0], vec![0; 8]].concat();
    let samples = [
        bundle(&[0xff], &[1, 0, 16, 0, 2, 0, 0]),
        bundle(&[0x82, 0], &[0, 1, 16, 0, 2, 0, 0]),
        bundle(&[0x82, 1], &[1, 0, 16, 0, 2, 0, 0]),
        resume(&[0xff], 1, 0),
        resume(&[0x82, 2], 0, 1),
        resume(&[0x82, 3], 1, 0),
        resume(&[0x82, 4], 1, 0),
        bundle(&[0x82, 5], &[1000]),
    ];
    samples.iter().for_each(|sample| assert_eq!(deliver(sample), Ok(()), "{sample:?}"));
    assert_error!(deliver(&bundle(&[0x82, 0], &[0, 0, 4, 0])), Error::Decode(_), "left its route");
    assert_error!(deliver(&bundle(&[0xff], &[2, 0, 4, 0])), Error::Decode(_), "from PE 2");
    let mut refused = 0;
    fuzz(&samples, 300, |input| match deliver(input) {
        Ok(()) | Err(Error::PeerFailed { .. }) => {}
        Err(Error::Decode(_)) => refused += 1,
        Err(other) => panic!("{other:?}"),
    });
    assert!(refused > 100, "only {refused} were refused, so the damage hardly reaches the parser");
}
