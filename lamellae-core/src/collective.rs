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
    /// A broadcast.
    Broadcast,
    /// An all-gather.
    AllGather,
    /// An all-to-all exchange.
    AllToAll,
}

impl Collective {
    /// Every collective.
    pub const ALL: &[Self] = &[Self::Barrier, Self::AllReduce, Self::Broadcast, Self::AllGather, Self::AllToAll];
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
    /// Every member has its result. That of an all-reduce is the same on all, bit for bit.
    Done,
    /// The signatures differ, and no data has changed.
    Mismatch,
    /// The transport lacks the algorithm or the resources, and no data has changed. Use another algorithm. If the
    /// collective has signatures, they agree.
    Declined,
}

/// A transport's own collectives on one group. The members run them one at a time, in the same order, and drop this
/// only after all of them have finished with it.
///
/// Each `poll_` method starts or advances a collective; call it with the same arguments until it is ready. While it is
/// pending, the event that it waits for ends a [sleep](crate::CommProgress::sleep). Only the all-reduce compares
/// signatures, so use one to check that the members agree before any of the others.
pub trait Collectives: Send {
    /// What the other members need in order to connect.
    fn key(&self) -> Vec<u8>;

    /// Takes every member's key, in member order. It comes before any collective, and does not wait.
    ///
    /// # Safety
    /// Each key must be that of the member's own counterpart of this object, which lives while collectives are run.
    /// From then on, each collective must keep its arguments until it is ready, and signatures that are equal must stand
    /// for equal lengths and elements. A collective that has no signature must be called by every member, with the same
    /// lengths and root. Members rely on all this to read and write each other's memory.
    unsafe fn connect(&mut self, keys: &[&[u8]]) -> Result<()>;

    /// Combines the members' data, and gives each the result.
    fn poll_all_reduce(&mut self, call: &mut AllReduce<'_>) -> Poll<Verdict>;

    /// Copies the `input` of the member at index `root` into every other member's `output`, which is as long. The root's
    /// `output` is empty, and so is the others' `input`. The default declines.
    fn poll_broadcast(&mut self, root: usize, input: &[u8], output: &mut [u8]) -> Poll<Verdict> {
        let _ = (root, input, output);
        Poll::Ready(Verdict::Declined)
    }

    /// Fills `output` with every member's `input`, in member order; it must be exactly long enough. The default declines.
    fn poll_all_gather(&mut self, input: &[u8], output: &mut [u8]) -> Poll<Verdict> {
        let _ = (input, output);
        Poll::Ready(Verdict::Declined)
    }

    /// Copies block `i` of member `j`'s `input` to block `j` of member `i`'s `output`. The two are equally long, and
    /// hold one block of equal length for each member. The default declines.
    fn poll_all_to_all(&mut self, input: &[u8], output: &mut [u8]) -> Poll<Verdict> {
        let _ = (input, output);
        Poll::Ready(Verdict::Declined)
    }

    /// The members that the pending collective is known to be waiting for.
    fn missing(&self) -> Vec<Pe> {
        Vec::new()
    }

    /// A number that changes in every poll that does anything. If there is one, a collective in which it stands still on
    /// every member can go on only when another arrives. Without it, no wait in these collectives is taken for a deadlock.
    fn steps(&self) -> Option<u64> {
        None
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
