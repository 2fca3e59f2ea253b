//! Breadth-first search of an undirected graph: `bfs FILE --root V`, or `bfs --rmat SCALE`.
//!
//! `FILE` is an edge list or a file of Matrix Market, KONECT, DIMACS or METIS. PE 0 prints how many vertices were
//! reached, the greatest distance, and how many vertices lie at each distance.

mod graph;
mod rmat;
mod search;

use std::fmt::Write as _;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use graph::{EdgeList, Graph};
use lamellae::World;
use lamellae::file::Progress;
use lamellae_examples::{graphs, print};

const USAGE: &str =
    "usage: bfs FILE --root V         search an edge list or a Matrix Market, KONECT, DIMACS or METIS file
       bfs --rmat SCALE [--root V]   generate 2^SCALE vertices and 16 times as many edges, search, validate and time";

enum Source {
    File(PathBuf),
    Rmat(u32),
}

fn arguments() -> Result<Option<(Source, Option<u64>)>> {
    use lexopt::prelude::*;

    let (mut source, mut root, mut parser) = (None, None, lexopt::Parser::from_env());
    while let Some(argument) = parser.next()? {
        match argument {
            Long("help") | Short('h') => return Ok(None),
            Long("root") => root = Some(parser.value()?.parse().context("--root takes a vertex id")?),
            Long("rmat") if source.is_none() => {
                let scale = parser.value()?.parse().ok().filter(|scale| (1..=31).contains(scale));
                source = Some(Source::Rmat(scale.context("--rmat takes a scale from 1 to 31")?));
            }
            Value(path) if source.is_none() => source = Some(Source::File(path.into())),
            other => bail!("{}\n{USAGE}", other.unexpected()),
        }
    }
    let source = source.context(USAGE)?;
    ensure!(root.is_some() || matches!(source, Source::Rmat(_)), "say where to start, with --root V\n{USAGE}");
    Ok(Some((source, root)))
}

fn main() -> Result<()> {
    lamellae::run(|world| {
        let report = match arguments()? {
            Some((source, root)) => run(world, &source, root)?,
            None => format!("{USAGE}\n"),
        };
        print(world, report)
    })
}

fn run(world: &World, source: &Source, root: Option<u64>) -> Result<String> {
    let (mut edges, progress) = (EdgeList::default(), Progress::new(world));
    // A matrix or a generator declares its vertices, so the root need not have an edge.
    let (declared, root) = match *source {
        Source::File(ref path) => {
            (graphs::read(world, path, |from, to| edges.add(from, to))?.vertices, root.context(USAGE)?)
        }
        Source::Rmat(scale) => {
            let first = rmat::generate(world, scale, &mut edges, &progress)?;
            (0..1 << scale, root.unwrap_or(first))
        }
    };
    if declared.contains(&root) {
        edges.add(root, root)?;
    }
    let (graph, start) = Graph::build(world, edges, root, &progress)?;
    drop(progress);
    let start = start.with_context(|| match declared.is_empty() {
        true => format!("the graph has no vertex {root}; give --root an id as it is written in the file"),
        false => format!("the graph has no vertex {root}; they run from {} to {}", declared.start, declared.end - 1),
    })?;

    let began = Instant::now();
    let tree = search::search(world, &graph, start)?;
    let seconds = began.elapsed().as_secs_f64();

    let mut report = format!("reached {}\ndepth {}\n", tree.counts.iter().sum::<usize>(), tree.counts.len() - 1);
    for (level, count) in tree.counts.iter().enumerate() {
        writeln!(report, "level {level} {count}")?;
    }
    if let Source::Rmat(_) = source {
        let edges = search::validate(world, &graph, start, tree)?;
        writeln!(report, "validated {edges} edges\nedges_per_second {:.0}", edges as f64 / seconds)?;
    }
    Ok(report)
}
