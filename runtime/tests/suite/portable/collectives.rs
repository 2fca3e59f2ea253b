use lamellae::{And, Error, Max, Min, OneSidedRegion, Or, Product, Sum, Team, Xor};

use crate::harness::{job, pattern};

/// Lengths in words on both sides of each algorithm's threshold.
fn lengths(team: &Team) -> Vec<usize> {
    vec![
        0,
        1,
        team.num_pes() - 1,
        team.num_pes() + 1,
        125,
        126,
        127,
        256,
        490,
        510,
        513,
        2048,
        2049,
        4080,
        4096,
        16_384 + 700,
    ]
}

fn sum_over(pes: std::ops::Range<usize>, len: usize) -> Vec<u64> {
    pes.fold(vec![0; len], |sum, pe| sum.iter().zip(pattern(pe, len)).map(|(a, b)| a + b).collect())
}

fn share(all: &[u64], team: &Team) -> Vec<u64> {
    let start = |pe: usize| all.len() / team.num_pes() * pe + pe.min(all.len() % team.num_pes());
    all[start(team.my_pe())..start(team.my_pe() + 1)].to_vec()
}

#[test]
fn reductions_at_every_size() {
    job(|world| {
        let (me, pes) = (world.my_pe(), world.num_pes());
        for (round, len) in lengths(world).into_iter().enumerate() {
            let (mine, total, root) = (pattern(me, len), sum_over(0..pes, len), round % pes);
            let mut in_place = mine.clone();
            world.all_reduce(&mut in_place[..], Sum)?;
            assert!(in_place == total && world.all_reduce_into(&mine, vec![9; len], Sum)? == total, "{len}");
            let mut in_place = mine.clone();
            assert_eq!(world.reduce(root, &mut in_place, Sum)?.is_some(), me == root);
            assert!(in_place == *if me == root { &total } else { &mine }, "{len}");
            assert!(world.reduce_scatter(&mine, Sum)? == share(&total, world), "{len}");
            assert!(world.scan(mine.clone(), Sum)? == sum_over(0..me + 1, len), "{len}");
            assert!(world.exclusive_scan(mine, Sum)? == (me > 0).then(|| sum_over(0..me, len)), "{len}");
        }
        Ok(())
    });
}

#[test]
fn data_movement_at_every_size() {
    job(|world| {
        let (me, pes) = (world.my_pe(), world.num_pes());
        for (round, len) in lengths(world).into_iter().enumerate() {
            let (root, block) = ((round + 1) % pes, len.div_ceil(pes));
            assert!(world.broadcast(root, pattern(me, len))? == pattern(root, len), "{len}");
            assert!(
                world.scatter(root, pattern(me, if me == root { len } else { 0 }))?
                    == share(&pattern(root, len), world)
            );
            let joined: Vec<_> = (0..pes).flat_map(|pe| pattern(pe, block)).collect();
            assert!(world.all_gather(pattern(me, block))? == joined, "{len}");
            assert!(world.gather(root, pattern(me, block))? == (me == root).then_some(joined), "{len}");
            let ragged: Vec<_> = (0..pes).map(|pe| pattern(pe, block * (pe % 3))).collect();
            assert!(world.all_gather_varying(&ragged[me])? == ragged, "{len}");
            assert!(world.gather_varying(root, &ragged[me])? == (me == root).then_some(ragged), "{len}");
            let between = |from: usize, to: usize, len| pattern(from * 100 + to, len);
            let received = world.all_to_all((0..pes).flat_map(|to| between(me, to, block)).collect::<Vec<_>>())?;
            assert!(received.into_iter().eq((0..pes).flat_map(|from| between(from, me, block))), "{len}");
            let received =
                world.all_to_all_varying((0..pes).map(|to| between(me, to, block * ((me + 2 * to) % 3))).collect())?;
            assert!(
                received.into_iter().eq((0..pes).map(|from| between(from, me, block * ((from + 2 * me) % 3)))),
                "{len}"
            );
        }
        Ok(())
    });
}

