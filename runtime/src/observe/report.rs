//! The report of `LAMELLAE_STATS`. Its size does not grow with the job's.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

use lamellae_core::Pe;
use serde::{Deserialize, Serialize};

use super::tally::{Sizes, Total};
use super::{Flows, Kind, Tally};

/// The most rows and columns of the matrix. With more PEs, each stands for several.
const SIDE: usize = 16;

/// How many of the pairs with the most traffic are named, and the most names in a table.
const PAIRS: usize = 5;
const NAMES: usize = 12;

/// The kinds of [`Flows`], and then direct accesses.
const OPERATIONS: [&str; 6] =
    ["puts", "gets", "atomics", "messages and replies", "messages of collectives", "array accesses in place"];
const BATCHES: [&str; 3] = ["messages per frame", "bytes per frame", "requests per array batch"];
const HEAPS: [&str; 3] = ["symmetric", "one-sided", "large messages"];

/// What one PE adds to the report.
#[derive(Serialize, Deserialize)]
pub(crate) struct Share {
    operations: [[u64; 2]; OPERATIONS.len()],
    totals: Vec<(Kind, String, Total)>,
    sizes: [Sizes; BATCHES.len()],
    /// The size of each pool.
    heaps: [Vec<usize>; HEAPS.len()],
    /// Bytes to each group of PEs, and to the PEs that got the most.
    row: Vec<u64>,
    heaviest: Vec<(u64, Pe)>,
}

impl Share {
    /// `traffic` has an entry for each PE.
    pub(crate) fn new(tally: Tally, traffic: &[Flows<u64>], heaps: [Vec<usize>; HEAPS.len()]) -> Self {
        let (mut operations, mut bytes) = ([[0; 2]; OPERATIONS.len()], vec![0; traffic.len()]);
        for (pe, flows) in traffic.iter().enumerate() {
            for (sum, flow) in operations.iter_mut().zip(flows.iter().chain([&tally.direct[pe]])) {
                *sum = [sum[0] + flow[0], sum[1] + flow[1]];
                bytes[pe] += flow[1];
            }
        }
        let row = bytes.chunks(bytes.len().div_ceil(SIDE)).map(|group| group.iter().sum()).collect();
        let mut heaviest: Vec<_> = bytes.into_iter().zip(0..).filter(|&(bytes, _)| bytes > 0).collect();
        heaviest.sort_by_key(|&(bytes, _)| Reverse(bytes));
        heaviest.truncate(PAIRS);
        let totals = tally.totals.into_iter().map(|((kind, name), total)| (kind, name.into(), total)).collect();
        Self { operations, totals, sizes: tally.sizes, heaps, row, heaviest }
    }
}

/// A sum over the PEs, and the first PE with the largest part.
#[derive(Clone, Copy, Default)]
struct Spread {
    sum: u64,
    most: u64,
    pe: Pe,
}

impl Spread {
    fn add(&mut self, pe: Pe, part: u64) {
        self.sum += part;
        if part > self.most {
            (self.most, self.pe) = (part, pe);
        }
    }

    fn peak(self, show: impl Fn(u64) -> String) -> String {
        if self.most == 0 { "-".into() } else { format!("{} on PE {}", show(self.most), self.pe) }
    }
}

/// Each pair of spreads is a count, and then bytes or nanoseconds.
#[derive(Default)]
pub(crate) struct Report {
    title: String,
    pes: usize,
    operations: [[Spread; 2]; OPERATIONS.len()],
    totals: BTreeMap<(Kind, String), [Spread; 2]>,
    sizes: [Sizes; BATCHES.len()],
    heaps: [[Spread; 2]; HEAPS.len()],
    matrix: [[u64; SIDE]; SIDE],
    heaviest: Vec<(Reverse<u64>, Pe, Pe)>,
}

impl Report {
    pub(crate) fn new(pes: usize, backend: &str, time: Duration) -> Self {
        let title = format!("statistics of {pes} PE(s) over {backend}, after {:.3} s", time.as_secs_f64());
        Self { title, pes, ..Self::default() }
    }

    pub(crate) fn add(&mut self, pe: Pe, share: Share) {
        let add = |sums: &mut [Spread; 2], parts: [u64; 2]| (0..2).for_each(|at| sums[at].add(pe, parts[at]));
        self.operations.iter_mut().zip(share.operations).for_each(|(sums, parts)| add(sums, parts));
        for (kind, name, total) in share.totals {
            add(self.totals.entry((kind, name)).or_default(), [total.count, total.nanos]);
        }
        self.sizes.iter_mut().zip(&share.sizes).for_each(|(sizes, more)| sizes.merge(more));
        for (sums, pools) in self.heaps.iter_mut().zip(share.heaps) {
            add(sums, [pools.len() as u64, pools.iter().sum::<usize>() as u64]);
        }
        self.matrix[pe / self.pes.div_ceil(SIDE)].iter_mut().zip(share.row).for_each(|(sum, bytes)| *sum += bytes);
        self.heaviest.extend(share.heaviest.into_iter().map(|(bytes, to)| (Reverse(bytes), pe, to)));
        self.heaviest.sort_unstable();
        self.heaviest.truncate(PAIRS);
    }

