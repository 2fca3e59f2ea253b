//! Traffic of every kind between changing pairs of PEs, with each value checked.

use std::time::{Duration, Instant};

use lamellae::{Am, Bytes, Max, Signal, Sum, World};
use serde::{Deserialize, Serialize};

use super::Result;

/// Answers with its payload.
#[derive(Serialize, Deserialize)]
pub struct Echo(pub Bytes);

impl Am for Echo {
    type Output = Bytes;

    async fn run(self, _: &World) -> Bytes {
        self.0
    }
}

/// Words that differ from those of any other PE, round or place, and from fresh memory.
pub fn pattern(pe: usize, round: usize, len: usize) -> Vec<u64> {
    (1..=len).map(|index| (pe << 44 ^ round << 20 ^ index) as u64).collect()
}

/// Fails, and says how, unless `found` is what `peer` should have given.
pub fn expect<T: PartialEq + std::fmt::Debug>(what: &str, peer: usize, found: &[T], right: &[T]) -> Result<()> {
    if found == right {
        return Ok(());
    }
    let index = found.iter().zip(right).take_while(|(found, right)| found == right).count();
    let (len, found, right) = (right.len(), found.get(index), right.get(index));
    Err(format!(
        "{what} PE {peer} gave {found:x?} in place of {right:x?}, at element {index} of {len}; do not trust this \
         network as it is set up, and try another provider or backend"
    )
    .into())
}

/// Runs rounds for `time`, and at least one of each length. Returns how many.
pub fn run(world: &World, time: Duration) -> Result<usize> {
    const LENGTHS: [usize; 6] = [1, 33, 1000, 9000, 70_000, 300_000];
    let (start, mut rounds) = (Instant::now(), 0);
    while world.all_reduce(u8::from(start.elapsed() >= time), Max)? == 0 || rounds < LENGTHS.len() {
        round(world, rounds, LENGTHS[rounds % LENGTHS.len()])?;
        rounds += 1;
    }
    Ok(rounds)
}

fn round(world: &World, round: usize, len: usize) -> Result<()> {
    let (me, pes) = (world.my_pe(), world.num_pes());
    // This prime is larger than any job, so the distances take every value, and far ones come early.
    let distance = (round + 1).wrapping_mul(2_147_483_647) % pes;
    let (above, below, mine) = ((me + distance) % pes, (me + pes - distance) % pes, pattern(me, round, len));
    // A new team has a new heap, so its memory is registered, freed, and then used again by a later round.
    let team = world.split(Some(0), me as i64)?.ok_or("this PE was left out of a team")?;
    let (data, words) = (team.region::<u64>(len)?, team.region::<u64>(2)?);

    data.at(above).put_signal(0, &mine, words.at(above), 0, Signal::Add(1))?;
    words.local().wait_until(0, |signal| signal != 0)?;
    expect("a put with a signal from", below, &data.local().to_vec()?, &pattern(below, round, len))?;
    words.at(round % pes).fetch_add(1, me as u64 + 1)?;
    team.barrier()?;
    expect("a get from", above, &data.at(above).to_vec()?, &mine)?;
    expect("atomic sums on", round % pes, &[words.at(round % pes).load(1)?], &[(pes * (pes + 1) / 2) as u64])?;

    let bytes: &[u8] = bytemuck::cast_slice(&mine);
    expect("a call to", above, &team.call(above, Echo(bytes.to_vec().into()))?, bytes)?;
    let sums: Vec<_> = pattern(0, round, len).iter().map(|word| word * pes as u64).collect();
    expect("an all-reduce on", me, &team.all_reduce(pattern(0, round, len), Sum)?, &sums)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_lost_and_short_data_are_named() {
        let right = pattern(1, 7, 3);
        assert!(expect("a get from", 1, &right, &right).is_ok());
        for (found, index) in [(pattern(1, 6, 3), 0), (vec![right[0], 0, right[2]], 1), (pattern(1, 7, 2), 2)] {
            let message = expect("a get from", 1, &found, &right).unwrap_err().to_string();
            assert!(message.starts_with("a get from PE 1") && message.contains(&format!("element {index} of 3")));
        }
    }
}
