//! Short puts as messages, for a network on which the target's CPU has to carry out a put anyway.
//!
//! Such a library answers each put before its target's program sees the data. Here the answer is left for the target's
//! next pass, where it covers many puts, or rides on a put the other way. That halves the packets of an exchange of flags.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::{Completion, Epoch, Lane, Ledger, Pe, racy};
use parking_lot::Mutex;

use super::block::Block;
use crate::codec::take;
use crate::objects::ObjectId;
use crate::progress::{Control, Tickets};
use crate::runtime::Runtime;
use crate::{Error, Result};

/// The longest put that goes this way.
pub(super) const SHORT: usize = 1024;

/// While this many are unanswered, puts take the transport's own way.
const WINDOW: usize = 256;

/// The object's id, the offset in the pool, the ticket, a ticket that this put answers or zero, and whether to answer
/// at once. The bytes follow.
type Header = [u64; 6];

#[derive(Default)]
pub(crate) struct Courier {
    state: Mutex<State>,
    owes: AtomicBool,
}

#[derive(Default)]
struct State {
    unanswered: Tickets<Epoch>,
    count: usize,
    ledger: Ledger,
    /// A quiet had to wait for the last put, so one will probably wait for the next, whose target may then go away to
    /// compute.
    is_urgent: bool,
    /// The puts that have landed here and have not been answered.
    owed: Vec<(Pe, u64)>,
}

impl State {
    fn retire(&mut self, ticket: u64) -> Result<()> {
        let epoch = self.unanswered.redeem(ticket).ok_or_else(|| Error::Decode("it answers no put".into()))?;
        self.count -= 1;
        self.ledger.retire(epoch);
        Ok(())
    }
}

impl Courier {
    /// Holds `done` until every put so far is answered.
    pub(crate) fn watch(&self, done: &Completion) {
        let mut state = self.state.lock();
        state.is_urgent |= state.count > 0;
        state.ledger.watch(done);
    }

    #[inline]
    pub(crate) fn owes(&self) -> bool {
        self.owes.load(Relaxed)
    }

    /// Takes a target's answers.
    pub(crate) fn receive(&self, mut body: &[u8]) -> Result<()> {
        let mut state = self.state.lock();
        while !body.is_empty() {
            state.retire(take(&mut body)?)?;
        }
        Ok(())
    }

    /// Fails every quiet that waits.
    pub(crate) fn abandon(&self) {
        let state = std::mem::take(&mut *self.state.lock());
        drop(state);
    }
}

impl Runtime {
    /// Sends a put for the calling thread's own stream, unless there is no room.
    pub(super) fn try_send_put(&self, pe: Pe, id: ObjectId, offset: usize, bytes: &[u8]) -> Result<bool> {
        let (stream, mut state) = (&self.thread()?.stream, self.courier.state.lock());
        if state.count == WINDOW {
            return Ok(false);
        }
        stream.uses_courier.store(true, Relaxed);
        state.count += 1;
        let epoch = state.ledger.issue();
        let (ticket, is_urgent) = (state.unanswered.issue(epoch), std::mem::take(&mut state.is_urgent));
        let answer = state.owed.pop_if(|owed| owed.0 == pe).map_or(0, |owed| owed.1);
        self.courier.owes.store(!state.owed.is_empty(), Relaxed);
        drop(state);
        let header: Header = [id[0], id[1], offset as u64, ticket, answer, is_urgent.into()];
        let parts = [&[Control::Put as u8], bytemuck::bytes_of(&header), bytes];
        if self.post.context.try_send(pe, Lane::Control, &parts).map_err(|error| self.fail(error.into()))? {
            return Ok(true);
        }
        if answer != 0 {
            self.post.control(pe, Control::Landed, &answer.to_le_bytes()).map_err(|error| self.fail(error))?;
        }
        self.courier.state.lock().retire(ticket).map_err(|_| self.engine.ending())?;
        // Another thread's quiet may have been waiting for it.
        self.engine.notify();
        Ok(false)
    }

    /// Carries out a peer's put.
    pub(crate) fn serve_put(&self, from: Pe, mut body: &[u8]) -> Result<()> {
        let [scope, number, offset, ticket, answer, is_urgent] = take::<Header>(&mut body)?;
        let perform = |block: &Block| {
            let (start, end) = (offset as usize, (offset as usize).checked_add(body.len())?);
            let base = block.pool.local().filter(|_| block.range.start <= start && end <= block.range.end)?;
            // SAFETY: a range of this PE's part.
            unsafe { store(body, base.as_ptr().add(start)) };
            Some(())
        };
        let performed = self.objects.with([scope, number], perform)?;
        performed.ok_or_else(|| Error::Decode("a put lies outside its region".into()))?;
        let mut state = self.courier.state.lock();
        if answer != 0 {
            state.retire(answer)?;
        }
        if is_urgent != 0 {
            drop(state);
            return self.post.control(from, Control::Landed, &ticket.to_le_bytes());
        }
        state.owed.push((from, ticket));
        self.courier.owes.store(true, Relaxed);
        Ok(())
    }

    /// Answers the puts that have landed, in one message for each sender.
    pub(crate) fn answer_puts(&self) -> Result<()> {
        let mut state = self.courier.state.lock();
        let mut owed = std::mem::take(&mut state.owed);
        self.courier.owes.store(false, Relaxed);
        drop(state);
        owed.sort_unstable();
        owed.chunk_by(|a, b| a.0 == b.0).flat_map(|same| same.chunks(WINDOW)).try_for_each(|same| {
            let tickets: Vec<_> = same.iter().map(|owed| owed.1).collect();
            self.post.control(same[0].0, Control::Landed, bytemuck::cast_slice(&tickets))
        })
    }
}

/// Writes an aligned word with a single store. A general copy may write it twice, which could undo a reader's reset.
///
/// # Safety
/// `target` must be valid for writes of as many bytes as `bytes` has.
unsafe fn store(bytes: &[u8], target: *mut u8) {
    // SAFETY: the caller's promise, and a word is stored only where it is aligned.
    unsafe {
        match (bytes.len(), target.addr() % bytes.len().max(1)) {
            (8, 0) => racy::copy_one(&bytemuck::pod_read_unaligned::<u64>(bytes), target.cast()),
            (4, 0) => racy::copy_one(&bytemuck::pod_read_unaligned::<u32>(bytes), target.cast()),
            (len, _) => racy::copy(bytes.as_ptr(), target, len),
        }
    }
}
