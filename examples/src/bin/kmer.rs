//! Counts the runs of `K` bases in some FASTA files: `kmer K FILE...`.
//!
//! A run may span the lines of a sequence, and may be in either case. One with any other letter, such as `N`, is left out. A
//! run and its reverse complement count apart. PE 0 prints how many there are, how many different ones, and the ten commonest.

use anyhow::{Context, Result};
use lamellae_examples::print;

const BASES: &[u8; 4] = b"ACGT";

fn main() -> Result<()> {
    lamellae::run(|world| {
        let mut arguments = std::env::args_os().skip(1);
        let k = arguments.next().and_then(|k| k.to_str()?.parse::<usize>().ok()).filter(|k| (1..=32).contains(k));
        let k = k.filter(|_| arguments.len() > 0).context("give a length from 1 to 32, and files: kmer K FILE...")?;

        let (mut kmers, mask) = (world.counter::<u64>()?, u64::MAX >> (64 - 2 * k));
        let input = world
            .open_files(arguments)?
            .skip_while(|line| Ok(line.trim_ascii().is_empty() || line.starts_with(b";")))?;
        input.records(
            |line| line.starts_with(b">"),
            |record| {
                if !record.starts_with('>') {
                    return Err("a FASTA record starts with `>`; convert FASTQ and other formats first".into());
                }
                let (mut code, mut run) = (0, 0);
                let lines = record.split(['\n', '\r']).skip(1).filter(|line| !line.starts_with(';'));
                for letter in lines.flat_map(str::bytes).filter(|letter| !letter.is_ascii_whitespace()) {
                    let base = BASES.iter().position(|&base| base == letter.to_ascii_uppercase());
                    (code, run) = base.map_or((0, 0), |base| ((code << 2 | base as u64) & mask, run + 1));
                    if run >= k {
                        kmers.add(code)?;
                    }
                }
                Ok(())
            },
        )?;

        let mut report = format!("kmers {}\ndistinct {}\n", kmers.total()?, kmers.distinct()?);
        for (code, count) in kmers.top_k(10)? {
            let letters = String::from_iter((0..k).rev().map(|at| char::from(BASES[(code >> (2 * at)) as usize % 4])));
            report += &format!("{count} {letters}\n");
        }
        print(world, report)
    })
}
