//! Arrays of several dimensions that are cut into a block for each PE, with ghost cells. It needs the `grid` feature.
//!
//! ```
//! use lamellae::grid::GridLayout;
//! use lamellae::grid::ndarray::{Zip, s};
//!
//! # lamellae::run(|world| {
//! let layout = GridLayout::new([64, 48]).ghosts(1).periodic([true, true]);
//! let (mut old, mut new) = (world.grid::<f64, 2>(layout)?, world.grid::<f64, 2>(layout)?);
//! old.for_each_mut(|[row, column], cell| *cell = if (row, column) == (0, 0) { 4.0 } else { 0.0 })?;
//! for _step in 0..1 {
//!     old.update_halo()?;
//!     let (from, mut to) = (old.read()?, new.write()?);
//!     Zip::from(to.view_mut()).and(from.padded().windows([3, 3])).for_each(|cell, around| {
//!         *cell = (around[[0, 1]] + around[[2, 1]] + around[[1, 0]] + around[[1, 2]]) / 4.0;
//!     });
//!     drop((from, to));
//!     std::mem::swap(&mut old, &mut new);
//! }
//! world.barrier()?;
//! assert_eq!(old.get([63..64, 0..2])?.slice(s![0, ..]).to_vec(), [1.0, 0.0]);
//! # Ok::<(), lamellae::Error>(()) }).unwrap();
//! ```

mod block;
mod halo;
mod layout;
mod patch;
mod strided;

use std::fmt;
use std::ops::Range;

pub use block::Block;
use halo::Exchange;
pub use halo::Halo;
use layout::Geometry;
pub use layout::GridLayout;
#[cfg(feature = "files")]
pub(crate) use layout::{Patch, halve, volume, within};
/// The version of `ndarray` that the views are from.
pub use ndarray;
#[cfg(feature = "files")]
pub(crate) use strided::{copy, shaped, to_vec};

use crate::team::Call;
use crate::{Element, ReadGuard, Result, RwDarc, Team, WriteGuard};

/// An array of `N` dimensions, of which each PE of a team has one [`Block`]. Make one with [`Team::grid`].
///
/// Each block has a fair reader-writer lock. Other PEs' [`get`](Self::get), [`put`](Self::put) and
/// [`accumulate`](Self::accumulate) wait for its guards, and a thread that has one can make no other call on the grid that
/// reads or writes cells: that fails with [`Error::WouldDeadlock`](crate::Error::WouldDeadlock).
pub struct Grid<T, const N: usize> {
    team: Team,
    layout: GridLayout<N>,
    geometry: Geometry,
    block: RwDarc<Block<T, N>>,
    exchange: Exchange<T>,
}

impl Team {
    /// Makes a [`Grid`] of zeroed cells. Any shape suits any number of PEs; some may get no cells. Collective.
    #[track_caller]
    pub fn grid<T: Element, const N: usize>(&self, layout: GridLayout<N>) -> Result<Grid<T, N>> {
        let call = Call::new("grid").of::<T>();
        self.meet_with(call, &format!("{layout:?}"))?;
        let geometry = layout.geometry(self.num_pes(), size_of::<T>())?;
        let block = self.settle(call, "`grid`", Block::new(&geometry, self))?;
        let exchange = Exchange::new(self, &geometry)?;
        Ok(Grid { team: self.clone(), layout, geometry, block: self.local_rw_darc(block)?, exchange })
    }
}

impl<T: Element, const N: usize> Grid<T, N> {
    /// The team that made the grid.
    pub fn team(&self) -> &Team {
        &self.team
    }

    /// The layout that it was made with.
    pub fn layout(&self) -> GridLayout<N> {
        self.layout
    }

    /// How many cells there are along each axis, on all PEs together.
    pub fn shape(&self) -> [usize; N] {
        self.layout.shape
    }

    /// The indices of this PE's cells along each axis.
    pub fn local_ranges(&self) -> [Range<usize>; N] {
        let block = self.geometry.block(self.team.my_pe());
        std::array::from_fn(|axis| block[axis].clone())
    }

    /// The PE that has the cell at `index`, if there is such a cell.
    pub fn owner(&self, index: [usize; N]) -> Option<usize> {
        let is_inside = index.iter().zip(self.shape()).all(|(&at, len)| at < len);
        let axes = self.geometry.axes.iter().zip(index);
        is_inside.then(|| axes.fold(0, |pe, (axis, at)| pe * axis.blocks + axis.owner(at)))
    }

    /// This PE's block, to read.
    #[track_caller]
    pub fn read(&self) -> Result<ReadGuard<Block<T, N>>> {
        self.read_for("read")
    }

    /// [`read`](Self::read), as a step of `call`.
    #[track_caller]
    pub(crate) fn read_for(&self, call: &'static str) -> Result<ReadGuard<Block<T, N>>> {
        self.block.guarded().read(call)
    }

    /// This PE's block, to change.
    #[track_caller]
    pub fn write(&self) -> Result<WriteGuard<Block<T, N>>> {
        self.write_for("write")
    }

    #[track_caller]
    fn write_for(&self, call: &'static str) -> Result<WriteGuard<Block<T, N>>> {
        self.block.guarded().write(call)
    }

    /// The signature of a collective on the grid.
    pub(crate) fn call(&self, name: &'static str) -> Call {
        Call::new(name).of::<T>().with(&["grid number"], [self.block.number()])
    }

    /// Has each PE call `change` with the index of each of its cells, and the cell, and waits for all of them. Collective.
    #[track_caller]
    pub fn for_each_mut(&self, change: impl FnMut([usize; N], &mut T)) -> Result<()> {
        let (first, call) = (self.local_ranges().map(|range| range.start), self.call("for_each_mut"));
        self.team.meet(call)?;
        let changed = self.write_for(call.name).map(|mut block| block.for_each_mut(first, change));
        self.team.settle(call.midway(), "`for_each_mut`", changed)
    }
}

impl<T, const N: usize> fmt::Debug for Grid<T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grid").field("layout", &self.layout).finish_non_exhaustive()
    }
}
