//! What a heap holds, for users.

use std::alloc::Layout;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Shape;
use lamellae_core::backend::Ranges;

/// A snapshot of a heap. Sizes are bytes per PE, and an allocation counts as a multiple of 64.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeapReport {
    pub(super) pools: Vec<PoolReport>,
}

/// One pool of a [`HeapReport`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolReport {
    pub(super) shape: Shape,
    pub(super) free: Vec<Range<usize>>,
}

impl HeapReport {
    /// The pools, oldest first.
    pub fn pools(&self) -> &[PoolReport] {
        &self.pools
    }

    /// The bytes that regions hold.
    pub fn bytes_in_use(&self) -> usize {
        self.pools.iter().map(PoolReport::bytes_in_use).sum()
    }

    /// Whether a region of this layout would fit without a new pool.
    pub fn would_fit(&self, layout: Layout) -> bool {
        let block = Shape::block(layout);
        let mut pools = self.pools.iter().filter(|pool| pool.shape.align >= block.align);
        pools.any(|pool| pool.free.iter().any(|free| Ranges::fit(free, block.len, block.align).is_some()))
    }
}

impl PoolReport {
    /// The pool's size.
    pub fn bytes(&self) -> usize {
        self.shape.len
    }

    /// The bytes that regions hold.
    pub fn bytes_in_use(&self) -> usize {
        self.shape.len - self.free.iter().map(Range::len).sum::<usize>()
    }
}
