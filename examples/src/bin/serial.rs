//! What one thread can do with no runtime, to compare `wordcount` and `bfs` with. The output is theirs.
//!
//! `serial wordcount FILE`, or `serial bfs SCALE`.

#[path = "bfs/rmat/edge.rs"]
mod rmat;

use std::cmp::Reverse;
use std::fs::File;
use std::io::{Read, Write};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;
use smallvec::SmallVec;

const NONE: u32 = u32::MAX;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let report = match &arguments[..] {
        [name, path] if name == "wordcount" => wordcount(path).with_context(|| format!("cannot read {path}"))?,
        [name, scale] if name == "bfs" => {
            bfs(scale.parse().ok().filter(|scale| (1..=31).contains(scale)).context("the scale is from 1 to 31")?)?
        }
        _ => bail!("usage: serial wordcount FILE\n       serial bfs SCALE"),
    };
    Ok(std::io::stdout().write_all(&report)?)
}

fn wordcount(path: &str) -> Result<Vec<u8>> {
    let (file, mut text, mut counts) = (File::open(path)?, Vec::new(), HashMap::<SmallVec<[u8; 16]>, u64>::default());
    (&file).take(3).read_to_end(&mut text)?;
    if text == b"\xef\xbb\xbf" {
        text.clear();
    }
    loop {
        let is_last = (&file).take(1 << 16).read_to_end(&mut text)? == 0;
        let whole = if is_last { text.len() } else { text.iter().rposition(u8::is_ascii_whitespace).unwrap_or(0) };
        let Ok(()) = lamellae_examples::for_each_word::<std::convert::Infallible>(&text[..whole], |word| {
            match counts.get_mut(word) {
                Some(count) => *count += 1,
                None => drop(counts.insert(word.into(), 1)),
            }
            Ok(())
        });
        text.drain(..whole);
        if is_last {
            break;
        }
    }
    let mut report = format!("words {}\ndistinct {}\n", counts.values().sum::<u64>(), counts.len()).into_bytes();
    let mut ranked: Vec<_> = counts.iter().map(|(word, count)| (Reverse(count), word)).collect();
    if ranked.len() > 10 {
        ranked.select_nth_unstable(10);
        ranked.truncate(10);
    }
    ranked.sort();
    for (Reverse(count), word) in ranked {
        report.extend([format!("{count} ").as_bytes(), word, b"\n"].concat());
    }
    Ok(report)
}

/// It knows that the ids are dense, which `bfs` does not assume.
fn bfs(scale: u32) -> Result<Vec<u8>> {
    let edges = (0..rmat::EDGES_PER_VERTEX << scale).map(|number| rmat::edge(scale, number).map(|end| end as u32));
    let edges: Vec<_> = edges.filter(|[from, to]| from != to).collect();
    let (size, root) = (1usize << scale, edges.first().map_or(0, |edge| edge[0]));
    let (mut starts, mut arcs) = (vec![0; size + 1], vec![0; 2 * edges.len()]);
    edges.as_flattened().iter().for_each(|&end| starts[end as usize] += 1);
    (1..=size).for_each(|at| starts[at] += starts[at - 1]);
    for [from, to] in edges.into_iter().flat_map(|[a, b]| [[a, b], [b, a]]) {
        starts[from as usize] -= 1;
        arcs[starts[from as usize]] = to;
    }
    let neighbours = |vertex: u32| &arcs[starts[vertex as usize]..starts[vertex as usize + 1]];

    let began = Instant::now();
    let (mut parents, mut levels, mut seen) = (vec![NONE; size], vec![NONE; size], vec![0u64; size.div_ceil(64)]);
    let (mut frontier, mut counts) = (vec![root], Vec::new());
    (parents[root as usize], seen[root as usize / 64]) = (root, 1 << (root % 64));
    while !frontier.is_empty() {
        let mut next = Vec::new();
        for &vertex in &frontier {
            levels[vertex as usize] = counts.len() as u32;
            for &neighbour in neighbours(vertex) {
                let (word, bit) = (&mut seen[neighbour as usize / 64], 1 << (neighbour % 64));
                if *word & bit == 0 {
                    *word |= bit;
                    parents[neighbour as usize] = vertex;
                    next.push(neighbour);
                }
            }
        }
        counts.push(frontier.len());
        next.sort_unstable();
        frontier = next;
    }
    let seconds = began.elapsed().as_secs_f64();

    let mut ends = 0;
    for vertex in (0..size as u32).filter(|&vertex| levels[vertex as usize] != NONE) {
        let (level, parent, all) = (levels[vertex as usize], parents[vertex as usize], neighbours(vertex));
        let has_parent = vertex == root || all.contains(&parent) && levels[parent as usize] == level - 1;
        ensure!(has_parent && all.iter().all(|&other| levels[other as usize].abs_diff(level) <= 1), "invalid tree");
        ends += all.len();
    }
    let mut report = format!("reached {}\ndepth {}\n", counts.iter().sum::<usize>(), counts.len() - 1);
    report.extend(counts.iter().enumerate().map(|(level, count)| format!("level {level} {count}\n")));
    Ok(format!("{report}validated {} edges\nedges_per_second {:.0}\n", ends / 2, (ends / 2) as f64 / seconds).into())
}
