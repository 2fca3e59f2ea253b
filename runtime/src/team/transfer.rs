//! Moving a long block between two members that both know its length, from its source to its target.

use std::ptr::NonNull;

use lamellae_core::Pe;

use super::CollectiveOp;
use crate::base::{Boxed, Unwinding};
use crate::observe::Flow;
use crate::rendezvous::Registration;
use crate::{Result, codec};

/// In messages, it goes in pieces of this many bytes, this many ahead of those received, so that few wait to be matched.
const PIECE: usize = 256 << 10;
const AHEAD: usize = 2;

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
            // SAFETY: on every way out, `from` has said that it has finished, or the transport is closed first.
            let landing = by_put[1].then(|| unsafe { Registration::new(rt, NonNull::from(&mut *target)) });
            let target = if matches!(landing, Some(Some(_))) { &mut [] } else { target };
            let unwinding = Unwinding(rt, "it left a collective whose data was in flight");
            let moved = async {
                if let Some(landing) = &landing {
                    // This is the clear-to-send. Without a key, it asks for messages.
                    self.send(from, &[&codec::to_vec(&landing.as_ref().map(Registration::key))]).await?;
                }
                // SAFETY: as above.
                let is_put = by_put[0] && unsafe { self.put_when_clear(to, source) }.await?;
                self.in_pieces((to, if is_put { &[] } else { source }), (from, target)).await?;
                if matches!(landing, Some(Some(_))) { self.receive(from).await.map(drop) } else { Ok(()) }
            };
            let outcome = moved.await.map_err(|error| rt.fail(error));
            unwinding.disarm();
            outcome
        })
    }

    /// Awaits the clear-to-send of `to`. If that has a key, this puts `source` there, says so, and returns `true`.
    ///
    /// # Safety
    /// As for [`Rendezvous::put`](crate::rendezvous::Rendezvous::put).
    async unsafe fn put_when_clear(&mut self, to: Pe, source: &[u8]) -> Result<bool> {
        let mut clear = self.receive(to).await?;
        let Some(key) = codec::from_slice(&clear.read(clear.len())?)? else { return Ok(false) };
        self.rt.count(Flow::Collective, to, 0, source.len())?;
        // SAFETY: the caller's promise.
        unsafe { self.rt.rendezvous.put((to, &key), source, || self.waiting_for(&[to])) }.await?;
        self.send(to, &[]).await.map(|()| true)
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