    fn write_totals(&self, f: &mut fmt::Formatter<'_>, kind: Kind, [title, unit]: [&str; 2]) -> fmt::Result {
        let mut rows: Vec<_> = self.totals.iter().filter(|((of, _), _)| *of == kind).collect();
        rows.sort_by_key(|(_, [_, time])| Reverse(time.sum));
        let seconds = |nanos| format!("{:.6}", nanos as f64 / 1e9);
        if !rows.is_empty() {
            heading(f, title, [&unit, &"seconds", &"most seconds"])?;
        }
        let rest = rows.split_off(rows.len().min(NAMES));
        for ((_, name), [count, time]) in rows {
            row(f, name, [&count.sum, &seconds(time.sum), &time.peak(seconds)])?;
        }
        let [count, time] = [0, 1].map(|at| rest.iter().map(|(_, sums)| sums[at].sum).sum::<u64>());
        if rest.is_empty() { Ok(()) } else { row(f, &format!("{} others", rest.len()), [&count, &seconds(time), &"-"]) }
    }

    fn write_matrix(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let group = self.pes.div_ceil(SIDE);
        let side = self.pes.div_ceil(group);
        let grouping = if group == 1 { String::new() } else { format!(", in groups of {group} PEs") };
        write!(f, "\nBytes, by the PE that asked (row) and its peer (column){grouping}\n{:7}", "")?;
        (0..side).try_for_each(|column| write!(f, "{:>7}", column * group))?;
        for (index, row) in self.matrix[..side].iter().enumerate() {
            write!(f, "\n{:>7}", index * group)?;
            row[..side].iter().try_for_each(|&bytes| write!(f, "{:>7}", brief(bytes)))?;
        }
        let pair = |&(Reverse(bytes), from, to): &_| format!("{from} to {to}: {}", brief(bytes));
        let pairs: Vec<_> = self.heaviest.iter().map(pair).collect();
        if group > 1 && !pairs.is_empty() { writeln!(f, "\nHeaviest pairs: {}", pairs.join("; ")) } else { writeln!(f) }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.title)?;
        heading(f, "Operations", [&"count", &"bytes", &"most bytes"])?;
        for (name, [count, bytes]) in OPERATIONS.iter().zip(self.operations) {
            row(f, name, [&count.sum, &bytes.sum, &bytes.peak(brief)])?;
        }
        heading(f, "Batches", [&"count", &"mean", &"largest"])?;
        for (name, sizes) in BATCHES.iter().zip(&self.sizes) {
            let count: u64 = sizes.counts.values().sum();
            row(f, name, [&count, &format!("{:.1}", sizes.sum as f64 / count.max(1) as f64), &sizes.largest])?;
            let common = sizes.counts.iter().map(|(&size, part)| (size, part * 100 / count));
            let common: Vec<_> = common
                .filter(|&(_, percent)| percent >= 5)
                .map(|(size, percent)| format!("{percent}% up to {}", brief(size)))
                .collect();
            if !common.is_empty() {
                writeln!(f, "    {}", common.join(", "))?;
            }
        }
        self.write_totals(f, Kind::Collective, ["Collectives", "calls"])?;
        self.write_totals(f, Kind::Handler, ["Handlers", "messages"])?;
        self.write_totals(f, Kind::Wait, ["Waits", "count"])?;
        heading(f, "Heaps", [&"pools", &"bytes", &"most bytes"])?;
        for (name, [pools, bytes]) in HEAPS.iter().zip(self.heaps) {
            row(f, name, [&pools.sum, &bytes.sum, &bytes.peak(brief)])?;
        }
        self.write_matrix(f)
    }
}

fn heading(f: &mut fmt::Formatter<'_>, title: &str, [a, b, c]: [&dyn Display; 3]) -> fmt::Result {
    writeln!(f, "\n{title:<30} {a:>14} {b:>16} {c:>20}")
}

/// A long name gets a line of its own.
fn row(f: &mut fmt::Formatter<'_>, name: &str, [a, b, c]: [&dyn Display; 3]) -> fmt::Result {
    let name = if name.len() > 28 { format!("{name}\n{:30}", "") } else { format!("{name:<28}") };
    writeln!(f, "  {name} {a:>14} {b:>16} {c:>20}")
}

/// At most five characters, with K, M, G and so on for powers of 1,024.
fn brief(number: u64) -> String {
    let power = number.max(1).ilog2() / 10;
    let (scaled, unit) = (number as f64 / (1u64 << (10 * power)) as f64, ["", "K", "M", "G", "T", "P", "E"]);
    format!("{scaled:.*}{}", usize::from(scaled < 9.95 && scaled.fract() > 0.0), unit[power as usize])
}
