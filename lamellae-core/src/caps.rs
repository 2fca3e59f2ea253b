//! What a transport can do, as plain data.

use crate::{AtomicOp, AtomicType, Collective};

/// A transport's limits and native abilities. They are the same on every PE of a job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Caps {
    /// The longest message that [`Context::try_send`](crate::Context::try_send) takes; at least 4,000, and the same on every PE.
    pub max_message: usize,
    /// The longest put that [`Context::try_put_notify`](crate::Context::try_put_notify) takes; zero if the transport has none.
    pub max_put_notify: usize,
    /// Whether the transport's atomics are atomic with respect to the CPU's own on the same word.
    pub atomics_match_cpu: bool,
    /// A hint that a message costs no more than a put, and [registering](crate::CommMem::register) memory less than
    /// copying it, as is usual where the target's CPU carries out puts and gets. It is always correct to leave it false.
    pub software_rma: bool,
    /// Whether PEs of one host share memory through this transport, so that their messages and the segments that it
    /// creates do not pass through a network.
    pub shared_memory: bool,
    /// Whether PEs take turns on one scheduler, as in a simulation. The caller must then use the transport from one
    /// thread, and wait only by sleeping in it.
    pub cooperative: bool,
    /// Whether the transport rests on global state, so that the process cannot open another like it, even after shutdown.
    pub once_per_process: bool,
    /// Whether the transport talks to the launcher by itself, besides using its [`Bootstrap`](crate::Bootstrap). It can
    /// then span only the launcher's whole job.
    pub own_startup: bool,
    atomics: [u16; AtomicType::ALL.len()],
    collectives: u8,
}

impl Caps {
    /// A transport with this message limit, and no atomics or collectives of its own.
    pub const fn new(max_message: usize) -> Self {
        Self {
            max_message,
            max_put_notify: 0,
            atomics_match_cpu: false,
            software_rma: false,
            shared_memory: false,
            cooperative: false,
            once_per_process: false,
            own_startup: false,
            atomics: [0; _],
            collectives: 0,
        }
    }

    /// Declares that the transport performs `op` on `ty`, both with and without fetching.
    pub fn allow_atomic(&mut self, ty: AtomicType, op: AtomicOp) {
        self.atomics[ty as usize] |= 1 << op as u16;
    }

    /// Declares that the transport has its own version of `collective`.
    pub fn allow_collective(&mut self, collective: Collective) {
        self.collectives |= 1 << collective as u8;
    }

    /// Whether the transport performs `op` on `ty` itself.
    pub fn atomic_op(&self, ty: AtomicType, op: AtomicOp) -> bool {
        self.atomics[ty as usize] & 1 << op as u16 != 0
    }

    /// Whether every operation on `ty` can be built on the transport's atomics, which takes a compare-exchange of
    /// that width.
    pub fn atomic(&self, ty: AtomicType) -> bool {
        self.atomic_op(ty.unsigned(), AtomicOp::CompareExchange)
    }

    /// Whether the transport has its own version of `collective`.
    pub fn collective(&self, collective: Collective) -> bool {
        self.collectives & 1 << collective as u8 != 0
    }
}
