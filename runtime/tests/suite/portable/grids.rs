//! Grids, against the arithmetic of their indices.

use fastrand::Rng;
use lamellae::grid::ndarray::{Array2, Array3, s};
use lamellae::grid::{Grid, GridLayout};
use lamellae::update::{Add, Div};
use lamellae::{Error, Result, Sum, World};

use crate::harness::job;

fn label([x, y, z]: [usize; 3]) -> u32 {
    (1 + 10_000 * x + 100 * y + z) as u32
}

fn labelled(world: &World, layout: GridLayout<3>) -> Result<Grid<u32, 3>> {
    let grid = world.grid(layout)?;
    grid.for_each_mut(|index, cell| *cell = label(index)).map(|()| grid)
}

#[test]
fn a_block_of_another_shape_has_no_halo_update() {
    job(|world| {
        let layout = |len| GridLayout::new([len * world.num_pes()]).ghosts(1).periodic([true]);
        let (long, short) = (world.grid::<u8, 1>(layout(50))?, world.grid::<u8, 1>(layout(2))?);
        std::mem::swap(&mut *long.write()?, &mut *short.write()?);
        assert_error!(long.update_halo(), Error::InvalidArgument(_), "swap the grids");
        std::mem::swap(&mut *long.write()?, &mut *short.write()?);
        Ok(long.update_halo()?)
    });
}

#[test]
fn a_loop_that_gets_its_own_cell_sees_a_peers_put() {
    job(|world| {
        let grid = world.grid::<u8, 2>(GridLayout::new([world.num_pes(), 1]))?;
        grid.put([(world.my_pe() + 1) % world.num_pes(), 0], Array2::ones([1, 1]).view())?;
        while grid.get(grid.local_ranges())?.sum() == 0 {}
        Ok(world.barrier()?)
    });
}

#[test]
fn ghosts_hold_the_cells_that_they_stand_for() {
    job(|world| {
        let mut random = Rng::with_seed(1);
        for _ in 0..12 {
            let (shape, periodic) =
                ([(); 3].map(|()| [0, 1, 1, 2, 3, 5, 7, 9, 20][random.usize(..9)]), [(); 3].map(|()| random.bool()));
            let (ghosts, corners) = (random.usize(..4), random.bool());
            let grid = labelled(world, GridLayout::new(shape).ghosts(ghosts).periodic(periodic).corners(corners))?;
            let own = grid.local_ranges();
            assert_eq!(world.all_reduce(grid.read()?.view().len(), Sum)?, shape.iter().product::<usize>());
            for round in 0..3 {
                let halo = grid.start_halo()?;
                grid.write()?.view_mut().map_inplace(|cell| *cell += 1_000_000);
                halo.finish()?;
                for (at, &cell) in
                    grid.read()?.padded().indexed_iter().filter(|_| own.iter().all(|range| !range.is_empty()))
                {
                    let at: [usize; 3] = at.into();
                    let index = [0, 1, 2].map(|axis| (own[axis].start + at[axis]) as isize - ghosts as isize);
                    let outside = (0..3).filter(|&axis| !own[axis].contains(&(index[axis] as usize))).count();
                    let exists = (0..3).all(|axis| periodic[axis] || (index[axis] as usize) < shape[axis]);
                    let index = [0, 1, 2].map(|axis| index[axis].rem_euclid(shape[axis] as isize) as usize);
                    let expected = label(index) + 1_000_000 * (round + u32::from(outside == 0));
                    assert_eq!(
                        cell,
                        if exists && (outside < 2 || corners) { expected } else { 0 },
                        "{grid:?} at {at:?}"
                    );
                    assert!(outside > 0 || grid.owner(index) == Some(world.my_pe()));
                }
            }
        }
        Ok(())
    });
}

#[test]
fn patches_are_got_put_and_accumulated() {
    job(|world| {
        let (grid, mut random) = (labelled(world, GridLayout::new([7, 3, 20]).ghosts(1))?, Rng::with_seed(2));
        let mut model = Array3::from_shape_fn([7, 3, 20], |index| label(index.into()));
        for round in 0..8 {
            let [x, y, z] = grid
                .shape()
                .map(|len| (random.usize(..=len / 2), random.usize(len / 2..=len)))
                .map(|(from, to)| from..to);
            let (corner, patch) = ([x.start, y.start, z.start], s![x.clone(), y.clone(), z.clone()]);
            assert_eq!(grid.get([x, y, z])?, model.slice(patch));
            let cells = model.slice(patch).reversed_axes().mapv(|_| random.u32(..99)).reversed_axes();
            world.barrier()?;
            if world.my_pe() == round % world.num_pes() {
                grid.put(corner, cells.view())?;
            }
            world.barrier()?;
            grid.accumulate(Add, corner, cells.view())?;
            model.slice_mut(patch).assign(&(cells * (1 + world.num_pes() as u32)));
            world.barrier()?;
        }
        assert_eq!(grid.get([0..7, 0..3, 0..20])?, model);
        Ok(())
    });
}

