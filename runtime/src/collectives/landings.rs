//! The long blocks that other members are putting straight into this PE's memory.

use lamellae_core::Pe;
use parking_lot::Mutex;

use crate::{Error, Result};

/// Names a block in the notifications of its puts.
pub(crate) type LandingId = u16;

struct Landing {
    team: u64,
    from: Pe,
    /// How many of its notifications have yet to arrive.
    missing: usize,
}

/// A team awaits one block at a time, so there are few.
#[derive(Default)]
pub(crate) struct Landings(Mutex<Vec<Option<Landing>>>);

impl Landings {
    /// Awaits so many `notifications` of `from`. `None` if every id is taken.
    pub(crate) fn open(&self, team: u64, from: Pe, notifications: usize) -> Option<LandingId> {
        let mut landings = self.0.lock();
        let free = landings.iter().position(Option::is_none).unwrap_or(landings.len());
        let id = LandingId::try_from(free).ok()?;
        if free == landings.len() {
            landings.push(None);
        }
        landings[free] = Some(Landing { team, from, missing: notifications });
        Some(id)
    }

    /// Counts a notification that has arrived. If it was the last of its block, this returns the team.
    pub(super) fn count(&self, id: LandingId, from: Pe) -> Result<Option<u64>> {
        let mut landings = self.0.lock();
        let landing = landings.get_mut(usize::from(id)).and_then(Option::as_mut);
        let stray = || Error::Decode(format!("PE {from} put a block that no collective awaits"));
        let landing = landing.filter(|it| it.from == from && it.missing > 0).ok_or_else(stray)?;
        landing.missing -= 1;
        Ok((landing.missing == 0).then_some(landing.team))
    }

    /// Frees `id` if its whole block has arrived.
    pub(crate) fn close(&self, id: LandingId) -> Option<()> {
        self.0.lock()[usize::from(id)].take_if(|landing| landing.missing == 0).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_lands_with_its_last_put_and_others_are_refused() {
        let landings = Landings::default();
        let [first, second] = [(7, 1, 2), (8, 3, 1)].map(|(team, from, puts)| landings.open(team, from, puts).unwrap());
        assert_eq!((landings.count(first, 1), landings.close(first)), (Ok(None), None));
        assert!(landings.count(first, 3).is_err() && landings.count(2, 1).is_err());
        assert_eq!(landings.count(first, 1), Ok(Some(7)));
        assert!(landings.count(first, 1).is_err(), "a put too many was counted");
        assert_eq!((landings.close(first), landings.close(second)), (Some(()), None));
        assert_eq!(landings.open(9, 1, 1), Some(first));
    }
}
