//! What a stream can do.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::memory::Spaces;
use crate::{Outcome, violation};

/// The kernels of the tests and examples. Each takes a target, a source and a count.
/// `spin` holds up its stream until the word at its source is the count. `diffuse` also takes a cell and a signal for each
/// of its two edges, and the signals' value.
pub(crate) const KERNELS: [&str; 3] = ["add_one", "diffuse", "spin"];

pub(crate) enum Work {
    Copy { target: u64, source: u64, len: u64 },
    Fill { target: u64, byte: u8, len: u64 },
    Write { word: u64, value: u64 },
    Wait { word: u64, least: u64 },
    Kernel { function: u64, threads: u64, arguments: [u64; 8] },
}

impl Work {
    pub(crate) fn is_spinning(&self, memory: &Spaces) -> bool {
        let watch = |word| {
            if memory.is_coarse(word) {
                violation("a stream waits for a word in coarse-grained memory, where it may never see it change");
            }
            // SAFETY: `find` checks the word, which is as aligned as its allocation.
            memory.find(word, 8).map(|word| unsafe { AtomicU64::from_ptr(word.cast()) }.load(SeqCst))
        };
        match *self {
            Self::Wait { word, least } => watch(word).is_ok_and(|seen| (seen.wrapping_sub(least) as i64) < 0),
            Self::Kernel { function, arguments: [_, source, count, ..], .. } => {
                KERNELS[function as usize - 1] == "spin" && watch(source).is_ok_and(|seen| seen != count)
            }
            _ => false,
        }
    }

    pub(crate) fn run(self, memory: &Spaces) -> Outcome {
        // SAFETY: `find` checks each range, and a kernel's elements are as aligned as its allocation.
        unsafe {
            match self {
                Self::Copy { target, source, len } => {
                    if target.abs_diff(source) < len {
                        violation("the ranges of a copy overlap");
                    }
                    memory.find(target, len)?.copy_from(memory.find(source, len)?, len as usize);
                }
                Self::Fill { target, byte, len } => memory.find(target, len)?.write_bytes(byte, len as usize),
                Self::Write { word, value } => AtomicU64::from_ptr(memory.find(word, 8)?.cast()).store(value, SeqCst),
                Self::Wait { .. } => {}
                Self::Kernel { function, .. } if KERNELS[function as usize - 1] == "spin" => {}
                Self::Kernel { function, threads, arguments: [target, source, count, ref edges @ .., value] } => {
                    let word = |base: u64, index: u64| memory.find(base + 8 * index, 8).map(<*mut u8>::cast::<u64>);
                    let cell = |index| word(source, index).map(|cell| f64::from_bits(*cell));
                    for index in 0..count.min(threads) {
                        if KERNELS[function as usize - 1] == "add_one" {
                            *word(target, index)? = *word(source, index)? + 1;
                        } else {
                            let (left, middle, right) = (cell(index)?, cell(index + 1)?, cell(index + 2)?);
                            let mean = (((left + right) + (middle + middle)) * 0.25).to_bits();
                            *word(target, index + 1)? = mean;
                            for (&[cell, signal], edge) in edges.as_chunks().0.iter().zip([0, count - 1]) {
                                if index == edge && cell != 0 {
                                    *word(cell, 0)? = mean;
                                    Self::Write { word: signal, value }.run(memory)?;
                                }
                            }
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
