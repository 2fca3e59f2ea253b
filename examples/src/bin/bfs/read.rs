//! Reading a graph file on all PEs at once.
//!
//! PE 0 reads the preamble. In a plain file, each PE then takes the lines that start in its share of the bytes. A gzipped
//! or UTF-16 file can only be read from its start, so every PE unpacks it, and parses every Pth line. A pipe is PE 0's.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use lamellae::World;
use serde::{Deserialize, Serialize};

use crate::format::{Complaint, Format, Preamble, Step};
use crate::graph::EdgeList;
use crate::progress::Progress;

const BUFFER: usize = 1 << 18;

/// A file with a longer line is not text, and need not be held in memory to find that out.
const LONGEST_LINE: usize = 16 << 20;

const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";

/// Lines that end in LF, CRLF or CR.
struct Lines {
    reader: BufReader<Box<dyn Read>>,
    line: Vec<u8>,
    /// Bytes and lines that have been read.
    position: u64,
    count: u64,
}

impl Lines {
    fn new(reader: Box<dyn Read>, position: u64) -> Self {
        Self { reader: BufReader::with_capacity(BUFFER, reader), line: Vec::new(), position, count: 0 }
    }

    /// Reads the next line into `self.line`, and returns whether there was one.
    fn advance(&mut self) -> io::Result<bool> {
        self.line.clear();
        let ending = loop {
            let bytes = self.reader.fill_buf()?;
            let len = memchr::memchr2(b'\n', b'\r', bytes).unwrap_or(bytes.len());
            let ending = bytes.get(len).copied();
            self.line.extend_from_slice(&bytes[..len]);
            self.consume(len + usize::from(ending.is_some()));
            if self.line.len() > LONGEST_LINE {
                return Err(io::Error::other("a line is over 16 MiB long, so this is no graph file"));
            }
            if ending.is_some() || len == 0 {
                break ending;
            }
        };
        if ending == Some(b'\r') && self.reader.fill_buf()?.first() == Some(&b'\n') {
            self.consume(1);
        }
        let is_line = ending.is_some() || !self.line.is_empty();
        self.count += u64::from(is_line);
        Ok(is_line)
    }

    fn consume(&mut self, len: usize) {
        self.reader.consume(len);
        self.position += len as u64;
    }
}

/// The first bytes of a reader, and a reader that still starts with them.
fn peek(mut reader: impl Read + 'static) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut head = Vec::new();
    reader.by_ref().take(UTF8_MARK.len() as u64).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(io::Cursor::new(head).chain(reader))))
}

/// The lines of a file from its start, and whether their positions are those in the file.
fn open(file: File) -> io::Result<(Lines, bool)> {
    let (head, reader) = peek(file)?;
    let is_zipped = head.starts_with(b"\x1f\x8b");
    let (head, reader) = if is_zipped { peek(MultiGzDecoder::new(reader))? } else { (head, reader) };
    let is_utf16 = head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff");
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader);
    Ok((Lines::new(Box::new(text), if head == UTF8_MARK { head.len() as u64 } else { 0 }), !is_zipped && !is_utf16))
}

/// How the PEs share the lines of edges.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Sharing {
    Bytes { start: u64, end: u64 },
    InTurn,
    NotAtAll,
}

/// What PE 0 learns from the preamble, which has `skipped` lines.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Plan {
    format: Format,
    skipped: u64,
    sharing: Sharing,
}

/// Reads the preamble. The lines that it returns may be at the first edge already.
fn survey(path: &Path) -> io::Result<Result<(Plan, Lines), Complaint>> {
    let file = File::open(path)?;
    let (metadata, mut preamble) = (file.metadata()?, Preamble::default());
    let (mut lines, is_plain) = open(file)?;
    let (found, start, skipped) = loop {
        let (start, skipped) = (lines.position, lines.count);
        if !lines.advance()? {
            break (false, start, skipped);
        }
        match preamble.feed(lines.count, &lines.line) {
            Ok(Step::More) => {}
            Ok(Step::Edge) => break (true, start, skipped),
            Ok(Step::Last) => break (true, lines.position, lines.count),
            Err(complaint) => return Ok(Err(complaint)),
        }
    };
    // Standard input may be a file, but only PE 0 has it.
    let is_shared =
        metadata.is_file() && !["/dev/stdin", "/dev/fd", "/proc/self"].iter().any(|own| path.starts_with(own));
    let sharing = match is_shared {
        true if is_plain => Sharing::Bytes { start, end: metadata.len().max(start) },
        true => Sharing::InTurn,
        false => Sharing::NotAtAll,
    };
    Ok(preamble.finish(found).map(|format| (Plan { format, skipped, sharing }, lines)))
}

