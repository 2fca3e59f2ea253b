//! Saving and loading arrays, grids and maps.

use std::collections::BTreeMap;

use lamellae::array::{Layout, LocalLock};
use lamellae::grid::GridLayout;
use lamellae::{DistributedMap, Error, Result, World};
use serde::{Deserialize, Serialize};

use super::files::{Folder, fixture};
use crate::harness::job;

#[test]
fn arrays_and_grids_load_on_any_number_of_pes() {
    job(|world| {
        let (folder, half) = (Folder::new(world)?, world.split(Some(world.my_pe() % 2), 0)?.unwrap());
        let path = folder.1.join("a.npy");
        for (len, layout) in [(0, Layout::Block), (1, Layout::Cyclic), (150_001, Layout::BlockCyclic(700))] {
            let array = world.array::<u64>(len, layout)?;
            array.for_each_mut(|index, element| *element = index as u64)?;
            array.save_npy(&path)?;
            assert!(half.load_npy::<u64>(&path, Layout::Block)?.to_vec()?.into_iter().eq(0..len as u64));
            world.barrier()?;
        }
        let grid = world.grid::<i16, 3>(GridLayout::new([2, 9, 7]).ghosts(1))?;
        grid.for_each_mut(|[x, y, z], cell| *cell = (63 * x + 7 * y + z) as i16)?;
        grid.save_npy(&path)?;
        assert!(half.load_npy::<i16>(&path, Layout::Cyclic)?.to_vec()?.into_iter().eq(0..126));
        assert!(
            half.load_npy_grid::<i16, 3>(&path, |layout| layout.ghosts(2))?
                .get([0..2, 0..9, 0..7])?
                .into_iter()
                .eq(0..126)
        );
        assert_eq!(world.npy_type(&path)?, "i16");
        assert_error!(world.load_npy::<u16>(&path, Layout::Block), Error::File { .. }, "holds `i16`", "not `u16`");
        assert_error!(world.load_npy_grid::<i16, 2>(&path, |layout| layout), Error::File { .. }, "[2, 9, 7]");
        let whole = std::fs::read(&path).unwrap();
        for bytes in [&whole[..0], &whole[..9], &whole[..60], &whole[..whole.len() - 1], &whole[1..], &whole.repeat(2)]
        {
            assert_error!(
                world.load_npy::<i16>(folder.save("bad", bytes)?, Layout::Block),
                Error::File { .. },
                "bad: it"
            );
        }
        folder.remove()
    });
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Dot,
    Path(Vec<(f32, i64)>),
    Label { text: String, size: Option<u128> },
}

fn shapes(count: usize) -> BTreeMap<String, Shape> {
    let shape = |at: usize| match at % 3 {
        0 => Shape::Dot,
        1 => Shape::Path(vec![(0.5, -(at as i64)); at % 5]),
        _ => Shape::Label { text: "é".repeat(at), size: at.is_multiple_of(2).then_some(u128::MAX) },
    };
    (0..count).map(|at| (format!("key {at}"), shape(at))).collect()
}

fn entries(world: &World, map: &DistributedMap<String, Shape>) -> Result<BTreeMap<String, Shape>> {
    let mine = Vec::from_iter(map.local().clone());
    Ok(world.all_gather_value(mine)?.into_iter().flatten().collect())
}

#[test]
fn a_map_loads_as_it_was_saved() {
    job(|world| {
        let (folder, half) = (Folder::new(world)?, world.split(Some(world.my_pe() % 2), 0)?.unwrap());
        let path = folder.1.join("map");
        for count in [0, 1, 2000] {
            let map = world.distributed_map()?;
            map.batch_insert(shapes(count).into_iter().skip(world.my_pe()).step_by(world.num_pes()))?;
            map.save(&path)?;
            assert!(entries(world, &half.load_map(&path)?)? == shapes(count));
        }
        let (lossy, handles) = (world.distributed_map::<u8, Option<Option<u8>>>()?, world.distributed_map()?);
        lossy.insert(1, Some(None)).and(handles.insert(1, world.darc(0)?))?;
        assert_error!(lossy.save(&path), Error::File { .. }, "another value");
        assert_error!(handles.save(&path), Error::File { .. }, "cannot save an entry");
        let deep = world.distributed_map()?;
        deep.insert(1, (0..300).fold(Nest(Vec::new()), |inner, _| Nest(vec![inner])))?;
        assert_error!(deep.save(&path), Error::File { .. }, "levels deep");
        assert_eq!((world.load_map::<String, Shape>(&path)?.count()?, folder.names()), (2000, vec!["map".into()]));
        assert_error!(world.load_map::<u64, Shape>(&path), Error::File { .. }, "an entry is no");
        folder.remove()
    });
}

