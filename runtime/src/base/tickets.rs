//! Numbers that stand for something awaited from a peer.

/// A table whose keys are quick to look up and are not soon reused, so that a stale or corrupt one finds nothing.
/// No key is zero, and the top byte of each is.
pub(crate) struct Tickets<T> {
    slots: Vec<(u32, Option<T>)>,
    free: Vec<u32>,
}

impl<T> Default for Tickets<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Vec::new() }
    }
}

impl<T> Tickets<T> {
    #[inline(always)]
    pub(crate) fn issue(&mut self, value: T) -> u64 {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push((0, None));
            self.slots.len() as u32 - 1
        });
        let (generation, slot) = &mut self.slots[index as usize];
        *generation = if *generation == 0xff_ffff { 1 } else { *generation + 1 };
        *slot = Some(value);
        u64::from(*generation) << 32 | u64::from(index)
    }

    pub(crate) fn redeem(&mut self, ticket: u64) -> Option<T> {
        let slot = self.slots.get_mut(ticket as u32 as usize).filter(|slot| slot.0 == (ticket >> 32) as u32)?;
        slot.1.take().inspect(|_| self.free.push(ticket as u32))
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub(crate) fn get_mut(&mut self, ticket: u64) -> Option<&mut T> {
        self.slots.get_mut(ticket as u32 as usize).filter(|slot| slot.0 == (ticket >> 32) as u32)?.1.as_mut()
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(|slot| slot.1.as_mut())
    }

    /// Takes everything out.
    pub(crate) fn drain(&mut self) -> Vec<T> {
        self.free = (0..self.slots.len() as u32).collect();
        self.slots.iter_mut().filter_map(|slot| slot.1.take()).collect()
    }
}
