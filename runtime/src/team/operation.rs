//! One collective call in progress: its place in the team's sequence, and its messages.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use foldhash::fast::FixedState;
use lamellae_core::{Completion, Lane, Pe};

use super::{Call, Team};
use crate::base::{
    Boxed, CONTROL_HEADER, ObjectId, Progress, Site, TICK, Wakeup, in_handler, is_stall_report, list_pes, note_want,
};
use crate::collectives::{Address, EAGER, Header, Hierarchy, Message, ONE_WAY, OneWay, RENDEZVOUS, TeamState};
use crate::observe::{Flow, Recorder};
use crate::rendezvous::{Account, Payload};
use crate::runtime::Runtime;
use crate::{Error, Result};

/// The longest fragment that crosses a network as a payload, and how many bytes of them may be unread.
const PAYLOAD: usize = 512 << 10;
const PAYLOAD_WINDOW: usize = 4 * PAYLOAD;

/// A team runs its collectives one at a time, in the order that they were called. This is the one that is running.
pub(crate) struct CollectiveOp<'t> {
    pub(crate) rt: &'t Runtime,
    pub(crate) team: &'t Team,
    pub(super) state: &'t TeamState,
    pub(super) hierarchy: &'t Hierarchy,
    number: u64,
    /// The number in its messages, which counts no one-way broadcasts.
    sequence: u64,
    /// If it is one of those, its place among those in a row, from 1.
    pub(super) one_way: u64,
    /// Those that its latest signature exchange has covered.
    pub(super) covered: Vec<OneWay>,
    /// Whether it has sent a payload that only this PE's progress can deliver.
    has_staged: bool,
    /// How many object ids it has used.
    objects: u64,
    /// What the PEs last agreed on, or are trying to.
    pub(super) call: Call,
    /// Messages sent to each PE, and received from it, so far.
    messages: HashMap<Pe, [u64; 2], FixedState>,
    /// How many numbers its signature exchanges have used.
    exchanges: u64,
    /// Where the program made it, if that was a blocking call.
    pub(crate) site: Option<Site>,
    /// By the recorder's clock, if there is one.
    began: u64,
}

impl<'t> CollectiveOp<'t> {
    /// Waits until the collectives before `number` are over.
    pub(crate) async fn begin(team: &'t Team, number: u64) -> Result<Self> {
        if team.state().serving.load(Acquire) != number {
            Self::until_next(team, number).await?;
        }
        Self::new(team, number)
    }

