use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use lamellae::array::Layout;
use lamellae::{Error, Max, Sum, Team};

use crate::harness::job;

type Side = fn(&Team) -> lamellae::Result<()>;

/// A collective that calls a function for each element.
type Visiting<'a> = &'a dyn Fn(fn()) -> lamellae::Result<()>;

/// What most PEs do, what one does instead, and words from each that the error must show.
const CASES: &[(Side, Side, [&str; 2])] = &[
    (|team| team.barrier(), |team| team.broadcast(0, 1u8).map(drop), ["`barrier`", "`broadcast`"]),
    (|team| team.barrier(), |team| team.sync_async().wait(), ["`barrier`", "`sync`"]),
    (|team| team.all_reduce(1u32, Sum).map(drop), |team| team.all_reduce(1i32, Sum).map(drop), ["u32", "i32"]),
    (|team| team.all_reduce(1u32, Sum).map(drop), |team| team.all_reduce(1u32, Max).map(drop), ["Sum", "Max"]),
    (
        |team| team.all_reduce([1u8; 2], Sum).map(drop),
        |team| team.all_reduce([1u8; 3], Sum).map(drop),
        ["length 2", "length 3"],
    ),
    (
        |team| team.all_reduce(vec![1u64; 9000], Sum).map(drop),
        |team| team.all_reduce([1u64; 0], Sum).map(drop),
        ["length 9000", "length 0"],
    ),
    (
        |team| team.broadcast(0, vec![1u8; 9000]).map(drop),
        |team| team.broadcast(1, vec![1u8; 9000]).map(drop),
        ["root 0", "root 1"],
    ),
    (|team| team.gather(0, 1u8).map(drop), |team| team.scatter(0, 1u8).map(drop), ["`gather`", "`scatter`"]),
    (|team| team.region::<u8>(5).map(drop), |team| team.region::<u8>(6).map(drop), ["length 5", "length 6"]),
    (
        |team| team.array::<u8>(5, Layout::Block).map(drop),
        |team| team.array::<u8>(5, Layout::Cyclic).map(drop),
        ["length 5)", "cyclic"],
    ),
    (|team| team.darc(1u8).map(drop), |team| team.darc("one").map(drop), ["u8", "str"]),
    (|team| team.split_2d(1).map(drop), |team| team.split_2d(2).map(drop), ["columns 1", "columns 2"]),
    (
        |team| team.all_gather_value(1u8).map(drop),
        |team| team.symmetric_heap().map(drop),
        ["all_gather_value", "symmetric_heap"],
    ),
    (
        |team| team.counter::<u8>().map(drop),
        |team| team.distributed_set::<u8>().map(drop),
        ["`counter`", "`distributed_set`"],
    ),
    (
        |team| team.group_by([(1, 2)]).map(drop),
        |team| team.array_from_local(&[1]).map(drop),
        ["`group_by`", "`array_from_local`"],
    ),
    (
        |team| team.sort_by_key(vec![1], |&key| key).map(drop),
        |team| team.work_pool([1], |_, _| Ok(())),
        ["`sort_by_key`", "`work_pool`"],
    ),
    (|team| team.counter::<u8>()?.top_k(5).map(drop), |team| team.counter::<u8>()?.top_k(0).map(drop), ["k 5", "k 0"]),
    (
        |team| team.distributed_map::<u8, u8>().and_then(|map| map.join(&map, |_, _, _| ())).map(drop),
        |team| team.distributed_map::<u8, u8>().and_then(|_map| team.barrier()),
        ["`join`", "`barrier`"],
    ),
    (
        |team| team.array::<u8>(9, Layout::Block)?.iter().collect(Layout::Block).map(drop),
        |team| team.array::<u8>(9, Layout::Block).and_then(|_array| team.barrier()),
        ["`iter`", "`barrier`"],
    ),
];

#[test]
fn every_pe_sees_both_sides_and_the_team_goes_on() {
    job(|world| {
        let reversed = world.split(Some(0), -(world.my_pe() as i64))?.unwrap();
        for (number, (usual, odd, [first, second])) in CASES.iter().enumerate().filter(|_| world.num_pes() > 1) {
            for team in [&**world, &reversed] {
                let side = if team.my_pe() == number % team.num_pes() { odd } else { usual };
                assert_error!(side(team), Error::Mismatch { .. }, first, second);
                assert_eq!(team.all_reduce(1, Sum)?, team.num_pes());
            }
        }
        Ok(())
    });
}