#[test]
fn a_map_of_floats_loads_exactly_or_not_at_all() {
    job(|world| {
        let (folder, map) = (Folder::new(world)?, world.distributed_map::<u8, Vec<f64>>()?);
        let path = folder.1.join("map");
        let save = |floats: &[f64]| map.insert(251, floats.to_vec()).and_then(|()| map.save(&path));
        save(&[0.5, f64::INFINITY])?;
        assert_eq!(world.load_map::<u8, Vec<f32>>(&path)?.get(251)?, Some(vec![0.5, f32::INFINITY]));
        for float in [1e300, 1e-300, 0.1] {
            save(&[float, float])?;
            assert_eq!(world.load_map::<u8, Vec<f64>>(&path)?.get(251)?, Some(vec![float, float]));
            assert_error!(world.load_map::<u8, (f64, f32)>(&path), Error::File { .. }, "an `f32` cannot hold");
            assert_error!(world.load_map::<u8, Vec<f32>>(&path), Error::File { .. }, "an `f32` cannot hold");
        }
        folder.remove()
    });
}

#[test]
fn a_map_of_version_1_loads_and_any_damage_to_it_is_refused() {
    job(|world| {
        assert_eq!(entries(world, &world.load_map(fixture("version-1.map"))?)?, shapes(12));
        let (folder, whole) = (Folder::new(world)?, std::fs::read(fixture("version-1.map")).unwrap());
        let load = |bytes: &[u8]| world.load_map::<String, Shape>(folder.save("bad", bytes)?);
        for at in (0..whole.len()).step_by(if world.num_pes() == 1 { 1 } else { 97 }) {
            let mut bytes = whole.clone();
            bytes[at] ^= 2;
            assert_error!(load(&bytes), Error::File { .. }, if at == 16 { "version 3" } else { "bad: it is" });
            assert_error!(load(&whole[..at]), Error::File { .. }, "cut short");
        }
        folder.remove()
    });
}

#[test]
fn every_pe_must_save_and_read_the_same_thing() {
    job(|world| {
        let (folder, odd, layout) = (Folder::new(world)?, usize::from(world.my_pe() == 1), GridLayout::new([6]));
        let array = || world.array::<u8>(9, Layout::Cyclic)?.into_mode::<LocalLock>().map_err(Error::from);
        let (arrays, grids) = ([array()?, array()?], [world.grid::<u8, 1>(layout)?, world.grid(layout)?]);
        let paths = ["a", "b"].map(|name| folder.1.join(name));
        paths.iter().try_for_each(|path| world.write_file(path, "text"))?;
        let mut inputs = vec![world.open_files(&paths[..1])?, world.open_files(&paths[1..])?];
        if world.num_pes() > 1 {
            assert_error!(arrays[odd].save_npy(&paths[0]), Error::Mismatch { .. }, "`save_npy`", "array number");
            assert_error!(grids[odd].save_npy(&paths[0]), Error::Mismatch { .. }, "`save_npy`", "grid number");
            assert_error!(inputs.remove(odd).lines(|_| Ok(())), Error::Mismatch { .. }, "`lines`", "/a\"", "/b\"");
        }
        let guard = (world.my_pe() == 0).then(|| arrays[0].write_local()).transpose()?;
        assert_error!(arrays[0].save_npy(&paths[0]), Error::File { .. }, "`save_npy`", "guard");
        drop(guard);
        folder.remove()
    });
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Nest(Vec<Nest>);
