//! The limit on open files, which a large job outgrows.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// For each PE, the launcher holds three descriptors. A PE holds one for shared memory, and a few for TCP.
const PER_PE: u64 = 8;
/// For the libraries under the runtime, and the program's own files.
const SPARE: u64 = 256;

/// Raises this process's soft limit, as far as the hard one allows, if a job of `pes` may need more. If that is not
/// enough, the call that runs out says so.
pub(crate) fn raise_descriptor_limit(pes: usize) {
    let (Rlimit { current, maximum }, needed) = (getrlimit(Resource::Nofile), SPARE + PER_PE * pes as u64);
    if let Some(current) = current.filter(|&current| current < needed) {
        let current = Some((current + needed).min(maximum.unwrap_or(u64::MAX)));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
}
