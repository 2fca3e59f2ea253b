//! Counting in a hash map.

use std::hash::Hash;
use std::ops::{AddAssign, Range};

use anyhow::{Result, ensure};
use foldhash::HashMap;
use lamellae::update::Add;
use lamellae::{DistributedMap, Sum};
use rayon::prelude::*;

use crate::{Stage, draw};

const K: usize = 21;
const READ: usize = 200;

type Counts = HashMap<u64, u32>;

fn count(keys: impl Iterator<Item = u64>) -> Counts {
    let mut counts = Counts::default();
    keys.for_each(|key| *counts.entry(key).or_default() += 1);
    counts
}

pub(crate) fn merge<K: Hash + Eq, C: AddAssign + Default>(
    mut all: HashMap<K, C>,
    more: impl IntoIterator<Item = (K, C)>,
) -> HashMap<K, C> {
    more.into_iter().for_each(|(key, count)| *all.entry(key).or_default() += count);
    all
}

/// Each of rayon's threads counts the keys of one part, and their tables are merged.
pub(crate) fn count_parts<K: Hash + Eq + Send, C: AddAssign + Default + Send>(
    len: usize,
    count: impl Fn(Range<usize>) -> HashMap<K, C> + Sync,
) -> HashMap<K, C> {
    let step = len.div_ceil(rayon::current_num_threads()).max(1);
    let parts = (0..len).into_par_iter().step_by(step).map(|start| count(start..len.min(start + step)));
    parts.reduce_with(merge).unwrap_or_default()
}

fn check<C: Copy + Into<u64> + lamellae::Wire>(
    stage: &Stage<'_>,
    map: &DistributedMap<u64, C>,
    expected: &Option<Counts>,
) -> Result<()> {
    fn digest<C: Copy + Into<u64>>((&key, &count): (&u64, &C)) -> u64 {
        draw(key as usize).wrapping_mul(count.into())
    }
    let (len, mine) = (map.count()?, map.local().iter().map(digest).fold(0, u64::wrapping_add));
    let found = (len, stage.world.all_reduce(mine, Sum)?);
    ensure!(
        expected.iter().all(|all| found == (all.len(), all.iter().map(digest).fold(0, u64::wrapping_add))),
        "wrong counts"
    );
    Ok(())
}

/// Times every form of counting the keys that `keys` gives for `0..len`.
fn compare<I: Iterator<Item = u64>>(
    stage: &Stage<'_>,
    len: usize,
    keys: impl Fn(Range<usize>) -> I + Sync,
) -> Result<()> {
    let expected =
        stage.references(|| count(keys(0..len)), || count_parts(len, |part| count(keys(part))), PartialEq::eq)?;
    let map = stage.world.distributed_map::<u64, u32>()?;
    stage.together("update", || {
        keys(stage.share(len)).try_for_each(|key| map.update(Add, key, 1)).and_then(|()| map.count())
    })?;
    check(stage, &map, &expected)?;
    let mut counter = stage.world.counter()?;
    stage.together("counter", || {
        keys(stage.share(len)).try_for_each(|key| counter.add(key)).and_then(|()| counter.distinct())
    })?;
    check(stage, counter.map()?, &expected)
}

/// The 21-mers of 50,000 reads, which cover a genome ten times.
pub(crate) fn kmers(stage: &Stage<'_>) -> Result<()> {
    let reads = 50_000usize.div_ceil(stage.scale);
    let genome = Vec::from_iter((0..20 * reads + READ).map(|at| draw(at) as u8 % 4));
    let kmers = |read: usize| {
        let bases = &genome[draw(!read) as usize % (20 * reads)..][..READ];
        let roll = |code: &mut u64, &base: &u8| {
            *code = (*code << 2 | u64::from(base)) % (1 << (2 * K));
            Some(*code)
        };
        bases.iter().scan(0, roll).skip(K - 1)
    };
    compare(stage, reads, |reads| reads.flat_map(kmers))
}

fn hot_key(number: usize) -> u64 {
    draw(number) % 4096
}

/// 20 million updates of 4,096 keys.
pub(crate) fn hot_keys(stage: &Stage<'_>) -> Result<()> {
    compare(stage, 20_000_000 / stage.scale, |numbers| numbers.map(hot_key))
}

/// The same from rayon's threads on one PE. Here `serial` is one thread's `update`.
pub(crate) fn threads(stage: &Stage<'_>) -> Result<()> {
    let (len, new) = (20_000_000 / stage.scale, || stage.world.distributed_map());
    let maps = [new()?, new()?, new()?];
    let update = |map: &DistributedMap<u64, u32>, number| map.update(Add, hot_key(number), 1);
    let one = || (0..len).try_for_each(|number| update(&maps[0], number)).and_then(|()| maps[0].quiet());
    let all =
        || (0..len).into_par_iter().try_for_each(|number| update(&maps[1], number)).and_then(|()| maps[1].quiet());
    let unwrapping = || {
        (0..len).into_par_iter().for_each(|number| update(&maps[2], number).expect("the update is taken"));
        maps[2].quiet()
    };
    stage.alone("serial", one)?.transpose()?;
    stage.alone("try_for_each", all)?.transpose()?;
    stage.alone("for_each", unwrapping)?.transpose()?;
    let expected = (stage.world.my_pe() == 0).then(|| count((0..len).map(hot_key)));
    maps.iter().try_for_each(|map| check(stage, map, &expected))
}
