//! Moving a long block between two members that both know its length, from its source to its target.

use std::ptr::NonNull;

use lamellae_core::Pe;

use super::CollectiveOp;
use crate::base::{Boxed, Unwinding, Wakeup};
use crate::collectives::{LANDED, LandingId};
use crate::memory::PoolKey;
use crate::observe::Flow;
use crate::rendezvous::Registration;
use crate::{Result, codec};

/// In messages, it goes in pieces of this many bytes, this many ahead of those received, so that few wait to be matched.
const PIECE: usize = 256 << 10;
const AHEAD: usize = 2;

/// Where to put a block, and what to call it. Without those, it asks for messages.
type ClearToSend = Option<(PoolKey, LandingId)>;

impl CollectiveOp<'_> {
    /// Whether a block of `len` bytes would be put straight into its target across the network. Every PE gets the same answer.
    pub(super) fn is_zero_copy(&self, len: usize) -> bool {
        self.rt.software_rma && len > self.longest_eager()
    }

    /// Sends `source` to one PE while it fills `target` from another.
    pub(super) fn send_and_receive<'a>(
        &'a mut self,
        (to, source): (Pe, &'a [u8]),
        (from, target): (Pe, &'a mut [u8]),
    ) -> Boxed<'a, ()> {
        let rt = self.rt;
        let by_put =
            [(to, source.len()), (from, target.len())].map(|(pe, len)| self.is_zero_copy(len) && rt.is_far(pe));
        if by_put == [false; 2] {
            return Box::pin(self.in_pieces((to, source), (from, target)));
        }
        Box::pin(async move {
            // SAFETY: on every way out, all the puts of `from` have arrived, or the transport is closed first.
            let landing = if by_put[1] { unsafe { self.open_landing(from, target) } } else { None };
            let target = if landing.is_some() { &mut [] } else { target };
            let unwinding = Unwinding(rt, "it left a collective whose data was in flight");
            let moved = async {
                if by_put[1] {
                    let clear: ClearToSend = landing.as_ref().map(|(memory, id)| (memory.key(), *id));
                    self.send(from, &[&codec::to_vec(&clear)]).await?;
                }
                // SAFETY: as above.
                let is_put = by_put[0] && unsafe { self.put_when_clear(to, source) }.await?;
                self.in_pieces((to, if is_put { &[] } else { source }), (from, target)).await?;
                let Some((_, id)) = landing else { return Ok(()) };
                let has_landed = || self.check_leavers().map(|()| rt.collectives.landings.close(id));
                rt.until(Wakeup::By(&self.state.news), || self.waiting_for(&[from]), has_landed).await
            };
            let outcome = moved.await.map_err(|error| rt.fail(error));
            unwinding.disarm();
            outcome
        })
    }

    /// Lets `from` put a block in `target`, if that can be arranged.
    ///
    /// # Safety
    /// As for [`Registration::new`].
    unsafe fn open_landing(&self, from: Pe, target: &mut [u8]) -> Option<(Registration, LandingId)> {
        let notifications = self.rt.rendezvous.notifications_of(target.len());
        // SAFETY: the caller's promise.
        let memory = unsafe { Registration::new(self.rt, NonNull::from(target)) }?;
        Some((memory, self.rt.collectives.landings.open(self.state.id, from, notifications)?))
    }

    /// Awaits the clear-to-send of `to`. If that has a key, this puts `source` there and returns `true`.
    ///
    /// # Safety
    /// As for [`Rendezvous::put`](crate::rendezvous::Rendezvous::put).
    async unsafe fn put_when_clear(&mut self, to: Pe, source: &[u8]) -> Result<bool> {
        let mut clear = self.receive(to).await?;
        let Some((key, id)) = codec::from_slice::<ClearToSend>(&clear.read(clear.len())?)? else { return Ok(false) };
        self.rt.count(Flow::Collective, to, 1, source.len())?;
        let notification = bytemuck::cast([self.rt.collectives.channel.header(LANDED), id.to_le_bytes()]);
        // SAFETY: the caller's promise.
        unsafe { self.rt.rendezvous.put((to, &key), source, notification, || self.waiting_for(&[to])) }.await?;
        Ok(true)
    }

    async fn in_pieces(&mut self, (to, source): (Pe, &[u8]), (from, target): (Pe, &mut [u8])) -> Result<()> {
        let (mut outgoing, mut incoming) = (source.chunks(PIECE), target.chunks_mut(PIECE));
        for round in 0..outgoing.len().max(incoming.len()) + AHEAD {
            if let Some(piece) = outgoing.next() {
                self.send(to, &[piece]).await?;
            }
            if round >= AHEAD
                && let Some(piece) = incoming.next()
            {
                self.receive(from).await?.read_into(piece)?;
            }
        }
        Ok(())
    }
}
