//! Keys that are strings. Their owner looks them up where they lie, and allocates only for those that it does not have yet.

use std::any::{Any, TypeId};
use std::mem::needs_drop;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Rules most types out before any code is made for them.
pub(super) const fn may_be_text<K>() -> bool {
    size_of::<K>() == size_of::<String>() && needs_drop::<K>()
}

#[inline(always)]
pub(super) fn is_text<K: 'static>() -> bool {
    TypeId::of::<K>() == TypeId::of::<String>()
}

/// Gives a key or a table the type that [`is_text`] has shown it to have.
#[inline(always)]
pub(super) fn cast<T: 'static>(value: &dyn Any) -> &T {
    value.downcast_ref().expect("the keys are strings")
}

#[inline(always)]
pub(super) fn cast_mut<T: 'static>(value: &mut dyn Any) -> &mut T {
    value.downcast_mut().expect("the keys are strings")
}

/// Strings in one buffer.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Texts {
    all: String,
    /// Where each one ends.
    ends: Vec<usize>,
}

impl Texts {
    pub(super) fn new(all: Vec<u8>, ends: Vec<usize>) -> Result<Self> {
        let all = String::from_utf8(all).ok().filter(|all| ends.iter().all(|&end| all.is_char_boundary(end)));
        Ok(Self { all: all.ok_or_else(|| Error::Decode("a map's key is not UTF-8".into()))?, ends })
    }

    /// An empty one, with room for as much as this has.
    pub(super) fn empty_like(&self) -> Self {
        Self { all: String::with_capacity(self.all.len()), ends: Vec::with_capacity(self.ends.capacity()) }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    #[inline]
    pub(super) fn get(&self, at: usize) -> Option<&str> {
        let end = *self.ends.get(at)?;
        self.all.get(at.checked_sub(1).map_or(0, |before| self.ends[before])..end)
    }

    #[inline]
    pub(super) fn push(&mut self, text: &str) {
        self.all.push_str(text);
        self.ends.push(self.all.len());
    }

    /// Removes the first `count`, which are no more than it has.
    pub(super) fn remove_first(&mut self, count: usize) {
        let bytes = self.ends.drain(..count).next_back().unwrap_or(0);
        self.all.drain(..bytes);
        self.ends.iter_mut().for_each(|end| *end -= bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_string_must_be_utf_8_by_itself() {
        assert_eq!(Texts::new("aé".into(), vec![0, 1, 3]).unwrap().get(2), Some("é"));
        assert!(Texts::new("aé".into(), vec![2, 3]).is_err() && Texts::new(vec![0xff], vec![1]).is_err());
    }
}
