use lamellae::{AtomicOp, Error, OneSidedRegion, Sum};

use crate::harness::{job, ring};

/// Checks the three forms of each operation, from 6 with an operand of 3.
macro_rules! check {
    ($world:ident, $ty:ty: $($plain:ident $fetch:ident $fetch_async:ident = $after:expr,)*) => {{
        let region = $world.region::<$ty>(4)?;
        let (part, six, three) = (region.at(ring($world).1), 6 as $ty, 3 as $ty);
        $(
            (0..3).try_for_each(|index| part.store(index, six))?;
            $world.fence()?;
            part.$plain(0, three)?;
            let pending = part.$fetch_async(1, three);
            assert_eq!((part.$fetch(2, three)?, pending.wait()?), (six, six));
            $world.quiet()?;
            let after = $after as $ty;
            assert_eq!(part.to_vec()?, [after, after, after, 0 as $ty], "{} {}", stringify!($ty), stringify!($plain));
        )*
        assert_eq!(part.compare_exchange(3, six, three)?, 0 as $ty);
        assert_eq!(part.compare_exchange_async(3, 0 as $ty, three).wait()?, 0 as $ty);
        assert_eq!((part.load(3)?, part.load_async(3).wait()?), (three, three));
    }};
}

macro_rules! arithmetic {
    ($world:ident: $($ty:ty)*) => {$(
        check!($world, $ty:
            store swap swap_async = 3, add fetch_add fetch_add_async = 9, sub fetch_sub fetch_sub_async = 3,
            mul fetch_mul fetch_mul_async = 18, min fetch_min fetch_min_async = 3, max fetch_max fetch_max_async = 6,
        );
    )*};
}

#[test]
fn every_operation_on_every_type() {
    job(|world| {
        arithmetic!(world: u32 i32 u64 i64 f32 f64);
        check!(world, u32: and fetch_and fetch_and_async = 2, or fetch_or fetch_or_async = 7, xor fetch_xor fetch_xor_async = 5,);
        check!(world, i64: and fetch_and fetch_and_async = 2, or fetch_or fetch_or_async = 7, xor fetch_xor fetch_xor_async = 5,);
        Ok(())
    });
}

#[test]
fn signs_and_wrapping() {
    job(|world| {
        let (next, signed, unsigned) = (ring(world).1, world.region::<i32>(1)?, world.region::<u32>(2)?);
        let (signed, unsigned) = (signed.at(next), unsigned.at(next));
        assert_eq!(
            [signed.fetch_min(0, -5)?, signed.fetch_max(0, -9)?, signed.fetch_mul(0, -2)?, signed.load(0)?],
            [0, -5, -5, 10]
        );
        assert_eq!(
            [unsigned.fetch_sub(0, 1)?, unsigned.fetch_min(0, 7)?, unsigned.fetch_add(0, u32::MAX)?],
            [0, u32::MAX, 7]
        );
        assert_eq!(unsigned.to_vec()?, [6, 0]);
        Ok(())
    });
}

#[test]
fn a_nan_loses_to_any_number() {
    job(|world| {
        let (next, region) = (ring(world).1, world.region::<f64>(4)?);
        let part = region.at(next);
        part.put(0, &[f64::NAN, f64::NAN, 1.0, 2.0]).and_then(|()| world.quiet())?;
        part.min(0, 3.0).and(part.max(1, -3.0)).and(part.min(2, f64::NAN)).and(part.max(3, f64::NAN))?;
        world.quiet()?;
        assert_eq!(part.to_vec()?, [3.0, -3.0, 1.0, 2.0]);
        Ok(())
    });
}

/// On a software network these take three ways to the word: aggregated, one by one, and the owner's own CPU.
#[test]
fn long_streams_of_updates_mix_with_fetches_and_short_puts() {
    job(|world| {
        let (me, pes, context) = (world.my_pe(), world.num_pes(), world.context()?);
        let (counts, marks) = (world.region::<u64>(3)?, world.region::<u32>(1500 * pes)?);
        for round in 0..1500 {
            let pe = round % pes;
            counts.at(pe).add(round % 3, 1)?;
            marks.at(pe).via(&context).put_value(1500 * me + round, round as u32)?;
            if round % 500 == me {
                world.quiet()?;
                (0..20).try_for_each(|_| counts.at(0).fetch_add(0, 1).map(drop))?;
            }
        }
        world.barrier()?;
        assert_eq!(world.all_reduce(counts.local().to_vec()?.iter().sum::<u64>(), Sum)?, 1560 * pes as u64);
        let expected =
            (0..1500 * pes).map(|index| index % 1500).map(|round| if round % pes == me { round as u32 } else { 0 });
        assert!(marks.local().to_vec()?.into_iter().eq(expected));
        Ok(())
    });
}

