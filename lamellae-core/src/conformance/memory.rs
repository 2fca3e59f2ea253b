//! Checks of segments, transfers, ordering and atomics.

use std::ptr::NonNull;

use super::{Rig, pattern};
use crate::{Atomic, AtomicOp, AtomicType, Blocking, Completion, Error, Mapping, Result, racy, wait_until};

pub(super) fn segments(rig: &Rig<'_>) -> Result<bool> {
    let transport = rig.transport;
    assert!(matches!(transport.create_segment(1 << 60), Err(Error::OutOfMemory { .. })));
    assert!(transport.attach(rig.me, &[1]).is_err(), "a truncated key was accepted");
    // The second round is likely to get the first one's memory.
    for _ in 0..2 {
        let segment = transport.create_segment(10_000)?;
        assert!(segment.len >= 10_000 && transport.attach(rig.pes, &segment.key).is_err());
        if let Some(base) = segment.base {
            assert_eq!(base.addr().get() % 4096, 0);
            let inside = transport.address(segment.id, 77).expect("an offset inside the segment");
            assert_eq!(transport.locate(inside.as_ptr()), Some((segment.id, 77)));
            assert_eq!(transport.address(segment.id, segment.len), None);
        }
        rig.share(&segment, |parts| {
            assert_eq!(rig.get(&parts[rig.next], 0, 10_000)?, [0; 10_000], "new memory is not zeroed");
            rig.put(&parts[rig.next], 0, &[0xff; 10_000])
        })?;
        assert_eq!(transport.address(segment.id, 0), None);
    }
    Ok(true)
}

pub(super) fn put_and_get(rig: &Rig<'_>) -> Result<bool> {
    rig.symmetric(2 << 20, |parts| {
        for len in [0, 1, 7, 8, 63, 64, 65, 4095, 4096, 4097, 70_001, (1 << 20) + 1] {
            for (target, writer) in [(rig.next, rig.previous()), (rig.me, rig.me)] {
                let mut source = pattern(rig.me + len, len + 1);
                rig.put(&parts[target], 3, &source[1..])?;
                source.fill(0);
                rig.settle()?;
                assert!(rig.get(&parts[target], 3, len)? == pattern(rig.me + len, len + 1)[1..], "{len} bytes");
                let mine = rig.get(&parts[rig.me], 2, len + 2)?;
                assert!(mine[1..=len] == pattern(writer + len, len + 1)[1..], "{len} bytes");
                assert_eq!((mine[0], mine[len + 1]), (0, 0), "a put of {len} bytes spilled");
                rig.settle()?;
            }
        }
        Ok(())
    })
}

pub(super) fn direct_pointers(rig: &Rig<'_>) -> Result<bool> {
    let mut mapped = false;
    rig.symmetric(4096, |parts| {
        rig.put(&parts[rig.me], 0, &pattern(rig.me, 100))?;
        rig.settle()?;
        for (pe, direct) in parts.iter().filter_map(|part| Some((part.pe, part.direct?))) {
            let mut seen = vec![0; 100];
            // SAFETY: the segment is attached and longer than this.
            unsafe { racy::copy(direct.as_ptr(), seen.as_mut_ptr(), 100) };
            assert_eq!(seen, pattern(pe, 100));
            mapped = true;
        }
        Ok(())
    })?;
    Ok(mapped)
}

pub(super) fn registered(rig: &Rig<'_>) -> Result<bool> {
    let mut buffer = vec![0u8; 5000];
    // SAFETY: `share` destroys the segment before the buffer is read or dropped; on failure it is leaked.
    let segment = match unsafe { rig.transport.register(NonNull::from(&mut buffer[..]).cast(), 5000) } {
        Err(Error::Unsupported(_)) => return Ok(false),
        other => other?,
    };
    let buffer = std::mem::ManuallyDrop::new(buffer);
    rig.share(&segment, |parts| rig.put(&parts[rig.next], 0, &pattern(rig.me, 5000)))?;
    assert!(std::mem::ManuallyDrop::into_inner(buffer) == pattern(rig.previous(), 5000));
    Ok(true)
}

/// New pages at an old address are the ones that transfers reach, in a segment and in a local buffer. A network library
/// that caches registrations could still hold the old ones.
pub(super) fn reused_addresses(rig: &Rig<'_>) -> Result<bool> {
    // Long enough that a library would rather register a buffer than copy it.
    const LEN: usize = 300_000;
    for round in 0..3 {
        // On failure it is leaked, because a transfer may still be using it.
        let buffer = std::mem::ManuallyDrop::new(Mapping::new(LEN)?);
        // SAFETY: the mapping is this long, and outlives the slice.
        let bytes = unsafe { std::slice::from_raw_parts_mut(buffer.base().as_ptr(), LEN) };
        rig.symmetric(LEN, |parts| {
            bytes.copy_from_slice(&pattern(rig.me + round, LEN));
            rig.put(&parts[rig.next], 0, bytes)?;
            rig.settle()?;
            let arrived = rig.get(&parts[rig.me], 0, LEN)?;
            assert!(arrived == pattern(rig.previous() + round, LEN), "a put used old pages in round {round}");
            bytes.fill(0);
            // SAFETY: the segment is at least this long.
            unsafe { rig.link.get(&parts[rig.next], 0, bytes) }?;
            assert!(*bytes == pattern(rig.me + round, LEN), "a get used old pages in round {round}");
            Ok(())
        })?;
        drop(std::mem::ManuallyDrop::into_inner(buffer));
    }
    Ok(true)
}

