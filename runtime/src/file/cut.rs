//! Finding lines and records in text. A line ends in LF, CRLF or CR.

use std::io::{self, BufRead, Read};

use memchr::{memchr, memchr_iter, memchr2, memrchr2};

/// About how many bytes of whole records are read at a time.
const CHUNK: usize = 256 << 10;

/// The most that one record may have.
const LONGEST: usize = 1 << 30;

fn too_long() -> io::Error {
    io::Error::other("a line or record is over 1 GiB long")
}

/// Each line of `text` without its ending, and where it starts.
#[inline]
pub(super) fn lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let (start, rest) = (next, text.get(next..).filter(|rest| !rest.is_empty())?);
        let len = memchr2(b'\n', b'\r', rest).unwrap_or(rest.len());
        next += len + 1 + usize::from(rest[len..].starts_with(b"\r\n"));
        Some((start, &rest[..len]))
    })
}

/// How many lines end in `text`.
pub(super) fn count_lines(text: &[u8]) -> u64 {
    let alone = memchr_iter(b'\r', text).filter(|&at| text.get(at + 1) != Some(&b'\n')).count();
    (memchr_iter(b'\n', text).count() + alone) as u64
}

/// Fills `line` with the next line and its ending, and returns its length without that; `None` at the end.
pub(super) fn read_line(reader: &mut dyn BufRead, line: &mut Vec<u8>) -> io::Result<Option<usize>> {
    line.clear();
    loop {
        let bytes = reader.fill_buf()?;
        let (end, len) = (memchr2(b'\n', b'\r', bytes), bytes.len());
        line.extend_from_slice(&bytes[..end.map_or(len, |end| end + 1)]);
        reader.consume(end.map_or(len, |end| end + 1));
        if end.is_some() {
            let len = line.len() - 1;
            if line[len] == b'\r' && reader.fill_buf()?.first() == Some(&b'\n') {
                line.push(b'\n');
                reader.consume(1);
            }
            return Ok(Some(len));
        } else if len == 0 {
            return Ok(Some(line.len()).filter(|&len| len > 0));
        } else if line.len() > LONGEST {
            return Err(too_long());
        }
    }
}

/// Which lines start a record.
#[derive(Clone, Copy)]
pub(super) enum Rule<'a> {
    Every,
    Chosen(&'a dyn Fn(&[u8]) -> bool),
    /// Those of CSV with this delimiter that do not start inside quotes.
    Unquoted(u8),
}

impl Rule<'_> {
    /// Whether `line` starts one. `is_quoted` says whether it starts inside quotes, and then whether the next does.
    #[inline]
    pub(super) fn starts(self, line: &[u8], is_quoted: &mut bool) -> bool {
        match self {
            Self::Every => true,
            Self::Chosen(starts) => starts(line),
            Self::Unquoted(delimiter) => {
                // A quote opens only at the start of a field, or straight after a closing one.
                let (was_quoted, mut closed) = (*is_quoted, None);
                for at in memchr(b'"', line).map(|_| memchr_iter(b'"', line)).into_iter().flatten() {
                    let opens = !*is_quoted && (at == 0 || line[at - 1] == delimiter || closed == Some(at - 1));
                    (closed, *is_quoted) = (is_quoted.then_some(at), opens);
                }
                !was_quoted
            }
        }
    }
}

/// Cuts text into chunks of whole records.
pub(super) struct Cutter<'a> {
    reader: Box<dyn Read + 'a>,
    rule: Rule<'a>,
    /// Its first `given` bytes were the last chunk, and the lines in its first `scanned` have been looked at.
    buffer: Vec<u8>,
    given: usize,
    scanned: usize,
    is_quoted: bool,
}

impl<'a> Cutter<'a> {
    /// `reader` must be at the start of a record.
    pub(super) fn new(reader: impl Read + 'a, rule: Rule<'a>) -> Self {
        Self { reader: Box::new(reader), rule, buffer: Vec::new(), given: 0, scanned: 0, is_quoted: false }
    }

    /// The next chunk, which is empty at the end.
    pub(super) fn next(&mut self) -> io::Result<&[u8]> {
        self.buffer.drain(..self.given);
        (self.scanned, self.given) = (self.scanned.saturating_sub(self.given), 0);
        while self.given == 0 {
            let old = self.buffer.len();
            if old > LONGEST {
                return Err(too_long());
            }
            self.buffer.reserve(CHUNK);
            if self.reader.by_ref().take(CHUNK as u64).read_to_end(&mut self.buffer)? == 0 {
                self.given = old;
                break;
            }
            // A CR at the very end may be half of an ending.
            let (from, known) = (old.saturating_sub(1), self.buffer.strip_suffix(b"\r").unwrap_or(&self.buffer));
            let Some(whole) = memrchr2(b'\n', b'\r', &known[from..]).map(|at| from + at + 1) else { continue };
            self.given = match self.rule {
                Rule::Every => whole,
                rule => {
                    let new = lines(self.buffer.get(self.scanned..whole).unwrap_or_default());
                    new.filter(|(_, line)| rule.starts(line, &mut self.is_quoted))
                        .last()
                        .map_or(0, |(at, _)| self.scanned + at)
                }
            };
            self.scanned = self.scanned.max(whole);
        }
        Ok(&self.buffer[..self.given])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives a few bytes at a time.
    fn reader(text: &[u8]) -> impl BufRead {
        io::BufReader::with_capacity(3, text)
    }

    #[test]
    fn every_way_of_reading_finds_the_same_lines() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let text = Vec::from_iter((0..random.usize(..12)).map(|_| b"a\r\n"[random.usize(..3)]));
            let expected = String::from_utf8_lossy(&text).replace("\r\n", "\n").replace('\r', "\n");
            assert!(lines(&text).map(|(_, line)| line).eq(expected.lines().map(str::as_bytes)), "{text:?}");
            assert_eq!(count_lines(&text), expected.matches('\n').count() as u64);
            let (mut reader, mut line) = (reader(&text), Vec::new());
            let lengths = std::iter::from_fn(|| read_line(&mut reader, &mut line).unwrap());
            assert!(lengths.eq(expected.lines().map(str::len)), "{text:?}");
        }
    }

    #[test]
    fn records_start_where_the_csv_crate_says() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..3000 {
            let text = Vec::from_iter((0..random.usize(..14)).map(|_| b"a,\"\"\n"[random.usize(..5)]));
            let (mut reader, mut is_quoted) = (::csv::ReaderBuilder::new(), false);
            let count = reader.has_headers(false).flexible(true).from_reader(&text[..]).byte_records().count();
            let starts =
                lines(&text).filter(|(_, line)| Rule::Unquoted(b',').starts(line, &mut is_quoted) && !line.is_empty());
            assert_eq!(starts.count(), count, "{}", text.escape_ascii());
        }
    }
}
