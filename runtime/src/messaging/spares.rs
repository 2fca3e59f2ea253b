//! Allocations that one run of handlers leaves for the next, whatever its type.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

/// What a spare is made of.
#[repr(align(16))]
struct Unit(#[expect(dead_code, reason = "it is only room")] MaybeUninit<[u8; 16]>);

/// A spare has fewer units than this.
const SIZES: usize = 128;

/// At most one allocation of each size. The one at index `n` is a box of `n` units.
pub(crate) struct Spares([Cell<Option<NonNull<Unit>>>; SIZES]);

// SAFETY: it owns its allocations, which hold nothing.
unsafe impl Send for Spares {}

impl Default for Spares {
    fn default() -> Self {
        Self([const { Cell::new(None) }; SIZES])
    }
}

impl Spares {
    /// Where an allocation with the layout of a `T` is kept, if it is.
    #[inline(always)]
    fn slot<T>(&self) -> Option<&Cell<Option<NonNull<Unit>>>> {
        self.0.get(size_of::<T>() / size_of::<Unit>()).filter(|_| align_of::<T>() == align_of::<Unit>())
    }

    /// Room for a `T`, which is new unless a `T` is short and aligned to 16 bytes.
    #[inline(always)]
    pub(crate) fn take<T>(&self) -> Box<MaybeUninit<T>> {
        // SAFETY: a spare in that slot is a box with the layout of a `T`.
        let reuse = |spare: NonNull<Unit>| unsafe { Box::from_raw(spare.cast().as_ptr()) };
        self.slot::<T>().and_then(Cell::take).map_or_else(Box::new_uninit, reuse)
    }

    /// Drops `value`, and keeps its room if that can be used again.
    #[inline(always)]
    pub(crate) fn leave<T>(&self, value: Box<T>) {
        if let Some(slot) = self.slot::<T>().filter(|slot| slot.get().is_none()) {
            let room = Box::into_raw(value);
            // SAFETY: it was a box's value, and is not used again.
            unsafe { room.drop_in_place() };
            slot.set(NonNull::new(room.cast()));
        }
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        for (units, spare) in self.0.iter().enumerate().filter_map(|(units, slot)| Some((units, slot.take()?))) {
            // SAFETY: it is a box with the layout of so many units, which any bytes are.
            drop(unsafe { Box::from_raw(std::ptr::slice_from_raw_parts_mut(spare.as_ptr(), units)) });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_is_reused_only_for_its_own_layout() {
        #[repr(align(16))]
        struct Aligned<T>(T);
        #[repr(align(32))]
        struct Wider(#[expect(dead_code)] [u8; 32]);

        let (spares, counted) = (Spares::default(), std::rc::Rc::new(()));
        let first = Box::write(spares.take(), Aligned((counted.clone(), [7u8; 24])));
        let address = (&raw const *first).addr();
        spares.leave(first);
        assert_eq!(std::rc::Rc::strong_count(&counted), 1);
        let others = (spares.take::<Wider>(), spares.take::<Aligned<[u8; 33]>>());
        assert!(others.0.as_ptr().addr() != address && others.1.as_ptr().addr() != address);
        let second = Box::write(spares.take(), Aligned([1u8; 17]));
        assert_eq!(((&raw const *second).addr(), second.0), (address, [1; 17]));
        spares.leave(second);
        spares.leave(Box::new(Aligned([0u8; 32])));
        spares.leave(Box::new(Aligned([0u8; 4096])));
        spares.leave(Box::new(Aligned(())));
    }
}
