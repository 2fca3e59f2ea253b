//! The four traits that make a transport.

use std::ptr::NonNull;
use std::time::Duration;

use crate::{
    AtomicOp, AtomicType, Caps, Collective, Collectives, Completion, Context, Error, Hosts, Lane, Pe, RemoteSegment,
    Result, Segment, SegmentId,
};

/// Everything that a runtime needs from a backend.
pub trait Transport: CommInfo + CommMem + CommProgress + CommShutdown {}

impl<T: CommInfo + CommMem + CommProgress + CommShutdown> Transport for T {}

/// Who is in the job, and what the transport can do.
pub trait CommInfo: Send + Sync {
    /// The backend's name, such as `shmem`.
    fn name(&self) -> &'static str;

    /// This PE's number.
    fn my_pe(&self) -> Pe;

    /// Which PEs share a host.
    fn hosts(&self) -> &Hosts;

    /// The limits and native abilities.
    fn caps(&self) -> &Caps;

    /// Payload bytes of the puts, gets, atomics and messages that this PE's contexts have started.
    fn bytes_moved(&self) -> u64;

    /// What the user should be told about the network that was chosen, such as why the job runs over TCP on hosts that
    /// have RDMA. At most one PE of a job has it.
    fn warning(&self) -> Option<&str> {
        None
    }

    /// How many PEs the job has.
    fn num_pes(&self) -> usize {
        self.hosts().num_pes()
    }

    /// See [`Caps::atomic`].
    fn atomic_avail(&self, ty: AtomicType) -> bool {
        self.caps().atomic(ty)
    }

    /// See [`Caps::atomic_op`].
    fn atomic_op_avail(&self, ty: AtomicType, op: AtomicOp) -> bool {
        self.caps().atomic_op(ty, op)
    }

    /// See [`Caps::collective`].
    fn collective_avail(&self, collective: Collective) -> bool {
        self.caps().collective(collective)
    }
}

/// Memory that peers can reach.
///
/// An owner creates a segment and passes its [key](Segment::key) to peers by any means; they [attach](Self::attach) it.
///
/// # Safety
/// The pointers in a [`Segment`] or [`RemoteSegment`] must be valid for its whole length, even after shutdown, until
/// the segment is destroyed or detached or the transport is dropped. Touching them never raises a signal.
pub unsafe trait CommMem: Send + Sync {
    /// Creates a one-sided segment of at least `len` zeroed bytes, aligned to 4,096. No other PE takes part.
    fn create_segment(&self, len: usize) -> Result<Segment>;

    /// Creates this PE's part of a symmetric segment. Every PE in `members` calls this with the same arguments, and
    /// a transport whose library allocates collectively may wait for them.
    fn create_symmetric(&self, len: usize, members: &[Pe]) -> Result<Segment> {
        let _ = members;
        self.create_segment(len)
    }

    /// Makes a segment of memory that the caller owns.
    ///
    /// A network library may cache the registration beyond the segment's life. So give the pages back only through the
    /// C library (`free`, `munmap`, `madvise`), which such caches watch, and never by a hole in a file or a raw system call.
    ///
    /// # Safety
    /// The memory must stay valid until the segment is destroyed, and tolerate whatever puts and atomics peers make on it.
    unsafe fn register(&self, base: NonNull<u8>, len: usize) -> Result<Segment> {
        let _ = (base, len);
        Err(Error::Unsupported("registering the caller's memory; use `create_segment`".into()))
    }

    /// Destroys a segment of this PE, and frees its memory unless that was [registered](Self::register).
    ///
    /// # Safety
    /// No PE may use the segment afterwards, or have an operation on it in flight.
    unsafe fn destroy_segment(&self, id: SegmentId);

    /// Makes a segment of `pe`, which may be this PE, reachable. It sends nothing and does not wait.
    fn attach(&self, pe: Pe, key: &[u8]) -> Result<RemoteSegment>;

    /// Releases what [`attach`](Self::attach) set up.
    ///
    /// # Safety
    /// `segment` must come from this transport, be detached once, and not be used afterwards.
    unsafe fn detach(&self, segment: &RemoteSegment) {
        let _ = segment;
    }

    /// The segment of this PE that holds `address`, and the offset in it.
    fn locate(&self, address: *const u8) -> Option<(SegmentId, usize)>;

    /// The address of `offset` in a host segment of this PE.
    fn address(&self, id: SegmentId, offset: usize) -> Option<NonNull<u8>>;
}

/// The moment at which a thread [armed](CommProgress::arm) a transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub u64);

/// Making things happen, and waiting for them. Any number of threads may call these at once.
///
/// To wait: poll; then [arm](Self::arm), look at the condition again, and [sleep](Self::sleep).
pub trait CommProgress: Send + Sync {
    /// Opens an independent stream of operations.
    fn open_context(&self) -> Result<Box<dyn Context>>;

    /// Advances every context's operations and serves those of peers, which may stall until this is called. Returns
    /// whether anything happened. An error is final: every unfinished operation has failed, and later polls fail too.
    fn poll(&self) -> Result<bool>;

    /// Asks to be woken by the next event. Returns `None` if there is work already: something to poll, or a message
    /// that could be received now on one of `lanes`.
    fn arm(&self, lanes: &[Lane]) -> Option<Ticket>;

    /// Sleeps until a message arrives, [`poll`](Self::poll) has work, or [`wake`](Self::wake) is called, counting
    /// from `ticket`, and at most for `timeout`. It may return early. A put into this PE's memory, and room in a
    /// peer's queue, need not wake it.
    fn sleep(&self, ticket: Ticket, timeout: Duration);

    /// Ends the sleep of every thread that has armed. It may be called from a waker that a [`Completion`] wakes.
    fn wake(&self);

    /// Like [`Context::quiet`], for every context of this PE, dropped ones included.
    fn quiet_all(&self, done: &Completion) -> Result<()>;

    /// Waits, polling, until every PE has called this. It completes nothing. One thread per PE calls it.
    fn barrier(&self) -> Result<()>;

    /// Prepares the transport's own collectives among `members`, or returns `None` if it has none for that group.
    /// Every member gets the same answer, errors apart.
    fn open_collectives(&self, members: &[Pe]) -> Result<Option<Box<dyn Collectives>>> {
        let _ = members;
        Ok(None)
    }

    /// A monotonic clock, which a simulation replaces.
    fn now(&self) -> Duration {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
}

/// Ending a transport's life. Either way, later operations fail with [`Error::Closed`].
pub trait CommShutdown: Send + Sync {
    /// Completes this PE's operations, waits until every PE has done the same, and closes.
    fn shutdown(&self) -> Result<()>;

    /// Closes at once without waiting for any peer, and fails every unfinished operation. Peers are told, if that is
    /// possible without waiting, and then see [`Error::PeerFailed`]. It does nothing on a closed transport.
    fn force_shutdown(&self);

    /// A [`force_shutdown`](Self::force_shutdown) because `pe` has failed, so that the peers blame that PE and not this one. By
    /// default they blame this one.
    fn force_shutdown_blaming(&self, _pe: Pe) {
        self.force_shutdown();
    }
}
