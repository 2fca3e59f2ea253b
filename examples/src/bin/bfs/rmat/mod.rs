//! Generating an R-MAT graph: the same one for any number of PEs.

mod edge;

use anyhow::Result;
use edge::{EDGES_PER_VERTEX, edge};
use lamellae::World;

use crate::graph::EdgeList;
use lamellae::file::Progress;

/// The PEs take turns at this many edges.
const BLOCK: u64 = 4096;

/// Adds this PE's share of the edges to `edges`, and returns a vertex that has an edge.
pub fn generate(world: &World, scale: u32, edges: &mut EdgeList, progress: &Progress) -> Result<u64> {
    let count = EDGES_PER_VERTEX << scale;
    for first in (BLOCK * world.my_pe() as u64..count).step_by(BLOCK as usize * world.num_pes()) {
        progress.show("generating edges", first, Some(count));
        (first..count.min(first + BLOCK))
            .map(|number| edge(scale, number))
            .try_for_each(|[from, to]| edges.add(from, to))?;
    }
    Ok((0..count).map(|number| edge(scale, number)).find(|[from, to]| from != to).map_or(0, |[from, _]| from))
}
