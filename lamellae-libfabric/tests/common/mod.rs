//! Jobs whose PEs are threads. They share a host, so they use loopback or shared memory only.
#![allow(dead_code, reason = "each test file uses its own part")]

use std::sync::mpsc;
use std::time::Duration;

use lamellae_core::bootstrap::Threads;
use lamellae_core::{Bootstrap, CommMem, CommProgress, RemoteSegment, Segment};
use lamellae_libfabric::{Libfabric, Options};

pub fn options(provider: &str) -> Options {
    let mut options = Options::default();
    options.provider = Some(provider.into());
    options
}

/// What the runtime asks for.
pub fn without_atomics() -> Options {
    let mut options = Options::default();
    options.atomics_are_optional = true;
    options
}

/// Runs `pe` on `pes` threads and returns their results in rank order. Panics if one panics, or after 40 seconds.
pub fn job<T: Send + 'static>(pes: usize, pe: impl Fn(&Threads) -> T + Clone + Send + 'static) -> Vec<T> {
    let start = |bootstrap: Threads| {
        let (pe, (sender, receiver)) = (pe.clone(), mpsc::channel());
        std::thread::spawn(move || sender.send(pe(&bootstrap)).is_ok());
        receiver
    };
    let results: Vec<_> = Threads::group(pes).into_iter().map(start).collect();
    results.iter().map(|result| result.recv_timeout(Duration::from_secs(40)).expect("a PE hung or panicked")).collect()
}

/// Makes a segment on every PE, and attaches them all.
pub fn share(fabric: &Libfabric, bootstrap: &dyn Bootstrap, len: usize) -> (Segment, Vec<RemoteSegment>) {
    let segment = fabric.create_segment(len).unwrap();
    let keys = bootstrap.all_gather(&segment.key, &mut || drop(fabric.poll())).unwrap();
    (segment, keys.iter().enumerate().map(|(pe, key)| fabric.attach(pe, key).unwrap()).collect())
}