/// Over TCP, the zeros at both ends of a vector that is merged with the signature are left out.
#[test]
fn zeros_count_wherever_they_are() {
    job(|world| {
        let (me, pes) = (world.my_pe(), world.num_pes());
        for (len, ones) in [(1500, 0..0), (1500, 0..1), (1501, 1500..1501), (3900, 63..129), (3900, 700..3835)] {
            let bytes =
                |pe: usize| Vec::from_iter((0..len).map(|at| u8::from(ones.contains(&at) || at == 70 * pe + 9)));
            let fold = |op: fn(u8, u8) -> u8| {
                (0..pes).map(bytes).reduce(|all, one| all.into_iter().zip(one).map(|(a, b)| op(a, b)).collect())
            };
            assert!(Some(world.all_reduce(bytes(me), Min)?) == fold(u8::min), "{ones:?}");
            assert!(Some(world.all_reduce(bytes(me), Sum)?) == fold(u8::wrapping_add), "{ones:?}");
            assert!(world.broadcast(pes - 1, bytes(me))? == bytes(pes - 1), "{ones:?}");
        }
        assert!(world.broadcast(0, vec![u8::from(me > 0); 2000])? == [0; 2000]);
        Ok(())
    });
}

/// Over TCP these travel with the signature in several pieces, and no message holds a whole number of them. A simulated one holds
/// less than one of the longest.
#[test]
fn wide_elements_are_reduced_whole() {
    fn check<const N: usize>(team: &Team) -> anyhow::Result<()> {
        for words in [600, 1400, 9000, 12_000, 24_000] {
            let rows = |words: Vec<u64>| words.as_chunks::<N>().0.to_vec();
            let sum = team.all_reduce(rows(pattern(team.my_pe(), words)), Sum)?;
            assert!(sum == rows(sum_over(0..team.num_pes(), words)), "{words} words in rows of {N}");
        }
        Ok(())
    }
    job(|world| check::<7>(world).and_then(|()| check::<512>(world)));
}

/// A call that has waited for a moment hands over to its future, which must carry on from the same point.
#[test]
fn short_exchanges_wait_for_a_late_pe() {
    job(|world| {
        let (me, pes) = (world.my_pe(), world.num_pes());
        let late = || std::thread::sleep(std::time::Duration::from_millis(if me == 0 { 3 } else { 0 }));
        let (outgoing, incoming) =
            (Vec::from_iter((0..pes).map(|to| 10 * me + to)), (0..pes).map(|from| 10 * from + me));
        late();
        assert_eq!(world.broadcast(pes - 1, me)?, pes - 1);
        late();
        assert!(world.all_gather(me)?.into_iter().eq(0..pes));
        late();
        assert!(world.all_gather_into(me, vec![9; pes])?.into_iter().eq(0..pes));
        late();
        assert!(world.all_to_all(&outgoing)?.into_iter().eq(incoming.clone()));
        late();
        assert!(world.all_to_all_into(&outgoing, vec![9; pes])?.into_iter().eq(incoming));
        for len in [20, 200, 2000] {
            late();
            assert!(world.all_reduce(pattern(me, len), Sum)? == sum_over(0..pes, len), "{len}");
            // A blocking call meets one that runs as a task.
            let mine = pattern(me, len);
            let sum = if me == 0 { world.all_reduce_async(mine, Sum).wait() } else { world.all_reduce(mine, Sum) };
            assert!(sum? == sum_over(0..pes, len), "{len}");
        }
        Ok(())
    });
}

/// Over a network, each half of this vector takes more rendezvous payloads than may be unread at once.
#[test]
fn a_long_vector_keeps_its_order() {
    job(|world| {
        let (me, pes, len) = (world.my_pe(), world.num_pes(), 600_001);
        let (mut mine, last) = (pattern(me, len), pattern(pes - 1, len));
        assert!(world.broadcast(pes - 1, mine.clone())? == last);
        world.all_reduce(&mut mine[..], Max)?;
        assert!(mine == last);
        Ok(())
    });
}

