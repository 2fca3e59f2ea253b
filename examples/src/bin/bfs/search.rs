//! The search, and a check of the tree that it finds.

use anyhow::{Result, ensure};
use lamellae::array::{Layout, ReadOnly};
use lamellae::update::{CompareExchange, Store};
use lamellae::{Array, Sum, World};

use crate::graph::{Graph, Vertex};

const NONE: u32 = u32::MAX;

pub struct Tree {
    /// How many vertices lie at each distance.
    pub counts: Vec<usize>,
    parents: Array<Vertex>,
    /// The distance of each of this PE's vertices.
    levels: Vec<u32>,
}

/// The vertices that this PE has tried, as far as they fit in memory like that of its own share. To try one again is harmless.
struct Tried {
    /// Each has a bit for 32 vertices in a row, and the number of that row.
    words: Vec<[u32; 2]>,
}

impl Tried {
    fn new(size: usize, pes: usize) -> Self {
        Self { words: vec![[0; 2]; size.div_ceil(pes.max(32)).next_power_of_two()] }
    }

    /// Returns `false` if the vertex is known to have been tried.
    #[inline]
    fn insert(&mut self, vertex: Vertex) -> bool {
        let (row, bit, mask) = (vertex / 32, 1 << (vertex % 32), self.words.len() - 1);
        let word = &mut self.words[row as usize & mask];
        let bits = if word[1] == row { word[0] } else { 0 };
        let is_new = bits & bit == 0;
        if is_new {
            *word = [bits | bit, row];
        }
        is_new
    }
}

/// Level by level: each PE tries to become the parent of its frontier's neighbours, in one batch, and hands the vertices
/// that it won to their owners. Collective.
pub fn search(world: &World, graph: &Graph, root: Vertex) -> Result<Tree> {
    let (me, pes) = (world.my_pe(), world.num_pes());
    let parents = world.array::<Vertex>(graph.size, Layout::Cyclic)?;
    parents.for_each_mut(|index, parent| *parent = if index == root as usize { root } else { NONE })?;
    let mut tried = Tried::new(graph.size, pes);
    let (mut levels, mut counts) = (vec![NONE; graph.size / pes], Vec::new());
    let mut frontier = Vec::from_iter((root as usize % pes == me).then_some(root as usize / pes));
    while let count @ 1.. = world.all_reduce(frontier.len(), Sum)? {
        let mut claims = Vec::new();
        for &position in &frontier {
            levels[position] = counts.len() as u32;
            for &neighbour in graph.neighbours(position) {
                if tried.insert(neighbour) {
                    claims.push((neighbour as usize, [NONE, (position * pes + me) as Vertex]));
                }
            }
        }
        counts.push(count);
        let mut won = vec![Vec::new(); pes];
        for (&(vertex, _), before) in claims.iter().zip(parents.batch_fetch_update(CompareExchange, &claims)?) {
            won[vertex % pes].extend((before == NONE).then_some(vertex / pes));
        }
        frontier = world.all_to_all_varying(won)?.concat();
        // In this order, the lists of neighbours are read from the front of memory to the back.
        frontier.sort_unstable();
    }
    Ok(Tree { counts, parents, levels })
}

/// Checks that the tree is a breadth-first tree of the root's whole component, and returns how many edges that has.
/// Collective.
pub fn validate(world: &World, graph: &Graph, root: Vertex, tree: Tree) -> Result<usize> {
    let parents = tree.parents.into_mode::<ReadOnly>()?;
    let levels = world.array::<u32>(graph.size, Layout::Cyclic)?;
    levels.batch_update(Store, parents.local_indices().zip(tree.levels))?;
    let levels = levels.into_mode::<ReadOnly>()?;
    let (vertices, mut arcs): (Vec<_>, _) = (parents.local_indices().enumerate().collect(), 0);
    for vertices in vertices.chunks(1 << 14) {
        let neighbours = vertices.iter().flat_map(|&(position, _)| graph.neighbours(position));
        let found = levels.batch_load(neighbours.map(|&neighbour| neighbour as usize))?;
        let mut found = &found[..];
        for &(position, vertex) in vertices {
            let (level, parent, neighbours) =
                (levels.local()[position], parents.local()[position], graph.neighbours(position));
            let theirs = found.split_off(..neighbours.len()).unwrap_or_default();
            let is_near =
                |&other: &u32| if level == NONE { other == NONE } else { other != NONE && other.abs_diff(level) <= 1 };
            ensure!(
                theirs.iter().all(is_near),
                "invalid tree: an edge of vertex {vertex} skips a level or leaves the tree"
            );
            let has_parent = match level {
                NONE => parent == NONE && vertex != root as usize,
                0 => parent == root && vertex == root as usize,
                _ => neighbours.iter().zip(theirs).any(|(&other, &above)| other == parent && above == level - 1),
            };
            ensure!(has_parent, "invalid tree: the parent of vertex {vertex} is not a neighbour one level up");
            arcs += if level == NONE { 0 } else { neighbours.len() };
        }
    }
    Ok(world.all_reduce(arcs, Sum)? / 2)
}
