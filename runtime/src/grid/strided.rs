//! Copying or updating a box of cells between two arrays with any strides.

use ndarray::{ArrayRef, ArrayViewD, ArrayViewMutD, Dimension};

use super::layout::{Patch, lens, whole};
use crate::Element;

/// A run of fewer bytes is quicker to copy without a call.
const SHORT: usize = 64;

/// One loop of a copy: how many steps it takes, and how many cells each moves in the target and in the source.
#[derive(Clone, Copy)]
struct Loop {
    len: usize,
    to: isize,
    from: isize,
}

/// Orders `loops` as the target's memory is, outermost first, and merges them. Returns how many are left: as few as can be, so a
/// short last axis costs no more than a long one.
#[inline]
fn arrange(loops: &mut [Loop]) -> usize {
    loops.sort_unstable_by_key(|it| std::cmp::Reverse(it.to.unsigned_abs()));
    let mut count = 0;
    for at in 0..loops.len() {
        let inner = loops[at];
        let span = |stride: isize| stride.checked_mul(inner.len as isize);
        match loops[..count].last_mut() {
            _ if inner.len == 1 => {}
            Some(outer) if (span(inner.to), span(inner.from)) == (Some(outer.to), Some(outer.from)) => {
                *outer = Loop { len: outer.len * inner.len, ..inner };
            }
            _ => (loops[count], count) = (inner, count + 1),
        }
    }
    count
}

/// The [arranged](arrange) loops of a copy that is made many times.
pub(super) struct Loops(Vec<Loop>);

impl Loops {
    /// For a box of `shape`, with the strides of the target and of the source.
    pub(super) fn new(shape: &[usize], to: &[isize], from: &[isize]) -> Self {
        let mut loops =
            Vec::from_iter(shape.iter().zip(to).zip(from).map(|((&len, &to), &from)| Loop { len, to, from }));
        let count = arrange(&mut loops);
        loops.truncate(count);
        Self(loops)
    }

    /// # Safety
    /// Each pointer must be to the first cell of a valid box with its strides, and the two must share no cell.
    pub(super) unsafe fn copy<T: Element>(&self, to: *mut T, from: *const T) {
        // SAFETY: the caller's promise.
        nest(&self.0, to, from, &|row, to, from| unsafe { row.copy(to, from) });
    }
}

impl Loop {
    #[inline(always)]
    fn for_each<T, O>(self, to: *mut T, from: *const O, mut visit: impl FnMut(*mut T, *const O)) {
        (0..self.len as isize)
            .for_each(|at| visit(to.wrapping_offset(at * self.to), from.wrapping_offset(at * self.from)));
    }

    /// # Safety
    /// That of [`Loops::copy`].
    #[inline(always)]
    unsafe fn copy<T: Element>(self, to: *mut T, from: *const T) {
        if (self.to, self.from) == (1, 1) && self.len * size_of::<T>() >= SHORT {
            // SAFETY: the caller's promise.
            unsafe { to.copy_from_nonoverlapping(from, self.len) }
        } else {
            // SAFETY: the caller's promise.
            self.for_each(to, from, |to, from| unsafe { to.write(from.read()) });
        }
    }
}

/// Calls `visit` with the innermost loop, and the first cells of each row that it runs along.
fn nest<T, O>(loops: &[Loop], to: *mut T, from: *const O, visit: &impl Fn(Loop, *mut T, *const O)) {
    match *loops {
        [] => visit(Loop { len: 1, to: 0, from: 0 }, to, from),
        [row] => visit(row, to, from),
        [rows, row] => rows.for_each(to, from, |to, from| visit(row, to, from)),
        [outer, ref inner @ ..] => outer.for_each(to, from, |to, from| nest(inner, to, from, visit)),
    }
}

/// The strides of `array`, and how many cells after its first `patch` starts.
#[inline]
fn locate<T, D: Dimension, const N: usize>(array: &ArrayRef<T, D>, patch: &Patch<N>) -> ([isize; N], isize) {
    let strides: [isize; N] = array.strides().try_into().expect("a patch has its array's dimensions");
    assert!(patch.iter().zip(array.shape()).all(|(range, &len)| range.end <= len), "the patch is outside the array");
    (strides, patch.iter().zip(strides).map(|(range, stride)| (range.start as isize).wrapping_mul(stride)).sum())
}

/// [`nest`] for two patches of one shape, which it checks. Slicing by `ndarray` would take most of a small patch's time.
#[inline]
fn for_each_row<T, O, const N: usize>(
    (target, there): (&mut ArrayRef<T, impl Dimension>, &Patch<N>),
    (source, here): (&ArrayRef<O, impl Dimension>, &Patch<N>),
    visit: impl Fn(Loop, *mut T, *const O),
) {
    let shape = lens(there);
    assert_eq!(shape, lens(here));
    if !shape.contains(&0) {
        let ((to, first), (from, other)) = (locate(target, there), locate(source, here));
        let mut loops: [_; N] = std::array::from_fn(|axis| Loop { len: shape[axis], to: to[axis], from: from[axis] });
        let count = arrange(&mut loops);
        nest(
            &loops[..count],
            target.as_mut_ptr().wrapping_offset(first),
            source.as_ptr().wrapping_offset(other),
            &visit,
        );
    }
}

