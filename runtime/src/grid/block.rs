//! One PE's cells.

use std::fmt;

use ndarray::{ArrayD, ArrayView, ArrayViewD, ArrayViewMut, ArrayViewMutD, AxisDescription, Dim, Dimension, Slice};

use super::layout::{Geometry, Patch};
use crate::{Element, Error, Result, Team, pages};

/// The cells of a [`Grid`](super::Grid) that one PE has, and the ghost cells around them, in C order.
///
/// The views are for up to six dimensions, as `ndarray`'s are. Their indices count from 0 on each PE;
/// [`local_ranges`](super::Grid::local_ranges) has those in the whole grid.
pub struct Block<T, const N: usize> {
    pub(crate) padded: ArrayD<T>,
    ghosts: usize,
}

fn inside(ghosts: usize) -> impl Fn(AxisDescription) -> Slice {
    move |axis| Slice::from(ghosts..axis.len - ghosts)
}

impl<T: Element, const N: usize> Block<T, N> {
    pub(super) fn new(geometry: &Geometry, team: &Team) -> Result<Self> {
        let shape = geometry.padded(team.my_pe());
        let len = shape.iter().product();
        let cells = pages::try_zeroed(len).ok_or_else(|| Error::OutOfMemory {
            pe: team.world().my_pe(),
            requested: len * size_of::<T>(),
            detail: "its block of a grid does not fit; use more hosts".into(),
        })?;
        Ok(Self { padded: ArrayD::from_shape_vec(shape, cells).expect("it has so many"), ghosts: geometry.ghosts })
    }

    /// Where a patch of the PE's own cells is among the padded ones.
    #[inline]
    pub(crate) fn locate(&self, patch: &Patch<N>) -> Patch<N> {
        patch.each_ref().map(|range| range.start + self.ghosts..range.end + self.ghosts)
    }

    fn cells(&self) -> ArrayViewD<'_, T> {
        self.padded.slice_each_axis(inside(self.ghosts))
    }

    pub(crate) fn cells_mut(&mut self) -> ArrayViewMutD<'_, T> {
        self.padded.slice_each_axis_mut(inside(self.ghosts))
    }

    /// Calls `change` with each cell, and its index if the first cell's is `first`. It counts the rows itself, because
    /// `ndarray`'s iterators take 50 ns for each when the number of dimensions is not in the type.
    pub(super) fn for_each_mut(&mut self, first: [usize; N], mut change: impl FnMut([usize; N], &mut T)) {
        let lens: [usize; N] = std::array::from_fn(|axis| self.padded.shape()[axis] - 2 * self.ghosts);
        let strides: [usize; N] = std::array::from_fn(|axis| self.padded.strides()[axis] as usize);
        let (mut row, mut start) = (first, self.ghosts * strides.iter().sum::<usize>());
        let cells = self.padded.as_slice_mut().expect("a block is in C order");
        let rows = if lens[N - 1] == 0 { 0 } else { lens[..N - 1].iter().product() };
        for _ in 0..rows {
            let mut index = row;
            for cell in &mut cells[start..][..lens[N - 1]] {
                change(index, cell);
                index[N - 1] += 1;
            }
            for axis in (0..N - 1).rev() {
                (row[axis], start) = (row[axis] + 1, start + strides[axis]);
                if row[axis] < first[axis] + lens[axis] {
                    break;
                }
                (row[axis], start) = (first[axis], start - lens[axis] * strides[axis]);
            }
        }
    }
}

const RANK: &str = "a block has its grid's dimensions";

impl<T: Element, const N: usize> Block<T, N>
where
    Dim<[usize; N]>: Dimension,
{
    /// The PE's own cells.
    pub fn view(&self) -> ArrayView<'_, T, Dim<[usize; N]>> {
        self.cells().into_dimensionality().expect(RANK)
    }

    /// The PE's own cells, to change.
    pub fn view_mut(&mut self) -> ArrayViewMut<'_, T, Dim<[usize; N]>> {
        self.cells_mut().into_dimensionality().expect(RANK)
    }

    /// Those cells and their ghosts. It is contiguous, so `as_slice` gives a plain slice.
    pub fn padded(&self) -> ArrayView<'_, T, Dim<[usize; N]>> {
        self.padded.view().into_dimensionality().expect(RANK)
    }

    /// Those cells and their ghosts, to change; for example to set a boundary.
    pub fn padded_mut(&mut self) -> ArrayViewMut<'_, T, Dim<[usize; N]>> {
        self.padded.view_mut().into_dimensionality().expect(RANK)
    }
}

impl<T, const N: usize> fmt::Debug for Block<T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("padded", &self.padded.shape()).field("ghosts", &self.ghosts).finish()
    }
}
