//! PageRank and connected components, on an R-MAT graph with 2¹⁸ vertices and 4 million edges.

#[path = "../bfs/rmat/edge.rs"]
mod rmat;

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use lamellae::array::{Layout, LocalLock};
use lamellae::update::{Add, Min};
use lamellae::{Array, Or, Sum, World};
use rayon::prelude::*;

use crate::{Stage, are_close};

const STEPS: usize = 20;
const DAMPING: f64 = 0.85;

type Edge = [u32; 2];

/// How many vertices there are, PE 0's list of all edges, and this PE's share of them.
fn input(stage: &Stage<'_>) -> (usize, Vec<Edge>, Vec<Edge>) {
    let scale = 18u32.saturating_sub(stage.scale.ilog2()).max(4);
    // The generator favours low ids, which would all be the first PE's.
    let scatter = |id: u64| ((id ^ id >> (scale / 2)).wrapping_mul(0x9e37_79b1) % (1 << scale)) as u32;
    let edges = |numbers: Range<usize>| numbers.map(|number| rmat::edge(scale, number as u64).map(scatter)).collect();
    let count = (rmat::EDGES_PER_VERTEX as usize) << scale;
    (1 << scale, edges(stage.whole(count)), edges(stage.share(count)))
}

fn out_degrees(edges: &[Edge], len: usize) -> Vec<u32> {
    let mut degrees = vec![0; len];
    edges.iter().for_each(|&[from, _]| degrees[from as usize] += 1);
    degrees
}

/// Works out what each vertex gives each neighbour, and returns the rank of those that have none.
fn share_out(ranks: &[f64], degrees: &[u32], gifts: &mut [f64]) -> f64 {
    let mut stranded = 0.0;
    for ((&rank, &degree), gift) in ranks.iter().zip(degrees).zip(gifts) {
        if degree == 0 { stranded += rank } else { *gift = DAMPING * rank / f64::from(degree) }
    }
    stranded
}

fn least_rank(stranded: f64, len: usize) -> f64 {
    (1.0 - DAMPING + DAMPING * stranded) / len as f64
}

/// `push` adds the gifts along every edge to the ranks.
fn rank_alone(edges: &[Edge], len: usize, push: impl Fn(&[f64], &mut [f64])) -> Vec<f64> {
    let (degrees, mut ranks, mut gifts) = (out_degrees(edges, len), vec![1.0 / len as f64; len], vec![0.0; len]);
    for _ in 0..STEPS {
        let stranded = share_out(&ranks, &degrees, &mut gifts);
        ranks.fill(least_rank(stranded, len));
        push(&gifts, &mut ranks);
    }
    ranks
}

fn push(edges: &[Edge], gifts: &[f64], ranks: &mut [f64]) {
    edges.iter().for_each(|&[from, to]| ranks[to as usize] += gifts[from as usize]);
}

fn rank_together(world: &World, edges: &[Edge], len: usize) -> lamellae::Result<Array<f64, LocalLock>> {
    let ranks = world.array::<f64>(len, Layout::Block)?.into_mode::<LocalLock>()?;
    // Each edge goes to the PE of its source, which it then names by position.
    let mut outgoing = vec![Vec::with_capacity(edges.len() / world.num_pes() * 5 / 4); world.num_pes()];
    for (&[_, to], (pe, at)) in edges.iter().filter_map(|edge| Some(edge).zip(ranks.locate(edge[0] as usize))) {
        outgoing[pe].push([at as u32, to]);
    }
    let edges = world.all_to_all_varying(outgoing)?.concat();
    let degrees = out_degrees(&edges, ranks.local_indices().len());
    let mut gifts = vec![0.0; degrees.len()];
    ranks.write_local()?.fill(1.0 / len as f64);
    for _ in 0..STEPS {
        let stranded = share_out(&ranks.read_local()?, &degrees, &mut gifts);
        let least = least_rank(world.all_reduce(stranded, Sum)?, len);
        ranks.write_local()?.fill(least);
        world.barrier()?;
        let gifts = &gifts[..];
        ranks.batch_update(Add, edges.iter().map(|&[from, to]| (to, gifts[from as usize])))?;
        world.barrier()?;
    }
    Ok(ranks)
}

