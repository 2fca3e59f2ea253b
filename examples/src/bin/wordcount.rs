//! Counts the words of some files: `wordcount FILE...`.
//!
//! The files may be compressed or UTF-16, and `-` is standard input. PE 0 prints the number of words, the number of distinct
//! words, and the ten commonest; ties go in byte order.

use anyhow::{Result, ensure};
use lamellae_examples::{for_each_word, print};

fn main() -> Result<()> {
    lamellae::run(|world| {
        let paths = Vec::from_iter(std::env::args_os().skip(1));
        ensure!(!paths.is_empty(), "give one or more files: wordcount FILE...");

        let mut words = world.counter::<Vec<u8>>()?;
        world.open_files(&paths)?.byte_lines(|line| Ok(for_each_word(line, |word| words.add_ref(word))?))?;

        let mut report = format!("words {}\ndistinct {}\n", words.total()?, words.distinct()?).into_bytes();
        for (word, count) in words.top_k(10)? {
            report.extend([format!("{count} ").as_bytes(), &word, b"\n"].concat());
        }
        print(world, report)
    })
}