/// As after a `swap` that one PE has missed.
#[test]
fn a_second_operand_must_be_the_same_on_every_pe() {
    job(|world| {
        let (pes, odd) = (world.num_pes(), usize::from(world.my_pe() == 1));
        let array = || world.array::<u8>(2 * pes, Layout::Block);
        let map = || world.distributed_map::<u8, u8>();
        let (left, right, map, maps) = (array()?.sub_array(..pes)?, [array()?, array()?], map()?, [map()?, map()?]);
        if pes > 1 {
            for other in [right[odd].clone(), right[0].sub_array(odd..)?] {
                assert_error!(left.zip_mut(&other, |_, _| ()), Error::Mismatch { .. }, "`zip_mut`", "beside");
                assert_error!(left.iter().zip(&other).zip(&left).count(), Error::Mismatch { .. }, "`iter`");
            }
            assert_error!(map.left_join(&maps[odd], |_, _, _| ()), Error::Mismatch { .. }, "`left_join`", "beside");
        }
        let twin = world.split(Some(0), 0)?.unwrap();
        let theirs = [twin.array::<u8>(pes, Layout::Block)?, twin.array(pes, Layout::Block)?];
        if pes > 1 {
            assert_error!(left.iter().zip(&theirs[odd]).count(), Error::Mismatch { .. }, "beside");
            let sorted = if odd == 1 { left.sort_by(|a, b| b.cmp(a)) } else { left.sort() };
            assert_error!(sorted, Error::Mismatch { .. }, "`sort`", "`sort_by`");
        }
        // Each PE may have a table of its own.
        let alone = world.split(Some(world.my_pe()), 0)?.unwrap();
        (0..odd).try_for_each(|_| alone.barrier())?;
        assert_eq!(left.iter().zip(&alone.array::<u8>(pes, Layout::Block)?).count()?, pes);
        Ok(())
    });
}

/// If the second try met the end of the others' first, each later call would return before the others had done their part.
#[test]
fn a_pe_that_catches_a_panic_and_calls_again_does_not_get_out_of_step() {
    job(|world| {
        let array = || world.array::<u8>(world.num_pes(), Layout::Block);
        let (left, right) = (array()?, array()?);
        let calls: [Visiting<'_>; 5] = [
            &|visit| left.for_each_mut(|_, _| visit()),
            &|visit| left.zip_mut(&right, |_, _| visit()),
            &|visit| left.iter().for_each(|_| visit()),
            &|visit| left.iter().fold_local((), |(), _| visit()),
            &|visit| left.iter().map(|element| (visit(), element).1).reduce(Sum).map(drop),
        ];
        for call in calls.into_iter().filter(|_| world.num_pes() > 1) {
            if world.my_pe() == 0 {
                assert!(catch_unwind(AssertUnwindSafe(|| call(|| resume_unwind(Box::new(()))))).is_err());
            }
            assert_error!(call(|| ()), Error::Mismatch { .. }, "is still in it");
            call(|| ())?;
        }
        Ok(())
    });
}

#[test]
fn a_pe_that_skips_a_team_barrier_and_finishes_is_named() {
    job(|world| {
        let team = world.split_strided(0, 1, world.num_pes())?.unwrap();
        if world.my_pe() > 0 {
            assert_error!(team.barrier(), Error::Mismatch { .. }, "`barrier`", "reached the end of its program");
        }
        Ok(())
    });
}

#[test]
fn a_collective_through_a_guard_does_not_match_one_without() {
    job(|world| {
        let array = world.array::<u64>(30, Layout::Block)?.into_mode::<lamellae::array::GlobalLock>()?;
        array.for_each_mut(|_, element| *element = 1)?;
        let guard = (world.my_pe() == 0).then(|| array.read()).transpose()?;
        let sum = guard.as_ref().map_or_else(|| array.reduce(Sum), |guard| guard.reduce(Sum));
        drop(guard);
        if world.num_pes() > 1 {
            assert_error!(sum, Error::Mismatch { .. }, "no guard");
        }
        assert_eq!(array.reduce(Sum)?, Some(30));
        Ok(())
    });
}
