//! Decrements for handles that arrived where a lease was held already.
//!
//! Sent at once, each would add a third message to a call and its reply. They keep no object alive that this PE's own lease
//! does not, so they gather until any lease ends here, the PE is idle, the progress thread ticks, or somebody is counting
//! handles.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crossbeam_queue::SegQueue;
use lamellae_core::Pe;

use super::Lifetimes;
use super::release::Step;
use crate::Result;
use crate::base::ObjectId;

/// The most that gather.
const MOST: usize = 256;

#[derive(Default)]
pub(super) struct Owed {
    queue: SegQueue<(ObjectId, Pe)>,
    /// How many [`Prompt`]s there are.
    prompts: AtomicUsize,
}

impl Owed {
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        !self.queue.is_empty() && (self.prompts.load(Relaxed) > 0 || self.queue.len() >= MOST)
    }

    pub(super) fn take(&self) -> Vec<Step> {
        let each = std::iter::from_fn(|| self.queue.pop()).take(self.queue.len());
        each.map(|(id, pe)| Step::Decrement(id, pe)).collect()
    }
}

/// While this lives, every pass that runs handlers sends what is owed.
pub(crate) struct Prompt<'a>(&'a AtomicUsize);

impl Drop for Prompt<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Lifetimes {
    pub(super) fn owe(&self, id: ObjectId, pe: Pe) {
        // In a bundle with the replies, it costs no message.
        if self.routing.is_routed(pe) {
            return self.deferred.add(Step::Decrement(id, pe));
        }
        self.base.engine.begin_work();
        self.owed.queue.push((id, pe));
    }

    pub(crate) fn prompt(&self) -> Prompt<'_> {
        self.owed.prompts.fetch_add(1, SeqCst);
        Prompt(&self.owed.prompts)
    }

    /// To fail would lose them, so that ends the job.
    #[inline]
    pub(crate) fn send_owed(&self) -> Result<()> {
        if self.owed.queue.is_empty() {
            return Ok(());
        }
        // A forked child has a copy of the queue.
        self.base.check()?;
        self.finish_steps(self.owed.take()).map(drop).map_err(|error| self.base.fail(error))
    }
}
