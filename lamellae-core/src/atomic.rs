//! Remote atomic operations as plain data, and their meaning on a CPU.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// The type of the word that an atomic operation works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AtomicType {
    /// `u32`.
    U32,
    /// `i32`.
    I32,
    /// `f32`.
    F32,
    /// `u64`.
    U64,
    /// `i64`.
    I64,
    /// `f64`.
    F64,
}

impl AtomicType {
    /// Every type, indexed by its discriminant.
    pub const ALL: &[Self] = &[Self::U32, Self::I32, Self::F32, Self::U64, Self::I64, Self::F64];

    /// The width in bytes, which is also the alignment required.
    #[inline]
    pub const fn size(self) -> usize {
        if matches!(self, Self::U32 | Self::I32 | Self::F32) { 4 } else { 8 }
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    /// The unsigned integer type of the same width.
    #[inline]
    pub const fn unsigned(self) -> Self {
        if self.size() == 4 { Self::U32 } else { Self::U64 }
    }
}

/// What an atomic operation does. Integer arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Leaves the word as it is.
    Load,
    /// Replaces the word: a store or, when fetching, a swap.
    Store,
    /// Replaces the word if its bits equal the expected bits.
    CompareExchange,
    /// Adds the operand.
    Add,
    /// Subtracts the operand.
    Sub,
    /// Multiplies by the operand.
    Mul,
    /// Replaces the word if the operand is less than it. A NaN loses to any number.
    Min,
    /// Replaces the word if the operand is greater than it. A NaN loses to any number.
    Max,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
}

impl AtomicOp {
    /// Every operation, indexed by its discriminant.
    pub const ALL: &[Self] = &[
        Self::Load,
        Self::Store,
        Self::CompareExchange,
        Self::Add,
        Self::Sub,
        Self::Mul,
        Self::Min,
        Self::Max,
        Self::And,
        Self::Or,
        Self::Xor,
    ];

    /// Whether the operation treats the word as mere bits, so that only its width matters.
    pub const fn is_bitwise(self) -> bool {
        matches!(self, Self::Load | Self::Store | Self::CompareExchange | Self::And | Self::Or | Self::Xor)
    }
}

/// One atomic operation. Values travel as bits, zero-extended to 64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Atomic {
    /// The type of the word.
    pub ty: AtomicType,
    /// The operation.
    pub op: AtomicOp,
    /// The operand; for a compare-exchange, the new value.
    pub operand: u64,
    /// The bits that a compare-exchange expects.
    pub expected: u64,
}

impl Atomic {
    /// Every pair of a type and an operation, in an order that is the same on every PE.
    pub fn kinds() -> impl Iterator<Item = (AtomicType, AtomicOp)> {
        AtomicType::ALL.iter().flat_map(|&ty| AtomicOp::ALL.iter().map(move |&op| (ty, op)))
    }

    /// An operation with one operand.
    #[inline]
    pub const fn new(ty: AtomicType, op: AtomicOp, operand: u64) -> Self {
        Self { ty, op, operand, expected: 0 }
    }

    /// A compare-exchange.
    #[inline]
    pub const fn compare_exchange(ty: AtomicType, expected: u64, new: u64) -> Self {
        Self { ty, op: AtomicOp::CompareExchange, operand: new, expected }
    }

    /// The same operation in the form that libraries are most likely to have: a subtraction becomes an addition, and the
    /// type is unsigned wherever that gives the same bits. So floats are also compared by their bits, not by value.
    pub fn canonical(self) -> Self {
        let signless = self.op.is_bitwise() || !self.ty.is_float() && !matches!(self.op, AtomicOp::Min | AtomicOp::Max);
        let (op, operand) = match self.op {
            AtomicOp::Sub if self.ty.is_float() => (AtomicOp::Add, self.operand ^ 1 << (8 * self.ty.size() - 1)),
            AtomicOp::Sub => (AtomicOp::Add, self.operand.wrapping_neg() & u64::MAX >> (64 - 8 * self.ty.size())),
            op => (op, self.operand),
        };
        Self { ty: if signless { self.ty.unsigned() } else { self.ty }, op, operand, ..self }
    }

