//! Arrays, checked against a `Vec` that every PE keeps from one seed.

use std::fmt::Debug;
use std::ops::Range;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use fastrand::Rng;
use lamellae::array::{Atomic, GlobalLock, Layout, LocalLock, Mode, ReadOnly, Writable};
use lamellae::update::{self, Add, CompareExchange, Div, Shl, Store, Update};
use lamellae::{Array, Element, Error, Max, Sum, Team};

use crate::harness::{Disguise, job, ring};

pub const LAYOUTS: [Layout; 4] = [Layout::Block, Layout::Cyclic, Layout::BlockCyclic(2), Layout::BlockCyclic(7)];

/// Each layout at each awkward length, with the whole range or a random part of it.
pub fn shapes(team: &Team, random: &mut Rng) -> Vec<(Layout, usize, Range<usize>)> {
    let pes = team.num_pes();
    let shapes = LAYOUTS.into_iter().flat_map(|layout| [0, 1, pes - 1, pes + 1, 61].map(|len| (layout, len, 0..len)));
    let mut shapes: Vec<_> = shapes.collect();
    shapes.extend(LAYOUTS.map(|layout| (layout, 90, random.usize(..40)..random.usize(40..=90))));
    shapes
}

/// An array with random contents, a window on it, and what the window holds.
pub fn filled(
    team: &Team,
    (layout, len, range): (Layout, usize, Range<usize>),
    random: &mut Rng,
) -> Result<(Array<i64>, Vec<i64>)> {
    let (array, model) = (team.array(len, layout)?, Vec::from_iter((0..len).map(|_| random.i64(-20..20))));
    array.for_each_mut(|index, element| *element = model[index])?;
    Ok((array.sub_array(range.clone())?, model[range].to_vec()))
}

/// Each owner's share of these is worth a rendezvous with an operand for each request, and for some not without.
#[test]
fn batches_for_one_owner_arrive_whole_at_every_length() {
    job(|world| {
        let (len, target) = (34_000, (world.my_pe() + 1) % world.num_pes());
        let array = world.array::<u64>(len * world.num_pes(), Layout::Block)?;
        for count in [7_000, 12_000, len] {
            let indices = target * len..target * len + count;
            array.batch_update(Store, indices.clone().map(|index| (index, (index + count) as u64)))?;
            array.batch_update(Add, indices.clone().map(|index| (index, 3)))?;
            assert!(array.batch_load(indices.clone())?.into_iter().eq(indices.map(|index| (index + count + 3) as u64)));
        }
        Ok(())
    });
}

/// Does `update` in each of its forms, and `plain` to the model. Only the PE whose turn it is touches the array.
fn check_update<T: Element + Debug + PartialEq, M: Writable, U: Update<T, Operand: Element> + Copy>(
    (array, model, random, is_my_turn): (&Array<T, M>, &mut [T], &mut Rng, bool),
    update: U,
    mut operand: impl FnMut(&mut Rng) -> U::Operand,
    plain: impl Fn(T, U::Operand) -> T,
) -> Result<()> {
    let (form, len) = (random.usize(..8), model.len());
    let count = if len == 0 { 0 } else { [[1; 4], [0, 1, 9, 150]][form / 4][random.usize(..4)] };
    let same = Some(operand(random)).filter(|_| random.bool());
    let requests: Vec<_> = (0..count).map(|_| (random.usize(..len), same.unwrap_or_else(|| operand(random)))).collect();
    let mut expected = Vec::new();
    for &(index, operand) in &requests {
        expected.push(model[index]);
        model[index] = plain(model[index], operand);
    }
    let found = match (form, requests.first()) {
        _ if !is_my_turn => None,
        (0, Some(&(index, operand))) => array.update(update, index, operand).map(|()| None)?,
        (1, Some(&(index, operand))) => array.update_async(update, index, operand).wait().map(|()| None)?,
        (2, Some(&(index, operand))) => Some(vec![array.fetch_update(update, index, operand)?]),
        (3, Some(&(index, operand))) => Some(vec![array.fetch_update_async(update, index, operand).wait()?]),
        (4, _) => array.batch_update(update, &requests).map(|()| None)?,
        (5, _) => array.batch_update_async(update, requests).wait().map(|()| None)?,
        (6, _) => Some(array.batch_fetch_update(update, &requests)?),
        _ => Some(array.batch_fetch_update_async(update, requests).wait()?),
    };
    assert!(found.as_ref().is_none_or(|found| *found == expected), "{}: {found:?}", std::any::type_name::<U>());
    Ok(())
}

