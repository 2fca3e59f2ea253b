//! Which PE reads which part of some files.
//!
//! The files' bytes, end to end, are cut into a part for each PE. A PE takes the records that start in its part of a plain
//! file, and the whole of a small packed one that starts there. PE 0 reads a large packed file or a pipe, and deals it out.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;

use super::cut::{Cutter, Rule, count_lines, lines, read_line};
use super::input::{Access, Complaint, Input, Survey};
use super::{Progress, agree, blame, from_report, open_again, part, to_report};
use crate::{Error, Or, Result};

type Rules<'a> = &'a dyn Fn(&Survey) -> Rule<'a>;

/// Takes a chunk of whole records of a file, and the number of lines before it, if that was asked for.
type Visit<'a> = &'a mut dyn FnMut(&Survey, &[u8], u64) -> Result<(), Complaint>;

/// Some bytes of a plain file, or all of a packed one.
struct Piece {
    file: usize,
    bytes: Range<u64>,
    /// How many lines of its file come before it, as far as this PE knows.
    before: u64,
}

impl Survey {
    /// The bytes of a plain file that are left.
    fn bytes(&self) -> Option<Range<u64>> {
        let Access::Seek(start) = self.access else { return None };
        Some(self.len.min(start + self.skipped[0])..self.len)
    }
}

fn read_range(file: &File, bytes: &Range<u64>) -> io::Result<impl Read + use<>> {
    let mut file = file.try_clone()?;
    file.seek(SeekFrom::Start(bytes.start))?;
    Ok(file.take(bytes.end - bytes.start))
}

/// Where the first line starts that does so at `at` or later.
fn next_line(file: &File, at: u64, all: &Range<u64>) -> io::Result<u64> {
    if at == all.start {
        return Ok(at);
    }
    let mut line = Vec::new();
    read_line(&mut BufReader::new(read_range(file, &(at - 1..all.end))?), &mut line)?;
    Ok(at - 1 + line.len() as u64)
}

/// Where the first record starts that does so at the line at `at`, or later.
fn next_record(file: &File, mut at: u64, all: &Range<u64>, rule: Rule<'_>, mut is_quoted: bool) -> io::Result<u64> {
    let (mut reader, mut line) = (BufReader::new(read_range(file, &(at..all.end))?), Vec::new());
    while at > all.start
        && read_line(&mut reader, &mut line)?.is_some_and(|len| !rule.starts(&line[..len], &mut is_quoted))
    {
        at += line.len() as u64;
    }
    Ok(at)
}

/// How many lines some bytes have, and whether they end inside quotes if they start outside and inside them.
fn summarise(file: &File, bytes: &Range<u64>, rule: Rule<'_>) -> io::Result<(u64, [bool; 2])> {
    let (mut cutter, mut count, mut ends) = (Cutter::new(read_range(file, bytes)?, Rule::Every), 0, [false, true]);
    while let chunk @ [_, ..] = cutter.next()? {
        count += count_lines(chunk);
        if matches!(rule, Rule::Unquoted(_)) && memchr::memchr(b'"', chunk).is_some() {
            lines(chunk).for_each(|(_, line)| ends.iter_mut().for_each(|is_quoted| _ = rule.starts(line, is_quoted)));
        }
    }
    Ok((count, ends))
}

