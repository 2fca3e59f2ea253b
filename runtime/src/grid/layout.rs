//! Which PE has which cells.

use std::ops::Range;

use crate::{Error, Result};

/// The shape of a [`Grid`](super::Grid), how it is cut, and what its ghost cells hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct GridLayout<const N: usize> {
    pub(super) shape: [usize; N],
    pub(super) periodic: [bool; N],
    pes: Option<[usize; N]>,
    ghosts: usize,
    corners: bool,
}

impl<const N: usize> GridLayout<N> {
    /// So many cells along each axis, in blocks that are as near to cubes as may be, with no ghosts.
    pub fn new(shape: [usize; N]) -> Self {
        Self { shape, periodic: [false; N], pes: None, ghosts: 0, corners: false }
    }

    /// Surrounds each block with ghost cells, this many deep. They may be deeper than a block is.
    pub fn ghosts(self, ghosts: usize) -> Self {
        Self { ghosts, ..self }
    }

    /// Whether a halo update fills the ghosts at edges and corners too, and not only those beside the faces.
    pub fn corners(self, corners: bool) -> Self {
        Self { corners, ..self }
    }

    /// Which axes wrap round. Beyond the ends of the others, a halo update leaves the ghosts as the program has set them.
    pub fn periodic(self, periodic: [bool; N]) -> Self {
        Self { periodic, ..self }
    }

    /// How many blocks there are along each axis. Their product must be the number of PEs, which are numbered in C order.
    pub fn pes(self, pes: [usize; N]) -> Self {
        Self { pes: Some(pes), ..self }
    }

    pub(super) fn geometry(&self, pes: usize, element: usize) -> Result<Geometry> {
        let refuse =
            |cause: String| Err(Error::InvalidArgument(format!("cannot make a grid of {:?}: {cause}", self.shape)));
        let padded = |len: &usize| self.ghosts.checked_mul(2)?.checked_add(*len);
        let bytes = self.shape.iter().try_fold(element, |bytes, len| bytes.checked_mul(padded(len)?.max(1)));
        let blocks = self.pes.map_or_else(|| arrange(&self.shape, pes), Vec::from);
        match () {
            () if N == 0 || element == 0 => refuse("it needs a dimension, and cells that have a size".into()),
            () if bytes.is_none_or(|bytes| bytes > isize::MAX as usize) => {
                refuse("it overflows the address space".into())
            }
            () if blocks.iter().try_fold(1usize, |all, &count| all.checked_mul(count)) != Some(pes) => {
                refuse(format!("{blocks:?} blocks are not one for each of {pes} PEs"))
            }
            () => {
                let axis = |axis: usize| Axis {
                    len: self.shape[axis],
                    blocks: blocks[axis],
                    is_periodic: self.periodic[axis],
                };
                Ok(Geometry { axes: (0..N).map(axis).collect(), ghosts: self.ghosts, has_corners: self.corners })
            }
        }
    }
}

/// Gives each prime factor of `pes`, the largest first, to the axis whose blocks are longest; of equals, to the first.
fn arrange(shape: &[usize], mut pes: usize) -> Vec<usize> {
    let (mut factors, mut blocks) = (Vec::new(), vec![1; shape.len()]);
    while let Some(factor) = (2..=pes).find(|&factor| pes.is_multiple_of(factor)) {
        factors.push(factor);
        pes /= factor;
    }
    for factor in factors.into_iter().rev() {
        (0..shape.len())
            .rev()
            .max_by_key(|&axis| shape[axis].div_ceil(blocks[axis]))
            .inspect(|&axis| blocks[axis] *= factor);
    }
    blocks
}

/// A range along each axis.
pub(crate) type Patch = Vec<Range<usize>>;

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) len: usize,
    pub(super) blocks: usize,
    pub(super) is_periodic: bool,
}

impl Axis {
    /// The first blocks are one longer than the others, if they cannot all be equal.
    pub(super) fn block(self, number: usize) -> Range<usize> {
        let start = |number: usize| self.len / self.blocks * number + number.min(self.len % self.blocks);
        start(number)..start(number + 1)
    }

    /// The number of the block that has `index`.
    pub(super) fn owner(self, index: usize) -> usize {
        let (short, longer) = (self.len / self.blocks, self.len % self.blocks);
        if index < longer * (short + 1) { index / (short + 1) } else { (index - longer) / short }
    }
}

pub(super) struct Geometry {
    pub(super) axes: Vec<Axis>,
    pub(super) ghosts: usize,
    pub(super) has_corners: bool,
}

impl Geometry {
    /// The shape of the block of `pe`, with its ghosts.
    pub(super) fn padded(&self, pe: usize) -> Vec<usize> {
        self.block(pe).iter().map(|range| range.len() + 2 * self.ghosts).collect()
    }

    pub(super) fn block(&self, mut pe: usize) -> Patch {
        let mut block: Patch =
            self.axes.iter().rev().map(|axis| axis.block((pe % axis.blocks, pe /= axis.blocks).0)).collect();
        block.reverse();
        block
    }

    /// Every choice of one of the parts that `parts` gives for each axis, each with its block's number; and the PE that has it.
    pub(super) fn combine<P: Clone>(&self, parts: impl Fn(usize, Axis) -> Vec<(usize, P)>) -> Vec<(usize, Vec<P>)> {
        self.axes.iter().enumerate().fold(vec![(0, Vec::new())], |all, (number, &axis)| {
            let parts = parts(number, axis);
            let extend = |(pe, chosen): &(usize, Vec<P>)| {
                Vec::from_iter(
                    parts
                        .iter()
                        .map(|(block, part)| (pe * axis.blocks + block, [chosen, std::slice::from_ref(part)].concat())),
                )
            };
            all.iter().flat_map(extend).collect()
        })
    }

    /// The part of `patch`, which must lie inside the grid, that each PE has, if it has any.
    pub(super) fn split(&self, patch: &Patch) -> Vec<(usize, Patch)> {
        self.combine(|number, axis| {
            let Range { start, end } = patch[number];
            let blocks = (start < end).then(|| axis.owner(start)..=axis.owner(end - 1)).into_iter().flatten();
            blocks.map(|block| (block, axis.block(block).start.max(start)..axis.block(block).end.min(end))).collect()
        })
    }
}

/// `patch` as seen from the first cell of `outer`.
pub(super) fn within(patch: &Patch, outer: &Patch) -> Patch {
    patch.iter().zip(outer).map(|(range, outer)| range.start - outer.start..range.end - outer.start).collect()
}

pub(super) fn volume(patch: &Patch) -> usize {
    patch.iter().map(ExactSizeIterator::len).product()
}
