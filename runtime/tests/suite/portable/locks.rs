//! Guards on arrays and `RwDarc`s, weak references, and task groups.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use lamellae::array::{GlobalLock, Layout, LocalLock};
use lamellae::update::Add;
use lamellae::{Array, Darc, Error, Mutex, RwDarc, SharedRegion, Sum, WeakDarc};

use crate::harness::{job, ring};

#[test]
fn a_local_guard_holds_up_writers_and_only_them() {
    job(|world| {
        let (me, next, _) = ring(world);
        let array = world.array::<u64>(world.num_pes(), Layout::Cyclic)?.into_mode::<LocalLock>()?;
        let guard = array.read_local()?;
        assert_error!(array.store(next, 1), Error::WouldDeadlock { .. }, "guard");
        assert_error!(array.write_local(), Error::WouldDeadlock { .. }, "guard");
        assert_eq!(array.load_async(next).wait()?, 0);
        world.sync()?;
        let write = array.store_async(next, 5);
        world.flush()?;
        (0..3).try_for_each(|_| world.sync())?;
        assert_eq!(*guard, [0]);
        drop(guard);
        write.wait()?;
        world.sync()?;
        for _ in 0..30 {
            array.batch_update(Add, [(next, 1); 50])?;
            let mut guard = array.write_local()?;
            let seen = guard[0];
            world.poll()?;
            guard[0] = seen + 1;
        }
        world.sync()?;
        assert_eq!(array.load(me)?, 5 + 30 * 51);
        Ok(())
    });
}

#[test]
fn nobody_sees_half_of_what_is_done_under_a_global_lock() {
    job(|world| {
        let (pes, len) = (world.num_pes() as i64, 2 * world.num_pes());
        let accounts = world.array::<i64>(len, Layout::Cyclic)?.into_mode::<GlobalLock>()?;
        for round in 0..10 {
            accounts.batch_update(Add, [(0, -1), (len - 1, 1)])?;
            assert_eq!(accounts.to_vec()?.iter().sum::<i64>(), 0);
            let guard = if round % 2 == 0 { accounts.write()? } else { accounts.write_async().wait()? };
            guard.store(0, guard.load(0)? - 1)?;
            guard.store(len - 1, guard.load(len - 1)? + 1)?;
            drop(guard);
            let guard = accounts.read()?;
            assert_error!(accounts.load(0), Error::WouldDeadlock { .. }, "guard");
            assert_eq!(guard.load(0)?, -guard.load(len - 1)?);
        }
        let nested = (0..1).map(|index| {
            assert_error!(accounts.load(index), Error::WouldDeadlock { .. }, "inside a call");
            (index, 0)
        });
        accounts.batch_update(Add, nested)?;
        world.sync()?;
        // Readers share it.
        let guard = accounts.read_async().wait()?;
        assert_eq!(world.all_reduce(guard.read_local()?[1], Sum)?, 20 * pes);
        Ok(())
    });
}

message!(Bump(lock: RwDarc<u64>, counter: SharedRegion<u64>, owner: usize) -> () = |_| {
    let mut value = lock.write_async().await.unwrap();
    let seen = counter.at(owner).get_async(0, 1).await.unwrap()[0];
    counter.team().call_async(0, Nothing()).await.unwrap();
    counter.at(owner).swap(0, seen + 1).unwrap();
    *value += 1;
});

message!(Nothing() -> () = |_| ());

message!(Increment(array: Array<u64, LocalLock>) -> () = |_| {
    let seen = array.load_async(0).await.unwrap();
    array.store_async(0, seen + 1).await.unwrap();
});

