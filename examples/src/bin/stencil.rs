//! Heat flowing through a square plate or a cube: `stencil [SIZE [STEPS [DIMENSIONS]]]`.
//!
//! Each PE updates one block of a grid, and waits only for its neighbours' halos, so the loop needs no barrier. In the end every
//! PE checks its block against a run of the whole that it makes alone.

use anyhow::{Context, Result, bail, ensure};
use lamellae::grid::ndarray::{ArrayView, ArrayViewMut, Dim, Dimension, Ix2, Ix3, Zip};
use lamellae::grid::{Grid, GridLayout};
use lamellae::{Max, Sum, Team, World};

/// Works out the cells of a block from those before and their ghosts.
type Step<D> = fn(ArrayViewMut<'_, f64, D>, ArrayView<'_, f64, D>);

fn step_plate(new: ArrayViewMut<'_, f64, Ix2>, old: ArrayView<'_, f64, Ix2>) {
    Zip::from(new).and(old.windows([3, 3])).for_each(|cell, it| {
        *cell = 0.2 * (it[[1, 1]] + it[[1, 0]] + it[[1, 2]] + it[[0, 1]] + it[[2, 1]]);
    });
}

fn step_cube(new: ArrayViewMut<'_, f64, Ix3>, old: ArrayView<'_, f64, Ix3>) {
    Zip::from(new).and(old.windows([3, 3, 3])).for_each(|cell, it| {
        *cell = (it[[1, 1, 1]]
            + it[[1, 1, 0]]
            + it[[1, 1, 2]]
            + it[[1, 0, 1]]
            + it[[1, 2, 1]]
            + it[[0, 1, 1]]
            + it[[2, 1, 1]])
            / 7.0;
    });
}

/// It starts with hot stripes, and its surroundings stay at zero.
fn simulate<const N: usize>(team: &Team, size: usize, steps: usize, step: Step<Dim<[usize; N]>>) -> Result<Grid<f64, N>>
where
    Dim<[usize; N]>: Dimension,
{
    let layout = GridLayout::new([size; N]).ghosts(1);
    let (mut old, mut new) = (team.grid(layout)?, team.grid(layout)?);
    old.for_each_mut(|index, cell| {
        *cell = if index.iter().zip(1..).map(|(at, k)| at * k).sum::<usize>() % 7 == 0 { 100.0 } else { 0.0 }
    })?;
    for _ in 0..steps {
        old.update_halo()?;
        step(new.write()?.view_mut(), old.read()?.padded());
        std::mem::swap(&mut old, &mut new);
    }
    Ok(old)
}

fn run<const N: usize>(world: &World, size: usize, steps: usize, step: Step<Dim<[usize; N]>>) -> Result<()>
where
    Dim<[usize; N]>: Dimension,
{
    let (grid, alone) =
        (simulate(world, size, steps, step)?, world.split(Some(world.my_pe()), 0)?.context("every PE has a colour")?);
    let (ours, serial) =
        (grid.read()?.view().to_owned(), simulate(&alone, size, steps, step)?.get(grid.local_ranges())?);
    let wrong = world.all_reduce(ours.iter().zip(&serial).filter(|(ours, serial)| ours != serial).count(), Sum)?;
    ensure!(wrong == 0, "{wrong} cells differ from the serial run");
    let hottest = world.all_reduce(ours.fold(0.0, |most, cell| cell.max(most)), Max)?;
    lamellae_examples::print(
        world,
        format!("size {size}\nsteps {steps}\nhottest {hottest:.6}\nmatches the serial run\n"),
    )
}

fn main() -> Result<()> {
    lamellae::run(|world| {
        let usage = "give whole numbers: stencil [SIZE [STEPS [2 | 3]]], with SIZE up to 20000, or 700 for a cube";
        let argument = |index, default| {
            std::env::args().nth(index).map_or(Ok(default), |text| text.parse::<usize>().context(usage))
        };
        match (argument(1, 256)?, argument(2, 100)?, argument(3, 2)?) {
            (size @ 1..=20_000, steps, 2) => run(world, size, steps, step_plate),
            (size @ 1..=700, steps, 3) => run(world, size, steps, step_cube),
            _ => bail!(usage),
        }
    })
}
