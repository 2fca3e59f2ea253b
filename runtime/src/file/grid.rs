//! Grids as `.npy` files.

use std::path::Path;

use bytemuck::cast_slice;
use ndarray::{ArrayViewMutD, AxisDescription, Slice};

use super::header::{Number, dtype};
use super::npy::{Npy, STEP, save_npy};
use super::{agree, blame};
use crate::grid::{Grid, GridLayout, Patch, copy, halve, shaped, to_vec, volume, within};
use crate::team::Call;
use crate::{Result, Team};

/// Cuts `block` into parts of at most [`STEP`] bytes that are each one run of a file of this `shape` in C order. Calls `visit`
/// on each, with the number in the file of its first element and where it is in the block.
fn for_each_run<const N: usize>(
    shape: &[usize],
    block: &Patch<N>,
    size: usize,
    visit: &mut dyn FnMut(usize, &Patch<N>) -> Result<()>,
) -> Result<()> {
    let is_run = |part: &Patch<N>| {
        let mut rest = part.iter().zip(shape).skip_while(|(range, _)| range.len() == 1).skip(1);
        rest.all(|(range, &len)| range.len() == len) && volume(part) <= STEP / size
    };
    let mut parts = Vec::from_iter(Some(block.clone()).filter(|block| volume(block) > 0));
    while let Some(part) = parts.pop() {
        if is_run(&part) {
            visit(
                part.iter().zip(shape).fold(0, |outer, (range, len)| outer * len + range.start),
                &within(&part, block),
            )?;
        } else {
            parts.extend(halve(part).into_iter().rev());
        }
    }
    Ok(())
}

fn slices(patch: &[std::ops::Range<usize>]) -> impl Fn(AxisDescription) -> Slice {
    |axis| Slice::from(patch[axis.axis.index()].clone())
}

impl<T: Number, const N: usize> Grid<T, N> {
    /// Saves the cells, without the ghosts, as a `.npy` file in C order. If that fails, a file that was there is left as it
    /// was. It needs the `files` feature. Collective.
    #[track_caller]
    pub fn save_npy(&self, path: impl AsRef<Path>) -> Result<()> {
        save_npy(self.team(), (self.call("save_npy"), Ok(())), path.as_ref(), dtype::<T>(), &self.shape(), &|sink| {
            let block = self.read_for("save_npy")?;
            for_each_run(&self.shape(), &self.local_ranges(), size_of::<T>(), &mut |first, part| {
                let part = block.locate(part);
                match block.padded.slice_each_axis(slices(&part)).as_slice() {
                    Some(cells) => sink(first, cast_slice(cells)),
                    None => sink(first, cast_slice(&to_vec((&block.padded, &part)))),
                }
            })
        })
    }
}

fn load_block<T: Number, const N: usize>(
    npy: &Npy<'_>,
    mut block: Patch<N>,
    mut cells: ArrayViewMutD<'_, T>,
) -> Result<()> {
    // In Fortran order it is the file of the transpose.
    let (mut shape, mut buffer) = (npy.header.shape.clone(), Vec::new());
    if npy.header.is_fortran {
        (_, _, cells) = (shape.reverse(), block.reverse(), cells.reversed_axes());
    }
    for_each_run(&shape, &block, size_of::<T>(), &mut |first, part| {
        if let Some(target) = cells.slice_each_axis_mut(slices(part)).as_slice_mut() {
            return npy.read(first, target);
        }
        buffer.resize(volume(part), T::zeroed());
        npy.read(first, &mut buffer)?;
        let (found, all) = shaped(&buffer, part);
        copy((&mut cells, part), (&found, &all));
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
        let loaded = grid.write().and_then(|mut block| load_block(&npy, grid.local_ranges(), block.cells_mut()));
        agree(self, path, loaded).map(|()| grid)
    }
}
