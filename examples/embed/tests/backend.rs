//! A whole backend, as small as the contract allows, and the conformance suite run on it.
//!
//! Its PEs are threads, and its network is one lock around everything. Each operation ends inside the call that starts it,
//! so no `Completion` is ever begun. It declares no atomics.

use std::collections::{HashMap, VecDeque};
use std::ptr::NonNull;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use lamellae_core::{
    Atomic, Caps, CommInfo, CommMem, CommProgress, CommShutdown, Completion, Context, Error, Hosts, Lane, Mapping,
    MessageBarrier, Pe, RemoteSegment, Result, Segment, SegmentId, SegmentTable, Ticket, conformance, racy,
};
use parking_lot::{Condvar, Mutex, MutexGuard};

const CAPS: Caps = Caps::new(4096);
/// The messages that a lane holds before a sender is told "would block".
const ROOM: usize = 64;

#[derive(Default)]
struct Node {
    segments: SegmentTable<Mapping>,
    lanes: HashMap<Lane, VecDeque<(Pe, Vec<u8>)>>,
    /// Counts whatever should end a sleep.
    events: u64,
    ending: Option<Error>,
    bytes_moved: u64,
}

/// One PE's end of the network. It serves as every context too.
#[derive(Clone)]
struct Port {
    me: Pe,
    network: Arc<(Mutex<Vec<Node>>, Condvar)>,
}

impl Port {
    fn lock(&self) -> MutexGuard<'_, Vec<Node>> {
        self.network.0.lock()
    }

    fn lock_if_open(&self) -> Result<MutexGuard<'_, Vec<Node>>> {
        let nodes = self.lock();
        nodes[self.me].ending.clone().map_or(Ok(nodes), Err)
    }

    fn rouse(&self, node: &mut Node) {
        node.events += 1;
        self.network.1.notify_all();
    }

    /// # Safety
    /// As for [`racy::copy`].
    unsafe fn copy(&self, source: *const u8, target: *mut u8, len: usize) -> Result<usize> {
        let mut nodes = self.lock_if_open()?;
        nodes[self.me].bytes_moved += len as u64;
        // SAFETY: the caller's promise.
        unsafe { racy::copy(source, target, len) };
        Ok(len)
    }
}

fn address(segment: &RemoteSegment, offset: usize) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(segment.route[0] as usize + offset)
}

// SAFETY: each call touches only the memory that it names, and only until it returns.
unsafe impl Context for Port {
    unsafe fn try_put(
        &self,
        to: &RemoteSegment,
        at: usize,
        from: *const u8,
        len: usize,
        _: &Completion,
    ) -> Result<usize> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.copy(from, address(to, at), len) }
    }

    unsafe fn try_get(
        &self,
        from: &RemoteSegment,
        at: usize,
        to: *mut u8,
        len: usize,
        _: &Completion,
    ) -> Result<usize> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.copy(address(from, at), to, len) }
    }

    unsafe fn try_atomic(&self, _: &RemoteSegment, _: usize, _: Atomic, _: Option<&Completion>) -> Result<bool> {
        Err(Error::Unsupported("atomics".into()))
    }

    fn try_send(&self, pe: Pe, lane: Lane, parts: &[&[u8]]) -> Result<bool> {
        let (mut nodes, message) = (self.lock_if_open()?, parts.concat());
        let (len, limit) = (message.len(), CAPS.max_message);
        if len > limit {
            return Err(Error::MessageTooLarge { len, limit });
        }
        let queue = nodes.get_mut(pe).ok_or(Error::Unreachable(pe))?.lanes.entry(lane).or_default();
        if queue.len() == ROOM {
            return Ok(false);
        }
        queue.push_back((self.me, message));
        nodes[self.me].bytes_moved += len as u64;
        self.rouse(&mut nodes[pe]);
        Ok(true)
    }

    fn try_receive(&self, lane: Lane, sink: &mut dyn FnMut(Pe, &[u8])) -> Result<bool> {
        // The lock is free again before `sink` runs, which may call back.
        let message = self.lock_if_open()?[self.me].lanes.entry(lane).or_default().pop_front();
        Ok(message.map(|(from, bytes)| sink(from, &bytes)).is_some())
    }

    fn quiet(&self, _: &Completion) -> Result<()> {
        self.lock_if_open().map(drop)
    }
}

struct Toy {
    port: Port,
    hosts: Hosts,
    barrier: MessageBarrier,
}

