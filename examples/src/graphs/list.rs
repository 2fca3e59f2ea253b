//! What the lines of a graph file mean, if each is one edge.

use serde::{Deserialize, Serialize};

use super::{RIGHT, foreign, metis};

/// At most this many lines of titles and column names come before the first edge.
const HEADINGS: usize = 5;

/// The names under which a header row may give the two ends of an edge.
const ENDS: [&[&str]; 2] = [&["source", "src", "from", "u"], &["target", "dst", "dest", "destination", "to", "v"]];

/// How to read the lines of edges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Format {
    /// The separator and the two columns, if a header says that they are not the first two.
    columns: Option<(u8, [usize; 2])>,
    /// The number of vertices and of entries that a Matrix Market or DIMACS file declares.
    pub(super) matrix: Option<(u64, u64)>,
    pub(super) metis: Option<metis::Header>,
    /// The first line but for comments, with its number of fields, if that could be a METIS header as well as an edge.
    pub(super) first: Option<(metis::Header, u64)>,
    pub(super) is_dimacs: bool,
    pub(super) is_symmetric: bool,
    pub(super) is_two_sided: bool,
}

/// Works out the format from the lines before the first edge.
#[derive(Default)]
pub(super) struct Preamble {
    format: Format,
    is_matrix: bool,
    is_metis: bool,
    /// The number of each heading's line.
    headings: Vec<u64>,
    /// How many fields the last heading has, and which of them are the ends.
    header: Option<(usize, [usize; 2])>,
    /// The same for the last comment that names the ends.
    commented: Option<(usize, [usize; 2])>,
    is_header_indented: bool,
}

/// What a line of the preamble turned out to be.
#[derive(PartialEq)]
pub(super) enum Step {
    More,
    /// The edges start with this line.
    Edge,
    /// The edges start after it.
    Last,
}

/// A line's number, and what is wrong with it.
pub(super) type Complaint = (u64, String);

impl Preamble {
    pub(super) fn new(is_metis: bool) -> Self {
        Self { is_metis, ..Self::default() }
    }