/// The edges stay where they are. One plan gathers from their sources, and another scatters to their targets.
fn rank_by_plans(world: &World, edges: &[Edge], len: usize) -> lamellae::Result<Array<f64, LocalLock>> {
    let new = || world.array::<f64>(len, Layout::Block)?.into_mode::<LocalLock>().map_err(lamellae::Error::from);
    let (ranks, gifts, degrees) = (new()?, new()?, world.array::<u32>(len, Layout::Block)?.into_mode::<LocalLock>()?);
    let (sources, targets) =
        (ranks.plan(edges.iter().map(|edge| edge[0]))?, ranks.plan(edges.iter().map(|edge| edge[1]))?);
    degrees.scatter(Add, &sources, edges.iter().map(|_| 1))?;
    ranks.write_local()?.fill(1.0 / len as f64);
    world.barrier()?;
    let mut gathered = vec![0.0; sources.distinct_len()];
    for _ in 0..STEPS {
        let stranded = share_out(&ranks.read_local()?, &degrees.read_local()?, &mut gifts.write_local()?);
        let least = least_rank(world.all_reduce(stranded, Sum)?, len);
        ranks.write_local()?.fill(least);
        gifts.gather_distinct(&sources, &mut gathered)?;
        world.barrier()?;
        let gathered = &gathered[..];
        ranks.scatter(Add, &targets, sources.positions().iter().map(|&at| gathered[at as usize]))?;
        world.barrier()?;
    }
    Ok(ranks)
}

pub(crate) fn pagerank(stage: &Stage<'_>) -> Result<()> {
    let (len, all, mine) = input(stage);
    let push_in_parts = |gifts: &[f64], ranks: &mut [f64]| {
        let part = |edges| {
            let mut gains = vec![0.0; len];
            push(edges, gifts, &mut gains);
            gains
        };
        for gains in Vec::from_par_iter(all.par_chunks(all.len().div_ceil(rayon::current_num_threads())).map(part)) {
            ranks.iter_mut().zip(gains).for_each(|(rank, gain)| *rank += gain);
        }
    };
    let serial = || rank_alone(&all, len, |gifts, ranks| push(&all, gifts, ranks));
    let expected = stage.references(serial, || rank_alone(&all, len, push_in_parts), |a, b| are_close(a, b))?;
    for (form, rank) in [("batch_update", rank_together as fn(&_, &_, _) -> _), ("plan", rank_by_plans)] {
        let found = stage.together(form, || rank(stage.world, &mine, len))?.to_vec()?;
        ensure!(expected.iter().all(|expected| are_close(&found, expected)), "wrong ranks by {form}");
    }
    Ok(())
}

/// The end of an edge that has the greater label, and the lesser label, if they differ.
#[inline]
fn spread([from, to]: Edge, [first, second]: [u32; 2]) -> Option<(usize, u32)> {
    (first != second).then(|| (if first > second { from } else { to } as usize, first.min(second)))
}

/// Every form spreads the labels of one round along each edge, until none changes.
pub(crate) fn components(stage: &Stage<'_>) -> Result<()> {
    let (world, (len, all, mine)) = (stage.world, input(stage));
    let serial = || {
        let (mut old, mut new) = (Vec::new(), Vec::from_iter(0..len as u32));
        while old != new {
            old.clone_from(&new);
            let changes = all.iter().filter_map(|&edge| spread(edge, edge.map(|end| old[end as usize])));
            changes.for_each(|(at, label)| new[at] = new[at].min(label));
        }
        new
    };
    let rayon = || {
        let (mut old, labels) = (Vec::new(), Vec::from_iter((0..len as u32).map(AtomicU32::new)));
        while let new = Vec::from_iter(labels.iter().map(|label| label.load(Relaxed)))
            && old != new
        {
            old = new;
            let changes = all.par_iter().filter_map(|&edge| spread(edge, edge.map(|end| old[end as usize])));
            changes
                .filter(|&(at, label)| label < labels[at].load(Relaxed))
                .for_each(|(at, label)| _ = labels[at].fetch_min(label, Relaxed));
        }
        old
    };
    let expected = stage.references(serial, rayon, PartialEq::eq)?;
    let labels = stage.together("batch_update", || {
        let (labels, mut ends, mut has_changed) = (world.array::<u32>(len, Layout::Block)?, Vec::new(), true);
        labels.for_each_mut(|index, label| *label = index as u32)?;
        while world.all_reduce(std::mem::take(&mut has_changed), Or)? {
            ends.clear();
            labels.batch_load_into(mine.as_flattened(), &mut ends)?;
            let changes = mine.iter().zip(ends.as_chunks().0).filter_map(|(&edge, &ends)| spread(edge, ends));
            labels.batch_update(Min, changes.inspect(|_| has_changed = true))?;
        }
        Ok(labels)
    })?;
    ensure!(expected.is_none() || expected == Some(labels.to_vec()?), "wrong labels");
    Ok(())
}
