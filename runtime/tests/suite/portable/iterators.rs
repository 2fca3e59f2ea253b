//! Iterating over arrays.

use std::any::Any;
use std::cell::RefCell;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use lamellae::array::{Layout, LocalLock, ReadOnly};
use lamellae::update::Add;
use lamellae::{Array, Builder, Error, Sum};
use rayon::prelude::*;

use super::arrays::{LAYOUTS, filled, shapes};
use crate::harness::{job, job_with};

#[test]
fn every_stage_matches_the_standard_one() {
    job(|world| {
        let random = &mut Rng::with_seed(5);
        for shape in shapes(world, random) {
            let (array, model) = filled(world, shape, random)?;
            let (len, layout) = (model.len(), LAYOUTS[random.usize(..4)]);
            let (other, weights) = filled(world, (layout, len + 1, 0..len + 1), random)?;
            let (keep, mix) =
                (|&(_, (value, _)): &(usize, (i64, i64))| value % 3 != 0, |(at, (a, b))| at as i64 + a * b);
            let expected: Vec<_> = model.iter().copied().zip(weights).enumerate().filter(keep).map(mix).collect();
            let stages = || array.iter().zip(&other).enumerate().filter(keep).map(mix);
            assert_eq!(stages().collect(layout)?.to_vec()?, expected);
            let even = expected.iter().filter(|value| *value % 2 == 0).count();
            assert_eq!([stages().count()?, stages().filter(|value| value % 2 == 0).count()?], [expected.len(), even]);
            assert_eq!(stages().reduce(Sum)?, expected.iter().copied().reduce(|a, b| a + b));

            let (size, digest) = (random.usize(1..9), |run: &[i64]| run.iter().fold(1, |sum, value| sum * 3 + value));
            let runs = array.chunks(size).map(|run| digest(&run)).collect(Layout::Cyclic)?;
            assert_eq!(runs.to_vec()?, Vec::from_iter(model.chunks(size).map(digest)));
            assert_eq!(array.values().collect::<Result<Vec<_>, _>>()?, model);
        }
        Ok(())
    });
}

#[test]
fn long_arrays_are_walked_by_threads_futures_and_one_pe() {
    job_with(Builder::new().workers(usize::from(crate::harness::launcher() != "sim")), |world| {
        let len = 2500 * world.num_pes();
        let (numbers, copy) =
            (world.array::<[i64; 8]>(len, Layout::BlockCyclic(3))?, world.array::<i64>(len, Layout::Block)?);
        numbers.for_each_mut(|index, number| number[7] = index as i64)?;
        let (total, expected) = (AtomicI64::new(0), (len * (len - 1) / 2) as i64);
        numbers.iter().for_each(|number| _ = total.fetch_add(number[7], Relaxed))?;
        assert_eq!(world.all_reduce(total.into_inner(), Sum)?, expected);
        assert_eq!(numbers.iter().filter(|number| number[7] % 2 == 0).count()?, len / 2);

        numbers.iter().enumerate().for_each_concurrent(async |(index, _)| {
            let mirrored = numbers.load_async(len - 1 - index).await?;
            copy.update_async(Add, index, mirrored[7]).await
        })?;
        if world.my_pe() == 0 {
            assert!(copy.values().map(Result::unwrap).eq((0..len as i64).rev()));
            assert!(numbers.values().map(|number| number.unwrap()[7]).eq(0..len as i64));
        }
        Ok(())
    });
}

#[test]
fn a_fold_takes_this_pes_items_in_order() {
    job_with(Builder::new().workers(usize::from(crate::harness::launcher() != "sim")), |world| {
        let (random, len) = (&mut Rng::with_seed(7), 2200 * world.num_pes());
        for shape in [(Layout::Block, len, 700..len), (Layout::Cyclic, len, 1..len), (Layout::Block, 1, 0..1)] {
            let (array, model) = filled(world, shape, random)?;
            let texts = array.iter().filter(|value| value % 3 != 0).map(|value| value.to_string()).enumerate();
            let found = texts.fold_local(Vec::new(), |mut all, item| {
                all.push(item);
                all
            })?;
            let kept = array.local_indices().filter(|&index| model[index] % 3 != 0);
            assert_eq!(found, Vec::from_iter(kept.map(|index| (index, model[index].to_string()))));
        }
        Ok(())
    });
}