    pub(super) fn feed(&mut self, number: u64, line: &[u8]) -> Result<Step, Complaint> {
        let text = String::from_utf8_lossy(line).to_lowercase();
        let words: Vec<_> = text.split_whitespace().collect();
        if let [banner, kind @ ..] = &words[..]
            && matches!(*banner, "%%matrixmarket" | "%matrixmarket")
        {
            self.is_matrix = kind.starts_with(&["matrix", "coordinate"]);
            self.format.is_symmetric =
                kind.last().is_some_and(|word| word.ends_with("symmetric") || *word == "hermitian");
            let advice = "only a `matrix coordinate` file is a graph; save it as a sparse matrix";
            return if self.is_matrix { Ok(Step::More) } else { Err((number, advice.into())) };
        }
        if let (1, ["%", kind @ ("bip" | "sym"), ..] | [kind @ ("%bip" | "%sym"), ..]) = (number, &words[..]) {
            (self.format.is_symmetric, self.format.is_two_sided) = (true, kind.ends_with("bip"));
        }
        if is_empty(line) {
            // NumPy saves a header as a comment.
            let (_, fields) = split(line.trim_ascii_start().get(1..).unwrap_or_default());
            self.commented = find_ends(&fields).map(|ends| (fields.len(), ends)).or(self.commented);
            return Ok(Step::More);
        }
        if let Some(format) = foreign::by_words(&words) {
            return Err((number, foreign::refusal(format)));
        }
        match words[..] {
            ["c", ..] if !self.is_matrix => return Ok(Step::More),
            ["p", kind, vertices, edges]
                if !self.is_matrix
                    && let (Ok(vertices @ ..RIGHT), Ok(edges)) = (vertices.parse(), edges.parse()) =>
            {
                (self.format.is_dimacs, self.format.matrix) = (true, Some((vertices, edges)));
                self.format.is_symmetric = !["sp", "max", "min", "asn"].contains(&kind);
                return Ok(Step::Last);
            }
            _ if self.is_metis && !self.is_matrix => {
                self.format.metis = Some(metis::Header::parse(&words).map_err(|reason| (number, reason))?);
                return Ok(Step::Last);
            }
            _ => {}
        }
        if self.is_matrix {
            return match words.iter().map(|word| word.parse::<u64>()).collect::<Result<Vec<_>, _>>().as_deref() {
                Ok(&[rows, columns, entries]) if rows == columns && rows < u64::MAX => {
                    self.format.matrix = Some((rows, entries));
                    Ok(Step::Last)
                }
                Ok(&[rows, columns, _]) => {
                    Err((number, format!("a {rows} by {columns} matrix is no graph; it must be square")))
                }
                _ => Err((number, format!("expected the rows, columns and entries, but found {}", quote(line)))),
            };
        }
        // A line is a heading only if nothing about it suggests a damaged edge.
        let is_numeric =
            |field: &[u8]| field.first().is_some_and(|byte| byte.is_ascii_digit() || b"+-.".contains(byte));
        let (separator, fields) = split(line);
        let commented = self.commented.filter(|(names, _)| *names == fields.len());
        let (names, mut columns) = self.header.or(commented).unwrap_or((0, [0, 1]));
        // R quotes each row's name, and pandas prints its number. Neither gives that column a heading.
        let has_row_name = || match line {
            [b'"', name @ ..] => !name.get(fields[0].len() + 2..).is_some_and(|rest| rest.starts_with(b"\"")),
            _ => self.is_header_indented && fields[0] == b"0",
        };
        if names > 1 && fields.len() == names + 1 && has_row_name() {
            columns = columns.map(|column| column + 1);
        }
        // pandas numbers the columns that have no names.
        let is_numbered = self.header.is_none() && fields.starts_with(&[b"", b"0", b"1"]);
        let has_number = columns.iter().filter_map(|&column| fields.get(column)).any(|field| is_numeric(field));
        if !is_numbered && (is_numeric(line.trim_ascii_start()) || has_number) {
            self.format.columns = (columns[0].max(columns[1]) > 1).then_some((separator, columns));
            let may_be_metis = self.headings.is_empty() && !self.format.is_symmetric;
            self.format.first =
                metis::Header::parse(&words).ok().filter(|_| may_be_metis).zip(Some(words.len() as u64));
            return Ok(Step::Edge);
        }
        self.headings.push(number);
        if self.headings.len() > HEADINGS {
            return self.finish(false).map(|_| Step::More);
        }
        // pandas gives its row index an empty heading, and reads that back as `Unnamed: 0`.
        let indices = fields.iter().take_while(|name| name.is_empty() || name.starts_with(b"Unnamed: 0")).count();
        let first = if fields.get(indices + 1).is_some_and(|name| !name.is_empty()) { indices } else { 0 };
        self.header = Some((fields.len(), find_ends(&fields).unwrap_or([first, first + 1])));
        self.is_header_indented = separator == b' ' && line.starts_with(b"  ");
        Ok(Step::More)
    }

    /// The format, once the first edge has been `found`, or the file has ended without one.
    pub(super) fn finish(&self, found: bool) -> Result<Format, Complaint> {
        match self.headings.get(1) {
            _ if self.is_matrix && !found => Err((1, "the matrix has no line with its size".into())),
            Some(&number) if !found => {
                Err((number, "expected two vertex ids; they must be whole numbers, not names".into()))
            }
            _ => Ok(self.format),
        }
    }
}

/// The separator of a line of the preamble, and its fields.
fn split(line: &[u8]) -> (u8, Vec<&[u8]>) {
    let separator = [b'\t', b';', b','].into_iter().find(|separator| line.contains(separator)).unwrap_or(b' ');
    (separator, Fields { rest: Some(line), separator }.collect())
}