/// A card cannot register a constant for writing, which some network libraries ask for even when they only read.
pub(super) fn read_only_sources(rig: &Rig<'_>) -> Result<bool> {
    static CONSTANT: [u8; 70_000] = [7; _];
    rig.symmetric(CONSTANT.len(), |parts| {
        rig.put(&parts[rig.next], 0, &CONSTANT)?;
        rig.settle()?;
        assert!(rig.get(&parts[rig.me], 0, CONSTANT.len())? == CONSTANT);
        Ok(())
    })
}

/// What one context has completed, by its own quiet or by `quiet_all` after it is dropped, another context sees.
pub(super) fn quiet(rig: &Rig<'_>) -> Result<bool> {
    rig.symmetric(8192, |parts| {
        for round in 0..20 {
            let (writer, data) = (Blocking::new(rig.transport)?, pattern(round, 8000));
            for (index, word) in data.chunks(40).enumerate() {
                // SAFETY: inside the segment, which outlives the quiet below.
                unsafe { writer.put(&parts[rig.next], index * 40, word) }?;
            }
            if round % 2 == 0 {
                writer.quiet()?;
            } else {
                drop(writer);
                let done = Completion::new();
                rig.transport.quiet_all(&done)?;
                rig.link.wait(&done)?;
            }
            assert!(rig.get(&parts[rig.next], 0, 8000)? == data, "a completed put is not visible");
        }
        Ok(())
    })
}

pub(super) fn fence(rig: &Rig<'_>) -> Result<bool> {
    rig.symmetric(16384, |parts| {
        for round in 1..=30 {
            rig.put(&parts[rig.next], 64, &pattern(round, 10_000))?;
            rig.link.fence()?;
            rig.put(&parts[rig.next], 0, &[round as u8])?;
            wait_until(rig.transport, &[], || Ok((rig.get(&parts[rig.me], 0, 1)? == [round as u8]).then_some(())))?;
            assert!(rig.get(&parts[rig.me], 64, 10_000)? == pattern(round, 10_000), "a flag overtook its data");
            rig.settle()?;
        }
        Ok(())
    })
}

pub(super) fn atomic_operations(rig: &Rig<'_>) -> Result<bool> {
    let mut any = false;
    rig.symmetric(4096, |parts| {
        let target = &parts[rig.next];
        for (ty, op) in Atomic::kinds() {
            if !rig.transport.atomic_op_avail(ty, op) {
                continue;
            }
            any = true;
            let bits = |value: i8| match ty {
                AtomicType::F32 => f32::from(value).to_bits().into(),
                AtomicType::F64 => f64::from(value).to_bits(),
                _ => value as u64 & u64::MAX >> (64 - 8 * ty.size()),
            };
            let needs_fetch = matches!(op, AtomicOp::Load | AtomicOp::CompareExchange);
            let mut pairs = vec![(bits(6), bits(-3)), (bits(-3), bits(6))];
            if matches!(op, AtomicOp::Min | AtomicOp::Max) {
                // As a float, it is a NaN.
                let ones = u64::MAX >> (64 - 8 * ty.size());
                pairs.extend([(ones, bits(6)), (bits(6), ones)]);
            }
            for (&(old, operand), fetch) in pairs.iter().flat_map(|pair| [(pair, true), (pair, needs_fetch)]) {
                let atomic = Atomic { ty, op, operand, expected: bits(6) };
                rig.put(target, 8, &old.to_le_bytes())?;
                rig.link.quiet()?;
                if fetch {
                    // SAFETY: an aligned word inside the segment.
                    assert_eq!(unsafe { rig.link.fetch(target, 8, atomic) }?, old, "{atomic:?}");
                } else {
                    // SAFETY: as above.
                    unsafe { rig.link.update(target, 8, atomic) }?;
                }
                rig.link.quiet()?;
                assert_eq!(rig.get(target, 8, 8)?, atomic.result(old).to_le_bytes(), "{atomic:?}");
            }
        }
        Ok(())
    })?;
    Ok(any)
}

pub(super) fn contended_atomics(rig: &Rig<'_>) -> Result<bool> {
    if !rig.transport.atomic_op_avail(AtomicType::U64, AtomicOp::Add) {
        return Ok(false);
    }
    rig.symmetric(4096, |parts| {
        let (add, mut last) = (Atomic::new(AtomicType::U64, AtomicOp::Add, 1), None);
        for _ in 0..200 {
            // SAFETY: an aligned word inside the segment.
            let seen = unsafe { rig.link.update(&parts[0], 0, add).and_then(|()| rig.link.fetch(&parts[0], 0, add)) }?;
            assert!(last.replace(seen) < Some(seen));
        }
        rig.settle()?;
        assert_eq!(rig.get(&parts[0], 0, 8)?, (400 * rig.pes as u64).to_le_bytes(), "an update was lost");
        Ok(())
    })
}