/// The arrays are several batches long on each PE.
#[test]
fn filters_keep_their_indices_through_every_later_stage() {
    job_with(Builder::new().workers(usize::from(crate::harness::launcher() != "sim")), |world| {
        let (random, len) = (&mut Rng::with_seed(6), 2200 * world.num_pes());
        for (layout, start) in [(Layout::Block, 0), (Layout::Block, 700), (Layout::Cyclic, 1), (LAYOUTS[2], 0)] {
            let (array, model) = filled(world, (layout, len, start..len), random)?;
            let (other, weights) = filled(world, (LAYOUTS[random.usize(..4)], len, 0..len), random)?;
            let (other, weights) = if random.bool() { (array.clone(), model.clone()) } else { (other, weights) };
            let (modulus, is_odd) = ([2, 50][random.usize(..2)], |text: &String| text.len() % 2 == 1);
            let mix = |(index, (text, weight)): (usize, (String, i64))| [index as i64, text.len() as i64, weight];
            let all = model.iter().zip(weights).enumerate().filter(|(_, (value, _))| *value % modulus == 0);
            let all = all.map(|(index, (value, weight))| (index, (value.to_string(), weight)));
            let expected = Vec::from_iter(all.filter(|(_, (text, _))| is_odd(text)).map(mix));
            let texts = array.iter().filter(|value| value % modulus == 0).map(|value| value.to_string());
            let found = texts.filter(is_odd).zip(&other).enumerate().map(mix).collect(layout)?;
            assert!(!expected.is_empty() && found.to_vec()? == expected, "{layout:?} from {start}");
            let least = array.iter().enumerate().map(|(index, value)| (value, index)).reduce(lamellae::Min)?;
            assert_eq!(least, model.iter().copied().zip(0..).min());
            assert!(array.iter().filter(|_| false).zip(&other).map(|(_, weight)| weight).collect(layout)?.is_empty());
        }
        Ok(())
    });
}

