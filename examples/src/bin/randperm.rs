//! Makes a random permutation of `0..N` by throwing darts: `randperm N [SEED]`.
//!
//! Each number is thrown at a random place on a board of twice as many, until it finds one that is free. Reading the
//! board in order then gives every permutation with equal chance. PE 0 prints the first numbers, and the result of a check.

use anyhow::{Context, Result, ensure};
use lamellae::array::Layout;
use lamellae::update::CompareExchange;

const USAGE: &str = "usage: randperm N [SEED]";
const SHOWN: usize = 20;

fn main() -> Result<()> {
    lamellae::run(|world| {
        let numbers = std::env::args().skip(1).map(|argument| argument.parse::<usize>());
        let (len, seed) = match numbers.collect::<Result<Vec<_>, _>>().context(USAGE)?[..] {
            [len] => (len, fastrand::u64(..)),
            [len, seed] => (len, seed as u64),
            _ => anyhow::bail!(USAGE),
        };
        let mut random =
            fastrand::Rng::with_seed(fastrand::Rng::with_seed(seed).u64(..) ^ (world.my_pe() as u64) << 40);

        // A free place holds 0, so a dart is its number plus one.
        let board = world.array::<usize>(len.saturating_mul(2), Layout::Block)?;
        let mut darts: Vec<_> = (1..=len).skip(world.my_pe()).step_by(world.num_pes()).collect();
        while !darts.is_empty() {
            let throws = darts.iter().map(|&dart| (random.usize(..board.len()), [0, dart]));
            let mut found = board.batch_fetch_update(CompareExchange, throws)?.into_iter();
            darts.retain(|_| found.next() != Some(0));
        }
        let permutation = board.iter().filter(|&dart| dart != 0).map(|dart| dart - 1).collect(Layout::Block)?;
        let first = permutation.sub_array(..len.min(SHOWN))?.to_vec()?;

        permutation.sort()?;
        let in_place = permutation.iter().enumerate().filter(|(index, number)| index == number).count()?;
        ensure!(in_place == len && permutation.len() == len, "that is not a permutation");
        if world.my_pe() == 0 {
            let first: Vec<_> = first.iter().map(usize::to_string).collect();
            println!("{}{}\nis a permutation of 0..{len}", first.join(" "), if len > SHOWN { " ..." } else { "" });
        }
        Ok(())
    })
}
