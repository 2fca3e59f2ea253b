//! Ranks the vertices of a directed graph: `pagerank FILE`. It reads the files that `bfs` does.
//!
//! The damping is 0.85, a vertex with no way out shares its rank among all, and an edge that is listed twice counts twice. PE 0
//! prints the numbers of vertices and arcs, and the ten highest ranks with their vertices.

use anyhow::{Context, Result};
use lamellae::array::{Layout, LocalLock};
use lamellae::update::Add;
use lamellae::{Sum, World};
use lamellae_examples::{graphs, print};

const DAMPING: f64 = 0.85;

/// Numbers the vertices from 0. Returns the ids of this PE's, and the numbers of `ends`.
fn number(world: &World, ends: &[u64], declared: std::ops::Range<u64>) -> Result<(Vec<u64>, Vec<usize>)> {
    let (set, numbers) = (world.distributed_set()?, world.distributed_map()?);
    ends.iter()
        .copied()
        .chain(declared.skip(world.my_pe()).step_by(world.num_pes()))
        .try_for_each(|id| set.insert(id))?;
    set.count()?;
    let own = Vec::from_iter(set.map().local().keys().copied());
    let ids = world.sort_by_key(own, |&id| id)?;
    numbers.batch_insert(ids.iter().copied().zip(world.exclusive_scan(ids.len(), Sum)?.unwrap_or(0)..))?;
    numbers.count()?;
    Ok((ids, numbers.batch_get(ends.iter().copied())?.into_iter().flatten().collect()))
}

fn main() -> Result<()> {
    lamellae::run(|world| {
        let path = std::env::args_os()
            .nth(1)
            .filter(|_| std::env::args_os().len() == 2)
            .context("give one graph: pagerank FILE")?;
        let mut arcs = Vec::new();
        let declared = graphs::read(world, path.as_ref(), |from, to| {
            arcs.push([from, to]);
            Ok(())
        })?;
        let reversed = Vec::from_iter(
            arcs.iter().filter(|[from, to]| declared.is_symmetric && from != to).map(|&[from, to]| [to, from]),
        );
        arcs.extend(reversed);
        let (ids, ends) = number(world, arcs.as_flattened(), declared.vertices)?;
        let ids = world.array_from_local(&ids)?.into_mode::<LocalLock>()?;

        let (len, make) =
            (ids.len(), || anyhow::Ok(world.array::<f64>(ids.len(), Layout::Block)?.into_mode::<LocalLock>()?));
        let (shares, sums) = (make()?, make()?);
        let (sources, targets) = (shares.plan(ends.iter().step_by(2))?, sums.plan(ends.iter().skip(1).step_by(2))?);
        let mut flows = vec![1.0; arcs.len()];
        shares.scatter(Add, &sources, &flows)?;
        world.barrier()?;
        let degrees = shares.read_local()?.to_vec();
        let (mut ranks, mut change) = (vec![1.0 / len as f64; degrees.len()], 1.0);
        while change > 1e-12 {
            shares
                .write_local()?
                .iter_mut()
                .zip(ranks.iter().zip(&degrees))
                .for_each(|(share, (rank, degree))| *share = rank / degree.max(1.0));
            sums.write_local()?.fill(0.0);
            let stuck: f64 =
                world.all_reduce(ranks.iter().zip(&degrees).filter(|it| *it.1 == 0.0).map(|it| it.0).sum(), Sum)?;
            shares.gather(&sources, &mut flows)?;
            sums.scatter(Add, &targets, &flows)?;
            world.barrier()?;
            let new = Vec::from_iter(
                sums.read_local()?.iter().map(|sum| DAMPING * sum + (1.0 - DAMPING + DAMPING * stuck) / len as f64),
            );
            change = world.all_reduce(new.iter().zip(&ranks).map(|(new, old)| (new - old).abs()).sum::<f64>(), Sum)?;
            ranks = new;
        }

        // Ranks that agree to ten places are a tie, so the order does not depend on rounding.
        let best = |mut ranked: Vec<(i64, u64)>| (ranked.sort_unstable(), ranked.truncate(10), ranked).2;
        let mine = best(
            ranks.iter().map(|rank| -(rank * 1e10).round() as i64).zip(ids.read_local()?.iter().copied()).collect(),
        );
        let mut report = format!("vertices {len}\narcs {}\n", world.all_reduce(arcs.len(), Sum)?);
        for (rank, id) in best(world.all_gather_value(mine)?.concat()) {
            let name = if declared.is_two_sided && id >= graphs::RIGHT {
                format!("right {}", id - graphs::RIGHT)
            } else {
                id.to_string()
            };
            report += &format!("{:.8} {name}\n", -rank as f64 / 1e10);
        }
        print(world, report)
    })
}
