//! The ways in which an array does a batch, and the changes from one to another in the middle of it.

use lamellae::array::{Layout, LocalLock};
use lamellae::update::{Add, Div, Max, Store, Sub, Update};
use lamellae::{Error, Sum};

use super::arrays::LAYOUTS;
use crate::harness::job;

#[test]
fn loads_that_a_writer_interrupts_come_once_each_and_in_order() {
    job(|world| {
        for layout in LAYOUTS {
            let array = world.array::<[u32; 3]>(1003, layout)?.sub_array(3..)?;
            array.for_each_mut(|index, element| *element = [index as u32; 3])?;
            for (count, interrupt, is_sound) in
                [(700, 0, true), (700, 300, true), (700, 699, true), (512, 511, true), (40, 9, true), (700, 600, false)]
            {
                let index = |at: usize| if at < count { at * 7 % 1000 } else { 1000 };
                let indices = (0..count + if is_sound { 0 } else { 300 }).map(|at| {
                    if at == interrupt {
                        array.store(5, [5; 3]).unwrap();
                    }
                    index(at)
                });
                let mut found = Vec::new();
                let outcome = array.batch_load_into(indices, &mut found);
                assert_eq!(matches!(outcome, Err(Error::OutOfBounds { start: 1000, .. })), !is_sound, "{outcome:?}");
                assert!(found.into_iter().eq((0..count).map(|at| [index(at) as u32; 3])), "{layout:?} at {interrupt}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_short_batch_does_all_before_a_bad_request_and_nothing_after() {
    job(|world| {
        let first = 40 * world.my_pe();
        for layout in LAYOUTS {
            let array = world.array::<u32>(3 + 40 * world.num_pes(), layout)?.sub_array(3..)?;
            for (len, bad) in [(0, 0), (1, 0), (8, 7), (8, 8), (9, 8), (17, 3), (32, 16), (32, 32), (33, 20)] {
                let index = |at: usize| if at == bad { array.len() } else { first + at };
                let names = |outcome: lamellae::Result<()>, call: &str| match outcome {
                    Err(error) => bad < len && error.to_string().contains(&format!("`{call}`")),
                    Ok(()) => bad == len,
                };
                array.put(first, &[6; 40])?;
                assert!(names(array.batch_update(Add, (0..len).map(|at| (index(at), 2))), "batch_update"));

                let (halves, mut found) = ((0..len).map(|at| (first + at, if at == bad { 0 } else { 2 })), Vec::new());
                let outcome = array.batch_fetch_update_into(Div, halves, &mut found);
                assert_eq!((matches!(outcome, Err(Error::InvalidArgument(_))), found), (bad < len, vec![8; bad]));

                let mut found = Vec::new();
                assert!(names(array.batch_load_into((0..len).map(index), &mut found), "batch_load"));
                assert_eq!(found, vec![4; bad]);
                assert_eq!(array.batch_load((bad..len).map(|at| first + at))?, vec![6; len - bad]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_batch_that_is_not_long_loads_what_its_iterator_has_stored() {
    job(|world| {
        let array = world.array::<u32>(100, Layout::Block)?;
        let indices = (0..300).map(|at| at % 100).inspect(|&index| array.store(index, 7).unwrap());
        assert_eq!(array.batch_load(indices)?, [7; 300]);
        Ok(())
    });
}

#[test]
fn loads_beside_a_writer_are_whole_and_never_go_back() {
    job(|world| {
        let array = world.array::<[u64; 6]>(2000, Layout::Block)?;
        for round in 1..=400 {
            if world.my_pe() == 0 {
                (0..20).try_for_each(|step| array.store(1999, [20 * round + step; 6]))?;
            }
            let found = array.batch_load(std::iter::repeat_n(1999usize, [20, 600][round as usize % 2]))?;
            assert!(found.iter().all(|element| *element == [element[0]; 6]));
            assert!(found.is_sorted());
        }
        Ok(())
    });
}

#[test]
fn a_batch_that_is_not_long_waits_for_no_guard_of_a_pe_that_it_leaves_alone() {
    job(|world| {
        let (pes, last) = (world.num_pes(), world.num_pes() - 1);
        let reals = world.array::<f32>(100 * pes, Layout::Block)?.into_mode::<LocalLock>()?;
        let counts = world.array::<u32>(100 * pes, Layout::Block)?.into_mode::<LocalLock>()?;
        let guards = if world.my_pe() == last { Some((reals.write_local()?, counts.write_local()?)) } else { None };
        world.sync()?;
        if guards.is_none() {
            let own = || (0..300 * pes).map(|at| 100 * world.my_pe() + at % 100);
            reals.batch_update(Add, own().map(|index| (index, 0.5)))?;
            counts.batch_update(Add, own().map(|index| (index, 2)))?;
            assert_eq!(reals.batch_load(own())?, vec![1.5 * pes as f32; 300 * pes]);
            assert_eq!(counts.batch_load(own())?, vec![6 * pes as u32; 300 * pes]);
        }
        Ok(world.sync()?)
    });
}

message!(Nothing() -> () = |_| ());

/// Its outcome shows any change of order.
#[derive(Clone, Copy)]
struct Append;

impl Update<u64> for Append {
    type Operand = u64;

    fn apply(value: &mut u64, operand: u64) {
        assert!(operand != u64::MAX, "no room");
        *value = value.wrapping_mul(31).wrapping_add(operand);
    }
}

#[test]
fn updates_keep_their_order_while_they_are_mostly_a_pes_own_and_while_they_are_not() {
    job(|world| {
        let (pes, count) = (world.num_pes(), 40_000);
        // A PE alone writes the even elements of its own part, and the odd ones of the next.
        let request = move |pe: usize, at: usize| {
            let is_own = !at.is_multiple_of([1000, 2, 16, 1000][at / 1500 % 4]);
            let index = if is_own { 10 * pe + at % 5 * 2 } else { 10 * ((pe + 1) % pes) + at % 5 * 2 + 1 };
            (index, if at < 900 { 1 } else { at as u64 })
        };
        for is_guarded in [false, true] {
            let (array, mut model) =
                (world.array(10 * pes, Layout::Block)?.into_mode::<LocalLock>()?, vec![0; 10 * pes]);
            let all = (0..pes).flat_map(|pe| (0..count).map(move |at| request(pe, at)));
            all.for_each(|(index, operand)| Append::apply(&mut model[index], operand));
            // The guards make some of a PE's own requests wait, as calls to itself.
            let (handle, team) = (array.clone(), world.clone());
            let guards = world.spawn(async move {
                for _ in 0..if is_guarded { 100 } else { 0 } {
                    let _guard = handle.write_local_async().await?;
                    team.call_async((team.my_pe() + 1) % pes, Nothing()).await?;
                }
                Ok::<(), Error>(())
            });
            let requests =
                (0..count + 9).map(|at| if at == count { (10 * pes, 0) } else { request(world.my_pe(), at) });
            assert_error!(array.batch_update(Append, requests), Error::OutOfBounds { .. });
            guards.wait()??;
            world.sync()?;
            assert_eq!(array.to_vec()?, model);
        }
        Ok(())
    });
}

#[test]
fn an_update_that_panics_is_an_error_however_its_batch_is_done() {
    job(|world| {
        let array = world.array::<u64>(world.num_pes(), Layout::Block)?;
        for count in [1, 100, 2000] {
            let requests = (0..=count).map(|at| (world.my_pe(), if at == count { u64::MAX } else { 1 }));
            assert_error!(array.batch_update(Append, requests), Error::Panicked { .. }, "no room");
        }
        array.batch_update(Store, [(world.my_pe(), 7)])?;
        assert_eq!(array.load(world.my_pe())?, 7);
        Ok(())
    });
}

/// Takes the greater, with so long an operand that its table is one of counts.
struct Raise;

impl Update<u32> for Raise {
    type Operand = [u32; 1024];

    const COMBINE: Option<lamellae::update::Combine<Self::Operand>> =
        Some(lamellae::update::Combine::new([0; 1024], |a, b| [a[0].max(b[0]); 1024]));

    fn apply(value: &mut u32, operand: [u32; 1024]) {
        Max::apply(value, operand[0]);
    }
}

#[test]
fn a_batch_whose_operands_differ_leaves_its_table_of_counts_and_loses_nothing() {
    job(|world| {
        let array = world.array::<u32>(1030, Layout::Block)?;
        if world.my_pe() == 0 {
            let operand = |at: u32| if at.is_multiple_of(10) { 9000 } else { 8000 - at };
            array.batch_update(Raise, (0..4200).map(|at| (at % 1030, [operand(at); 1024])))?;
            assert!(array.to_vec()?.into_iter().eq((0..1030).map(operand)));
        }
        Ok(())
    });
}

#[test]
fn arrays_of_numbers_are_added_number_by_number() {
    job(|world| {
        let pes = world.num_pes();
        // Singly, sorted, and on a table.
        for count in [3, 40, 4000] {
            let (forces, counts) =
                (world.array::<[f64; 3]>(20, Layout::Cyclic)?, world.array::<[u8; 2]>(20, Layout::Block)?);
            forces.for_each_mut(|_, force| *force = [0.0, f64::INFINITY, 1.0])?;
            let plan = forces.plan((0..count).map(|at: usize| at % 2))?;
            forces.batch_update(Add, (0..count).map(|at| (at % 2, [1.0, 1.0, 0.0])))?;
            forces.scatter(Sub, &plan, vec![[0.25, 0.0, 0.5]; count])?;
            counts.batch_update(Sub, (0..count).map(|at| (at % 2, [1, 0])))?;
            counts.scatter(Add, &counts.plan(vec![2usize; count])?, vec![[0, 3]; count])?;
            let all = (count * pes) as f64;
            assert_eq!(forces.reduce(Sum)?, Some([0.75 * all, f64::INFINITY, 20.0 - 0.5 * all]));
            assert_eq!(counts.reduce(Sum)?, Some([((count * pes) as u8).wrapping_neg(), (3 * count * pes) as u8]));
        }
        Ok(())
    });
}
