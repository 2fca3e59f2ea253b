//! Jobs with threads as PEs. They share a host, so TCP stays on loopback.

use std::sync::mpsc;
use std::time::Duration;

use lamellae_core::bootstrap::Threads;
use lamellae_core::{Bootstrap, CommMem, CommProgress, RemoteSegment, Segment};
use lamellae_ucx::{Options, Ucx};

pub(crate) const TCP: &str = "tcp,self";
pub(crate) const SHARED_MEMORY: &str = "sm,self";

pub(crate) fn options(transports: &str) -> Options {
    let mut options = Options::default();
    options.settings = vec![("TLS".into(), transports.into())];
    options.link_timeout = Some(Duration::from_secs(1));
    options
}

/// Runs `pe` on `pes` threads and returns their results in rank order. Panics if one panics, or after 60 seconds.
pub(crate) fn job<T: Send + 'static>(pes: usize, pe: impl Fn(&Threads) -> T + Copy + Send + 'static) -> Vec<T> {
    let start = |bootstrap: Threads| {
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || sender.send(pe(&bootstrap)).is_ok());
        receiver
    };
    let results: Vec<_> = Threads::group(pes).into_iter().map(start).collect();
    results.iter().map(|result| result.recv_timeout(Duration::from_secs(60)).expect("a PE hung or panicked")).collect()
}

/// Makes a segment on every PE, and attaches them all.
pub(crate) fn share(ucx: &Ucx, bootstrap: &dyn Bootstrap, len: usize) -> (Segment, Vec<RemoteSegment>) {
    let segment = ucx.create_segment(len).unwrap();
    let keys = bootstrap.all_gather(&segment.key, &mut || drop(ucx.poll())).unwrap();
    let parts = keys.iter().enumerate().map(|(pe, key)| ucx.attach(pe, key).unwrap()).collect();
    bootstrap.all_gather(&[], &mut || drop(ucx.poll())).unwrap();
    (segment, parts)
}
