//! Short batches on parts that are all mapped, which are done one request at a time.

use bytemuck::Zeroable;

use super::intake::{Lent, Source};
use super::plain::Offsets;
use super::request::FEW;
use super::shard::View;
use super::word::is_word;
use crate::batch::yield_now;
use crate::update::Update;
use crate::{Element, Result, pages};

/// An update that is no [word](is_word) takes a lock each time, so only this many are done singly.
const FEW_LOCKED: usize = 4;

/// A blocking batch takes this many requests at a time, so that their cache misses overlap.
const GROUP: usize = 8;

impl<T: Element> View<T> {
    /// Whether a batch with at `most` so many requests is short.
    #[inline(always)]
    pub(super) fn is_short<U: Update<T>>(&self, most: Option<usize>) -> bool {
        let few = if const { U::IS_LOAD.0 || is_word::<T, U>() } { FEW } else { FEW_LOCKED };
        most.is_some_and(|most| most <= few) && self.shard.parts().is_some() && self.is_plain()
    }

    #[inline(always)]
    fn prefetch(&self, (pe, offset): (usize, usize)) {
        self.shard.near(pe).inspect(|part| pages::prefetch(part.0.cast::<T>().wrapping_add(offset)));
    }

    /// For a blocking `call`, which would take longer to build and poll a future than to do all of the batch.
    #[inline(never)]
    #[track_caller]
    pub(super) fn block_singly<U: Update<T, Operand: Element>, const FETCH: bool>(
        &self,
        call: &'static str,
        mut requests: impl Iterator<Item = (usize, U::Operand)>,
        results: &mut impl Extend<T>,
    ) -> Result<()> {
        self.begin_short(call)?;
        let (mut group, mut has_more) = ([(0, Zeroable::zeroed()); GROUP], true);
        while has_more {
            let mut count = 0;
            while count < GROUP {
                let Some((index, operand)) = requests.next() else {
                    has_more = false;
                    break;
                };
                (group[count], count) = ((index, operand), count + 1);
                // The single operation reports what is wrong, and nothing more is taken from the program's iterator.
                let Ok(place) = self.admit::<U>(index, &operand) else { break };
                self.prefetch(place);
            }
            for &(index, operand) in &group[..count] {
                let near = if const { U::IS_LOAD.0 } { self.peek_near(self.rules, index) } else { None };
                let old = if let Some(old) = near { old } else { self.update::<U>(call, index, operand)? };
                results.extend(FETCH.then_some(old));
            }
        }
        Ok(())
    }

    /// The same as a future.
    pub(super) async fn do_singly<U: Update<T, Operand: Element>, const FETCH: bool>(
        &self,
        requests: &mut dyn Source<T, U>,
        results: &mut Lent<'_, impl Extend<T>>,
    ) -> Result<()> {
        let (mut indices, most) = ([0; FEW + 1], requests.most().min(FEW) + 1);
        let mut operands = Vec::from_iter(std::iter::repeat_n(Zeroable::zeroed(), most));
        loop {
            let (count, refused) = requests.fill(self, &mut indices[..most], &mut operands);
            indices[..count].iter().for_each(|&index| self.prefetch(self.shard.locate(index)));
            for (&index, &operand) in indices[..count].iter().zip(&operands) {
                let (pe, offset) = self.shard.locate(index);
                match self.try_update::<U>(pe, offset, operand)? {
                    Some(old) => results.extend(FETCH.then_some(old)),
                    None => {
                        let offsets = Offsets::from(&[offset][..]);
                        let found = self.submit::<U, FETCH>(pe, offsets.slice(0..1), &[operand]);
                        results.extend(found.await?.0.into_iter().filter(|_| FETCH));
                    }
                }
            }
            if count < most {
                return refused.map_or(Ok(()), Err);
            }
            yield_now(self.rt()).await?;
        }
    }
}
