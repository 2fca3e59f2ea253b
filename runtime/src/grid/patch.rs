//! Reading and changing any patch of a grid, and copying a whole one.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::Range;

use ndarray::{Array, ArrayD, ArrayView, ArrayViewD, ArrayViewMutD, Dim, Dimension};
use serde::{Deserialize, Serialize};

use super::block::{cut, cut_mut};
use super::layout::{Patch, volume, within};
use super::strided::{copy, to_vec};
use super::{Block, Grid, GridLayout};
use crate::array::Plain;
use crate::team::Call;
use crate::update::{Store, Update};
use crate::{Am, Element, Error, Pending, Result, RwDarc, World, pages};

/// The most bytes in one message, and the most messages that are under way.
const PIECE: usize = 512 << 10;
const WINDOW: usize = 8;

fn apply<T, U: Update<T, Operand: Element>>(mut cells: ArrayViewMutD<'_, T>, operands: ArrayViewD<'_, U::Operand>) {
    cells.zip_mut_with(&operands, |cell, &operand| U::apply(cell, operand));
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Element")]
struct Get<T, const N: usize>(RwDarc<Block<T, N>>, Patch);

impl<T: Element, const N: usize> Am for Get<T, N> {
    type Output = Plain<T>;

    async fn run(self, _: &World) -> Plain<T> {
        // This fails only when the job has ended, and then no reply leaves.
        self.0.read_async().await.map_or(Plain(Vec::new()), |block| Plain(to_vec(cut(block.cells(), &self.1))))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Element, U::Operand: Element")]
struct Change<T, U: Update<T>, const N: usize>(RwDarc<Block<T, N>>, Patch, Plain<U::Operand>, PhantomData<fn() -> U>);

impl<T: Element, U: Update<T, Operand: Element>, const N: usize> Am for Change<T, U, N> {
    type Output = ();

    async fn run(self, _: &World) {
        let Self(block, patch, Plain(operands), _) = self;
        let Ok(mut block) = block.write_async().await else { return };
        let cells = cut_mut(block.cells_mut(), &patch);
        let operands = ArrayViewD::from_shape(cells.shape(), &operands).expect("there is an operand for each cell");
        apply::<T, U>(cells, operands);
    }
}

impl<T: Element, const N: usize> Grid<T, N> {
    fn check(&self, patch: &Patch) -> Result<()> {
        if patch.iter().zip(self.shape()).all(|(range, len)| range.start <= range.end && range.end <= len) {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!("the patch {patch:?} does not fit in a grid of {:?}", self.shape())))
    }

    /// Takes this PE's piece of `patch` out of `pieces`, and returns where it is in the block and in `patch`.
    fn take_own(&self, patch: &Patch, pieces: &mut Vec<(usize, Patch)>) -> Option<[Patch; 2]> {
        let (me, piece) = pieces.remove(pieces.iter().position(|&(pe, _)| pe == self.team.my_pe())?);
        Some([within(&piece, &self.geometry.block(me)), within(&piece, patch)])
    }

    /// Cuts the `pieces` of `patch` into ones for a message each, with cells of `size` bytes. `send` gets the owner of each, and
    /// where it is in that one's block and in `patch`; `take` gets the latter, and the answer.
    #[track_caller]
    fn visit<R>(
        &self,
        call: &'static str,
        patch: &Patch,
        mut pieces: Vec<(usize, Patch)>,
        size: usize,
        send: &dyn Fn(usize, Patch, &Patch) -> Pending<R>,
        take: &mut dyn FnMut(&Patch, R),
    ) -> Result<()> {
        // A handler would wait for ever for a guard of this thread's.
        drop(self.read_for(call)?);
        if pieces.is_empty() {
            // The program may be watching its own cells for a peer's change.
            self.team.world().poll()?;
        }
        let (mut calls, mut outcome) = (VecDeque::new(), Ok(()));
        while !(pieces.is_empty() && calls.is_empty()) {
            match pieces.pop_if(|_| calls.len() < WINDOW) {
                Some((pe, mut piece)) if volume(&piece) > PIECE.div_ceil(size.max(1)) => {
                    let axis = piece.iter().position(|range| range.len() > 1).expect("it has several cells");
                    let (mut later, middle) = (piece.clone(), piece[axis].start.midpoint(piece[axis].end));
                    (piece[axis].end, later[axis].start) = (middle, middle);
                    pieces.extend([(pe, later), (pe, piece)]);
                }
                Some((pe, piece)) => {
                    let here = within(&piece, patch);
                    calls.push_back((send(pe, within(&piece, &self.geometry.block(pe)), &here), here));
                }
                None => {
                    let (call, here) = calls.pop_front().expect("there are calls if no piece can go");
                    outcome = outcome.and(call.wait().map(|answer| take(&here, answer)));
                }
            }
        }
        outcome
    }

    #[track_caller]
    fn fetch(&self, call: &'static str, patch: &Patch, mut target: ArrayViewMutD<'_, T>) -> Result<()> {
        let send = |pe, there, _: &Patch| self.team.call_async(pe, Get(self.block.clone(), there));
        let mut pieces = self.geometry.split(patch);
        if let Some([there, here]) = self.take_own(patch, &mut pieces) {
            copy(cut_mut(target.view_mut(), &here), cut(self.read_for(call)?.cells(), &there));
        }
        self.visit(call, patch, pieces, size_of::<T>(), &send, &mut |here, Plain(cells)| {
            let target = cut_mut(target.view_mut(), here);
            let cells = ArrayViewD::from_shape(target.shape(), &cells).expect("the answer has every cell");
            copy(target, cells);
        })
    }

    /// A new grid, whose axis `k` is this one's `axes[k]`.
    #[track_caller]
    fn copy_to(&self, call: Call, layout: GridLayout<N>, axes: [usize; N]) -> Result<Self> {
        // The others would wait for ever for a guard of this thread's.
        self.team.settle(call, "copying a grid", self.read_for(call.name).map(drop))?;
        let new = self.team.grid(layout)?;
        let (ranges, from) =
            (new.local_ranges(), Vec::from_iter((0..N).filter_map(|old| axes.iter().position(|&axis| axis == old))));
        let patch = from.iter().map(|&axis| ranges[axis].clone()).collect();
        let copied =
            new.write().and_then(|mut block| self.fetch(call.name, &patch, block.cells_mut().permuted_axes(from)));
        self.team.settle(call, "copying a grid", copied).map(|()| new)
    }

    /// A copy with another layout of the same shape, such as slabs in place of cubes. Its ghosts are zero. Collective.
    #[track_caller]
    pub fn redistribute(&self, layout: GridLayout<N>) -> Result<Self> {
        let call = self.call("redistribute");
        self.team.meet_with(call, &format!("{layout:?}"))?;
        if layout.shape != self.shape() {
            return Err(Error::InvalidArgument(format!(
                "a grid of {:?} cannot become one of {:?}",
                self.shape(),
                layout.shape
            )));
        }
        self.copy_to(call, layout, std::array::from_fn(|axis| axis))
    }

    /// A copy whose axis `k` is this one's `axes[k]`, as in NumPy. The blocks are cut as this one's layout says, so slabs of
    /// rows become slabs of what were columns. Its ghosts are zero. Collective.
    #[track_caller]
    pub fn transpose(&self, axes: [usize; N]) -> Result<Self> {
        let call = self.call("transpose");
        self.team.meet_with(call, &format!("{axes:?}"))?;
        if !(0..N).all(|axis| axes.contains(&axis)) {
            return Err(Error::InvalidArgument(format!("{axes:?} does not name each of {N} axes once")));
        }
        let mut layout = self.layout;
        (layout.shape, layout.periodic) = (axes.map(|axis| layout.shape[axis]), axes.map(|axis| layout.periodic[axis]));
        self.copy_to(call, layout, axes)
    }
}

/// Any patch of cells, whatever PEs have them. These calls are not collective, and what they did is visible everywhere when
/// they return. A patch that does not fit is an error, and touches nothing.
impl<T: Element, const N: usize> Grid<T, N>
where
    Dim<[usize; N]>: Dimension,
{
    /// The cells in these ranges.
    #[track_caller]
    pub fn get(&self, ranges: [Range<usize>; N]) -> Result<Array<T, Dim<[usize; N]>>> {
        let patch = ranges.into();
        self.check(&patch)?;
        let shape = Vec::from_iter(patch.iter().map(ExactSizeIterator::len));
        let mut cells = ArrayD::from_shape_vec(shape, pages::zeroed(volume(&patch))).expect("it has so many");
        self.fetch("get", &patch, cells.view_mut())
            .map(|()| cells.into_dimensionality().expect("it has the grid's dimensions"))
    }

    /// Copies `cells` to the patch that starts at `corner`.
    #[track_caller]
    pub fn put(&self, corner: [usize; N], cells: ArrayView<'_, T, Dim<[usize; N]>>) -> Result<()> {
        self.change::<Store>("put", corner, cells)
    }

    /// Updates each cell of the patch that starts at `corner` with its operand, as in `grid.accumulate(Add, [4, 0], part.view())`.
    /// No other update of a cell comes in the middle of this one's.
    #[track_caller]
    pub fn accumulate<U: Update<T, Operand: Element>>(
        &self,
        _update: U,
        corner: [usize; N],
        operands: ArrayView<'_, U::Operand, Dim<[usize; N]>>,
    ) -> Result<()> {
        self.change::<U>("accumulate", corner, operands)
    }

    #[track_caller]
    fn change<U: Update<T, Operand: Element>>(
        &self,
        call: &'static str,
        corner: [usize; N],
        operands: ArrayView<'_, U::Operand, Dim<[usize; N]>>,
    ) -> Result<()> {
        let operands = operands.into_dyn();
        let patch =
            corner.iter().zip(operands.shape()).map(|(&start, &len)| start..start.saturating_add(len)).collect();
        self.check(&patch)?;
        if let Some(reason) = operands.fold(None, |found, operand| found.or(U::refuse(operand))) {
            return Err(Error::InvalidArgument(format!("cannot update the patch {patch:?}: {reason}")));
        }
        if size_of::<U::Operand>() == 0 {
            return Err(crate::team::zero_sized(std::any::type_name::<U::Operand>()));
        }
        let send = |pe, there, here: &Patch| {
            self.team.call_async(
                pe,
                Change::<T, U, N>(self.block.clone(), there, Plain(to_vec(cut(operands.view(), here))), PhantomData),
            )
        };
        let mut pieces = self.geometry.split(&patch);
        // The program's own update runs in a handler even here, so that a panic in it is an error wherever the cell is.
        if U::IS_PURE.0
            && let Some([there, here]) = self.take_own(&patch, &mut pieces)
        {
            apply::<T, U>(cut_mut(self.write_for(call)?.cells_mut(), &there), cut(operands.view(), &here));
        }
        self.visit(call, &patch, pieces, size_of::<U::Operand>(), &send, &mut |_, ()| ())
    }
}