/// What one PE made of its share.
#[derive(Default, Serialize, Deserialize)]
struct Tally {
    lines: u64,
    edges: u64,
    complaint: Option<Complaint>,
}

fn read_share(
    world: &World,
    path: &Path,
    plan: Plan,
    surveyed: Option<Lines>,
    edges: &mut EdgeList,
    progress: &Progress,
) -> Result<Tally> {
    let (me, pes, mut tally) = (world.my_pe() as u64, world.num_pes() as u64, Tally::default());
    let (mut lines, bytes, skipped): (_, Range<u64>, _) = match (plan.sharing, surveyed) {
        (Sharing::Bytes { start, end }, _) => {
            let [from, to] =
                [me, me + 1].map(|pe| start + (u128::from(end - start) * u128::from(pe) / u128::from(pes)) as u64);
            // A line that is under way at `from` belongs to the PE before, so look one byte back and pass over one line.
            let (mut file, back) = (File::open(path)?, u64::from(from > start));
            let position = file.seek(SeekFrom::Start(from - back))?;
            let mut lines = Lines::new(Box::new(file), position);
            (0..back).try_for_each(|_| lines.advance().map(drop))?;
            (Lines { count: 0, ..lines }, from..to, 0)
        }
        (_, Some(lines)) => (lines, 0..u64::MAX, plan.skipped),
        (Sharing::InTurn, None) => (open(File::open(path)?)?.0, 0..u64::MAX, plan.skipped),
        (Sharing::NotAtAll, None) => return Ok(tally),
    };
    let (stage, total) =
        (format!("reading {}", path.display()), Some(bytes.end - bytes.start).filter(|&len| len < u64::MAX));
    let mut is_at_edge = lines.count > skipped;
    while std::mem::take(&mut is_at_edge) || lines.position < bytes.end && lines.advance()? {
        if lines.count % 4096 == 0 {
            progress.show(&stage, lines.position - bytes.start, total);
        }
        if lines.count <= skipped || plan.sharing == Sharing::InTurn && lines.count % pes != me {
            continue;
        }
        match plan.format.edge(&lines.line) {
            Ok(Some([from, to])) => edges.add(from, to).map(|()| tally.edges += 1)?,
            Ok(None) => {}
            Err(reason) => {
                tally.complaint = Some((lines.count, reason));
                break;
            }
        }
    }
    Ok(Tally { lines: lines.count, ..tally })
}

/// Adds this PE's share of the edges to `edges`, and returns the vertices that the file declares. Collective.
pub fn read(world: &World, path: &Path, edges: &mut EdgeList, progress: &Progress) -> Result<Range<u64>> {
    let (name, cannot) = (path.display(), || format!("cannot read {}", path.display()));
    let blame = |(number, reason): Complaint| anyhow!("{name}:{number}: {reason}");
    let surveyed = (world.my_pe() == 0).then(|| survey(path).with_context(cannot)?.map_err(blame)).transpose()?;
    let (plan, lines) = surveyed.unzip();
    let plan = world.broadcast_value(0, plan)?;
    let mut tallies =
        world.all_gather_value(read_share(world, path, plan, lines, edges, progress).with_context(cannot)?)?;
    // A PE that started in the middle of the file numbered its lines from there.
    if let Sharing::Bytes { .. } = plan.sharing {
        let mut before = plan.skipped;
        for tally in &mut tallies {
            tally.complaint.iter_mut().for_each(|(number, _)| *number += before);
            before += tally.lines;
        }
    }
    let found: u64 = tallies.iter().map(|tally| tally.edges).sum();
    if let Some(first) = tallies.into_iter().filter_map(|tally| tally.complaint).min() {
        bail!(blame(first));
    }
    let Some((size, entries)) = plan.format.matrix else { return Ok(0..0) };
    ensure!(
        found == entries,
        "{name}:{}: the matrix declares {entries} entries but has {found}; is the file whole?",
        plan.skipped
    );
    Ok(1..size + 1)
}
