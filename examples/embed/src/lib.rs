//! A program with a tiny runtime of its own, on `lamellae-core` and any one transport.
//!
//! ```sh
//! cargo run -p lamellae-embed --bin embed-shmem -- 4
//! ```
//!
//! `star` starts the processes and is their [`Bootstrap`], `table` is the runtime, and each file in `bin` is the one line
//! that picks a transport.

mod star;
mod table;

use anyhow::{Context, ensure};
use lamellae_core::{Bootstrap, Result, Transport};

use crate::star::Star;
use crate::table::Table;

/// Runs the job on as many PEs as the first argument says, over the transport that `open` opens.
pub fn main<T: Transport, O: Default>(open: fn(&dyn Bootstrap, &O) -> Result<T>) -> anyhow::Result<()> {
    let pes = std::env::args().nth(1).map_or(Ok(4), |text| text.parse()).ok().filter(|pes| (1..=256).contains(pes));
    let star = Star::start(pes.context("the argument is the number of PEs, from 1 to 256")?)?;
    // Dropping a transport without a shutdown fails the other PEs' waits, so `?` is enough to end the job.
    let transport = open(&star, &O::default())?;
    let sum = sum_of_squares(&transport, &star)?;
    transport.shutdown()?;
    star.finalize()?;
    if star.rank() == 0 {
        println!("{} PEs, sum {sum}, {} bytes through {}", star.size(), transport.bytes_moved(), transport.name());
    }
    Ok(())
}

/// Each PE puts a square into its neighbour's memory, and all add what they were given to one word on PE 0.
fn sum_of_squares(transport: &dyn Transport, bootstrap: &dyn Bootstrap) -> anyhow::Result<u64> {
    let (me, pes) = (transport.my_pe(), transport.num_pes());
    let table = Table::new(transport, bootstrap, 2)?;
    table.put((me + 1) % pes, 0, (me as u64 + 1).pow(2))?;
    table.barrier()?;
    table.add(0, 1, table.get(me, 0)?)?;
    table.barrier()?;
    let (sum, n) = (table.get(0, 1)?, pes as u64);
    ensure!(sum == n * (n + 1) * (2 * n + 1) / 6, "PE {me} read the wrong sum, {sum}");
    Ok(sum)
}

/// Runs the code of the page on embedding as tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/embedding.md")]
struct Page;
