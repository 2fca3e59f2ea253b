//! Generating an R-MAT graph: the same one for any number of PEs.

mod edge;

use anyhow::Result;
use edge::{EDGES_PER_VERTEX, edge};
use lamellae::World;

use crate::graph::EdgeList;
use crate::progress::Progress;

/// Adds this PE's share of the edges to `edges`, and returns a vertex that has an edge.
pub fn generate(world: &World, scale: u32, edges: &mut EdgeList, progress: &Progress) -> Result<u64> {
    let count = EDGES_PER_VERTEX << scale;
    for number in (world.my_pe() as u64..count).step_by(world.num_pes()) {
        if number % 4096 == 0 {
            progress.show("generating edges", number, Some(count));
        }
        let [from, to] = edge(scale, number);
        edges.add(from, to)?;
    }
    Ok((0..count).map(|number| edge(scale, number)).find(|[from, to]| from != to).map_or(0, |[from, _]| from))
}