fn check_reads<M: Mode>(array: &Array<i64, M>, model: &[i64], random: &mut Rng) -> Result<()> {
    let (len, count) = (model.len(), if model.is_empty() { 0 } else { 70 });
    let indices: Vec<_> = (0..count).map(|_| random.usize(..len)).collect();
    let expected: Vec<_> = indices.iter().map(|&index| model[index]).collect();
    assert_eq!((array.len(), array.to_vec()?), (len, model.to_vec()));
    assert_eq!(array.batch_load(&indices)?, expected);
    if let Some(&index) = indices.first() {
        assert_eq!([array.load(index)?, array.load_async(index).wait()?], [model[index]; 2]);
    }
    assert_eq!(array.batch_load_async(indices).wait()?, expected);
    let start = random.usize(..=len);
    let mut part = vec![0; random.usize(..=len - start)];
    array.get(start, &mut part)?;
    assert_eq!(part, model[start..][..part.len()]);
    assert_eq!(array.get_async(start, part.len()).wait()?, part);
    Ok(array.team().sync()?)
}

fn check_writes<M: Writable>(array: &Array<i64, M>, model: &mut [i64], random: &mut Rng) -> Result<()> {
    let team = array.team();
    let is_my_turn = random.usize(..team.num_pes()) == team.my_pe();
    let any = |random: &mut Rng| random.i64(-3..4) << (random.u32(..2) * 61);
    let (divisor, bits) = (|random: &mut Rng| any(random) | 1, |random: &mut Rng| random.u32(..64));
    macro_rules! check {
        ($($update:expr, $operand:expr, $plain:expr;)*) => {$(
            check_update((array, &mut *model, &mut *random, is_my_turn), $update, $operand, $plain)?;
        )*};
    }
    check! {
        Add, any, i64::wrapping_add;
        update::Sub, any, i64::wrapping_sub;
        update::Mul, divisor, i64::wrapping_mul;
        update::Xor, any, |a, b| a ^ b;
        Div, divisor, i64::wrapping_div;
        update::Or, any, |a, b| a | b;
        update::Shr, bits, |a, b| a >> b;
        update::Max, any, i64::max;
        Shl, bits, |a, b| a << b;
        update::Rem, divisor, i64::wrapping_rem;
        Store, any, |_, b| b;
        CompareExchange, |random| [any(random), any(random)], |a, [expected, new]| if a == expected { new } else { a };
        update::Min, any, i64::min;
        update::And, any, |a, b| a & b;
    }
    let start = random.usize(..=model.len());
    let part: Vec<_> = (0..random.usize(..=model.len() - start)).map(|_| random.i64(..)).collect();
    model[start..][..part.len()].copy_from_slice(&part);
    match (is_my_turn, random.bool()) {
        (true, true) => array.put(start, &part)?,
        (true, false) => assert_eq!(array.put_async(start, part.clone()).wait()?, part),
        (false, _) => {}
    }
    team.sync()?;
    check_reads(array, model, random)
}

