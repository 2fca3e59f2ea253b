//! What collectives keep between calls: each team's sequence, and the messages that wait to be matched. The algorithms are
//! in `team`.

mod arrival_query;
mod hierarchy;
mod landings;
mod matching;
mod team_state;
mod unchecked;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

pub(crate) use hierarchy::Hierarchy;
use lamellae_core::Pe;
pub(crate) use landings::LandingId;
pub(crate) use matching::{Address, Header, Message, ONE_WAY, OfferHeader, Piece};
use parking_lot::Mutex;
pub(crate) use team_state::{Native, Race, TeamState};
pub(crate) use unchecked::OneWay;

use crate::base::{Base, Channel, Mode, Progress, Resource, Service, unknown_kind};
use crate::codec::take;
use crate::error::ThinResult;
use crate::lifetimes::Lifetimes;
use crate::members::{Members, doublings};
use crate::memory::Memory;
use crate::rendezvous::Rendezvous;
use crate::routing::{Cargo, Routing};
use crate::{Error, Result};

/// A fragment's [`Header`], and then its bytes.
pub(crate) const EAGER: u8 = 0;
/// A fragment's [`Header`], and then a ready-to-send.
pub(crate) const RENDEZVOUS: u8 = 1;
/// A team's id, how many of its collectives a member made before its program ended, and that member.
const LEAVING: u8 = 2;
/// An arrival query, or its answer.
const QUERY: u8 = 3;
/// An [`OfferHeader`], and then the data that travels with the signature.
pub(crate) const OFFER: u8 = 4;
/// The notification of a put: the [`LandingId`] of its block.
pub(crate) const LANDED: u8 = 5;

pub(crate) struct Collectives {
    base: Arc<Base>,
    pub(crate) channel: Channel,
    routing: Arc<Routing>,
    rendezvous: Arc<Rendezvous>,
    /// It has the state of every team but the world.
    lifetimes: Arc<Lifetimes>,
    pub(crate) world: TeamState,
    teams_proposed: AtomicU64,
    unexpected: matching::UnexpectedQueue,
    pub(crate) offers: matching::Offers,
    pub(crate) landings: landings::Landings,
    /// For each team that a member has finished with: how many collectives that member made, and who it is.
    leavers: Mutex<BTreeMap<u64, (u64, Pe)>>,
    has_leavers: AtomicBool,
    queries: arrival_query::Queries,
}

impl Collectives {
    pub(crate) fn new(
        base: &Arc<Base>,
        channel: Channel,
        routing: &Arc<Routing>,
        memory: &Memory,
        rendezvous: &Arc<Rendezvous>,
        lifetimes: &Arc<Lifetimes>,
    ) -> Result<Self> {
        let everyone = Members::new((0..base.pes).collect(), base.me);
        let world = TeamState::new(base, memory, 0, everyone.ok_or(Error::InvalidPe { pe: base.me, size: base.pes })?);
        let (teams_proposed, unexpected, offers, landings, leavers, has_leavers, queries) = Default::default();
        let (base, rendezvous, lifetimes) = (base.clone(), rendezvous.clone(), lifetimes.clone());
        Ok(Self {
            base,
            channel,
            routing: routing.clone(),
            rendezvous,
            lifetimes,
            world,
            teams_proposed,
            unexpected,
            offers,
            landings,
            leavers,
            has_leavers,
            queries,
        })
    }

    /// An id for a new team, which no other PE proposes.
    pub(crate) fn propose_team_id(&self) -> u64 {
        (self.base.me as u64 + 1) << 40 | self.teams_proposed.fetch_add(1, Relaxed)
    }

    /// `None` if this PE does not have the team.
    fn with_team<R>(&self, id: u64, visit: impl FnOnce(&TeamState) -> R) -> Option<R> {
        if id == 0 { Some(visit(&self.world)) } else { self.lifetimes.with(TeamState::object_id(id), visit) }
    }

    fn add_fragment(&self, from: Pe, header: Header, body: Vec<u8>) -> Result<()> {
        if self.unexpected.add_fragment(from, header, body)? {
            self.with_team(header[0], |team| team.news.signal());
        }
        Ok(())
    }

