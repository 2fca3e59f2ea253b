//! Reading and writing files, which are in the working folder and stay in the system's cache.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use lamellae::Sum;
use lamellae::array::Layout;

use crate::{Stage, draw};

/// A file that PE 0 removes in the end.
struct Scratch(PathBuf, bool);

impl Scratch {
    fn new(stage: &Stage<'_>, name: &str) -> Result<Self> {
        let (job, is_first) = (stage.world.broadcast(0, std::process::id())?, stage.world.my_pe() == 0);
        Ok(Self(format!(".programs-{job}-{name}").into(), is_first))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = self.1.then(|| std::fs::remove_file(&self.0));
    }
}

/// Adds up the last number of each of 8 million lines.
pub(crate) fn lines(stage: &Stage<'_>) -> Result<()> {
    let (file, line) =
        (Scratch::new(stage, "lines")?, |at| format!("{at},station {},{}\n", draw(at) % 999, draw(!at) % 99_999));
    stage.world.write_file(&file.0, String::from_iter(stage.share(8_000_000 / stage.scale).map(line)))?;
    let value = |line: &str| line.rsplit(',').next().unwrap_or(line).parse::<u64>();
    let serial = || {
        let (mut reader, mut line, mut sum) =
            (BufReader::with_capacity(1 << 18, File::open(&file.0)?), String::new(), 0);
        while reader.read_line(&mut line)? > 0 {
            sum += value(line.trim_end_matches(['\r', '\n']))?;
            line.clear();
        }
        anyhow::Ok(sum)
    };
    let (expected, mut sum) = (stage.alone("serial", serial)?.transpose()?, 0);
    stage.together("lines", || {
        stage.world.open_files([&file.0])?.lines(|line| Ok(value(line).map(|value| sum += value)?))
    })?;
    let found = stage.world.all_reduce(sum, Sum)?;
    ensure!(expected.is_none_or(|expected| expected == found), "the sum is wrong");
    Ok(())
}

/// Saves and loads 256 MB. The serial form writes the same bytes and syncs them, as a save does, and reads them into new memory.
pub(crate) fn npy(stage: &Stage<'_>) -> Result<()> {
    let (len, plain, saved) =
        (32_000_000 / stage.scale, Scratch::new(stage, "bytes")?, Scratch::new(stage, "array.npy")?);
    let (array, bytes) = (
        stage.world.array::<u64>(len, Layout::Block)?,
        Vec::from_iter(stage.whole(len).flat_map(|at| draw(at).to_le_bytes())),
    );
    array.for_each_mut(|at, element| *element = draw(at))?;

    let save = Stage { name: "npy_save", ..*stage };
    let write = || File::create(&plain.0).and_then(|mut file| file.write_all(&bytes).and_then(|()| file.sync_data()));
    save.alone("serial", write)?.transpose()?;
    save.together("save_npy", || array.save_npy(&saved.0))?;

    let (load, mut copy) = (Stage { name: "npy_load", ..*stage }, Vec::new());
    load.alone("serial", || File::open(&plain.0)?.read_to_end(&mut copy))?.transpose()?;
    let loaded = load.together("load_npy", || stage.world.load_npy::<u64>(&saved.0, Layout::Block))?;
    let is_same = loaded.iter().zip(&array).map(|(a, b)| a == b).reduce(lamellae::And)?;
    ensure!(copy == bytes && is_same != Some(false), "what was loaded differs");
    Ok(())
}
