//! METIS files. After the header, each line that is no comment lists the neighbours of the next vertex.

use std::path::Path;

use anyhow::{Result, ensure};
use lamellae::file::Input;
use lamellae::{Max, Sum, World};
use serde::{Deserialize, Serialize};

use super::list::{digits, quote};

const ADVICE: &str = "if it is an edge list, end its name in `.txt`";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Header {
    pub(super) vertices: u64,
    edges: u64,
    /// How many sizes and weights start each line, and how many fields a neighbour takes.
    leading: usize,
    stride: usize,
}

impl Header {
    /// The third number's digits say whether there are vertex sizes, vertex weights and edge weights.
    pub(super) fn parse(words: &[&str]) -> Result<Self, String> {
        let numbers: Option<Vec<u64>> = words.iter().map(|word| word.parse().ok()).collect();
        let (vertices, edges, flags, weights) = match numbers.as_deref() {
            Some(&[vertices, edges]) => (vertices, edges, 0, 1),
            Some(&[vertices, edges, flags]) => (vertices, edges, flags, 1),
            Some(&[vertices, edges, flags, weights @ ..1000]) => (vertices, edges, flags, weights.max(1)),
            _ => (0, 0, 2, 0),
        };
        if vertices == u64::MAX || ![0, 1, 10, 11, 100, 101, 110, 111].contains(&flags) {
            return Err(format!("expected a METIS header, which has the numbers of vertices and edges; {ADVICE}"));
        }
        Ok(Self {
            vertices,
            edges,
            leading: (flags / 100 + flags / 10 % 10 * weights) as usize,
            stride: 1 + flags as usize % 10,
        })
    }

    /// Whether so many lines that are not blank, with so many fields, could follow this header.
    pub(super) fn fits(&self, lines: u64, fields: u64) -> bool {
        let neighbours = self.edges.wrapping_mul(2 * self.stride as u64);
        lines <= self.vertices && fields == neighbours.wrapping_add(lines * self.leading as u64)
    }
}

pub(super) fn read(
    world: &World,
    path: &Path,
    input: Input<'_>,
    header: Header,
    skipped: u64,
    add: &mut dyn FnMut(u64, u64) -> Result<()>,
) -> Result<()> {
    // Which vertex a line is for depends on the comments that other PEs find.
    let (mut arcs, mut comments, Header { vertices, edges, .. }) = (Vec::new(), Vec::new(), header);
    input.numbered_lines(|number, line| {
        if line.trim_ascii_start().starts_with(b"%") {
            comments.push(number);
            return Ok(());
        }
        let fields = line.split(|byte| byte.is_ascii_whitespace() || *byte == 0x1a).filter(|field| !field.is_empty());
        for field in fields.skip(header.leading).step_by(header.stride) {
            let complaint = || {
                format!("{} is no vertex of a METIS file, whose header says 1 to {vertices}; {ADVICE}", quote(field))
            };
            arcs.push([number, digits(field).filter(|id| (1..=vertices).contains(id)).ok_or_else(complaint)?]);
        }
        Ok(())
    })?;
    let mut comments = world.all_gather_varying(&comments)?.concat();
    comments.sort_unstable();
    arcs.iter_mut().for_each(|[from, _]| *from -= skipped + comments.partition_point(|comment| comment < from) as u64);
    // Each edge is listed from both of its ends, so these cancel.
    let skew = arcs
        .iter()
        .fold(0u64, |sum, &[from, to]| sum.wrapping_add(from.wrapping_sub(to).wrapping_mul(from.wrapping_mul(to) | 1)));
    let (last, [found, skew]) = (
        world.all_reduce(arcs.iter().map(|arc| arc[0]).fold(0, u64::max), Max)?,
        world.all_reduce([arcs.len() as u64, skew], Sum)?,
    );
    ensure!(
        last <= vertices && Some(found) == edges.checked_mul(2) && skew == 0,
        "{}:{skipped}: a METIS file lists each of its {edges} edges from both ends, but this has {found} neighbours of {last} vertices that do not pair up; is it whole? And {ADVICE}",
        path.display()
    );
    arcs.into_iter().filter(|[from, to]| from <= to).try_for_each(|[from, to]| add(from, to))
}