/// Copies a patch of one array to a patch of another.
pub(crate) fn copy<T: Element, const N: usize>(
    target: (&mut ArrayRef<T, impl Dimension>, &Patch<N>),
    source: (&ArrayRef<T, impl Dimension>, &Patch<N>),
) {
    // SAFETY: each row is inside both arrays, and one of them is exclusive.
    for_each_row(target, source, |row, to, from| unsafe { row.copy(to, from) });
}

/// Calls `change` with each cell of the target's patch, and the one at its place in the source's.
pub(super) fn zip<T, O: Copy, const N: usize>(
    target: (&mut ArrayRef<T, impl Dimension>, &Patch<N>),
    source: (&ArrayRef<O, impl Dimension>, &Patch<N>),
    change: impl Fn(&mut T, O),
) {
    // SAFETY: as in `copy`.
    let change = |to: *mut T, from: *const O| unsafe { change(&mut *to, from.read()) };
    for_each_row(target, source, |row, to, from| match row {
        // With constant steps, the loop is made of vectors.
        Loop { len, to: 1, from: 1 } => Loop { len, to: 1, from: 1 }.for_each(to, from, change),
        _ => row.for_each(to, from, change),
    });
}

/// The cells of a patch, in C order.
pub(crate) fn to_vec<T: Element, const N: usize>(source: (&ArrayRef<T, impl Dimension>, &Patch<N>)) -> Vec<T> {
    let shape = lens(source.1);
    let mut cells = vec![T::zeroed(); shape.iter().product()];
    copy((&mut ArrayViewMutD::from_shape(&shape[..], &mut cells).expect("it has so many"), &whole(shape)), source);
    cells
}

/// The `cells` of `patch`, which are in C order, as an array; and the patch that is all of that.
pub(crate) fn shaped<'a, T, const N: usize>(cells: &'a [T], patch: &Patch<N>) -> (ArrayViewD<'a, T>, Patch<N>) {
    (ArrayViewD::from_shape(&lens(patch)[..], cells).expect("every cell is there"), whole(lens(patch)))
}

#[cfg(test)]
mod tests {
    use ndarray::{ArrayD, AxisDescription, Slice};

    use super::*;

    #[test]
    fn any_two_views_copy_as_ndarray_assigns() {
        let mut random = fastrand::Rng::with_seed(3);
        for case in 0..3000 {
            let shape = Vec::from_iter((0..4).map(|_| [0, 1, 1, 1, 2, 2, 3, 3, 3, 20][random.usize(..10)]));
            // An array that holds such a box, the order of its axes, and the box's slices of them.
            let [(mut target, order, slices), (source, source_order, source_slices)] =
                [0, 1 << 30].map(|first: u32| {
                    let mut order = Vec::from_iter(0..shape.len());
                    random.bool().then(|| random.shuffle(&mut order));
                    let steps = Vec::from_iter(shape.iter().map(|_| [1, 1, 1, 1, -1, 2_isize][random.usize(..6)]));
                    let (mut lens, mut slices) = (shape.clone(), Vec::new());
                    for (axis, step) in steps.into_iter().enumerate() {
                        let start = random.usize(..4) / 3;
                        lens[order[axis]] = start + shape[axis] * step.unsigned_abs();
                        slices.push(Slice::new(start as isize, None, step));
                    }
                    let cells = (first..).take(lens.iter().product()).collect();
                    (ArrayD::from_shape_vec(lens, cells).unwrap(), order, slices)
                });
            let mut source = source.view().permuted_axes(source_order);
            source.slice_each_axis_inplace(|axis| source_slices[axis.axis.index()]);
            let mut expected = target.clone();
            let [mut found, mut assigned] = [&mut target, &mut expected].map(|array| {
                let mut view = array.view_mut().permuted_axes(order.clone());
                view.slice_each_axis_inplace(|axis| slices[axis.axis.index()]);
                view
            });
            let patch: Patch<4> = std::array::from_fn(|axis| (random.usize(..4) / 3).min(shape[axis])..shape[axis]);
            let part = |axis: AxisDescription| Slice::from(patch[axis.axis.index()].clone());
            assigned.slice_each_axis_mut(part).assign(&source.slice_each_axis(part));
            match case % 2 {
                0 => copy((&mut found, &patch), (&source, &patch)),
                _ => zip((&mut found, &patch), (&source, &patch), |cell, other| *cell = other),
            }
            assert_eq!(target, expected, "case {case}");
        }
    }
}