/// In shared memory each of these takes several chunks, and reuses buffers that a slower PE has only just read.
#[test]
fn long_exchanges_follow_each_other() {
    job(|world| {
        let (me, pes, len) = (world.my_pe(), world.num_pes(), 35_001);
        let blocks = |seed: &dyn Fn(usize) -> usize| (0..pes).flat_map(|pe| pattern(seed(pe), len)).collect::<Vec<_>>();
        let (outgoing, mine) = (blocks(&|to| me * 100 + to), pattern(me, len));
        let (incoming, sum) = (world.all_to_all(&outgoing)?, world.all_reduce(mine.clone(), Sum)?);
        let (all, last) = (world.all_gather(&mine)?, world.broadcast(pes - 1, mine)?);
        assert!(incoming == blocks(&|from| from * 100 + me) && sum == sum_over(0..pes, len));
        assert!(all == blocks(&|pe| pe) && last == pattern(pes - 1, len));
        Ok(())
    });
}

#[test]
fn different_exchanges_fail_on_every_pe() {
    job(|world| {
        let (is_odd, pes) = (world.my_pe() == 1, world.num_pes());
        for len in [1, 100, 5000, 11_000] {
            let data = |blocks: usize| vec![1u64; blocks * pes * len];
            if pes > 1 {
                let other_call = if is_odd { world.all_gather(data(1)) } else { world.all_to_all(data(1)) };
                assert_error!(other_call, Error::Mismatch { .. });
                assert_error!(world.all_to_all(data(1 + usize::from(is_odd))), Error::Mismatch { .. });
                assert_error!(world.all_gather(data(if is_odd { 1 } else { 7 })), Error::Mismatch { .. });
                assert_error!(world.broadcast(usize::from(is_odd), data(1)), Error::Mismatch { .. });
                assert_error!(
                    world.all_reduce(vec![1u64; if is_odd { 200 } else { len }], Sum),
                    Error::Mismatch { .. }
                );
            }
            assert!(world.all_to_all(data(1))? == data(1));
            assert!(world.all_reduce(vec![1u64; len], Sum)? == vec![pes as u64; len]);
        }
        Ok(())
    });
}

#[test]
fn every_operator() {
    job(|world| {
        let (me, pes) = (world.my_pe() as i32, world.num_pes() as i32);
        assert_eq!(world.all_reduce(i64::from(me) + 1, Product)?, (1..=i64::from(pes)).product::<i64>());
        assert_eq!((world.all_reduce(-me, Min)?, world.all_reduce(me as f32, Max)?), (1 - pes, pes as f32 - 1.0));
        assert_eq!(
            (world.all_reduce(1u16 << me, Or)?, world.all_reduce(!(1u16 << me), And)?),
            ((1 << pes) - 1, !0 << pes)
        );
        assert_eq!(
            (world.all_reduce(3u8, Xor)?, world.all_reduce(u8::MAX, Sum)?),
            (3 * (pes as u8 % 2), (pes as u8).wrapping_neg())
        );
        let largest_with_place = |a: [i32; 2], b: [i32; 2]| a.max(b);
        assert_eq!(world.all_reduce([[-(me - pes / 2).abs(), me]], largest_with_place)?, [[0, pes / 2]]);
        // An element that is larger than a transport's own all-reduce takes, and one whose size is odd.
        let first = |a: [u8; 5000], b: [u8; 5000]| a.min(b);
        assert!(world.all_reduce(vec![[me as u8 + 1; 5000]; 3], first)? == [[1; 5000]; 3]);
        assert!(
            world.all_reduce(vec![[me as u8 + 1; 3]; 50_000], |a: [u8; 3], b: [u8; 3]| a.max(b))?
                == vec![[pes as u8; 3]; 50_000]
        );
        // A scan keeps the order: this appends decimal digits.
        let append = |[a, a_scale]: [u64; 2], [b, b_scale]: [u64; 2]| [a * b_scale + b, a_scale * b_scale];
        assert_eq!(
            world.scan([[me as u64 + 1, 10]], append)?[0][0],
            (1..=me as u64 + 1).fold(0, |digits, next| digits * 10 + next)
        );
        Ok(())
    });
}