    /// Takes a message, if all of it has arrived.
    pub(crate) fn take_message(&self, address: Address, from: Pe) -> Option<Message> {
        self.unexpected.take(address, from)
    }

    /// For the end of the job: fails if a one-way broadcast has come that this PE did not take part in.
    pub(crate) fn check_all_matched(&self) -> Result<()> {
        let Some(pe) = self.unexpected.one_way_sender() else { return Ok(()) };
        let second = format!("PE {} did not call it, or named another root", self.base.me);
        Err(Error::Mismatch { first: format!("PE {pe} called a broadcast"), second })
    }

    /// Tells the members of every team but the world, this one included, that this PE will make no more collectives.
    pub(crate) fn announce_leaving(&self) -> Result<()> {
        self.lifetimes
            .try_for_each(|team: &TeamState| self.note_leaver(team.id, team.called.load(Relaxed), self.base.me))
    }

    /// Passes on a count that is the lowest so far, to the members that are a power of two ahead. So all hear of it, and each
    /// sends few messages.
    fn note_leaver(&self, id: u64, made: u64, pe: Pe) -> Result<()> {
        let mut leavers = self.leavers.lock();
        if leavers.get(&id).is_some_and(|first| first.0 <= made) {
            return Ok(());
        }
        leavers.insert(id, (made, pe));
        drop(leavers);
        self.has_leavers.store(true, Release);
        let notice = [id, made, pe as u64];
        let send =
            |to| self.routing.send_control(Cargo::Control, self.channel, to, LEAVING, bytemuck::bytes_of(&notice));
        let pass_on = |team: &TeamState| {
            team.news.signal();
            let all = &team.hierarchy.all;
            doublings(all.len()).try_for_each(|distance| send(all.above(distance)))
        };
        self.with_team(id, pass_on).unwrap_or(Ok(()))
    }

    /// The first collective of each team that this PE has not called.
    pub(crate) fn next_of_each_team(&self) -> Vec<Resource> {
        let next = |team: &TeamState| (TeamState::object_id(team.id), team.called.load(Relaxed));
        let mut all = vec![next(&self.world)];
        let _ = self.lifetimes.try_for_each(|team| {
            all.push(next(team));
            Ok(())
        });
        all
    }

    /// A member that has finished its program without making this collective of this team.
    #[inline]
    pub(crate) fn leaver(&self, team: u64, number: u64) -> Option<Pe> {
        let first = self.has_leavers.load(Acquire).then(|| self.leavers.lock().get(&team).copied())??;
        (first.0 <= number).then_some(first.1)
    }
}

impl Service for Collectives {
    fn receive(&self, from: Pe, kind: u8, mut body: &[u8]) -> Result<()> {
        match kind {
            OFFER => {
                let header: OfferHeader = take(&mut body)?;
                self.offers.add(from, header, body)?;
                self.with_team(header[0], |team| team.news.signal());
                Ok(())
            }
            EAGER => self.add_fragment(from, take(&mut body)?, matching::keep(body)),
            RENDEZVOUS => self.rendezvous.receive_ready_to_send(from, Some(take(&mut body)?), body).map(drop),
            LANDED => {
                if let Some(team) = self.landings.count(take(&mut body)?, from)? {
                    self.with_team(team, |team| team.news.signal());
                }
                Ok(())
            }
            LEAVING => {
                let [team, made, pe] = take::<[u64; 3]>(&mut body)?;
                self.note_leaver(team, made, pe as Pe)
            }
            QUERY => self.receive_query(from, body),
            _ => Err(unknown_kind(kind)),
        }
    }

    #[inline]
    fn poll(&self, _: &impl Progress, _: Mode) -> ThinResult<bool> {
        if self.queries.is_active() {
            self.advance_queries()?;
        }
        let mut worked = false;
        while let Some((from, header, bytes)) = self.rendezvous.take_fragment()? {
            worked = self.add_fragment(from, header, bytes).map(|()| true)?;
        }
        Ok(worked)
    }
}
