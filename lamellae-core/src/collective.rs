//! The hook through which a transport supplies collectives of its own.

use std::task::Poll;

use crate::{Pe, Result};

/// A collective that a transport may supply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// A barrier: an all-reduce of nothing.
    Barrier,
    /// An all-reduce.
    AllReduce,
    /// A broadcast. [`Collectives`] has no hook for it, so no transport has its own.
    Broadcast,
    /// An all-gather. [`Collectives`] has no hook for it, so no transport has its own.
    AllGather,
    /// An all-to-all exchange. [`Collectives`] has no hook for it, so no transport has its own.
    AllToAll,
}

/// Folds the elements of the second slice into those of the first. The slices are equally long and may be unaligned.
pub type Combine<'a> = &'a (dyn Fn(&mut [u8], &[u8]) + Sync);

/// One member's arguments to an all-reduce.
#[non_exhaustive]
pub struct AllReduce<'a> {
    /// A digest of the call, length included. Data is combined only if every member gives the same one.
    pub signature: u64,
    /// This member's contribution, if it is not in `data`. It is as long as `data`.
    pub input: Option<&'a [u8]>,
    /// The result.
    pub data: &'a mut [u8],
    /// The size of an element: from 1 to [`MAX_ELEMENT`](Self::MAX_ELEMENT), and a divisor of the length.
    pub element: usize,
    /// The operator.
    pub combine: Combine<'a>,
}

impl<'a> AllReduce<'a> {
    /// The largest element that a transport's all-reduce takes.
    pub const MAX_ELEMENT: usize = 4096;

    /// An all-reduce in place.
    pub fn new(signature: u64, data: &'a mut [u8], element: usize, combine: Combine<'a>) -> Self {
        Self { signature, input: None, data, element, combine }
    }
}

/// How a collective ended. Every member gets the same verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Every member has the same result, bit for bit.
    Done,
    /// The signatures differ, and no data has changed.
    Mismatch,
    /// The signatures agree, but the transport lacks the resources and no data has changed. Use another algorithm.
    Declined,
}

/// A transport's own collectives on one group. The members run them one at a time, in the same order, and drop this
/// only after all of them have finished with it.
pub trait Collectives: Send {
    /// What the other members need in order to connect.
    fn key(&self) -> Vec<u8>;

    /// Takes every member's key, in member order. It comes before any collective, and does not wait.
    ///
    /// # Safety
    /// Each key must be that of the member's own counterpart of this object, which lives while collectives are run.
    /// From then on, each all-reduce must keep its arguments until it is ready, and signatures that are equal must stand
    /// for equal lengths and elements: members read and write each other's memory on the strength of that.
    unsafe fn connect(&mut self, keys: &[&[u8]]) -> Result<()>;

    /// Starts or advances an all-reduce; call it with the same arguments until it is ready. While it is pending, the
    /// event that it waits for ends a [sleep](crate::CommProgress::sleep).
    fn poll_all_reduce(&mut self, call: &mut AllReduce<'_>) -> Poll<Verdict>;

    /// The members that the pending collective is known to be waiting for.
    fn missing(&self) -> Vec<Pe> {
        Vec::new()
    }
}

impl std::fmt::Debug for AllReduce<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AllReduce")
            .field("signature", &self.signature)
            .field("len", &self.data.len())
            .finish_non_exhaustive()
    }
}
