//! Seeded mutation of inputs, for testing parsers in ordinary tests.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use fastrand::Rng;

/// Text that parsers tend to trip over.
const TOKENS: &[&str] = &[
    " ",
    "\n",
    "\0",
    "=",
    "-",
    "+",
    ".",
    "é",
    "0",
    "1e400",
    "NaN",
    "4294967296",
    "18446744073709551615",
    "99999999999999999999",
];

/// Gives `check` each sample, and then `rounds` damaged ones; `TEST_FUZZ=N` in the environment makes that N times as many.
/// The inputs are the same on every run.
///
/// # Panics
/// If `check` does, after printing the input.
pub fn fuzz(samples: &[impl AsRef<[u8]>], rounds: u64, mut check: impl FnMut(&[u8])) {
    let factor = std::env::var("TEST_FUZZ").map_or(1, |factor| factor.parse().expect("TEST_FUZZ is a number"));
    let (samples, mut random): (Vec<_>, _) = (samples.iter().map(AsRef::as_ref).collect(), Rng::with_seed(0));
    let damaged = (0..rounds * factor).map(|_| {
        let mut input = samples[random.usize(..samples.len())].to_vec();
        (0..1 << random.u8(..3)).for_each(|_| damage(&mut random, &mut input, &samples));
        input
    });
    for input in samples.iter().map(|sample| sample.to_vec()).chain(damaged) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| check(&input))) {
            eprintln!("the input was b\"{}\"", input.escape_ascii());
            resume_unwind(panic);
        }
    }
}

fn damage(random: &mut Rng, input: &mut Vec<u8>, samples: &[&[u8]]) {
    let start = random.usize(..=input.len());
    let span = start..input.len().min(start + random.usize(..16));
    // Most changes keep the length, or few inputs would get past the first length that a parser checks.
    let overwrite =
        |input: &mut [u8], bytes: &[u8]| input[start..].iter_mut().zip(bytes).for_each(|(old, new)| *old = *new);
    match random.u8(..12) {
        0 | 1 => input.get_mut(start).into_iter().for_each(|byte| *byte ^= 1 << random.u8(..8)),
        2 | 3 => input.get_mut(start).into_iter().for_each(|byte| *byte = byte.wrapping_add_signed(random.i8(-2..=2))),
        4 => overwrite(input, &[random.u8(..)]),
        5..=7 => {
            let edge = (1u64 << random.u8(..64)).wrapping_sub(random.u64(..2));
            overwrite(input, &if random.bool() { edge } else { !edge }.to_le_bytes()[..1 << random.u8(..4)]);
        }
        8 => input.truncate(start),
        9 => drop(input.drain(span)),
        10 => drop(input.splice(start..start, TOKENS[random.usize(..TOKENS.len())].bytes())),
        _ => {
            let other = samples[random.usize(..samples.len())];
            let from = random.usize(..=other.len());
            input.splice(span, other[from..random.usize(from..=other.len())].iter().copied());
        }
    }
}
