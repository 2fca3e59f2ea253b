//! The header of NumPy's `.npy` format: a mark, a version, a length, and a Python dictionary of the type, order and shape.

use std::fs::File;
use std::io::Read;

use serde::{Deserialize, Serialize};

use crate::Element;
use crate::team::Private;

const MARK: &[u8] = b"\x93NUMPY";

/// A number that a `.npy` file can hold: an integer of up to 64 bits, `f32` or `f64`. This trait is sealed.
pub trait Number: Element {
    /// NumPy's letter for its kind.
    #[doc(hidden)]
    fn kind(_: Private) -> char;
}

macro_rules! numbers {
    ($($kind:literal: $($ty:ty)*;)*) => {$($(
        impl Number for $ty {
            fn kind(_: Private) -> char {
                $kind
            }
        }
    )*)*};
}

numbers!('u': u8 u16 u32 u64 usize; 'i': i8 i16 i32 i64 isize; 'f': f32 f64;);

/// A kind and a size in bytes.
pub(super) type Dtype = (char, usize);

pub(super) fn dtype<T: Number>() -> Dtype {
    (T::kind(Private), size_of::<T>())
}

/// Rust's name for it, if it is that of a [`Number`].
pub(super) fn name((kind, size): Dtype) -> Option<&'static str> {
    let names = ["u8", "u16", "u32", "u64", "i8", "i16", "i32", "i64", "f32", "f64"];
    names.into_iter().find(|name| *name == format!("{kind}{}", size.saturating_mul(8)))
}

/// The bytes before the elements of an array in C order.
pub(super) fn write((kind, size): Dtype, shape: &[usize]) -> Vec<u8> {
    let order = if size == 1 {
        '|'
    } else if cfg!(target_endian = "big") {
        '>'
    } else {
        '<'
    };
    let shape: String = shape.iter().map(|len| format!("{len}, ")).collect();
    let text = format!("{{'descr': '{order}{kind}{size}', 'fortran_order': False, 'shape': ({shape}), }}");
    // The elements start at a multiple of 64 bytes.
    let len = (MARK.len() + 4 + text.len() + 1).next_multiple_of(64) - MARK.len() - 4;
    [MARK, &[1, 0], &(len as u16).to_le_bytes(), format!("{text:0$}\n", len - 1).as_bytes()].concat()
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Header {
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    /// The first index varies fastest.
    pub(super) is_fortran: bool,
    /// The byte order is not this machine's.
    pub(super) is_swapped: bool,
    /// Where the elements start.
    pub(super) start: u64,
}

/// The text after a key of the dictionary.
fn value<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let after = text.split_once(&format!("'{key}'")).or_else(|| text.split_once(&format!("\"{key}\"")))?.1;
    Some(after.trim_start().strip_prefix(':')?.trim_start())
}

/// The `descr`, the order and the shape.
fn parse(text: &str) -> Option<(&str, bool, Vec<usize>)> {
    let descr = value(text, "descr")?;
    let descr = descr.strip_prefix(['\'', '"']).map_or(Some("records"), |rest| rest.split(['\'', '"']).next())?;
    let is_fortran = ["False", "True"]
        .iter()
        .position(|word| value(text, "fortran_order").is_some_and(|it| it.starts_with(word)))?;
    let lengths = value(text, "shape")?
        .strip_prefix('(')?
        .split_once(')')?
        .0
        .split(',')
        .map(str::trim)
        .filter(|len| !len.is_empty());
    Some((descr, is_fortran == 1, lengths.map(|len| len.trim_end_matches('L').parse().ok()).collect::<Option<_>>()?))
}

/// Reads the header, and checks that the file has just its elements, and that they are of type `wanted`.
pub(super) fn read(file: &File, wanted: Option<Dtype>) -> Result<Header, String> {
    let take = |len: u64| {
        let mut bytes = Vec::new();
        file.take(len).read_to_end(&mut bytes).map(|_| bytes).map_err(|error| error.to_string())
    };
    let width = match take(8)?.strip_prefix(MARK) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        Some([major, minor]) => {
            return Err(format!("it is a .npy file of version {major}.{minor}; only 1 to 3 can be read"));
        }
        _ => return Err("it is not a .npy file; if it is a .npz, unzip it".into()),
    };
    let len = take(width)?.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    let text = String::from_utf8_lossy(&take(len.min(1 << 20))?).into_owned();
    let (descr, is_fortran, shape) =
        parse(&text).filter(|_| text.ends_with('\n')).ok_or("its header is damaged or cut short")?;
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    let found = code.chars().next().zip(code.get(1..).and_then(|size| size.parse().ok()));
    let Some((dtype, found)) = found.and_then(|dtype| Some((dtype, name(dtype)?))) else {
        return Err(format!(
            "it holds '{descr}', and only integers, `f32` and `f64` can be loaded; convert it with `astype`"
        ));
    };
    if let Some(wanted) = wanted.and_then(name).filter(|&wanted| wanted != found) {
        return Err(format!(
            "it holds `{found}` ('{descr}'), not `{wanted}`; load it as that, or convert it with `astype`"
        ));
    }
    let (start, has) = (8 + width + len, file.metadata().map_err(|error| error.to_string())?.len());
    let needs = shape
        .iter()
        .try_fold(dtype.1 as u64, |bytes, &len| bytes.checked_mul(len as u64))
        .and_then(|bytes| bytes.checked_add(start));
    match needs.ok_or("its header is damaged")? {
        needs if needs == has => {}
        needs => {
            return Err(format!(
                "it has {has} bytes, and its shape {shape:?} takes {needs}; it is cut short or damaged"
            ));
        }
    }
    let is_swapped = descr.starts_with(if cfg!(target_endian = "big") { '<' } else { '>' });
    Ok(Header { dtype, shape, is_fortran, is_swapped, start })
}
