//! The distributed hash map.

use std::collections::HashMap;
use std::hash::Hash;

use fastrand::Rng;
use lamellae::update::{Add, Div, Max, Min, Mul, Sub, Update, Xor};
use lamellae::{Bytes, DistributedMap, Error};

use crate::harness::{job, ring};

#[test]
fn a_map_matches_a_hash_map() {
    job(|world| {
        let (sums, least) = (world.distributed_map::<String, u64>()?, world.distributed_map_async().wait()?);
        assert_eq!((sums.count()?, sums.batch_get([])?), (0, vec![]));
        let (mut random, mut model) = (Rng::with_seed(3), HashMap::<String, (u64, u64)>::new());
        for _ in 0..3000 {
            let (pe, key, value) =
                (random.usize(..world.num_pes()), "k".repeat(random.usize(..300)), random.u64(1..99));
            let entry = model.entry(key.clone()).or_insert((0, value));
            *entry = (entry.0 + value, entry.1.min(value));
            if pe == world.my_pe() {
                sums.update(Add, key.clone(), value)?;
                least.insert_or_update(Min, key, value)?;
            }
        }
        assert_eq!([sums.count()?, least.count_async().wait()?], [model.len(); 2]);
        assert!(sums.local().keys().all(|key| sums.owner(key) == world.my_pe()));
        let keys: Vec<_> = (0..2500).map(|_| "k".repeat(random.usize(..330))).collect();
        let expected = |pick: fn(&(u64, u64)) -> u64| Vec::from_iter(keys.iter().map(|key| model.get(key).map(pick)));
        assert_eq!(sums.batch_get(keys.clone())?, expected(|entry| entry.0));
        assert_eq!(least.batch_get_async(keys.clone()).wait()?, expected(|entry| entry.1));
        assert_error!(sums.update(Div, "k".into(), 0), Error::InvalidArgument(_), "zero");
        Ok(())
    });
}

struct Push;

impl Update<Vec<String>> for Push {
    type Operand = String;

    fn apply(list: &mut Vec<String>, word: String) {
        assert!(!word.is_empty(), "an empty word");
        list.push(word);
    }
}

message!(Note(map: DistributedMap<usize, Vec<String>>, key: usize) -> Option<Vec<String>> = |_| {
    map.update(Push, key, "handler".into()).unwrap();
    map.get_async(key).await.unwrap()
});

#[test]
fn a_pe_reads_its_own_writes_and_hears_of_their_failures() {
    job(|world| {
        let ((me, next, _), map) = (ring(world), world.distributed_map()?);
        map.insert(me, vec!["first".to_owned()])?;
        assert_eq!(map.get(me)?.unwrap(), ["first"]);
        assert_eq!(world.call(next, Note(map.clone(), me))?.unwrap(), ["first", "handler"]);
        world.sync()?;
        map.update(Push, me, String::new())?;
        assert_error!(map.quiet(), Error::Panicked { .. }, "an empty word");
        assert_eq!((map.remove(me)?.map(|list| list.len()), map.remove(me)?, map.count()?), (Some(2), None, 0));
        Ok(())
    });
}

#[test]
fn a_batch_of_large_keys_and_values_comes_in_several_answers() {
    job(|world| {
        let (map, key) = (world.distributed_map()?, |number: usize| number.to_string().repeat(1 + number % 2 * 90_000));
        let value = |number: usize| Bytes::from(vec![number as u8; number % 3 * 200_000]);
        (0..24).filter(|_| world.my_pe() == 0).try_for_each(|number| map.insert(key(number), value(number)))?;
        let expected = (0..26).map(|number| (number < 24).then(|| value(number)));
        assert!(world.my_pe() > 0 || map.batch_get((0..26).map(key))?.into_iter().eq(expected.clone()));
        // These keys have their hashes checked, which strings do not.
        let map = world.distributed_map()?;
        (0..24).filter(|_| world.my_pe() == 0).try_for_each(|number| map.insert(Some(number), value(number)))?;
        assert!(world.my_pe() > 0 || map.batch_get((0..26).map(Some))?.into_iter().eq(expected));
        Ok(())
    });
}

