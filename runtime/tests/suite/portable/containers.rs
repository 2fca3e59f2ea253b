//! Counters, sets, joins, sorting by key and the work pool.

use std::collections::BTreeMap;

use fastrand::Rng;
use lamellae::array::Layout;
use lamellae::{Error, Sum};

use crate::harness::{job, ring};

/// What PE `pe` has of some data: none, a little or a lot.
fn share(pe: usize) -> Vec<(u8, String)> {
    let mut random = Rng::with_seed(pe as u64);
    Vec::from_iter((0..[700, 0, 3, 1500][pe % 4]).map(|at| (random.u8(..4) * random.u8(..9), format!("{pe}/{at}"))))
}

#[test]
fn a_counter_and_a_set_match_a_model() {
    job(|world| {
        let (mut counter, set, mut model) = (world.counter::<String>()?, world.distributed_set()?, BTreeMap::new());
        assert_eq!((counter.top_k(3)?, counter.total()?, set.count()?), (vec![], 0, 0));
        for round in 1..=2 {
            (0..world.num_pes()).flat_map(share).for_each(|(key, _)| *model.entry(key.to_string()).or_insert(0) += 4);
            for (key, _) in share(world.my_pe()) {
                counter
                    .add(key.to_string())
                    .and(counter.add_ref(&key.to_string()[..]))
                    .and(counter.add_times(key.to_string(), 2))?;
                set.insert(key)?;
            }
            let mut ranked = Vec::from_iter(model.clone());
            ranked.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
            assert_eq!((counter.top_k(7)?, counter.top_k(0)?), (ranked[..7].to_vec(), vec![]), "round {round}");
            assert_eq!((counter.top_k(usize::MAX)?, counter.total()?), (ranked, model.values().sum()));
            assert_eq!([counter.distinct()?, set.count()?], [model.len(); 2]);
            assert_eq!(
                set.batch_contains(0..30)?,
                Vec::from_iter((0..30).map(|key| model.contains_key(&key.to_string())))
            );
            world.barrier()?;
        }
        assert_eq!(world.all_reduce(u32::from(set.remove(0)?), Sum)?, 1);
        assert!(!set.contains(0)?);
        Ok(())
    });
}

#[test]
fn a_counter_of_many_keys_counts_those_that_it_has_queued() {
    job(|world| {
        let (mut counter, keys) = (world.counter::<u32>()?, 70_001);
        if world.my_pe() == 0 {
            (0..keys).chain(0..keys).try_for_each(|key| counter.add_times(key, key.into()))?;
        }
        assert_eq!(counter.distinct()?, keys as usize);
        let map = counter.map()?;
        assert!(map.join(map, |&key, &count, _| count == 2 * u64::from(key))?.into_iter().all(|is_right| is_right));
        Ok(())
    });
}

#[test]
fn groups_keep_each_pes_order_and_join_where_they_are() {
    job(|world| {
        let (groups, evens) = (world.group_by(share(world.my_pe()))?, world.distributed_map::<u8, u8>()?);
        for (pe, (key, group)) in
            (0..world.num_pes()).flat_map(|pe| groups.local().clone().into_iter().map(move |it| (pe, it)))
        {
            let theirs = group.into_iter().filter(|value| value.starts_with(&format!("{pe}/")));
            assert!(theirs.eq(share(pe).into_iter().filter(|pair| pair.0 == key).map(|pair| pair.1)));
        }
        evens.batch_insert((0..99).map(|half| (2 * half, half)))?;
        let sum = |sizes: Vec<usize>| world.all_reduce(sizes.iter().sum::<usize>(), Sum);
        let count = |parity| (0..world.num_pes()).flat_map(share).filter(|pair| pair.0 % 2 == parity).count();
        assert_eq!(
            sum(groups.join(&evens, |&key, group, &half| group.len() * usize::from(key == 2 * half))?)?,
            count(0)
        );
        assert_eq!(sum(groups.left_join(&evens, |_, group, half| half.map_or(group.len(), |_| 0))?)?, count(1));
        assert_eq!(sum(evens.join(&evens, |_, left, right| usize::from(left == right))?)?, 99);
        if world.num_pes() > 1 {
            let other = world.split(Some(world.my_pe()), 0)?.unwrap().distributed_map::<u8, u8>()?;
            assert_error!(evens.join(&other, |_, _, _| ()), Error::InvalidArgument(_), "one team");
        }
        Ok(())
    });
}

#[test]
fn the_top_of_many_counts_matches_a_sort() {
    job(|world| {
        let (mut counter, count) = (world.counter::<u64>()?, |key: u64| 1 + key * key % 97);
        (0..3000).filter(|_| world.my_pe() == 0).try_for_each(|key| counter.add_times(key, count(key)))?;
        let mut ranked = Vec::from_iter((0..3000).map(|key| (key, count(key))));
        ranked.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        for k in [0, 1, 100, 700, 2999] {
            assert_eq!(counter.top_k(k)?, ranked[..k], "{k}");
        }
        Ok(())
    });
}