impl Toy {
    fn job(pes: usize) -> Vec<Self> {
        let network = Arc::new((Mutex::new((0..pes).map(|_| Node::default()).collect()), Condvar::new()));
        let ports = (0..pes).map(|me| Port { me, network: network.clone() });
        ports.map(|port| Self { port, hosts: Hosts::from_labels(0..pes), barrier: MessageBarrier::default() }).collect()
    }
}

impl CommInfo for Toy {
    fn name(&self) -> &'static str {
        "toy"
    }

    fn my_pe(&self) -> Pe {
        self.port.me
    }

    fn hosts(&self) -> &Hosts {
        &self.hosts
    }

    fn caps(&self) -> &Caps {
        &CAPS
    }

    fn bytes_moved(&self) -> u64 {
        self.port.lock()[self.port.me].bytes_moved
    }
}

// SAFETY: a segment's mapping stays in its table until it is destroyed, or every PE's transport is dropped.
unsafe impl CommMem for Toy {
    fn create_segment(&self, len: usize) -> Result<Segment> {
        let memory = Mapping::new(len)?;
        let key = memory.base().addr().get().to_le_bytes().to_vec();
        Ok(self.port.lock_if_open()?[self.port.me].segments.insert(memory.base(), memory.size(), key, memory))
    }

    unsafe fn destroy_segment(&self, id: SegmentId) {
        self.port.lock()[self.port.me].segments.remove(id);
    }

    fn attach(&self, pe: Pe, key: &[u8]) -> Result<RemoteSegment> {
        let nodes = self.port.lock_if_open()?;
        let found = nodes.get(pe).ok_or(Error::Unreachable(pe))?.segments.iter().find(|entry| entry.0.key == key);
        let (_, memory) = found.ok_or_else(|| Error::Corrupt("no segment has that key".into()))?;
        Ok(RemoteSegment::new(pe, memory.size(), None, [memory.base().as_ptr().expose_provenance() as u64, 0]))
    }

    fn locate(&self, address: *const u8) -> Option<(SegmentId, usize)> {
        self.port.lock()[self.port.me].segments.locate(address)
    }

    fn address(&self, id: SegmentId, offset: usize) -> Option<NonNull<u8>> {
        self.port.lock()[self.port.me].segments.address(id, offset)
    }
}

impl CommProgress for Toy {
    fn open_context(&self) -> Result<Box<dyn Context>> {
        Ok(Box::new(self.port.clone()))
    }

    fn poll(&self) -> Result<bool> {
        self.port.lock_if_open().map(|_| false)
    }

    fn arm(&self, lanes: &[Lane]) -> Option<Ticket> {
        let node = &self.port.lock_if_open().ok()?[self.port.me];
        lanes.iter().all(|lane| node.lanes.get(lane).is_none_or(VecDeque::is_empty)).then_some(Ticket(node.events))
    }

    fn sleep(&self, ticket: Ticket, timeout: Duration) {
        let unchanged = |nodes: &mut Vec<Node>| nodes[self.port.me].events == ticket.0;
        self.port.network.1.wait_while_for(&mut self.port.lock(), unchanged, timeout);
    }

    fn wake(&self) {
        self.port.rouse(&mut self.port.lock()[self.port.me]);
    }

    fn quiet_all(&self, done: &Completion) -> Result<()> {
        self.port.quiet(done)
    }

    fn barrier(&self) -> Result<()> {
        self.barrier.wait(self)
    }
}

impl CommShutdown for Toy {
    fn shutdown(&self) -> Result<()> {
        self.barrier.wait_to_close(self)?;
        self.port.lock()[self.port.me].ending = Some(Error::Closed);
        Ok(())
    }

    fn force_shutdown(&self) {
        let (mut nodes, pe) = (self.port.lock(), self.port.me);
        if nodes[pe].ending.replace(Error::Closed) != Some(Error::Closed) {
            for node in nodes.iter_mut() {
                node.ending.get_or_insert(Error::PeerFailed { pe, cause: "it left the job".into() });
                self.port.rouse(node);
            }
        }
    }
}

impl Drop for Toy {
    fn drop(&mut self) {
        self.force_shutdown();
    }
}

#[test]
fn it_conforms() {
    for pes in [1, 2, 5] {
        let (sender, reports) = mpsc::channel();
        for (toy, sender) in Toy::job(pes).into_iter().zip(std::iter::repeat_n(sender, pes)) {
            std::thread::spawn(move || sender.send(conformance::run(&toy)).is_ok());
        }
        for _ in 0..pes {
            let report = reports.recv_timeout(Duration::from_secs(60)).expect("a PE panicked or hung").unwrap();
            assert!(report.passed.contains(&"put and get") && report.not_run.contains(&"atomic operations"));
        }
    }
}
