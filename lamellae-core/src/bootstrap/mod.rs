//! How the PEs of a job find each other before any transport is open.

mod launcher;
mod pmi;
#[cfg(feature = "pmix")]
mod pmix;
mod siblings;
mod threads;
mod tree;

pub use launcher::Launcher;
pub use pmi::Pmi;
pub use pmi::PmiLine;
#[cfg(feature = "pmix")]
pub use pmix::Pmix;
pub use threads::Threads;
pub use tree::Tree;

use crate::{Error, Hosts, Pe, Result};

/// A slow channel between all the PEs of a job, supplied by whoever started them.
pub trait Bootstrap: Send + Sync {
    /// This PE's number.
    fn rank(&self) -> Pe;

    /// How many PEs there are.
    fn size(&self) -> usize;

    /// Gives every PE the bytes of every PE, in rank order. Lengths may differ. While it waits for others it calls
    /// `idle`, so that a transport can keep serving them: every millisecond or so at first, and then at least every 50.
    fn all_gather(&self, mine: &[u8], idle: &mut dyn FnMut()) -> Result<Vec<Vec<u8>>>;

    /// Asks for the whole job to be ended with `status`, and for `message` to be shown unless it is empty. It may return
    /// before that.
    fn abort(&self, status: u8, message: &str);

    /// Which PEs share a host, if that is known already. It saves [`Hosts::discover`] an exchange, so every PE must give
    /// the same answer.
    fn hosts(&self) -> Option<&Hosts> {
        None
    }

    /// The launcher's name for the job. A transport puts it in the names of files that it makes, so that the launcher
    /// can remove those of a PE that was killed.
    fn job_name(&self) -> Option<&str> {
        None
    }

    /// Says that this PE has finished in good order.
    fn finalize(&self) -> Result<()> {
        Ok(())
    }
}

/// An [all_gather](Bootstrap::all_gather) that ends a step of start-up which may have failed on some PEs. If it did, every
/// PE gets an error: its own, or the first that another PE met.
pub fn all_gather_outcome(
    bootstrap: &dyn Bootstrap,
    mine: Result<Vec<u8>>,
    idle: &mut dyn FnMut(),
) -> Result<Vec<Vec<u8>>> {
    let mut offer = mine.clone().unwrap_or_else(|error| error.to_string().into_bytes());
    offer.push(mine.is_ok().into());
    let all = bootstrap.all_gather(&offer, idle);
    mine?;
    let check = |(pe, mut bytes): (Pe, Vec<u8>)| match bytes.pop() {
        Some(1) => Ok(bytes),
        _ => Err(Error::PeerFailed { pe, cause: String::from_utf8_lossy(&bytes).into() }),
    };
    all?.into_iter().enumerate().map(check).collect()
}

/// Prints the message of an abort, for a launcher that does not.
fn show(message: &str) {
    if !message.is_empty() {
        crate::backend::print_line(message);
    }
}
