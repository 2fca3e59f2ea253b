//! Turning edges with sparse ids, wherever they were read, into lists of neighbours on each vertex's PE.

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use lamellae::{Max, World};

use crate::progress::Progress;

/// The graph's own number for a vertex. Number `v` lives on PE `v % P`, at position `v / P`, as in a cyclic array.
pub type Vertex = u32;

const TOO_MANY: &str = "the graph has more vertices than 32 bits can number";

/// How many edges a PE sends in one exchange.
const ROUND: usize = 1 << 18;

/// The edges that one PE has read. Each id is kept once, and an edge holds two positions in that list.
#[derive(Default)]
pub struct EdgeList {
    ids: Vec<u64>,
    positions: HashMap<u64, u32>,
    edges: Vec<[u32; 2]>,
}

impl EdgeList {
    /// A self-loop adds only its vertex.
    #[inline]
    pub fn add(&mut self, from: u64, to: u64) -> Result<()> {
        ensure!(self.ids.len() < u32::MAX as usize - 1, TOO_MANY);
        let ends = [from, to].map(|id| {
            *self.positions.entry(id).or_insert_with(|| {
                self.ids.push(id);
                self.ids.len() as u32 - 1
            })
        });
        self.edges.extend((from != to).then_some(ends));
        Ok(())
    }
}

/// This PE's part of a graph.
pub struct Graph {
    /// Every vertex's number is less than this. A few numbers have no vertex.
    pub size: usize,
    /// Where the neighbours of each of this PE's vertices start, and where the last one's end.
    starts: Vec<usize>,
    neighbours: Vec<Vertex>,
}

impl Graph {
    /// Returns the graph, and the number of the vertex whose id is `root`, if there is one. Collective.
    pub fn build(world: &World, list: EdgeList, root: u64, progress: &Progress) -> Result<(Self, Option<Vertex>)> {
        let (me, pes, EdgeList { ids, positions, edges }) = (world.my_pe(), world.num_pes(), list);
        drop(positions);

        // Each id goes to one PE, which gives it a number that lives there.
        let numbers = world.distributed_map::<u64, Vertex>()?;
        for (done, &id) in ids.iter().enumerate() {
            if done % 4096 == 0 {
                progress.show("numbering vertices", done as u64, Some(ids.len() as u64));
            }
            numbers.insert(id, 0)?;
        }
        numbers.count()?;
        let mine = numbers.local().len();
        numbers.local().values_mut().enumerate().for_each(|(at, number)| *number = (at * pes + me) as Vertex);
        let size = world.all_reduce(mine, Max)? * pes;
        ensure!(size < Vertex::MAX as usize, TOO_MANY);
        let root = numbers.get(root)?;
        let numbers: Vec<_> = numbers.batch_get(ids)?.into_iter().collect::<Option<_>>().context("an id was lost")?;

        // Each edge goes to the PEs of both of its ends.
        let (rounds, mut arcs) = (world.all_reduce(edges.len().div_ceil(ROUND), Max)?, Vec::new());
        let mut chunks = edges.chunks(ROUND);
        for round in 0..rounds {
            progress.show("sharing edges", round as u64, Some(rounds as u64));
            let mut outgoing = vec![Vec::new(); pes];
            for ends in chunks.next().unwrap_or_default() {
                let ([a, b], pes) = (ends.map(|end| numbers[end as usize]), pes as Vertex);
                outgoing[(a % pes) as usize].push([a / pes, b]);
                outgoing[(b % pes) as usize].push([b / pes, a]);
            }
            arcs.extend(world.all_to_all_varying(outgoing)?);
        }
        drop((edges, numbers));

        // A counting sort, which leaves each count at the start of its list.
        let mut starts = vec![0; size / pes + 1];
        arcs.iter().flatten().for_each(|&[from, _]| starts[from as usize] += 1);
        (1..starts.len()).for_each(|at| starts[at] += starts[at - 1]);
        let (mut neighbours, blocks) = (vec![0; starts[size / pes]], arcs.len() as u64);
        for (done, block) in arcs.into_iter().enumerate() {
            progress.show("listing neighbours", done as u64, Some(blocks));
            for [from, to] in block {
                starts[from as usize] -= 1;
                neighbours[starts[from as usize]] = to;
            }
        }
        world.sync()?;
        Ok((Self { size, starts, neighbours }, root))
    }

    /// The neighbours of the vertex at `position` on this PE. A repeated edge repeats its neighbour.
    #[inline]
    pub fn neighbours(&self, position: usize) -> &[Vertex] {
        &self.neighbours[self.starts[position]..self.starts[position + 1]]
    }
}