#[test]
fn a_sort_by_key_takes_values_in_order_or_on_one_pe() {
    job(|world| {
        let (me, pes) = (world.my_pe(), world.num_pes());
        let keys: [fn(usize) -> usize; 3] = [|at| at / 3, |at| !(at / 3), |at| at * 7919 % 1000];
        for (key, lopsided) in keys.into_iter().flat_map(|key| [(key, false), (key, true)]) {
            let (len, each) = (20_000 / pes * pes, 20_000 / pes);
            let mine = if lopsided { 0..len * usize::from(me == pes - 1) } else { me * each..(me + 1) * each };
            let (mut all, sorted) = (Vec::from_iter(0..len), world.sort_by_key(mine.collect(), |&at| key(at))?);
            all.sort_by_key(|&at| key(at));
            assert!(sorted.len() <= each * 5 / 4 && world.all_gather_varying(sorted)?.concat() == all);
        }
        Ok(())
    });
}

#[test]
fn a_sort_by_key_is_stable_and_even() {
    job(|world| {
        for divisor in [1, 255] {
            let mut all = Vec::from_iter((0..world.num_pes()).flat_map(share));
            all.sort_by_key(|pair| pair.0 / divisor);
            let runs = world.all_gather_value(world.sort_by_key(share(world.my_pe()), |pair| pair.0 / divisor)?)?;
            assert!(runs.concat() == all && runs.iter().all(|run| run.len() <= all.len() * 5 / 4 / runs.len()));
            let by = world.sort_by(share(world.my_pe()), |a, b| (a.0 / divisor).cmp(&(b.0 / divisor)))?;
            let owned = world.sort_by_key(share(world.my_pe()), |pair| vec![pair.0 / divisor])?;
            assert!(by == runs[world.my_pe()] && owned == by);
        }
        assert_eq!(world.sort_by_key(Vec::<u8>::new(), |&byte| byte)?, [0u8; 0]);
        let large = world.sort_by_key(vec![vec![world.my_pe() as u8; 300_000]], |bytes| !bytes[0])?;
        let firsts = world.all_gather_varying(Vec::from_iter(large.iter().map(|bytes| usize::from(bytes[299_999]))))?;
        assert!(firsts.concat().into_iter().eq((0..world.num_pes()).rev()));
        Ok(())
    });
}

#[test]
fn an_array_is_made_of_each_pes_elements_and_knows_its_range() {
    job(|world| {
        let bytes = |pe| Vec::from_iter(share(pe).into_iter().map(|pair| pair.0));
        let array = world.array_from_local(&bytes(world.my_pe()))?;
        assert_eq!(array.to_vec()?, Vec::from_iter((0..world.num_pes()).flat_map(bytes)));
        for part in [array.sub_array(..)?, array.sub_array(400..402)?, array.sub_array(9..9)?] {
            let ranges = world.all_gather_value(part.local_range().unwrap())?;
            assert!(
                ranges[world.my_pe()].clone().eq(part.local_indices()) && ranges.is_sorted_by(|a, b| a.end == b.start)
            );
            assert!(ranges.into_iter().flatten().eq(0..part.len()));
        }
        assert_eq!(world.array::<u8>(99, Layout::Cyclic)?.local_range().is_some(), world.num_pes() == 1);
        Ok(())
    });
}

#[test]
fn a_work_pool_runs_every_task_once() {
    job(|world| {
        for (roots, size) in [(0, 0), (1, 1), (1, 3000), (world.num_pes(), 200)] {
            let (mut done, first) = (Vec::new(), world.my_pe() * size);
            world.work_pool((world.my_pe() < roots).then_some(first..first + size), |range, tasks| {
                let cut = range.start + range.len() / 5;
                done.push(cut);
                tasks.extend([range.start..cut, cut + 1..range.end].into_iter().filter(|rest| !rest.is_empty()));
                world.poll().map(drop)
            })?;
            let mut all = world.all_gather_varying(done)?.concat();
            all.sort();
            assert!(all.into_iter().eq(0..roots * size));
        }
        Ok(())
    });
}

/// The tasks never end by themselves, and only a stolen one fails.
#[test]
fn tasks_are_stolen_and_a_failure_stops_every_pe() {
    job(|world| {
        let ((me, next, _), pause) = (ring(world), world.region::<u64>(1)?);
        let outcome = world.work_pool(vec![(); if me == 0 { 64 } else { 0 }], |(), tasks| {
            anyhow::ensure!(next != 0, "a bad task");
            tasks.push(());
            Ok(pause.at(next).load(0).and(world.poll()).map(drop)?)
        });
        assert!(outcome.unwrap_err().to_string().contains("a bad task"));
        Ok(())
    });
}

#[test]
fn a_task_may_call_a_collective_only_on_a_team_of_one() {
    job(|world| {
        let (everyone, alone) = (world.split(Some(0), 0)?.unwrap(), world.split(Some(world.my_pe()), 0)?.unwrap());
        let in_task = |call: &dyn Fn() -> lamellae::Result<()>| {
            world.work_pool((world.my_pe() == 0).then_some(()), |(), _| call()).map_err(|error| error.to_string())
        };
        assert_eq!(in_task(&|| alone.barrier()), Ok(()));
        let calls: [&dyn Fn() -> lamellae::Result<()>; 4] =
            [&|| world.barrier(), &|| world.quiesce(), &|| everyone.barrier(), &|| everyone.barrier_async().wait()];
        for call in calls {
            let is_refused = in_task(call).is_err_and(|error| error.contains("inside a task of a `work_pool`"));
            assert_eq!(is_refused, world.num_pes() > 1);
        }
        Ok(everyone.barrier()?)
    });
}
