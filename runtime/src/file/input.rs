//! Opening text files, and passing their lines or records to the program.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::cut::{Rule, lines, read_line};
use super::decode::{self, Text};
use super::{ask_first, blame, check_same, descriptor, is_stream};
use crate::team::Call;
use crate::{Error, Result, Team};

/// What the program makes of a line or a record. `?` turns any error into this one, which is reported as `FILE:LINE: error`.
pub type Verdict<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// An error and its causes.
pub(super) fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string) {
        text.extend((!text.contains(&cause)).then(|| format!(": {cause}")));
    }
    text
}

/// How a file can be read.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Access {
    /// From anywhere: its text starts at this byte.
    Seek(u64),
    /// From its start, because it has to be decoded.
    Stream,
    /// Once, by PE 0.
    Pipe,
}

/// What PE 0 has found out about a file.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Survey {
    pub(super) access: Access,
    pub(super) len: u64,
    /// How many bytes and lines of its text have been skipped.
    pub(super) skipped: [u64; 2],
    /// If it is CSV, its delimiter and its header.
    pub(super) header: (u8, Vec<u8>),
}

/// Takes a line with its ending, and its length without that.
type Skips<'a> = &'a mut dyn FnMut(&mut Survey, &[u8], usize) -> Verdict<bool>;

/// Text files that the PEs of a team are about to read. Make one with [`Team::open_files`].
///
/// Each line or record goes to exactly one PE, which keeps only a few hundred kilobytes at a time. A line ends in LF, CRLF or
/// CR. The text may be UTF-8, or UTF-16 with a byte-order mark, and may be packed by gzip, bzip2, xz or Zstandard.
///
/// The calls that read are collective. Their closures may send messages and write to maps, but must make no collective call.
/// If any fails, every PE gets an [`Error::File`] for the first such line; later lines may have been read by then.
///
/// ```
/// # lamellae::run(|world| {
/// # let path = std::env::temp_dir().join(format!("lamellae-doc-{}", world.broadcast(0, std::process::id())?));
/// world.write_file(&path, format!("{}\n", world.my_pe() + 1))?;
/// let mut sum = 0;
/// world.open_files([&path])?.lines(|line| Ok(sum += line.parse::<usize>()?))?;
/// assert_eq!(world.all_reduce(sum, lamellae::Sum)?, (1..=world.num_pes()).sum());
/// # let _ = std::fs::remove_file(path);
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
#[must_use = "nothing is read until a call such as `lines`"]
pub struct Input<'t> {
    pub(super) team: &'t Team,
    pub(super) paths: Vec<PathBuf>,
    pub(super) surveys: Vec<Survey>,
    /// On PE 0, what is left of each pipe.
    pub(super) pipes: Vec<Option<Text>>,
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-") || descriptor(path) == Some(0)
}

fn survey(path: &Path) -> io::Result<(Survey, Option<Text>)> {
    let (len, (text, start)) = match is_stdin(path) {
        true => (0, decode::open(io::stdin())?),
        false => File::open(path).and_then(|file| {
            Ok((Some(file.metadata()?).filter(|it| it.is_file()).map_or(0, |it| it.len()), decode::open(file)?))
        })?,
    };
    // Files in `/proc` claim to be empty.
    let is_pipe = is_stream(path) || path.starts_with("/proc");
    let access = if is_pipe { Access::Pipe } else { start.map_or(Access::Stream, Access::Seek) };
    Ok((
        Survey { access, len: if is_pipe { 0 } else { len }, skipped: [0; 2], header: (0, Vec::new()) },
        is_pipe.then_some(text),
    ))
}

impl Team {
    /// Opens text files to read them together, in this order. `-` is standard input. Collective.
    #[track_caller]
    pub fn open_files(&self, paths: impl IntoIterator<Item: AsRef<Path>>) -> Result<Input<'_>> {
        Input::open(self, paths.into_iter().map(|path| path.as_ref().into()).collect())
    }
}

impl<'t> Input<'t> {
    #[track_caller]
    fn open(team: &'t Team, paths: Vec<PathBuf>) -> Result<Self> {
        check_same(team, Call::new("open_files"), &paths)?;
        let (mut pipes, mut streams) = (Vec::new(), std::collections::BTreeSet::new());
        let one = |path: &PathBuf| {
            if is_stream(path) && !streams.insert(if is_stdin(path) { "-".into() } else { path.clone() }) {
                return Err(blame(path)("it is named twice, but can be read only once"));
            }
            survey(path).map(|(survey, pipe)| (pipes.push(pipe), survey).1).map_err(blame(path))
        };
        let surveys = ask_first(team, Path::new(""), || paths.iter().map(one).collect())?;
        Ok(Self { team, paths, surveys, pipes })
    }

    /// What is left of the text of a file, for a PE that reads all of it.
    pub(super) fn text(&mut self, file: usize) -> Result<Text> {
        if let Some(pipe) = self.pipes.get_mut(file).and_then(Option::take) {
            return Ok(pipe);
        }
        let path = &self.paths[file];
        let (mut text, _) =
            decode::open(super::open_again(self.team, path, File::options().read(true))?).map_err(blame(path))?;
        io::copy(&mut text.by_ref().take(self.surveys[file].skipped[0]), &mut io::sink()).map_err(blame(path))?;
        Ok(text)
    }

    /// Fails unless every PE makes the call with this `name` on the same files.
    #[track_caller]
    pub(super) fn begin(&self, name: &'static str) -> Result<()> {
        let skipped: u64 = self.surveys.iter().map(|survey| survey.skipped[1]).sum();
        check_same(self.team, Call::new(name).with(&["lines skipped"], [skipped as i64]), &self.paths)
    }

