//! What several of the example programs share.

pub mod graphs;

use std::io::{self, Write};

use anyhow::{Context, Result};
use lamellae::World;

/// Has PE 0 print `report`. A reader that leaves early, as `head` does, is no failure.
pub fn print(world: &World, report: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(if world.my_pe() == 0 { report.as_ref() } else { b"" }) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the result"),
    }
}

/// Passes on the words of a line: its runs of bytes other than space, tab, form feed and Unicode's other spaces.
#[inline]
pub fn for_each_word<E>(line: &[u8], mut visit: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
    let spaced = (!line.is_ascii()).then(|| {
        let is_wide_space = |c: char| !c.is_ascii() && c.is_whitespace();
        let chunks =
            line.utf8_chunks().map(|it| [it.valid().replace(is_wide_space, " ").as_bytes(), it.invalid()].concat());
        Vec::from_iter(chunks.flatten())
    });
    spaced
        .as_deref()
        .unwrap_or(line)
        .split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty())
        .try_for_each(&mut visit)
}
