//! Mixed traffic that checks itself. Every PE draws the same random numbers, and so knows what the others do.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use lamellae::array::{GlobalLock, Layout, ReadOnly};
use lamellae::update::Add;
use lamellae::{Am, Bytes, Darc, Max, OneSidedRegion, Signal, Sum, Team, World};
use serde::{Deserialize, Serialize};

type Round = fn(&Team, &mut Rng) -> Result<()>;

const ROUNDS: &[(&str, Round)] = &[
    ("transfers", transfers),
    ("atomics", atomics),
    ("signals", signals),
    ("flags", flags),
    ("grid", grid),
    ("lock", lock),
    ("calls", calls),
    ("collectives", collectives),
    ("arrays", arrays),
    ("map", map),
];

pub fn run(world: &World, time: Duration) -> Result<()> {
    let (start, mut rounds, mut peaks) = (Instant::now(), 0, [0; 2]);
    while world.all_reduce(u8::from(start.elapsed() >= time), Max)? == 0 {
        let mut random = Rng::with_seed(rounds);
        let colours: Vec<_> = (0..world.num_pes()).map(|_| random.usize(..2)).collect();
        let half = world.split(Some(colours[world.my_pe()]), -(world.my_pe() as i64))?.context("no team")?;
        for (name, round) in ROUNDS {
            let team = if random.bool() { world } else { &half };
            round(team, &mut random.fork()).with_context(|| format!("{name}, round {rounds}"))?;
        }
        flood(world, &mut random).with_context(|| format!("flood, round {rounds}"))?;
        rounds += 1;
        let peak = &mut peaks[usize::from(start.elapsed() > time / 2)];
        *peak = crate::costs::status_kib("VmRSS")?.max(*peak);
    }
    world.quiesce()?;
    let in_use = (world.symmetric_heap()?.bytes_in_use(), world.one_sided_heap()?.bytes_in_use());
    ensure!(in_use == (0, 0), "memory was not freed: {in_use:?}");
    let [early, late] = world.all_reduce(peaks, Max)?;
    if world.my_pe() == 0 {
        println!("soak {rounds} rounds\nsoak_memory_first_half {early} KiB\nsoak_memory_second_half {late} KiB");
    }
    // Pools and buffers reach their working size only after some hundreds of rounds.
    let has_settled = rounds >= 2000 || time >= Duration::from_secs(300);
    ensure!(!has_settled || late <= early + early / 4, "memory grew from {early} to {late} KiB");
    Ok(())
}

/// A length of any magnitude up to about 100,000.
fn any_len(random: &mut Rng) -> usize {
    let bits = random.u32(..18);
    random.usize(..1 << bits)
}

fn pattern(pe: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| (pe << 32 | index) as u64).collect()
}

/// This PE, the one `distance` above it, and the one that far below.
fn ring(team: &Team, random: &mut Rng) -> (usize, usize, usize) {
    let (me, pes) = (team.my_pe(), team.num_pes());
    let distance = random.usize(..pes);
    (me, (me + distance) % pes, (me + pes - distance) % pes)
}

fn transfers(team: &Team, random: &mut Rng) -> Result<()> {
    let (len, (me, above, below)) = (any_len(random), ring(team, random));
    let (region, context) = (team.region::<u64>(len)?, team.world().context()?);
    ensure!(region.local().to_vec()?.iter().all(|&word| word == 0), "new memory is not zero");
    team.sync()?;
    region.at(above).via(&context).put_async(0, pattern(me, len)).wait()?;
    context.quiet()?;
    ensure!(region.at(above).get_async(0, len).wait()? == pattern(me, len), "a completed put is not visible");
    team.sync()?;
    let mut sample = vec![0; len.div_ceil(997)];
    region.local().get_strided(0, 997, &mut sample, 1)?;
    ensure!(sample.into_iter().eq(pattern(below, len).into_iter().step_by(997)), "wrong strided get");
    Ok(())
}

