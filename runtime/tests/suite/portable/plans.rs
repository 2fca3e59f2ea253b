//! Plans, long batches on private tables, indices of other types, and loads that take no lock.

use fastrand::Rng;
use lamellae::array::{Layout, LocalLock, ReadOnly};
use lamellae::update::{Add, Div, Min, Store, Sub};
use lamellae::{Array, Error, Sum};

use super::arrays::{LAYOUTS, filled, shapes};
use crate::harness::{job, ring};

#[test]
fn a_plan_gathers_and_scatters_as_a_loop_does() {
    job(|world| {
        let (pes, mut random) = (world.num_pes(), Rng::with_seed(5));
        let mut shapes = shapes(world, &mut random);
        shapes.extend(LAYOUTS.map(|layout| (layout, 9000, 5..9000)));
        for (round, shape) in shapes.into_iter().enumerate() {
            let (array, mut model) = filled(world, shape, &mut random)?;
            // Few indices of a long array are numbered in another way than many.
            let count = if model.is_empty() { 0 } else { [3 * model.len(), 7][round / 2 % 2] };
            let indices = Vec::from_iter((0..count).map(|_| random.usize(..model.len())));
            let (plan, operands) = (array.plan(&indices)?, Vec::from_iter((0..count).map(|_| random.i64(-9..9))));
            array.scatter(Add, &plan, &operands)?;
            array.scatter_async(Sub, &plan, operands.iter().map(|operand| 3 * operand)).wait()?;
            indices.iter().zip(&operands).for_each(|(&index, operand)| model[index] -= 2 * operand * pes as i64);
            world.barrier()?;
            assert_eq!(array.to_vec()?, model);
            world.barrier()?;
            array.scatter(Store, &plan, &operands)?;
            indices.iter().zip(&operands).for_each(|(&index, &operand)| model[index] = operand);
            world.barrier()?;

            let (expected, mut found) = (Vec::from_iter(indices.iter().map(|&index| model[index])), vec![0; count]);
            array.gather(&plan, &mut found)?;
            assert!(found == expected && array.gather_async(&plan, vec![0; count]).wait()? == expected);
            let distinct = array.gather_distinct_async(&plan, vec![0; plan.distinct_len()]).wait()?;
            assert!(plan.positions().iter().map(|&at| distinct[at as usize]).eq(expected));
            assert_eq!(plan.distinct_len(), std::collections::BTreeSet::from_iter(indices).len());
        }
        Ok(())
    });
}

