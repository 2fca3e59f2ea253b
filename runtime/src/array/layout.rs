//! Which PE has which element.

use std::ops::Range;

/// How an array's elements are dealt to the PEs, starting with PE 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// One run each, of the length divided by the number of PEs and rounded up. The last PEs get what is left.
    Block,
    /// One element at a time, in turn.
    Cyclic,
    /// This many elements at a time, in turn.
    BlockCyclic(usize),
}

/// Divides by a number that is known in advance, with a multiplication.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Divisor {
    value: usize,
    inverse: usize,
}

impl Divisor {
    fn new(value: usize) -> Self {
        Self { value, inverse: usize::MAX / value }
    }

    /// The quotient and remainder, which are exact if `number < self.inverse`.
    #[inline(always)]
    fn divide(self, number: usize) -> (usize, usize) {
        let quotient = ((self.inverse as u128 * (number + 1) as u128) >> usize::BITS) as usize;
        (quotient, number - quotient * self.value)
    }
}

/// The cheapest arithmetic that serves a layout.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rule {
    OneBlockEach,
    OneElementEach,
    Blocks,
    /// Too long for [`Divisor`].
    Huge,
}

/// A layout of so many elements on so many PEs. A PE keeps its elements in ascending order, at *offsets* from 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Spread {
    block: Divisor,
    pes: Divisor,
    rule: Rule,
}

impl Spread {
    /// `None` if the blocks are empty.
    pub(super) fn new(layout: Layout, len: usize, pes: usize) -> Option<Self> {
        let block = match layout {
            Layout::Block => len.div_ceil(pes),
            Layout::Cyclic => 1,
            Layout::BlockCyclic(0) => return None,
            Layout::BlockCyclic(block) => block.min(len),
        };
        let (block, pes) = (Divisor::new(block.max(1)), Divisor::new(pes));
        let rule = match () {
            () if len >= block.inverse.min(pes.inverse) => Rule::Huge,
            () if block.value == 1 => Rule::OneElementEach,
            () if len.div_ceil(block.value) <= pes.value => Rule::OneBlockEach,
            () => Rule::Blocks,
        };
        Some(Self { block, pes, rule })
    }

    /// The owner and offset of an element.
    #[inline(always)]
    pub(super) fn locate(&self, index: usize) -> (usize, usize) {
        let (block, pes) = (self.block, self.pes);
        let ((round, pe), within) = match self.rule {
            Rule::OneBlockEach => return block.divide(index),
            Rule::OneElementEach => {
                let (offset, pe) = pes.divide(index);
                return (pe, offset);
            }
            Rule::Blocks => {
                let (number, within) = block.divide(index);
                (pes.divide(number), within)
            }
            Rule::Huge => ((index / block.value / pes.value, index / block.value % pes.value), index % block.value),
        };
        (pe, round * block.value + within)
    }

    /// Whether each PE's elements are sure to come before the next PE's.
    pub(super) fn is_in_order(&self) -> bool {
        self.rule == Rule::OneBlockEach || self.pes.value == 1
    }

    /// How many elements are dealt at a time.
    pub(super) fn block(&self) -> usize {
        self.block.value
    }

    /// How many of [its owner's runs](Self::for_each_run) come before the one that has `index`.
    pub(super) fn round(&self, index: usize) -> usize {
        if self.is_in_order() { 0 } else { index / self.block.value / self.pes.value }
    }

    pub(super) fn simple(&self) -> Option<Simple> {
        match self.rule {
            Rule::OneBlockEach => Some(Simple(self.block, false)),
            Rule::OneElementEach => Some(Simple(self.pes, true)),
            _ => None,
        }
    }

    /// Calls `visit` with each of `outputs`, and the owner and offset of the index beside it.
    #[inline(always)]
    pub(super) fn locate_each<O>(
        &self,
        indices: &[usize],
        outputs: &mut [O],
        mut visit: impl FnMut(&mut O, usize, usize),
    ) {
        // A loop for each rule, in which the rule is a constant.
        macro_rules! with {
            ($rule:expr) => {{
                let spread = Self { rule: $rule, ..*self };
                for (&index, output) in indices.iter().zip(outputs) {
                    let (pe, offset) = spread.locate(index);
                    visit(output, pe, offset);
                }
            }};
        }
        match self.rule {
            Rule::OneBlockEach => with!(Rule::OneBlockEach),
            Rule::OneElementEach => with!(Rule::OneElementEach),
            other => with!(other),
        }
    }