impl Input<'_> {
    fn open_plain(&self, file: usize) -> Result<File> {
        open_again(self.team, &self.paths[file], File::options().read(true))
    }

    /// This PE's pieces, before their ends are moved to those of records; and the files that are dealt out.
    fn divide(&self) -> (Vec<Piece>, Vec<usize>) {
        let pes = self.team.num_pes();
        let all: u64 = self.surveys.iter().map(|survey| survey.len).sum();
        let is_dealt = |survey: &Survey| {
            survey.access == Access::Pipe || survey.access == Access::Stream && pes > 1 && survey.len > all / pes as u64
        };
        let weight = |survey: &Survey| {
            if is_dealt(survey) { 0 } else { survey.bytes().map_or(survey.len, |bytes| bytes.end - bytes.start) }
        };
        let (mine, mut start) = (part(self.surveys.iter().map(weight).sum(), self.team.my_pe(), pes), 0);
        let mut pieces = Vec::new();
        for (file, survey) in self.surveys.iter().enumerate() {
            let (end, before) = (start + weight(survey), survey.skipped[1]);
            let [from, to] = [mine.start, mine.end].map(|at| at.clamp(start, end) - start);
            match survey.bytes() {
                Some(all) if from < to => pieces.push(Piece { file, bytes: all.start + from..all.start + to, before }),
                None if from == 0 && to > 0 => pieces.push(Piece { file, bytes: 0..survey.len, before }),
                _ => {}
            }
            start = end;
        }
        (pieces, (0..self.surveys.len()).filter(|&file| is_dealt(&self.surveys[file])).collect())
    }

    /// Calls `work` on the first and the last piece, if they are of plain files. No other can end inside its file.
    fn with_ends(
        &self,
        pieces: &mut [Piece],
        mut work: impl FnMut(&mut Piece, &File, Range<u64>, bool) -> io::Result<()>,
    ) -> Result<()> {
        let last = pieces.len().saturating_sub(1);
        for (at, piece) in pieces.iter_mut().enumerate().filter(|&(at, _)| at == 0 || at == last) {
            if let Some(all) = self.surveys[piece.file].bytes() {
                let (file, path) = (self.open_plain(piece.file)?, &self.paths[piece.file]);
                work(piece, &file, all, at == last).map_err(blame(path))?;
            }
        }
        Ok(())
    }

    /// Moves the ends of the pieces to those of records. With `counts`, it finds how many lines come before each.
    #[track_caller]
    fn align(&self, pieces: &mut [Piece], rules: Rules<'_>, counts: bool) -> Result<()> {
        let (team, mut summary) = (self.team, None);
        let needs_summary = counts || self.surveys.iter().any(|survey| matches!(rules(survey), Rule::Unquoted(_)));
        let to_lines = self.with_ends(pieces, |piece, file, all, is_last| {
            piece.bytes = next_line(file, piece.bytes.start, &all)?..next_line(file, piece.bytes.end, &all)?;
            if needs_summary && is_last && piece.bytes.end < all.end {
                summary = Some((piece.file, summarise(file, &piece.bytes, rules(&self.surveys[piece.file]))?));
            }
            Ok(())
        });
        agree(team, "".as_ref(), to_lines)?;
        let summaries = if needs_summary { team.all_gather_value(summary)? } else { vec![None; team.num_pes()] };
        let to_records = self.with_ends(pieces, |piece, file, all, _| {
            // The lines in this file of so many PEs, and whether they end inside quotes.
            let after = |pes: usize| {
                let theirs = summaries[..pes].iter().flatten().filter(|(file, _)| *file == piece.file);
                theirs.fold((0, false), |(sum, is_quoted), (_, (count, ends))| {
                    (sum + count, ends[usize::from(is_quoted)])
                })
            };
            let ((before, starts_quoted), (_, ends_quoted)) = (after(team.my_pe()), after(team.my_pe() + 1));
            let find = |at, is_quoted| next_record(file, at, &all, rules(&self.surveys[piece.file]), is_quoted);
            piece.bytes = find(piece.bytes.start, starts_quoted)?..find(piece.bytes.end, ends_quoted)?;
            piece.before += if counts { before } else { 0 };
            Ok(())
        });
        agree(team, "".as_ref(), to_records)
    }

    fn complain(&self, file: usize, chunk: &[u8], before: u64, (at, cause): Complaint) -> Error {
        Error::File {
            path: self.paths[file].as_path().into(),
            line: Some(before + count_lines(&chunk[..at]) + 1),
            cause,
        }
    }

    /// Reads a piece, and adds its lines to its `before`. `advance` hears how many of its bytes each step takes.
    fn read_piece(
        &mut self,
        piece: &mut Piece,
        rules: Rules<'_>,
        visit: Visit<'_>,
        advance: &mut dyn FnMut(u64),
    ) -> Result<()> {
        let (is_plain, mut left) = (self.surveys[piece.file].bytes().is_some(), piece.bytes.end - piece.bytes.start);
        let reader: Box<dyn Read> = match is_plain {
            true => Box::new(
                read_range(&self.open_plain(piece.file)?, &piece.bytes).map_err(blame(&self.paths[piece.file]))?,
            ),
            false => self.text(piece.file)?,
        };
        let (survey, path) = (&self.surveys[piece.file], &self.paths[piece.file]);
        let mut cutter = Cutter::new(reader, rules(survey));
        while let chunk @ [_, ..] = cutter.next().map_err(blame(path))? {
            visit(survey, chunk, piece.before)
                .map_err(|complaint| self.complain(piece.file, chunk, piece.before, complaint))?;
            piece.before += count_lines(chunk);
            // Text is seldom packed more than fourfold.
            let done = left.min(chunk.len() as u64 / if is_plain { 1 } else { 4 });
            left -= done;
            advance(done);
        }
        advance(left);
        if is_plain && left > 0 { Err(blame(path)("it grew shorter while it was being read")) } else { Ok(()) }
    }

    /// Reads this PE's pieces. Returns the first failure on any PE, and its file.
    #[track_caller]
    fn read_pieces(
        &mut self,
        mut pieces: Vec<Piece>,
        rules: Rules<'_>,
        counts: bool,
        visit: Visit<'_>,
        progress: &Progress,
    ) -> Result<Option<(usize, Error)>> {
        let (all, mut done) = (pieces.iter().map(|piece| piece.bytes.end - piece.bytes.start).sum(), 0);
        let failure = pieces.iter_mut().find_map(|piece| {
            let stage = format!("reading {}", self.paths[piece.file].display());
            let mut advance = |bytes| (done += bytes, progress.show(&stage, done, Some(all))).1;
            let error = self.read_piece(piece, rules, visit, &mut advance).err()?;
            Some((piece.file, to_report(&error, &self.paths[piece.file])))
        });
        if !self.team.all_reduce(failure.is_some(), Or)? {
            return Ok(None);
        }
        // A PE that started inside a file has numbered its lines from there. All before the first to fail have finished.
        let last = pieces.last().map(|piece| (piece.file, piece.before - self.surveys[piece.file].skipped[1]));
        let mut lasts = Vec::new();
        for (failure, last) in self.team.all_gather_value((failure, last))? {
            if let Some((file, (path, line, cause))) = failure {
                let before: u64 =
                    lasts.iter().filter(|&&(other, _)| other == file && !counts).map(|(_, lines)| lines).sum();
                return Ok(Some((file, from_report((path, line.map(|line| before + line), cause)))));
            }
            lasts.extend(last);
        }
        unreachable!("a PE has failed")
    }

    /// PE 0 reads a file, and gives every PE a chunk in each round.
    #[track_caller]
    fn deal(&mut self, file: usize, rules: Rules<'_>, visit: Visit<'_>, progress: &Progress) -> Result<()> {
        let (team, text) = (self.team, (self.team.my_pe() == 0).then(|| self.text(file)).transpose());
        let (survey, path) = (&self.surveys[file], &self.paths[file]);
        let mut cutter = agree(team, path, text)?.map(|text| Cutter::new(text, rules(survey)));
        let (stage, mut lines, mut done, mut has_more) =
            (format!("reading {}", path.display()), survey.skipped[1], 0, true);
        while has_more {
            // Each chunk is followed by the number of lines before it.
            let (mut chunks, mut read) = (vec![Vec::new(); team.num_pes()], Ok(()));
            for place in &mut chunks {
                match cutter.as_mut().map(Cutter::next) {
                    Some(Ok(chunk @ [_, ..])) => {
                        *place = [chunk, &lines.to_le_bytes()].concat();
                        (lines, done) = (lines + count_lines(chunk), done + chunk.len() as u64);
                    }
                    Some(ended) => (read, cutter) = (ended.map(drop).map_err(blame(path)), None),
                    None => {}
                }
            }
            progress.show(&stage, done, None);
            let visited = team.all_to_all_varying(chunks)?[0].split_last_chunk().map_or(Ok(()), |(chunk, before)| {
                let before = u64::from_le_bytes(*before);
                visit(survey, chunk, before).map_err(|complaint| self.complain(file, chunk, before, complaint))
            });
            agree(team, path, visited).and_then(|()| agree(team, path, read))?;
            has_more = team.all_reduce(cutter.is_some(), Or)?;
        }
        Ok(())
    }

    /// Passes every chunk of this PE's records to `visit`.
    #[track_caller]
    pub(super) fn read<'a>(
        mut self,
        rules: &'a dyn Fn(&Survey) -> Rule<'a>,
        counts: bool,
        visit: Visit<'_>,
    ) -> Result<()> {
        let ((mut pieces, dealt), progress) = (self.divide(), Progress::new(self.team));
        self.align(&mut pieces, rules, counts)?;
        let failure = self.read_pieces(pieces, rules, counts, visit, &progress)?;
        for file in dealt.into_iter().filter(|&file| failure.as_ref().is_none_or(|(first, _)| file < *first)) {
            self.deal(file, rules, visit, &progress)?;
        }
        failure.map_or(Ok(()), |(_, error)| Err(error))
    }
}