#[test]
fn rows_of_numbers_are_keys_and_values_in_batches_with_gaps() {
    job(|world| {
        let (map, me, pes) = (world.distributed_map::<(u32, u32), [f64; 2]>()?, world.my_pe(), world.num_pes());
        let (key, value) = (|at: u32| (at % 70, at / 70), |at: u32| [f64::from(at), -0.5]);
        map.batch_insert((0..9000).step_by(3).skip(me).step_by(pes).map(|at| (key(at), value(at))))?;
        assert_eq!(map.count()?, 3000);
        let expected = (0..9000).map(|at| (at % 3 == 0).then(|| value(at)));
        assert!(map.batch_get((0..9000).map(key))?.into_iter().eq(expected.clone()));
        assert!((0..30).map(|at| map.get(key(at)).unwrap()).eq(expected.take(30)));
        assert!(map.local().iter().all(|(&(x, y), found)| *found == value(x + 70 * y)));
        Ok(())
    });
}

#[test]
fn a_loop_that_gets_its_own_key_serves_the_writer_and_hears_of_failed_writes() {
    job(|world| {
        let ((me, next, _), map) = (ring(world), world.distributed_map::<u64, Vec<String>>()?);
        let key_of = |pe| (0..).find(|key| map.owner(key) == pe).unwrap();
        map.update(Push, key_of(next), "here".into())?;
        while map.get(key_of(me))?.is_none() {}
        world.quiesce()?;
        for owner in [me, next] {
            map.update(Push, key_of(next), String::new())?;
            assert_error!(map.get(key_of(owner)), Error::Panicked { .. }, "an empty word");
            assert_eq!(map.get(key_of(owner))?.unwrap(), ["here"]);
        }
        world.quiesce()?;
        let removed = map.remove_async(key_of(me));
        assert_eq!((map.get(key_of(me))?, removed.wait()?), (None, Some(vec!["here".into()])));
        Ok(())
    });
}

#[test]
fn a_wait_under_the_guard_of_a_map_blames_that_guard() {
    job(|world| {
        let [a, b] = [world.distributed_map::<u32, u32>()?, world.distributed_map()?];
        assert_error!(b.batch_get(a.local().keys().copied()), Error::WouldDeadlock { .. }, "map's `local()`");
        let refused = world.group_by(a.local().keys().map(|&key| (key, ())));
        assert!(format!("{:?}", refused.unwrap_err()).starts_with("WouldDeadlock: `group_by` cannot wait while"));
        Ok(())
    });
}

#[test]
fn a_key_that_is_added_on_the_wrong_pe_fails_the_count() {
    job(|world| {
        let map = world.distributed_map::<usize, ()>()?;
        map.local().extend((0..50).filter(|key| map.owner(key) == world.my_pe()).map(|key| (key, ())));
        assert_eq!(map.count()?, 50);
        if world.num_pes() > 1 {
            map.local().extend((0..50).filter(|_| world.my_pe() == 0).map(|key| (key, ())));
            assert_error!(map.count(), Error::InvalidArgument(_), "`owner`");
        }
        Ok(())
    });
}

#[test]
fn batched_writes_keep_their_order_among_other_maps_and_failures() {
    job(|world| {
        let (me, lists, sizes) =
            (world.my_pe(), world.distributed_map()?, world.distributed_map::<(usize, usize), usize>()?);
        let word = |number: usize| if number == 777 { String::new() } else { number.to_string() };
        for chunk in Vec::from_iter(0..3000).chunks(301) {
            lists.batch_update(Push, chunk.iter().map(|&number| ((me, number % 3), word(number))))?;
            sizes.batch_insert(chunk.iter().map(|&number| ((me, number % 3), number)))?;
            sizes.update(Add, (me, 0), 10_000)?;
        }
        assert_error!(lists.quiet(), Error::Panicked { .. }, "an empty word");
        let keys = [0, 1, 2].map(|rest| (me, rest));
        let expected = |(_, rest)| Some(Vec::from_iter((rest..3000).step_by(3).filter(|&it| it != 777).map(word)));
        assert!(lists.batch_get(keys)? == keys.map(expected));
        assert_eq!(sizes.batch_get(keys)?, [12_997, 2998, 2999].map(Some));
        world.quiesce()?;
        assert!(lists.local().keys().all(|key| sizes.local().contains_key(key)));
        Ok(())
    });
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "u32")]
struct Percent(u32);

impl TryFrom<u32> for Percent {
    type Error = &'static str;

    fn try_from(value: u32) -> Result<Self, &'static str> {
        if value > 100 { Err("over 100") } else { Ok(Self(value)) }
    }
}

