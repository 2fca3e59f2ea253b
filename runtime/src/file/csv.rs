//! Reading CSV into serde structs.

use std::io::Read;

use csv::{ByteRecord, ErrorKind, Reader, ReaderBuilder, StringRecord};
use serde::de::DeserializeOwned;

use super::cut::{Rule, lines};
use super::input::{Complaint, Input, NOT_UTF8, Survey, Verdict, describe};
use crate::Result;

/// The later are the less likely to be part of a column's name.
const DELIMITERS: [u8; 4] = *b"|,;\t";

/// It starts one byte early, so that it never drops a byte-order mark just because a PE's share starts there.
fn reader(delimiter: u8, text: &[u8]) -> Reader<impl Read> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(b"\n".chain(text))
}

fn first_record(delimiter: u8, text: &[u8]) -> ByteRecord {
    reader(delimiter, text).byte_records().next().and_then(Result::ok).unwrap_or_default()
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

/// Adds a line to the header, unless that is whole. Its delimiter is a tab if it has one, or else the one that gives it most
/// fields.
fn take_header(Survey { header: (delimiter, header), .. }: &mut Survey, line: &[u8], len: usize) -> Verdict<bool> {
    if !header.is_empty() && unclosed(*delimiter, header).is_none() {
        return Ok(false);
    }
    let is_excels_hint = matches!(line[..len], [b's', b'e', b'p', b'=', _]);
    if !header.is_empty() || !is_excels_hint && line[..len].iter().any(|byte| !b" \"|\t;,".contains(byte)) {
        header.extend_from_slice(str::from_utf8(line).map_err(|_| NOT_UTF8)?.as_bytes());
        let merit = |&delimiter: &u8| match first_record(delimiter, header).len() {
            ..2 => (usize::from(delimiter == b','), 0),
            fields => (2 + usize::from(delimiter == b'\t'), fields),
        };
        *delimiter = DELIMITERS.into_iter().max_by_key(merit).unwrap_or(b',');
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
    let mut names = StringRecord::from_byte_record_lossy(first_record(*delimiter, header));
    names.trim();
    let open = unclosed(*delimiter, chunk);
    let (mut reader, mut row) = (reader(*delimiter, &chunk[..open.unwrap_or(chunk.len())]), StringRecord::new());
    loop {
        let at = (reader.position().byte() as usize).saturating_sub(1);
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
    /// row of empty fields is passed over unless it makes a `T`.
    #[track_caller]
    pub fn csv<T: DeserializeOwned>(self, mut visit: impl FnMut(T) -> Verdict) -> Result<()> {
        self.read_rows(&mut |row, names| row.deserialize(Some(names)).map(&mut visit))
    }

    #[track_caller]
    fn read_rows(mut self, visit: Row<'_>) -> Result<()> {
        self.skip(&mut take_header)?;
        let is_open = |survey: &Survey| unclosed(survey.header.0, &survey.header.1).is_some();
        if let Some(file) = self.surveys.iter().position(is_open) {
            return Err(super::blame(&self.paths[file])("the header has a quote that is never closed"));
        }
        self.read(&|survey| Rule::Unquoted(survey.header.0), false, &mut |survey, chunk, _| {
            read_chunk(survey, chunk, visit)
        })
    }
}
