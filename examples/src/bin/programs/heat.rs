//! Heat on a grid. Every form uses the same loop over a row.

use anyhow::{Result, ensure};
use lamellae::Sum;
use lamellae::grid::GridLayout;
use lamellae::grid::ndarray::{Dim, Dimension};
use rayon::prelude::*;

use crate::{Stage, draw};

const STEPS: usize = 300;

/// Works out the `at`th slab along the first axis of a block whose shape with its ghosts is `padded`.
#[inline(never)]
fn step<const N: usize>(padded: &[usize], old: &[f64], at: usize, slab: &mut [f64]) {
    let (width, area) = (padded[N - 1], slab.len());
    for row in if N == 2 { 0..1 } else { 1..padded[1] - 1 } {
        let (start, len) = (at * area + row * width + 1, width - 2);
        let [here, left, right, below, above] =
            [start, start - 1, start + 1, start - area, start + area].map(|at| &old[at..][..len]);
        let ([north, south], new) =
            ([start - width, start + width].map(|at| &old[at..][..len]), &mut slab[row * width + 1..][..len]);
        for x in 0..len {
            let sum = here[x] + left[x] + right[x] + below[x] + above[x];
            new[x] = if N == 2 { sum * 0.2 } else { (sum + north[x] + south[x]) * (1.0 / 7.0) };
        }
    }
}

fn step_all<const N: usize>(padded: &[usize], old: &[f64], new: &mut [f64]) {
    let slabs = new.chunks_mut(old.len() / padded[0]).enumerate();
    slabs.take(padded[0] - 1).skip(1).for_each(|(at, slab)| step::<N>(padded, old, at, slab));
}

fn first_heat<const N: usize>(index: [usize; N]) -> f64 {
    (draw(index.iter().fold(0, |all, at| all << 20 | at)) % 100) as f64
}

fn digest<'a>(cells: impl IntoIterator<Item = &'a f64>) -> u64 {
    cells.into_iter().fold(0, |sum, cell| sum.wrapping_add(cell.to_bits()))
}

fn compare<const N: usize>(stage: &Stage<'_>, cells: usize) -> Result<()>
where
    Dim<[usize; N]>: Dimension,
{
    let size = ((cells / stage.scale) as f64).powf(1.0 / N as f64).round() as usize;
    let (padded, area) = ([size + 2; N], (size + 2).pow(N as u32 - 1));
    let alone = |advance: &(dyn Fn(&[f64], &mut [f64]) + Sync)| {
        let (mut old, mut new) = (vec![0.0; area * (size + 2)], vec![0.0; area * (size + 2)]);
        for (number, row) in old.chunks_mut(size + 2).enumerate() {
            let mut index = [number / (size + 2).pow(N as u32 - 2); N];
            index[N - 2] = number % (size + 2);
            if index[..N - 1].iter().all(|at| (1..=size).contains(at)) {
                (1..=size).for_each(|x| {
                    row[x] = first_heat::<N>(std::array::from_fn(|axis| if axis < N - 1 { index[axis] } else { x } - 1))
                });
            }
        }
        for _ in 0..STEPS {
            advance(&old, &mut new);
            std::mem::swap(&mut old, &mut new);
        }
        digest(&old)
    };
    let by_threads = |old: &[f64], new: &mut [f64]| {
        new.par_chunks_mut(area)
            .enumerate()
            .take(size + 1)
            .skip(1)
            .for_each(|(at, slab)| step::<N>(&padded, old, at, slab));
    };
    let expected = stage.references(
        || alone(&|old, new| step_all::<N>(&padded, old, new)),
        || alone(&by_threads),
        PartialEq::eq,
    )?;

    let mine = stage.together("grid", || {
        let layout = GridLayout::new([size; N]).ghosts(1);
        let (mut old, mut new) = (stage.world.grid(layout)?, stage.world.grid(layout)?);
        old.for_each_mut(|index, cell| *cell = first_heat(index))?;
        for _ in 0..STEPS {
            old.update_halo()?;
            let (from, mut to) = (old.read()?, new.write()?);
            let (cells, whole) = (from.padded(), "a padded block is contiguous");
            step_all::<N>(cells.shape(), cells.as_slice().expect(whole), to.padded_mut().as_slice_mut().expect(whole));
            drop((from, to));
            std::mem::swap(&mut old, &mut new);
        }
        Ok(digest(old.read()?.view()))
    })?;
    let found = stage.world.all_reduce(mine, Sum)?;
    ensure!(expected.is_none_or(|expected| expected == found), "wrong temperatures");
    Ok(())
}

/// 1,024 cells square.
pub(crate) fn plate(stage: &Stage<'_>) -> Result<()> {
    compare::<2>(stage, 1 << 20)
}

/// 100 cells each way.
pub(crate) fn cube(stage: &Stage<'_>) -> Result<()> {
    compare::<3>(stage, 1_000_000)
}
