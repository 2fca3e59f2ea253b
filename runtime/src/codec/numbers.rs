//! Vectors of plain numbers, and of the usual short rows of them, which the compact format moves as one copy. Their bytes
//! are those that serde would give.
//!
//! Serde has no way to say that a sequence is one. But the type that asks for it can be recognised, by comparing types.

use std::any::TypeId;
use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::mem::{MaybeUninit, needs_drop};
use std::sync::LazyLock;

use foldhash::fast::FixedState;
use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, Visitor};

/// Tries `$attempt` with each type of number.
macro_rules! each_number {
    ($attempt:expr, $number:ident) => {
        each_number!($attempt, $number: u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64)
    };
    ($attempt:expr, $number:ident: $($ty:ty)*) => {$({
        type $number = $ty;
        $attempt
    })*};
}

/// The same with each type of pair whose bytes are its numbers' in order, with no padding. These and arrays of numbers are *rows*.
macro_rules! each_pair {
    ($attempt:expr, $pair:ident) => {
        each_pair!($attempt, $pair: u32 u64 usize i32 i64 isize f32 f64; (u32, f32) (u64, f64) (usize, f64) (usize, u64))
    };
    ($attempt:expr, $pair:ident: $($ty:ty)*; $($mixed:ty)*) => {
        each_number!(if const { std::mem::offset_of!($pair, 0) == 0 } { $attempt }, $pair: $(($ty, $ty))* $($mixed)*);
    };
}

/// Gives the count and the bytes of the numbers that the reference at a place leads to.
type View = unsafe fn(*const ()) -> (usize, *const [u8]);

/// # Safety
/// `place` must hold a reference to an `S`.
unsafe fn view<S: AsRef<[N]> + ?Sized, N>(place: *const ()) -> (usize, *const [u8]) {
    // SAFETY: the caller's promise.
    let all = unsafe { *place.cast::<&S>() }.as_ref();
    (all.len(), std::ptr::slice_from_raw_parts(all.as_ptr().cast(), size_of_val(all)))
}

/// The types that are recognised. Comparing with each in turn would take longer than encoding a short vector does.
#[derive(Default)]
struct Known {
    /// By the type of a reference to a vector or slice.
    views: HashMap<TypeId, View, FixedState>,
    /// By the type of a vector: that of serde's own visitor for it, and what can stand in for that.
    readers: HashMap<TypeId, (Option<TypeId>, Read), FixedState>,
}

impl Known {
    /// `N` must be a number or a row.
    fn add<N: DeserializeOwned + 'static>(&mut self) {
        self.views.insert(TypeId::of::<&[N]>(), view::<[N], N>);
        self.views.insert(TypeId::of::<&Vec<N>>(), view::<Vec<N>, N>);
        let visitor = Vec::<N>::deserialize(Probe).err().and_then(|found| found.0);
        self.readers.insert(TypeId::of::<Vec<N>>(), (visitor, read::<N>));
    }

    /// `N` must be a number.
    fn add_short_arrays<N: DeserializeOwned + 'static>(&mut self) {
        self.add::<[N; 2]>();
        self.add::<[N; 3]>();
        self.add::<[N; 4]>();
    }
}

static KNOWN: LazyLock<Known> = LazyLock::new(|| {
    let mut known = Known::default();
    each_number!(known.add::<N>(), N);
    each_pair!(known.add::<N>(), N);
    each_number!(known.add_short_arrays::<N>(), N: u8 u32 u64 usize i32 i64 isize f32 f64);
    each_number!(known.add::<N>(), N: [u8; 8] [u8; 16] [u8; 20] [u8; 32]);
    known
});

/// # Safety
/// `place` must hold a value of the type `ty`.
#[inline(never)]
unsafe fn recognise<'a>(ty: TypeId, place: *const ()) -> Option<(usize, &'a [u8])> {
    // SAFETY: the caller's promise. Only a lifetime can differ, and that is at least as long as the borrow of the place. Neither a
    // number nor a row has padding.
    unsafe { KNOWN.views.get(&ty).map(|view| view(place)).map(|(len, bytes)| (len, &*bytes)) }
}