#[test]
fn every_operation_matches_a_vec_in_every_layout_and_mode() {
    job(|world| {
        let random = &mut Rng::with_seed(world.num_pes() as u64);
        for (number, shape) in shapes(world, random).into_iter().enumerate() {
            let (array, mut model) = filled(world, shape, random)?;
            let array = match (number + world.num_pes()) % 4 {
                0 => check_writes(&array, &mut model, random).map(|()| array.into_mode::<ReadOnly>())??,
                1 => {
                    let array = array.into_mode::<LocalLock>()?;
                    check_writes(&array, &mut model, random).map(|()| array.into_mode())??
                }
                2 => {
                    let array = array.into_mode_async::<GlobalLock>().wait()??;
                    check_writes(&array, &mut model, random).map(|()| array.into_mode())??
                }
                _ => {
                    // SAFETY: one PE writes at a time, and the PEs meet before and after they read.
                    let array = unsafe { array.into_unchecked() }?;
                    check_writes(&array, &mut model, random).map(|()| array.into_mode())??
                }
            };
            check_reads(&array, &model, random)?;
            let indices: Vec<_> = array.local_indices().collect();
            assert_eq!(array.local(), Vec::from_iter(indices.iter().map(|&index| model[index])));
            assert!(indices.iter().enumerate().all(|(at, &index)| array.locate(index) == Some((world.my_pe(), at))));
            assert_eq!((world.all_reduce(indices.len(), Sum)?, array.locate(model.len())), (model.len(), None));
        }
        Ok(())
    });
}

#[test]
fn layouts_deal_as_they_say_on_any_team() {
    job(|world| {
        let team = world.split(Some(world.my_pe() % 2), -(world.my_pe() as i64))?.unwrap();
        let pes = team.num_pes();
        for (layout, block) in LAYOUTS.into_iter().zip([23usize.div_ceil(pes), 1, 2, 7]) {
            let array = team.array::<u8>(23, layout)?;
            assert!((0..23).all(|index| array.locate(index).unwrap().0 == index / block % pes), "{layout:?}");
            array.batch_update(Add, (0..23).map(|index| (index, 1)))?;
            assert_eq!(array.reduce(Sum)?, Some(23 * pes as u8));
        }
        Ok(())
    });
}

#[test]
fn long_batches_from_every_pe_lose_nothing_and_keep_their_order() {
    job(|world| {
        let (pes, len, rounds) = (world.num_pes(), 3, 12_000);
        let counts = world.array::<u64>(len, Layout::Cyclic)?;
        let found = counts.batch_fetch_update(Add, (0..rounds).map(|round| (round % len, 1)))?;
        assert!(found.iter().zip(&found[len..]).all(|(earlier, later)| earlier < later));
        let mut tickets = world.all_gather(Vec::from_iter(found.into_iter().step_by(len)))?;
        tickets.sort();
        assert!(tickets.into_iter().eq(0..(pes * rounds / len) as u64));
        // Of unknown length, so it is dealt out; and its operands stop being the same in the middle of a round.
        let operand = |round| if round < 3 * rounds - 900 { 1 } else { 2 };
        counts.batch_update(Add, (0..3 * rounds).filter(|_| true).map(|round| (round % len, operand(round))))?;
        world.sync()?;
        assert_eq!(
            counts.batch_load((0..20_000).map(|at| at % len))?,
            [(pes * (rounds / len + rounds + 300)) as u64; 20_000]
        );

        // Wide offsets, and more than one step of a range.
        let wide = world.array::<[u64; 4]>(70_000 * pes.min(2), Layout::BlockCyclic(1000))?;
        let model: Vec<_> = (0..wide.len() as u64).map(|index| [index; 4]).collect();
        if world.my_pe() == 0 {
            wide.put(0, &model)?;
            assert!(wide.to_vec()? == model);
            assert!(wide.batch_load(wide.len() - 9000..wide.len())? == model[wide.len() - 9000..]);
            let backwards = || (0..wide.len()).rev().step_by(7);
            assert!(wide.batch_load(backwards())?.into_iter().eq(backwards().map(|index| model[index])));
        }
        Ok(())
    });
}