#[test]
fn float_sums_have_the_same_bits_everywhere_every_time() {
    job(|world| {
        for len in [3, 200, 3000] {
            let mut random = fastrand::Rng::with_seed(world.my_pe() as u64);
            let mine: Vec<_> = (0..len).map(|_| (random.f64() - 0.5) * 10f64.powi(random.i32(-8..8))).collect();
            let bits =
                || anyhow::Ok(world.all_reduce(mine.clone(), Sum)?.into_iter().map(f64::to_bits).collect::<Vec<_>>());
            let first = bits()?;
            assert!(bits()? == first && bits()? == first && world.broadcast(0, first.clone())? == first);
        }
        Ok(())
    });
}

/// With each host's ranks together, a scan runs in two levels too.
#[test]
fn a_scan_keeps_its_order_across_hosts() {
    job(|world| {
        let team =
            world.split(Some(0), world.split_by_host_async().wait()?.translate(0, world).unwrap() as i64)?.unwrap();
        let (me, append) = (team.my_pe() as u64, |[a, a_scale]: [u64; 2], [b, b_scale]: [u64; 2]| {
            [a * b_scale + b, a_scale * b_scale]
        });
        let digits = |end| (1..=end).fold(0, |digits, next| digits * 10 + next);
        for len in [1, 5000, 70_001] {
            assert!(team.scan(vec![[me + 1, 10]; len], append)?.iter().all(|pair| pair[0] == digits(me + 1)));
        }
        assert_eq!(
            team.exclusive_scan_async([[me + 1, 10]], append).wait()?.map(|pairs| pairs[0][0]),
            (me > 0).then(|| digits(me))
        );
        Ok(())
    });
}

#[test]
fn every_collective_can_be_awaited_and_pes_may_dawdle() {
    job(|world| {
        let (me, pes, mut random) = (world.my_pe(), world.num_pes(), fastrand::Rng::with_seed(world.my_pe() as u64));
        let (ranks, mut dawdle) =
            (Vec::from_iter(0..pes), || (0..random.u32(..300)).try_for_each(|_| world.poll().map(drop)));
        let singles = Vec::from_iter((0..pes).map(|pe| vec![pe]));
        let (sum, share) = (world.reduce_async(0, 1, Sum), world.reduce_scatter_async(ranks.clone(), Sum));
        dawdle()?;
        let (into, gathered) = (world.all_reduce_into_async(1usize, 0usize, Sum), world.gather_async(0, me));
        let (ragged, everywhere) = (world.gather_varying_async(0, me), world.all_gather_varying_async(me));
        dawdle()?;
        let (scattered, turned) = (world.scatter_async(0, ranks.clone()), world.all_to_all_async(vec![me; pes]));
        let (blocks, values) = (world.all_to_all_varying_async(vec![vec![me]; pes]), world.all_gather_value_async(me));
        dawdle()?;
        let (value, aligned) = (world.broadcast_value_async(0, Some(me)), world.region_aligned_async::<u8>(3, 256));
        let (alone, last) = (world.split_async(Some(me), 0), world.split_strided_async(pes - 1, -1, 1));
        world.block_on(async {
            assert_eq!((last.await?.is_some(), alone.await?.unwrap().num_pes()), (me == pes - 1, 1));
            assert_eq!((aligned.await?.len(), value.await?, into.await?), (3, 0, pes));
            assert_eq!([values.await?, turned.await?], [ranks.clone(), ranks.clone()]);
            assert_eq!([blocks.await?, everywhere.await?], [singles.clone(), singles.clone()]);
            assert_eq!((scattered.await?, share.await?), (vec![me], vec![me * pes]));
            assert_eq!(
                sum.await?.zip(gathered.await?).zip(ragged.await?),
                (me == 0).then_some(((pes, ranks), singles))
            );
            Ok(())
        })?
    });
}

message!(Meet(team: Team, sums: lamellae::SharedRegion<usize>) -> () = |_| {
    sums.local().add(0, team.all_reduce_async(1, Sum).await.unwrap()).unwrap();
});

#[test]
fn handlers_run_collectives_on_a_team_of_their_own() {
    job(|world| {
        let (theirs, sums) = (world.split(Some(0), 0)?.unwrap(), world.region(1)?);
        world.send(world.my_pe(), Meet(theirs, sums.clone()))?;
        world.quiesce()?;
        assert_eq!(sums.local().load(0)?, world.num_pes());
        Ok(())
    });
}

