//! The header of a message that goes through [`MessageQueues`](super::MessageQueues), and the encoding of keys.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..8 | the job's key |
//! | 8..12 | a checksum of the length and of everything after this field |
//! | 12..16 | the sender |
//! | 16..20 | the credit returned on the lane |
//! | 20, 21 | the kind, and the lane |
//! | 22..24 | the frame's number |

use crate::{Error, Lane, Pe, Result};

/// The bytes before a payload.
pub const HEADER: usize = 24;
/// The longest payload, unless a transport has reason to choose another. It holds 32 KiB of a program's, and their headers.
pub const MAX_MESSAGE: usize = (32 << 10) + 256;
/// The longest that any transport here chooses. A job on shared memory and a network gets the lesser of their two limits, so
/// shared memory allows this. It has room to spare for 64 KiB of a program's.
pub const MAX_LONG_MESSAGE: usize = 68 << 10;

/// What a header says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Frame {
    /// A message, which also returns credit on its lane.
    Message {
        /// The lane of the message and of the credit.
        lane: Lane,
        /// The bytes of the window that are returned.
        credit: u32,
        /// How many frames the sender has sent to the receiver before. It wraps round.
        number: u16,
    },
    /// Credit alone, when there is no message to piggyback it on.
    Credit {
        /// The lane of the credit.
        lane: Lane,
        /// The bytes of the window that are returned.
        credit: u32,
        /// How many frames the sender has sent to the receiver before. It wraps round.
        number: u16,
    },
}

/// The words in a row, which are summed side by side.
const COLUMNS: usize = 8;

#[inline(always)]
fn add((sum, weighted): (u64, u64), word: u64) -> (u64, u64) {
    (sum.wrapping_add(word), weighted.wrapping_add(sum))
}

type Row = [[u8; 8]; COLUMNS];

/// [`sum_columns`] with the widest vectors that the CPU has. In a function of its own, the compiler keeps the sums in registers.
#[inline(never)]
fn sum_columns_quickly(rows: &[Row]) -> [[u64; COLUMNS]; 2] {
    #[cfg(all(target_arch = "x86_64", not(lamellae_portable)))]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(rows: &[Row]) -> [[u64; COLUMNS]; 2] {
            sum_columns(rows)
        }
        // SAFETY: the CPU has that feature.
        return unsafe { with_avx2(rows) };
    }
    sum_columns(rows)
}

/// Both sums of each column.
#[inline(always)]
fn sum_columns(rows: &[Row]) -> [[u64; COLUMNS]; 2] {
    let (mut sums, mut weighted) = ([0u64; COLUMNS], [0u64; COLUMNS]);
    for row in rows {
        weighted = std::array::from_fn(|column| weighted[column].wrapping_add(sums[column]));
        sums = std::array::from_fn(|column| sums[column].wrapping_add(u64::from_le_bytes(row[column])));
    }
    [sums, weighted]
}

/// What [`add`] makes of these words one by one.
fn sum_rows(rows: &[Row]) -> (u64, u64) {
    let [sums, weighted] = sum_columns_quickly(rows);
    // A word's weight is the number of words after it: those in later rows, and those later in its own.
    let for_later_rows = weighted.into_iter().fold(0, u64::wrapping_add).wrapping_mul(COLUMNS as u64);
    sums.into_iter().fold((0, for_later_rows), add)
}

/// Two running sums, the second of which notices words that change places. It detects accidents, not forgery.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let (words, tail) = bytes.as_chunks::<8>();
    let (rows, rest) = words.as_chunks();
    let ((sum, weighted), words) = if bytes.len() < 256 { ((0, 0), words) } else { (sum_rows(rows), rest) };
    let sums = (sum.wrapping_add(bytes.len() as u64), weighted);
    let sums = words.iter().map(|word| u64::from_le_bytes(*word)).fold(sums, add);
    // The bytes after the last whole word are the top of the last eight. A header alone has more than eight.
    let last = bytes.last_chunk().map_or(0, |last| u64::from_le_bytes(*last));
    let (sum, weighted) = add(sums, last.unbounded_shr(64 - 8 * tail.len() as u32));
    let mix = |bits: u64| (bits ^ bits >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mix(mix(sum) ^ weighted) >> 32) as u32).to_le_bytes()
}