/// The columns whose names are those of the two ends, perhaps followed by `id` or `node`.
fn find_ends(fields: &[&[u8]]) -> Option<[usize; 2]> {
    let stem = |field: &[u8]| {
        let name = String::from_utf8_lossy(field).to_lowercase().replace(['_', ' ', '.'], "");
        name.trim_end_matches("id").trim_end_matches("node").to_owned()
    };
    let [from, to] = ENDS.map(|names| fields.iter().position(|field| names.contains(&stem(field).as_str())));
    Some([from?, to?])
}

impl Format {
    /// The edge on a line, or `None` if it is blank or a comment.
    #[inline]
    pub(super) fn edge(&self, line: &[u8]) -> Result<Option<[u64; 2]>, String> {
        // In DIMACS, `a` and `e` start an arc and an edge; `c`, `n` and `v` a comment or a vertex's data.
        let line = match if self.is_dimacs { line.trim_ascii_start() } else { &[] } {
            [b'a' | b'e', rest @ ..] => rest,
            [b'c' | b'n' | b'v', ..] => &[],
            _ => line,
        };
        if is_empty(line) {
            return Ok(None);
        }
        let ends = match self.columns {
            Some((separator, columns)) => columns.map(|column| Fields { rest: Some(line), separator }.nth(column)),
            None => {
                // Whatever follows the first id is the separator, so a comma in a later column does no harm.
                let line = line.trim_ascii_start();
                let after =
                    line.iter().position(|byte| b" \t,;".contains(byte)).map(|end| line[end..].trim_ascii_start());
                let separator = after.and_then(|after| after.first().copied()).filter(|byte| b",;".contains(byte));
                let mut fields = Fields { rest: Some(line), separator: separator.unwrap_or(b' ') };
                [fields.next(), fields.next()]
            }
        };
        let [Some(from), Some(to)] = ends else {
            return Err(format!("expected two vertex ids, but found {}", quote(line)));
        };
        let uncommented = to.split(|byte| b"#%".contains(byte)).next().unwrap_or(to).trim_ascii_end();
        match [self.vertex(from)?, self.vertex(uncommented)?] {
            ends if !self.is_two_sided => Ok(Some(ends)),
            [left @ ..RIGHT, right @ ..RIGHT] => Ok(Some([left, RIGHT + right])),
            _ => Err("the ids of a two-sided graph must be below 2^63".into()),
        }
    }

    #[inline]
    fn vertex(&self, field: &[u8]) -> Result<u64, String> {
        let id = digits(field).or_else(|| whole_float(field));
        let id =
            id.ok_or_else(|| format!("{} is not a vertex id, which is a whole number from 0 to 2^64-1", quote(field)))?;
        match self.matrix {
            Some((size, _)) if id == 0 || id > size => {
                Err(format!("{id} is outside the graph, whose vertices run from 1 to {size}"))
            }
            _ => Ok(id),
        }
    }
}

/// How many fields a line of an edge has between spaces.
#[inline]
pub(super) fn count_fields(line: &[u8]) -> u64 {
    let starts = line.iter().zip(line.iter().skip(1)).filter(|(before, byte)| **before <= b' ' && **byte > b' ');
    starts.count() as u64 + u64::from(line[0] > b' ')
}

/// Whether a line is a comment, or has nothing but separators, as a spreadsheet saves an empty row.
#[inline]
fn is_empty(line: &[u8]) -> bool {
    let first = line.iter().position(|byte| !b" \t\x0c\x1a,;\"".contains(byte));
    first.is_none_or(|at| b"#%".contains(&line[at]) && !line[..at].iter().any(|byte| b",;".contains(byte)))
}

#[inline]
pub(super) fn digits(field: &[u8]) -> Option<u64> {
    let add = |id: u64, byte: &u8| id.checked_mul(10)?.checked_add(char::from(*byte).to_digit(10)?.into());
    field.iter().try_fold(0, add).filter(|_| !field.is_empty())
}