#[test]
fn a_grid_is_transposed_and_redistributed() {
    job(|world| {
        let (pes, model) = (world.num_pes(), Array3::from_shape_fn([2, 5, 18], |index| label(index.into())));
        let grid = labelled(world, GridLayout::new([2, 5, 18]).pes([pes, 1, 1]))?;
        for axes in [[0, 1, 2], [2, 0, 1], [1, 2, 0], [2, 1, 0]] {
            let turned = grid.transpose(axes)?;
            assert_eq!(turned.get(turned.shape().map(|len| 0..len))?, model.view().permuted_axes(axes));
        }
        let moved = grid.redistribute(GridLayout::new([2, 5, 18]).pes([1, 1, pes]).ghosts(2))?;
        assert_eq!(moved.read()?.view(), model.slice(s![.., .., moved.local_ranges()[2].clone()]));

        let large = world.grid::<u64, 2>(GridLayout::new([300, 500]))?;
        large.for_each_mut(|[row, column], cell| *cell = (row * 500 + column) as u64)?;
        let turned = large.transpose([1, 0])?;
        Ok(turned.for_each_mut(|[column, row], cell| assert_eq!(*cell, (row * 500 + column) as u64))?)
    });
}

#[test]
fn a_grid_refuses_what_does_not_fit() {
    job(|world| {
        let layout = GridLayout::new([4, 4]);
        let grid = world.grid::<i32, 2>(layout.ghosts(1))?;
        assert_error!(world.grid::<u8, 2>(layout.pes([world.num_pes(), 2])), Error::InvalidArgument(_), "blocks");
        assert_error!(world.grid::<u8, 2>(layout.ghosts(usize::MAX)), Error::InvalidArgument(_), "overflows");
        assert_error!(grid.get([0..5, 0..1]), Error::InvalidArgument(_), "does not fit");
        assert_error!(
            grid.put([usize::MAX, 0], Array2::ones([2, 2]).view()),
            Error::InvalidArgument(_),
            "does not fit"
        );
        assert_error!(grid.accumulate(Div, [0, 0], Array2::zeros([2, 2]).view()), Error::InvalidArgument(_), "zero");
        assert_error!(grid.transpose([1, 1]), Error::InvalidArgument(_), "once");
        assert_error!(grid.redistribute(GridLayout::new([2, 8])), Error::InvalidArgument(_), "cannot become");
        if world.num_pes() > 1 {
            assert_error!(world.grid::<u8, 2>(layout.ghosts(world.my_pe())), Error::Mismatch { .. }, "ghosts: 0");
        }
        let (halo, block) = (grid.start_halo()?, grid.read()?);
        assert_error!(grid.get([0..1, 0..1]), Error::WouldDeadlock { .. });
        drop(block);
        assert_error!(grid.update_halo(), Error::InvalidArgument(_), "finish");
        drop(halo);
        grid.update_halo()?;
        assert_eq!((grid.owner([4, 0]), grid.get([0..4, 0..4])?.sum()), (None, 0));
        Ok(())
    });
}

#[test]
fn every_pe_must_give_the_same_grid() {
    job(|world| {
        let layout = GridLayout::new([6, 4]);
        let grids = [world.grid::<u8, 2>(layout)?, world.grid(layout)?];
        let grid = &grids[usize::from(world.my_pe() == 1)];
        if world.num_pes() > 1 {
            assert_error!(grid.transpose([1, 0]), Error::Mismatch { .. }, "`transpose`", "grid number");
            assert_error!(grid.redistribute(layout), Error::Mismatch { .. }, "`redistribute`", "grid number");
            assert_error!(grid.for_each_mut(|_, _| ()), Error::Mismatch { .. }, "`for_each_mut`", "grid number");
        }
        Ok(world.barrier()?)
    });
}

#[test]
fn one_pes_guard_fails_a_copy_on_all() {
    job(|world| {
        let grid = labelled(world, GridLayout::new([6, 4, 5]))?;
        let guard = (world.my_pe() == 0).then(|| grid.write()).transpose()?;
        let error = grid.transpose([2, 1, 0]).unwrap_err().to_string();
        assert!(error.contains("`transpose`") && error.contains("guard"), "{error}");
        if guard.is_some() {
            assert_error!(grid.get([0..1, 0..1, 0..1]), Error::WouldDeadlock { call: "get", .. });
        }
        drop(guard);
        assert_eq!(grid.transpose([2, 1, 0])?.get([4..5, 3..4, 5..6])?[[0, 0, 0]], label([5, 3, 4]));
        Ok(())
    });
}
