//! Reading a graph file on all PEs at once: an edge list, or a file of Matrix Market, KONECT, DIMACS or METIS.

mod foreign;
mod list;
mod metis;

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use lamellae::file::{Input, Verdict};
use lamellae::{Sum, World};
use list::{Format, Preamble, Step};

/// This bit is set in the ids of a two-sided graph's right side, whose numbers start again from 1.
pub const RIGHT: u64 = 1 << 63;

/// What a file says besides its edges.
#[derive(Debug)]
pub struct Declared {
    /// Its vertices, if it lists them. They need have no edge.
    pub vertices: Range<u64>,
    /// Whether each edge stands for its reverse too.
    pub is_symmetric: bool,
    /// Whether some ids have [`RIGHT`] added.
    pub is_two_sided: bool,
}

/// Passes this PE's share of the edges to `add`. Collective.
pub fn read(world: &World, path: &Path, mut add: impl FnMut(u64, u64) -> Result<()>) -> Result<Declared> {
    let (input, name, suffix) = (world.open_files([path])?, path.display(), suffix(path));
    if let Some(format) = foreign::by_suffix(&suffix) {
        bail!("{name}: {}", foreign::refusal(format));
    }
    let (input, format, skipped) = survey(world, path, input, ["graph", "metis", "chaco"].contains(&suffix.as_str()))?;
    if let Some(header) = format.metis {
        metis::read(world, path, input, header, skipped, &mut add)?;
        return Ok(Declared { vertices: 1..header.vertices + 1, is_symmetric: true, is_two_sided: false });
    }
    let (mut found, mut fields, mut odd) = (0, 0, 0);
    input.byte_lines(|line| {
        if let Some([from, to]) = format.edge(line)? {
            found += 1;
            if let Some((_, width)) = format.first {
                let here = list::count_fields(line);
                (fields, odd) = (fields + here, odd + u64::from(here != width));
            }
            add(from, to)?;
        }
        Ok(())
    })?;
    let [found, fields, odd] = world.all_reduce([found, fields, odd], Sum)?;
    let is_metis = odd > 0 && format.first.is_some_and(|(header, width)| header.fits(found - 1, fields - width));
    ensure!(
        !is_metis,
        "{name}: it looks like a METIS file; if it is one, end its name in `.graph`, and if not, give it a header line"
    );
    let declared =
        |vertices| Declared { vertices, is_symmetric: format.is_symmetric, is_two_sided: format.is_two_sided };
    let Some((size, entries)) = format.matrix else { return Ok(declared(0..0)) };
    // Some DIMACS files count an edge once and list it twice, and some do the opposite.
    let is_whole =
        found == entries || format.is_dimacs && format.is_symmetric && (found / 2 == entries || 2 * found == entries);
    let kind = if format.is_dimacs { "file" } else { "matrix" };
    ensure!(is_whole, "{name}:{skipped}: the {kind} declares {entries} entries but has {found}; is the file whole?");
    Ok(declared(1..size + 1))
}

/// The last part of a file's name, or the one before that of a compressor.
fn suffix(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.split('.').skip(1).filter(|part| !["gz", "bz2", "xz", "zst"].contains(part)).last().unwrap_or("").into()
}

/// Skips the lines before the first edge, and returns what they say and how many they are.
fn survey<'w>(world: &World, path: &Path, input: Input<'w>, is_metis: bool) -> Result<(Input<'w>, Format, u64)> {
    let (mut preamble, mut skipped, mut step) = (Preamble::new(is_metis), 0, Ok(Step::More));
    let input = input.skip_while(|line| -> Verdict<bool> {
        if step != Ok(Step::More) {
            return Ok(false);
        }
        step = preamble.feed(skipped + 1, line);
        let skips = matches!(step, Ok(Step::More | Step::Last));
        skipped += u64::from(skips);
        Ok(skips)
    })?;
    let outcome = step.and_then(|step| preamble.finish(step != Step::More)).map(|format| (format, skipped));
    let blame = |(number, reason)| anyhow!("{}:{number}: {reason}", path.display());
    let (format, skipped) = world.broadcast_value(0, Some(outcome))?.map_err(blame)?;
    Ok((input, format, skipped))
}