    /// The bits that a word holding `old` holds after this operation.
    #[inline(always)]
    pub fn result(self, old: u64) -> u64 {
        macro_rules! arithmetic {
            ($decode:expr, $encode:expr, $is_nan:expr, $add:ident, $sub:ident, $mul:ident) => {{
                let (word, operand) = ($decode(old), $decode(self.operand));
                $encode(match self.op {
                    AtomicOp::Add => word.$add(operand),
                    AtomicOp::Sub => word.$sub(operand),
                    AtomicOp::Mul => word.$mul(operand),
                    AtomicOp::Min if operand < word || $is_nan(word) => operand,
                    AtomicOp::Max if operand > word || $is_nan(word) => operand,
                    _ => word,
                })
            }};
            ($int:ty, $bits:ty) => {
                arithmetic!(
                    |bits| bits as $int,
                    |word| word as $bits as u64,
                    |_| false,
                    wrapping_add,
                    wrapping_sub,
                    wrapping_mul
                )
            };
        }
        use std::ops::{Add, Mul, Sub};
        match (self.op, self.ty) {
            (AtomicOp::Load, _) => old,
            (AtomicOp::CompareExchange, _) if old != self.expected => old,
            (AtomicOp::Store | AtomicOp::CompareExchange, _) => self.operand,
            (AtomicOp::And, _) => old & self.operand,
            (AtomicOp::Or, _) => old | self.operand,
            (AtomicOp::Xor, _) => old ^ self.operand,
            (_, AtomicType::U32) => arithmetic!(u32, u32),
            (_, AtomicType::I32) => arithmetic!(i32, u32),
            (_, AtomicType::U64) => arithmetic!(u64, u64),
            (_, AtomicType::I64) => arithmetic!(i64, u64),
            (_, AtomicType::F32) => {
                arithmetic!(
                    |bits| f32::from_bits(bits as u32),
                    |word: f32| word.to_bits().into(),
                    f32::is_nan,
                    add,
                    sub,
                    mul
                )
            }
            (_, AtomicType::F64) => arithmetic!(f64::from_bits, f64::to_bits, f64::is_nan, add, sub, mul),
        }
    }

    /// Performs the operation with the CPU's atomics and returns the bits that the word held before.
    ///
    /// # Safety
    /// `word` must be valid for reads and writes of [`AtomicType::size`] bytes and aligned to that size, and be
    /// accessed concurrently only by atomics of that width or through [`racy`](crate::racy).
    #[inline(always)]
    pub unsafe fn apply(self, word: *mut u8) -> u64 {
        macro_rules! on {
            ($atomic:ty, $bits:ty) => {{
                // SAFETY: the caller vouches for validity, alignment and width.
                let word = unsafe { <$atomic>::from_ptr(word.cast()) };
                let operand = self.operand as $bits;
                u64::from(match self.op {
                    AtomicOp::Load => word.load(SeqCst),
                    AtomicOp::Store => word.swap(operand, SeqCst),
                    AtomicOp::CompareExchange => {
                        word.compare_exchange(self.expected as $bits, operand, SeqCst, SeqCst).unwrap_or_else(|old| old)
                    }
                    AtomicOp::Add if !self.ty.is_float() => word.fetch_add(operand, SeqCst),
                    AtomicOp::Sub if !self.ty.is_float() => word.fetch_sub(operand, SeqCst),
                    _ => word.update(SeqCst, Relaxed, move |old| self.result(old.into()) as $bits),
                })
            }};
        }
        if self.ty.size() == 4 { on!(AtomicU32, u32) } else { on!(AtomicU64, u64) }
    }
}

#[cfg(test)]
mod tests {
    use super::{AtomicOp::*, AtomicType::*, *};

    #[test]
    fn operations_follow_their_type() {
        let minus_one = u64::from(u32::MAX);
        assert_eq!(Atomic::new(I32, Min, minus_one).result(3), minus_one);
        assert_eq!(Atomic::new(U32, Min, minus_one).result(3), 3);
        assert_eq!(Atomic::new(I32, Sub, 4).result(3), minus_one);
        assert_eq!(Atomic::new(U64, Mul, 1 << 63).result(2), 0);
        assert_eq!(Atomic::new(F64, Add, 0.5f64.to_bits()).result(1.0f64.to_bits()), 1.5f64.to_bits());
        assert_eq!(Atomic::new(F64, Max, f64::NAN.to_bits()).result(1.0f64.to_bits()), 1.0f64.to_bits());
        assert_eq!(Atomic::new(F64, Min, 1.0f64.to_bits()).result(f64::NAN.to_bits()), 1.0f64.to_bits());
        assert_eq!(Atomic::compare_exchange(U64, 1, 9).result(1), 9);
        assert_eq!(Atomic::compare_exchange(U64, 1, 9).result(2), 2);
    }

    #[test]
    fn lists_are_indexed_by_discriminant() {
        assert!(AtomicOp::ALL.iter().enumerate().all(|(index, op)| *op as usize == index));
        assert!(AtomicType::ALL.iter().enumerate().all(|(index, ty)| *ty as usize == index));
    }
}
