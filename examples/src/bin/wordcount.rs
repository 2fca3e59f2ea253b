//! Counts the words of some files: `wordcount FILE...`.
//!
//! Each PE reads its own range of bytes, and sends every word to the PE that owns it, with how often it has seen it. A word
//! is a run of bytes other than space, tab, CR, LF and form feed, and a UTF-8 byte-order mark at the start of a file is
//! skipped. PE 0 prints the number of words, the number of distinct words, and the ten commonest.

use std::cmp::Reverse;
use std::fs::File;
use std::hash::BuildHasher;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use foldhash::fast::FixedState;
use lamellae::{Am, Darc, Mutex, Sum, World};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// A short word takes no allocation.
type Word = SmallVec<[u8; 16]>;
type Table = Darc<Mutex<HashMap<Word, u64>>>;

/// A PE sends the words that it has read when it holds this many different ones.
const HELD: usize = 1 << 19;

#[derive(Serialize, Deserialize)]
struct Count {
    table: Table,
    word: Word,
    times: u64,
}

impl Am for Count {
    type Output = ();

    async fn run(self, _world: &World) {
        *self.table.lock().entry(self.word).or_default() += self.times;
    }
}

fn main() -> Result<()> {
    lamellae::run(|world| {
        let paths: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
        ensure!(!paths.is_empty(), "give one or more files: wordcount FILE...");

        let table = world.darc(Mutex::new(HashMap::default()))?;
        let send =
            |(word, times): (Word, u64)| world.send(owner(&word, world), Count { table: table.clone(), word, times });
        let mut held = HashMap::<Word, u64>::default();
        for path in &paths {
            let count = |word: &[u8]| {
                match held.get_mut(word) {
                    Some(times) => *times += 1,
                    None => drop(held.insert(word.into(), 1)),
                }
                if held.len() == HELD { Ok(held.drain().try_for_each(send)?) } else { Ok(()) }
            };
            read_my_words(world, path, count).with_context(|| format!("cannot read {}", path.display()))?;
        }
        held.into_iter().try_for_each(send)?;
        world.quiesce()?;

        let mine = std::mem::take(&mut *table.lock());
        let [words, distinct] = world.all_reduce([mine.values().sum(), mine.len() as u64], Sum)?;
        let Some(candidates) = world.gather_value(0, commonest(mine))? else { return Ok(()) };
        let mut report = format!("words {words}\ndistinct {distinct}\n").into_bytes();
        for (word, count) in commonest(candidates.into_iter().flatten()) {
            report.extend([format!("{count} ").as_bytes(), &word, b"\n"].concat());
        }
        match io::stdout().write_all(&report) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written.context("cannot write the result"),
        }
    })
}

fn owner(word: &[u8], world: &World) -> usize {
    FixedState::default().hash_one(word) as usize % world.num_pes()
}

/// The ten with the highest counts; ties go in byte order.
fn commonest(counts: impl IntoIterator<Item = (Word, u64)>) -> Vec<(Word, u64)> {
    let mut ranked: Vec<_> = counts.into_iter().map(|(word, count)| (Reverse(count), word)).collect();
    if ranked.len() > 10 {
        ranked.select_nth_unstable(10);
        ranked.truncate(10);
    }
    ranked.sort();
    ranked.into_iter().map(|(Reverse(count), word)| (word, count)).collect()
}

/// Passes on every word of the file that starts in this PE's share of its bytes.
fn read_my_words(world: &World, path: &Path, mut found: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let (me, pes) = (world.my_pe() as u128, world.num_pes() as u128);
    // A pipe cannot be shared out, and PE 0 alone has the standard input; so PE 0 decides, and reads such a file itself.
    let file = (me == 0).then(|| File::open(path)).transpose()?;
    let len = file.as_ref().map(File::metadata).transpose()?.filter(|file| file.is_file()).map_or(0, |file| file.len());
    let len = u128::from(world.broadcast(0, len)?);
    let (start, end) = if len == 0 { (0, u64::MAX) } else { ((len * me / pes) as u64, (len * (me + 1) / pes) as u64) };
    let mut file = match file {
        Some(file) => file,
        None if len == 0 || start == end => return Ok(()),
        None => File::open(path)?,
    };

    // A word that is under way at `start` belongs to the PE before, so look one byte back; or from the very start, if
    // that might be inside a byte-order mark.
    const MARK: &[u8] = b"\xef\xbb\xbf";
    let mut position = if start > MARK.len() as u64 { file.seek(SeekFrom::Start(start - 1))? } else { 0 };
    let mut head = Vec::new();
    io::Read::read_to_end(&mut io::Read::take(&file, MARK.len() as u64), &mut head)?;
    if position == 0 && head == MARK {
        (position, head) = (MARK.len() as u64, Vec::new());
    }
    let mut reader = BufReader::with_capacity(1 << 16, io::Read::chain(&head[..], file));
    let (mut word, mut word_start) = (Vec::new(), position);
    while word_start < end {
        let bytes = reader.fill_buf()?;
        // Nearly all words lie whole in the buffer and in the share, and can be taken in one sweep.
        if word_start == position && position >= start {
            let share = &bytes[..(end - position).min(bytes.len() as u64) as usize];
            if let Some(last) = share.iter().rposition(u8::is_ascii_whitespace) {
                share[..last]
                    .split(u8::is_ascii_whitespace)
                    .filter(|word| !word.is_empty())
                    .try_for_each(&mut found)?;
                reader.consume(last + 1);
                position += last as u64 + 1;
                word_start = position;
                continue;
            }
        }
        let len = bytes.iter().position(u8::is_ascii_whitespace).unwrap_or(bytes.len());
        let (at_end, is_whole) = (bytes.is_empty(), len < bytes.len() || bytes.is_empty());
        if word_start >= start {
            word.extend_from_slice(&bytes[..len]);
        }
        let used = bytes.len().min(len + 1);
        reader.consume(used);
        position += used as u64;
        if is_whole && !word.is_empty() {
            found(&std::mem::take(&mut word))?;
        }
        match (at_end, is_whole) {
            (true, _) => break,
            (false, true) => word_start = position,
            (false, false) => {}
        }
    }
    Ok(())
}