/// The owner takes part, so a backend that mixed its CPU's atomics with the network's would lose updates.
#[test]
fn no_update_is_lost_under_contention() {
    job(|world| {
        let (pes, counters, floats) = (world.num_pes() as u64, world.region::<u64>(2)?, world.region::<f32>(1)?);
        let own = (world.my_pe() == 0).then(|| world.one_sided_region::<i32>(1)).transpose()?;
        let own: OneSidedRegion<i32> = world.broadcast_value(0, own)?;
        let mut tickets = 0;
        for _ in 0..40 {
            tickets += counters.at(0).fetch_add(0, 1)?;
            counters.at(0).add(1, 2)?;
            floats.at(0).add(0, 0.25)?;
            own.part().sub(0, 1)?;
            world.poll()?;
        }
        world.barrier()?;
        assert_eq!(world.all_reduce(tickets, Sum)?, (0..40 * pes).sum::<u64>());
        assert_eq!(
            (counters.at(0).load(1)?, floats.at(0).load(0)?, own.part().load(0)?),
            (80 * pes, 10.0 * pes as f32, -40 * pes as i32)
        );
        assert!(world.atomic_avail::<u64>() || !world.atomic_op_avail::<u64>(AtomicOp::Add));
        Ok(())
    });
}

#[test]
fn waits_and_tests_on_many_words() {
    job(|world| {
        let (next, flags) = (ring(world).1, world.region::<i64>(4)?);
        let (mine, is_set) = (flags.local(), |_, flag: i64| flag != 0);
        assert_eq!(
            (mine.test(1, |flag| flag != 0)?, mine.test_any(is_set)?, mine.test_some(is_set)?),
            (false, None, vec![])
        );
        let (one, all) = (mine.wait_until_async(3, |flag| flag < 0), mine.wait_until_all_async(is_set));
        let (any, some) = (mine.wait_until_any_async(is_set), mine.wait_until_some_async(is_set));
        drop(mine.wait_until_async(0, |_| false));
        world.sync()?;
        flags.at(next).store(2, 5)?;
        assert_eq!((mine.wait_until_any(is_set)?, any.wait()?, some.wait()?), (Some(2), Some(2), vec![2]));
        world.sync()?;
        flags.at(next).put_value(3, -1)?;
        assert_eq!(one.wait()?, -1);
        assert_eq!((mine.wait_until_some(is_set)?, mine.test_all(is_set)?), (vec![2, 3], false));
        world.sync()?;
        flags.at(next).put(0, &[1, 2])?;
        mine.wait_until_all(|index, flag| flag == [1, 2, 5, -1][index])?;
        assert!(all.wait().is_ok() && mine.test_all(is_set)?);
        let none = flags.sub_region(..0)?;
        assert_eq!((none.local().wait_until_any(is_set)?, none.local().wait_until_some(is_set)?), (None, vec![]));
        Ok(())
    });
}

message!(AddUnderLock(lock: lamellae::DistributedLock, counter: lamellae::SharedRegion<usize>) -> () = |_| {
    assert!(matches!(lock.lock(), Err(Error::WouldDeadlock { .. })));
    let _guard = lock.lock_async().await.unwrap();
    counter.at(0).put_value(0, counter.at(0).get_value(0).unwrap() + 1).unwrap();
});

#[test]
fn the_lock_excludes() {
    job(|world| {
        let (lock, counter) = (world.distributed_lock_async().wait()?, world.region::<usize>(1)?);
        for _ in 0..5 {
            world.send(ring(world).1, AddUnderLock(lock.clone(), counter.clone()))?;
            let guard = lock.lock()?;
            assert!(lock.try_lock()?.is_none());
            counter.at(0).put_value(0, counter.at(0).get_value(0)? + 1)?;
            guard.unlock()?;
        }
        world.quiesce()?;
        assert_eq!(counter.at(0).get_value(0)?, 10 * world.num_pes());
        assert!(world.my_pe() != 0 || lock.try_lock()?.is_some());
        Ok(())
    });
}

#[test]
fn the_lock_is_fair() {
    job(|world| {
        let (lock, served, mut waiting) = (world.distributed_lock()?, world.region::<usize>(1)?, None);
        for pe in (0..world.num_pes()).rev() {
            if pe == world.my_pe() {
                waiting = Some(lock.lock_async());
            }
            world.sync()?;
        }
        let _guard = waiting.unwrap().wait()?;
        assert_eq!(served.at(0).fetch_add(0, 1)?, world.num_pes() - 1 - world.my_pe());
        Ok(())
    });
}
