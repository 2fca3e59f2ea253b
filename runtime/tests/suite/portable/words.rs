//! Long runs of single updates, which come to be done by compare-exchange, and whatever follows them.

use std::fmt::Debug;

use lamellae::array::{Layout, LocalLock, ReadOnly};
use lamellae::update::{Add, Max, Store, Update};
use lamellae::{Array, Element, Error, Result, Sum, World};

use crate::harness::{job, ring};

/// More updates than a lock takes to open.
const RUN: usize = 1500;

/// Each PE updates the middle one of its three elements, and the result must be that of a plain loop.
fn agrees_with_a_loop<T, U>(world: &World, update: U, operand: impl Fn(usize) -> T) -> Result<()>
where
    T: Element + PartialEq + Debug,
    U: Update<T, Operand = T> + Copy,
{
    let (array, first) = (world.array::<T>(3 * world.num_pes(), Layout::Block)?, 3 * world.my_pe());
    let mut model = [T::zeroed(); 3];
    for step in 0..RUN {
        assert_eq!(array.fetch_update(update, first + 1, operand(step))?, model[1], "step {step}");
        U::apply(&mut model[1], operand(step));
    }
    let mut found = model;
    array.get(first, &mut found)?;
    assert_eq!((found, array.load(first + 1)?), (model, model[1]));
    world.sync()?;
    assert_eq!(array.to_vec()?, model.repeat(world.num_pes()));
    Ok(())
}

#[test]
fn single_updates_of_every_width_give_what_a_loop_does() {
    job(|world| {
        agrees_with_a_loop(world, Add, |step| step as u8)?;
        agrees_with_a_loop(world, Add, |step| -(step as i16))?;
        agrees_with_a_loop(world, Max, |step| (step * 7919 % 4000) as u32)?;
        agrees_with_a_loop(world, Add, |step| step as f64 / 3.0)?;
        agrees_with_a_loop(world, Add, |step| (step as u128) << 60)?;
        Ok(agrees_with_a_loop(world, Store, |step| [step as u32, !step as u32])?)
    });
}

message!(StoreBlocking(array: Array<u64, LocalLock>) -> bool = |world| {
    matches!(array.store(world.my_pe(), 0), Err(Error::WouldDeadlock { .. }))
});

#[test]
fn after_a_run_of_single_updates_an_array_keeps_its_rules() {
    job(|world| {
        let (me, next, _) = ring(world);
        let array = world.array::<u64>(world.num_pes(), Layout::Cyclic)?.into_mode::<LocalLock>()?;
        let run = || (0..RUN).try_for_each(|_| array.update(Add, me, 1)).and_then(|()| world.sync());
        run()?;
        assert!(world.call(me, StoreBlocking(array.clone()))?);
        assert_error!(array.update(Add, world.num_pes(), 1), Error::OutOfBounds { .. }, "update");
        assert_error!(array.update(lamellae::update::Div, me, 0), Error::InvalidArgument(_), "zero");
        assert_eq!((array.compare_exchange(me, 0, 9)?, array.load(me)?), (RUN as u64, RUN as u64));

        let guard = array.read_local()?;
        assert_error!(array.store(next, 1), Error::WouldDeadlock { .. }, "guard");
        world.sync()?;
        let write = array.update_async(Add, next, 1);
        world.flush()?;
        (0..3).try_for_each(|_| world.sync())?;
        assert_eq!(*guard, [RUN as u64]);
        drop(guard);
        write.wait().and_then(|()| world.sync())?;

        run()?;
        array.batch_update(Add, [(next, 1); 50])?;
        run()?;
        assert_eq!(array.reduce(Sum)?, Some((3 * RUN + 51) as u64 * world.num_pes() as u64));
        run()?;
        world.quiesce()?;
        assert_eq!(array.into_mode::<ReadOnly>()?.local(), [4 * RUN as u64 + 51]);
        Ok(())
    });
}