    /// The inverse of [`locate`](Self::locate).
    #[inline]
    pub(super) fn index(&self, pe: usize, offset: usize) -> usize {
        let block = self.block.value;
        let (round, within) =
            if self.rule == Rule::Huge { (offset / block, offset % block) } else { self.block.divide(offset) };
        (round * self.pes.value + pe) * block + within
    }

    /// The offsets of the elements that `pe` has among `indices`.
    #[inline]
    pub(super) fn part(&self, pe: usize, indices: Range<usize>) -> Range<usize> {
        let before = |index: usize| {
            let (number, within) = (index / self.block.value, index % self.block.value);
            let (round, turn) = (number / self.pes.value, number % self.pes.value);
            (round + usize::from(pe < turn)) * self.block.value + if pe == turn { within } else { 0 }
        };
        before(indices.start)..before(indices.end)
    }

    /// Each PE that has some of `indices`, with their offsets.
    pub(super) fn parts(self, indices: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let blocks = indices.start / self.block.value..indices.end.div_ceil(self.block.value);
        let pes = blocks.take(self.pes.value).map(move |number| number % self.pes.value);
        pes.map(move |pe| (pe, self.part(pe, indices.clone()))).filter(|(_, offsets)| !offsets.is_empty())
    }

    /// Calls `visit` on each run of consecutive indices among the `offsets` of `pe`, with its first index, its position
    /// in `offsets`, and its length.
    #[inline(always)]
    pub(super) fn for_each_run(&self, pe: usize, offsets: Range<usize>, mut visit: impl FnMut(usize, usize, usize)) {
        let (block, pes, first) = (self.block.value, self.pes.value, self.index(pe, offsets.start));
        if pes == 1 {
            return visit(first, 0, offsets.len());
        }
        if block == 1 {
            // Here the length is a constant, so a copy is one move.
            return (0..offsets.len()).for_each(|position| visit(first + position * pes, position, 1));
        }
        let mut offset = offsets.start;
        while offset < offsets.end {
            let len = (block - offset % block).min(offsets.end - offset);
            visit(self.index(pe, offset), offset - offsets.start, len);
            offset += len;
        }
    }
}

/// A layout that takes one division, and whether its remainder is the owner.
#[derive(Clone, Copy)]
pub(super) struct Simple(Divisor, bool);

impl Simple {
    /// See [`Spread::locate`].
    #[inline(always)]
    pub(super) fn locate(self, index: usize) -> (usize, usize) {
        let (quotient, remainder) = self.0.divide(index);
        if self.1 { (remainder, quotient) } else { (quotient, remainder) }
    }
}

/// Where one PE's elements lie in a view that starts at the index `start`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) spread: Spread,
    pub(super) start: usize,
    pub(super) pe: usize,
}

impl Place {
    /// Whether elements at consecutive offsets here are so in a view of `other` too, though perhaps on another PE.
    pub(super) fn is_in_step(&self, other: &Self) -> bool {
        let (Spread { block, pes, .. }, theirs) = (self.spread, other.spread);
        (block, pes) == (theirs.block, theirs.pes) && self.start.abs_diff(other.start).is_multiple_of(block.value)
    }

    /// The index in the view of the element at `offset`.
    #[inline]
    pub(super) fn index(&self, offset: usize) -> usize {
        self.spread.index(self.pe, offset) - self.start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_agrees_with_plain_division() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..20_000 {
            let (bits, pes) = (random.u32(1..64), random.usize(1..10_000) >> random.u32(0..13) | 1);
            let len = random.usize(1..1 << bits);
            let size = (random.usize(..1 << bits) >> random.u32(0..bits)).max(1);
            for (layout, block) in
                [(Layout::Block, len.div_ceil(pes)), (Layout::Cyclic, 1), (Layout::BlockCyclic(size), size.min(len))]
            {
                let spread = Spread::new(layout, len, pes).unwrap();
                for index in [0, len - 1, block - 1, block.min(len - 1), random.usize(..len)] {
                    let (pe, offset) = (index / block % pes, index / block / pes * block + index % block);
                    assert_eq!(spread.locate(index), (pe, offset), "{layout:?} of {len} on {pes}: {index}");
                    assert!(spread.simple().is_none_or(|simple| simple.locate(index) == (pe, offset)));
                    assert_eq!(spread.index(pe, offset), index);
                    assert_eq!(spread.part(pe, index..index + 1), offset..offset + 1);
                }
            }
        }
    }
}
