//! Reading and changing any patch of a grid, and copying a whole one.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::Range;

use ndarray::{Array, ArrayRef, ArrayView, Dim, Dimension};
use serde::{Deserialize, Serialize};

use super::layout::{Patch, Piece, halve, lens, volume};
use super::strided::{copy, shaped, to_vec, zip};
use super::{Block, Grid, GridLayout};
use crate::array::Plain;
use crate::team::Call;
use crate::update::{Store, Update};
use crate::{Am, Element, Error, Pending, Result, RwDarc, World, pages};

/// The most bytes in one message, and the most messages that are under way.
const PIECE: usize = 512 << 10;
const WINDOW: usize = 8;

impl<T: Element, const N: usize> Block<T, N> {
    #[inline]
    fn apply<U: Update<T, Operand: Element>>(
        &mut self,
        patch: &Patch<N>,
        operands: (&ArrayRef<U::Operand, impl Dimension>, &Patch<N>),
    ) {
        let patch = self.locate(patch);
        zip((&mut self.padded, &patch), operands, U::apply);
    }
}

/// A patch as it travels, since serde has no arrays of any length.
#[derive(Serialize, Deserialize)]
struct Bounds(Plain<[usize; 2]>);

impl Bounds {
    fn new(patch: &[Range<usize>]) -> Self {
        Self(Plain(patch.iter().map(|range| [range.start, range.end]).collect()))
    }

    fn patch<const N: usize>(&self) -> Patch<N> {
        std::array::from_fn(|axis| self.0.0[axis][0]..self.0.0[axis][1])
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Element")]
struct Get<T, const N: usize>(RwDarc<Block<T, N>>, Bounds);

impl<T: Element, const N: usize> Am for Get<T, N> {
    type Output = Plain<T>;

    async fn run(self, _: &World) -> Plain<T> {
        // This fails only when the job has ended, and then no reply leaves.
        let Ok(block) = self.0.read_async().await else { return Plain::default() };
        Plain(to_vec((&block.padded, &block.locate(&self.1.patch()))))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Element, U::Operand: Element")]
struct Change<T, U: Update<T>, const N: usize>(RwDarc<Block<T, N>>, Bounds, Plain<U::Operand>, PhantomData<fn() -> U>);

impl<T: Element, U: Update<T, Operand: Element>, const N: usize> Am for Change<T, U, N> {
    type Output = ();

    async fn run(self, _: &World) {
        let Self(block, bounds, Plain(operands), _) = self;
        let Ok(mut block) = block.write_async().await else { return };
        let patch = bounds.patch();
        let (operands, all) = shaped(&operands, &patch);
        block.apply::<U>(&patch, (&operands, &all));
    }
}

impl<T: Element, const N: usize> Grid<T, N> {
    fn check(&self, patch: &Patch<N>) -> Result<()> {
        if patch.iter().zip(self.shape()).all(|(range, len)| range.start <= range.end && range.end <= len) {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!("the patch {patch:?} does not fit in a grid of {:?}", self.shape())))
    }

    /// The pieces of `patch`: this PE's if it is to be kept `apart`, and the rest.
    #[inline]
    fn split(&self, patch: &Patch<N>, apart: bool) -> (Option<Piece<N>>, Vec<Piece<N>>) {
        let (mut own, mut others) = (None, Vec::new());
        for piece in self.geometry.split(patch) {
            if apart && piece.pe == self.team.my_pe() { own = Some(piece) } else { others.push(piece) }
        }
        (own, others)
    }

    /// Cuts `pieces` into ones for a message each, with cells of `size` bytes. `send` gets each; `take` gets where it is in its
    /// patch, and the answer.
    #[track_caller]
    fn visit<R>(
        &self,
        call: &'static str,
        mut pieces: Vec<Piece<N>>,
        size: usize,
        send: &dyn Fn(&Piece<N>) -> Pending<R>,
        take: &mut dyn FnMut(&Patch<N>, R),
    ) -> Result<()> {
        // A handler would wait for ever for a guard of this thread's.
        self.block.check_may_wait(call)?;
        if pieces.is_empty() {
            // The program may be watching its own cells for a peer's change.
            return self.team.world().poll().map(drop);
        }
        let (mut calls, mut outcome) = (VecDeque::new(), Ok(()));
        while !(pieces.is_empty() && calls.is_empty()) {
            match pieces.pop_if(|_| calls.len() < WINDOW) {
                Some(Piece { pe, there, here }) if volume(&here) > PIECE.div_ceil(size.max(1)) => {
                    let halves = halve(there).into_iter().zip(halve(here)).rev();
                    pieces.extend(halves.map(|(there, here)| Piece { pe, there, here }));
                }
                Some(piece) => calls.push_back((send(&piece), piece.here)),
                None => {
                    let (call, here) = calls.pop_front().expect("there are calls if no piece can go");
                    outcome = outcome.and(call.wait().map(|answer| take(&here, answer)));
                }
            }
        }
        outcome
    }

    #[track_caller]
    fn fetch(&self, call: &'static str, patch: &Patch<N>, target: &mut ArrayRef<T, impl Dimension>) -> Result<()> {
        let send =
            |piece: &Piece<N>| self.team.call_async(piece.pe, Get(self.block.clone(), Bounds::new(&piece.there)));
        let (own, others) = self.split(patch, true);
        if let Some(Piece { there, here, .. }) = own {
            let block = self.read_for(call)?;
            copy((target, &here), (&block.padded, &block.locate(&there)));
        }
        self.visit(call, others, size_of::<T>(), &send, &mut |here, Plain(cells)| {
            let (cells, all) = shaped(&cells, here);
            copy((target, here), (&cells, &all));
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
        let patch = std::array::from_fn(|axis| ranges[from[axis]].clone());
        let copied =
            new.write().and_then(|mut block| self.fetch(call.name, &patch, &mut block.cells_mut().permuted_axes(from)));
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
        self.check(&ranges)?;
        let mut shape = Dim::<[usize; N]>::zeros(N);
        shape.slice_mut().copy_from_slice(&lens(&ranges));
        let mut cells = Array::from_shape_vec(shape, pages::zeroed(volume(&ranges))).expect("it has so many");
        self.fetch("get", &ranges, &mut cells).map(|()| cells)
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
        let patch = std::array::from_fn(|axis| corner[axis]..corner[axis].saturating_add(operands.shape()[axis]));
        self.check(&patch)?;
        if let Some(reason) = operands.fold(None, |found, operand| found.or(U::refuse(operand))) {
            return Err(Error::InvalidArgument(format!("cannot update the patch {patch:?}: {reason}")));
        }
        if size_of::<U::Operand>() == 0 {
            return Err(crate::team::zero_sized(std::any::type_name::<U::Operand>()));
        }
        let send = |Piece { pe, there, here }: &Piece<N>| {
            let (bounds, operands) = (Bounds::new(there), Plain(to_vec((&operands, here))));
            self.team.call_async(*pe, Change::<T, U, N>(self.block.clone(), bounds, operands, PhantomData))
        };
        // The program's own update runs in a handler even here, so that a panic in it is an error wherever the cell is.
        let (own, others) = self.split(&patch, U::IS_PURE.0);
        if let Some(Piece { there, here, .. }) = own {
            self.write_for(call)?.apply::<U>(&there, (&operands, &here));
        }
        self.visit(call, others, size_of::<U::Operand>(), &send, &mut |_, ()| ())
    }
}
