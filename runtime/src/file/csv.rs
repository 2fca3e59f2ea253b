//! Reading CSV into serde structs.

use std::io::Read;

use csv::{ErrorKind, Reader, ReaderBuilder, StringRecord};
use serde::de::DeserializeOwned;

use super::columns::Columns;
use super::cut::{Rule, lines};
use super::input::{Complaint, Input, NOT_UTF8, Survey, Verdict, describe};
use crate::Result;

/// The later are the less likely to be part of a column's name.
const DELIMITERS: [u8; 4] = *b"|,;\t";

/// Reads `header`, and returns its names and a reader of `text`. The empty line in front keeps it from taking the first
/// character for a byte-order mark, since the file's own is gone already.
fn reader<'a>(delimiter: u8, header: &'a [u8], text: &'a [u8]) -> (StringRecord, Reader<impl Read + 'a>) {
    let all = b"\n".chain(header).chain(text);
    let mut reader = ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(all);
    let mut names = reader.records().next().and_then(Result::ok).unwrap_or_default();
    names.trim();
    (names, reader)
}

/// Where the last record of `text` starts, if it leaves a quote open.
fn unclosed(delimiter: u8, text: &[u8]) -> Option<usize> {
    let mut is_quoted = false;
    let starts = memchr::memchr(b'"', text).map(|_| lines(text)).into_iter().flatten();
    starts
        .filter(|(_, line)| Rule::Unquoted(delimiter).starts(line, &mut is_quoted))
        .last()
        .filter(|_| is_quoted)
        .map(|(at, _)| at)
}

/// The delimiter that gives `header` most of the `columns`. Among equals it is a tab if there is one, or else the one that gives
/// most fields. A whole header that cannot be one for those columns is an error.
fn judge_header(header: &[u8], columns: Columns) -> Verdict<u8> {
    let wanted = if let Columns::Named(names) = columns { names } else { &[] };
    let matches = |names: &StringRecord| names.iter().filter(|name| wanted.contains(name)).count();
    let candidates = DELIMITERS.into_iter().filter(|delimiter| *delimiter == b',' || header.contains(delimiter));
    let merit = |(delimiter, names): &(u8, StringRecord)| match names.len() {
        ..2 => (matches(names), usize::from(*delimiter == b','), 0),
        fields => (matches(names), 2 + usize::from(*delimiter == b'\t'), fields),
    };
    let readings = candidates.map(|delimiter| (delimiter, reader(delimiter, header, &[]).0));
    let (delimiter, names) = readings.max_by_key(merit).expect("a comma is a candidate");
    let is_number = |name: &str| name.contains(|it: char| it.is_ascii_digit()) && name.parse::<f64>().is_ok();
    match columns {
        _ if unclosed(delimiter, header).is_some() => Ok(delimiter),
        Columns::Named([_, ..]) if matches(&names) == 0 => {
            Err(format!("the header has {:?}, and none of the columns {wanted:?}", Vec::from_iter(&names)).into())
        }
        Columns::InOrder if names.iter().all(is_number) => {
            Err("it has only numbers, and so seems to be no header; name the columns, or read the file with `lines`"
                .into())
        }
        _ => Ok(delimiter),
    }
}

/// Adds a line to the header, unless that is whole. `last` is the one before, which the next file is likely to have too.
fn take_header(
    Survey { header: (delimiter, header), .. }: &mut Survey,
    (line, len): (&[u8], usize),
    columns: Columns,
    last: &mut (u8, Vec<u8>),
) -> Verdict<bool> {
    if !header.is_empty() && unclosed(*delimiter, header).is_none() {
        return Ok(false);
    }
    let is_excels_hint = matches!(line[..len], [b's', b'e', b'p', b'=', _]);
    if !header.is_empty() || !is_excels_hint && line[..len].iter().any(|byte| !b" \"|\t;,".contains(byte)) {
        header.extend_from_slice(str::from_utf8(line).map_err(|_| NOT_UTF8)?.as_bytes());
        if last.1 != *header {
            *last = (judge_header(header, columns)?, header.clone());
        }
        *delimiter = last.0;
    }
    if header.len() > 16 << 20 { Err("the header has a quote that is never closed".into()) } else { Ok(true) }
}