fn atomics(team: &Team, random: &mut Rng) -> Result<()> {
    let (pes, count, owner) = (team.num_pes(), random.u32(1..40), random.usize(..1 << 16) % team.num_pes());
    let (integers, floats) = (team.region::<u32>(3)?, team.region::<f64>(1)?);
    for number in 1..=count {
        integers.at(owner).fetch_add(0, 1)?;
        integers.at(owner).max(1, number + team.my_pe() as u32)?;
        floats.at(owner).add(0, 0.5)?;
    }
    integers.at(owner).xor(2, 1)?;
    team.barrier()?;
    let (pes, found) = (pes as u32, integers.at(owner).to_vec()?);
    ensure!(found == [count * pes, count + pes - 1, pes % 2], "wrong integers: {found:?}");
    ensure!(floats.at(owner).load(0)? == f64::from(count * pes) / 2.0, "wrong float");
    Ok(())
}

fn signals(team: &Team, random: &mut Rng) -> Result<()> {
    let (len, (me, above, below)) = (any_len(random), ring(team, random));
    let (data, flag) = (team.region::<u64>(len)?, team.region::<u64>(1)?);
    data.at(above).put_signal(0, &pattern(me, len), flag.at(above), 0, Signal::Add(3))?;
    flag.local().wait_until(0, |flag| flag == 3)?;
    ensure!(data.local().to_vec()? == pattern(below, len), "a signal overtook its data");
    Ok(())
}

/// Strided data, a fence, and then a flag for each writer.
fn flags(team: &Team, random: &mut Rng) -> Result<()> {
    let (me, pes, len) = (team.my_pe(), team.num_pes(), random.usize(1..20));
    let (data, flags) = (team.region::<u64>(len * pes)?, team.region::<i32>(pes)?);
    (0..pes).try_for_each(|pe| data.at(pe).put_strided(me, pes, &pattern(me, len), 1))?;
    team.world().fence()?;
    for pe in 0..pes {
        let old = if pe % 2 == 0 { flags.at(pe).swap(me, 1)? } else { flags.at(pe).compare_exchange(me, 0, 1)? };
        ensure!(old == 0, "a flag was set twice");
    }
    let (mine, is_set) = (flags.local(), |_, flag| flag == 1);
    ensure!(mine.wait_until_any(is_set)?.is_some() && !mine.wait_until_some(is_set)?.is_empty(), "no flag was found");
    mine.wait_until_all(is_set)?;
    ensure!(mine.test_all(is_set)?, "a flag was lost");
    let woven = (0..len * pes).map(|at| pattern(at % pes, len)[at / pes]);
    ensure!(data.local().to_vec()?.into_iter().eq(woven), "a flag overtook its data");
    Ok(())
}

fn grid(team: &Team, random: &mut Rng) -> Result<()> {
    let (me, pes, columns) = (team.my_pe(), team.num_pes(), random.usize(1..4));
    let (row, column) = team.split_2d(columns)?;
    let first = me / columns * columns;
    ensure!(row.all_to_all(vec![me; row.num_pes()])?.into_iter().eq(first..pes.min(first + columns)), "wrong row");
    ensure!(column.reduce(0, 1, Sum)? == (me < columns).then(|| (pes - me).div_ceil(columns)), "wrong column");
    let reversed = team.split_strided(pes - 1, -1, pes)?.context("no team")?;
    ensure!(reversed.all_gather(me)?.into_iter().eq((0..pes).rev()), "wrong strided team");
    Ok(())
}

fn lock(team: &Team, random: &mut Rng) -> Result<()> {
    let (lock, counter, turns) = (team.distributed_lock()?, team.region::<usize>(1)?, random.usize(1..5));
    let counter = counter.at(team.num_pes() - 1);
    for _ in 0..turns {
        let _guard = lock.lock()?;
        counter.put_value(0, counter.get_value(0)? + 1)?;
    }
    team.barrier()?;
    ensure!(counter.get_value(0)? == turns * team.num_pes(), "two PEs held the lock");
    Ok(())
}

/// Answers with a new region that holds the payload.
#[derive(Serialize, Deserialize)]
struct Store(Bytes);

impl Am for Store {
    type Output = OneSidedRegion<u8>;

    async fn run(self, world: &World) -> OneSidedRegion<u8> {
        let region = world.one_sided_region(self.0.len()).expect("there is memory");
        region.part().put(0, &self.0).expect("the payload fits");
        region
    }
}

