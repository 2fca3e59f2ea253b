//! Latency and bandwidth from one PE to another.

use std::time::{Duration, Instant};

use lamellae::{SharedRegion, World};

use super::Result;
use super::soak::{Echo, expect, pattern};

/// The words in a put that measures bandwidth: 1 MiB.
const WORDS: usize = 1 << 17;
/// How long each kind of operation is timed for.
const TIME: Duration = Duration::from_millis(100);

/// The memory that timed operations go to.
pub struct Links<'w> {
    world: &'w World,
    region: SharedRegion<u64>,
}

impl<'w> Links<'w> {
    /// Collective.
    pub fn new(world: &'w World) -> Result<Self> {
        Ok(Self { world, region: world.region(WORDS)? })
    }

    /// The time of a get and of a call to `pe`, and the rate of puts, with their units. Nobody else may be putting there.
    pub fn time(&self, pe: usize) -> Result<[String; 3]> {
        let (world, target, data) = (self.world, self.region.at(pe), pattern(self.world.my_pe(), 0, WORDS));
        let put = seconds(1, || target.put(0, &data).and_then(|()| world.quiet()))?;
        expect("a put and a get to", pe, &target.to_vec()?, &data)?;
        let get = seconds(16, || target.get_value(0).map(|word| _ = std::hint::black_box(word)))?;
        let call = seconds(16, || world.call(pe, Echo(Default::default())).map(drop))?;
        let rate = size_of_val(&*data) as f64 / put;
        Ok([format!("{:.3} us", get * 1e6), format!("{:.3} us", call * 1e6), format!("{:.3} GB/s", rate / 1e9)])
    }
}

/// The mean time of `operation`, after one that may have to connect. The clock is read once in each `batch`.
fn seconds(batch: u32, operation: impl Fn() -> lamellae::Result<()>) -> Result<f64> {
    operation()?;
    let (start, mut count) = (Instant::now(), 0);
    while count == 0 || start.elapsed() < TIME {
        (0..batch).try_for_each(|_| operation())?;
        count += batch;
    }
    Ok(start.elapsed().as_secs_f64() / f64::from(count))
}
