//! Long streams of a map's writes that cannot be combined, which travel grouped by key while the keys are few.

use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::Hash;

use fastrand::Rng;
use lamellae::update::{Add, Sub, Update};
use lamellae::{Builder, DistributedMap, Error, Wire, World};
use serde::{Deserialize, Serialize};

use crate::harness::{job, job_with};

/// Its outcome depends on every operand, and on their order.
pub struct Chain;

impl Update<u64> for Chain {
    type Operand = u16;

    fn apply(digest: &mut u64, operand: u16) {
        assert!(operand != u16::MAX, "a bad operand");
        *digest = digest.wrapping_mul(1_000_003).wrapping_add(u64::from(operand) + 1);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Place {
    Shop(u8, u32),
    Web {
        pe: u8,
        page: Option<u32>,
    },
    #[serde(skip)]
    Unknown,
}

fn place(pe: u8, number: u32) -> Place {
    if number.is_multiple_of(2) { Place::Shop(pe, number) } else { Place::Web { pe, page: Some(number) } }
}

/// `model` has all the keys that this PE has written, which no other has.
fn compare<K: Wire + Hash + Eq + Clone, V: Wire + Clone + PartialEq>(
    map: &DistributedMap<K, V>,
    model: &HashMap<K, V>,
) -> anyhow::Result<()> {
    let found = map.batch_get(model.keys().cloned())?;
    assert!(found.into_iter().eq(model.values().cloned().map(Some)));
    assert_eq!(map.count()?, map.team().all_reduce(model.len(), lamellae::Sum)?);
    Ok(())
}

message!(Nothing() -> () = |_| ());

fn chain_in_phases<K: Wire + Hash + Eq + Clone>(world: &World, key: fn(u8, u32) -> K) -> anyhow::Result<()> {
    let (map, mut model, mut random) = (world.distributed_map()?, HashMap::new(), Rng::with_seed(7));
    // The log fills; a message comes in between; and keys become too many while old ones still come up.
    for (writes, keys) in [(34_000, 5), (1000, 9), (300, 9), (3000, 1 << 20), (500, 9)] {
        for step in 0..writes {
            let key = key(world.my_pe() as u8, random.u32(..if step % 16 == 0 { 5 } else { keys }));
            Chain::apply(model.entry(key.clone()).or_default(), step);
            map.update(Chain, key, step)?;
        }
        match writes {
            34_000 => map.quiet()?,
            1000 => world.send(0, Nothing()).and_then(|()| map.quiet())?,
            _ => {}
        }
    }
    compare(&map, &model)
}

#[test]
fn each_number_gets_its_operands_in_order() {
    job(|world| chain_in_phases(world, |pe, number| u64::from(number) << 8 | u64::from(pe)));
}

#[test]
fn each_enum_gets_its_operands_in_order() {
    job(|world| chain_in_phases(world, place));
}

#[test]
fn each_string_of_any_length_gets_its_operands_in_order() {
    job(|world| chain_in_phases(world, |pe, number| format!("{pe}{}{number}", "é".repeat(number as usize % 5 * 3))));
}

#[test]
fn a_run_can_start_a_key_or_have_empty_operands_and_rounds_as_a_loop_does() {
    struct Count;

    impl Update<u32> for Count {
        type Operand = ();

        fn apply(count: &mut u32, (): ()) {
            *count += 1;
        }
    }

    job(|world| {
        let (sums, rests, counts) = (world.distributed_map()?, world.distributed_map()?, world.distributed_map()?);
        let (mut models, mut random) = ((HashMap::new(), HashMap::new(), HashMap::new()), Rng::with_seed(1));
        for _ in 0..3000 {
            let (key, operand) = ([world.my_pe() as u8, random.u8(..20)], random.f64() * 10f64.powi(random.i32(0..12)));
            *models.0.entry(key.to_vec()).or_insert(0.0) += operand;
            models.1.entry(key).and_modify(|rest| *rest -= operand).or_insert(operand);
            *models.2.entry((key[0], u32::from(key[1]))).or_default() += 1;
            sums.update(Add, key.to_vec(), operand)?;
            rests.insert_or_update(Sub, key, operand)?;
            counts.update(Count, (key[0], u32::from(key[1])), ())?;
        }
        compare(&sums, &models.0).and(compare(&rests, &models.1)).and(compare(&counts, &models.2))
    });
}

/// Writes some hundreds of times to three keys, with one `bad` write among them, and returns why that failed.
fn with_one_bad<K: Wire + Hash + Eq + Clone + Debug>(
    world: &World,
    keys: [K; 3],
    bad: (K, u16),
) -> anyhow::Result<Error> {
    let (map, mut model) = (world.distributed_map()?, HashMap::new());
    for (step, key) in (0..900).zip(keys.iter().cycle()) {
        Chain::apply(model.entry(key.clone()).or_default(), step);
        map.update(Chain, key.clone(), step)?;
        if step % 300 == 200 {
            map.update(Chain, bad.0.clone(), bad.1)?;
        }
    }
    let failure = map.quiet().unwrap_err();
    compare(&map, &model).map(|()| failure)
}

#[test]
fn a_write_that_fails_takes_no_other_of_its_run_or_its_queue_with_it() {
    #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
    #[serde(try_from = "u32")]
    struct Even(u32);

    impl TryFrom<u32> for Even {
        type Error = &'static str;

        fn try_from(value: u32) -> Result<Self, &'static str> {
            if value.is_multiple_of(2) { Ok(Self(value)) } else { Err("it is odd") }
        }
    }

    job(|world| {
        let me = world.my_pe() as u8;
        let places = [0, 1, 2].map(|number| place(me, number));
        let failure = with_one_bad(world, places, (places[1], u16::MAX))?;
        assert_error!(Err::<(), _>(failure), Error::Panicked { .. }, "a bad operand");
        let failure = with_one_bad(world, places, (Place::Unknown, 0))?;
        assert_error!(Err::<(), _>(failure), Error::Encode(_), "Unknown");
        let failure = with_one_bad(world, [0, 2, 4].map(|number| Even(u32::from(me) * 6 + number)), (Even(1), 0))?;
        assert_error!(Err::<(), _>(failure), Error::Decode(_), "it is odd");
        Ok(())
    });
}

message!(Flood(map: DistributedMap<u64, u64>) -> usize = |world| {
    let mut keys = (0..).filter(|key| map.owner(key) == world.my_pe());
    let taken = keys.by_ref().take_while(|&key| map.insert(key, 1).is_ok()).count();
    keys.take(1000).for_each(|key| assert_error!(map.insert(key, 1), Error::BacklogFull { .. }));
    taken
});

#[test]
fn a_handler_that_has_filled_the_backlog_can_queue_no_more() {
    job_with(Builder::new().backlog_limit(64 << 10), |world| {
        let map = world.distributed_map()?;
        let taken = if world.my_pe() == 0 { world.call(0, Flood(map.clone()))? } else { 0 };
        assert_eq!(map.count()?, world.broadcast(0, taken)?);
        Ok(())
    });
}

message!(FloodAmongMessages(map: DistributedMap<u64, u64>) -> usize = |world| {
    let (keys, other) = ((0..).filter(|key| map.owner(key) == world.my_pe()), world.num_pes() - 1);
    // Each message empties the queue before it is full. Whether that is refused too does not matter.
    let write = |&(step, key): &(usize, u64)| {
        _ = (step % 100 == 0).then(|| world.send(other, Nothing()));
        map.insert(key, 1).is_ok()
    };
    keys.take(200_000).enumerate().take_while(write).count()
});

#[test]
fn writes_among_messages_to_another_pe_fill_the_backlog_too() {
    job_with(Builder::new().backlog_limit(64 << 10), |world| {
        let map = world.distributed_map()?;
        let taken = if world.my_pe() == 0 { world.call(0, FloodAmongMessages(map.clone()))? } else { 0 };
        // The limit counts once the staging window is full, which over a network takes about 70,000 writes.
        assert!(taken < 100_000, "{taken} writes were taken");
        assert_eq!(map.count()?, world.broadcast(0, taken)?);
        Ok(())
    });
}