/// Why `row` is no value, in words that name the column.
#[cold]
fn explain(error: &csv::Error, names: &StringRecord, row: &StringRecord) -> String {
    let ErrorKind::Deserialize { err, .. } = error.kind() else { return error.to_string() };
    match err.field().and_then(|at| names.get(at as usize).zip(row.get(at as usize))) {
        Some((name, value)) => format!("column `{name}` has {value:?}: {}", err.kind()),
        None => format!("{}; the header has {:?}", err.kind(), Vec::from_iter(names)),
    }
}

/// What became of a row: the error is that of decoding it.
type Row<'a> = &'a mut dyn FnMut(&StringRecord, &StringRecord) -> Result<Verdict, csv::Error>;

fn read_chunk(
    Survey { header: (delimiter, header), .. }: &Survey,
    chunk: &[u8],
    visit: Row<'_>,
) -> Result<(), Complaint> {
    let (open, mut row) = (unclosed(*delimiter, chunk), StringRecord::new());
    let (names, mut reader) = reader(*delimiter, header, &chunk[..open.unwrap_or(chunk.len())]);
    loop {
        let at = (reader.position().byte() as usize).saturating_sub(1 + header.len());
        let complain = |cause| (at + chunk[at..].iter().take_while(|byte| b"\r\n".contains(byte)).count(), cause);
        if !reader.read_record(&mut row).map_err(|_| complain(NOT_UTF8.into()))? {
            return open.map_or(Ok(()), |at| Err((at, "a quote is never closed".into())));
        }
        let outcome = match row.len() == names.len() {
            true => visit(&row, &names).map_err(|error| explain(&error, &names, &row)),
            false => Err(format!(
                "it has {} fields, and the header {:?} has {}",
                row.len(),
                Vec::from_iter(&names),
                names.len()
            )),
        };
        match outcome {
            Ok(verdict) => verdict.map_err(|error| complain(describe(&*error)))?,
            // A spreadsheet saves an empty row as its delimiters.
            Err(_) if row.as_slice().trim_matches([' ', '\t', '\x1a']).is_empty() => {}
            Err(cause) => return Err(complain(cause)),
        }
    }
}

impl Input<'_> {
    /// Reads the files as CSV, and calls `visit` on each of this PE's rows. Quoted fields may span lines.
    ///
    /// Each file starts with a header, whose names are those of `T`'s fields, in any order; use
    /// [`skip_while`](Self::skip_while) for a title above it. Its delimiter may be a comma, a semicolon, a tab or a bar. A
    /// row of empty fields is passed over unless it makes a `T`. A header that names none of `T`'s fields is an error, and
    /// so is one of numbers alone if `T` is a tuple, an array or a vector.
    #[track_caller]
    pub fn csv<T: DeserializeOwned>(self, mut visit: impl FnMut(T) -> Verdict) -> Result<()> {
        self.read_rows(Columns::of::<T>(), &mut |row, names| row.deserialize(Some(names)).map(&mut visit))
    }

    #[track_caller]
    fn read_rows(mut self, columns: Columns, visit: Row<'_>) -> Result<()> {
        self.begin("csv")?;
        let mut last = Default::default();
        self.skip(&mut |survey, line, len| take_header(survey, (line, len), columns, &mut last))?;
        let is_open = |survey: &Survey| unclosed(survey.header.0, &survey.header.1).is_some();
        if let Some(file) = self.surveys.iter().position(is_open) {
            return Err(super::blame(&self.paths[file])("the header has a quote that is never closed"));
        }
        self.read(&|survey| Rule::Unquoted(survey.header.0), false, &mut |survey, chunk, _| {
            read_chunk(survey, chunk, visit)
        })
    }
}