    fn until_next(team: &Team, number: u64) -> Boxed<'_, ()> {
        Box::pin(team.state().until_next(&team.rt, number))
    }

    fn new(team: &'t Team, number: u64) -> Result<Self> {
        let (rt, state) = (&*team.rt, team.state());
        rt.check()?;
        Ok(Self {
            rt,
            team,
            state,
            hierarchy: &state.hierarchy,
            number,
            sequence: number - state.unchecked.ever.load(Relaxed),
            one_way: 0,
            covered: Vec::new(),
            has_staged: false,
            objects: 0,
            site: None,
            call: Call::new(""),
            messages: HashMap::default(),
            exchanges: 0,
            began: rt.observer.recorder().map_or(0, Recorder::now),
        })
    }

    /// A new id for an object that this collective makes, of which there may be four.
    pub(crate) fn object_id(&mut self) -> ObjectId {
        assert!(self.objects < 4);
        self.objects += 1;
        [self.state.id, self.number + ((self.objects - 1) << 62)]
    }

    /// Fails if a member has finished its program instead of making this call.
    #[inline]
    pub(super) fn check_leavers(&self) -> Result<()> {
        let Some(pe) = self.rt.collectives.leaver(self.state.id, self.number) else { return Ok(()) };
        let first = format!("PE {} called {} on a team", self.rt.me, self.call);
        Err(Error::Mismatch { first, second: format!("PE {pe}, a member of it, reached the end of its program") })
    }

    /// For a report. `pes` are all that are missing only if the transport runs the collective for the whole team.
    pub(super) fn waiting_for(&self, pes: &[Pe]) -> String {
        let (all, knows_all) = (&self.hierarchy.all.pes, !self.exchanges_messages());
        if is_stall_report() {
            if !knows_all {
                self.rt.collectives.plan_query(self.state, self.number, self.call.to_string());
            }
            return format!("in {} for {}", self.call, list_pes(pes));
        }
        // A one-way broadcast does not need every member.
        if self.one_way == 0 {
            note_want((TeamState::object_id(self.state.id), self.number));
        }
        let team = if self.state.id == 0 { String::new() } else { format!(" of the team of {}", list_pes(all)) };
        let missing = if knows_all || all.len() == 2 { format!(" for {}", list_pes(pes)) } else { String::new() };
        format!("in {}{team}{missing}", self.call)
    }

    /// Awaits the quiet that `call` starts with. A stopped target can hold that up, so a stall here asks who is missing too.
    pub(super) fn finish_quiet(&self, call: Call, done: Completion) -> Boxed<'_, ()> {
        let describe = move || {
            if is_stall_report() {
                self.rt.collectives.plan_query(self.state, self.number, call.to_string());
            }
            format!("in {call} for its puts and atomics to complete")
        };
        Box::pin(async move {
            let mut quiet = pin!(self.rt.finish_quiet(&done));
            poll_fn(|cx| {
                let polled = quiet.as_mut().poll(cx);
                polled.is_pending().then(|| self.rt.describe_stall(&describe));
                polled
            })
            .await
        })
    }

    /// The first of `count` new numbers for exchanges of offers.
    pub(super) fn next_exchanges(&mut self, count: u64) -> u64 {
        self.exchanges += count;
        self.exchanges - count
    }

    /// Where its message or exchange with this `ordinal` is matched.
    pub(super) fn address(&self, ordinal: u64) -> Address {
        [self.state.id, self.sequence, self.one_way * ONE_WAY + ordinal]
    }

    fn next_message(&mut self, pe: Pe, direction: usize) -> u64 {
        let count = &mut self.messages.entry(pe).or_default()[direction];
        std::mem::replace(count, *count + 1)
    }

    /// The bytes of data in an eager fragment.
    fn fragment_room(&self) -> usize {
        2 * self.rt.full_message() - CONTROL_HEADER - size_of::<Header>()
    }

    /// The longest message that crosses a network in eager fragments. A payload costs more with software RMA.
    pub(super) fn longest_eager(&self) -> usize {
        self.fragment_room() * if self.rt.software_rma { 3 } else { 2 }
    }

    /// Sends the concatenation of `parts`. It waits for room, but never for `pe` to reach this collective.
    pub(super) fn send<'a>(&'a mut self, pe: Pe, parts: &'a [&'a [u8]]) -> Boxed<'a, ()> {
        Box::pin(async move {
            let (rt, ordinal) = (self.rt, self.next_message(pe, 0));
            let [team, sequence, ordinal] = self.address(ordinal);
            let (len, mut offset) = (parts.iter().map(|part| part.len()).sum::<usize>(), 0);
            let (mut rest, mut current) = (parts.iter().copied(), &[][..]);
            rt.count(Flow::Collective, pe, 1, len)?;
            let (room, longest_eager) = (self.fragment_room(), self.longest_eager());
            loop {
                let header: Header = [team, sequence, ordinal, len as u64, offset as u64];
                let is_long = len - offset > longest_eager && rt.is_far(pe);
                let payload = if is_long { Box::pin(self.payload_for(pe, len - offset)).await? } else { None };
                let kind = rt.collectives.channel.header(if payload.is_some() { RENDEZVOUS } else { EAGER });
                let (size, rts) = ((len - offset).min(if payload.is_some() { PAYLOAD } else { room }), &mut Vec::new());
                let (mut fragment, end) = (Vec::with_capacity(parts.len() + 3), offset + size);
                fragment.extend([&kind, bytemuck::bytes_of(&header)]);
                while offset < end {
                    if current.is_empty() {
                        current = rest.next().expect("the parts add up to the length");
                    }
                    let piece = current.split_off(..current.len().min(end - offset)).expect("a prefix");
                    offset += piece.len();
                    fragment.push(piece);
                }
                if let Some(payload) = payload {
                    // SAFETY: the payload is new and has room for `size` bytes, which the pieces add up to.
                    unsafe {
                        fragment.drain(2..).fold(payload.base(), |at, piece| {
                            at.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                            at.add(piece.len())
                        });
                        *rts = rt.rendezvous.stage(payload, size, Account::Collective);
                    }
                    fragment.push(rts);
                    self.has_staged = rt.software_rma;
                }
                let sent = || Ok(rt.sends.context.try_send(pe, Lane::Control, &fragment)?.then_some(()));
                rt.engine.count_control(1);
                rt.until(Wakeup::Poll, || self.waiting_for(&[pe]), sent).await?;
                if offset == len {
                    return Ok(());
                }
            }
        })
    }

    /// Waits for room, and returns a payload for the next fragment of `left` bytes. Without memory, messages have to do.
    async fn payload_for(&self, pe: Pe, left: usize) -> Result<Option<Payload>> {
        let has_room = || Ok((self.rt.rendezvous.unread(Account::Collective) < PAYLOAD_WINDOW).then_some(()));
        self.rt.until(Wakeup::By(&self.rt.rendezvous.freed), || self.waiting_for(&[pe]), has_room).await?;
        Ok(self.rt.rendezvous.new_payload(left.min(PAYLOAD), false).ok())
    }

    /// Waits until its payloads have been read. Were the program to go on and compute, their gets would have to wait for the
    /// progress thread. The count includes other teams' payloads, so it gives up after as long as that would take.
    #[inline]
    pub(crate) async fn until_fetched(&self) -> Result<()> {
        if self.has_staged { self.serve_gets().await } else { Ok(()) }
    }

    fn serve_gets(&self) -> Boxed<'_, ()> {
        let (rt, describe) = (self.rt, || format!("in {} for other PEs to read its data", self.call));
        let end = rt.transport.now() + 2 * TICK;
        let is_over = move || rt.rendezvous.unread(Account::Collective) == 0 || rt.transport.now() >= end;
        Box::pin(rt.until(Wakeup::Poll, describe, move || Ok(is_over().then_some(()))))
    }

    /// Receives the next message that `pe` sent in this collective.
    pub(super) fn receive(&mut self, pe: Pe) -> Boxed<'_, Message> {
        Box::pin(async move {
            let ordinal = self.next_message(pe, 1);
            let address = self.address(ordinal);
            let arrived = || self.check_leavers().map(|()| self.rt.collectives.take_message(address, pe));
            self.rt.until(Wakeup::By(&self.state.news), || self.waiting_for(&[pe]), arrived).await
        })
    }

    /// Sends blocks of any lengths as one message.
    pub(crate) async fn send_blocks(&mut self, pe: Pe, blocks: &[impl AsRef<[u8]> + Sync]) -> Result<()> {
        let lengths: Vec<_> = blocks.iter().map(|block| block.as_ref().len() as u64).collect();
        let mut parts = vec![bytemuck::cast_slice(&lengths)];
        parts.extend(blocks.iter().map(AsRef::as_ref));
        self.send(pe, &parts).await
    }

    pub(crate) async fn receive_blocks(&mut self, pe: Pe, count: usize) -> Result<Vec<Vec<u8>>> {
        let mut message = self.receive(pe).await?;
        let lengths = (0..count).map(|_| message.read_u64()).collect::<Result<Vec<_>>>()?;
        lengths.into_iter().map(|len| message.read(len as usize)).collect()
    }
}

impl Drop for CollectiveOp<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // The other members are left halfway, so the team can never be used again. A task ends the job itself, when it
            // has the panic's message.
            if !in_handler() {
                self.rt.abandon(format!("it panicked inside {}", self.call));
            }
            return;
        }
        if let Some(recorder) = self.rt.observer.recorder() {
            recorder.collective(self.state.id, self.hierarchy.all.len(), self.call.name, self.began);
        }
        self.state.finish(self.rt, self.number);
    }
}
