//! Counting strings.

use std::ops::Range;

use anyhow::{Result, ensure};
use foldhash::HashMap;
use lamellae::update::Add;

use crate::counting::{count_parts, merge};
use crate::{Stage, draw};

const VOCABULARY: f64 = 100_000.0;

type Counts = HashMap<String, u64>;

/// A word of 2 to 12 letters, whose chance is about inverse to its rank.
fn word(number: usize) -> impl Iterator<Item = char> {
    let rank = VOCABULARY.powf(draw(number) as f64 / u64::MAX as f64) as usize;
    (0..2 + draw(rank) as usize % 11).map(move |at| char::from(b'a' + (draw(16 * rank + at) % 26) as u8))
}

/// It copies only a word that is new.
fn count<'w>(words: impl Iterator<Item = &'w str>) -> Counts {
    let mut counts = Counts::default();
    for word in words {
        match counts.get_mut(word) {
            Some(count) => *count += 1,
            None => drop(counts.insert(word.into(), 1)),
        }
    }
    counts
}

/// 5 million words, which have been split already.
pub(crate) fn words(stage: &Stage<'_>) -> Result<()> {
    let (len, mut text, mut ends) = (5_000_000 / stage.scale, String::new(), vec![0]);
    for number in 0..len {
        text.extend(word(number));
        ends.push(text.len());
    }
    let words = |numbers: Range<usize>| numbers.map(|number| &text[ends[number]..ends[number + 1]]);
    let in_parts = || count_parts(len, |part| count(words(part)));
    let expected = stage.references(|| count(words(0..len)), in_parts, PartialEq::eq)?;
    let (map, mut counter) = (stage.world.distributed_map()?, stage.world.counter::<String>()?);
    stage.together("update", || {
        words(stage.share(len)).try_for_each(|word| map.update(Add, word.into(), 1)).and_then(|()| map.count())
    })?;
    stage.together("counter", || {
        words(stage.share(len)).try_for_each(|word| counter.add_ref(word)).and_then(|()| counter.distinct())
    })?;
    for map in [&map, counter.map()?] {
        let mine = Vec::from_iter(map.local().clone());
        let found = stage.world.gather_value(0, mine)?.map(|parts| parts.into_iter().fold(Counts::default(), merge));
        ensure!(found == expected, "wrong counts");
    }
    Ok(())
}