#[test]
fn a_write_that_cannot_be_decoded_takes_no_other_with_it() {
    job(|world| {
        let (me, map) = (world.my_pe(), world.distributed_map()?);
        map.insert((me, 0), Percent(1)).and_then(|()| map.quiet())?;
        map.batch_insert((1..1000).map(|key| ((me, key), Percent(if key % 499 == 1 { 101 } else { 1 }))))?;
        assert_error!(map.quiet(), Error::Decode(_), "over 100");
        assert_eq!(map.count()?, 997 * world.num_pes());
        Ok(())
    });
}

#[test]
fn writes_to_strings_survive_their_neighbours_failures_in_either_format() {
    #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    #[serde(untagged)]
    enum Described {
        Number(u32),
        Word(String),
    }
    job(|world| {
        let (me, pes) = (world.my_pe(), world.num_pes());
        let key = |at: u32| format!("{me}é{}{at}", "語".repeat(at as usize % 9));
        let (percents, lists, mixed) = (world.distributed_map()?, world.distributed_map()?, world.distributed_map()?);
        percents.insert(String::new(), Percent(1)).and_then(|()| percents.quiet())?;
        percents.batch_insert((0..1000).map(|at| (key(at), Percent(at % 102))))?;
        assert_error!(percents.quiet(), Error::Decode(_), "over 100");
        let found = percents.batch_get((0..1000).map(key).chain([String::new()]))?;
        let expected = (0..1000).map(|at| Some(at % 102).filter(|&percent| percent <= 100)).chain([Some(1)]);
        assert!(found.into_iter().map(|percent| Some(percent?.0)).eq(expected));

        lists.batch_update(Push, (0..1000).map(|at| (key(at % 10), "w".repeat(usize::from(at != 503)))))?;
        assert_error!(lists.quiet(), Error::Panicked { .. }, "an empty word");
        let lens = lists.batch_get((0..10).map(key))?.into_iter().map(|list| list.unwrap().len());
        assert!(lens.eq((0..10).map(|at| 100 - usize::from(at == 3))));

        let value = |at: u32| if at.is_multiple_of(2) { Described::Number(at) } else { Described::Word(key(at)) };
        mixed.batch_insert((0..50).map(|at| (key(at), value(at))))?;
        assert_eq!(mixed.count()?, 50 * pes);
        assert!(mixed.batch_get((0..50).map(key))?.into_iter().eq((0..50).map(|at| Some(value(at)))));
        Ok(())
    });
}

#[test]
fn insert_or_update_of_hot_keys_gives_what_a_loop_does() {
    fn check<U: Update<i64, Operand = i64> + Copy>(world: &lamellae::World, update: U) -> anyhow::Result<()> {
        let (map, mut model, mut random) = (world.distributed_map()?, HashMap::new(), Rng::with_seed(5));
        let key = |number: u8| [[world.my_pe() as u8; 10], [number; 10]].concat().try_into().unwrap();
        for _ in 0..2000 {
            let (key, operand): ([u8; 20], _) = (key(random.u8(..20)), random.i64(-999..999) | 1);
            model.entry(key).and_modify(|value| U::apply(value, operand)).or_insert(operand);
            map.insert_or_update(update, key, operand)?;
        }
        assert!(map.batch_get((0..22).map(key))?.into_iter().eq((0..22).map(|at| model.get(&key(at)).copied())));
        Ok(())
    }
    job(|world| {
        [check(world, Add), check(world, Sub), check(world, Mul), check(world, Max), check(world, Xor)]
            .into_iter()
            .collect()
    });
}

message!(Peek(map: DistributedMap<u32, u64>, key: u32) -> Option<u64> = |_| map.local().get(&key).copied());

#[test]
fn combined_writes_keep_their_place_among_other_writes_and_messages() {
    job(|world| {
        let (key, map) = (world.my_pe() as u32, world.distributed_map::<u32, u64>()?);
        let add = |times| (0..times).try_for_each(|_| map.update(Add, key, 1));
        add(100).and_then(|()| map.insert(key, 7)).and_then(|()| add(5000))?;
        assert_eq!(world.call(map.owner(&key), Peek(map.clone(), key))?, Some(5007));
        add(10).and_then(|()| map.update(Min, key, 3)).and_then(|()| add(10))?;
        assert_eq!((map.remove(key)?, map.get(key)?), (Some(13), None));
        Ok(())
    });
}

