//! A stream of puts, gets and atomics, which is ordered and completed apart from the others.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::{Base, per_thread};
use crate::Result;
use crate::observe::Flow;

/// A transport context, as a thread's default or inside a [`Context`](crate::Context).
pub(crate) struct Stream {
    pub(crate) context: Box<dyn lamellae_core::Context>,
    /// Unique in the process, and not zero. Transfers of GPU memory are counted under it.
    pub(crate) id: u64,
    /// Set for good once an operation has gone by one path to a PE that others reach by another. The transport's fence
    /// cannot order those, so from then on a fence completes.
    pub(crate) mixed: AtomicBool,
    /// Set for good once an operation has gone as a message, of which the transport's quiet knows nothing.
    pub(crate) uses_messages: AtomicBool,
}
per_thread!(Stream);

impl Stream {
    pub(crate) fn open(base: &Base) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let (context, id) = (base.transport.open_context()?, NEXT_ID.fetch_add(1, Relaxed));
        Ok(Self { context, id, mixed: false.into(), uses_messages: false.into() })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Put,
    Get,
}

impl Direction {
    #[inline(always)]
    pub(crate) fn flow(self) -> Flow {
        if self == Self::Put { Flow::Put } else { Flow::Get }
    }
}