#[test]
fn regions_as_data() {
    job(|world| {
        let (me, pes, region) = (world.my_pe(), world.num_pes(), world.region::<u64>(300)?);
        region.local().put(0, &pattern(me, 300))?;
        assert_eq!(world.all_gather(region.sub_region(..1)?)?, Vec::from_iter((0..pes).map(|pe| pattern(pe, 1)[0])));
        world.all_reduce(&region, Sum)?;
        assert_eq!(region.local().to_vec()?, sum_over(0..pes, 300));
        region.local().put(0, &pattern(me, 300))?;
        let region = world.broadcast_async(pes - 1, region).wait()?;
        assert_eq!(region.local().to_vec()?, pattern(pes - 1, 300));
        Ok(())
    });
}

#[test]
fn serde_values_with_handles() {
    job(|world| {
        let (me, pes) = (world.my_pe(), world.num_pes());
        for len in [0, 104, 105, 40_000] {
            assert_eq!(world.broadcast_value(pes - 1, (me == pes - 1).then(|| "x".repeat(len)))?, "x".repeat(len));
        }
        let own = world.one_sided_region::<usize>(1)?;
        own.part().put_value(0, me)?;
        let read = |regions: Vec<OneSidedRegion<usize>>| {
            regions.iter().map(|region| region.part().get_value(0).unwrap()).collect::<Vec<_>>()
        };
        assert_eq!(read(world.all_gather_value(own.clone())?), Vec::from_iter(0..pes));
        assert_eq!(world.gather_value_async(0, own).wait()?.map(read), (me == 0).then(|| Vec::from_iter(0..pes)));
        assert_error!(world.broadcast_value::<u8>(0, None), Error::Encode(_), "no value");
        world.quiesce()?;
        assert_eq!(world.one_sided_heap()?.bytes_in_use(), 0);
        Ok(())
    });
}

#[test]
fn collectives_overlap_and_keep_their_order() {
    job(|world| {
        let (me, pes) = (world.my_pe(), world.num_pes());
        let (large, barrier) = (world.all_reduce_async(pattern(me, 5000), Sum), world.barrier_async());
        let (gathered, scanned) = (world.all_gather_async(me), world.scan_async(1usize, Sum));
        drop(world.sync_async());
        assert_eq!(world.broadcast(0, me)?, 0);
        assert_eq!((scanned.wait()?, gathered.wait()?), (me + 1, Vec::from_iter(0..pes)));
        assert!(world.block_on(async { barrier.await.and(large.await) })?? == sum_over(0..pes, 5000));
        Ok(())
    });
}

#[test]
fn bad_arguments_fail_on_every_pe() {
    job(|world| {
        let pes = world.num_pes();
        for len in [1, 9000] {
            assert_error!(world.broadcast(pes, vec![1u8; len]), Error::InvalidPe { .. });
            assert_error!(world.reduce(pes, vec![1u8; len], Sum), Error::InvalidPe { .. });
            assert_error!(
                world.all_reduce_into(vec![1u8; len], [0; 2], Sum),
                Error::InvalidArgument(_),
                "equally long"
            );
        }
        assert_error!(world.scatter(usize::MAX, [1]), Error::InvalidPe { .. });
        assert_error!(world.all_gather([(); 2]), Error::InvalidArgument(_), "no bytes");
        assert_error!(world.all_reduce([(); 2], |(), ()| ()), Error::InvalidArgument(_), "no bytes");
        assert_error!(world.all_to_all_varying::<u8>(vec![]), Error::InvalidArgument(_), "one block for each");
        assert!(pes == 1 || world.all_to_all(vec![0u8; pes + 1]).is_err());
        assert_eq!(world.all_reduce(1, Sum)?, pes);
        Ok(())
    });
}

#[test]
fn flags_and_tuples_reduce() {
    job(|world| {
        let (me, pes) = (world.my_pe(), world.num_pes());
        assert_eq!((world.all_reduce(me == 0, Or)?, world.all_reduce_async(me == 0, And).wait()?), (true, pes == 1));
        assert_eq!(world.all_reduce((me as f64 % 2.0, me), Min)?, (0.0, 0));
        assert_eq!(world.all_reduce_async((1u8, me, me == 0), Max).wait()?, (1, pes - 1, pes == 1));
        assert_eq!(world.all_reduce((1u16, (0.5, 2usize)), Sum)?, (pes as u16, (0.5 * pes as f64, 2 * pes)));
        let widest = |a: (usize, usize), b: (usize, usize)| (a.0.min(b.0), a.1.max(b.1));
        assert_eq!(world.all_reduce((me, me), widest)?, (0, pes - 1));
        Ok(())
    });
}