#[test]
fn any_number_of_updates_to_old_and_new_keys_is_seen_by_the_next_get() {
    job(|world| {
        let (map, first) = (world.distributed_map::<u64, u64>()?, 1000 * world.my_pe() as u64);
        let mut model = [0; 100];
        for len in [1, 2, 63, 64, 65, 127, 128, 129, 500] {
            for step in 0..len {
                // Every third has a key that may be new among those that are held back.
                let key = if step % 3 == 0 { step / 3 % 100 } else { step % 2 };
                model[key as usize] += step + 1;
                map.update(Add, first + key, step + 1)?;
            }
            assert_eq!(map.batch_get(first..first + 100)?, model.map(|sum| Some(sum).filter(|&sum| sum > 0)));
        }
        Ok(())
    });
}

#[test]
fn strings_of_any_length_are_combined_and_counted_as_in_a_hash_map() {
    fn check<K: lamellae::Wire + Hash + Eq + Clone>(
        world: &lamellae::World,
        key: fn(String) -> K,
    ) -> anyhow::Result<()> {
        let (map, mut counter) = (world.distributed_map::<K, u64>()?, world.counter::<K>()?);
        let (mut model, mut random, pes) = (HashMap::<K, u64>::new(), Rng::with_seed(3), world.num_pes() as u64);
        // Keys repeat often at first, and then seldom.
        for step in 0..8000 {
            let mut letters = vec!['\0'; random.usize(..27)];
            for _ in 0..letters.len().min(if step < 4000 { 1 } else { 9 }) {
                let at = random.usize(..letters.len());
                letters[at] = ['a', 'é', '\0'][random.usize(..3)];
            }
            let key = key(String::from_iter(letters));
            *model.entry(key.clone()).or_default() += step * pes;
            map.update(Add, key.clone(), step).and(counter.add_times(key, step))?;
        }
        for map in [&map, counter.map()?] {
            assert_eq!(map.count()?, model.len());
            assert!(map.local().iter().all(|(key, total)| model[key] == *total && map.owner(key) == world.my_pe()));
        }
        // None of the first thousands repeats, so later writes pass by those that are held back.
        let cold = world.distributed_map::<K, u64>()?;
        (0..2000).chain(0..2000).try_for_each(|number| cold.update(Add, key(number.to_string()), 1))?;
        assert_eq!(cold.count()?, 2000);
        assert!(cold.local().values().all(|&total| total == 2 * pes));
        Ok(())
    }
    job(|world| check(world, |text| text).and(check(world, String::into_bytes)));
}

#[test]
fn hot_and_cold_keys_are_counted_in_maps_that_are_written_in_turn() {
    job(|world| {
        let team = world.split(Some(0), -(world.my_pe() as i64))?.unwrap();
        let numbers = Vec::from_iter((0..18).map(|_| team.distributed_map::<u16, u32>().unwrap()));
        let (words, mut random, mut model) = (team.distributed_map::<String, u32>()?, Rng::with_seed(1), vec![0; 3000]);
        for step in 0..6000 {
            let key = random.u16(..if step % 3000 < 1500 { 20 } else { 3000 });
            model[usize::from(key)] += world.num_pes() as u32;
            words.update(Add, key.to_string(), 1)?;
            // Now and then there are more maps than a thread packs for at once.
            numbers[..if step % 500 == 0 { 18 } else { 2 }].iter().try_for_each(|map| map.update(Add, key, 1))?;
        }
        world.quiesce()?;
        let expected = Vec::from_iter(model.iter().map(|&count| Some(count).filter(|&count| count > 0)));
        assert!(
            words.batch_get((0..3000).map(|key| key.to_string()))? == expected
                && numbers[1].batch_get(0..3000)? == expected
        );
        let mine: u32 = numbers[17].local().values().sum();
        assert_eq!(team.all_reduce(mine, lamellae::Sum)?, 12 * team.num_pes() as u32);
        Ok(())
    });
}

#[test]
fn values_that_are_long_or_hold_handles_keep_their_place() {
    job(|world| {
        let (me, map, darc) = (world.my_pe(), world.distributed_map()?, world.darc(7)?);
        for (text, handle) in [(1, None), (1, Some(darc.clone())), (9000, None), (2, None), (3, Some(darc))] {
            map.insert(me, (String::new(), None))?;
            map.insert(me, ("x".repeat(text), handle.clone()))?;
            assert!(
                map.get(me)?
                    .is_some_and(|found| (found.0.len(), found.1.map(|it| *it)) == (text, handle.map(|it| *it)))
            );
        }
        Ok(())
    });
}
