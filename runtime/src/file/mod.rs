//! Files that all the PEs of a team read or write together. It needs the `files` feature.
//!
//! | To | Use |
//! |---|---|
//! | Read lines, records or CSV | [`Team::open_files`] |
//! | Write every PE's bytes in order | [`Team::write_file`] |
//! | Save and load an array for NumPy | [`Array::save_npy`](crate::Array::save_npy), [`Team::load_npy`] |
//! | Save and load a map | [`DistributedMap::save`](crate::DistributedMap::save), [`Team::load_map`] |
//!
//! Every call is collective, and every PE must see the files at the same paths. If it fails on one PE, all get the same
//! [`Error::File`]. A save writes a new file beside its target and renames it at the end, so it is all or nothing.

mod columns;
mod csv;
mod cut;
mod decode;
#[cfg(feature = "grid")]
mod grid;
mod header;
mod input;
mod map;
mod npy;
mod progress;
mod save;
mod share;

use std::fmt::Display;
use std::path::{Path, PathBuf};

pub use header::Number;
pub use input::{Input, Verdict};
pub use progress::Progress;

use crate::team::Call;
use crate::{Error, Min, Result, Team};

/// Makes an error about the file at `path` of a cause.
fn blame<C: Display>(path: &Path) -> impl Fn(C) -> Error {
    move |cause| Error::File { path: path.into(), line: None, cause: cause.to_string() }
}

/// `path`, and where each link leads from there.
fn links(path: &Path) -> impl Iterator<Item = PathBuf> {
    let follow = |path: &PathBuf| Some(path.parent()?.join(std::fs::read_link(path).ok()?));
    std::iter::successors(Some(std::path::absolute(path).unwrap_or_else(|_| path.into())), follow).take(40)
}

/// The descriptor that `path` stands for, as `/dev/stderr` does for 2. Each PE has its own.
fn descriptor(path: &Path) -> Option<u32> {
    let folders = ["/dev/fd", "/proc/self/fd"];
    links(path).find_map(|link| folders.iter().find_map(|it| link.strip_prefix(it).ok()?.to_str()?.parse().ok()))
}

/// Whether `path` is no file that every PE can open and seek in.
fn is_stream(path: &Path) -> bool {
    path == Path::new("-") || descriptor(path).is_some() || path.metadata().is_ok_and(|it| !it.is_file())
}

const NOT_ORDINARY: &str = "it is not an ordinary file; give the name of one that every PE can open";

/// An error as it travels.
type Report = (Vec<u8>, Option<u64>, String);

fn to_report(error: &Error, path: &Path) -> Report {
    match error {
        Error::File { path, line, cause } => (path.as_os_str().as_encoded_bytes().to_vec(), *line, cause.clone()),
        other => to_report(&blame(path)(other), path),
    }
}

fn from_report((path, line, cause): Report) -> Error {
    Error::File {
        path: PathBuf::from(<std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(path)).into(),
        line,
        cause,
    }
}

/// Meets the other PEs, and gives all of them the first PE's failure, if any has one. One that names no file is put down
/// to `path`.
#[track_caller]
fn agree<T>(team: &Team, path: &Path, outcome: Result<T>) -> Result<T> {
    first_failure(team, outcome.as_ref().err().map(|error| to_report(error, path))).and(outcome)
}

#[track_caller]
fn first_failure(team: &Team, mine: Option<Report>) -> Result<()> {
    match team.all_reduce(if mine.is_some() { team.my_pe() } else { usize::MAX }, Min)? {
        usize::MAX => Ok(()),
        first => Err(from_report(team.broadcast_value(first, mine)?)),
    }
}

/// Runs `work` on PE 0, and gives every PE its outcome.
#[track_caller]
fn ask_first<T: crate::Wire>(team: &Team, path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let answer = (team.my_pe() == 0).then(|| work().map_err(|error| to_report(&error, path)));
    team.broadcast_value(0, answer)?.map_err(from_report)
}

/// Fails unless every PE makes `call`, and has named the same files.
#[track_caller]
fn check_same(team: &Team, call: Call, paths: &[impl std::fmt::Debug]) -> Result<()> {
    team.meet_with(call, &format!("{paths:?}"))
}

/// Opens a file to load, on PE 0.
fn open_ordinary(path: &Path) -> std::io::Result<std::fs::File> {
    if is_stream(path) { Err(std::io::Error::other(NOT_ORDINARY)) } else { std::fs::File::open(path) }
}

/// Opens a file that PE 0 has opened already.
fn open_again(team: &Team, path: &Path, options: &std::fs::OpenOptions) -> Result<std::fs::File> {
    let explain = |error| format!("PE {} cannot open it: {error}; put it where every host sees it", team.rt.me);
    options.open(path).map_err(explain).map_err(blame(path))
}

/// The `pe`th of `pes` nearly equal parts of `0..len`.
fn part(len: u64, pe: usize, pes: usize) -> std::ops::Range<u64> {
    let [start, end] = [pe, pe + 1].map(|pe| (u128::from(len) * pe as u128 / pes as u128) as u64);
    start..end
}
