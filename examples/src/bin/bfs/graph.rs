//! Turning edges with any ids, wherever they were read, into lists of neighbours on each vertex's PE.

use std::hash::BuildHasher;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use foldhash::quality::FixedState;
use lamellae::{Max, Or, World};

use lamellae::file::Progress;

/// The graph's own number for a vertex. Number `v` lives on PE `v % P`, at position `v / P`, as in a cyclic array.
pub type Vertex = u32;

const TOO_MANY: &str = "the graph has more vertices than 32 bits can number";

/// How many edges a PE sends in one exchange.
const ROUND: usize = 1 << 18;

/// The edges that one PE has read. They hold ids as they are until one needs over 32 bits. From then on each id is kept
/// once, and an edge holds two positions in that list.
#[derive(Default)]
pub struct EdgeList {
    edges: Vec<[u32; 2]>,
    /// The vertices of self-loops, which add nothing else.
    loners: Vec<u32>,
    largest: u64,
    list: Option<IdList>,
}

#[derive(Default)]
struct IdList {
    ids: Vec<u64>,
    positions: HashMap<u64, u32>,
}

impl IdList {
    #[inline]
    fn position(&mut self, id: u64) -> u32 {
        *self.positions.entry(id).or_insert_with(|| {
            self.ids.push(id);
            self.ids.len() as u32 - 1
        })
    }
}

impl EdgeList {
    #[inline(always)]
    pub fn add(&mut self, from: u64, to: u64) -> Result<()> {
        self.largest = self.largest.max(from).max(to);
        let mut ends = [from as u32, to as u32];
        if self.largest > u32::MAX.into() {
            ends = self.positions([from, to])?;
        }
        if from == to {
            self.loners.push(ends[0])
        } else {
            self.edges.push(ends)
        }
        Ok(())
    }

    fn positions(&mut self, ids: [u64; 2]) -> Result<[u32; 2]> {
        let list = self.list_ids();
        ensure!(list.ids.len() < u32::MAX as usize - 1, TOO_MANY);
        Ok(ids.map(|id| list.position(id)))
    }

    fn list_ids(&mut self) -> &mut IdList {
        self.list.get_or_insert_with(|| {
            let mut list = IdList::default();
            self.edges
                .as_flattened_mut()
                .iter_mut()
                .chain(&mut self.loners)
                .for_each(|end| *end = list.position((*end).into()));
            list
        })
    }
}

/// The PE of a vertex, and its position there.
type Place = [u32; 2];

#[inline]
fn number([pe, position]: Place, pes: u32) -> Vertex {
    position * pes + pe
}

/// For ids with few gaps, which can stay in their order. Those of one position go round the PEs from a random start,
/// because graphs often favour some remainders.
#[inline]
fn dense_place(id: u32, pes: u32) -> Place {
    let position = id / pes;
    let pe = id % pes + (((FixedState::default().hash_one(position) >> 32) * u64::from(pes)) >> 32) as u32;
    [if pe < pes { pe } else { pe - pes }, position]
}

/// How many numbers there are, that of the root if it is a vertex, and that of each position in an [`IdList`].
type Numbering = (usize, Option<Vertex>, Vec<Vertex>);

/// Each id goes to one PE, which gives it a number that lives there.
fn number_sparse(world: &World, list: &mut EdgeList, root: u64, progress: &Progress) -> Result<Numbering> {
    let (me, pes, IdList { ids, .. }) = (world.my_pe(), world.num_pes(), std::mem::take(list.list_ids()));
    let numbers = world.distributed_map::<u64, Vertex>()?;
    for (done, some) in (0..).step_by(4096).zip(ids.chunks(4096)) {
        progress.show("numbering vertices", done, Some(ids.len() as u64));
        numbers.batch_insert(some.iter().map(|&id| (id, 0)))?;
    }
    numbers.count()?;
    let mine = numbers.local().len();
    numbers.local().values_mut().enumerate().for_each(|(at, number)| *number = (at * pes + me) as Vertex);
    let size = world.all_reduce(mine, Max)? * pes;
    ensure!(size < Vertex::MAX as usize, TOO_MANY);
    Ok((
        size,
        numbers.get(root)?,
        numbers.batch_get(ids)?.into_iter().collect::<Option<_>>().context("an id was lost")?,
    ))
}

/// Sends each edge to the PEs of both of its ends. Returns blocks of this PE's arcs, each a position and a neighbour.
fn share_edges(
    world: &World,
    edges: Vec<[u32; 2]>,
    place: impl Fn(u32) -> Place,
    progress: &Progress,
) -> Result<Vec<Vec<[u32; 2]>>> {
    let (pes, rounds) = (world.num_pes(), world.all_reduce(edges.len().div_ceil(ROUND), Max)?);
    let (mut chunks, mut arcs) = (edges.chunks(ROUND), Vec::new());
    for round in 0..rounds {
        progress.show("sharing edges", round as u64, Some(rounds as u64));
        let mut outgoing = Vec::from_iter((0..pes).map(|_| Vec::with_capacity(2 * ROUND / pes * 9 / 8)));
        for &[from, to] in chunks.next().unwrap_or_default() {
            let (from, to) = (place(from), place(to));
            outgoing[from[0] as usize].push([from[1], number(to, pes as u32)]);
            outgoing[to[0] as usize].push([to[1], number(from, pes as u32)]);
        }
        arcs.extend(world.all_to_all_varying(outgoing)?);
    }
    Ok(arcs)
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
    pub fn build(world: &World, mut list: EdgeList, root: u64, progress: &Progress) -> Result<(Self, Option<Vertex>)> {
        let (pes, largest) = (world.num_pes(), world.all_reduce(list.largest, Max)?);
        // Every dense id takes room in the arrays, which should be no more than the edges do.
        let is_dense = largest < (world.all_reduce(list.edges.len(), Max)? as u64).min(1 << 31);
        let (size, root, arcs) = if is_dense {
            let place = |id| dense_place(id, pes as u32);
            let is_here = list.loners.iter().chain(list.edges.as_flattened()).any(|&id| u64::from(id) == root);
            let root = world.all_reduce(is_here, Or)?.then(|| number(place(root as u32), pes as u32));
            ((largest as usize / pes + 1) * pes, root, share_edges(world, list.edges, place, progress)?)
        } else {
            let (size, root, numbers) = number_sparse(world, &mut list, root, progress)?;
            let place = |at: u32| [numbers[at as usize] % pes as u32, numbers[at as usize] / pes as u32];
            (size, root, share_edges(world, list.edges, place, progress)?)
        };

        // A counting sort, which leaves each count at the start of its list.
        let mut starts = vec![0; size / pes + 1];
        for block in &arcs {
            block.iter().for_each(|&[from, _]| starts[from as usize] += 1);
        }
        (1..starts.len()).for_each(|at| starts[at] += starts[at - 1]);
        let (mut neighbours, blocks) = (vec![0; starts[size / pes]], arcs.len() as u64);
        for (done, block) in arcs.into_iter().enumerate() {
            progress.show("listing neighbours", done as u64, Some(blocks));
            for [from, to] in block {
                let start = &mut starts[from as usize];
                *start -= 1;
                neighbours[*start] = to;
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
