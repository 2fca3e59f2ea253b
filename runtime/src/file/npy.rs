//! Arrays as `.npy` files.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::header::{self, Dtype, Header, Number, dtype};
use super::save::{save, write_at};
use super::{agree, ask_first, blame, check_same, open_again, open_ordinary};
use crate::array::{Layout, Mode};
use crate::team::Call;
use crate::update::Store;
use crate::{Array, Result, Team};

/// The bytes that are moved at a time. They stay in the cache.
pub(super) const STEP: usize = 512 << 10;

/// A `.npy` file that every PE has open.
pub(super) struct Npy<'a> {
    file: File,
    path: &'a Path,
    pub(super) header: Header,
}

impl<'a> Npy<'a> {
    #[track_caller]
    pub(super) fn open(team: &Team, call: Call, path: &'a Path, wanted: Option<Dtype>) -> Result<Self> {
        check_same(team, call, &[path])?;
        let header = ask_first(team, path, || {
            header::read(&open_ordinary(path).map_err(blame(path))?, wanted).map_err(blame(path))
        })?;
        Ok(Self { file: agree(team, path, open_again(team, path, File::options().read(true)))?, path, header })
    }

    /// Fills `target` with the file's elements from the `first`th on.
    pub(super) fn read<T: Number>(&self, first: usize, target: &mut [T]) -> Result<()> {
        let (bytes, at) = (bytemuck::cast_slice_mut(target), self.header.start + (first * size_of::<T>()) as u64);
        self.file.read_exact_at(bytes, at).map_err(blame(self.path))?;
        if self.header.is_swapped {
            bytes.chunks_exact_mut(size_of::<T>()).for_each(<[u8]>::reverse);
        }
        Ok(())
    }
}

/// Writes the bytes of some elements, from the one with this number on.
pub(super) type Sink<'a> = &'a dyn Fn(usize, &[u8]) -> Result<()>;

/// Saves the elements that the PEs `write`, if all make `call` and are `ready` to.
#[track_caller]
pub(super) fn save_npy(
    team: &Team,
    (call, ready): (Call, Result<()>),
    path: &Path,
    dtype: Dtype,
    shape: &[usize],
    write: &dyn Fn(Sink<'_>) -> Result<()>,
) -> Result<()> {
    check_same(team, call, &[path])?;
    agree(team, path, ready)?;
    let header = header::write(dtype, shape);
    save(team, path, &mut |file| {
        write_at(file, path, if team.my_pe() == 0 { &header } else { &[] }, 0)?;
        write(&|first, bytes| write_at(file, path, bytes, (header.len() + first * dtype.1) as u64))
    })
}

/// This PE's block of `0..len`, in steps.
fn steps<T>(team: &Team, len: usize) -> impl Iterator<Item = Range<usize>> {
    let [start, end] = [0, 1].map(|next| len.min(len.div_ceil(team.num_pes()) * (team.my_pe() + next)));
    (start..end).step_by(STEP / size_of::<T>()).map(move |first| first..end.min(first + STEP / size_of::<T>()))
}

impl<T: Number, M: Mode> Array<T, M> {
    /// Saves the elements as a `.npy` file of one dimension. If that fails, a file that was there is left as it was.
    /// Collective.
    #[track_caller]
    pub fn save_npy(&self, path: impl AsRef<Path>) -> Result<()> {
        save_npy(self.team(), self.prepare("save_npy"), path.as_ref(), dtype::<T>(), &[self.len()], &|sink| {
            let mut buffer = vec![T::zeroed(); self.len().min(STEP / size_of::<T>())];
            steps::<T>(self.team(), self.len()).try_for_each(|step| {
                self.get(step.start, &mut buffer[..step.len()])?;
                sink(step.start, bytemuck::cast_slice(&buffer[..step.len()]))
            })
        })
    }
}

/// The index in C order of the element that has `index` in Fortran order.
fn to_c_order(shape: &[usize], mut index: usize) -> usize {
    shape.iter().fold(0, |outer, len| outer * len + (index % len, index /= len).0)
}

impl Team {
    /// Rust's name for the [`Number`]s that a `.npy` file holds, from `"u8"` to `"f64"`. Collective.
    #[track_caller]
    pub fn npy_type(&self, path: impl AsRef<Path>) -> Result<&'static str> {
        Ok(header::name(Npy::open(self, Call::new("npy_type"), path.as_ref(), None)?.header.dtype)
            .expect("no other type is opened"))
    }

    /// Loads a `.npy` file of `T`s, in either byte order. One of several dimensions is flattened, with the last index
    /// varying fastest. Collective.
    ///
    /// ```
    /// # use lamellae::array::Layout;
    /// # lamellae::run(|world| {
    /// # let path = std::env::temp_dir().join(format!("lamellae-doc-{}.npy", world.broadcast(0, std::process::id())?));
    /// world.array_from_local(&[1.5f32, 2.5])?.save_npy(&path)?;
    /// assert_eq!(world.load_npy::<f32>(&path, Layout::Cyclic)?.load(1)?, 2.5);
    /// assert!(world.load_npy::<f64>(&path, Layout::Block).is_err());
    /// # world.barrier()?; let _ = std::fs::remove_file(path);
    /// # Ok::<(), lamellae::Error>(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn load_npy<T: Number>(&self, path: impl AsRef<Path>, layout: Layout) -> Result<Array<T>> {
        let npy = Npy::open(self, Call::new("load_npy").of::<T>(), path.as_ref(), Some(dtype::<T>()))?;
        let (Header { shape, is_fortran, .. }, len) = (&npy.header, npy.header.shape.iter().product());
        let (array, mut buffer) = (self.array(len, layout)?, vec![T::zeroed(); len.min(STEP / size_of::<T>())]);
        let loaded = steps::<T>(self, len).try_for_each(|step| {
            let elements = &mut buffer[..step.len()];
            npy.read(step.start, elements)?;
            match *is_fortran && shape.len() > 1 {
                true => {
                    array.batch_update(Store, step.map(|index| to_c_order(shape, index)).zip(elements.iter().copied()))
                }
                false => array.put(step.start, elements),
            }
        });
        agree(self, npy.path, loaded).map(|()| array)
    }
}