fn calls(team: &Team, random: &mut Rng) -> Result<()> {
    let payload: Vec<_> = (0..4 * any_len(random)).map(|index| (index + team.my_pe()) as u8).collect();
    for region in team.call_all(Store(payload.clone().into()))? {
        ensure!(region.part().to_vec()? == payload, "a payload was damaged");
    }
    Ok(())
}

fn collectives(team: &Team, random: &mut Rng) -> Result<()> {
    let (len, (me, pes)) = (any_len(random), (team.my_pe(), team.num_pes()));
    let (root, sum_to) = (random.usize(..1 << 16) % pes, |end| {
        (0..len).map(|index| (0..end).map(|pe| (pe << 32 | index) as u64).sum()).collect::<Vec<u64>>()
    });
    let overlapped = team.all_reduce_async(pattern(me, len), Sum);
    ensure!(team.broadcast(root, pattern(me, len))? == pattern(root, len), "wrong broadcast");
    ensure!(overlapped.wait()? == sum_to(pes), "wrong all-reduce");
    ensure!(team.scan(pattern(me, len), Sum)? == sum_to(me + 1), "wrong scan");
    let share = team.reduce_scatter(pattern(me, len), Sum)?;
    ensure!(team.all_gather_varying(&share)?.concat() == sum_to(pes), "wrong reduce-scatter or all-gather");
    let whole = team.gather_varying(root, &share)?.unwrap_or_default().concat();
    ensure!(team.scatter(root, whole)? == share, "wrong gather or scatter");
    let received = team.all_to_all_varying((0..pes).map(|pe| pattern(me, len % 100 * pe)).collect())?;
    ensure!(received.into_iter().eq((0..pes).map(|pe| pattern(pe, len % 100 * me))), "wrong all-to-all");
    Ok(())
}

fn arrays(team: &Team, random: &mut Rng) -> Result<()> {
    let (len, pes) = (any_len(random) / 8 + 1, team.num_pes() as u64);
    let array = team.array::<u64>(len, [Layout::Block, Layout::Cyclic, Layout::BlockCyclic(5)][random.usize(..3)])?;
    let (indices, mut model) = (Vec::from_iter((0..any_len(random)).map(|_| random.usize(..len))), vec![0; len]);
    indices.iter().for_each(|&index| model[index] += pes);
    let batch = array.batch_update_async(Add, indices.clone().into_iter().map(|index| (index, 1)));
    array.update(Add, 0, 2)?;
    model[0] += 2 * pes;
    batch.wait()?;
    let array = array.into_mode::<GlobalLock>()?;
    array.sort()?;
    model.sort();
    ensure!(array.read()?.to_vec()? == model, "wrong sort");
    let found = array.into_mode::<ReadOnly>()?.batch_load(&indices)?;
    ensure!(found.into_iter().eq(indices.iter().map(|&index| model[index])), "wrong gather");
    Ok(())
}

fn map(team: &Team, random: &mut Rng) -> Result<()> {
    let (map, keys) = (team.distributed_map::<usize, usize>()?, any_len(random) / 64);
    (0..keys).try_for_each(|key| map.update(Add, key, key))?;
    ensure!(map.count()? == keys, "a key was lost");
    ensure!(map.batch_get(0..keys)?.into_iter().eq((0..keys).map(|key| Some(key * team.num_pes()))), "wrong value");
    Ok(())
}

/// Counts itself, and passes itself on while it has hops left.
#[derive(Serialize, Deserialize)]
struct Hop {
    count: Darc<AtomicU64>,
    left: u8,
}

impl Am for Hop {
    type Output = ();

    async fn run(self, world: &World) {
        let seen = self.count.fetch_add(1, Relaxed) as usize;
        if let Some(left) = self.left.checked_sub(1) {
            world.send(seen % world.num_pes(), Self { left, ..self }).expect("the backlog has room");
        }
    }
}

fn flood(world: &World, random: &mut Rng) -> Result<()> {
    let (count, messages, hops) = (world.darc(AtomicU64::new(0))?, any_len(random) / 8, random.u8(..4));
    (0..messages)
        .try_for_each(|number| world.send(number % world.num_pes(), Hop { count: count.clone(), left: hops }))?;
    world.quiesce()?;
    let expected = (messages * world.num_pes()) as u64 * u64::from(hops + 1);
    ensure!(world.all_reduce(count.load(Relaxed), Sum)? == expected, "a message was lost or repeated");
    Ok(())
}