/// Adds the first of many numbers, so that a table of totals is too large even for a short array.
struct AddFirst;

impl Update<u32> for AddFirst {
    type Operand = [u32; 1024];

    const COMBINE: Option<update::Combine<Self::Operand>> =
        Some(update::Combine::new([0; 1024], |a, b| [a[0] + b[0]; 1024]));

    fn apply(value: &mut u32, operand: [u32; 1024]) {
        *value += operand[0];
    }
}

#[test]
fn a_batch_that_is_counted_before_it_is_sent_loses_nothing() {
    job(|world| {
        // The longer array takes several messages on the simulated fabric.
        for (layout, len) in LAYOUTS.into_iter().zip([1035, 8200, 1035, 1035]) {
            let (array, mut model) = (world.array::<u32>(len + 5, layout)?.sub_array(5..)?, vec![0; len]);
            let (sound, place) = (4 * len + 460, |at: usize| [at * at % 3 * 99, at * 5 % len][at % 2]);
            let request = |at: usize| (if at < sound { place(at) } else { len }, if at % 97 == 5 { 2 } else { 3 });
            (0..sound).map(request).for_each(|(index, operand)| model[index] += operand * world.num_pes() as u32);
            let requests = (0..sound + 100).map(request).map(|(index, operand)| (index, [operand; 1024]));
            let outcome = array.batch_update(AddFirst, requests);
            assert!(matches!(outcome, Err(Error::OutOfBounds { start, .. }) if start == len), "{outcome:?}");
            world.sync()?;
            assert!(array.to_vec()? == model, "{layout:?}");
        }
        Ok(())
    });
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Mean {
    sum: f64,
    count: u64,
    check: u64,
}

#[derive(Clone, Copy)]
struct Observe;

impl Update<Mean> for Observe {
    type Operand = f32;

    fn apply(mean: &mut Mean, sample: f32) {
        assert!(!sample.is_nan(), "not a number");
        *mean = Mean { sum: mean.sum + f64::from(sample), count: mean.count + 1, check: !(mean.count + 1) };
    }
}

message!(Record(array: Array<Mean>, index: usize) -> u64 = |_| {
    assert_error!(array.load(index), Error::WouldDeadlock { .. }, "_async");
    array.fetch_update_async(Observe, index, 1.0).await.unwrap().count
});

#[test]
fn a_struct_is_updated_whole_from_programs_and_handlers() {
    job(|world| {
        let ((_, next, _), pes) = (ring(world), world.num_pes() as u64);
        let means = world.array::<Mean>(5, Layout::Block)?;
        for _ in 0..40 {
            world.send(next, Record(means.sub_array(3..)?, 1))?;
            means.update(Observe, 4, 0.5)?;
            let seen = means.load(4)?;
            assert_eq!(seen.check, !seen.count);
        }
        world.quiesce()?;
        assert_eq!(means.load(4)?, Mean { sum: 60.0 * pes as f64, count: 80 * pes, check: !(80 * pes) });
        assert_error!(means.update(Observe, 0, f32::NAN), Error::Panicked { .. }, "not a number");
        assert_error!(means.batch_update(Observe, [(0, f32::NAN); 99]), Error::Panicked { .. }, "not a number");
        assert_eq!(means.load(0)?.count, 0);

        let floats = world.array::<f32>(world.num_pes(), Layout::Cyclic)?;
        floats.store(next, 7.0)?;
        floats.batch_update(Div, [(next, 2.0)])?;
        floats.update(update::Rem, next, 2.0)?;
        assert_eq!(
            [floats.swap(next, -0.0)?, floats.compare_exchange(next, 0.0, 1.0)?, floats.load(next)?],
            [1.5, 0.0, 0.0]
        );
        Ok(())
    });
}

#[test]
fn a_bad_request_is_named_and_ends_its_batch() {
    job(|world| {
        assert_error!(world.array::<u8>(1, Layout::BlockCyclic(0)), Error::InvalidArgument(_), "block");
        assert_error!(world.array::<()>(1, Layout::Block), Error::InvalidArgument(_), "no bytes");
        assert_error!(world.array::<u64>(usize::MAX, Layout::Cyclic), Error::InvalidArgument(_), "overflow");
        let whole = world.array::<u32>(12 * world.num_pes(), Layout::Cyclic)?;
        let mine = whole.sub_array(12 * world.my_pe()..)?.sub_array(..10)?;
        assert_error!(mine.load(10), Error::OutOfBounds { start: 10, size: 10, .. }, "index 10", "in `load`", file!());
        assert_error!(mine.store(usize::MAX, 1), Error::OutOfBounds { .. }, "`store`", file!());
        assert_error!(mine.put(9, &[1, 1]), Error::OutOfBounds { .. }, "`put`", file!());
        assert_error!(mine.get_async(1, usize::MAX).wait(), Error::OutOfBounds { .. }, "`get_async`", file!());
        assert_error!(mine.sub_array(4..11), Error::OutOfBounds { .. });
        // Only a batch of known length is combined before it is sent.
        let requests = || (0..50).map(|at| (at % 2, 1)).chain([(11, 1), (2, 1)]);
        assert_error!(
            mine.batch_update(Add, requests()),
            Error::OutOfBounds { start: 11, .. },
            "index 11",
            "`batch_update`",
            file!()
        );
        assert_error!(mine.batch_update(Add, requests().filter(|_| true)), Error::OutOfBounds { start: 11, .. });
        assert_error!(mine.batch_update(Div, [(0, 5), (3, 0), (1, 5)]), Error::InvalidArgument(_), "index 3", "zero");
        assert_error!(mine.update(Shl, 0, 32), Error::InvalidArgument(_), "width");
        let mut found = Vec::new();
        assert_error!(mine.batch_load_into([0, 1, 2, 10, 0], &mut found), Error::OutOfBounds { start: 10, .. });
        assert_eq!(found, [10, 50, 0]);
        assert_eq!(whole.reduce(Sum)?, Some(60 * world.num_pes() as u32));
        drop(whole);
        let mine = mine.into_mode::<ReadOnly>()?;
        assert_error!(mine.batch_load_into([1, 10, 0], &mut found), Error::OutOfBounds { start: 10, .. });
        assert_eq!(found, [10, 50, 0, 50]);
        Ok(())
    });
}

message!(Smuggle(_forged: Disguise<Array<u8>, Array<u8, ReadOnly>>) -> () = |_| ());

#[test]
fn a_mode_changes_only_with_the_sole_handle_and_copies_nothing() {
    job(|world| {
        let array = world.array::<u8>(9 * world.num_pes(), Layout::Block)?;
        assert_error!(world.call(0, Smuggle(Disguise::Written(array.clone()))), Error::Encode(_), "mode");
        world.quiesce()?;
        let other = (world.my_pe() == world.num_pes() - 1).then(|| array.sub_array(1..2));
        let failure = array.into_mode::<LocalLock>().unwrap_err();
        assert!(failure.to_string().contains(&format!("PE {} has another handle", world.num_pes() - 1)), "{failure}");
        drop(other);
        let array = failure.into_handle().into_mode::<LocalLock>()?;
        let guard = array.read_local_async().wait()?;
        let (address, failure) = (guard.as_ptr(), array.into_mode::<Atomic>().unwrap_err());
        drop(guard);
        let array = failure.into_handle();
        let other = array.clone();
        let (ahead, behind) = (array.into_mode_async::<Atomic>(), other.reduce_async(Sum));
        drop(other);
        let array = ahead.wait()?.unwrap_err().into_handle();
        assert_eq!(behind.wait()?, Some(0));
        world.sync()?;
        drop(array.batch_update_async(Add, (0..900).map(|at| (at % 9, 1))));
        let array = array.into_mode::<ReadOnly>()?;
        assert_eq!((array.local().as_ptr(), array.load(8)?), (address, (100 * world.num_pes()) as u8));
        drop(array);
        world.quiesce()?;
        assert_eq!(world.symmetric_heap()?.bytes_in_use(), 0);
        Ok(())
    });
}

#[test]
fn reductions_scans_and_sorts_match_a_vec() {
    job(|world| {
        let random = &mut Rng::with_seed(11);
        for (number, shape) in shapes(world, random).into_iter().enumerate() {
            let (array, mut model) = filled(world, shape, random)?;
            assert_eq!(array.reduce(Max)?, model.iter().copied().max());
            assert_eq!(array.reduce_async(|a: i64, b: i64| a ^ b).wait()?, model.iter().copied().reduce(|a, b| a ^ b));
            // Many are equal in this order, so it shows whether the sort is stable.
            let coarse = |a: &i64, b: &i64| (a / 8).cmp(&(b / 8));
            model.sort_by(coarse);
            if number % 2 == 0 {
                array.sort_by(coarse)?
            } else {
                array.sort_by_async(coarse).wait()?
            };
            assert_eq!(array.to_vec()?, model);
            // Associative, but not commutative.
            let last_odd = |a: i64, b: i64| if b % 2 == 0 { a } else { b };
            (1..model.len()).for_each(|at| model[at] = last_odd(model[at - 1], model[at]));
            (1..model.len()).for_each(|at| model[at] += model[at - 1]);
            let array = array.into_mode::<GlobalLock>()?;
            array.scan(last_odd)?;
            array.scan_async(Sum).wait()?;
            assert_eq!(array.to_vec()?, model);
        }
        Ok(())
    });
}

#[test]
fn a_scan_of_long_blocks_keeps_their_order_in_any_range() {
    job(|world| {
        let join = |left: [usize; 2], right: [usize; 2]| [if left[1] == right[0] { left[0] } else { 0 }, right[1]];
        for layout in [Layout::Block, Layout::BlockCyclic(40)] {
            let array = world.array::<[usize; 2]>(1000, layout)?;
            for range in [0..1000, 0..0, 1000..1000, 39..41, 130..135, 79..721, 400..1000] {
                array.for_each_mut(|index, span| *span = [index + 1, index + 2])?;
                array.sub_array(range.clone())?.scan(join)?;
                let expected = |index| [1 + if range.contains(&index) { range.start } else { index }, index + 2];
                assert!(array.to_vec()?.into_iter().eq((0..1000).map(expected)), "{layout:?}, {range:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_sort_in_place_loses_nothing_and_never_waits_for_itself() {
    job(|world| {
        let (me, len) = (world.my_pe(), 500 * world.num_pes());
        let array = world.array::<usize>(len, Layout::Block)?.into_mode::<LocalLock>()?;
        let is_ascending = || Ok::<_, Error>(array.to_vec()?.into_iter().eq(0..len));
        array.for_each_mut(|index, element| *element = index)?;
        // The PEs disagree about the order, so the blocks come out uneven.
        array.sort_by(|a, b| if me % 2 == 0 { b.cmp(a) } else { (a % 7, a).cmp(&(b % 7, b)) })?;
        array.sort_by(|a, b| {
            assert_error!(array.load(0), Error::WouldDeadlock { .. });
            a.cmp(b)
        })?;
        assert!(is_ascending()?);
        world.barrier()?;
        array.sort_by(|a, b| b.cmp(a))?;
        // The holder of one PE's lock needs another's, so that PE must not keep its own while it waits.
        let guard = (me == 0).then(|| array.write_local()).transpose()?;
        let sorted = array.sort_async();
        if guard.is_some() && world.num_pes() > 1 {
            (0..50).try_for_each(|_| array.load_async(len - 1).wait().map(|last| assert_eq!(last, 0)))?;
        }
        drop(guard);
        sorted.wait()?;
        assert!(is_ascending()?);
        world.barrier()?;
        // The rest of the array stays in reach of a sub-array's comparison.
        array.sub_array(..5)?.sort_by(|a, b| array.load(5 + b).unwrap().cmp(&array.load(5 + a).unwrap()))?;
        assert_eq!(array.to_vec()?[..6], [4, 3, 2, 1, 0, 5]);
        Ok(())
    });
}

#[test]
fn a_sort_moves_each_pes_share_and_no_more_even_if_all_keys_are_equal() {
    job(|world| {
        let share = 6000;
        let array = world.array::<u64>(share * world.num_pes(), Layout::Block)?;
        for spread in [1, u64::MAX] {
            let key = |index: usize| Rng::with_seed(index as u64).u64(..spread);
            array.for_each_mut(|index, element| *element = key(index))?;
            let sent = || world.traffic().iter().map(|traffic| traffic.bytes as usize).sum::<usize>();
            let before = sent();
            array.sort()?;
            let moved = sent() - before;
            assert!(moved < 8 * share + 8000 * world.num_pes(), "{moved} bytes");
            world.sync()?;
            if world.my_pe() == 0 {
                let mut model: Vec<_> = (0..array.len()).map(key).collect();
                model.sort();
                assert!(array.to_vec()? == model);
            }
        }
        Ok(())
    });
}

/// The array is too large for a cache, and the batch changes between the ways to load from one.
#[test]
fn a_long_batch_loads_neighbours_and_scattered_elements_in_order() {
    const LEN: usize = 9000;
    type Wide = [u64; 32];

    fn check<M: Mode>(array: &Array<Wide, M>, count: usize) -> Result<()> {
        let (view, random) = (array.sub_array(7..)?, &mut Rng::with_seed(3));
        let index = |at: usize| if at / 17_000 == 1 { at / 8 % view.len() } else { random.usize(..view.len()) };
        let (indices, mut found) = (Vec::from_iter((0..count).map(index)), Vec::new());
        assert_error!(view.batch_load_into(indices.iter().chain(&[LEN, 0]), &mut found), Error::OutOfBounds { .. });
        assert!(found.iter().map(|wide| wide[31] as usize - 7).eq(indices));
        Ok(())
    }

    job(|world| {
        for layout in [Layout::Block, Layout::Cyclic, Layout::BlockCyclic(7)] {
            let array = world.array::<Wide>(LEN, layout)?;
            array.for_each_mut(|index, wide| wide[31] = index as u64)?;
            check(&array, 52_000)?;
            let array = array.into_mode::<ReadOnly>()?;
            [300, 52_000].into_iter().try_for_each(|count| check(&array, count))?;
        }
        Ok(())
    });
}

#[test]
fn a_short_range_of_one_pe_is_never_seen_half_written() {
    job(|world| {
        let array = world.array::<u64>(200 * world.num_pes(), Layout::Block)?;
        let mut seen = [0; 200];
        for round in 0..300 {
            array.put(0, &[(round * world.num_pes() + world.my_pe()) as u64; 200])?;
            array.get(0, &mut seen)?;
            assert_eq!(seen, [seen[0]; 200]);
        }
        Ok(())
    });
}

#[test]
fn a_guard_refuses_short_ranges_and_a_write_guard_every_load() {
    job(|world| {
        let array = world.array::<u64>(4 * world.num_pes(), Layout::Block)?.into_mode::<LocalLock>()?;
        let (index, guard) = (4 * ((world.my_pe() + 1) % world.num_pes()), array.read_local()?);
        assert_error!(array.get(index, &mut [0; 2]), Error::WouldDeadlock { .. });
        assert_error!(array.put(index, &[0; 2]), Error::WouldDeadlock { .. });
        drop(guard);
        let _guard = array.write_local()?;
        assert_error!(array.load(index), Error::WouldDeadlock { .. });
        Ok(())
    });
}