/// An id that pandas (`7.0`) or NumPy (`7.000000000000000000e+00`) saved as a float. Any shorter exponent form has lost
/// digits, and `7.000` may mean seven thousand.
#[cold]
fn whole_float(field: &[u8]) -> Option<u64> {
    let is_exact = field.ends_with(b".0") || field.len() == 24 && field[20] == b'e';
    let value: f64 = str::from_utf8(field).ok().filter(|_| is_exact)?.parse().ok()?;
    (value.fract() == 0.0 && (0.0..(1u64 << 53) as f64).contains(&value)).then_some(value as u64)
}

#[cold]
pub(super) fn quote(text: &[u8]) -> String {
    let start = String::from_utf8_lossy(&text[..text.len().min(60)]);
    format!("{:?}{}", start.trim(), if text.len() > 60 { "..." } else { "" })
}

/// The fields of a line, without their padding and quotes. A space as the separator stands for any run of blanks.
struct Fields<'a> {
    rest: Option<&'a [u8]>,
    separator: u8,
}

impl<'a> Iterator for Fields<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let (mut rest, separator, mut is_quoted) = (self.rest?, self.separator, false);
        if separator == b' ' {
            rest = Some(rest.trim_ascii_start()).filter(|rest| !rest.is_empty())?;
        }
        let end = rest.iter().position(|&byte| {
            is_quoted ^= byte == b'"';
            !is_quoted && (byte == separator || separator == b' ' && byte == b'\t')
        });
        self.rest = end.map(|end| &rest[end + 1..]);
        Some(match rest[..end.unwrap_or(rest.len())].trim_ascii() {
            [b'"', inside @ .., b'"'] => inside.trim_ascii(),
            field => field,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_gives_its_edge_or_says_what_is_wrong() {
        let edge = |line: &str| Format::default().edge(line.as_bytes());
        for line in [
            "1 2",
            " 1\t 2 ",
            "1,2",
            "1 , 2",
            "1;2;0,5",
            "1 2 0,5",
            "\"1\",\"2\"",
            "1 2#x",
            "1,2 % x",
            "001 2.0",
            "1 2 {'a': 1, 'b': 2}",
            "1.000000000000000000e+00 2",
        ] {
            assert_eq!(edge(line), Ok(Some([1, 2])), "{line}");
        }
        for line in ["", " \t", ",,", "\"\";\"\"", "# 1 2", "  % 1 2", "\"# a, b\""] {
            assert_eq!(edge(line), Ok(None), "{line}");
        }
        for line in [
            "1",
            "1,",
            "1,,2",
            ",1,2",
            "1 x",
            "-1 2",
            "1.5 2",
            "1.000 2",
            "1,000;2",
            "\"1,000\",2",
            "1.23457E+11 2",
            "18446744073709551616 1",
            "1 #2",
            "1 2x",
        ] {
            assert!(edge(line).is_err(), "{line}");
        }
    }

    /// `TEST_FUZZ=N` makes it run N times as long.
    #[test]
    fn damaged_lines_never_panic_or_invent_an_id() {
        let pieces =
            ["1", "23", "0", " ", "\t", ",", ";", "\"", "#", "%", ".0", "e+00", "-", "source", "to", "\u{e9}", "\0"];
        let pieces = [&pieces[..], &["18446744073709551615", "%%MatrixMarket matrix coordinate", "9 9 9"]].concat();
        for seed in 0..20_000 * std::env::var("TEST_FUZZ").map_or(1, |factor| factor.parse().unwrap()) {
            let (mut random, mut preamble) = (fastrand::Rng::with_seed(seed), Preamble::default());
            for number in 1..5 {
                let line: String = (0..random.usize(..8)).map(|_| pieces[random.usize(..pieces.len())]).collect();
                let found = preamble.feed(number, line.as_bytes()).is_ok();
                if let Ok(Ok(Some(ends))) = preamble.finish(found).map(|format| format.edge(line.as_bytes())) {
                    assert!(
                        ends.iter().all(|id| line.contains(&id.to_string())),
                        "seed {seed}: {line:?} gave {ends:?}"
                    );
                }
            }
        }
    }
}
