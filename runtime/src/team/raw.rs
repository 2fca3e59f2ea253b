//! Teams and collectives as a binding for another language uses them. See [`crate::raw`].

use std::fmt;

use lamellae_core::AllReduce;

use super::broadcast::Buffer;
use super::fast_path::is_quick;
use super::signature::SMALL;
use super::vectors::take_input;
use super::{Call, Members, Team, TeamState, World};
use crate::digest::mix;
use crate::{Error, Result};

/// Marks the id of a team that no PE proposed.
const DERIVED: u64 = 1 << 62;

/// What every PE must pass to a collective alike. If they do not, all get [`Error::Mismatch`].
#[derive(Clone, Copy)]
pub struct Signature(Call);

impl Signature {
    /// A call of the kind `name`, with up to three arguments. A message shows the `values` beside their `labels`.
    #[inline(always)]
    pub fn new<const N: usize>(name: &'static str, labels: &'static [&'static str; N], values: [i64; N]) -> Self {
        const { assert!(N <= 3) };
        Self(Call::new(name).with(labels, values))
    }

    /// Adds a number that must agree too, and that no message shows.
    #[inline(always)]
    #[must_use]
    pub fn and(mut self, number: u64) -> Self {
        self.0.digest = mix(self.0.digest, number);
        self
    }

    #[inline(always)]
    fn of(self, reduction: &AllReduce<'_>) -> Result<Call> {
        let (len, element) = (reduction.data.len(), reduction.element);
        if element == 0 || !len.is_multiple_of(element) || reduction.input.is_some_and(|input| input.len() != len) {
            return Err(Error::InvalidArgument("a reduction needs whole elements, and as many in as out".into()));
        }
        Ok(self.and(len as u64).and(element as u64).0)
    }
}

impl fmt::Debug for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Signature({})", self.0)
    }
}

/// For bindings (feature `raw`). A reduction's own `signature` is ignored, and the bytes that it combines may be unaligned.
impl Team {
    /// An [`all_reduce`](Self::all_reduce) of bytes. With none, it is a [`sync`](Self::sync) that checks `signature`.
    #[inline]
    #[track_caller]
    pub fn all_reduce_raw(&self, signature: Signature, mut reduction: AllReduce<'_>) -> Result<()> {
        let call = signature.of(&reduction)?;
        // The future does this too, and must give the transport the same arguments if it takes over.
        if reduction.data.len() <= SMALL {
            take_input(&mut reduction);
        }
        let quick = is_quick(reduction.data.len(), reduction.element).then(|| {
            let mut quick = AllReduce::new(call.digest, reduction.data, reduction.element, reduction.combine);
            quick.input = reduction.input;
            quick
        });
        let rest = self.try_quickly(call.name, quick)?;
        let run = |number| self.run_at(call.name, number, async |coll| coll.all_reduce_bytes(call, reduction).await);
        self.unless_raced(rest.map_or(Ok(()), run))
    }

    /// A [`broadcast`](Self::broadcast) of the root's `source` into every other PE's `target`. The root ignores `target`, and
    /// the others `source`.
    ///
    /// It need not synchronise: a PE may return before others have called it. So a mismatch may be found only by some PEs, or by
    /// a later collective or the end of the job, and the team is then unusable.
    #[track_caller]
    pub fn broadcast_raw(&self, root: usize, source: &[u8], target: &mut [u8]) -> Result<()> {
        let mut data = if self.my_pe() == root { Buffer::Source(source) } else { Buffer::Target(target) };
        let call = Call::new("broadcast").with(&["bytes"], [data.bytes().len() as i64]).root(root);
        self.unless_raced(self.run(call.name, async |coll| {
            if coll.broadcast_one_way(call, root, data.reborrow()).await? {
                return Ok(());
            }
            coll.broadcast_bytes(call, root, data).await
        }))
    }

    /// A [`scan`](Self::scan) of bytes. If it `is_exclusive`, PE 0's result is unspecified.
    #[track_caller]
    pub fn scan_raw(&self, signature: Signature, reduction: AllReduce<'_>, is_exclusive: bool) -> Result<()> {
        let call = signature.and(is_exclusive.into()).of(&reduction)?;
        let AllReduce { input, data, element, combine, .. } = reduction;
        input.inspect(|input| data.copy_from_slice(input));
        self.unless_raced(self.run(call.name, async |coll| {
            coll.scan_bytes(call, AllReduce::new(0, data, element, combine), is_exclusive).await
        }))
    }
}

/// For bindings (feature `raw`).
impl World {
    /// Makes a team of `pes`, in that order. It is collective among those alone, which must pass the same arguments.
    ///
    /// # Safety
    /// A job may make a team with the same `pes` and `tag` only once.
    #[track_caller]
    pub unsafe fn team_of(&self, pes: &[usize], tag: u64) -> Result<Team> {
        let rt = &self.rt;
        pes.iter().try_for_each(|&pe| self.to_world(pe).map(drop))?;
        let is_set = std::collections::BTreeSet::from_iter(pes).len() == pes.len();
        let members = Members::new(pes.into(), rt.me).filter(|_| is_set);
        let refusal = || Error::InvalidArgument("a team's PEs must differ, and include the one that makes it".into());
        let id = pes.iter().fold(mix(1, tag), |id, &pe| mix(id, pe as u64)) >> 2 | DERIVED;
        let state = TeamState::new(rt, &rt.memory, id, members.ok_or_else(refusal)?);
        let members = state.hierarchy.all.clone();
        let team =
            Team { rt: rt.clone(), part: Some(rt.lifetimes.add_for_team(TeamState::object_id(id), &members, state)) };
        team.run("team_of", async |coll| {
            // Messages serve until every member has the transport's own collectives.
            coll.agree(Call::new("team_of")).await?;
            coll.connect_native(Some(team.state())).await?;
            coll.agree(Call::new("team_of")).await
        })?;
        Ok(team)
    }
}