/// If `sequence` is a reference to a vector or slice of numbers or rows, their count and their bytes.
#[inline(always)]
pub(super) fn as_bytes<S>(sequence: &S) -> Option<(usize, &[u8])> {
    let is_likely = const { cfg!(target_endian = "little") && !needs_drop::<S>() };
    // SAFETY: that is its type.
    is_likely.then(|| unsafe { recognise(typeid::of::<S>(), std::ptr::from_ref(sequence).cast()) })?
}

/// Proof that `T` is a number, a row or `()`. Its bytes are its encoding, it hashes alike everywhere, and two that are equal by
/// `Ord` cannot be told apart.
pub(crate) struct Number<T>(PhantomData<T>);

impl<T: 'static> Number<T> {
    #[inline(always)]
    pub(crate) fn new() -> Option<Self> {
        macro_rules! attempt {
            () => {
                // Types of another shape are ruled out before any code is made for them.
                if const { size_of::<T>() == size_of::<N>() && align_of::<T>() == align_of::<N>() && !needs_drop::<T>() } {
                    if TypeId::of::<T>() == TypeId::of::<N>() {
                        return Some(Self(PhantomData));
                    }
                }
            };
        }
        each_number!(attempt!(), N);
        each_pair!(attempt!(), N);
        each_number!(attempt!(), N: ());
        super::arrays::is_array(TypeId::of::<T>(), size_of::<T>(), align_of::<T>()).then_some(Self(PhantomData))
    }

    #[inline(always)]
    pub(crate) fn bytes<'a>(&self, number: &'a T) -> &'a [u8] {
        // SAFETY: every byte of such a type is initialised.
        unsafe { std::slice::from_raw_parts(std::ptr::from_ref(number).cast(), size_of::<T>()) }
    }

    #[inline(always)]
    pub(crate) fn copy(&self, number: &T) -> T {
        self.read(self.bytes(number))
    }

    /// # Panics
    /// If there are too few bytes.
    #[inline(always)]
    pub(crate) fn read(&self, bytes: &[u8]) -> T {
        // SAFETY: there are enough bytes, and any are a value of such a type.
        unsafe { bytes[..size_of::<T>()].as_ptr().cast::<T>().read_unaligned() }
    }
}

/// Answers a request for a sequence with the type of the visitor that made it.
struct Probe;

#[derive(Debug)]
struct Found(Option<TypeId>);

impl fmt::Display for Found {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a probe has no value")
    }
}

impl std::error::Error for Found {}

impl de::Error for Found {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self(None)
    }
}

impl<'de> Deserializer<'de> for Probe {
    type Error = Found;

