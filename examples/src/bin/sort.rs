//! Sorts the numbers of a NumPy file: `sort IN.npy OUT.npy`.
//!
//! The result has their type and one dimension. NaNs come last, as in NumPy. The two files may be the same.

use std::path::Path;

use anyhow::{Result, bail};
use lamellae::World;
use lamellae::array::Layout;
use lamellae::file::Number;

fn sort<T: Number + PartialOrd>(world: &World, from: &Path, to: &Path) -> lamellae::Result<()> {
    let (array, is_nan) =
        (world.load_npy::<T>(from, Layout::Block)?, |number: &T| number.partial_cmp(number).is_none());
    array.sort_by(|a, b| a.partial_cmp(b).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b))))?;
    array.save_npy(to)
}

fn main() -> Result<()> {
    lamellae::run(|world| {
        let [from, to] = &Vec::from_iter(std::env::args_os().skip(1))[..] else {
            bail!("give two files: sort IN.npy OUT.npy")
        };
        let sort = match world.npy_type(from)? {
            "u8" => sort::<u8>,
            "u16" => sort::<u16>,
            "u32" => sort::<u32>,
            "u64" => sort::<u64>,
            "i8" => sort::<i8>,
            "i16" => sort::<i16>,
            "i32" => sort::<i32>,
            "i64" => sort::<i64>,
            "f32" => sort::<f32>,
            _ => sort::<f64>,
        };
        Ok(sort(world, from.as_ref(), to.as_ref())?)
    })
}
