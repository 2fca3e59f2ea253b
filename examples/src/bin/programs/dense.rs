//! Dense vectors and matrices, whose speed is that of memory.

use anyhow::{Result, ensure};
use lamellae::array::Layout;
use lamellae::{Array, Sum};
use rayon::prelude::*;

use crate::{Stage, draw};

const TILE: usize = 24;

/// Small whole numbers, so that every order of addition gives one sum.
fn entry(index: usize) -> f64 {
    (draw(index) % 16) as f64
}

/// Writes the transpose of the first `columns` of `from` to `to`. Each has rows of the given width.
fn turn((from, from_width): (&[f64], usize), (to, to_width): (&mut [f64], usize), rows: usize, columns: usize) {
    for top in (0..rows).step_by(TILE) {
        for left in (0..columns).step_by(TILE) {
            for row in top..rows.min(top + TILE) {
                (left..columns.min(left + TILE))
                    .for_each(|column| to[column * to_width + row] = from[row * from_width + column]);
            }
        }
    }
}

/// A matrix of 3,000 rows and columns, cut into blocks of rows.
pub(crate) fn transpose(stage: &Stage<'_>) -> Result<()> {
    let (world, pes) = (stage.world, stage.world.num_pes());
    let height = (3000 / stage.scale.isqrt()).div_ceil(pes);
    let (side, block) = (height * pes, height * height);
    let [all, mine] = [stage.whole(side * side), stage.share(side * side)].map(|part| Vec::from_iter(part.map(entry)));
    let [mut expected, mut other] = [(); 2].map(|()| vec![1.0; all.len()]);
    let band = |(number, to): (usize, &mut [f64])| turn((&all[number * height..], side), (to, side), side, height);
    let serial = || turn((&all, side), (&mut expected, side), side, side);
    stage.references(serial, || other.par_chunks_mut(height * side).enumerate().for_each(band), |(), ()| true)?;
    ensure!(expected == other, "the rayon form is wrong");
    for form in ["all_to_all", "all_to_all_into"] {
        let [mut packed, mut received, mut turned] = [(); 3].map(|()| vec![1.0; mine.len()]);
        stage.together(form, || {
            (0..pes)
                .for_each(|pe| turn((&mine[pe * height..], side), (&mut packed[pe * block..], height), height, height));
            let new = (form == "all_to_all").then(|| world.all_to_all(&packed)).transpose()?;
            let blocks =
                new.as_ref().map_or_else(|| world.all_to_all_into(&packed, &mut received).map(|all| &*all), Ok)?;
            for (number, row) in blocks.chunks(height).enumerate() {
                turned[number % height * side + number / height * height..][..height].copy_from_slice(row);
            }
            Ok(())
        })?;
        ensure!(world.gather(0, turned)?.is_none_or(|found| found == expected), "wrong transpose by {form}");
    }
    Ok(())
}

/// One of several vectors of 20 million elements, as an array and, on PE 0, as it is.
fn vector(stage: &Stage<'_>, number: usize) -> Result<(Array<f64>, Vec<f64>)> {
    let len = 20_000_000 / stage.scale;
    let array = stage.world.array(len, Layout::Block)?;
    array.for_each_mut(|index, element| *element = entry(number * len + index))?;
    Ok((array, stage.whole(len).map(|index| entry(number * len + index)).collect()))
}

pub(crate) fn dot(stage: &Stage<'_>) -> Result<()> {
    let [(x, all_x), (y, all_y)] = [vector(stage, 0)?, vector(stage, 1)?];
    let serial = || all_x.iter().zip(&all_y).map(|(x, y)| x * y).sum::<f64>();
    let expected =
        stage.references(serial, || all_x.par_iter().zip(&all_y).map(|(x, y)| x * y).sum(), PartialEq::eq)?;
    let found = stage.together("zip", || x.iter().zip(&y).map(|(x, y)| x * y).reduce(Sum))?;
    ensure!(expected.is_none_or(|expected| found.unwrap_or(0.0) == expected), "wrong product");
    Ok(())
}

/// Into a new vector, and then in place.
pub(crate) fn axpy(stage: &Stage<'_>) -> Result<()> {
    let [(x, all_x), (y, mut all_y)] = [vector(stage, 0)?, vector(stage, 1)?];
    let serial = || Vec::from_iter(all_x.iter().zip(&all_y).map(|(x, y)| 2.0 * x + y));
    let expected =
        stage.references(serial, || all_x.par_iter().zip(&all_y).map(|(x, y)| 2.0 * x + y).collect(), PartialEq::eq)?;
    let new = stage.together("collect", || x.iter().zip(&y).map(|(x, y)| 2.0 * x + y).collect(Layout::Block))?;

    let (stage, mut other) = (Stage { name: "axpy_in_place", ..*stage }, all_y.clone());
    let serial = || all_y.iter_mut().zip(&all_x).for_each(|(y, x)| *y += 2.0 * x);
    stage.references(serial, || other.par_iter_mut().zip(&all_x).for_each(|(y, x)| *y += 2.0 * x), |(), ()| true)?;
    stage.together("zip_mut", || y.zip_mut(&x, |y, x| *y += 2.0 * x))?;
    if let Some(expected) = expected {
        ensure!([new.to_vec()?, y.to_vec()?, all_y, other].iter().all(|found| *found == expected), "wrong sum");
    }
    Ok(())
}

/// Keeps about half of a vector's elements, in a new one.
pub(crate) fn select(stage: &Stage<'_>) -> Result<()> {
    let ((array, all), is_small) = (vector(stage, 0)?, |value: &f64| *value < 8.0);
    let serial = || Vec::from_iter(all.iter().copied().filter(is_small));
    let expected = stage.references(serial, || all.par_iter().copied().filter(is_small).collect(), PartialEq::eq)?;
    let found = stage.together("filter", || array.iter().filter(is_small).collect(Layout::Block))?;
    ensure!(expected.is_none() || expected == Some(found.to_vec()?), "wrong selection");
    Ok(())
}