    #[inline(always)]
    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Found> {
        Err(Found(Some(typeid::of::<V>())))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

/// Reads so many numbers into a new `Vec` at `place`, unless the input is cut short.
type Read = unsafe fn(usize, &mut &[u8], *mut ()) -> bool;

/// # Safety
/// `place` must be valid for a write of a `Vec<N>`, and `N` must be a number or a row.
unsafe fn read<N>(len: usize, input: &mut &[u8], place: *mut ()) -> bool {
    let Some(bytes) = len.checked_mul(size_of::<N>()).and_then(|size| input.split_off(..size)) else { return false };
    let mut numbers = crate::pages::with_capacity::<N>(len);
    // SAFETY: the vector has room for these bytes, any of which are numbers; and the caller's promise.
    unsafe {
        numbers.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        numbers.set_len(len);
        place.cast::<Vec<N>>().write(numbers);
    }
    true
}

#[inline(never)]
fn reader(visitor: TypeId, value: TypeId) -> Option<Read> {
    // Another visitor that makes such a vector may check or change the numbers.
    KNOWN.readers.get(&value).filter(|(own, _)| *own == Some(visitor)).map(|&(_, read)| read)
}

/// If `V` is serde's own visitor for a vector of numbers or rows, what it would make of `len` of them; `Some(None)` if the input
/// has too few.
#[inline(always)]
pub(super) fn take<'de, V: Visitor<'de>>(len: usize, input: &mut &[u8]) -> Option<Option<V::Value>> {
    if const { cfg!(target_endian = "big") || size_of::<V::Value>() != size_of::<Vec<u8>>() } {
        return None;
    }
    let (read, mut place) = (reader(typeid::of::<V>(), typeid::of::<V::Value>())?, MaybeUninit::<V::Value>::uninit());
    // SAFETY: the value is a vector of the type that `read` is for, and `read` has written it if it says so.
    Some(unsafe { read(len, input, place.as_mut_ptr().cast()).then(|| place.assume_init()) })
}

#[cfg(test)]
mod tests {
    use serde::Serialize;

    use super::*;
    use crate::codec::{decode_whole, encode_to_vec, to_vec};

    fn sorted<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u16>, D::Error> {
        struct Sorter;

        impl<'de> Visitor<'de> for Sorter {
            type Value = Vec<u16>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("numbers")
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, mut numbers: A) -> Result<Vec<u16>, A::Error> {
                let mut all: Vec<u16> =
                    std::iter::from_fn(|| numbers.next_element().transpose()).collect::<Result<_, _>>()?;
                all.sort_unstable();
                Ok(all)
            }
        }
        deserializer.deserialize_seq(Sorter)
    }

    #[test]
    fn vectors_of_rows_are_recognised_and_keep_their_bytes() {
        fn check<T: crate::Wire + PartialEq + fmt::Debug>(rows: Vec<T>, is_row: bool) {
            let mut bytes = Vec::new();
            encode_to_vec(&rows, &mut bytes).unwrap();
            assert_eq!((&bytes[1..], as_bytes(&&rows).is_some()), (&to_vec(&rows)[..], is_row), "{rows:?}");
            assert_eq!(decode_whole::<Vec<T>>(&bytes), Ok(rows));
            assert!(decode_whole::<Vec<T>>(&bytes[..bytes.len() - 1]).is_err());
        }
        check(vec![(1u32, 2u32), (3, u32::MAX)], true);
        check(vec![(7usize, -0.5f64); 3], true);
        check(vec![[1.0f32, 2.0, 3.0], [4.0, 5.0, 6.0]], true);
        check(Vec::<[i64; 2]>::new(), true);
        check(vec![*b"sixteen bytes, 1", *b"sixteen bytes, 2"], true);
        check(vec![(1u32, 2.0f64); 2], false);
    }

    #[test]
    fn vectors_of_numbers_are_recognised_and_keep_their_bytes() {
        #[derive(Debug, PartialEq, Serialize, serde::Deserialize)]
        struct All(Vec<u8>, Option<Vec<f64>>, Box<[i16]>, Vec<Vec<u128>>, Vec<bool>, Vec<usize>);

        assert_eq!(as_bytes(&&vec![1u16, 2]), Some((2, &[1, 0, 2, 0][..])));
        assert!(as_bytes(&&vec![true]).is_none());
        assert!(
            Vec::<u8>::deserialize(Probe)
                .is_err_and(|found| reader(found.0.unwrap(), TypeId::of::<Vec<u8>>()).is_some())
        );
        let (all, mut bytes) =
            (All(vec![7; 3], Some(vec![0.5]), [-1, 2].into(), vec![vec![], vec![9]], vec![true], vec![5]), Vec::new());
        encode_to_vec(&all, &mut bytes).unwrap();
        assert_eq!(bytes[1..], to_vec(&all));
        assert!((0..bytes.len()).all(|len| decode_whole::<All>(&bytes[..len]).is_err()));
        assert_eq!(decode_whole(&bytes), Ok(all));
    }

    #[test]
    fn another_visitor_of_such_a_vector_still_runs() {
        #[derive(serde::Deserialize)]
        struct Sorted(#[serde(deserialize_with = "sorted")] Vec<u16>);

        assert_eq!(crate::codec::from_slice::<Sorted>(&to_vec(&vec![3u16, 1, 2])).unwrap().0, [1, 2, 3]);
    }
}