#[test]
fn a_scatter_of_floats_keeps_the_sign_of_zero() {
    job(|world| {
        // Each element has three operands, in one of all their orders, and starts as either zero.
        let (operands, len) = ([0.0f64, -0.0, 2.5, -2.5], 2 * 64);
        let operand = |at: usize| operands[(at / 3) >> (2 * (at % 3)) & 3];
        let start = |index: usize| operands[index / 64];
        let (numbers, rows) = (world.array::<f64>(len, Layout::Block)?, world.array::<[f64; 2]>(len, Layout::Block)?);
        let plan = numbers.plan((0..3 * len).map(|at| at / 3))?;
        for subtracts in [false, true] {
            numbers.for_each_mut(|index, number| *number = start(index))?;
            rows.for_each_mut(|index, row| *row = [start(index); 2])?;
            let (each, pairs) = ((0..3 * len).map(operand), (0..3 * len).map(|at| [operand(at); 2]));
            match (world.my_pe(), subtracts) {
                (0, true) => numbers.scatter(Sub, &plan, each).and(rows.scatter(Sub, &plan, pairs))?,
                (0, false) => numbers.scatter(Add, &plan, each).and(rows.scatter(Add, &plan, pairs))?,
                _ => {}
            }
            world.barrier()?;
            for (index, (number, row)) in numbers.to_vec()?.into_iter().zip(rows.to_vec()?).enumerate() {
                let apply = |value, at| if subtracts { value - operand(at) } else { value + operand(at) };
                let expected = (3 * index..3 * index + 3).fold(start(index), apply).to_bits();
                assert_eq!([number, row[0], row[1]].map(f64::to_bits), [expected; 3], "element {index}");
            }
            world.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn a_long_plan_goes_in_several_calls_with_gaps_or_without() {
    job(|world| {
        let (pes, part) = (world.num_pes(), 45_000);
        for (layout, gap) in [(Layout::Block, usize::MAX), (Layout::Block, 40_001), (Layout::Cyclic, 7)] {
            let array = world.array::<u64>(pes * part, layout)?;
            // Each PE leaves out its own part, or much of it.
            let is_listed = |pe: usize, index: usize| !index.is_multiple_of(gap) && (index / part != pe || pes == 1);
            let indices = Vec::from_iter((0..array.len()).rev().filter(|&index| is_listed(world.my_pe(), index)));
            let plan = array.plan(&indices)?;
            array.scatter(Add, &plan, indices.iter().map(|&index| index as u64))?;
            let (array, mut found) = (array.into_mode::<ReadOnly>()?, vec![0; indices.len()]);
            array.gather(&plan, &mut found)?;
            let total = |&index: &usize| (index * (0..pes).filter(|&pe| is_listed(pe, index)).count()) as u64;
            assert!(found.into_iter().eq(indices.iter().map(total)), "{layout:?} with gaps of {gap}");
        }
        Ok(())
    });
}

#[test]
fn a_plan_serves_arrays_of_its_shape_and_refuses_all_else() {
    job(|world| {
        let (sums, other) = (world.array::<f32>(5000, Layout::Block)?, world.array::<u8>(5000, Layout::Block)?);
        let plan = sums.plan((0..10_000u32).map(|index| index / 2))?;
        sums.scatter(Add, &plan, std::iter::repeat_n(0.25, 10_000))?;
        assert_error!(sums.scatter(Add, &plan, [1.0; 9999]), Error::InvalidArgument(_), "only");
        assert_error!(sums.scatter(Add, &plan, std::iter::repeat(1.0)), Error::InvalidArgument(_), "more");
        assert_error!(other.scatter(Store, &plan, std::iter::repeat(1)), Error::InvalidArgument(_), "more");
        assert_error!(other.scatter(Div, &plan, [0; 10_000]), Error::InvalidArgument(_), "zero");
        assert_error!(sums.gather(&plan, &mut [0.0]), Error::InvalidArgument(_), "10000");
        assert_error!(sums.sub_array(1..)?.gather(&plan, &mut [0.0; 10_000]), Error::InvalidArgument(_), "another");
        assert_error!(sums.plan([1, 5000]), Error::OutOfBounds { start: 5000, .. }, "`plan`", file!());
        let (sums, mut found) = (sums.into_mode::<ReadOnly>()?, vec![0.0; 5000]);
        sums.gather_distinct(&plan, &mut found)?;
        assert!(found.iter().all(|&sum| sum == 0.5 * world.num_pes() as f32));
        Ok(())
    });
}

#[test]
fn indices_may_have_any_unsigned_type() {
    job(|world| {
        let array = world.array::<u64>(300, Layout::Cyclic)?;
        array.batch_update(Add, [(255u8, 1)])?;
        array.batch_update(Add, [(255u32, 2), (1, 1)].iter())?;
        world.barrier()?;
        let [one, three] = [1, 3].map(|count| count * world.num_pes() as u64);
        assert_eq!(array.batch_load([255u16, 1].iter())?, [three, one]);
        assert_eq!(array.batch_load_async(vec![1u64]).wait()?, array.batch_load([1])?);
        assert_error!(array.batch_load([-1]), Error::OutOfBounds { .. }, "");
        assert_error!(array.batch_load([1u128 << 64]), Error::OutOfBounds { .. }, "");
        Ok(())
    });
}

#[test]
fn a_long_batch_of_floats_is_rounded_as_one_after_another_is() {
    job(|world| {
        for (layout, hides_length) in LAYOUTS.into_iter().zip([false, true, true, false]) {
            let (array, mut random) = (world.array::<f64>(50, layout)?, Rng::with_seed(9));
            array.for_each_mut(|index, element| *element = [-1e16, 0.1, -0.0, f64::INFINITY][index % 4])?;
            let mut model = array.to_vec()?;
            let requests =
                Vec::from_iter((0..40_000).map(|_| (random.usize(..48), [1e16, -1e16, 0.3][random.usize(..3)])));
            requests.iter().for_each(|&(index, operand)| model[index] += operand);
            world.barrier()?;
            match (world.my_pe() == 0, hides_length) {
                (true, true) => array.batch_update(Add, requests.chunks(7).flatten())?,
                (true, false) => array.batch_update(Add, &requests)?,
                _ => {}
            }
            world.barrier()?;
            assert!(array.to_vec()?.iter().map(|found| found.to_bits()).eq(model.iter().map(|sum| sum.to_bits())));
        }
        Ok(())
    });
}

#[test]
fn long_batches_from_every_pe_lose_nothing_whether_or_not_their_length_is_known() {
    job(|world| {
        let (sums, least) = (world.array::<f64>(99, Layout::Cyclic)?, world.array::<f32>(99, Layout::Block)?);
        let indices = || (0..400u32).flat_map(|_| 0..98u32);
        for _ in 0..3 {
            sums.batch_update(Add, indices().map(|index| (index, 0.5)))?;
            sums.batch_update(Sub, Vec::from_iter(indices().map(|index| (index, 0.25))))?;
        }
        least.batch_update(Min, indices().map(|index| (index, -((index as usize + world.my_pe()) as f32))))?;
        let cut_short = sums.batch_update(Add, indices().map(|_| (98, 1.0)).chain([(99, 1.0), (0, 1.0)]));
        assert_error!(cut_short, Error::OutOfBounds { start: 99, .. }, "");
        world.barrier()?;
        let pes = world.num_pes();
        assert!(sums.batch_load(indices())?.iter().all(|&sum| sum == 300.0 * pes as f64));
        assert_eq!(
            (sums.load(98)?, least.batch_load([97, 98])?),
            (39_200.0 * pes as f64, vec![-96.0 - pes as f32, 0.0])
        );
        Ok(())
    });
}

message!(Bump(array: Array<usize, LocalLock>, index: usize) -> () = |_| array.update_async(Add, index, 100).await.unwrap());

#[test]
fn a_load_under_a_read_guard_passes_the_writers_that_wait_for_it() {
    job(|world| {
        let ((me, next, previous), pes) = (ring(world), world.num_pes());
        let array = world.array::<usize>(pes, Layout::Block)?.into_mode::<LocalLock>()?;
        array.for_each_mut(|index, element| *element = index)?;
        let guard = array.read_local()?;
        // Its handler has queued for the lock by the time that a later call is answered.
        world.send(me, Bump(array.clone(), me))?;
        world.call(me, Nothing())?;
        world.sync()?;
        assert_eq!([array.load(me)?, array.load(next)?, array.load(previous)?], [guard[0], next, previous]);
        assert_error!(array.store(me, 0), Error::WouldDeadlock { .. }, "guard");
        world.sync()?;
        drop(guard);
        world.quiesce()?;
        assert_eq!(array.reduce(Sum)?, Some((0..pes).sum::<usize>() + 100 * pes));
        let _guard = array.write_local()?;
        for index in [me, next] {
            assert_error!(array.load(index), Error::WouldDeadlock { .. }, "guard");
        }
        Ok(())
    });
}

message!(Nothing() -> () = |_| ());

#[test]
fn a_load_never_sees_half_of_a_write() {
    job(|world| {
        let array = world.array::<[u64; 64]>(1, Layout::Block)?;
        for number in 0..300 {
            array.store(0, [number; 64])?;
            let found = array.load(0)?;
            assert_eq!(found, [found[0]; 64]);
        }
        Ok(())
    });
}
