//! The indices that a batch of an iteration's items came from, and reaching another array's elements at them.

use std::ops::Range;

use super::layout::Place;
use super::mode::Rules;
use super::shard::RawView;
use super::{Array, Mode};
use crate::region::Access;
use crate::{Element, Result, pages};

/// If at least one in this many elements of a range is wanted, it is cheaper to get them all.
const DENSE: usize = 4;

/// That is done for up to about this many wanted ones.
const LONGEST: usize = 1 << 16;

/// A bit for each position in a batch. Unlike a branch for each, it is never mispredicted.
pub(super) struct Mask(pub(super) Vec<u64>);

impl Mask {
    /// How many positions a word stands for.
    pub(super) const WORD: usize = 64;

    #[inline]
    pub(super) fn word(flags: [bool; Self::WORD]) -> u64 {
        // The product has the low bit of each byte in its top byte.
        let byte = |eight: [u8; 8]| (u64::from_le_bytes(eight).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
        u64::from_le_bytes(bytemuck::cast::<_, [[u8; 8]; 8]>(flags).map(byte))
    }

    /// That of some `positions` below `len`.
    pub(super) fn of(len: usize, positions: impl Iterator<Item = usize>) -> Self {
        let mut words = vec![0; len.div_ceil(Self::WORD)];
        positions.for_each(|position| words[position / Self::WORD] |= 1 << (position % Self::WORD));
        Self(words)
    }

    /// A function that says how many of its positions come before one of them.
    pub(super) fn ranks(&self) -> impl Fn(usize) -> usize {
        let count_up =
            |count: &mut usize, word: &u64| Some(std::mem::replace(count, *count + word.count_ones() as usize));
        let earlier = Vec::from_iter(self.0.iter().scan(0, count_up));
        move |position| {
            let (number, below) = (position / Self::WORD, (1 << (position % Self::WORD)) - 1);
            earlier[number] + (self.0[number] & below).count_ones() as usize
        }
    }

    pub(super) fn has(&self, position: usize) -> bool {
        self.0[position / Self::WORD] >> (position % Self::WORD) & 1 == 1
    }

    #[inline(always)]
    pub(super) fn for_each(&self, mut visit: impl FnMut(usize)) {
        for (number, &(mut word)) in self.0.iter().enumerate() {
            while word != 0 {
                visit(number * Self::WORD + word.trailing_zeros() as usize);
                word &= word - 1;
            }
        }
    }

    fn pick<T: Copy>(&self, all: &[T]) -> Vec<T> {
        let mut picked = Vec::with_capacity(all.len());
        self.for_each(|position| picked.push(all[position]));
        picked
    }
}

/// They ascend.
pub(super) enum Indices {
    /// They are consecutive, so another array's elements at them are one range.
    Run(Range<usize>),
    /// Those of a run of this PE's elements, so an array that is laid out alike has its elements at the same offsets.
    Own(Place, Range<usize>),
    /// Those at some positions among others.
    Kept(Box<Self>, Mask),
}

impl Indices {
    /// A number that puts this batch in order among the PE's others.
    pub(super) fn rank(&self) -> usize {
        match self {
            Self::Run(run) | Self::Own(_, run) => run.start,
            Self::Kept(all, _) => all.rank(),
        }
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Run(run) | Self::Own(_, run) => run.len(),
            Self::Kept(_, Mask(words)) => words.iter().map(|word| word.count_ones() as usize).sum(),
        }
    }

    pub(super) fn as_run(&self) -> Option<Range<usize>> {
        match self {
            Self::Run(run) => Some(run.clone()),
            Self::Own(place, offsets) => Some(place.index(offsets.start)..place.index(offsets.end - 1) + 1)
                .filter(|run| run.len() == offsets.len()),
            Self::Kept(..) => None,
        }
    }

    pub(super) fn list(&self) -> Vec<usize> {
        match self {
            Self::Run(run) => run.clone().collect(),
            Self::Own(Place { spread, start, pe }, offsets) => {
                let mut list = vec![0; offsets.len()];
                spread.for_each_run(*pe, offsets.clone(), |first, at, len| {
                    (first - start..).zip(&mut list[at..][..len]).for_each(|(index, place)| *place = index);
                });
                list
            }
            Self::Kept(all, mask) => mask.pick(&all.list()),
        }
    }

    /// The offsets of the elements of `view` at these indices, if they are a run of this PE's.
    pub(super) fn offsets_in(&self, view: &RawView) -> Option<Range<usize>> {
        let Place { spread, start, pe } = view.place();
        match self {
            Self::Own(place, offsets) if *place == view.place() => Some(offsets.clone()),
            _ => self.as_run().and_then(|run| {
                Some(spread.part(pe, start + run.start..start + run.end)).filter(|offsets| offsets.len() == run.len())
            }),
        }
    }

    /// Whether `view` is laid out as the array that they come from is.
    fn is_beside(&self, view: &RawView) -> bool {
        match self {
            Self::Run(_) => false,
            Self::Own(place, _) => *place == view.place(),
            Self::Kept(all, _) => all.is_beside(view),
        }
    }

    /// The elements of `array` at these indices, wherever they are, for `call`.
    pub(super) fn load<T: Element, M: Mode>(&self, call: &'static str, array: &Array<T, M>) -> Result<Vec<T>> {
        let view = &array.view;
        if let Self::Kept(all, mask) = self
            && let Some(found) = all.offsets_in(view).and_then(|all| view.try_with_own(all, |own| mask.pick(own)))
        {
            return Ok(found);
        }
        let get = |run: Range<usize>| view.wait(call, view.get(run.start, run.len()));
        if let Some(run) = self.as_run() {
            return get(run);
        }
        // The elements in between may be other PEs', and in an unchecked array those may be writing them.
        let may_span = !self.is_beside(view) && view.rules != Rules::Trusted;
        let is_dense = |first: usize, last: usize, len: usize| may_span && last - first < DENSE * len.min(LONGEST);
        if let Self::Own(place, offsets) = self
            && let [first, last] = [offsets.start, offsets.end - 1].map(|offset| place.index(offset))
            && last < view.len
        {
            if place.is_in_step(&view.place()) {
                let ((pe, offset), mut found) = (view.locate(first)?, pages::zeroed(offsets.len()));
                let read = async {
                    let _lock = view.lock(Access::Read).await?;
                    view.read_offsets(pe, offset, bytemuck::cast_slice_mut(&mut found)).await
                };
                return view.wait(call, read).map(|()| found);
            }
            if is_dense(first, last, offsets.len()) {
                let (all, mut found) = (get(first..last + 1)?, pages::zeroed(offsets.len()));
                place.spread.for_each_run(place.pe, offsets.clone(), |index, at, len| {
                    found[at..][..len].copy_from_slice(&all[index - place.start - first..][..len]);
                });
                return Ok(found);
            }
        }
        match self.list()[..] {
            ref list @ [first, .., last] if is_dense(first, last, list.len()) => {
                get(first..last + 1).map(|all| list.iter().map(|index| all[index - first]).collect())
            }
            ref list => array.batch_load(list),
        }
    }
}
