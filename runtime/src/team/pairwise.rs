//! Folds and scans of one PE's elements whose rounding error grows with the logarithm of their number.
//!
//! They combine the elements in a tree that depends on nothing but their number and the operator. It keeps their order, except
//! in a reduction by an operator that [has lanes](Op::has_lanes). Integers do not round, so their scans need no tree.

use super::call::is_integer;
use super::{Op, Private};

/// The most elements that are combined without splitting them in two.
const LEAF: usize = 64;
const SCAN_LEAF: usize = 8;

/// Numbers are combined in so many lanes side by side, each of which takes up to so many in a row.
const LANES: usize = 16;
const DEPTH: usize = 16;

/// Combines all of `values`.
pub(crate) fn fold<T: Copy>(values: &[T], op: &impl Op<T>) -> Option<T> {
    fold_with(values, op, &mut || ())
}

/// The same, with a call of `on_leaf` for every [`LEAF`] values or fewer.
pub(crate) fn fold_with<T: Copy>(values: &[T], op: &impl Op<T>, on_leaf: &mut impl FnMut()) -> Option<T> {
    fold_tree::<T, true>(values, op, on_leaf)
}

/// Combines all of `values` in order, as a scan of them does.
pub(crate) fn fold_in_order<T: Copy + 'static>(values: &[T], op: &impl Op<T>) -> Option<T> {
    if is_integer::<T>() {
        return values.iter().copied().reduce(|left, right| op.combine(left, right));
    }
    fold_tree::<T, false>(values, op, &mut || ())
}

fn fold_tree<T: Copy, const MAY_REORDER: bool>(values: &[T], op: &impl Op<T>, on_leaf: &mut impl FnMut()) -> Option<T> {
    let (has_lanes, fold_part) = (MAY_REORDER && op.has_lanes(Private), fold_tree::<T, MAY_REORDER>);
    let both = |left, right| op.combine(left, right);
    if op.is_choice(Private) {
        let leaves = values.chunks(LEAF).inspect(|_| on_leaf());
        return leaves.flatten().copied().reduce(both);
    }
    let (longest, unit) = if has_lanes { (LANES * DEPTH, LEAF) } else { (LEAF, 8) };
    if values.len() > longest {
        let (left, right) = values.split_at((values.len() / 2).next_multiple_of(unit));
        return Some(both(fold_part(left, op, on_leaf)?, fold_part(right, op, on_leaf)?));
    }
    if has_lanes && let (leaves @ [_, ..], rest) = values.as_chunks() {
        leaves.iter().for_each(|_| on_leaf());
        let total = fold_lanes(leaves, op);
        return Some(if rest.is_empty() { total } else { both(total, fold_part(rest, op, on_leaf)?) });
    }
    on_leaf();
    let four = |part: &[T]| both(both(part[0], part[1]), both(part[2], part[3]));
    let (eights, rest) = values.as_chunks::<8>();
    eights.iter().map(|eight| both(four(&eight[..4]), four(&eight[4..]))).chain(rest.iter().copied()).reduce(both)
}

/// Folds every [`LANES`]th value into one, which the compiler does with vectors, and then those.
#[inline(always)]
fn fold_lanes<T: Copy>(leaves: &[[T; LEAF]], op: &impl Op<T>) -> T {
    let fold_in = |lanes: &mut [T], row: &[T]| {
        for at in 0..lanes.len() {
            lanes[at] = op.combine(lanes[at], row[at]);
        }
    };
    let (rows, _) = leaves.as_flattened().as_chunks::<LANES>();
    let mut lanes = rows[0];
    for row in &rows[1..] {
        fold_in(&mut lanes, row);
    }
    for half in [8, 4, 2, 1] {
        let (lower, upper) = lanes.split_at_mut(half);
        fold_in(lower, upper);
    }
    lanes[0]
}

/// Replaces each value with the combination of `before` and the values up to it.
pub(crate) fn scan<T: Copy + 'static>(values: &mut [T], before: Option<T>, op: &impl Op<T>) {
    if is_integer::<T>()
        && let [first, rest @ ..] = values
    {
        *first = before.map_or(*first, |before| op.combine(before, *first));
        rest.iter_mut().fold(*first, |earlier, value| {
            *value = op.combine(earlier, *value);
            *value
        });
    } else {
        scan_tree(values, before, op);
    }
}

/// It returns the combination of the values alone.
fn scan_tree<T: Copy>(values: &mut [T], before: Option<T>, op: &impl Op<T>) -> Option<T> {
    let after = |earlier: Option<T>, value| earlier.map_or(value, |earlier| op.combine(earlier, value));
    if values.len() > SCAN_LEAF {
        let (left, right) = values.split_at_mut((values.len() / 2).next_multiple_of(SCAN_LEAF));
        let first = scan_tree(left, before, op)?;
        return Some(op.combine(first, scan_tree(right, Some(after(before, first)), op)?));
    }
    let mut total = None;
    for value in values {
        *value = after(before, *total.insert(after(total, *value)));
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Sum;

    #[test]
    fn every_length_keeps_its_order() {
        let join = |left: [usize; 2], right: [usize; 2]| {
            assert_eq!(left[1], right[0]);
            [left[0], right[1]]
        };
        for len in 0..300 {
            let mut spans = Vec::from_iter((1..=len).map(|at| [at, at + 1]));
            let whole = (len > 0).then_some([1, len + 1]);
            assert_eq!((fold(&spans, &join), scan_tree(&mut spans, Some([0, 1]), &join)), (whole, whole));
            assert!(spans.into_iter().eq((1..=len).map(|at| [0, at + 1])));
        }
    }

    #[test]
    fn numbers_of_every_length_are_each_taken_once() {
        for len in 1..1100u64 {
            let (numbers, mut leaves) = (Vec::from_iter((1..=len).map(|at| at * at)), 0);
            assert_eq!(fold_with(&numbers, &Sum, &mut || leaves += 1), Some(len * (len + 1) * (2 * len + 1) / 6));
            assert_eq!(leaves, numbers.len().div_ceil(LEAF));
        }
    }

    #[test]
    fn values_that_cancel_their_neighbours_do_not_overflow() {
        assert_eq!(fold(&[2f32, 0.5].repeat(512), &crate::Product), Some(1.0));
        assert_eq!(fold_in_order(&[f32::MAX, -f32::MAX].repeat(512), &Sum), Some(0.0));
    }

    #[test]
    fn ones_are_counted_past_where_a_running_sum_stops() {
        let mut ones = vec![1f32; 17_000_000];
        assert_eq!((fold(&ones, &Sum), scan_tree(&mut ones, None, &Sum)), (Some(17e6), Some(17e6)));
        assert_eq!(ones.last(), Some(&17e6));
        ones.fill(1.0);
        scan(&mut ones, None, &Sum);
        assert_eq!(ones.last(), Some(&17e6));
    }
}
