//! The R-MAT graph of the Graph 500 benchmark: the same graph for any number of PEs.

use anyhow::Result;
use lamellae::World;

use crate::graph::EdgeList;
use crate::progress::Progress;

const EDGES_PER_VERTEX: u64 = 16;

/// The chances of the first one, two and three quadrants, out of 65,536: 0.57, 0.19 and 0.19.
const QUADRANTS: [u16; 3] = [37_356, 49_807, 62_259];

/// Each bit of the two ids comes from the choice of a quadrant of the adjacency matrix.
pub fn edge(scale: u32, number: u64) -> [u64; 2] {
    let (mut random, mut draws, mut ends) =
        (fastrand::Rng::with_seed(number.wrapping_mul(0xd134_2543_de82_ef95)), 0, [0; 2]);
    for bit in 0..scale {
        draws = if bit % 4 == 0 { random.u64(..) } else { draws >> 16 };
        let quadrant = QUADRANTS.iter().filter(|&&limit| draws as u16 >= limit).count() as u64;
        ends = [ends[0] << 1 | quadrant >> 1, ends[1] << 1 | quadrant & 1];
    }
    ends
}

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
