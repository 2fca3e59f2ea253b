//! Arrays of plain numbers, which the compact format moves as one copy. Their bytes are those that serde would give, one number
//! at a time.
//!
//! A type's size and alignment leave only a few that it could be, so the compiler settles the comparison.

use std::any::{TypeId, type_name};
use std::mem::needs_drop;

use serde::de::Visitor;

/// The arrays of one length, by the logarithm of their numbers' size. Short lists repeat a type.
type OfOneLength = [[TypeId; 5]; 5];

const fn of_length<const N: usize>() -> OfOneLength {
    macro_rules! ids {
        ($([$($number:ty)*])*) => { [$([$(TypeId::of::<[$number; N]>()),*]),*] };
    }
    ids!([u8 i8 i8 i8 i8] [u16 i16 i16 i16 i16] [u32 i32 f32 f32 f32] [u64 i64 usize isize f64] [u128 i128 i128 i128 i128])
}

macro_rules! lengths {
    ($($len:literal)*) => { &[$(of_length::<$len>()),*] };
}

/// Serde has no arrays of over 32.
const ARRAYS: &[OfOneLength] =
    lengths!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32);

/// Whether the type `ty`, which has this size and alignment, is an array of numbers.
#[inline]
pub(super) fn is_array(ty: TypeId, size: usize, align: usize) -> bool {
    let candidates = ARRAYS.get((size / align).wrapping_sub(1)).and_then(|all| all.get(align.ilog2() as usize));
    cfg!(target_endian = "little")
        && candidates.is_some_and(|&[a, b, c, d, e]| ty == a || ty == b || ty == c || ty == d || ty == e)
}

/// The bytes of `value`, if it is an array of numbers.
#[inline]
pub(super) fn as_bytes<T: ?Sized>(value: &T) -> Option<&[u8]> {
    if !is_array(typeid::of::<T>(), size_of_val(value), align_of_val(value)) {
        return None;
    }
    // SAFETY: an array of numbers has no padding.
    Some(unsafe { std::slice::from_raw_parts(std::ptr::from_ref(value).cast(), size_of_val(value)) })
}

/// If `V` is serde's own visitor for an array of numbers, what it would make; `Some(None)` if the input has too few.
#[inline(always)]
pub(super) fn take<'de, V: Visitor<'de>>(input: &mut &[u8]) -> Option<Option<V::Value>> {
    if !is_visitor::<V>() {
        return None;
    }
    let Some(bytes) = input.split_off(..size_of::<V::Value>()) else { return Some(None) };
    // SAFETY: any bytes of that length are an array of numbers.
    Some(Some(unsafe { bytes.as_ptr().cast::<V::Value>().read_unaligned() }))
}

/// Whether `V` is serde's own visitor for an array of numbers. Another that makes one may check or change the numbers.
#[inline(always)]
fn is_visitor<'de, V: Visitor<'de>>() -> bool {
    if const { needs_drop::<V::Value>() || size_of::<V>() > 0 } {
        return false;
    }
    is_array(typeid::of::<V::Value>(), size_of::<V::Value>(), align_of::<V::Value>())
        && type_name::<V>().starts_with("serde_core::de::impls::ArrayVisitor<")
}

#[cfg(test)]
mod tests {
    use serde::{Deserialize, Deserializer, Serialize, de};

    use super::*;
    use crate::codec::{decode_whole, encode_to_vec, to_vec};

    /// Answers a request for a tuple with whether its visitor is recognised.
    struct Probe;

    impl<'de> Deserializer<'de> for Probe {
        type Error = de::value::Error;

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(de::Error::custom(is_visitor::<V>()))
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit unit_struct
            newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
        }
    }

    #[test]
    fn arrays_of_numbers_are_recognised_and_keep_their_bytes() {
        fn check<T: crate::Wire + PartialEq + std::fmt::Debug>(array: T, is_recognised: bool) {
            let is_visited = T::deserialize(Probe).unwrap_err().to_string() == "true";
            assert_eq!([as_bytes(&array).is_some(), is_visited], [is_recognised; 2], "{array:?}");
            let (value, mut bytes) = ((7u8, Some(array)), Vec::new());
            encode_to_vec(&value, &mut bytes).unwrap();
            assert_eq!(bytes[1..], to_vec(&value));
            assert!((0..bytes.len()).all(|len| decode_whole::<(u8, Option<T>)>(&bytes[..len]).is_err()));
            assert_eq!(decode_whole(&bytes), Ok(value));
        }
        check(*b"twenty bytes of hash", true);
        check([-1i16], true);
        check([0.5f32, -2.0, 1e30], true);
        check(std::array::from_fn::<_, 32, _>(|at| usize::MAX - at), true);
        check([i128::MIN, 1], true);
        check([0u8; 0], false);
        check([true, false], false);
        check(['a', 'é'], false);
        check([std::num::NonZeroU8::MAX; 2], false);
        check((1u32, 2u32), false);
    }

    #[test]
    fn another_visitor_of_such_an_array_still_runs() {
        struct Swapper;

        impl<'de> Visitor<'de> for Swapper {
            type Value = [u8; 2];

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("two bytes")
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, mut bytes: A) -> Result<[u8; 2], A::Error> {
                let [first, second] = [bytes.next_element()?, bytes.next_element()?].map(Option::unwrap);
                Ok([second, first])
            }
        }

        fn swapped<'de, D: Deserializer<'de>>(deserializer: D) -> Result<[u8; 2], D::Error> {
            deserializer.deserialize_tuple(2, Swapper)
        }

        #[derive(Serialize, Deserialize)]
        struct Swapped(#[serde(deserialize_with = "swapped")] [u8; 2]);

        assert_eq!(crate::codec::from_slice::<Swapped>(&to_vec(&Swapped([1, 2]))).unwrap().0, [2, 1]);
    }
}
