//! Heat flowing through a square plate: `stencil [SIZE [STEPS]]`.
//!
//! The PEs form a grid, and each updates one tile. After each step it puts its edges into its neighbours' halos, with a
//! signal, so the loop needs no barrier. In the end every PE checks its tile against a serial run of the whole plate.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use lamellae::{Max, Signal, Sum, World};

/// The temperatures of some rows and columns of the plate, inside a border of one cell.
struct Tile {
    rows: Range<usize>,
    columns: Range<usize>,
    cells: Vec<f64>,
    next: Vec<f64>,
}

/// Up, down, left and right; `side ^ 1` is the opposite one.
const SIDES: Range<usize> = 0..4;

impl Tile {
    /// The plate starts with hot stripes, and its surroundings stay at zero.
    fn new(rows: Range<usize>, columns: Range<usize>) -> Self {
        let cells = vec![0.0; (rows.len() + 2) * (columns.len() + 2)];
        let mut tile = Self { rows, columns, next: cells.clone(), cells };
        for (row, column) in tile.places() {
            let index = tile.index(row, column);
            tile.cells[index] = if (row + 2 * column) % 7 == 0 { 100.0 } else { 0.0 };
        }
        tile
    }

    fn places(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let columns = self.columns.clone();
        self.rows.clone().flat_map(move |row| columns.clone().map(move |column| (row, column)))
    }

    fn index(&self, row: usize, column: usize) -> usize {
        (row - self.rows.start + 1) * (self.columns.len() + 2) + column - self.columns.start + 1
    }

    /// The cells along a side: in the border at depth 0, and the tile's own edge at depth 1.
    fn line(&self, side: usize, depth: usize) -> impl Iterator<Item = usize> + use<> {
        let (height, width) = (self.rows.len() + 2, self.columns.len() + 2);
        let (first, stride, len) = match side {
            0 => (depth * width + 1, 1, width - 2),
            1 => ((height - 1 - depth) * width + 1, 1, width - 2),
            2 => (width + depth, width, height - 2),
            _ => (2 * width - 1 - depth, width, height - 2),
        };
        (first..).step_by(stride).take(len)
    }

    fn step(&mut self) {
        let (cells, width) = (&self.cells, self.columns.len() + 2);
        for row in 1..=self.rows.len() {
            for at in row * width + 1..(row + 1) * width - 1 {
                self.next[at] =
                    0.2 * (cells[at] + cells[at - 1] + cells[at + 1] + cells[at - width] + cells[at + width]);
            }
        }
        std::mem::swap(&mut self.cells, &mut self.next);
    }
}

fn main() -> Result<()> {
    lamellae::run(|world| {
        let argument = |index, default| std::env::args().nth(index).map_or(Ok(default), |text| text.parse::<usize>());
        let usage = "give whole numbers: stencil [SIZE [STEPS]]";
        let (size, steps) = (argument(1, 256).context(usage)?, argument(2, 100).context(usage)?);
        let tile = simulate(world, size, steps)?;

        let mut plate = Tile::new(0..size, 0..size);
        (0..steps).for_each(|_| plate.step());
        let pairs = || tile.places().map(|(y, x)| (tile.cells[tile.index(y, x)], plate.cells[plate.index(y, x)]));
        let wrong = world.all_reduce(pairs().filter(|(ours, serial)| ours != serial).count(), Sum)?;
        ensure!(wrong == 0, "{wrong} cells differ from the serial run");
        let hottest = world.all_reduce(pairs().map(|(ours, _)| ours).fold(0.0, f64::max), Max)?;
        if world.my_pe() == 0 {
            println!("size {size}\nsteps {steps}\nhottest {hottest:.6}\nmatches the serial run");
        }
        Ok(())
    })
}

fn simulate(world: &World, size: usize, steps: usize) -> Result<Tile> {
    // The squarest grid that has a place for every PE.
    let (me, pes) = (world.my_pe(), world.num_pes());
    let across = (1..=pes.isqrt()).rfind(|across| pes % across == 0).unwrap_or(1);
    let (down, y, x) = (pes / across, me / across, me % across);
    ensure!((down..=20_000).contains(&size), "with {pes} PEs, the size must be from {down} to 20000");
    let mut tile = Tile::new(size * y / down..size * (y + 1) / down, size * x / across..size * (x + 1) / across);
    let neighbours = [
        (y > 0).then(|| me - across),
        (y + 1 < down).then(|| me + across),
        (x > 0).then(|| me - 1),
        (x + 1 < across).then(|| me + 1),
    ];
    let neighbours = || SIDES.filter_map(|side| Some((side, neighbours[side]?)));

    // A neighbour can be one step ahead, so each side has two halos, for even and odd steps, with a signal each.
    let (halos, arrived) = (world.region::<f64>(2 * SIDES.len() * size)?, world.region::<u64>(2 * SIDES.len())?);
    for step in 1..=steps as u64 {
        let slot = |side: usize| 2 * side + step as usize % 2;
        for (side, pe) in neighbours() {
            let (edge, slot): (Vec<_>, _) = (tile.line(side, 1).map(|at| tile.cells[at]).collect(), slot(side ^ 1));
            halos.at(pe).put_signal(slot * size, &edge, arrived.at(pe), slot, Signal::Store(step))?;
        }
        for (side, _) in neighbours() {
            arrived.local().wait_until(slot(side), |last| last == step)?;
            let mut halo = vec![0.0; tile.line(side, 0).count()];
            halos.local().get(slot(side) * size, &mut halo)?;
            tile.line(side, 0).zip(halo).for_each(|(at, heat)| tile.cells[at] = heat);
        }
        tile.step();
    }
    Ok(tile)
}