#[test]
fn whatever_comes_from_a_global_guard_keeps_the_lock() {
    job(|world| {
        let (pes, next) = (world.num_pes(), ring(world).1);
        let array = world.array::<u64>(4 * pes, Layout::Cyclic)?.into_mode::<GlobalLock>()?;
        let writers = world.region::<u64>(1)?;
        for _ in 0..10 {
            let part = array.write()?.sub_array(..4)?;
            assert_error!(array.load(0), Error::WouldDeadlock { .. }, "guard");
            part.store(0, part.load(0)? + 1)?;
            drop(part);

            world.send(next, Increment(array.write()?.clone()))?;

            let guard = array.write()?;
            let store = guard.store_async(0, guard.load(0)? + 1);
            drop(guard);
            let local = array.write()?.write_local()?;
            store.wait()?;
            assert_eq!(writers.at(0).fetch_add(0, 1)?, 0);
            world.poll()?;
            assert_eq!(writers.at(0).swap(0, 0)?, 1);
            drop(local);
        }
        world.quiesce()?;
        assert_eq!(array.load(0)?, 30 * pes as u64);
        Ok(())
    });
}

#[test]
fn a_walk_from_a_read_guard_is_not_torn() {
    job(|world| {
        let array = world.array::<u64>(30_000, Layout::Block)?.into_mode::<GlobalLock>()?;
        for round in 0..3 {
            array.put(0, &vec![(round * world.num_pes() + world.my_pe()) as u64; array.len()])?;
            let walk = array.read()?.values();
            let values = walk.collect::<Result<Vec<_>, _>>()?;
            assert!(values.iter().all(|&value| value == values[0]));
        }
        Ok(())
    });
}

#[test]
fn an_rw_darc_keeps_out_handlers_of_its_pe_or_of_all() {
    job(|world| {
        let (me, next, _) = ring(world);
        for is_global in [false, true] {
            let lock = if is_global { world.global_rw_darc(0)? } else { world.local_rw_darc_async(0).wait()? };
            let counter = world.region::<u64>(1)?;
            let guard = lock.read()?;
            assert_error!(lock.write(), Error::WouldDeadlock { .. }, "guard");
            world.sync()?;
            for _ in 0..8 {
                world.send(next, Bump(lock.clone(), counter.clone(), if is_global { 0 } else { next }))?;
            }
            world.call(next, Nothing())?;
            world.sync()?;
            assert_eq!(*guard, 0);
            drop(guard);
            world.quiesce()?;
            assert_eq!(*lock.read_async().wait()?, 8);
            assert_eq!(world.all_reduce(counter.at(me).load(0)?, Sum)?, 8 * world.num_pes() as u64);
        }
        Ok(())
    });
}

struct Node {
    itself: Mutex<Option<WeakDarc<Node>>>,
    dropped: std::sync::Arc<AtomicBool>,
}

impl Drop for Node {
    fn drop(&mut self) {
        self.dropped.store(true, SeqCst);
    }
}

message!(IsAlive(weak: WeakDarc<Node>) -> bool = |world| weak.upgrade_async(world).await.unwrap().is_some());

#[test]
fn a_weak_darc_works_while_any_pe_has_a_handle_and_keeps_nothing_alive() {
    job(|world| {
        let ((me, next, _), dropped) = (ring(world), std::sync::Arc::new(AtomicBool::new(false)));
        let node = world.darc(Node { itself: Mutex::new(None), dropped: dropped.clone() })?;
        let weak = node.itself.lock().insert(Darc::downgrade(&node)).clone();
        let last = (me == world.num_pes() - 1).then_some(node);
        world.quiesce()?;
        assert!(std::sync::Arc::ptr_eq(&weak.upgrade(world)?.unwrap().dropped, &dropped));
        assert!(world.call(next, IsAlive(weak.clone()))? && !dropped.load(SeqCst));
        world.quiesce()?;
        drop(last);
        world.quiesce()?;
        assert!(weak.upgrade(world)?.is_none() && !world.call(next, IsAlive(weak))? && dropped.load(SeqCst));
        Ok(())
    });
}

message!(Mark(marks: SharedRegion<u64>, from: usize) -> u8 = |world| {
    assert!(from != usize::MAX, "no such sender");
    marks.at(world.my_pe()).fetch_add(from, 1).unwrap() as u8
});

