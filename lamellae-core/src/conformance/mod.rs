//! The checks that every transport must pass.
//!
//! Start a job of any size, open the transport on each PE, and call [`run`] on each. A check that finds a broken promise
//! panics; one that the transport's capabilities rule out is reported as not run.

mod collectives;
mod instances;
mod memory;
mod messages;

pub use instances::run_instances;

use crate::{Blocking, Error, Lane, Pe, RemoteSegment, Result, Segment, Transport};

/// What the suite did on one PE.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The checks that passed.
    pub passed: Vec<&'static str>,
    /// The checks that do not apply to this transport.
    pub not_run: Vec<&'static str>,
}

/// A check returns whether it applied.
type Check = fn(&Rig<'_>) -> Result<bool>;

const CHECKS: &[(&str, Check)] = &[
    ("segments", memory::segments),
    ("put and get", memory::put_and_get),
    ("direct pointers", memory::direct_pointers),
    ("registered memory", memory::registered),
    ("reused addresses", memory::reused_addresses),
    ("read-only sources", memory::read_only_sources),
    ("quiet", memory::quiet),
    ("fence", memory::fence),
    ("atomic operations", memory::atomic_operations),
    ("contended atomics", memory::contended_atomics),
    ("message sizes", messages::sizes),
    ("flood", messages::flood),
    ("back-pressure", messages::back_pressure),
    ("sleep and wake", messages::sleep_and_wake),
    ("barrier", messages::barrier),
    ("own collectives", collectives::own_collectives),
];

/// Runs every check and then shuts `transport` down. Collective.
///
/// # Panics
/// If the transport breaks a promise.
pub fn run(transport: &dyn Transport) -> Result<Report> {
    let (me, pes) = (transport.my_pe(), transport.num_pes());
    assert!(me < pes && transport.caps().max_message >= 4000);
    let rig = Rig { transport, link: Blocking::new(transport)?, me, pes, next: (me + 1) % pes };
    let mut report = Report::default();
    for (name, check) in CHECKS {
        if check(&rig)? { &mut report.passed } else { &mut report.not_run }.push(name);
        transport.barrier()?;
    }
    assert!(transport.bytes_moved() > 0, "the byte counter did not grow");
    transport.shutdown()?;
    assert_eq!(rig.link.context().try_send(me, Lane::Control, &[]), Err(Error::Closed));
    assert_eq!(transport.poll(), Err(Error::Closed));
    transport.force_shutdown();
    Ok(report)
}

struct Rig<'t> {
    transport: &'t dyn Transport,
    link: Blocking<'t>,
    me: Pe,
    pes: usize,
    next: Pe,
}

impl Rig<'_> {
    fn previous(&self) -> Pe {
        (self.me + self.pes - 1) % self.pes
    }

    fn all_gather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut all = vec![Vec::new(); self.pes];
        for step in 0..self.pes {
            self.link.send((self.me + step) % self.pes, Lane::Control, mine)?;
            let (pe, bytes) = self.link.receive(Lane::Control)?;
            all[pe] = bytes;
        }
        self.transport.barrier()?;
        Ok(all)
    }

    /// Attaches every PE's `segment` for the length of `check`, and then destroys it.
    fn share(&self, segment: &Segment, check: impl FnOnce(&[RemoteSegment]) -> Result<()>) -> Result<bool> {
        let keys = self.all_gather(&segment.key)?;
        let attach = |(pe, key): (Pe, &Vec<u8>)| self.transport.attach(pe, key);
        let parts = keys.iter().enumerate().map(attach).collect::<Result<Vec<_>>>()?;
        check(&parts)?;
        self.settle()?;
        // SAFETY: every PE has completed its operations, and none touches the segments again.
        parts.iter().for_each(|part| unsafe { self.transport.detach(part) });
        self.transport.barrier()?;
        // SAFETY: as above.
        unsafe { self.transport.destroy_segment(segment.id) };
        Ok(true)
    }

    /// Runs `check` on a fresh symmetric segment.
    fn symmetric(&self, len: usize, check: impl FnOnce(&[RemoteSegment]) -> Result<()>) -> Result<bool> {
        self.share(&self.transport.create_symmetric(len, &Vec::from_iter(0..self.pes))?, |parts| {
            // The checks' unsafe calls count on this, and the transport may be a broken one.
            assert!(parts.iter().all(|part| part.len >= len), "a segment is shorter than was asked for");
            check(parts)
        })
    }

    fn put(&self, target: &RemoteSegment, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() <= target.len);
        // SAFETY: the range was just checked, and `share` keeps the segment until everything is complete.
        unsafe { self.link.put(target, offset, bytes) }
    }

    fn get(&self, source: &RemoteSegment, offset: usize, len: usize) -> Result<Vec<u8>> {
        assert!(offset + len <= source.len);
        let mut bytes = vec![0xee; len + 1];
        // SAFETY: as in `put`.
        unsafe { self.link.get(source, offset, &mut bytes[1..]) }?;
        Ok(bytes.split_off(1))
    }

    fn settle(&self) -> Result<()> {
        self.link.quiet()?;
        self.transport.barrier()
    }
}

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + seed * 7) % 251 + 1) as u8).collect()
}