/// Writes the header at the start of `bytes`, whose payload is already in place. `key` is the job's.
///
/// # Panics
/// If `bytes` is shorter than [`HEADER`].
#[inline]
pub fn write_header(bytes: &mut [u8], key: u64, sender: Pe, frame: Frame) {
    let (Frame::Message { lane, credit, number } | Frame::Credit { lane, credit, number }) = frame;
    let (kind, [low, high]) = (u8::from(matches!(frame, Frame::Credit { .. })), number.to_le_bytes());
    bytes[..8].copy_from_slice(&key.to_le_bytes());
    bytes[12..16].copy_from_slice(&(sender as u32).to_le_bytes());
    bytes[16..20].copy_from_slice(&credit.to_le_bytes());
    bytes[20..HEADER].copy_from_slice(&[kind, lane as u8, low, high]);
    let sum = checksum(&bytes[12..]);
    bytes[8..12].copy_from_slice(&sum);
}

/// The sender, frame and payload. Returns `None` for a message without the job's `key`, and an error for a damaged one.
#[inline]
pub fn parse(bytes: &[u8], key: u64, pes: usize) -> Result<Option<(Pe, Frame, &[u8])>> {
    if !bytes.starts_with(&key.to_le_bytes()) {
        return Ok(None);
    }
    let damaged = || Error::Corrupt(format!("a message of {} bytes was cut short or damaged on its way", bytes.len()));
    let (header, payload) = bytes.split_first_chunk::<HEADER>().ok_or_else(damaged)?;
    let [_, _, sum, sender, credit, [kind, lane, low, high]] = *header.as_chunks::<4>().0 else {
        return Err(damaged());
    };
    let (sender, credit, number) =
        (u32::from_le_bytes(sender) as Pe, u32::from_le_bytes(credit), u16::from_le_bytes([low, high]));
    let frame = match (kind, Lane::ALL.get(usize::from(lane))) {
        _ if sender >= pes || sum != checksum(&bytes[12..]) => return Err(damaged()),
        (0, Some(&lane)) => Frame::Message { lane, credit, number },
        (1, Some(&lane)) => Frame::Credit { lane, credit, number },
        _ => return Err(damaged()),
    };
    Ok(Some((sender, frame, payload)))
}

/// Encodes words, for segment keys and the exchanges at start-up.
pub fn pack(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// The first `N` words of what [`pack`] made, and the bytes after them.
pub fn unpack<const N: usize>(bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let words = bytes.as_chunks().0.first_chunk::<N>()?;
    Some((words.map(u64::from_le_bytes), &bytes[8 * N..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_sum_as_their_words_do() {
        let word = |at: usize| (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(at as u32);
        let words = Vec::from_iter((0..5 * COLUMNS).map(|at| word(at).to_le_bytes()));
        assert_eq!(sum_rows(words.as_chunks().0), (0..words.len()).map(word).fold((0, 0), add));
    }

    #[test]
    fn every_flipped_bit_and_every_truncation_is_refused() {
        let text = b"a payload that ends in zeroes\0\0\0\0\0\0\0\0\0";
        [1, 9].into_iter().for_each(|times| refuses_damage(&text.repeat(times)));
    }

    fn refuses_damage(payload: &[u8]) {
        let (key, frame) = (0x1234_5678_9abc_def0, Frame::Message { lane: Lane::Bulk, credit: 77, number: 300 });
        let mut bytes = [&[0; HEADER][..], payload].concat();
        write_header(&mut bytes, key, 2, frame);
        assert_eq!(parse(&bytes, key, 3), Ok(Some((2, frame, &bytes[HEADER..]))));
        assert_eq!(parse(&bytes, key + 1, 3), Ok(None));
        assert!(parse(&bytes, key, 2).is_err(), "a sender outside the job was accepted");
        for len in 0..bytes.len() {
            assert!(!matches!(parse(&bytes[..len], key, 3), Ok(Some(_))), "cut to {len} bytes");
        }
        for bit in 0..8 * bytes.len() {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(!matches!(parse(&damaged, key, 3), Ok(Some(_))), "bit {bit}");
        }
    }
}