#[test]
fn blocks_go_into_the_callers_buffers() {
    job(|world| {
        let (me, pes) = (world.my_pe(), world.num_pes());
        for (round, len) in lengths(world).into_iter().chain([100_000 / pes.isqrt()]).enumerate() {
            let (root, all) = (round % pes, Vec::from_iter((0..pes).flat_map(|pe| pattern(pe, len))));
            assert!(world.all_gather_into(pattern(me, len), &mut vec![1; pes * len])? == &all);
            let gathered =
                world.gather_into(root, pattern(me, len), vec![1; if me == root { pes * len } else { 1 }])?;
            assert!(gathered == if me == root { &all[..] } else { &[1] });
            assert!(world.scatter_into_async(root, gathered, vec![1; len]).wait()? == pattern(me, len));
            assert!(world.all_to_all_into(&all, vec![1; pes * len])? == pattern(me, len).repeat(pes));
            let blocks =
                world.all_to_all_varying(Vec::from_iter((0..pes).map(|pe| pattern(me, len * ((me + pe) % 3)))))?;
            assert!(blocks.into_iter().eq((0..pes).map(|pe| pattern(pe, len * ((me + pe) % 3)))));
        }
        assert_error!(world.all_gather_into([1u8], vec![0; pes + 1]), Error::InvalidArgument(_), "target");
        assert_error!(world.all_to_all_into(vec![1u8; pes], [0; 0]), Error::InvalidArgument(_), "equally long");
        assert_error!(world.gather_into(0, [1u8], [0; 0]), Error::InvalidArgument(_), "0 elements");
        assert_error!(
            world.scatter_into(0, vec![1u8; pes], vec![0; 1 + usize::from(me == 0)]),
            Error::InvalidArgument(_),
            "2 elements"
        );
        Ok(())
    });
}

#[test]
fn a_tuple_that_holds_a_nan_loses_wherever_it_is() {
    job(|world| {
        for bad in (0..world.num_pes()).filter(|_| world.num_pes() > 1) {
            let mine = if world.my_pe() == bad { (1.0, f64::NAN) } else { (2.0, 0.0) };
            assert_eq!(world.all_reduce(mine, lamellae::Min)?, (2.0, 0.0));
        }
        Ok(world.barrier()?)
    });
}

#[test]
fn long_short_and_empty_blocks_are_gathered_together() {
    job(|world| {
        let (me, pes) = (world.my_pe(), world.num_pes());
        // The third length is the longest that travels with the others, and the last goes with no copy over TCP.
        let lengths = [16_385, 0, 16_384, 3, 40_000];
        for shift in 0..lengths.len() {
            let block = |pe: usize| Vec::from_iter((0..lengths[(pe + shift) % 5]).map(|at| 7 * at + pe as u32));
            let (all, root) = (Vec::from_iter((0..pes).map(block)), shift % pes);
            assert!(world.all_gather_varying(&all[me])? == all && world.all_gather_value(block(me))? == all, "{shift}");
            let gathered = [world.gather_varying(root, &all[me])?, world.gather_value(root, block(me))?];
            assert!(gathered.iter().all(|found| found.as_ref() == (me == root).then_some(&all)), "{shift}");
        }
        let (team, darc) = (world.split(Some(me % 2), me as i64)?.unwrap(), world.darc(me)?);
        let values = team.all_gather_value((vec![me as u8; 70_000], darc))?;
        let is_right = |(rank, (bytes, darc)): (usize, &(Vec<u8>, lamellae::Darc<usize>))| {
            **darc == me && *bytes == vec![(2 * rank + me % 2) as u8; 70_000]
        };
        assert!(values.len() == team.num_pes() && values.iter().enumerate().all(is_right));
        Ok(())
    });
}
