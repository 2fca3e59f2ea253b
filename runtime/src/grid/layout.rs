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
                    short: self.shape[axis] / blocks[axis],
                    longer: self.shape[axis] % blocks[axis],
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
pub(crate) type Patch<const N: usize> = [Range<usize>; N];

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) len: usize,
    pub(super) blocks: usize,
    /// Each block has `short` cells, and the first `longer` blocks one more.
    short: usize,
    longer: usize,
    pub(super) is_periodic: bool,
}

impl Axis {
    #[inline]
    pub(super) fn block(self, number: usize) -> Range<usize> {
        let start = |number: usize| self.short * number + number.min(self.longer);
        start(number)..start(number + 1)
    }

    /// The number of the block that has `index`.
    #[inline]
    pub(super) fn owner(self, index: usize) -> usize {
        let Self { short, longer, .. } = self;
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

    pub(super) fn block(&self, mut pe: usize) -> Vec<Range<usize>> {
        let mut block: Vec<_> =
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
    #[inline]
    pub(super) fn split<const N: usize>(&self, patch: &Patch<N>) -> impl Iterator<Item = Piece<N>> {
        let axes: [Axis; N] = std::array::from_fn(|axis| self.axes[axis]);
        let blocks: Patch<N> = std::array::from_fn(|axis| match patch[axis] {
            Range { start, end } if start < end => axes[axis].owner(start)..axes[axis].owner(end - 1) + 1,
            _ => 0..0,
        });
        let first = (volume(&blocks) > 0).then(|| blocks.each_ref().map(|numbers| numbers.start));
        let next = move |&(mut numbers): &[usize; N]| {
            let axis = (0..N).rfind(|&axis| numbers[axis] + 1 < blocks[axis].end)?;
            numbers[axis] += 1;
            (axis + 1..N).for_each(|later| numbers[later] = blocks[later].start);
            Some(numbers)
        };
        std::iter::successors(first, next).map(move |numbers| {
            let block: Patch<N> = std::array::from_fn(|axis| axes[axis].block(numbers[axis]));
            let part = std::array::from_fn(|axis| {
                block[axis].start.max(patch[axis].start)..block[axis].end.min(patch[axis].end)
            });
            let pe = (0..N).fold(0, |pe, axis| pe * axes[axis].blocks + numbers[axis]);
            Piece { pe, there: within(&part, &block), here: within(&part, patch) }
        })
    }
}

/// Some cells of a patch that one PE has: where they are in its block, and in the patch.
pub(super) struct Piece<const N: usize> {
    pub(super) pe: usize,
    pub(super) there: Patch<N>,
    pub(super) here: Patch<N>,
}

/// `patch` as seen from the first cell of `outer`.
#[inline]
pub(crate) fn within<const N: usize>(patch: &Patch<N>, outer: &Patch<N>) -> Patch<N> {
    std::array::from_fn(|axis| patch[axis].start - outer[axis].start..patch[axis].end - outer[axis].start)
}

/// Cuts a patch of several cells in two, across its first axis that is longer than one.
pub(crate) fn halve<const N: usize>(patch: Patch<N>) -> [Patch<N>; 2] {
    let axis = patch.iter().position(|range| range.len() > 1).expect("it has several cells");
    let (middle, mut halves) = (patch[axis].start + patch[axis].len() / 2, [patch.clone(), patch]);
    (halves[0][axis].end, halves[1][axis].start) = (middle, middle);
    halves
}

#[inline]
pub(super) fn lens<const N: usize>(patch: &Patch<N>) -> [usize; N] {
    patch.each_ref().map(ExactSizeIterator::len)
}

/// All of an array of this shape.
#[inline]
pub(super) fn whole<const N: usize>(shape: [usize; N]) -> Patch<N> {
    shape.map(|len| 0..len)
}

#[inline]
pub(crate) fn volume(patch: &[Range<usize>]) -> usize {
    patch.iter().map(ExactSizeIterator::len).product()
}