    /// Has PE 0 skip lines at the start of each file for as long as `skips`, which may change the file's survey, says so.
    #[track_caller]
    pub(super) fn skip(&mut self, skips: Skips<'_>) -> Result<()> {
        let (team, files, mut line) = (self.team, 0..self.paths.len(), Vec::new());
        let one = |file: usize| {
            let (mut text, mut survey, path) = (self.text(file)?, self.surveys[file].clone(), &self.paths[file]);
            while let Some(len) = read_line(&mut text, &mut line).map_err(blame(path))? {
                let number = Some(survey.skipped[1] + 1);
                let refuse = |error: Box<dyn std::error::Error + Send + Sync>| Error::File {
                    path: path.as_path().into(),
                    line: number,
                    cause: describe(&*error),
                };
                if !skips(&mut survey, &line, len).map_err(refuse)? {
                    break;
                }
                survey.skipped = [survey.skipped[0] + line.len() as u64, survey.skipped[1] + 1];
            }
            let rest = Box::new(BufReader::new(Cursor::new(std::mem::take(&mut line)).chain(text)));
            self.pipes[file] = (survey.access == Access::Pipe).then_some(rest as Text);
            Ok(survey)
        };
        self.surveys = ask_first(team, Path::new(""), || files.map(one).collect())?;
        Ok(())
    }

    /// Skips the lines at the start of each file for as long as `skips` holds, such as a title or a header. Only PE 0 calls
    /// it, for one file after another. Collective.
    #[track_caller]
    pub fn skip_while(mut self, mut skips: impl FnMut(&[u8]) -> Verdict<bool>) -> Result<Self> {
        self.begin("skip_while")?;
        self.skip(&mut |_, line, len| skips(&line[..len])).map(|()| self)
    }

    /// Calls `visit` on each of this PE's lines, without its ending. One that is not UTF-8 is an error.
    #[track_caller]
    pub fn lines(self, mut visit: impl FnMut(&str) -> Verdict) -> Result<()> {
        self.begin("lines")?;
        self.read(&|_| Rule::Every, false, &mut |_, chunk, _| {
            let (text, end) = valid_part(chunk);
            for (at, line) in lines(text.as_bytes()) {
                visit(&text[at..][..line.len()]).map_err(|error| (at, describe(&*error)))?;
            }
            end
        })
    }

    /// Like [`lines`](Self::lines), for any bytes.
    #[track_caller]
    pub fn byte_lines(self, mut visit: impl FnMut(&[u8]) -> Verdict) -> Result<()> {
        self.begin("byte_lines")?;
        self.read(&|_| Rule::Every, false, &mut |_, chunk, _| {
            lines(chunk).try_for_each(|(at, line)| visit(line).map_err(|error| (at, describe(&*error))))
        })
    }

    /// Like [`byte_lines`](Self::byte_lines), with each line's number in its file, from 1. A plain file is read twice.
    #[track_caller]
    pub fn numbered_lines(self, mut visit: impl FnMut(u64, &[u8]) -> Verdict) -> Result<()> {
        self.begin("numbered_lines")?;
        self.read(&|_| Rule::Every, true, &mut |_, chunk, before| {
            let mut numbered = lines(chunk).zip(before + 1..);
            numbered.try_for_each(|((at, line), number)| visit(number, line).map_err(|error| (at, describe(&*error))))
        })
    }

    /// Calls `visit` on each of this PE's records, which has its line endings as the file does. A record starts at each line
    /// for which `starts` holds, as `|line| line.starts_with(b">")` does for FASTA. What comes before the first is a
    /// record too, unless it is blank. One that is not UTF-8 is an error.
    #[track_caller]
    pub fn records(self, starts: impl Fn(&[u8]) -> bool, mut visit: impl FnMut(&str) -> Verdict) -> Result<()> {
        self.begin("records")?;
        self.read(&|_| Rule::Chosen(&starts), false, &mut |_, chunk, _| {
            let (mut start, ends) = (0, lines(chunk).skip(1).filter(|(_, line)| starts(line)).map(|(at, _)| at));
            for end in ends.chain([chunk.len()]) {
                let (text, valid) = valid_part(&chunk[start..end]);
                valid.map_err(|(at, cause)| (start + at, cause))?;
                if !text.trim_start().is_empty() || lines(text.as_bytes()).next().is_some_and(|(_, line)| starts(line))
                {
                    visit(text).map_err(|error| (start, describe(&*error)))?;
                }
                start = end;
            }
            Ok(())
        })
    }
}

/// Where in a chunk a bad record is, and what is wrong with it.
pub(super) type Complaint = (usize, String);

pub(super) const NOT_UTF8: &str = "it is not UTF-8; save the file as UTF-8";

/// The lines of `chunk` before the first that is not UTF-8, and the complaint about that one.
fn valid_part(chunk: &[u8]) -> (&str, Result<(), Complaint>) {
    str::from_utf8(chunk).map(|text| (text, Ok(()))).unwrap_or_else(|error| {
        let start = memchr::memrchr2(b'\n', b'\r', &chunk[..error.valid_up_to()]).map_or(0, |end| end + 1);
        (valid_part(&chunk[..start]).0, Err((start, NOT_UTF8.into())))
    })
}

impl std::fmt::Debug for Input<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Input").field("paths", &self.paths).finish_non_exhaustive()
    }
}