/// The other array's elements are so wide that each PE takes them in several steps.
#[test]
fn zip_mut_reaches_a_long_array_that_is_laid_out_otherwise() {
    job(|world| {
        let len = 600 * world.num_pes();
        for layouts in [[Layout::Block; 2], [Layout::Block, Layout::Cyclic], [Layout::Cyclic, Layout::Block]] {
            let (array, other) = (world.array::<u64>(len, layouts[0])?, world.array::<[u64; 64]>(len + 5, layouts[1])?);
            other.for_each_mut(|index, wide| wide[63] = index as u64)?;
            array.zip_mut(&other.sub_array(5..)?, |element, wide| *element += wide[63])?;
            assert!(array.to_vec()?.into_iter().eq(5..len as u64 + 5), "{layouts:?}");
            world.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn shifted_parts_of_one_layout_pair_every_element() {
    job(|world| {
        for layout in [Layout::Cyclic, Layout::BlockCyclic(3), Layout::Block] {
            let (array, other) = (world.array::<usize>(100, layout)?, world.array::<usize>(100, layout)?);
            other.for_each_mut(|index, element| *element = index)?;
            for [mine, theirs] in [[0, 1], [1, 0], [2, 8], [7, 4], [5, 5], [0, 3 * world.num_pes().min(9)]] {
                let (part, others) = (array.sub_array(mine..mine + 70)?, other.sub_array(theirs..theirs + 70)?);
                part.zip_mut(&others, |element, other| *element = other)?;
                assert!(part.to_vec()?.into_iter().eq(theirs..theirs + 70), "{layout:?} {mine} {theirs}");
                assert_eq!(part.iter().zip(&others).filter(|(a, b)| a == b).count()?, 70);
            }
        }
        Ok(())
    });
}

/// Over a network, so long an iteration takes longer batches.
#[test]
fn a_long_zip_of_two_layouts_pairs_every_element() {
    job(|world| {
        let (len, seen) = (70_000 * world.num_pes(), AtomicI64::new(0));
        let (array, other) = (world.array::<u8>(len, Layout::Block)?, world.array::<u8>(len, Layout::Cyclic)?);
        array.for_each_mut(|index, element| *element = (index % 251) as u8)?;
        other.for_each_mut(|index, element| *element = (index % 251) as u8)?;
        array.iter().zip(&other).filter(|(a, b)| a == b).for_each_concurrent(async |_| {
            seen.fetch_add(1, Relaxed);
            Ok(())
        })?;
        assert_eq!(world.all_reduce(seen.into_inner(), Sum)?, len as i64);
        Ok(())
    });
}

#[test]
fn a_zip_of_one_layout_waits_for_no_other_pe() {
    job(|world| {
        let array = world.array::<u8>(40, Layout::Cyclic)?;
        let other = world.array::<u8>(40, Layout::Cyclic)?.into_mode::<LocalLock>()?;
        // The first PE has a guard on its part, and gives up all its items.
        let (guard, pes) =
            ((world.my_pe() == 0).then(|| other.write_local_async().wait()).transpose()?, world.num_pes());
        let others = array.iter().enumerate().filter(|(index, _)| index % pes > 0).filter(|_| true).zip(&other);
        assert_eq!(others.count()?, 40 - 40usize.div_ceil(pes));
        drop(guard);
        Ok(())
    });
}

#[test]
fn a_failure_on_one_pe_fails_the_iteration_on_all() {
    job(|world| {
        let (array, short) = (world.array::<u8>(9, Layout::Block)?, world.array::<u8>(8, Layout::Block)?);
        assert_error!(array.iter().zip(&short).count(), Error::OutOfBounds { .. }, "`zip`", file!());
        assert_error!(array.chunks(0).count(), Error::InvalidArgument(_), "chunk");
        let walk = array.iter().enumerate().for_each_concurrent(async |(at, _)| short.store_async(at, 1).await);
        assert!(walk.unwrap_err().to_string().contains("index 8"));
        array.for_each_mut(|index, _| assert_error!(array.load(index), Error::WouldDeadlock { .. }, "guard"))?;
        assert_eq!(short.reduce(Sum)?, Some(8));

        // The last PE keeps a guard from its first batch, so it cannot read its second.
        thread_local!(static KEPT: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) });
        let long = world.array::<u8>(1500 * world.num_pes(), Layout::Block)?.into_mode::<LocalLock>()?;
        let keep = |(index, value)| {
            if index == long.len() - 1500 {
                KEPT.set(Some(Box::new(long.read_local().unwrap())));
            }
            value
        };
        let refusal = long.iter().enumerate().map(keep).reduce(Sum).unwrap_err();
        assert!(refusal.to_string().contains("guard"), "{refusal}");
        KEPT.take();
        assert_eq!(long.iter().reduce(Sum)?, Some(0));
        Ok(())
    });
}

#[test]
fn the_local_part_is_a_slice_for_std_and_rayon() {
    job(|world| {
        let array = world.array::<usize>(100, Layout::Cyclic)?.into_mode::<LocalLock>()?;
        let indices: Vec<_> = array.local_indices().collect();
        array.write_local()?.par_iter_mut().zip(&indices).for_each(|(element, index)| *element = 2 * index);
        assert!(array.read_local()?.iter().zip(indices).all(|(element, index)| *element == 2 * index));
        let array = array.into_mode::<ReadOnly>()?;
        assert_eq!(world.all_reduce(array.local().par_iter().sum::<usize>(), Sum)?, 9900);
        Ok(())
    });
}

#[test]
fn float_sums_are_accurate_and_do_not_depend_on_the_threads() {
    job_with(lamellae::Builder::new().workers(2), |world| {
        let (len, tenth) = (200_000, f64::from(0.1f32));
        let array = world.array::<f32>(len, Layout::Block)?;
        array.for_each_mut(|_, value| *value = 0.1)?;
        let is_close = |sum: f32, count: usize| (f64::from(sum) / (tenth * count as f64) - 1.0).abs() < 1e-6;
        assert!(is_close(array.reduce(lamellae::Sum)?.unwrap(), len));
        assert!(is_close(array.iter().reduce(lamellae::Sum)?.unwrap(), len));
        let rough = || array.iter().enumerate().map(|(index, _)| (index as f32).sin() * 1e3).reduce(lamellae::Sum);
        let first = rough()?.map(f32::to_bits);
        for _ in 0..3 {
            assert_eq!(rough()?.map(f32::to_bits), first);
        }
        array.scan(lamellae::Sum)?;
        array.iter().enumerate().for_each(|(index, sum)| assert!(is_close(sum, index + 1), "{sum} at {index}"))?;
        Ok(())
    });
}

message!(Cross(held: Array<[u64; 64], LocalLock>, wanted: Array<u64>) -> () = |_| {
    let _guard = held.write_local_async().await.unwrap();
    wanted.update_async(Add, 0, 100).await.unwrap();
});

/// A handler on the last PE holds the other array while it waits for the first PE's part of this one.
#[test]
fn zip_mut_holds_no_lock_while_it_waits_for_the_other_array() {
    job(|world| {
        let (len, mut is_first) = (3000 * world.num_pes(), world.my_pe() == 0);
        let (array, other) = (world.array::<u64>(len, Layout::Block)?, world.array::<[u64; 64]>(len, Layout::Cyclic)?);
        let other = other.into_mode::<LocalLock>()?;
        array.zip_mut(&other, |element, _| {
            if std::mem::take(&mut is_first) {
                world.send(world.num_pes() - 1, Cross(other.clone(), array.clone())).unwrap();
            }
            *element += 1;
        })?;
        world.quiesce()?;
        assert_eq!(array.to_vec()?, [&[101][..], &vec![1; len - 1]].concat());
        Ok(())
    });
}

#[test]
fn zip_mut_sees_the_other_array_as_it_was() {
    job(|world| {
        for (layout, other_layout) in
            LAYOUTS.into_iter().flat_map(|layout| [(layout, layout), (layout, Layout::Cyclic)])
        {
            let (array, other) = (world.array::<usize>(2500, layout)?, world.array::<u16>(2500, other_layout)?);
            other.for_each_mut(|index, element| *element = index as u16)?;
            array.zip_mut(&other, |element, other| *element += 2 * usize::from(other))?;
            array.sub_array(1..)?.zip_mut(&array, |element, before| *element -= before)?;
            assert_eq!(array.to_vec()?, [&[0][..], &[2; 2499]].concat());
            let products = array.iter().zip(&other).map(|(two, index)| two * usize::from(index)).collect(layout)?;
            assert!(products.to_vec()?.into_iter().eq((0..2500).map(|index| 2 * index)));
            assert_error!(array.zip_mut(&other.sub_array(1..)?, |_, _| ()), lamellae::Error::OutOfBounds { .. }, "");
        }
        Ok(())
    });
}

#[test]
fn tuples_and_flags_reduce() {
    job(|world| {
        let array = world.array::<f32>(3000, Layout::Cyclic)?;
        array.for_each_mut(|index, element| *element = if index == 0 { f32::NAN } else { (index % 1234) as f32 })?;
        let located = || array.iter().enumerate().map(|(index, value)| (value, index));
        assert_eq!(
            (located().reduce(lamellae::Min)?, located().reduce(lamellae::Max)?),
            (Some((0.0, 1234)), Some((1233.0, 2467)))
        );
        assert_eq!(array.iter().map(f32::is_nan).reduce(lamellae::Or)?, Some(true));
        Ok(())
    });
}
