//! Conjugate gradients on a sparse matrix: the 7-point Laplacian of a cube of a million cells, in compressed rows.

use std::ops::Range;

use anyhow::{Result, ensure};
use lamellae::Sum;
use lamellae::array::{Layout, LocalLock};
use rayon::prelude::*;

use crate::{Stage, are_close, draw};

const STEPS: usize = 30;

/// Some consecutive rows.
struct Matrix {
    starts: Vec<usize>,
    columns: Vec<u32>,
    values: Vec<f64>,
}

impl Matrix {
    fn new(side: usize, rows: Range<usize>) -> Self {
        let mut matrix = Self { starts: vec![0], columns: Vec::new(), values: Vec::new() };
        for row in rows {
            let beside = |step: usize| {
                let place = row / step % side;
                [(place > 0).then(|| row - step), (place + 1 < side).then_some(row + step)]
            };
            matrix.columns.extend([1, side, side * side].into_iter().flat_map(beside).flatten().map(|at| at as u32));
            matrix.values.resize(matrix.columns.len(), -1.0);
            matrix.columns.push(row as u32);
            matrix.values.push(6.5);
            matrix.starts.push(matrix.columns.len());
        }
        matrix
    }

    /// One row's product, where `columns` say where in `vector` each entry's factor is.
    #[inline(always)]
    fn row(&self, row: usize, columns: &[u32], vector: &[f64]) -> f64 {
        let entries = self.starts[row]..self.starts[row + 1];
        self.values[entries.clone()].iter().zip(&columns[entries]).map(|(value, &at)| value * vector[at as usize]).sum()
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The steps on some `rows` of the vectors. `multiply` fills its second argument, and `total` sums over all rows.
fn solve(
    rows: Range<usize>,
    mut multiply: impl FnMut(&[f64], &mut [f64]) -> lamellae::Result<()>,
    total: impl Fn(f64) -> lamellae::Result<f64>,
) -> lamellae::Result<Vec<f64>> {
    let mut residual = Vec::from_iter(rows.clone().map(right_side));
    let (mut answer, mut direction, mut product) = (vec![0.0; rows.len()], residual.clone(), vec![0.0; rows.len()]);
    let mut square = total(dot(&residual, &residual))?;
    for _ in 0..STEPS {
        multiply(&direction, &mut product)?;
        let length = square / total(dot(&direction, &product))?;
        answer.iter_mut().zip(&direction).for_each(|(answer, direction)| *answer += length * direction);
        residual.iter_mut().zip(&product).for_each(|(residual, product)| *residual -= length * product);
        let before = std::mem::replace(&mut square, total(dot(&residual, &residual))?);
        direction
            .iter_mut()
            .zip(&residual)
            .for_each(|(direction, residual)| *direction = residual + square / before * *direction);
    }
    Ok(answer)
}

fn right_side(row: usize) -> f64 {
    (draw(row) % 100) as f64
}

fn solve_by_rayon(matrix: &Matrix, len: usize) -> Vec<f64> {
    let dot =
        |a: &[f64], b: &[f64]| a.par_chunks(1 << 14).zip(b.par_chunks(1 << 14)).map(|(a, b)| dot(a, b)).sum::<f64>();
    let mut residual: Vec<_> = (0..len).into_par_iter().map(right_side).collect();
    let (mut answer, mut direction, mut product) = (vec![0.0; len], residual.clone(), vec![0.0; len]);
    let mut square = dot(&residual, &residual);
    for _ in 0..STEPS {
        product
            .par_iter_mut()
            .enumerate()
            .for_each(|(row, product)| *product = matrix.row(row, &matrix.columns, &direction));
        let length = square / dot(&direction, &product);
        answer.par_iter_mut().zip(&direction).for_each(|(answer, direction)| *answer += length * direction);
        residual.par_iter_mut().zip(&product).for_each(|(residual, product)| *residual -= length * product);
        let before = std::mem::replace(&mut square, dot(&residual, &residual));
        direction
            .par_iter_mut()
            .zip(&residual)
            .for_each(|(direction, residual)| *direction = residual + square / before * *direction);
    }
    answer
}

pub(crate) fn conjugate_gradients(stage: &Stage<'_>) -> Result<()> {
    let (world, side) = (stage.world, (1e6 / stage.scale as f64).cbrt().round().max(8.0) as usize);
    let len = side.pow(3);
    let (all, mine) = (Matrix::new(side, stage.whole(len)), Matrix::new(side, stage.share(len)));
    let multiply = |matrix: &Matrix, columns: &[u32], vector: &[f64], product: &mut [f64]| {
        product.iter_mut().enumerate().for_each(|(row, product)| *product = matrix.row(row, columns, vector));
        Ok(())
    };
    let serial =
        || solve(0..len, |vector, product| multiply(&all, &all.columns, vector, product), Ok).unwrap_or_default();
    let expected = stage.references(serial, || solve_by_rayon(&all, len), |a, b| are_close(a, b))?;
    for form in ["batch_load", "plan"] {
        let found = stage.together(form, || {
            let shared = world.array::<f64>(len, Layout::Block)?.into_mode::<LocalLock>()?;
            // Without a plan, the program lists the columns that other PEs have, and puts those after its own.
            let (rows, mut others) = (stage.share(len), Vec::new());
            let plan = (form == "plan").then(|| shared.plan(&mine.columns)).transpose()?;
            let renumber = |&column: &u32| match rows.contains(&(column as usize)) {
                true => column - rows.start as u32,
                false => (others.push(column), (rows.len() + others.len() - 1) as u32).1,
            };
            let columns = if plan.is_some() { Vec::new() } else { mine.columns.iter().map(renumber).collect() };
            let mut factors = vec![0.0; plan.as_ref().map_or(0, |plan| plan.distinct_len())];
            let step = |vector: &[f64], product: &mut [f64]| {
                shared.write_local()?.copy_from_slice(vector);
                world.barrier()?;
                let Some(plan) = &plan else {
                    factors.clear();
                    factors.extend_from_slice(vector);
                    shared.batch_load_into(&others, &mut factors)?;
                    return multiply(&mine, &columns, &factors, product);
                };
                shared.gather_distinct(plan, &mut factors)?;
                multiply(&mine, plan.positions(), &factors, product)
            };
            solve(rows, step, |part| world.all_reduce(part, Sum))
        })?;
        let found = world.gather_varying(0, found)?.map(|parts| parts.concat());
        ensure!(
            found.iter().zip(&expected).all(|(found, expected)| are_close(found, expected)),
            "wrong answer by {form}"
        );
    }
    Ok(())
}
