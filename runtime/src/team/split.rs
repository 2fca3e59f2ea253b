//! Making teams.

use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::Collective;

use super::{Call, CollectiveOp, Members, Team, TeamState, collective};
use crate::Result;

/// Splitting. Each of these is a collective of the whole parent team.
impl Team {
    collective! {
        /// Puts PEs that give the same `colour` in one team, ordered by `key` and then by their number here. A PE that
        /// gives `None` joins no team.
        fn split, split_async [](colour: Option<usize>, key: i64) -> Option<Team>;

        /// Makes a team of PEs `start`, `start + stride`, and so on, `size` of them in that order. The stride may be
        /// negative. The other PEs get `None`.
        fn split_strided, split_strided_async [](start: usize, stride: isize, size: usize) -> Option<Team>;

        /// Lays the PEs out in rows of `columns`, of which the last may be short, and returns this PE's row and column.
        fn split_2d, split_2d_async [](columns: usize) -> (Team, Team);

        /// Makes a team for each host.
        fn split_by_host, split_by_host_async []() -> Team;
    }
}

impl CollectiveOp<'_> {
    async fn split(&mut self, colour: Option<usize>, key: i64) -> Result<Option<Team>> {
        self.divide(Call::new("split"), colour, key).await
    }

    async fn split_strided(&mut self, start: usize, stride: isize, size: usize) -> Result<Option<Team>> {
        let call =
            Call::new("split_strided").with(&["start", "stride", "size"], [start as i64, stride as i64, size as i64]);
        let (all, member) = (&self.hierarchy.all, |index: usize| start as i128 + index as i128 * stride as i128);
        let exists = |index| (0..all.len() as i128).contains(&member(index));
        if size == 0 || size > all.len() || (stride == 0 && size > 1) || !exists(0) || !exists(size - 1) {
            return self.refuse(call, "it must name one or more different PEs, all in the team").await;
        }
        let index = (0..size).find(|&index| member(index) == all.rank as i128);
        self.divide(call, index.map(|_| 0), index.unwrap_or(0) as i64).await
    }

    async fn split_2d(&mut self, columns: usize) -> Result<(Team, Team)> {
        let (call, rank) = (Call::new("split_2d").with(&["columns"], [columns as i64]), self.hierarchy.all.rank);
        if columns == 0 {
            return self.refuse(call, "there must be a column").await;
        }
        Ok((self.join(call, rank / columns).await?, self.join(call, rank % columns).await?))
    }

    async fn split_by_host(&mut self) -> Result<Team> {
        self.join(Call::new("split_by_host"), self.hierarchy.host.pes[0]).await
    }

    async fn join(&mut self, call: Call, colour: usize) -> Result<Team> {
        Ok(self.divide(call, Some(colour), 0).await?.expect("a PE with a colour is in a team"))
    }

    async fn divide(&mut self, call: Call, colour: Option<usize>, key: i64) -> Result<Option<Team>> {
        let (rt, parent) = (self.rt, &self.hierarchy.all);
        // A new team takes the id that its first member proposes.
        let proposal = rt.collectives.propose_team_id();
        let mine = [colour.is_some().into(), colour.unwrap_or(0) as u64, key as u64, proposal];
        let wishes = self.all_gather_slice(call, &[mine]).await?;
        let mut ranks: Vec<_> =
            (0..parent.len()).filter(|&rank| colour.is_some() && wishes[rank][..2] == mine[..2]).collect();
        ranks.sort_by_key(|&rank| wishes[rank][2] as i64);
        let members = Members::new(ranks.iter().map(|&rank| parent.pes[rank]).collect(), rt.me);
        let state = members.map(|members| TeamState::new(rt, &rt.memory, wishes[ranks[0]][3], members));
        self.connect_native(state.as_ref()).await?;
        let team = state.map(|state| {
            let (id, members) = (TeamState::object_id(state.id), state.hierarchy.all.clone());
            Team { rt: rt.share(), part: Some(rt.lifetimes.add_for_team(id, &members, state)) }
        });
        self.agree(call).await.map(|()| team)
    }

    /// Sets up the transport's own collectives among the members of `team` on this host, if it has any and every one of
    /// those members can open them. Collective over the parent.
    pub(crate) async fn connect_native(&mut self, team: Option<&TeamState>) -> Result<()> {
        let (rt, parent) = (self.rt, &self.hierarchy.all);
        if !rt.transport.collective_avail(Collective::AllReduce) {
            return Ok(());
        }
        let host = team.map(|team| &team.hierarchy.host).filter(|host| host.len() > 1);
        let native = host.and_then(|host| rt.transport.open_collectives(&host.pes).ok().flatten());
        let keys = self.exchange(native.as_ref().map(|native| native.key())).await?;
        if let (Some(team), Some(host), Some(mut native)) = (team, host, native)
            && let Some(keys) =
                host.pes.iter().map(|&pe| keys[parent.rank_of(pe)?].as_deref()).collect::<Option<Vec<_>>>()
        {
            // SAFETY: these are the members' own keys, and a team's state is dropped only when no PE holds the team.
            // A collective polls one call to its end, or ends the job, and a call's digest covers its length and type.
            unsafe { native.connect(&keys) }.map_err(|error| rt.fail(error.into()))?;
            team.native.claim().collectives = Some(native);
            team.has_native.store(true, Relaxed);
        }
        Ok(())
    }
}
