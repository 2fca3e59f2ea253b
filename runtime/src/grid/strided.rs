//! Copying a box of cells between two arrays with any strides.

use ndarray::{ArrayViewD, ArrayViewMutD};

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

/// The loops of a copy, outermost first. There are as few as can be, so a short last axis costs no more than a long one.
pub(super) struct Loops(Vec<Loop>);

impl Loops {
    /// For a box of `shape`, with the strides of the target and of the source. It writes in the order of the target's memory.
    pub(super) fn new(shape: &[usize], to: &[isize], from: &[isize]) -> Self {
        let all = shape.iter().zip(to).zip(from).map(|((&len, &to), &from)| Loop { len, to, from });
        let mut loops = Vec::from_iter(all.filter(|it| it.len != 1));
        loops.sort_by_key(|it| std::cmp::Reverse(it.to.unsigned_abs()));
        loops.dedup_by(|inner, outer| {
            let span = |stride: isize| stride.checked_mul(inner.len as isize);
            let follows = (span(inner.to), span(inner.from)) == (Some(outer.to), Some(outer.from));
            if follows {
                *outer = Loop { len: outer.len * inner.len, ..*inner };
            }
            follows
        });
        Self(loops)
    }

    /// # Safety
    /// Each pointer must be to the first cell of a valid box with its strides, and the two must share no cell.
    pub(super) unsafe fn copy<T: Element>(&self, to: *mut T, from: *const T) {
        // SAFETY: the caller's promise.
        unsafe { nest(&self.0, to, from) }
    }
}

impl Loop {
    #[inline(always)]
    fn for_each<T>(self, to: *mut T, from: *const T, mut visit: impl FnMut(*mut T, *const T)) {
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

/// # Safety
/// That of [`Loops::copy`].
unsafe fn nest<T: Element>(loops: &[Loop], to: *mut T, from: *const T) {
    // SAFETY: the caller's promise; and each step of a loop leads to a box of the inner ones.
    unsafe {
        match *loops {
            [] => to.write(from.read()),
            [row] => row.copy(to, from),
            [rows, row] => rows.for_each(to, from, |to, from| row.copy(to, from)),
            [outer, ref inner @ ..] => outer.for_each(to, from, |to, from| nest(inner, to, from)),
        }
    }
}

/// Copies `source` to a `target` of its shape.
pub(crate) fn copy<T: Element>(mut target: ArrayViewMutD<'_, T>, source: ArrayViewD<'_, T>) {
    assert_eq!(target.shape(), source.shape());
    // SAFETY: those are the views' own strides, and one of the views is exclusive.
    unsafe { Loops::new(source.shape(), target.strides(), source.strides()).copy(target.as_mut_ptr(), source.as_ptr()) }
}

/// The cells of `source` in C order.
pub(crate) fn to_vec<T: Element>(source: ArrayViewD<'_, T>) -> Vec<T> {
    let mut cells = bytemuck::zeroed_vec(source.len());
    copy(ArrayViewMutD::from_shape(source.shape(), &mut cells).expect("it has so many"), source);
    cells
}

#[cfg(test)]
mod tests {
    use ndarray::{ArrayD, Slice};

    use super::*;

    #[test]
    fn any_two_views_copy_as_ndarray_assigns() {
        let mut random = fastrand::Rng::with_seed(3);
        for case in 0..3000 {
            let shape = Vec::from_iter((0..random.usize(1..5)).map(|_| [0, 1, 1, 2, 3, 3, 20][random.usize(..7)]));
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
            let [found, mut assigned] = [&mut target, &mut expected].map(|array| {
                let mut view = array.view_mut().permuted_axes(order.clone());
                view.slice_each_axis_inplace(|axis| slices[axis.axis.index()]);
                view
            });
            assigned.assign(&source);
            copy(found, source);
            assert_eq!(target, expected, "case {case}");
        }
    }
}
