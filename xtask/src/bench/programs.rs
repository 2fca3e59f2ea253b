//! Whole programs at one and two PEs, beside one thread with no runtime.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::output;
use super::samples::{Samples, short};

const TEXT: &str = "target/bench-text.txt";
const TEXT_BYTES: usize = 1_000_000_000;
const VOCABULARY: usize = 500_000;
const WAYS: [&str; 3] = ["Serial", "1 PE", "2 PEs"];

/// Writes random words whose frequencies follow Zipf's law, and of which the commoner are the shorter.
fn write_text() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let word = |rank: usize| {
        let len = 2 + (rank + 1).ilog10() as usize + random.usize(..4);
        Vec::from_iter((0..len).map(|_| random.u8(b'a'..=b'z')))
    };
    let words: Vec<_> = (0..VOCABULARY).map(word).collect();
    let (mut file, mut written) = (BufWriter::new(File::create(format!("{TEXT}.part"))?), 0);
    // A line is drawn once and used often, which is quicker and changes no word's share.
    let mut line = |_| {
        let mut draw = |_| &words[(VOCABULARY as f64).powf(random.f64()) as usize - 1][..];
        [&(0..12).map(&mut draw).collect::<Vec<_>>().join(&b' ')[..], b"\n"].concat()
    };
    let lines: Vec<_> = (0..1 << 20).map(&mut line).collect();
    for line in lines.iter().cycle() {
        file.write_all(line)?;
        written += line.len();
        if written >= TEXT_BYTES {
            break;
        }
    }
    file.flush()?;
    Ok(std::fs::rename(format!("{TEXT}.part"), TEXT)?)
}

/// The forms of each program in `programs`, at two PEs or threads.
fn compare_phases(runs: usize) -> Result<()> {
    let mut samples = Samples::default();
    for run in 1..=runs {
        eprintln!("programs: run {run} of {runs}");
        for line in output("LAMELLAE_PES=2 target/release/programs all")?.lines() {
            let [program, form, time] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
            samples.add(form, &format!("{program} {time} ms"))?;
        }
    }
    println!(
        "\n## Phases\n\n| Program | Serial, ms | Form | 2 PEs, ms | Times better | Rayon, times better |\n{}|",
        "|---".repeat(6)
    );
    for kernel in &samples.0 {
        let serial = &kernel.programs["serial"];
        let rayon =
            kernel.programs.get("rayon").map_or(String::new(), |rayon| format!("{:.2}", kernel.lead(rayon, serial)));
        for (form, ours) in kernel.programs.iter().filter(|(form, _)| !["serial", "rayon"].contains(&form.as_str())) {
            let (name, lead) = (&kernel.name, kernel.lead(ours, serial));
            println!("| `{name}` | {} | `{form}` | {} | {lead:.2} | {rayon} |", short(serial.median()), ours.spread());
        }
    }
    Ok(())
}

pub fn compare(runs: usize) -> Result<()> {
    compare_phases(runs)?;
    if !Path::new(TEXT).exists() {
        write_text()?;
    }
    let mut samples = Samples::default();
    let programs = [("wordcount", TEXT, TEXT), ("bfs", "20", "--rmat 20")];
    for (run, (program, serial, parallel)) in (1..=runs).flat_map(|run| programs.map(|program| (run, program))) {
        eprintln!("{program}: run {run} of {runs}");
        let mut answers = Vec::new();
        for (pes, way) in WAYS.into_iter().enumerate() {
            let command = match pes {
                0 => format!("target/release/serial {program} {serial}"),
                _ => format!("LAMELLAE_PES={pes} target/release/{program} {parallel}"),
            };
            let (start, printed) = (Instant::now(), output(&command)?);
            samples.add(way, &format!("{program} {} s", start.elapsed().as_secs_f64()))?;
            let (answer, rate) = printed.split_once("edges_per_second ").unwrap_or((&printed, ""));
            if let Ok(rate) = rate.trim().parse::<f64>() {
                samples.add(way, &format!("search {} Medges/s", rate / 1e6))?;
            }
            answers.push(answer.to_owned());
        }
        ensure!(answers.iter().all(|answer| *answer == answers[0]), "`{program}` gave different answers: {answers:?}");
    }
    println!(
        "\n## Programs\n\n| Program | Unit | Serial | 1 PE | Times better | 2 PEs | Times better |\n{}|",
        "|---".repeat(7)
    );
    for kernel in &samples.0 {
        let [serial, one, two] = WAYS.map(|way| &kernel.programs[way]);
        let [one, two] = [one, two].map(|ours| format!("{} | {:.2}", ours.spread(), kernel.lead(ours, serial)));
        println!("| {} | {} | {} | {one} | {two} |", kernel.name, kernel.unit, short(serial.median()));
    }
    Ok(())
}
