//! Atomic operations in libfabric's terms.

use lamellae_core::{Atomic, AtomicOp, AtomicType};

use crate::ffi::{self, fi_datatype, fi_op};

/// libfabric's type, operation and operand for `atomic`, if it has any.
pub(crate) fn translate(atomic: Atomic) -> Option<(fi_datatype, fi_op, u64)> {
    let atomic = atomic.canonical();
    let datatype = match atomic.ty {
        AtomicType::U32 => ffi::FI_UINT32,
        AtomicType::I32 => ffi::FI_INT32,
        AtomicType::F32 => ffi::FI_FLOAT,
        AtomicType::U64 => ffi::FI_UINT64,
        AtomicType::I64 => ffi::FI_INT64,
        AtomicType::F64 => ffi::FI_DOUBLE,
        _ => return None,
    };
    let op = match atomic.op {
        AtomicOp::Load => ffi::FI_ATOMIC_READ,
        AtomicOp::Store => ffi::FI_ATOMIC_WRITE,
        AtomicOp::CompareExchange => ffi::FI_CSWAP,
        AtomicOp::Add => ffi::FI_SUM,
        AtomicOp::Mul => ffi::FI_PROD,
        // libfabric's would never replace a NaN.
        AtomicOp::Min | AtomicOp::Max if atomic.ty.is_float() => return None,
        AtomicOp::Min => ffi::FI_MIN,
        AtomicOp::Max => ffi::FI_MAX,
        AtomicOp::And => ffi::FI_BAND,
        AtomicOp::Or => ffi::FI_BOR,
        AtomicOp::Xor => ffi::FI_BXOR,
        _ => return None,
    };
    Some((datatype, op, atomic.operand))
}
