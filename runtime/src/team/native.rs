//! The transport's own broadcast, all-gather and all-to-all, which run among the members on one host.
//!
//! None of them checks a signature, so the members must have agreed on the call first. Each says whether it ran, and
//! every member on the host gets the same answer.

use std::task::Poll;

use lamellae_core::{Collective, Collectives, Verdict};

use super::broadcast::Buffer;
use super::{CollectiveOp, Members};
use crate::Result;
use crate::base::Wakeup;

impl CollectiveOp<'_> {
    /// `group` is a level of the team's hierarchy. The root's `data` is a source.
    pub(super) async fn native_broadcast(&self, group: &Members, root: usize, data: &mut Buffer<'_>) -> Result<bool> {
        let (input, output) = match data {
            Buffer::Source(input) => (*input, &mut [][..]),
            Buffer::Target(output) => (&[][..], &mut **output),
        };
        Ok(self.is_native(Collective::Broadcast, group)
            && self.run_native(|native| native.poll_broadcast(root, input, output)).await?)
    }

    pub(super) async fn native_all_gather(&self, input: &[u8], output: &mut [u8]) -> Result<bool> {
        Ok(self.is_native(Collective::AllGather, &self.hierarchy.all)
            && self.run_native(|native| native.poll_all_gather(input, output)).await?)
    }

    pub(super) async fn native_all_to_all(&self, input: &[u8], output: &mut [u8]) -> Result<bool> {
        Ok(self.is_native(Collective::AllToAll, &self.hierarchy.all)
            && self.run_native(|native| native.poll_all_to_all(input, output)).await?)
    }

    /// Whether the transport has `collective`, and `group` is the members on this host.
    fn is_native(&self, collective: Collective, group: &Members) -> bool {
        self.has_native() && self.rt.transport.collective_avail(collective) && group.pes == self.hierarchy.host.pes
    }

    async fn run_native(&self, mut poll: impl FnMut(&mut dyn Collectives) -> Poll<Verdict>) -> Result<bool> {
        let native = &self.state.native;
        let missing = move || native.claim().collectives.as_ref().map_or(Vec::new(), |native| native.missing());
        let step = move || {
            let mut native = native.claim();
            let verdict = native.collectives.as_mut().map(|native| poll(&mut **native));
            if verdict != Some(Poll::Pending) {
                return Ok(Some(verdict == Some(Poll::Ready(Verdict::Done))));
            }
            native.note_steps(self.rt);
            self.check_leavers().map(|()| None)
        };
        self.rt.until(Wakeup::Step, move || self.waiting_for(&missing()), step).await
    }
}