message!(Block(lock: RwDarc<()>) -> () = |_| drop(lock.write_async().await));

#[test]
fn a_task_group_waits_for_its_own_members_alone() {
    job(|world| {
        let ((me, next, _), marks, lock) =
            (ring(world), world.region::<u64>(world.num_pes())?, world.local_rw_darc(())?);
        let (guard, stuck, group) = (lock.write()?, world.task_group(), world.task_group());
        world.sync()?;
        stuck.send(next, Block(lock.clone()))?;
        let ran = std::sync::Arc::new(AtomicUsize::new(0));
        for _ in 0..500 {
            group.send(next, Mark(marks.clone(), me))?;
        }
        let (team, count) = (world.clone(), ran.clone());
        group.spawn(async move { team.call_async(next, Nothing()).await.map(|()| count.store(1, SeqCst)).unwrap() })?;
        group.wait()?;
        assert_eq!((marks.at(next).load(me)?, ran.load(SeqCst)), (500, 1));
        assert!(format!("{stuck:?}").contains("unfinished: 1"));

        group.send(next, Mark(marks.clone(), usize::MAX))?;
        assert_error!(group.wait_async().wait(), Error::Panicked { .. }, "no such sender");
        assert_error!(group.send(world.num_pes(), Nothing()), Error::InvalidPe { .. });
        group.wait()?;
        world.sync()?;
        drop(guard);
        Ok(stuck.wait()?)
    });
}

#[test]
fn a_task_group_waits_for_what_its_tasks_add_but_not_for_a_stream_of_others() {
    type Count = std::sync::Arc<AtomicUsize>;

    fn descend(group: lamellae::TaskGroup, left: usize, reached: Count) {
        let member = group.clone();
        let step = async move {
            reached.fetch_add(1, SeqCst);
            if left > 1 {
                descend(member, left - 1, reached);
            }
        };
        group.spawn(step).unwrap();
    }

    job(|world| {
        let (group, reached) = (world.task_group(), Count::default());
        descend(group.clone(), 500, reached.clone());
        group.wait()?;
        assert_eq!(reached.load(SeqCst), 500);

        // Each member ends only once the next has joined, so the group is never empty.
        let (joined, ended) = (Count::default(), Count::default());
        let add = || {
            let (number, joined, ended) = (joined.load(SeqCst), joined.clone(), ended.clone());
            group.spawn(std::future::poll_fn(move |cx| {
                if joined.load(SeqCst) <= number + 1 {
                    cx.waker().wake_by_ref();
                    return std::task::Poll::Pending;
                }
                ended.fetch_add(1, SeqCst);
                std::task::Poll::Ready(())
            }))
        };
        add()?;
        joined.fetch_add(1, SeqCst);
        let mut wait = group.wait_async();
        world.block_on(std::future::poll_fn(|cx| {
            if ended.load(SeqCst) + 1 == joined.load(SeqCst) {
                assert!(joined.load(SeqCst) < 100, "the wait is starving");
                add().unwrap();
                joined.fetch_add(1, SeqCst);
            }
            std::pin::Pin::new(&mut wait).poll(cx)
        }))??;
        assert!(ended.load(SeqCst) >= 1);
        joined.fetch_add(1, SeqCst);
        group.wait()?;
        Ok(world.barrier()?)
    });
}

#[test]
fn a_long_batch_waits_for_no_guard_on_a_pe_that_it_does_not_change() {
    job(|world| {
        let array = world.array::<u64>(world.num_pes(), Layout::Cyclic)?.into_mode::<LocalLock>()?;
        let guard = (world.my_pe() > 0).then(|| array.read_local()).transpose()?;
        world.sync()?;
        if guard.is_none() {
            array.batch_update(Add, [(0usize, 1); 1000])?;
        }
        world.sync()?;
        drop(guard);
        assert_eq!(array.load(0)?, 1000);
        Ok(world.barrier()?)
    });
}
