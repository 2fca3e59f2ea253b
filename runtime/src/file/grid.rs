//! Grids as `.npy` files.

use std::path::Path;

use bytemuck::cast_slice;
use ndarray::{ArrayViewD, ArrayViewMutD};

use super::header::{Number, dtype};
use super::npy::{Npy, STEP, save_npy};
use super::{agree, blame};
use crate::grid::{Grid, GridLayout, Patch, copy, cut, cut_mut, to_vec};
use crate::team::Call;
use crate::{Result, Team};

/// Cuts `block` into parts of at most [`STEP`] bytes that are each one run of a file of this `shape` in C order. Calls `visit`
/// on each, with the number in the file of its first element and where it is in the block.
fn for_each_run(
    shape: &[usize],
    block: &Patch,
    size: usize,
    visit: &mut dyn FnMut(usize, &Patch) -> Result<()>,
) -> Result<()> {
    let is_run = |part: &Patch| {
        let rest = part.iter().zip(shape).skip_while(|(range, _)| range.len() == 1).skip(1);
        rest.clone().all(|(range, &len)| range.len() == len)
            && part.iter().map(|range| range.len()).product::<usize>() <= STEP / size
    };
    let mut parts = Vec::from_iter(Some(block.clone()).filter(|block| block.iter().all(|range| !range.is_empty())));
    while let Some(mut part) = parts.pop() {
        if is_run(&part) {
            let first = part.iter().zip(shape).fold(0, |outer, (range, len)| outer * len + range.start);
            visit(
                first,
                &part.iter().zip(block).map(|(range, all)| range.start - all.start..range.end - all.start).collect(),
            )?;
        } else if let Some(axis) = part.iter().position(|range| range.len() > 1) {
            let (mut later, middle) = (part.clone(), part[axis].start.midpoint(part[axis].end));
            (part[axis].end, later[axis].start) = (middle, middle);
            parts.extend([later, part]);
        }
    }
    Ok(())
}

impl<T: Number, const N: usize> Grid<T, N> {
    /// Saves the cells, without the ghosts, as a `.npy` file in C order. If that fails, a file that was there is left as it
    /// was. It needs the `files` feature. Collective.
    #[track_caller]
    pub fn save_npy(&self, path: impl AsRef<Path>) -> Result<()> {
        save_npy(self.team(), (self.call("save_npy"), Ok(())), path.as_ref(), dtype::<T>(), &self.shape(), &|sink| {
            let block = self.read_for("save_npy")?;
            for_each_run(&self.shape(), &self.local_ranges().into(), size_of::<T>(), &mut |first, part| {
                let cells = cut(block.cells(), part);
                match cells.as_slice() {
                    Some(cells) => sink(first, cast_slice(cells)),
                    None => sink(first, cast_slice(&to_vec(cells))),
                }
            })
        })
    }
}

fn load_block<T: Number>(npy: &Npy<'_>, mut block: Patch, mut cells: ArrayViewMutD<'_, T>) -> Result<()> {
    // In Fortran order it is the file of the transpose.
    let (mut shape, mut buffer) = (npy.header.shape.clone(), Vec::new());
    if npy.header.is_fortran {
        (_, _, cells) = (shape.reverse(), block.reverse(), cells.reversed_axes());
    }
    for_each_run(&shape, &block, size_of::<T>(), &mut |first, part| {
        let mut target = cut_mut(cells.view_mut(), part);
        if let Some(target) = target.as_slice_mut() {
            return npy.read(first, target);
        }
        buffer.resize(target.len(), T::zeroed());
        npy.read(first, &mut buffer)?;
        let cells = ArrayViewD::from_shape(target.raw_dim(), &buffer).expect("it has so many");
        copy(target, cells);
        Ok(())
    })
}

impl Team {
    /// Loads a `.npy` file of `T`s with `N` dimensions, in either byte order and in C or Fortran order. `layout` is given
    /// the file's shape in a default layout, and may add ghosts or change its other settings. It needs the `files` feature.
    /// Collective.
    #[track_caller]
    pub fn load_npy_grid<T: Number, const N: usize>(
        &self,
        path: impl AsRef<Path>,
        layout: impl FnOnce(GridLayout<N>) -> GridLayout<N>,
    ) -> Result<Grid<T, N>> {
        let (path, call) = (path.as_ref(), Call::new("load_npy_grid").of::<T>().with(&["dimensions"], [N as i64]));
        let npy = Npy::open(self, call, path, Some(dtype::<T>()))?;
        let wrong = || {
            blame(path)(format!(
                "its shape is {:?}, which does not fit a grid of {N} dimensions or its layout",
                npy.header.shape
            ))
        };
        let shape = npy.header.shape[..].try_into().map_err(|_| wrong())?;
        let grid =
            Some(self.grid(layout(GridLayout::new(shape)))?).filter(|grid| grid.shape() == shape).ok_or_else(wrong)?;
        let loaded = grid.write().and_then(|mut block| load_block(&npy, grid.local_ranges().into(), block.cells_mut()));
        agree(self, path, loaded).map(|()| grid)
    }
}
